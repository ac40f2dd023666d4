"""netCDF files, and what zarr stores share with them. xarray decodes both."""

import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from cpfast.data.errors import damaged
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
from cpfast.labels.labels import Coordinate, coordinate_of
from cpfast.labels.times import with_dates, with_durations

UNNAMED = "unnamed axis "  # With a number, for xarray, which needs a name for each.
# Each by its name, because `open_groups` passes over `decode_cf=False`. Indexes would load every
# coordinate, however long the file claims it to be.
_OPTIONS: dict[str, Any] = dict.fromkeys(
    (
        *("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"),
        *("concat_characters", "cache", "create_default_indexes"),
    ),
    False,
)


class Group(NamedTuple):
    variables: Mapping[Any, Any]
    attrs: Mapping[Any, Any]
    close: Callable[[], None] = lambda: None


class NetCdf(Source):
    format = "netcdf"
    needs_lock = True
    package = "netCDF4"
    has_default_fills: ClassVar[bool] = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        require_extra(f"{path} is {self.format} data", "xarray", self.package)
        from cpfast.data.sources.conventions import decode

        self._groups = self._open()
        self._decoded: dict[str, Any] = {}
        self._coordinates: set[str] = set()
        for place, group in self._groups.items():
            prefix = f"{place}/".lstrip("/")
            decoded, coordinates = decode(
                f"{path}: ", group.variables, group.attrs, netcdf=self.has_default_fills
            )
            self._decoded |= {f"{prefix}{name}": variable for name, variable in decoded.items()}
            self._coordinates |= {f"{prefix}{name}" for name in coordinates}

    def _open(self) -> dict[str, Group]:
        import xarray

        groups = xarray.open_groups(self.path, engine="netcdf4", **_OPTIONS)
        return {key: Group(each.variables, each.attrs, each.close) for key, each in groups.items()}

    def arrays(self) -> dict[str, Variable]:
        found = {}
        for name, variable in self._decoded.items():
            dims = tuple(map(str, variable.dims))
            named = not any(dim.startswith(UNNAMED) for dim in dims)
            found[name] = Variable(
                variable.shape,
                stored_dtype(variable.dtype),
                dims if named else None,
                name in self._coordinates,
                self._usual_names(name) if named else None,
            )
        return found

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        found = self._coordinate_variables(name)
        size = sum(variable.nbytes for variable in found.values())
        check_memory(f"{self.path}: the coordinates of {name!r}", size, "Is the file whole?")
        return {key: _decoded_coordinate(variable) for key, variable in found.items()}

    def dataset(self) -> Any:
        """The variables that are not coordinates, decoded as they are for trajectories."""
        import xarray

        fields = {
            name: xarray.DataArray(
                self._decoded[name], {k: tuple(v) for k, v in self.coordinates(name).items()}
            )
            for name, variable in self.variables().items()
            if not variable.is_coordinate
        }
        return xarray.Dataset(fields)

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

        def usual(dim: str) -> str:
            if dim in found:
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


def _by_depth(name: str) -> tuple[int, str]:
    return name.count("/"), name


def _decoded_coordinate(variable: Any) -> Coordinate:
    """xarray marks the numbers that it wrote for durations with their dtype."""
    coordinate = with_dates(coordinate_of(variable))
    if str(coordinate.attrs.get("dtype")).startswith("timedelta64"):
        return with_durations(coordinate)
    return coordinate


class ClassicNetCdf(NetCdf):
    # The netCDF library reads zeros past the end of a truncated classic file; SciPy refuses.
    package = "scipy"

    def _open(self) -> dict[str, Group]:
        import xarray

        try:
            root = xarray.open_dataset(self.path, engine="scipy", **_OPTIONS)
        except (ValueError, IndexError) as error:  # SciPy reads every whole classic file.
            raise damaged(self.path, error) from error
        return {"/": Group(root.variables, root.attrs, root.close)}


class Cdf5(NetCdf):
    """The 64-bit classic format, which SciPy does not read."""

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
