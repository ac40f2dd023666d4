"""From a band and files to an evaluation, with each variable, level and lead in its own units."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.evaluation import Evaluation, scorecard_along
from cpfast.labels.labels import Labels
from cpfast.samples.forms import LabelledForm
from cpfast.workflows.examples import Drawn, Example, read_examples
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import Reading, check_options
from cpfast.workflows.inputs import open_inputs

_DURATIONS = {"days": "D", "hours": "h", "minutes": "m", "seconds": "s"}


class Lead(NamedTuple):
    lead: Any
    coverage: float
    mean_width: float


class Channel(NamedTuple):
    """One variable at one level. Each of its figures has a value for each lead."""

    name: str
    units: str | None
    figures: dict[str, list[float]]


class Surface(NamedTuple):
    """One mesh that a report shows. `drawn` has a value for each point, or for each triangle."""

    role: str
    name: str
    drawn: Drawn
    points: NDArray[Any]
    triangles: NDArray[Any] | None


class Evaluated(NamedTuple):
    """An evaluation, and what a report of it takes from the files."""

    result: Evaluation
    leads: list[Any]
    """The forecasts' own labels, or else numbers from 1."""
    lead_units: str | None
    channels: list[Channel]
    axes: tuple[int | None, int | None]
    """Those of the leads and of the channels in the band's field, where there are several."""
    labels: Labels | None
    """The field's, as the files have them."""
    dates: Any
    """The samples' labels, if they are dates or numbers, such as years."""
    examples: list[Example]
    surfaces: Sequence[Surface] = ()
    """For meshes, in place of the examples."""

    @property
    def by_lead(self) -> list[Lead]:
        """Over all the channels together."""
        if (axis := self.axes[0]) is None:
            return []
        figures = self.result.coverage_along(axis).tolist(), self.result.width_along(axis).tolist()
        return [*map(Lead, self.leads, *figures)]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each channel and lead."""
        return [
            {"channel": channel.name, "lead": lead, "units": channel.units}
            | {name: values[i] for name, values in channel.figures.items()}
            for channel in self.channels
            for i, lead in enumerate(self.leads)
        ]

    def lead_in_words(self, lead: Any) -> str:
        units = self.lead_units or ""
        if lead == 1 and units in _DURATIONS:
            units = units.removesuffix("s")
        return f"{lead} {units}".strip()

    def table(self, channel: Channel) -> tuple[list[str], list[list[str]]]:
        """The headings and the rows of a channel's scorecard."""
        units = f" ({channel.units})" if channel.units else ""
        headings = {
            "coverage": "coverage",
            "width": f"mean width{units}",
            "interval_score": f"interval score{units}",
        }
        names = [name for name in headings if name in channel.figures]
        columns = [
            [
                _with_error(*pair, share=name == "coverage")
                for pair in zip(
                    channel.figures[name], channel.figures[f"{name}_error"], strict=True
                )
            ]
            for name in names
        ]
        leads = map(self.lead_in_words, self.leads)
        rows = [[*row] for row in zip(leads, *columns, strict=True)]
        return ["lead", *(headings[name] for name in names)], rows


def evaluate_files(band: Band, files: Files, reading: Reading, *, examples: bool) -> Evaluated:
    """In one pass over the files. Leads and channels are in the band's order."""
    core = core_of(band)
    with (
        open_inputs(files, core.spec.schema.labels) as inputs,
        reading.budget("evaluate", inputs.size) as budget,
    ):
        check_options(core.spec.schema, inputs.arguments, "band")
        applied = Applied.of(core, max_memory=budget, **inputs.arguments)
        form = cast(LabelledForm, applied.samples.form)
        # The files' labels, since a band from plain arrays has none.
        given = inputs.labels.moved(form.found.moves)
        lead, channel = axes = (_field_axis(applied, 1), _field_axis(applied, 2))
        by = tuple(sorted(filter(None, axes)))
        result = replace(applied, by=by).evaluate()
        shown = [*read_examples(applied, result)] if examples else []
    leads, lead_units = (
        _leads(given) if lead or given.sizes[given.dims[1]] == 1 else (["all"], None)
    )
    order = form.found.moves.get(given.dims[2], slice(None))
    names = np.array(inputs.pred.channels)[order].tolist()
    stated = given.stated.get("units")
    units = np.broadcast_to("" if stated is None else stated.values, len(names)).tolist()
    if channel is None and len(names) > 1:
        names, units = ["all channels"], [""]
    figures = {
        name: (values.T if by == (lead, channel) else values).reshape(len(names), len(leads))
        for name, values in scorecard_along(result, by).figures.items()
    }
    channels = [
        Channel(name, unit or None, {key: values[i].tolist() for key, values in figures.items()})
        for i, (name, unit) in enumerate(zip(names, units, strict=True))
    ]
    starts = given.index(given.dims[0])
    dates = starts.values if starts is not None and starts.values.dtype.kind in "Mif" else None
    return Evaluated(result, leads, lead_units, channels, axes, form.labels, dates, shown)


def _field_axis(applied: Applied, place: int) -> int | None:
    """Where this axis of the files lies in the band's field, if it has figures along it."""
    form, guarantee = cast(LabelledForm, applied.samples.form), applied.core.guarantee
    if form.given.sizes[dim := form.given.dims[place]] == 1:
        return None
    axis = form.target.dims.index(form.found.names[dim])
    return axis if axis and (guarantee.has_bounds or axis not in guarantee.over) else None


def _leads(labels: Labels) -> tuple[list[Any], str | None]:
    """Durations are counted in the longest unit that makes them all whole."""
    if (index := labels.index(dim := labels.dims[1])) is None:
        return [*range(1, labels.sizes[dim] + 1)], None
    values, units = index.plain(), index.attrs.get("units")
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, "auto").tolist(), None
    if values.dtype.kind == "m":
        counted = {name: values / np.array(1, f"m8[{code}]") for name, code in _DURATIONS.items()}
        units = next((name for name, own in counted.items() if not (own % 1).any()), "seconds")
        values = counted[units]
    if values.dtype.kind == "f":
        return [int(x) if x.is_integer() else float(f"{x:.7g}") for x in values.tolist()], units
    return values.tolist(), units


def _with_error(value: float, error: float, *, share: bool) -> str:
    """A dash stands where nothing was observed. An error past the last digit is rounding."""
    if math.isnan(value):
        return "–"
    if share:
        return f"{value:.2%}" + (f" ± {error:.2%}" if error > 0 else "")
    return f"{value:.4g}" + (f" ± {float(f'{error:.2g}'):g}" if error > 5e-5 * abs(value) else "")
