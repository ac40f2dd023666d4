"""Arrays in, validated once, and sent to the CPU kernels, the CUDA kernels or plain PyTorch."""

from .info import info
from .inputs import Intervals, Rank, Reduction, Score, Source
from .moments import Moments
from .operators import (
    bounds,
    coverage,
    gaussian_sums,
    keep_largest,
    reduce_groups,
    scores,
    select,
    select_pooled,
)

__all__ = [
    "Intervals",
    "Moments",
    "Rank",
    "Reduction",
    "Score",
    "Source",
    "bounds",
    "coverage",
    "gaussian_sums",
    "info",
    "keep_largest",
    "reduce_groups",
    "scores",
    "select",
    "select_pooled",
]
