"""Typical calls of the kernels, for counting and timing. Make and run them on an interpreter."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.kernels import Intervals, Meshes, Rank, Reduction, ScoreKind, Source
from cpfast.kernels.fourier import Alone, Modes
from cpfast.kernels.layout import Workspace
from cpfast.kernels.operations.dropout import Activation
from cpfast.kernels.operations.pointwise import Norm, Stage, pointwise
from cpfast.kernels.operations.spectral import spectral

SIDE = 64
"""Of a field's grid."""


class Workload(NamedTuple):
    run: Callable[[], object]
    values: int
    bytes: int
    """What has to be read and written."""
    cached: Sequence[Tensor] = ()
    """What every multiprocessor reads, so that it would lie in the L2 cache."""
    adaptive: bool = False
    """Whether a launch's work depends on the results of earlier ones, which must then be whole."""


@functools.cache
def _noise(which: int, bits: int) -> Tensor:
    # The period is a prime, so no shape sees it. Drawing every value would take seconds.
    period = torch.randn(min(2**bits, 3_000_017), generator=torch.Generator().manual_seed(which))
    return (period.abs() + 0.5 if which == 2 else period).repeat(-(-(2**bits) // len(period)))


def _operands(count: int, *shape: int) -> list[Tensor]:
    """Two of standard normal values, and a third of positive ones. They share memory."""
    size = torch.Size(shape).numel()
    bits = 26 if 2**22 < size <= 2**26 else max(22, size.bit_length())
    return [_noise(which, bits)[:size].view(shape) for which in range(count)]


def _source(rows: int, cols: int, dtype: torch.dtype = torch.float32) -> Source:
    return Source(ScoreKind.ABSOLUTE, *(each.to(dtype) for each in _operands(2, rows, cols)))


def _rank(alpha: float) -> Rank:
    return Rank.of_share(1 - Fraction(alpha).limit_denominator(100_000), extra=1)


def _workload(values: int, bytes_each: int, *call: object, **options: object) -> Workload:
    return Workload(functools.partial(*call, **options), values, bytes_each * values)


def select(rows: int, cols: int, alpha: float, dtype: torch.dtype = torch.float32) -> Workload:
    call = (kernels.select, _source(rows, cols, dtype), [_rank(alpha)])
    return _workload(rows * cols, 2 * dtype.itemsize, *call)._replace(adaptive=True)


def _signed_source(rows: int, cols: int) -> Source:
    return _source(rows, cols)._replace(score=ScoreKind.ABOVE)


def select_many(rows: int, cols: int, alphas: int) -> Workload:
    ranks = [_rank((i + 1) / (alphas + 1)) for i in range(alphas)]
    run = functools.partial(kernels.select, _source(rows, cols), ranks)
    return Workload(run, rows * cols, 4 * (2 * rows + alphas) * cols)


def sort(rows: int, cols: int) -> Workload:
    return _workload(rows * cols, 12, kernels.sort, _signed_source(rows, cols))


def _table(rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """The quantiles of the signed scores, moved a little in each column."""
    levels = (torch.arange(rows)[:, None] + 0.5) / rows
    table = 2**0.5 * torch.special.ndtri(levels) + _operands(1, cols)[0] / 10
    return table, torch.full((cols,), rows)


def look_up(rows: int, cols: int, entries: int) -> Workload:
    run = functools.partial(kernels.look_up, _signed_source(rows, cols), *_table(entries, cols))
    return Workload(run, rows * cols, 4 * (4 * rows + entries) * cols)


def crps(rows: int, cols: int, entries: int, low: float | None = None) -> Workload:
    call = (kernels.crps, _signed_source(rows, cols), *_table(entries, cols), (low, None))
    return Workload(functools.partial(*call), rows * cols, 4 * (2 * rows + entries) * cols)


def select_pooled(rows: int, cols: int, group: int, per_row: bool) -> Workload:
    call = (kernels.select_pooled, _source(rows, cols), group, _rank(0.05))
    return _workload(rows * cols, 8, *call, per_row=per_row)._replace(adaptive=True)


def keep_largest(rows: int, cols: int, depth: int) -> Workload:
    kept, counts = torch.full((depth, cols), torch.nan), torch.zeros(cols, dtype=torch.int64)
    return _workload(rows * cols, 8, kernels.keep_largest, _source(rows, cols), kept, counts)


def scores(rows: int, cols: int) -> Workload:
    return _workload(rows * cols, 12, kernels.scores, _source(rows, cols))


def reduce_groups(rows: int, cols: int, group: int) -> Workload:
    call = (kernels.reduce_groups, _source(rows, cols), group, Reduction.MAXIMUM)
    return _workload(rows * cols, 8, *call)


def coverage(rows: int, cols: int, group: int) -> Workload:
    (truth, pred), radius = _operands(2, rows, cols), torch.full((cols,), 2.5)
    call = (kernels.coverage, Intervals(pred, None, None, radius, radius), truth, None, group)
    return _workload(rows * cols, 8, *call)


def gaussian_sums(rows: int, cols: int) -> Workload:
    mean, truth, std = _operands(3, rows, cols)
    edges, weights = torch.linspace(0.01, 3, 99).double(), torch.ones(100, 2).double()
    call = (kernels.gaussian_sums, mean, std, truth, None, cols, edges, weights)
    return _workload(rows * cols, 12, *call)


def ensemble_sums(members: int, cells: int) -> Workload:
    forecasts, truth = _operands(2, members, 1, 1, cells)
    run = functools.partial(kernels.ensemble_sums, forecasts, truth[0], None, None)
    return Workload(run, members * cells, 4 * (members + 1) * cells)


def _meshes(count: int, points: int) -> Meshes:
    truth, pred, weights = (each.unbind() for each in _operands(3, count, points))
    return Meshes(ScoreKind.ABSOLUTE, truth, pred, weights=weights)


def reduce_meshes(count: int, points: int) -> Workload:
    call = (kernels.reduce_meshes, _meshes(count, points), Reduction.SUM_OF_SQUARES)
    return _workload(count * points, 12, *call)


def select_meshes(count: int, points: int) -> Workload:
    units = torch.full((count, 1), 2.0**30, dtype=torch.float64)
    call = (kernels.select_meshes, _meshes(count, points), units, _rank(0.05).among_each)
    return _workload(count * points, 12, *call, per_sample=True)._replace(adaptive=True)


def _fields(rows: int, width: int) -> list[Tensor]:
    """Two inputs, and room for a result."""
    inputs = _operands(2, rows, width, SIDE**2)
    return [each.mT for each in (*inputs, torch.empty_like(inputs[0]))]


def block_chain(rows: int, width: int) -> Workload:
    """What follows the spectral convolution in a block of neuraloperator's FNO."""

    def stage(*shape: int, skip: bool = False, after: Activation = Activation.GELU) -> Stage:
        weight, bias = _operands(1, *shape)[0] / shape[0] ** 0.5, _operands(1, shape[-1])[0]
        return replace(Stage.of(weight, bias, skip=skip), activation=after)

    stages = [
        stage(width, width, skip=True),
        stage(width, width // 2),
        stage(width // 2, width, after=Activation.NONE),
        stage(width, skip=True),
    ]
    field, value, result = _fields(rows, width)
    workload = _workload(field.numel(), 12, pointwise, field, value, stages, result)
    return workload._replace(cached=small_tensors(stages))


def convolution(rows: int, width: int, modes: int) -> Workload:
    first = -(modes // 2) % SIDE
    axes = [Modes(SIDE, modes, first, first), Modes(SIDE, modes // 2 + 1)]
    weight = torch.complex(*_operands(2, width, width, modes, modes // 2 + 1))
    convolve, (field, _, result) = spectral(axes, weight), _fields(rows, width)
    workload = _workload(field.numel(), 8, convolve, field, result, Workspace())
    return workload._replace(cached=small_tensors(convolve))


def factorised_convolution(rows: int, width: int, modes: int) -> Workload:
    weight = torch.complex(*_operands(2, width, width, 2 * modes))
    convolve, (field, _, result) = spectral([Alone(SIDE, modes)] * 2, weight), _fields(rows, width)
    workload = _workload(field.numel(), 8, convolve, field, result, Workspace())
    return workload._replace(cached=small_tensors(convolve))


def norm(rows: int, width: int, groups: int | None) -> Workload:
    """A group norm, or without groups a layer norm, and SiLU."""
    field, _, result = _fields(rows, width)
    stage = Stage.of_norm(Norm(width, groups, 1e-5), None, None, field.device)
    stages = [replace(stage, activation=Activation.SILU)]
    return _workload(field.numel(), 12 if groups else 8, pointwise, field, field, stages, result)


def small_tensors(value: object) -> list[Tensor]:
    """Those of at most 4 MiB within `value`, such as a layer's weights and tables."""
    if isinstance(value, Tensor):
        return [value] if value.nbytes <= 2**22 else []
    if isinstance(value, dict):
        value = list(value.values())
    parts = value if isinstance(value, list | tuple) else []
    if type(value).__module__.startswith("cpfast") and hasattr(value, "__dict__"):
        parts = [each for name, each in vars(value).items() if not name.endswith("_")]
    return [tensor for part in parts for tensor in small_tensors(part)]
