"""Conformal bands for neural-operator rollouts."""

from importlib import metadata as _metadata

from cpfast import forks as _forks  # noqa: F401
from cpfast.conformal.adaptive.online import OnlineBand
from cpfast.conformal.adaptive.shift import ShiftedBand, calibrate_shifted
from cpfast.conformal.bands.band import Band, FieldBands
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.conformal.bands.evaluator import Evaluator
from cpfast.conformal.calibration.calibrate import calibrate
from cpfast.conformal.calibration.calibrator import Calibrator
from cpfast.conformal.diagnostics import (
    DifficultyCoverage,
    coverage_by_difficulty,
    coverage_range,
    samples_needed,
)
from cpfast.conformal.horizon import trust_horizon
from cpfast.conformal.primitives import conformal_quantile, coverage, kth_smallest, scores
from cpfast.conformal.ranks import conformal_rank
from cpfast.data import Trajectories, generate_navier_stokes, open_trajectories, pair
from cpfast.distributions.distribution import Distribution, calibrate_distribution
from cpfast.distributions.evaluation import DistributionEvaluation
from cpfast.fits.calls import fit_scale
from cpfast.fits.fitted import FittedScale
from cpfast.forecast import (
    Epoch,
    Forecast,
    RolloutPath,
    Training,
    Transform,
    build_operator,
    ensemble,
    equivariance_error,
    mc_dropout,
    navier_stokes_symmetries,
    paper_operator,
    predict,
    record_paths,
    rollout,
    sample,
    symmetry_average,
    train_snapshots,
    wrap,
)
from cpfast.kernels.info import info
from cpfast.metrics import (
    EnsembleMetrics,
    GaussianMetrics,
    Recalibration,
    ensemble_metrics,
    gaussian_metrics,
)
from cpfast.metrics.streaming import GaussianEvaluator
from cpfast.monitoring.monitor import Explanation, Monitor
from cpfast.samples.predictions import Members, Quantiles
from cpfast.scoring import Score
from cpfast.streaming.distributed import shard
from cpfast.workflows.models import calibrate_model

__version__ = _metadata.version("cpfast")

__all__ = [
    "Band",
    "Calibrator",
    "DifficultyCoverage",
    "Distribution",
    "DistributionEvaluation",
    "EnsembleMetrics",
    "Epoch",
    "Evaluation",
    "Evaluator",
    "Explanation",
    "FieldBands",
    "FittedScale",
    "Forecast",
    "GaussianEvaluator",
    "GaussianMetrics",
    "Members",
    "Monitor",
    "OnlineBand",
    "Quantiles",
    "Recalibration",
    "RolloutPath",
    "Score",
    "ShiftedBand",
    "Training",
    "Trajectories",
    "Transform",
    "build_operator",
    "calibrate",
    "calibrate_distribution",
    "calibrate_model",
    "calibrate_shifted",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "coverage_by_difficulty",
    "coverage_range",
    "ensemble",
    "ensemble_metrics",
    "equivariance_error",
    "fit_scale",
    "gaussian_metrics",
    "generate_navier_stokes",
    "info",
    "kth_smallest",
    "mc_dropout",
    "navier_stokes_symmetries",
    "open_trajectories",
    "pair",
    "paper_operator",
    "predict",
    "record_paths",
    "rollout",
    "sample",
    "samples_needed",
    "scores",
    "shard",
    "symmetry_average",
    "train_snapshots",
    "trust_horizon",
    "wrap",
]
