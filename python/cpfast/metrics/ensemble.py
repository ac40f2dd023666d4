"""Proper scores, spread and the rank histogram of a raw ensemble."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, cast, overload

import numpy as np
import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.convert import Data
from cpfast.arrays.devices import to_device
from cpfast.errors import public
from cpfast.kernels.operations.ensemble_sums import MAX_MEMBERS
from cpfast.metrics.curve import Floats
from cpfast.metrics.sums import NOTHING_OBSERVED, axis_along, distinct_weights
from cpfast.samples.batch import Batch
from cpfast.samples.gather import Samples, gather
from cpfast.samples.partitioned import for_each_field
from cpfast.samples.predictions import Members
from cpfast.samples.stored import Stored, Tile, within
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

_SUMS = 8
_SHORT_RUN = 16  # Fewer adjacent cells than this would leave most of a vector empty.


@dataclass(frozen=True, eq=False)
class EnsembleMetrics:
    """The figures from `ensemble_metrics`, as weighted means over the observed values.

    Attributes:
        count: The number of observed values.
        members: The number of members, m.
        crps: The continuous ranked probability score of the members' own distribution.
        fair_crps: An unbiased estimate of the score of the distribution that they were drawn from,
            so ensembles of different sizes can be compared.
        rmse: The root mean square error of the members' mean.
        spread: The root of the mean of the members' variance, which is divided by m − 1.
        spread_skill: `spread` over `rmse`. It is about √(m / (m + 1)) if the truth is like one
            more member, and less if the ensemble is too sure of itself.
        rank_histogram: The m + 1 shares of the truths that have 0, 1, ..., m members below them.
            A truth that ties with members is shared evenly among the ranks that it could have.
            Where members are absent, the fewer ranks are stretched over the m + 1.
        absent: How many members' values were NaN where the truth counts. The figures there are
            those of the other members, and a lone member has no part in `spread`.

    Examples:
        >>> metrics = cpfast.ensemble_metrics(cpfast.Members([[1.0, 3.0]]), [3.0])
        >>> metrics.rmse, metrics.rank_histogram
        (1.0, array([0. , 0.5, 0.5]))
    """

    count: int
    members: int
    crps: float
    fair_crps: float
    rmse: float
    spread: float
    spread_skill: float
    rank_histogram: Floats = field(repr=False)
    absent: int = 0


@overload
def ensemble_metrics(
    members: Members,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> EnsembleMetrics: ...
@overload
def ensemble_metrics(
    members: Members,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: int | str,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> list[EnsembleMetrics | None]: ...
@public
@for_each_field
def ensemble_metrics(
    members: Members,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: int | str | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> EnsembleMetrics | list[EnsembleMetrics | None]:
    """Judge a raw ensemble against the truth, in one pass over its members.

    Args:
        members: A `Members` of up to 4,096. An array on disk is read whole, unless dask backs it.
        truth: [n, *field], the shape of one member. A NaN or masked truth is left out. Meshes are
            lists, as for `calibrate`, and each counts once, whatever its size.
        mask: True where a value counts. It broadcasts to `truth`.
        weights: How much each value counts, such as cell areas. They broadcast to `truth`.
        along: An axis of `truth`, or the name of one of the field's dimensions, such as the lead.
        meshes: As for `calibrate`.
        sample_dim: As for `calibrate`.

    Returns:
        The CRPS, fair CRPS, RMSE, spread, their ratio and the rank histogram. With `along` it is a
        list with one result for each position on that axis, and None where nothing was observed.

    Raises:
        ValueError: Nothing was observed, or a forecast that counts has failed: it has an
            infinite member, or none at all. An infinite truth is refused too.

    Examples:
        >>> members = cpfast.Members(np.array([[0.0, 1.0, 2.0, 3.0]]))
        >>> metrics = cpfast.ensemble_metrics(members, np.array([1.5]))
        >>> metrics.crps, round(metrics.fair_crps, 3), metrics.rank_histogram
        (0.375, 0.167, array([0., 0., 1., 0., 0.]))
    """
    if not isinstance(members, Members):
        raise TypeError(
            f"members is a {type(members).__name__}. Say which axis holds them, as in "
            "cpfast.Members(array, axis=1)."
        )
    if members.count > MAX_MEMBERS:
        raise ValueError(f"there are {members.count} members. The limit is {MAX_MEMBERS}.")
    samples = gather(
        members, truth, mask=mask, weights=weights, names={"pred": "a member"}, keep_members=True,
        meshes=meshes, sample_dim=sample_dim,
    )  # fmt: skip
    source, shared, axis = samples.source, samples.shared.get("weights"), axis_along(samples, along)
    if isinstance(source, Stored) and source.suits_dask:
        work = partial(_sums_of_chunk, shared, axis)
        sums = tasks.total(source, tasks.by_chunk(source), work, tasks.added).tensors
        rows = np.stack([sums[str(i)].numpy() for i in range(len(sums))])
    elif samples.schema.meshes:
        rows = _totals_of_meshes(samples, shared, axis)
    else:
        rows = _weighed_totals(samples.whole(), shared, axis)
    results = [_measure(row, members.count) for row in rows]
    first = next((result for result in results if result is not None), None)
    if first is None:
        raise ValueError(NOTHING_OBSERVED)
    return first if along is None else results


def _totals(batch: Batch, shares: Tensor | None, along: int | None) -> Floats:
    """[positions, sums]: those that `_measure` takes. They add up over batches."""
    stack = cast(Tensor, batch.members).movedim(-1, 0)

    def totals(members: Tensor, mask: Tensor | None, present: int) -> Floats:
        blocks = _blocks([members, batch.truth, _as_rows(mask), _as_rows(shares)], along)
        sums = (torch.cat(kernels.ensemble_sums(*block), 1) for block in blocks)
        return _normalised(reduce(Tensor.add_, sums).cpu().numpy(), present, len(stack))

    if np.isfinite(rows := totals(stack, batch.mask, len(stack))).all():
        return rows
    # Sorting puts absent members last, so the entries that have k of them use the first k.
    counts, ordered, rows = (~stack.isnan()).sum(0), stack.sort(0).values, np.zeros_like(rows)
    for present in counts.unique().tolist():
        members = ordered[:present] if present > 1 else ordered[:1].expand(2, *batch.shape)
        rows += totals(members, batch.masked(counts == present).mask, present)
    if not np.isfinite(rows).all():
        raise ValueError(
            "a member is infinite or every member is NaN where the truth is observed, or a truth "
            "is infinite. A failed forecast has no score; to judge only the others, pass a mask "
            "that is false there."
        )
    return rows


def _normalised(sums: Floats, present: int, members: int) -> Floats:
    """From the kernel's sums over so many of the members. It was given a lone one twice."""
    count, weight, error, distance, square_error, deviation, *ranks = sums.T
    used, shares = len(ranks) - 1, np.stack(ranks, 1)
    if present == 1:
        shares = shares[:, ::2] + shares[:, 1:2] / 2
    with np.errstate(invalid="ignore"):
        crps, fair = ((error - distance / pairs) / used for pairs in (used, used - 1))
    if (bins := shares.shape[1]) <= members:
        # Each new rank takes its overlap with each old one, so a level histogram stays level.
        below = (np.linspace(0, bins, members + 2) - np.arange(bins)[:, None]).clip(0, 1)
        shares = shares @ np.diff(below)
    spread = deviation.clip(0) / (used - 1), weight if present > 1 else 0 * weight
    absent = count * (members - present)
    return np.column_stack([count, absent, weight, crps, fair, square_error, *spread, shares])


def _sums_of_chunk(
    shared: Tensor | None, axis: int | None, tile: Tile, span: slice, batch: Batch
) -> Packet:
    rows = _weighed_totals(
        batch, None if shared is None else shared[within(tile, shared.shape)], axis
    )
    first = 0 if axis is None else (span, *tile)[axis].start
    return Packet({}, {str(i): row for i, row in enumerate(torch.from_numpy(rows), first)})


def _weighed_totals(grid: Batch, shared: Tensor | None, axis: int | None) -> Floats:
    """The kernel takes shares of the largest weight. What is broadcast is not written out."""
    if (weights := distinct_weights(grid, shared)) is None:
        return _totals(grid, None, axis)
    largest = float(weights.amax())
    shares = to_device(weights.double() / (largest or 1), grid.device)
    rows = _totals(grid, shares.expand(grid.shape), axis)
    rows[:, 2:] *= largest
    return rows


def _totals_of_meshes(samples: Samples, shared: Tensor | None, axis: int | None) -> Floats:
    """Each mesh that has an observed value weighs 1."""
    rows = np.stack([_weighed_totals(mesh, shared, axis) for mesh in samples.each_mesh()])
    weights = rows[..., 2:3]
    rows[..., 2:] /= np.where(weights > 0, weights, 1)
    return np.asarray(rows.sum(1 if axis == 0 else 0))


def _as_rows(tensor: Tensor | None) -> Tensor | None:
    """What all samples share is written out for one, so that the field's axes can be joined."""
    if tensor is None or tensor.stride(0):
        return tensor
    return tensor[0].contiguous().expand(tensor.shape)


def _blocks(operands: Sequence[Tensor | None], along: int | None) -> Iterator[list[Any]]:
    """Views [groups, rows, cols] that cover the operands. The members keep their own first axis."""
    stack, *others = operands
    assert stack is not None
    present = [stack[0], *(tensor for tensor in others if tensor is not None)]
    axes = [
        (n, [tensor.stride(axis) for tensor in present]) for axis, n in enumerate(stack.shape[1:])
    ]
    single = (1, [0] * len(present))
    groups = single if along is None else axes.pop(along)
    runs = _joined(axes) or [single]
    long = [run for run in runs if run[0] >= _SHORT_RUN]
    runs.remove(cols := long[-1] if long else max(runs))
    *outer, rows = sorted(runs) or [single]
    sizes, strides = zip(*outer, groups, rows, cols, strict=True)
    members, *views = (
        tensor.as_strided(sizes, [own[i] for own in strides]) for i, tensor in enumerate(present)
    )
    for index in itertools.product(*map(range, sizes[:-3])):
        first, rest = members[index], iter(views)
        whole = first.as_strided((len(stack), *first.shape), (stack.stride(0), *first.stride()))
        yield [whole, *(tensor if tensor is None else next(rest)[index] for tensor in others)]


def _joined(axes: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Sizes with each operand's stride, from the widest stride down, and as few as can be."""
    runs: list[tuple[int, list[int]]] = []
    for size, strides in sorted((axis for axis in axes if axis[0] > 1), key=lambda a: -a[1][0]):
        follows = bool(runs) and runs[-1][1] == [size * stride for stride in strides]
        runs.append((size * runs.pop()[0] if follows else size, strides))
    return runs


def _measure(totals: Floats, members: int) -> EnsembleMetrics | None:
    count, absent, weight, crps, fair, square_error, variance, varied = totals[:_SUMS].tolist()
    if not count:
        return None
    rmse = math.sqrt(square_error / weight)
    spread = math.sqrt(variance / varied) if varied else math.nan
    return EnsembleMetrics(
        count=int(count),
        members=members,
        crps=crps / weight,
        fair_crps=fair / weight,
        rmse=rmse,
        spread=spread,
        spread_skill=spread / rmse if rmse else math.inf if spread else math.nan,
        rank_histogram=totals[_SUMS:] / weight,
        absent=int(absent),
    )
