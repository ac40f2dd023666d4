"""A table of equally likely signed scores for each cell: how it is found, and how it is read.

A column has k entries in ascending order, and then NaN. At most the share i / k of the calibration
samples' weight lies above its (i + 1)-th largest entry, and at most that below its (i + 1)-th
smallest. The sorted scores themselves are such a column. So is a selection of them, in which each
half is rounded away from the middle.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.dependent import INDEPENDENT, Dependence
from cpfast.conformal.guarantees import Cell, Guarantee
from cpfast.conformal.guarantees.pool import common_whole
from cpfast.kernels import Rank, Source
from cpfast.samples.batch import CPU_ENTRIES, GPU_ENTRIES


class EveryLevel(Cell):
    """The guarantee "cell" at all levels at once. What it finds in place of radii is a table."""

    @classmethod
    def like(cls, cell: Guarantee) -> "EveryLevel":
        return cls(**{field.name: getattr(cell, field.name) for field in fields(cell)})

    def describe(self, group: str, level: str) -> str:
        bound = "at least" if self.correlation_time is None else "about"
        return f"in each cell, each quantile bounds the truth {bound} as often as its level says"

    def streams_fast(self, alpha: Fraction, max_samples: int) -> bool:
        return False

    def find_radii(
        self, source: Source, alphas: Sequence[Fraction], dependence: Dependence = INDEPENDENT
    ) -> tuple[Tensor, Tensor]:
        """The table has a row for each of `alphas`, whose values do not matter."""
        count, rows = len(source.truth), len(alphas)
        if count <= rows:
            table, counts = kernels.sort(source)
        else:
            table, counts = kernels.select(source, _ranks(rows, count))
        if dependence.codes is None or dependence.counts_tell(counts):
            counts = dependence.clusters(counts)
        else:
            table, counts = _by_weight(source, len(table), dependence)
        if len(table) < rows:
            table = torch.nn.functional.pad(table, (0, 0, 0, rows - len(table)), value=torch.nan)
        return table, counts


def _ranks(size: int, most: int) -> list[Rank]:
    """Among n scores, ⌊n i / size⌋ lie beyond the entry that is i places from either end."""
    nudge = Fraction(1, size * most)  # It turns ⌈x⌉ into ⌊x⌋ + 1.
    lower = [Fraction(i, size) + nudge for i in range(size // 2)]
    upper = [Fraction(i + 1, size) for i in range(size // 2, size)]
    return [Rank(0, 0, *share.as_integer_ratio()) for share in (*lower, *upper)]


def _by_weight(source: Source, size: int, dependence: Dependence) -> tuple[Tensor, Tensor]:
    """The same for samples that share their cluster's weight, with each column's clusters."""
    (count, columns), device = source.truth.shape, source.truth.device
    width, found = max(1, 4 * (CPU_ENTRIES if device.type == "cpu" else GPU_ENTRIES) // count), []
    places = torch.arange(size, device=device)
    lower, depths = places < size // 2, places.minimum(size - 1 - places)
    for start in range(0, columns, width):
        tile = (None if x is None else x[:, start : start + width] for x in source.operands)
        scores = kernels.scores(Source._make([source.score, *tile]))
        seen = ~scores.isnan()
        shared, clusters = dependence.shared(seen.long())
        whole, weights = common_whole(shared)
        ordered, rows = scores.where(seen, torch.nan).T.contiguous().sort()
        reached = (seen.long() if weights is None else seen * weights).T.gather(1, rows).cumsum(1)
        total = (clusters * whole)[:, None]
        beyond = total // size * depths + total % size * depths // size
        passed = beyond.where(lower, reached[:, -1:] - beyond - 1)
        entries = ordered.gather(1, torch.searchsorted(reached, passed, right=True) % count)
        found.append((entries.T, clusters))
    return torch.cat([table for table, _ in found], 1), torch.cat([own for _, own in found])


@dataclass(frozen=True, eq=False)
class Table:
    """That of one stratum, on one device."""

    guarantee: Guarantee
    tau: Fraction
    scores: Tensor
    """[rows, cells]."""
    samples: Tensor
    """[cells]: the observed samples behind each column, or their clusters."""

    @cached_property
    def sizes(self) -> Tensor:
        """[cells]: the entries of each column."""
        sizes = torch.full_like(self.samples, len(self.scores))
        if bool((short := self.scores[-1].isnan()).any()):
            sizes[short] = (~self.scores[:, short].isnan()).sum(0)
        return sizes

    @cached_property
    def below_infinity(self) -> Tensor:
        """[cells]: how many of them are not +inf."""
        return (self.scores < math.inf).sum(0, dtype=torch.int32)

    @cached_property
    def worth(self) -> Tensor:
        """[cells]: the independent samples that a column stands for, as float64."""
        time = self.guarantee.correlation_time or 1
        return (self.samples.double() / time).minimum(self.sizes)

    def bound(self, level: Fraction) -> Tensor:
        """[cells]: the conformal bound on a new score, from above if the level is above 1/2."""
        guarantee, alpha = self.guarantee, min(level, 1 - level)
        dependence = Dependence(self.tau)

        def depth(size: int, samples: int) -> int:
            if guarantee.clustered:
                return math.floor(guarantee.loss(alpha, samples, dependence) * size / samples)
            return (
                (samples - int(guarantee.rank(alpha, dependence).among(samples))) * size // samples
            )

        return self._entries(depth, from_top=level > alpha)

    def typical(self, level: Fraction) -> Tensor:
        """[cells]: the entry nearest to this level, or the mean of two that are as near."""

        def place(size: int, rounded: Callable[[Fraction], int]) -> int:
            return min(max(rounded(level * (size + 1)), 1), size) - 1

        half = Fraction(1, 2)
        first = self._entries(lambda size, _: place(size, lambda x: math.ceil(x - half)))
        last = self._entries(lambda size, _: place(size, lambda x: math.floor(x + half)))
        return first.where(first == last, first / 2 + last / 2)

    @cached_property
    def kinds(self) -> tuple[list[tuple[int, int]], Tensor]:
        """The distinct pairs of a size and a number of samples, and which each column has."""
        base = len(self.scores) + 1
        keys, places = (self.samples * base + self.sizes).unique(return_inverse=True)
        return [(key % base, key // base) for key in keys.tolist()], places

    def _entries(self, depth: Callable[[int, int], int], *, from_top: bool = False) -> Tensor:
        """Those that are `depth` places from one end. Beyond that end they are infinite."""
        kinds, places = self.kinds
        depths = places.new_tensor([depth(*kind) if kind[0] else 0 for kind in kinds])[places]
        rows = self.sizes - 1 - depths if from_top else depths
        entries = self.scores.gather(0, rows.clamp(0, len(self.scores) - 1)[None])[0]
        return entries.masked_fill_(depths < 0, math.inf if from_top else -math.inf)
