"""Ranks, guarantees and bands."""

from .band import Band
from .calibrate import calibrate
from .calibrator import Calibrator
from .diagnostics import DifficultyCoverage, coverage_by_difficulty, coverage_range, samples_needed
from .distributed import shard
from .evaluation import Evaluation
from .evaluator import Evaluator
from .online import OnlineBand
from .predictions import Quantiles
from .primitives import conformal_quantile, coverage, kth_smallest, scores
from .ranks import conformal_rank
from .scales import FittedScale, fit_scale
from .shift import ShiftedBand, calibrate_shifted

__all__ = [
    "Band",
    "Calibrator",
    "DifficultyCoverage",
    "Evaluation",
    "Evaluator",
    "FittedScale",
    "OnlineBand",
    "Quantiles",
    "ShiftedBand",
    "calibrate",
    "calibrate_shifted",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "coverage_by_difficulty",
    "coverage_range",
    "fit_scale",
    "kth_smallest",
    "samples_needed",
    "scores",
    "shard",
]
