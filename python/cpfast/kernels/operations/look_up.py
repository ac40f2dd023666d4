"""Each score's place in its column's ascending table."""

import torch
from torch import Tensor

from cpfast.kernels.inputs import Operands, Source
from cpfast.kernels.reference import places_in, plain_scores


def look_up(source: Source, table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """How many of its column's entries are below each score, and how many are at most it.

    Both are int32 [rows, cols], and -1 where the score is missing. The first `counts` [cols] rows
    of `table` [k, cols] are used. They ascend, and may be infinite. If the table is float64, the
    scores are computed in float64 too.
    """
    return _by_torch(source.operands, int(source.score), table, counts)


def _by_torch(
    operands: Operands, score: int, table: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    scores = plain_scores([*operands, table], score)
    below, through = (
        places_in(table, counts, scores, side).where(~scores.isnan(), -1).to(torch.int32)
        for side in ("left", "right")
    )
    return below, through
