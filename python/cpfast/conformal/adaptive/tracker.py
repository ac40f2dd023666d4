"""One stratum's moving radii, and the forecasts that await their truths."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.convert import Data, as_tensor
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import grid_thresholds
from cpfast.samples.batch import Batch
from cpfast.samples.grids import broadcast


class Tracker:
    """`cells` is the field's shape, with a first axis for the leads even if it has none."""

    def __init__(
        self, core: BandCore, delays: list[int], cells: tuple[int, ...], step: Any
    ) -> None:
        self._core, self._delays = core, delays
        radii, longest = torch.stack([*core.radii]).double(), max(delays)
        self.state = {
            "radius": radii.reshape(-1, *cells),
            "step": _check_step(step, radii).reshape(-1, *cells),
            # [lower and upper, observations until due, *cells]; NaN bounds are failed forecasts.
            "bounds": radii.new_zeros((2, longest, *cells)),
            "due": radii.new_zeros((longest, len(delays)), dtype=torch.bool),
            "counts": radii.new_zeros((2, *cells), dtype=torch.int64),
        }
        schema = core.spec.schema
        held = {"pred": True, "upper": schema.quantiles, "scale": schema.scaled or core.spec.fitted}
        self._parts = [name for name, present in held.items() if present]
        if isinstance(step, str):
            # "step" is then the largest score so far, and finding scores takes the forecasts.
            self.state["forecasts"] = radii.new_ones((len(self._parts), longest, *cells))

    @property
    def radii(self) -> Tensor:
        """A copy, [sides, *field]."""
        radii = self.state["radius"].to(self._core.radii[0].dtype, copy=True)
        return radii.view(len(radii), *self._core.guarantee.field)

    def issue(self, batch: Batch) -> Sequence[Tensor]:
        """Give the bounds of one forecast, and keep them."""
        state, bounds = self.state, grid_thresholds(self._core.spec, [*self.radii]).bounds(batch)
        slots, leads = [delay - 1 for delay in self._delays], [*range(len(self._delays))]
        issued = [*zip(state["bounds"], bounds, strict=True)]
        if "forecasts" in state:
            issued += zip(state["forecasts"], map(batch.by_cell.get, self._parts), strict=True)
        for kept, values in issued:
            kept[slots, leads] = values.to(kept.device).double().reshape(kept[0].shape)
        state["due"][slots, leads] = True
        return bounds

    def withdraw(self) -> None:
        """Forget a forecast that was issued since the last frame."""
        self.state["due"][[delay - 1 for delay in self._delays], [*range(len(self._delays))]] = (
            False
        )

    def advance(self, seen: Tensor) -> None:
        """Take the next frame, [1, *frame]."""
        state = self.state
        seen = seen.to(state["radius"].device)
        due = state["due"][0].view(-1, *[1] * (seen.ndim - 1))
        counted = due & ~seen.isnan() & ~state["radius"][0].isnan()
        within = torch.stack([state["bounds"][0, 0] <= seen, seen <= state["bounds"][1, 0]])
        covered = within.all(0, keepdim=True)
        hits = within if self._core.guarantee.tails == "split" else covered
        counts, step = state["counts"] + torch.stack([covered[0] & counted, counted]), state["step"]
        if "forecasts" in state:
            # One wild score at most doubles the step, and a failed forecast leaves it.
            sizes = self._scores(seen.where(counted, torch.nan)).abs().nan_to_num(0.0, 0.0)
            state["step"] = sizes.clamp(step, 2 * step)
            state["forecasts"] = state["forecasts"].roll(-1, 1)
            step = state["step"] / counts[1].double().sqrt()
        change = step * ((~hits).double() - float(self._core.alpha) / len(hits))
        state["radius"] = state["radius"] + change.where(counted, 0.0)
        state["counts"] = counts
        state["bounds"] = state["bounds"].roll(-1, 1)
        state["due"] = torch.cat([state["due"][1:], torch.zeros_like(state["due"][:1])])

    def _scores(self, truths: Tensor) -> Tensor:
        """Of the forecasts that are due, [sides, leads, *frame]."""
        shape, dtype = torch.Size((1, *self._core.guarantee.field)), self._core.radii[0].dtype
        parts = dict(zip(self._parts, self.state["forecasts"][:, 0], strict=True)) | {
            "truth": truths
        }
        arrays: dict[str, Any] = {name: x.to(dtype).reshape(shape) for name, x in parts.items()}
        sources = self._core.spec.sources(Batch(shape, truths.device, **arrays))
        scores = [kernels.scores(cast(kernels.Source, side)) for side in sources]
        return torch.stack(scores).view(-1, *truths.shape).double()


def _check_step(step: float | Data | str | None, radii: Tensor) -> Tensor:
    if isinstance(step, str) and step != "auto":
        raise ValueError(f"step is {step!r}. It must be a number, an array or 'auto'.")
    if step is None or isinstance(step, str):
        sizes = radii.abs().where(radii != 0, torch.nan)
        steps = sizes.where(~sizes.isnan(), sizes.nanmean()) / (10 if step is None else 1)
        if bool(steps.isnan().any()):
            raise ValueError("every radius is 0, which suggests no step. Give step= a number.")
        return steps
    given = as_tensor(step, "step").cpu().double().to(radii.device)
    steps = broadcast("step", given, radii.shape[1:]).expand_as(radii).clone()
    if not bool(((steps > 0) & steps.isfinite() | radii.isnan()).all()):
        raise ValueError(
            f"step ranges from {float(given.amin()):g} to {float(given.amax()):g}. It "
            "must be finite and above 0 wherever the band has a radius."
        )
    return steps
