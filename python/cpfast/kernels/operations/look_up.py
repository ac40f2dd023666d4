"""Each score's place in its column's ascending table."""

import torch
from torch import Tensor

from cpfast.arrays.devices import on_huge_pages
from cpfast.kernels.inputs import MAX_COLUMN, Operands, Source
from cpfast.kernels.native import Run, dense, read_source
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import places_in, plain_scores
from cpfast.kernels.trials import on_sources, table_for


def look_up(source: Source, table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """How many of its column's entries are below each score, and how many are at most it.

    Both are int32 [rows, cols], and -1 where the score is missing. The first `counts` [cols] rows
    of `table` [k, cols] are used. They ascend, and may be infinite. If the table is float64, the
    scores are computed in float64 too.
    """
    return OPERATION.call(source.operands, int(source.score), table, counts)


def _by_kernel(
    run: Run, operands: Operands, score: int, table: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    source, truth, dtype = read_source(operands, score, table)
    below = on_huge_pages(truth.new_empty(truth.shape, dtype=torch.int32))
    through = on_huge_pages(torch.empty_like(below))
    tables = (table.shape[0], dense(table, dtype), dense(counts, torch.int64))
    run(truth, "look_up", source, *tables, below, through)
    return below, through


def _by_torch(
    operands: Operands, score: int, table: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    scores = plain_scores([*operands, table], score)
    below, through = (
        places_in(table, counts, scores, side).where(~scores.isnan(), -1).to(torch.int32)
        for side in ("left", "right")
    )
    return below, through


def _fits(operands: Operands, score: int, table: Tensor, counts: Tensor) -> bool:
    return len(table) <= MAX_COLUMN


def _trial(source: Source) -> tuple[Tensor, ...]:
    return look_up(source, *table_for(source))


OPERATION = Operation(
    "look_up",
    on_sources(_trial),
    operator=Operator(
        "(Tensor?[] operands, int score, Tensor table, Tensor counts) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
        _fits,
    ),
)
