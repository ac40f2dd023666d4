"""Figures of a distribution's quantiles, and of how well they and its chances hold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cpfast.arguments import Share, as_share
from cpfast.arrays.convert import Data
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.distributions.core import MEDIAN
from cpfast.distributions.distribution import Distribution, cores_of
from cpfast.distributions.evaluation import BINS, DistributionEvaluation
from cpfast.errors import public
from cpfast.labels.labels import Labels, units_stated
from cpfast.plots.band_view import check_options, place_of, scale_of, title_of, within
from cpfast.plots.canvas import (
    BLUE,
    GREY,
    figure_and_axes,
    finite_range,
    show_literally,
    to_floats,
)
from cpfast.samples.forms import Form, LabelledForm
from cpfast.samples.predictions import Members

_DARK_BLUE = "#003A5C"


@public
def plot_fan(
    distribution: Distribution,
    pred: Data | Members,
    truth: Data | None = None,
    *,
    along: int | str | None = None,
    at: Mapping[int | str, int] | None = None,
    coverages: Sequence[Share] = (0.5, 0.8, 0.95),
    ax: Axes | None = None,
    **options: Any,
) -> Figure:
    """Draw nested central intervals and the median along one axis, with any truth.

    Args:
        distribution: What `calibrate_distribution` returned. Of several fields, pass one, as in
            `distribution["u"]`.
        pred: Predictions [n, *field], or one field.
        truth: Their truths.
        along: The axis of [n, *field] to draw along, or its name. By default it is the field's
            first that is longer than 1, such as the lead, or else that of the samples.
        at: A position from 0 on any other axes, by their numbers or names. By default it is the
            first sample, and the middle of each axis of the field.
        coverages: That of each interval.
        ax: The axes to draw on. By default there is a new figure.
        **options: What `Distribution.quantile` needs besides `pred`, such as `scale` or `strata`.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(100, 10)).cumsum(1)
        >>> distribution = cpfast.calibrate_distribution(0 * truth[1:], truth[1:])
        >>> plots.plot_fan(distribution, 0 * truth[0], truth[0]).savefig("fan.png")
    """
    if (cores := cores_of(distribution)).is_split:
        raise TypeError("distribution has several fields. Pass one, as in distribution['u'].")
    check_options(options)
    if not (shares := sorted({as_share(share, "a coverage") for share in coverages})):
        raise ValueError("coverages is empty. Give some, such as (0.5, 0.9).")
    given = options if truth is None else options | {"truth": truth}
    core, applied = cores[None].applied(pred=pred, single=True, **given)
    samples, shape = applied.samples, applied.samples.source.shape
    labels = _labels_of(samples.form)
    axis, places = _line_through(shape, labels, along, at or {})
    rows = slice(None) if axis == 0 else slice(places[0], places[0] + 1)
    batch = replace(applied, samples=samples.rows(rows)).whole()
    index = tuple(slice(None) if i == axis else places[i] if i else 0 for i in range(len(shape)))
    levels = [MEDIAN, *(MEDIAN + side * share / 2 for share in shares for side in (-1, 1))]
    core.warn_if_beyond(levels)
    lines = np.stack([to_floats(x[index], "pred") for x in core.quantiles(batch, levels)])
    actual = (
        np.full(shape[axis], np.nan) if truth is None else to_floats(batch.truth[index], "truth")
    )
    if (domain := core.spec.domain) is not None and domain.period:
        # Everything is drawn in the turn of the circle that the median lies in.
        lines, actual = (
            domain.nearest(torch.from_numpy(x), torch.from_numpy(lines[0])).numpy()
            for x in (lines, actual)
        )
    elif domain is not None:
        actual = np.clip(actual, domain.low, domain.high)

    figure, ax = figure_and_axes(ax, width=7.2)
    low, high = finite_range(np.vstack([lines, actual]))
    margin = 0.06 * (high - low) or 0.5
    median, *bounds = lines.clip(low - margin, high + margin)  # Infinite ones reach the frame.
    title, x = scale_of(labels, axis, shape[axis], f"place on axis {axis}" if axis else "sample")
    unnamed = {i: f"index {place} of axis {i}" for i, place in places.items()}
    if 0 in places:
        unnamed[0] = f"sample {places[0]}"
    if labels is None and len(shape) > 3:  # A rollout, whose leads count from 1.
        if axis == 1:
            title, x = "lead", x + 1
        else:
            unnamed[1] = f"lead {places[1] + 1}"
    for i, share in reversed([*enumerate(shares)]):
        tint = 0.2 + 0.45 * (1 - i / max(1, len(shares) - 1))
        colour = 1 - tint * (1 - np.array(to_rgb(BLUE)))
        ax.fill_between(
            x, *bounds[2 * i : 2 * i + 2], color=colour, label=f"{float(100 * share):g}%"
        )
    ax.plot(x, median, color=_DARK_BLUE, linewidth=1.2, label="median")
    if truth is not None:
        ax.plot(x, actual, ".", color="black", markersize=5, label="truth")
    chosen = [place_of(labels, i, at, unnamed[i]) for i, at in places.items() if shape[i] > 1]
    ax.set_ylim(low - margin, high + margin)
    show_literally(ax.title, ", ".join(chosen))
    show_literally(ax.xaxis.label, title)
    show_literally(ax.yaxis.label, _quantity_of(labels))
    if x.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    return figure


def _labels_of(form: Form) -> Labels | None:
    """Those of [n, *field]."""
    if not isinstance(form, LabelledForm) or form.plain or (samples := form.samples) is None:
        return None
    labels = form.target.renamed(dict(zip(form.target.dims, samples.dims, strict=False)))
    return replace(labels, coords=labels.coords | samples.coords, stated=form.given.stated)


def _quantity_of(labels: Labels | None) -> str:
    if labels is None:
        return "value"
    name = labels.stated.get("standard_name")
    shown = "value" if name is None or name.dims else str(name.values).replace("_", " ")
    return title_of(shown, {"units": units_stated(labels)})


def _line_through(
    shape: Sequence[int], labels: Labels | None, along: object, at: Mapping[Any, int]
) -> tuple[int, dict[int, int]]:
    """The axis that is drawn, and the position on each other one."""
    dims = () if labels is None else labels.dims

    def number(name: str, axis: object) -> int:
        if isinstance(axis, str) and axis not in dims:
            known = f"one of {dims}" if dims else "a number, since pred has no names"
            raise ValueError(f"{name} is {axis!r}. It must be {known}.")
        return dims.index(axis) if isinstance(axis, str) else within(name, axis, len(shape))

    given = {number("an axis of at", axis): place for axis, place in at.items()}
    free = (i for i, size in enumerate(shape) if i and size > 1 and i not in given)
    drawn = next(free, 0) if along is None else number("along", along)
    if drawn in given:
        raise ValueError(f"at has a position on axis {drawn}, which is drawn. Leave it out.")
    return drawn, {
        i: within(f"the position on axis {i}", given.get(i, size // 2 if i else 0), size)
        for i, size in enumerate(shape)
        if i != drawn
    }


@public
def plot_coverage_by_alpha(
    results: DistributionEvaluation | Mapping[Any, Evaluation], *, ax: Axes | None = None
) -> Figure:
    """Draw the coverage against α. Below the line 1 − α, the intervals are too narrow.

    Args:
        results: What `Distribution.evaluate` returned, for its central intervals. Or for bands of
            any guarantee, a dict from each α to what `Band.evaluate` returned, which is drawn with
            two standard errors.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(200, 16))
        >>> bands = cpfast.calibrate(0 * truth[:99], truth[:99], [0.05, 0.2, 0.5])
        >>> results = {band.alpha: band.evaluate(0 * truth[99:], truth[99:]) for band in bands}
        >>> plots.plot_coverage_by_alpha(results).axes[0].get_ylabel()
        'coverage'
    """
    of_bands = isinstance(results, Mapping) and results
    if not isinstance(results, DistributionEvaluation) and not (
        of_bands and all(isinstance(found, Evaluation) for found in results.values())
    ):
        raise TypeError(
            f"results is a {type(results).__name__}. Pass what Distribution.evaluate returned for "
            "one field, or a dict from each alpha to what Band.evaluate returned."
        )
    figure, ax = figure_and_axes(ax)
    if isinstance(results, DistributionEvaluation):
        alphas, label = 1 - results.expected, f"observed (area {results.miscalibration_area:.4f})"
        ax.fill_between(alphas, results.expected, results.observed, color=BLUE, alpha=0.15)
        ax.plot(alphas, results.observed, color=BLUE, label=label)
    else:
        points = [
            (float(as_share(k, "alpha")), x.coverage, x.standard_error) for k, x in results.items()
        ]
        alphas, coverage, errors = np.array(sorted(points)).T
        ax.errorbar(alphas, coverage, 2 * errors, fmt="o-", color=BLUE, ms=4, label="observed")
    end = min(1.0, 1.1 * alphas.max())
    ax.plot([0, end], [1, 1 - end], "--", color=GREY, linewidth=1, label="target, 1 − α")
    ax.set(xlim=(0, end), xlabel="α", ylabel="coverage")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="lower left", fontsize="small")
    return figure


@public
def plot_reliability(result: DistributionEvaluation, *, ax: Axes | None = None) -> Figure:
    """Draw how often the truth exceeded a threshold, against the chance that was given for that.

    The points of reliable chances lie on the diagonal. Bars show the share of the forecasts in each
    bin; sharp forecasts are mostly in the outer two.

    Args:
        result: What `Distribution.evaluate` returned, with a `threshold`.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from cpfast import plots
        >>> pred, noise = np.random.default_rng(0).normal(size=(2, 400, 16))
        >>> distribution = cpfast.calibrate_distribution(pred[:200], (pred + noise)[:200])
        >>> result = distribution.evaluate(pred[200:], (pred + noise)[200:], threshold=1)
        >>> plots.plot_reliability(result).savefig("reliability.png")
    """
    if not isinstance(result, DistributionEvaluation):
        raise TypeError(
            f"result is a {type(result).__name__}. Pass what Distribution.evaluate returned for "
            "one field."
        )
    if result.counts is None or result.probabilities is None or result.frequencies is None:
        raise ValueError("result is about no threshold. Pass threshold= to evaluate.")
    figure, ax = figure_and_axes(ax)
    used, shares = result.counts > 0, result.counts / result.counts.sum()
    ax.bar(
        (np.arange(BINS) + 0.5) / BINS, shares, 0.9 / BINS, color="0.85", label="share of forecasts"
    )
    ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="if reliable")
    points = result.probabilities[used], result.frequencies[used]
    ax.plot(*points, "o-", color=BLUE, markersize=4, label="observed", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="chance of exceeding", ylabel="how often it did")
    figures = f"Brier score {result.brier_score:.4f}, reliability {result.reliability:.4f}"
    ax.set_title(figures, fontsize="medium")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left", bbox_to_anchor=(0.1, 1), fontsize="small")
    return figure
