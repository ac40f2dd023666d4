"""Radii applied to meshes. With the points as samples, one set of radii serves every mesh."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.thresholds import GridThresholds, grid_thresholds
from cpfast.conformal.guarantees.shares import own_units
from cpfast.conformal.spec import BandSpec
from cpfast.conformal.tally import Counts
from cpfast.kernels import ScoreKind
from cpfast.samples.batch import Batch

_JOINED_ENTRIES = 2**18  # Small meshes are joined up to about this size.


class MeshThresholds(GridThresholds):
    """Its results by point are lists."""

    def __init__(self, spec: BandSpec, radii: Sequence[Tensor]) -> None:
        super().__init__(spec, radii)
        self._point = grid_thresholds(spec.changed(weights=None), radii)

    def bounds(self, batch: Batch) -> Sequence[Any]:
        if self._spec.scorer is None:
            runs = [(run, self._point.bounds(run.points())) for run in _runs(batch)]
            return [[x for run, sides in runs for x in _by_mesh(run, sides[i])] for i in (0, 1)]
        meshes = [self._point.bounds(batch.mesh(i)) for i in range(batch.shape[0])]
        return [[sides[i][0] for sides in meshes] for i in (0, 1)]

    def sides(self, batch: Batch) -> Sequence[Tensor]:
        (mesh,) = batch.each_mesh()
        grid = batch.points() if self._spec.scorer is None else mesh
        return [side.reshape(mesh.shape) for side in self._point.sides(grid)]

    def contains(self, batch: Batch) -> Any:
        return self.within(batch) if self._guarantee.covers_cells else super().contains(batch)

    def within(self, batch: Batch) -> Any:
        found = ((run, self._point.within_compared(self._points(run))) for run in _runs(batch))
        return [mesh for run, within in found for mesh in _by_mesh(run, within)]

    def counts(self, batch: Batch) -> Counts:
        cells: Any = 0
        widths: Any = 0
        by_group = []
        for run in _runs(batch):
            points = self._points(run)
            counts = self._point.count_compared(points)
            cells, widths = counts.cells.long() + cells, counts.widths + widths
            by_point = (
                self._weighed(run, points) if self._guarantee.is_weighted else counts.by_group
            )
            by_group.append(_sums_by_mesh(run, by_point))
        return Counts(cells, widths, torch.cat(by_group, 1))

    def _points(self, run: Batch) -> Batch:
        """The meshes' points, compared with their bounds."""
        if self._spec.scorer is not None:
            run = run.with_meshes([self._point.compared(run.mesh(i)) for i in range(run.shape[0])])
        points = run.points() if self._spec.scorer else self._point.compared(run.points())
        return points if points.weights is None else points.masked(points.weights > 0)

    def _weighed(self, run: Batch, points: Batch) -> Tensor:
        """[2, points, groups]: the covered and the observed weight, as calibration rounds it."""
        guarantee = self._guarantee
        meshes = guarantee.meshes_of(run, ScoreKind.VALUE)
        assert meshes.weights is not None
        sizes = to_device(torch.tensor([*map(len, meshes.truth)], device="cpu"), run.device)
        values, weights = torch.cat([*meshes.truth]), torch.cat([*meshes.weights])
        units = own_units(meshes).repeat_interleave(sizes, 0, output_size=len(values))
        seen = (
            ~values.isnan() if meshes.mask is None else ~values.isnan() & torch.cat([*meshes.mask])
        )
        shape = (len(values), meshes.groups)
        observed = kernels.whole_units(weights.view(shape), units).mul_(seen.view(shape))
        observed *= ~to_device(self._radii[0], run.device).reshape(-1).isnan()
        within = torch.cat(guarantee.by_group(_by_mesh(run, self._point.within_compared(points))))
        by_entry = torch.stack([observed * within.view(shape), observed])
        return by_entry.view(2, points.shape[0], -1, meshes.groups).sum(2)


def _runs(batch: Batch) -> Iterator[Batch]:
    start, entries = 0, 0
    for end, mesh in enumerate(batch.pred, 1):
        entries += mesh.numel()
        if entries >= _JOINED_ENTRIES or end == batch.shape[0]:
            yield batch.rows(slice(start, end))
            start, entries = end, 0


def _by_mesh(run: Batch, by_point: Tensor) -> list[Tensor]:
    """From [points, 1, *rest]."""
    return [*by_point[:, 0].split([mesh.shape[0] for mesh in run.pred])]


def _sums_by_mesh(run: Batch, by_point: Tensor) -> Tensor:
    """From [2, points, groups]. A running sum may wrap around, and its differences still hold."""
    if run.shape[0] == 1:
        return by_point.sum(1, keepdim=True)
    ends = torch.tensor([mesh.shape[0] for mesh in run.pred], device="cpu").cumsum(0) - 1
    reached = by_point.cumsum(1)[:, to_device(ends, run.device)]
    return reached.diff(dim=1, prepend=torch.zeros_like(reached[:, :1]))
