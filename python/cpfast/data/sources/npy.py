"""NumPy's `.npy` and `.npz`."""

import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import DataError
from cpfast.data.limits import check_memory
from cpfast.data.sources.base import Selection, Source, Variable, is_real


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    length: int

    @classmethod
    def read(cls, file: IO[bytes]) -> "_Header":
        first = npy.read_magic(file) == (1, 0)
        parse = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        return cls(*parse(file), file.tell())

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, what: str, stored: int) -> None:
        if self.length + self.size > stored:
            raise DataError(
                f"{what} is truncated or damaged: it declares shape {self.shape}, or "
                f"{self.size:,} bytes, and holds {stored - self.length:,}."
            )

    def map(self, path: Path, start: int) -> NDArray[Any]:
        # Mapped anew for each read, so that pages already read leave this process's memory.
        order: Any = "F" if self.fortran else "C"
        return np.asarray(np.memmap(path, self.dtype, "r", start + self.length, self.shape, order))


class Npy(Source):
    format = "npy"

    def __init__(self, stamp: Stamp) -> None:
        super().__init__(stamp)
        with self.path.open("rb") as file:
            self._header = _Header.read(file)
        if is_real(self._header.dtype):
            self._header.check(str(self.path), self.path.stat().st_size)

    def arrays(self) -> dict[str, Variable]:
        return {"array": Variable(self._header.shape, self._header.dtype)}

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return self._header.map(self.path, 0)[selection]


class Npz(Source):
    format = "npz"

    def __init__(self, stamp: Stamp) -> None:
        super().__init__(stamp)
        self._members: dict[str, tuple[zipfile.ZipInfo, _Header]] = {}
        self._unpacked: dict[str, NDArray[Any]] = {}
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    with archive.open(member) as file:
                        self._members[member.filename[:-4]] = member, _Header.read(file)

    def arrays(self) -> dict[str, Variable]:
        return {name: Variable(head.shape, head.dtype) for name, (_, head) in self._members.items()}

    def check(self, name: str) -> None:
        member, header = self._members[name]
        header.check(f"{self.path}: {name!r}", member.file_size)

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        member, header = self._members[name]
        if member.compress_type == zipfile.ZIP_STORED:
            return header.map(self.path, self._start(member))[selection]
        if name not in self._unpacked:
            check_memory(f"{self.path}: unpacking {name!r}", header.size, "Save it uncompressed.")
            with np.load(self.path) as archive:
                self._unpacked[name] = archive[name]
        return self._unpacked[name][selection]

    def _start(self, member: zipfile.ZipInfo) -> int:
        """Return where a member's bytes begin, after its 30-byte header, name and extra field."""
        with self.path.open("rb") as file:
            file.seek(member.header_offset + 26)
            return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))

    def close(self) -> None:
        self._unpacked = {}
