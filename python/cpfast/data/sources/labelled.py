"""netCDF and zarr, decoded by xarray."""

import importlib
import mmap
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from cpfast.data.errors import DataError
from cpfast.data.sources.base import Selection, Source, Variable, is_real, plain

# What netCDF stores in a float cell that was masked or never written, if no attribute says.
_DEFAULT_FILL = 9.969209968386869e36


class NetCdf(Source):
    format = "netcdf"
    package = "netCDF4"
    options: ClassVar[dict[str, Any]] = {"engine": "netcdf4"}

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            import xarray

            importlib.import_module(self.package)
        except ImportError as error:
            raise ImportError(
                f"{path} is {self.format} data, which needs xarray and {self.package}. Install "
                "them with: pip install 'cpfast[xarray]'"
            ) from error
        # Indexes would load every coordinate, however long the file claims it to be.
        self._stored = xarray.open_dataset(
            path, decode_cf=False, cache=False, create_default_indexes=False, **self.options
        )
        for variable in self._stored.variables.values():
            wide = variable.dtype.kind == "f" and variable.dtype.itemsize >= 4
            if wide and not {"_FillValue", "missing_value"} & variable.attrs.keys():
                variable.attrs["_FillValue"] = variable.dtype.type(_DEFAULT_FILL)
        self._decoded, _, self._coordinates = xarray.conventions.decode_cf_variables(
            self._stored.variables,
            self._stored.attrs,
            decode_times=False,
            decode_timedelta=False,
            decode_coords="all",
        )

    def variables(self) -> dict[str, Variable]:
        return {
            str(name): Variable(
                variable.shape,
                variable.dtype,
                tuple(map(str, variable.dims)),
                name in self._coordinates or name in variable.dims,
            )
            for name, variable in self._decoded.items()
            if is_real(variable.dtype)
        }

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return self._decoded[name][selection].values

    def attributes(self, name: str = "/") -> dict[str, Any]:
        owner = self._stored if name == "/" else self._decoded.get(name)
        return {} if owner is None else {str(k): plain(v) for k, v in owner.attrs.items()}

    def labels(self, dimension: str) -> list[Any] | None:
        coordinate = self._decoded.get(dimension)
        if coordinate is None or coordinate.dims != (dimension,):
            return None
        return plain(coordinate.values)

    def close(self) -> None:
        self._stored.close()


class ClassicNetCdf(NetCdf):
    # The netCDF library reads zeros past the end of a truncated classic file; SciPy refuses.
    package = "scipy"
    options: ClassVar[dict[str, Any]] = {"engine": "scipy"}


class Cdf5(NetCdf):
    """The 64-bit classic format, which SciPy does not read."""

    def check(self, name: str) -> None:
        if self._stored.nbytes > self.path.stat().st_size or not self._is_whole():
            raise DataError(f"{self.path} is truncated or damaged: it ends before its values do.")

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


class Zarr(NetCdf):
    format = package = "zarr"
    options: ClassVar[dict[str, Any]] = {"engine": "zarr", "consolidated": False}
