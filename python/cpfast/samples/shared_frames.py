"""Samples that share a frame, as sliding windows and copies do, belong to one cluster.

`describe_frames` reads a batch at a time, and `telling_hashes` takes all batches' results, joined.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.samples.batch import CPU_ENTRIES, GPU_ENTRIES

LEAST_VALUES = 8
"""A frame with fewer distinct values may recur by chance."""
_BUCKETS = 1021
_OWN_EXTREMES = 0.9


def cell_factors(field: Sequence[int], device: torch.device) -> Tensor:
    """An odd number for each cell, the same on every run."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, tuple(field), generator=generator, device="cpu") | 1).to(device)


def describe_frames(frames: Tensor, mask: Tensor | None = None) -> Tensor:
    """For frames [n, k, *frame], int64 [n, k, 4] on the CPU. `mask` broadcasts to the frames.

    The four are a hash, the number of distinct values, and the bits of the least and the largest.
    All are of the finite values as float32, and so the same for a float64 copy.
    """
    count, length, cells = *frames.shape[:2], math.prod(frames.shape[2:])
    factors = cell_factors([cells], frames.device)
    found = factors.new_empty((count, length, 4))
    size = max(1, (CPU_ENTRIES if frames.is_cpu else GPU_ENTRIES) // (length * max(cells, 128)))
    for rows in (slice(start, start + size) for start in range(0, count, size)):
        part = frames[rows].float()
        part = part if mask is None else part.where(mask.expand(frames.shape)[rows], torch.nan)
        # Adding 0 turns −0 into 0.
        part = part.reshape(len(part), length, cells).nan_to_num(*[torch.inf] * 3).add_(0.0)
        extremes = torch.stack([part.amin(2), part.nan_to_num(posinf=-torch.inf).amax(2)], 2)
        bits = part.contiguous().view(torch.int32)
        met = part.new_zeros((len(part), length, _BUCKETS), dtype=torch.uint8)
        found[rows, :, 0] = (bits * factors).sum(2)
        found[rows, :, 1] = met.scatter_(2, (bits % _BUCKETS).long(), 1).sum(2)
        found[rows, :, 2:] = extremes.view(torch.int32)
    return found.cpu()


def telling_hashes(described: Tensor) -> NDArray[np.int64]:
    """The hashes [n, k], with 0 for frames that recur by nature.

    Those are constant frames, those that all samples have in one place, and those of few values.
    A few values do tell if they come from a continuum, as the state of a small system does. Then
    different frames have different extremes.
    """
    hashes, values, least, most = np.moveaxis(described.numpy(), 2, 0)
    varied = (values > 1) & (least != most) & (hashes != hashes[:1]).any(0)
    kinds = len(np.unique(hashes[varied]))
    extremes = min(len(np.unique(least[varied])), len(np.unique(most[varied])))
    continuous = extremes >= max(LEAST_VALUES, _OWN_EXTREMES * kinds)
    return np.where(varied & (continuous | (values >= LEAST_VALUES)), hashes, 0)


def steps_in_time(hashes: NDArray[np.int64]) -> Tensor:
    """For windows that all hang together, how many frames after the earliest each one starts."""
    rows, holders = hashes.tolist(), defaultdict(list)
    for row, column in np.argwhere(hashes).tolist():
        holders[rows[row][column]].append((row, column))
    starts, open_rows = {0: 0}, [0]
    while open_rows:
        row = open_rows.pop()
        for column, key in enumerate(rows[row]):
            for other, place in holders.pop(key, ()):
                if other not in starts:
                    starts[other] = starts[row] + column - place
                    open_rows.append(other)
    found = torch.tensor([starts[row] for row in range(len(rows))], device="cpu")
    return found - found.amin()


def linked(hashes: NDArray[np.int64], names: Tensor | None = None) -> Tensor | None:
    """The first row of each sample's cluster, or None if no two share a hash or a name."""
    rows, columns = hashes.nonzero()
    links = [(rows, hashes[rows, columns])]
    if names is not None:
        links.append((np.arange(len(names)), names.numpy()))
    pairs = []
    for owners, keys in links:
        _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
        pairs.append(np.stack([owners, owners[first][kinds]]))
    ends, roots = np.concatenate(pairs, 1), np.arange(len(hashes))
    # Each root moves to the lowest one that it is linked to, and its samples follow.
    while (ends := roots[ends[:, roots[ends[0]] != roots[ends[1]]]]).size:
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return None if (roots == np.arange(len(roots))).all() else torch.from_numpy(roots)
