"""A band around one forecast, with its misses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MultipleLocator

from cpfast.arrays.convert import Data, is_list_of_arrays
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, FieldBands, core_of
from cpfast.errors import public
from cpfast.labels.labels import has_names
from cpfast.metrics.curve import Floats
from cpfast.plots.band_view import View, title_of, view_of, within
from cpfast.plots.canvas import BLUE, ORANGE, finite_range, show_literally, tidy, value_scale
from cpfast.samples.forms import Axes as FieldAxes
from cpfast.samples.forms import Form
from cpfast.samples.partitioned import Key, by_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import listed
from cpfast.workflows.examples import Drawn, drawn_sample


@public
def plot_band(
    band: Band | FieldBands,
    pred: Prediction | Mapping[Any, Any],
    truth: Data | Mapping[Any, Any] | None = None,
    *,
    sample: int = 0,
    field: Key | None = None,
    leads: Sequence[int] | None = None,
    channel: int = 0,
    cut: int | None = None,
    space: FieldAxes | None = None,
    points: Data | Sequence[Data] | None = None,
    **options: Any,
) -> Figure:
    """Draw one sample's prediction and bounds, and its truth and misses if there is a truth.

    A series or a field with one space axis is drawn as lines. Other fields are drawn as maps, with
    one more of the width. The prediction is the band's centre, as `Band.corrected` gives it. Named
    arrays give the labels and units.

    Args:
        band: What `calibrate` returned.
        pred: Predictions, [n, *field], or one field. For meshes, a list with an array for each.
        truth: Their truths.
        sample: Which of the n to draw, from 0.
        field: Which to draw, if the band was calibrated on a dict or a Dataset of several. By
            default the first.
        leads: Those that get a column, from 1. By default five, spread over the forecast. The leads
            are on the field's first axis. If that is space, there are columns only with `leads`,
            which then counts along the first axis that is not.
        channel: Which to draw, from 0, counting over all axes that are neither space nor the lead.
        cut: Where a volume is cut along its last axis. By default in the middle.
        space: The axes that are space, as for `fit_scale`.
        points: The places of a mesh's points, [points, 2] or [points, 3], or a list with each
            sample's. Points in three dimensions are seen along their thinnest axis; pass two of
            their columns for another view. Without them, a mesh is a line over its points' numbers.
        **options: What `Band.interval` needs besides `pred`, such as `scale` or `strata`.

    Returns:
        A figure whose title counts the misses.

    Examples:
        >>> from cpfast import plots
        >>> truth = np.random.default_rng(0).normal(size=(100, 32))
        >>> band = cpfast.calibrate(0 * truth[1:], truth[1:], 0.1)
        >>> plots.plot_band(band, 0 * truth[0], truth[0]).get_suptitle()
        '90% cell band: it misses 1 of the 32 truths shown'
    """
    given: dict[str, Any] = {"pred": pred, **({} if truth is None else {"truth": truth}), **options}
    if isinstance(band, FieldBands):
        field = next(iter(band)) if field is None else field
        keys = [*band]
        if field not in keys:
            raise ValueError(f"field is {field!r}. It must be one of {listed(keys)}.")
        band, given = band[field], by_field(keys, **given)[field]
    elif not isinstance(band, Band):
        raise TypeError(f"band is a {type(band).__name__}. Pass what calibrate returned.")
    elif field is not None:
        raise ValueError(f"field is {field!r}, but this band is for one. Leave it out.")
    pred = given["pred"]
    named = next(
        filter(
            has_names, (getattr(pred, "array", getattr(pred, "lower", pred)), given.get("truth"))
        ),
        None,
    )
    name = getattr(named, "name", None) or ("value" if field is None else field)
    return draw_band(
        band,
        *_one_sample(band, sample, **given),
        title_of(name, getattr(named, "attrs", {})),
        space=1 if space is None and core_of(band).spec.schema.meshes else space,
        points=_points_of(sample, points),
        leads=leads,
        channel=channel,
        cut=cut,
    )


def draw_band(band: Band, drawn: Drawn, form: Form, quantity: str, **choices: Any) -> Figure:
    """The `choices` go to `view_of`."""
    domain = core_of(band).spec.domain
    view = view_of(drawn.bounds, form, drawn.centre, domain and domain.period, **choices)
    figure = (_draw_lines if len(view.scales) == 1 else _draw_maps)(view, quantity)
    show_literally(figure.suptitle("", fontsize="medium", wrap=True), _title(band, view))
    return figure


def _title(band: Band, view: View) -> str:
    kind = f"{100 * (1 - band.alpha):g}% {band.guarantee} band"
    title = ", ".join(
        [kind if core_of(band).guarantee.is_kept else f"{kind} (no guarantee)", *view.chosen]
    )
    if view.truth is None:
        return title
    seen = np.count_nonzero(~np.isnan(view.truth))
    return f"{title}: it misses {np.count_nonzero(view.missed):,} of the {seen:,} truths shown"


def _points_of(sample: int, points: Any) -> Any:
    """`points` may be those that all samples share, or each one's own."""
    own = np.ndim(points[0]) == 2 if is_list_of_arrays(points) else getattr(points, "ndim", 0) == 3
    return points[within("sample", sample, len(points))] if own else points


def _one_sample(band: Band, sample: int, **arguments: Any) -> tuple[Drawn, Form]:
    core = core_of(band)
    core.spec.check_has_bounds()
    if unknown := sorted(arguments.keys() - {"pred", "truth", "scale", "strata", "history"}):
        raise TypeError(
            f"there is no option {unknown[0]!r}. A band takes scale, strata and history."
        )
    if core.spec.schema.own_weights:  # A picture needs none.
        core = replace(
            core, spec=core.spec.changed(schema=replace(core.spec.schema, own_weights=None))
        )
    applied = Applied.of(core, single=True, **arguments)
    row = within("sample", sample, applied.samples.count)
    return drawn_sample(applied, row), applied.samples.form


def _draw_lines(view: View, quantity: str) -> Figure:
    columns, (scale,) = len(view.titles), view.scales
    misses, period, view = None if view.truth is None else view.missed, view.period, view.unrolled()
    figure = Figure(figsize=(max(6.4, 2.3 * columns + 1), 3.8), layout="constrained")
    axes = figure.subplots(1, columns, sharex=True, sharey=True, squeeze=False)[0]
    shown = (view.lower, view.upper, view.centre, view.truth)
    low, high = finite_range(np.stack([values for values in shown if values is not None]))
    margin = 0.06 * (high - low) or 0.5
    # An infinite bound is drawn out to the frame.
    lower, upper = (side.clip(low - margin, high + margin) for side in (view.lower, view.upper))
    for i, ax in enumerate(axes):
        x = scale.positions
        ax.fill_between(
            x, lower[i], upper[i], lower[i] <= upper[i], color=BLUE, alpha=0.3, label="band"
        )
        ax.plot(x, view.centre[i], color=BLUE, linewidth=1, label="prediction")
        if view.truth is not None and misses is not None:
            missed = misses[i]
            ax.plot(x, view.truth[i], color="black", linewidth=1, label="truth")
            ax.plot(x[missed], view.truth[i][missed], "o", color=ORANGE, markersize=4, label="miss")
        ax.set_ylim(low - margin, high + margin)
        show_literally(ax.title, view.titles[i])
        show_literally(ax.xaxis.label, scale.title)
        tidy(ax)
    if period:
        parts = 2 ** np.ceil(np.log2(4 * period / (high - low + margin)))
        axes[0].yaxis.set_major_locator(MultipleLocator(period / parts))
        axes[0].yaxis.set_major_formatter(lambda value, _: f"{value % period:g}")
    show_literally(axes[0].yaxis.label, quantity)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _draw_maps(view: View, quantity: str) -> Figure:
    with np.errstate(invalid="ignore"):
        width = (view.end - view.lower).clip(0)
    truth = {} if view.truth is None else {"truth": view.truth}
    rows = {
        "lower bound": view.lower,
        "prediction": view.centre,
        **truth,
        "upper bound": view.upper,
    }
    # Points would vanish in the white middle of a diverging scale.
    norm, colours = value_scale(np.stack([*rows.values()]), may_diverge=view.lower.ndim == 3)
    if view.period:
        norm, colours = Normalize(0, view.period), matplotlib.colormaps["twilight"]
    # Light greys, which leave the misses to stand out.
    greys = ListedColormap(matplotlib.colormaps["Greys"](np.linspace(0.08, 0.7, 256)))
    scales = [(norm, colours)] * len(rows) + [(Normalize(0, finite_range(width)[1] or 1), greys)]
    rows["width"] = width
    figure, axes = _grid_of_maps(view, len(rows))
    for row, (name, frames), scale in zip(axes, rows.items(), scales, strict=True):
        for ax, frame, title in zip(row, frames, view.titles, strict=True):
            _paint(ax, view, frame, *scale)
            show_literally(ax.title, f"{name}, {title}" if title else name)
            ax.title.set_fontsize("medium")
    for beside, scale, label in (
        (axes[:-1], scales[0], quantity),
        (axes[-1:], scales[-1], "width"),
    ):
        bar = figure.colorbar(ScalarMappable(*scale), ax=beside, aspect=12 * len(beside))
        show_literally(bar.ax.yaxis.label, label)
    if view.truth is not None:
        for ax, missed in zip(axes[-1], view.missed, strict=True):
            _paint(
                ax, view, np.where(missed, 1.0, np.nan), Normalize(0, 1), ListedColormap([ORANGE])
            )
        figure.legend(handles=[Patch(color=ORANGE, label="miss")], loc="outside lower center")
    return figure


def _grid_of_maps(view: View, rows: int) -> tuple[Figure, Any]:
    """Axes [rows, panels]. The maps of a single panel are laid side by side."""
    panels, (across, up) = len(view.titles), view.scales
    spans = (
        view.lower.shape[1:]
        if view.lower.ndim == 3
        else [np.ptp(scale.positions) for scale in view.scales]
    )
    aspect = float(np.clip(spans[1] / (spans[0] or 1), 0.35, 1.5))
    tall, wide = (rows, panels) if panels > 1 else (1, rows)
    side = 2.0 if panels > 1 else 2.4
    size = (side * wide + 1.6 + (panels == 1), (side * aspect + 0.25) * tall + 1.2)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(tall, wide, sharex=True, sharey=True, squeeze=False)
    for ax in axes[-1]:
        show_literally(ax.xaxis.label, across.title)
    for ax in axes[:, 0]:
        show_literally(ax.yaxis.label, up.title)
    return figure, axes.reshape(rows, panels)


def _paint(ax: Axes, view: View, frame: Floats, norm: Normalize, colours: Colormap) -> None:
    """NaN is hatched on a grid, and an infinite value takes the colour at the scale's end."""
    x, y = (scale.positions for scale in view.scales)
    frame = np.clip(frame, norm.vmin, norm.vmax)
    if frame.ndim == 2:
        ax.patch.set(hatch="////", edgecolor="0.75")
        ax.pcolormesh(x, y, frame.T, norm=norm, cmap=colours, shading="nearest", rasterized=True)
    else:
        size = float(np.clip(24000 / len(x), 1, 40))
        ax.scatter(x, y, size, frame, norm=norm, cmap=colours, linewidths=0, rasterized=True)
