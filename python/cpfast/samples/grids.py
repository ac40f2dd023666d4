"""Plain arrays [n, *field], checked and made into a batch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import as_raw_tensor, as_tensor, for_kernels, with_own_mask
from cpfast.arrays.devices import ValueChecks, to_device
from cpfast.samples.batch import Batch

WHOLE = ("pred", "upper", "truth")
"""These have the samples' whole shape. The other arguments by cell broadcast to it."""

_MANY_FEATURES = 16
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def grid_batch(arrays: Mapping[str, Any], names: Mapping[str, str], checks: ValueChecks) -> Batch:
    """`arrays` are keyed as a batch's are, and `names` has those that the user calls otherwise."""
    given, hidden = {key: arrays[key] for key in WHOLE if key in arrays}, None
    if isinstance(truth := given.get("truth"), np.ma.MaskedArray) and truth.dtype.kind == "f":
        # Its mask joins `mask`, which saves a copy of the values.
        hidden = truth.mask if np.ma.is_masked(truth) else None
        given["truth"] = truth.data
    tensors: dict[str, Any] = {k: as_tensor(x, names.get(k, k)) for k, x in given.items()}
    first, *others = tensors.values()
    shape, device = first.shape, first.device
    if not shape or 0 in shape or any(other.shape != shape for other in others):
        check_shapes({names.get(key, key): tensor.shape for key, tensor in tensors.items()})
    if device.type == "mps" or any(other.device != device for other in others):
        # A NumPy array goes to the others' device.
        placed = [key for key in given if torch.is_tensor(given[key]) or not tensors[key].is_cpu]
        device = common_device({names.get(key, key): tensors[key].device for key in placed})
        tensors = {key: for_kernels(tensor).to(device) for key, tensor in tensors.items()}
    for key in [key for key in arrays if key not in WHOLE]:
        name = names.get(key, key)
        tensor = to_device(further_tensor(key, name, arrays[key], first.dtype, checks), device)
        if key == "features":
            check_features(tensor.shape, shape)
            tensors[key] = tensor.expand(*shape, -1)
        elif key in ("history", "members"):
            tensors[key] = tensor
        else:
            tensors[key] = broadcast(name, tensor, shape)
    batch = Batch(shape, device, **tensors)
    return batch if hidden is None else batch.masked(as_mask(~hidden))


def further_tensor(
    key: str, name: str, value: object, dtype: torch.dtype, checks: ValueChecks
) -> Tensor:
    """An argument beside predictions of this dtype, in its own shape."""
    if key == "mask":
        return as_mask(value, checks)
    tensor = for_kernels(as_tensor(value, name))
    if key == "scale" and tensor.numel():
        if isinstance(value, int | float):
            tensor = tensor.to(torch.promote_types(dtype, torch.float32))
        # One pass finds any sign bit, where a NaN would hide the least float.
        signed = tensor.view(_INTEGERS[tensor.element_size()]).amin() < 0
        checks.add(signed, partial(refuse_negative, name, tensor))
    return tensor


def as_mask(mask: object, checks: ValueChecks | None = None) -> Tensor:
    if isinstance(mask := with_own_mask(mask), np.ma.MaskedArray):
        mask = mask.filled(False)
    tensor = for_kernels(as_raw_tensor(mask, "mask"))
    if tensor.dtype == torch.bool:
        return tensor

    def refuse() -> None:
        raise TypeError(
            f"mask has dtype {tensor.dtype} and values other than 0 and 1. It must be boolean, "
            "true where a cell counts."
        )

    waiting = checks or ValueChecks()
    waiting.add(((tensor != 0) & (tensor != 1)).any(), refuse)
    if checks is None:
        waiting.read()
    return tensor.bool()


def check_features(given: Sequence[int], shape: Sequence[int]) -> None:
    """Of plain features for samples [n, *field]."""
    # A square grid with no axis for the features would pass for a row of very many.
    lacks_axis = not given or (given[-1] >= _MANY_FEATURES and broadcasts(given, shape))
    if lacks_axis or not given[-1] or not broadcasts(given[:-1], shape):
        raise ValueError(
            f"features has shape {tuple(given)}. It must broadcast to "
            f"({', '.join(map(str, shape))}, k), with k features on its last axis. For a single "
            "one, pass features[..., None]. For meshes of one size, pass meshes=True."
        )


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    try:
        return tensor.expand(tuple(shape))
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}. "
            "Give it that shape, or the shape of its last axes."
        ) from None


def common_device(devices: Mapping[str, torch.device]) -> torch.device:
    if len(set(devices.values())) > 1:
        places = " and ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{places}. Move them to one device with .to().")
    device = next(iter(devices.values()), None)
    return torch.device("cpu") if device is None or device.type == "mps" else device


def refuse_negative(name: str, scale: Tensor) -> None:
    least = scale.amin()
    if least.isnan():  # A NaN, which marks a failed forecast, hides the minimum.
        parts = torch.atleast_1d(scale).chunk(16)
        least = torch.stack([part.nan_to_num(0.0).amin() for part in parts]).amin()
    if least < 0:
        raise ValueError(
            f"{name} has negative values, down to {float(least):g}. It must be at least 0, as a "
            "standard deviation is."
        )


def check_shapes(shapes: Mapping[str, Sequence[int]]) -> None:
    """They must be equal, and hold at least one sample and one cell."""
    (first, shape), *others = ((name, tuple(shape)) for name, shape in shapes.items())
    for name, other in others:
        if other != shape:
            raise ValueError(
                f"{first} has shape {shape} but {name} has {other}. They must be "
                f"equal{_shape_advice({first: shape, name: other})}."
            )
    if not shape or 0 in shape:
        raise ValueError(
            f"{first} has shape {shape}. It must be [n, *field], with at least one sample and one "
            "cell."
        )


def _shape_advice(shapes: dict[str, tuple[int, ...]]) -> str:
    (_, short), (name, long) = sorted(shapes.items(), key=lambda item: len(item[1]))
    for axis, size in enumerate(long):
        if size == 1 and long[:axis] + long[axis + 1 :] == short:
            return f"; drop the extra axis with {name}[{':, ' * axis}0]"
        if name == "pred" and long[:axis] + long[axis + 1 :] == short:
            return f"; if axis {axis} holds an ensemble, pass cpfast.Members(pred, axis={axis})"
    return ""
