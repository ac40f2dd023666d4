"""Recognising samples that a scale was fitted on, without keeping them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cpfast.fits.space import Space

_PROBES, _LEAST_VALUES = 512, 8


def cell_factors(field: Sequence[int], device: torch.device) -> Tensor:
    """An odd number for each cell, the same on every run."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, tuple(field), generator=generator, device="cpu") | 1).to(device)


def fingerprints(space: Space, truth: Tensor) -> Tensor:
    """A 64-bit hash of each sample's truth as float32, and so the same for a float64 copy."""
    factors = cell_factors(space.field, truth.device)
    found = factors.new_empty(len(truth))
    for rows in space.batches(len(truth), truth.device):
        bits = (truth[rows].float().nan_to_num(0.0) + 0.0).view(torch.int32)
        found[rows] = (bits * factors).reshape(len(bits), -1).sum(1)
    return found.cpu()


def count_shared(space: Space, known: Tensor, truth: Tensor) -> int:
    """How many samples are among the `known` ones.

    Plain samples, such as a field of zeros, recur by chance. They count only if all match: in
    order, or in any order if they are of many kinds.
    """
    found = fingerprints(space, truth)
    kinds = len(found.unique())
    if kinds >= _LEAST_VALUES:
        found_set, known_set = found.sort().values, known.sort().values
    else:
        found_set, known_set = found, known
    if kinds > 1 and torch.equal(found_set, known_set):
        return len(found)
    matches = torch.isin(found, known).nonzero()[:, 0].tolist()
    return sum(_is_distinctive(truth[row].reshape(-1)) for row in matches)


def _is_distinctive(values: Tensor) -> bool:
    values = values[values.isfinite() & (values != 0)]
    return len(values[:: max(1, len(values) // _PROBES)].float().unique()) >= _LEAST_VALUES
