"""The sums and counts behind the Gaussian metrics."""

import math

import torch
from torch import Tensor

from cpfast.kernels.inputs import (
    Source,
)
from cpfast.kernels.native import Matrix, Run, dense
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import (
    is_observed,
)
from cpfast.kernels.trials import half, on_sources


def gaussian_sums(
    mean: Tensor,
    std: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    group: int,
    edges: Tensor,
    table: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums [groups, 6], counts [groups, bins] and invalid entries [groups].

    Counts are the same on every device. Unless an operand is float64, a GPU works out the terms in
    float32, so the numbers in `table` must be 0 or of a size from 1e-18 to 1e18. Without a table it
    only counts, which is quicker, and the sums are 0.
    """
    # A plain copy to a GPU would wait for all that its stream has queued.
    edges = edges.double().to(truth.device, non_blocking=truth.is_cuda)
    if table is not None:
        table = table.double().to(truth.device, non_blocking=truth.is_cuda)
    return OPERATION.call(mean, std, truth, mask, group, edges, table)


def weighted_gaussian_sums(
    mean: Tensor,
    std: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    weights: Tensor,
    edges: Tensor,
    table: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in PyTorch for one group of any shape, with each bin's weight for its count."""
    mean, std, truth, weights = (x.reshape(1, -1) for x in (mean, std, truth, weights))
    mask = None if mask is None else mask.reshape(1, -1)
    edges, table = edges.to(truth.device), None if table is None else table.to(truth.device)
    return _by_torch(mean, std, truth, mask, truth.shape[1], edges, table, weights.double())


def _by_kernel(
    run: Run,
    mean: Tensor,
    std: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    group: int,
    edges: Tensor,
    table: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    groups, edge_count = truth.shape[1] // group, edges.shape[0]
    sums = truth.new_empty((groups, 6), dtype=torch.float64)
    counts = truth.new_empty((groups, edge_count + 1), dtype=torch.int64)
    invalid = truth.new_empty(groups, dtype=torch.int64)
    matrices = [Matrix(tensor) for tensor in (mean, std, truth, mask)]
    bins = (edge_count, dense(edges, torch.float64), dense(table, torch.float64))
    run(truth, "gaussian_sums", *truth.shape, matrices, group, *bins, sums, counts, invalid)
    return sums, counts, invalid


def _by_torch(
    mean: Tensor,
    std: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    group: int,
    edges: Tensor,
    table: Tensor | None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    def by_group(values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, group)).transpose(0, 1).flatten(1)

    observed = by_group(is_observed(truth, mask))
    mean, std, truth = (by_group(tensor.double()) for tensor in (mean, std, truth))
    valid = observed & mean.isfinite() & truth.isfinite() & std.isfinite() & (std > 0)
    error = (mean - truth).abs()
    z = error / std
    bins = torch.bucketize(z.contiguous(), edges.contiguous())
    counted = valid.long() if weights is None else by_group(weights) * valid
    counts = counted.new_zeros((len(bins), len(edges) + 1)).scatter_add_(1, bins, counted)
    invalid = (observed & ~valid).sum(1)
    if table is None:
        return z.new_zeros((len(z), 6)), counts, invalid
    density = math.sqrt(2 / math.pi) * torch.exp(-0.5 * z * z)
    terms = (
        error,
        error * error,
        std * std,
        0.5 * math.log(2 * math.pi) + std.log() + 0.5 * z * z,
        error * torch.erf(z / math.sqrt(2)) + std * (density - 1 / math.sqrt(math.pi)),
        table[bins, 0] * std + table[bins, 1] * error,
    )
    sums = torch.stack([(term.where(valid, 0.0) * counted).sum(1) for term in terms], dim=1)
    return sums, counts, invalid


def _trial(source: Source) -> tuple[Tensor, ...]:
    assert source.pred is not None
    std = source.pred.abs() if source.scale is None else source.scale
    edges = torch.arange(1, 30, device="cpu") / 7
    table = torch.arange(60.0, device="cpu").view(30, 2)
    return gaussian_sums(source.pred, std, source.truth, source.mask, half(source), edges, table)


OPERATION = Operation(
    "gaussian_sums",
    on_sources(_trial),
    exact=False,
    operator=Operator(
        "(Tensor mean, Tensor std, Tensor truth, Tensor? mask, SymInt group, Tensor edges, "
        "Tensor? table) -> (Tensor, Tensor, Tensor)",
        _by_kernel,
        _by_torch,
    ),
)
