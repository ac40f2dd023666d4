"""One long record, shown at the times that forecasts are valid for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.lazy import LazyArray, Positions, as_key
from cpfast.data.choice import shortened
from cpfast.errors import warn
from cpfast.labels.dimensions import (
    CHANNEL,
    LEADS,
    SAMPLE,
    SPACE,
    TIME,
    meanings,
    same_dims,
    usual_name,
)
from cpfast.labels.labels import CLIMATOLOGY, FITTED, LEAD_OFFSET, Coordinate, Labels, taken
from cpfast.labels.matching import Match, match, part_of_field
from cpfast.labels.periods import SIDES, RecordPeriods, is_side, sides_of, spans_of
from cpfast.labels.quantities import PLACES, QUANTITY, check_same_quantity, check_same_scalars
from cpfast.labels.times import with_dates
from cpfast.labels.valid_times import (
    DAY,
    RecordTimes,
    Timeline,
    init_and_lead,
    shift_of,
    time_of,
    valid_times,
)

_MEAN_BYTES = 2**22
"""How much of a record is read at a time for its mean."""
_ANOMALY = "_anomaly"  # As CF ends a standard name.
_VALID = "valid_time"
_IN_PLACE = Match({}, {})
_SIGNED = 12
"""How many of a cycle's entries go into its signature."""
_SIGNATURE = "signature of the seasonal mean taken off the record"


@dataclass(frozen=True, eq=False)
class Pairing:
    """Which frame of a record is the truth of each forecast. Making one reads no values.

    Where the record's parts read as dask arrays, so do the truth and the climatology.
    """

    labels: Labels
    """The truth's: the forecast's without a member dimension, but with the record's units."""
    dims: tuple[str, ...]
    """The dimensions along which the valid time varies."""
    places: NDArray[np.intp]
    """On `dims`, the frame among those of `parts` in turn, or -1 if the record lacks it."""
    parts: Sequence[LazyArray]
    """The record as [time, *frame], with each frame in the forecast's order."""
    times: RecordTimes
    name: str
    anomalies: bool
    """Whether the forecast's standard name says that a climatology was taken off it."""
    needed: NDArray[np.bool_]
    """Like `places`: false where a forecast is for no period, and so can have no truth."""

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
        periods = RecordPeriods.of(name, times, [part.labels for part in record], keys)
        valid = valid_times(starts, lead, times.line)
        spans = spans_of(forecast, init_key, lead_key, starts, times.line, valid)
        places, needed = periods.find(valid, spans, lead_offset), spans[0] != spans[1]
        valid = valid + shift_of(lead_offset)
        _check_found(name, f"{init_key} + {lead_key}", lead, valid, places, times)
        dims = tuple(dict.fromkeys((*init.dims, *lead.dims)))
        if init.dims and init.dims == lead.dims:  # They are stacked into one dimension.
            places, needed = places.diagonal(), needed.diagonal()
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
        labels = replace(labels, stated=_stated(name, parts))
        places = places.reshape([forecast.sizes[dim] for dim in dims])
        needed = needed.reshape(places.shape)
        return cls(labels, dims, places, parts, times, name, _are_anomalies(forecast), needed)

    @classmethod
    def of_each_time(cls, frame: Labels, record: Sequence[LazyArray], name: str) -> "Pairing":
        """As for a forecast at each of the record's times. Its truth is the record, on `frame`."""
        keys = [time_of(name, part.labels) for part in record]
        parts = [*zip((part.labels for part in record), keys, strict=True)]
        times, first = RecordTimes.of(name, [x.coords[key] for x, key in parts]), parts[0]
        attrs = with_dates(first[0].coords[first[1]]).attrs
        coords = {_VALID: Coordinate((_VALID,), times.line.values, attrs)}
        if all(sides := [sides_of(*part) for part in parts]):
            for side, own in zip(SIDES, zip(*sides, strict=True), strict=True):
                values = np.concatenate([x.values.reshape(-1) for x in own])[times.places]
                coords[_VALID + side] = Coordinate((_VALID,), values, own[0].attrs)
        frames = [
            _as_frames(name, part, part.labels.coords[key].dims, frame, True)
            for part, key in zip(record, keys, strict=True)
        ]
        labels = Labels(
            {_VALID: len(times.places)} | frame.sizes,
            {key: x for key, x in frame.coords.items() if x.dims} | coords,
            {_VALID: SAMPLE} | frame.read_as,
            frame.added,
            _stated(name, frames),
        )
        needed = np.ones(len(times.places), bool)
        return cls(
            labels, (_VALID,), times.places, frames, times, name, _are_anomalies(frame), needed
        )

    def stating_offset(self, text: str) -> "Pairing":
        """The same, with a truth that tells its band of the lead offset."""
        stated = self.labels.stated | {LEAD_OFFSET: Coordinate((), np.array(text), {})}
        return replace(self, labels=replace(self.labels, stated=stated))

    @property
    def frame(self) -> Labels:
        return self.labels.only([dim for dim in self.labels.dims if dim not in self.dims])

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *(part.dtype for part in self.parts))

    def missing(self) -> str | None:
        """A sentence that counts the missing truths, if there are any."""
        if not (count := int((self.needed & (self.places < 0)).sum())):
            return None
        return (
            f"{count} of {self.needed.sum()} truths are missing from {self.name}, which runs "
            f"{self.times.span}."
        )

    def base_period(self, first: Any, last: Any, option: str = "climatology") -> NDArray[np.intp]:
        """The record's frames from one time to another, ends included."""
        if any(map(self.times.is_ambiguous, (first, last))):
            raise ValueError(
                f"{option} is from {first!r} to {last!r}, which is ambiguous: the day or the month "
                "could come first. Write the year first, as in '2019-03-01'."
            )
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
        return base

    def climatology(
        self, first: Any, last: Any, option: str = "climatology", *, at_once: bool = False
    ) -> Coordinate:
        """Each cell's mean over those times, in float64. Missing values are passed over.

        `at_once` is for a dask record, which has chunks of its own.
        """
        base, cells = self.base_period(first, last, option), math.prod(self.frame.sizes.values())
        step = len(base) if at_once else max(1, _MEAN_BYTES // (cells * self.dtype.itemsize))
        total, count = np.zeros(()), np.zeros(())
        for start in range(0, len(base), step):
            values = self._frames(base[start : start + step], {})
            total = total + np.nansum(values, 0, dtype=float, keepdims=True)
            count = count + (~np.isnan(values)).sum(0)
        attrs = {"long_name": "mean taken off the record", "first": str(first), "last": str(last)}
        if np.isin(self.places, base).any():
            attrs[FITTED] = "on the samples"
            warn(
                f"{option} overlaps the forecasts' times, so it is fitted on the samples "
                "themselves, and the band will say that its coverage is only approximate."
            )
        return self._as_coordinate(total / np.where(count > 0, count, np.nan), attrs)

    def with_frames(
        self, cycle: Sequence[LazyArray], dim: str, places: NDArray[np.intp]
    ) -> "Pairing":
        """The same forecasts against the frames of a climatology, which lie along `dim`."""
        frame = self.frame
        parts = [_as_frames(CLIMATOLOGY, part, (dim,), frame, False) for part in cycle]
        check_same_quantity(CLIMATOLOGY, parts[0].labels, self.name, frame, _IN_PLACE, ["units"])
        return replace(self, parts=parts, places=places)

    def signature(self) -> Coordinate:
        """What a band keeps of a cycle, which may be a thousand fields, to tell it from another."""
        count = sum(part.shape[0] for part in self.parts)
        chosen = np.unique(np.linspace(0, count - 1, _SIGNED).astype(np.intp))
        # Equal weights would cancel the cycle itself.
        weights = np.arange(1.0, len(chosen) + 1)
        mean = sum(w * self._frames(chosen[[i]], {}).astype(float) for i, w in enumerate(weights))
        return self._as_coordinate(mean / weights.sum(), {"long_name": _SIGNATURE})

    def on_frame(
        self, mean: LazyArray, attrs: dict[str, Any], *, by_position: bool = False
    ) -> Coordinate:
        """A climatology that was worked out earlier, such as a band's, in the forecast's order."""
        if attrs.get("long_name") == _SIGNATURE:
            raise ValueError(
                "the band's climatology is seasonal, and a band keeps only a signature of such a "
                "one. Take the truths from cpfast.pair, with the climatology itself."
            )
        frame = self.frame
        mean = _cut_to(mean, mean.labels, frame, by_position)
        found = match(
            CLIMATOLOGY, mean.labels, "forecast", frame, broadcast=True, by_position=by_position
        )
        placed = mean.placed(found, frame)
        check_same_quantity(CLIMATOLOGY, placed.labels, self.name, frame, _IN_PLACE, ["units"])
        check_same_scalars(CLIMATOLOGY, mean.labels, "forecast", frame, only=PLACES)
        values = np.broadcast_to(placed.read(), [*frame.sizes.values()]).astype(float)
        return self._as_coordinate(values, attrs)

    def truth(
        self, climatology: Coordinate | None = None, cycle: "Pairing | None" = None
    ) -> LazyArray:
        """On `labels`, with NaN where the record lacks the time, and less the climatology.

        If that has a `cycle`, the coordinate is only its signature.
        """
        frame = self.frame
        mean = None if climatology is None else climatology.values.reshape([*frame.sizes.values()])

        def read(positions: Sequence[Positions], _: object) -> NDArray[Any]:
            when, cells = positions[: len(self.dims)], positions[len(self.dims) :]
            places = np.asarray(self.places[np.ix_(*map(np.array, when))])
            chosen = dict(zip(frame.dims, cells, strict=True))
            values = self._frames(places.reshape(-1), chosen)
            if cycle is not None:
                values -= cycle._frames(
                    np.ravel(cycle.places[np.ix_(*map(np.array, when))]), chosen
                )
            elif mean is not None:
                values -= taken(mean, dict(enumerate(map(np.array, cells))))
            values = values.astype(self.dtype, copy=False)
            return values.reshape((*places.shape, *values.shape[1:]))

        # The record may label cells that the forecast leaves bare.
        own = self.parts[0].labels.only(frame.dims).coords
        coords = {key: coord for key, coord in own.items() if coord.dims} | self.labels.coords
        coords.pop(CLIMATOLOGY, None)
        stated = dict(self.labels.stated)
        if climatology is not None:
            coords[CLIMATOLOGY] = climatology
            if self.anomalies and (standard := stated.get("standard_name")):
                names = [x and x.removesuffix(_ANOMALY) + _ANOMALY for x in standard.values.flat]
                stated["standard_name"] = standard._replace(
                    values=np.reshape(names, standard.values.shape)
                )
        stored = replace(self.labels, coords=coords, stated=stated).only([*self.dims, *frame.dims])
        return LazyArray.from_reader(stored, self.dtype, read).transposed(self.labels.dims)

    def _as_coordinate(self, mean: Any, attrs: dict[str, str]) -> Coordinate:
        frame = self.frame
        sizes = {dim: size for dim, size in frame.sizes.items() if dim not in frame.added}
        return Coordinate((*sizes,), mean.reshape((*sizes.values(),)), attrs)

    def _frames(self, places: NDArray[np.intp], cells: dict[str, Positions]) -> NDArray[Any]:
        """New memory. A frame that several forecasts share is read once."""
        sizes = [len(cells.get(dim, range(size))) for dim, size in self.frame.sizes.items()]
        distinct, back = np.unique(places, return_inverse=True)
        pieces, start = [np.full(((distinct < 0).sum(), *sizes), np.nan, self.dtype)], 0
        for part in self.parts:
            first, last = np.searchsorted(distinct, [start, start + part.shape[0]])
            if first < last:
                chosen = {dim: as_key(positions) for dim, positions in cells.items()}
                chosen[part.labels.dims[0]] = distinct[first:last] - start
                pieces.append(part.select(chosen).read())
            start += part.shape[0]
        out = np.concatenate(pieces)
        del pieces  # Before a second copy is made.
        return out if np.array_equal(distinct, places) else taken(out, {0: back})


def _are_anomalies(forecast: Labels) -> bool:
    standard = forecast.stated.get("standard_name")
    return standard is not None and bool(np.char.endswith(standard.values, _ANOMALY).all())


def _stated(name: str, parts: Sequence[LazyArray]) -> dict[str, Coordinate]:
    """The units and names that a record's parts give their values, on which they must agree."""
    known = parts[0].labels
    for number, part in enumerate(parts[1:], 2):
        check_same_quantity(
            f"part {number} of {name}", part.labels, "an earlier part", known, _IN_PLACE, QUANTITY
        )
        known = replace(known, stated=part.labels.stated | known.stated)
    return known.stated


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
    part = _cut_to(part, own, frame, by_position)
    own = part.labels.only([dim for dim in own.dims if dim in part.labels.sizes])
    found = match(name, own, "forecast", frame, by_position=by_position)
    # An analysis may state its own lead of 0, which is no reason to refuse it.
    scalars = {
        key: x
        for key, x in own.coords.items()
        if usual_name(key, x.attrs) not in LEADS and not is_side(key, own.coords)
    }
    check_same_scalars(name, replace(own, coords=scalars), "forecast", frame)
    target = replace(frame, sizes={"time in the record": 1} | frame.sizes)
    names = dict.fromkeys(time, target.dims[0]) | found.names
    return part.placed(Match(names, found.moves), target)


def _cut_to(array: LazyArray, own: Labels, frame: Labels, by_position: bool) -> LazyArray:
    """The levels and the area that the forecast has. `own` are the labels of one of its frames."""
    names = same_dims(frame, own, by_position=by_position)
    if not (part := part_of_field(frame, own, names)):
        return array
    cut = array.select({dim: np.reshape(positions, -1) for dim, positions in part.items()})
    # The forecast has such a level as a scalar coordinate.
    gone = [dim for dim in part if dim not in names.values()]
    return cut.transposed([dim for dim in cut.labels.dims if dim not in gone])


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
    if (
        len(inside)
        and times.line.kind.endswith("dates")
        and np.diff(numbers).min(initial=np.inf) > 27 * DAY
    ):
        # No fixed offset fits months, and the nearest stamp may be the month before's.
        advice = (
            " The times fall between its own. For means of months or years, give the leads in "
            "those units, and the record its time bounds."
        )
    elif len(inside) and times.line.kind != "numbers":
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
