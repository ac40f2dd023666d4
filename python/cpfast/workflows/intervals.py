"""The file that `predict` writes: HDF5 with the dimension scales that make it netCDF-4 too."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.datasets import band_attributes, bound_attributes
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels

BOUNDS = ("lower", "upper")
_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable."


def create_bounds(
    file: h5py.File,
    band: BandCore,
    labels: Labels,
    axes: Sequence[str],
    dtype: str,
    units: str | None,
) -> list[h5py.Dataset]:
    """Empty arrays on `labels`. `axes` are what cpfast reads their dimensions as."""
    file.attrs.update(band_attributes(band))
    labels = labels.renamed({dim: _allowed(dim) for dim in labels.dims})
    bounds = [file.create_dataset(name, (*labels.sizes.values(),), dtype) for name in BOUNDS]
    scales = {dim: _scale(file, dim, labels.index(dim)) for dim in labels.dims}
    others = {
        _allowed(name): coordinate
        for name, coordinate in labels.coords.items()
        if _allowed(name) not in scales and name != CLIMATOLOGY and len(coordinate.dims) <= 3
    }
    for name, coordinate in others.items():
        dataset = _coordinate(file, name, coordinate)
        # Labelled as space, it is a static variable to `open_trajectories`, which passes over it.
        for dimension, dim, label in zip(dataset.dims, coordinate.dims, "xyz", strict=False):
            dimension.label = label
            dimension.attach_scale(scales[dim])
    for name, bound in zip(BOUNDS, bounds, strict=True):
        bound.attrs.update(bound_attributes(band, name, units))
        if others:
            bound.attrs["coordinates"] = " ".join(others)
        for dimension, axis, scale in zip(bound.dims, axes, scales.values(), strict=True):
            dimension.label = axis
            dimension.attach_scale(scale)
    return bounds


def _allowed(name: str) -> str:
    name = name.replace("/", "_").replace(" ", "_")
    return f"{name}_" if name in BOUNDS else name


def _scale(file: h5py.File, dim: str, index: Coordinate | None) -> h5py.Dataset:
    if index is None:
        # Stored as netCDF's unlimited dimensions are: with no values that could pass for labels.
        scale = file.create_dataset(dim, (0,), "f4", maxshape=(None,))
    else:
        scale = _coordinate(file, dim, index)
    scale.make_scale(_NO_COORDINATE if index is None else dim)
    return scale


def _coordinate(file: h5py.File, name: str, coordinate: Coordinate) -> h5py.Dataset:
    values, attrs = _encoded(coordinate)
    dataset = file.create_dataset(name, data=values)
    # These name variables that are not copied.
    dataset.attrs.update({k: v for k, v in attrs.items() if k not in ("bounds", "coordinates")})
    return dataset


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
