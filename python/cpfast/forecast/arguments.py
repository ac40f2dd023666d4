"""Checks of the arguments that several forecast functions take."""

import math
import os
from numbers import Real
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor

Device = torch.device | str
Fast = bool | Literal["untimed"]

MOST_REPEATS = 2**24
"""The limit on steps, members, windows and epochs."""

_SAMPLE_NAMES = {"sample", "batch", "trajectory"}
_TIME_NAMES = {"time", "t", "step", "lead", "dim_1"}
_CHANNEL_NAMES = {"channel", "variable", "component", "level", "dim_2"}


def as_frames(array: object, name: str) -> Tensor:
    """Return `array` as a tensor `[n, time, channel, *space]` with no empty axis."""
    _check_dimensions(array, name)
    frames = as_tensor(without_names(array), name)
    if frames.ndim < 4 or frames.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(frames.shape)}. It must be "
            "[n, time, channel, *space] with no empty axis; "
            f"add a missing channel axis with {name}[:, :, None]."
        )
    return frames


def as_inputs(array: object, name: str) -> Tensor:
    """Return a steady operator's inputs as a tensor `[n, *field]` with no empty axis."""
    inputs = as_tensor(without_names(array), name)
    if inputs.ndim < 2 or inputs.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(inputs.shape)}. It must be [n, *field], with at "
            "least one axis after the samples' and no empty axis."
        )
    return inputs


def dimensions(array: object) -> tuple[str, ...]:
    """The names of a DataArray's axes; other arrays have none."""
    names = getattr(array, "dims", ())
    return tuple(map(str, names)) if isinstance(names, tuple) else ()


def without_names(array: object) -> object:
    """A DataArray's values, once its order has been checked; any other array as it is."""
    return np.asarray(array) if dimensions(array) else array


def check_same_order(array: object, frames: object, name: str) -> None:
    """Refuse a DataArray whose axes, or their labels, are in another order than in `frames`."""
    own, other = dimensions(array), dimensions(frames)
    if [axis for axis in own if axis in other] != [axis for axis in other if axis in own]:
        raise ValueError(
            f"{name} has dimensions {own}, beside frames with {other}. Axes are read "
            "by position, so transpose it to the same order."
        )
    for axis in set(own) & set(other):
        labels, wanted = (getattr(side, "indexes", {}).get(axis) for side in (array, frames))
        if labels is None or wanted is None or labels.equals(wanted):
            continue
        if len(labels) == len(wanted) and set(labels) == set(wanted):
            raise ValueError(
                f"{name} has the labels of {axis!r} in another order than the frames. Values are "
                f"read by position, so put them in the same order with .sel({axis}=frames.{axis})."
            )


def _check_dimensions(array: object, name: str) -> None:
    names = [axis.lower() for axis in dimensions(array)]
    if names and not (
        len(names) > 3
        and names[1] in _TIME_NAMES
        and names[2] in _CHANNEL_NAMES
        and _SAMPLE_NAMES.isdisjoint(names[3:])
    ):
        raise ValueError(
            f"{name} has dimensions {dimensions(array)}, but axes are read by position, "
            "as (sample, time, channel, *space). Arrange them with transpose and expand_dims, or "
            f"pass {name}.values if they are in that order already."
        )


def as_number(value: object, name: str, *, below: float = math.inf) -> float:
    """Return `value` as a float in [0, `below`)."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}. It must be a number.")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} is {value}. It must be at least 0 and below {below}.")
    return float(value)


def as_fast(value: object) -> Fast:
    """Return `value` as one of those that `fast` takes."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value == "untimed":
        return "untimed"
    raise TypeError(f"fast is {value!r}. It must be True, False or 'untimed'.")


def as_size(value: object, name: str, *, least: int = 1, most: int = MOST_REPEATS) -> int:
    """Return `value` as an int from `least` to `most`."""
    count = as_count(value, name, least=least)
    if count > most:
        raise ValueError(f"{name} is {count:,}, past the limit of {most:,}.")
    return count


def check_fits(what: str, size: int, advice: str, device: torch.device | None = None) -> None:
    """Refuse to hold `size` bytes where there are fewer, before the system kills us for it."""
    if device is None or device.type == "cpu":
        owner, memory = "this machine", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    elif device.type == "cuda" and size > 2**30:  # Every GPU has that much.
        owner, memory = str(device), torch.cuda.get_device_properties(device).total_memory
    else:
        return
    if size > memory:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, past the limit of {memory / 2**30:,.1f} "
            f"GiB of memory that {owner} has. {advice}"
        )


def as_device(device: Device) -> torch.device:
    """Return `device` with its index filled in, so that it compares equal to a tensor's."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device is {device!r}, which torch cannot use here ({error}). "
            "Pass 'cpu', or leave it out."
        ) from error
