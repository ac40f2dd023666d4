"""A band together with the samples of one call: the one loop behind bounds and evaluations."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.convert import Result
from cpfast.arrays.devices import ValueChecks
from cpfast.arrays.lazy import is_dask
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.evaluation import Evaluation, Recount, target_of
from cpfast.conformal.bands.part import part_of
from cpfast.conformal.bands.thresholds import Thresholds
from cpfast.conformal.bands.weighing import Weighing, widths_vary_on_meshes
from cpfast.conformal.guarantees.groups import check_weights
from cpfast.conformal.spec import BandSpec
from cpfast.conformal.tally import Tally
from cpfast.labels.labels import Part
from cpfast.samples.batch import Batch
from cpfast.samples.budget import BATCH_BYTES, Budget, batch_bytes
from cpfast.samples.fields import in_one_order
from cpfast.samples.gather import ABSENT, Samples, gather
from cpfast.samples.partitioned import Partitioned, by_field
from cpfast.samples.stored import Stored, Tile, within
from cpfast.samples.strata import Label, listed
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

_TALLY_BYTES = 100  # For each cell: a batch's counts and widths, and their totals.
_SAMPLE_BYTES = 48  # For each test sample: its counts, and working out their spread.
_IDENTITY_BYTES = 96  # For each one with a name or a cluster: those, and sorting by them.
_GROUP_BYTES = 80  # For each group of each sample in a batch, as its event is judged.
_FREED_BOUNDS = 12  # Those of earlier batches, which malloc may hold on to and not reuse.


@dataclass(eq=False)
class Applied:
    core: BandCore
    """The band, or its part for the labels that the samples hold."""
    samples: Samples
    thresholds: Thresholds
    budget: Budget | None = None
    checks: ValueChecks | None = None
    by: tuple[int, ...] | None = None
    """The axes along which its tally has a scorecard's sums."""
    reused: Mapping[Label | None, int] | None = None
    """As a `Target` has it."""

    @classmethod
    def of(
        cls,
        core: BandCore,
        pred: Any,
        truth: Any = ABSENT,
        *,
        thresholds: Thresholds | None = None,
        max_memory: int | str | Budget | None = None,
        **arguments: Any,
    ) -> "Applied":
        """`arguments` are those of `gather`. Other `thresholds` than the band's serve no part."""
        budget = Budget.of(max_memory)
        arguments.setdefault("parts", thresholds is None)
        expect = core.spec.schema
        if arguments.get("weights") is not None and not expect.meshes:
            expect = replace(expect, own_weights=None)  # On a grid they only weigh the figures.
        samples = gather(pred, truth, expect=expect, stored=budget is not None, **arguments)
        if samples.schema.own_weights and not expect.meshes and samples.count > 1:
            raise ValueError(
                f"weights has a sample axis. They must broadcast to the field {expect.field}."
            )
        if samples.part:
            core = part_held(core, samples.part)
        if core.spec.strata is not None:
            core.check_strata(samples.by_sample("strata"))
        return cls(core, samples, thresholds or core.thresholds, budget, arguments.get("checks"))

    def whole(self) -> Batch:
        """With the band's own centre and scale."""
        return self.core.spec.scaled(self.samples.whole())

    def interval(self) -> tuple[Result, Result]:
        self.core.spec.check_has_bounds()
        core, source = self.core, self._lazy_source
        if source is None or not core.spec.can_be_tiled or self.thresholds is not core.thresholds:
            lower, upper = self.by_cell(partial(_bounds, self.thresholds), 2)
            return lower, upper
        work, dtype = partial(_bounds_of_tile, core), self.bounds_dtype
        sides = tasks.mapped(source, tasks.by_chunk(source), work, 2, dtype)
        lower, upper = map(self.samples.form.restore, sides)
        return lower, upper

    def by_cell(self, work: Callable[[slice, Batch], Sequence[Any]], count: int) -> list[Result]:
        """The `count` arrays that `work` gives for whole samples. Lazy if dask backs pred."""
        if (source := self._lazy_source) is None:
            found = work(slice(None), self.whole())
        else:
            dtype = self.bounds_dtype
            cuts = tasks.by_sample(source, self._rows(0, 2 * count * dtype.itemsize, 0))
            scaled = partial(_when_scaled, self.core.spec, work)
            found = tasks.mapped(source, cuts, scaled, count, dtype)
        return [*map(self.samples.form.restore, found)]

    @property
    def _lazy_source(self) -> Stored | None:
        if not (isinstance(source := self.samples.source, Stored) and source.suits_dask):
            return None
        return source if is_dask(source.arrays["pred"].values) else None

    def contains(self) -> Result:
        held = self.thresholds.contains(self.whole())
        return self.samples.form.restore(held, self.core.guarantee.event_axes)

    def evaluate(self, worth: float = 1.0) -> Evaluation:
        return self.evaluation(self.tally(), worth)

    def evaluation(self, tally: Tally, worth: float = 1.0) -> Evaluation:
        """Calibration samples with unequal weights are `worth` only a share of their number."""
        form, target = self.samples.form, replace(target_of(self.core), reused=self.reused)
        if worth != 1:
            target = replace(target, independent=worth * self.core.independent)
        # An evaluation must not keep a GPU's memory in use.
        recount = Recount(self.by, self._tally_along if tally.cells.is_cpu else None)
        return Evaluation(
            self.core.guarantee, tally, target, form.example, form.is_labelled, self.checks, recount
        )

    @property
    def is_weighted(self) -> bool:
        """Whether the samples of a grid came with weights for the figures."""
        schema = self.samples.schema
        return not schema.meshes and bool(schema.own_weights or "weights" in self.samples.shared)

    def _tally_along(self, by: tuple[int, ...]) -> Tally:
        return replace(self, by=by).tally()

    def _weighing(self, count: Callable[[Batch], Tally]) -> Callable[[Batch], Tally]:
        if not (self.is_weighted or widths_vary_on_meshes(self.core.spec)) and self.by is None:
            return count
        core, weights = self.core, self.samples.shared.get("weights")
        if self.is_weighted:
            given = self.samples.whole().weights if weights is None else weights
            weights = check_weights(given, core.guarantee.field)
            weights = weights / weights.amax()
        return Weighing(count, self.thresholds, core.spec, float(core.alpha), weights, self.by)

    def tally(self, *, events: bool = False) -> Tally:
        """With `events`, it says in which samples and groups the event held."""
        thresholds = self.thresholds
        count = partial(_with_events, self.core, thresholds) if events else thresholds.tally
        return self.total(self._weighing(count))

    def total(self, count: Callable[[Batch], Tally]) -> Tally:
        """Of what `count` gives for each batch."""
        if self._budget is None:
            return count(self.whole())
        cells, strata = math.prod(self.samples.schema.field), len(self.core.strata)
        named = any(self.samples.by_sample(name) is not None for name in ("clusters", "names"))
        per_sample = _SAMPLE_BYTES + (_IDENTITY_BYTES if named else 0)
        fixed = cells * _TALLY_BYTES * (1 + strata) + self.samples.count * per_sample
        more = _GROUP_BYTES / self.core.guarantee.counted_together
        return Tally.of(self.merged(partial(_counted, count), _total, fixed, 0, more).tensors)

    def merged(
        self, work: Callable[[slice, Batch], Packet], merge: tasks.Merge, *sizes: Any
    ) -> Packet:
        """The merge of what `work` gives for some whole samples at a time, here or in dask's tasks.

        `sizes` are those of `_rows`.
        """
        budget, source = self._budget, self.samples.source
        if budget is not None and budget.in_tasks and isinstance(source, Stored):
            cuts = tasks.by_sample(source, self._rows(*sizes))
            return tasks.total(source, cuts, partial(_when_scaled, self.core.spec, work), merge)
        with self.batches(*sizes) as batches:
            return merge(work(span, batch) for span, batch in batches)

    @property
    def bounds_dtype(self) -> torch.dtype:
        """A float64 band's bounds would round inward as float32."""
        return torch.promote_types(self.samples.source.dtype, self.core.radii[0].dtype)

    @contextmanager
    def bounds_in_batches(self) -> Iterator[Iterator[tuple[slice, list[Any]]]]:
        """Some samples at a time, and their lower and upper bounds in the order of pred."""
        size, restore = self.bounds_dtype.itemsize, self.samples.form.restore
        fixed = math.prod(self.samples.schema.field) * (8 + 4 * size)
        with self.batches(fixed, 4 * size, _FREED_BOUNDS * size) as batches:
            yield ((rows, [*map(restore, self.thresholds.bounds(x))]) for rows, x in batches)

    @property
    def _budget(self) -> Budget | None:
        return Budget.for_source(self.budget, self.samples.source)

    def _rows(self, fixed: int, entry: int, more: float) -> int:
        """The samples in a batch, or its points. The work takes `fixed` bytes, and `entry` and
        `more` for each entry. Only `fixed` and `entry` must fit: one sample is always let through.
        """
        source, budget, count = self.samples.source, self._budget, self.samples.count
        if budget is None or isinstance(source, Batch):
            return count
        cells = math.prod(self.samples.schema.field)
        row = cells * (batch_bytes(source) + entry)
        if not isinstance(source, Stored):
            one = source.points * cells * (source.entry_bytes + entry)
            budget.check(fixed + one, "the band with one mesh")
            point = row + cells * (more + self.core.spec.copy_bytes(source))
            return int(min((budget.size - fixed) / point, 3 * BATCH_BYTES / row))
        budget.check(fixed + row, "the band with one sample")
        room = budget.size if budget.in_tasks else budget.size - fixed
        fitting = int(room / (row + cells * (more + self.core.spec.copy_bytes(source))))
        chunk = 1 if source.leader.edges is None else max(source.chunks[0])
        useful = max(8, chunk, 0 if budget.in_tasks else 3 * BATCH_BYTES // row)
        return max(1, min(count, fitting, useful))

    @contextmanager
    def batches(self, *sizes: Any) -> Iterator[Iterator[tuple[slice, Batch]]]:
        """Whole samples, read by this process. `sizes` are those of `_rows`."""
        samples, spec, rows = self.samples, self.core.spec, self._rows(*sizes)
        with ExitStack() as stack:
            if isinstance(samples.source, Stored):
                samples = replace(
                    samples, source=stack.enter_context(samples.source.ready_for(rows))
                )
            progress = self.budget.progress if self.budget else None
            batches = stack.enter_context(samples.batches(rows, progress=progress))
            yield ((span, spec.scaled(batch)) for _, span, batch in batches)


def _when_scaled(
    spec: BandSpec, work: Callable[[slice, Batch], Any], _: Tile, span: slice, batch: Batch
) -> Any:
    return work(span, spec.scaled(batch))


def _bounds(thresholds: Thresholds, _: slice, batch: Batch) -> Sequence[Tensor]:
    return thresholds.bounds(batch)


def _bounds_of_tile(core: BandCore, tile: Tile, _: slice, batch: Batch) -> Sequence[Tensor]:
    """Bounds go cell by cell, so this tile may cut through groups."""
    box: Any = (..., *within(tile, core.guarantee.radius_shape))
    radii = [side[box] for side in core.radii]
    own = BandCore(core.spec.on_tile(tile), core.alpha, radii, core.samples[box])
    return own.thresholds.bounds(own.spec.scaled(batch))


def _with_events(core: BandCore, thresholds: Thresholds, batch: Batch) -> Tally:
    endless = [side.where(side.isnan(), math.inf) for side in core.radii]
    observed = replace(core, radii=endless).thresholds.contains(batch)
    events = torch.stack([thresholds.contains(batch), observed]).view(2, len(observed), -1)
    return replace(thresholds.tally(batch), events=events)


def _counted(count: Callable[[Batch], Tally], _: slice, batch: Batch) -> Packet:
    return Packet({}, count(batch).tensors())


def _total(packets: Iterable[Packet]) -> Packet:
    return Packet({}, Tally.total(Tally.of(packet.tensors) for packet in packets).tensors())


def part_held(core: BandCore, part: Part) -> BandCore:
    """The band for forecasts that hold only some of its labels, if that promises the same."""
    found = part_of(core, part)
    if (found.alpha, found.guarantee.caveat) != (core.alpha, core.guarantee.caveat):
        raise ValueError(
            f"pred holds only some of the band's labels along {listed([*part])}, which splits its "
            f"groups. What holds for that part is: {found.in_words()}. To accept that, take the "
            "part yourself, with band[...]."
        )
    return found


def apply_by_field(cores: Partitioned[BandCore], **arguments: Any) -> Partitioned[Applied]:
    """The arguments are those of `Applied.of`, with `pred` first."""
    fields = by_field([*cores], **arguments) if cores.is_split else Partitioned({None: arguments})
    return fields.map(lambda own, core: Applied.of(core, **own), cores)


def tallies_together(applied: Partitioned[Applied]) -> Partitioned[Tally]:
    """With their events, and with all fields' samples in the first one's order."""
    ordered = in_one_order(applied.map(lambda field: field.samples))
    return applied.map(lambda field, own: replace(field, samples=own).tally(events=True), ordered)
