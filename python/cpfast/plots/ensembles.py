"""A figure of where the truth falls among an ensemble's members."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cpfast.errors import public
from cpfast.metrics import EnsembleMetrics
from cpfast.plots.canvas import BLUE, figure_and_axes

_MOST_GAPS = 30  # With more bars than this, gaps between them would show as stripes.


@public
def plot_rank_histogram(metrics: EnsembleMetrics, *, ax: Axes | None = None) -> Figure:
    """Draw how often the truth has 0, 1, ..., m members below it.

    The bars are level if the truth is like one more member. A U shape means too little spread, a
    dome means too much, and a slope means a bias.

    Args:
        metrics: One result of `ensemble_metrics`.
        ax: The axes to draw on. By default there is a new figure.

    Returns:
        The figure.

    Examples:
        >>> from cpfast import plots
        >>> rng = np.random.default_rng(0)
        >>> members, truth = rng.normal(size=(500, 8)), rng.normal(size=500)
        >>> metrics = cpfast.ensemble_metrics(cpfast.Members(members), truth)
        >>> plots.plot_rank_histogram(metrics).savefig("ranks.png")
    """
    if not isinstance(metrics, EnsembleMetrics):
        raise TypeError(
            f"metrics is a {type(metrics).__name__}. Pass what "
            "ensemble_metrics returned, or with along= one entry of its list."
        )
    shares = metrics.rank_histogram
    figure, ax = figure_and_axes(ax)
    width = 0.85 if len(shares) <= _MOST_GAPS else 1.0
    ax.bar(np.arange(len(shares)), shares, width, color=BLUE, zorder=2)
    ax.axhline(1 / len(shares), color="black", linestyle="--", linewidth=1, label="if reliable")
    ax.set(
        xlabel=f"members below the truth, of {metrics.members}",
        ylabel="share of truths",
        xlim=(-0.7, len(shares) - 0.3),
        ylim=(0, 1.2 * shares.max()),
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(False, axis="x")
    ax.legend(loc="upper center", fontsize="small", frameon=False)
    return figure
