"""Sums and means over periods of time: which periods they are, and which of a record's agree.

The periods along a coordinate `time` are held as two more, `time_start` and `time_end`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import LEADS, usual_name
from cpfast.labels.labels import Coordinate, Labels, coordinate_of
from cpfast.labels.times import months_in, units_of, with_dates, with_durations
from cpfast.labels.valid_times import (
    DAY,
    RecordTimes,
    Timeline,
    holds_dates,
    no_duration,
    shift_of,
    valid_times,
)

START, END = SIDES = ("_start", "_end")
_ROUNDING = 1e6  # A second, as by an end at 23:59:59.
_MONTHS_DIFFER = 31 / 28 + 1e-6

Periods = NDArray[np.float64]
"""Starts and ends along the first axis, on a `Timeline`."""
Spans = NDArray[np.float64]
"""What forecasts stand for beside their valid times, as `SPAN_ROWS` rows. The first two are the
start and the end of a period, and are equal if there can be no truth. For leads in months, the
others are the valid time on the forecast's clock, and the months in the leads' unit. The rest
is NaN."""
SPAN_ROWS = 4


def periods_from_bounds(name: str, variable: Any, bounds: Any) -> dict[str, Coordinate]:
    """From the xarray variables of a coordinate and of its CF bounds, if it is a time or a lead."""
    own = coordinate_of(variable)
    is_lead = usual_name(name, own.attrs) in LEADS or own.values.dtype.kind == "m"
    if bounds.shape != (*variable.shape, 2) or not (is_lead or holds_dates(own)):
        return {}
    stated = variable.encoding | variable.attrs | bounds.attrs
    attrs = {k: stated[k] for k in ("units", "calendar") if k in stated}
    attrs = attrs if bounds.dtype.kind in "iuf" else {}
    values = np.sort(bounds.values, -1)
    return {
        name + side: with_durations(with_dates(Coordinate(own.dims, values[..., i], attrs)))
        for i, side in enumerate(SIDES)
    }


def periods_of_monthly_grib(
    coords: Mapping[str, Coordinate], attrs: Mapping[str, Any]
) -> dict[str, Coordinate]:
    """A seasonal forecast in GRIB stamps each month's mean with the first of the next month."""
    if attrs.get("GRIB_dataType") != "fcmean" or not {"valid_time", "step"} <= coords.keys():
        return {}
    ends, steps = with_dates(coords["valid_time"]), with_durations(coords["step"]).values
    months = ends.values.astype("M8[M]")
    whole = months == ends.values
    # With several starts, most pairs of a start and a step have no message.
    monthly = all(whole.any(axis).all() for axis in range(whole.ndim)) and whole.any()
    if not monthly or steps.min() < np.timedelta64(28, "D"):
        return {}
    return {
        f"valid_time{side}": Coordinate(
            ends.dims, np.where(whole, dates, np.datetime64("NaT")).astype("M8[s]"), {}
        )
        for side, dates in zip(SIDES, (months - 1, months), strict=True)
    }


@dataclass(frozen=True)
class RecordPeriods:
    """What each of a record's times stands for, in their ascending order."""

    name: str
    times: RecordTimes
    stated: Periods | None
    """By its bounds."""
    months: Periods | None
    """If it has no bounds and one time a month: those months, on the clock of its own zone."""
    step: float
    """The least time between two of its frames."""

    @classmethod
    def of(
        cls,
        name: str,
        times: RecordTimes,
        parts: Sequence[Labels],
        keys: Sequence[str],
        step: float = np.inf,
    ) -> "RecordPeriods":
        """`step` is that of the record's earlier frames, for one that comes alone."""
        if len(times.places) > 1:
            step = float(np.diff(times.line.numbers).min())
        sides = [sides_of(labels, key) for labels, key in zip(parts, keys, strict=True)]
        if not times.line.kind.endswith("dates"):
            return cls(name, times, None, None, step)
        if all(sides):
            stated = [[Timeline.of(name, x).numbers.reshape(-1) for x in own] for own in sides]
            return cls(name, times, np.concatenate(stated, 1)[:, times.places], None, step)
        if step <= 27 * DAY:
            return cls(name, times, None, None, step)
        index, clock = times.line.index(), times.line.on_clock(times.line.numbers)
        firsts = clock - clock % DAY - (np.asarray(index.day) - 1) * DAY
        months = np.stack([firsts, firsts + np.asarray(index.days_in_month) * DAY])
        return cls(name, times, None, months if np.diff(firsts).all() else None, step)

    @property
    def is_monthly(self) -> bool:
        """A lone frame may be."""
        return 27 * DAY < self.step < 32 * DAY or self.step == np.inf

    def find(self, valid: NDArray[np.float64], spans: Spans, offset: Any) -> NDArray[np.intp]:
        """The place of each forecast's truth, or -1. The offset is yet to be added."""
        if offset is not None and self.times.line.kind == "numbers":
            raise no_duration(self.times.line)
        times, shift = self.times, 0.0 if offset is None else shift_of(offset)
        found = np.where(times.find(valid + shift) >= 0, times.nearest(valid + shift), -1)
        clock, unit = spans[2] + shift, np.nan_to_num(spans[3]).max(initial=0)
        if not np.isnan(spans[0]).all():
            found = self._with_periods(spans[:2], found, offset)
        elif unit and self.stated is not None:
            lengths = self.stated[1] - self.stated[0]
            if ((lengths > 27 * DAY) & (lengths < 32 * DAY * unit)).all():
                found = _holding(times.line.on_clock(self.stated), clock)
        elif unit and self.months is not None and self.is_monthly:
            by_month = _holding(self.months, clock)
            # Equal stamps in two time zones may lie in different months.
            if ((found < 0) | (found == by_month)).all():
                found = by_month
        return np.where(found >= 0, times.places[found], -1)

    def _with_periods(
        self, wanted: Periods, by_stamp: NDArray[np.intp], offset: Any
    ) -> NDArray[np.intp]:
        """The periods decide, unless an offset says which stamps go together."""
        lengths = wanted[1] - wanted[0]
        lasting = lengths > 0  # A sum at lead 0 has no truth.
        own = self.stated
        if own is None and _alike(lengths[lasting], 30 * DAY).all():
            own = self.months
        found = np.where(lasting, by_stamp, -1)
        if own is None:
            # It may be thinned out, so its step is only the most that its periods can be.
            most = min(self.step, lengths[found >= 0].min(initial=np.inf))
            wrong = lengths > most * _MONTHS_DIFFER
            theirs = f"no bounds, so its periods are taken to last at most {_duration(most)}"
        else:
            if offset is None:
                # One stamps a period's start and the other its end, so this is only a neighbour.
                beside = (abs(own[::-1, found] - wanted) <= _ROUNDING).any(0)
                found = np.where(beside & _alike(lengths, own[1, found] - own[0, found]), -1, found)
                ending = np.searchsorted(own[1], wanted[1] - _ROUNDING).clip(max=own.shape[1] - 1)
                found = np.where(
                    lasting & (abs(own[1, ending] - wanted[1]) <= _ROUNDING), ending, found
                )
                wrong = (abs(own[:, found] - wanted) > _ROUNDING).any(0)
            else:
                wrong = ~_alike(lengths, own[1, found] - own[0, found])
            at = np.argmax(wrong & (found >= 0))
            start, end = own[:, found.flat[at]]
            apart = abs(end - wanted[1].flat[at])
            shifted = f" that ends {_duration(apart)} away" if apart > _ROUNDING else ""
            theirs = f"one of {_duration(end - start)}{shifted}"
        if (wrong := wrong & (found >= 0)).any():
            raise ValueError(
                f"forecast has a sum or a mean over a period of {_duration(lengths[wrong][0])}, "
                f"where {self.name} has {theirs}. The periods must agree. Take differences along "
                "the leads, as .diff does, or resample the record, and give each its new bounds."
            )
        return found


def is_side(name: str, coords: Mapping[str, Any]) -> bool:
    """Whether a coordinate holds the starts or the ends of another's periods."""
    return name.endswith(SIDES) and name.rpartition("_")[0] in coords


def sides_of(labels: Labels, key: str) -> list[Coordinate]:
    found = [labels.coords.get(key + side) for side in SIDES]
    return [side for side in found if side is not None] if all(found) else []


def spans_of(
    forecast: Labels,
    init: str | None,
    lead: str | None,
    starts: Timeline,
    record: Timeline,
    valid: NDArray[np.float64],
) -> Spans:
    """For valid times [init, lead]."""
    spans = np.full((SPAN_ROWS, *valid.shape), np.nan)
    if not starts.kind.endswith("dates"):
        return spans
    periods = _forecast_periods(forecast, init, lead, starts, record)
    if periods is not None and (periods[1] > periods[0]).any():
        spans[:2] = np.where(periods[1] > periods[0], periods, 0)
    elif lead and (unit := months_in(units_of(forecast.coords[lead]))):
        spans[2], spans[3] = starts.on_clock(valid), unit
    return spans


def _forecast_periods(
    forecast: Labels, init: str | None, lead: str | None, starts: Timeline, record: Timeline
) -> Periods | None:
    """From the bounds of its leads, or else of its valid times. They broadcast to [init, lead].

    Without a start and a lead, they have the shape of its coordinate "valid_time".
    """
    if not (init and lead):
        sides = sides_of(forecast, "valid_time")
        return np.stack([Timeline.of("valid_time", x).numbers for x in sides]) if sides else None
    if sides := sides_of(forecast, lead):
        # Bounds that state no units are in the leads'.
        sides = [x._replace(attrs=forecast.coords[lead].attrs | x.attrs) for x in sides]
        return np.stack([valid_times(starts, side, record) for side in sides])
    rows, columns = forecast.coords[init].dims, forecast.coords[lead].dims
    for key, valid in forecast.coords.items():
        by_lead = set(columns) <= set(valid.dims) <= {*rows, *columns}
        if key != init and by_lead and holds_dates(valid) and (sides := sides_of(forecast, key)):
            found = np.stack([Timeline.of(key, side).numbers for side in sides])
            if len(valid.dims) == 2:
                return found if valid.dims[:1] == rows else found.swapaxes(1, 2)
            return found.reshape((2, 1, -1) if columns else (2, -1, 1))
    return None


def _holding(periods: Periods, times: NDArray[np.float64]) -> NDArray[np.intp]:
    """The period that each time lies in, or -1."""
    found = np.searchsorted(periods[0], times + _ROUNDING, "right") - 1
    return np.where(times + _ROUNDING / 2 < periods[1, found], found, -1)


def _alike(ours: Any, theirs: Any) -> Any:
    """Whether two lengths differ by no more than months do."""
    return (ours <= theirs * _MONTHS_DIFFER) & (theirs <= ours * _MONTHS_DIFFER)


def _duration(length: float) -> str:
    return f"{length / DAY:g} days" if length > 2 * DAY else f"{24 * length / DAY:g} h"
