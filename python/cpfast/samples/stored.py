"""Aligned arrays that stay where they are stored until a batch of them is read."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from cpfast.arrays.devices import ValueChecks
from cpfast.arrays.lazy import LazyArray, as_numpy, is_dask
from cpfast.labels.labels import Labels
from cpfast.samples.aligning import STACK
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.chunks import Cuts, decoded_once, runs
from cpfast.samples.grids import grid_batch

Tile = tuple[slice, ...]
"""A box of the field."""
Piece = tuple[Tile, slice, Batch]

_NO_LABELS = Labels({}, {})


@dataclass(frozen=True, eq=False)
class Stored:
    """Arrays [n, *field] in one order, keyed as a batch's are."""

    arrays: dict[str, LazyArray]
    """Those that are read with the samples. Any but the first may have length 1 along an axis."""
    shared: dict[str, Any]
    """Those that all samples share, already read: numbers, and arrays with the field's axes."""
    by_sample: dict[str, Any]
    names: Mapping[str, str]
    meshes: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.arrays.values())).shape

    @property
    def leader(self) -> LazyArray:
        """The array whose chunks are followed."""
        whole = [x for x in self.arrays.values() if x.shape[: len(self.shape)] == self.shape]
        return next((array for array in whole if array.edges is not None), whole[0])

    @property
    def chunks(self) -> list[list[int]]:
        return self.leader.chunks[: len(self.shape)]

    @property
    def suits_dask(self) -> bool:
        """Whether dask backs an array, and can take all the others."""
        values = [array.values for array in self.arrays.values()]
        return any(map(is_dask, values)) and all(own is not None for own in values)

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
        return self.batch({key: x.read() for key, x in self.arrays.items()}, (), slice(None))

    def unread(self) -> "Stored":
        """All that `batch` needs, without the arrays' values."""
        arrays = {
            key: replace(
                LazyArray.from_values(_NO_LABELS, np.zeros(())), labels=x.labels, axes=x.axes
            )
            for key, x in self.arrays.items()
        }
        return replace(self, arrays=arrays)

    @contextmanager
    def ready_for(self, rows: int, field: Cuts = (), passes: int = 1) -> Iterator["Stored"]:
        """For so many passes of `batches` over these tiles, at few reads of each chunk."""
        cuts = [runs(self.chunks[0], rows), *(field or [[slice(0, n)] for n in self.shape[1:]])]
        with decoded_once(self.arrays, cuts, passes) as arrays:
            yield replace(self, arrays=arrays)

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

        jobs = [*itertools.product(tiles, runs(self.chunks[0], rows))]
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, 0)
            for job, (tile, span) in enumerate(jobs):
                values = ahead.result()
                if job + 1 < len(jobs):
                    ahead = reader.submit(read, job + 1)
                batch = self.batch(values, tile, span)
                if progress is not None:
                    progress(batch.shape.numel())
                yield tile, span, batch
                del values, batch

    def batch(self, blocks: Mapping[str, Any], tile: Tile, span: slice) -> Batch:
        """From each array's block at this place."""
        values: dict[str, Any] = {key: as_numpy(block) for key, block in blocks.items()}
        if "history" in values and STACK in (history := self.arrays["history"]).labels.sizes:
            frames = np.moveaxis(values["history"], -1, 1)
            lacks_lead = len(history.axes) > 2 and history.axes[1] is None
            values["history"] = frames[:, :, 0] if lacks_lead else frames
        for key, shared in self.shared.items():
            values[key] = shared if np.isscalar(shared) else shared[within(tile, shared.shape)]
        checks = ValueChecks()
        batch = grid_batch(values, self.names, checks)
        return replace(batch, **{key: rows[span] for key, rows in self.by_sample.items()})


def _buffer(entries: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """PyTorch aligns it for the kernels."""
    return (
        torch.empty(entries * dtype.itemsize, dtype=torch.uint8, device="cpu").numpy().view(dtype)
    )


def within(block: Tile, shape: Sequence[int]) -> Tile:
    """The block's part of an array that broadcasts."""
    return tuple(cut if size > 1 else slice(None) for cut, size in zip(block, shape, strict=False))


def _read_into(array: LazyArray, block: Tile, buffer: NDArray[Any]) -> NDArray[Any]:
    values = array.read(within(block, array.shape), buffer)
    if values.dtype != buffer.dtype or np.may_share_memory(values, buffer):
        return values
    # So that a memory map is read on this thread, and no copy outlives the read.
    out = buffer[: values.size].reshape(values.shape)
    out[...] = values
    return out
