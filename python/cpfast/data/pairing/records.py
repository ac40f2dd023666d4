"""One long record, shown at the times that forecasts are valid for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.lazy import LazyArray, Positions, as_key
from cpfast.data.choice import shortened
from cpfast.data.pairing.valid_times import (
    RecordTimes,
    Timeline,
    init_and_lead,
    time_of,
    valid_times,
)
from cpfast.errors import warn
from cpfast.labels.dimensions import CHANNEL, SAMPLE, SPACE, TIME, meanings, same_dims
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels, taken
from cpfast.labels.matching import Match, match

_MEAN_BYTES = 2**22
"""How much of a record is read at a time for its mean."""


@dataclass(frozen=True, eq=False)
class Pairing:
    """Which frame of a record is the truth of each forecast. Making one reads no values."""

    labels: Labels
    """The truth's: the forecast's, without a member dimension."""
    dims: tuple[str, ...]
    """The dimensions along which the valid time varies."""
    places: NDArray[np.intp]
    """On `dims`, the frame among those of `parts` in turn, or -1 if the record lacks it."""
    parts: Sequence[LazyArray]
    """The record as [time, *frame], with each frame in the forecast's order."""
    times: RecordTimes
    name: str

    @classmethod
    def of(
        cls,
        forecast: Labels,
        record: Sequence[LazyArray],
        *,
        lead_offset: Any = None,
        name: str = "record",
        by_position: bool = False,
    ) -> "Pairing":
        """`record` may be in several parts, in any order. `by_position` is as for `match`."""
        keys = [time_of(name, part.labels) for part in record]
        stamps = [part.labels.coords[key] for part, key in zip(record, keys, strict=True)]
        times = RecordTimes.of(name, stamps)
        init_key, lead_key = init_and_lead("forecast", forecast)
        init, lead = forecast.coords[init_key], forecast.coords[lead_key]
        starts = Timeline.of(f"{init_key!r} of forecast", init)
        if not starts.fits(times.line):
            raise ValueError(
                f"{init_key!r} of forecast holds {starts.description}, but {keys[0]!r} of "
                f"{name} holds {times.line.description}. Bring them to one kind; for calendars, "
                "see .convert_calendar."
            )
        valid = valid_times(starts, lead, lead_offset, times.line)
        places = times.find(valid)
        _check_found(name, f"{init_key} + {lead_key}", lead, valid, places, times)
        dims = tuple(dict.fromkeys((*init.dims, *lead.dims)))
        if init.dims and init.dims == lead.dims:  # They are stacked into one dimension.
            places = places.diagonal()
        frames = [
            part.labels.only([dim for dim in part.labels.dims if dim not in stamp.dims])
            for part, stamp in zip(record, stamps, strict=True)
        ]
        frame = forecast.only([dim for dim in forecast.dims if dim not in dims])
        members = _member_dims(frame, frames[0], by_position)
        frame = frame.only([dim for dim in frame.dims if dim not in members])
        parts = [
            _as_frames(name, part, stamp.dims, frame, by_position)
            for part, stamp in zip(record, stamps, strict=True)
        ]
        labels = forecast.only([dim for dim in forecast.dims if dim not in members])
        places = places.reshape([forecast.sizes[dim] for dim in dims])
        return cls(labels, dims, places, parts, times, name)

    @property
    def frame(self) -> Labels:
        return self.labels.only([dim for dim in self.labels.dims if dim not in self.dims])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *(part.dtype for part in self.parts))

    def missing(self) -> str | None:
        """A sentence that counts the missing truths, if there are any."""
        if not (count := int((self.places < 0).sum())):
            return None
        return (
            f"{count} of {self.places.size} truths are missing from {self.name}, which runs "
            f"{self.times.span}."
        )

    def base_period(self, first: Any, last: Any, option: str = "climatology") -> NDArray[np.intp]:
        """The record's frames from one time to another, ends included."""
        try:
            base = self.times.between(first, last)
        except (TypeError, KeyError, ValueError) as error:
            raise ValueError(
                f"{option} is from {first!r} to {last!r}, which are not times like "
                f"those of {self.name}. It runs {self.times.span}."
            ) from error
        if not len(base):
            raise ValueError(
                f"no time of {option} is among the times of {self.name}, which runs "
                f"{self.times.span}."
            )
        if np.isin(self.places, base).any():
            warn(
                f"{option} overlaps the forecasts' times, so it is fitted on the samples "
                "themselves, and the guarantee is only approximate."
            )
        return base

    def climatology(self, first: Any, last: Any, option: str = "climatology") -> Coordinate:
        """Each cell's mean over those times, in float64. Missing values are passed over."""
        base, frame = self.base_period(first, last, option), self.frame
        total, count = np.zeros((2, *frame.sizes.values()))
        step = max(1, _MEAN_BYTES // (total.size * self.dtype.itemsize))
        for start in range(0, len(base), step):
            for values in self._frames(base[start : start + step], {}):
                present = ~np.isnan(values)
                total, count = total + np.where(present, values, 0), count + present
        with np.errstate(invalid="ignore"):
            mean = np.asarray(total / count)
        real = [dim for dim in frame.dims if dim not in frame.added]
        mean = mean.reshape([frame.sizes[dim] for dim in real])
        return Coordinate(tuple(real), mean, period_attributes(first, last))

    def on_frame(self, mean: LazyArray, *, by_position: bool = False) -> Coordinate:
        """A climatology that was worked out earlier, such as a band's, in the forecast's order."""
        frame = self.frame
        found = match(
            CLIMATOLOGY, mean.labels, "forecast", frame, broadcast=True, by_position=by_position
        )
        placed = mean.placed(found, frame)
        real = [dim for dim in frame.dims if dim not in frame.added]
        values = np.broadcast_to(placed.read(), [*frame.sizes.values()]).astype(float)
        return Coordinate(tuple(real), values.reshape([frame.sizes[dim] for dim in real]), {})

    def truth(self, climatology: Coordinate | None = None) -> LazyArray:
        """On `labels`, with NaN where the record lacks the time, and less the climatology."""
        frame = self.frame
        mean = None if climatology is None else climatology.values.reshape([*frame.sizes.values()])

        def read(positions: Sequence[Positions], _: object) -> NDArray[Any]:
            when, cells = positions[: len(self.dims)], positions[len(self.dims) :]
            places = np.asarray(self.places[np.ix_(*map(np.array, when))])
            values = self._frames(places.reshape(-1), dict(zip(frame.dims, cells, strict=True)))
            if mean is not None:
                part = mean[np.ix_(*map(np.array, cells))]
                np.subtract(values, part, out=values, casting="same_kind")
            return values.reshape((*places.shape, *values.shape[1:]))

        # The record may label cells that the forecast leaves bare.
        own = self.parts[0].labels.only(frame.dims).coords
        coords = {key: each for key, each in own.items() if each.dims} | self.labels.coords
        coords.pop(CLIMATOLOGY, None)
        coords |= {} if climatology is None else {CLIMATOLOGY: climatology}
        stored = replace(self.labels, coords=coords).only([*self.dims, *frame.dims])
        return LazyArray.from_reader(stored, self.dtype, read).transposed(self.labels.dims)

    def _frames(self, places: NDArray[np.intp], cells: dict[str, Positions]) -> NDArray[Any]:
        """New memory. A frame that several forecasts share is read once."""
        sizes = [len(cells.get(dim, range(size))) for dim, size in self.frame.sizes.items()]
        distinct, back = np.unique(places, return_inverse=True)
        out, start = np.empty((len(distinct), *sizes), self.dtype), 0
        out[distinct < 0] = np.nan
        for part in self.parts:
            first, last = np.searchsorted(distinct, [start, start + part.shape[0]])
            if first < last:
                chosen = {dim: as_key(each) for dim, each in cells.items()}
                chosen[part.labels.dims[0]] = distinct[first:last] - start
                out[first:last] = part.select(chosen).read()
            start += part.shape[0]
        return out if np.array_equal(distinct, places) else taken(out, {0: back})


def period_attributes(first: Any, last: Any) -> dict[str, str]:
    return {"long_name": "mean taken off the record", "first": str(first), "last": str(last)}


def _member_dims(frame: Labels, record: Labels, by_position: bool) -> list[str]:
    """Those that the record lacks, if they are not plainly space or channels."""
    shared = same_dims(record, frame, by_position=by_position).values()
    meant = meanings(frame)
    return [
        dim
        for dim in frame.dims
        if dim not in shared and dim not in frame.added and meant[dim] not in {CHANNEL, *SPACE}
    ]


def _as_frames(
    name: str,
    part: LazyArray,
    time: tuple[str, ...],
    frame: Labels,
    by_position: bool,
) -> LazyArray:
    own = part.labels.only([dim for dim in part.labels.dims if dim not in time])
    samples = [dim for dim, role in own.read_as.items() if role in (SAMPLE, TIME)]
    if (count := math.prod(own.sizes[dim] for dim in samples)) > 1:
        raise ValueError(f"{name} must be one record [time, *space], but it has {count} samples.")
    own = own.only([dim for dim in own.dims if dim not in samples])
    found = match(name, own, "forecast", frame, by_position=by_position)
    target = replace(frame, sizes={"time in the record": 1} | frame.sizes)
    names = dict.fromkeys(time, target.dims[0]) | found.names
    return part.placed(Match(names, found.moves), target)


def _check_found(
    name: str,
    what: str,
    lead: Coordinate,
    valid: NDArray[np.float64],
    places: NDArray[np.intp],
    times: RecordTimes,
) -> None:
    empty = (places < 0).all(0)
    if not empty.any():
        return
    advice, numbers = "", times.line.numbers
    inside = valid[:, empty][(valid[:, empty] >= numbers[0]) & (valid[:, empty] <= numbers[-1])]
    if len(inside) and times.line.kind != "numbers":
        hours = np.unique((numbers[times.nearest(inside)] - inside) / 3600e6, return_counts=True)
        advice = (
            " The times fall between its own. If it stamps the same periods otherwise, shift them "
            f"with lead_offset='{hours[0][hours[1].argmax()]:g}h' (--lead-offset)."
        )
    among = f"among the times of {name}, which runs {times.span}.{advice}"
    if empty.all():
        raise ValueError(f"no {what} is {among}")
    leads = dict.fromkeys(map(str, np.asarray(lead.values).reshape(-1)[empty]))
    warn(
        f"every truth is missing at lead {shortened(leads, 4)}, so a band has no radius "
        f"there. No such {what} is {among}"
    )
