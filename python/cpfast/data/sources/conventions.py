"""Missing values and packing, as the netCDF attribute conventions have them. It needs xarray."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from cpfast.data.limits import check_integers

_ZERO_CELSIUS = 273.15
# What netCDF stores in a cell that was masked or never written, unless `_FillValue` says otherwise.
# Every value of a byte is data.
_DEFAULT_FILLS = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}


# The attributes that name other variables, which describe this one and are not fields.
_REFERENCES = (
    *("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms"),
    *("geometry", "node_coordinates", "node_count", "part_node_count", "interior_ring"),
)


class _Lazy(BackendArray):
    def __init__(self, like: Any, read: Callable[[Any], Any]) -> None:
        self.shape, self.dtype, self._read = like.shape, np.dtype(like.dtype), read

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return np.asarray(indexing.explicit_indexing_adapter(key, self.shape, support, self._read))


def lazy_variable(dims: Any, like: Any, read: Callable[[Any], Any], attrs: Any) -> Any:
    """A variable of the shape and dtype of `like`. `read` takes an index for each axis."""
    encoding = {"chunks": getattr(like, "chunks", None)}
    return xarray.Variable(dims, indexing.LazilyIndexedArray(_Lazy(like, read)), attrs, encoding)


def decode(
    where: str, variables: Mapping[str, Any], attrs: Mapping[str, Any], *, netcdf: bool
) -> tuple[dict[str, Any], set[str], set[str]]:
    """A group's variables, unpacked and with NaN where missing, and two sets of their names.

    The first has the coordinates. The second has the fields in the formulas for levels, such as
    the surface pressure, which differ between a forecast and its truth and so label nothing.
    `netcdf` says that the netCDF library wrote them, so that any integer may be its default fill.
    """
    owners = [attrs, *(variable.attrs for variable in variables.values())]
    named = {key: {name for own in owners for name in _names_in(own, key)} for key in _REFERENCES}
    terms = named["formula_terms"] & variables.keys()
    formula_fields = {name for name in terms if variables[name].ndim > 1}
    dims = {str(dim) for variable in variables.values() for dim in variable.dims}
    coordinates = dims.union(*named.values()) - formula_fields
    prepared = {}
    for name, variable in variables.items():
        marked = _with_one_mark(f"{where}{name!r}", variable, name not in coordinates, netcdf)
        prepared[name] = marked = marked.copy(deep=False)
        marked.attrs = {key: value for key, value in marked.attrs.items() if key not in named}
    decoded, _, _ = xarray.conventions.decode_cf_variables(
        prepared, {}, decode_coords=False, decode_times=False, decode_timedelta=False
    )
    return dict(decoded), coordinates, formula_fields


def _names_in(attrs: Mapping[str, Any], key: str) -> list[str]:
    """In "area: areacella" the first word is a role, but in a grid mapping it is a variable too."""
    roles = ":" if key == "grid_mapping" else r"\w+\s*:"
    return re.sub(roles, " ", str(attrs.get(key, ""))).split()


def is_packed(attrs: Mapping[str, Any]) -> bool:
    return "scale_factor" in attrs or "add_offset" in attrs


def _with_one_mark(what: str, variable: Any, is_field: bool, netcdf: bool) -> Any:
    """Put `_FillValue` wherever a value is missing, since xarray knows few of the other marks."""
    dtype, attrs = variable.dtype, dict(variable.attrs)
    if dtype.kind not in "iuf" or attrs.get("dtype") == "bool":
        return variable
    meant = _meant_dtype(dtype, attrs) if is_field else dtype
    attrs.pop("_Unsigned", None)
    if meant.kind != dtype.kind:
        attrs["_Unsigned"] = str(meant.kind == "u").lower()
    code = dtype.str[1:]
    if code in _DEFAULT_FILLS and "_Unsigned" not in attrs:
        packed = is_packed(attrs) and code in ("i2", "i4")
        if dtype.kind == "f" or packed or (netcdf and is_field):
            attrs.setdefault("_FillValue", _DEFAULT_FILLS[code])
    given = [attrs.pop(name) for name in ("_FillValue", "missing_value") if name in attrs]
    marks = [mark for value in given for mark in _as_stored(value, dtype, meant)]
    low, high = _valid_range(variable, meant, marks) if is_field else (-np.inf, np.inf)
    if dtype.kind == "f":
        bounded = low > -np.inf or high < np.inf
        spare = [dtype.type(np.nan)]
    else:
        ends = np.iinfo(meant).min, np.iinfo(meant).max
        spare = _as_stored([end for end in ends if not low <= end <= high][:1], dtype, meant)
        bounded = bool(spare)
    if marks or bounded:
        fill = attrs["_FillValue"] = (marks or spare)[0]
    others = [mark for mark in marks[1:] if mark == mark and mark != fill]
    is_wide = is_field and dtype.kind in "iu" and dtype.itemsize == 8
    if not (others or bounded or (marks and is_wide)):
        same = variable.copy(deep=False)
        same.attrs = attrs
        return same
    read = partial(_read_marked, what, variable, meant, (low, high), fill, others)
    return lazy_variable(variable.dims, variable, read, attrs)


def _read_marked(
    what: str,
    variable: Any,
    meant: np.dtype[Any],
    valid: tuple[Any, Any],
    fill: Any,
    marks: list[Any],
    index: Any,
) -> NDArray[Any]:
    stored = variable[index].values
    values = stored.astype(meant, copy=False)
    missing = (values < valid[0]) | (values > valid[1]) | np.isin(stored, [fill, *marks])
    if stored.dtype.kind in "iu" and stored.dtype.itemsize == 8:
        check_integers(what, values[~missing])
    return np.where(missing, fill, stored)


def _numbers(value: Any) -> NDArray[Any]:
    """An attribute's numbers. Some writers store them as text."""
    numbers = np.ravel(value)
    if numbers.dtype.kind in "iuf":
        return numbers
    try:
        return numbers.astype(float)
    except (TypeError, ValueError):
        return np.empty(0)


def _as_stored(value: Any, dtype: np.dtype[Any], meant: np.dtype[Any]) -> list[Any]:
    """Those of an attribute's numbers that the array can hold."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):  # 1e20 as a float64 attribute equals no float32 value.
            return [*_numbers(value).astype(dtype)]
    return [
        np.array(int(number), fits[0]).astype(dtype)[()]
        for number in _numbers(value).tolist()
        if float(number).is_integer()
        and (fits := [t for t in (dtype, meant) if np.iinfo(t).min <= number <= np.iinfo(t).max])
    ]


def _stated_range(attrs: Mapping[str, Any]) -> list[Any]:
    """The least and greatest valid values as they are given, or None for each that is not."""
    if len(both := _numbers(attrs.get("valid_range", ()))) == 2:
        return [*both]
    return [next(iter(_numbers(attrs.get(name, ()))), None) for name in ("valid_min", "valid_max")]


def _meant_dtype(dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> np.dtype[Any]:
    """Classic files have no unsigned types. They say so, or give bytes a range such as 0 to 255."""
    if dtype.kind == "f":
        return dtype
    low, high = _stated_range(attrs)
    unsigned = str(attrs.get("_Unsigned")).strip().lower()
    kind = {"true": "u", "1": "u", "false": "i", "0": "i"}.get(unsigned, dtype.kind)
    whole = isinstance(low, np.integer) and isinstance(high, np.integer)
    if dtype == np.int8 and whole and low >= 0 and 127 < high <= 255:
        kind = "u"
    return np.dtype(f"{kind}{dtype.itemsize}")


def _valid_range(variable: Any, meant: np.dtype[Any], marks: list[Any]) -> tuple[Any, Any]:
    """In the units of the stored values, with an infinity for an open end."""
    dtype, attrs = variable.dtype, variable.attrs
    stated = _stated_range(attrs)
    ends = [
        sign * np.inf if end is None else end for sign, end in zip((-1, 1), stated, strict=True)
    ]
    if dtype.kind == "f":
        low, high = _as_stored(ends, dtype, meant)
        if attrs.get("units") == "K" and high < _ZERO_CELSIUS:
            # A conversion to kelvin often leaves the range in Celsius, as only the values show.
            values, shifted = _spread_sample(variable), (low + _ZERO_CELSIUS, high + _ZERO_CELSIUS)
            if _any_within(values, *shifted) and not _any_within(values, low, high):
                low, high = shifted
    elif is_packed(attrs) and any(isinstance(end, np.floating) for end in stated):
        # Against the conventions, as in NCEP's reanalyses, floats mean a range of unpacked values.
        # Some writers use floats for packed values too, and only the values can show that.
        scale = float(_numbers(attrs.get("scale_factor", 1))[0]) or 1.0
        offset = float(_numbers(attrs.get("add_offset", 0))[0])
        low, high = [(float(end) - offset) / scale for end in ends][:: 1 if scale > 0 else -1]
        low, high = low - 0.5, high + 0.5
        stored = _spread_sample(variable)
        values = stored[~np.isin(stored, marks)].astype(meant)
        if _any_within(values, *ends) and not _any_within(values, low, high):
            low, high = ends
    else:
        wrap = 256**dtype.itemsize if (dtype.kind, meant.kind) == ("i", "u") else 0
        low, high = (float(end) + (wrap if end < 0 else 0) for end in ends)
    return (low, high) if low <= high else (-np.inf, np.inf)


def _spread_sample(variable: Any) -> NDArray[Any]:
    """Evenly spaced values: up to 256 along each of the last two axes, and 3 along the others."""
    counts = [3 if axis < variable.ndim - 2 else 256 for axis in range(variable.ndim)]
    steps = [size // count + 1 for size, count in zip(variable.shape, counts, strict=True)]
    return variable[tuple(slice(None, None, step) for step in steps)].values


def _any_within(values: NDArray[Any], low: Any, high: Any) -> bool:
    return bool(((low <= values) & (values <= high)).any())
