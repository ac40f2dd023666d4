"""One number for each sample: the mean width of its band."""

import torch
from torch import Tensor

from cpfast.arrays.convert import Result
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.spec import BandSpec
from cpfast.fits.features import centre_of
from cpfast.samples.batch import Batch


def mean_widths(applied: Applied) -> Result:
    spec, thresholds, batch, means = applied.core.spec, applied.thresholds, applied.whole(), []
    spec.check_has_bounds()
    for piece in map(batch.rows, batch.pieces(times=8)):
        (lower, upper), counted = thresholds.bounds(piece), thresholds.has_radius(piece)
        if not piece.meshes:
            means.append(_mean_width(spec, piece, lower, upper, counted))
            continue
        counted = counted.expand(piece.shape)
        for i, (low, high) in enumerate(zip(lower, upper, strict=True)):
            means.append(_mean_width(spec, piece.mesh(i), low[None], high[None], counted[i]))
    field_axes = range(1, len(batch.shape))
    return applied.samples.form.restore(torch.cat(means), field_axes)


def _mean_width(
    spec: BandSpec, grid: Batch, lower: Tensor, upper: Tensor, counted: Tensor
) -> Tensor:
    tails, weights = spec.guarantee.tails, spec.guarantee.weights
    lower = centre_of(grid) if tails == "upper" else lower
    upper = centre_of(grid) if tails == "lower" else upper
    widths = upper - lower
    if spec.domain is not None and spec.domain.period:
        widths += spec.domain.period * (widths < 0)
    widths = widths.nan_to_num_(torch.inf, torch.inf).clamp_(min=0).where(counted, 0.0)
    shares = counted.expand(grid.shape)
    if weights is not None:
        shares = shares * weights.to(grid.device)
        widths = widths * shares
    total, whole = (x.reshape(len(x), -1).sum(1, dtype=torch.float64) for x in (widths, shares))
    return (total / whole).to(upper.dtype)
