"""A ball: the norm of a group's scores."""

import math
from fractions import Fraction
from typing import Self

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.guarantees.base import Evidence, Guarantee
from cpfast.conformal.tally import Tally
from cpfast.kernels import Meshes, Reduction, Source
from cpfast.samples.batch import Batch


class Ball(Guarantee):
    """It has no bounds by cell, so each ball is counted as one cell."""

    name = "l2"
    takes = frozenset({"over", "weights", "meshes"})
    aside = ", which is a ball"
    has_bounds = False

    def reduce(self, source: Source) -> tuple[Tensor, Tensor]:
        weights = self.real_weights(source.truth.device)
        squares, observed = kernels.reduce_groups(
            source, self.group, Reduction.SUM_OF_SQUARES, weights
        )
        return squares.sqrt_(), observed

    def reduce_meshes(self, meshes: Meshes) -> Tensor:
        return kernels.reduce_meshes(meshes, Reduction.SUM_OF_SQUARES)[0].sqrt_()

    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        return covered == observed

    def describe(self, group: str, level: str) -> str:
        return (
            f"the error's norm{self.by_weight} over {group} is within the radius with probability "
            f"{level}"
        )

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        return self, alpha

    def radius_growth(self, finer: float) -> float:
        return math.sqrt(finer)

    def tally(self, evidence: Evidence, batch: Batch) -> Tally:
        norms, radius = self._norms(evidence, batch)
        observed = ~(norms.isnan() | radius.isnan())
        failed = norms > radius.clamp(min=torch.finfo(norms.dtype).max)
        flags = torch.stack([norms <= radius, observed, failed])
        cells = flags.sum(1)
        widths = (2 * radius.double() * (cells[1] - cells[2])).where(cells[1] > cells[2], 0.0)
        return Tally(cells, widths, cells[:2].double(), flags[:2].sum(2, dtype=torch.float64))

    def contains(self, evidence: Evidence, batch: Batch) -> Tensor:
        norms, radius = self._norms(evidence, batch)
        return norms <= radius

    def _norms(self, evidence: Evidence, batch: Batch) -> tuple[Tensor, Tensor]:
        source, radius = evidence.scores(batch)
        return self.reduced(source).source.truth, radius
