"""Reductions and weighted order statistics of samples of different sizes."""

from collections.abc import Callable, Iterator
from fractions import Fraction

import torch
from torch import Tensor, inf, nan

from cpfast.kernels import backends, native
from cpfast.kernels.inputs import Rank, Reduction, ScoreKind, compute_dtype
from cpfast.kernels.mesh_table import Meshes, MeshTable, by_rows
from cpfast.kernels.operation import Operation
from cpfast.kernels.reference import or_unreachable, plain_scores, sort_missing_last
from cpfast.kernels.trials import noise

RankOf = Callable[[Tensor], Tensor]
"""From each pool's total integer weight to its rank, which is at least 1 where the total is."""

_DIGIT_BITS = range(4, 12)


def reduce_meshes(meshes: Meshes, reduction: Reduction) -> tuple[Tensor, Tensor]:
    """Values and observed weights, both float64 [n, groups], as `reduce_groups` gives them.

    Only a weight above 0 counts.
    """
    if not backends.has_native(meshes.truth[0].device):
        samples = [_reduced(*sample, reduction) for sample in _plain_samples(meshes)]
        values, totals = map(torch.stack, zip(*samples, strict=True))
        return values.where(totals > 0, nan), totals
    table = MeshTable(meshes)
    by_part = table.parts.new_empty((table.count, 2), dtype=torch.float64)
    values, totals = by_part.new_empty((2, *table.shape))
    table.launch("reduce_meshes", int(reduction), by_part, values, totals)
    return values, totals


def whole_units(weights: Tensor, units: Tensor) -> Tensor:
    """The integer weights that `select_meshes` counts with."""
    return (weights.double() * units).where(weights > 0, 0.0).ceil().long()


def select_meshes(
    meshes: Meshes, units: Tensor, rank_of: RankOf, *, per_sample: bool
) -> tuple[Tensor, Tensor]:
    """Values and observed integer weights, [n or 1, groups], as `select_pooled` gives them.

    A pool is a group of one sample, or of all. A score weighs ⌈weight · unit⌉, where `units` is
    float64 [n, groups], positive and finite. That must be below 2**52, and a pool's total below
    2**62.
    """
    if not backends.has_native(meshes.truth[0].device):
        return _select_by_sorting(meshes, units, rank_of, per_sample)
    table = MeshTable(meshes)
    shape = table.shape if per_sample else (1, table.shape[1])
    pools, compute = shape[0] * shape[1], native.DTYPES[table.compute]
    # The histograms stay smaller than the scores. On a CPU, going through them costs more.
    spare_bits = 3 if backends.runs_cuda(table.device) else 5
    wanted = (table.cells // table.count).bit_length() - spare_bits
    digit_bits = min(max(wanted, _DIGIT_BITS[0]), _DIGIT_BITS[-1])
    # The arrays of a MeshDigit, as csrc/core/meshes.h describes them.
    state = table.parts.new_zeros((2 + (1 << digit_bits)) * pools)
    values = state.new_empty(shape, dtype=table.compute)
    shift = key_bits = 8 * table.compute.itemsize
    while shift:
        first, bits = shift == key_bits, min(digit_bits, shift)
        shift -= bits
        digit = (pools, shift, 1 << bits, state.data_ptr())
        table.launch("bin_meshes", native.dense(units, torch.float64), digit)
        if first:
            totals = state[2 * pools :].view(*shape, -1).sum(2)
            ranks = native.dense(rank_of(totals), torch.int64)
        native.launch(state, "pick_digits", compute, digit, ranks, totals, values)
    return values, totals


def _plain_samples(meshes: Meshes) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sample's scores and stated weights, [groups, cells]."""
    wide = compute_dtype(meshes.operands) == torch.float64
    for sample in range(len(meshes.truth)):
        truth, *others = meshes.source(sample).operands
        assert truth is not None
        scores = plain_scores([truth.double() if wide else truth, *others], meshes.score)
        given = (
            torch.ones_like(scores) if meshes.weights is None else by_rows(meshes.weights[sample])
        )
        yield scores, given.double()


def _reduced(scores: Tensor, weights: Tensor, reduction: Reduction) -> tuple[Tensor, Tensor]:
    observed = ~scores.isnan() & (weights > 0)
    totals = weights.where(observed, 0.0).sum(1)
    if reduction == Reduction.MAXIMUM:
        return scores.double().where(observed, -inf).amax(1), totals
    return (weights * scores.double().square()).where(observed, 0.0).sum(1), totals


def _select_by_sorting(
    meshes: Meshes, units: Tensor, rank_of: RankOf, per_sample: bool
) -> tuple[Tensor, Tensor]:
    pools = [
        (scores, whole_units(weights, unit[:, None]) * ~scores.isnan())
        for (scores, weights), unit in zip(_plain_samples(meshes), units, strict=True)
    ]
    if not per_sample:
        pools = [
            (torch.cat([part[0] for part in pools], 1), torch.cat([part[1] for part in pools], 1))
        ]
    totals = torch.stack([weights.sum(1) for _, weights in pools])
    ranks, values = rank_of(totals), []
    for (scores, weights), rank in zip(pools, ranks, strict=True):
        ordered, order = sort_missing_last(scores, 1)
        place = (weights.gather(1, order).cumsum(1) < rank[:, None]).sum(1, keepdim=True)
        values.append(ordered.gather(1, place.clamp(max=scores.shape[1] - 1))[:, 0])
    return or_unreachable(torch.stack(values), ranks, totals), totals


def _trial(device: torch.device) -> Iterator[Tensor]:
    for dtype, score in ((torch.float32, ScoreKind.ABSOLUTE), (torch.float64, ScoreKind.BELOW)):
        samples = [noise(4, cells, 2, dtype=dtype).to(device) for cells in (1, 17000, 301)]
        truth, pred, areas, luck = zip(*samples, strict=True)
        mask, weights = [part < 2 for part in luck], [part.abs() for part in areas]
        meshes = Meshes(score, truth, pred, mask=mask, weights=weights)
        yield from reduce_meshes(meshes._replace(weights=None), Reduction.MAXIMUM)
        yield from reduce_meshes(meshes, Reduction.SUM_OF_SQUARES)
        units = torch.full((3, 2), 2.0**30, dtype=torch.float64, device=device)
        rank_of = Rank.of_share(Fraction(9, 10)).among_each
        yield from select_meshes(meshes, units, rank_of, per_sample=dtype == torch.float32)


OPERATION = Operation("meshes", _trial, exact=False)
