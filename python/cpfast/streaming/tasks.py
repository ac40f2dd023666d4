"""Work on arrays that dask backs. Each task takes one batch, and only results leave the workers.

dask is imported only once a user has passed one of its arrays.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from uuid import uuid4

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.convert import as_raw_tensor
from cpfast.samples.batch import Batch
from cpfast.samples.chunks import Cuts, chunk_cuts, runs
from cpfast.samples.stored import Stored, Tile
from cpfast.streaming.distributed import Packet

Work = Callable[[Tile, slice, Batch], Any]
"""Takes a batch with its place. All that it refers to is sent to each worker, once."""
Merge = Callable[[Iterable[Packet]], Packet]
"""Takes packets in the order of their samples. It must not change them, as a task may run twice."""

_MERGED_AT_ONCE = 8


@dataclass(eq=False)
class Parcel:
    """A packet between tasks. dask can weigh NumPy's arrays, and sends them without a copy."""

    facts: dict[str, Any]
    arrays: dict[str, NDArray[Any]]

    @classmethod
    def of(cls, packet: Packet) -> "Parcel":
        return cls(packet.facts, {name: x.cpu().numpy() for name, x in packet.tensors.items()})

    def opened(self) -> Packet:
        return Packet(self.facts, {name: as_raw_tensor(x, name) for name, x in self.arrays.items()})

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def by_chunk(source: Stored) -> Cuts:
    """A task for each chunk, for work that takes each cell by itself."""
    return [*chunk_cuts(source.leader, 1)][: len(source.shape)]


def by_sample(source: Stored, rows: int) -> Cuts:
    """Tasks of up to so many whole samples."""
    return [runs(source.chunks[0], rows), *([slice(0, size)] for size in source.shape[1:])]


def mapped(source: Stored, cuts: Cuts, work: Work, count: int, dtype: torch.dtype) -> list[Any]:
    """`work` gives `count` tensors of each batch's shape. They come as dask arrays [n, *field]."""
    blocks = _blockwise(
        source, cuts, partial(_as_arrays, work, dtype), str(dtype).removeprefix("torch.")
    )
    return [blocks.map_blocks(_item, i, meta=blocks._meta) for i in range(count)]


def merged(source: Stored, cuts: Cuts, work: Work, merge: Merge) -> list[Any]:
    """For each tile, a delayed `Parcel`: the packets of its batches, merged in a tree."""
    import dask.array

    blocks = _blockwise(source, cuts, partial(_as_parcel, work), object)
    combine = partial(_combine, merge)
    tiles = dask.array.reduction(
        blocks, _unchanged, combine, axis=0, keepdims=True, dtype=object, name="cpfast-merge",
        split_every=_MERGED_AT_ONCE, concatenate=False, meta=blocks._meta,
    )  # fmt: skip
    return [*tiles.to_delayed().flat]


def total(source: Stored, cuts: Cuts, work: Work, merge: Merge) -> Packet:
    """The merge of all the batches' packets."""
    tiles = merged(source, cuts, work, merge)
    (found,) = computed(later(_combine, merge, tiles))
    return cast(Parcel, found).opened()


def added(packets: Iterable[Packet]) -> Packet:
    """A `Merge` that adds up the tensors of each name."""
    sums: dict[str, Tensor] = {}
    for packet in packets:
        sums |= {k: sums[k] + x if k in sums else x for k, x in packet.tensors.items()}
    return Packet({}, sums)


def later(function: Callable[..., Any], *arguments: Any) -> Any:
    """A task. Its arguments are other tasks, lists of them, or values."""
    from dask.base import is_dask_collection
    from dask.delayed import delayed

    given = (x if isinstance(x, list) or is_dask_collection(x) else _sent(x) for x in arguments)
    return delayed(function, pure=False)(*given)


def computed(*tasks: Any) -> tuple[Any, ...]:
    from dask.base import compute

    return compute(*tasks, optimize_graph=False)


def _sent(value: object) -> Any:
    """As one entry of the graph, which dask neither searches nor hashes."""
    from dask.delayed import delayed

    return delayed(_Sealed(value), name=f"cpfast-{uuid4().hex}", traverse=False).value


class _Sealed:
    def __init__(self, value: Any) -> None:
        self.value = value


def _blockwise(source: Stored, cuts: Cuts, work: Work, dtype: Any) -> Any:
    import dask.array
    from dask.layers import ArraySliceDep

    chunks = tuple(tuple(run.stop - run.start for run in own) for own in cuts)
    axes, operands = tuple(range(len(chunks))), []
    further = itertools.count(len(axes))
    for key, array in source.arrays.items():
        # A history's axes are its own, and an ensemble has one more. Neither is cut.
        shared = chunks[:1] if key == "history" else chunks
        own = [x if sum(x) == size else -1 for x, size in zip(shared, array.shape, strict=False)]
        extra = [*itertools.islice(further, len(array.shape) - len(own))]
        operands += [array.in_dask((*own, *[-1] * len(extra))), (*axes[: len(own)], *extra)]
    job = _sent(partial(_on_batch, source.unread(), work))
    return dask.array.blockwise(
        _call, axes, job, None, ArraySliceDep(chunks), axes, *operands, align_arrays=False,
        adjust_chunks=dict(enumerate(chunks)), name=f"cpfast-batch-{uuid4().hex}",
        meta=np.empty((0,) * len(axes), dtype),
    )  # fmt: skip


def _call(job: Callable[..., Any], *arguments: Any) -> Any:
    return job(*arguments)


def _on_batch(source: Stored, work: Work, box: Tile, *blocks: Any) -> Any:
    values = {}
    for key, block in zip(source.arrays, blocks, strict=True):
        while isinstance(block, list):  # One level for each axis that is not cut.
            (block,) = block
        values[key] = block
    return work(box[1:], box[0], source.batch(values, box[1:], box[0]))


def _as_arrays(work: Work, dtype: torch.dtype, *piece: Any) -> list[NDArray[Any]]:
    return [tensor.to("cpu", dtype).numpy() for tensor in work(*piece)]


def _item(arrays: Sequence[NDArray[Any]], place: int) -> NDArray[Any]:
    return arrays[place]


def _as_parcel(work: Work, *piece: Any) -> Parcel:
    return Parcel.of(work(*piece))


def _unchanged(parcel: Parcel, **_: Any) -> Parcel:
    return parcel


def _combine(merge: Merge, parcels: Parcel | list[Parcel], **_: Any) -> Parcel:
    first, *others = parcels if isinstance(parcels, list) else [parcels]
    return Parcel.of(merge(map(Parcel.opened, (first, *others)))) if others else first
