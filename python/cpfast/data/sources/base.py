"""What every kind of file offers: named arrays that can be read in slices."""

import importlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.labels.dimensions import usual_name
from cpfast.labels.labels import Coordinate

Selection = tuple[slice, ...]

# The netCDF library crashes if two threads enter it, even for different files. A fork waits for
# this lock, so that no child starts with a lock of a library that another thread held.
LIBRARY_LOCK = threading.RLock()
os.register_at_fork(
    before=LIBRARY_LOCK.acquire,
    after_in_parent=LIBRARY_LOCK.release,
    after_in_child=LIBRARY_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)


@dataclass(frozen=True)
class Variable:
    """An array in a file. A coordinate is read only when asked for by name."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dimensions: tuple[str, ...] | None = None
    is_coordinate: bool = False
    usual: tuple[str, ...] | None = None
    """For each dimension, the usual name of what its coordinate's attributes say it is."""


class Source(ABC):
    """An open file. It knows how arrays are stored, and nothing of what their axes mean."""

    format: ClassVar[str]
    needs_lock: ClassVar[bool] = False
    """Whether it is used only under `LIBRARY_LOCK`."""

    def __init__(self, stamp: Stamp) -> None:
        self.stamp, self.path = stamp, stamp.path

    @abstractmethod
    def arrays(self) -> dict[str, Variable]:
        """List the arrays of any dtype without reading them."""

    def variables(self) -> dict[str, Variable]:
        """List those that can be read: the arrays of real numbers."""
        return {name: array for name, array in self.arrays().items() if is_real(array.dtype)}

    @abstractmethod
    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        """Return part of an array; it may be a view of the file."""

    def read_into(self, name: str, selection: Selection, out: NDArray[Any]) -> None:
        """Read into contiguous memory of the selection's shape and the variable's dtype."""
        out[...] = self.read(name, selection)

    def attributes(self, name: str = "/") -> dict[str, Any]:
        """Return the attributes of the file, a group or an array, as plain Python values."""
        return {}

    def labels(self, dimension: str) -> list[Any] | None:
        """Return the coordinate along a named dimension, if the file has one."""
        return None

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        """Read the coordinates of an array, with dates decoded."""
        return {}

    def chunks(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the pieces that must be decoded whole, if an array has any."""
        return None

    def check(self, name: str) -> None:  # noqa: B027
        """Raise a `DataError` if the array cannot hold what it declares."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""


def require_extra(reason: str, *packages: str, extra: str = "xarray") -> None:
    try:
        for package in packages:
            importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{reason}, which needs {' and '.join(packages)}. Install "
            f"{'them' if packages[1:] else 'it'} with: pip install 'cpfast[{extra}]'"
        ) from error


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """MATLAB and netCDF keep a complex number as a record of its two parts."""
    return np.dtype(complex) if dtype.names in (("real", "imag"), ("r", "i")) else dtype


def described_name(name: str, attrs: Mapping[str, Any]) -> str:
    """A coordinate's usual name. In CF, units such as "days since 2000" suffice to mark time."""
    dated = {"axis": "T"} if " since " in str(attrs.get("units")) else {}
    projected = {"projection_x_coordinate": "X", "projection_y_coordinate": "Y"}
    axis = projected.get(str(attrs.get("standard_name")))
    return usual_name(name, dated | ({"axis": axis} if axis else {}) | dict(attrs))


def plain(value: Any) -> Any:
    """Return an attribute as strings, numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else str(value)
