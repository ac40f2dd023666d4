"""Which signed score a sample has, where its forecast failed or its truth lies at a limit."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from cpfast.conformal.spec import BandSpec
from cpfast.kernels import Meshes, Source
from cpfast.samples.batch import Batch

_TEETH = 16  # Of the wave that stands in for a random draw, within one std.
_LEAST_DRAW = 1e-3


@dataclass(frozen=True, eq=False)
class SignedSpec(BandSpec):
    """That of the samples that make a table."""

    @classmethod
    def like(cls, spec: BandSpec) -> "SignedSpec":
        own = cls(**{field.name: getattr(spec, field.name) for field in fields(spec)})
        return replace(own, guarantee=replace(spec.guarantee, tails="upper"))

    def sources(self, batch: Batch) -> Sequence[Source | Meshes]:
        censored = self.fitted is not None and self.fitted.method == "linear" and not self.scorer
        if censored and self.domain is not None:
            for limit, side in ((self.domain.low, -1), (self.domain.high, 1)):
                batch = batch if limit is None else _drawn_beyond(batch, limit, side)
        return super().sources(batch.masked(usable(batch, self)))


def usable(batch: Batch, spec: BandSpec) -> Tensor | None:
    """Where the forecast has not failed, or None if that is everywhere.

    A failure is known before the truth, so the other samples stay exchangeable without it. A band
    counts it as a miss, but as an infinite score it would make the CRPS of its cell infinite.
    """
    arrays = [array for array in (batch.pred, batch.scale) if array is not None]
    if spec.scorer is None and all(bool(array.sum().isfinite()) for array in arrays):
        return None
    found = batch.pred.isfinite()
    if spec.scorer is not None:
        found &= batch.pred >= 0
    return found if batch.scale is None else found & batch.scale.isfinite()


def _drawn_beyond(batch: Batch, limit: float, side: int) -> Batch:
    """Truths at a limit, spread beyond it as the fit's Gaussian is.

    Any value beyond the limit keeps the guarantee, since quantiles are moved back onto it. But
    truths that stayed at the limit would make it seem less likely than it is. The draw is a
    triangle wave of the sample's own score, so that it needs no seed and follows no order.
    """
    truth = batch.truth.clone()
    for rows in batch.pieces():
        own, pred, scale = truth[rows], batch.pred[rows].double(), batch.scale[rows].double()
        distance = side * (pred - limit) / scale
        draw = (
            (2 * (_TEETH * distance + 0.25).remainder(1) - 1)
            .abs()
            .clamp(_LEAST_DRAW, 1 - _LEAST_DRAW)
        )
        drawn = pred - side * scale * torch.special.ndtri(draw * torch.special.ndtr(distance))
        chosen = (side * own >= side * limit) & (side * drawn >= side * limit) & drawn.isfinite()
        own.copy_(drawn.to(own.dtype).where(chosen, own))
    return replace(batch, truth=truth)
