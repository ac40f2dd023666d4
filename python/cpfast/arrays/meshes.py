"""Samples of different sizes from a user: lists of arrays [points, *rest], validated once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import (
    KERNEL_DTYPES,
    as_raw_tensor,
    as_tensor,
    for_kernels,
    is_list_of_arrays,
    like,
)
from cpfast.arrays.devices import ValueChecks, to_device
from cpfast.arrays.fields import Fields, as_mask, common_device, refuse_negative
from cpfast.arrays.forms import Form
from cpfast.arrays.labels import has_names

_SIZED = ("pred", "upper", "truth")
_MOST_WEIGHT = 1e150
_TRAITS = attrgetter("dtype", "layout", "ndim", "requires_grad")


def are_meshes(pred: object, *others: object) -> bool:
    """Whether `pred` is a list that cannot be taken as one array [n, *field].

    That is so if its shapes differ, or if one of `others`, such as the weights, is a list with
    an array for each sample's points that would not broadcast to the stack.
    """
    if not is_list_of_arrays(pred):
        return False
    shape = pred[0].shape
    if any(each.shape != shape for each in pred):
        return True
    return any(
        is_list_of_arrays(other)
        and (len(other), other[0].shape[0]) == (len(pred), shape[0])
        and not _broadcasts((len(other), *other[0].shape), (len(pred), *shape))
        for other in others
    )


def are_own_weights(pred: object, weights: object) -> bool:
    """Whether `weights` is a list with an array for each sample, and not one field's weights."""
    return (
        is_list_of_arrays(pred)
        and is_list_of_arrays(weights)
        and len(weights) == len(pred)
        and not _broadcasts((len(weights), *weights[0].shape), pred[0].shape)
    )


def is_shared(value: Any, field: Sequence[int]) -> bool:
    """Whether a scale, a mask or weights are the same for every point of a field [1, *rest]."""
    if is_list_of_arrays(value):
        return False
    try:
        return _broadcasts(value.shape if hasattr(value, "shape") else np.shape(value), field)
    except ValueError:  # Uneven Python lists, which `as_raw_tensor` will refuse by name.
        return False


class MeshForm(Form):
    """Results by point are lists, unless the samples came as one array."""

    def __init__(self, original: Any) -> None:
        self._stacked = not is_list_of_arrays(original)
        super().__init__(original if self._stacked else original[0])

    def restore(self, result: Tensor | list[Tensor], without: Collection[int] = ()) -> Any:
        if isinstance(result, Tensor):
            return like(result, self._original)
        if self._stacked:
            return like(torch.stack(result), self._original)
        return [like(each, self._original) for each in result]


@dataclass(frozen=True)
class MeshFields(Fields):
    """`shape` is [n, 1, *rest]. The values are in `lists`, and the inherited tensors are None.

    Each list has a tensor [points, *rest] for each sample, and may be "weights" too.
    """

    lists: Mapping[str, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, where: str, arrays: Mapping[str, Any], checks: ValueChecks | None = None
    ) -> "MeshFields":
        """Validate `arrays`, by the names of `Fields`. Those that are None are left out."""
        given = {name: each for name, each in arrays.items() if each is not None or name == "truth"}
        lists = {name: _samples(where, name, given[name]) for name in _SIZED if name in given}
        shapes = _check_shapes(where, lists)
        device = _gather(where, given, lists)
        waiting = checks or ValueChecks()
        for name in (name for name in ("scale", "mask", "weights") if name in given):
            value = given[name]
            if isinstance(value, int | float) and name == "scale":
                dtype = torch.promote_types(lists["pred"][0].dtype, torch.float32)
                value = torch.tensor(value, dtype=dtype, device="cpu")
            lists[name] = _spread(where, name, value, shapes, device, waiting)
        if checks is None:
            waiting.read()
        shape = torch.Size((len(shapes), 1, *shapes[0][1:]))
        return cls(shape, device, form=MeshForm(given["pred"]), lists=lists)

    @property
    def given(self) -> dict[str, list[Tensor]]:
        return dict(self.lists)

    def sample(self, index: int) -> Fields:
        """One sample as [1, points, *rest], without its weights."""
        tensors = {name: each[index][None] for name, each in self.lists.items()}
        tensors.pop("weights", None)
        return Fields(tensors["pred"].shape, self.device, form=Form(), strata=None, **tensors)

    def with_samples(self, samples: Sequence[Fields]) -> "MeshFields":
        """The same weights with other values, each in the form that `sample` gives."""
        lists = {name: [each.given[name][0][0] for each in samples] for name in samples[0].given}
        weights = {name: each for name, each in self.lists.items() if name == "weights"}
        return replace(self, lists=lists | weights)

    def masked(self, mask: Tensor | None) -> "MeshFields":
        """`mask` broadcasts to each sample."""
        return self._times("mask", mask)

    def weighted(self, weights: Tensor | None) -> "MeshFields":
        return self._times("weights", weights)

    def rows(self, rows: Tensor | slice) -> "MeshFields":
        chosen = range(self.shape[0])[rows] if isinstance(rows, slice) else rows.tolist()
        lists = {name: [each[i] for i in chosen] for name, each in self.lists.items()}
        shape = torch.Size((len(chosen), *self.field))
        strata = self.strata and self.strata.rows(rows)
        return MeshFields(shape, self.device, form=Form(), strata=strata, lists=lists)

    def _times(self, name: str, factor: Tensor | None) -> "MeshFields":
        if factor is None:
            return self
        shared = to_device(factor, self.device)
        if name in self.lists:
            products = [each * shared for each in self.lists[name]]  # For masks, this is `and`.
        else:
            some = next(iter(self.lists.values()))  # A score's values have no pred.
            products = [shared.expand(each.shape) for each in some]
        return replace(self, lists={**self.lists, name: products})


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _are_ready(value: object) -> TypeGuard[list[Tensor]]:
    """Whether it is a list of tensors that `as_tensor` would pass on. This is far quicker."""
    if type(value) is not list or {*map(type, value)} != {Tensor}:
        return False
    return all(
        dtype in KERNEL_DTYPES and layout == torch.strided and ndim and not gradient
        for dtype, layout, ndim, gradient in {*map(_TRAITS, value)}
    ) and not any(map(Tensor.is_neg, value))


def _samples(where: str, name: str, value: object) -> list[Tensor]:
    if _are_ready(value):
        return [*value]
    if is_list_of_arrays(value):
        if any(map(has_names, value)):
            raise TypeError(
                f"{where}: {name} is a list of DataArrays, and meshes have no labels to match. Put "
                "each one's points first, and pass its .values."
            )
        return [as_tensor(each, name, where) for each in value]
    whole = as_tensor(value, name, where)
    if whole.ndim < 2 or not len(whole):
        raise ValueError(
            f"{where}: {name} has shape {tuple(whole.shape)}. For meshes it must be a list with "
            "an array [points, *rest] for each sample, even if there is only one."
        )
    return [*whole]


def _check_shapes(where: str, lists: Mapping[str, list[Tensor]]) -> list[torch.Size]:
    shapes = [each.shape for each in lists["pred"]]
    first = tuple(shapes[0])
    rest = first[1:]
    for i, shape in enumerate(map(tuple, shapes)):
        if shape[1:] != rest or 0 in shape:
            raise ValueError(
                f"{where}: pred[{i}] has shape {shape}{f', and pred[0] {first}' * bool(i)}. Each "
                "sample must be [points, *rest] with at least one point, and only the number of "
                "points may differ. Move that axis to the front, and flatten a grid into it."
            )
    for name, tensors in lists.items():
        if name != "pred" and (own := [each.shape for each in tensors]) != shapes:
            _check_count(where, name, len(own), len(shapes))
            i = next(i for i, shape in enumerate(shapes) if own[i] != shape)
            raise ValueError(
                f"{where}: pred[{i}] has shape {tuple(shapes[i])} but {name}[{i}] has "
                f"{tuple(own[i])}. They must be equal."
            )
    return shapes


def _check_count(where: str, name: str, count: int, samples: int) -> None:
    if count != samples:
        raise ValueError(
            f"{where}: pred has {samples} samples but {name} has {count}. Give one array for each."
        )


def _gather(where: str, given: Mapping[str, Any], lists: dict[str, list[Tensor]]) -> torch.device:
    """Bring `lists` to one device, as `Fields.check` does, and return it."""
    if all(each.is_cpu for tensors in lists.values() for each in tensors):
        return torch.device("cpu")
    placed: dict[torch.device, str] = {}
    for name, tensors in lists.items():
        for i, each in enumerate(tensors):
            if not each.is_cpu or torch.is_tensor(given[name][i]):
                placed.setdefault(each.device, f"{name}[{i}]")
    device = common_device(where, {name: device for device, name in placed.items()})
    for name, tensors in lists.items():
        lists[name] = [for_kernels(each).to(device) for each in tensors]
    return device


def _spread(
    where: str,
    name: str,
    value: Any,
    shapes: Sequence[torch.Size],
    device: torch.device,
    checks: ValueChecks,
) -> list[Tensor]:
    """A scale, a mask or weights, in the shape of each sample."""

    rest = shapes[0][1:]
    shared = is_shared(value, (1, *rest))
    if not shared and not is_list_of_arrays(value):
        value = as_raw_tensor(value, name, where)
        if any(value.shape[:2] != (len(shapes), each[0]) for each in shapes):
            raise ValueError(
                f"{where}: {name} has shape {tuple(value.shape)}, but the samples are meshes. Give "
                "a list with an array for each sample's points, or one array that broadcasts to "
                f"{tuple(rest)} for every point."
            )
    arrays = [value] if shared else [*value]
    if not shared:
        _check_count(where, name, len(arrays), len(shapes))
    if name == "mask":
        arrays = [as_mask(each, where, checks) for each in arrays]
    elif not _are_ready(arrays):
        arrays = [as_tensor(each, name, where) for each in arrays]
    tensors = [
        each if each.device == device else to_device(for_kernels(each), device) for each in arrays
    ]
    spread = [
        tensors[0].expand(shape) if shared else _by_point(where, name, i, tensors[i], shape)
        for i, shape in enumerate(shapes)
    ]
    if name != "mask":
        # One test for all of them. A NaN leads to the slow look too, since it hides the extremes.
        extremes = torch.stack([value for each in tensors for value in each.aminmax()]).double()
        sound = (extremes >= 0) & (extremes < _MOST_WEIGHT)
        checks.add(~sound.all(), partial(_refuse_values, where, name, tensors, shared))
    return spread


def _by_point(where: str, name: str, i: int, tensor: Tensor, shape: torch.Size) -> Tensor:
    """Unlike NumPy's broadcasting, this lines up the first axes, which hold the points."""
    if tensor.shape == shape:
        return tensor
    padded = (*tensor.shape, *[1] * (len(shape) - tensor.ndim))
    if not _broadcasts(padded, shape):
        advice = " If these are the areas of faces, share each among its corners."
        raise ValueError(
            f"{where}: {name}[{i}] has shape {tuple(tensor.shape)}, but pred[{i}] has "
            f"{tuple(shape)}. Give it that shape, or one value for each point, with the points on "
            f"pred's first axis.{advice * (name == 'weights')}"
        )
    return tensor.reshape(padded).expand(shape)


def _refuse_values(where: str, name: str, tensors: Sequence[Tensor], shared: bool) -> None:
    for i, tensor in enumerate(tensors):
        label = name if shared else f"{name}[{i}]"
        if name == "scale":
            refuse_negative(where, label, tensor)
            continue
        least, largest = map(float, tensor.where(~tensor.isnan(), 0.0).aminmax())
        if least < 0 or largest >= _MOST_WEIGHT:
            raise ValueError(
                f"{where}: {label} ranges from {least:g} to {largest:g}. Weights must be finite "
                "and at least 0."
            )
