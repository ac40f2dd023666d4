"""The steps of csrc/core in plain PyTorch, from which the operations' references are built.

They follow it exactly, so selections, bounds and counts have the same bits as the kernels'.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, inf, nan

from cpfast.kernels.inputs import Operands, Rank, ScoreKind, compute_dtype

_SORTED_AT_ONCE = 2**24


def _widen(operands: Operands, dtype: torch.dtype) -> list[Tensor | None]:
    return [None if operand is None else operand.to(dtype) for operand in operands]


def is_observed(truth: Tensor, mask: Tensor | None) -> Tensor:
    return ~truth.isnan() if mask is None else ~truth.isnan() & mask


def plain_scores(operands: Operands, score: int) -> Tensor:
    truth, pred, upper, scale = _widen(operands[:4], compute_dtype(operands))
    assert truth is not None
    error = truth
    if pred is not None:
        error = truth - pred if score == ScoreKind.ABOVE else pred - truth
        if score == ScoreKind.ABSOLUTE:
            error = error.abs()
        if upper is not None:
            error = torch.maximum(error, truth - upper)
        if scale is not None:
            error = torch.where(error == 0, 0.0, error / scale.abs())
        for forecast in (pred, upper, scale):
            if forecast is not None:
                error = error.where(forecast.isfinite(), inf)
    return (error + 0.0).where(is_observed(truth, operands[4]), nan).contiguous()


def or_unreachable(values: Tensor, ranks: Tensor, counts: Tensor) -> Tensor:
    return values.where(ranks <= counts, inf).where(counts > 0, nan)


def sort_missing_last(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Ascending, with NaN last. A GPU's radix sort would put a NaN with its sign bit set first."""
    return values.where(~values.isnan(), nan).sort(dim=dim)


def plain_sort(
    operands: Operands, score: int, ranks: Sequence[Rank] | None
) -> tuple[Tensor, Tensor]:
    """Each column's sorted scores, or those of `ranks`, and its observed count."""

    def of_columns(columns: slice) -> tuple[Tensor, Tensor]:
        tile = [None if operand is None else operand[:, columns] for operand in operands]
        ordered, _ = sort_missing_last(plain_scores(tile, score), 0)
        counts = (~ordered.isnan()).sum(0)
        if ranks is None:
            return ordered, counts
        wanted = torch.stack([rank.among_each(counts) for rank in ranks])
        values = ordered.gather(0, (wanted - 1).clamp(0, len(ordered) - 1))
        return or_unreachable(values, wanted, counts), counts

    # A sort takes many times the memory of its input.
    assert operands[0] is not None
    rows, cols = operands[0].shape
    width = max(_SORTED_AT_ONCE // rows, 1)
    tiles = [of_columns(slice(first, first + width)) for first in range(0, cols, width)]
    values, counts = zip(*tiles, strict=True)
    return torch.cat(values, 1), torch.cat(counts)


def places_in(table: Tensor, counts: Tensor, values: Tensor, side: str) -> Tensor:
    """Where `values` [rows, cols] fall among the first `counts` entries of their columns."""
    used = torch.arange(len(table), device=table.device)[:, None] < counts
    columns = table.to(values.dtype).where(used, inf).T.contiguous()
    places = torch.searchsorted(columns, values.T.contiguous(), side=side)
    return places.T.minimum(counts).contiguous()


def _bound(pred: Tensor, radius: Tensor, scale: Tensor | None, side: int) -> Tensor:
    limits = torch.finfo(pred.dtype)
    distance = radius
    if scale is not None:
        stepped = torch.nextafter(radius, radius.new_tensor(inf))
        distance = (stepped * scale).where(scale.isfinite(), nan)
    distance = distance.clamp(min=limits.min)
    distance = distance + distance.abs() * limits.eps
    bound = (pred + side * distance + 0.0).where(pred.isfinite(), nan)
    return bound.where(radius != inf, side * inf).contiguous()


def plain_bounds(operands: Operands, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pred, upper, scale, below, above = _widen(operands, dtype)
    assert pred is not None
    upper = pred if upper is None else upper
    if below is None or above is None:
        return pred, upper
    return _bound(pred, below, scale, -1), _bound(upper, above, scale, 1)
