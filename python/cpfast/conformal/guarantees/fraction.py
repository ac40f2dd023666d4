"""At least a given share of a group."""

from dataclasses import replace
from fractions import Fraction
from typing import Self

from torch import Tensor

from cpfast import kernels
from cpfast.conformal.guarantees.base import Guarantee, percent, rounded_up
from cpfast.conformal.guarantees.shares import own_units
from cpfast.kernels import Meshes, Rank, Source


class AtLeastFraction(Guarantee):
    name = "fraction"
    takes = frozenset({"over", "fraction", "weights", "tails", "Quantiles", "meshes"})

    fraction: Fraction

    @property
    def _within_sample(self) -> Rank:
        # With two radii, each side may miss only half of what the guarantee allows.
        return Rank.of_share((1 + self.fraction) / 2 if self.tails == "split" else self.fraction)

    def reduce(self, source: Source) -> tuple[Tensor, Tensor]:
        weights = self.integer_weights(source.truth.device)
        return kernels.select_pooled(
            source, self.group, self._within_sample, per_row=True, cell_weights=weights
        )

    def reduce_meshes(self, meshes: Meshes) -> Tensor:
        rank_of = self._within_sample.among_each
        return kernels.select_meshes(meshes, own_units(meshes), rank_of, per_sample=True)[0]

    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        return covered >= Rank.of_share(self.fraction).among_each(observed)

    def describe(self, group: str, level: str) -> str:
        return (
            f"at least {percent(self.fraction)} of {group}{self.by_weight} is covered with "
            f"probability {level}"
        )

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        if self.fraction == 1:
            return self, alpha
        if 1 - self.fraction >= share or (missed := rounded_up((1 - self.fraction) / share)) == 1:
            return super().for_part(alpha, share)
        return replace(self, fraction=1 - missed, caveat="part"), alpha
