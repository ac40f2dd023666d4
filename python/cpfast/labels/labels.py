"""Dimension names and coordinates, held without xarray so that a saved band does not need it."""

import base64
import json
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Moves = Mapping[str, NDArray[np.intp]]
"""For each dimension whose labels are in another order, the positions to take them from."""

Part = dict[str, Any]
"""For some dimensions, the positions to keep, or one position if the dimension goes."""

COLUMNS = "columns"
"""The dimension of a table's cells."""
CLIMATOLOGY = "climatology"
"""The coordinate in which truths, and so their band, carry the mean that was taken off them."""
FITTED = "fitted"
"""An attribute of that coordinate, if the mean holds some of the samples' own truths."""
CLIMATOLOGY_OF = "climatology_of_"
"""With a variable's name, that coordinate in a Dataset, whose variables have one each."""
LEAD_OFFSET = "lead_offset"
"""What truths from a record, and so their band, state to have been added to each lead."""

_CHUNK_BYTES = 2**20


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: Any
    """A NumPy array. A stacked dimension keeps its pandas index, whose tuples are slow to make."""
    attrs: dict[str, Any]

    @property
    def levels(self) -> tuple[str, ...]:
        """The coordinates that were stacked into this one."""
        return tuple(getattr(self.values, "names", ()))

    def plain(self) -> NDArray[Any]:
        """Objects, such as the dates of a model's calendar, are compared and stored as text."""
        values = np.asarray(self.values)
        if values.dtype.kind not in "OT":
            return values
        texts = [
            label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
            for label in values.flat
        ]
        return np.array(texts).reshape(values.shape)


@dataclass(frozen=True, eq=False)
class Labels:
    """The size of each dimension, in the order of the axes, and the coordinates on them."""

    sizes: dict[str, int]
    coords: dict[str, Coordinate]
    read_as: dict[str, str] = field(default_factory=dict)
    """For a file, the axis that each dimension was read as: "sample", "time" and so on."""
    added: tuple[str, ...] = ()
    """The axes of length 1 that reading a file added. Another array need not have them."""
    stated: dict[str, Coordinate] = field(default_factory=dict)
    """What the values are, as text: their "units", "standard_name" and "variable", and what came
    with them, such as "scale units" or "feature names". A file may have a text for each channel."""

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def of_file(self) -> bool:
        """Whether they are a file's, whose arrays the user sees as plain ones."""
        return bool(self.read_as)

    @property
    def are_shown(self) -> bool:
        """Whether results carry them, as a DataArray or a Series."""
        return not self.of_file or self.dims == (COLUMNS,)

    def climatology(self) -> tuple["Labels", Coordinate] | None:
        """The mean that was taken off the truths, if any, and the labels of its cells."""
        if (mean := self.coords.get(CLIMATOLOGY)) is None:
            return None
        cells = self.only(mean.dims)
        coords = {k: x for k, x in cells.coords.items() if x.dims and k != CLIMATOLOGY}
        return replace(cells, coords=coords), mean

    def index(self, dim: str) -> Coordinate | None:
        """The labels along a dimension, if it has any."""
        found = self.coords.get(dim)
        return found if found is not None and found.dims == (dim,) else None

    def only(self, dims: Sequence[str]) -> "Labels":
        """These dimensions in this order, with the coordinates that lie on no other."""
        kept = set(dims)
        return Labels(
            {dim: self.sizes[dim] for dim in dims},
            {
                name: coordinate
                for name, coordinate in self.coords.items()
                if kept.issuperset(coordinate.dims)
            },
            {dim: name for dim, name in self.read_as.items() if dim in kept},
            tuple(dim for dim in self.added if dim in kept),
            {
                key: coordinate
                for key, coordinate in self.stated.items()
                if kept.issuperset(coordinate.dims)
            },
        )

    def with_dim(self, dim: str, size: int) -> "Labels":
        return replace(self, sizes=self.sizes | {dim: size})

    def stating(self, others: Mapping[str, "Labels"]) -> "Labels":
        """With the units of these further arguments, by name, where each has a single one."""
        units = {name: labels.stated.get("units") for name, labels in others.items()}
        more = {f"{name} units": x for name, x in units.items() if x is not None and not x.dims}
        return replace(self, stated=self.stated | more) if more else self

    def part(self, part: Part) -> "Labels":
        """A dimension that goes leaves its label as a scalar coordinate."""
        cut = self.moved({dim: np.reshape(positions, -1) for dim, positions in part.items()})
        kept = [dim for dim in self.dims if np.ndim(part.get(dim, []))]

        def squeezed(own: Coordinate) -> Coordinate:
            if (dims := tuple(dim for dim in own.dims if dim in kept)) == own.dims:
                return own
            return Coordinate(dims, own.plain().reshape([cut.sizes[x] for x in dims]), own.attrs)

        return cut._changing(squeezed).only(kept)

    def moved(self, moves: Moves) -> "Labels":
        if not moves:
            return self
        sizes = {dim: len(moves[dim]) if dim in moves else n for dim, n in self.sizes.items()}
        changed = self._changing(lambda x: x._replace(values=moved(x.values, x.dims, moves)))
        return replace(changed, sizes=sizes)

    def _changing(self, change: Callable[[Coordinate], Coordinate]) -> "Labels":
        coords, stated = (
            {k: change(x) for k, x in own.items()} for own in (self.coords, self.stated)
        )
        return replace(self, coords=coords, stated=stated)

    def renamed(self, names: Mapping[str, str]) -> "Labels":
        """With other names for some dimensions. A coordinate whose name they take is dropped."""
        names = {old: new for old, new in names.items() if old != new}
        if not names:
            return self

        def new(dims: Collection[str]) -> tuple[str, ...]:
            return tuple(names.get(dim, dim) for dim in dims)

        coords = {
            names.get(name, name): coordinate._replace(dims=new(coordinate.dims))
            for name, coordinate in self.coords.items()
            if name in names or name not in names.values()
        }
        sizes = dict(zip(new(self.sizes), self.sizes.values(), strict=True))
        read_as = dict(zip(new(self.read_as), self.read_as.values(), strict=True))
        stated = {
            key: coordinate._replace(dims=new(coordinate.dims))
            for key, coordinate in self.stated.items()
        }
        return Labels(sizes, coords, read_as, new(self.added), stated)

    def wrap(self, values: Tensor, without: Collection[int] = ()) -> Any:
        """`values` as a DataArray or a Series, without these axes, counted from 1.

        It stays a NumPy array, of its own shape, for a user who has not imported xarray.
        """
        array = values.cpu().numpy()
        kept = self.only([dim for axis, dim in enumerate(self.dims, 1) if axis not in without])
        if self.of_file and self.are_shown:
            if not kept.dims or (pandas := sys.modules.get("pandas")) is None:
                return array
            return pandas.Series(array.reshape(-1), kept.coords[COLUMNS].values)
        return array if sys.modules.get("xarray") is None else kept.data_array(array)

    def data_array(self, values: Any) -> Any:
        import xarray

        coords = {
            name: (coordinate.dims, np.asarray(coordinate.values), coordinate.attrs)
            for name, coordinate in self.coords.items()
        }
        return xarray.DataArray(
            np.asarray(values).reshape([*self.sizes.values()]), coords, self.dims
        )

    def pack(self) -> Tensor:
        """UTF-8 JSON, for a file or another rank. Values are raw bytes, so that none is rounded."""
        coords = {}
        for name, coordinate in sorted(self.coords.items()):
            values = coordinate.plain()
            text = base64.b64encode(values.tobytes()).decode()
            coords[name] = {
                "dims": coordinate.dims,
                "dtype": values.dtype.str,
                "base64": text,
                "attrs": coordinate.attrs,
            }
        of_file = {"read_as": self.read_as, "added": self.added} if self.read_as else {}
        entries = {"sizes": [*self.sizes.items()], "coords": coords} | of_file
        if self.stated:
            entries["stated"] = {
                k: [x.dims, x.values.tolist()] for k, x in sorted(self.stated.items())
            }
        packed = json.dumps(entries)
        return torch.frombuffer(bytearray(packed.encode()), dtype=torch.uint8)

    @classmethod
    def unpack(cls, packed: Tensor, shape: Sequence[int]) -> "Labels":
        """Read what `pack` gave for an array of this shape."""
        stored = json.loads(packed.cpu().numpy().tobytes())
        sizes, coords = dict(stored["sizes"]), {}
        if [*sizes.values()] != [*shape]:
            raise ValueError(f"the labels are for sizes {sizes}, not for shape {tuple(shape)}")
        for name, coordinate in dict(stored["coords"]).items():
            values = np.frombuffer(base64.b64decode(coordinate["base64"]), coordinate["dtype"])
            values = values.reshape([sizes[dim] for dim in coordinate["dims"]]).copy()
            coords[name] = Coordinate(tuple(coordinate["dims"]), values, dict(coordinate["attrs"]))
        read_as = {dim: str(name) for dim, name in dict(stored.get("read_as", {})).items()}
        added = tuple(stored.get("added", ()))
        if not read_as.keys() <= sizes.keys() or any(sizes.get(dim) != 1 for dim in added):
            raise ValueError(f"the labels describe axes that sizes {sizes} do not have")
        stated = {
            key: Coordinate(tuple(dims), np.array(texts, str).reshape([sizes[x] for x in dims]), {})
            for key, (dims, texts) in dict(stored.get("stated", {})).items()
        }
        return cls(sizes, coords, read_as, added, stated)


def has_names(array: object) -> bool:
    return hasattr(array, "dims") and not is_hdf5(array)


def is_hdf5(array: object) -> bool:
    """Whether it is an h5py dataset, whose `dims` are no names."""
    return hasattr(type(array), "read_direct")  # A DataArray is slow to find that it lacks a name.


def check_climatology(field: Labels | None, given: Labels | None) -> None:
    """Refuse truths that lack the climatology of a field's earlier ones. Matching compares it."""
    if field is None or CLIMATOLOGY not in field.coords or (given and CLIMATOLOGY in given.coords):
        return
    attrs = field.coords[CLIMATOLOGY].attrs
    period = f" from {attrs['first']} to {attrs['last']}" if {"first", "last"} <= {*attrs} else ""
    raise ValueError(
        f"the band is for truths less their climatology{period}, and truth does not have "
        "it as a coordinate. Take truths from the record with pair(..., climatology="
        "band.climatology), or with --valid-time. If it is already off them, say so with "
        "truth.assign_coords(climatology=band.climatology)."
    )


def is_data_array(array: Any) -> bool:
    return has_names(array) and hasattr(array, "coords") and isinstance(array.dims, tuple)


def labels_of(name: str, array: Any) -> Labels:
    """Those of a DataArray, whose values are not read."""
    if not is_data_array(array):
        raise TypeError(
            f"{name} is a {type(array).__name__}, and arrays with dimension names are "
            "matched by name. Pass each as a DataArray, such as dataset['sst'], or none."
        )
    dims = array.dims
    if not all(isinstance(dim, str) for dim in dims) or len(set(dims)) < len(dims):
        raise ValueError(f"{name} has dimensions {dims}. They must be different strings.")
    own = f"{CLIMATOLOGY_OF}{array.name}"
    coords = {
        CLIMATOLOGY if key == own else str(key): coordinate_of(variable)
        for key, variable in array.coords.variables.items()
        if key == own or not str(key).startswith(CLIMATOLOGY_OF)
    }
    return Labels(dict(array.sizes), coords, stated=stated_by([(array.name, array.attrs)]))


def stated_by(
    variables: Sequence[tuple[object, Mapping[Any, Any]]], dim: str = ""
) -> dict[str, Coordinate]:
    """From a name and attributes, or from those of each position along `dim`."""
    stated = {}
    for key in ("units", "standard_name", "variable", LEAD_OFFSET):
        given = [name if key == "variable" else attrs.get(key) for name, attrs in variables]
        texts = [*map(_stated_text, given)]
        if len({*texts}) > 1:
            stated[key] = Coordinate((dim,), np.array(texts), {})
        elif texts[0]:
            stated[key] = Coordinate((), np.array(texts[0]), {})
    return stated


def _stated_text(value: object) -> str:
    """cfgrib writes "unknown" where a message states nothing."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    return text.strip() if isinstance(text, str) and text.strip() != "unknown" else ""


def units_stated(labels: Labels) -> str | None:
    """Those of all the values, if they have one."""
    units = labels.stated.get("units")
    return None if units is None or units.dims else str(units.values)


def coordinate_of(variable: Any) -> Coordinate:
    """From an xarray variable, with the attributes that JSON holds: units, long names and so on."""
    attrs = {
        str(key): value
        for key, value in variable.attrs.items()
        if isinstance(value, str | int | float)
    }
    if zone := getattr(variable.dtype, "tz", None):  # Its `values` may be bare integers.
        utc = variable.data.tz_convert(None).to_numpy()
        return Coordinate(variable.dims, utc, attrs | {"time_zone": str(zone)})
    stacked = variable.dtype.kind == "O" and getattr(variable, "level_names", None)
    values = variable.to_index() if stacked else np.array(variable.values)
    return Coordinate(variable.dims, values, attrs)


def moved(values: Any, dims: Sequence[str], moves: Moves) -> Any:
    return taken(values, {axis: moves[dim] for axis, dim in enumerate(dims) if dim in moves})


def taken(values: Any, positions: Mapping[int, NDArray[np.intp]]) -> Any:
    """`values` at these positions along these axes: one copy in C order, however many they are."""
    if not positions:
        return values
    if values.ndim == 1 or hasattr(values, "dask"):  # A dask array stays lazy.
        for axis, chosen in positions.items():
            values = values[(*[slice(None)] * axis, chosen) if axis else chosen]
        return values
    shape = [len(positions[i]) if i in positions else n for i, n in enumerate(values.shape)]
    out = np.empty(shape, values.dtype)
    step = max(1, _CHUNK_BYTES // max(1, math.prod(values.shape[1:]) * out.itemsize))
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        chunk = values[positions[0][rows] if 0 in positions else rows]
        for axis in positions.keys() - {0}:
            chunk = chunk.take(positions[axis], axis)
        out[rows] = chunk
    return out
