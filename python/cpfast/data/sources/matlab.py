"""MATLAB files up to version 7, which can only be read a whole variable at a time."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.data.errors import DataError
from cpfast.data.limits import check_memory
from cpfast.data.sources.base import Selection, Source, Variable

_CLASSES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class Matlab5(Source):
    format = "matlab"

    def __init__(self, path: Path) -> None:
        from scipy.io import whosmat

        super().__init__(path)
        self._check_length()
        self._variables = {
            name: Variable(tuple(shape), np.dtype(_CLASSES[kind]))
            for name, shape, kind in whosmat(path, appendmat=False)
            if kind in _CLASSES
        }
        self._loaded: dict[str, NDArray[Any]] = {}

    def _check_length(self) -> None:
        """Follow the variables' lengths; SciPy lists a truncated file without complaint."""
        size, end = self.path.stat().st_size, 128
        with self.path.open("rb") as file:
            order = "<" if file.read(128).endswith(b"IM") else ">"
            while end < size:
                file.seek(end)
                end += 8 + struct.unpack(f"{order}II", file.read(8))[1]
        if end > size:
            raise DataError(
                f"{self.path} is truncated or damaged: it declares {end:,} bytes and has {size:,}."
            )

    def variables(self) -> dict[str, Variable]:
        return self._variables

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        from scipy.io import loadmat

        if name not in self._loaded:
            variable = self._variables[name]
            size = math.prod(variable.shape) * variable.dtype.itemsize
            check_memory(f"{self.path}: loading {name!r}", size, "Save it with -v7.3.")
            values = loadmat(self.path, appendmat=False, variable_names=[name])[name]
            if np.iscomplexobj(values):  # Only the values tell; the listing says "double".
                raise DataError(f"{self.path}: {name!r} is complex. Save its two parts apart.")
            self._loaded[name] = values
        return self._loaded[name][selection]

    def close(self) -> None:
        self._loaded = {}
