"""One stratum's moving radii."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.convert import Data, as_tensor
from cpfast.conformal.adaptive.pending import Entry
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import GridThresholds, grid_thresholds
from cpfast.samples.batch import Batch
from cpfast.samples.grids import broadcast

_OWN_SHARE = 0.25  # Of its largest score that a cell steps by, as the shared factor does the rest.
_LARGEST_FACTOR = 10  # A limit keeps each cell's own guarantee, whatever the other cells do.


@dataclass(frozen=True, eq=False)
class Tracker:
    """It is never changed. Its tensors have the field's shape after their first axis."""

    core: BandCore
    lead_axis: int | None
    automatic: bool
    radius: Tensor
    """Each cell's own, for each side."""
    step: Tensor
    """If it is automatic, the largest score so far, which may still be 0."""
    counts: Tensor
    """The covered and the observed truths."""
    shared: Tensor | None
    """For each side, the logarithm of the factor that all cells share, if there is one."""

    @classmethod
    def of(cls, core: BandCore, lead_axis: int | None, step: float | Data | str) -> "Tracker":
        radii, automatic = torch.stack([*core.radii]).double(), isinstance(step, str)
        counts = radii.new_zeros((2, *radii.shape[1:]), dtype=torch.int64)
        shared = radii.new_zeros(len(radii)) if automatic else None
        return cls(core, lead_axis, automatic, radii, _check_step(step, radii), counts, shared)

    @property
    def radii(self) -> Tensor:
        """A copy, with the shared factor. That divides a negative radius, which widens it too."""
        radii = self.radius
        if self.shared is not None:
            radii = radii * (self.shared.view(-1, *[1] * (radii.ndim - 1)) * radii.sign()).exp()
        return radii.to(self.core.radii[0].dtype, copy=True)

    @property
    def on_circle(self) -> bool:
        return bool(self.core.spec.domain and self.core.spec.domain.period)

    @property
    def parts(self) -> list[str]:
        """What it needs of a forecast for the automatic step's scores, or to unwrap a truth."""
        spec = self.core.spec
        held = {"pred": True, "upper": spec.schema.quantiles}
        held["scale"] = spec.schema.scaled or spec.fitted is not None
        return [
            name for name, present in held.items() if present and (self.automatic or self.on_circle)
        ]

    def by_lead(self, values: Tensor) -> Tensor:
        """[k, *field] as [k, leads, the cells of a frame]."""
        moved = values[:, None] if self.lead_axis is None else values.movedim(1 + self.lead_axis, 1)
        return moved.reshape(*moved.shape[:2], -1)

    def issue(self, batch: Batch) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The bounds of one forecast, and for each lead the values of its entry."""
        spec, radii = self.core.spec, [*self.radii]
        bounds = grid_thresholds(spec, radii).bounds(batch)
        unwrapped = GridThresholds(spec, radii).bounds(batch) if self.on_circle else bounds
        kept = torch.cat([*unwrapped, *(batch.by_cell[name] for name in self.parts)])
        return bounds, [x.clone() for x in self.by_lead(kept.to(self.radius.device)).unbind(1)]

    def learn(self, entries: Sequence[Entry]) -> "Tracker":
        """The tracker after one turn of entries that have met their truths."""
        lower, upper, *forecast, truth = self._on_field(entries)
        tracked = ~self.radius[0].isnan()
        counted = tracked & ~truth.isnan()
        batch = self._batch(forecast, truth.where(counted, torch.nan))
        truth = batch.truth[0] if self.on_circle else truth
        within = torch.stack([lower <= truth, truth <= upper])
        covered = within.all(0, keepdim=True)
        hits = within if self.core.guarantee.tails == "split" else covered
        excess = ((~hits).double() - float(self.core.alpha) / len(hits)) * counted
        counts = self.counts + torch.stack([covered[0] & counted, counted])
        size = step = self.step
        if self.automatic:
            # One wild score at most doubles the step, and a failed forecast leaves it.
            sides = (cast(kernels.Source, side) for side in self.core.spec.sources(batch))
            scores = torch.stack([*map(kernels.scores, sides)]).view(step.shape).double()
            size = scores.abs().nan_to_num(0.0, 0.0)
            size = size.clamp(step, 2 * step).where(step > 0, size)
            step = size / counts[1].double().sqrt()
        if (shared := self.shared) is not None:
            # The mean excess over the field, by the root of the mean count of truths.
            # A cell whose scores have all been 0 cannot miss, and must not narrow the others.
            step, moving = _OWN_SHARE * step, (size > 0) & tracked
            totals, cells, truths = (
                (x * moving).reshape(len(hits), -1).sum(1).double() for x in (excess, 1, counts[1])
            )
            shared = shared + totals / (cells * truths).clamp(1).sqrt()
            shared = shared.clamp(-math.log(_LARGEST_FACTOR), math.log(_LARGEST_FACTOR))
        radius = self.radius + (step * excess).where(counted, 0.0)
        return replace(self, radius=radius, step=size, counts=counts, shared=shared)

    def _on_field(self, entries: Sequence[Entry]) -> Tensor:
        """[arrays, *field], with NaN where there is no entry."""
        shape, axis = [*self.radius.shape[1:]], self.lead_axis
        leads, arrays = 1 if axis is None else shape.pop(axis), len(entries[0].values)
        values = self.radius.new_full((arrays, leads, math.prod(shape)), torch.nan)
        for entry in entries:
            values[:, entry.lead, entry.places] = entry.values.double()
        values = values.view(arrays, leads, *shape)
        return values[:, 0] if axis is None else values.movedim(1, 1 + axis)

    def _batch(self, forecast: Sequence[Tensor], truth: Tensor) -> Batch:
        given = zip([*self.parts, "truth"], [*forecast, truth], strict=True)
        arrays: dict[str, Any] = {name: x.to(self.core.radii[0].dtype)[None] for name, x in given}
        batch, domain = Batch(arrays["truth"].shape, truth.device, **arrays), self.core.spec.domain
        return domain.moved(batch) if domain and forecast else batch


def _check_step(step: float | Data | str, radii: Tensor) -> Tensor:
    if isinstance(step, str):
        if step != "auto":
            raise ValueError(f"step is {step!r}. It must be a number, an array or 'auto'.")
        return radii.abs().nan_to_num(0.0)
    given = as_tensor(step, "step").cpu().double().to(radii.device)
    steps = broadcast("step", given, radii.shape[1:]).expand_as(radii).clone()
    if not bool(((steps > 0) & steps.isfinite() | radii.isnan()).all()):
        raise ValueError(
            f"step ranges from {float(given.amin()):g} to {float(given.amax()):g}. It "
            "must be finite and above 0 wherever the band has a radius."
        )
    return steps
