"""One field's calibration samples, bound to their options: in memory, on disk or in dask."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.radii import Radii, cores_of, side_by_side
from cpfast.conformal.calibration.selection import select_radii
from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.calibration.survey import Findings
from cpfast.conformal.calibration.tiles import Keeping, in_tasks, in_turn
from cpfast.conformal.coinciding import summed_spreads
from cpfast.conformal.spec import BandOptions, BandSpec
from cpfast.fits.calls import fit_on_a_third
from cpfast.fits.fitted import FittedScale
from cpfast.fits.order import Contents
from cpfast.samples.batch import Batch
from cpfast.samples.budget import BATCH_BYTES, Budget, batch_bytes
from cpfast.samples.chunks import Cuts, cuts_of, runs
from cpfast.samples.gather import Samples
from cpfast.samples.identities import clusters_among
from cpfast.samples.stored import Stored, Tile
from cpfast.samples.stored_meshes import StoredMeshes
from cpfast.samples.strata import refuse_one_label

T = TypeVar("T")

_TASK_ROWS = 16  # Chunks of fewer samples are joined, since each task also costs time by the cell.

PER_SAMPLE = ("scale", "strata", "clusters", "history", "features", "ratio")
"""The arguments of a calibration that come with the samples, beside `pred` and `truth`."""


@dataclass(eq=False)
class CalibrationSet:
    options: BandOptions
    spec: BandSpec
    """Without a scale that is still to be fitted."""
    samples: Samples
    budget: Budget | None
    checks: ValueChecks | None
    state_bytes: list[int] = field(default_factory=list)
    """The size of each tile's state, once it has been read."""

    @classmethod
    def of(
        cls, pred: Any, truth: Any, max_memory: int | str | Budget | None = None, **arguments: Any
    ) -> "CalibrationSet":
        """The arguments are those of `calibrate`."""
        given = {name: arguments.pop(name, None) for name in PER_SAMPLE}
        options, budget = BandOptions.check(**arguments), Budget.of(max_memory)
        if budget is not None:
            options.refuse_unfitted(f"that needs its samples in memory, unlike {budget.option}")
        # Bad values could make a fit or a score fail with another message.
        checks = ValueChecks() if options.fit_scale is None and options.scorer is None else None
        samples = options.gather(
            pred, truth, mask=options.mask, weights=options.weights, sample_dim=options.sample_dim,
            expect=options.expected, stored=budget is not None,
            checks=checks, **given,
        )  # fmt: skip
        spec = options.bind(samples.schema, samples.form, samples.shared)
        if (strata := samples.by_sample("strata")) is not None:
            refuse_one_label(given["strata"], strata)
            spec = replace(spec, strata=strata.labels)
        fits_here = options.fit_scale is not None and options.fitted is None
        budget = None if fits_here else Budget.for_source(budget, samples.source)
        return cls(options, spec, samples, budget, checks)

    def cores(self, alphas: Sequence[Fraction]) -> list[BandCore]:
        """A band for each α. It is the same bit for bit, whatever the budget."""
        if self.budget is None:
            found, radii = select_radii(*self.whole(), alphas)
            return cores_of(found, alphas, radii, self.checks)
        found, tiles = self.by_tile(partial(radii_of_tile, alphas), alphas)
        return cores_of(
            found, alphas, join_tiles(self.spec, (tiles.pop() for _ in range(len(tiles))))
        )

    def whole(self) -> tuple[BandSpec, Batch]:
        """With any scale fitted, and the samples that are left to set the radii."""
        spec, method = self.spec, self.options.fit_scale
        batch = spec.centred(self.samples.whole())
        if spec.needs_floor and method is None:
            spec = spec.with_floor(summed_spreads(batch), batch.shape[0])
        if method is None or isinstance(method, FittedScale):
            return spec, spec.scaled_to_calibrate(batch)
        if (domain := spec.domain) is not None and domain.period:
            batch = domain.moved(batch)
        fitted, rest = fit_on_a_third(
            self.samples,
            batch,
            method,
            spec.scorer,
            spec.guarantee.name,
            domain.limits if domain else None,
        )
        spec = spec.with_fit(fitted)
        return spec, spec.scaled(rest)

    def contents(self) -> Contents:
        """What each sample holds, for an order of them that does not depend on the given one."""
        samples, rows = self.samples, self.samples.count
        if self.budget is not None and isinstance(samples.source, Stored):
            rows = max(
                1,
                self.budget.size
                // (4 * math.prod(samples.schema.field) * batch_bytes(samples.source)),
            )
        with samples.batches(min(rows, samples.count)) as batches:
            grids = (
                grid
                for batch in (self.spec.centred(piece) for _, _, piece in batches)
                for grid in (batch.each_mesh() if batch.meshes else [batch])
            )
            parts = [Contents.of(grid, None) for grid in grids]
        return Contents(*(np.concatenate(part, 1) for part in zip(*parts, strict=True)))

    def by_tile(
        self,
        finish: Callable[[RadiusState, Findings], T],
        alphas: Sequence[Fraction],
        *,
        keep_all: bool = False,
        tiled: bool = True,
    ) -> tuple[Findings, list[tuple[Tile, T]]]:
        """What `finish` makes of each tile's state. It may be sent to dask's workers.

        The samples are read once more for each thing that only all of them can show, if it turns
        out to matter: the floor of an ensemble's spread, and with tiles, dependence in time.
        """
        samples, count, spec, budget = self.samples, self.samples.count, self.spec, self.budget
        keep_all |= clusters_among(*map(samples.by_sample, ("clusters", "names"))) is not None
        cuts, rows, keep_all = self._plan(alphas, keep_all, tiled)
        tiles, keeping = [*itertools.product(*cuts)], Keeping(max(alphas), count, keep_all)
        tau, source = Fraction(1) if len(tiles) > 1 else None, samples.source
        with ExitStack() as stack:
            if budget is not None and isinstance(source, Stored) and not budget.in_tasks:
                dated = tau is not None and samples.by_sample("dates") is not None
                ready = source.ready_for(rows, cuts, passes=1 + dated + spec.needs_floor)
                samples = replace(samples, source=stack.enter_context(ready))
            while True:
                if budget is not None and isinstance(source, Stored) and budget.in_tasks:
                    grid = [runs(source.chunks[0], rows), *cuts]
                    outcome = in_tasks(source, grid, spec, keeping, finish, tau)
                else:
                    with samples.batches(
                        rows, tiles, budget.progress if budget else None
                    ) as batches:
                        outcome = in_turn(batches, spec, keeping, finish, tau)
                if outcome.spreads is not None:
                    outcome.survey.spec = spec = spec.with_floor(outcome.spreads, count)
                found, self.state_bytes = outcome.survey.conclude(), outcome.state_bytes
                if not outcome.floored and outcome.tau in (None, found.tau):
                    return found, outcome.results
                tau = tau and found.tau

    def _plan(
        self, alphas: Sequence[Fraction], keep_all: bool, tiled: bool
    ) -> tuple[Cuts, int, bool]:
        """The tiles, the most samples in a batch, and whether to keep all scores."""
        spec, source, budget = self.spec, self.samples.source, self.budget
        count, guarantee = self.samples.count, spec.guarantee
        untiled = [[slice(0, size)] for size in guarantee.field]
        if budget is None or isinstance(source, Batch):
            return untiled, count, keep_all
        sides, itemsize = len(spec.kinds), source.dtype.itemsize
        alpha = max(alphas) / sides
        state = sides * guarantee.state_bytes(alpha, count, itemsize) * len(spec.strata or [None])
        if isinstance(source, StoredMeshes):
            if keep_all:
                state = sides * guarantee.state_bytes(Fraction(1), count, itemsize)
            return untiled, _points_at_once(spec, source, budget, state), keep_all
        every = 2 * sides * count * itemsize * guarantee.parts / guarantee.group  # And once joined.
        # A pool's top comes with places and is sorted, so it may well take more than the pool.
        keep_all |= guarantee.parts > 1 and every < state
        state = every if keep_all else state
        fixed = math.prod(spec.radius_shape) * (len(alphas) * sides * itemsize + 8)
        fixed += math.prod(guarantee.field) * (bool(guarantee.over) + 24 * spec.needs_floor)
        fixed += sum(3 * x.nbytes for x in (guarantee.mask, guarantee.weights) if x is not None)
        apart = tiled and spec.can_be_tiled
        whole = [axis - 1 for axis in guarantee.over] if apart else range(len(guarantee.field))
        smallest = math.prod(guarantee.field[axis] for axis in whole)
        least = math.ceil(smallest * (state + batch_bytes(source)))
        budget.check(fixed + least, f"the band of guarantee {guarantee.name!r} with its state")
        adding = itemsize if keep_all and guarantee.parts > 1 else guarantee.entry_bytes(itemsize)
        entry = batch_bytes(source) + spec.copy_bytes(source) + adding
        wanted, (along, *chunks) = min(count, guarantee.batch_rows(alpha, count)), source.chunks
        if budget.in_tasks:  # A task takes a chunk as it is, if a merge has room for its states.
            cells = min(
                math.prod(map(max, chunks)), int(budget.size / ((1 if keep_all else 8) * state))
            )
            cuts = cuts_of(chunks, cells, whole)
            rows = min(wanted, _TASK_ROWS, int(budget.size / _largest(cuts) / entry))
            return cuts, max(rows, *along), keep_all
        # Each batch passes over the whole state, so it should be as deep as that. But tiles make a
        # disk skip about, which costs more than batches of a quarter of that depth.
        shallowest, room = math.ceil(wanted / 4), budget.size - fixed
        depth = 1 if source.leader.edges is None else max(along)
        if max(smallest, math.prod(map(max, chunks))) * (state + depth * entry) <= room:
            shallowest = max(shallowest, depth)  # There is room for whole chunks.
        cuts = cuts_of(chunks, int(room / (state + shallowest * entry)), whole)
        size = _largest(cuts)
        fitting = int((room / size - state) / entry)
        useful = max(2 * wanted, depth, BATCH_BYTES // (size * source.entry_bytes))
        return cuts, max(1, min(count, fitting, useful)), keep_all


def _points_at_once(spec: BandSpec, source: StoredMeshes, budget: Budget, state: float) -> int:
    """`state` is what that takes for each cell of a point. Only a pool grows with the points."""
    guarantee, cells = spec.guarantee, math.prod(source.field)
    pools = guarantee.covers_cells
    fixed = cells * state * (source.points if pools else 1)
    least = math.ceil(fixed + source.points * cells * source.entry_bytes)
    budget.check(least, f"one mesh with the state of guarantee {guarantee.name!r}")
    adding = guarantee.entry_bytes(source.dtype.itemsize) if pools else 0
    entry = batch_bytes(source) + spec.copy_bytes(source) + adding
    return int(min((budget.size - fixed) / entry, BATCH_BYTES / source.entry_bytes) / cells)


def radii_of_tile(alphas: Sequence[Fraction], state: RadiusState, found: Findings) -> Radii:
    return side_by_side(state.spec.strata, state.radii(alphas, found))


def join_tiles(spec: BandSpec, tiles: Iterable[tuple[Tile, Radii]]) -> Radii:
    whole: list[Tensor] = []
    for tile, (sides, samples) in tiles:
        parts = [*sides, samples[None]]
        box: Any = (..., *tile)
        whole = whole or [part.new_empty((len(part), *spec.radius_shape)) for part in parts]
        for joined, part in zip(whole, parts, strict=True):
            joined[box] = part.view(joined[box].shape)
    *sides, samples = (joined.reshape(len(joined), -1) for joined in whole)
    return Radii(sides, samples[0])


def _largest(cuts: Cuts) -> int:
    """The cells of the largest tile."""
    return math.prod(max(run.stop - run.start for run in own) for own in cuts)
