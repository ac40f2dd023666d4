"""Checked samples in memory. All that belongs to a sample travels in its batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cpfast.arrays.devices import to_device
from cpfast.kernels import Intervals, ScoreKind, Source
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.strata import Strata

Values: TypeAlias = Any
"""A tensor [n, *field]; for meshes a list of tensors [points, *rest]; or None if it is absent."""
Rows: TypeAlias = slice | Tensor

BY_CELL = ("truth", "pred", "upper", "scale", "mask", "weights", "difficulty")
# Entries that PyTorch works on at once. On a CPU their temporaries stay in the cache, and on a GPU
# they outweigh a launch.
CPU_ENTRIES, GPU_ENTRIES = 2**17, 2**24


@dataclass(eq=False)
class Batch:
    """Values of one shape on one device. Those given in a smaller shape are broadcast views.

    A batch is never changed. For meshes, `shape` is [n, 1, *rest].
    """

    shape: torch.Size
    device: torch.device
    truth: Values = None
    pred: Values = None
    upper: Values = None
    scale: Values = None
    mask: Values = None
    weights: Values = None
    difficulty: Values = None
    members: Values = None
    """[n, *field, m], for those who need more than their mean and their spread."""
    history: Tensor | None = None
    features: Values = None
    """[n, *field, k], with a stride of 0 where they are shared. For meshes, each [points, k]."""
    strata: Strata | None = None
    clusters: Tensor | None = None
    """int64 [n] on the CPU: a key for each label of `clusters=`, the same in every batch."""
    names: Tensor | None = None
    """Such keys for the samples' own labels. Those that recur are clusters too."""
    dates: Tensor | None = None
    """float64 [n] on the CPU: when each sample is, in years or in a simulation's own unit."""
    season: Tensor | None = None
    """The time of year, from 0 to 1, if the dates have a calendar."""
    ratio: Tensor | None = None
    covariates: Tensor | None = None
    """float64 [n, k] on the CPU: a monitor's own numbers for each sample."""
    meshes: bool = False

    @property
    def field(self) -> torch.Size:
        return self.shape[1:]

    @property
    def by_cell(self) -> dict[str, Values]:
        """Those that have a value for each cell and are present, by name."""
        return {name: values for name in BY_CELL if (values := getattr(self, name)) is not None}

    @property
    def dtype(self) -> torch.dtype:
        """The type that scores are computed in."""
        operands = [self.truth, self.pred, self.upper, self.scale]
        if self.meshes:
            operands = [mesh for meshes in operands for mesh in meshes or ()]
        return compute_dtype(operands)

    def rows(self, rows: Rows) -> "Batch":
        """Some of the samples. What all samples share stays a view."""
        count = len(range(self.shape[0])[rows] if isinstance(rows, slice) else rows)
        taken = {
            name: _taken(values, rows, count)
            for name, values in vars(self).items()
            if isinstance(values, Tensor | list | Strata)
        }
        return Batch(torch.Size((count, *self.field)), self.device, meshes=self.meshes, **taken)

    def pieces(self, *, times: int = 1, least: int = 1) -> Iterator[slice]:
        """Whole samples, as many as PyTorch works on at once, or that many `times` over."""
        entries = times * (CPU_ENTRIES if self.device.type == "cpu" else GPU_ENTRIES)
        rows = max(least, entries // self.field.numel())
        return (slice(start, start + rows) for start in range(0, self.shape[0], rows))

    def masked(self, mask: Tensor | None) -> "Batch":
        """Only the entries where `mask`, which broadcasts to the shape, is true as well."""
        if mask is None:
            return self
        mask = to_device(mask, self.device)
        if self.meshes:
            return replace(self, mask=self._times(self.mask, mask))
        if self.mask is not None:
            mask = mask & (self.mask[0] if self.mask.stride(0) == 0 else self.mask)
        return replace(self, mask=mask.expand(self.shape))

    def permuted(self, order: Sequence[int]) -> "Batch":
        """The same with the field's axes, counted from 0, in this order."""
        axes = (0, *(axis + 1 for axis in order))
        moved = {name: values.permute(axes) for name, values in self.by_cell.items()}
        return replace(self, shape=torch.Size(self.shape[axis] for axis in axes), **moved)

    def source(self, score: ScoreKind) -> Source:
        above_upper = score == ScoreKind.ABOVE and self.upper is not None
        pred = self.upper if above_upper else self.pred
        upper = self.upper if score == ScoreKind.INTERVAL else None
        return Source(score, *map(as_matrix, (self.truth, pred, upper, self.scale, self.mask)))

    def intervals(self, below: Tensor | None = None, above: Tensor | None = None) -> Intervals:
        """Without radii, `pred` and `upper` are the bounds themselves."""
        pred, upper, scale = map(as_matrix, (self.pred, self.upper, self.scale))
        return Intervals(pred, upper, scale, below, above)

    # Meshes.

    def weighted(self, weights: Tensor | None) -> "Batch":
        """With each mesh's weights times these, which broadcast to every point."""
        if weights is None:
            return self
        return replace(self, weights=self._times(self.weights, to_device(weights, self.device)))

    def mesh(self, index: int) -> "Batch":
        """One mesh as a grid, [1, points, *rest]. Its features are [1, points, *rest, k]."""
        values = {name: meshes[index][None] for name, meshes in self.by_cell.items()}
        shape = values["pred"].shape
        if self.members is not None:
            values["members"] = self.members[index][None]
        if self.features is not None:
            by_point = self.features[index][(None, slice(None), *[None] * (len(shape) - 2))]
            values["features"] = by_point.expand(*shape, -1)
        return Batch(shape, self.device, **values)

    def with_meshes(self, grids: Sequence["Batch"]) -> "Batch":
        """The same samples and weights with other values, each in the form that `mesh` gives."""
        lists: dict[str, Any] = {
            name: [getattr(grid, name)[0] for grid in grids] for name in grids[0].by_cell
        }
        lists = dict.fromkeys((*BY_CELL, "members")) | lists | {"weights": self.weights}
        return replace(self, **lists)

    def each_mesh(self) -> Iterator["Batch"]:
        """In the form that `mesh` gives."""
        return map(self.mesh, range(self.shape[0]))

    def points(self) -> "Batch":
        """The points of all the meshes as the samples of a grid, [points, 1, *rest]."""
        values: dict[str, Any] = {
            name: (meshes[0] if len(meshes) == 1 else torch.cat(meshes))[:, None]
            for name, meshes in self.by_cell.items()
        }
        return Batch(values["pred"].shape, self.device, **values)

    def _times(self, meshes: list[Tensor] | None, factor: Tensor) -> list[Tensor]:
        """For masks, the product is `and`."""
        if meshes is None:
            return [factor.expand(mesh.shape) for mesh in next(iter(self.by_cell.values()))]
        return [mesh * factor for mesh in meshes]


def as_matrix(tensor: Values) -> Values:
    """[n, *field] as [n, cells]: a view unless the field's axes are permuted or sliced."""
    if tensor is None or tensor.ndim == 2:
        return tensor
    if tensor.stride(0) == 0:
        return tensor[0].reshape(1, -1).expand(tensor.shape[0], -1)
    return tensor.reshape(tensor.shape[0], -1)


def rows_of(source: Any, rows: Rows) -> Any:
    """Some of the samples of a kernel's `Source` or `Meshes`."""
    if isinstance(rows, slice) and rows == slice(None):
        return source
    count = len(range(len(source.truth))[rows] if isinstance(rows, slice) else rows)
    score, *operands = source
    return source._make([score, *(None if x is None else _taken(x, rows, count) for x in operands)])


def _taken(values: Any, rows: Rows, count: int) -> Any:
    if isinstance(values, Tensor) and values.stride(0) == 0:
        return values[:1].expand(count, *values.shape[1:])
    if isinstance(rows, slice) or isinstance(values, Strata):
        return values[rows]
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    # `index_select` copies whole samples at a time, where indexing goes entry by entry.
    rows = to_device(rows, values.device)
    return values.index_select(0, rows) if values.is_contiguous() else values[rows]
