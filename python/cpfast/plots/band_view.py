"""One sample's bounds and truth, cut down to the panels that a figure shows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor
from cpfast.fits.space import Space
from cpfast.labels.dimensions import SPACE, TIME, meanings, usual_name, usual_names
from cpfast.labels.labels import Labels
from cpfast.metrics.curve import Floats
from cpfast.plots.canvas import choose_leads, to_floats
from cpfast.plots.surface import Surface, checked_triangles, surface_of
from cpfast.samples.batch import Batch
from cpfast.samples.forms import Axes, Form

UNNAMED = ("x (cells)", "y (cells)")
"""The titles of space axes that have no names."""
_MAP_ORDER = {"lon": 0, "nlon": 0, "rlon": 0, "x": 0, "lat": 1, "nlat": 1, "rlat": 1, "y": 1}


class Scale(NamedTuple):
    """An axis of a panel: its title, and the position of each cell along it."""

    title: str
    positions: Any


class _Mesh(NamedTuple):
    axis: int
    scales: list[Scale]
    surface: Surface | None


class View(NamedTuple):
    """Arrays [panels, *cells], with one axis of cells for a line or points and two for a map."""

    lower: Floats
    upper: Floats
    truth: Floats | None
    centre: Floats
    titles: list[str]
    scales: list[Scale]
    """One for a line. Two for a map, or for points, the horizontal one first."""
    chosen: list[str]
    """Where the axes that are not shown were cut."""
    period: float | None
    surface: Surface | None

    @property
    def is_dotted(self) -> bool:
        return self.lower.ndim == 2 and self.surface is None

    @property
    def where(self) -> str:
        """Which cells a title counts. Some of a surface's are hidden."""
        return " shown" if self.surface is None else " on the mesh"

    @property
    def end(self) -> Floats:
        """The upper bound, one turn on for an arc through zero."""
        return self.upper + (self.period or 0) * (self.upper < self.lower)

    @property
    def missed(self) -> Any:
        """A failed forecast, whose bounds are NaN, is a miss."""
        assert self.truth is not None
        truth = self.truth + (self.period or 0) * (self.truth < self.lower)
        return ~np.isnan(truth) & ~((self.lower <= truth) & (truth <= self.end))

    def unrolled(self) -> "View":
        """Lines on a circle, moved by whole turns so that they do not jump at zero."""
        if (period := self.period) is None:
            return self
        middle = np.nan_to_num((self.lower + self.end) / 2)
        path = np.unwrap(middle, period=period)

        def near(values: Floats, own: Floats) -> Floats:
            return values + period * np.round((path - own) / period)

        return self._replace(
            lower=near(self.lower, middle),
            upper=near(self.end, middle),
            truth=None if self.truth is None else near(self.truth, self.truth),
            centre=near(self.centre, self.centre),
        )


def view_of(
    batch: Batch,
    form: Form,
    centre: torch.Tensor,
    period: float | None,
    *,
    space: Axes | None = None,
    points: Any = None,
    triangles: Any = None,
    angles: tuple[float, float] | None = None,
    leads: Sequence[int] | None = None,
    channel: int = 0,
    cut: int | None = None,
) -> View:
    """`batch` has one sample, with the bounds as `pred` and `upper`."""
    field, labels = tuple(batch.field), form.labels
    if triangles is not None and points is None:
        raise ValueError("triangles needs points= too, for the places of their corners.")
    if angles is not None and triangles is None:
        raise ValueError("angles is for a surface, so it needs triangles= too.")
    mesh = None if points is None else _given_mesh(batch, form, space, points, triangles, angles)
    lead, drawn, cloud = _roles(batch, form, space, mesh)
    if lead is None and leads is not None:
        lead = next((axis for axis in range(len(field)) if axis not in drawn), None)
        if lead is None:
            raise ValueError(f"leads is {leads}, but every axis of the field is drawn.")
    index: list[Any] = [slice(None)] * len(field)
    channels = [axis for axis in range(len(field)) if axis != lead and axis not in drawn]
    sizes = [field[axis] for axis in channels]
    place = np.unravel_index(within("channel", channel, int(np.prod(sizes))), sizes)
    fixed = dict(zip(channels, map(int, place), strict=True))
    if len(drawn) == 3:
        depth = field[last := drawn.pop()]
        fixed[last] = depth // 2 if cut is None else within("cut", cut, depth)
    elif cut is not None:
        raise ValueError(f"cut is {cut}, but only a field with three space axes is cut.")
    shown = [0] if lead is None else [chosen - 1 for chosen in choose_leads(leads, field[lead])]
    for axis, position in fixed.items():
        index[axis] = slice(position, position + 1)
    order = [*fixed, *([] if lead is None else [lead]), *drawn]

    def panels(values: torch.Tensor) -> Floats:
        array = to_floats(values[0][tuple(index)], "pred").transpose(order)
        return array.reshape(-1, *(field[axis] for axis in drawn))[shown]

    def in_turn(values: torch.Tensor) -> Floats:
        return panels(values if period is None else values.remainder(period))

    names = UNNAMED if len(field) > 1 and space != 1 else ["cell"]
    return View(
        panels(batch.pred),
        panels(batch.upper),
        None if batch.truth is None else in_turn(batch.truth),
        in_turn(centre),
        [""] if lead is None else [place_of(labels, lead, i, f"lead {i + 1}") for i in shown],
        cloud or [scale_of(labels, axis, field[axis], names[i]) for i, axis in enumerate(drawn)],
        [
            place_of(labels, axis, i, f"index {i} of axis {axis + 1}")
            for axis, i in fixed.items()
            if field[axis] > 1
        ],
        period,
        None if mesh is None else mesh.surface,
    )


def check_options(names: Iterable[str]) -> None:
    if unknown := sorted({*names} - {"scale", "strata", "history", "features"}):
        raise TypeError(
            f"there is no option {unknown[0]!r}. It takes scale, strata, history and features."
        )


def of_sample(sample: int, rows: Any) -> Any:
    """Points or triangles may be those that all samples share, or each one's own."""
    listed = isinstance(rows, Sequence) and len(rows) > 0
    own = np.ndim(rows[0]) == 2 if listed else getattr(rows, "ndim", 0) == 3
    return rows[within("sample", sample, len(rows))] if own else rows


def title_of(name: object, attrs: dict[str, Any]) -> str:
    units = attrs.get("units")
    return f"{attrs.get('long_name', name)}{f' ({units})' if units else ''}"


def _roles(
    batch: Batch, form: Form, space: Axes | None, mesh: _Mesh | None
) -> tuple[int | None, list[int], list[Scale]]:
    """The field's axis of leads and those that a panel spans, from 0, and any points' places."""
    field, labels = batch.field, form.labels
    if not field:
        raise ValueError("the band's field is a single number, which makes no picture.")
    times = (
        []
        if labels is None
        else [i for i, role in enumerate(meanings(labels).values()) if role == TIME]
    )
    if mesh is not None:
        drawn, cloud = [mesh.axis], mesh.scales
    else:
        drawn = [a - 1 for a in Space.check(field, space, False, False, form).axes]
        if space is None and labels is not None:
            usual = [*usual_names(labels).values()]
            spatial = [i for i, name in enumerate(usual) if name in SPACE]
            drawn = spatial or [axis for axis in drawn if axis not in times]
            # Longitudes run across a map.
            drawn.sort(key=lambda axis: _MAP_ORDER.get(usual[axis], 2))
        cloud = _named_points(labels, drawn[0]) if labels and len(drawn) == 1 else []
    if len(drawn) > 3:
        raise ValueError(f"the field has {len(drawn)} space axes. Name up to 3 with space=.")
    lead = next((axis for axis in times or [0] * (labels is None) if axis not in drawn), None)
    if not drawn:
        return None, [lead or 0], []
    return lead if lead is not None and field[lead] > 1 else None, drawn, cloud


def _given_mesh(
    batch: Batch, form: Form, space: Axes | None, points: Any, triangles: Any, angles: Any
) -> _Mesh:
    places = as_tensor(points, "points").cpu().double().numpy()
    axes = [*range(len(batch.field))]
    if space is not None:
        axes = [a - 1 for a in Space.check(batch.field, space, False, True, form).axes]
    fitting = [axis for axis in axes if (batch.field[axis],) == places.shape[:1]]
    faces = None if triangles is None else checked_triangles(triangles, len(places))
    if by_face := not fitting and faces is not None:
        fitting = [axis for axis in axes if batch.field[axis] == len(faces)]
    if not fitting or places.shape[1:] not in ((2,), (3,)) or not np.isfinite(places).all():
        raise ValueError(
            f"points has shape {places.shape}. It must be finite, and [points, 2] or "
            f"[points, 3] for one axis of the field {tuple(batch.field)}."
        )
    widest = sorted(np.ptp(places, axis=0).argsort()[-2:])
    surface = None if faces is None else surface_of(places, faces, by_face, angles)
    return _Mesh(fitting[-1], [Scale("xyz"[i], places[:, i]) for i in widest], surface)


def _named_points(labels: Labels, axis: int) -> list[Scale]:
    """The places of stations or nodes, if the array has them as coordinates."""
    found = {
        _MAP_ORDER.get(usual_name(name, coordinate.attrs)): Scale(
            title_of(name, coordinate.attrs), coordinate.values
        )
        for name, coordinate in labels.coords.items()
        if coordinate.dims == (labels.dims[axis],) and coordinate.values.dtype.kind in "iuf"
    }
    return [found[0], found[1]] if found.keys() >= {0, 1} else []


def scale_of(labels: Labels | None, axis: int, size: int, unnamed: str) -> Scale:
    """Labels that are not numbers or dates in order would scramble a line or a map."""
    if labels is None:
        return Scale(unnamed, np.arange(size))
    dim = labels.dims[axis]
    if (index := labels.index(dim)) is not None and index.values.dtype.kind in "iufmM":
        values, attrs = index.values, index.attrs
        if values.dtype.kind == "m":
            values, attrs = values / np.timedelta64(1, "D"), attrs | {"units": "days"}
        if (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all():
            return Scale(title_of(dim, attrs), values)
    return Scale(f"{dim} (index)", np.arange(size))


def place_of(labels: Labels | None, axis: int, position: int, unnamed: str) -> str:
    if labels is None:
        return unnamed
    if (index := labels.index(dim := labels.dims[axis])) is None:
        return f"index {position} of {dim}"
    value, units = index.plain()[position], index.attrs.get("units", "")
    if value.dtype.kind == "m":
        value, units = value / np.timedelta64(1, "D"), "days"
    if value.dtype.kind == "M":
        value = np.datetime_as_string(value, "auto")
    return f"{dim} {value:{'g' if isinstance(value, float | np.floating) else ''}} {units}".strip()


def within(name: str, value: object, size: int) -> int:
    if (position := as_count(value, name, least=0)) >= size:
        raise ValueError(f"{name} is {position}. It must be below {size}.")
    return position
