"""Dates and durations that are stored as numbers with units."""

import datetime
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.labels import Coordinate

_SECONDS = {
    **dict.fromkeys(("nanosecond", "ns"), 1e-9),
    **dict.fromkeys(("microsecond", "us"), 1e-6),
    **dict.fromkeys(("millisecond", "msec", "ms"), 1e-3),
    **dict.fromkeys(("second", "sec", "s"), 1),
    **dict.fromkeys(("minute", "min"), 60),
    **dict.fromkeys(("hour", "hr", "h"), 3600),
    **dict.fromkeys(("day", "d"), 86400),
    "pentad": 5 * 86400,
    "week": 7 * 86400,
}
_MONTHS = {"month": 1, "mon": 1, "season": 3, "quarter": 3, "year": 12, "yr": 12, "common_year": 12}
# In pandas' codes the case matters: "MS" is a month and "ms" a millisecond.
_PANDAS_MONTHS = {
    letter + end: months
    for letter, months in {"M": 1, "Q": 3, "Y": 12, "A": 12}.items()
    for end in ("", "S", "E")
}


def units_of(coordinate: Coordinate) -> str:
    """The units of a coordinate of numbers, or "" if it states none."""
    numbers = coordinate.values.dtype.kind in "iuf"
    return str(coordinate.attrs.get("units", "")).strip() if numbers else ""


def months_in(unit: str) -> int | None:
    return _PANDAS_MONTHS.get(unit) or _MONTHS.get(unit.lower().removesuffix("s"))


def seconds_in(unit: str) -> float | None:
    if months_in(unit):
        return None
    return _SECONDS.get(unit.lower()) or _SECONDS.get(unit.lower().removesuffix("s"))


def with_dates(coordinate: Coordinate) -> Coordinate:
    """Decode CF's "days since 1950-01-01". Units such as "years since 1950" have no dates."""
    if " since " not in units_of(coordinate):
        return coordinate
    try:
        import xarray
    except ImportError as error:
        raise ImportError(
            f"A coordinate is in {units_of(coordinate)!r}, and reading those dates needs xarray. "
            "Install it with: pip install 'cpfast[xarray]'"
        ) from error

    attrs = dict(coordinate.attrs)
    if str(attrs.get("calendar")) == "360":  # As the IRI Data Library writes it.
        attrs["calendar"] = "360_day"
    # cftime would decode a missing time as the reference date.
    present = np.isfinite(coordinate.values)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xarray.SerializationWarning)
            stored = xarray.Variable("time", coordinate.values[present], attrs)
            decoded = xarray.coders.CFDatetimeCoder().decode(stored)
            dates = decoded.values
    except (ValueError, OverflowError):
        return coordinate
    values: NDArray[Any] = np.full(present.shape, None, dates.dtype)
    values[present] = dates
    return Coordinate(coordinate.dims, values, dict(decoded.attrs))


def in_years(coordinate: Coordinate) -> NDArray[np.float64] | None:
    """Dates as mean years of their calendar since 1970, or None if they are not dates."""
    try:
        values = np.asarray(with_dates(coordinate).values)
    except ImportError:
        return None
    first = values.flat[0]
    if calendar := getattr(first, "calendar", None):
        start, end = (type(first)(year, 1, 1, calendar=calendar) for year in (1970, 2370))
        return np.array(
            [400 * ((day - start) / (end - start)) if day else np.nan for day in values]
        )
    if isinstance(first, datetime.date):  # Such as pandas' times with a zone.
        values = np.array([in_utc(day) for day in values], "M8[us]")
    elif hasattr(first, "start_time"):  # pandas' periods.
        values = np.array([period.start_time for period in values], "M8[us]")
    if values.dtype.kind != "M":
        return None
    return (values.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "Y").astype(
        "m8[s]"
    )


def in_utc(day: Any) -> Any:
    zoned = getattr(day, "tzinfo", None) is not None
    return day.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else day


def with_durations(coordinate: Coordinate) -> Coordinate:
    """Numbers in a unit of fixed length as timedelta64, and numbers of years as months."""
    unit = units_of(coordinate)
    if months := months_in(unit):
        return Coordinate(coordinate.dims, coordinate.values * float(months), {"units": "months"})
    if seconds := seconds_in(unit):
        values = coordinate.values.astype(str).astype(float)  # 0.1 in float32 means 0.1.
        return Coordinate(coordinate.dims, np.round(values * seconds * 1e9).astype("m8[ns]"), {})
    return coordinate
