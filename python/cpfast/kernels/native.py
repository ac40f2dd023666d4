"""Lays out tensors as the addresses and strides that the native modules take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast.kernels import backends
from cpfast.kernels.inputs import MAX_COLUMN, Intervals, Operands, ScoreKind, Source, compute_dtype

Run = Callable[..., None]

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3, torch.bool: 4}
ABSENT = (0, 0, 0, 0)


class Matrix(NamedTuple):
    tensor: Tensor | None


class TypedSource(NamedTuple):
    source: Source
    compute: torch.dtype


class TypedIntervals(NamedTuple):
    intervals: Intervals
    compute: torch.dtype


def launch(like: Tensor, operation: str, *arguments: object) -> None:
    device = like.device
    backends.launch(device, operation, *[_pack(value, device) for value in arguments])


def address(tensor: Tensor | None, device: torch.device) -> int:
    if tensor is None:
        return 0
    # Another device's address would crash a CPU kernel, and on a GPU spoil every later call.
    if tensor.device != device:
        raise ValueError(
            f"A cpfast kernel on {device} was given a tensor on {tensor.device}. "
            "Move the tensors to one device with .to()."
        )
    return tensor.data_ptr()


def _matrix(tensor: Tensor | None, device: torch.device) -> tuple[int, ...]:
    if tensor is None:
        return ABSENT
    return (address(tensor, device), DTYPES[tensor.dtype], *tensor.stride())


def _pack(argument: object, device: torch.device) -> object:
    match argument:
        case None | Tensor():
            return address(argument, device)
        case Matrix(tensor):
            return _matrix(tensor, device)
        case TypedSource(source, dtype):
            matrices = [_matrix(tensor, device) for tensor in source.operands]
            return (*source.truth.shape, DTYPES[dtype], source.score, matrices)
        case TypedIntervals(Intervals(pred, upper, scale, below, above), dtype):
            matrices = [_matrix(tensor, device) for tensor in (pred, upper, scale)]
            radii = (address(below, device), address(above, device))
            return (*pred.shape, DTYPES[dtype], matrices, *radii)
        case [Matrix(), *_]:
            return [_pack(value, device) for value in argument]
    return argument


def read_source(
    operands: Operands, score: int, table: Tensor | None = None
) -> tuple[TypedSource, Tensor, torch.dtype]:
    truth, *others = operands
    assert truth is not None
    dtype = compute_dtype([*operands, table])
    return TypedSource(Source(ScoreKind(score), truth, *others), dtype), truth, dtype


def longest_column(operation: str, like: Tensor, compute: torch.dtype) -> int:
    """The most rows that `sort` takes, or `crps` in a table. A GPU holds them in shared memory."""
    if not backends.runs_cuda(like.device):
        return MAX_COLUMN
    with torch.cuda.device_of(like):
        return int(backends.module_for(like.device).longest_columns(DTYPES[compute])[operation])


def read_intervals(operands: Operands, compute: torch.dtype) -> tuple[TypedIntervals, Tensor]:
    pred, upper, scale, below, above = operands
    assert pred is not None
    radii = (dense(below, compute), dense(above, compute))
    return TypedIntervals(Intervals(pred, upper, scale, *radii), compute), pred


def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()
