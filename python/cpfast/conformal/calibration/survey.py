"""What the calibration samples show of a band's assumptions, beside their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cpfast.conformal.calibration.gaps import Gaps
from cpfast.conformal.calibration.probes import Probes
from cpfast.conformal.dependent import INDEPENDENT, Dependence
from cpfast.conformal.guarantees.base import Reduced
from cpfast.conformal.spec import BandSpec
from cpfast.kernels import Meshes, ScoreKind, Source
from cpfast.samples.batch import Batch
from cpfast.samples.identities import keys
from cpfast.samples.stored import Tile
from cpfast.samples.strata import Label

_OF_SAMPLES = {"keys": torch.int64, "key_strata": torch.int64, "dates": torch.float64}
_OFFSET_SHARE, _OFFSET_SAMPLES = 0.95, 10  # Of the mean squared error, and the fewest that show it.


class Survey:
    """Gaps, clusters, dependence in time, and a constant offset. Surveys merge, as states do.

    For each labelled sample the log has the keys of its cluster and its stratum and any date, and
    for each dated one the probes' scores.
    """

    def __init__(self, spec: BandSpec) -> None:
        self.spec, self.samples = spec, 0
        self._labelled = spec.schema.cell_labels is not None
        self.gaps = Gaps(spec.guarantee)
        self._log: dict[str, list[Tensor]] = {}
        self._errors: Tensor | None = None
        """[3, probes]: the count, the sum and the sum of squares of the signed errors."""

    @classmethod
    def of_tile(cls, whole: BandSpec, tile: Tile) -> "Survey":
        """It has those of the whole field's probes that lie within the tile."""
        survey = cls(whole.on_tile(tile))
        survey._probes = Probes(whole.guarantee, tile)
        survey._labelled = whole.schema.cell_labels is not None
        return survey

    def blank(self) -> "Survey":
        survey = Survey(self.spec)
        survey._probes, survey._labelled = self._probes, self._labelled
        return survey

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self.spec.guarantee)

    def add(
        self, batch: Batch, source: Source | Meshes, sides: Sequence[Reduced], *, wait: bool = False
    ) -> Tensor | None:
        """`sides` came from the batch, and the first from `source`. See `Gaps.drop_partial`."""
        stale, count = None, batch.shape[0]
        self.samples += count
        if isinstance(source, Source) and self.spec.guarantee.group > 1:
            self._forget(stale := self.gaps.drop_partial(source, sides, wait=wait))
        dates = None if batch.dates is None or batch.meshes else batch.dates
        known = (batch.clusters, batch.names, None if dates is None else dates.view(torch.int64))
        if (own := next((x for x in known if x is not None), None)) is not None:
            strata = batch.strata
            new = {
                "keys": own,
                "key_strata": own.new_zeros(count)
                if strata is None
                else torch.from_numpy(keys(strata.labels)[strata.codes]),
                "dates": own.new_full((count,), torch.nan, dtype=torch.float64),
            }
            if dates is not None:
                new |= {"dates": dates, "probes": self._probes.of_ranked(sides[0].source)}
            self._append(new)
        # Only labelled arrays, which may hold anomalies beside absolute values, pay for this.
        if self._labelled and source.score == ScoreKind.ABSOLUTE:
            assert isinstance(source, Source)
            signed = source._replace(score=ScoreKind.ABOVE, scale=None)
            errors = self._probes.of_cells(signed).double()
            finite = errors.isfinite()
            errors.masked_fill_(~finite, 0.0)
            self._add_errors(torch.stack([finite.double(), errors, errors.square()]).sum(1))
        return stale

    def tensors(self) -> dict[str, Tensor]:
        self._log = {k: x if len(x) == 1 else [torch.cat(x)] for k, x in self._log.items()}
        seen = self.gaps.seen
        dropped = None if seen is None else seen.new_zeros(1) | self.gaps.dropped
        others = {"errors": self._errors, "seen": seen, "dropped": dropped}
        present = {name: tensor for name, tensor in others.items() if tensor is not None}
        return {name: parts[0] for name, parts in self._log.items()} | present

    def fits(self, state: Mapping[str, Tensor], samples: int) -> bool:
        """Whether `state` could have the `tensors` of one like this, with that many samples."""
        guarantee, layout = self.spec.guarantee, dict[str, Any]()
        if "keys" in state:
            logged = min(state["keys"].numel(), samples)
            layout = {name: ((logged,), dtype) for name, dtype in _OF_SAMPLES.items()}
            if dated := int(state.get("dates", state["keys"]).isfinite().sum()):
                layout["probes"] = ((dated, len(self._probes.groups)), None)
        if "errors" in state:
            layout["errors"] = ((3, len(self._probes.groups)), torch.float64)
        if "seen" in state:
            groups = (torch.Size(guarantee.radius_shape).numel(), guarantee.group)
            layout |= {"seen": (groups, torch.bool), "dropped": ((1,), torch.bool)}
        return all(
            name in state and state[name].shape == shape and dtype in (None, state[name].dtype)
            for name, (shape, dtype) in layout.items()
        )

    def merge(
        self, state: Mapping[str, Tensor], samples: int, device: torch.device
    ) -> tuple[Tensor | None, Tensor | None]:
        """Add another's `tensors`. Return the groups in which our samples, and theirs, no longer
        count."""
        ours = theirs = None
        self.samples += samples
        if "seen" in state:
            seen = state["seen"].to(device)
            self._forget(ours := self.gaps.merge(seen))
            self.gaps.dropped = state["dropped"][0].to(device) | self.gaps.dropped
            theirs = self.gaps.lacking(seen)
        if "keys" in state:
            new = {name: state[name].cpu() for name in _OF_SAMPLES}
            if "probes" in state:
                new["probes"] = self._without(state["probes"].to(device), theirs)
            self._append(new)
        if "errors" in state:
            self._add_errors(state["errors"].to(device))
        return ours, theirs

    def join(self, tile: Tile, other: "Survey") -> None:
        """Take in the survey of the same samples on one tile."""
        state, guarantee = other.tensors(), self.spec.guarantee
        if "probes" in state and "probes" in self._log:
            state["probes"] = state["probes"].fmax(self._log["probes"][0])
        self._log, self.samples = {name: [state[name]] for name in other._log}, other.samples
        if "errors" in state:
            self._add_errors(state["errors"])
        if (seen := other.gaps.seen) is not None:
            if self.gaps.seen is None:
                self.gaps.seen = seen.new_zeros((*guarantee.field,)).view(-1, guarantee.group)
            arranged = self.gaps.seen.view([guarantee.field[axis] for axis in guarantee.order])
            box = arranged[tuple(tile[axis] for axis in guarantee.order)]
            box.copy_(seen.view(box.shape))
            self.gaps.dropped = other.gaps.dropped | self.gaps.dropped

    def rename(self, names: Tensor, clusters: Tensor, *, are_times: bool) -> None:
        """Put the samples of each name into that cluster. Only `are_times` leaves them dated."""
        log, (names, order) = self.tensors(), names.sort()
        keys = clusters[order[torch.searchsorted(names, log["keys"])]]
        if are_times:
            self._log |= {"keys": [keys], "dates": [keys.double()]}
            return
        dates = torch.full_like(log["dates"], torch.nan)
        self._log = {"keys": [keys], "key_strata": [log["key_strata"]], "dates": [dates]}

    def conclude(self, tau: Fraction | None = None) -> "Findings":
        """A tile is told `Dependence.tau`, since it has only some of the probes."""
        guarantee, log = self.spec.guarantee, self.tensors() if self._log else {}
        changes: dict[str, Any] = {}
        if (mask := self.gaps.mask()) is not guarantee.mask:
            changes["mask"] = mask
        if bool(self.gaps.dropped):
            changes["whole_only"] = True
        if log and len(log["keys"].unique()) < len(log["keys"]):
            changes["clustered"] = True
        spec = self.spec
        if "probes" in log and tau is None:
            dated = log["dates"].isfinite()
            dates, clusters, strata = (log[name][dated] for name in ("dates", "keys", "key_strata"))
            spec = replace(spec, dates=dates.unique())
            if found := self._probes.in_time(log["probes"], dates, clusters, strata):
                changes["correlation_time"], tau = found
        if self._errors is not None:
            spec = replace(spec, offset=_is_offset(self._errors.cpu()))
        return Findings(spec.changed(**changes) if changes else spec, self, log, tau or Fraction(1))

    def _append(self, new: Mapping[str, Tensor]) -> None:
        for name, rows in new.items():
            self._log.setdefault(name, []).append(rows.clone())

    def _add_errors(self, errors: Tensor) -> None:
        self._errors = errors if self._errors is None else self._errors + errors

    def _forget(self, stale: Tensor | None) -> None:
        if stale is not None and "probes" in self._log:
            self._log["probes"] = [self._without(torch.cat(self._log["probes"]), stale)]

    def _without(self, probes: Tensor, stale: Tensor | None) -> Tensor:
        if stale is None:
            return probes
        groups = torch.from_numpy(self._probes.own_groups).to(stale.device, non_blocking=True)
        return probes.masked_fill(stale[groups], torch.nan)


class Findings:
    """What a survey has shown. `spec` states it, and `dependence` corrects the ranks for it."""

    def __init__(
        self, spec: BandSpec, survey: Survey, log: Mapping[str, Tensor], tau: Fraction
    ) -> None:
        self.spec, self.survey, self._log, self.tau = spec, survey, log, tau
        if spec.guarantee.correlation_time and spec.guarantee.confidence is not None:
            raise ValueError(
                "confidence needs independent samples, but neighbours in time have errors that "
                f"are far more alike than chance: about {spec.guarantee.correlation_time:.2g} "
                "are worth one. Leave it out, or pass clusters= with blocks of time that are "
                "several times as long as that."
            )

    def dependence(self, stratum: Label | None, count: int) -> Dependence:
        """Among the `count` samples of a stratum, in the order in which they came."""
        if not self.spec.guarantee.clustered:
            return INDEPENDENT if self.tau == 1 else Dependence(self.tau)
        own = self._log["key_strata"] == (0 if stratum is None else int(keys([stratum])[0]))
        return Dependence.of(self._log["keys"][own], count, self.tau)


def _is_offset(errors: Tensor) -> bool:
    """Whether the errors vary, but little beside their mean, in most cells."""
    count, total, squares = errors[:, (errors[0] >= _OFFSET_SAMPLES) & (errors[2] > 0)]
    return bool(_OFFSET_SHARE <= (total.square() / (count * squares)).median() < 1 - 1e-9)
