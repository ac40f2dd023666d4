"""Recognising samples that a scale was fitted on, without keeping them."""

import torch
from torch import Tensor

from cpfast.fits.order import scrambled
from cpfast.fits.space import Space
from cpfast.samples.batch import Values
from cpfast.samples.shared_frames import LEAST_VALUES, cell_factors

_PROBES = 512


def fingerprints(space: Space, truth: Values) -> Tensor:
    """A 64-bit hash of each sample's truth as float32, and so the same for a float64 copy."""
    if space.meshes:
        return mesh_fingerprints(truth)
    factors = cell_factors(space.field, truth.device)
    found = factors.new_empty(len(truth))
    for rows in space.batches(len(truth), truth.device):
        bits = _bits(truth[rows])
        found[rows] = (bits * factors).reshape(len(bits), -1).sum(1)
    return found.cpu()


def mesh_fingerprints(meshes: list[Tensor]) -> Tensor:
    """They are the same in whatever order a mesh has its points."""
    return torch.stack([scrambled(_bits(mesh).long()).sum() for mesh in meshes]).cpu()


def count_shared(space: Space, known: Tensor, truth: Values) -> int:
    """How many samples are among the `known` ones.

    Plain samples, such as a field of zeros, recur by chance. They count only if all match: in
    order, or in any order if they are of many kinds.
    """
    found = fingerprints(space, truth)
    kinds = len(found.unique())
    if kinds >= LEAST_VALUES:
        found_set, known_set = found.sort().values, known.sort().values
    else:
        found_set, known_set = found, known
    if kinds > 1 and torch.equal(found_set, known_set):
        return len(found)
    matches = torch.isin(found, known).nonzero()[:, 0].tolist()
    return sum(_is_distinctive(truth[row].reshape(-1)) for row in matches)


def _bits(values: Tensor) -> Tensor:
    return (values.float().nan_to_num(0.0) + 0.0).view(torch.int32)


def _is_distinctive(values: Tensor) -> bool:
    values = values[values.isfinite() & (values != 0)]
    return len(values[:: max(1, len(values) // _PROBES)].float().unique()) >= LEAST_VALUES
