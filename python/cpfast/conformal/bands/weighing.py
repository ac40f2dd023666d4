"""The sums behind weighted figures and scorecards, which need each entry's own bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.thresholds import Thresholds
from cpfast.conformal.spec import BandSpec
from cpfast.conformal.tally import Tally, series_stride
from cpfast.samples.batch import Batch
from cpfast.samples.partitioned import by_stratum

_PIECES_AT_ONCE = 2


@dataclass(frozen=True, eq=False)
class Weighing:
    """Gives a batch's tally as `count` does, weighted, and with a scorecard's sums if asked."""

    count: Callable[[Batch], Tally]
    thresholds: Thresholds
    spec: BandSpec
    alpha: float
    weights: Tensor | None
    """[*field]: the test's own, if it has any."""
    by: tuple[int, ...] | None
    """The axes that a scorecard keeps, in order, counted from the samples' 0."""

    def __call__(self, batch: Batch) -> Tally:
        meshes = (slice(i, i + 1) for i in range(batch.shape[0]))
        pieces = meshes if batch.meshes else batch.pieces(times=_PIECES_AT_ONCE)
        return Tally.total(map(self._tally, map(batch.rows, pieces)))

    def _tally(self, batch: Batch) -> Tally:
        batch = batch if batch.meshes else replace(batch, weights=None)
        tally = self._extended(self.count(batch), batch)
        for label, rows in by_stratum(batch, batch.strata).items() if tally.strata else ():
            tally.strata[label] = self._extended(tally.strata[label], batch.rows(rows))
        return tally

    def _extended(self, tally: Tally, batch: Batch) -> Tally:
        guarantee, given = self.spec.guarantee, self.weights
        weights = guarantee.weights if given is None else given
        lower, upper, truth = self.thresholds.sides(batch)
        seen = (~truth.isnan()).double()
        weight = seen if weights is None else seen * to_device(weights, batch.device)
        if batch.meshes:  # Each group of a mesh weighs 1, whatever its size.
            if batch.weights is not None:
                weight = (weight * batch.weights[0]).where(batch.weights[0] > 0, 0.0)
            weight = (weight / weight.sum(guarantee.over, keepdim=True)).nan_to_num_(0.0)
        formed = weight * ~(lower.isnan() | upper.isnan())
        # An empty interval has no width, and an infinite one that counts for nothing adds none.
        widths = ((upper - lower).clamp(min=0) * formed).where(formed > 0, 0.0)
        covered = weight * ((lower <= truth) & (truth <= upper))
        held, tried = covered, weight
        if spanned := guarantee.event_axes:
            tried = weight.sum(spanned, keepdim=True)
            tried = tried if given is not None else (tried > 0).double()
            held = tried * self.thresholds.contains(batch).view(tried.shape)
        if given is not None:
            events = torch.stack([held, tried]).flatten(2)
            tally = replace(tally, samples=events.sum(2), groups=events.sum(1) if spanned else None)
            if self.spec.has_bounds:
                tally.weighted = torch.stack([x.sum(0) for x in (covered, weight, widths, formed)])
        elif widths_vary_on_meshes(self.spec):
            sums = torch.cat([widths, formed]).sum(1, keepdim=True)
            tally = replace(tally, weighted=torch.cat([tally.cells[:2].view_as(sums), sums]))
        if self.by is None:
            return tally
        if set(self.by) & set(spanned):
            held, tried = covered, weight
        outside = (lower - truth).clamp(min=0) + (truth - upper).clamp(min=0)
        scores = widths + (outside * formed).where(formed > 0, 0.0) * (2 / self.alpha)
        parts, wholes = (
            torch.stack([_along(values, self.by) for values in figures], 1)
            for figures in ((held, widths, scores), (tried, formed, formed))
        )
        terms = (parts, wholes, parts**2, parts * wholes, wholes**2, (wholes > 0).double())
        series = torch.stack([parts, wholes])[..., :: series_stride(parts.shape[2])]
        return replace(tally, moments=torch.stack([x.sum(0) for x in terms]), series=series.clone())


def widths_vary_on_meshes(spec: BandSpec) -> bool:
    """Whether a mean width depends on how the points and the meshes are weighed."""
    varies = spec.fitted or spec.scorer or spec.schema.scaled or spec.schema.quantiles
    return spec.schema.meshes and spec.has_bounds and bool(varies)


def _along(values: Tensor, by: tuple[int, ...]) -> Tensor:
    """[n, positions]: summed over the field's other axes."""
    kept = values.movedim(by, tuple(range(1, len(by) + 1)))
    return kept.reshape(len(values), math.prod(kept.shape[1 : len(by) + 1]), -1).sum(2)
