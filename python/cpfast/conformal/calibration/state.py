"""The scores that can still turn out to be a radius. Those of separate samples merge."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, cast

import torch
from torch import Tensor

from cpfast.conformal.calibration.radii import Radii
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.dependent import INDEPENDENT, Dependence
from cpfast.conformal.guarantees.mesh_pool import MeshPool
from cpfast.conformal.guarantees.top_scores import AllScores, Kept
from cpfast.conformal.spec import BandSpec
from cpfast.errors import warn
from cpfast.kernels import ScoreKind, Source
from cpfast.samples.batch import Batch, rows_of
from cpfast.samples.partitioned import Partitioned, by_stratum
from cpfast.samples.strata import Label, in_order, stored_labels

Commit = Callable[[], None]
"""Makes a change that has been prepared. Whatever could refuse the change has happened."""


@dataclass(eq=False)
class _Stratum:
    sides: list[Kept]
    samples: int = 0
    order: Tensor | None = None
    """Of the kept samples as they came, if some were added late."""


class RadiusState:
    """For one field. With `keep_all` it keeps every score that a radius is chosen from, in order.
    Clusters need that, since a sample's weight is known only once its cluster is complete.

    Each stratum's state grows with its samples. Without strata it takes all its room at once, so
    that too large a one is refused at the start, unless it is given `room` for fewer samples.
    """

    def __init__(
        self,
        survey: Survey,
        alpha: Fraction,
        max_samples: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        keep_all: bool = False,
        room: int | None = None,
    ) -> None:
        self.survey, self._alpha, self._max_samples = survey, alpha, max_samples
        self.spec, self.keep_all = survey.spec, keep_all
        self._room = room or max_samples
        self.like = torch.empty(0, dtype=dtype, device=device)
        self.strata: Partitioned[_Stratum] = Partitioned((), "stratum")
        """In the order in which they first came."""

    def blank(self, spec: BandSpec) -> "RadiusState":
        like = self.like.dtype, self.like.device
        return RadiusState(
            Survey(spec), self._alpha, self._max_samples, *like, keep_all=self.keep_all
        )

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self._side_tensors() | self.survey.tensors()).values())

    def add(self, batch: Batch) -> None:
        """The batch has the band's own centre and scale."""
        self.adding(batch)()

    def adding(self, batch: Batch) -> Commit:
        sources, strata = self.spec.sources(batch), by_stratum(batch, batch.strata)
        sides, change = [*map(self.spec.guarantee.reduced, sources)], self._changing(strata)

        def commit() -> None:
            self._forget(self.survey.add(batch, sources[0], sides))
            for label, rows in strata.items():
                own = [rows_of(side.source, rows) for side in sides]
                change(label, len(own[0].truth), own, lambda side, source: side.update(source))

        return commit

    def merging(self, tensors: Mapping[str, Tensor], samples: int) -> Commit:
        """With another state's `tensors`, which are checked. That one may have kept all scores."""
        if (scorer := self.spec.scorer) is not None:
            field = self.spec.guarantee.example_field
            scorer.check_probe(field, self.like, tensors.get("score_probe"))
        labels: Sequence[Label | None] = [None]
        counts = [samples]
        if self.spec.schema.strata:
            labels = stored_labels(tensors["strata"].cpu().numpy().tobytes())
            counts = tensors["strata_samples"].tolist()
            if len(counts) != len(labels) or sum(counts) != samples or min(counts) < 1:
                raise ValueError(f"the strata's samples do not add up to {samples}.")
        by_side: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, dot, side = key.partition(".")
            if dot:
                by_side.setdefault(side, {})[name] = tensor.to(self.like.device)
        sides, states = len(self.spec.kinds), {}
        unranked = "scores.0" in tensors and not self.keep_all

        def their_kind() -> Kept:
            return AllScores(self.spec.guarantee, self.like) if unranked else self._new_side(0)

        known = None if unranked else next(iter(self.strata.values()), None)
        blank = their_kind() if known is None else known.sides[0]
        for place, (label, count) in enumerate(zip(labels, counts, strict=True)):
            states[label] = count, [by_side.get(str(place * sides + i), {}) for i in range(sides)]
            if not all(blank.fits(state, count) for state in states[label][1]):
                raise ValueError("the kept scores do not match their settings.")
        if not self.survey.fits(tensors, samples):
            raise ValueError("the record of the samples does not match their settings.")
        change = self._changing(states)

        def commit() -> None:
            ours, theirs = self.survey.merge(tensors, samples, self.like.device)
            self._forget(ours)

            def add(side: Kept, state: Mapping[str, Tensor]) -> None:
                if theirs is not None and bool(theirs.any()):
                    (whole := their_kind()).add(state)
                    whole.forget(theirs)
                    state = whole.tensors()
                if unranked:
                    side.update(Source(ScoreKind.VALUE, state["scores"].flatten(1)))
                else:
                    side.add(state)

            for label, (count, own) in states.items():
                change(label, count, own, add)

        return commit

    def as_meshes(self, spec: BandSpec) -> "RadiusState":
        """The same samples, which were of one size, for a spec that takes any."""
        cells, result = math.prod(spec.schema.field), self.blank(spec)
        log = {k: x for k, x in self.survey.tensors().items() if k not in ("seen", "dropped")}
        result.survey.merge(log, self.survey.samples, self.like.device)
        change = result._changing(self.strata)

        def add(side: Kept, grid: Kept) -> None:
            if isinstance(grid, AllScores) and not isinstance(side, AllScores):
                scores, grid = grid.source(), self._whole_pool()
                grid.update(scores)
            side.add(grid.as_meshes(cells))

        for label, own in self.strata.items():
            change(label, own.samples, own.sides, add)
        return result

    def conclude(self) -> Findings:
        """With the strata that have come."""
        found = self.survey.conclude()
        if self.spec.schema.strata:
            found.spec = replace(found.spec, strata=in_order(self.strata))
        return found

    def dependence(self, found: Findings) -> Partitioned[Dependence]:
        each = {label: found.dependence(label, own.samples) for label, own in self.strata.items()}
        known = each if self.keep_all else {k: replace(x, codes=None) for k, x in each.items()}
        return Partitioned(known, "stratum")

    def radii(self, alphas: Sequence[Fraction], found: Findings) -> Partitioned[Radii]:
        each_side = [alpha / len(self.spec.kinds) for alpha in alphas]

        def of_stratum(own: _Stratum, dependence: Dependence) -> Radii:
            radii = Radii.of([side.radii(each_side, dependence) for side in own.sides])
            if dependence.reached and dependence.codes is None:
                counts = own.sides[0].radii(each_side[:1], INDEPENDENT)[1]
                if not dependence.counts_tell(counts) and bool(radii.sides[0].isfinite().any()):
                    warn(
                        "the samples proved to be in clusters of different sizes, which only "
                        "clusters= can weigh exactly in a stream. The band keeps its guarantee, "
                        "but may be wider than it need be."
                    )
            return radii

        return self.strata.map(of_stratum, self.dependence(found))

    def all_scores(self) -> Partitioned[list[Tensor]]:
        """Each side's [n, groups, parts], if it keeps them all. The samples are as they came."""

        def of_stratum(own: _Stratum) -> list[Tensor]:
            sides = [side.tensors()["scores"] for side in own.sides]
            return sides if own.order is None else [side[own.order] for side in sides]

        return self.strata.map(of_stratum)

    def sized_scores(self) -> Partitioned[list[tuple[Tensor, Tensor | None]]]:
        """`all_scores`, each with the weights of its parts. Meshes are padded to one size."""
        guarantee = self.spec.guarantee
        if guarantee.covers_cells and guarantee.schema.meshes:
            return self.strata.map(lambda own: [cast(MeshPool, x).padded() for x in own.sides])
        sizes = guarantee.integer_weights(self.like.device) if guarantee.covers_cells else None
        sizes = None if sizes is None else sizes.view(-1, guarantee.parts)
        return self.all_scores().map(lambda sides: [(side, sizes) for side in sides])

    def tensors(self) -> dict[str, Tensor]:
        """What `merging` takes. The sides are numbered through one stratum after another."""
        tensors = self._side_tensors() | self.survey.tensors()
        if (probe := self.spec.probe(self.like)) is not None:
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

    def _forget(self, groups: Tensor | None) -> None:
        if groups is not None:
            for stratum in self.strata.values():
                for side in stratum.sides:
                    side.forget(groups)

    def _changing(self, labels: Iterable[Any]) -> Callable[..., None]:
        """Make room for these strata. The result changes each side of one by its own values."""
        strata = {}
        for label in labels:
            room = self._room if label is None else 0
            strata[label] = self.strata.get(label) or _Stratum(
                [self._new_side(room) for _ in self.spec.kinds]
            )

        def change(
            label: Any, count: int, sides: Sequence[Any], how: Callable[[Kept, Any], None]
        ) -> None:
            stratum = self.strata.setdefault(label, strata[label])
            for side, values in zip(stratum.sides, sides, strict=True):
                how(side, values)
            stratum.samples += count

        return change

    def _whole_pool(self) -> Kept:
        """At an α of 1, a pool drops nothing."""
        return self.spec.guarantee.new_state(Fraction(1), self._max_samples, self.like, 0)

    @torch.inference_mode(False)  # Or the state could be changed only within that mode.
    def _new_side(self, samples: int) -> Kept:
        """With room for so many samples."""
        guarantee = self.spec.guarantee
        if self.keep_all:
            ragged = guarantee.covers_cells and self.spec.schema.meshes
            return self._whole_pool() if ragged else AllScores(guarantee, self.like)
        alpha = self._alpha / len(self.spec.kinds)
        try:
            return guarantee.new_state(alpha, self._max_samples, self.like, samples)
        except RuntimeError as error:
            raise ValueError(
                f"the state for max_samples = {self._max_samples} and field {guarantee.field} does "
                f"not fit in the memory of {self.like.device}. Lower max_samples, or calibrate a "
                "part of the field at a time."
            ) from error
