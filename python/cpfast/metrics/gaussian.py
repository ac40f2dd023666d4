"""Accuracy, sharpness, calibration and proper scores of a forecast's mean and std."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import overload

import numpy as np

from cpfast.arrays.convert import Data
from cpfast.errors import public
from cpfast.metrics.curve import LEVELS, Floats, half_widths, miscalibration_area
from cpfast.metrics.recalibration import (
    Recalibration,
    check_recalibration,
    fit_recalibration,
    recalibrated_half_widths,
)
from cpfast.metrics.sums import NOTHING_OBSERVED, GaussianSums, edges_at, gather_gaussian, summing
from cpfast.samples.partitioned import for_each_field

# The interval score is the mean over the central intervals of these levels.
SCORE_LEVELS = np.linspace(0.01, 0.99, 99)


@dataclass(frozen=True, eq=False)
class GaussianMetrics:
    """The figures from `gaussian_metrics`, as weighted means over the observed values.

    A calibration curve has, for each level in `expected`, the share of the truths that lie in the
    Gaussian's central interval of that level. Each area lies between a curve and the diagonal.

    Attributes:
        count: The number of observed values.
        mae: The mean absolute error.
        rmse: The root mean square error.
        sharpness: The root of the mean of std².
        nll: The negative log-likelihood.
        crps: The continuous ranked probability score.
        interval_score: The mean score of the central intervals of levels 0.01, 0.02, ..., 0.99.
        miscalibration_area: The area of `observed`, from 0 to 0.5.
        recalibrated_area: The area of `recalibrated`. It is optimistic.
        held_out_area: The area of `held_out`, or None.
        expected: 100 levels from 0 to 1.
        observed: The calibration curve of the forecast as it is.
        recalibrated: The curve under `recalibration`.
        held_out: The curve under the map that was passed in, or None if there was none.
        recalibration: The map that was fitted on these very values.

    Examples:
        >>> metrics = cpfast.gaussian_metrics(np.zeros(2), 2.0, np.array([1.0, -7.0]))
        >>> metrics.count, metrics.mae, metrics.rmse, metrics.sharpness
        (2, 4.0, 5.0, 2.0)
    """

    count: int
    mae: float
    rmse: float
    sharpness: float
    nll: float
    crps: float
    interval_score: float
    miscalibration_area: float
    recalibrated_area: float
    held_out_area: float | None
    expected: Floats = field(repr=False)
    observed: Floats = field(repr=False)
    recalibrated: Floats = field(repr=False)
    held_out: Floats | None = field(repr=False)
    recalibration: Recalibration = field(repr=False)


@overload
def gaussian_metrics(
    mean: Data,
    std: Data,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: None = None,
    recalibration: Recalibration | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> GaussianMetrics: ...
@overload
def gaussian_metrics(
    mean: Data,
    std: Data,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: int | str,
    recalibration: Recalibration | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> list[GaussianMetrics | None]: ...
@public
@for_each_field
def gaussian_metrics(
    mean: Data,
    std: Data,
    truth: Data,
    *,
    mask: Data | None = None,
    weights: Data | None = None,
    along: int | str | None = None,
    recalibration: Recalibration | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
) -> GaussianMetrics | list[GaussianMetrics | None]:
    """Judge the forecast N(mean, std²) against the truth, by uncertainty-toolbox's definitions.

    It reads its inputs twice, and for floating-point arrays its memory does not grow with them.

    Args:
        mean: The forecasts, [n, *field]. Meshes are lists, as for `calibrate`, and each counts
            once, whatever its size.
        std: Their standard deviations. They broadcast to `mean`.
        truth: Of the same shape as `mean`. A NaN or masked truth is left out.
        mask: True where a value counts. It broadcasts to `mean`.
        weights: How much each value counts, such as its area. A mesh's count within that mesh.
        along: An axis, or the name of one of the field's dimensions, such as the lead.
        recalibration: A map that was fitted on other samples, for `held_out_area`.
        meshes: As for `calibrate`.
        sample_dim: As for `calibrate`.

    Returns:
        The errors, the scores and the calibration curves. With `along` it is a list with one result
        for each position on that axis, and None where nothing was observed.

    Raises:
        ValueError: Nothing was observed. Or, at a value that counts, the mean or the truth is not
            finite, or the std is not positive and finite. Such values are never dropped silently.

    Examples:
        >>> truth = np.random.default_rng(0).normal(size=(100, 100))
        >>> metrics = cpfast.gaussian_metrics(np.zeros_like(truth), 1.0, truth)
        >>> round(metrics.rmse, 1), metrics.miscalibration_area < 0.01
        (1.0, True)
    """
    samples = gather_gaussian(
        mean, std, truth, mask=mask, weights=weights, meshes=meshes, sample_dim=sample_dim
    )
    check_recalibration(recalibration)
    count, summed = summing(samples, along)
    plain = summed([score_bins()] * count)
    # A second pass: the maps' intervals end between the first pass's edges.
    again = summed([(_recalibrated_edges(sums, recalibration), None) for sums in plain])
    results = [
        metrics_from(sums, recalibration, partial(_curves, second))
        for sums, second in zip(plain, again, strict=True)
    ]
    first = next((result for result in results if result is not None), None)
    if first is None:
        raise ValueError(NOTHING_OBSERVED)
    return first if along is None else results


def metrics_from(
    sums: GaussianSums,
    given: Recalibration | None,
    curves_of: Callable[[list[Recalibration]], list[Floats]],
) -> GaussianMetrics | None:
    """`sums` are over `score_bins`, and `curves_of` gives the calibration curve under each map."""
    if not sums.count:
        return None
    observed = sums.share_within(half_widths(LEVELS))
    fitted = fit_recalibration(observed)
    curves = curves_of([fitted] if given is None else [fitted, given])
    mae, square_error, variance, nll, crps, interval_score = (sums.totals / sums.weight).tolist()
    return GaussianMetrics(
        count=sums.count,
        mae=mae,
        rmse=math.sqrt(square_error),
        sharpness=math.sqrt(variance),
        nll=nll,
        crps=crps,
        interval_score=interval_score,
        miscalibration_area=miscalibration_area(observed),
        recalibrated_area=miscalibration_area(curves[0]),
        held_out_area=None if given is None else miscalibration_area(curves[1]),
        expected=LEVELS,
        observed=observed,
        recalibrated=curves[0],
        held_out=None if given is None else curves[1],
        recalibration=fitted,
    )


def _recalibrated_edges(sums: GaussianSums, given: Recalibration | None) -> Floats:
    if not sums.count:
        return sums.edges
    maps = filter(None, (fit_recalibration(sums.share_within(half_widths(LEVELS))), given))
    return edges_at(*(recalibrated_half_widths(own, LEVELS) for own in maps))


def _curves(sums: GaussianSums, maps: list[Recalibration]) -> list[Floats]:
    return [sums.share_within(recalibrated_half_widths(own, LEVELS)) for own in maps]


def score_bins() -> tuple[Floats, Floats]:
    """The first pass's edges, and its table for the interval score.

    Within a bin the same intervals miss, so the score is linear in std and |error|.
    """
    widths = half_widths(SCORE_LEVELS)
    edges = edges_at(half_widths(LEVELS), widths)
    missed = np.searchsorted(edges, widths) < np.arange(len(edges) + 1)[:, None]
    penalty = missed * 2 / (1 - SCORE_LEVELS)
    return edges, np.stack([((2 - penalty) * widths).mean(1), penalty.mean(1)], axis=1)
