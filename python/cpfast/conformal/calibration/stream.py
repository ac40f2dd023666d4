"""One field of a calibrator: its options, and from the first batch on, its state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.convert import is_list_of_arrays, reads_meshes
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.calibration.state import Commit, RadiusState
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.calibration.waiting import Waiting
from cpfast.conformal.coinciding import summed_spreads
from cpfast.conformal.spec import BandOptions, BandSpec
from cpfast.fits.fitted import fit_fingerprint, schema_of
from cpfast.labels.labels import Labels
from cpfast.samples.forms import Form, form_of
from cpfast.samples.gather import Samples, gather
from cpfast.samples.grids import broadcast, broadcasts, further_tensor
from cpfast.samples.partitioned import by_stratum
from cpfast.samples.schema import Schema
from cpfast.samples.strata import check_batch_label
from cpfast.storage.entries import as_flag, read_members
from cpfast.streaming.accumulator import (
    check_alike,
    check_same_labels,
    fingerprint,
    labels_fingerprint,
)
from cpfast.streaming.distributed import Packet

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_FLAGS = ("scaled", "quantiles", "meshes", "own_weights", "strata", "keeps_members")
_BEFORE_FORMAT_4 = {"gaps": "whole", "keeps_members": False} | dict.fromkeys(
    ["limits", "period", "the period"]
)
_LENIENT = "lenient_"
_MASK = "the mask without a sample axis"


@dataclass(eq=False)
class Stream:
    """Nothing changes it but the commits that it hands out."""

    options: BandOptions
    alphas: Sequence[Fraction]
    max_samples: int
    together: bool
    state: RadiusState | None = None
    listed: bool = True
    """Whether every batch was a list, so that its samples may prove to be meshes."""
    clusters: bool = False
    spreads: Tensor | None = None
    """Those of an ensemble, summed over the samples."""
    waiting: Waiting = field(default_factory=Waiting)
    lenient: RadiusState | None = None
    """If lists of one size have had gaps: a state in which all of them count, as meshes do."""

    def gather(self, pred: Any, truth: Any, **arguments: Any) -> Samples:
        options = self.options
        expect, sample_dim = options.expected, options.sample_dim
        if self.state is not None:
            expect = replace(self.state.spec.schema, listed=self.listed, origin=Schema.origin)
            sample_dim = None
        weights = arguments.get("weights")
        meshes = options.meshes or is_list_of_arrays(weights) or reads_meshes(weights)
        if weights is not None and not meshes:
            raise ValueError(
                "here weights is for meshes, as a list with an array for each one in the list "
                "pred. Give weights that all samples share to Calibrator itself."
            )
        samples = (options.gather if self.state is None else gather)(
            pred,
            truth,
            expect=expect,
            sample_dim=sample_dim,
            meshes=weights is not None,
            **arguments,
        )
        if isinstance(name := arguments.get("strata"), str):
            check_batch_label(name, samples.by_sample("strata"), samples.form.samples)
        return samples

    def adding(self, samples: Samples) -> Commit:
        batch, mask, schema = samples.whole(), samples.shared.get("mask"), samples.schema
        like, clusters = (batch.dtype, batch.device), batch.clusters is not None
        state = self._state_for(schema, samples.form, mask, *like, clusters)
        if batch.device != state.like.device:
            raise ValueError(
                f"this batch is on {batch.device}, but the state is on {state.like.device}. Move "
                "the batch there, or load the state with device=."
            )
        given = {"precision": _name_of(batch.dtype)} | _flags(schema)
        check_alike(_settings_of(state, with_field=False), given, "this batch")
        spec, waiting, spreads = state.spec, Waiting(), None
        batch = spec.centred(batch)
        if spec.needs_floor:
            spreads, waits = summed_spreads(batch), spec.needing_floor(batch).cpu()
            if waits.any():
                every = torch.arange(len(waits), device="cpu")
                for label, rows in by_stratum(batch, batch.strata).items():
                    own = every[rows if isinstance(rows, slice) else rows.cpu()]
                    if (held := waits[own]).any():
                        waiting.add(label, batch.rows(own[held]), (~held).cumsum(0)[held])
                batch = batch.rows(every[~waits])
        lenient = self._lenient_for(
            state, schema.listed, lambda: batch.mask is not None or bool(batch.truth.isnan().any())
        )
        changes = []
        if batch.shape[0]:
            scaled = spec.scaled_to_calibrate(batch)
            changes = [own.adding(scaled) for own in (state, lenient) if own is not None]
        return self._committing(state, lenient, schema.listed, clusters, changes, spreads, waiting)

    def merging(self, packet: Packet) -> Commit:
        settings, tensors = packet.facts["settings"], packet.tensors
        check_alike(self._settings(), _BEFORE_FORMAT_4 | settings)
        if not packet.facts["samples"]:
            return lambda: None
        schema, listed = self._schema_among(settings, tensors), "listed" in tensors
        device = next(x.device for k, x in tensors.items() if k.endswith((".0", "spreads")))
        clusters = as_flag("clusters", settings.get("clusters", False))
        like = _DTYPES[settings["precision"]], device, clusters
        if self.state is not None and listed and _may_be_meshes(self.state.spec.schema, schema):
            # Their lists had one size, and ours another.
            other = replace(self, state=None, lenient=None, listed=True)
            other.merging(packet)()
            other.state = other._state_for(_as_meshes(schema), Form(), None, *like)
            other.listed, other.spreads = False, None
            return self.merging(other.packet(packet.facts["samples"]))
        mask = None if self.state is not None else tensors.get("mask")
        state = self._state_for(schema, form_of(schema.labels), mask, *like)
        if self.state is None and self.options.domain is None and not settings.get("the period"):
            state = state.blank(replace(state.spec, domain=None))  # As before format 4.
        check_alike(_settings_of(state), _BEFORE_FORMAT_4 | settings)
        check_same_labels(state.spec.schema.labels, tensors.get("labels"), schema.field)
        waiting, spreads = Waiting.of(tensors, schema.field, state.like.device), None
        if "spreads" in tensors:
            spreads = tensors["spreads"].to(state.like.device).view(schema.field)
        scored = packet.facts["samples"] - waiting.samples
        theirs = {k.removeprefix(_LENIENT): x for k, x in tensors.items() if k.startswith(_LENIENT)}
        tensors = {k: x for k, x in tensors.items() if not k.startswith(_LENIENT)}
        changes = [state.merging(tensors, scored)] if scored else []
        if (lenient := self._lenient_for(state, listed, lambda: bool(theirs))) is not None:
            changes.append(lenient.merging(theirs or tensors, scored))
        return self._committing(state, lenient, listed, clusters, changes, spreads, waiting)

    def finished(self) -> tuple[RadiusState, Findings]:
        """The state of all the samples so far, those that waited included."""
        state = self.state
        assert state is not None
        spec, count = state.spec, state.survey.samples
        if self.spreads is not None:
            spec = spec.with_floor(self.spreads, count + self.waiting.samples)
        if self.waiting.samples:
            scored, state = state, state.blank(spec)
            if count:
                state.merging(scored.tensors(), count)()
            for batch in self.waiting.batches():
                state.add(spec.scaled(batch))
            for label, own in state.strata.items():
                own.order = self.waiting.as_they_came(label, own.samples)
        found = state.conclude()
        found.spec = replace(found.spec, floor=spec.floor)
        return state, found

    def packet(self, samples: int) -> Packet:
        settings, tensors = self._settings(), {}
        if (state := self.state) is not None:
            schema, mask = state.spec.schema, state.spec.guarantee.mask
            settings |= _settings_of(state) | {"clusters": self.clusters}
            optional = {
                "gives_tensors": torch.tensor([schema.tensors], device="cpu"),
                "listed": torch.tensor([True], device="cpu") if self.listed else None,
                "labels": schema.labels.pack() if schema.labels else None,
                "mask": mask,
                "spreads": None if self.spreads is None else self.spreads[None],
            }
            tensors = state.tensors() | {k: x for k, x in optional.items() if x is not None}
            tensors |= self.waiting.tensors() if self.waiting.samples else {}
            if self.listed and self.lenient is not None:
                tensors |= {_LENIENT + name: x for name, x in self.lenient.tensors().items()}
        return Packet({"settings": settings, "samples": samples}, tensors)

    def _lenient_for(
        self, state: RadiusState, listed: bool, has_gaps: Callable[[], bool]
    ) -> RadiusState | None:
        """The one that new samples go into as well, if any. Before a gap it would be `state`."""
        guarantee = state.spec.guarantee
        may_be_meshes = self.listed and listed and "meshes" in guarantee.takes
        if not may_be_meshes or guarantee.gaps != "whole" or state.spec.schema.meshes:
            return None
        if self.lenient is not None or not has_gaps():
            return self.lenient
        lenient = state.blank(state.spec.changed(gaps="observed"))
        if state.survey.samples:
            lenient.merging(state.tensors(), state.survey.samples)()
        return lenient

    def _committing(
        self,
        state: RadiusState,
        lenient: RadiusState | None,
        listed: bool,
        clusters: bool,
        changes: Sequence[Commit],
        spreads: Tensor | None,
        waiting: Waiting,
    ) -> Commit:
        def commit() -> None:
            if self.state is None or spreads is None:
                self.spreads = spreads  # A state from format 3 or earlier has none, and no floor.
            elif self.spreads is not None:
                self.spreads = self.spreads + spreads
            self.state, self.listed, self.clusters = state, self.listed and listed, clusters
            self.waiting.extend(waiting, {k: own.samples for k, own in state.strata.items()})
            self.lenient = lenient
            for change in changes:
                change()

        return commit

    def _state_for(
        self,
        schema: Schema,
        form: Form,
        mask: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
        clusters: bool,
    ) -> RadiusState:
        """The state that such samples go into. `mask` came with them, and has no sample axis."""
        state = self.state
        if state is None:
            survey, keep_all = Survey(self._bind(schema, form, mask)), self.together or clusters
            state = RadiusState(
                survey, max(self.alphas), self.max_samples, dtype, device, keep_all=keep_all
            )
        elif clusters != self.clusters:
            raise ValueError(
                f"the earlier samples came {'with' if self.clusters else 'without'} clusters=, "
                "unlike these. Give it for all samples, or for none."
            )
        elif schema.meshes and self.listed and not state.spec.schema.meshes:
            earlier = state.spec.guarantee.mask
            if self.waiting.samples:
                raise ValueError(
                    "the earlier samples had one size, and members that coincide, so they were "
                    "scaled as a grid is. Start again with Calibrator(meshes=True)."
                )
            if earlier is not None and not bool((earlier == earlier[:1]).all()):
                raise ValueError(
                    f"the earlier samples had one mask for their {len(earlier)} points, but these "
                    "are meshes of another size. Give each mesh's own mask, as a list."
                )
            meshes = _as_meshes(state.spec.schema)
            state = (self.lenient or state).as_meshes(
                self._bind(meshes, Form(), None if earlier is None else earlier[:1])
            )
        if mask is not None:
            guarantee = state.spec.guarantee
            masked = guarantee.with_mask(broadcast("mask", mask, (1, *guarantee.field))[0])
            ours, theirs = ({_MASK: fingerprint(x.mask)} for x in (guarantee, masked))
            check_alike(ours, theirs, "these samples")
        return state

    def _bind(self, schema: Schema, form: Form, mask: Tensor | None) -> BandSpec:
        shared = {} if mask is None else {"mask": mask}
        for name in ("mask", "weights"):
            if (given := getattr(self.options, name)) is None:
                continue
            placed = further_tensor(
                name, name, form.place(name, given), torch.float64, ValueChecks()
            )
            if not broadcasts(placed.shape, (1, *schema.field)):
                raise ValueError(
                    f"the calibrator's {name} has shape {tuple(placed.shape)}, but the samples "
                    f"have {schema.samples_in_words()}. Give each sample's own to update instead."
                )
            shared[name] = placed
        return self.options.bind(schema, form, shared)

    def _settings(self) -> dict[str, Any]:
        options, domain = self.options, self.options.domain
        return {
            "alpha": ", ".join(map(str, self.alphas)),
            "max_samples": self.max_samples,
            "guarantee": options.guarantee.name,
            "fraction": options.fraction and str(options.fraction),
            "tails": options.tails,
            "confidence": options.confidence and str(options.confidence),
            "gaps": options.gaps,
            "limits": [*domain.limits] if domain and domain.limits else None,
            "period": domain and domain.period,
            "score": options.scorer and options.scorer.name,
            "fit_scale": fit_fingerprint(options.fitted),
            "together": self.together,
        }

    def _schema_among(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Schema:
        field, packed, fitted = tuple(settings["field"]), tensors.get("labels"), self.options.fitted
        flags: dict[str, Any] = {name: as_flag(name, settings.get(name, False)) for name in _FLAGS}
        return Schema(
            field,
            None if packed is None else Labels.unpack(packed, field),
            members=read_members(settings.get("members"), scaled=flags["scaled"]),
            history=bool(fitted and schema_of(fitted).history),
            features=False,
            tensors=bool(tensors["gives_tensors"]),
            **flags,
        )


def _settings_of(state: RadiusState, *, with_field: bool = True) -> dict[str, Any]:
    """What the first batch has fixed."""
    guarantee, schema = state.spec.guarantee, state.spec.schema
    settings = {"precision": _name_of(state.like.dtype), **_flags(schema)}
    if not with_field:
        return settings
    return settings | {
        "field": [*schema.field],
        "the labelling": labels_fingerprint(schema.cell_labels),
        "over": [*guarantee.over],
        "the period": state.spec.domain and state.spec.domain.period,
        "weights": fingerprint(guarantee.weights),
        _MASK: fingerprint(guarantee.mask),
    }


def _flags(schema: Schema) -> dict[str, Any]:
    return {name: getattr(schema, name) for name in _FLAGS} | {"members": schema.members or None}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_meshes(schema: Schema) -> Schema:
    return replace(schema, field=(1, *schema.field[1:]), meshes=True)


def _may_be_meshes(ours: Schema, theirs: Schema) -> bool:
    return not theirs.meshes and (ours.meshes or ours.field[:1] != theirs.field[:1])
