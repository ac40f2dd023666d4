"""Whether two coordinates hold the same labels, however each of them stores them."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import compass_name, short_name
from cpfast.labels.labels import Coordinate
from cpfast.labels.times import units_of, with_dates, with_durations

_EPS32 = float(np.finfo(np.float32).eps)
# Labels are never taken for one another across more than this share of the step between them.
_SHARE_OF_STEP = 0.1
_BYTES_AS_TEXT = re.compile(r"b'([ -&(-\[\]-~]|\\x[0-9a-f]{2})*'")


@dataclass(frozen=True)
class Comparison:
    """Two coordinates' values in one form, and how far rounding may have moved a number."""

    ours: NDArray[Any]
    theirs: NDArray[Any]
    tolerance: float = 0.0
    longitudes: bool = False

    @classmethod
    def of(cls, first: Coordinate, second: Coordinate, names: tuple[str, str]) -> "Comparison":
        longitudes = are_longitudes(names, (first, second))
        if units_of(first) != units_of(second):
            first, second = _in_one_unit(first, second)
        ours, theirs = _in_one_type(first.plain(), second.plain())
        kinds = {ours.dtype.kind, theirs.dtype.kind}
        if kinds in ({"M"}, {"m"}):
            return cls(ours, theirs, _time_tolerance(theirs))
        if not kinds <= set("iuf"):
            return cls(ours, theirs)
        return cls(ours, theirs, _rounding(ours, theirs, longitudes), longitudes)

    def equal(self) -> NDArray[np.bool_]:
        """Element by element."""
        return self._close(self.ours, self.theirs, self.tolerance)

    def codes(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """A number for each label along one dimension, equal where the labels are the same."""
        if not self._comparable():
            first, second = (np.unique(x, return_inverse=True)[1] for x in (self.ours, self.theirs))
            return first, second + len(first)
        plain = self._codes(self.ours, self.theirs)
        if not self.longitudes or np.array_equal(np.sort(plain[0]), np.sort(plain[1])):
            return plain
        # The circle is cut just short of 0, so that 359.99999 lies beside 0.
        angles = (x.astype(float) % 360 for x in (self.ours, self.theirs))
        return self._codes(*(np.where(360 - x <= self.tolerance, x - 360, x) for x in angles))

    def _codes(
        self, ours: NDArray[Any], theirs: NDArray[Any]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        known, wanted = np.unique(theirs, return_inverse=True)
        after = np.searchsorted(known, ours).clip(0, len(known) - 1)
        before = (after - 1).clip(0)
        tolerance = self._within_step(known)
        found = len(known) + np.unique(ours, return_inverse=True)[1]
        for place in (before, after):
            found = np.where(self._close(ours, known[place], tolerance[place]), place, found)
        return found, wanted

    def _within_step(self, known: NDArray[Any]) -> NDArray[np.float64]:
        if known.dtype.kind not in "iuf":
            return np.full(len(known), self.tolerance)
        steps = np.diff(known.astype(float), prepend=np.nan, append=np.nan)
        return np.fmin(self.tolerance, _SHARE_OF_STEP * np.fmin(steps[:-1], steps[1:]))

    def _comparable(self) -> bool:
        kinds = {self.ours.dtype.kind, self.theirs.dtype.kind}
        return len(kinds) == 1 or kinds <= set("iuf")

    def _close(self, ours: NDArray[Any], theirs: NDArray[Any], tolerance: Any) -> Any:
        if not self._comparable():
            return np.zeros(ours.shape, bool)
        same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        if ours.dtype.kind in "mM":
            return same | (abs(ours - theirs) / np.timedelta64(1, "s") <= tolerance)
        if ours.dtype.kind not in "iuf" or not (self.tolerance or self.longitudes):
            return same
        with np.errstate(invalid="ignore", over="ignore"):
            apart = ours.astype(float) - theirs.astype(float)
            if self.longitudes:
                apart = (apart + 180) % 360 - 180
            return same | (abs(apart) <= tolerance)


def identical(first: Coordinate, second: Coordinate) -> bool:
    """The short cut for the usual case: the same values, stored in the same way."""
    ours, theirs = first.values, second.values
    if units_of(first) != units_of(second) or first.levels != second.levels:
        return False
    if first.levels:
        return bool(ours.equals(theirs))
    if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
        return False
    with suppress(TypeError):  # Dates of two calendars cannot be compared.
        return ours is theirs or bool((ours == theirs).all())
    return False


def same_unit(first: str, second: str) -> bool:
    """Those that UDUNITS does not know, such as "psu", go by their text."""
    ours, theirs = _unit(first), _unit(second)
    if ours is None or theirs is None:
        return first.casefold() == second.casefold()
    return bool(ours == theirs)


@lru_cache
def _unit(text: str) -> Any:
    import cf_units

    with suppress(ValueError), cf_units.suppress_errors():
        return cf_units.Unit(text)
    return None


def _differ_in_size(first: str, second: str) -> bool:
    """As m and km do."""
    ours, theirs = _unit(first), _unit(second)
    return (
        None not in (ours, theirs)
        and ours.is_convertible(theirs)
        and abs(ours.convert(1.0, theirs)) != 1
    )


def are_longitudes(names: tuple[str, str], coordinates: tuple[Coordinate, Coordinate]) -> bool:
    """Either says so, and neither has units other than degrees."""
    stated = any(
        short_name(name) in ("lon", "rlon", "nav_lon")
        or compass_name(coordinate.attrs) == "lon"
        or coordinate.attrs.get("standard_name") in ("longitude", "grid_longitude")
        for name, coordinate in zip(names, coordinates, strict=True)
    )
    units = [units_of(coordinate).lower() for coordinate in coordinates]
    return stated and all(not unit or unit.startswith(("deg", "°")) for unit in units)


def _in_one_unit(first: Coordinate, second: Coordinate) -> tuple[Coordinate, Coordinate]:
    """Numbers that state no unit are taken to be in the other's."""
    if any(
        coordinate.values.dtype.kind in "iuf" and not units_of(coordinate)
        for coordinate in (first, second)
    ):
        return first, second
    first, second = (with_durations(with_dates(coordinate)) for coordinate in (first, second))
    ours, theirs = units_of(first), units_of(second)
    # Counts of years or months from two dates have nothing in common.
    if ours != theirs and (" since " in ours + theirs or _differ_in_size(ours, theirs)):
        return _with_unit_in_text(first), _with_unit_in_text(second)
    return first, second


def _with_unit_in_text(coordinate: Coordinate) -> Coordinate:
    text = np.char.add(coordinate.plain().astype(str), f" {units_of(coordinate)}")
    return coordinate._replace(values=text)


def _in_one_type(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    ours, theirs = _as_text(ours), _as_text(theirs)
    if {ours.dtype.kind, theirs.dtype.kind} == {"M", "U"}:  # cftime's dates are text by now.
        with suppress(ValueError):
            ours, theirs = ours.astype("M8[us]"), theirs.astype("M8[us]")
    if ours.dtype.kind == theirs.dtype.kind and ours.dtype.kind in "mMU":
        common = np.promote_types(ours.dtype, theirs.dtype)
        return ours.astype(common, copy=False), theirs.astype(common, copy=False)
    return ours, theirs


def _as_text(values: NDArray[Any]) -> NDArray[Any]:
    """Bytes are UTF-8. Some stored labels hold them as Python prints them, as in "b'Oslo'"."""
    if values.dtype.kind == "U" and all(map(_BYTES_AS_TEXT.fullmatch, values.flat)):
        values = np.array([*map(ast.literal_eval, values.flat)], bytes).reshape(values.shape)
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "backslashreplace")
    return values


def _time_tolerance(times: NDArray[Any]) -> float:
    """In seconds. Times that were decoded from floats are off by less than a millisecond."""
    steps = np.diff(np.unique(times[~np.isnat(times)])) / np.timedelta64(1, "s")
    return min(1e-3, 1e-3 * float(steps.min())) if len(steps) else 0.0


def _rounding(ours: NDArray[Any], theirs: NDArray[Any], longitudes: bool) -> float:
    """How far apart two numbers may be that were computed or stored in different ways."""
    sides = [side[np.isfinite(side)].astype(float) for side in (ours, theirs)]
    if not all(map(len, sides)):
        return 0.0
    largest = max(float(abs(side).max()) for side in sides)
    floats = [side.dtype for side in (ours, theirs) if side.dtype.kind == "f"]
    eps = max((float(np.finfo(dtype).eps) for dtype in floats), default=0.0)
    whole = [bool((side == side.round()).all()) for side in sides]
    if all(whole):
        return eps * largest / 2
    # A grid may have been float32 before it was stored as float64.
    with np.errstate(over="ignore"):
        narrow = any((side == side.astype(np.float32)).all() for side in sides)
    eps = max(eps, _EPS32 if narrow else 1e-13)
    span = 360 if longitudes else float(np.ptp(sides[1]))
    tolerance = 2 * eps * largest + 1e-6 * min(span, largest)
    # A float32 `arange` rounds its step, so it starts at the right label and then drifts.
    if narrow and ours.ndim == 1 and all(_evenly_spaced(side, tolerance) for side in sides):
        ends = sides[0][[0, -1], None] - sides[1]
        if (abs((ends + 180) % 360 - 180 if longitudes else ends) <= tolerance).any() or (
            abs(sides[1][[0, -1], None] - sides[0]) <= tolerance
        ).any():
            step = float(np.ptp(sides[1])) / len(sides[1])
            return tolerance + min(len(ours) * _EPS32 * largest / 2, _SHARE_OF_STEP * step)
    return tolerance


def _evenly_spaced(values: NDArray[np.float64], tolerance: float) -> bool:
    return len(values) > 2 and bool(np.ptp(np.diff(np.sort(values))) <= tolerance)
