"""Checks of the arguments that several forecast functions take."""

import math
from numbers import Real

import torch
from torch import Tensor

from cpfast.kernels.arrays import as_tensor

Device = torch.device | str


def as_frames(array: object, name: str, where: str) -> Tensor:
    """Return `array` as a tensor `[n, time, channel, *space]` with no empty axis."""
    frames = as_tensor(array, name, where)
    if frames.ndim < 4 or frames.numel() == 0:
        raise ValueError(
            f"{where}: {name} has shape {tuple(frames.shape)}. It must be "
            "[n, time, channel, *space] with no empty axis; "
            f"add a missing channel axis with {name}[:, :, None]."
        )
    return frames


def as_number(value: object, name: str, where: str, *, below: float = math.inf) -> float:
    """Return `value` as a float in [0, `below`)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{where}: {name} is {value!r}. It must be a number.")
    if not 0 <= float(value) < below:
        raise ValueError(f"{where}: {name} is {value}. It must be at least 0 and below {below}.")
    return float(value)


def as_device(device: Device, where: str) -> torch.device:
    """Return `device` with its index filled in, so that it compares equal to a tensor's."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"{where}: device is {device!r}, which torch cannot use here ({error}). "
            "Pass 'cpu', or leave it out."
        ) from error
