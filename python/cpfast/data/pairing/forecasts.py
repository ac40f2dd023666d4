"""`pair`, which takes forecasts and a record as named arrays or as files."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from cpfast.arrays.lazy import LazyArray, as_key
from cpfast.data.choice import shortened
from cpfast.data.errors import reading
from cpfast.data.opening import data_files
from cpfast.data.pairing.records import Pairing
from cpfast.data.pairing.seasons import cycle_of
from cpfast.data.sources import open_source
from cpfast.data.sources.labelled import NetCdf
from cpfast.errors import naming, public
from cpfast.labels.labels import (
    CLIMATOLOGY,
    CLIMATOLOGY_OF,
    Coordinate,
    coordinate_of,
    is_data_array,
    labels_of,
)
from cpfast.labels.matching import match
from cpfast.labels.periods import periods_from_bounds, periods_of_monthly_grib
from cpfast.labels.quantities import PLACES, QUANTITY, check_same_quantity, check_same_scalars
from cpfast.labels.valid_times import holds_dates, init_and_lead, offset_text


class _Part(NamedTuple):
    """One array, Dataset or file of those that were given."""

    name: str
    fields: dict[Any, Any]

    def named(self, key: object) -> list[Any]:
        """The fields of this name, or else those that differ from it only in case."""
        if key in self.fields:
            return [self.fields[key]]
        return [x for name, x in self.fields.items() if str(name).lower() == str(key).lower()]

    def __str__(self) -> str:
        return f"{self.name} holds {shortened(map(repr, self.fields))}"


@public
def pair(
    forecast: Any, record: Any, *, climatology: Any = None, lead_offset: Any = None
) -> tuple[Any, Any]:
    """Give each forecast its truth from a record, taken at init + lead + offset.

    A time that the record lacks is a missing truth, NaN, and a warning names any lead that is left
    with none. Monthly means go by their month, and sums or means with CF bounds must be over the
    same periods. A record without bounds is taken to have periods no longer than its step. If the
    starts and the record are all at months' ends, so are the valid times. The record may have more
    levels or area. Arrays that dask backs stay lazy.

    Args:
        forecast: A DataArray with coordinates for its start times and its leads. It may also be a
            Dataset or a dict of those, a netCDF, GRIB or zarr file or URL, a folder of them, or a
            list of these.
        record: The truths along one time coordinate, in any of those forms. Of several variables,
            each forecast takes the one with its name.
        climatology: `(first, last)`, to take each cell's mean over those times off the record, ends
            included; or a DataArray that holds the mean, which may vary along "dayofyear",
            "month", "season" and "hour"; or a dict or a Dataset with either for each field. The
            truth keeps it, or a signature of a seasonal one, as its coordinate "climatology", which
            in a Dataset is "climatology_of_NAME".
        lead_offset: Added to each lead. It is a duration, or text with a unit, such as
            "-12h" where leads are the middles of days and the record stamps their starts. The
            truth has it as an attribute, and a band keeps it.

    Returns:
        `(pred, truth)` as DataArrays, as Datasets if the forecast has several variables, or as
        dicts if it is a dict. `truth` has the record's units, and the dimensions and coordinates of
        `pred` without a member dimension.

    Examples:
        >>> import pandas as pd, xarray as xr
        >>> days = pd.date_range("2020-01-01", periods=5)
        >>> record = xr.DataArray([0.0, 1, 2, 3, 4], {"time": days})
        >>> leads = pd.to_timedelta([1, 2], "D")
        >>> forecast = xr.DataArray([[1.1, 2.2], [2.1, 2.9]], {"init": days[:2], "lead": leads})
        >>> cpfast.pair(forecast, record)[1].values.tolist()
        [[1.0, 2.0], [2.0, 3.0]]
    """
    forecasts, records = _parts("forecast", forecast), _parts("record", record)
    is_dict = isinstance(forecast, dict)
    if not is_dict and all(len(part.fields) == 1 for part in forecasts):
        pred = _joined([array for part in forecasts for array in part.fields.values()])
        own = [_only(part, part.named(pred.name) or [*part.fields.values()]) for part in records]
        return pred, _truth(pred, own, _of_field(climatology, pred.name), lead_offset)
    preds, truths = {}, {}
    for key in dict.fromkeys(key for part in forecasts for key in part.fields):
        with naming(f"field {key!r}"):
            preds[key] = _joined([_only(part, part.named(key)) for part in forecasts])
            # A record may have files for each variable.
            holders = [part for part in records if part.named(key)] or records
            own = [_only(part, part.named(key)) for part in holders]
            truths[key] = _truth(preds[key], own, _of_field(climatology, key), lead_offset)
    if is_dict:
        return preds, truths
    for key, truth in truths.items():
        if CLIMATOLOGY in truth.coords:  # A Dataset's variables share all its coordinates.
            truths[key] = truth.rename({CLIMATOLOGY: f"{CLIMATOLOGY_OF}{key}"})
    return _as_dataset(preds), _as_dataset(truths)


def _as_dataset(fields: dict[Any, Any]) -> Any:
    """Without the coordinates on which they disagree, such as the heights of 2 m and 10 m."""
    import xarray

    seen: dict[Any, Any] = {}
    differing = {
        key
        for array in fields.values()
        for key, own in array.coords.variables.items()
        if key not in array.dims and not own.chunks and not seen.setdefault(key, own).equals(own)
    }
    return xarray.Dataset({k: x.drop_vars(differing & {*x.coords}) for k, x in fields.items()})


def _truth(pred: Any, records: Sequence[Any], climatology: Any, lead_offset: Any) -> Any:
    chunked = any(record.chunks is not None for record in records)
    lazy = _read_by_dask if chunked else partial(LazyArray.of, "record")
    labels = labels_of("forecast", pred)
    months = periods_of_monthly_grib(labels.coords, pred.attrs)
    pairing = Pairing.of(
        replace(labels, coords=months | labels.coords),
        [*map(lazy, records)],
        lead_offset=lead_offset,
    )
    if lead_offset is not None:
        pairing = pairing.stating_offset(offset_text(lead_offset))
    if is_data_array(climatology) and (cycle := cycle_of(pairing, climatology, lazy)):
        truth = pairing.truth(cycle.signature(), cycle)
    else:
        truth = pairing.truth(_climatology(pairing, climatology, chunked=chunked))
    # The forecast's own coordinates keep their indexes and their encodings.
    kept = pairing.labels.coords.keys() - {CLIMATOLOGY}
    coords = pred.coords.to_dataset().drop_vars([key for key in pred.coords if key not in kept])
    others = {key: tuple(coord) for key, coord in truth.labels.coords.items() if key not in kept}
    stated = {key: str(x.values) for key, x in truth.labels.stated.items() if key in QUANTITY}
    name, attrs = records[0].name, records[0].attrs | stated
    array = type(pred)(truth.read(), coords.coords, truth.labels.dims, name, attrs)
    return array.assign_coords(others)


def _read_by_dask(record: Any) -> LazyArray:
    """Its blocks are dask arrays, so reading them computes nothing."""
    variable = record.variable.chunk({})

    def read(positions: Any, _: object) -> Any:
        return variable[tuple(map(as_key, positions))].data

    return replace(LazyArray.of("record", record), reader=read)


def _parts(name: str, given: Any) -> list[_Part]:
    if isinstance(given, list | tuple) and given:
        return [part for item in given for part in _parts(name, item)]
    if isinstance(given, str | os.PathLike):
        return [part for file in data_files(given) for part in _parts(str(file), _fields(file))]
    if hasattr(given, "data_vars"):
        # Variables with no dimension, and the bounds of coordinates, are not fields.
        bounds = {k: (x.encoding | x.attrs).get("bounds") for k, x in given.variables.items()}
        periods: dict[str, Coordinate] = {}
        for key in given.coords:
            if bounds[key] in given.variables:
                periods |= periods_from_bounds(
                    key, given.variables[key], given.variables[bounds[key]]
                )
        given = given.assign_coords({key: tuple(side) for key, side in periods.items()})
        fields = {k: x for k, x in given.data_vars.items() if x.ndim and k not in bounds.values()}
    else:
        fields = given if isinstance(given, dict) else {getattr(given, "name", None): given}
    if not fields:
        raise ValueError(f"{name} holds no variable.")
    for array in fields.values():
        if not is_data_array(array):
            raise TypeError(
                f"{name} is a {type(array).__name__} with no coordinates. Its times are needed, so "
                "pass a DataArray, a Dataset, a netCDF, GRIB or zarr file, or a list of them."
            )
    return [_Part(name, fields)]


def _only(part: _Part, candidates: list[Any]) -> Any:
    if len(candidates) != 1:
        raise ValueError(
            f"{part}, and not one variable with the forecast's name. Rename it, or choose "
            "variables, as in xarray.open_dataset(path)['sst']."
        )
    return candidates[0]


def _of_field(climatology: Any, key: object) -> Any:
    if not isinstance(climatology, Mapping):
        return climatology
    if key not in climatology:
        raise ValueError(
            f"climatology has {shortened(map(repr, climatology))}, but not {key!r}. Give one for "
            "each field, or in a dict, None where nothing is to be taken off."
        )
    return climatology[key]


def _fields(path: Any) -> dict[str, Any]:
    with closing(open_source(path)) as source, reading(path):
        if isinstance(source, NetCdf):
            return source.fields()
    raise ValueError(
        f"{path} is {source.format} data, which has no coordinates. Give a netCDF, GRIB or "
        "zarr file, or make a DataArray of it."
    )


def _joined(forecasts: Sequence[Any]) -> Any:
    """Along the start times, with the leads and the cells in the first one's order."""
    if len(forecasts) == 1:
        return forecasts[0]
    import xarray

    pieces: list[Any] = []
    for i, array in enumerate(forecasts):
        name = f"part {i + 1} of forecast"
        init, lead = init_and_lead(name, labels_of(name, array))
        if not array[init].dims:
            # Valid times lie along the leads, but belong to this start.
            valid = {
                key: x.set_dims((init, *x.dims))
                for key, x in array.coords.variables.items()
                if key != init and x.dims == array[lead].dims and holds_dates(coordinate_of(x))
            }
            array = array.expand_dims(init).assign_coords(valid)
        (dim,) = array[init].dims
        own = labels_of(name, array)
        own = own.only([other for other in own.dims if other != dim])
        if not pieces:
            along, field = dim, own
        names, moves = found = match(name, own, "part 1", field)
        check_same_quantity(name, own, "part 1", field, found, QUANTITY)
        check_same_scalars(name, own, "part 1", field, only=PLACES)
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


def _climatology(pairing: Pairing, given: Any, *, chunked: bool) -> Coordinate | None:
    if given is None:
        return None
    if is_data_array(given):
        return pairing.on_frame(LazyArray.of(CLIMATOLOGY, given), dict(given.attrs))
    period = (given.start, given.stop) if isinstance(given, slice) else given
    if not isinstance(period, list | tuple) or len(period) != 2:
        raise TypeError(
            f"climatology is {given!r}. Give its first and last time, as in "
            "('1991', '2020'), or the mean itself as a DataArray."
        )
    first, last = period
    return pairing.climatology(first, last, at_once=chunked)
