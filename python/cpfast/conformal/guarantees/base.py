"""What every guarantee has, and the table of their names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor

from cpfast.conformal.confidence import ConfidentRank
from cpfast.conformal.dependent import INDEPENDENT, Dependence, RaisedRank
from cpfast.conformal.guarantees.clustered import clustered_radii
from cpfast.conformal.guarantees.groups import Groups
from cpfast.conformal.guarantees.selecting import select
from cpfast.conformal.guarantees.top_scores import Kept, Largest, kept_depth
from cpfast.conformal.ranks import rank_for
from cpfast.conformal.tails import Tails
from cpfast.conformal.tally import Counts, Tally
from cpfast.kernels import Meshes, Rank, ScoreKind, Source
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch

GapRule = Literal["whole", "observed"]

GUARANTEES: dict[str, type["Guarantee"]] = {}
CAVEATS = {
    "part": "{}, if no truth is missing",
    "small part": "no guarantee, since all of its group's misses could lie in this part",
    "regridded": "no guarantee, since its radii were calibrated on another grid",
    "adapted": "no guarantee by itself, since its radii were adapted online",
}
"""What is left of a guarantee's words in a band that was made from another."""

_GROUP_BYTES = 40  # What a group needs beside its kept scores.
_FAST_DEPTH = 1024  # The time to keep one more score grows with the number kept.


@dataclass(eq=False)
class Reduced:
    """One side's scores that a radius is chosen from, `Guarantee.parts` for each group."""

    source: Any
    """A `Source`, or for a pool of meshes `Meshes`."""
    observed: Tensor | None = None
    """[n, groups]: the observed cells, if reducing has counted them."""


class Evidence(Protocol):
    """What a band's radii say of test samples. A guarantee judges its event from one of these."""

    def counts(self, batch: Batch) -> Counts:
        """How many truths lie within their bounds."""

    def within(self, batch: Batch) -> Tensor:
        """[n, *field]: which truths do."""

    def scores(self, batch: Batch) -> tuple[Source | Meshes, Tensor]:
        """The arranged scores, and each group's radius."""


@dataclass(frozen=True, eq=False)
class Guarantee(Groups, ABC):
    """An event about each group of cells, which holds with probability at least 1 − α.

    A subclass gives its `name`, `reduce`, `held` and `describe`. The other members have defaults
    that serve any guarantee which reduces a group's scores to one and then ranks the samples.
    """

    name: ClassVar[str]
    takes: ClassVar[frozenset[str]] = frozenset({"over"})
    """Those of over, fraction, weights, tails, Quantiles and meshes that it has a meaning for."""
    aside: ClassVar[str] = ""
    """What follows its name in a refusal, to say why."""
    has_bounds: ClassVar[bool] = True
    """Whether the event is about cells lying within intervals."""
    covers_cells: ClassVar[bool] = False
    """Whether its level is a chance or a share of single cells, and not of whole groups."""

    fraction: Fraction | None = None
    tails: Tails = "symmetric"
    confidence: Fraction | None = None
    """The chance, over calibration sets, with which the level holds for the set that was used."""
    gaps: GapRule = "whole"
    caveat: str | None = None
    """A key of `CAVEATS`."""
    clustered: bool = False
    """Whether the calibration samples came in clusters, which are then what is counted."""
    whole_only: bool = False
    """Whether calibration samples with gaps were left out."""
    correlation_time: float | None = None
    """How many of those are worth one independent one, if they depend on each other in time."""
    largest_ratio: float | None = None
    """The likelihood ratio up to which it holds, under a shift."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if cls.name in GUARANTEES:
                raise ValueError(f"There is already a guarantee called {cls.name!r}.")
            GUARANTEES[cls.name] = cls

    @abstractmethod
    def reduce(self, source: Source) -> tuple[Tensor, Tensor | None]:
        """[n, groups]: the least radius at which the event holds, and NaN if nothing was seen.
        With it comes the observed weight, if that is at hand."""

    def reduce_meshes(self, meshes: Meshes) -> Tensor:
        """`reduce` for samples of different sizes. One that `takes` meshes defines it."""
        raise NotImplementedError

    @abstractmethod
    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        """Whether the event held in groups with these integer weights of cells."""

    @abstractmethod
    def describe(self, group: str, level: str) -> str:
        """The guarantee in words, given those for a group and such as "at least 90%"."""

    def in_words(self, alpha: Fraction) -> str:
        whole = len(self.over) == len(self.field)
        labels = self.schema.shown_labels
        axes = labels and tuple(labels.dims[axis - 1] for axis in self.over)
        group = "the field" if whole else f"each group over axes {axes or self.over}"
        if self.schema.meshes:
            group = "each channel" if self.over == (1,) else group
            group = "a mesh" if whole else f"{group} of a mesh"
        bound = "at least" if self.correlation_time is None else "about"
        words = self.describe(group, f"{bound} {percent(1 - alpha)}")
        if self.schema.meshes:
            words += ", counting the observed points of meshes like these"
        elif self.gaps == "observed":
            words += ", counting the observed cells under gaps like these"
        if self.whole_only:
            words += ", for samples like those that had no gaps"
        if self.clustered:
            words += ", for a sample of a new cluster"
        if self.largest_ratio is not None:
            words += f", if no likelihood ratio is above {self.largest_ratio:g}"
        if self.confidence is not None:
            words += f", with {percent(self.confidence)} confidence for this calibration set"
        return words if self.caveat is None else CAVEATS[self.caveat].format(words)

    @property
    def is_kept(self) -> bool:
        """False for a band that has lost its guarantee."""
        return self.caveat in (None, "part")

    @property
    def by_weight(self) -> str:
        return " by weight" if self.is_weighted else ""

    # Calibration.

    @property
    def parts(self) -> int:
        """The scores that a sample has in each group, once they are reduced."""
        return self.group if self.covers_cells else 1

    def rank(self, alpha: Fraction, dependence: Dependence = INDEPENDENT) -> Any:
        """The rank of the radius among a group's reduced scores."""
        usual = self._usual_rank(alpha)
        return usual if dependence.is_none else RaisedRank(alpha, usual, dependence)

    def loss(self, alpha: Fraction, count: int, dependence: Dependence) -> Fraction:
        """The most that the missed shares of so many samples may add up to."""
        return RaisedRank(alpha, self._usual_rank(alpha), dependence).loss(count)

    def _usual_rank(self, alpha: Fraction) -> Rank | ConfidentRank:
        return rank_for(alpha, self.confidence, tails=2 if self.tails == "split" else 1)

    def reduced(self, source: Source | Meshes) -> Reduced:
        if self.covers_cells:
            return Reduced(source)  # The kernels score as they select, so no scores are formed.
        meshes = isinstance(source, Meshes)
        scores, observed = (self.reduce_meshes(source), None) if meshes else self.reduce(source)  # type: ignore[arg-type]
        values = Source(ScoreKind.VALUE, scores.to(compute_dtype(source.operands)))
        return Reduced(values, observed if self.weights is None else None)

    def find_radii(
        self, source: Any, alphas: Sequence[Fraction], dependence: Dependence = INDEPENDENT
    ) -> tuple[Tensor, Tensor]:
        """From reduced scores: radii [alphas, groups], and the samples or clusters behind each."""
        if dependence.are_even or dependence.codes is None:
            radii, counts = select(source, [self.rank(alpha, dependence) for alpha in alphas])
            if dependence.codes is None or dependence.counts_tell(counts):
                return radii, dependence.clusters(counts)
        return clustered_radii(self, source, alphas, dependence)

    # Parts and other grids.

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        """What holds, and at which α, for cells that are only this share of each group's weight."""
        return replace(self, caveat="small part"), alpha

    def for_single_cells(self) -> "Guarantee":
        """The same for a part that has dropped every axis of `over`."""
        raise ValueError(
            f"guarantee {self.name!r} needs an axis to form its groups over, and the "
            "index drops the last of them. Keep it with a slice, as in 0:1 for 0."
        )

    def radius_growth(self, finer: float) -> float:
        """The factor on a radius for a grid with this many times the cells in a group."""
        return 1.0

    # Streaming.

    def new_state(self, alpha: Fraction, max_samples: int, like: Tensor, samples: int) -> Kept:
        """An empty state for one side, like this tensor, with room for `samples` to begin with."""
        depth = self.depth(alpha, max_samples)
        return Largest(self, depth, like, min(depth, samples))

    def depth(self, alpha: Fraction, max_samples: int) -> int:
        return kept_depth(self.rank(alpha), max_samples)

    def streams_fast(self, alpha: Fraction, max_samples: int) -> bool:
        """If not, it is far quicker to hold every sample's reduced scores and select once."""
        return self.depth(alpha, max_samples) <= _FAST_DEPTH

    def state_bytes(self, alpha: Fraction, max_samples: int, itemsize: int) -> float:
        """The most that one side's state takes for each cell."""
        return (self.depth(alpha, max_samples) * itemsize + _GROUP_BYTES) / self.group

    def entry_bytes(self, itemsize: int) -> float:
        """What adding a batch to the state takes for each of its entries."""
        return (2 * itemsize + 8) / self.group

    def batch_rows(self, alpha: Fraction, max_samples: int) -> int:
        """The samples that a batch needs, for a pass over the state to cost little beside it."""
        return 1

    # Evaluation.

    @property
    def event_axes(self) -> tuple[int, ...]:
        """The axes that one event spans."""
        return () if self.covers_cells else self.over

    @property
    def counted_together(self) -> int:
        """The consecutive cells that `Counts.by_group` adds up."""
        return self.group

    def tally(self, evidence: Evidence, batch: Batch) -> Tally:
        return self.tally_counts(evidence.counts(batch))

    def tally_counts(self, counts: Counts) -> Tally:
        covered, observed = counts.by_group
        seen = observed > 0
        events = torch.stack([(self.held(covered, observed) * seen).double(), seen.double()])
        return Tally(counts.cells, counts.widths, events.sum(1), events.sum(2))

    def contains(self, evidence: Evidence, batch: Batch) -> Tensor:
        """Whether each event held: [n, *field] less `event_axes`, in any shape of that order."""
        if self.covers_cells:
            return evidence.within(batch)
        covered, observed = evidence.counts(batch).by_group
        return self.held(covered, observed) & (observed > 0)


def guarantee_named(name: object) -> type[Guarantee]:
    if not isinstance(name, str) or name not in GUARANTEES:
        raise ValueError(f"guarantee is {name!r}. It must be one of {(*GUARANTEES,)}.")
    return GUARANTEES[name]


def rounded_up(share: Fraction) -> Fraction:
    """To three digits, for a miss rate that is to be shown."""
    scale = 10 ** (2 - math.floor(math.log10(share)))
    return Fraction(math.ceil(share * scale), scale)


def percent(share: Fraction) -> str:
    return f"{float(100 * share):.10g}%"
