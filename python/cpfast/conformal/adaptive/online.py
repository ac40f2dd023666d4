"""Per-cell quantile tracking (Gibbs and Candès 2021; Angelopoulos et al. 2023)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import Data, Result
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
from cpfast.errors import public
from cpfast.forks import Guarded, lock_of
from cpfast.labels.labels import check_climatology, has_names
from cpfast.labels.quantities import QUANTITY
from cpfast.labels.tables import is_table
from cpfast.samples.forms import LabelledForm, form_of
from cpfast.samples.gather import Samples, gather
from cpfast.samples.partitioned import Partitioned, by_stratum
from cpfast.samples.predictions import Prediction
from cpfast.samples.schema import Schema
from cpfast.samples.strata import StrataOption
from cpfast.scoring import ScoreOption
from cpfast.storage.entries import create_file, open_file, read_tensor, write_tensor
from cpfast.storage.files import PathLike

_MAX_DELAY = 10_000


@public
class OnlineBand(Guarded):
    """A "cell" band that adapts to forecasts in time order, with no need for exchangeability.

    At each time, `issue` a forecast, and then `observe` the next frame. A radius rises by
    step · (1 − α) with each miss and falls by step · α with each hit. Threads may share it.

    The guarantee holds in the long run, for any sequence, and says nothing of a single forecast.
    Suppose that a cell's scores and its first radius r lie between 0 and B. After T truths, its
    missed share is within (B / step + delay) / T of α with a fixed step, and within
    2 (1 + delay) B / (r √T) of α with the automatic one.

    Args:
        band: A "cell" band, which gives α, the first radii, and all its options. With strata,
            each has its own radii, and T counts the truths of its own forecasts.
        delays: For each lead on the field's first axis, the number of `observe` calls after which
            its truth is in, such as `range(1, 11)`. Without it the whole field is one frame.
        step: A number or an array that broadcasts to the field, in the radius's units. By default
            it is a tenth of each first radius. With "auto" there is nothing to tune: a cell's step
            at its T-th truth is its largest score so far, divided by √T.

    Examples:
        >>> errors = np.random.default_rng(0).normal(size=(600, 8))
        >>> band = cpfast.calibrate(0 * errors[:100], errors[:100], 0.1)
        >>> online = cpfast.OnlineBand(band, step="auto")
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
        step: float | Data | Literal["auto"] | None = None,
    ) -> None:
        self._first = core = _check_band(band)
        field, labels = core.guarantee.field, core.spec.schema.labels
        self._delays = None if delays is None else _check_delays(delays, field)
        frame, counts = field[delays is not None :], self._delays or [1]
        if labels is not None:
            # A truth may have another name than its forecasts.
            stated = {key: x for key, x in labels.stated.items() if key in QUANTITY}
            labels = replace(labels, stated=stated).only(labels.dims[delays is not None :])
        self._frames = Schema(frame, labels, origin="the band has frames")
        if has_names(step) or is_table(step):
            step = form_of(core.spec.schema.labels).place("step", step)
        self._trackers = Partitioned(core.strata or {None: core}, "stratum").map(
            lambda own: Tracker(own, counts, (len(counts), *frame), step)
        )
        self._time = 0

    @property
    def band(self) -> Band:
        """The band as it stands. Its intervals are not tracked.

        Once a radius has moved it has no guarantee, since the long-run one needs the tracking.
        """
        with lock_of(self):
            radii, moved = (
                torch.stack([x.radii for x in self._trackers.values()], 1),
                self._counts().any(),
            )
        spec = (
            self._first.spec.changed(caveat="adapted", confidence=None)
            if moved
            else self._first.spec
        )
        return Band(replace(self._first, spec=spec, radii=[*radii]))

    @property
    def time(self) -> int:
        """How many frames have been observed."""
        return self._time

    @property
    def coverage(self) -> float:
        """The covered share of all truths so far, and NaN before the first."""
        covered, observed = self._counts().flatten(1).sum(1).double()
        return float(covered / observed)

    @property
    def coverage_by_cell(self) -> Result:
        """Each cell's covered share so far, in the field's shape, and NaN before any truth."""
        covered, observed = self._counts().double()
        core = next(iter(self._first.strata.values()), self._first)
        return core.shown((covered / observed).view(core.guarantee.field))

    @torch.inference_mode(False)
    def issue(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
    ) -> tuple[Result, Result]:
        """Give bounds for one forecast, and keep them until its truths come.

        A second forecast before the next `observe` replaces the first.

        Args:
            pred: One forecast, of the field's shape.
            scale: Its scale, if the band was calibrated with one.
            strata: Its label, if the band has strata.
            history: The frames that it started from, if the band's fit had those.

        Returns:
            The lower and the upper bounds, as from `Band.interval`.
        """
        applied = Applied.of(
            self._first, pred, single=True, parts=False, scale=scale, strata=strata, history=history
        )  # fmt: skip
        _check_one("pred", "forecast", applied.samples)
        batch = applied.whole()
        (label,) = by_stratum(batch, batch.strata)
        with lock_of(self):
            for tracker in self._trackers.values() if label is not None else ():
                tracker.withdraw()
            lower, upper = map(applied.samples.form.restore, self._trackers[label].issue(batch))
        return lower, upper

    @torch.inference_mode(False)
    def observe(self, truth: Data, *, mask: Data | None = None) -> None:
        """Take the next frame, and update the radius of each lead that was forecast for it.

        Args:
            truth: One frame: the field without its first axis, or all of it if there are no
                `delays`. NaN updates nothing, so pass a frame of NaN for a time without data.
            mask: True in the cells that count.
        """
        samples = gather(truth=truth, mask=mask, expect=self._frames, single=True)
        _check_one("truth", "frame", samples)
        given = samples.form.given if isinstance(samples.form, LabelledForm) else None
        check_climatology(self._first.spec.schema.labels, given)
        batch = samples.whole()
        seen = batch.truth if batch.mask is None else batch.truth.where(batch.mask, torch.nan)
        with lock_of(self):
            for tracker in self._trackers.values():
                tracker.advance(seen)
            self._time += 1

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole state, with the forecasts that await their truths, as one HDF5 file.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        with lock_of(self), create_file(path, "online", overwrite=overwrite) as file:
            write_band(self._first, file.create_group("band"))
            file.attrs["time"] = self._time
            if self._delays is not None:
                write_tensor(file, "delays", torch.tensor(self._delays, device="cpu"))
            for label, group in create_groups(file, self._trackers).items():
                for name, tensor in self._trackers[label].state.items():
                    write_tensor(group, name, tensor)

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
            core, groups, delays = (
                read_band(file["band"], device, score),
                read_groups(file, "stratum"),
                None,
            )
            first = next(iter(groups.values()))
            if "delays" in file:
                delays = read_tensor(file, "delays", core.guarantee.field[:1], "i").tolist()
                if first["due"].shape[:1] != (max(delays),):
                    raise OSError("its delays do not match the forecasts that it holds")
            online = cls(Band(core), delays=delays, step="auto" if "forecasts" in first else 1.0)
            if not isinstance(time := file.attrs["time"], np.integer) or time < 0:
                raise OSError(f"time is {time!r}, where a count belongs")
            online._time = int(time)
            for label, tracker in online._trackers.items():
                for name, blank in tracker.state.items():
                    kind = {"due": "b", "counts": "i"}.get(name, "f")
                    tracker.state[name] = read_tensor(groups[label], name, blank.shape, kind).to(
                        blank
                    )
            covered, observed = online._counts()
            if not bool(((covered >= 0) & (covered <= observed) & (observed <= time)).all()):
                raise OSError("its counts do not fit one another and its time")
        return online

    def __repr__(self) -> str:
        automatic = any("forecasts" in tracker.state for tracker in self._trackers.values())
        return (
            f"OnlineBand(tracking {1 - float(self._first.alpha):.10g} in each cell of field "
            f"{self._first.guarantee.field}; coverage {self.coverage:.2%} at time {self._time}"
            f"{', automatic step' if automatic else ''})"
        )

    def _counts(self) -> Tensor:
        return torch.stack([tracker.state["counts"] for tracker in self._trackers.values()]).sum(0)


def _check_one(name: str, kind: str, samples: Samples) -> None:
    if not samples.form.single:
        raise ValueError(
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


def _check_delays(delays: Iterable[int], field: tuple[int, ...]) -> list[int]:
    if not isinstance(delays, Iterable):
        raise TypeError(f"delays is {delays!r}. Give one a lead, such as range(1, 11).")
    counts = [as_count(delay, "an entry of delays") for delay in delays]
    if (len(counts),) != field[:1]:
        raise ValueError(
            f"delays has {len(counts)} entries, but the band's field is {field}. Give one "
            "for each lead on its first axis."
        )
    if max(counts) > _MAX_DELAY:
        raise ValueError(
            f"delays reaches {max(counts)}. The limit is {_MAX_DELAY}; a delay counts "
            "calls of observe."
        )
    return counts
