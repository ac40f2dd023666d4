"""How well a distribution did on test samples."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.convert import Result
from cpfast.conformal.bands.applying import Applied
from cpfast.distributions.core import DistributionCore
from cpfast.distributions.signed import usable
from cpfast.distributions.tables import Table
from cpfast.errors import warn
from cpfast.metrics.curve import LEVELS, Floats, miscalibration_area
from cpfast.samples.batch import Batch
from cpfast.samples.partitioned import by_stratum, few_at_a_time
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

BINS = 10
_STEPS = 2 * (len(LEVELS) - 1)  # The central intervals of `LEVELS` end on so fine a grid.
_ENTRY_BYTES = 16


@dataclass(frozen=True, eq=False, repr=False)
class DistributionEvaluation:
    """What `Distribution.evaluate` found. The figures about a threshold are None without one.

    Examples:
        >>> truth = np.random.default_rng(0).normal(size=(2000, 50))
        >>> distribution = cpfast.calibrate_distribution(0 * truth[:1000], truth[:1000])
        >>> found = distribution.evaluate(0 * truth[1000:], truth[1000:], threshold=0)
        >>> round(found.crps, 2), round(found.brier_score, 2)
        (0.56, 0.25)
    """

    crps: float
    """The mean continuous ranked probability score, in the truth's units. Lower is better."""
    crps_by_cell: Result
    """The same for each cell, and NaN where nothing was observed."""
    miscalibration_area: float
    """The area between `observed` and `expected`. It is 0 at best and 0.5 at worst."""
    expected: Floats
    """The coverages of 100 central intervals, from 0 to 1."""
    observed: Floats
    """The share of the truths in each. A truth counts by the part of its span of levels that
    lies within the interval, so ties and limits do not distort the curve."""
    truths: int
    """How many truths were counted."""
    failed: int
    """How many more had a forecast that was not finite, and so no distribution."""
    brier_score: float | None = None
    """The mean squared difference between the chance of exceeding and the outcome, 0 or 1."""
    reliability: float | None = None
    """The mean squared difference between `probabilities` and `frequencies`, weighted by
    `counts`. It is the part of the Brier score that miscalibration causes."""
    base_rate: float | None = None
    """The share of the truths that exceeded the threshold."""
    probabilities: Floats | None = None
    """The mean chance in each of ten equal bins from 0 to 1, and NaN in an empty one."""
    frequencies: Floats | None = None
    """How often the truth exceeded the threshold in each bin."""
    counts: Floats | None = None
    """The truths in each bin."""

    def __repr__(self) -> str:
        parts = [f"CRPS {self.crps:.4g}", f"miscalibration area {self.miscalibration_area:.4f}"]
        if self.brier_score is not None:
            parts += [f"Brier score {self.brier_score:.4f}", f"reliability {self.reliability:.4f}"]
        failed = f", without {self.failed:,} whose forecasts failed" if self.failed else ""
        return f"DistributionEvaluation({', '.join(parts)}; {self.truths:,} truths{failed})"


def evaluate(
    core: DistributionCore, applied: Applied, threshold: Tensor | None
) -> DistributionEvaluation:
    """`threshold` has the samples' shape."""
    fixed = core.scores.nbytes + 32 * math.prod(core.spec.schema.field)
    _warn_if_seen(core, applied.samples.by_sample("dates"))
    work = partial(_sums_of_batch, core, threshold)
    sums = _Sums(core, applied.merged(work, tasks.added, fixed, _ENTRY_BYTES, 0).tensors)
    return sums.finish(applied, with_events=threshold is not None)


def _sums_of_batch(
    core: DistributionCore, threshold: Tensor | None, span: slice, batch: Batch
) -> Packet:
    shapes = {"crps": (2, batch.field.numel()), "failed": (), "bends": (_STEPS + 2,)}
    shapes["bins"] = (3, 1 + 2 * BINS)
    zeros = {k: torch.zeros(x, dtype=torch.float64, device=batch.device) for k, x in shapes.items()}
    sums = _Sums(core, zeros)
    for label, rows in by_stratum(batch, batch.strata).items():
        for few in few_at_a_time(batch, rows):
            sums.add(core.table(label, batch.device), batch.rows(few))
    if threshold is not None:
        sums.add_events(batch, threshold[span].to(batch.device))
    return Packet({}, zeros)


def _warn_if_seen(core: DistributionCore, dates: Tensor | None) -> None:
    known = core.spec.dates
    if dates is not None and known is not None and (seen := int(torch.isin(dates, known).sum())):
        warn(
            f"{seen} of these {len(dates)} samples have the date of a calibration sample, so the "
            "figures will look better than they are. Evaluate on other dates."
        )


class _Sums:
    """It adds to the tensors that it is given, in place."""

    def __init__(self, core: DistributionCore, sums: dict[str, Tensor]) -> None:
        self._core, (self._crps, self._counts), self._failed = core, sums["crps"], sums["failed"]
        self._bends = sums["bends"]
        """The second differences of the summed distribution of the truths' levels."""
        self._bins = sums["bins"]
        """Counts, and sums of chances and of their squares. The columns are what does not count,
        each bin's truths that did not exceed, and those that did."""

    def add(self, table: Table, batch: Batch) -> None:
        core, spec = self._core, self._core.spec
        batch = batch.masked(spec.guarantee.mask_on(batch.device))
        if spec.domain is not None:
            batch = replace(batch, truth=spec.domain.clamped(batch.truth))
        if (sound := usable(batch, spec)) is not None:
            lost = ~sound & ~batch.truth.isnan() & (table.sizes > 0).view(batch.field)
            self._failed += (lost if batch.mask is None else lost & batch.mask).sum()
            batch = batch.masked(sound)
        if spec.scorer is None:
            self._crps += kernels.crps(core.source(batch), table.scores, table.sizes, core.limits)[
                0
            ]
        for rows in batch.pieces(times=8, least=32):
            self._add_levels(table, batch.rows(rows))
            if spec.scorer is not None:
                self._crps += _crps_of_values(core, table, batch.rows(rows))

    def add_events(self, batch: Batch, threshold: Tensor) -> None:
        domain = self._core.spec.domain
        for rows in batch.pieces(times=8, least=32):
            piece, limit = batch.rows(rows), threshold[rows]
            chances = self._core.exceedance(piece, limit)
            truth = piece.truth if domain is None else domain.clamped(piece.truth)
            known = ~(chances.isnan() | truth.isnan())
            known = known if piece.mask is None else known & piece.mask
            chances = chances.nan_to_num_(0.0).double().view(-1)
            places = (chances * BINS).long().clamp_(max=BINS - 1).view(piece.shape)
            places = places.add_(truth > limit, alpha=BINS).add_(1).mul_(known).view(-1)
            self._bins[0] += places.bincount(minlength=1 + 2 * BINS)
            self._bins[1].index_add_(0, places, chances)
            self._bins[2].index_add_(0, places, chances.square_())

    def finish(self, applied: Applied, *, with_events: bool) -> DistributionEvaluation:
        if not (truths := int(self._counts.sum())):
            raise ValueError(
                "there is nothing to evaluate: every truth is NaN or masked, or its forecast has "
                "failed, or its cell had no calibration sample."
            )
        below = np.append(0, self._bends.cpu().numpy().cumsum().cumsum()[:_STEPS]) / _STEPS / truths
        observed = (below[_STEPS // 2 :] - below[_STEPS // 2 :: -1]).clip(0, 1)
        by_cell = (self._crps / self._counts).view(self._core.spec.schema.field)
        return DistributionEvaluation(
            float(self._crps.sum()) / truths, applied.samples.form.restore(by_cell, (0,)),
            miscalibration_area(observed), LEVELS, observed, truths, int(self._failed),
            **self._of_events() if with_events else {},
        )  # fmt: skip

    def _of_events(self) -> dict[str, Any]:
        numbers, chances, squares = self._bins.cpu()[:, 1:].view(3, 2, BINS)
        counts, total, exceeded = numbers.sum(0), numbers.sum(), numbers[1].sum()
        probabilities, frequencies = chances.sum(0) / counts, numbers[1] / counts
        gaps = counts * (probabilities - frequencies).square()
        return {
            "brier_score": float((squares.sum() - 2 * chances[1].sum() + exceeded) / total),
            "reliability": float(gaps.nansum() / total),
            "base_rate": float(exceeded / total),
            "probabilities": probabilities.numpy(),
            "frequencies": frequencies.numpy(),
            "counts": counts.numpy(),
        }

    def _add_levels(self, table: Table, batch: Batch) -> None:
        """A truth above b of k entries, and tied with t, spans b to b + t + 1 of k + 1 steps."""
        below, through = kernels.look_up(self._core.source(batch), table.scores, table.sizes)
        known, (low, high) = (below >= 0) & (table.sizes > 0), self._core.limits
        if low is not None:
            below = below.masked_fill(batch.truth.reshape(below.shape) <= low, 0)
        if high is not None:
            through = through.where(batch.truth.reshape(below.shape) < high, table.sizes.int())
        self._counts += known.sum(0, dtype=torch.int32)
        tied = known & (through > below)
        where = tied.nonzero(as_tuple=True)
        steps = (table.sizes[where[1]] + 1).double()
        self._add_spans(below[where] / steps, (through[where] + 1) / steps, 1.0)
        # The others have few distinct spans, which are counted first.
        sizes, kinds = table.sizes.unique(return_inverse=True)
        height = len(table.scores) + 1
        keys = (below + (1 + kinds * height).int()).mul_(known ^ tied).view(-1)
        counts = keys.bincount(minlength=1 + len(sizes) * height)[1:].view(-1, height)
        kind, place = counts.nonzero().T
        steps = (sizes[kind] + 1).double()
        self._add_spans(place / steps, (place + 1) / steps, counts[kind, place])

    def _add_spans(self, starts: Tensor, stops: Tensor, weights: Tensor | float) -> None:
        """Each weight is spread evenly over its span of levels."""
        slopes = weights / (stops - starts)
        for ends, bends in ((starts * _STEPS, slopes), (stops * _STEPS, -slopes)):
            nodes = ends.long()
            self._bends.index_add_(0, nodes, bends * (nodes + 1 - ends))
            self._bends.index_add_(0, nodes + 1, bends * (ends - nodes))


def _crps_of_values(core: DistributionCore, table: Table, batch: Batch) -> Tensor:
    """[cells], for a score that the kernel does not know: twice the entries' mean pinball loss."""
    counted = ~batch.truth.isnan() if batch.mask is None else ~batch.truth.isnan() & batch.mask
    sums = torch.zeros_like(table.sizes, dtype=torch.float64)
    for place, scores in enumerate(table.scores):
        excess = (core.values(batch, scores) - batch.truth).where(counted, 0.0)
        excess, level = excess.reshape(len(excess), -1), (place + 0.5) / table.sizes.double()
        losses = (excess * ((excess > 0).double() - level)).sum(0)
        sums += (2 * losses / table.sizes).where(place < table.sizes, 0.0)
    return sums
