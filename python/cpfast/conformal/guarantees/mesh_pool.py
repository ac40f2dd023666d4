"""The pool of scores for "average" on meshes."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.dependent import Dependence
from cpfast.conformal.guarantees.pool import Pool, above, allowed_misses, clusters_behind
from cpfast.conformal.guarantees.shares import common_units, observed_totals
from cpfast.conformal.guarantees.top_scores import Ranking
from cpfast.kernels import Meshes
from cpfast.kernels.mesh_table import by_rows


def radii_of_meshes(
    guarantee: Ranking, meshes: Meshes, alphas: Sequence[Fraction], dependence: Dependence
) -> tuple[Tensor, Tensor]:
    """As `pooled_radii`."""
    shared, samples = dependence.shared(observed_totals(meshes))
    whole, units = common_units(shared)

    def radius(allowed: Tensor) -> Tensor:
        return kernels.select_meshes(
            meshes, units, lambda pooled: (pooled - allowed).clamp(min=1), per_sample=False
        )[0]

    radii = map(radius, allowed_misses(guarantee, whole, samples, alphas, dependence))
    return torch.cat([*radii]), clusters_behind(samples, dependence)


class MeshPool(Pool):
    """A place tells only a score's sample and group, so each is kept with its weight."""

    def __init__(self, groups: Ranking, alpha: Fraction, max_samples: int, like: Tensor) -> None:
        super().__init__(groups, alpha, max_samples, like)
        self._weights = [like.new_empty(0, dtype=torch.float64)]
        self._observed = [self._observed[0].double()]

    def update(self, source: Any) -> None:
        for i, observed in enumerate(observed_totals(source).split(1)):
            scores = kernels.scores(source.source(i))
            chosen = above(scores, self._floor[:, None])
            weights = observed.new_ones(()).expand_as(scores)
            if source.weights is not None:
                weights = by_rows(source.weights[i])
                chosen &= weights > 0
            groups, cells = chosen.nonzero(as_tuple=True)
            self._weights.append(weights[groups, cells].double())
            self._append(scores[groups, cells], groups * self._layout.parts, observed)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"weights": self._weights[0]}

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        others = dict(state)
        weights, count = others.pop("weights", None), others.get("places", self._floor).numel()
        sound = weights is not None and (weights.shape, weights.dtype) == ((count,), torch.float64)
        return sound and super().fits(others, samples)

    def add(self, state: Mapping[str, Tensor]) -> None:
        self._weights.append(state["weights"])
        super().add(state)

    def padded(self) -> tuple[Tensor, Tensor]:
        """The kept scores and their weights as [n, groups, parts], padded with NaN and 0."""
        self._prune()
        rows, groups = self._owners()
        owners, order = (rows * self._groups + groups).sort(stable=True)
        places = torch.arange(len(owners), device=rows.device) - torch.searchsorted(owners, owners)
        shape = (self._rows, self._groups, 1 + int(places.amax()) if len(places) else 1)
        scores, weights = self._floor.new_full(shape, torch.nan), self._weights[0].new_zeros(shape)
        for padded, values in ((scores, self._values[0]), (weights, self._weights[0])):
            padded.view(-1, shape[2])[owners, places] = values[order]
        return scores, weights

    def _take(self, index: Tensor) -> None:
        super()._take(index)
        self._weights = [torch.cat(self._weights)[index]]

    def _own_weights(self) -> Tensor:
        return self._weights[0]

    def _integer_weights(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        whole, units = common_units(observed)
        return whole, kernels.whole_units(self._weights[0], units[self._owners()])
