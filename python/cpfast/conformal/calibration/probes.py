"""A few cells that stand for the field, in the checks of what a band assumes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import to_device
from cpfast.conformal.guarantees import Guarantee
from cpfast.kernels import Source
from cpfast.samples.dependence import are_dependent, centred_ranks, cluster_means, correlation_time
from cpfast.samples.stored import Tile

_CELLS, _TRIES = 64, 4096
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and follow no grid's rows.
_SCORES, _LEAST_CELLS = 2**16, 8  # Many samples need few cells.
_TOP_FIFTH = 0.3  # As a centred rank.


class Probes:
    """They depend on the field and its mask alone, so all batches, tiles and ranks share them."""

    def __init__(self, whole: Guarantee, tile: Tile | None = None) -> None:
        size = math.prod(whole.field)
        tries = (np.arange(_TRIES) * _GOLDEN % 1 * size).astype(np.int64)
        tries = tries[np.sort(np.unique(tries, return_index=True)[1])]
        if whole.mask is not None:
            tries = tries[whole.flatten(whole.mask.cpu()).numpy()[tries]]
        cells, self._group = tries[:_CELLS], whole.group
        self.groups, self._pooled = cells // whole.group, whole.parts > 1
        self._inside = np.ones(len(cells), bool)
        if tile:
            arranged = [(whole.field[axis], tile[axis]) for axis in whole.order]
            places = np.unravel_index(cells, [length for length, _ in arranged])
            places = tuple(own - cut.start for own, (_, cut) in zip(places, arranged, strict=True))
            sizes = [cut.stop - cut.start for _, cut in arranged]
            cells = np.ravel_multi_index(places, sizes, mode="clip")
            self._inside = (np.array(np.unravel_index(cells, sizes)) == places).all(0)
        self._cells = cells

    @property
    def own_groups(self) -> NDArray[Any]:
        """Those of the probes, counted within the tile."""
        return self._cells // self._group

    def of_cells(self, source: Source) -> Tensor:
        """[n, probes]: the arranged source's scores, and NaN outside the tile."""
        return self._scores(source, self._cells)

    def of_ranked(self, source: Source) -> Tensor:
        """The same for the scores that a radius is chosen from."""
        return self._scores(source, self._cells if self._pooled else self.own_groups)

    def in_time(
        self, scores: Tensor, dates: Tensor, clusters: Tensor, strata: Tensor
    ) -> tuple[float, Fraction] | None:
        """If neighbours in time depend on each other: how many are worth one, and `Dependence.tau`.

        The second is smaller if a pool averages over cells that err apart. It is also less by a
        half, which rounding the rank up adds again.
        """
        count = len(scores)
        distinct = np.sort(np.unique(self.groups, return_index=True)[1])
        used = np.arange(len(self.groups)) if self._pooled else distinct
        used = used[: max(_LEAST_CELLS, _SCORES // count)]
        values, ranks = scores.cpu().numpy()[:, used], np.empty((count, len(used)))
        for stratum in strata.unique().tolist():
            rows = (strata == stratum).numpy()
            ranks[rows] = centred_ranks(values[rows])

        def in_order(columns: NDArray[Any], groups: Sequence[Any]) -> NDArray[Any]:
            by_group = cluster_means(columns.T, np.asarray(groups), np.zeros(len(used))).T
            return cluster_means(by_group, clusters.numpy(), dates.numpy())

        groups = self.groups[used].tolist()
        if not len(used) or not are_dependent(in_order(ranks, groups)):
            return None
        large = np.where(np.isnan(ranks), np.nan, ranks > _TOP_FIFTH)
        missed, by_cell = in_order(large, groups), in_order(large, range(len(used)))
        time = round(correlation_time(missed), 2)
        share = np.nanmean((missed - 0.2) ** 2) / np.nanmean((by_cell - 0.2) ** 2)
        return time, max(Fraction(1), Fraction(round(100 * time * min(1.0, share)) - 50, 100))

    def _scores(self, source: Source, columns: NDArray[Any]) -> Tensor:
        device = source.truth.device
        index, outside = (to_device(torch.from_numpy(x), device) for x in (columns, ~self._inside))
        taken = (None if x is None else x.index_select(1, index) for x in source.operands)
        return kernels.scores(Source._make([source.score, *taken])).masked_fill_(outside, torch.nan)
