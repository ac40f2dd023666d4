"""Turn an index, as a tensor would take it, into runs that a file can read as slices."""

from typing import Any

import numpy as np
from torch import Tensor

Runs = list[range]


def parse_index(
    index: object, shape: tuple[int, ...], names: tuple[str, ...]
) -> tuple[list[Runs], tuple[int, ...]]:
    """Return ascending runs of indices for each axis, and the axes that an integer drops."""
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1 or len(items) - len(dots) > len(shape):
        raise IndexError(f"Trajectories: {index!r} does not fit the axes {', '.join(names)}.")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + len(dots))

    runs, dropped, lists = [], [], 0
    for axis, (item, size) in enumerate(zip(items, shape, strict=True)):
        if isinstance(item, slice):
            span = range(size)[item]
            runs.append([span] if span.step > 0 else _runs(list(span)))
            continue
        indices = _as_indices(item, size, names[axis])
        runs.append(_runs(indices.reshape(-1).tolist()))
        lists += indices.ndim
        if indices.ndim == 0:
            dropped.append(axis)
    if lists > 1:
        raise IndexError("Trajectories: only one axis at a time can take a list of indices.")
    return runs, tuple(dropped)


def _as_indices(item: object, size: int, name: str) -> np.ndarray[Any, Any]:
    indices = np.asarray(item.cpu() if isinstance(item, Tensor) else item)
    if indices.dtype == bool and indices.shape == (size,):
        return np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"Trajectories: the {name} index is {item!r}. Pass an integer, a slice, a list of "
            f"integers or a mask of length {size}."
        )
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexError(f"Trajectories: {name} {outside[0]} is out of range; there are {size}.")
    return np.asarray(indices.astype(np.int64) % size)


def _runs(indices: list[int]) -> Runs:
    runs: Runs = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs
