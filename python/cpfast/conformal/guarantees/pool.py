"""The pool of all samples' scores in a group, in which each sample has the same weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.dependent import Dependence
from cpfast.conformal.guarantees.top_scores import Ranking, same_layout
from cpfast.kernels import Reduction, ScoreKind, Source
from cpfast.kernels.inputs import MAX_WEIGHT

_CPU_ENTRIES, _GPU_ENTRIES = 2**18, 2**22  # Added to a pool at once.


def pooled_radii(
    guarantee: Ranking, source: Source, alphas: Sequence[Fraction], dependence: Dependence
) -> tuple[Tensor, Tensor]:
    """As `Guarantee.find_radii`. Each sample or cluster shares one weight among its scores."""
    observed, parts = observed_weights(guarantee, source), guarantee.parts
    weights, (shared, samples) = (
        guarantee.integer_weights(observed.device),
        dependence.shared(observed),
    )
    whole, row_weights = common_whole(shared)
    totals = (observed if row_weights is None else observed * row_weights).sum(0)
    radii = [
        kernels.select_pooled(
            source, parts, (totals - allowed).clamp(min=1), per_row=False, cell_weights=weights,
            row_weights=row_weights,
        )[0]
        for allowed in allowed_misses(guarantee, whole, samples, alphas, dependence)
    ]  # fmt: skip
    return torch.cat(radii), clusters_behind(samples, dependence)


def observed_weights(guarantee: Ranking, source: Source) -> Tensor:
    """The integer weight observed in each sample and group; this reads only truth and mask."""
    truths = Source(ScoreKind.VALUE, source.truth, mask=source.mask)
    weights = guarantee.integer_weights(source.truth.device)
    return kernels.reduce_groups(truths, guarantee.parts, Reduction.MAXIMUM, weights)[1].long()


def common_whole(observed: Tensor) -> tuple[Tensor, Tensor | None]:
    """An integer that stands for all of a sample's group, and the factors that scale each sample's
    weights up to it. They are rounded up, which can only widen the band.

    Each group's depend on that group alone, so tiles agree with the whole field.
    """
    largest = observed.amax(0)
    even = ((observed == largest) | (observed == 0)).all(0)
    if bool(even.all()):
        return largest, None
    limit, multiples = MAX_WEIGHT // (2 * len(observed)), observed.clamp(min=1)
    while len(multiples) > 1:  # Least common multiples of pairs of rows, which stop past the limit.
        half = (len(multiples) + 1) // 2
        first, second = multiples[:half], multiples[-half:]
        factors = first // first.gcd(second)
        multiples = (factors * second).masked_fill_(factors > limit // second, limit + 1)
    whole = largest.clamp(min=1).where(even, multiples[0].clamp(max=limit))
    return whole, -(-whole // observed.clamp(min=1))


def allowed_misses(
    guarantee: Ranking,
    whole: Tensor,
    samples: Tensor,
    alphas: Sequence[Fraction],
    dependence: Dependence,
) -> Iterator[Tensor]:
    """For each α, the weight that may lie above each group's radius. `samples` is what
    `Dependence.shared` counted."""
    (sizes, by_size), (counts, by_count) = (x.unique(return_inverse=True) for x in (whole, samples))
    pairs, places = (by_size * len(counts) + by_count).unique(return_inverse=True)
    distinct = torch.stack([sizes[pairs // len(counts)], counts[pairs % len(counts)]], 1).tolist()
    among = dependence if dependence.codes is None else dependence.between_clusters
    for alpha in alphas:
        limits = [math.floor(size * guarantee.loss(alpha, n, among)) for size, n in distinct]
        yield samples.new_tensor(limits)[places]


def clusters_behind(samples: Tensor, dependence: Dependence) -> Tensor:
    return dependence.clusters(samples) if dependence.codes is None else samples


class Pool:
    """The largest scores of each group's pool, for "average".

    The scores above the radius weigh at most as much as α (n + 1) − 1 whole samples. Once a
    pool's top weighs more than that can ever be, the score where it ends is a floor under the
    radius, and only scores above the floor are kept. Each comes with its place among all the
    entries seen, which gives its weight.
    """

    def __init__(self, groups: Ranking, alpha: Fraction, max_samples: int, like: Tensor) -> None:
        self._layout = groups
        self._groups, self._cells = math.prod(groups.radius_shape), math.prod(groups.field)
        # Half a sample more than needed, which is far more than the rounding of the shares.
        self._samples_to_keep = float(alpha * (max_samples + 1)) - 0.5
        self._floor = like.new_full((self._groups,), torch.nan)
        self._values = [like.new_empty(0)]
        self._places = [like.new_empty(0, dtype=torch.int64)]
        self._observed = [like.new_empty((0, self._groups), dtype=torch.int64)]
        self._rows = self._unsorted = 0

    def update(self, source: Any) -> None:
        # A few samples at a time, so that the floors rise before most of a large batch is seen.
        step = max(1, (_CPU_ENTRIES if source.truth.is_cpu else _GPU_ENTRIES) // self._cells)
        for start in range(0, len(source.truth), step):
            rows = (None if x is None else x[start : start + step] for x in source.operands)
            part = Source._make([source.score, *rows])
            scores = kernels.scores(part).view(-1, self._groups, self._layout.parts)
            places = above(scores, self._floor[:, None]).view(-1).nonzero()[:, 0]
            self._append(scores.view(-1)[places], places, observed_weights(self._layout, part))

    def forget(self, groups: Tensor) -> None:
        if bool(groups.any()):
            self._take(~groups[self._group_of(torch.cat(self._places))])
            self._floor = self._floor.masked_fill(groups, torch.nan)
            self._observed = [observed.masked_fill(groups, 0) for observed in self._observed]

    def tensors(self) -> dict[str, Tensor]:
        self._prune()
        lists = {"values": self._values, "places": self._places, "observed": self._observed}
        return {"floor": self._floor} | {name: parts[0] for name, parts in lists.items()}

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        places = state.get("places", self._places[0])
        expected = {
            "floor": self._floor,
            "values": self._floor[0].expand(places.numel()),
            "places": self._places[0].new_zeros(1).expand(places.numel()),
            "observed": self._observed[0].new_zeros(1).expand(samples, self._groups),
        }
        inside = (places >= 0) & (places < samples * self._cells)
        return same_layout(state, expected) and bool(inside.all())

    def add(self, state: Mapping[str, Tensor]) -> None:
        self._floor = self._floor.fmax(state["floor"])
        self._append(state["values"], state["places"], state["observed"])

    def as_meshes(self, cells: int) -> dict[str, Tensor]:
        state = self.tensors()
        rows, groups = self._owners()
        return state | {
            "places": rows * cells + groups * (cells // self._groups),
            "observed": state["observed"].double(),
            "weights": self._own_weights().double(),
        }

    def radii(self, alphas: Sequence[Fraction], dependence: Dependence) -> tuple[Tensor, Tensor]:
        self._prune()
        (shared, samples), groups = dependence.shared(self._observed[0]), self._owners()[1]
        whole, weights = self._integer_weights(shared)
        reached = self._running(weights)
        radii = [
            self._first(reached > allowed[groups]).masked_fill_(allowed < 0, torch.inf)
            for allowed in allowed_misses(self._layout, whole, samples, alphas, dependence)
        ]
        found = torch.stack(radii).masked_fill_(samples == 0, torch.nan)
        return found, clusters_behind(samples, dependence)

    def _append(self, values: Tensor, places: Tensor, observed: Tensor) -> None:
        self._values.append(values)
        self._places.append(places + self._rows * self._cells)
        self._observed.append(observed)
        self._rows += len(observed)
        self._unsorted += len(values) + 1
        if self._unsorted > len(self._values[0]):
            self._prune()

    def _prune(self) -> None:
        """Order the entries by group and then downwards, raise the floors, and drop the rest."""
        if not self._unsorted:
            return
        order = torch.cat(self._values).argsort(descending=True)
        self._take(order[self._group_of(torch.cat(self._places)[order]).argsort(stable=True)])
        self._observed = [torch.cat(self._observed)]
        rows, groups = self._owners()
        shares = self._running(self._own_weights().double() / self._observed[0][rows, groups])
        self._floor = self._first(shares > self._samples_to_keep)
        self._take(above(self._values[0], self._floor[groups]))
        self._unsorted = 0

    def _take(self, index: Tensor) -> None:
        """Keep these entries, in one part."""
        self._values = [torch.cat(self._values)[index]]
        self._places = [torch.cat(self._places)[index]]

    def _group_of(self, places: Tensor) -> Tensor:
        return places % self._cells // self._layout.parts

    def _owners(self) -> tuple[Tensor, Tensor]:
        """The sample and the group of each entry."""
        return self._places[0] // self._cells, self._group_of(self._places[0])

    def _own_weights(self) -> Tensor:
        places = self._places[0]
        weights = self._layout.integer_weights(places.device)
        return torch.ones_like(places) if weights is None else weights[places % self._cells]

    def _integer_weights(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        """What stands for all of a sample's group, and each entry's part of that."""
        whole, factors = common_whole(observed)
        weights = self._own_weights()
        return whole, weights if factors is None else weights * factors[self._owners()]

    def _running(self, weights: Tensor) -> Tensor:
        """The sum of the ordered entries' weights from the start of each one's group."""
        groups, totals = self._group_of(self._places[0]), weights.cumsum(0)
        return totals - (totals - weights)[torch.searchsorted(groups, groups)]

    def _first(self, chosen: Tensor) -> Tensor:
        """Each group's largest chosen score, or its floor if that is larger."""
        groups, values = self._group_of(self._places[0])[chosen], self._values[0][chosen]
        none = torch.full_like(self._floor, torch.nan)
        return none.scatter_reduce_(0, groups, values, "amax", include_self=False).fmax(self._floor)


def above(scores: Tensor, floor: Tensor) -> Tensor:
    """A NaN floor is none yet, and a NaN score is missing."""
    return ~((scores <= floor) | scores.isnan())
