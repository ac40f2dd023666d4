"""One pass over a Gaussian forecast, giving the sums and counts that every metric comes from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast import kernels
from cpfast.arguments import as_count
from cpfast.labels.quantities import check_scale_units
from cpfast.metrics.curve import Floats
from cpfast.samples.batch import Batch
from cpfast.samples.forms import LabelledForm
from cpfast.samples.gather import ABSENT, Samples, gather
from cpfast.samples.stored import Stored, Tile
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

# A layout that no matrix can view is copied, this many values at a time.
COPY_BLOCK = 2**18

Bins = tuple[Floats, Floats | None]
"""The edges and the table of `sum_forecast`."""


@dataclass(frozen=True)
class GaussianForecast:
    """Checked views of one shape, on one device."""

    mean: Tensor
    std: Tensor
    truth: Tensor
    mask: Tensor | None

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Meshes are taken point by point."""
        grid = batch.points() if batch.meshes else batch
        return cls(grid.pred, grid.scale, grid.truth, grid.mask)

    def unbind(self, axis: int) -> list[Self]:
        """The forecast at each index of `axis`."""
        return [self._narrow(axis, i, 1) for i in range(self.truth.shape[axis])]

    def matrices(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Cover the forecast with 2-D blocks, which are views wherever the strides allow."""
        for shape in ((len(self.truth), -1), (1, -1)) if self.truth[0].numel() > 1 else ((1, -1),):
            try:
                mask = None if self.mask is None else self.mask.view(shape)
                views = self.mean.view(shape), self.std.view(shape), self.truth.view(shape), mask
            except RuntimeError:
                continue
            yield views
            return
        if self.truth.numel() <= COPY_BLOCK:
            mask = None if self.mask is None else self.mask.reshape(1, -1)
            mean, std, truth = (x.reshape(1, -1) for x in (self.mean, self.std, self.truth))
            yield mean, std, truth, mask
            return
        # Halving the axis of largest stride keeps each block close together in memory.
        sizes = self.truth.shape
        axis = max(range(len(sizes)), key=lambda a: (sizes[a] > 1, self.truth.stride(a)))
        half = sizes[axis] // 2
        yield from self._narrow(axis, 0, half).matrices()
        yield from self._narrow(axis, half, sizes[axis] - half).matrices()

    def _narrow(self, axis: int, start: int, length: int) -> Self:
        mean, std, truth = (
            x.narrow(axis, start, length) for x in (self.mean, self.std, self.truth)
        )
        mask = None if self.mask is None else self.mask.narrow(axis, start, length)
        return type(self)(mean, std, truth, mask)


@dataclass(frozen=True)
class GaussianSums:
    """The result of a pass. `totals` holds Σ|e|, Σe², Σσ², ΣNLL, ΣCRPS and the table's sum."""

    edges: Floats
    totals: Floats
    counts: NDArray[np.int64]
    invalid: int

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def share_within(self, half_widths: Floats) -> Floats:
        """The share of truths within each of `half_widths` stds; each is an edge, or infinite."""
        return np.cumsum(self.counts)[np.searchsorted(self.edges, half_widths)] / self.count


def gather_gaussian(mean: object, std: object, truth: object = ABSENT, **options: Any) -> Samples:
    """`options` are those of `gather`."""
    if std is None:
        raise TypeError("std is None. Pass the forecast's standard deviation.")
    samples = gather(mean, truth, scale=std, names={"pred": "mean", "scale": "std"}, **options)
    if isinstance(samples.form, LabelledForm):
        check_scale_units("std", "mean", samples.form.given)
    return samples


def forecasts_along(samples: Samples, along: int | str | None) -> list[GaussianForecast]:
    """The whole forecast, or its part at each position on an axis."""
    batch, axis = samples.whole(), axis_along(samples, along)
    if batch.meshes and axis == 0:
        return [GaussianForecast.of(batch.mesh(i)) for i in range(samples.count)]
    whole = GaussianForecast.of(batch)
    return [whole] if axis is None else whole.unbind(axis)


def summing(
    samples: Samples, along: int | str | None
) -> tuple[int, Callable[[Sequence[Bins]], list[GaussianSums]]]:
    """The number of `forecasts_along`, and a pass over them all that takes each one's bins."""
    source, axis = samples.source, axis_along(samples, along)
    if not (isinstance(source, Stored) and source.suits_dask):
        parts = forecasts_along(samples, along)
        return len(parts), lambda bins: [*map(_valid_sums, parts, bins)]

    def in_tasks(bins: Sequence[Bins]) -> list[GaussianSums]:
        work = partial(_sums_of_chunk, axis, bins)
        sums = tasks.total(source, tasks.by_chunk(source), work, tasks.added).tensors
        return [
            GaussianSums(edges, sums[f"totals {i}"].numpy(), sums[f"counts {i}"].numpy(), 0)
            for i, (edges, _) in enumerate(bins)
        ]

    return 1 if axis is None else source.shape[axis], in_tasks


def _sums_of_chunk(
    axis: int | None, bins: Sequence[Bins], tile: Tile, span: slice, batch: Batch
) -> Packet:
    whole, tensors = GaussianForecast.of(batch), {}
    first = 0 if axis is None else (span, *tile)[axis].start
    for i, part in enumerate([whole] if axis is None else whole.unbind(axis), first):
        sums = _valid_sums(part, bins[i])
        tensors[f"totals {i}"] = torch.from_numpy(sums.totals)
        tensors[f"counts {i}"] = torch.from_numpy(sums.counts)
    return Packet({}, tensors)


def _valid_sums(forecast: GaussianForecast, bins: Bins) -> GaussianSums:
    if (sums := sum_forecast(forecast, *bins)).invalid:
        raise ValueError(describe_invalid(forecast))
    return sums


def axis_along(samples: Samples, along: int | str | None) -> int | None:
    if along is None:
        return None
    axes = 1 + len(samples.schema.field)
    if (axis := as_count(samples.form.axes("along", along), "along", least=-axes)) >= axes:
        raise ValueError(f"along is {along}, but truth has only {axes} axes.")
    if samples.schema.meshes and axis % axes == 1:
        raise ValueError(
            f"along is {along}, which holds the points, and meshes have none in common."
        )
    return axis % axes


def edges_at(*half_widths: Floats) -> Floats:
    """Bin edges that let a pass count the truths within each of `half_widths` stds."""
    edges = np.unique(np.concatenate(half_widths))
    return edges[np.isfinite(edges)]


def sum_forecast(forecast: GaussianForecast, edges: Floats, table: Floats | None) -> GaussianSums:
    """Bin |error| / std at `edges`; a value in bin b adds table[b] · (std, |error|) to a sum."""
    bins = torch.from_numpy(edges), None if table is None else torch.from_numpy(table)
    totals, counts, invalid = np.zeros(6), np.zeros(len(edges) + 1, np.int64), 0
    for mean, std, truth, mask in forecast.matrices():
        block = kernels.gaussian_sums(mean, std, truth, mask, truth.shape[1], *bins)
        totals += block[0][0].cpu().numpy()
        counts += block[1][0].cpu().numpy()
        invalid += int(block[2][0])
    return GaussianSums(edges, totals, counts, invalid)


def describe_invalid(forecast: GaussianForecast) -> str:
    causes = {
        "std is 0 at {} observed values, where a Gaussian has no density. Give it a floor, or "
        "leave those values out with mask=std > 0.": 0,
        "std is NaN or infinite at {} observed values. It must be finite; a band's is infinite "
        "when it has too few samples for its alpha.": 0,
        "mean is NaN or infinite at {} observed values. A failed forecast has no Gaussian "
        "score; to judge only the others, pass mask=isfinite(mean).": 0,
        "truth is infinite at {} values. Mark a missing observation with NaN or a mask.": 0,
    }
    for mean, std, truth, mask in forecast.matrices():
        observed = ~truth.isnan() if mask is None else ~truth.isnan() & mask
        faults = (std == 0, ~std.isfinite(), ~mean.isfinite(), truth.isinf())
        for cause, fault in zip(causes, faults, strict=True):
            causes[cause] += int((fault & observed).sum())
    return " Also, ".join(cause.format(count) for cause, count in causes.items() if count)
