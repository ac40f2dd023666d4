"""netCDF and zarr, decoded by xarray."""

import importlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cpfast.data.errors import DataError
from cpfast.data.sources.base import Selection, Source, Variable, is_real, plain

# What netCDF stores in a float cell that was masked or never written, if no attribute says.
_DEFAULT_FILL = 9.969209968386869e36


class NetCdf(Source):
    format = "netcdf"
    engine, package = "netcdf4", "netCDF4"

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
            path, engine=self.engine, decode_cf=False, cache=False, create_default_indexes=False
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
    engine, package = "scipy", "scipy"


class Cdf5(NetCdf):
    """The 64-bit classic format, which SciPy does not read."""

    def check(self, name: str) -> None:
        declared, size = self._stored.nbytes, self.path.stat().st_size
        if declared > size:
            raise DataError(
                f"{self.path} is truncated or damaged: it declares {declared:,} bytes of values "
                f"and has {size:,} in all."
            )


class Zarr(NetCdf):
    format = engine = package = "zarr"
