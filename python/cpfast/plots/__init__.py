"""Figures of forecasts, calibration and training. Importing this package loads matplotlib.

Each function returns a matplotlib `Figure`, and needs no display.
"""

from cpfast.plots.band import plot_band
from cpfast.plots.calibration import plot_calibration, plot_coverage, plot_intervals
from cpfast.plots.distributions import plot_coverage_by_alpha, plot_fan, plot_reliability
from cpfast.plots.ensembles import plot_rank_histogram
from cpfast.plots.rollout import plot_rollout
from cpfast.plots.training import plot_training

__all__ = [
    "plot_band",
    "plot_calibration",
    "plot_coverage",
    "plot_coverage_by_alpha",
    "plot_fan",
    "plot_intervals",
    "plot_rank_histogram",
    "plot_reliability",
    "plot_rollout",
    "plot_training",
]
