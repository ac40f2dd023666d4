"""A region is a one-sided band for whether each truth passes a threshold.

A cell's margin is how far its centre lies beyond the threshold, in units of its scale. It stands
for the prediction. The truth becomes 0 where it passes, and −inf elsewhere, which any bound covers.
The region is where the upper bound reaches 0.
"""

from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import Any, Literal, Self

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import to_device
from cpfast.conformal.guarantees import Average, Guarantee, Joint
from cpfast.conformal.guarantees.base import Evidence, Reduced
from cpfast.conformal.tally import Tally
from cpfast.kernels import Meshes, ScoreKind, Source
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch
from cpfast.scoring import Scorer

Side = Literal["above", "below"]


@dataclass(frozen=True, eq=False)
class Threshold:
    values: Tensor
    """float64 [*field] on the CPU. No truth passes a NaN."""
    side: Side

    @property
    def number(self) -> float | None:
        """The value that all cells share, if they do."""
        first = float(self.values.reshape(-1)[0])
        return first if bool((self.values == first).all()) else None

    def in_words(self) -> str:
        number = self.number
        limit = "each cell's threshold" if number is None else f"{number:g}"
        return f"values {self.side} {limit}"

    def on_tile(self, tile: Any) -> "Threshold":
        return replace(self, values=self.values[tile])

    def applied(self, batch: Batch, scorer: Scorer | None) -> Batch:
        """With margins as its predictions, and with truths of 0, −inf or NaN."""
        values = to_device(self.values, batch.device)
        margins: Any
        truths: Any
        if batch.meshes:
            grids = map(batch.mesh, range(batch.shape[0]))
            pairs = [self._of_grid(grid, values, scorer) for grid in grids]
            margins = [margin[0] for margin, _ in pairs]
            truths = batch.truth and [truth[0] for _, truth in pairs]
        else:
            margins, truths = self._of_grid(batch, values, scorer)
        return replace(batch, pred=margins, truth=truths, upper=None, scale=None)

    def _of_grid(self, batch: Batch, values: Tensor, scorer: Scorer | None) -> tuple[Tensor, Any]:
        # The truth has no say in the precision, since a region is later found without it.
        dtype = compute_dtype([batch.pred, batch.upper, batch.scale])
        kind = ScoreKind.ABOVE if self.side == "above" else ScoreKind.BELOW
        reached = replace(batch, truth=values.to(dtype).expand(batch.shape), mask=None)
        if scorer is not None:
            reached, kind = scorer.scored(reached, kind)
        margins = kernels.scores(reached.source(kind)).view(batch.shape).neg_()
        truths = None if batch.truth is None else margins.new_empty(batch.shape)
        largest = torch.finfo(dtype).max
        for rows in batch.pieces():
            piece, own = batch.rows(rows), margins[rows]
            given = (x for x in (piece.pred, piece.upper, piece.scale) if x is not None)
            # A failed forecast rules nothing out, so its cells are always in the region.
            failed = torch.as_tensor(sum(0 * x for x in given), device=batch.device).isnan()
            own.masked_fill_(failed & ~own.isnan(), largest).nan_to_num_(-largest)
            if truths is not None:
                limit = values.to(compute_dtype([piece.truth]))
                passes = piece.truth > limit if self.side == "above" else piece.truth < limit
                truths[rows].fill_(-torch.inf).masked_fill_(passes, 0.0)
                truths[rows].masked_fill_(piece.truth.isnan(), torch.nan)
        return margins, truths


class AllPassing(Joint):
    def describe(self, group: str, level: str) -> str:
        return f"it holds all passing cells of {group} with probability {level}"


class MostPassing(Average):
    """Only the cells that pass have weight. A group without any is wholly covered.

    The others are left out after reducing, so that they are not taken for gaps.
    """

    def describe(self, group: str, level: str) -> str:
        return f"it holds on average {level} of the passing cells of {group}{self.by_weight}"

    def reduced(self, source: Source | Meshes) -> Reduced:
        if isinstance(source, Meshes):
            return Reduced(source._replace(truth=_of_meshes(source, (0,))))
        shape = (len(source.truth), -1, self.group)
        mask = None if source.mask is None else source.mask.reshape(shape)
        truth = _passing_only(source.truth.reshape(shape), mask, None, (2,))
        return Reduced(source._replace(truth=truth.view(source.truth.shape)))

    def tally(self, evidence: Evidence, batch: Batch) -> Tally:
        counted = batch.masked(self.mask_on(batch.device))
        truth: Any
        if batch.meshes:
            truth = _of_meshes(counted, tuple(axis - 1 for axis in self.over))
        else:
            truth = _passing_only(batch.truth, counted.mask, None, self.over)
        return super().tally(evidence, replace(batch, truth=truth))

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        return replace(self, caveat="small part"), alpha  # It may hold any share of those cells.


def for_region(guarantee: Guarantee) -> Guarantee:
    kinds = {kind.name: kind for kind in (AllPassing, MostPassing)}
    values = {field.name: getattr(guarantee, field.name) for field in fields(guarantee)}
    return kinds[guarantee.name](**values)


def _passing_only(
    truth: Tensor, mask: Tensor | None, weights: Tensor | None, axes: tuple[int, ...]
) -> Tensor:
    """NaN where a truth does not pass, and another of its group does."""
    passing = truth == 0 if mask is None else (truth == 0) & mask
    if weights is not None:
        passing &= weights > 0
    return truth.where(passing | ~passing.any(axes, keepdim=True), torch.nan)


def _of_meshes(meshes: Meshes | Batch, axes: tuple[int, ...]) -> list[Tensor]:
    none = [None] * len(meshes.truth)
    each = zip(meshes.truth, meshes.mask or none, meshes.weights or none, strict=True)
    return [_passing_only(truth, mask, weights, axes) for truth, mask, weights in each]
