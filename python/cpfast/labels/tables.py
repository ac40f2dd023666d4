"""pandas tables as labelled arrays: an index names the samples, and columns name the cells."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.dimensions import CHANNEL, SAMPLE
from cpfast.labels.labels import COLUMNS, Coordinate, Labels

INDEX = "index"


def is_table(array: object) -> bool:
    """Whether it is a DataFrame or a Series."""
    return hasattr(type(array), "iloc")


def labels_of_table(table: Any, *, one_row: bool = False) -> Labels:
    """With `one_row`, a Series holds the cells of one sample, and not one cell of each sample."""
    dims = (COLUMNS,) if one_row and table.ndim == 1 else (INDEX, COLUMNS)[: table.ndim]
    axes = dict(zip(dims, table.axes, strict=True))
    return Labels(
        {dim: len(axis) for dim, axis in axes.items()},
        {dim: Coordinate((dim,), axis.to_numpy(), {}) for dim, axis in axes.items()},
        {dim: SAMPLE if dim == INDEX else CHANNEL for dim in dims},
    )


def values_of_table(table: Any) -> NDArray[Any]:
    """pandas' own missing value becomes NaN."""
    values = table.to_numpy()
    if values.dtype == object:
        with suppress(ValueError, TypeError):  # The caller refuses what holds no numbers.
            return table.to_numpy(float, na_value=np.nan)
    return values


def as_table(values: NDArray[Any], labels: Labels, table: Any, dims: Sequence[str]) -> Any:
    """`values` on `labels`, with the axes of `table`, whose dimensions are `dims`."""
    import pandas

    own = dict(zip(dims, table.axes, strict=True))
    axes = [
        own[dim] if dim in own else pandas.Index(labels.coords[dim].values, name=dim)
        for dim in labels.dims
    ]
    return (pandas.Series, pandas.DataFrame)[len(axes) - 1](values, *axes) if axes else values
