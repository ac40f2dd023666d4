"""The file that `predict` writes: netCDF-4, and so HDF5 too."""

from collections.abc import Mapping, Sequence
from typing import Any

import h5netcdf
import h5py
import numpy as np

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.datasets import band_attributes, bound_attributes
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels

BOUNDS = ("lower", "upper")


def create_bounds(
    file: h5py.File,
    band: BandCore,
    labels: Labels,
    axes: Sequence[str],
    dtype: str,
    units: str | None,
) -> list[h5py.Dataset]:
    file.attrs.update(band_attributes(band))
    arrays = {name: bound_attributes(band, name, units) for name in BOUNDS}
    create_arrays(file, arrays, labels, axes, dtype)
    return [file[name] for name in BOUNDS]


def create_arrays(
    file: h5py.File,
    arrays: Mapping[str, Mapping[str, Any]],
    labels: Labels,
    axes: Sequence[str],
    dtype: str,
) -> None:
    """Empty ones on `labels`, with these attributes. cpfast reads their dimensions as `axes`."""

    def allowed(name: str) -> str:
        name = name.replace("/", "_").replace(" ", "_")
        return f"{name}_" if name in arrays else name

    labels = labels.renamed({dim: allowed(dim) for dim in labels.dims})
    coords = {
        allowed(name): coordinate
        for name, coordinate in labels.coords.items()
        if name != CLIMATOLOGY and len(coordinate.dims) <= 3
        if name not in labels.sizes or coordinate.dims == (name,)
    }
    others = [name for name in coords if name not in labels.sizes]
    with h5netcdf.File(file, "r+") as netcdf:
        netcdf.dimensions = labels.sizes
        for name, coordinate in coords.items():
            values, attrs = _encoded(coordinate)
            netcdf.create_variable(name, coordinate.dims, data=values)
            # These name variables that are not copied.
            file[name].attrs.update(
                {k: attrs[k] for k in attrs if k not in ("bounds", "coordinates")}
            )
        for name in arrays:
            netcdf.create_variable(name, labels.dims, dtype)
            file[name].attrs.update(arrays[name])
            if others:
                file[name].attrs["coordinates"] = " ".join(others)
    # `open_trajectories` goes by HDF5's labels, and passes over an array that has only space axes.
    for name in (*arrays, *others):
        for dimension, label in zip(
            file[name].dims, axes if name in arrays else "xyz", strict=False
        ):
            dimension.label = label


def _encoded(coordinate: Coordinate) -> tuple[Any, dict[str, Any]]:
    """Dates and durations become CF's numbers with units, and text becomes UTF-8."""
    values = np.asarray(coordinate.values)
    calendars = values.dtype.kind == "O" and all(hasattr(x, "calendar") for x in values.flat)
    if values.dtype.kind in "mM" or calendars:
        import xarray

        attrs = {
            k: v for k, v in coordinate.attrs.items() if k not in ("units", "calendar", "dtype")
        }
        encoded = xarray.conventions.encode_cf_variable(
            xarray.Variable(coordinate.dims, values, attrs)
        )
        return encoded.values, {k: v for k, v in encoded.attrs.items() if k != "_FillValue"}
    values = coordinate.plain()
    if values.dtype.kind == "U":
        values = values.astype(h5py.string_dtype())
    return values.astype("i1") if values.dtype.kind == "b" else values, coordinate.attrs
