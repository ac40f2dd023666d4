"""The pictures of coverage in a report: by lead, by place and over time."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import TwoSlopeNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cpfast.conformal.bands.evaluation import counts_by_cell, tally_of
from cpfast.labels.dimensions import usual_names
from cpfast.plots.band_view import UNNAMED, scale_of
from cpfast.plots.canvas import BLUE, GREEN, GREY, PINK, figure_and_axes, show_literally, tidy
from cpfast.workflows.scorecards import Channel, Evaluated

MOST_POINTS = 200
_ACROSS = ("lon", "nlon", "rlon", "x")


def draw_leads(evaluated: Evaluated, channel: Channel, alpha: float) -> Figure:
    """The bars span two standard errors on each side."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    numbers = not isinstance(evaluated.leads[0], str)
    leads = evaluated.leads if numbers else range(1, len(evaluated.leads) + 1)
    for ax, name, label, colour in (
        (left, "coverage", "coverage", BLUE),
        (right, "width", "mean width", PINK),
        (right, "interval_score", "interval score", GREEN),
    ):
        if name in channel.figures:
            values, errors = (np.array(channel.figures[key]) for key in (name, f"{name}_error"))
            values[np.isinf(values)] = np.nan
            ax.errorbar(leads, values, 2 * errors, fmt="o-", color=colour, ms=4, label=label)
    for ax in (left, right):
        show_literally(ax.xaxis.label, _titled("lead", evaluated.lead_units))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        tidy(ax)
    left.axhline(1 - alpha, color=GREY, linestyle="--", linewidth=1, label="target")
    low = min(left.get_ylim()[0], 1 - 3 * alpha)
    left.set(ylabel="coverage", ylim=(max(low, -0.03), 1.005))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    right.set(ylim=(0, None), visible="width" in channel.figures)
    show_literally(right.yaxis.label, _titled(channel.name, channel.units))
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def draw_places(evaluated: Evaluated, channel: int, alpha: float) -> Figure | None:
    """Each place's coverage over all the leads, and over any space axes before the last two."""
    counts = np.stack([own.double().numpy() for own in counts_by_cell(evaluated.result)])
    if (channels := evaluated.axes[1]) is not None:
        counts = counts.take([channel], channels)
    axes = [a for a in range(1, counts.ndim) if counts.shape[a] > 1 and a != evaluated.axes[0]]
    if not (axes := axes[-2:]):
        return None
    held, seen = counts.sum(tuple({*range(1, counts.ndim)} - {*axes}))
    shares, labels = held / np.where(seen > 0, seen, np.nan), evaluated.labels
    scales = [
        scale_of(labels, a - 1, counts.shape[a], name)
        for a, name in zip(axes, UNNAMED, strict=False)
    ]
    figure, ax = figure_and_axes(None, width=8)
    if len(axes) == 1:
        ax.plot(scales[0].positions, shares, ".-", color=BLUE, linewidth=1)
        ax.axhline(1 - alpha, color=GREY, linestyle="--", linewidth=1)
        ax.set(ylabel="coverage", ylim=(-0.03, 1.03))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        if labels is not None and [*usual_names(labels).values()][axes[1] - 1] in _ACROSS:
            shares, scales = shares.T, scales[::-1]
        norm = TwoSlopeNorm(1 - alpha, max(0.0, 1 - 4 * alpha), 1)
        ax.patch.set(hatch="////", edgecolor="0.75")
        ax.grid(visible=False)
        across, up = (scale.positions for scale in scales)
        mesh = ax.pcolormesh(across, up, shares.T, norm=norm, cmap=colormaps["RdBu"])
        bar = figure.colorbar(mesh, label="coverage", extend="min", format=PercentFormatter(1))
        bar.ax.set_yscale("linear")
        bar.ax.yaxis.set_major_formatter(PercentFormatter(1))
        show_literally(ax.yaxis.label, scales[1].title)
    show_literally(ax.xaxis.label, scales[0].title)
    return figure


def draw_over_time(evaluated: Evaluated, alpha: float) -> Figure:
    counts, dates = tally_of(evaluated.result).samples.double().numpy(), evaluated.dates
    times = np.arange(counts.shape[1]) if dates is None else dates
    order, run = times.argsort(kind="stable"), math.ceil(len(times) / MOST_POINTS)
    starts = np.arange(0, len(times), run)
    held, seen = np.add.reduceat(counts[:, order], starts, axis=1)
    figure, ax = figure_and_axes(None, width=10)
    label = "each sample" if run == 1 else f"each run of {run:,} samples"
    shares = held / np.where(seen > 0, seen, np.nan)
    ax.plot(times[order][starts], shares, "o", color=BLUE, ms=4, label=label)
    ax.axhline(1 - alpha, color=GREY, linestyle="--", linewidth=1, label="target")
    ax.set(
        xlabel="test sample" if dates is None else "start", ylabel="coverage", ylim=(-0.03, 1.03)
    )
    if times.dtype.kind != "M":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    else:
        ax.xaxis.set_major_locator(locator := AutoDateLocator())
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _titled(name: str, units: str | None) -> str:
    return f"{name} ({units})" if units else name
