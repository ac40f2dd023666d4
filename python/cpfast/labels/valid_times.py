"""Where in a record each forecast's truth lies, worked out from their coordinates alone."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import INITS, LEADS, SAMPLE, TIME, meanings, usual_name
from cpfast.labels.labels import LEAD_OFFSET, Coordinate, Labels
from cpfast.labels.times import in_utc, months_in, seconds_in, units_of, with_dates

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
DAY = 86400e6
_HOUR, _NO_OFFSET = DAY / 24, "none"
# The year comes first, or it has four digits and the month has its name.
_CLEAR_DATE = re.compile(r"\d{4}(\D|$|(0[1-9]|1[0-2])\d\d)|(?=.*[a-z]{3}).*\d{4}", re.IGNORECASE)
# pandas takes a bare number for nanoseconds, and drops the comma of "1,5h".
_UNCLEAR_DURATION = re.compile(r"[-+.\d\s]*[1-9][-+.e\d\s]*(generic time units)?|.*\d,\d.*")


@dataclass(frozen=True)
class Timeline:
    """Times as numbers on one axis, with NaN where one is missing.

    Dates and durations are counted in microseconds, and plain numbers stay as they are.
    """

    kind: str
    """In words, as in "noleap dates". Two timelines of one kind can be compared."""
    values: NDArray[Any]
    numbers: NDArray[np.float64]
    unit: str = ""
    """Of plain numbers, if they state one, as in "years since 1950"."""
    zone: str | None = None
    """Of dates that came with one. Their values are in UTC, as are those that have none."""

    @classmethod
    def of(cls, name: str, coordinate: Coordinate) -> "Timeline":
        coordinate = with_dates(coordinate)
        values, unit = np.asarray(coordinate.values), units_of(coordinate)
        if values.dtype.kind == "O" and all(isinstance(x, datetime.date) for x in values.flat):
            dates = [in_utc(day) if day == day else None for day in values.flat]
            values = np.array(dates, "M8[us]").reshape(values.shape)
        if values.dtype.kind in "iuf":
            numbers = _as_written(values)
            if seconds := seconds_in(unit):
                return cls("durations", values, numbers * seconds * 1e6)
            return cls("numbers", values, numbers, unit)
        if values.dtype.kind in "mM":
            counts = values.astype(f"{values.dtype.kind}8[us]").astype(float)
            kind = "dates" if values.dtype.kind == "M" else "durations"
            zone = coordinate.attrs.get("time_zone") if kind == "dates" else None
            return cls(kind, values, np.where(np.isnat(values), np.nan, counts), zone=zone)
        present = np.array([hasattr(time, "calendar") for time in values.flat]).reshape(
            values.shape
        )
        if not present.any():
            raise ValueError(
                f"{name} holds values such as {values.flat[0]!r}. They must be dates, "
                "durations or numbers; convert text with pandas.to_datetime."
            )
        import cftime

        calendar, numbers = values[present][0].calendar, np.full(values.shape, np.nan)
        numbers[present] = cftime.date2num(values[present], "microseconds since 1970-01-01")
        return cls("dates" if calendar in _REAL_CALENDARS else f"{calendar} dates", values, numbers)

    @property
    def description(self) -> str:
        return f"{self.kind} in {self.unit!r}" if self.unit else self.kind

    def fits(self, other: "Timeline") -> bool:
        return self.kind == other.kind and (
            self.unit == other.unit or not (self.unit and other.unit)
        )

    def index(self) -> Any:
        """Those that are not missing as pandas holds them, in their own zone."""
        index = _as_index(self.values[~np.isnan(self.numbers)])
        return index if self.zone is None else index.tz_localize("UTC").tz_convert(self.zone)

    def on_clock(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """Times on this line as the clocks of its zone show them."""
        if self.zone is None:
            return numbers
        shown = replace(self, values=numbers.astype("M8[us]"), numbers=numbers).index()
        clock = numbers.copy()
        clock[~np.isnan(numbers)] = shown.tz_localize(None).values.astype("M8[us]").astype(float)
        return clock

    def at_month_ends(self) -> bool:
        index = self.index()
        return bool(np.all(np.asarray(index.day) == np.asarray(index.days_in_month)))


@dataclass(frozen=True)
class RecordTimes:
    """A record's times in ascending order, and where each lies in its files, taken in turn."""

    line: Timeline
    places: NDArray[np.intp]

    @classmethod
    def of(cls, name: str, coordinates: Sequence[Coordinate]) -> "RecordTimes":
        first, *_ = lines = [Timeline.of(f"the time of {name}", c) for c in coordinates]
        if odd := next((line for line in lines if not line.fits(first)), None):
            raise ValueError(
                f"the times of {name} are {first.description} in one part and "
                f"{odd.description} in another. They must be of one kind."
            )
        numbers = np.concatenate([line.numbers.reshape(-1) for line in lines])
        mixed = len({line.values.dtype.kind == "O" for line in lines}) > 1
        values = np.concatenate(
            [(_as_dates(line) if mixed else line.values).reshape(-1) for line in lines]
        )
        places = numbers.argsort(kind="stable")[: np.count_nonzero(~np.isnan(numbers))]
        if not len(places):
            raise ValueError(f"every time of {name} is missing, so it holds no truths.")
        if len(twice := np.flatnonzero(np.diff(numbers[places]) == 0)):
            raise ValueError(
                f"{name} has the time {_shown(values[places[twice[0]]])} twice. Keep one, "
                "as .drop_duplicates does."
            )
        return cls(replace(first, values=values[places], numbers=numbers[places]), places)

    def is_ambiguous(self, end: object) -> bool:
        """Whether it is a date such as "01.03.2019", whose day could be taken for its month."""
        dated = self.line.kind.endswith("dates") and isinstance(end, str)
        text = str(end).strip()
        return dated and text[:1].isdigit() and not _CLEAR_DATE.match(text)

    @property
    def span(self) -> str:
        return f"from {_shown(self.line.values[0])} to {_shown(self.line.values[-1])}"

    def nearest(self, wanted: NDArray[np.float64]) -> NDArray[np.intp]:
        """Positions among the ascending times. Of two that are as near, the earlier one."""
        numbers = self.line.numbers
        return np.searchsorted((numbers[:-1] + numbers[1:]) / 2, wanted)

    def find(self, wanted: NDArray[np.float64]) -> NDArray[np.intp]:
        """The place of each time, to within rounding, or -1."""
        numbers, near = self.line.numbers, self.nearest(wanted)
        # Float32 leads of some days are off by a fraction of a second.
        rounding = 1e-7 * abs(numbers).max() if self.line.kind == "numbers" else 1e6
        tolerance = min(rounding, np.diff(numbers).min(initial=np.inf) / 100)
        return np.where(abs(numbers[near] - wanted) <= tolerance, self.places[near], -1)

    def between(self, first: Any, last: Any) -> NDArray[np.intp]:
        """Ends included. As in `.sel`, a date such as "2020" stands for all of that year."""
        dtype = self.line.values.dtype

        def label(end: Any) -> Any:
            if dtype.kind in "iuf" and end is not None:
                return dtype.type(end) if dtype.kind == "f" else float(end)
            return f"{end:04d}" if isinstance(end, int | np.integer) else end

        return self.places[self.line.index().slice_indexer(label(first), label(last))]


def init_and_lead(name: str, labels: Labels) -> tuple[str, str]:
    """The names of a forecast's two coordinates. Either may be a scalar."""
    coords = {key: coord for key, coord in labels.coords.items() if len(coord.dims) <= 1}
    usual = {key: usual_name(key, coord.attrs) for key, coord in coords.items()}
    meant, indexes = meanings(labels), [dim for dim in labels.dims if dim in coords]
    indexes = [dim for dim in indexes if not coords[dim].levels]
    keys = [*indexes, *(key for key in coords if key not in labels.sizes)]
    leads = [
        *(key for key in indexes if labels.read_as.get(key) == TIME),
        *(key for key in keys if usual[key] in LEADS),
        *(key for key in indexes if coords[key].values.dtype.kind == "m" and meant[key] != SAMPLE),
        *(key for key in indexes if meant[key] == TIME and SAMPLE in meant.values()),
    ]
    inits = [
        *(key for key in keys if usual[key] in INITS),
        *(key for key in indexes if meant[key] == SAMPLE),
        *(key for key in keys if usual[key] == "time"),
        *(key for key in indexes if holds_dates(coords[key])),
    ]
    inits = [key for key in inits if key not in leads[:1]]
    if not (inits and leads):
        what, example, standard = (
            ("start times", "init", "forecast_reference_time")
            if leads
            else ("leads", "lead", "forecast_period")
        )
        raise ValueError(
            f"{name} has coordinates {tuple(labels.coords)}, and none is known to hold "
            f"its {what}. Call that one {example!r}, or give it the standard_name {standard!r}."
        )
    return inits[0], leads[0]


def time_of(name: str, labels: Labels) -> str:
    """The name of a record's time coordinate. It is a scalar in a file of one time."""
    coords = {key: coord for key, coord in labels.coords.items() if len(coord.dims) <= 1}
    meant, indexes = meanings(labels), [dim for dim in labels.dims if dim in coords]
    found = [
        *(key for key in indexes if meant[key] == TIME),
        *(key for key in indexes if holds_dates(coords[key]) or meant[key] == SAMPLE),
        *(key for key in coords if usual_name(key, coords[key].attrs) in ("valid_time", "time")),
    ]
    if not found:
        raise ValueError(
            f"{name} must be one record [time, *space] with a coordinate along its time, "
            f"and it has dimensions {labels.dims} and coordinates {tuple(labels.coords)}. Call "
            "that one 'time', or give it the attribute axis='T'."
        )
    # In GRIB, `time` is the start of the analysis or the short forecast that made each frame.
    valid = coords.get("valid_time")
    return "valid_time" if valid and valid.dims == coords[found[0]].dims else found[0]


def valid_times(init: Timeline, lead: Coordinate, record: Timeline) -> NDArray[np.float64]:
    """init + lead on the record's timeline, as [init, lead]."""
    leads, unit = np.asarray(lead.values).reshape(-1), units_of(lead)
    starts = init.numbers.reshape(-1, 1)
    if leads.dtype.kind not in "iufm":
        raise ValueError(
            f"the leads are values such as {_shown(leads[0])}. They must be durations, "
            "or numbers with units."
        )
    if init.kind == "numbers":
        if leads.dtype.kind == "m":
            raise no_duration(init)
        return starts + _as_written(leads) * _unit_ratio(unit, init.unit or record.unit)
    if leads.dtype.kind == "m":
        return starts + Timeline.of("lead", lead).numbers.reshape(-1)
    if not (months := months_in(unit)):
        return starts + _as_written(leads) * _microseconds_in(unit)
    counts = _as_written(leads) * months
    if init.kind == "360_day dates":
        return starts + counts * 30 * DAY
    if init.kind == "durations" or not np.allclose(counts, counts.round(), rtol=0, atol=1e-3):
        raise ValueError(
            f"the leads are {leads[:3]} {unit}, and months differ in length. Give whole "
            "months after a date, or leads in days."
        )
    ends = init.at_month_ends() and record.at_month_ends()
    return np.stack([_months_later(init, round(n), ends) for n in counts], 1)


def no_duration(line: Timeline) -> ValueError:
    return ValueError(
        f"the start times are plain numbers, such as {line.values.flat[0]}, so "
        "no duration can be added to them. Make them dates, or give the leads as numbers "
        "in their unit and no lead_offset."
    )


def _months_later(init: Timeline, months: int, ends: bool) -> NDArray[np.float64]:
    """The same day of the month, or its last if there is none or if `ends`."""
    import pandas  # type: ignore[import-untyped, unused-ignore]

    present = ~np.isnan(init.numbers.reshape(-1))
    index = init.index()
    if init.values.dtype.kind == "M":
        later = index + pandas.DateOffset(months=months)
        later = later + pandas.offsets.MonthEnd(0) if ends else later
    else:
        firsts = _as_index(np.array([date.replace(day=1) for date in index])).shift(months, "MS")
        later = [
            first.replace(day=first.daysinmonth if ends else min(date.day, first.daysinmonth))
            for first, date in zip(firsts, index, strict=True)
        ]
    numbers = np.full(present.shape, np.nan)
    numbers[present] = Timeline.of("init", Coordinate((), np.asarray(later), {})).numbers
    return numbers


def offset_text(offset: Any) -> str:
    """One spelling for a lead offset. None is not 0, which lets stamps overrule periods."""
    if offset is None:
        return _NO_OFFSET
    shift = shift_of(offset) + 0.0
    return f"{shift / 1e6:.15g}s" if shift % _HOUR else f"{shift / _HOUR:.15g}h"


def stated_offset(labels: Labels | None) -> str | None:
    """As `offset_text` gave it, or None if the labels do not say."""
    stated = labels and labels.stated.get(LEAD_OFFSET)
    return str(stated.values.flat[0]) if stated else None


def offset_to_use(given: str | None, kept: str | None, keeper: str = "band") -> str | None:
    """`kept` is the text that a band or a state has, if any. Another offset is refused."""
    if kept is None:
        return given
    if given is not None and offset_text(given) != kept:
        raise ValueError(
            f"--lead-offset is {given}, but the {keeper} was made with {kept}, and other truths "
            "would be taken. Leave it out."
        )
    return None if kept == _NO_OFFSET else kept


def shift_of(offset: Any) -> float:
    """A lead offset in microseconds."""
    import pandas

    try:
        length = pandas.Timedelta(0 if offset is None else offset) / pandas.Timedelta(1, "us")
    except (TypeError, ValueError):
        length = np.nan
    if np.isnan(length) or _UNCLEAR_DURATION.fullmatch(str(offset)):
        raise ValueError(
            f"lead_offset is {offset!r}. It must be a duration with a unit, such as '-12h' or "
            "'1.5 days'."
        )
    return float(length)


def _microseconds_in(unit: str) -> float:
    import pandas

    if seconds := seconds_in(unit):
        return seconds * 1e6
    try:
        return float(pandas.Timedelta(f"1 {unit or '?'}") / pandas.Timedelta(1, "us"))
    except ValueError:
        stated = f"have the units {unit!r}, which are not of time" if unit else "have no units"
        raise ValueError(
            f"the leads {stated}, so they cannot be added to the start times. Set the "
            "lead's attribute 'units' to 'hours', 'days' or 'months', for example."
        ) from None


def _unit_ratio(lead_unit: str, time_unit: str) -> float:
    """Numbers that state no unit are taken to be in the others'."""
    time_unit = time_unit.partition(" since ")[0]
    if not (lead_unit and time_unit) or lead_unit == time_unit:
        return 1
    for length in (months_in, seconds_in):
        if (ours := length(lead_unit)) and (theirs := length(time_unit)):
            return ours / theirs
    raise ValueError(
        f"the leads are in {lead_unit!r} and the times in {time_unit!r}, which have no "
        "fixed ratio. Give both in one unit, or make the times dates."
    )


def _as_written(values: NDArray[Any]) -> NDArray[np.float64]:
    """0.1 in float32 means 0.1."""
    return (values.astype(str) if values.dtype == np.float32 else values).astype(float)


def _as_dates(line: Timeline) -> NDArray[Any]:
    return line.numbers.astype("M8[us]")


def _as_index(values: NDArray[Any]) -> Any:
    import pandas
    import xarray

    return xarray.CFTimeIndex(values) if values.dtype.kind == "O" else pandas.Index(values)


def holds_dates(coordinate: Coordinate) -> bool:
    values = coordinate.values
    objects = values.dtype.kind == "O" and any(hasattr(x, "year") for x in np.ravel(values))
    return values.dtype.kind == "M" or objects or " since " in units_of(coordinate)


def _shown(time: Any) -> str:
    return np.datetime_as_string(time, "auto") if isinstance(time, np.datetime64) else str(time)
