"""Conformal bands for neural-operator rollouts."""

from .conformal import (
    Band,
    Evaluation,
    Quantiles,
    calibrate,
    conformal_quantile,
    conformal_rank,
    coverage,
    kth_smallest,
    scores,
)
from .kernels import info

__all__ = [
    "Band",
    "Evaluation",
    "Quantiles",
    "calibrate",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "info",
    "kth_smallest",
    "scores",
]
