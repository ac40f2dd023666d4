"""Aligned arrays that stay where they are stored until a batch of them is read."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpfast.arrays.devices import ValueChecks
from cpfast.arrays.lazy import LazyArray
from cpfast.samples.aligning import STACK
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.grids import grid_batch

Tile = tuple[slice, ...]
"""A box of the field."""
Piece = tuple[Tile, slice, Batch]


@dataclass(frozen=True, eq=False)
class Stored:
    """Arrays [n, *field] in one order, keyed as a batch's are."""

    arrays: dict[str, LazyArray]
    """Those that are read with the samples. Any but the first may have length 1 along an axis."""
    shared: dict[str, Any]
    """Those that all samples share, already read: numbers, and arrays with the field's axes."""
    by_sample: dict[str, Any]
    names: Mapping[str, str]

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.arrays.values())).shape

    @property
    def dtype(self) -> torch.dtype:
        """The type that scores are computed in."""
        operands = [x for k, x in self.arrays.items() if k in ("pred", "upper", "truth", "scale")]
        shared = [x for k, x in self.shared.items() if k == "scale" and not np.isscalar(x)]
        wide = np.result_type(np.float32, *(x.dtype for x in (*operands, *shared))).itemsize == 8
        return torch.float64 if wide else torch.float32

    @property
    def entry_bytes(self) -> int:
        """What one sample of one cell takes, in all the arrays."""
        cells = math.prod(self.shape[1:])
        return sum(
            np.result_type(np.float32, array.dtype).itemsize
            * math.ceil(math.prod(array.shape[1:]) / cells)
            for array in self.arrays.values()
        )

    @property
    def copy_bytes(self) -> int:
        """What reading takes for each entry, beside the buffers: arrays are read one at a time."""
        direct = all(array.fills_buffer for array in self.arrays.values())
        return 0 if direct else 3 * self.dtype.itemsize

    def rows(self, rows: Rows) -> "Stored":
        chosen = rows if isinstance(rows, slice) else rows.cpu().numpy()
        arrays = {k: x.select({x.labels.dims[0]: chosen}) for k, x in self.arrays.items()}
        return replace(
            self, arrays=arrays, by_sample={k: x[rows] for k, x in self.by_sample.items()}
        )

    def whole(self) -> Batch:
        return self._batch(
            {key: array.read() for key, array in self.arrays.items()}, (), slice(None)
        )

    def batches(
        self, rows: int, tiles: Sequence[Tile], progress: Callable[[int], object] | None
    ) -> Generator[Piece]:
        """All samples of each tile in turn. One batch is read while the last is worked on.

        A batch's memory is reused once the next is taken. Close the iterator before the files.
        """
        entries = rows * max(math.prod(cut.stop - cut.start for cut in tile) for tile in tiles)
        buffered = {key: array for key, array in self.arrays.items() if key != "history"}
        sizes = {k: entries * math.prod(x.shape[len(self.shape) :]) for k, x in buffered.items()}
        buffers = [{k: _buffer(sizes[k], x.dtype) for k, x in buffered.items()} for _ in range(2)]

        def read(job: int) -> dict[str, Any]:
            tile, span = jobs[job]
            values = {
                k: _read_into(x, (span, *tile), buffers[job % 2][k]) for k, x in buffered.items()
            }
            return values | {k: x.read([span]) for k, x in self.arrays.items() if k not in values}

        count = self.shape[0]
        jobs = [
            (tile, slice(i, min(i + rows, count))) for tile in tiles for i in range(0, count, rows)
        ]
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, 0)
            for job, (tile, span) in enumerate(jobs):
                values = ahead.result()
                if job + 1 < len(jobs):
                    ahead = reader.submit(read, job + 1)
                batch = self._batch(values, tile, span)
                if progress is not None:
                    progress(batch.shape.numel())
                yield tile, span, batch
                del values, batch

    def _batch(self, values: dict[str, Any], tile: Tile, span: slice) -> Batch:
        if "history" in values and STACK in (history := self.arrays["history"]).labels.sizes:
            frames = np.moveaxis(values["history"], -1, 1)
            lacks_lead = len(history.axes) > 2 and history.axes[1] is None
            values["history"] = frames[:, :, 0] if lacks_lead else frames
        for key, shared in self.shared.items():
            values[key] = shared if np.isscalar(shared) else shared[_within(tile, shared.shape)]
        checks = ValueChecks()
        batch = grid_batch(values, self.names, checks)
        return replace(batch, **{key: rows[span] for key, rows in self.by_sample.items()})


def _buffer(entries: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """PyTorch aligns it for the kernels."""
    return (
        torch.empty(entries * dtype.itemsize, dtype=torch.uint8, device="cpu").numpy().view(dtype)
    )


def _within(block: Tile, shape: Sequence[int]) -> Tile:
    """The block's part of an array that broadcasts."""
    return tuple(cut if size > 1 else slice(None) for cut, size in zip(block, shape, strict=False))


def _read_into(array: LazyArray, block: Tile, buffer: NDArray[Any]) -> NDArray[Any]:
    values = array.read(_within(block, array.shape), buffer)
    if values.dtype != buffer.dtype or np.may_share_memory(values, buffer):
        return values
    # So that a memory map is read on this thread, and no copy outlives the read.
    out = buffer[: values.size].reshape(values.shape)
    out[...] = values
    return out
