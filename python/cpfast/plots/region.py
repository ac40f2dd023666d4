"""A region on its field."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cpfast.arrays.convert import Data
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.decisions.region import Region, core_of_region
from cpfast.errors import public
from cpfast.plots.band_view import View, check_options, of_sample, title_of, view_of, within
from cpfast.plots.canvas import BLUE, GREY, ORANGE, show_literally, tidy, value_scale
from cpfast.plots.maps import draw_maps
from cpfast.samples.forms import Axes as FieldAxes
from cpfast.samples.gather import ABSENT
from cpfast.samples.predictions import Prediction

_COLOURS = {"region": "#A6CEE4", "passes, in it": BLUE, "passes, missed": ORANGE}


@public
def plot_region(
    region: Region,
    pred: Prediction,
    truth: Data | None = None,
    *,
    sample: int = 0,
    leads: Sequence[int] | None = None,
    channel: int = 0,
    cut: int | None = None,
    space: FieldAxes | None = None,
    points: Data | Sequence[Data] | None = None,
    triangles: Data | Sequence[Data] | None = None,
    angles: tuple[float, float] | None = None,
    **options: Any,
) -> Figure:
    """Draw one sample's prediction and region, and with a truth, the cells that pass.

    Args:
        region: What `calibrate_region` returned.
        pred: As for `plot_band`.
        truth: As for `plot_band`.
        sample: As for `plot_band`.
        leads: As for `plot_band`.
        channel: As for `plot_band`.
        cut: As for `plot_band`.
        space: As for `plot_band`.
        points: As for `plot_band`.
        triangles: As for `plot_band`.
        angles: As for `plot_band`.
        **options: What `Region.mask` needs besides `pred`, such as `scale` or `strata`.

    Returns:
        A figure whose title counts the misses.

    Examples:
        >>> from cpfast import plots
        >>> pred = np.arange(1.0, 20)[:, None] * [1, 0, 0, 0]
        >>> region = cpfast.calibrate_region(pred, pred + [10, 0, 0, 0], 10, alpha=0.1)
        >>> plots.plot_region(region, pred[5], np.array([12.0, 11, 0, 0])).get_suptitle()
        '90% joint region for values above 10: it misses 1 of the 2 passing cells shown'
    """
    core = core_of_region(region)
    check_options(options)
    schema = replace(core.spec.schema, own_weights=None)  # A picture needs none.
    core = replace(core, spec=core.spec.changed(schema=schema))
    applied = Applied.of(core, pred, ABSENT if truth is None else truth, single=True, **options)
    row, spec = within("sample", sample, applied.samples.count), applied.core.spec
    given = applied.samples.rows(slice(row, row + 1)).whole()
    margins, values = spec.scaled(given), replace(spec, threshold=None, domain=None).scaled(given)
    margins = replace(margins, pred=applied.thresholds.bounds(margins)[1])

    def view(batch: Any) -> View:
        """With the predictions as `lower`."""
        grid = batch.mesh(0) if batch.meshes else batch
        centre = grid.pred if grid.upper is None else (grid.pred + grid.upper) / 2
        return view_of(
            replace(grid, pred=centre, upper=centre), applied.samples.form, centre, None,
            space=1 if space is None and schema.meshes else space,
            points=of_sample(sample, points), triangles=of_sample(sample, triangles),
            angles=angles, leads=leads, channel=channel, cut=cut,
        )  # fmt: skip

    field, decided = view(values), view(margins)
    inside, known = decided.lower >= 0, ~np.isnan(decided.lower)
    passing = known & (decided.truth == 0)
    kinds = np.select([passing & inside, passing, inside, known], [1, 2, 0, -1], np.nan)
    named = getattr(pred, "array", pred)
    quantity = title_of(getattr(named, "name", None) or "value", getattr(named, "attrs", {}))
    figure = (_draw_lines if len(field.scales) == 1 else _draw_maps)(field, kinds, quantity)
    assert spec.threshold is not None
    if len(field.scales) == 1 and (limit := spec.threshold.number) is not None:
        for ax in figure.axes:
            ax.axhline(limit, color=GREY, linestyle="--", linewidth=1, label="threshold")
    shown = [*_COLOURS.items()][: 1 if truth is None else None]
    lines = figure.axes[0].get_legend_handles_labels()[0]
    handles = [*lines, *(Patch(color=colour, label=name) for name, colour in shown)]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    title = f"{100 * (1 - region.alpha):g}% {region.guarantee} region"
    title = ", ".join([f"{title} for {spec.threshold.in_words()}", *field.chosen])
    if truth is not None:
        title += f": it misses {(kinds == 2).sum():,} of the {passing.sum():,} passing cells"
        title += field.where
    show_literally(figure.suptitle("", fontsize="medium", wrap=True), title)
    return figure


def _draw_lines(view: View, kinds: Any, quantity: str) -> Figure:
    columns, (scale,) = len(view.titles), view.scales
    figure = Figure(figsize=(max(7.0, 2.3 * columns + 1), 3.8), layout="constrained")
    axes, x = figure.subplots(1, columns, sharey=True, squeeze=False)[0], scale.positions
    steps = np.diff(x) if len(x) > 1 else np.ones(1)
    edges = np.concatenate([x[:1] - steps[0] / 2, x[1:] - np.diff(x) / 2, x[-1:] + steps[-1] / 2])
    for i, ax in enumerate(axes):
        ax.plot(x, view.lower[i], color=BLUE, linewidth=1, label="prediction")
        ax.fill_between(
            edges.repeat(2)[1:-1], 0, 1, np.isin(kinds[i], (0, 1)).repeat(2), linewidth=0,
            color=_COLOURS["region"], transform=ax.get_xaxis_transform(),
        )  # fmt: skip
        if view.truth is not None:
            ax.plot(x, view.truth[i], color="black", linewidth=1, label="truth")
            for kind, colour in ((1, BLUE), (2, ORANGE)):
                chosen = kinds[i] == kind
                ax.plot(x[chosen], view.truth[i][chosen], "o", color=colour, markersize=4)
        show_literally(ax.title, view.titles[i])
        show_literally(ax.xaxis.label, scale.title)
        tidy(ax)
    show_literally(axes[0].yaxis.label, quantity)
    return figure


def _draw_maps(view: View, kinds: Any, quantity: str) -> Figure:
    rows = {"prediction": view.lower} | ({} if view.truth is None else {"truth": view.truth})
    of_values = value_scale(np.stack([*rows.values()]), may_diverge=not view.is_dotted)
    of_kinds = Normalize(-1.5, 2.5), ListedColormap(["0.93", *_COLOURS.values()])
    maps = {name: (frames, of_values) for name, frames in rows.items()}
    figure, axes = draw_maps(view, maps | {"region": (kinds, of_kinds)})
    bar = figure.colorbar(ScalarMappable(*of_values), ax=axes[:-1], aspect=12 * len(axes[:-1]))
    show_literally(bar.ax.yaxis.label, quantity)
    return figure
