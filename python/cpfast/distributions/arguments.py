"""Levels and thresholds as users give them, and results that have one more axis than pred."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_share
from cpfast.arrays.convert import as_tensor, for_kernels, like
from cpfast.arrays.lazy import is_dask
from cpfast.conformal.bands.applying import Applied
from cpfast.kernels.inputs import compute_dtype
from cpfast.labels.labels import has_names
from cpfast.labels.tables import is_table
from cpfast.samples.grids import broadcast
from cpfast.samples.predictions import Members

QUANTILE = "quantile"


def as_levels(levels: object) -> tuple[list[Fraction], bool]:
    """The levels, and whether they came as a sequence."""
    single = isinstance(levels, str) or getattr(levels, "ndim", 1) == 0
    if single or not isinstance(levels, Iterable):
        return [as_share(levels, "a level")], False
    if not (shares := [as_share(level, "a level") for level in levels]):
        raise ValueError("levels is empty. Give a number such as 0.5, or several.")
    return shares, True


def as_threshold(threshold: object, applied: Applied) -> Tensor:
    """[n, *field]. A number is rounded as the truths are, so that a truth can equal it."""
    samples = applied.samples
    placed = for_kernels(as_tensor(samples.form.place("threshold", threshold), "threshold"))
    if not placed.ndim:
        if placed.isnan():
            raise ValueError("threshold is NaN. It must be a number, or an array of them.")
        truth = samples.rows(slice(0, 1)).whole().truth
        placed = placed.to(samples.source.dtype if truth is None else compute_dtype([truth]))
    return broadcast("threshold", placed, samples.source.shape)


def by_level(results: Sequence[Any], levels: Sequence[Fraction]) -> Any:
    """Results in the caller's kind, along a new first axis."""
    labels, first = [*map(float, levels)], results[0]
    if is_table(first):
        import pandas

        return pandas.concat(results, keys=labels, names=[QUANTILE])
    if not has_names(first):
        return _stacked(results, 0)
    if QUANTILE in first.coords or QUANTILE in first.dims:
        raise ValueError(f"the result needs the name {QUANTILE!r}. Rename or drop that of pred.")
    return _joined(results, QUANTILE).assign_coords({QUANTILE: labels})


def like_members(results: Sequence[Any], raw: Members) -> Any:
    """The same along the axis of the raw members, with their labels."""
    array, axis = raw.array, raw.axis
    if has_names(results[0]):
        joined = _joined(results, array.dims[axis]).transpose(*array.dims)
        return array.copy(deep=False, data=joined.values).drop_encoding()
    stacked = _stacked(results, axis)
    return type(array)(stacked, *array.axes) if is_table(array) else stacked


def _stacked(results: Sequence[Any], axis: int) -> Any:
    if is_dask(results[0]):
        return np.stack(results, axis)
    return like(torch.stack([as_tensor(result, "pred") for result in results], axis), results[0])


def _joined(results: Sequence[Any], dim: str) -> Any:
    first = results[0]
    values = _stacked([x.data for x in results], 0)
    return type(first)(values, first.coords, (dim, *first.dims)).rename(None)
