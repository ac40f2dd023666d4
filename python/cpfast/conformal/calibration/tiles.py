"""One pass over stored samples, with a state for each tile: here in turn, or in dask's tasks."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.coinciding import summed_spreads
from cpfast.conformal.spec import BandSpec
from cpfast.samples.batch import Batch
from cpfast.samples.chunks import Cuts
from cpfast.samples.stored import Piece, Stored, Tile
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

Finish = Callable[[RadiusState, Findings], Any]


class Keeping(NamedTuple):
    """What each tile's `RadiusState` is made with."""

    alpha: Fraction
    max_samples: int
    keep_all: bool


class _Summary(NamedTuple):
    """What a tile tells of the whole field."""

    tile: Tile
    survey: Survey
    spreads: Tensor | None
    floored: bool
    nbytes: int


@dataclass(eq=False)
class Outcome:
    """What a pass has found."""

    survey: Survey
    tau: Fraction | None
    """The one that the tiles were finished with. A single tile needs none, and finds its own."""
    spreads: Tensor | None = None
    """An ensemble's, summed over the samples, while their floor is unknown."""
    floored: bool = False
    """Whether any score depends on that floor."""
    state_bytes: list[int] = field(default_factory=list)
    results: list[tuple[Tile, Any]] = field(default_factory=list)

    def join(self, part: _Summary) -> None:
        self.survey.join(part.tile, part.survey)
        self.state_bytes.append(part.nbytes)
        self.floored |= part.floored
        if part.spreads is not None:
            if self.spreads is None:
                self.spreads = part.spreads.new_zeros(self.survey.spec.schema.field)
            self.spreads[part.tile] = part.spreads


class _TileState:
    """The samples of one tile so far. `blank` is the tile's survey, which stays empty."""

    def __init__(
        self, tile: Tile, blank: Survey, keeping: Keeping, like: Any, room: int | None = None
    ) -> None:
        self._facts = {"tile": tile, "blank": blank, "keeping": keeping}
        self._spreads: Tensor | None = None
        self._floored, (alpha, count, keep_all) = False, keeping
        self.state = RadiusState(
            blank.blank(), alpha, count, like.dtype, like.device, keep_all=keep_all, room=room
        )

    @classmethod
    def of(cls, packets: Iterable[Packet]) -> "_TileState":
        parts = [*packets]
        tile, blank, keeping, like = (
            parts[0].facts[x] for x in ("tile", "blank", "keeping", "like")
        )
        whole = cls(tile, blank, keeping, like, sum(part.facts["samples"] for part in parts))
        for facts, tensors in parts:
            whole.state.merging(tensors, facts["samples"])()
            whole._note(tensors.get("spreads"), facts["floored"])
        return whole

    def add(self, batch: Batch) -> None:
        spec = self.state.spec
        batch = spec.centred(batch)
        if spec.needs_floor and spec.floor is None:
            floored = self._floored or bool(spec.needing_floor(batch).any())
            self._note(summed_spreads(batch).cpu(), floored)
        self.state.add(spec.scaled_to_calibrate(batch))

    def packet(self) -> Packet:
        state, spreads = self.state, {} if self._spreads is None else {"spreads": self._spreads}
        facts = {"like": state.like, "samples": state.survey.samples, "floored": self._floored}
        return Packet(self._facts | facts, state.tensors() | spreads)

    def summary(self) -> _Summary:
        tile, state = self._facts["tile"], self.state
        return _Summary(tile, state.survey, self._spreads, self._floored, state.nbytes)  # type: ignore[arg-type]

    def finished(self, finish: Finish, tau: Fraction | None) -> Any:
        return finish(self.state, self.state.survey.conclude(tau))

    def _note(self, spreads: Tensor | None, floored: bool) -> None:
        if spreads is not None:
            self._spreads = spreads if self._spreads is None else self._spreads + spreads
        self._floored |= floored


def in_turn(
    pieces: Iterable[Piece], spec: BandSpec, keeping: Keeping, finish: Finish, tau: Fraction | None
) -> Outcome:
    """Each tile's state is dropped before the next is begun."""
    outcome = Outcome(Survey(spec), tau)
    for tile, span, batch in pieces:
        if span.start == 0:
            own = _TileState(tile, Survey.of_tile(spec, tile), keeping, batch)
        own.add(batch)
        if span.stop == keeping.max_samples:
            outcome.join(own.summary())
            outcome.results.append((tile, own.finished(finish, tau)))
            own.state.strata.clear()
    return outcome


def in_tasks(
    source: Stored,
    cuts: Cuts,
    spec: BandSpec,
    keeping: Keeping,
    finish: Finish,
    tau: Fraction | None,
) -> Outcome:
    """The workers keep the states, and send back what `finish` makes of them."""
    tiles = [*itertools.product(*cuts[1:])]
    blanks = {_corner(tile): Survey.of_tile(spec, tile) for tile in tiles}
    parcels = tasks.merged(source, cuts, partial(_of_batch, blanks, keeping), _merged)
    # Only all tiles together show dependence in time. Small states wait for that, which spares a
    # second pass over the samples.
    waits = tau is not None and source.by_sample.get("dates") is not None and not keeping.keep_all
    summaries = [tasks.later(_summary_of, parcel) for parcel in parcels]
    joined = tasks.later(_joined, spec, summaries, tau, waits)
    used = joined["tau"] if waits else tau
    finishing = tasks.later(partial, _finished, finish, used)
    found, *results = tasks.computed(joined, *(finishing(parcel) for parcel in parcels))
    survey = Survey(spec)
    survey.merge(found.pop("survey"), keeping.max_samples, torch.device("cpu"))
    return Outcome(survey, **found, results=[*zip(tiles, results, strict=True)])


def _corner(tile: Tile) -> tuple[int, ...]:
    return tuple(cut.start for cut in tile)


def _of_batch(
    blanks: dict[tuple[int, ...], Survey], keeping: Keeping, tile: Tile, _: slice, batch: Batch
) -> Packet:
    blank, count = blanks[_corner(tile)], batch.shape[0]
    # Ranking so few samples would drop too few scores to be worth its time.
    few = count <= 2 * keeping.alpha * keeping.max_samples
    own = _TileState(tile, blank, keeping._replace(keep_all=keeping.keep_all or few), batch, count)
    own.add(batch)
    facts, tensors = own.packet()
    return Packet(facts | {"keeping": keeping}, tensors)


def _merged(packets: Iterable[Packet]) -> Packet:
    return _TileState.of(packets).packet()


def _summary_of(parcel: tasks.Parcel) -> _Summary:
    facts, tensors = parcel.opened()
    survey, spreads = facts["blank"].blank(), tensors.get("spreads")
    survey.merge(tensors, facts["samples"], torch.device("cpu"))
    return _Summary(facts["tile"], survey, spreads, facts["floored"], parcel.__sizeof__())


def _joined(
    spec: BandSpec, parts: Sequence[_Summary], tau: Fraction | None, finds_tau: bool
) -> dict[str, Any]:
    """The fields of an `Outcome`, without the spec that the client has already."""
    outcome = Outcome(survey := Survey(spec), tau)
    for part in parts:
        outcome.join(part)
    if finds_tau:
        outcome.tau = survey.conclude().tau
    if survey.gaps.mask() is spec.guarantee.mask and not bool(survey.gaps.dropped):
        survey.gaps.seen = None  # It has the field's size, and nothing to tell.
    found = vars(outcome) | {"survey": survey.tensors()}
    return {name: value for name, value in found.items() if name != "results"}


def _finished(finish: Finish, tau: Fraction | None, parcel: tasks.Parcel) -> Any:
    return _TileState.of([parcel.opened()]).finished(finish, tau)
