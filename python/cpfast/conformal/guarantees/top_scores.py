"""The scores that a stream must keep: those that can still turn out to be a radius."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import on_huge_pages
from cpfast.conformal.confidence import ConfidentRank
from cpfast.conformal.dependent import Dependence
from cpfast.kernels import Rank, ScoreKind, Source
from cpfast.kernels.inputs import KEEP_BLOCK


class Ranking(Protocol):
    """What a state needs of its guarantee."""

    @property
    def radius_shape(self) -> tuple[int, ...]: ...
    @property
    def field(self) -> tuple[int, ...]: ...
    @property
    def parts(self) -> int: ...
    def integer_weights(self, device: torch.device) -> Tensor | None: ...
    def rank(self, alpha: Fraction, dependence: Dependence) -> Any: ...
    def loss(self, alpha: Fraction, count: int, dependence: Dependence) -> Fraction: ...
    def find_radii(
        self, source: Any, alphas: Sequence[Fraction], dependence: Dependence
    ) -> tuple[Tensor, Tensor]: ...


class Kept(Protocol):
    """The streaming state of one side of a band."""

    def update(self, source: Any) -> None:
        """Add a batch's reduced scores."""

    def forget(self, groups: Tensor) -> None:
        """Drop all that it has of the groups where this is true."""

    def tensors(self) -> dict[str, Tensor]:
        """The state, to save or to send."""

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        """Whether `state` could be the `tensors` of one like this, with that many samples."""

    def add(self, state: Mapping[str, Tensor]) -> None:
        """Merge another's `tensors`."""

    def as_meshes(self, cells: int) -> dict[str, Tensor]:
        """The `tensors` that the same samples would give as meshes with `cells` at each point."""

    def radii(self, alphas: Sequence[Fraction], dependence: Dependence) -> tuple[Tensor, Tensor]:
        """As `Guarantee.find_radii` returns them."""


def kept_depth(rank: Rank | ConfidentRank, max_samples: int) -> int:
    """How far the radius can lie from the largest score. The kernel keeps whole blocks."""
    return _in_blocks(max_samples + 1 - rank.among(max_samples))


def _in_blocks(scores: int) -> int:
    return max(1, -(-scores // KEEP_BLOCK)) * KEEP_BLOCK


class Largest:
    """Each group's largest reduced scores, up to `depth` of them. It grows as they come."""

    def __init__(self, guarantee: Ranking, depth: int, like: Tensor, room: int) -> None:
        self._guarantee, self._depth, self._rows = guarantee, depth, 0
        groups = math.prod(guarantee.radius_shape)
        self._kept = on_huge_pages(like.new_empty((_in_blocks(room), groups))).fill_(torch.nan)
        self._counts = like.new_zeros(groups, dtype=torch.int64)

    def update(self, source: Source) -> None:
        self._keep(source, self._counts)

    def forget(self, groups: Tensor) -> None:
        self._kept.masked_fill_(groups, torch.nan)
        self._counts.masked_fill_(groups, 0)

    def tensors(self) -> dict[str, Tensor]:
        return {"kept": self._kept, "counts": self._counts}

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        depth = len(state["kept"]) if "kept" in state and state["kept"].ndim else 0
        expected = {"kept": self._kept[:1].expand(depth, -1), "counts": self._counts}
        return min(samples, self._depth) <= depth <= self._depth and same_layout(state, expected)

    def add(self, state: Mapping[str, Tensor]) -> None:
        self._keep(Source(ScoreKind.VALUE, state["kept"]), self._counts.clone())
        self._counts += state["counts"]

    def _keep(self, source: Source, counts: Tensor) -> None:
        self._rows += len(source.truth)
        if (held := len(self._kept)) < min(self._rows, self._depth):
            depth = min(_in_blocks(max(self._rows, 2 * held)), self._depth)
            with torch.inference_mode(False):
                self._kept = torch.nn.functional.pad(
                    self._kept, (0, 0, 0, depth - held), value=torch.nan
                )
        kernels.keep_largest(source, self._kept, counts)

    def as_meshes(self, cells: int) -> dict[str, Tensor]:
        return self.tensors()

    def radii(self, alphas: Sequence[Fraction], dependence: Dependence) -> tuple[Tensor, Tensor]:
        counts = self._counts.clone()
        # A table by count spares the sort that finding the distinct counts would take.
        least, most = torch.stack(counts.aminmax()).tolist()
        ranks = [self._guarantee.rank(alpha, dependence) for alpha in alphas]
        tables = [[n - rank.among(n) for n in range(least, most + 1)] for rank in ranks]
        levels = counts.new_tensor(tables)[:, counts - least]
        radii = self._kept.gather(0, levels.clamp(min=0)).masked_fill_(levels < 0, torch.inf)
        return radii.masked_fill_(counts == 0, torch.nan), dependence.clusters(counts)


class AllScores:
    """Every score that a radius is chosen from, [n, groups, parts], in the order of the samples."""

    def __init__(self, guarantee: Ranking, like: Tensor) -> None:
        self._guarantee, self._like = guarantee, like
        self._parts: list[Tensor] = []

    def update(self, source: Source) -> None:
        self._parts.append(kernels.scores(source).unflatten(1, (-1, self._guarantee.parts)))

    def forget(self, groups: Tensor) -> None:
        self._parts = [part.masked_fill(groups[:, None], torch.nan) for part in self._parts]

    def tensors(self) -> dict[str, Tensor]:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return {"scores": self._parts[0]}

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        shape = (samples, math.prod(self._guarantee.radius_shape), self._guarantee.parts)
        return same_layout(state, {"scores": self._like.new_empty(()).expand(shape)})

    def add(self, state: Mapping[str, Tensor]) -> None:
        self._parts.append(state["scores"])

    def as_meshes(self, cells: int) -> dict[str, Tensor]:
        return self.tensors()

    def radii(self, alphas: Sequence[Fraction], dependence: Dependence) -> tuple[Tensor, Tensor]:
        return self._guarantee.find_radii(self.source(), alphas, dependence)

    def source(self) -> Source:
        return Source(ScoreKind.VALUE, self.tensors()["scores"].flatten(1))


def same_layout(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    given, wanted = (
        {name: (tensor.shape, tensor.dtype) for name, tensor in side.items()}
        for side in (state, expected)
    )
    return given == wanted
