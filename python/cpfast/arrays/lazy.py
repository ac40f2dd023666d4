"""Labelled arrays that stay where they are stored until a block of them is read."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.convert import on_host
from cpfast.arrays.devices import is_from
from cpfast.arrays.stamps import Stamp
from cpfast.labels.labels import Labels, is_data_array, is_hdf5, labels_of, taken
from cpfast.labels.matching import Match

Positions = range | NDArray[np.intp]
Reader = Callable[[Sequence[Positions], NDArray[Any] | None], NDArray[Any]]
"""Takes ascending, distinct positions for each stored axis, and flat memory that it may use."""


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A view of a stored array. Selecting, transposing and realigning it read nothing."""

    labels: Labels
    dtype: np.dtype[Any]
    reader: Reader
    axes: tuple[int | None, ...]
    """For each dimension its stored axis, or None for one of length 1 that is not stored."""
    positions: tuple[Positions, ...]
    """For each stored axis, what the view shows of it."""
    named: bool = True
    """If false, the array has no names of its own, and its axes go by position."""
    direct: bool = False
    """Whether the reader is known to use the memory that it is given."""
    edges: tuple[NDArray[np.intp], ...] | None = None
    """For each stored axis, where its chunks end. None if any part can be read by itself."""
    values: Any = None
    """The stored array, if dask can take it as it is: one of its own, or one in memory."""

    @classmethod
    def from_reader(cls, labels: Labels, dtype: Any, reader: Reader) -> "LazyArray":
        shape = labels.sizes.values()
        return cls(labels, np.dtype(dtype), reader, (*range(len(shape)),), (*map(range, shape),))

    @classmethod
    def from_values(cls, labels: Labels, values: NDArray[Any]) -> "LazyArray":
        plain = values.reshape([*labels.sizes.values()])
        reader = partial(read_in_slices, partial(_read_slices, plain))
        return replace(cls.from_reader(labels, values.dtype, reader), values=plain)

    @classmethod
    def of(cls, name: str, array: Any) -> "LazyArray":
        """See a DataArray, `Trajectories`, or anything with a shape that can be sliced, as one."""
        if isinstance(array, LazyArray):
            return array
        if is_file(array):
            return replace(array._as_lazy_array(), direct=True)
        if is_data_array(array):
            labels = labels_of(name, array)
            reader = _guarded(array, partial(_read_variable, array.variable))
            return cls.from_reader(labels, array.dtype, reader).stored_as(array)
        if not (hasattr(array, "shape") and hasattr(array, "__getitem__")):
            raise TypeError(
                f"{name} is a {type(array).__name__}. It must be an array that has a "
                "shape and can be sliced."
            )
        if isinstance(array, Tensor):
            array = array.detach().cpu()
            dtype = as_numpy(array.new_empty(0)).dtype
        else:
            dtype = np.dtype(np.float32) if str(array.dtype) == "bfloat16" else array.dtype
        labels = Labels({f"axis {axis}": int(size) for axis, size in enumerate(array.shape)}, {})
        reader = _guarded(array, partial(read_in_slices, partial(_read_slices, array)))
        lazy = cls.from_reader(labels, dtype, reader).stored_as(array)
        return replace(lazy, named=False, direct=is_hdf5(array))

    def stored_as(self, array: Any) -> "LazyArray":
        """With the chunks of the array that the reader reads."""
        chunks, values = getattr(array, "chunks", None), array
        if is_data_array(array):
            values = array.data if chunks or not is_lazy(array) else None
            if values is None and array.encoding.get("complevel") != 0:
                preferred = array.encoding.get("preferred_chunks")
                chunks = preferred and [preferred.get(*item) for item in array.sizes.items()]
        elif is_hdf5(array) and not array.compression:
            chunks = None
        held = isinstance(values, Tensor | np.ndarray) and not is_lazy(values)
        edges = None if not chunks or 0 in self.shape else (*map(_edges, chunks, self.shape),)
        return replace(self, edges=edges, values=values if held or is_dask(values) else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.labels.sizes.values())

    @property
    def is_plain(self) -> bool:
        """Whether its labels only number its axes."""
        return not (self.named or self.labels.of_file)

    @property
    def fills_buffer(self) -> bool:
        """Whether a block goes from a file to the buffer of `read` with no copy for realigning."""
        return self.direct and all(isinstance(along_axis, range) for along_axis in self.positions)

    @property
    def chunks(self) -> list[list[int]]:
        """For each dimension, the lengths of its runs that lie within one chunk."""
        starts = (np.flatnonzero(np.diff(x, prepend=-1, append=-1)) for x in self.chunk_numbers())
        return [np.diff(own).tolist() for own in starts]

    def chunk_numbers(self) -> list[NDArray[np.intp]]:
        """For each dimension, the chunk that each of its positions lies in."""
        return [
            np.zeros(size, np.intp)
            if axis is None or self.edges is None
            else self.edges[axis].searchsorted(np.array(self.positions[axis]), "right")
            for axis, size in zip(self.axes, self.shape, strict=True)
        ]

    def in_dask(self, chunks: Sequence[Any]) -> Any:
        """As a dask array with these chunks. It needs `values`."""
        import dask.array

        def read(positions: Sequence[Positions], _: object) -> Any:
            values = self.values
            for axis, own in enumerate(positions):  # dask takes one list of positions at a time.
                values = values[(*[slice(None)] * axis, as_key(own))]
            return values

        if is_dask(self.values):
            lazy: Any = replace(self, reader=read).read()
            return lazy.rechunk(tuple(chunks), method="tasks")
        return dask.array.from_array(self.read(), tuple(chunks), name=False)

    def select(self, chosen: Mapping[str, slice | NDArray[np.intp]]) -> "LazyArray":
        """Some positions along some dimensions, in any order."""
        positions, moves = list(self.positions), {}
        for dim, part in chosen.items():
            moves[dim] = np.arange(self.labels.sizes[dim])[part]
            if (axis := self.axes[self.labels.dims.index(dim)]) is not None:
                shown = positions[axis]
                positions[axis] = shown[part] if isinstance(part, slice) else np.array(shown)[part]
        return replace(self, labels=self.labels.moved(moves), positions=tuple(positions))

    def transposed(self, dims: Sequence[str]) -> "LazyArray":
        """These dimensions in this order. Any that is left out must have length 1."""
        axes = dict(zip(self.labels.dims, self.axes, strict=True))
        return replace(self, labels=self.labels.only(dims), axes=tuple(axes[dim] for dim in dims))

    def placed(self, found: Match, target: Labels) -> "LazyArray":
        """Apply a match with `target`. The coordinates stay this array's own."""
        moved = self.select(found.moves).transposed([*found.names])
        own = moved.labels.renamed(found.names)
        axes = dict(zip(own.dims, moved.axes, strict=True))
        sizes = {dim: own.sizes.get(dim, 1) for dim in target.dims}
        labels = replace(target, sizes=sizes, coords=own.coords, stated=own.stated)
        return replace(moved, labels=labels, axes=tuple(map(axes.get, target.dims)))

    def loaded(self) -> "LazyArray":
        """With a copy of its values in memory."""
        return replace(LazyArray.from_values(self.labels, self.read().copy()), named=self.named)

    def read(self, block: Sequence[slice] = (), buffer: NDArray[Any] | None = None) -> NDArray[Any]:
        """Read a slice of each of the first dimensions, and the whole of the others.

        The result may be a view of the source, or of `buffer`, which is flat memory of this dtype
        and at least the block's size. A realigned block costs one more copy of itself.
        """
        wanted = list(self.positions)
        for axis, part in zip(self.axes, block, strict=False):
            if axis is not None:
                wanted[axis] = wanted[axis][part]
        stored, back = ascending(wanted)
        values = self.reader(stored, buffer)
        shown = [axis for axis in self.axes if axis is not None]
        order = [*shown, *(axis for axis in range(len(wanted)) if axis not in shown)]
        moves = {i: back[axis] for i, axis in enumerate(order) if axis in back}
        shape = [1 if axis is None else len(wanted[axis]) for axis in self.axes]
        return taken(values.transpose(order), moves).reshape(shape)


def is_file(array: object) -> bool:
    """Whether it is `Trajectories`, which have labels but give plain arrays."""
    return hasattr(type(array), "_as_lazy_array")


def is_dask(array: Any) -> bool:
    return is_from("dask.array", "Array", array)


def is_lazy(array: object) -> bool:
    """Whether an array's values are still in a file, or still to be computed."""
    if is_data_array(array):
        return not array.variable._in_memory  # type: ignore[attr-defined]
    sliceable = hasattr(array, "shape") and hasattr(array, "__getitem__")
    in_memory = isinstance(array, Tensor | np.ndarray | np.generic) or hasattr(array, "iloc")
    return isinstance(array, LazyArray | np.memmap) or (sliceable and not in_memory)


def is_on_disk(array: object) -> bool:
    """As `is_lazy`, for those that no other library holds in its own memory."""
    return is_lazy(array) and not hasattr(array, "__dlpack__")


def read_in_slices(
    read: Callable[[tuple[slice, ...], NDArray[Any] | None], NDArray[Any]],
    positions: Sequence[Positions],
    buffer: NDArray[Any] | None,
) -> NDArray[Any]:
    """A `Reader` for a source that takes only slices. A flip needs one, and a roll at most two."""
    pieces = [_pieces(along_axis) for along_axis in positions]
    out = None
    for chosen in itertools.product(*pieces):
        key = tuple(stored for _, stored, _ in chosen)
        picks = {axis: pick for axis, (_, _, pick) in enumerate(chosen) if pick is not None}
        if not picks and all(len(along_axis) == 1 for along_axis in pieces):
            return read(key, buffer)
        values = taken(read(key, None), picks)
        if out is None:
            out = np.empty([*map(len, positions)], values.dtype)
        out = out.astype(np.result_type(out, values), copy=False)
        out[tuple(slot for slot, _, _ in chosen)] = values
    assert out is not None
    return out


def as_key(positions: Positions) -> Any:
    """Ascending positions as an index, and as a slice if they are a range."""
    if isinstance(positions, range):
        return slice(positions.start, positions.stop, positions.step)
    return positions


def ascending(wanted: Sequence[Positions]) -> tuple[list[Positions], dict[int, NDArray[np.intp]]]:
    """What to read along each axis, and where that differs, how to take `wanted` from it."""
    stored, moves = list(wanted), {}
    for axis, along_axis in enumerate(wanted):
        if not len(along_axis):
            stored[axis] = range(0)
        elif not isinstance(along_axis, range) or along_axis.step < 0:
            distinct, back = np.unique(np.array(along_axis), return_inverse=True)
            span = range(distinct[0], distinct[-1] + 1)
            stored[axis] = span if len(span) == len(distinct) else distinct
            if not np.array_equal(distinct, along_axis):
                moves[axis] = back
    return stored, moves


def _edges(chunks: int | Sequence[int], size: int) -> NDArray[np.intp]:
    """From the length of every chunk, or of each."""
    return np.cumsum(chunks if np.iterable(chunks) else [chunks] * math.ceil(size / chunks))


def _guarded(array: Any, reader: Reader) -> Reader:
    """Refuse a change to the file behind an array, unless this program has it open for writing."""
    name = None
    if is_data_array(array) and is_lazy(array):
        name = array.encoding.get("source")
    elif is_hdf5(array) and array.file.mode == "r":
        name = array.file.filename
    elif isinstance(array, np.memmap) and array.mode in ("r", "c"):
        name = array.filename
    if not name or not Path(name).is_file():
        return reader
    return partial(_read_unchanged, Stamp.of(Path(name).absolute()), reader)


def _read_unchanged(stamp: Stamp, reader: Reader, *arguments: Any) -> NDArray[Any]:
    with stamp.unchanged():
        return reader(*arguments)


def _pieces(positions: Positions) -> list[tuple[slice, slice, NDArray[np.intp] | None]]:
    """For each read: its place in the result, its slice of the source, and what to keep of it."""
    if isinstance(positions, range):
        return [(slice(None), as_key(positions), None)]
    first, last = int(positions[0]), int(positions[-1])
    if last - first < 2 * len(positions):  # Reading over small gaps is cheaper than many reads.
        return [(slice(None), slice(first, last + 1), positions - first)]
    ends = [0, *(np.flatnonzero(np.diff(positions) > 1) + 1), len(positions)]
    return [
        (slice(start, stop), slice(int(positions[start]), int(positions[stop - 1]) + 1), None)
        for start, stop in itertools.pairwise(ends)
    ]


def _read_slices(array: Any, key: tuple[slice, ...], buffer: NDArray[Any] | None) -> NDArray[Any]:
    if buffer is None or not is_hdf5(array):
        return as_numpy(array[key])
    shape = [len(range(size)[cut]) for size, cut in zip(array.shape, key, strict=True)]
    out = buffer[: math.prod(shape)].reshape(shape)
    array.read_direct(out, key)
    return out


def _read_variable(variable: Any, positions: Sequence[Positions], _: object) -> NDArray[Any]:
    return variable[tuple(map(as_key, positions))].values


def as_numpy(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor) and values.is_floating_point() and values.itemsize < 4:
        values = values.float()  # NumPy has no bfloat16.
    if np.ma.is_masked(values):
        return values.astype(np.result_type(np.float32, values.dtype)).filled(np.nan)
    return np.asarray(on_host(values))
