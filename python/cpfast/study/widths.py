"""What each guarantee costs in width, and how much a better mean or a fitted scale gives back."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.arguments import Share
from cpfast.conformal.calibration.calibrate import calibrate
from cpfast.fits.calls import fit_scale
from cpfast.fits.fitted import FittedScale, ScaleMethod, apply_fit, schema_of
from cpfast.samples.gather import gather

GUARANTEES: dict[str, dict[str, Any]] = {
    "cell": {},
    "average": {"guarantee": "average"},
    "fraction 0.9": {"guarantee": "fraction", "fraction": 0.9},
    "joint": {"guarantee": "joint"},
}

_METHODS: tuple[ScaleMethod, ...] = ("learned", "corrected")
_ITERATIONS_PER_SAMPLE, _MOST_ITERATIONS = 8, 700  # A small study should not wait for its fits.


class Predictor(NamedTuple):
    """Forecasts [n, lead, channel, *space], and the rollouts that each of them took."""

    rollouts: int
    mean: Tensor
    std: Tensor | None = None


class Width(NamedTuple):
    """One band's figures, as means over the splits.

    `ratio` is its width over that of the first predictor's unscaled band of the same guarantee,
    and `ratio_std` how much that varies between splits.
    """

    guarantee: str
    predictor: str
    scale: str
    rollouts: int
    mean_coverage: float
    width: float
    ratio: float
    ratio_std: float


def compare_widths(
    predictors: Mapping[str, Predictor],
    truth: Tensor,
    *,
    fitting: int,
    calibration: int,
    alpha: Share,
    splits: int,
    periodic: bool,
) -> list[Width]:
    """Measure every predictor with no scale and with each fitted one, under each guarantee.

    The first `fitting` samples fit the scales; with none, only unscaled bands are measured. The
    others are divided at random, `splits` times, into `calibration` samples and test samples.
    Every band sees the same splits and takes the same rank, so their expected coverage is equal.
    """
    held_out = len(truth) - fitting
    if not 0 < calibration < held_out:
        raise ValueError(
            f"compare_widths: {len(truth)} samples, less {fitting} for fitting, do not make "
            f"{calibration} for calibration and at least one for testing."
        )
    divisions = draw_divisions(held_out, calibration, splits)
    guarantees = tuple(GUARANTEES)
    rows: list[Width] = []
    baselines: dict[str, Tensor] = {}
    for name, predictor in predictors.items():
        for label, centre, scale in _fits(predictor, truth, fitting, periodic):
            by_guarantee = measure(centre, truth[fitting:], scale, divisions, alpha, guarantees)
            for guarantee, (coverage, width) in zip(guarantees, by_guarantee, strict=True):
                ratio = width / baselines.setdefault(guarantee, width)
                means = [statistics.fmean(figure.tolist()) for figure in (coverage, width, ratio)]
                figures = (means[0], means[1], means[2], float(ratio.std(correction=0)))
                rows.append(Width(guarantee, name, label, predictor.rollouts, *figures))
    return sorted(rows, key=lambda row: guarantees.index(row.guarantee))


def draw_divisions(samples: int, calibration: int, count: int) -> list[Sequence[Tensor]]:
    """Random ones, each the rows for calibration and the rows for testing."""
    generator = torch.Generator().manual_seed(0)
    orders = (torch.randperm(samples, generator=generator) for _ in range(count))
    return [order.tensor_split([calibration]) for order in orders]


def centre_and_scale(fitted: FittedScale, mean: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Once for all divisions, where a band would work them out for each."""
    samples = gather(
        mean, expect=schema_of(fitted), scale=inputs.get("scale"), history=inputs.get("history")
    )
    batch = apply_fit(fitted, samples.whole())
    return batch.pred, batch.scale


def measure(
    centre: Tensor,
    truth: Tensor,
    scale: Tensor | None,
    divisions: Sequence[Sequence[Tensor]],
    alpha: Share,
    guarantees: Sequence[str],
) -> Tensor:
    """The coverage and the mean width on the test samples: [guarantees, 2, divisions]."""
    results = [
        _measure(centre, truth, scale, division, alpha, guarantees) for division in divisions
    ]
    return torch.tensor(results, dtype=torch.float64).permute(1, 2, 0)


def _fits(
    predictor: Predictor, truth: Tensor, fitting: int, periodic: bool
) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each method, with its centre and scale for the samples that it was not fitted on."""
    _, mean, std = predictor
    yield "none", mean[fitting:], None
    if fitting == 0:
        return
    seen, unseen = (None, None) if std is None else (std[:fitting], std[fitting:])
    iterations = min(_MOST_ITERATIONS, _ITERATIONS_PER_SAMPLE * fitting)
    for method in _METHODS:
        fitted = fit_scale(
            mean[:fitting], truth[:fitting], method, scale=seen, space=range(3, mean.ndim),
            periodic=periodic, iterations=iterations if method == "corrected" else None,
        )  # fmt: skip
        yield method, *centre_and_scale(fitted, mean[fitting:], scale=unseen)


def _measure(
    mean: Tensor,
    truth: Tensor,
    scale: Tensor | None,
    division: Sequence[Tensor],
    alpha: Share,
    guarantees: Sequence[str],
) -> list[tuple[float, float]]:
    (pred, seen, factor), (new_pred, unseen, new_factor) = (
        (mean[rows], truth[rows], None if scale is None else scale[rows]) for rows in division
    )
    bands = (calibrate(pred, seen, alpha, scale=factor, **GUARANTEES[name]) for name in guarantees)
    results = (band.evaluate(new_pred, unseen, scale=new_factor) for band in bands)
    return [(result.coverage, result.mean_width) for result in results]
