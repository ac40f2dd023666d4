"""One forecast beside its truth, lead by lead."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from cpfast.arrays.convert import Data
from cpfast.errors import public
from cpfast.labels.dimensions import SPACE, usual_names
from cpfast.labels.labels import Labels, is_data_array
from cpfast.metrics.curve import Floats
from cpfast.metrics.sums import gather_gaussian
from cpfast.plots.band_view import UNNAMED, within
from cpfast.plots.canvas import (
    BLUE,
    GREEN,
    ORANGE,
    choose_leads,
    finite_range,
    tidy,
    to_floats,
    value_scale,
)


@public
def plot_rollout(
    mean: Data,
    std: Data,
    truth: Data,
    *,
    channel: int | None = None,
    leads: Sequence[int] | None = None,
    error_limit: float | None = None,
) -> Figure:
    """Draw the truth, prediction, absolute error and std of one sample, a column for each lead.

    Truth and prediction share a colour scale that the truth sets. Error and std share another.

    Args:
        mean: One forecast, [steps, channel, *space], with 1, 2 or 3 space axes. A volume is cut at
            the middle of its last axis. Three axes are [steps, x, y], as for `plot_band`, if the
            last two are named as space or else are both at least 4 long.
        std: Its standard deviation, of the same shape.
        truth: Its truth, of the same shape.
        channel: Which to draw, from 0; by default the first. With it, the second axis is channels.
        leads: Those that get a column, from 1. By default five, spread over the rollout.
        error_limit: Where the scale of error and std ends. Pass the same one to figures that are
            to be compared.

    Returns:
        A figure of lines for one space axis, and of maps for more.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(2, 1, 32))
        >>> plots.plot_rollout(0 * truth, np.ones_like(truth), truth).savefig("rollout.png")
    """
    first = mean.dims[0] if is_data_array(mean) else None  # type: ignore[union-attr]
    samples = gather_gaussian(mean, std, truth, sample_dim=first)
    batch = samples.on_grid("which have no cells to draw")
    if not 3 <= len(shape := tuple(batch.shape)) <= 5:
        raise ValueError(
            f"mean has shape {shape}. It must be one sample, as [steps, channel, *space]; take one "
            "with mean[0]."
        )
    fields = [to_floats(values, "mean") for values in (batch.truth, batch.pred, batch.scale)]
    if channel is None and _is_map(shape[1:], samples.form.labels):
        fields = [field[:, None] for field in fields]
    channel = within("channel", channel or 0, fields[0].shape[1])
    leads = choose_leads(leads, shape[0])
    actual, centre, spread = (field[np.array(leads) - 1, channel] for field in fields)
    missing = np.isnan(actual)
    centre, spread = np.where(missing, np.nan, centre), np.where(missing, np.nan, spread)
    rows = np.stack([actual, centre, np.abs(centre - actual), spread])
    if rows.ndim == 5:
        rows = rows[..., rows.shape[-1] // 2]
    limit = error_limit or finite_range(rows[2:])[1] or 1.0
    return _draw_lines(rows, leads, limit) if rows.ndim == 3 else _draw_maps(rows, leads, limit)


def _is_map(frame: tuple[int, ...], labels: Labels | None) -> bool:
    """Whether a frame of two axes is [x, y], and not [channel, x]."""
    names = [] if labels is None else [*usual_names(labels).values()]
    if len(frame) == 2 and any(name in SPACE for name in names):
        return all(name in SPACE for name in names)
    return len(frame) == 2 and min(frame) >= 4


def _draw_lines(rows: Floats, leads: list[int], limit: float) -> Figure:
    figure = Figure(figsize=(2.1 * len(leads) + 1.5, 4.6), layout="constrained")
    axes = figure.subplots(2, len(leads), sharex=True, sharey="row", squeeze=False)
    styles = [
        ("truth", "black", "-"),
        ("prediction", BLUE, "--"),
        ("|error|", ORANGE, "-"),
        ("std", GREEN, "-"),
    ]
    for column, lead in enumerate(leads):
        for row, (name, colour, style) in enumerate(styles):
            ax = axes[row // 2, column]
            ax.plot(rows[row, column], style, color=colour, label=None if column else name)
            tidy(ax)
        axes[0, column].set_title(f"lead {lead}")
        axes[1, column].set_xlabel(UNNAMED[0])
    axes[0, 0].set_ylabel("value")
    axes[1, 0].set(ylabel="|error| and std", ylim=(0, 1.05 * limit))
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _draw_maps(rows: Floats, leads: list[int], limit: float) -> Figure:
    aspect = float(np.clip(rows.shape[3] / rows.shape[2], 0.5, 1.5))
    figure = Figure(figsize=(1.8 * len(leads) + 1.4, 7.2 * aspect + 0.3), layout="constrained")
    axes = figure.subplots(4, len(leads), squeeze=False)
    scales = [
        (*value_scale(rows[0]), "value", "both"),
        # The square root keeps a small std visible beside a large error.
        (
            PowerNorm(0.5, 0, limit),
            matplotlib.colormaps["magma"],
            "|error| and std\n(square-root scale)",
            "max",
        ),
    ]
    for pair, (norm, palette, label, extend) in enumerate(scales):
        colours = palette.with_extremes(bad="0.7")
        for row in (2 * pair, 2 * pair + 1):
            for ax, frame in zip(axes[row], rows[row], strict=True):
                image = ax.imshow(frame.T, origin="lower", norm=norm, cmap=colours, aspect="auto")
                ax.set(xticks=[], yticks=[], box_aspect=aspect)
        beside = axes[2 * pair : 2 * pair + 2]
        figure.colorbar(image, ax=beside, label=label, extend=extend, shrink=0.9)
    for ax, lead in zip(axes[0], leads, strict=True):
        ax.set_title(f"lead {lead}")
    for ax in axes[-1]:
        ax.set_xlabel("x →, y ↑")
    for ax, name in zip(axes[:, 0], ("truth", "prediction", "|error|", "std"), strict=True):
        ax.set_ylabel(name, fontsize="large")
    return figure
