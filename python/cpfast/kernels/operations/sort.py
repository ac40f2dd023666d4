"""Each column's scores in order."""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.arrays.devices import on_huge_pages, to_device
from cpfast.kernels.inputs import Operands, Rank, Source, compute_dtype
from cpfast.kernels.native import Run, longest_column, read_source
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import plain_sort
from cpfast.kernels.trials import on_sources


def sort(source: Source) -> tuple[Tensor, Tensor]:
    """Values [rows, cols], ascending and then NaN for the missing, and observed counts [cols]."""
    return OPERATION.call(source.operands, int(source.score), None)


def select_by_sorting(source: Source, ranks: Sequence[Rank]) -> tuple[Tensor, Tensor]:
    """As `select`, in a time that hardly depends on the number of ranks."""
    terms = [term for rank in ranks for term in rank]
    rules = torch.tensor(terms, dtype=torch.int64, device="cpu").view(-1, 4)
    return OPERATION.call(source.operands, int(source.score), rules)


def _by_kernel(
    run: Run, operands: Operands, score: int, ranks: Tensor | None
) -> tuple[Tensor, Tensor]:
    source, truth, dtype = read_source(operands, score)
    rows, cols = (truth if ranks is None else ranks).shape[0], truth.shape[1]
    values = on_huge_pages(truth.new_empty((rows, cols), dtype=dtype))
    counts = truth.new_empty(cols, dtype=torch.int64)
    rules = None if ranks is None else to_device(ranks.contiguous(), truth.device)
    run(truth, "sort", source, rows, rules, values, counts)
    return values, counts


def _by_torch(operands: Operands, score: int, ranks: Tensor | None) -> tuple[Tensor, Tensor]:
    rules = None if ranks is None else [Rank(*terms) for terms in ranks.tolist()]
    return plain_sort(operands, score, rules)


def _fits(operands: Operands, *_: object) -> bool:
    truth = operands[0]
    assert truth is not None
    return len(truth) <= longest_column("sort", truth, compute_dtype(operands))


def _trial(source: Source) -> tuple[Tensor, ...]:
    ranks = [Rank.of_share(Fraction(i, 20), extra=1) for i in range(1, 21)]
    return (*sort(source), *select_by_sorting(source, ranks))


OPERATION = Operation(
    "sort",
    on_sources(_trial),
    operator=Operator(
        "(Tensor?[] operands, int score, Tensor? ranks) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
        _fits,
    ),
)
