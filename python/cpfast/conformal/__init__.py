"""Ranks, guarantees and bands."""

from .band import Band
from .calibrate import calibrate
from .evaluation import Evaluation
from .predictions import Quantiles
from .primitives import conformal_quantile, coverage, kth_smallest, scores
from .ranks import conformal_rank

__all__ = [
    "Band",
    "Evaluation",
    "Quantiles",
    "calibrate",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "kth_smallest",
    "scores",
]
