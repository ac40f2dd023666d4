"""A lazy array of trajectories."""

import itertools
import math
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from cpfast.arrays.lazy import LazyArray, ascending, read_in_slices
from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import DataError, reading
from cpfast.data.indexing import Runs, parse_index
from cpfast.data.labelling import labels_of_part
from cpfast.data.limits import check_memory
from cpfast.data.parts import Box, Part, overlap
from cpfast.data.sources import open_source
from cpfast.data.sources.base import LIBRARY_LOCK, Source
from cpfast.labels.labels import Labels, taken
from cpfast.storage.text import printable


class Trajectories(Dataset[Tensor]):
    """Samples [n, time, channel, *space] that stay on disk until they are indexed.

    Made by `open_trajectories`. Indexing works as on a tensor, along any axis, and reads only what
    is asked for into a new CPU tensor. An index may have a list or a boolean mask on one axis. It
    is a `Dataset`. Threads may share it, and so may forked or spawned workers.

    Attributes:
        path: The file or folder.
        shape: `(n, time, channel, *space)`.
        axes: The names of those axes: "sample", "time", "channel", then those of space.
        channels: The name of each channel.
        dtype: float64 where float32 would round the stored values, and float32 otherwise.
        metadata: The format, the layout, whether the problem is steady, and any settings.

    Examples:
        >>> np.save("runs.npy", np.zeros((5, 20, 32)))
        >>> with cpfast.open_trajectories("runs.npy", axes="sample,time,x") as data:
        ...     data[[4, 2], :10].shape
        torch.Size([2, 10, 1, 32])
    """

    def __init__(
        self,
        path: Path,
        parts: Sequence[Part],
        metadata: dict[str, Any],
        labels: Labels | str | None,
    ) -> None:
        # Text says why there are no labels, and None that they are yet to be read.
        self._labels = labels
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        stored = {block.dtype for part in parts for block in part.blocks}
        self._dtype = np.result_type(np.float32, *stored)
        self._files, self._closed = OpenFiles(), False
        self.path = path
        self.shape = (self._starts[-1], *parts[0].shape[1:])
        self.axes = parts[0].axes
        self.channels = parts[0].channels
        self.dtype = torch.float64 if self._dtype == np.float64 else torch.float32
        self.metadata = metadata

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: object) -> Tensor:
        return self._read(index, None)

    def _as_lazy_array(self) -> LazyArray:
        """With the labels of the files, for matching with other arrays."""
        if self._labels is None:
            with self._source(self._parts[0]) as source:
                self._labels = labels_of_part(source, self._parts[0])
        if isinstance(self._labels, str):
            raise DataError(self._labels)
        lazy = LazyArray.from_reader(
            self._labels, self._dtype, partial(read_in_slices, self._block)
        )
        named = any(block.dimensions for block in self._parts[0].blocks)
        return replace(lazy, named=named, edges=self._chunk_edges())

    def _chunk_edges(self) -> tuple[NDArray[np.intp], ...] | None:
        """The first variable's chunks stand for those of all."""
        block = self._parts[0].blocks[0]
        with self._source(self._parts[0]) as source:
            if (chunks := source.chunks(block.name)) is None:
                return None
        steps = dict(zip(block.axes, chunks, strict=False))
        spans = [[*itertools.pairwise(self._starts)], *([(0, size)] for size in self.shape[1:])]
        return tuple(
            np.append([i for span in own for i in range(*span, steps.get(axis, 1))], size)[1:]
            for axis, own, size in zip(self.axes, spans, self.shape, strict=True)
        )

    def _block(self, index: tuple[slice, ...], buffer: NDArray[Any] | None) -> NDArray[Any]:
        return self._read(index, None if buffer is None else torch.from_numpy(buffer)).numpy()

    def _read(self, index: object, buffer: Tensor | None) -> Tensor:
        """Read into the start of `buffer`, a flat CPU tensor of this dtype, or into new memory."""
        runs, dropped = parse_index(index, self.shape, self.axes)
        shape = [sum(map(len, axis)) for axis in runs]
        size = math.prod(shape) * self._dtype.itemsize
        check_memory(f"Reading {shape} from {self.path}", size, "Read a smaller slice at a time.")
        if buffer is None:
            out = np.empty(shape, self._dtype)
        else:
            out = buffer.numpy()[: math.prod(shape)].reshape(shape)
        if out.size:
            for pieces in itertools.product(*map(_placed, runs)):
                slots, box = zip(*pieces, strict=True)
                self._fill(box, out[slots])
        return torch.from_numpy(out.squeeze(dropped))

    def _fill(self, box: Box, out: NDArray[Any]) -> None:
        first, last = (bisect_right(self._starts, box[0][end]) - 1 for end in (0, -1))
        for i in range(first, last + 1):
            slots, samples = overlap(box[0], range(self._starts[i], self._starts[i + 1]))
            if samples:
                self._fill_from(self._parts[i], (samples, *box[1:]), out[slots])

    def _fill_from(self, part: Part, box: Box, out: NDArray[Any]) -> None:
        if part.order is None:
            self._fill_as_stored(part, box, out)
            return

        def read(index: tuple[slice, ...], _: object) -> NDArray[Any]:
            stored = [range(size)[cut] for size, cut in zip(part.shape, index, strict=True)]
            return self._fill_as_stored(part, stored, np.empty([*map(len, stored)], out.dtype))

        wanted = [box[part.order.index(axis)] for axis in range(len(box))]
        positions, back = ascending(
            [part.moves[i][span] if i in part.moves else span for i, span in enumerate(wanted)]
        )
        out[...] = taken(read_in_slices(read, positions, None), back).transpose(part.order)

    def _fill_as_stored(self, part: Part, box: Box, out: NDArray[Any]) -> NDArray[Any]:
        with self._source(part) as source:
            for block in part.blocks:
                block.fill(source, part.axes, box, out)
        return out

    @contextmanager
    def _source(self, part: Part) -> Iterator[Source]:
        with self._files.in_use() as sources:
            if self._closed:
                raise ValueError(f"Trajectories: {self.path} is closed. Open it again to read it.")
            source = sources.get(part.stamp)
            with (
                LIBRARY_LOCK if source.needs_lock else nullcontext(),
                reading(part.path, part.stamp),
            ):
                yield source

    def close(self) -> None:
        """Release the files, once any read under way has ended. Tensors already read stay valid."""
        with self._files.in_use() as sources:
            self._closed = True
            sources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.axes, self.shape, strict=True))
        return f"Trajectories({str(self.path)!r}, {printable(axes)}, {self.dtype})"


class OpenFiles:
    """The open files of each process: a forked worker must share no file position and no lock."""

    def __init__(self) -> None:
        self._of_process: dict[int, _Sources] = {}

    @contextmanager
    def in_use(self) -> Iterator["_Sources"]:
        process = os.getpid()
        sources = self._of_process.setdefault(process, _Sources())
        with sources.lock:
            if len(self._of_process) > 1:
                with LIBRARY_LOCK:  # Dropping the parent's files closes them.
                    self._of_process = {process: sources}
            yield sources

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # A spawned worker opens the files for itself.


class _Sources:
    """The files that were read last: a folder may hold more than a process can keep open."""

    _MOST = 8

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._sources: dict[Stamp, Source] = {}

    def get(self, stamp: Stamp) -> Source:
        source = self._sources.pop(stamp, None) or open_source(stamp.path, stamp)
        self._sources[stamp] = source
        if len(self._sources) > self._MOST:
            with LIBRARY_LOCK:
                self._sources.pop(next(iter(self._sources))).close()
        return source

    def close(self) -> None:
        with LIBRARY_LOCK:
            while self._sources:
                self._sources.popitem()[1].close()


def _placed(runs: Runs) -> list[tuple[slice, range]]:
    """Pair each run with its place in the result."""
    ends = itertools.accumulate(map(len, runs))
    return [(slice(end - len(run), end), run) for run, end in zip(runs, ends, strict=True)]
