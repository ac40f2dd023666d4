"""A weighted order statistic of each pool of cells."""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.kernels.inputs import (
    Operands,
    Rank,
    Source,
)
from cpfast.kernels.native import Run, dense, read_source
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import (
    or_unreachable,
    plain_scores,
    sort_missing_last,
)
from cpfast.kernels.trials import half, on_sources, ramp


def select_pooled(
    source: Source,
    group: int,
    rank: Rank | Tensor,
    *,
    per_row: bool,
    cell_weights: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Values and observed weights, [rows or 1, groups]. A tensor gives each pool its own rank."""
    rule, ranks = (Rank(1), rank) if isinstance(rank, Tensor) else (rank, None)
    return OPERATION.call(
        source.operands,
        int(source.score),
        group,
        per_row,
        list(rule),
        ranks,
        cell_weights,
        row_weights,
    )


def _by_kernel(
    run: Run,
    operands: Operands,
    score: int,
    group: int,
    per_row: bool,
    rank: Sequence[int],
    ranks: Tensor | None,
    cell_weights: Tensor | None,
    row_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    source, truth, dtype = read_source(operands, score)
    shape = (truth.shape[0] if per_row else 1, truth.shape[1] // group)
    values, totals = truth.new_empty(shape, dtype=dtype), truth.new_empty(shape, dtype=torch.int64)
    integers = [dense(tensor, torch.int64) for tensor in (ranks, cell_weights, row_weights)]
    run(truth, "select_pooled", source, group, per_row, rank, *integers, values, totals)
    return values, totals


def _by_torch(
    operands: Operands,
    score: int,
    group: int,
    per_row: bool,
    rank: Sequence[int],
    ranks: Tensor | None,
    cell_weights: Tensor | None,
    row_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    values = plain_scores(operands, score).unflatten(1, (-1, group))
    weights = (~values.isnan()).long()
    if cell_weights is not None:
        weights = weights * cell_weights.reshape(-1, group)
    if row_weights is not None:
        weights = weights * row_weights[..., None]
    if not per_row:
        values, weights = (tensor.transpose(0, 1).flatten(1)[None] for tensor in (values, weights))
    ordered, order = sort_missing_last(values, -1)
    reached = weights.gather(-1, order).cumsum(-1)
    totals = reached[..., -1].contiguous()
    wanted = Rank(*rank).among_each(totals) if ranks is None else ranks.reshape(totals.shape)
    place = (reached < wanted[..., None]).sum(-1, keepdim=True).clamp(max=values.shape[-1] - 1)
    return or_unreachable(ordered.gather(-1, place)[..., 0], wanted, totals), totals


def _trial(source: Source) -> tuple[Tensor, ...]:
    rank, per_row = Rank.of_share(Fraction(9, 10)), len(source.truth) < 100
    plain = select_pooled(source, half(source), rank, per_row=per_row)
    weighted = select_pooled(source, half(source), rank, per_row=False, cell_weights=ramp(source))
    return (*plain, *weighted)


OPERATION = Operation(
    "select_pooled",
    on_sources(_trial),
    operator=Operator(
        "(Tensor?[] operands, int score, SymInt group, bool per_row, SymInt[] rank, "
        "Tensor? ranks, Tensor? cell_weights, Tensor? row_weights) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
    ),
)
