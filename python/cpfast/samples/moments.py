"""The centre and the scale of an ensemble, worked out a piece at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.convert import as_tensor
from cpfast.arrays.lazy import LazyArray, Positions, as_key, is_dask
from cpfast.kernels import Moments
from cpfast.kernels.inputs import compute_dtype
from cpfast.labels.labels import Labels
from cpfast.samples.absent import pass_over_absent
from cpfast.samples.chunks import chunk_cuts

_Box = tuple[slice, ...]

# The members' values in a piece. A piece whose members lie apart is copied, within the cache.
_CPU_VALUES, _GPU_VALUES = 2**20, 2**26


def centre_and_scale(members: Tensor) -> tuple[Tensor, Tensor]:
    """For members [m, *shape]. Each entry's depend on its own members alone."""
    most = _CPU_VALUES if members.is_cpu else _GPU_VALUES
    return _in_pieces(members.__getitem__, members.shape, most)


def lazy_centre_and_scale(members: LazyArray, dim: str) -> tuple[LazyArray, LazyArray]:
    """The same for stored members, which are read once for a block of both."""
    labels = members.labels.only([name for name in members.labels.dims if name != dim])
    bare = replace(members, labels=Labels(members.labels.sizes, {}))
    reader = _Reader(bare := bare.transposed([dim, *labels.dims]))
    dtype = "f8" if compute_dtype([_as_tensor(members.dtype.type(0))]).itemsize == 8 else "f4"
    centre, scale = (
        replace(LazyArray.from_reader(labels, dtype, partial(reader.read, i)), named=members.named)
        for i in range(2)
    )
    if members.edges is not None:
        edges = tuple(map(np.cumsum, bare.chunks[1:]))
        centre, scale = replace(centre, edges=edges), replace(scale, edges=edges)
    if is_dask(members.values):
        stack = bare.in_dask([-1, *map(tuple, bare.chunks[1:])])
        both = stack.map_blocks(
            _of_block, chunks=(2, *stack.chunks[1:]), meta=stack._meta.astype(dtype)
        )
        centre, scale = replace(centre, values=both[0]), replace(scale, values=both[1])
    return centre, scale


def _of_block(members: NDArray[Any]) -> NDArray[Any]:
    return torch.stack(centre_and_scale(_as_tensor(members))).numpy()


class _Reader:
    """It keeps the scale of the last block whose centre was read. One call has it to itself."""

    def __init__(self, members: LazyArray) -> None:
        self._members = members
        self._waiting: dict[tuple[object, ...], NDArray[Any]] = {}

    def read(self, which: int, positions: Sequence[Positions], _: object) -> NDArray[Any]:
        key = tuple(
            along_axis if isinstance(along_axis, range) else along_axis.tobytes()
            for along_axis in positions
        )
        if which and key in self._waiting:
            return self._waiting.pop(key)
        dims = self._members.labels.dims[1:]
        block = self._members.select(dict(zip(dims, map(as_key, positions), strict=True)))
        most = max(_CPU_VALUES, math.prod(block.shape[1:]) // 2)
        if block.edges is None:
            found = _in_pieces(lambda piece: _as_tensor(block.read(piece)), block.shape, most)
        else:
            found = _by_chunk(block, most)
        self._waiting = {} if which else {key: found[1].numpy()}
        return found[which].numpy()


def _by_chunk(members: LazyArray, most: int) -> tuple[Tensor, Tensor]:
    results: list[Tensor] = []
    for box in itertools.product(*chunk_cuts(members, most, whole=[0])):
        found = centre_and_scale(_as_tensor(members.read(box)))
        results = results or [part.new_empty(members.shape[1:]) for part in found]
        results[0][box[1:]], results[1][box[1:]] = found
    return results[0], results[1]


def _as_tensor(values: object) -> Tensor:
    return as_tensor(values, "array")


def _in_pieces(
    read: Callable[[_Box], Tensor], shape: Sequence[int], most: int
) -> tuple[Tensor, Tensor]:
    count, *entries = shape
    results: list[Tensor] = []
    for piece in _pieces(entries, max(1, most // count)):
        moments = Moments()
        moments.update(members := read((slice(None), *piece)))
        mean, std = moments.mean, moments.std
        pass_over_absent(members, mean, std)
        # Members that differ only by rounding coincide.
        std.masked_fill_(std <= torch.finfo(std.dtype).eps * mean.abs(), 0.0)
        results = results or [mean.new_empty(entries), std.new_empty(entries)]
        results[0][piece], results[1][piece] = mean, std
    return results[0], results[1]


def _pieces(shape: Sequence[int], most: int) -> Iterator[_Box]:
    """Boxes of at most this many entries, which are whole along the last axes."""
    cuts = []
    for size in reversed(shape):
        cuts.append([slice(start, start + most) for start in range(0, size, most)])
        most = max(1, most // size)
    return itertools.product(*reversed(cuts))
