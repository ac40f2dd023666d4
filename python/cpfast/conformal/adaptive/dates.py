"""When the forecasts and the truths of an online band are valid, as their labels tell."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import INITS, LEADS, TIME, meanings, usual_name, usual_names
from cpfast.labels.labels import Coordinate, Labels, moved
from cpfast.labels.valid_times import Timeline, init_and_lead, valid_times
from cpfast.samples.forms import Form, LabelledForm

_MILLISECOND, _SECOND, _MINUTE = 1e3, 1e6, 60e6


class Dates(NamedTuple):
    """The times are numbers on `line`, rounded so that those which mean the same are equal."""

    line: Timeline
    valid: NDArray[np.float64]
    """[n, leads]"""
    start: float
    """The latest time whose truth the first forecast can have known."""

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
    line, dims, valid, start = found
    given, target = form.given, form.target
    dims = tuple(dim for dim in dims if given.sizes[dim] > 1)
    along = [target.dims[0], *([] if axis is None else [target.dims[1 + axis]])]
    placed = [form.found.names[dim] for dim in dims]
    if {*placed} != {dim for dim in along if target.sizes[dim] > 1}:
        return None
    valid = moved(valid.reshape([given.sizes[dim] for dim in dims]), dims, form.found.moves)
    valid = valid.transpose(np.argsort([*map(along.index, placed)]))
    return Dates(line, _rounded(valid, line).reshape(target.sizes[along[0]], -1), start)


def _times(
    name: str, labels: Labels, axis: int | None
) -> tuple[Timeline, tuple[str, ...], NDArray[np.float64], float] | None:
    """The timeline, the dimensions of the valid times, those times, and the start."""
    coords, (init, lead) = labels.coords, _init_and_lead(labels)
    dims = tuple(dict.fromkeys(dim for key in (init, lead) if key for dim in coords[key].dims))
    stated = _named(labels, {"valid_time"})
    if init and lead and not (stated and {*dims} <= {*coords[stated].dims}):
        _refuse_ambiguous(name, labels, init, lead)
        line = Timeline.of(f"{init!r} of {name}", coords[init])
        valid = _later(line, coords[lead])
        if dims and coords[init].dims == coords[lead].dims:  # They are stacked.
            valid = valid.diagonal()
        return line, dims, valid, float(_rounded(line.numbers, line).flat[0])
    if not (key := stated or (axis is None and _record_time(labels))):
        return None
    line = Timeline.of(f"{key!r} of {name}", coords[key])
    if init:
        start = _rounded(Timeline.of(f"{init!r} of {name}", coords[init]).numbers, line).flat[0]
    elif lead:
        back = _later(line, coords[lead]._replace(values=-coords[lead].values))
        start = _rounded(back.max(1), line).min()
    else:
        start = np.nextafter(_rounded(line.numbers, line).min(), -np.inf)
    return line, coords[key].dims, line.numbers, float(start)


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
    lengths = valid_times(line, lead, None, line) - starts
    if line.kind != "numbers":
        lengths = np.where(abs(lengths) > _MINUTE, np.round(lengths / _SECOND) * _SECOND, lengths)
    return np.asarray(starts + lengths)


def _rounded(times: NDArray[Any], line: Timeline) -> NDArray[np.float64]:
    if line.kind.endswith("dates"):
        return np.asarray(np.round(times / _MILLISECOND) * _MILLISECOND)
    return np.char.mod("%.12g", times).astype(float)
