"""Forecasts from a model: rollouts, their spread, symmetries, and snapshot training."""

from cpfast.forecast.conventions.wrapping import wrap
from cpfast.forecast.dropout import mc_dropout
from cpfast.forecast.equivariance import equivariance_error, symmetry_average
from cpfast.forecast.fast.paths import RolloutPath, record_paths
from cpfast.forecast.operators import build_operator, paper_operator
from cpfast.forecast.rollouts import ensemble, predict, rollout
from cpfast.forecast.sampling import sample
from cpfast.forecast.training.snapshots import Epoch, Training, train_snapshots
from cpfast.forecast.transforms import Transform, navier_stokes_symmetries
from cpfast.samples.predictions import Forecast

__all__ = [
    "Epoch",
    "Forecast",
    "RolloutPath",
    "Training",
    "Transform",
    "build_operator",
    "ensemble",
    "equivariance_error",
    "mc_dropout",
    "navier_stokes_symmetries",
    "paper_operator",
    "predict",
    "record_paths",
    "rollout",
    "sample",
    "symmetry_average",
    "train_snapshots",
    "wrap",
]
