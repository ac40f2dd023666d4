"""Each column's scores in order."""

from torch import Tensor

from cpfast.kernels.inputs import Source
from cpfast.kernels.reference import plain_scores, sort_missing_last


def sort(source: Source) -> tuple[Tensor, Tensor]:
    """Values [rows, cols], ascending and then NaN for the missing, and observed counts [cols]."""
    ordered, _ = sort_missing_last(plain_scores(source.operands, source.score), 0)
    return ordered, (~ordered.isnan()).sum(0)
