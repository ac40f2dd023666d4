"""A band's bounds with the names, units and words that other programs read."""

from dataclasses import replace
from typing import Any

import numpy as np

from cpfast.arrays.convert import on_host
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.guarantees.base import percent
from cpfast.labels.labels import Labels, has_names, units_stated
from cpfast.samples.forms import LabelledForm
from cpfast.samples.partitioned import Partitioned


def dataset_of(applied: Applied) -> Any:
    import xarray

    core, form = applied.core, applied.samples.form
    bounds: Any = applied.interval()
    if core.spec.schema.meshes:
        bounds = [_along_points([side] if form.single else side) for side in bounds]
    elif not has_names(bounds[0]):
        plain = map(on_host, bounds)
        bounds = [*map(_labels_for(applied).data_array, plain)]
    units = units_stated(form.given) if isinstance(form, LabelledForm) else None
    sides = zip(("lower", "upper"), bounds, strict=True)
    return xarray.Dataset(
        {name: side.assign_attrs(bound_attributes(core, name, units)) for name, side in sides},
        attrs=band_attributes(core),
    )


def dataset_of_fields(fields: Partitioned[Applied]) -> Any:
    """A field `u` has the variables `u_lower` and `u_upper`."""
    import xarray

    parts = []
    for key, part in fields.map(dataset_of).items():
        names = {name: f"{key}_{name}" for name in ("lower", "upper")}
        for name in names:
            part[name].attrs["guarantee"] = part.attrs["guarantee"]
        if fields[key].core.spec.schema.labels is None:
            # Plain arrays share no axis but that of the samples.
            names |= {name: f"{key}_{name}" for name in part.coords}
            names |= {dim: f"{key}_{dim}" for dim in part.dims if dim != "sample"}
        parts.append(part.rename(names))
    return xarray.merge(parts, join="exact", compat="equals", combine_attrs="override")


def band_attributes(core: BandCore) -> dict[str, Any]:
    """What a dataset or a file of its bounds says of it."""
    summary = f"Band({core.summary()})"
    return {"band": summary, "guarantee": core.in_words(), "alpha": float(core.alpha)}


def bound_attributes(core: BandCore, name: str, units: str | None) -> dict[str, Any]:
    caveat = "" if core.guarantee.is_kept else " (no guarantee)"
    long_name = f"{name} bound of the {percent(1 - core.alpha)} conformal band{caveat}"
    return {"long_name": long_name} | ({} if units is None else {"units": units})


def _along_points(meshes: Any) -> Any:
    """One mesh's points after another's, with a coordinate that tells each point's sample."""
    import xarray

    values = np.concatenate([*map(on_host, meshes)])
    samples = np.repeat(np.arange(len(meshes)), [*map(len, meshes)])
    dims = ["point", *(f"axis_{axis}" for axis in range(2, values.ndim + 1))]
    return xarray.DataArray(values, {"sample": ("point", samples)}, dims)


def _labels_for(applied: Applied) -> Labels:
    """Those of bounds around predictions that are not a DataArray."""
    form, schema = applied.samples.form, applied.core.spec.schema
    if isinstance(form, LabelledForm):
        return form.given
    field = schema.labels or Labels({f"axis_{i}": n for i, n in enumerate(schema.field, 1)}, {})
    if form.single:
        return field
    first = "samples" if "sample" in field.sizes else "sample"
    return replace(field, sizes={first: applied.samples.count} | field.sizes)
