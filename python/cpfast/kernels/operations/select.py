"""Order statistics of each column."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.arrays.convert import KERNEL_DTYPES
from cpfast.kernels import backends
from cpfast.kernels.inputs import (
    MAX_RANKS,
    Operands,
    Rank,
    ScoreKind,
    Source,
)
from cpfast.kernels.native import ABSENT, DTYPES, Run, read_source
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.operations.sort import select_by_sorting
from cpfast.kernels.reference import plain_sort
from cpfast.kernels.trials import on_sources

_SEVERAL_RANKS = 4  # A sort costs about as much as selecting these one by one.
_NEAR_TOP = 16
_SHORT_COLUMN = 1792  # Any GPU can sort it in shared memory.
_LONG_COLUMN = 16384
_RANKS_IN_A_SORT = 96  # Of one long column.


def select(source: Source, ranks: Sequence[Rank]) -> tuple[Tensor, Tensor]:
    """Values [ranks, cols], and the observed counts [cols]."""
    if _sorting_pays(*source.truth.shape, ranks):
        return select_by_sorting(source, ranks)
    results = [
        OPERATION.call(
            source.operands,
            int(source.score),
            [term for rank in ranks[first : first + MAX_RANKS] for term in rank],
        )
        for first in range(0, len(ranks), MAX_RANKS)
    ]
    if len(results) == 1:
        return results[0]
    return torch.cat([values for values, _ in results]), results[0][1]


def _sorting_pays(rows: int, cols: int, ranks: Sequence[Rank]) -> bool:
    if len(ranks) < _SEVERAL_RANKS:
        return False
    if len(ranks) <= MAX_RANKS:
        # One pass finds all the ranks that lie near the top.
        return rows <= _SHORT_COLUMN and rows - min(rank.among(rows) for rank in ranks) >= _NEAR_TOP
    # A few long columns would leave most of a sort's lanes idle, and are quick to select from.
    return rows < _LONG_COLUMN or len(ranks) * cols > _RANKS_IN_A_SORT


def are_plain(pred: object, truth: object) -> bool:
    """Whether these are tensors [n, *field] that the kernels can read just as they lie."""
    return (
        type(pred) is Tensor
        and type(truth) is Tensor
        and not torch.compiler.is_compiling()
        and pred.layout is truth.layout is torch.strided
        and pred.dtype is truth.dtype
        and pred.dtype in KERNEL_DTYPES
        and pred.shape == truth.shape
        and pred.ndim > 1
        and pred.numel() > 0
        and pred.is_contiguous()
        and truth.is_contiguous()
        and not (pred.is_neg() or truth.is_neg())
        and pred.device == truth.device
        and backends.has_native(pred.device)
    )


def select_errors(pred: Tensor, truth: Tensor, rank: Rank) -> tuple[Tensor, Tensor]:
    """`select` on the absolute error of tensors that `are_plain`, in the field's shape."""
    shape, device, stored = pred.shape, pred.device, DTYPES[pred.dtype]
    rows, field, cols = shape[0], shape[1:], pred.numel() // shape[0]
    compute = torch.float64 if pred.dtype is torch.float64 else torch.float32
    values = torch.empty(*field, dtype=compute, device=device)
    counts = torch.empty(*field, dtype=torch.int64, device=device)
    matrices = ((truth.data_ptr(), stored, cols, 1), (pred.data_ptr(), stored, cols, 1))
    source = (rows, cols, DTYPES[compute], ScoreKind.ABSOLUTE, (*matrices, ABSENT, ABSENT, ABSENT))
    backends.launch(device, "select", source, (rank,), values.data_ptr(), counts.data_ptr())
    return values, counts


def _by_kernel(
    run: Run, operands: Operands, score: int, ranks: Sequence[int]
) -> tuple[Tensor, Tensor]:
    source, truth, dtype = read_source(operands, score)
    rules = [ranks[i : i + 4] for i in range(0, len(ranks), 4)]
    values = truth.new_empty((len(rules), truth.shape[1]), dtype=dtype)
    counts = truth.new_empty(truth.shape[1], dtype=torch.int64)
    run(truth, "select", source, rules, values, counts)
    return values, counts


def _by_torch(operands: Operands, score: int, ranks: Sequence[int]) -> tuple[Tensor, Tensor]:
    return plain_sort(operands, score, [Rank(*ranks[i : i + 4]) for i in range(0, len(ranks), 4)])


def _trial(source: Source) -> tuple[Tensor, ...]:
    rows = len(source.truth)
    depths = {min(depth, rows - 1) for depth in (3, 12, 30, 60, rows // 2)}
    shares = (1 - Fraction(depth, rows) for depth in sorted(depths))
    return tuple(itertools.chain(*(select(source, [Rank.of_share(s, extra=1)]) for s in shares)))


OPERATION = Operation(
    "select",
    on_sources(_trial),
    operator=Operator(
        "(Tensor?[] operands, int score, SymInt[] ranks) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
    ),
)
