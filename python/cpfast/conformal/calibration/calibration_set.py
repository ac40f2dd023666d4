"""One field's calibration samples, bound to their options, in memory or read within a budget."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.radii import Radii, cores_of, side_by_side
from cpfast.conformal.calibration.selection import select_radii
from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.coinciding import summed_spreads
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.spec import BandOptions, BandSpec
from cpfast.fits.calls import fit_on_a_third
from cpfast.fits.fitted import FittedScale
from cpfast.fits.order import Contents
from cpfast.samples.batch import Batch
from cpfast.samples.budget import BATCH_BYTES, Budget, batch_bytes
from cpfast.samples.gather import Samples
from cpfast.samples.identities import clusters_among
from cpfast.samples.stored import Stored, Tile
from cpfast.samples.strata import refuse_one_label

T = TypeVar("T")

PER_SAMPLE = ("scale", "strata", "clusters", "history", "ratio")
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
        return cls(
            options, spec, samples, budget if isinstance(samples.source, Stored) else None, checks
        )

    def cores(self, alphas: Sequence[Fraction]) -> list[BandCore]:
        """A band for each α. It is the same bit for bit, whatever the budget."""
        if self.budget is None:
            found, radii = select_radii(*self.whole(), alphas)
            return cores_of(found, alphas, radii, self.checks)

        def radii_of(state: RadiusState, found: Findings) -> Radii:
            return side_by_side(self.spec.strata, state.radii(alphas, found))

        found, tiles = self.by_tile(radii_of, alphas)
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
            self.samples, batch, method, spec.scorer, spec.guarantee.name, domain and domain.limits
        )
        spec = replace(spec, fitted=fitted)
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
                for _, _, batch in batches
                for grid in (
                    map(batch.mesh, range(batch.shape[0]))
                    if batch.meshes
                    else [self.spec.centred(batch)]
                )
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
        """What `finish` makes of each tile's state, which is dropped before the next is begun.

        The samples are read once more for each thing that only all of them can show, if it turns
        out to matter: the floor of an ensemble's spread, and with tiles, dependence in time.
        """
        samples, count, spec = self.samples, self.samples.count, self.spec
        keep_all |= clusters_among(*map(samples.by_sample, ("clusters", "names"))) is not None
        tiles, rows = self._plan(alphas, keep_all, tiled)
        progress, tau = self.budget.progress if self.budget else None, Fraction(1)
        while True:
            survey, results, self.state_bytes = Survey(spec), [], []
            sums_spreads, floored = spec.needs_floor and spec.floor is None, False
            spreads = torch.zeros(
                spec.schema.field * sums_spreads, dtype=torch.float64, device="cpu"
            )
            with samples.batches(rows, tiles, progress) as batches:
                for tile, span, batch in batches:
                    if span.start == 0:
                        own, like = _on_tile(spec, tile), (batch.dtype, batch.device)
                        of_tile = Survey(own, (spec, tile))
                        state = RadiusState(of_tile, max(alphas), count, *like, keep_all=keep_all)
                    batch = own.centred(batch)
                    if sums_spreads:
                        spreads[tile] += summed_spreads(batch).cpu()
                        floored = floored or bool(own.needing_floor(batch).any())
                    state.add(own.scaled_to_calibrate(batch))
                    if span.stop == count:
                        self.state_bytes.append(state.nbytes)
                        survey.join(tile, of_tile)
                        found = of_tile.conclude(tau) if len(tiles) > 1 else survey.conclude()
                        results.append((tile, finish(state, found)))
                        state.strata.clear()
            if sums_spreads:
                survey.spec = spec = spec.with_floor(spreads, count)
            found = survey.conclude()
            if not floored and (len(tiles) < 2 or found.tau == tau):
                return found, results
            tau = found.tau

    def _plan(
        self, alphas: Sequence[Fraction], keep_all: bool, tiled: bool
    ) -> tuple[list[Tile], int]:
        """The tiles, and the samples in a batch."""
        spec, source, budget, count = (
            self.spec,
            self.samples.source,
            self.budget,
            self.samples.count,
        )
        if budget is None or not isinstance(source, Stored):
            return [], count
        guarantee, sides, itemsize = spec.guarantee, len(spec.kinds), source.dtype.itemsize
        alpha = max(alphas) / sides
        state = sides * guarantee.state_bytes(alpha, count, itemsize) * len(spec.strata or [None])
        if keep_all:  # As they come, and joined.
            state = 2 * sides * count * itemsize * guarantee.parts / guarantee.group
        fixed = math.prod(spec.radius_shape) * (len(alphas) * sides * itemsize + 8)
        fixed += math.prod(guarantee.field) * (bool(guarantee.over) + 24 * spec.needs_floor)
        fixed += sum(3 * x.nbytes for x in (guarantee.mask, guarantee.weights) if x is not None)
        # A fitted scale and a user's score may read any cell of a sample.
        apart = tiled and spec.fitted is None and (spec.scorer is None or spec.scorer.cellwise)
        smallest = guarantee.smallest_tile if apart else math.prod(guarantee.field)
        least = math.ceil(smallest * (state + batch_bytes(source)))
        budget.check(fixed + least, f"the band of guarantee {guarantee.name!r} with its state")
        entry = batch_bytes(source) + spec.copy_bytes(source) + guarantee.entry_bytes(itemsize)
        # Each batch passes over the whole state, so it should be as deep as that. But tiles make a
        # disk skip about, which costs more than batches of a quarter of that depth.
        wanted = min(count, guarantee.batch_rows(alpha, count))
        shallowest, room = math.ceil(wanted / 4), budget.size - fixed
        tiles = [*_tiles_of(guarantee, max(smallest, int(room / (state + shallowest * entry))))]
        size = math.prod(cut.stop - cut.start for cut in tiles[0])
        fitting = int((room / size - state) / entry)
        useful = max(2 * wanted, BATCH_BYTES // (size * source.entry_bytes))
        return tiles, max(1, min(count, fitting, useful))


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


def _tiles_of(guarantee: Guarantee, cells: int) -> Iterator[Tile]:
    """Cover the field with boxes of whole groups and up to `cells` cells, last axes first."""
    room, cuts = cells // guarantee.group, []
    for axis, size in reversed(list(enumerate(guarantee.field, 1))):
        if axis in guarantee.over:
            cuts.append([slice(0, size)])
            continue
        step = math.ceil(size / math.ceil(size / room))
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room = max(1, room // size)
    return itertools.product(*reversed(cuts))


def _on_tile(spec: BandSpec, tile: Tile) -> BandSpec:
    """A guarantee with weights has no smaller tile than its field."""
    field, mask = tuple(cut.stop - cut.start for cut in tile), spec.guarantee.mask
    if field == spec.schema.field:
        return spec
    schema = replace(spec.schema, field=field, labels=None)
    spec = replace(spec, floor=None if spec.floor is None else spec.floor[tile])
    spec = replace(spec, threshold=spec.threshold and spec.threshold.on_tile(tile))
    return spec.changed(schema=schema, mask=None if mask is None else mask[tile])
