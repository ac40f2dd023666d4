"""Figures of how well intervals hold the truth."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike
from torch import Tensor

from cpfast.arguments import as_count, as_share
from cpfast.arrays.convert import Array
from cpfast.errors import public
from cpfast.metrics import GaussianMetrics
from cpfast.metrics.curve import half_widths
from cpfast.metrics.sums import GaussianForecast, gather_gaussian
from cpfast.plots.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    figure_and_axes,
    show_literally,
    tidy,
    to_floats,
)


@public
def plot_calibration(metrics: GaussianMetrics, *, ax: Axes | None = None) -> Figure:
    """Draw the calibration curve before and after recalibration.

    Below the diagonal the intervals are too narrow; above it they are too wide.

    Args:
        metrics: What `gaussian_metrics` returned.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(50, 20))
        >>> metrics = cpfast.gaussian_metrics(0 * truth, np.full_like(truth, 0.5), truth)
        >>> plots.plot_calibration(metrics).axes[0].get_xlabel()
        'expected coverage'
    """
    figure, ax = figure_and_axes(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    ax.fill_between(metrics.expected, metrics.expected, metrics.observed, color=BLUE, alpha=0.15)
    curves = [
        ("as forecast", metrics.observed, metrics.miscalibration_area, BLUE, "-"),
        ("recalibrated in sample", metrics.recalibrated, metrics.recalibrated_area, GREEN, "-"),
        ("recalibrated held out", metrics.held_out, metrics.held_out_area, ORANGE, "--"),
    ]
    for name, curve, area, colour, style in curves:
        if curve is not None:
            ax.plot(metrics.expected, curve, style, color=colour, label=f"{name}: {area:.4f}")
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="expected coverage", ylabel="observed coverage")
    too_wide = np.mean(metrics.observed - metrics.expected) > 0
    ax.legend(
        title="miscalibration area",
        loc="lower right" if too_wide else "upper left",
        fontsize="small",
        title_fontsize="small",
    )
    return figure


@public
def plot_intervals(
    mean: Array,
    std: Array,
    truth: Array,
    *,
    alpha: float = 0.05,
    points: int = 100,
    seed: int = 0,
    ax: Axes | None = None,
) -> Figure:
    """Draw the Gaussian intervals of some random cells, ordered by their truth.

    Args:
        mean: The forecasts' means, as for `gaussian_metrics`.
        std: Their standard deviations.
        truth: Their truths. Only cells with a finite truth are picked.
        alpha: Each interval holds 1 − α of its Gaussian.
        points: How many cells to pick.
        seed: Equal truths and seeds pick the same cells, so that methods can be compared.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.array([[0.0, 1.0, 3.0]])
        >>> figure = plots.plot_intervals(0 * truth, np.ones_like(truth), truth)
        >>> figure.axes[0].get_legend_handles_labels()[1]
        ['truth', '95% interval covers (2)', '95% interval misses (1)']
    """
    alpha = float(as_share(alpha, "alpha"))
    forecast = GaussianForecast.of(gather_gaussian(mean, std, truth).whole())
    picked = _pick_observed(forecast.truth, as_count(points, "points"), seed)
    centre, spread, actual = (
        to_floats(values[picked], "values")
        for values in (forecast.mean, forecast.std, forecast.truth)
    )
    radius = spread * half_widths(np.array([1 - alpha]))
    missed = ~(np.abs(centre - actual) <= radius)
    rank = np.arange(len(actual))
    figure, ax = figure_and_axes(ax, width=6.4)
    for chosen, colour, name in ((~missed, BLUE, "covers"), (missed, ORANGE, "misses")):
        label = f"{100 * (1 - alpha):.4g}% interval {name} ({chosen.sum()})"
        ax.errorbar(
            rank[chosen], centre[chosen], radius[chosen], fmt=".", color=colour, ms=4, label=label
        )
    ax.plot(rank, actual, color="black", linewidth=1, label="truth", zorder=3)
    ax.set(xlabel="random cells, ordered by truth", ylabel="value")
    ax.legend(loc="upper left", fontsize="small")
    return figure


def _pick_observed(truth: Tensor, points: int, seed: int) -> tuple[Tensor, ...]:
    observed = truth.isfinite().flatten().nonzero()[:, 0]
    if not len(observed):
        raise ValueError("truth has no finite value. It needs at least one.")
    draw = np.random.default_rng(seed).choice(len(observed), min(points, len(observed)), False)
    index = torch.unravel_index(observed[draw], truth.shape)
    order = truth[index].argsort()
    return tuple(axis[order] for axis in index)


@public
def plot_coverage(
    coverage: Mapping[str, ArrayLike | Tensor],
    width: Mapping[str, ArrayLike | Tensor],
    *,
    alpha: float = 0.05,
) -> Figure:
    """Draw the coverage and the mean width of some methods, lead by lead.

    Args:
        coverage: For each method's name, its coverage at each lead.
        width: For the same names, the mean width at each lead.
        alpha: A dashed line marks the target, 1 − α.

    Returns:
        A figure with the coverage on the left and the width on the right.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(80, 5, 16))
        >>> band = cpfast.calibrate(0 * truth[:40], truth[:40])
        >>> found = band.evaluate(0 * truth[40:], truth[40:])
        >>> coverage, width = found.coverage_along(1), found.width_along(1)
        >>> plots.plot_coverage({"band": coverage}, {"band": width}).savefig("coverage.png")
    """
    if not coverage or coverage.keys() != width.keys():
        raise ValueError(
            f"coverage names {list(coverage)} but width names {list(width)}. They must "
            "name the same methods, at least one."
        )
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = (BLUE, ORANGE, GREEN, PINK)
    for ax, series, label in ((left, coverage, "coverage"), (right, width, "mean width")):
        for i, name in enumerate(coverage):
            values = to_floats(series[name], label)
            colour = colours[i] if i < len(colours) else None
            ax.plot(np.arange(len(values)) + 1, values, "o-", color=colour, ms=4, label=name)
        ax.set(xlabel="lead", ylabel=label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        tidy(ax)
    left.axhline(1 - alpha, color=GREY, linestyle="--", linewidth=1, label="target")
    left.yaxis.set_major_formatter(PercentFormatter(1))
    left.set_ylim(0, 1.03)
    right.set_ylim(bottom=0)
    legend = figure.legend(left.lines, ["-"] * len(left.lines), loc="outside upper center", ncols=5)
    # A legend would drop a label that starts with an underscore, so they are filled in afterwards.
    for text, name in zip(legend.get_texts(), [*coverage, "target"], strict=True):
        show_literally(text, name)
    return figure
