"""One file argument as a lazy array [sample, time, channel, *space]."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.conformal.tiles import Tile
from cpfast.data import Trajectories
from cpfast.data.axes import SAMPLE, TIME, with_roles
from cpfast.data.choice import shortened
from cpfast.data.errors import reading
from cpfast.data.limits import check_memory
from cpfast.data.sources import open_source
from cpfast.kernels.arrays import as_tensor


def split_argument(argument: str) -> tuple[Path, str | None]:
    """FILE or FILE:VARIABLE. A file whose own name has the colon comes first."""
    file, colon, variable = argument.rpartition(":")
    if colon and not Path(argument).exists() and Path(file).exists():
        return Path(file), variable
    return Path(argument), None


class View:
    """Some samples and frames of trajectories, with the space axes in a chosen order."""

    def __init__(self, data: Trajectories, samples: slice | None, frames: slice | None) -> None:
        self.data = data
        self.samples = range(data.shape[0])[samples or slice(None)]
        self.frames = range(data.shape[1])[frames or slice(None)]
        self.order = list(range(len(data.shape)))
        self.counts = len(self.samples), len(self.frames)
        if 0 in self.counts:
            raise ValueError(
                f"{data.path} has {data.shape[0]} samples of {data.shape[1]} frames, and the "
                "chosen ranges leave none."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.counts, *(self.data.shape[axis] for axis in self.order[2:]))

    def follow(self, other: "View") -> None:
        """Order space axes as `other` does if they have its names, and check the grid."""
        ours, theirs = self.data, other.data
        if sorted(ours.axes) == sorted(theirs.axes):
            self.order = [ours.axes.index(name) for name in theirs.axes]
        if ours.channels != theirs.channels and sorted(ours.channels) == sorted(theirs.channels):
            raise ValueError(
                f"{theirs.path} has channels {shortened(theirs.channels)}, but {ours.path} has "
                f"{shortened(ours.channels)}. Name them in one order with --variable."
            )
        for name in set(ours.axes[3:]) & set(theirs.axes[3:]):
            first, second = coordinate(ours, name), coordinate(theirs, name)
            if first and second and len(first) == len(second) and not _close(first, second):
                raise ValueError(
                    f"{name} runs from {second[0]} to {second[-1]} in {theirs.path}, but has other "
                    f"values, from {first[0]} to {first[-1]}, in {ours.path}. Put them on one grid."
                )

    def read(self, rows: slice, tile: Tile, buffer: Tensor) -> Tensor:
        return self._read(
            _as_slice(self.samples[rows]), _as_slice(self.frames[tile[0]]), tile, buffer
        )

    def _read(self, samples: Any, frames: Any, tile: Tile, buffer: Tensor | None) -> Tensor:
        wanted = (samples, frames, *tile[1:])
        stored = tuple(wanted[self.order.index(axis)] for axis in range(len(wanted)))
        return self.data._read(stored, buffer).permute(self.order)


class Record(View):
    """One long record, shown at the times that forecasts are valid for, and NaN outside it."""

    def __init__(self, data: Trajectories, pred: View, climatology: tuple[str, str] | None) -> None:
        super().__init__(data, None, None)
        if data.shape[0] != 1:
            raise ValueError(
                f"--valid-time needs one record [time, *space], but {data.path} has "
                f"{data.shape[0]} samples."
            )
        inits, leads = _times(pred.data, SAMPLE), _times(pred.data, TIME)
        times = _times(data, TIME)
        try:
            valid = inits.values[pred.samples, None] + leads.values[pred.frames]
            self._places = times.get_indexer(valid.ravel()).reshape(valid.shape)
            base = range(len(times))[times.slice_indexer(*_labels(times, climatology or ()))]
        except (TypeError, KeyError, ValueError) as error:
            raise ValueError(
                f"cannot look {inits.name} + {leads.name} or --climatology up in {times.name} of "
                f"{data.path}: {error}. They must be dates and durations, or numbers in one unit."
            ) from error
        span = f"{data.path}, which runs from {times[0]} to {times[-1]}"
        if (self._places < 0).all() or not base:
            what = f"no {inits.name} + {leads.name}" if base else "no time of --climatology"
            raise ValueError(f"{what} is among the times of {span}.")
        if outside := int((self._places < 0).sum()):
            warnings.warn(
                f"{outside} of {valid.size} truths are missing from {span}.", stacklevel=1
            )
        self._base = base if climatology else range(0)
        if np.isin(self._places, self._base).any():
            warnings.warn(
                "--climatology overlaps the forecasts' times, so it is fitted on the samples "
                "themselves, and the guarantee is only approximate.",
                stacklevel=1,
            )
        self._mean: tuple[Tile, Tensor] | None = None
        self.counts = self._places.shape

    def read(self, rows: slice, tile: Tile, buffer: Tensor) -> Tensor:
        places = self._places[rows, tile[0]]
        distinct, back = np.unique(places.clip(0), return_inverse=True)
        frames = self._read(slice(1), distinct, tile, None)[0]
        if self._base:
            frames -= self._climatology(tile)
        truth = frames[torch.from_numpy(back.reshape(places.shape))]
        truth[torch.from_numpy(places < 0)] = torch.nan
        return truth

    def _climatology(self, tile: Tile) -> Tensor:
        if self._mean is None or self._mean[0] != tile[1:]:
            total = count = torch.zeros(())
            for time in self._base:
                frame = self._read(slice(1), [time], tile, None)[0].double()
                total, count = total + frame.nansum(0), count + ~frame[0].isnan()
            self._mean = tile[1:], total / count
        return self._mean[1]


def read_whole(argument: str, option: str, like: View) -> Tensor:
    """An array without a sample axis, such as a mask. Named axes are placed as in `like`."""
    path, name = split_argument(argument)
    with closing(open_source(path)) as source:
        with reading(path):
            found = source.variables()
        chosen = [key for key in found if name in (None, key, key.rpartition("/")[2])]
        if name is None:
            chosen = [key for key in chosen if not found[key].is_coordinate]
        if len(chosen) != 1:
            raise ValueError(
                f"{option}: {path} holds {shortened(map(repr, found))}. Name one, as in "
                f"{path}:VARIABLE."
            )
        variable = found[chosen[0]]
        if len(variable.shape) >= len(like.shape):
            raise ValueError(
                f"{option}: {argument} has shape {variable.shape}. It must broadcast to the "
                f"field, {like.shape[1:]}, with no sample axis."
            )
        check_memory(
            argument, 8 * int(np.prod(variable.shape, dtype=object)), "Is it the right one?"
        )
        with reading(path):
            source.check(chosen[0])
            values = source.read(chosen[0], tuple(slice(0, size) for size in variable.shape))
        tensor = as_tensor(np.array(values), argument, option)
    names, axes = with_roles(variable.dimensions or ()), like.data.axes[1:]
    if not names or not set(names) <= set(axes):
        return tensor
    sizes = dict(zip(names, tensor.shape, strict=True))
    order = [names.index(axis) for axis in axes if axis in names]
    return tensor.permute(order).reshape([sizes.get(axis, 1) for axis in axes])


def coordinate(data: Trajectories, dimension: str) -> list[Any] | None:
    path = data._parts[0].path
    with closing(open_source(path)) as source, reading(path):
        return source.labels(dimension)


def _close(first: list[Any], second: list[Any]) -> bool:
    ours, theirs = np.asarray(first), np.asarray(second)
    if ours.dtype.kind not in "if" or theirs.dtype.kind not in "if":
        return first == second
    # One file may hold the grid in float32.
    return np.allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(ours).max())


def _times(data: Trajectories, role: str) -> Any:
    """The decoded coordinate of the sample or time axis, as a pandas index."""
    if data.metadata.get("format") in ("netcdf", "zarr") and len(data._parts) == 1:
        import xarray

        engine = "zarr" if data.metadata["format"] == "zarr" else None
        part = data._parts[0]
        with xarray.open_dataset(part.path, engine=engine, decode_timedelta=True) as file:
            block = part.blocks[0]
            name = dict(zip(block.axes, file[block.name].dims, strict=True)).get(role)
            if name in file.indexes and file.indexes[name].is_unique:
                return file.indexes[name]
    raise ValueError(
        f"--valid-time needs one netCDF or zarr file with a coordinate of distinct values along "
        f"its {role} axis, and {data.path} is not that."
    )


def _labels(times: Any, texts: tuple[str, ...]) -> list[Any]:
    return [float(text) if times.dtype.kind in "iuf" else text for text in texts]


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
