"""Which cells of a field form a group, which of them count, and by how much."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from cpfast.arrays.convert import as_tensor
from cpfast.arrays.devices import to_device
from cpfast.kernels import Meshes, ScoreKind
from cpfast.kernels.device_cache import DeviceCache
from cpfast.labels.labels import Labels
from cpfast.labels.matching import match
from cpfast.samples.batch import Batch
from cpfast.samples.grids import broadcast
from cpfast.samples.meshes import weight_range
from cpfast.samples.schema import Schema

_WEIGHT_BITS = 20
_WEIGHT_ERROR = 1e-3
_EXAMPLE_POINTS = 16


@dataclass(frozen=True, eq=False)
class Groups:
    """A group is the cells that differ only along the axes in `over`.

    `over` counts the input's axes, so the field's first axis is 1. If it is empty, the groups are
    single cells. `mask` and `weights` have the field's shape, and `weights` lie on the CPU.
    """

    schema: Schema
    over: tuple[int, ...] = ()
    mask: Tensor | None = None
    weights: Tensor | None = None
    largest_weight: float | None = dataclasses.field(default=None, kw_only=True)
    """In a tile, that of the whole field, so that all tiles round their weights alike."""

    @property
    def field(self) -> tuple[int, ...]:
        return self.schema.field

    @property
    def is_weighted(self) -> bool:
        return bool(self.schema.own_weights) or self.weights is not None

    @property
    def example_field(self) -> tuple[int, ...]:
        """The shape of a sample to try a score on."""
        return (_EXAMPLE_POINTS, *self.field[1:]) if self.schema.meshes else self.field

    def with_mask(self, mask: Tensor | None) -> Self:
        """The same with this mask of the field's shape. Cells of no weight never count."""
        if self.weights is not None and not bool((weighted := self.weights > 0).all()):
            mask = weighted if mask is None else mask & to_device(weighted, mask.device)
        return replace(self, mask=mask)

    def on_tile(self, tile: tuple[slice, ...]) -> Self:
        """The same for a box of whole groups."""
        field = tuple(cut.stop - cut.start for cut in tile)
        mask, weights = (None if x is None else x[tile].clone() for x in (self.mask, self.weights))
        schema = replace(self.schema, field=field, labels=None)
        return replace(
            self, schema=schema, mask=mask, weights=weights, largest_weight=self._largest
        )

    @cached_property
    def _largest(self) -> float | None:
        return None if self.weights is None else self.largest_weight or float(self.weights.amax())

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The field's axes, from 0, arranged so that each group's cells are consecutive."""
        return tuple(sorted(range(len(self.field)), key=lambda axis: axis + 1 in self.over))

    @cached_property
    def radius_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.over else size for axis, size in enumerate(self.field, 1))

    @cached_property
    def group(self) -> int:
        """The cells in a group."""
        return math.prod(self.field[axis - 1] for axis in self.over)

    def arrange(self, batch: Batch) -> Batch:
        """The batch under this mask, with its axes in `order`."""
        if self.mask is not None:
            batch = batch.masked(self.mask_on(batch.device))
        return batch if self._in_order else batch.permuted(self.order)

    def meshes_of(self, batch: Batch, score: ScoreKind) -> Meshes:
        """The scores of meshes under this mask and these weights."""
        lists = batch.masked(self.mask_on(batch.device)).weighted(self.weights).by_cell
        upper = lists.pop("upper", None)
        if score == ScoreKind.VALUE:
            lists = {name: lists[name] for name in lists.keys() - {"pred", "scale"}}
        elif upper is not None and score != ScoreKind.BELOW:
            lists["upper" if score == ScoreKind.INTERVAL else "pred"] = upper
        if len(self.field) > 1:
            lists = {name: self.by_group(meshes) for name, meshes in lists.items()}
        return Meshes(score, **lists)

    def by_group(self, samples: Sequence[Tensor]) -> list[Tensor]:
        """Meshes [points, *rest] as matrices [cells, groups], or as vectors for one group."""
        groups = math.prod(self.radius_shape)
        order = sorted(range(len(self.field)), key=lambda axis: axis + 1 not in self.over)
        if order != sorted(order):
            samples = [mesh.permute(order) for mesh in samples]
        elif self.field == (1, groups):
            return [*samples]
        return [mesh.reshape(-1, groups) if groups > 1 else mesh.flatten() for mesh in samples]

    @property
    def _in_order(self) -> bool:
        return not self.over or self.over[0] + len(self.over) > len(self.field)

    def flatten(self, values: Tensor) -> Tensor:
        """A tensor that broadcasts to the field, as one value a column of the arranged fields."""
        if self._in_order and values.shape == self.field:
            return values.reshape(-1)
        return values.expand(self.field).permute(self.order).reshape(-1)

    def unflatten(self, columns: Tensor) -> Tensor:
        """The inverse of `flatten`, along the last axis."""
        lead = columns.ndim - 1
        arranged = columns.reshape((*columns.shape[:-1], *(self.field[i] for i in self.order)))
        back = (lead + self.order.index(axis) for axis in range(len(self.field)))
        return arranged.permute((*range(lead), *back))

    def mask_on(self, device: torch.device) -> Tensor | None:
        if (mask := self.mask) is None:
            return None
        return self._cache.get("mask", device, lambda: to_device(mask, device))

    def real_weights(self, device: torch.device) -> Tensor | None:
        if (weights := self.weights) is None:
            return None
        return self._cache.get(
            "real", device, lambda: to_device(self.flatten(weights).contiguous(), device)
        )

    def integer_weights(self, device: torch.device) -> Tensor | None:
        """The weights in millionths or so of the largest, so that shares are compared exactly."""
        if self.weights is None:
            return None
        return self._cache.get("integer", device, lambda: to_device(self._rounded_weights, device))

    @cached_property
    def _cache(self) -> DeviceCache:
        return DeviceCache()

    @cached_property
    def _rounded_weights(self) -> Tensor:
        assert self.weights is not None
        assert self._largest is not None
        weights, largest = self.flatten(self.weights), self._largest
        mantissa, _ = math.frexp(largest)
        rounded = (weights / largest * (mantissa * 2**_WEIGHT_BITS)).round().clamp(min=1)
        groups = torch.stack([weights, rounded * (weights > 0)]).view(2, -1, self.group)
        exact, taken = groups / groups.sum(-1, keepdim=True)
        if bool(((exact - taken).abs().sum(-1) > 2 * _WEIGHT_ERROR).any()):
            raise ValueError(
                f"weights range from {float(weights[weights > 0].amin()):g} to {largest:g}. Shares "
                "are counted in millionths of the largest, which would move more than "
                f"{_WEIGHT_ERROR:.1%} of a group's weight. Set the negligible ones to 0, or give "
                "each group the same sum."
            )
        return rounded.long()


def check_axes(over: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    if over is None:
        return tuple(range(1, ndim))
    try:
        given = [operator.index(axis) for axis in (over if isinstance(over, Iterable) else [over])]
    except TypeError:
        raise TypeError(
            f"over is {over!r}. It must be an axis number or several, such as (2, 3); "
            "names need DataArrays."
        ) from None
    axes = {axis % ndim for axis in given if 0 < abs(axis) < ndim}
    if len(axes) != len(given) or not axes:
        raise ValueError(
            f"over is {over!r}. It must name one or more different field axes, from 1 to "
            f"{ndim - 1}; axis 0 holds the samples."
        )
    return tuple(sorted(axes))


def check_weights(weights: object, field: Sequence[int]) -> Tensor:
    sizes = broadcast("weights", as_tensor(weights, "weights").cpu(), (1, *field))[0].double()
    if not weight_range("weights", sizes)[1] > 0:
        raise ValueError("weights are all 0. At least one cell must count.")
    return sizes.where(sizes > 0, 0.0)


def check_same_groups(fields: Mapping[Any, Groups]) -> None:
    """Fields that are judged together must have the same groups, in the same order."""
    (first, (shape, ours)), *others = ((key, _told_apart(x)) for key, x in fields.items())
    for key, (own, theirs) in others:
        same = shape == own
        if same and ours and theirs:
            found = match(f"field {key!r}", theirs, f"field {first!r}", ours)
            same = not found.moves and ours.dims == (*map(found.names.get, theirs.dims),)
        if not same:
            raise ValueError(
                "together needs the same groups in every field, in the same order, but outside of "
                f"over, {first!r} has {ours.sizes if ours else shape} and {key!r} has "
                f"{theirs.sizes if theirs else own}. Leave over out, or give a dict with each "
                "field's own."
            )


def _told_apart(groups: Groups) -> tuple[tuple[int, ...], Labels | None]:
    """The lengths of the axes that tell groups apart, and their labels."""
    axes, labels = (
        [i for i, size in enumerate(groups.radius_shape) if size > 1],
        groups.schema.labels,
    )
    return tuple(groups.field[i] for i in axes), labels and labels.only(
        [labels.dims[i] for i in axes]
    )
