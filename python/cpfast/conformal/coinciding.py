"""The scale of an ensemble: its spread, and a floor where its members coincide.

Members that are all 0 have no units, so the floor comes from the calibration forecasts. It is a
cell's spreads summed over the n samples, divided by n + 1. Where a new sample needs the floor, its
own spread is 0, so that is the mean over all n + 1 samples, which treats them alike. Elsewhere
that mean is larger, so the floor can only have raised a positive radius. A negative one, as a
one-sided band may have, can be too far from 0 by about one part in n.

A mesh has no cell in common with the others, so its floor is its own mean spread.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cpfast.samples.batch import Batch
from cpfast.samples.moments import centre_and_scale
from cpfast.scoring import Scorer

_DROPPED_BITS = 32  # Of a float64 sum, so that the order of the samples does not show.


def with_spread(batch: Batch, scorer: Scorer | None) -> Batch:
    """Any members as their mean, and their root-mean-square score against it."""
    if batch.members is None:
        return batch
    if batch.meshes:
        return batch.with_meshes([with_spread(mesh, scorer) for mesh in batch.each_mesh()])
    centre, std = centre_and_scale(batch.members.movedim(-1, 0))
    if scorer is None:
        return replace(batch, pred=centre, scale=std, members=None)
    squares, count = torch.zeros_like(std), torch.zeros_like(std)
    for member in batch.members.unbind(-1):
        score = scorer.errors(centre, member)
        count += score.isfinite()
        squares += score.nan_to_num_(0.0, 0.0).square_()
    spread = squares.div_(count.sub_(1).clamp_(min=1)).sqrt_()
    return replace(batch, pred=centre, scale=spread.where(std > 0, std), members=None)


def floored(spread: Tensor, floor: Tensor | None) -> Tensor:
    """A floor of 0 marks cells that never had a spread, whose radius is in the data's units."""
    if floor is None:
        return spread + (spread == 0)
    floor = floor.to(spread)
    return torch.where(floor == 0, spread * 0 + 1, spread.where(spread != 0, floor))


def floored_by_mesh(spreads: Tensor) -> Tensor:
    """For meshes [n, points, *rest]. Failed forecasts add nothing."""
    return floored(spreads, spreads.nan_to_num(0.0, 0.0).mean(1, keepdim=True))


def with_mesh_floors(batch: Batch) -> Batch:
    return replace(batch, scale=[floored_by_mesh(spread[None])[0] for spread in batch.scale])


def summed_spreads(batch: Batch) -> Tensor:
    """[*field], as float64. Failed forecasts add nothing."""
    pieces = (batch.scale[rows].nan_to_num(0.0, 0.0) for rows in batch.pieces(times=8))
    return torch.stack([piece.sum(0, dtype=torch.float64) for piece in pieces]).sum(0)


def needing_floor(batch: Batch, scorer: Scorer | None) -> Tensor:
    """[n]: the samples with a score that depends on the floor."""
    needs = batch.scale == 0
    if needs.is_cpu and not needs.any():
        return needs.new_zeros(len(needs))
    needs &= ~batch.truth.isnan() if scorer else (batch.truth - batch.pred).abs() > 0
    return (needs if batch.mask is None else needs & batch.mask).view(len(needs), -1).any(1)


def floor_of(spreads: Tensor, count: int, mask: Tensor | None, over: Sequence[int]) -> Tensor:
    """A cell that never had a spread takes the mean floor of its group."""
    floor = (spreads if mask is None else spreads * mask.to(spreads.device)) / (count + 1)
    if axes := [axis - 1 for axis in over]:
        cells = (floor > 0).sum(axes, keepdim=True).clamp(min=1)
        floor = floor.where(floor > 0, floor.sum(axes, keepdim=True) / cells)
    return (floor.view(torch.int64) >> _DROPPED_BITS << _DROPPED_BITS).view(torch.float64)
