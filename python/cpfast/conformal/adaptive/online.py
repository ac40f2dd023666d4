"""Per-cell quantile tracking (Gibbs and Candès 2021; Angelopoulos et al. 2023)."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import Data, Result
from cpfast.conformal.adaptive.dates import (
    Dates,
    dates_of,
    found_in,
    has_leads,
    lead_axis,
    spans_of_forecast,
)
from cpfast.conformal.adaptive.online_file import (
    read_pending,
    read_queues,
    read_tracker,
    write_pending,
    write_tracker,
)
from cpfast.conformal.adaptive.pending import Entry, Pending, Truth, in_turns
from cpfast.conformal.adaptive.tracker import Tracker
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.band_file import (
    check_load,
    create_groups,
    read_band,
    read_groups,
    write_band,
)
from cpfast.conformal.bands.core import BandCore
from cpfast.errors import public, warn
from cpfast.forks import Guarded, lock_of
from cpfast.labels.labels import check_climatology, has_names
from cpfast.labels.periods import SPAN_ROWS
from cpfast.labels.quantities import QUANTITY
from cpfast.labels.tables import is_table
from cpfast.labels.valid_times import Timeline, offset_text, offset_to_use, stated_offset
from cpfast.samples.aligning import as_lazy
from cpfast.samples.call import is_labelled
from cpfast.samples.forms import Form, LabelledForm, form_of
from cpfast.samples.gather import Samples, gather
from cpfast.samples.partitioned import Partitioned, by_stratum
from cpfast.samples.predictions import Prediction
from cpfast.samples.schema import Schema
from cpfast.samples.strata import StrataOption
from cpfast.scoring import ScoreOption
from cpfast.storage.entries import create_file, open_file, read_flag, read_tensor, write_tensor
from cpfast.storage.files import PathLike

_MAX_DELAY = 10_000


@public
class OnlineBand(Guarded):
    """A "cell" band that adapts to forecasts in time order, with no need for exchangeability.

    `issue` each forecast, and `observe` the truths as they come. A radius rises by step · (1 − α)
    with each miss and falls by step · α with each hit. Arrays with dates are matched as `pair`
    matches them, with any `lead_offset` that the band was calibrated with. A forecast's bounds
    depend on no truth from after its start. Threads may share it.

    The guarantee holds in the long run, for any sequence, and says nothing of a single forecast.
    Suppose that a cell's scores and its first radius r lie between 0 and B, and that at most d of
    its forecasts wait at once. After T truths, its missed share is within (40 + d) B / (r √T) of α
    with the automatic step, and within (B / step + d) / T of α with a fixed one.

    Args:
        band: A "cell" band, which gives α, the first radii, and all its options. With strata,
            each has its own radii, and T counts the truths of its own forecasts.
        delays: For arrays without dates: for each lead, the number of `observe` calls after which
            its truth is in, such as `range(1, 11)`. The leads are the field's first axis, unless
            a dimension is named for them. With neither, the whole field is one frame.
        step: By default it is automatic, and needs no tuning: each cell's step follows its scores
            and decays, and all cells learn a common factor from each other's misses. A fixed step
            is a number or an array that broadcasts to the field, in the radius's units.

    Examples:
        >>> errors = np.random.default_rng(0).normal(size=(600, 8))
        >>> band = cpfast.calibrate(0 * errors[:100], errors[:100], 0.1)
        >>> online = cpfast.OnlineBand(band)
        >>> for error in 5 * errors[100:]:
        ...     lower, upper = online.issue(np.zeros(8))
        ...     online.observe(error)
        >>> round(online.coverage, 2)
        0.9
    """

    @torch.inference_mode(False)  # Or the state could be changed only within that mode.
    def __init__(
        self,
        band: Band,
        *,
        delays: Iterable[int] | None = None,
        step: float | Data | Literal["auto"] | None = "auto",
    ) -> None:
        core = _check_band(band)
        labels = core.spec.schema.labels
        if has_names(step) or is_table(step):
            step = form_of(labels).place("step", step)
        axis, counts = lead_axis(labels), None
        if delays is not None:
            axis = axis or 0
            counts = _check_delays(delays, core.guarantee.field, axis)
        self._begin(core, axis, counts, "auto" if step is None else step)

    def _begin(
        self, core: BandCore, axis: int | None, delays: list[int] | None, step: float | Data | str
    ) -> None:
        self._first, self._axis, self._delays = core, axis, delays
        field, labels = core.guarantee.field, core.spec.schema.labels
        if labels is not None:
            # A truth may have another name than its forecasts.
            stated = {key: x for key, x in labels.stated.items() if key in QUANTITY}
            labels = replace(labels, stated=stated)
        self._paired = Schema(field, labels, origin="the band was calibrated")
        kept = [place for place in range(len(field)) if place != axis]
        self._frames = Schema(
            tuple(field[place] for place in kept),
            None if labels is None else labels.only([labels.dims[place] for place in kept]),
            origin="the band has frames",
        )
        self._strata = Partitioned(core.strata or {None: core}, "stratum")
        self._trackers = [*self._strata.map(lambda own: Tracker.of(own, axis, step)).values()]
        self._pending = Pending(
            ~torch.cat([x.by_lead(x.radius[:1]) for x in self._trackers]).isnan()
        )
        self._line: Timeline | None = None
        self._offset = stated_offset(labels)

    @property
    def band(self) -> Band:
        """The band as it stands. Its intervals are not tracked.

        Once a radius has moved it has no guarantee, since the long-run one needs the tracking.
        """
        trackers, spec = self._latest(), self._first.spec
        radii = torch.stack([tracker.radii for tracker in trackers], 1)
        if _counts(trackers).any():
            spec = spec.changed(caveat="adapted", confidence=None)
        return Band(replace(self._first, spec=spec, radii=[*radii]))

    @property
    def time(self) -> int:
        """How many frames have been observed. A date counts once."""
        return self._pending.time

    @property
    def coverage(self) -> float:
        """The covered share of all truths so far, and NaN before the first."""
        covered, observed = _counts(self._latest()).reshape(2, -1).sum(1).double()
        return float(covered / observed)

    @property
    def coverage_by_cell(self) -> Result:
        """Each cell's covered share so far, in the field's shape, and NaN before any truth."""
        covered, observed = _counts(self._latest()).double()
        core = next(iter(self._first.strata.values()), self._first)
        return core.shown(covered / observed)

    @torch.inference_mode(False)
    def issue(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> tuple[Result, Result]:
        """Give bounds for one forecast, and keep them until its truths come.

        The newest forecast may be issued again, which replaces it wherever no truth has come.
        Without dates, that is until the next `observe`. An older one is refused once the radii have
        learnt from a truth after its start.

        Args:
            pred: One forecast, of the field's shape. Its dates are its start plus its leads, as
                for `pair`, or else its coordinate "valid_time".
            scale: Its scale, if the band was calibrated with one.
            strata: Its label, if the band has strata.
            history: The frames that it started from, if the band's fit had those.
            features: The values at each point, if the band's fit had those and does not keep them.

        Returns:
            The lower and the upper bounds, as from `Band.interval`.
        """
        applied = Applied.of(
            self._first, pred, single=True, parts=False, scale=scale, strata=strata,
            history=history, features=features,
        )  # fmt: skip
        samples = applied.samples
        dates = self._dates("pred", samples.form, self._axis)
        if samples.count > 1 or not (dates or samples.form.single):
            raise _not_one("pred", "forecast", samples)
        if dates and np.isnan(dates.valid).any():
            raise ValueError("pred has a missing start or lead, so no truth could meet it.")
        batch, start = applied.whole(), dates.start if dates else math.nan
        spans = spans_of_forecast(pred, samples.form, self._axis).T.tolist() if dates else []
        (label,) = by_stratum(batch, batch.strata)
        stratum = [*self._strata].index(label)
        with lock_of(self):
            pending = self._pending
            self._keep_line("pred", dates)
            if dates and dates.start_is_guessed and pending.begins_with_its_truth(dates.start):
                raise ValueError(
                    "pred has the date of the truth that was just observed, and no lead, so it may "
                    "still carry its input's date. Label it with the date that it is for, or give "
                    "it coordinates 'init' and 'lead'."
                )
            if start < pending.learnt:
                raise ValueError(
                    "pred starts before a truth that the radii have learnt from, so its bounds "
                    "would see its future. Issue forecasts in time order."
                )
            if not dates or pending.is_new(start):
                self._learn(pending.release(start if dates else math.inf))
            bounds, values = self._trackers[stratum].issue(batch)
            valid = dates.valid[0].tolist() if dates else [math.nan] * len(values)
            delays = self._delays or [int(self._axis is None)] * len(values)
            due = [delay and pending.time + delay for delay in delays]
            leads = enumerate(zip(valid, due, values, strict=True))
            entries = [Entry(stratum, lead, start, *rest) for lead, rest in leads]
            for lead, span in enumerate(spans):
                entries[lead] = entries[lead]._replace(span=(*span,))
            pending.add(entries)
        lower, upper = map(samples.form.restore, bounds)
        return lower, upper

    @torch.inference_mode(False)
    def observe(self, truth: Data, *, mask: Data | None = None) -> None:
        """Take truths, and update the radius of each lead that was forecast for them.

        Truths with dates may come late, in any order and more than once. Each cell of a forecast
        meets the first value that comes for its date. It stops waiting once 30 later forecasts and
        30 later truths have come.

        Args:
            truth: With dates, a frame, a record of many frames, or truths by start and lead as
                `pair` gives them. Without, the next frame, which is the field less its leads.
                NaN updates nothing, so that is the frame for a time without data.
            mask: True in the cells that count.
        """
        labels = self._paired.labels
        named = self._axis is not None and labels is not None and is_labelled(truth)
        paired = named and has_leads(as_lazy("truth", truth).labels)
        expect = self._paired if paired else self._frames
        samples = gather(truth=truth, mask=mask, expect=expect, single=True)
        dates = self._dates("truth", samples.form, self._axis if paired else None)
        if not dates and paired:
            raise ValueError(
                "truth has leads but no dates. It must be one frame, of shape "
                f"{self._frames.field}."
            )
        if not (dates or samples.form.single):
            raise _not_one("truth", "frame", samples)
        check_climatology(
            labels, samples.form.given if isinstance(samples.form, LabelledForm) else None
        )
        with lock_of(self):
            self._keep_line("truth", dates)
            if dates:
                self._observe_dated(samples, dates, paired)
            else:
                self._learn(self._pending.take_next(self._read(samples).reshape(-1)))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole state, with the forecasts that await their truths, as one HDF5 file.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        with lock_of(self), create_file(path, "online", overwrite=overwrite) as file:
            write_band(self._first, file.create_group("band"))
            file.attrs.update(time=self.time, automatic=self._trackers[0].automatic)
            if self._axis is not None:
                file.attrs["lead_axis"] = self._axis
            if self._line is not None:
                file.attrs.update(timeline=self._line.kind, time_unit=self._line.unit)
            if self._offset is not None:
                file.attrs["lead_offset"] = self._offset
            if self._delays is not None:
                write_tensor(file, "delays", torch.tensor(self._delays, device="cpu"))
            groups = create_groups(file, self._strata).values()
            for group, tracker in zip(groups, self._trackers, strict=True):
                write_tracker(group, tracker)
            write_pending(file, self._pending)

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str = "cpu",
        score: ScoreOption = None,
        verify: bool = True,
    ) -> "OnlineBand":
        """Read a saved state.

        Args:
            path: A file that `save` wrote.
            device: Where to keep the state.
            score: The `Score` that the band was calibrated with, if it was your own.
            verify: As for `Band.load`.

        Returns:
            An online band that goes on exactly as the saved one would have.
        """
        device = check_load(device, score)
        with open_file(path, "online", verify=verify) as file:
            core, attrs = _check_band(Band(read_band(file["band"], device, score))), file.attrs
            stored, field = read_groups(file, "stratum"), core.guarantee.field
            groups, queued = (
                [stored[label] for label in core.strata or [None]],
                "waiting" not in file,
            )
            axis, delays = attrs.get("lead_axis", 0 if "delays" in file else None), None
            if axis not in (None, *range(len(field))):
                raise OSError(f"lead_axis is {axis!r}, and the field is {field}")
            axis = None if axis is None else int(axis)
            if "delays" in file:
                delays = read_tensor(file, "delays", (field[axis or 0],), "i").tolist()
                delays = _check_delays(delays, field, axis or 0)
            if not isinstance(time := attrs["time"], np.integer) or time < 0:
                raise OSError(f"time is {time!r}, where a count belongs")
            automatic = "forecasts" in groups[0] if queued else read_flag(file, "automatic")
            online = cls.__new__(cls)
            online._begin(core, axis, delays, "auto" if automatic else 1.0)
            online._trackers = trackers = [
                read_tracker(group, blank, framed=queued and not delays)
                for group, blank in zip(groups, online._trackers, strict=True)
            ]
            blank, parts = replace(online._pending, time=int(time)), len(trackers[0].parts)
            online._pending = (
                read_queues(groups, blank, parts, max(delays or [1]), online._frames.field)
                if queued
                else read_pending(file, blank, 2 + parts)
            )
            if "lead_offset" in attrs:
                online._offset = str(attrs["lead_offset"])
            if "timeline" in attrs:
                kind, unit = str(attrs["timeline"]), str(attrs["time_unit"])
                online._line = Timeline(kind, np.empty(0), np.empty(0), unit)
            covered, observed = _counts(trackers)
            most = math.inf if online._line else time
            if not bool(((covered >= 0) & (covered <= observed) & (observed <= most)).all()):
                raise OSError("its counts do not fit one another and its time")
        return online

    def __repr__(self) -> str:
        return (
            f"OnlineBand(tracking {1 - float(self._first.alpha):.10g} in each cell of field "
            f"{self._first.guarantee.field}; coverage {self.coverage:.2%} after {self.time} frames"
            f"{', automatic step' if self._trackers[0].automatic else ''})"
        )

    def _dates(self, name: str, form: Form, axis: int | None) -> Dates | None:
        """Where counting the frames works too, only a calendar overrides it."""
        dates = None
        with suppress(*[ValueError] if self._delays else []):  # Such as leads that have no unit.
            dates = dates_of(name, form, axis)
        if self._delays or self._axis is None:
            return dates if dates and dates.line.kind.endswith("dates") else None
        if dates is None:
            raise ValueError(
                f"{name} has no dates, and the band has leads, whose truths come at different "
                "times. Give forecasts a coordinate 'init' and truths a coordinate 'time', or say "
                "when each lead's truth is in, as in OnlineBand(band, delays=range(1, 11))."
            )
        return dates

    def _keep_line(self, name: str, dates: Dates | None) -> None:
        if dates is None:
            return
        if self._line is None:
            self._line = replace(dates.line, values=np.empty(0), numbers=np.empty(0))
        if not dates.line.fits(self._line):
            raise ValueError(
                f"the times of {name} are {dates.line.description}, but the earlier ones were "
                f"{self._line.description}. Bring them to one kind; for calendars, see "
                ".convert_calendar."
            )

    def _read(self, samples: Samples) -> Tensor:
        batch = samples.whole()
        seen = batch.truth if batch.mask is None else batch.truth.where(batch.mask, torch.nan)
        return seen.to(self._pending.tracked.device, batch.dtype)

    def _observe_dated(self, samples: Samples, dates: Dates, paired: bool) -> None:
        pending, offset = self._pending, offset_to_use(None, self._offset)
        if np.isnan(dates.valid).all():
            raise ValueError("every time of truth is missing, so it matches no forecast.")
        awaited = [(x.date, *x.span) for x in pending.waiting if not math.isnan(x.date)]
        columns = np.reshape(awaited, (-1, 1 + SPAN_ROWS)).T
        dates, places = found_in(samples.form, dates, columns, offset, pending.observed)
        valid, newest = dates.valid, int(np.nanargmax(dates.valid))
        # Of a long record, only what is awaited is read.
        leads = valid.shape[1]
        rows = np.unique([newest // leads, *(place // leads for place, _, _ in places)])
        seen = self._read(
            samples if len(rows) == len(valid) else samples.rows(torch.from_numpy(rows))
        )
        seen = self._trackers[0].by_lead(seen) if paired else seen.reshape(len(rows), 1, -1)

        def frame(place: int) -> Tensor:
            return seen[int(rows.searchsorted(place // leads)), place % leads]

        truths = [Truth(date, known, frame(place)) for place, date, known in places]
        self._learn(pending.take_dated(valid[~np.isnan(valid)].tolist(), frame(newest), truths))
        passed = any(entry.date < pending.observed[-1] for entry in pending.waiting)
        if passed and not pending.arrived and not _counts(self._trackers).any():
            warn(
                "no truth has met a forecast yet, though later dates have come. If the record "
                "stamps its periods otherwise, give the forecasts a coordinate 'valid_time'."
            )

    def _learn(self, entries: Iterable[Entry]) -> None:
        self._trackers = _after(self._trackers, entries)

    def _latest(self) -> list[Tracker]:
        """With every truth so far, also those that no forecast has known yet."""
        with lock_of(self):
            return _after(self._trackers, self._pending.arrived)


class Turn(NamedTuple):
    """When a forecast starts, and how that stands to the ones that were issued."""

    start: float
    is_new: bool
    is_newest: bool
    is_late: bool
    """Whether it is new, but the radii have learnt from a truth after its start."""


def turn_of(online: OnlineBand, pred: Prediction, **options: Any) -> Turn:
    form = Applied.of(online._first, pred, single=True, parts=False, **options).samples.form
    dates = dates_of("pred", form, online._axis)
    if dates is None or online._dates("pred", form, online._axis) is None:
        raise ValueError(
            "pred has no dates, so a second run could not be told from a new day. Give it a start "
            "and leads, or a coordinate 'valid_time'."
        )
    pending, start = online._pending, dates.start
    is_new = pending.is_new(start)
    return Turn(start, is_new, pending.starts[-1:] == [start], is_new and start < pending.learnt)


def keep_offset(online: OnlineBand, given: str | None) -> None:
    """If its band does not state a lead offset, the first run settles it."""
    online._offset = offset_text(offset_to_use(given, online._offset, "state"))


def first_core(online: OnlineBand) -> BandCore:
    return online._first


def _after(trackers: list[Tracker], entries: Iterable[Entry]) -> list[Tracker]:
    trackers = [*trackers]
    for turn in in_turns(entries):
        trackers[turn[0].stratum] = trackers[turn[0].stratum].learn(turn)
    return trackers


def _counts(trackers: list[Tracker]) -> Tensor:
    return torch.stack([tracker.counts for tracker in trackers]).sum(0)


def _not_one(name: str, kind: str, samples: Samples) -> ValueError:
    return ValueError(
        f"{name} has an axis of {samples.count} samples. It must be one {kind}, of shape "
        f"{samples.schema.field}."
    )


def _check_band(band: Band) -> BandCore:
    if "over" in (core := core_of(band)).guarantee.takes:
        raise ValueError(
            f"band has guarantee {band.guarantee!r}. Radii are tracked cell by cell, so calibrate "
            "with guarantee='cell'."
        )
    core.spec.check_has_bounds()
    if infinite := sum(int(radius.isinf().sum()) for radius in core.radii):
        raise ValueError(
            f"{infinite} of the band's radii are infinite, and no step would bring them down. "
            "Calibrate on more samples, or mask those cells."
        )
    return core


def _check_delays(delays: Iterable[int], field: tuple[int, ...], axis: int) -> list[int]:
    if not isinstance(delays, Iterable):
        raise TypeError(f"delays is {delays!r}. Give one a lead, such as range(1, 11).")
    counts = [as_count(delay, "an entry of delays") for delay in delays]
    if (len(counts),) != field[axis : axis + 1]:
        raise ValueError(
            f"delays has {len(counts)} entries, but the band's field is {field}. Give one "
            f"for each lead on its axis {axis}."
        )
    if max(counts) > _MAX_DELAY:
        raise ValueError(
            f"delays reaches {max(counts)}. The limit is {_MAX_DELAY}; a delay counts "
            "calls of observe."
        )
    return counts
