"""The CRPS of predictive distributions that are tables of signed scores."""

import torch
from torch import Tensor, inf

from cpfast.kernels import backends
from cpfast.kernels.inputs import Operands, ScoreKind, Source, compute_dtype
from cpfast.kernels.native import Run, dense, longest_column, read_source
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import is_observed, places_in
from cpfast.kernels.trials import on_sources, ramp, table_for

# The columns that a thread, or a block, takes at a time.
_CPU_PART, _CUDA_PART = 256, 32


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
    sample, and a cell of weight 0 adds nothing to them. Unless an operand or the table is
    float64, the kernels work out each term in float32.
    """
    assert source.score == ScoreKind.ABOVE
    low, high = limits
    ends = (-inf if low is None else float(low), inf if high is None else float(high))
    return OPERATION.call(source.operands, table, counts, *ends, cell_weights)


def _by_kernel(
    run: Run,
    operands: Operands,
    table: Tensor,
    counts: Tensor,
    low: float,
    high: float,
    cell_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    source, truth, dtype = read_source(operands, ScoreKind.ABOVE, table)
    rows, cols = truth.shape
    part = _CUDA_PART if backends.runs_cuda(truth.device) else _CPU_PART
    by_cell = truth.new_empty(cols, dtype=torch.float64)
    by_sample = truth.new_empty(((cols + part - 1) // part, rows), dtype=torch.float64)
    tables = (table.shape[0], dense(table, dtype), dense(counts, torch.int64))
    weights = dense(cell_weights, torch.float64)
    run(truth, "crps", source, *tables, low, high, weights, part, by_cell, by_sample)
    return by_cell, by_sample.sum(0)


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

    def integral(heights: Tensor, end: Tensor | float) -> Tensor:
        """Up to `end`, of the step function that is heights[i] once i members are passed."""
        steps = heights.diff(dim=0) * finite
        upper = steps.where(finite > 0, 0.0)  # The sums run outward from 0; see csrc/core/crps.h.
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
    values += integral(right, high) - integral(left, low)
    valid = truth.isfinite() & pred.isfinite() & scale.isfinite()
    values = values.clamp(min=0).where(valid, inf).where(observed, 0.0)
    if cell_weights is None:
        return values.sum(0), values.sum(1)
    return values.sum(0), (values * cell_weights).where(cell_weights > 0, 0.0).sum(1)


def _fits(operands: Operands, table: Tensor, *_: object) -> bool:
    return len(table) <= longest_column("crps", table, compute_dtype([*operands, table]))


def _trial(source: Source) -> tuple[Tensor, ...]:
    assert source.pred is not None
    # One failed forecast would make a whole sum infinite, so only the first row keeps them.
    pred = torch.cat([source.pred[:1], source.pred[1:].nan_to_num(posinf=0.0)])
    source = source._replace(score=ScoreKind.ABOVE, pred=pred, upper=None)
    table, weights = table_for(source), (ramp(source) - 1) / 4
    return (*crps(source, *table), *crps(source, *table, (-0.5, 1.0), weights))


OPERATION = Operation(
    "crps",
    on_sources(_trial),
    exact=False,
    operator=Operator(
        "(Tensor?[] operands, Tensor table, Tensor counts, float low, float high, "
        "Tensor? cell_weights) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
        _fits,
    ),
)
