"""Quantiles of scores whose samples have weights, for any weight of the new sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.kernels import Rank

# Likelihood ratios become integers that add up to less than 2**52, so that sums are exact.
TOTAL_BITS, TOO_HEAVY = 52, 2**60

_CPU_ENTRIES, _GPU_ENTRIES = 2**18, 2**22  # Sorted at once. Each takes some 80 bytes meanwhile.
_BUCKETS = 256


@dataclass(frozen=True)
class WeightedScores:
    """Each group's largest scores in order, [groups, kept], and the weight up to each."""

    scores: Tensor
    reached: Tensor
    samples: Tensor
    """Each group's observed samples."""
    rule: Rank

    @classmethod
    def of(
        cls, scores: Tensor, sizes: Tensor | None, weights: Tensor, rule: Rank
    ) -> "WeightedScores":
        """`scores` are as `AllScores` has them, and `sizes` broadcast. A sample's weight is divided
        among its observed parts, which is weighted conformal risk control (Angelopoulos et al.
        2022) where there are several."""
        count, groups, parts = scores.shape
        room = _CPU_ENTRIES if scores.is_cpu else _GPU_ENTRIES
        step, tails = max(1, room // (count * parts)), []
        samples, sizes = (
            weights.new_zeros(groups),
            sizes if sizes is None else sizes.expand_as(scores),
        )
        for some in (slice(start, start + step) for start in range(0, groups, step)):
            pool = _Pool(scores[:, some], None if sizes is None else sizes[:, some], weights, room)
            totals = torch.zeros_like(samples[some])
            for rows in pool.batches():
                seen = ~pool.scores[rows].isnan().all(2)
                samples[some] += seen.sum(0)
                totals += (weights[rows, None] * seen).sum(0)
            needed = rule.among_each(totals)
            whole = count * parts <= room
            entries = (
                pool.entries(slice(None)) if whole else pool.largest((totals - needed).clamp(min=0))
            )
            tails.append(_tail(*entries, totals, needed))
        ordered, reached = (_joined([*parts]) for parts in zip(*tails, strict=True))
        return cls(ordered, reached, samples, rule)

    def radius(self, weight: int, tau: Fraction = Fraction(1)) -> Tensor:
        """The least score that reaches 1 − α of all weight, with the new sample's at +inf.

        `tau` is as in `Dependence`.
        """
        totals = self.reached[:, -1]
        needed = self.rule.among_each(totals + weight)
        raised = self.rule.among_each(totals + min(math.ceil(weight * tau), TOO_HEAVY))
        place = torch.searchsorted(self.reached, raised.minimum(totals)[:, None])
        place = place.clamp(max=len(self.reached.T) - 1)
        finite = (needed <= totals) & (totals > 0) & (weight < TOO_HEAVY)
        return self.scores.gather(1, place)[:, 0].where(finite, torch.inf)


@dataclass(frozen=True)
class _Pool:
    """The scores [n, groups, parts] of some groups."""

    scores: Tensor
    sizes: Tensor | None
    weights: Tensor
    room: int

    def batches(self) -> Iterator[slice]:
        step = max(1, self.room // self.scores[0].numel())
        return (slice(start, start + step) for start in range(0, len(self.scores), step))

    def entries(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Scores and their weights, [groups, entries]. Rounding up can only widen the band."""
        seen = ~self.scores[rows].isnan()
        shares = seen.double() if self.sizes is None else seen * self.sizes[rows].double()
        totals = shares.sum(2, keepdim=True)
        parts = self.weights[rows, None, None] * shares / totals.where(totals > 0, 1.0)
        scores = self.scores[rows].where(seen, torch.nan)  # One kind of NaN, which sorts last.
        return scores.transpose(0, 1).flatten(1), parts.ceil_().long().transpose(0, 1).flatten(1)

    def largest(self, spare: Tensor) -> tuple[Tensor, Tensor]:
        """The `entries` of one group, less most of those with more than `spare` weight above.

        A histogram finds the bucket of the least radius. Scores at its upper edge become one
        entry, since most of a field may be tied.
        """
        generator = torch.Generator().manual_seed(0)
        drawn = [
            torch.randint(size, (_BUCKETS,), generator=generator, device="cpu")
            for size in self.scores.shape
        ]
        edges = self.scores[tuple(drawn)].nan_to_num(torch.inf, torch.inf, -torch.inf)
        edges = torch.cat([edges, edges.new_tensor([-torch.inf, torch.inf])]).unique()
        weights, counts = self.weights.new_zeros((2, 2 * len(edges)))
        for rows in self.batches():
            scores, parts = self._observed(rows)
            places = torch.bucketize(scores, edges)
            places = 2 * places + (scores == edges[places])  # Below each edge, and at it.
            weights.index_add_(0, places, parts)
            counts += places.bincount(minlength=len(counts))
        edge = int((weights.sum() - weights.cumsum(0) > spare).sum()) // 2
        low, tie = edges[max(0, edge - 1)], edges[edge]
        size = 1 + int(counts[2 * edge :].sum() - counts[2 * edge + 1])
        found, found_parts = edges.new_empty(size), weights.new_empty(size)
        found[0], found_parts[0], kept = tie, weights[2 * edge + 1], 1
        for rows in self.batches():
            scores, parts = self._observed(rows)
            places = ((scores > low) & (scores != tie)).nonzero()[:, 0]
            new = slice(kept, kept := kept + len(places))
            found[new], found_parts[new] = scores[places], parts[places]
        return found[None], found_parts[None]

    def _observed(self, rows: slice) -> tuple[Tensor, Tensor]:
        """One group's `entries`, with a missing score as −inf, of no weight."""
        (scores,), (parts,) = self.entries(rows)
        return scores.nan_to_num(-torch.inf, torch.inf, -torch.inf), parts


def _tail(scores: Tensor, parts: Tensor, totals: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted scores that can be a radius, and the weight up to each."""
    ordered, order = scores.sort()
    # Counted down from the total, so that what rounding added lies above the radius.
    reached = parts.gather(1, order).cumsum_(1)
    del order
    reached += totals[:, None] - reached[:, -1:]
    # No new sample, however light, makes a radius of the scores before these.
    below = (reached < needed[:, None]).sum(1).where(totals > 0, scores.shape[1] - 1)
    first = int(below.amin())
    return ordered[:, first:].clone(), reached[:, first:].clone()


def _joined(tails: list[Tensor]) -> Tensor:
    """One above the other. A short one repeats its first column, which changes no search."""
    if len(tails) == 1:
        return tails[0]
    width = max(tail.shape[1] for tail in tails)
    joined = tails[0].new_empty((sum(map(len, tails)), width))
    for part, tail in zip(joined.split([*map(len, tails)]), tails, strict=True):
        part[:], part[:, width - tail.shape[1] :] = tail[:, :1], tail
    return joined
