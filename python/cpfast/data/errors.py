"""Faults in files, as one line each that names the cause."""

import errno
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cpfast.arrays.stamps import ChangedError, Stamp
from cpfast.storage.digests import DamageError
from cpfast.storage.text import printable

# Libraries raise the same few classes whatever went wrong, so only their words tell.
_NO_MEMORY = re.compile(
    r"(can't|cannot|unable to) allocate|allocation \(?\w*\)? ?fail|out of memory|bad_alloc", re.I
)
_DAMAGE = re.compile(
    r"truncated|corrupt|checksum|(bad|wrong) [\w -]*(signature|version)|\bEOF\b|addr overflow"
    r"|filter returned failure|inflate\(\) failed|decompression|deserializing header"
    r"|failed reading zip",
    re.I,
)
_DAMAGE_CLASSES = (EOFError, json.JSONDecodeError, struct.error, zipfile.BadZipFile, zlib.error)


class DataError(ValueError):
    """A fault in a file, already worded for the user. It may quote names from the file."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


def shortened(items: Iterable[str], most: int = 16) -> str:
    texts = list(items)
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if len(texts) > most else shown


def damaged(path: object, cause: object) -> DataError:
    return DataError(f"{path} is truncated or damaged: {_first_line(cause)}")


@contextmanager
def reading(path: Path, stamp: Stamp | None = None) -> Iterator[None]:
    """As `worded`. The file must not change meanwhile, nor since `stamp` was taken."""
    with worded(path), (stamp or Stamp.of(path)).unchanged():
        yield


@contextmanager
def worded(path: object) -> Iterator[None]:
    """Turn whatever a library raises into one line that names the file.

    Faults of the machine, such as a lack of memory or of file handles, keep their class.
    """
    try:
        yield
    except (DataError, ImportError):
        raise
    except (ChangedError, DamageError) as error:
        raise DataError(str(error)) from error
    except Exception as error:
        cause, code = _first_line(error), getattr(error, "errno", None)
        if isinstance(error, MemoryError) or code == errno.ENOMEM or _NO_MEMORY.search(cause):
            raise MemoryError(printable(f"Memory ran out while reading {path}: {cause}")) from error
        # An invalid argument is a seek to an address that the file gave.
        if code in errno.errorcode and code != errno.EINVAL:
            if isinstance(error, OSError) and not isinstance(path, Path):  # A server names no URL.
                error.filename = error.filename or str(path)
            raise
        if isinstance(error, _DAMAGE_CLASSES) or _DAMAGE.search(cause.replace(str(path), "")):
            raise damaged(path, error) from error
        raise DataError(f"{path} cannot be read: {cause}") from error


def _first_line(cause: object) -> str:
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
