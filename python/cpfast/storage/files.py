"""How cpfast stores things: atomic writes, and HDF5 files that name their format and version."""

import errno
import io
import math
import os
import signal
import threading
import traceback
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import h5py
import numpy as np

from cpfast.storage.digests import DamageError, append_digests, read_digests

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MACHINE_FAULTS = (errno.EACCES, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_DEFLATION = 1032  # Deflate, which h5repack may have added, shrinks data by at most this.
# The formats whose version 1 has no digests.
_FIRST_WITHOUT_DIGESTS = {
    *("band", "calibrator", "online", "recalibration", "checkpoint", "snapshot"),
    *("intervals", "trajectories", "study-forecast"),
}


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Refuse an output path now, so that long work is not done for nothing."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file.")
    if target.exists() and not overwrite:
        raise _taken(target)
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
        if not overwrite:
            _claim(target, partial, path)
        partial.replace(target)  # If the two are one file by now, this does nothing.
    except OSError as error:
        if error.errno not in _NO_ROOM and error.filename not in (partial, str(partial)):
            raise
        raise OSError(
            error.errno, f"cannot write {path}: {error.strerror}. Earlier files are unchanged."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _claim(target: Path, partial: Path, path: PathLike) -> None:
    """Create `target` in one step, which fails if another writer has been quicker."""
    try:
        try:
            target.hardlink_to(partial)
        except OSError:  # Some file systems have no hard links. There it is empty for a moment.
            target.touch(exist_ok=False)
    except FileExistsError:
        raise _taken(path) from None


def _taken(path: PathLike) -> FileExistsError:
    return FileExistsError(
        f"{path} already exists. Choose another name, or replace it with overwrite=True "
        "(--overwrite on the command line)."
    )


class _Sink(io.FileIO):
    """A file that keeps a failure to itself, for `check`.

    HDF5 cannot recover from a write that fails as it flushes: it drops the error or crashes.
    """

    failure: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0

    def check(self) -> None:
        if self.failure:
            raise self.failure

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Raise the failure on leaving. Ctrl-C in the midst of a write becomes one too."""

        def interrupt(number: int, frame: FrameType | None) -> None:
            self.failure = KeyboardInterrupt()
            if frame is None or frame.f_code not in (_Sink.write.__code__, _Sink.truncate.__code__):
                raise self.failure

        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        replace = usual and threading.current_thread() is threading.main_thread()
        if replace:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if replace:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            self.check()


class StoredFile(h5py.File):  # type: ignore[misc]
    """An HDF5 file being written."""

    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, "w")
        self._sink = sink

    def check(self) -> None:
        """Raise if a write has failed. Long jobs call it as they go, to stop at a full disk."""
        self._sink.check()


@contextmanager
def create_stored(
    path: PathLike, kind: str, version: int, *, overwrite: bool, lazy: Sequence[str] = ()
) -> Iterator[StoredFile]:
    """Atomically write version `version` of the cpfast format `kind`: HDF5, and then its digests.

    `lazy` names contiguous arrays that are read in parts, and so get a digest for each chunk.
    """
    with atomic_write(path, overwrite=overwrite) as partial:
        with _Sink(partial, "w+") as sink, sink.guarded(), StoredFile(sink) as file:
            file.attrs["format"] = f"cpfast.{kind}"
            file.attrs["format_version"] = version
            yield file
            file.check()
            arrays = [(file[name].id.get_offset(), file[name].nbytes) for name in lazy]
        append_digests(partial, [(start, start + size) for start, size in arrays if size])


@contextmanager
def open_stored(
    path: PathLike, kind: str, newest: int, *, verify: bool = True
) -> Iterator[h5py.File]:
    """Open a file from `create_stored`; a foreign, newer or damaged one is a `ValueError`.

    The block raises `OSError` for a value that no such file can hold.
    """
    checked = verify and read_digests(path) is not None
    try:
        with h5py.File(path, "r") as file:
            version = _version(file, path, kind, newest)
            if verify and not checked and not (version == 1 and kind in _FIRST_WITHOUT_DIGESTS):
                raise DamageError(
                    f"{path} is damaged: it lacks the digests that end a {kind} file. It was cut "
                    "short, or another program has written to it. If that was you, and it is a "
                    "band, a calibrator or a monitor, load it with verify=False and save it again."
                )
            file.visititems(_check_size)
            yield file
    except Exception as error:
        if not _is_damage(error, checked):
            raise
        raise DamageError(f"{path} is damaged or not a cpfast {kind} file: {error}") from error


def _version(file: h5py.File, path: PathLike, kind: str, newest: int) -> int:
    found, version = file.attrs.get("format"), file.attrs.get("format_version")
    if not isinstance(found, str) or not isinstance(version, np.integer) or version < 1:
        raise ValueError(f"{path} is an HDF5 file, but not a cpfast {kind} file.")
    if found != f"cpfast.{kind}":
        raise ValueError(f"{path} holds a {repr(found)[1:-1]}, not a cpfast.{kind}.")
    if version > newest:
        raise ValueError(
            f"{path} has {kind} format version {version}, and this cpfast reads up to {newest}. "
            "Upgrade cpfast to open it."
        )
    return int(version)


def _check_size(name: str, item: object) -> None:
    if not isinstance(item, h5py.Dataset) or item.is_scale:  # A scale may be a name alone.
        return
    size = math.prod(item.shape) * item.dtype.itemsize
    if size > _MOST_DEFLATION * item.id.get_storage_size():
        raise OSError(f"{name!r} declares shape {item.shape}, which is more than the file holds")


def _is_damage(error: Exception, checked: bool) -> bool:
    if isinstance(error, OSError | KeyError):
        return getattr(error, "errno", None) not in _MACHINE_FAULTS
    if checked:
        return False
    # With no digest, any entry may be of any type. torch's RuntimeError is the device's fault.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_h5py = str(frame.f_globals.get("__name__")).startswith("h5py")
    return in_h5py or isinstance(error, TypeError | AttributeError | IndexError | ArithmeticError)
