"""Conformal bands for neural-operator rollouts."""

import importlib as _importlib
import sys as _sys
import threading as _threading
import traceback as _traceback
import typing as _typing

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
    "Region",
    "RegionEvaluation",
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
    "calibrate_region",
    "calibrate_shifted",
    "conformal_quantile",
    "conformal_rank",
    "coverage",
    "coverage_by_difficulty",
    "coverage_range",
    "ensemble",
    "ensemble_metrics",
    "equivariance_error",
    "evaluate_model",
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
    "screen",
    "shard",
    "symmetry_average",
    "train_snapshots",
    "trust_horizon",
    "wrap",
]


def _on_the_way_to_the_command_line() -> bool:
    """Whether Python runs this file only because it is the parent of the command line."""
    wanted = {
        "importlib._bootstrap": ("name", "cpfast.cli"),
        "runpy": ("mod_name", "cpfast.__main__"),
    }
    return any(
        frame.f_globals.get("__name__") == importer and frame.f_locals.get(variable) == module
        for frame, _ in _traceback.walk_stack(_sys._getframe())
        for importer, (variable, module) in wanted.items()
    )


# Help must not wait for torch. Any other program gets everything at once: it may count on the
# operators and fork handlers being registered, or first use a name in a thread or in torch.compile.
if _typing.TYPE_CHECKING or not _on_the_way_to_the_command_line():
    from importlib import metadata as _metadata

    from cpfast import forks as _forks  # noqa: F401
    from cpfast.conformal.adaptive.online import OnlineBand
    from cpfast.conformal.adaptive.shift import ShiftedBand, calibrate_shifted
    from cpfast.conformal.bands.band import Band, FieldBands
    from cpfast.conformal.bands.evaluation import Evaluation
    from cpfast.conformal.bands.evaluator import Evaluator
    from cpfast.conformal.calibration.calibrate import calibrate
    from cpfast.conformal.calibration.calibrator import Calibrator
    from cpfast.conformal.decisions.region import Region, calibrate_region
    from cpfast.conformal.decisions.region_evaluation import RegionEvaluation
    from cpfast.conformal.decisions.screening import screen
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
    from cpfast.workflows.models import calibrate_model, evaluate_model

    __version__ = _metadata.version("cpfast")
else:
    _loading = _threading.RLock()

    def __getattr__(name: str) -> object:
        """For a program that imports the command line first, and then uses the library."""
        from importlib.util import find_spec

        if name in (*__all__, "__version__"):
            with _loading:
                return vars(_importlib.reload(_sys.modules[__name__]))[name]
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
