"""Meshes that stay where they are stored until a few of them are read."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from cpfast.errors import naming
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.stored import Piece, Tile

_LISTS = ("truth", "pred", "upper", "scale", "mask", "weights", "difficulty", "members", "features")


@dataclass(frozen=True, eq=False)
class StoredMeshes:
    """It serves as `Stored` does, with a point in place of a row. Sizes are the first mesh's."""

    read: Callable[[int], Batch]
    """Checks one mesh, and gives it as a batch of one."""
    positions: NDArray[np.intp]
    field: tuple[int, ...]
    dtype: torch.dtype
    points: int
    entry_bytes: int
    """What one entry of the predictions takes, in all the arrays."""
    by_sample: Mapping[str, Any]
    meshes: ClassVar[bool] = True
    suits_dask: ClassVar[bool] = False

    @classmethod
    def of(cls, read: Callable[[int], Batch], count: int) -> "StoredMeshes":
        with naming("mesh 0"):
            first = read(0)
        arrays = [own[0] for name in _LISTS if (own := getattr(first, name)) is not None]
        size = sum(x.numel() * max(4, x.element_size()) for x in arrays) / arrays[0].numel()
        sizes = len(arrays[0]), int(np.ceil(size))
        return cls(read, np.arange(count), tuple(first.field), first.dtype, *sizes, {})

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.positions), *self.field)

    @property
    def copy_bytes(self) -> int:
        """What joining the meshes' points takes for each entry."""
        return self.entry_bytes

    def rows(self, rows: Rows) -> "StoredMeshes":
        chosen = self.positions[rows if isinstance(rows, slice) else rows.cpu().numpy()]
        return replace(
            self, positions=chosen, by_sample={k: x[rows] for k, x in self.by_sample.items()}
        )

    def whole(self) -> Batch:
        return self._joined([*map(self._mesh, range(len(self.positions)))], slice(None))

    def batches(
        self, points: int, tiles: Sequence[Tile], progress: Callable[[int], object] | None
    ) -> Generator[Piece]:
        """At least one mesh at a time, and more while the largest so far would fit beside them."""
        (whole,), count = tiles, len(self.positions)
        meshes, held, largest = list[Batch](), 0, 0
        for end in range(1, count + 1):
            meshes.append(self._mesh(end - 1))
            size = len(meshes[-1].pred[0])
            held, largest = held + size, max(largest, size)
            if held + largest > points or end == count:
                span = slice(end - len(meshes), end)
                batch = self._joined(meshes, span)
                if progress is not None:
                    progress(batch.shape.numel())
                yield whole, span, batch
                del batch
                meshes, held = [], 0

    def _mesh(self, row: int) -> Batch:
        with naming(f"mesh {self.positions[row]}"):
            mesh = self.read(int(self.positions[row]))
            if (mesh.field, mesh.dtype) != (self.field, self.dtype):
                raise ValueError(
                    f"it is {mesh.dtype} with the shape {tuple(mesh.field[1:])} at each point, and "
                    f"the first is {self.dtype} with {self.field[1:]}. Only the number of points "
                    "may differ."
                )
        return mesh

    def _joined(self, meshes: Sequence[Batch], span: slice) -> Batch:
        first = meshes[0]
        lists: dict[str, Any] = {
            name: [getattr(mesh, name)[0] for mesh in meshes]
            for name in _LISTS
            if getattr(first, name) is not None
        }
        if len(counts := {table.shape[1] for table in lists.get("features", ())}) > 1:
            raise ValueError(f"the meshes have {sorted(counts)} features. All need the same ones.")
        lists |= {name: rows[span] for name, rows in self.by_sample.items()}
        return replace(first, shape=torch.Size((len(meshes), *self.field)), **lists)
