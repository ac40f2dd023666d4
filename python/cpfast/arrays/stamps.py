"""Notice that a file changes while it is read, so that no result mixes two versions of it."""

import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self


class ChangedError(ValueError):
    """A file is no longer the one that was opened."""


@dataclass(frozen=True)
class Stamp:
    """A file or a zarr store, as it was when it was first opened."""

    path: Path
    identity: tuple[int, ...]
    time_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(path, _identity(path), time.time_ns())

    @contextmanager
    def unchanged(self, parts: Iterable[Path] = ()) -> Iterator[None]:
        """Guard a read. A change is reported in place of any error that it caused.

        `parts` are other files that the read draws on, such as chunks. There may be too many to
        stamp beforehand, so each must be older than this stamp.
        """
        self._check(())  # Reading past the end of a mapped file would end the process.
        try:
            yield
        finally:
            self._check(parts)

    def _check(self, parts: Iterable[Path]) -> None:
        try:
            same = _identity(self.path) == self.identity
        except FileNotFoundError:
            same = False
        if not same or any(_changed_at(part) > self.time_ns for part in parts):
            raise ChangedError(
                f"{self.path} has changed since it was opened. Open it again when nothing is "
                "writing to it."
            )


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):  # Adding an array to a store leaves the others as they are.
        return (status.st_ino,)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed_at(path: Path) -> int:
    """For an absent file, the last time at which it could have been deleted from its folder."""
    try:
        return path.stat().st_ctime_ns
    except FileNotFoundError:
        return _changed_at(path.parent)
