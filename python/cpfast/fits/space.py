"""Which axes of a field are space, and which cells are neighbours."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cpfast.labels.dimensions import SPACE, TIME, meanings
from cpfast.labels.labels import Labels
from cpfast.samples.forms import Axes, Form

_CPU_BATCH_CELLS = 2**15  # Their features stay in the cache.
_GPU_BATCH_CELLS = 2**20  # Each operation takes about as long as its launch.
_BLOCK = 2  # Batches.
_ROW_ENTRIES, _LEAST_ROW = 256, 16  # Of a row of points from one mesh.


@dataclass(frozen=True)
class Space:
    """Axes count from the input's axis 0. A slice is all of space at one lead and channel.

    The methods address axes from the end, so they also work on stacks of batches.
    """

    field: tuple[int, ...]
    axes: tuple[int, ...]
    periodic: tuple[int, ...]
    mesh: bool
    labels: Labels | None = None
    meshes: bool = False
    """Whether axis 1 holds some points of a mesh, of which none may depend on its place there."""

    @classmethod
    def of_meshes(cls, field: Sequence[int]) -> "Space":
        return cls(tuple(field), (1,), (), mesh=True, meshes=True)

    @classmethod
    def check(
        cls,
        field: Sequence[int],
        space: Axes | None,
        periodic: bool | Axes,
        mesh: bool,
        form: Form,
        first_is_lead: Callable[[], bool] = bool,
    ) -> "Space":
        """`first_is_lead` is asked about axis 1 if neither its name nor the shape tells."""
        space, periodic = form.axes("space", space), form.axes("periodic", periodic)
        every = tuple(range(1, len(field) + 1))
        wrapped = () if isinstance(periodic, bool) else _among("periodic", periodic, every)
        if space is not None:
            axes = _among("space", space, every)
        else:
            roles = (
                {} if form.labels is None else dict(enumerate(meanings(form.labels).values(), 1))
            )
            axes = tuple(
                a for a in _usual_axes(field, mesh) if roles.get(a) != TIME or a in wrapped
            )
            alone = axes == (1,) and (mesh or periodic is True)
            known = alone or 1 in wrapped or roles.get(1) in SPACE or TIME in roles.values()
            if 1 in axes and not known and first_is_lead():
                axes = axes[1:]
        if periodic is True:
            wrapped = axes
        if not set(wrapped) <= set(() if mesh else axes):
            raise ValueError(
                f"periodic names axes {wrapped}, but the grid has "
                f"{'none, being a mesh' if mesh else axes}. Name its axes with space=."
            )
        return cls(tuple(field), axes, wrapped, bool(mesh), form.labels)

    @property
    def as_grid(self) -> "Space":
        """That which a fit works in. For meshes, each of its samples is a row of points."""
        if not self.meshes:
            return self
        rest = self.field[1:]
        return replace(self, field=(max(_LEAST_ROW, _ROW_ENTRIES // math.prod(rest)), *rest))

    @property
    def grid(self) -> tuple[int, ...]:
        return () if self.mesh else self.axes

    @property
    def has_leads(self) -> bool:
        return len(self.field) > 0 and 1 not in self.axes and self.field[0] > 1

    @property
    def slice_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.field, 1))

    def batch(self, device: torch.device) -> int:
        """Samples that are worked on together."""
        return max(1, batch_cells(device) // math.prod(self.field))

    def batches(self, samples: int, device: torch.device) -> Iterator[slice]:
        size = self.batch(device)
        return (slice(start, start + size) for start in range(0, samples, size))

    def blocks(self, device: torch.device) -> Iterator["Block"]:
        """Runs of leads, so that a large sample need not be described all at once."""
        leads = self.field[0] if self.has_leads else 1
        size = max(1, _BLOCK * batch_cells(device) * leads // math.prod(self.field))
        if size >= leads:
            return iter([Block(self, 0, leads)])
        return (Block(self, first, min(size, leads - first)) for first in range(0, leads, size))

    def mean(self, values: Tensor) -> Tensor:
        """Over each slice, leaving NaN out."""
        return values.nanmean([*map(self._dim, self.axes)], keepdim=True) if self.axes else values

    def neighbours(self, values: Tensor, axis: int, distance: int = 1) -> tuple[Tensor, Tensor]:
        """The values before and after each cell. Past an open edge, the edge's value repeats."""
        size, dim = self.field[axis - 1], self._dim(axis)
        if axis in self.periodic:
            return values.roll(distance, dim), values.roll(-distance, dim)
        reach = min(distance, size)
        first, last = values.narrow(dim, 0, 1), values.narrow(dim, size - 1, 1)
        padded = torch.cat([first] * reach + [values] + [last] * reach, dim)
        return padded.narrow(dim, 0, size), padded.narrow(dim, 2 * reach, size)

    def smoothings(self, values: Tensor) -> list[Tensor]:
        """The values, their local means out to 1, 3 and 7 cells, and their slice's mean.

        NaN has no weight in any of them. For meshes all are the values themselves.
        """
        if self.meshes:
            return [values] * SMOOTHINGS
        sums, weights = values.nan_to_num(0.0), (~values.isnan()).to(values.dtype)
        levels = [values]
        for distance in (1, 2, 4):
            for axis in self.grid:
                sums, weights = (self._blur(tensor, axis, distance) for tensor in (sums, weights))
            levels.append(sums / weights)
        return [*levels, self.mean(values).expand_as(values)]

    def _blur(self, values: Tensor, axis: int, distance: int) -> Tensor:
        before, after = self.neighbours(values, axis, distance)
        return (before + after).add_(values, alpha=2)

    def _dim(self, axis: int) -> int:
        return axis - len(self.field) - 1


SMOOTHINGS = 5


@dataclass(frozen=True)
class Block:
    """`count` leads from `first`. Without leads, it is the whole field."""

    space: Space
    first: int
    count: int

    def of(self, values: Tensor) -> Tensor:
        """Its part of anything whose last axes are the field's, or a slice's."""
        if not self.space.has_leads:
            return values
        return values.narrow(-len(self.space.field), self.first, self.count)

    def widened(self) -> tuple["Block", "Block"]:
        """The block with the lead on either side of it, and this block within that one."""
        if not self.space.has_leads:
            return self, self
        leads, *rest = self.space.field
        first, end = max(0, self.first - 1), min(leads, self.first + self.count + 1)
        within = replace(self.space, field=(end - first, *rest))
        return Block(self.space, first, end - first), Block(within, self.first - first, self.count)


def batch_cells(device: torch.device) -> int:
    return _CPU_BATCH_CELLS if device.type == "cpu" else _GPU_BATCH_CELLS


def _usual_axes(field: Sequence[int], mesh: bool) -> tuple[int, ...]:
    """The last axes, back to one that is short enough to be channels, or is likely the lead."""
    axes: list[int] = []
    for axis in range(len(field), 1 if len(field) > 2 else 0, -1):
        if field[axis - 1] < 4 or len(axes) == (1 if mesh else 3):
            break
        axes.insert(0, axis)
    return tuple(axes)


def _among(name: str, given: Any, axes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        numbers = [*map(operator.index, given if isinstance(given, Iterable) else [given])]
    except TypeError:
        raise TypeError(
            f"{name} is {given!r}. It must be an axis number or several, such as (2, 3)."
        ) from None
    chosen = {number % (len(axes) + 1) for number in numbers if abs(number) in axes}
    if len(chosen) != len(numbers):
        raise ValueError(
            f"{name} is {given!r}. It must name different field axes, among {axes}; "
            "axis 0 holds the samples."
        )
    return tuple(sorted(chosen))
