"""Faults in files, as one line each."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class DataError(ValueError):
    """A fault in a file, already worded for the user."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one line that names the file."""
    try:
        yield
    except (DataError, ImportError, MemoryError, PermissionError, BlockingIOError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(f"{path} is truncated or damaged: {cause}") from error
