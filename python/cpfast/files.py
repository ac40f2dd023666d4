"""How cpfast stores things: atomic writes, and HDF5 files that name their format and version."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Refuse an output path now, so that long work is not done for nothing."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file.")
    if target.exists() and not overwrite:
        raise FileExistsError(
            f"{target} already exists. Choose another name, or replace it with overwrite=True "
            "(--overwrite on the command line)."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}.")


@contextmanager
def atomic_write(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block finishes.

    The temporary file keeps the suffix of `path`, for writers that choose a format by it.
    """
    check_writable(path, overwrite=overwrite)
    target = Path(path).resolve()
    partial = target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        check_writable(path, overwrite=overwrite)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def create_stored(
    path: PathLike, kind: str, version: int, *, overwrite: bool
) -> Iterator[h5py.File]:
    """Atomically write an HDF5 file marked as version `version` of the cpfast format `kind`."""
    with atomic_write(path, overwrite=overwrite) as partial, h5py.File(partial, "w") as file:
        file.attrs["format"] = f"cpfast.{kind}"
        file.attrs["format_version"] = version
        yield file


@contextmanager
def open_stored(path: PathLike, kind: str, newest: int) -> Iterator[h5py.File]:
    """Open a file from `create_stored`; a foreign, newer or damaged one is a `ValueError`."""
    Path(path).open("rb").close()  # Python words a missing or unreadable file better than HDF5.
    try:
        with h5py.File(path, "r") as file:
            found, version = file.attrs.get("format"), file.attrs.get("format_version")
            if not isinstance(found, str) or not isinstance(version, np.integer):
                raise ValueError(f"{path} is an HDF5 file, but not a cpfast {kind} file.")
            if found != f"cpfast.{kind}":
                raise ValueError(f"{path} holds a {found}, not a cpfast.{kind}.")
            if version > newest:
                raise ValueError(
                    f"{path} has {kind} format version {version}, and this cpfast reads up to "
                    f"{newest}. Upgrade cpfast to open it."
                )
            yield file
    except (OSError, KeyError) as error:
        raise ValueError(f"{path} is damaged or not a cpfast {kind} file: {error}") from error
