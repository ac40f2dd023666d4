"""MATLAB files up to version 7, which can only be read a whole variable at a time."""

import math
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import damaged
from cpfast.data.limits import check_memory
from cpfast.data.sources.base import Selection, Source, Variable

CLASSES = {"double": "float64", "single": "float32"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")
}
_DTYPES = dict(enumerate(CLASSES.values(), 6))  # By the numbers that a file gives those classes.
_COMPRESSED = 15  # The type of an element.
_LOGICAL, _COMPLEX = 0x200, 0x800  # Flags of an array.
_HEADER_BYTES = 4096


class Matlab5(Source):
    format = "matlab"

    def __init__(self, stamp: Stamp) -> None:
        """SciPy lists a complex array as real and a cut file as whole, and fails on objects."""
        super().__init__(stamp)
        self._arrays: dict[str, Variable] = {}
        self._loaded: dict[str, NDArray[Any]] = {}
        size, end = self.path.stat().st_size, 128
        with self.path.open("rb") as file:
            order = "<" if file.read(128).endswith(b"IM") else ">"
            while end < size:
                file.seek(end)
                kind, length = struct.unpack(f"{order}II", file.read(8))
                header = file.read(min(length, _HEADER_BYTES))
                if kind == _COMPRESSED:
                    header = zlib.decompressobj().decompress(header, _HEADER_BYTES)[8:]
                self._arrays |= _numeric_array(header, order) if header else {}
                end += 8 + length
        if end > size:
            raise damaged(self.path, f"it declares {end:,} bytes and has {size:,}.")

    def arrays(self) -> dict[str, Variable]:
        return self._arrays

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        from scipy.io import loadmat

        if name not in self._loaded:
            variable = self._arrays[name]
            size = math.prod(variable.shape) * variable.dtype.itemsize
            check_memory(f"{self.path}: loading {name!r}", size, "Save it with -v7.3.")
            self._loaded[name] = loadmat(self.path, appendmat=False, variable_names=[name])[name]
        return self._loaded[name][selection]

    def close(self) -> None:
        self._loaded = {}


def _numeric_array(header: bytes, order: str) -> dict[str, Variable]:
    """From the first three elements of a variable: its flags, its shape and its name."""
    (flags,) = struct.unpack_from(f"{order}I", header, 8)
    if (dtype := _DTYPES.get(flags & 0xFF)) is None:
        return {}
    sizes, rest = _element(header[16:], order)
    name, _ = _element(rest, order)
    shape = struct.unpack(f"{order}{len(sizes) // 4}i", sizes)
    dtype = "complex" if flags & _COMPLEX else "bool" if flags & _LOGICAL else dtype
    # The contents of strings, tables and other objects lie in an array of bytes with no name.
    return {name.decode("latin1"): Variable(shape, np.dtype(dtype))} if name else {}


def _element(content: bytes, order: str) -> tuple[bytes, bytes]:
    """The first element's bytes, and what follows its padding."""
    kind, length = struct.unpack_from(f"{order}II", content)
    if short := kind >> 16:  # Up to four bytes take the place of the length.
        return content[4 : 4 + short], content[8:]
    return content[8 : 8 + length], content[8 + length + -length % 8 :]
