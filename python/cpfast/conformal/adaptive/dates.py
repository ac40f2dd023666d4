"""When the forecasts and the truths of an online band are valid, as their labels tell."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import INITS, LEADS, TIME, meanings, usual_name, usual_names
from cpfast.labels.labels import Coordinate, Labels, is_data_array, moved
from cpfast.labels.periods import SPAN_ROWS, RecordPeriods, Spans, periods_of_monthly_grib, spans_of
from cpfast.labels.valid_times import (
    RecordTimes,
    Timeline,
    init_and_lead,
    shift_of,
    stated_offset,
    valid_times,
)
from cpfast.samples.forms import Form, LabelledForm
from cpfast.samples.predictions import Members, Quantiles

_MILLISECOND, _SECOND, _MINUTE = 1e3, 1e6, 60e6


class Dates(NamedTuple):
    """The times are numbers on `line`, rounded so that those which mean the same are equal."""

    line: Timeline
    valid: NDArray[np.float64]
    """[n, leads]"""
    start: float
    """The latest time whose truth the first forecast can have known."""
    key: str | None
    """The coordinate that holds the valid times, unless they are sums of starts and leads."""

    @property
    def start_is_guessed(self) -> bool:
        """Without a start or a lead, it is the instant before the valid time."""
        return bool(self.start == np.nextafter(self.valid.min(), -np.inf))


def lead_axis(field: Labels | None) -> int | None:
    """The field's axis that is named for the leads, counted from 0."""
    if field is None:
        return None
    named = (dim for dim, role in meanings(field).items() if role == TIME)
    return next((field.dims.index(dim) for dim in named if dim not in field.added), None)


def has_leads(labels: Labels) -> bool:
    """Whether truths are laid out by start and lead, as `pair` gives them, and not as a record."""
    lead = _init_and_lead(labels)[1]
    return bool(LEADS & {*usual_names(labels).values()} or (lead and labels.coords[lead].dims))


def dates_of(name: str, form: Form, axis: int | None) -> Dates | None:
    """None unless each sample has a time, for each lead on the field's `axis` if there is one."""
    if not isinstance(form, LabelledForm) or not (found := _times(name, form.given, axis)):
        return None
    dims, dates = found
    valid = _placed(dates.valid, dims, form, axis)
    return None if valid is None else dates._replace(valid=_rounded(valid, dates.line))


def spans_of_forecast(pred: Any, form: Form, axis: int | None) -> Spans:
    """By lead, for one forecast that has dates."""
    assert isinstance(form, LabelledForm)
    array: Any = pred.array if isinstance(pred, Members) else pred
    array = array.lower if isinstance(array, Quantiles) else array
    months = periods_of_monthly_grib(form.given.coords, array.attrs if is_data_array(array) else {})
    labels = replace(form.given, coords=months | form.given.coords)
    (init, lead), found = _init_and_lead(labels), _times("pred", labels, axis)
    assert found is not None
    (dims, dates), line = found, found[1].line
    if init and lead:  # One start, so the leads are all that varies.
        line = Timeline.of(f"{init!r} of pred", labels.coords[init])
    valid = dates.valid.reshape(1, -1) if init and lead else dates.valid
    spans = spans_of(labels, init, lead, line, line, valid).reshape(SPAN_ROWS, -1)
    return np.concatenate([_placed(row, dims, form, axis) for row in spans])


class Found(NamedTuple):
    """The truths that are awaited."""

    dates: Dates
    """Less any offset, so that they compare with the forecasts'."""
    places: list[tuple[int, float, float]]
    """Each one's flat place in `dates.valid`, the date that awaits it, and when it was known."""


def found_in(
    form: Form,
    dates: Dates,
    awaited: NDArray[np.float64],
    offset: str | None,
    observed: Sequence[float],
) -> Found:
    """`awaited` has a column for each forecast, with its valid time and then its `Spans`.

    A record is searched as `pair` does it. Truths that have been paired go by their valid times.
    """
    assert isinstance(form, LabelledForm)
    labels, valid, key = form.given, dates.valid.reshape(-1), dates.key
    if key is None or dates.valid.shape[1] > 1 or has_leads(labels) or stated_offset(labels):
        until = dict(
            zip(awaited[0].tolist(), np.fmax(awaited[0], awaited[2]).tolist(), strict=True)
        )
        dated = enumerate(valid.tolist())
        return Found(dates, [(i, date, until[date]) for i, date in dated if date in until])
    times = RecordTimes.of("truth", [labels.coords[key]])
    known = valid - (0.0 if offset is None else shift_of(offset))
    dates = dates._replace(valid=known.reshape(-1, 1))
    step = np.diff(np.union1d(observed, known[times.places])).min(initial=np.inf)
    record = RecordPeriods.of("truth", times, [labels], [key], step)
    found = record.find(awaited[0], awaited[1:], offset)
    ends = np.full(len(valid), np.nan)  # A mean is known only at its period's end.
    if record.stated is not None:
        ends[times.places] = record.stated[1]
    elif record.months is not None and record.is_monthly and not np.isnan(awaited[-1]).all():
        stamps = times.line.numbers
        ends[times.places] = record.months[1] - times.line.on_clock(stamps) + stamps
    latest = np.fmax.reduce([awaited[0], awaited[2], known[found], ends[found]])
    rows = zip(found.tolist(), awaited[0].tolist(), latest.tolist(), strict=True)
    return Found(dates, sorted({row for row in rows if row[0] >= 0}))


def _placed(
    times: NDArray[np.float64], dims: tuple[str, ...], form: LabelledForm, axis: int | None
) -> NDArray[np.float64] | None:
    """From the given `dims` to [n, leads], if those are the ones along which they vary."""
    given, target = form.given, form.target
    dims = tuple(dim for dim in dims if given.sizes[dim] > 1)
    along = [target.dims[0], *([] if axis is None else [target.dims[1 + axis]])]
    placed = [form.found.names[dim] for dim in dims]
    if {*placed} != {dim for dim in along if target.sizes[dim] > 1}:
        return None
    times = moved(times.reshape([given.sizes[dim] for dim in dims]), dims, form.found.moves)
    times = times.transpose(np.argsort([*map(along.index, placed)]))
    return times.reshape(target.sizes[along[0]], -1)


def _times(name: str, labels: Labels, axis: int | None) -> tuple[tuple[str, ...], Dates] | None:
    """The dimensions of the valid times, and the dates with those times on them."""
    coords, (init, lead) = labels.coords, _init_and_lead(labels)
    dims = tuple(dict.fromkeys(dim for key in (init, lead) if key for dim in coords[key].dims))
    stated = _named(labels, {"valid_time"})
    if init and lead and not (stated and {*dims} <= {*coords[stated].dims}):
        _refuse_ambiguous(name, labels, init, lead)
        line = Timeline.of(f"{init!r} of {name}", coords[init])
        valid = _later(line, coords[lead])
        if dims and coords[init].dims == coords[lead].dims:  # They are stacked.
            valid = valid.diagonal()
        key = None if coords[lead].values.astype(bool).any() else init
        return dims, Dates(line, valid, float(_rounded(line.numbers, line).flat[0]), key)
    if not (key := stated or (None if axis is not None else _record_time(labels))):
        return None
    line = Timeline.of(f"{key!r} of {name}", coords[key])
    if init:
        start = _rounded(Timeline.of(f"{init!r} of {name}", coords[init]).numbers, line).flat[0]
    elif lead:
        back = _later(line, coords[lead]._replace(values=-coords[lead].values))
        start = _rounded(back.max(1), line).min()
    else:
        start = np.nextafter(_rounded(line.numbers, line).min(), -np.inf)
    return coords[key].dims, Dates(line, line.numbers, float(start), key)


def _init_and_lead(labels: Labels) -> tuple[str | None, str | None]:
    with suppress(ValueError):
        init, lead = init_and_lead("", labels)
        if labels.coords[lead].values.dtype.kind in "iufm" and init != "valid_time":
            return init, lead
    return None, _named(labels, LEADS)


def _named(labels: Labels, names: set[str]) -> str | None:
    return next((k for k, x in labels.coords.items() if usual_name(k, x.attrs) in names), None)


def _record_time(labels: Labels) -> str | None:
    """Its usual name, or else an index of dates, as a table has. A start alone says nothing."""
    indexes = (dim for dim, name in usual_names(labels).items() if name not in INITS)
    dated = (dim for dim in indexes if (x := labels.index(dim)) and x.values.dtype.kind == "M")
    key = _named(labels, {"time", "t", "date"}) or next(dated, None)
    return key if key and not isinstance(labels.coords[key].values.flat[0], str) else None


def _refuse_ambiguous(name: str, labels: Labels, init: str, lead: str) -> None:
    """CF's standard name "time" is the valid time, but one taken from a record may be a start."""
    start, length = labels.coords[init], labels.coords[lead]
    says_valid = init.lower() not in INITS and start.attrs.get("standard_name") == "time"
    if says_valid and not length.dims and length.values.astype(bool):
        raise ValueError(
            f"{name} has {lead} = {length.plain().item()}, and its {init!r} may be when the "
            "forecast starts or when it is valid. Rename it to 'init' or to 'valid_time'."
        )


def _later(line: Timeline, lead: Coordinate) -> NDArray[np.float64]:
    """[times, leads]. Leads in float32 days are off by a fraction of a second."""
    starts = line.numbers.reshape(-1, 1)
    lengths = valid_times(line, lead, line) - starts
    if line.kind != "numbers":
        lengths = np.where(abs(lengths) > _MINUTE, np.round(lengths / _SECOND) * _SECOND, lengths)
    return np.asarray(starts + lengths)


def _rounded(times: NDArray[Any], line: Timeline) -> NDArray[np.float64]:
    if line.kind.endswith("dates"):
        return np.asarray(np.round(times / _MILLISECOND) * _MILLISECOND)
    return np.char.mod("%.12g", times).astype(float)
