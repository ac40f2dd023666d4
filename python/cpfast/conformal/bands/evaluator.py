"""A band's evaluation from batches."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from cpfast.arrays.convert import Data
from cpfast.conformal.bands.applying import Applied, apply_by_field, tallies_together
from cpfast.conformal.bands.band import Band, FieldBands, cores_by_field
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.evaluation import Evaluation, Recount, evaluations_of, target_of
from cpfast.conformal.bands.part import part_of
from cpfast.conformal.bands.scorecard import axes_kept
from cpfast.conformal.tally import Tally, TallyState
from cpfast.errors import public
from cpfast.fits.fitted import fit_fingerprint
from cpfast.forks import locked
from cpfast.samples.forms import Axes
from cpfast.samples.partitioned import Partitioned
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption
from cpfast.streaming.accumulator import (
    Accumulator,
    check_alike,
    check_same_fields,
    fingerprint,
    join_fields,
    labels_fingerprint,
    split_fields,
)
from cpfast.streaming.distributed import Packet

_FACTS = ("part", "tensors", "labelled", "clusters", "weighted", "by")


@dataclass(eq=False)
class _Field:
    """What the first batch has fixed, and the counts so far."""

    core: BandCore
    part: dict[str, Any]
    """The positions in the band's field that the batches hold, as JSON has them."""
    tensors: bool
    labelled: bool
    clusters: bool
    weighted: bool
    by: list[int] | None
    state: TallyState = field(default_factory=TallyState)

    @property
    def shared(self) -> dict[str, Any]:
        """What every batch must repeat."""
        given = {"clusters": self.clusters, "weights": self.weighted}
        words = {name: "given" if present else "left out" for name, present in given.items()}
        return {"the part": self.part, "by": self.by, **words}


@public
class Evaluator(Accumulator):
    """Takes test batches and gives what `band.evaluate` would give on them all.

    Counts are exact, and sums of widths agree to rounding.

    Args:
        band: The band to evaluate, or `FieldBands`.
        by: The dimensions of the scorecard that the result's `to_dataset` will be asked for.

    Examples:
        >>> band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)))  # a radius of 1
        >>> evaluator = cpfast.Evaluator(band)
        >>> for error in (0.5, 3.0):
        ...     _ = evaluator.update(np.zeros((5, 2)), np.full((5, 2), error))
        >>> evaluator.result().coverage
        0.5
    """

    def __init__(self, band: Band | FieldBands, *, by: Axes | None = None) -> None:
        if not isinstance(band, Band | FieldBands):
            raise TypeError(f"band is a {type(band).__name__}. Pass what calibrate returned.")
        self._band, self._cores = band, cores_by_field(band)
        self._by = tuple(by) if isinstance(by, Iterator) else by
        self._cores.map(self._axes_of)  # Refuses wrong names now.
        self._together = isinstance(band, FieldBands) and band.together
        self._fields: Partitioned[_Field] = Partitioned()

    def update(
        self,
        pred: Prediction,
        truth: Data,
        *,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        clusters: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Self:
        """Add a batch [n, *field], with the arguments of `Band.evaluate`, and return self.

        A batch that is refused changes nothing. Give `clusters` and `weights` with every batch or
        with none. A cluster may span batches, so its label must be the same in each.
        """
        applied = apply_by_field(
            self._cores, pred=pred, truth=truth, scale=scale, mask=mask, weights=weights,
            strata=strata, clusters=clusters, history=history, features=features,
        )  # fmt: skip
        applied = applied.map(lambda own: replace(own, by=self._axes_of(own.core)))
        tallies = tallies_together(applied) if self._together else applied.map(Applied.tally)

        def described(own: Applied) -> _Field:
            part = {dim: np.asarray(x).tolist() for dim, x in own.samples.part.items()}
            samples, clustered = own.samples, own.samples.by_sample("clusters") is not None
            return _Field(
                own.core, part, samples.schema.tensors, samples.form.is_labelled, clustered,
                own.is_weighted, None if own.by is None else [*own.by],
            )  # fmt: skip

        self._add(applied.map(described), tallies, "this batch")
        return self

    @locked
    def result(self) -> Any:
        """Return the evaluation of the samples so far, as the band's `evaluate` gives it.

        More samples may follow.
        """
        if not self._samples:
            raise ValueError("there are no samples yet. Call update first.")

        def evaluation(own: _Field) -> Evaluation:
            tally = own.state.finish()
            example = tally.cells if own.tensors else None
            recount = Recount(None if own.by is None else (*own.by,))
            return Evaluation(
                own.core.guarantee,
                tally,
                target_of(own.core),
                example,
                own.labelled,
                recount=recount,
            )

        return evaluations_of(self._fields.map(evaluation), together=self._together)

    def __repr__(self) -> str:
        return f"Evaluator({self._samples} samples for {self._band!r})"

    def _axes_of(self, core: BandCore) -> tuple[int, ...] | None:
        among = [other.guarantee for other in self._cores.values()]
        return None if self._by is None else axes_kept(core.guarantee, self._by, among)

    @locked
    def _add(self, fields: Partitioned[_Field], tallies: Partitioned[Tally], other: str) -> None:
        if self._samples:
            check_same_fields(self._fields, fields, other)
            self._fields.map(lambda x, y: check_alike(x.shared, y.shared, other), fields)
        else:
            self._fields = fields
        self._fields.map(lambda own, tally: own.state.add(tally), tallies)
        self._samples = max(own.state.samples for own in self._fields.values())

    def _packet(self) -> Packet:
        def packet(own: _Field) -> Packet:
            facts = {name: getattr(own, name) for name in _FACTS}
            return Packet(facts, own.state.finish().tensors())

        facts, tensors = join_fields(self._fields.map(packet)) if self._samples else ({}, {})
        return Packet(facts | {"settings": self._settings()}, tensors)

    def _settings(self) -> dict[str, Any]:
        cores = self._cores.values()
        arrays = [(*x.radii, x.guarantee.mask, x.guarantee.weights) for x in cores]
        return {
            "band": repr(self._band),
            "radius": fingerprint(*(array for own in arrays for array in own)),
            "the labelling": [labels_fingerprint(core.spec.schema.labels) for core in cores],
            "fitted scale": [fit_fingerprint(core.spec.fitted) for core in cores],
        }

    def _absorb(self, packet: Packet) -> None:
        check_alike(self._settings(), packet.facts["settings"])
        if not packet.tensors:
            return

        def described(own: Packet, core: BandCore) -> _Field:
            part = own.facts["part"]
            core = part_of(core, part) if part else core
            return _Field(core, *(own.facts[name] for name in _FACTS))

        packets = split_fields(packet)
        self._add(
            packets.map(described, self._cores),
            packets.map(lambda x: Tally.of(x.tensors)),
            "the other",
        )

    def _blank(self) -> Self:
        return type(self)(self._band, by=self._by)

    def _home(self) -> torch.device | None:
        return next((own.state.device for own in self._fields.values()), None)
