"""Results as zarr or netCDF, as their name says. They appear whole or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from cpfast.data.urls import as_path, is_url
from cpfast.storage.files import PathLike, atomic_write, check_writable

# Without these files a folder does not open as a zarr store.
_ZARR_ROOTS = (".zgroup", ".zmetadata", "zarr.json")
_OTHER_FORMATS = (".grib", ".grib2", ".grb", ".grb2", ".npy", ".npz", ".pt", ".mat", ".csv", ".zip")


def names_zarr(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".zarr"


def check_destination(path: PathLike, *, overwrite: bool) -> None:
    """Refuse an output now, so that long work is not done for nothing."""
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"{path} names a format that cpfast does not write. End the name in .zarr or .nc."
        )
    files, place = _locate(path)
    if names_zarr(path) and files.isdir(place):
        if files.ls(place) and not any(files.exists(f"{place}/{name}") for name in _ZARR_ROOTS):
            raise IsADirectoryError(
                f"{path} is a folder but no zarr store, so it is not replaced. Remove it, or "
                "choose another name."
            )
    elif "file" in files.protocol:
        check_writable(as_path(path), overwrite=overwrite)
    if not overwrite and files.exists(place):
        raise FileExistsError(
            f"{path} already exists. Choose another name, or replace it with --overwrite."
        )


@contextmanager
def staged(path: PathLike, *, overwrite: bool) -> Iterator[str]:
    """Yield where to write. What is there becomes `path` only if the block finishes.

    A file is staged on this machine, and a store beside `path`, where dask's workers reach it.
    """
    check_destination(path, overwrite=overwrite)
    files, place = _locate(path)
    local = "file" in files.protocol
    if local and not names_zarr(path):
        with atomic_write(as_path(path), overwrite=overwrite) as file, _netcdf_faults(path):
            yield str(file)
    elif not names_zarr(path):
        with tempfile.TemporaryDirectory() as folder, _netcdf_faults(path):
            yield os.path.join(folder, "partial.nc")
            check_destination(path, overwrite=overwrite)
            files.put_file(os.path.join(folder, "partial.nc"), place)
    else:
        place = os.path.realpath(place) if local else place
        partial = f"{place.rpartition('/')[0]}/.partial-{uuid.uuid4().hex}.zarr"
        try:
            yield partial if local else files.unstrip_protocol(partial)
            check_destination(path, overwrite=overwrite)
            if local:
                _rename_store(Path(partial), Path(place), overwrite=overwrite)
            else:
                _copy_store(files, partial, place)
        finally:
            with suppress(FileNotFoundError):
                files.rm(partial, recursive=True)


@contextmanager
def _netcdf_faults(path: PathLike) -> Iterator[None]:
    """The netCDF library reports a failed write as a `RuntimeError`, without its cause."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("NetCDF:"):
            raise
        raise OSError(
            f"cannot write {path}: {error}. Is the disk full? Earlier files are unchanged."
        ) from error


def _locate(path: PathLike) -> tuple[Any, str]:
    if not is_url(path):
        return fsspec.filesystem("file"), os.path.abspath(as_path(path))
    files, place = fsspec.url_to_fs(str(path))
    files.invalidate_cache()
    return files, place.rstrip("/")


def _rename_store(partial: Path, place: Path, *, overwrite: bool) -> None:
    """A folder cannot be renamed over another, so the old one steps aside first."""
    with tempfile.TemporaryDirectory(prefix=".replaced-", dir=place.parent) as folder:
        aside = Path(folder, place.name)
        try:
            if overwrite and place.exists():
                place.rename(aside)
            partial.rename(place)
        except BaseException:
            if aside.exists() and not place.exists():
                shutil.move(aside, place)
            raise


def _copy_store(files: Any, partial: str, place: str) -> None:
    """Object stores cannot rename. The root goes first and comes last, so no mixture opens."""
    if files.exists(place):
        files.rm([root for name in _ZARR_ROOTS if files.exists(root := f"{place}/{name}")])
        with suppress(FileNotFoundError):
            files.rm(place, recursive=True)
    names = [name.removeprefix(f"{partial}/") for name in files.find(partial)]
    for last in (False, True):
        chosen = [name for name in names if (name in _ZARR_ROOTS) == last]
        files.copy([f"{partial}/{name}" for name in chosen], [f"{place}/{name}" for name in chosen])
