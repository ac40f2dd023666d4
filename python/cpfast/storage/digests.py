"""Digests of a stored file's bytes, which follow its HDF5 content. See docs/reference/formats.md.

HDF5 can hang or crash on damaged metadata, so these are checked before it opens the file. Large
arrays may be left out of that check, and checked chunk by chunk as they are read.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Span = tuple[int, int]
"""The start and the stop of a run of bytes."""

_MARK = b"cpfast.digests.1"
_SPAN = struct.Struct("<2Q")
_SIZES = struct.Struct("<3Q")  # The HDF5 content's length, a chunk's, and the number of arrays.
_DIGEST_BYTES = 32
_END_BYTES = _SIZES.size + _DIGEST_BYTES + len(_MARK)
_CHUNK_BYTES = 2**20
_MOST_ARRAYS = 2**10


class DamageError(ValueError):
    """A file's bytes are not those that were written."""


@dataclass
class Digests:
    """What is needed to check the lazily read arrays of a file whose other bytes are sound."""

    path: Path
    chunk_bytes: int
    arrays: dict[int, tuple[int, bytes]]
    """For the first byte of each array, its stop and the digests of its chunks."""
    _stamp: tuple[int, int] | None = None
    _sound: set[int] = field(default_factory=set)

    def check(self, handle: int, first: int, spans: Iterable[Span]) -> None:
        """Check the chunks that hold these bytes of the array, counted from its `first` one.

        `handle` is the open file's descriptor. A chunk is hashed once, unless the file changes.
        """
        (end, table), size, status = self.arrays[first], self.chunk_bytes, os.fstat(handle)
        if (stamp := (status.st_size, status.st_mtime_ns)) != self._stamp:
            self._stamp, self._sound = stamp, set()
        for start, stop in spans:
            for chunk in range(start // size, -(-stop // size)):
                if (place := first + chunk * size) in self._sound:
                    continue
                known = table[chunk * _DIGEST_BYTES : (chunk + 1) * _DIGEST_BYTES]
                if _digest(handle, [(place, min(place + size, end))]) != known:
                    raise DamageError(
                        f"{self.path} is damaged: the values from byte {place:,} do not match "
                        "their digest."
                    )
                self._sound.add(place)


def append_digests(path: Path, arrays: Iterable[Span]) -> None:
    """End a closed file with its digests. `arrays` get one for each chunk."""
    arrays = sorted(arrays)
    with path.open("rb+") as file:
        length, handle = file.seek(0, os.SEEK_END), file.fileno()
        for start, stop in arrays:
            for place in range(start, stop, _CHUNK_BYTES):
                file.write(_digest(handle, [(place, min(place + _CHUNK_BYTES, stop))]))
        file.writelines(_SPAN.pack(*array) for array in arrays)
        file.write(_SIZES.pack(length, _CHUNK_BYTES, len(arrays)))
        file.flush()
        file.write(_digest(handle, _around(arrays, file.tell())) + _MARK)


def read_digests(path: str | os.PathLike[str]) -> Digests | None:
    """Check every byte but the lazy arrays'. Return None if the file ends with no digests.

    A file that was cut short has none, so refuse that if its version should have them.
    """
    with open(path, "rb") as file:
        end = file.seek(0, os.SEEK_END) - _END_BYTES
        file.seek(max(end, 0))
        if end < 0 or not (last := file.read()).endswith(_MARK):
            return None
        length, size, count = _SIZES.unpack_from(last)
        if size and count <= _MOST_ARRAYS and length + count * _SPAN.size <= end:
            file.seek(end - count * _SPAN.size)
            arrays: list[Span] = [*_SPAN.iter_unpack(file.read(count * _SPAN.size))]
            edges = [*(edge for array in arrays for edge in array), length]
            rest = _around(arrays, end + _SIZES.size)
            known = last[_SIZES.size : -len(_MARK)]
            if edges == sorted(edges) and _digest(file.fileno(), rest) == known:
                file.seek(length)
                tables = {
                    start: (stop, file.read(len(range(start, stop, size)) * _DIGEST_BYTES))
                    for start, stop in arrays
                }
                return Digests(Path(path), size, tables)
    raise DamageError(f"{path} is damaged: its content does not match its digest.")


def _around(arrays: Sequence[Span], end: int) -> list[Span]:
    edges = [0, *(edge for array in arrays for edge in array), end]
    return [*zip(edges[::2], edges[1::2], strict=True)]


def _digest(handle: int, spans: Iterable[Span]) -> bytes:
    digest = hashlib.sha256()
    for start, stop in spans:
        for place in range(start, stop, _CHUNK_BYTES):
            digest.update(os.pread(handle, min(_CHUNK_BYTES, stop - place), place))
    return digest.digest()
