"""netCDF files, and other files that follow their conventions. xarray decodes them."""

import mmap
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import h5py
import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import damaged, reading
from cpfast.data.limits import check_memory
from cpfast.data.sources.base import (
    Selection,
    Source,
    Variable,
    described_name,
    plain,
    require_extra,
    stored_dtype,
)
from cpfast.data.sources.hdf5 import Hdf5
from cpfast.labels.dimensions import LEADS
from cpfast.labels.labels import Coordinate, coordinate_of
from cpfast.labels.periods import periods_from_bounds, periods_of_monthly_grib
from cpfast.labels.times import with_dates, with_durations

ENCODINGS = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"} | {
    "valid_range", "valid_min", "valid_max",
}  # fmt: skip
_UNNAMED = "unnamed axis "
_CHUNK_CACHE_BYTES = 2**26  # For each array, as in the netCDF library.


def unnamed(count: int) -> list[str]:
    """Names for axes that have none, since xarray needs one for each."""
    return [f"{_UNNAMED}{axis}" for axis in range(count)]


def _is_duration(variable: Any) -> bool:
    return variable.dtype.kind == "m" or "units" in variable.attrs


class Group(NamedTuple):
    variables: Mapping[Any, Any]
    attrs: Mapping[Any, Any]
    close: Callable[[], None] = lambda: None


class NetCdf(Source):
    format = "netcdf"
    needs_lock = True
    description: ClassVar[str] = "netCDF data"
    packages: ClassVar[tuple[str, ...]] = ()
    """Those of the extra that it needs beside xarray."""
    extra: ClassVar[str] = "xarray"
    has_default_fills: ClassVar[bool] = True

    def __init__(self, stamp: Stamp) -> None:
        super().__init__(stamp)
        require_extra(
            f"{self.path} is {self.description}", "xarray", *self.packages, extra=self.extra
        )
        from cpfast.data.sources.conventions import decode

        self._groups = self._open()
        self._decoded: dict[str, Any] = {}
        self._coordinates: set[str] = set()
        self._formula_fields: set[str] = set()
        self._bounds: dict[int, Any] = {}
        for place, group in self._groups.items():
            prefix = f"{place}/".lstrip("/")
            decoded, coordinates, formula_fields = decode(
                f"{self.path}: ", group.variables, group.attrs, netcdf=self.has_default_fills
            )
            self._decoded |= {prefix + name: variable for name, variable in decoded.items()}
            self._coordinates |= {prefix + name for name in coordinates}
            self._formula_fields |= {prefix + name for name in formula_fields}
            for name, variable in group.variables.items():
                if (bounds := str(variable.attrs.get("bounds"))) in decoded:
                    self._bounds[id(decoded[name])] = decoded[bounds]

    @abstractmethod
    def _open(self) -> dict[str, Group]:
        """Each group by its path, with its variables as they are stored."""

    def arrays(self) -> dict[str, Variable]:
        found = {}
        for name, variable in self._decoded.items():
            dims = tuple(map(str, variable.dims))
            named = not any(dim.startswith(_UNNAMED) for dim in dims)
            found[name] = Variable(
                variable.shape,
                stored_dtype(variable.dtype),
                dims if named else None,
                name in self._coordinates or name in self._formula_fields,
                self._usual_names(name) if named else None,
            )
        return found

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        found = self._coordinate_variables(name)
        size = sum(variable.nbytes for variable in found.values())
        check_memory(f"{self.path}: the coordinates of {name!r}", size, "Is the file whole?")
        coords = {key: _decoded_coordinate(variable) for key, variable in found.items()}
        for key, variable in found.items():
            if (bounds := self._bounds.get(id(variable))) is not None:
                coords |= periods_from_bounds(key, variable, bounds)
        return coords | periods_of_monthly_grib(coords, self._decoded[name].attrs)

    def fields(self) -> dict[str, Any]:
        """The variables that are not coordinates, decoded as they are for trajectories."""
        import xarray

        from cpfast.data.sources.conventions import lazy_variable

        names = [name for name, x in self.variables().items() if x.shape and not x.is_coordinate]
        short = [name.rpartition("/")[2] for name in names]
        fields = {}
        for name, own in zip(names, short, strict=True):
            decoded, shown = self._decoded[name], own if short.count(own) == 1 else name
            read = partial(_read_unchanged, self.stamp, decoded)
            fields[shown] = xarray.DataArray(
                lazy_variable(decoded.dims, decoded, read, decoded.attrs),
                {key: tuple(value) for key, value in self.coordinates(name).items()},
                name=shown,
            )
        return fields

    def _coordinate_variables(self, name: str) -> dict[str, Any]:
        """Those of the array's own group come before those of the groups around it."""
        sizes, group = self._decoded[name].sizes, name.rpartition("/")[0]
        return {
            key.rpartition("/")[2]: self._decoded[key]
            for key in sorted(self._coordinates & self._decoded.keys() - {name}, key=_by_depth)
            if f"{group}/".startswith(key[: key.rfind("/") + 1])
            and self._decoded[key].sizes.items() <= sizes.items()
        }

    def _usual_names(self, name: str) -> tuple[str, ...]:
        found = self._coordinate_variables(name)
        one_lead = any(
            not x.dims and described_name(key, x.attrs) in LEADS and _is_duration(x)
            for key, x in found.items()
        )

        def usual(dim: str) -> str:
            if dim in found:
                # CF's standard name "time" is the valid time.
                says_valid = found[dim].attrs.get("standard_name") == "time"
                if one_lead and dim.lower() == "time" and not says_valid:
                    return "init"
                return described_name(dim, found[dim].attrs)
            # Other coordinates along it say what it is, if they agree.
            along = {described_name(dim, v.attrs) for v in found.values() if v.dims == (dim,)}
            along.discard(own := described_name(dim, {}))
            return along.pop() if len(along) == 1 else own

        return tuple(map(usual, self._decoded[name].dims))

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return self._decoded[name][selection].values

    def attributes(self, name: str = "/") -> dict[str, Any]:
        owner = self._groups["/"] if name == "/" else self._decoded.get(name)
        return {} if owner is None else {str(k): plain(v) for k, v in owner.attrs.items()}

    def chunks(self, name: str) -> tuple[int, ...] | None:
        place, _, own = name.rpartition("/")
        return self._groups[f"/{place}"].variables[own].encoding.get("chunks")

    def labels(self, dimension: str) -> list[Any] | None:
        found = [
            variable
            for name, variable in self._decoded.items()
            if name.rpartition("/")[2] == dimension and variable.dims == (dimension,)
        ]
        # Groups may each have a dimension of this name.
        return plain(found[0].values) if found and all(map(found[0].equals, found[1:])) else None

    def close(self) -> None:
        for group in self._groups.values():
            group.close()


def _read_unchanged(stamp: Stamp, variable: Any, index: Any) -> NDArray[Any]:
    with reading(stamp.path, stamp):
        return variable[index].values


def _by_depth(name: str) -> tuple[int, str]:
    return name.count("/"), name


def _decoded_coordinate(variable: Any) -> Coordinate:
    """xarray marks the numbers that it wrote for durations with their dtype."""
    coordinate = with_dates(coordinate_of(variable))
    if str(coordinate.attrs.get("dtype")).startswith("timedelta64"):
        return with_durations(coordinate)
    return coordinate


class _InHdf5(NetCdf):
    """`Hdf5` reads the values: it has more filters than the netCDF library."""

    def __init__(self, stamp: Stamp) -> None:
        require_extra(f"{stamp.path} is {self.description}", "xarray")
        from xarray.backends import CachingFileManager

        # It opens the file again if `fields` is read after `close`.
        self._manager: Any = CachingFileManager(Hdf5, stamp, _CHUNK_CACHE_BYTES)
        super().__init__(stamp)

    def chunks(self, name: str) -> tuple[int, ...] | None:
        return self._plain.chunks(name)

    @property
    def _plain(self) -> Hdf5:
        return self._manager.acquire()

    def close(self) -> None:
        self._manager.close()


class _Listed(NamedTuple):
    path: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]


class NetCdf4(_InHdf5):
    """h5netcdf lists the variables. The netCDF library can crash on a file that is open twice."""

    packages = ("h5netcdf",)
    # Listing is slow, and the files of a large folder are opened again and again.
    _listings: ClassVar[WeakKeyDictionary[Stamp, dict[str, Group]]] = WeakKeyDictionary()

    def _open(self) -> dict[str, Group]:
        if self.stamp not in self._listings:
            with _open_netcdf4(self._plain) as root:
                self._listings[self.stamp] = _list_groups(root)
        return {
            place: Group({k: self._variable(x) for k, x in group.variables.items()}, group.attrs)
            for place, group in self._listings[self.stamp].items()
        }

    def _variable(self, listed: _Listed) -> Any:
        import xarray

        from cpfast.data.sources.conventions import lazy_variable

        # netCDF renames a variable that has the name of a dimension but is not its coordinate.
        group, _, own = listed.path.rpartition("/")
        renamed = f"{group}/_nc4_non_coord_{own}"
        name = listed.path if self._plain.stored_shape(renamed) is None else renamed
        if h5py.check_vlen_dtype(listed.dtype) in (str, bytes):
            texts = np.array(plain(self._plain.read(name, ())), str)
            return xarray.Variable(listed.dims, texts, listed.attrs)
        if self._plain.stored_shape(name) == listed.shape:
            read = partial(_read_plain, self._manager, name)
        else:
            read = partial(_read_padded, self._manager, listed.path)
        return lazy_variable(listed.dims, listed, read, listed.attrs)


def _list_groups(group: Any) -> dict[str, Group]:
    variables = {
        name: _Listed(x.name, x.dimensions, x.shape, np.dtype(x.dtype), _as_netcdf_gives(x.attrs))
        for name, x in group.variables.items()
    }
    groups = {group.name: Group(variables, _as_netcdf_gives(group.attrs))}
    for inner in group.groups.values():
        groups |= _list_groups(inner)
    return groups


class EncodedHdf5(_InHdf5):
    """A plain HDF5 file that borrows netCDF's attributes."""

    format = "hdf5"
    description = "HDF5 with packed or missing values"
    has_default_fills = False

    def _open(self) -> dict[str, Group]:
        from cpfast.data.sources.conventions import lazy_variable

        self._stored = self._plain.arrays()
        variables: dict[str, dict[str, Any]] = {}
        for name, array in self._stored.items():
            place, _, own = name.rpartition("/")
            is_scale = array.is_coordinate and len(array.shape) == 1
            dims: Sequence[str] = array.dimensions or ([own] if is_scale else [])
            if len(set(dims)) < len(array.shape):
                dims = unnamed(len(array.shape))
            read = partial(_read_plain, self._manager, name)
            attrs = _as_netcdf_gives(self._plain.stored_attributes(name))
            variables.setdefault(f"/{place}", {})[own] = lazy_variable(dims, array, read, attrs)
        return {place: Group(found, {}) for place, found in variables.items()}

    def arrays(self) -> dict[str, Variable]:
        return {
            name: replace(self._stored[name], dtype=array.dtype, is_coordinate=array.is_coordinate)
            for name, array in super().arrays().items()
        }

    def attributes(self, name: str = "/") -> dict[str, Any]:
        return self._plain.attributes(name)

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        """A scale may lie in any group, and have another name than its axis."""
        return self._plain.coordinates(name) | super().coordinates(name)

    def check(self, name: str) -> None:
        self._plain.check(name)


def _read_plain(manager: Any, name: str, index: Any) -> NDArray[Any]:
    return manager.acquire().read(name, index)


def _read_padded(manager: Any, name: str, index: Any) -> NDArray[Any]:
    """For a variable that was not written to the end of its unlimited dimension."""
    with _open_netcdf4(manager.acquire()) as root:
        return root[name][index]


def _open_netcdf4(source: Hdf5) -> Any:
    """`source` comes first, since a file's first opening sets the size of its chunk caches."""
    import h5netcdf

    return h5netcdf.File(str(source.path), "r", phony_dims="sort")


def _as_netcdf_gives(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """An array of one element as that element, and bytes as text."""
    found = {}
    for key, value in attrs.items():
        value = value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value
        found[key] = plain(value) if isinstance(value, bytes) and key != "_FillValue" else value
    return found


def _open_classic(path: Path, engine: str) -> dict[str, Group]:
    import xarray

    # Indexes would load every coordinate, however long the file claims it to be.
    root = xarray.open_dataset(
        path, engine=engine, decode_cf=False, cache=False, create_default_indexes=False
    )
    return {"/": Group(root.variables, root.attrs, root.close)}


class ClassicNetCdf(NetCdf):
    # The netCDF library reads zeros past the end of a truncated classic file; SciPy refuses.

    def _open(self) -> dict[str, Group]:
        try:
            return _open_classic(self.path, "scipy")
        except (ValueError, IndexError) as error:  # SciPy reads every whole classic file.
            raise damaged(self.path, error) from error


class Cdf5(NetCdf):
    """The 64-bit classic format, which SciPy does not read."""

    packages = ("netCDF4",)

    def _open(self) -> dict[str, Group]:
        return _open_classic(self.path, "netcdf4")

    def check(self, name: str) -> None:
        size = sum(variable.nbytes for variable in self._groups["/"].variables.values())
        if size > self.path.stat().st_size or not self._is_whole():
            raise damaged(self.path, "it ends before its values do.")

    def _is_whole(self) -> bool:
        """From memory, unlike from a file, the netCDF library refuses to read past the end."""
        import netCDF4

        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            dataset = netCDF4.Dataset(self.path.name, memory=memory)
        except PermissionError:
            return True  # It reads ahead of the header, so it also refuses tiny, whole files.
        with dataset:
            try:
                for variable in dataset.variables.values():
                    if variable.size:
                        variable[(-1,) * variable.ndim]
            except RuntimeError:
                return False
        return True
