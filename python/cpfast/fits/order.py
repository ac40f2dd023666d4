"""An order of samples that looks random, and depends on nothing but their contents.

A fixed permutation would give the fit the same ranks of a sorted set every time, and the samples
left for the radius would no longer be exchangeable with a new one.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpfast.samples.batch import CPU_ENTRIES, Batch
from cpfast.samples.shared_frames import cell_factors
from cpfast.samples.strata import Strata

_MULTIPLIERS = (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)
_MISSING = -1.2345678901234567e-300


class Contents(NamedTuple):
    """For each of the arrays that make up the samples, and each sample: [arrays, n]."""

    values: np.ndarray
    """A hash of the values that ignores their places, so that transposing the field keeps it."""
    places: np.ndarray
    """A hash of which value lies where."""

    @classmethod
    def of(cls, batch: Batch, mask: Tensor | None) -> "Contents":
        """`mask` is the one that all samples share. Nothing outside it is read."""
        if batch.meshes:
            parts = (cls.of(batch.mesh(i), mask) for i in range(batch.shape[0]))
            return cls(*(np.concatenate(part, 1) for part in zip(*parts, strict=True)))
        shared = None if mask is None else mask.to(batch.device).expand(batch.shape)
        arrays = [(batch.truth, batch.mask)]
        arrays += [(tensor, shared) for tensor in (batch.pred, batch.upper, batch.scale)]
        given = [(array, counted) for array, counted in arrays if array is not None]
        factors = cell_factors(batch.field, batch.device).view(-1)
        found = factors.new_empty((2, len(given), batch.shape[0]))
        for i, (array, counted) in enumerate(given):
            for rows in batch.pieces():
                part = array[rows] if counted is None else array[rows].where(counted[rows], np.nan)
                found[:, i, rows] = _describe(part.reshape(len(part), -1), factors)
        return cls(*found.cpu().numpy())

    def order(self, strata: Strata | None = None, history: Tensor | None = None) -> Tensor:
        """Sorted by their hashes, and then permuted with a seed taken from all of them.

        Equal samples fall apart like any others. Kept together, dry days would all go to the fit
        or all to the radius. Their strata and histories only break ties.
        """
        ties = [] if strata is None else [strata.codes]
        if history is not None:
            ties.append(_hashes(history))
        ordered = np.lexsort([*ties, *self.places, *self.values])
        digest = hashlib.sha256(self.values[:, ordered].astype("<i8").tobytes()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        shuffled = torch.randperm(len(ordered), generator=generator, device="cpu")
        return torch.from_numpy(ordered)[shuffled]

    def of_clusters(self, codes: np.ndarray) -> "Contents":
        """With a column for each of the clusters, which `codes` numbers from 0."""
        sums = np.zeros((2, len(self.values), codes.max() + 1), np.int64)
        np.add.at(sums.T, codes, np.stack(self).T)
        return Contents(*sums)


def _hashes(samples: Tensor) -> np.ndarray:
    factors = cell_factors(samples.shape[1:], samples.device).view(-1)
    parts = samples.split(max(1, CPU_ENTRIES // len(factors)))
    return (
        torch.cat([_describe(part.reshape(len(part), -1), factors)[1] for part in parts])
        .cpu()
        .numpy()
    )


def _describe(samples: Tensor, factors: Tensor) -> Tensor:
    """The two parts of `Contents` for samples [n, cells]."""
    # Adding 0 turns −0 into 0.
    values = samples.double().nan_to_num(_MISSING, torch.inf, -torch.inf).add_(0.0)
    bits = scrambled(values.view(torch.int64))
    return torch.stack([bits.sum(1), bits.mul_(factors).sum(1)])


def scrambled(bits: Tensor) -> Tensor:
    """In place, so that the sums of different values hardly ever agree."""
    for multiplier in _MULTIPLIERS:
        bits.bitwise_xor_(bits >> 31).mul_(multiplier)
    return bits.bitwise_xor_(bits >> 31)
