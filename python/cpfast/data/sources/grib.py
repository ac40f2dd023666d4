"""GRIB files, which cfgrib lays out as netCDF would."""

import warnings
from typing import Any

from fsspec.utils import tokenize

from cpfast.data.errors import damaged
from cpfast.data.sources.labelled import Group, NetCdf
from cpfast.data.urls import scratch
from cpfast.labels.labels import Coordinate
from cpfast.labels.periods import END, START
from cpfast.labels.times import with_durations

_OVER_PERIODS = ("accum", "avg", "max", "min")


class Grib(NetCdf):
    """Messages that form no single grid of times and levels lie in groups, such as "2-surface"."""

    format = "grib"
    description = "a GRIB file"
    packages = ("cfgrib",)
    extra = "grib"
    has_default_fills = False

    def _open(self) -> dict[str, Group]:
        import cfgrib
        import eccodes

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # From its own use of xarray.merge.
                found = cfgrib.open_datasets(str(self.path), **self._options())
        except (eccodes.GribInternalError, EOFError) as error:
            raise damaged(self.path, error) from error
        groups = {"/": Group({}, found[0].attrs if found else {})}
        for number, dataset in enumerate(found, 1):
            if "step" in dataset.coords:
                dataset.variables["step"].attrs["dtype"] = "timedelta64[ns]"
            level = next(iter(dataset.values())).attrs["GRIB_typeOfLevel"]
            attrs = dataset.attrs | {"coordinates": " ".join(dataset.coords)}
            groups[f"/{number}-{level}" if found[1:] else "/"] = Group(dataset.variables, attrs)
        return groups

    def _options(self, **more: Any) -> dict[str, Any]:
        """By default cfgrib skips damaged messages, and writes its index beside the file."""
        index = f"{scratch().name}/{tokenize(self.path, self.stamp.identity)}.{{short_hash}}.idx"
        backend = {"indexpath": index, "errors": "raise", **more}
        raw = {"decode_times": False, "decode_timedelta": False, "cache": False}
        return {"backend_kwargs": backend, **raw}

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        """With the step at which each sum or mean begins, which cfgrib leaves out."""
        import xarray

        found, attrs = super().coordinates(name), self.attributes(name)
        if attrs.get("GRIB_stepType") not in _OVER_PERIODS or "step" not in found:
            return found
        keys = ("paramId", "stepType", "typeOfLevel", "dataType")
        options = self._options(
            filter_by_keys={key: attrs[f"GRIB_{key}"] for key in keys if f"GRIB_{key}" in attrs},
            extra_coords={"startStep": "step"},
        )
        begins = xarray.open_dataset(str(self.path), engine="cfgrib", **options).startStep
        hours = Coordinate(found["step"].dims, begins.values, {"units": "hours"})
        if attrs["GRIB_stepUnits"] != 1 or begins.shape != found["step"].values.shape:
            return found
        return found | {
            f"step{START}": with_durations(hours),
            f"step{END}": found["step"]._replace(attrs={}),
        }
