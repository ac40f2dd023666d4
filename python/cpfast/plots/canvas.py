"""What the figures share: colours, axes and the way arrays reach matplotlib."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import ArrayLike
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor
from cpfast.metrics.curve import Floats

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666"
_MOST_COLUMNS = 5


def to_floats(array: ArrayLike | Tensor, name: str) -> Floats:
    return as_tensor(array, name).cpu().double().numpy()


def choose_leads(leads: Sequence[int] | None, steps: int) -> list[int]:
    if leads is None:
        return np.linspace(1, steps, min(steps, _MOST_COLUMNS)).round().astype(int).tolist()
    chosen = [as_count(lead, "a lead") for lead in leads]
    if not chosen or max(chosen) > steps:
        raise ValueError(f"leads is {chosen}. Name some from 1 to {steps}.")
    return chosen


def finite_range(values: Floats) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def value_scale(values: Floats, *, may_diverge: bool = True) -> tuple[Normalize, Colormap]:
    """Colours that diverge from 0 if the values have both signs."""
    low, high = finite_range(values)
    if may_diverge and low < 0 < high:
        return Normalize(-max(-low, high), max(-low, high)), colormaps["RdBu_r"]
    return Normalize(low, high), colormaps["viridis"]


def figure_and_axes(ax: Axes | None, width: float = 4.6) -> tuple[Figure, Axes]:
    """Return the user's axes, or new ones, and the figure that holds them."""
    if ax is None:
        ax = Figure(figsize=(width, 3.8), layout="constrained").add_subplot()
    tidy(ax)
    return ax.figure.figure, ax


def show_literally(text: Text, content: object) -> None:
    """Show a user's words as they are, never as mathematics. Control characters are spelt out."""
    shown = (c if c.isprintable() or c in "\n\xa0" else ascii(c)[1:-1] for c in str(content))
    text.set(text="".join(shown), parse_math=False, usetex=False)
    if text.get_wrap() and "$" in text.get_text():  # matplotlib's wrapping ignores `parse_math`.
        text.set(text=textwrap.fill(text.get_text()), wrap=False)


def tidy(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25, linewidth=0.5)
