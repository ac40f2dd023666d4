"""Boxes that follow a store's chunks, since reading any part of a chunk decodes all of it."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import h5py
import numpy as np

from cpfast.arrays.lazy import LazyArray

Cuts = Sequence[Sequence[slice]]
"""For each axis, the runs that it is cut into. Their product is a grid of boxes."""

_MOST_READS = 2


def runs(chunks: Sequence[int], most: int) -> list[slice]:
    """Runs of whole chunks that are up to `most` long. A longer chunk is cut into even parts."""
    found: list[slice] = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(chunks)]):
        if found and stop - found[-1].start <= most:
            start = found.pop().start
        step = math.ceil((stop - start) / math.ceil((stop - start) / most))
        found += [slice(i, min(i + step, stop)) for i in range(start, stop, step)]
    return found


def cuts_of(chunks: Sequence[Sequence[int]], entries: int, whole: Collection[int] = ()) -> Cuts:
    """Boxes of up to so many entries, longest along the last axes. Those in `whole` are not cut."""
    sizes = [*map(sum, chunks)]
    steps = [sizes[axis] if axis in whole else 1 for axis in range(len(sizes))]
    for limits in ([*map(max, chunks)], sizes):  # A box fills one chunk, and then takes more.
        for axis in reversed(range(len(sizes))):
            times = max(1, entries // math.prod(steps))
            steps[axis] = max(steps[axis], min(limits[axis], steps[axis] * times))
    return [*map(runs, chunks, steps)]


def chunk_cuts(array: LazyArray, entries: int, whole: Collection[int] = ()) -> Cuts:
    """Boxes of whole chunks: as many as fit in so many entries, and at least one."""
    chunks = [[sum(own)] if axis in whole else own for axis, own in enumerate(array.chunks)]
    return cuts_of(chunks, max(entries, math.prod(map(max, chunks))))


def reads_of_a_chunk(array: LazyArray, cuts: Cuts) -> int:
    """The most boxes that touch one chunk. The axes beyond `cuts` are whole."""
    reads = 1
    for numbers, own in zip(array.chunk_numbers(), cuts, strict=False):
        touched = [np.unique(numbers[run] if len(numbers) > 1 else numbers) for run in own]
        reads *= int(np.bincount(np.concatenate(touched)).max())
    return reads


@contextmanager
def decoded_once(
    arrays: Mapping[str, LazyArray], cuts: Cuts, passes: int
) -> Iterator[dict[str, LazyArray]]:
    """The same arrays. Those whose chunks would be decoded again and again are first copied to a
    temporary file without chunks, if the disk has room."""
    entries = math.prod(max(run.stop - run.start for run in own) for own in cuts)
    plans = {}
    for key, array in arrays.items():
        if array.edges is not None and passes * reads_of_a_chunk(array, cuts) > _MOST_READS:
            own = chunk_cuts(array, entries)
            if reads_of_a_chunk(array, own) < passes * reads_of_a_chunk(array, cuts):
                plans[key] = own
    size = sum(math.prod(arrays[key].shape) * arrays[key].dtype.itemsize for key in plans)
    if not plans or 2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
        yield dict(arrays)
        return
    with tempfile.TemporaryDirectory() as folder, h5py.File(f"{folder}/copy.h5", "w") as file:
        copies = {k: file.create_dataset(k, arrays[k].shape, arrays[k].dtype) for k in plans}
        jobs = [(box, key) for key, own in plans.items() for box in itertools.product(*own)]
        # An ensemble's centre and scale come from one read, if they are asked for in turn.
        for box, key in sorted(jobs, key=lambda job: [run.start for run in job[0]]):
            values = arrays[key].read(box)
            if values.dtype != copies[key].dtype and not np.can_cast(
                values.dtype, copies[key].dtype
            ):
                yield dict(arrays)  # Integers with missing values, which only floats can hold.
                return
            copies[key][box] = values
        yield dict(arrays) | {key: _read_from(copies[key], arrays[key]) for key in plans}


def _read_from(copy: h5py.Dataset, original: LazyArray) -> LazyArray:
    lazy = LazyArray.of("the copy", copy)
    axes = tuple(
        None if old is None else new for old, new in zip(original.axes, lazy.axes, strict=True)
    )
    return replace(lazy, labels=original.labels, axes=axes)
