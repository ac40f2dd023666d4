"""Per-cell quantile tracking (Gibbs and Candès 2021; Angelopoulos et al. 2023)."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.convert import Data, Result, as_count, as_tensor
from cpfast.arrays.fields import Fields, broadcast
from cpfast.arrays.forms import Form, form_of
from cpfast.arrays.labels import check_climatology, has_names
from cpfast.conformal.band import Band
from cpfast.conformal.band_file import read_band, write_band
from cpfast.conformal.guarantees.groups import Groups
from cpfast.conformal.hdf5 import check_load, create_file, open_file, read_tensor, write_tensor
from cpfast.conformal.predictions import Prediction, array_of
from cpfast.conformal.scoring import ScoreOption
from cpfast.files import PathLike
from cpfast.forks import lock_of

_MAX_DELAY = 10_000


class OnlineBand:
    """A "cell" band that adapts to forecasts in time order, with no need for exchangeability.

    At each time, `issue` a forecast, and then `observe` the next frame. A radius rises by
    step · (1 − α) with each miss and falls by step · α with each hit. Threads may share it.

    The guarantee holds in the long run, for any sequence, and says nothing of a single forecast.
    Suppose that a cell's scores and its first radius r lie between 0 and B. After T truths, its
    missed share is within (B / step + delay) / T of α with a fixed step, and within
    2 (1 + delay) B / (r √T) of α with the automatic one.

    Args:
        band: A "cell" band, which gives α, the first radii, and all its options.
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
        where = "OnlineBand"
        _check_band(where, band)
        self._first, self._has_leads = band, delays is not None
        self._delays = [1] if delays is None else _check_delays(where, delays, band.field_shape)
        self._frame, labels = band.field_shape[self._has_leads :], band._guarantee.labels
        frame_labels = labels and labels.only(labels.dims[self._has_leads :])
        self._frames = Groups(self._frame, labels=frame_labels)
        if has_names(step):
            step = form_of(labels).place(where, "step", step)
        radii = torch.stack(band._radii).double()
        cells = (len(self._delays), *self._frame)
        self._state = {
            "radius": radii.reshape(-1, *cells),
            "step": _check_step(where, step, radii).reshape(-1, *cells),
            # [lower and upper, observations until due, *cells]; NaN bounds are failed forecasts.
            "bounds": radii.new_zeros((2, max(self._delays), *cells)),
            "due": radii.new_zeros((max(self._delays), len(self._delays)), dtype=torch.bool),
            "counts": radii.new_zeros((2, *cells), dtype=torch.int64),
        }
        if isinstance(step, str):
            # "step" is then the largest score so far, and finding scores takes the forecasts.
            shape = (len(self._forecast_parts), max(self._delays), *cells)
            self._state["forecasts"] = radii.new_ones(shape)
        self._time = 0

    @property
    def band(self) -> Band:
        """The band as it stands. Its intervals are not tracked.

        Once a radius has moved it has no guarantee, since the long-run one needs the tracking.
        """
        with lock_of(self):
            radii, moved = self._radii(), bool(self._state["counts"].any())
        recipe, alpha, _, samples = self._first._parts()
        if moved:
            guarantee = replace(recipe.guarantee, caveat="adapted", confidence=None)
            recipe = replace(recipe, guarantee=guarantee)
        return Band(recipe, alpha, radii, samples)

    @property
    def time(self) -> int:
        """How many frames have been observed."""
        return self._time

    @property
    def coverage(self) -> float:
        """The covered share of all truths so far, and NaN before the first."""
        covered, observed = self._state["counts"].flatten(1).sum(1).double()
        return float(covered / observed)

    @property
    def coverage_by_cell(self) -> Result:
        """Each cell's covered share so far, in the field's shape, and NaN before any truth."""
        covered, observed = self._state["counts"].double()
        return self._first._as_given((covered / observed).view(self._first.field_shape))

    @torch.inference_mode(False)
    def issue(self, pred: Prediction, *, scale: Data | None = None) -> tuple[Result, Result]:
        """Give bounds for one forecast, and keep them until its truths come.

        A second forecast before the next `observe` replaces the first.

        Args:
            pred: One forecast, of the field's shape.
            scale: Its scale, if the band was calibrated with one.

        Returns:
            The lower and the upper bounds, as from `Band.interval`.
        """
        where, first, state = "OnlineBand.issue", self._first, self._state
        _check_one(where, "pred", array_of(pred), "forecast", first._guarantee)
        fields, _ = first._intake.check_forecasts(where, pred, scale)
        slots, leads = [delay - 1 for delay in self._delays], [*range(len(self._delays))]
        with lock_of(self):
            current = first._with_radii(self._radii())
            lower, upper = (each[0] for each in current._thresholds.bounds(fields))
            issued = [*zip(state["bounds"], (lower, upper), strict=True)]
            if "forecasts" in state:
                parts = [getattr(fields, name) for name in self._forecast_parts]
                issued += zip(state["forecasts"], parts, strict=True)
            for kept, values in issued:
                kept[slots, leads] = values.to(kept.device).double().reshape(kept[0].shape)
            state["due"][slots, leads] = True
        return fields.form.restore(lower), fields.form.restore(upper)

    @torch.inference_mode(False)
    def observe(self, truth: Data, *, mask: Data | None = None) -> None:
        """Take the next frame, and update the radius of each lead that was forecast for it.

        Args:
            truth: One frame: the field without its first axis, or all of it if there are no
                `delays`. NaN updates nothing, so pass a frame of NaN for a time without data.
            mask: True in the cells that count.
        """
        where = "OnlineBand.observe"
        frame = truth if has_names(truth) else as_tensor(truth, "truth", where)
        _check_one(where, "truth", frame, "frame", self._frames)
        if isinstance(frame, Tensor):
            frame = frame[None]
        fields = Fields.check(where, truth=frame, mask=mask, owner=self._frames, single=True)
        check_climatology(where, self._first._guarantee.labels, fields.form.given)
        assert fields.truth is not None
        seen = fields.truth if fields.mask is None else fields.truth.where(fields.mask, torch.nan)
        with lock_of(self):
            self._advance(seen.to(self._state["radius"].device))

    def _radii(self) -> list[Tensor]:
        return [*self._state["radius"].to(self._first._radii[0].dtype, copy=True)]

    def _advance(self, seen: Tensor) -> None:
        state = self._state
        due = state["due"][0].view(-1, *[1] * len(self._frame))
        counted = due & ~seen.isnan() & ~state["radius"][0].isnan()
        within = torch.stack([state["bounds"][0, 0] <= seen, seen <= state["bounds"][1, 0]])
        covered = within.all(0, keepdim=True)
        hits = within if self._first._guarantee.tails == "split" else covered
        counts, step = state["counts"] + torch.stack([covered[0] & counted, counted]), state["step"]
        if "forecasts" in state:
            # One wild score at most doubles the step, and a failed forecast leaves it.
            sizes = self._scores(seen.where(counted, torch.nan)).abs().nan_to_num(0.0, 0.0)
            state["step"] = sizes.clamp(step, 2 * step)
            state["forecasts"] = state["forecasts"].roll(-1, 1)
            step = state["step"] / counts[1].double().sqrt()
        change = step * ((~hits).double() - self._first.alpha / len(hits))
        state["radius"] = state["radius"] + change.where(counted, 0.0)
        state["counts"] = counts
        state["bounds"] = state["bounds"].roll(-1, 1)
        state["due"] = torch.cat([state["due"][1:], torch.zeros_like(state["due"][:1])])
        self._time += 1

    @property
    def _forecast_parts(self) -> list[str]:
        recipe = self._first._recipe
        scaled = recipe.scaled or recipe.fitted is not None
        return ["pred", *["upper"] * recipe.quantiles, *["scale"] * scaled]

    def _scores(self, truths: Tensor) -> Tensor:
        """Of the forecasts that are due, [sides, leads, *frame]."""
        first = self._first
        shape, dtype = torch.Size((1, *first.field_shape)), first._radii[0].dtype
        parts = dict(zip(self._forecast_parts, self._state["forecasts"][:, 0], strict=True))
        arrays: dict[str, Any] = {
            k: each.to(dtype).reshape(shape) for k, each in (parts | {"truth": truths}).items()
        }
        sources = first._recipe.sources(Fields(shape, truths.device, form=Form(), **arrays))
        scores = [kernels.scores(cast(kernels.Source, each)) for each in sources]
        return torch.stack(scores).view(-1, *truths.shape).double()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole state, with the forecasts that await their truths, as one HDF5 file.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        with lock_of(self):
            time, state = self._time, {name: each.clone() for name, each in self._state.items()}
        with create_file(path, "online", overwrite=overwrite) as file:
            write_band(file.create_group("band"), self._first._parts())
            file.attrs["time"] = time
            if self._has_leads:
                write_tensor(file, "delays", torch.tensor(self._delays, device="cpu"))
            for name, tensor in state.items():
                write_tensor(file, name, tensor)

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls, path: PathLike, *, device: torch.device | str = "cpu", score: ScoreOption = None
    ) -> "OnlineBand":
        """Read a saved state.

        Args:
            path: A file that `save` wrote.
            device: Where to keep the state.
            score: The `Score` that the band was calibrated with, if it was your own.

        Returns:
            An online band that goes on exactly as the saved one would have.
        """
        device = check_load("OnlineBand.load", device, score)
        with open_file(path, "online") as file:
            band, delays = Band(*read_band(file["band"], device, score)), None
            if "delays" in file:
                delays = read_tensor(file, "delays", band.field_shape[:1], "i").tolist()
                if file["due"].shape[:1] != (max(delays),):
                    raise OSError("its delays do not match the forecasts that it holds")
            online = cls(band, delays=delays, step="auto" if "forecasts" in file else 1.0)
            if not isinstance(time := file.attrs["time"], np.integer) or time < 0:
                raise OSError(f"time is {time!r}, where a count belongs")
            online._time = int(time)
            for name, blank in online._state.items():
                kind = {"due": "b", "counts": "i"}.get(name, "f")
                online._state[name] = read_tensor(file, name, blank.shape, kind).to(blank)
            covered, observed = online._state["counts"]
            if not bool(((covered >= 0) & (covered <= observed) & (observed <= time)).all()):
                raise OSError("its counts do not fit one another and its time")
        return online

    def __repr__(self) -> str:
        return (
            f"OnlineBand(tracking {1 - self._first.alpha:.10g} in each cell of field "
            f"{self._first.field_shape}; coverage {self.coverage:.2%} at time {self._time}"
            f"{', automatic step' * ('forecasts' in self._state)})"
        )


def _check_one(where: str, name: str, array: object, kind: str, field: Groups) -> None:
    """A named array's axes may be in any order, so only their number is checked here."""
    found, shape = tuple(getattr(array, "shape", ())), field.field
    added = 0 if field.labels is None else len(field.labels.added)
    if len(found) != len(shape) - added if has_names(array) else found != shape:
        raise ValueError(
            f"{where}: {name} has shape {found}. It must be one {kind}, of shape {shape}."
        )


def _check_band(where: str, band: object) -> None:
    if isinstance(band, Mapping):
        raise TypeError(f"{where}: band has several fields. Track each by itself, as band[key].")
    if not isinstance(band, Band):
        raise TypeError(f"{where}: band is a {type(band).__name__}. Pass what calibrate returned.")
    if "over" in band._guarantee.takes:
        raise ValueError(
            f"{where}: band has guarantee {band.guarantee!r}. Radii are tracked cell by cell, so "
            "calibrate with guarantee='cell'."
        )
    if band.strata:
        raise ValueError(f"{where}: band has strata. Track each by itself, as band.strata[label].")
    band._intake.check_has_bounds(where)
    if infinite := sum(int(radius.isinf().sum()) for radius in band._radii):
        raise ValueError(
            f"{where}: {infinite} of the band's radii are infinite, and no step would bring them "
            "down. Calibrate on more samples, or mask those cells."
        )


def _check_delays(where: str, delays: Iterable[int], field: tuple[int, ...]) -> list[int]:
    if not isinstance(delays, Iterable):
        raise TypeError(f"{where}: delays is {delays!r}. Give one a lead, such as range(1, 11).")
    counts = [as_count(delay, "an entry of delays", where) for delay in delays]
    if (len(counts),) != field[:1]:
        raise ValueError(
            f"{where}: delays has {len(counts)} entries, but the band's field is {field}. Give one "
            "for each lead on its first axis."
        )
    if max(counts) > _MAX_DELAY:
        raise ValueError(
            f"{where}: delays reaches {max(counts)}. The limit is {_MAX_DELAY}; a delay counts "
            "calls of observe."
        )
    return counts


def _check_step(where: str, step: float | Data | str | None, radii: Tensor) -> Tensor:
    if isinstance(step, str) and step != "auto":
        raise ValueError(f"{where}: step is {step!r}. It must be a number, an array or 'auto'.")
    if step is None or isinstance(step, str):
        sizes = radii.abs().where(radii != 0, torch.nan)
        steps = sizes.where(~sizes.isnan(), sizes.nanmean()) / (10 if step is None else 1)
        if bool(steps.isnan().any()):
            raise ValueError(
                f"{where}: every radius is 0, which suggests no step. Give step= a number."
            )
        return steps
    given = as_tensor(step, "step", where).cpu().double().to(radii.device)
    steps = broadcast(where, "step", given, radii.shape[1:]).expand_as(radii).clone()
    if not bool(((steps > 0) & steps.isfinite() | radii.isnan()).all()):
        raise ValueError(
            f"{where}: step ranges from {float(given.amin()):g} to {float(given.amax()):g}. It "
            "must be finite and above 0 wherever the band has a radius."
        )
    return steps
