"""The rank of the radius among samples that depend on each other.

With K clusters, each weighs as much as +inf does, and its samples share its weight (Lee, Barber and
Willett 2023). The scores above the radius may then weigh α (K + 1) − 1 clusters. For samples in
time order, +inf weighs as much as the τ neighbours that are worth one independent sample, which
leaves α (K + τ) − τ. That is an approximation, with no finite-sample proof.
"""

import bisect
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.conformal.confidence import ConfidentRank
from cpfast.kernels import Rank


@dataclass(frozen=True, eq=False)
class Dependence:
    """Among the samples of one stratum."""

    tau: Fraction = Fraction(1)
    reached: list[int] = field(default_factory=list)
    """The samples in the 0, 1, 2, ... smallest clusters. Empty if each sample is its own."""
    codes: Tensor | None = None
    """Each sample's cluster, from 0, if there are clusters and the samples' order is known."""

    @classmethod
    def of(cls, keys: Tensor, count: int, tau: Fraction) -> "Dependence":
        """For `count` samples. Those that have no key are clusters of one."""
        _, codes, sizes = keys.unique(return_inverse=True, return_counts=True)
        if len(sizes) == len(keys):
            return cls(tau)
        alone = count - len(keys)
        reached = [*range(alone + 1), *(sizes.sort().values.cumsum(0) + alone).tolist()]
        return cls(tau, reached, None if alone else codes)

    @property
    def is_none(self) -> bool:
        return self.tau == 1 and not self.reached

    @property
    def between_clusters(self) -> "Dependence":
        return replace(self, reached=[], codes=None)

    @property
    def are_even(self) -> bool:
        """Whether all clusters have one size."""
        reached = self.reached
        return not reached or reached[1] * (len(reached) - 1) == reached[-1]

    def counts_tell(self, counts: Tensor) -> bool:
        """Whether these numbers of observed samples fix each one's weight."""
        if not self.reached or not self.are_even:
            return not self.reached
        return bool(((counts == 0) | (counts == self.reached[-1])).all())

    def clusters(self, counts: Tensor) -> Tensor:
        """The fewest clusters that so many observed samples can be of."""
        if not self.reached:
            return counts
        reached = counts.new_tensor(self.reached)
        return len(reached) - torch.searchsorted(reached, reached[-1] - counts, right=True)

    def sizes(self, seen: Tensor) -> Tensor:
        """[clusters, groups]: how many samples of each were seen, from which were, [n, groups]."""
        assert self.codes is not None
        sizes = seen.new_zeros((len(self.reached) - 1, seen.shape[1]), dtype=torch.int64)
        return sizes.index_add_(0, self.codes.to(seen.device), seen.long())

    def shared(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's observed weight [n, groups] times its cluster's size, and the clusters in
        each group. Without `codes`, the samples are taken by themselves."""
        if self.codes is None:
            return observed, (observed > 0).sum(0)
        sizes = self.sizes(observed > 0)
        return observed * sizes[self.codes.to(sizes.device)], sizes.count_nonzero(0)


INDEPENDENT = Dependence()


@dataclass(frozen=True, eq=False)
class RaisedRank:
    """It goes by the number of observed samples alone. Where that does not tell their weights,
    it takes the largest scores to be the heaviest."""

    alpha: Fraction
    usual: Rank | ConfidentRank
    dependence: Dependence

    def among(self, count: int) -> int:
        return max(self.usual.among(count), count - math.floor(self.loss(count)))

    def loss(self, count: int) -> Fraction:
        """The most that the samples' missed shares may add up to. If negative, none will do."""
        if not (reached := self.dependence.reached):
            return self._of_clusters(count)
        missing = reached[-1] - count
        loss = self._of_clusters(len(reached) - bisect.bisect_right(reached, missing))
        if loss < 0:
            return loss
        whole = math.floor(loss)
        samples = reached[whole] + (loss - whole) * (reached[whole + 1] - reached[whole])
        return max(loss, samples - missing)

    def _of_clusters(self, count: int) -> Fraction:
        if isinstance(self.usual, ConfidentRank):
            return self.usual.loss(count) if count else Fraction(-1)
        # Dependence in time raises the radius as far as the largest score, and not to +inf.
        usual, tau = self.alpha * (count + 1) - 1, self.dependence.tau
        return max(self.alpha * (count + tau) - tau, min(usual, Fraction(0)))
