"""A band around one forecast, with its misses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MultipleLocator

from cpfast.arrays.convert import Data
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, FieldBands, core_of
from cpfast.errors import public
from cpfast.labels.labels import has_names
from cpfast.plots.band_view import View, check_options, of_sample, title_of, view_of, within
from cpfast.plots.canvas import BLUE, ORANGE, finite_range, show_literally, tidy, value_scale
from cpfast.plots.maps import draw_maps, folded, paint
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
    triangles: Data | Sequence[Data] | None = None,
    angles: tuple[float, float] | None = None,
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
            sample's. Without `triangles` they are dots, seen along their thinnest axis. Without
            `points`, a mesh is a line over its points' numbers.
        triangles: The corners of a surface's faces, [faces, 3], or a list with each sample's. The
            surface is drawn from two opposite sides. The field may have a value for each point or
            for each triangle.
        angles: Where a surface is seen from, in degrees: round from the x axis, and up toward z.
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
        points=of_sample(sample, points),
        triangles=of_sample(sample, triangles),
        angles=angles,
        leads=leads,
        channel=channel,
        cut=cut,
    )


def draw_band(band: Band, drawn: Drawn, form: Form, quantity: str, **choices: Any) -> Figure:
    """The `choices` go to `view_of`."""
    domain = core_of(band).spec.domain
    view = view_of(drawn.bounds, form, drawn.centre, domain.period if domain else None, **choices)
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
    missed, seen = np.count_nonzero(view.missed), np.count_nonzero(~np.isnan(view.truth))
    return f"{title}: it misses {missed:,} of the {seen:,} truths{view.where}"


def _one_sample(band: Band, sample: int, **arguments: Any) -> tuple[Drawn, Form]:
    core = core_of(band)
    core.spec.check_has_bounds()
    check_options(arguments.keys() - {"pred", "truth"})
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
        show_literally(ax.title, folded(view.titles[i]))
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
    norm, colours = value_scale(np.stack([*rows.values()]), may_diverge=not view.is_dotted)
    if view.period:
        norm, colours = Normalize(0, view.period), matplotlib.colormaps["twilight"]
    # Light greys, which leave the misses to stand out.
    greys = ListedColormap(matplotlib.colormaps["Greys"](np.linspace(0.08, 0.7, 256)))
    of_width = Normalize(0, finite_range(width)[1] or 1), greys
    maps = {name: (frames, (norm, colours)) for name, frames in rows.items()}
    figure, axes = draw_maps(view, maps | {"width": (width, of_width)})
    for beside, scale, label in (
        (axes[:-1], (norm, colours), quantity),
        (axes[-1:], of_width, "width"),
    ):
        bar = figure.colorbar(ScalarMappable(*scale), ax=beside, aspect=12 * len(beside))
        show_literally(bar.ax.yaxis.label, label)
    if view.truth is not None:
        for ax, missed in zip(axes[-1], view.missed, strict=True):
            orange = Normalize(0, 1), ListedColormap([ORANGE])
            paint(ax, view, np.where(missed, 1.0, np.nan), orange)
        figure.legend(handles=[Patch(color=ORANGE, label="miss")], loc="outside lower center")
    return figure
