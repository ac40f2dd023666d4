"""`pair`, which takes forecasts and a record as named arrays or as files."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from cpfast.arrays.lazy import LazyArray
from cpfast.data.choice import shortened
from cpfast.data.errors import reading
from cpfast.data.opening import data_files
from cpfast.data.pairing.records import Pairing, period_attributes
from cpfast.data.pairing.valid_times import init_and_lead
from cpfast.data.sources import open_source
from cpfast.data.sources.labelled import NetCdf
from cpfast.errors import public
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, is_data_array, labels_of
from cpfast.labels.matching import match


@public
def pair(
    forecast: Any, record: Any, *, climatology: Any = None, lead_offset: Any = None
) -> tuple[Any, Any]:
    """Give each forecast its truth from a record, taken at init + lead + offset.

    A time that the record lacks is a missing truth, NaN, and a warning names any lead that is left
    with none. Arrays that dask backs stay lazy.

    Args:
        forecast: A DataArray with coordinates for its start times and its leads. It may also be a
            Dataset of one variable, a netCDF or zarr file, a folder of them, or a list of these.
        record: The truths along one time coordinate, in any of those forms. Of several variables,
            the one with the forecast's name is taken.
        climatology: `(first, last)`, to take each cell's mean over those times off the record, ends
            included; or a DataArray that holds the mean. The truth keeps it as its coordinate
            "climatology".
        lead_offset: Added to each lead. It is anything that `pandas.Timedelta` takes, such as
            "-12h" where leads are the middles of days and the record stamps their starts.

    Returns:
        `(pred, truth)` as DataArrays. `truth` has the dimensions and coordinates of `pred`, without
        a member dimension.

    Examples:
        >>> import pandas as pd, xarray as xr
        >>> days = pd.date_range("2020-01-01", periods=5)
        >>> record = xr.DataArray([0.0, 1, 2, 3, 4], {"time": days})
        >>> leads = pd.to_timedelta([1, 2], "D")
        >>> forecast = xr.DataArray([[1.1, 2.2], [2.1, 2.9]], {"init": days[:2], "lead": leads})
        >>> cpfast.pair(forecast, record)[1].values.tolist()
        [[1.0, 2.0], [2.0, 3.0]]
    """
    pred = _joined(_arrays("forecast", forecast, None))
    records = _arrays("record", record, pred.name)
    parts = [LazyArray.of("record", each) for each in records]
    labels = labels_of("forecast", pred)
    pairing = Pairing.of(labels, parts, lead_offset=lead_offset)
    chunked = any(each.chunks is not None for each in records)
    frames = _chunked_frames(pairing, records) if chunked else None
    mean = _climatology(pairing, frames, climatology)
    values = _chunked_truth(pairing, frames, mean) if chunked else pairing.truth(mean).read()
    coords = pred.coords.to_dataset()
    kept = pairing.labels.coords.keys() - {CLIMATOLOGY}
    coords = coords.drop_vars([name for name in coords.coords if name not in kept])
    more = {k: each for k, each in pairing.truth().labels.coords.items() if k not in kept}
    more |= {} if mean is None else {CLIMATOLOGY: mean}
    truth = type(pred)(
        values, coords.coords, pairing.labels.dims, records[0].name, dict(records[0].attrs)
    )
    return pred, truth.assign_coords({key: tuple(each) for key, each in more.items()})


def _arrays(name: str, given: Any, variable: object) -> list[Any]:
    if isinstance(given, list | tuple) and given:
        return [array for each in given for array in _arrays(name, each, variable)]
    if isinstance(given, str | os.PathLike):
        return [_one_variable(str(f), _dataset(f), variable) for f in data_files(given)]
    if hasattr(given, "data_vars"):
        return [_one_variable(name, given, variable)]
    if not is_data_array(given):
        raise TypeError(
            f"{name} is a {type(given).__name__} with no coordinates. "
            "Its times are needed, so pass a DataArray, a netCDF or zarr file, or a list of them."
        )
    return [given]


def _dataset(path: Any) -> Any:
    with closing(open_source(path)) as source, reading(path):
        if isinstance(source, NetCdf):
            return source.dataset()
    raise ValueError(
        f"{path} is {source.format} data, which has no coordinates. Give a netCDF or "
        "zarr file, or make a DataArray of it."
    )


def _one_variable(name: str, dataset: Any, wanted: object) -> Any:
    """Variables with no dimension, and the bounds of coordinates, are not fields."""
    bounds = {each.attrs.get("bounds") for each in dataset.variables.values()}
    fields = [key for key, each in dataset.data_vars.items() if each.ndim and key not in bounds]
    named = [key for key in fields if key == wanted]
    named = named or [key for key in fields if str(key).lower() == str(wanted).lower()]
    if len(chosen := named or fields) != 1:
        raise ValueError(
            f"{name} holds {shortened(map(repr, fields)) or 'no variable'}. Pass one "
            "variable as a DataArray, as in xarray.open_dataset(path)['sst']."
        )
    return dataset[chosen[0]]


def _joined(forecasts: Sequence[Any]) -> Any:
    """Along the start times, with the leads and the cells in the first one's order."""
    if len(forecasts) == 1:
        return forecasts[0]
    import xarray

    pieces: list[Any] = []
    for i, array in enumerate(forecasts):
        name = f"part {i + 1} of forecast"
        init, _ = init_and_lead(name, labels_of(name, array))
        if not array[init].dims:
            array = array.expand_dims(init)
        (dim,) = array[init].dims
        own = labels_of(name, array)
        own = own.only([each for each in own.dims if each != dim])
        if not pieces:
            along, field = dim, own
        names, moves = match(name, own, "part 1", field)
        names = {old: new for old, new in (names | {dim: along}).items() if old != new}
        pieces.append(array.isel(moves).rename(names))
    # The coordinates of the field were matched. Others are kept if they lie along the start times.
    shared = set.intersection(*(set(piece.coords) for piece in pieces))
    rest = [
        [key for key in piece.coords if key not in shared or along not in piece[key].dims]
        for piece in pieces
    ]
    joined = xarray.concat([p.drop_vars(keys) for p, keys in zip(pieces, rest, strict=True)], along)
    return joined.assign_coords({key: pieces[0][key].variable for key in field.coords})


def _climatology(pairing: Pairing, frames: Any, given: Any) -> Coordinate | None:
    if given is None:
        return None
    if is_data_array(given):
        mean = pairing.on_frame(LazyArray.of(CLIMATOLOGY, given))
        return mean._replace(attrs=dict(given.attrs))
    period = (given.start, given.stop) if isinstance(given, slice) else given
    if not isinstance(period, list | tuple) or len(period) != 2:
        raise TypeError(
            f"climatology is {given!r}. Give its first and last time, as in "
            "('1991', '2020'), or the mean itself as a DataArray."
        )
    if frames is None:
        return pairing.climatology(*period)
    base = frames[pairing.base_period(*period)].astype(float)
    mean = base.mean(base.dims[0], skipna=True)
    return Coordinate(mean.dims, mean.data, period_attributes(*period))


def _chunked_frames(pairing: Pairing, records: Sequence[Any]) -> Any:
    """The pairing's parts as one xarray variable, so that dask plans the reading."""
    import xarray

    variables = []
    for part, array in zip(pairing.parts, records, strict=True):
        moves = {i: each for i, each in enumerate(part.positions) if not isinstance(each, range)}
        variable = array.variable[tuple(moves.get(i, slice(None)) for i in range(array.ndim))]
        data = variable.chunk({}).data.transpose([axis for axis in part.axes if axis is not None])
        variables.append(xarray.Variable(part.labels.dims, data.reshape(part.shape)))
    return xarray.Variable.concat(variables, variables[0].dims[0]).astype(pairing.dtype)


def _chunked_truth(pairing: Pairing, frames: Any, mean: Coordinate | None) -> Any:
    import xarray

    places = pairing.places
    data = frames.data[places.clip(0).reshape(-1)]
    if mean is not None:
        data = (data - mean.values).astype(pairing.dtype)
    data = data.reshape((*places.shape, *frames.shape[1:]))
    truth = xarray.Variable((*pairing.dims, *frames.dims[1:]), data)
    found = truth.where(xarray.Variable(pairing.dims, np.asarray(places >= 0)))
    return found.transpose(*pairing.labels.dims).data
