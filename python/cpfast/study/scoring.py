"""From an operator's stored forecasts to the figures of the tables. Nothing here is cached."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from statistics import NormalDist, fmean, pstdev
from typing import Any

import torch
from torch import Tensor

from cpfast.arguments import as_share
from cpfast.conformal.bands.band import Band
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.conformal.calibration.calibrate import calibrate
from cpfast.conformal.guarantees import Cell
from cpfast.conformal.tally import count_within
from cpfast.conformal.verdict import Target
from cpfast.distributions.distribution import calibrate_distribution
from cpfast.metrics import GaussianMetrics, gaussian_metrics
from cpfast.samples.gather import gather
from cpfast.study.experiment import Experiment
from cpfast.study.splits import Splits
from cpfast.study.symmetry import PROTOCOL_TRANSFORMS, flagged_share
from cpfast.study.widths import Predictor, compare_widths

RESPLITS = 200
WIDTH_SPLITS = 10
FIGURES = (
    "mae",
    "rmse",
    "sharpness",
    "miscalibration_area",
    "recalibrated_area",
    "held_out_area",
    "nll",
    "crps",
    "interval_score",
)


@dataclass(frozen=True)
class Trial:
    """A method's forecast of the test split, and how it did. Cells left out have a NaN truth."""

    mean: Tensor
    std: Tensor
    truth: Tensor
    metrics: GaussianMetrics
    figures: dict[str, Any]


def calibrate_band(experiment: Experiment, cells: Tensor, transform: str = "plain") -> Band:
    pred = experiment.rollout("calibration", transform)
    truth = _only(cells, experiment.truth("calibration", transform))
    return calibrate(pred, truth, experiment.settings.band_alpha)


def score_methods(experiment: Experiment, cells: Tensor) -> dict[str, Trial]:
    """Table I: the three methods on the same test split."""
    trials = {}
    truths = [_only(cells, experiment.truth(split)) for split in ("calibration", "test")]
    alpha = as_share(experiment.settings.band_alpha, "alpha")
    z = NormalDist().inv_cdf(1 - float(alpha) / 2)
    for method in ("dropout", "ensemble"):
        fitting = (*experiment.spread(method, "calibration"), truths[0])
        mean, std = experiment.spread(method, "test")
        evaluate = partial(_evaluate_bounds, mean - z * std, mean + z * std, truths[1], alpha)
        trials[method] = _judge(fitting, (mean, std, truths[1]), evaluate)
    return trials | {"conformal": _score_band(experiment, cells, "plain", "plain")}


def score_distribution(experiment: Experiment, cells: Tensor) -> dict[str, Any]:
    """Table I's last method: the band's own samples, with no Gaussian put through one radius."""
    known, new = (
        (experiment.rollout(split), _only(cells, experiment.truth(split)))
        for split in ("calibration", "test")
    )
    distribution = calibrate_distribution(*known)
    found, errors = distribution.evaluate(*new), (known[1] - known[0]).double()
    misses = (new[1] - distribution.quantile(new[0], 0.5)).abs().double()
    # Each tail has half of α, which may be beyond what so few samples can bound.
    with warnings.catch_warnings(action="ignore"):
        central = calibrate(*known, experiment.settings.band_alpha, tails="split").evaluate(*new)
    return dict.fromkeys(FIGURES) | {
        "mae": float(misses.nanmean()),
        "rmse": float(misses.square().nanmean().sqrt()),
        "sharpness": float((errors - errors.nanmean(0)).square().nanmean().sqrt()),
        "miscalibration_area": found.miscalibration_area,
        "crps": found.crps,
        "coverage": central.coverage,
        "coverage_error": central.standard_error if central.samples > 1 else None,
        "mean_width": central.mean_width if math.isfinite(central.mean_width) else None,
        "verdict": central.verdict,
    }


def score_rotations(experiment: Experiment, cells: Tensor) -> dict[str, Trial]:
    """Table II: each protocol whose transforms apply to the data."""
    available = {"plain", *experiment.transforms} if experiment.transforms else set()
    return {
        protocol: _score_protocol(experiment, cells, *pair)
        for protocol, pair in PROTOCOL_TRANSFORMS.items()
        if available.issuperset(pair)
    }


def resplit_coverage(experiment: Experiment, cells: Tensor) -> dict[str, float]:
    """The band's coverage over random divisions of the held-out trajectories.

    Its std is the whole sampling error of one study: that of the test split, and of the band.
    """
    settings, held_out = experiment.settings, ("calibration", "test")
    pred = torch.cat([experiment.rollout(split) for split in held_out])
    truth = _only(cells, torch.cat([experiment.truth(split) for split in held_out]))
    generator = torch.Generator().manual_seed(settings.seeds["split"])
    coverages = []
    for _ in range(RESPLITS):
        order = torch.randperm(len(pred), generator=generator)
        fit, test = order.split([settings.calibration, settings.test])
        # With missing cells, a division may leave a cell too few truths, or a split none.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            band = calibrate(pred[fit], truth[fit], settings.band_alpha)
            coverages.append(band.evaluate(pred[test], truth[test]).coverage)
    return {"count": len(coverages), "mean": fmean(coverages), "std": pstdev(coverages)}


def score_widths(experiment: Experiment, cells: Tensor) -> list[dict[str, Any]]:
    """Each guarantee's width, with scales fitted on the validation split."""
    settings, held_out = experiment.settings, ("validation", "calibration", "test")
    known = "symmetric" in experiment.transforms
    method, members = ("symmetries", 4) if known else ("ensemble", settings.cycles)
    means, stds = zip(*(experiment.spread(method, split) for split in held_out), strict=True)
    predictors = {
        "rollout": Predictor(1, torch.cat([experiment.rollout(split) for split in held_out])),
        method: Predictor(members, torch.cat(means), torch.cat(stds)),
    }
    truth = _only(cells, torch.cat([experiment.truth(split) for split in held_out]))
    rows = []
    # With missing cells, a division may leave a cell too few truths, or a split none.
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        rows = compare_widths(
            predictors, truth, fitting=settings.validation, calibration=settings.calibration,
            alpha=settings.band_alpha, splits=WIDTH_SPLITS, periodic=known,
        )  # fmt: skip
    return [
        {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row._asdict().items()
        }
        for row in rows
    ]


def equivariance_errors(experiment: Experiment) -> dict[str, float]:
    """`equivariance_error` on the test split, from the rollouts that are stored anyway."""
    plain = experiment.rollout("test").double()
    gaps = {
        name: experiment.rollout("test", name) - experiment.transformed(plain, name)
        for name in experiment.transforms
    }
    return {name: float((gap.norm() / plain.norm()).nan_to_num()) for name, gap in gaps.items()}


def score_persistence(splits: Splits, cells: Tensor) -> dict[str, Any]:
    """The errors of repeating the last frame of the history."""
    error = (_only(cells, splits.truth("test")) - splits.past("test")[:, -1:]).abs().double()
    by_lead = error.transpose(0, 1).flatten(1).nanmean(1).tolist()
    return {
        "mae": float(error.nanmean()),
        "rmse": float(error.square().nanmean().sqrt()),
        "mae_by_lead": [None if math.isnan(mae) else mae for mae in by_lead],
    }


def _only(cells: Tensor, truth: Tensor) -> Tensor:
    return truth.masked_fill(~cells, torch.nan)


def _score_band(experiment: Experiment, cells: Tensor, calibration: str, test: str) -> Trial:
    band = calibrate_band(experiment, cells, calibration)

    def as_gaussian(split: str, transform: str) -> tuple[Tensor, Tensor, Tensor]:
        pred = experiment.rollout(split, transform)
        std = torch.as_tensor(band.std()).expand_as(pred)
        return pred, std, _only(cells, experiment.truth(split, transform))

    tested = as_gaussian("test", test)
    evaluate = partial(band.evaluate, tested[0], tested[2])
    return _judge(as_gaussian("calibration", calibration), tested, evaluate)


def _score_protocol(experiment: Experiment, cells: Tensor, calibration: str, test: str) -> Trial:
    trial, past = _score_band(experiment, cells, calibration, test), experiment.splits.past
    flagged = flagged_share(
        experiment.transformed(past("calibration"), calibration),
        experiment.transformed(past("test"), test),
        periodic="symmetric" in experiment.transforms,
    )
    return replace(trial, figures=trial.figures | {"flagged": flagged})


def _evaluate_bounds(
    lower: Tensor, upper: Tensor, truth: Tensor, alpha: Fraction, *, mask: Tensor
) -> Evaluation:
    """Count as `Band.evaluate` does, so that every method is judged by the same code."""
    samples = gather(lower, truth, upper=upper, mask=mask)
    batch, by_cell = samples.whole(), Cell(samples.schema)
    counts = count_within(batch, batch.intervals(), by_cell.counted_together)
    return Evaluation(by_cell, by_cell.tally_counts(counts), Target(alpha), truth, labelled=False)


def _floored(mean: Tensor, std: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rollouts can agree to the last bit. Their std is then the model's rounding, not 0."""
    float32 = torch.finfo(torch.float32)
    rounding = (mean.abs() * (float32.eps / 4)).clamp(min=float32.tiny**0.5)
    return mean, torch.where(std == 0, rounding, std), truth


def _judge(
    fitting: tuple[Tensor, Tensor, Tensor],
    tested: tuple[Tensor, Tensor, Tensor],
    evaluate: Callable[..., Evaluation],
) -> Trial:
    """Score (mean, std, truth) of the test split; those of `fitting` give the held-out map."""
    fitting, tested = _floored(*fitting), _floored(*tested)
    recalibration = gaussian_metrics(*fitting).recalibration
    metrics = gaussian_metrics(*tested, recalibration=recalibration)
    truth = tested[2]
    leads = torch.arange(truth.shape[1]).view(-1, *[1] * (truth.ndim - 2))

    def figures(found: GaussianMetrics | None, mask: Tensor) -> dict[str, Any]:
        if found is None:
            return dict.fromkeys((*FIGURES, "coverage", "coverage_error", "mean_width", "verdict"))
        counted = evaluate(mask=mask)
        return {name: getattr(found, name) for name in FIGURES} | {
            "coverage": counted.coverage,
            "coverage_error": counted.standard_error if counted.samples > 1 else None,
            "mean_width": counted.mean_width,
            "verdict": counted.verdict,
        }

    by_lead = [
        {"lead": i + 1} | figures(found, leads == i)
        for i, found in enumerate(gaussian_metrics(*tested, along=1, recalibration=recalibration))
    ]
    return Trial(*tested, metrics, figures(metrics, leads >= 0) | {"by_lead": by_lead})
