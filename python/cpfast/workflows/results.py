"""The arrays that a command works out from forecasts, written a few samples at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpfast.data.layouts import INTERVALS, INTERVALS_VERSION
from cpfast.data.sources.base import require_extra
from cpfast.data.urls import as_path, is_url
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels, units_stated
from cpfast.storage.files import PathLike, create_stored
from cpfast.workflows.inputs import Inputs
from cpfast.workflows.intervals import create_arrays
from cpfast.workflows.outputs import names_zarr, staged

_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")
_CHUNK_VALUES = 2**20

Attributes = dict[str, Any]
Describe = Callable[[str | None], Mapping[str, Attributes]]
"""From the units of a forecast's variable to the name and the attributes of each result."""
Write = Callable[[str, slice, Any], None]
"""Takes a result's name, some samples, and their values as [sample, time, channel, *space]."""


class _Variable(NamedTuple):
    """One variable of the forecasts, with the dimensions that its own file gave it."""

    prefix: str
    channels: Any
    labels: Labels
    units: str | None


@contextmanager
def create_results(
    out: PathLike,
    inputs: Inputs,
    labels: Labels,
    describe: Describe,
    attrs: Attributes,
    dtype: str,
    *,
    overwrite: bool,
) -> Iterator[Write]:
    """Arrays on `labels`, as zarr or netCDF if `out` says so, and else in cpfast's own HDF5."""
    if names_zarr(out) or Path(out).suffix.lower() in _NETCDF_SUFFIXES:
        package = "zarr" if names_zarr(out) else "netCDF4"
        require_extra(f"{out} is to be {package} data", "xarray", package)
        variables = _variables(inputs, labels)
        with (
            staged(out, overwrite=overwrite) as partial,
            _by_variable(partial, variables, describe, attrs, dtype) as write,
        ):
            yield write
        return
    arrays = describe(units_stated(inputs.labels))
    if (units := inputs.labels.stated.get("units")) is not None and units.dims:
        labels = replace(labels, coords=labels.coords | {"channel_units": units})
    with (
        staged(out, overwrite=overwrite) if is_url(out) else nullcontext(as_path(out)) as path,
        create_stored(
            path, INTERVALS, INTERVALS_VERSION, overwrite=overwrite, lazy=[*arrays]
        ) as file,
    ):
        file.attrs.update(attrs)
        create_arrays(file, arrays, labels, inputs.axes, dtype)

        def write_channels(name: str, span: slice, values: Any) -> None:
            file[name][span] = values
            file.check()

        yield write_channels


@contextmanager
def _by_variable(
    path: str, variables: list[_Variable], describe: Describe, attrs: Attributes, dtype: str
) -> Iterator[Write]:
    """xarray writes the coordinates, and the format's own library fills the arrays."""
    import xarray

    coords = {
        name: (own.dims, np.asarray(own.values), own.attrs)
        for variable in variables
        for name, own in variable.labels.coords.items()
    }
    with (_zarr if names_zarr(path) else _netcdf)(
        path, xarray.Dataset({}, coords, attrs)
    ) as create:
        arrays: dict[str, list[tuple[_Variable, Any]]] = {}
        for variable in variables:
            own = variable.labels
            sizes = {dim: size for dim, size in own.sizes.items() if dim not in own.added}
            others = " ".join(name for name in own.coords if name not in sizes)
            for name, stated in describe(variable.units).items():
                stated = stated | ({"coordinates": others} if others else {})
                array = create(variable.prefix + name, sizes, dtype, stated)
                arrays.setdefault(name, []).append((variable, array))

        def write(name: str, span: slice, values: Any) -> None:
            for variable, array in arrays[name]:
                own = variable.labels
                block = np.asarray(values)[:, :, variable.channels]
                block = block.squeeze(tuple(map(own.dims.index, own.added)))
                array[... if own.dims[0] in own.added else span] = block

        yield write


@contextmanager
def _zarr(path: str, coords: Any) -> Iterator[Callable[..., Any]]:
    import zarr

    coords.to_zarr(path, mode="w-", zarr_format=2, consolidated=False)
    group = zarr.open_group(path, mode="r+")

    def create(name: str, sizes: dict[str, int], dtype: str, attrs: Attributes) -> Any:
        shape = (*sizes.values(),)
        chunks = [
            min(n, max(1, _CHUNK_VALUES // math.prod(shape[i + 1 :]))) for i, n in enumerate(shape)
        ]
        attrs = attrs | {"_ARRAY_DIMENSIONS": [*sizes]}
        return group.create_array(
            name, shape=shape, dtype=dtype, chunks=(*chunks,), fill_value=np.nan, attributes=attrs
        )

    yield create
    zarr.consolidate_metadata(path)


@contextmanager
def _netcdf(path: str, coords: Any) -> Iterator[Callable[..., Any]]:
    import netCDF4

    coords.to_netcdf(path, engine="netcdf4")
    with netCDF4.Dataset(path, "a") as file:

        def create(name: str, sizes: dict[str, int], dtype: str, attrs: Attributes) -> Any:
            for dim in sizes.keys() - file.dimensions.keys():
                file.createDimension(dim, sizes[dim])
            array = file.createVariable(name, dtype, (*sizes,), fill_value=np.nan)
            array.setncatts(attrs)
            return array

        yield create


def _variables(inputs: Inputs, labels: Labels) -> list[_Variable]:
    """Undo the joining of a file's variables, and of their levels, into channels."""
    names = np.array([channel.partition("[")[0] for channel in inputs.pred.channels])
    coords = {
        name: own
        for name, own in labels.coords.items()
        if name != CLIMATOLOGY and not {*own.dims} & {*labels.added}
    }
    labels = replace(labels, coords=coords, stated=inputs.labels.stated)
    if len({*names}) == 1:
        return [_Variable("", slice(None), labels, units_stated(labels))]
    found, channel = [], labels.dims[2]
    for name in dict.fromkeys(names):
        channels = np.flatnonzero(names == name)
        own = labels.moved({channel: channels})
        stated = own.stated.get("units")
        units = "" if stated is None else str(stated.values.flat[0])
        dim, levels = _levels(inputs, name, len(channels))
        kept = {key: x for key, x in own.coords.items() if channel not in x.dims}
        own = replace(own, coords=kept).renamed({channel: dim})
        added = (dim,) if len(channels) == 1 and not levels else ()
        own = replace(own, coords=own.coords | levels, added=(*own.added, *added))
        found.append(_Variable(f"{name}_", channels, own, units or None))
    return found


def _levels(inputs: Inputs, name: str, count: int) -> tuple[str, dict[str, Coordinate]]:
    """The dimension that a variable's channels lie along in its file, and its coordinates."""
    part = inputs.pred._parts[0]
    block = next(block for block in part.blocks if block.name.rpartition("/")[2] == name)
    stored = dict(zip(block.axes, block.dimensions or (), strict=False))
    if (dim := stored.get("channel")) is None or len(block.channels) != count:
        return f"{name}_channel", {}
    with inputs.pred._source(part) as source:
        coords = source.coordinates(block.name)
    return dim, {key: own for key, own in coords.items() if own.dims == (dim,)}
