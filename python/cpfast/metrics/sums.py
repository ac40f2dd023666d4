"""One pass over a Gaussian forecast, giving the sums and counts that every metric comes from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arguments import as_count
from cpfast.arrays.devices import to_device
from cpfast.kernels.operations.gaussian_sums import weighted_gaussian_sums
from cpfast.kernels.reference import is_observed
from cpfast.labels.quantities import check_scale_units
from cpfast.metrics.curve import Floats
from cpfast.samples.batch import Batch
from cpfast.samples.forms import LabelledForm
from cpfast.samples.gather import ABSENT, Samples, gather
from cpfast.samples.grids import broadcast
from cpfast.samples.meshes import weight_range
from cpfast.samples.stored import Stored, Tile, within
from cpfast.streaming import tasks
from cpfast.streaming.distributed import Packet

# A layout that no matrix can view is copied, this many values at a time.
COPY_BLOCK = 2**18
NOTHING_OBSERVED = (
    "every truth is NaN or masked, or its weights are all 0. At least one must be observed."
)

Bins = tuple[Floats, Floats | None]
"""The edges and the table of `_sum_forecast`."""


@dataclass(frozen=True)
class GaussianForecast:
    """Checked views of one shape, on one device."""

    mean: Tensor
    std: Tensor
    truth: Tensor
    mask: Tensor | None
    weights: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Meshes are taken point by point."""
        grid = batch.points() if batch.meshes else batch
        return cls(grid.pred, grid.scale, grid.truth, grid.mask, grid.weights)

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
        for half in self._halves():
            yield from half.matrices()

    def _narrow(self, axis: int, start: int, length: int) -> Self:
        given = {name: x for name, x in vars(self).items() if x is not None}
        return replace(self, **{name: x.narrow(axis, start, length) for name, x in given.items()})

    def pieces(self) -> Iterator[Self]:
        """Of at most `COPY_BLOCK` values each."""
        if self.truth.numel() <= COPY_BLOCK:
            yield self
        else:
            yield from (piece for half in self._halves() for piece in half.pieces())

    def _halves(self) -> tuple[Self, Self]:
        # Halving the axis of largest stride keeps each block close together in memory.
        sizes = self.truth.shape
        axis = max(range(len(sizes)), key=lambda a: (sizes[a] > 1, self.truth.stride(a)))
        half = sizes[axis] // 2
        return self._narrow(axis, 0, half), self._narrow(axis, half, sizes[axis] - half)


Part = GaussianForecast | list[GaussianForecast]
"""What gives one result: some of a grid, or some of each mesh."""


@dataclass(frozen=True)
class GaussianSums:
    """The result of a pass. `totals` holds Σ|e|, Σe², Σσ², ΣNLL, ΣCRPS and the table's sum."""

    edges: Floats
    totals: Floats
    counts: Floats
    """The weight in each bin, which without weights is the number of values."""
    count: int

    @property
    def weight(self) -> float:
        return float(self.counts.sum())

    def tensors(self, suffix: str) -> dict[str, Tensor]:
        """By name. Those of separate samples add up."""
        parts = {"totals": self.totals, "counts": self.counts, "count": np.array([self.count])}
        return {name + suffix: torch.from_numpy(part) for name, part in parts.items()}

    @classmethod
    def of(cls, edges: Floats, tensors: Mapping[str, Tensor], suffix: str) -> Self:
        totals, counts, count = (tensors[x + suffix].numpy() for x in ("totals", "counts", "count"))
        return cls(edges, totals, counts, int(count[0]))

    def share_within(self, half_widths: Floats) -> Floats:
        """The share of truths within each of `half_widths` stds; each is an edge, or infinite."""
        reached = np.cumsum(self.counts)
        return reached[np.searchsorted(self.edges, half_widths)] / reached[-1]


def gather_gaussian(mean: object, std: object, truth: object = ABSENT, **options: Any) -> Samples:
    """`options` are those of `gather`."""
    if std is None:
        raise TypeError("std is None. Pass the forecast's standard deviation.")
    samples = gather(mean, truth, scale=std, names={"pred": "mean", "scale": "std"}, **options)
    if isinstance(samples.form, LabelledForm):
        check_scale_units("std", "mean", samples.form.given)
    return samples


def forecasts_along(samples: Samples, along: int | str | None) -> Sequence[Part]:
    """The whole forecast, or its part at each position on an axis."""
    batch, axis = samples.whole(), axis_along(samples, along)
    shared = samples.shared.get("weights")
    if not batch.meshes:
        return _parts(batch, shared, axis)
    by_mesh = [_parts(mesh, shared, axis) for mesh in batch.each_mesh()]
    return by_mesh if axis == 0 else [*map(list, zip(*by_mesh, strict=True))]


def _parts(grid: Batch, shared: Tensor | None, axis: int | None) -> list[GaussianForecast]:
    if (weights := distinct_weights(grid, shared)) is not None:
        weights = to_device(weights, grid.device)
        grid = replace(grid, weights=weights.expand(grid.shape)).masked(weights > 0)
    whole = GaussianForecast.of(grid)
    return [whole] if axis is None else whole.unbind(axis)


def distinct_weights(grid: Batch, shared: Tensor | None) -> Tensor | None:
    """Its own or the shared ones, checked, and with length 1 along the axes that repeat them."""
    if (weights := grid.weights if shared is None else shared) is None:
        return None
    whole = broadcast("weights", weights, grid.shape)
    given = whole[tuple(slice(None if stride else 1) for stride in whole.stride())]
    weight_range("weights", given)
    return given.where(given > 0, 0.0)


def summing(
    samples: Samples, along: int | str | None
) -> tuple[int, Callable[[Sequence[Bins]], list[GaussianSums]]]:
    """The number of `forecasts_along`, and a pass over them all that takes each one's bins."""
    source, axis = samples.source, axis_along(samples, along)
    if not (isinstance(source, Stored) and source.suits_dask):
        parts = forecasts_along(samples, along)
        return len(parts), lambda bins: [*map(sum_part, parts, bins)]

    def in_tasks(bins: Sequence[Bins]) -> list[GaussianSums]:
        work = partial(_sums_of_chunk, samples.shared.get("weights"), axis, bins)
        sums = tasks.total(source, tasks.by_chunk(source), work, tasks.added).tensors
        return [GaussianSums.of(edges, sums, f" {i}") for i, (edges, _) in enumerate(bins)]

    return 1 if axis is None else source.shape[axis], in_tasks


def _sums_of_chunk(
    shared: Tensor | None,
    axis: int | None,
    bins: Sequence[Bins],
    tile: Tile,
    span: slice,
    batch: Batch,
) -> Packet:
    parts = _parts(batch, None if shared is None else shared[within(tile, shared.shape)], axis)
    first, tensors = 0 if axis is None else (span, *tile)[axis].start, dict[str, Tensor]()
    for i, part in enumerate(parts, first):
        tensors |= sum_part(part, bins[i]).tensors(f" {i}")
    return Packet({}, tensors)


def sum_part(part: Part, bins: Bins) -> GaussianSums:
    """Each mesh that has an observed value weighs 1."""
    if isinstance(part, GaussianForecast):
        return _sum_forecast(part, *bins)
    meshes = [_sum_forecast(mesh, *bins) for mesh in part]
    totals, counts = (
        np.sum([getattr(mesh, name) / (mesh.weight or 1) for mesh in meshes], 0)
        for name in ("totals", "counts")
    )
    return GaussianSums(bins[0], totals, counts, sum(mesh.count for mesh in meshes))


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


def _sum_forecast(forecast: GaussianForecast, edges: Floats, table: Floats | None) -> GaussianSums:
    """Bin |error| / std at `edges`; a value in bin b adds table[b] · (std, |error|) to a sum."""
    bins = torch.from_numpy(edges), None if table is None else torch.from_numpy(table)
    totals, counts = np.zeros(6), np.zeros(len(edges) + 1)
    if forecast.weights is None:
        blocks = (kernels.gaussian_sums(*x, x[2].shape[1], *bins) for x in forecast.matrices())
    else:
        blocks = (
            weighted_gaussian_sums(**vars(x), edges=bins[0], table=bins[1])
            for x in forecast.pieces()
        )
    for sums, weights, invalid in blocks:
        if int(invalid[0]):
            raise ValueError(_describe_invalid(forecast))
        totals += sums[0].cpu().numpy()
        counts += weights[0].cpu().numpy()
    if forecast.weights is None:
        count = int(counts.sum())
    else:
        count = sum(int((is_observed(x.truth, x.mask)).sum()) for x in forecast.pieces())
    return GaussianSums(edges, totals, counts, count)


def _describe_invalid(forecast: GaussianForecast) -> str:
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
