"""The CRPS of predictive distributions that are tables of signed scores."""

import torch
from torch import Tensor, inf

from cpfast.kernels.inputs import Operands, ScoreKind, Source
from cpfast.kernels.reference import is_observed, places_in


def crps(
    source: Source,
    table: Tensor,
    counts: Tensor,
    limits: tuple[float | None, float | None] = (None, None),
    cell_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Float64 sums of the CRPS by cell [cols] and by sample [rows].

    `source` has the score `ABOVE`, and the table is as in `look_up`. An entry's distribution is
    the equally likely members clamp(pred + |scale| · table[:count, col], *limits). Missing truths
    and columns with a count of 0 add nothing. The CRPS is +inf if a member is infinite, or if the
    truth, the prediction or the scale is not finite. `cell_weights` [cols] weigh only the sums by
    sample, and a cell of weight 0 adds nothing to them.
    """
    assert source.score == ScoreKind.ABOVE
    low, high = limits
    ends = (-inf if low is None else float(low), inf if high is None else float(high))
    return _by_torch(source.operands, table, counts, *ends, cell_weights)


def _by_torch(
    operands: Operands,
    table: Tensor,
    counts: Tensor,
    low: float,
    high: float,
    cell_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    truth, pred, _, scale, mask = operands
    assert truth is not None
    assert pred is not None
    observed = is_observed(truth, mask) & (counts > 0)
    truth, pred, table = truth.double(), pred.double(), table.double()
    scale = torch.ones_like(pred) if scale is None else scale.double().abs()
    rows = torch.arange(len(table), device=table.device)[:, None]
    size = counts.clamp(min=1).double()
    used = rows < counts
    finite = table.where(used & table.isfinite(), 0.0)

    def integral(heights: Tensor, end: Tensor) -> Tensor:
        """Up to `end`, of the step function that is heights[i] once i members are passed."""
        steps = heights.diff(dim=0) * finite
        # Summing outward from the median keeps huge entries beyond the limits out of the sums.
        upper = steps.where(rows >= counts // 2, 0.0)
        zero = steps.new_zeros((1, len(counts)))
        sums = torch.cat([zero, upper.cumsum(0)])
        sums -= torch.cat([(steps - upper).flip(0).cumsum(0).flip(0), zero])
        distance, largest = end - pred, torch.finfo(torch.float64).max
        place = (distance / scale).nan_to_num(0.0, largest, -largest)
        passed = places_in(table, counts, place, "right")
        height = heights.gather(0, passed)
        return (height * distance).where(height > 0, 0.0) - scale * sums.gather(0, passed)

    shares = torch.arange(len(table) + 1, device=table.device)[:, None] / size
    left, right = shares.square(), (1 - shares).square()
    within = truth.clamp(low, high)
    values = (truth - within).abs() + integral(left, within) - integral(right, within)
    values += integral(right, truth.new_tensor(high)) - integral(left, truth.new_tensor(low))
    valid = truth.isfinite() & pred.isfinite() & scale.isfinite()
    values = values.clamp(min=0).where(valid, inf).where(observed, 0.0)
    if cell_weights is None:
        return values.sum(0), values.sum(1)
    return values.sum(0), (values * cell_weights).where(cell_weights > 0, 0.0).sum(1)
