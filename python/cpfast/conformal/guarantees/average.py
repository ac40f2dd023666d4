"""A group's expected missed share, by conformal risk control (Angelopoulos et al. 2022)."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self

from torch import Tensor

from cpfast.conformal.dependent import INDEPENDENT, Dependence
from cpfast.conformal.guarantees.base import Guarantee, rounded_up
from cpfast.conformal.guarantees.mesh_pool import MeshPool, radii_of_meshes
from cpfast.conformal.guarantees.pool import Pool, pooled_radii
from cpfast.conformal.guarantees.top_scores import Kept
from cpfast.kernels import Meshes, Source

_POOLED_BYTES = 200  # A pooled score with its place, while it is sorted.


class Average(Guarantee):
    """It ranks the pool of all samples' scores, and reduces none of them."""

    name = "average"
    takes = frozenset({"over", "weights", "tails", "Quantiles", "meshes"})
    covers_cells = True

    def reduce(self, source: Source) -> tuple[Tensor, None]:
        raise NotImplementedError("No one score says how much of a group is missed.")

    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        """The covered share, whose mean is what is guaranteed."""
        return covered.double() / observed.clamp(min=1)

    def describe(self, group: str, level: str) -> str:
        return f"on average {level} of {group}{self.by_weight} is covered"

    def find_radii(
        self, source: Any, alphas: Sequence[Fraction], dependence: Dependence = INDEPENDENT
    ) -> tuple[Tensor, Tensor]:
        """The least radius for which the n missed shares add up to at most α (n + 1) − 1.

        When every sample has the same G observed cells, that is rank ⌈G (n + 1)(1 − α)⌉ of the
        pool.
        """
        pooled = radii_of_meshes if isinstance(source, Meshes) else pooled_radii
        return pooled(self, source, alphas, dependence)

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        if alpha >= share or (missed := rounded_up(alpha / share)) == 1:
            return super().for_part(alpha, share)
        return replace(self, caveat="part"), missed

    def new_state(self, alpha: Fraction, max_samples: int, like: Tensor, samples: int) -> Kept:
        return (MeshPool if self.schema.meshes else Pool)(self, alpha, max_samples, like)

    def streams_fast(self, alpha: Fraction, max_samples: int) -> bool:
        return True

    def state_bytes(self, alpha: Fraction, max_samples: int, itemsize: int) -> float:
        return self.depth(alpha, max_samples) * _POOLED_BYTES + 16 * max_samples / self.group

    def entry_bytes(self, itemsize: int) -> float:
        return _POOLED_BYTES  # Until a floor is known, every score joins the pool.
