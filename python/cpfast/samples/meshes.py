"""Samples of different sizes: lists of arrays [points, *rest], checked and made into a batch."""

from collections.abc import Mapping, Sequence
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
    reads_meshes,
)
from cpfast.arrays.devices import ValueChecks, to_device
from cpfast.labels.labels import has_names
from cpfast.samples.batch import Batch
from cpfast.samples.grids import WHOLE, broadcasts, common_device, further_tensor, refuse_negative

_MOST_WEIGHT = 1e150
_ROUNDING = 2**-20  # Of the largest weight.
_TRAITS = attrgetter("dtype", "layout", "ndim", "requires_grad")


def check_meshes_flag(meshes: object) -> None:
    if not isinstance(meshes, bool):
        raise TypeError(
            f"meshes is a {type(meshes).__name__}. It must be True or False; the coordinates of "
            "the points go in features=."
        )


def are_meshes(arrays: Mapping[str, Any]) -> bool:
    """Whether the first is a list that cannot be taken as one array [n, *field].

    That is so if its shapes differ, or if another argument is a list with an array for each
    sample's points that would not broadcast to the stack, or if each sample has its own weights.
    A sequence that reads its samples when indexed holds meshes, since their sizes are unknown.
    """
    first = next(iter(arrays.values()))
    if any(map(reads_meshes, arrays.values())):
        return True
    if not is_list_of_arrays(first):
        return False
    shape = first[0].shape
    if any(sample.shape != shape for sample in first):
        return True
    lists = {k: x for k, x in arrays.items() if k not in WHOLE and is_list_of_arrays(x)}
    stacked = {k: (len(x), *x[0].shape) for k, x in lists.items() if len(x) == len(first)}
    stacked.pop("history", None)
    if len(stacked.get("features", ())) > 2:
        stacked["features"] = stacked["features"][:-1]
    return any(
        not broadcasts(own, shape)
        if key == "weights"
        else own[1] == shape[0] and not broadcasts(own, (len(first), *shape))
        for key, own in stacked.items()
    )


def is_shared(value: Any, field: Sequence[int]) -> bool:
    """Whether a scale, a mask or weights are the same for every point of a field [1, *rest]."""
    if is_list_of_arrays(value) or reads_meshes(value):
        return False
    try:
        return broadcasts(value.shape if hasattr(value, "shape") else np.shape(value), field)
    except ValueError:  # Uneven Python lists, which `as_raw_tensor` will refuse by name.
        return False


def mesh_batch(arrays: Mapping[str, Any], names: Mapping[str, str], checks: ValueChecks) -> Batch:
    """The arguments are those of `grid_batch`."""
    lists: dict[str, Any] = {k: _samples(names.get(k, k), arrays[k]) for k in WHOLE if k in arrays}
    shapes = _check_shapes({names.get(key, key): meshes for key, meshes in lists.items()})
    device = _to_one_device(arrays, lists)
    dtype = next(iter(lists.values()))[0].dtype
    for key in [key for key in arrays if key not in WHOLE]:
        if key == "features":
            lists[key] = _features(arrays[key], shapes, device)
        elif key == "members":
            lists[key] = [for_kernels(members).to(device) for members in arrays[key]]
        else:
            lists[key] = _spread(key, arrays[key], shapes, dtype, device, checks)
    return Batch(torch.Size((len(shapes), 1, *shapes[0][1:])), device, meshes=True, **lists)


def _are_ready(value: object) -> TypeGuard[list[Tensor]]:
    """Whether it is a list of tensors that `as_tensor` would pass on. This is far quicker."""
    if type(value) is not list or {*map(type, value)} != {Tensor}:
        return False
    return all(
        dtype in KERNEL_DTYPES and layout == torch.strided and ndim and not gradient
        for dtype, layout, ndim, gradient in {*map(_TRAITS, value)}
    ) and not any(map(Tensor.is_neg, value))


def _samples(name: str, value: object) -> list[Tensor]:
    if _are_ready(value):
        return [*value]
    if is_list_of_arrays(value):
        if any(map(has_names, value)):
            raise TypeError(
                f"{name} is a list of DataArrays, and meshes have no labels to match. Put each "
                "one's points first, and pass its .values."
            )
        return [as_tensor(mesh, name) for mesh in value]
    whole = as_tensor(value, name)
    if whole.ndim < 2 or not len(whole):
        raise ValueError(
            f"{name} has shape {tuple(whole.shape)}. For meshes it must be a list with an array "
            "[points, *rest] for each sample, even if there is only one."
        )
    return [*whole]


def _check_shapes(lists: Mapping[str, list[Tensor]]) -> list[torch.Size]:
    (first, meshes), *others = lists.items()
    shapes = [mesh.shape for mesh in meshes]
    rest = tuple(shapes[0][1:])
    for i, shape in enumerate(map(tuple, shapes)):
        if shape[1:] != rest or 0 in shape:
            beside = f", and {first}[0] {tuple(shapes[0])}" if i else ""
            raise ValueError(
                f"{first}[{i}] has shape {shape}{beside}. Each sample must be [points, *rest] with "
                "at least one point, and only the number of points may differ. Move that axis to "
                "the front, and flatten a grid into it."
            )
    for name, meshes in others:
        if (own := [mesh.shape for mesh in meshes]) != shapes:
            check_count(name, len(own), len(shapes))
            i = next(i for i, shape in enumerate(shapes) if own[i] != shape)
            raise ValueError(
                f"{first}[{i}] has shape {tuple(shapes[i])} but {name}[{i}] has {tuple(own[i])}. "
                "They must be equal."
            )
    return shapes


def check_count(name: str, count: int, samples: int) -> None:
    if count != samples:
        raise ValueError(
            f"pred has {samples} samples but {name} has {count}. Give one array for each."
        )


def _to_one_device(given: Mapping[str, Any], lists: dict[str, list[Tensor]]) -> torch.device:
    """In place, by the rule for grids. Returns the device."""
    if all(mesh.is_cpu for meshes in lists.values() for mesh in meshes):
        return torch.device("cpu")
    placed: dict[torch.device, str] = {}
    for name, meshes in lists.items():
        for i, mesh in enumerate(meshes):
            if not mesh.is_cpu or torch.is_tensor(given[name][i]):
                placed.setdefault(mesh.device, f"{name}[{i}]")
    device = common_device({name: device for device, name in placed.items()})
    for name, meshes in lists.items():
        lists[name] = [for_kernels(mesh).to(device) for mesh in meshes]
    return device


def _spread(
    name: str,
    value: Any,
    shapes: Sequence[torch.Size],
    dtype: torch.dtype,
    device: torch.device,
    checks: ValueChecks,
) -> list[Tensor]:
    """A further argument, such as a scale, in the shape of each sample."""
    rest = shapes[0][1:]
    shared = is_shared(value, (1, *rest))
    if not shared and not is_list_of_arrays(value):
        value = as_raw_tensor(value, name)
        if any(value.shape[:2] != (len(shapes), shape[0]) for shape in shapes):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the samples are meshes. Give a list "
                "with an array for each sample's points, or one array that broadcasts to "
                f"{tuple(rest)} for every point."
            )
    arrays = [value] if shared else [*value]
    if not shared:
        check_count(name, len(arrays), len(shapes))
    if shared or name == "mask":
        arrays = [further_tensor(name, name, array, dtype, checks) for array in arrays]
    elif not _are_ready(arrays):
        arrays = [as_tensor(array, name) for array in arrays]
    tensors = [x if x.device == device else to_device(for_kernels(x), device) for x in arrays]
    spread = [
        tensors[0].expand(shape) if shared else _by_point(name, i, tensors[i], shape)
        for i, shape in enumerate(shapes)
    ]
    if name in ("scale", "weights"):
        # One test for all of them. A NaN leads to the slow look too, since it hides the extremes.
        extremes = torch.stack([value for tensor in tensors for value in tensor.aminmax()]).double()
        sound = (extremes >= 0) & (extremes < _MOST_WEIGHT)
        checks.add(~sound.all(), partial(_refuse_values, name, tensors, shared))
    return spread


def _features(value: Any, shapes: Sequence[torch.Size], device: torch.device) -> list[Tensor]:
    """Each mesh's [points, k]. One row serves all of a mesh's points, and one table all meshes."""
    if not is_list_of_arrays(value) and (value := as_tensor(value, "features")).ndim == 2:
        value = [value] * len(shapes)
    tables = [x[:, None] if x.ndim == 1 else x for x in _samples("features", value)]
    check_count("features", len(tables), len(shapes))
    for i, (table, shape) in enumerate(zip(tables, shapes, strict=True)):
        if (
            table.shape[1:] != tables[0].shape[1:2]
            or len(table) not in (1, shape[0])
            or (not table.numel())
        ):
            raise ValueError(
                f"features[{i}] has shape {tuple(table.shape)}, and pred[{i}] has {shape[0]} "
                "points. Give a list with an array [points, k] for each mesh, with the same k."
            )
    return [
        to_device(for_kernels(table), device).expand(shape[0], -1)
        for table, shape in zip(tables, shapes, strict=True)
    ]


def _by_point(name: str, i: int, tensor: Tensor, shape: torch.Size) -> Tensor:
    """Unlike NumPy's broadcasting, this lines up the first axes, which hold the points."""
    if tensor.shape == shape:
        return tensor
    padded = (*tensor.shape, *[1] * (len(shape) - tensor.ndim))
    if not broadcasts(padded, shape):
        advice = " If these are the areas of faces, share each among its corners."
        raise ValueError(
            f"{name}[{i}] has shape {tuple(tensor.shape)}, but pred[{i}] has {tuple(shape)}. Give "
            "it that shape, or one value for each point, with the points on pred's first "
            f"axis.{advice if name == 'weights' else ''}"
        )
    return tensor.reshape(padded).expand(shape)


def _refuse_values(name: str, tensors: Sequence[Tensor], shared: bool) -> None:
    for i, tensor in enumerate(tensors):
        label = name if shared else f"{name}[{i}]"
        if name == "scale":
            refuse_negative(label, tensor)
        else:
            weight_range(label, tensor)


def weight_range(name: str, weights: Tensor) -> tuple[float, float]:
    """The least and the largest weight. Only one above 0 counts.

    Tables of cell areas leave land out with NaN. Rounding leaves a zero slightly negative, as it
    does the float32 cosine of a pole's latitude.
    """
    least, largest = map(float, weights.where(~weights.isnan(), 0.0).aminmax())
    if least < -largest * _ROUNDING or not largest < _MOST_WEIGHT:
        raise ValueError(
            f"the values of {name} range from {least:g} to {largest:g}. They must be finite and "
            "at least 0."
        )
    return least, largest
