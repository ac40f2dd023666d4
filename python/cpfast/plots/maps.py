"""Rows of maps, of a grid, of points or of a surface."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure

from cpfast.metrics.curve import Floats
from cpfast.plots.band_view import View
from cpfast.plots.canvas import show_literally

Colours = tuple[Normalize, Colormap]
_TITLE_WIDTH = 22  # The characters that fit above one panel.


def folded(title: str) -> str:
    """A number stays on one line with its unit."""
    if len(title) <= _TITLE_WIDTH:
        return title
    joined = re.sub(r"(?<=\d) ", "\xa0", title)
    return textwrap.fill(joined, _TITLE_WIDTH, break_on_hyphens=False)


def draw_maps(view: View, rows: Mapping[str, tuple[Floats, Colours]]) -> tuple[Figure, Any]:
    """The axes are [rows, panels]. The maps of a single panel are laid side by side."""
    panels, (across, up) = len(view.titles), view.scales
    if view.surface is not None:
        spans: Any = view.surface.face.shape[::-1]
    elif view.lower.ndim == 3:
        spans = view.lower.shape[1:]
    else:
        spans = [np.ptp(scale.positions) for scale in view.scales]
    aspect = float(np.clip(spans[1] / (spans[0] or 1), 0.35, 1.5))
    tall, wide = (len(rows), panels) if panels > 1 else (1, len(rows))
    lines = max(folded(f"upper bound, {title}").count("\n") for title in view.titles) + 1
    side = (2.0 if panels > 1 else 2.4) + 0.4 * (view.surface is not None)
    size = (side * wide + 1.6 + (panels == 1), (side * aspect + 0.25 * lines) * tall + 1.2)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(tall, wide, sharex=True, sharey=True, squeeze=False)
    for ax in axes[-1]:
        show_literally(ax.xaxis.label, across.title)
    for ax in axes[:, 0]:
        show_literally(ax.yaxis.label, up.title)
    axes = axes.reshape(len(rows), panels)
    for row, (name, (frames, colours)) in zip(axes, rows.items(), strict=True):
        for ax, frame, title in zip(row, frames, view.titles, strict=True):
            paint(ax, view, frame, colours)
            show_literally(ax.title, folded(f"{name}, {title}" if title else name))
            ax.title.set_fontsize("medium")
    return figure, axes


def paint(ax: Axes, view: View, frame: Floats, colours: Colours) -> None:
    """NaN is hatched on a grid and grey on a surface. An infinite value is at the scale's end."""
    (x, y), (norm, palette) = (scale.positions for scale in view.scales), colours
    frame = np.clip(frame, norm.vmin, norm.vmax)
    if view.surface is not None:
        # Kinds, and angles, have no values in between.
        smooth = palette.N > 16 and not view.period
        view.surface.draw(ax, frame, smooth=smooth, norm=norm, cmap=palette)
    elif frame.ndim == 2:
        ax.patch.set(hatch="////", edgecolor="0.75")
        ax.pcolormesh(x, y, frame.T, norm=norm, cmap=palette, shading="nearest", rasterized=True)
    else:
        size = float(np.clip(24000 / len(x), 1, 40))
        ax.scatter(x, y, size, frame, norm=norm, cmap=palette, linewidths=0, rasterized=True)
