"""How unusual a sample is: several scores, each in units of its own spread on ordinary samples.

All of it is in float64, so that a sample's score does not depend on its batch or its device.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast.arrays.devices import to_device
from cpfast.fits.space import Space
from cpfast.kernels.device_cache import DeviceCache
from cpfast.monitoring.summaries import TINY, Cloud, Spectrum

CELL_PARTS = ("cells", "peak", "missing")
# For each part that is a vector: a difference that is too small to matter, in its own units.
VECTOR_PARTS = {"spectrum": 1e-3, "moments": 1e-3, "change": 1e-3, "features": 0.0}
_LEAST_SPREAD = 1e-3


class Inputs(NamedTuple):
    """Some `rows` of `values` [n, *field], with the user's `features` [n, k] on the CPU."""

    space: Space
    mask: Tensor | None
    values: Tensor
    features: Tensor | None
    rows: Tensor
    resolution: float = 0.0
    """A difference in any cell that is too small to matter, if the values have no units."""

    def batches(self) -> Iterator[Tensor]:
        """Copies [rows, slices, cells], in float64 and with NaN where the mask is false."""
        space, device = self.space, self.values.device
        rows, last = to_device(self.rows, device), range(-len(space.axes), 0)
        for some in space.batches(len(rows), device):
            batch = self.values[rows[some]].double()
            if self.mask is not None:
                batch = batch.where(self.mask, torch.nan)
            batch = batch.movedim(space.axes, tuple(last))
            yield batch.reshape(len(batch), *slices_and_cells(space))


def slices_and_cells(space: Space) -> tuple[int, int]:
    slices = math.prod(space.slice_shape)
    return slices, math.prod(space.field) // slices


class Cells(NamedTuple):
    """Each cell's mean, 1 / std and share of missing values: [slices, cells]."""

    mean: Tensor
    inverse_std: Tensor
    missing: Tensor

    @classmethod
    def fit(cls, samples: Inputs) -> "Cells":
        count, total, squares = (
            samples.values.new_zeros(slices_and_cells(samples.space), dtype=torch.float64)
            for _ in range(3)
        )
        for batch in samples.batches():
            count += batch.isfinite().sum(0)
            total += batch.nan_to_num_(0.0, 0.0, 0.0).sum(0)
        mean = total / count
        for batch in samples.batches():
            squares += batch.sub_(mean).nan_to_num_(0.0, 0.0, 0.0).square_().sum(0)
        variance = squares / count
        # A cell that hardly varied, by chance or at a boundary, must not decide the score alone.
        variance = variance + 0.01 * variance.nanmean(1, keepdim=True) + (1e-6 * mean).square()
        variance += samples.resolution**2
        return cls(mean, (variance + TINY).rsqrt(), 1 - count / len(samples.rows))

    def __call__(self, batch: Tensor, *, gaps: bool = True) -> Tensor:
        """[n, 3], in the order of `CELL_PARTS`. A cell that was never observed has no z-score."""
        squares = (batch - self.mean).mul_(self.inverse_std).square_().flatten(1)
        if not gaps:
            return torch.stack([squares.mean(1), squares.amax(1), batch.new_zeros(len(batch))], 1)
        seen = (squares == squares).sum(1).clamp(min=1)
        squares.nan_to_num_(0.0, math.inf)
        missing = batch.isnan().double().sub_(self.missing).square_().sum((1, 2))
        return torch.stack([squares.sum(1) / seen, squares.amax(1), missing], 1)


@dataclass(frozen=True, eq=False)
class Novelty:
    """The fitted scores. Its tensors lie on the CPU.

    Attributes:
        typical: [2, parts], the median and the spread of each part's logarithm on samples that
            the part was not fitted on.
    """

    space: Space
    cells: Cells
    clouds: dict[str, Cloud]
    typical: Tensor
    _cache: DeviceCache = field(default_factory=DeviceCache, init=False)

    @property
    def parts(self) -> tuple[str, ...]:
        return (*CELL_PARTS, *self.clouds)

    @classmethod
    def fit(cls, samples: Inputs, folds: Tensor) -> tuple["Novelty", Tensor]:
        """With the parts of these samples, in the order of `folds`, each scored by the others."""
        cells = Cells(*(part.cpu() for part in Cells.fit(samples)))
        _, vectors = cls(samples.space, cells, {}, cells.mean.new_empty(2, 0))._measure(samples)
        # The moments are in units of the cells' std, which is at least the resolution.
        held_out, least = [], VECTOR_PARTS | ({"moments": 0.5} if samples.resolution else {})
        for left_out in folds == folds.unique()[:, None]:
            others = Cells.fit(samples._replace(rows=samples.rows[~left_out]))
            batches = samples._replace(rows=samples.rows[left_out]).batches()
            distances = [
                Cloud.fit(vector[~left_out], least[name])(vector[left_out])
                for name, vector in vectors.items()
            ]
            held_out.append(
                _logs(torch.cat([others(measured) for measured in batches]).cpu(), distances)
            )
        logs = torch.cat(held_out).clamp(max=-math.log(TINY))
        median = logs.median(0).values
        # For a Gaussian, this multiple of the mean excess over the median is the std.
        spread = (logs - median).relu().mean(0) * math.sqrt(2 * math.pi) + _LEAST_SPREAD
        clouds = {name: Cloud.fit(vector, least[name]) for name, vector in vectors.items()}
        novelty = cls(samples.space, cells, clouds, torch.stack([median, spread]))
        return novelty, novelty._standard(logs)

    def __call__(self, samples: Inputs) -> Tensor:
        """[n, parts] on the CPU."""
        by_cells, vectors = self._measure(samples)
        logs = _logs(by_cells, [cloud(vectors[name]) for name, cloud in self.clouds.items()])
        return self._standard(logs)

    def _standard(self, logs: Tensor) -> Tensor:
        """Rounding makes equal samples tie, as the p-values need."""
        median, spread = self.typical
        standard = ((logs - median) / spread * 2**20).round() / 2**20
        return standard.where(logs > 0, -math.inf)

    def _measure(self, samples: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores of `CELL_PARTS`, and the other parts' vectors. It waits once for a GPU."""
        device = samples.values.device
        summarise = self._cache.get(
            "summaries", device, lambda: _Summaries.of(self.space, self.cells, device)
        )
        found = [summarise(batch) for batch in samples.batches()]
        joined = torch.cat([torch.cat([*part.values()], 1) for part in found]).cpu()
        sizes = [part.shape[1] for part in found[0].values()]
        vectors = dict(zip(found[0], joined.split(sizes, 1), strict=True))
        if samples.features is not None:
            vectors["features"] = samples.features[samples.rows]
        return vectors.pop("cells"), vectors


def vector_lengths(space: Space, cells: Cells) -> dict[str, int]:
    """Of the parts that this field has, besides `CELL_PARTS` and a user's features."""
    found = _Summaries.of(space, cells, cells.mean.device)(cells.mean[None])
    return {name: part.shape[1] for name, part in found.items() if name in VECTOR_PARTS}


class _Summaries(NamedTuple):
    """What is needed on a device to summarise samples.

    Attributes:
        baseline: Taken off before the spectrum. It is the mean in slices that have gaps, since a
            coast cut into the mean field would swamp the spectrum, and 0 elsewhere.
        std: [slices, 1], of a typical cell.
        gaps: Whether every batch is treated as having gaps, which takes twice as many passes.
            That is so if the reference has some, and on a GPU, where looking would mean a wait.
    """

    space: Space
    cells: Cells
    spectrum: Spectrum | None
    baseline: Tensor
    std: Tensor
    gaps: bool

    @classmethod
    def of(cls, space: Space, cells: Cells, device: torch.device) -> "_Summaries":
        gaps = device.type != "cpu" or bool(cells.missing.any())
        cells, spectrum = Cells(*(to_device(part, device) for part in cells)), None
        if space.grid:
            spectrum = Spectrum(*(to_device(part, device) for part in Spectrum.of(space)))
        baseline = cells.mean.where(cells.missing.amax(1, keepdim=True) > 0, 0.0)
        std = cells.inverse_std.pow(-2).nanmean(1, keepdim=True).sqrt()
        return cls(space, cells, spectrum, baseline, std, gaps)

    def __call__(self, batch: Tensor) -> dict[str, Tensor]:
        total = batch.sum(2, keepdim=True)
        gaps = self.gaps or not math.isfinite(total.sum())
        found = {"cells": self.cells(batch, gaps=gaps)}
        if gaps:
            values = batch - self.baseline
            count = (values == values).sum(2, keepdim=True)
            mean, level = (tensor.nansum(2, keepdim=True) / count for tensor in (batch, values))
            centred = values.sub_(level).nan_to_num_(0.0)
        else:
            count = torch.full_like(total, batch.shape[2])
            mean = level = total / count
            centred = batch - level
        squares = centred * centred
        variance = squares.sum(2, keepdim=True) / count
        # Well above the rounding of float32 values.
        floor = 1e-9 * variance + 1e-13 * mean.square() + TINY
        if self.spectrum is not None:
            found["spectrum"] = self.spectrum(centred, floor)
        moments = [level / self.std]
        if self.space.axes:
            cubes = squares.mul_(centred).sum(2, keepdim=True) / count
            moments += [(variance + floor).log(), cubes / (variance + floor) ** 1.5]
        found["moments"] = torch.cat(moments, 2)
        if self.space.has_leads and self.space.axes:
            steps = batch.unflatten(1, (self.space.field[0], -1)).diff(dim=1).flatten(1, 2)
            sizes = steps.square_().nansum(2, keepdim=True) / count[:, : steps.shape[1]]
            found["change"] = (sizes + floor[:, : steps.shape[1]]).log()
        return {name: part.flatten(1) for name, part in found.items()}


def _logs(by_cells: Tensor, distances: list[Tensor]) -> Tensor:
    """A score that overflowed is as unusual as can be."""
    return torch.column_stack([by_cells, *distances]).nan_to_num(math.inf, math.inf).log1p()
