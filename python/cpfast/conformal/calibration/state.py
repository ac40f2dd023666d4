"""The scores that can still turn out to be a radius. Those of separate samples merge."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from cpfast.conformal.calibration.radii import Radii
from cpfast.conformal.guarantees.top_scores import AllScores, Kept
from cpfast.conformal.spec import BandSpec
from cpfast.samples.batch import Batch
from cpfast.samples.partitioned import Partitioned, by_stratum
from cpfast.samples.strata import Label, in_order, stored_labels

Commit = Callable[[], None]
"""Makes a change that has been prepared. Whatever could refuse the change has happened."""


@dataclass(eq=False)
class _Stratum:
    sides: list[Kept]
    samples: int = 0


class RadiusState:
    """For one field. With `keep_all` it keeps every score that a radius is chosen from, in order.

    Each stratum's state grows with its samples. Without strata it takes all its room at once, so
    that too large a one is refused at the start.
    """

    def __init__(
        self,
        spec: BandSpec,
        alpha: Fraction,
        max_samples: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        keep_all: bool = False,
    ) -> None:
        self._spec, self._alpha, self._max_samples = spec, alpha, max_samples
        self._keep_all = keep_all
        self.like = torch.empty(0, dtype=dtype, device=device)
        self.strata: Partitioned[_Stratum] = Partitioned((), "stratum")
        """In the order in which they first came."""

    @property
    def spec(self) -> BandSpec:
        if not self._spec.schema.strata:
            return self._spec
        return replace(self._spec, strata=in_order(self.strata))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._side_tensors().values())

    def add(self, batch: Batch) -> None:
        """The batch has the band's own centre and scale."""
        self.adding(batch)()

    def adding(self, batch: Batch) -> Commit:
        parts = by_stratum(batch, batch.strata).map(batch.rows)
        sources = {k: (part.shape[0], self._spec.sources(part)) for k, part in parts.items()}
        return self._changing(sources, lambda side, source: side.update(source))

    def merging(self, tensors: Mapping[str, Tensor], samples: int) -> Commit:
        """With another state's `tensors`, which are checked."""
        if (scorer := self._spec.scorer) is not None:
            field = self._spec.guarantee.example_field
            scorer.check_probe(field, self.like, tensors.get("score_probe"))
        labels: Sequence[Label | None] = [None]
        counts = [samples]
        if self._spec.schema.strata:
            labels = stored_labels(tensors["strata"].cpu().numpy().tobytes())
            counts = tensors["strata_samples"].tolist()
            if len(counts) != len(labels) or sum(counts) != samples or min(counts) < 1:
                raise ValueError(f"the strata's samples do not add up to {samples}.")
        by_side: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, side = key.partition(".")
            by_side.setdefault(side, {})[name] = tensor.to(self.like.device)
        sides, blank, states = len(self._spec.kinds), self._new_side(0), {}
        for place, (label, count) in enumerate(zip(labels, counts, strict=True)):
            states[label] = count, [by_side.get(str(place * sides + i), {}) for i in range(sides)]
            if not all(blank.fits(state, count) for state in states[label][1]):
                raise ValueError("the kept scores do not match their settings.")
        return self._changing(states, lambda side, state: side.add(state))

    def as_meshes(self, spec: BandSpec) -> "RadiusState":
        """The same samples, which were of one size, for a spec that takes any."""
        cells, like = math.prod(spec.schema.field), self.like
        result = RadiusState(
            spec, self._alpha, self._max_samples, like.dtype, like.device, keep_all=self._keep_all
        )
        states = self.strata.map(lambda own: (own.samples, [x.as_meshes(cells) for x in own.sides]))
        result._changing(states, lambda side, state: side.add(state))()
        return result

    def radii(self, alphas: Sequence[Fraction]) -> Partitioned[Radii]:
        each_side = [alpha / len(self._spec.kinds) for alpha in alphas]
        return self.strata.map(lambda own: Radii.of([side.radii(each_side) for side in own.sides]))

    def all_scores(self) -> Partitioned[list[Tensor]]:
        """Each side's [n, groups, parts], if it keeps them all."""
        return self.strata.map(lambda own: [side.tensors()["scores"] for side in own.sides])

    def tensors(self) -> dict[str, Tensor]:
        """What `merging` takes. The sides are numbered through one stratum after another."""
        tensors = self._side_tensors()
        if (probe := self._spec.probe(self.like)) is not None:
            tensors["score_probe"] = probe
        if self.strata.is_split:
            text = bytearray(json.dumps([*self.strata]).encode())
            tensors["strata"] = torch.frombuffer(text, dtype=torch.uint8)
            counts = [stratum.samples for stratum in self.strata.values()]
            tensors["strata_samples"] = torch.tensor(counts, device="cpu")
        return tensors

    def _side_tensors(self) -> dict[str, Tensor]:
        sides = (side for stratum in self.strata.values() for side in stratum.sides)
        return {f"{k}.{i}": x for i, side in enumerate(sides) for k, x in side.tensors().items()}

    def _changing(
        self, parts: Mapping[Any, tuple[int, Sequence[Any]]], change: Callable[[Kept, Any], None]
    ) -> Commit:
        """`parts` has each stratum's number of new samples, and what `change` gives each side."""
        strata = {}
        for label in parts:
            room = self._max_samples if label is None else 0
            strata[label] = self.strata.get(label) or _Stratum(
                [self._new_side(room) for _ in self._spec.kinds]
            )

        def commit() -> None:
            for label, (count, sides) in parts.items():
                stratum = self.strata.setdefault(label, strata[label])
                for side, values in zip(stratum.sides, sides, strict=True):
                    change(side, values)
                stratum.samples += count

        return commit

    @torch.inference_mode(False)  # Or the state could be changed only within that mode.
    def _new_side(self, samples: int) -> Kept:
        """With room for so many samples."""
        guarantee = self._spec.guarantee
        if self._keep_all:
            return AllScores(guarantee, self.like)
        alpha = self._alpha / len(self._spec.kinds)
        try:
            return guarantee.new_state(alpha, self._max_samples, self.like, samples)
        except RuntimeError as error:
            raise ValueError(
                f"the state for max_samples = {self._max_samples} and field {guarantee.field} does "
                f"not fit in the memory of {self.like.device}. Lower max_samples, or calibrate a "
                "part of the field at a time."
            ) from error
