"""Coverage, width and the interval score along some axes, each with its standard error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.arguments import as_count
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.tally import Tally, series_stride
from cpfast.conformal.verdict import Measurement
from cpfast.labels.comparing import same_unit
from cpfast.labels.labels import Coordinate, Labels
from cpfast.samples.forms import Axes, form_of

FIGURES = ("coverage", "width", "interval_score")
_ROUNDING = 1e-12  # A variance below this share of the squares is their rounding.


class Scorecard(NamedTuple):
    """Arrays in the shape of `labels`, by name. Each figure has one that ends in "_error"."""

    labels: Labels
    figures: dict[str, NDArray[np.float64]]

    def dataset(self, attrs: dict[str, Any]) -> Any:
        import xarray

        arrays = {name: self.labels.data_array(values) for name, values in self.figures.items()}
        dataset, units = xarray.Dataset(arrays, attrs=attrs), self.labels.stated.get("units")
        if units is not None and units.dims:
            return dataset.assign_coords(units=(units.dims, units.values))
        for name in arrays:
            if units is not None and not name.startswith("coverage"):
                dataset[name].attrs["units"] = str(units.values)
        return dataset


def field_axis(guarantee: Guarantee, name: str, axis: int | str) -> int:
    """An axis that has figures along it, counted from the samples' 0."""
    last = len(guarantee.field)
    number = as_count(form_of(guarantee.schema.labels).axes(name, axis), name, least=-last)
    if number == 0 or number > last:
        raise ValueError(f"{name} is {axis}. It must be a field axis, 1 to {last}.")
    number %= last + 1
    if not guarantee.has_bounds and number in guarantee.over:
        raise ValueError(
            f"axis {axis} lies within a group of {guarantee.name!r}{guarantee.aside}, so there are "
            "no figures along it. Calibrate with over= to leave that axis out."
        )
    return number


def axes_kept(guarantee: Guarantee, by: Axes, among: Iterable[Guarantee] = ()) -> tuple[int, ...]:
    """In the field's order. A name that only other fields `among` these have is passed over."""
    others = {dim for other in among for dim in labels_of_field(other).dims}
    others -= {*labels_of_field(guarantee).dims}
    axes = by if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    kept = {field_axis(guarantee, "by", axis) for axis in axes if axis not in others}
    if guarantee.schema.meshes and 1 in kept:
        raise ValueError("by has axis 1, which holds the points, and meshes have none in common.")
    return (*sorted(kept),)


def labels_of_field(guarantee: Guarantee) -> Labels:
    numbered = {f"axis_{axis}": size for axis, size in enumerate(guarantee.field, 1)}
    return guarantee.schema.labels or Labels(numbered, {})


def mixes_units(guarantee: Guarantee, kept: Iterable[int] = ()) -> bool:
    """Whether a mean over the other axes would add up different quantities."""
    labels = labels_of_field(guarantee)
    units = labels.stated.get("units")
    if units is None or {*units.dims} <= {labels.dims[axis - 1] for axis in kept}:
        return False
    first, *others = map(str, units.values.flat)
    return not all(unit == first or same_unit(unit, first) for unit in others)


def check_groups_have_one_unit(guarantee: Guarantee) -> None:
    """For a band with no fit or score, either of which takes the units out, as a scale does."""
    over, labels = guarantee.over, labels_of_field(guarantee)
    kept = {*range(1, len(labels.dims) + 1)} - {*over}
    if not guarantee.schema.scaled and mixes_units(guarantee, kept):
        units = labels.stated["units"]
        dims = [dim for axis, dim in enumerate(labels.dims, 1) if axis in over]
        others = ",".join(dim for dim in dims if dim not in units.dims)
        cure = f"Give each its own with --over {others}" if others else "Use guarantee 'cell'"
        raise ValueError(
            f"a group of guarantee {guarantee.name!r} has one radius, but its variables are "
            f"in {', '.join(map(repr, dict.fromkeys(units.values.tolist())))}. {cure}, or give a "
            "scale, or read one variable at a time."
        )


def scorecard_of(
    guarantee: Guarantee, tally: Tally, measured: Measurement, by: tuple[int, ...], *, widths: bool
) -> Scorecard:
    """From a tally with sums along `by`. Without `widths` it has only the coverage."""
    assert tally.moments is not None
    assert tally.series is not None
    field = labels_of_field(guarantee)
    labels = field.only([field.dims[axis - 1] for axis in by])
    if (units := field.stated.get("units")) and not mixes_units(guarantee):
        labels.stated["units"] = Coordinate((), np.array(units.values.flat[0]), {})
    widths = widths and not mixes_units(guarantee, by)
    moments, series = tally.moments.cpu().numpy(), tally.series.cpu().numpy()
    positions, figures = np.arange(moments.shape[2]), dict[str, Any]()
    for i, name in enumerate(FIGURES if widths else FIGURES[:1]):
        part, whole, squares, products, sizes, count = moments[:, i]
        with np.errstate(invalid="ignore", divide="ignore"):
            mean = part / whole
            residual = squares - 2 * mean * products + mean**2 * sizes
            residual[residual < _ROUNDING * squares] = 0
            # A position without a series of its own takes that of the last one before it.
            worth = count / measured.spells(*series[:, :, i])[positions // series_stride(len(mean))]
            variance = count * residual / whole**2
            if name == "coverage":
                worst = count * sizes / whole**2
                least = 0.0 if guarantee.schema.meshes else len(mean) / np.prod(guarantee.field)
                error = measured.coverage_errors(mean, variance, worst, least, worth)
            else:
                if name == "interval_score" and not {*by} & {*guarantee.event_axes}:
                    # Misses make most of its spread, which a test that met few of them hides.
                    variance *= measured.unmet(figures["coverage"])
                error = np.sqrt(variance * measured.doubt(worth) / worth)
        figures |= {
            name: mean,
            f"{name}_error": np.where((count > 1) & np.isfinite(error), error, np.nan),
        }
    shape = [*labels.sizes.values()]
    return Scorecard(labels, {name: values.reshape(shape) for name, values in figures.items()})
