"""An array without a sample axis, such as a mask, read from a file."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.lazy import LazyArray
from cpfast.data import Trajectories
from cpfast.data.choice import shortened
from cpfast.data.errors import reading
from cpfast.data.layouts import Variables
from cpfast.data.limits import check_memory
from cpfast.data.sources import open_source
from cpfast.data.urls import Url, is_url
from cpfast.labels.dimensions import same_dims
from cpfast.labels.labels import Labels
from cpfast.workflows.paths import split_argument
from cpfast.workflows.text_files import read_numbers

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def read_cell_array(
    argument: str, option: str, pred: Trajectories, axes: tuple[str, ...], labels: Labels
) -> LazyArray:
    """With its own coordinates, and the names that `labels`, the forecasts', give its axes."""
    path, name = split_argument(argument)
    if path.suffix.lower() in _TEXT_SUFFIXES:
        values = read_numbers(Url(str(path)).downloaded() if is_url(path) else path)
        own = _unnamed(values.shape)
    else:
        own, values = _read_stored(path, name, option, len(axes) - 1)
    if option == "--mask" and np.isin(values, (0, 255)).all():  # As an image holds it.
        values = values != 0
    dims = own.dims
    names = same_dims(own, labels.only(labels.dims[1:]))
    last = _stored_order(pred, axes, labels)[len(axes) - len(dims) :]
    # Axes that no name places are the field's last.
    free = [dim for dim in last if dim not in names.values()]
    names |= dict(zip([dim for dim in dims if dim not in names][::-1], free[::-1], strict=False))
    own = own.only([dim for dim in dims if own.sizes[dim] > 1])
    own = own.renamed({dim: names[dim] for dim in own.dims})
    read_as = {dim: axis for dim, axis in labels.read_as.items() if dim in own.sizes}
    return LazyArray.from_values(replace(own, read_as=read_as), values)


def _read_stored(
    path: Path, name: str | None, option: str, most_axes: int
) -> tuple[Labels, NDArray[Any]]:
    with closing(open_source(path)) as source:
        with reading(path):
            found = source.variables()
        chosen = _choose(found, name, option, path)
        shape, dims = found[chosen].shape, found[chosen].dimensions or ()
        if len(shape) > most_axes:
            raise ValueError(
                f"{option}: {chosen!r} in {path} has shape {shape}. It must broadcast to the "
                "field, [time, channel, *space], with no sample axis."
            )
        check_memory(str(path), 8 * math.prod(shape), "Is it the right one?")
        with reading(path):
            source.check(chosen)
            values = np.array(source.read(chosen, tuple(slice(0, size) for size in shape)))
            coords = source.coordinates(chosen)
    if len(set(dims)) < len(shape):
        return _unnamed(shape), values
    return Labels(dict(zip(dims, shape, strict=True)), coords), values


def _unnamed(shape: tuple[int, ...]) -> Labels:
    return Labels({f"axis {axis}": size for axis, size in enumerate(shape)}, {})


def _choose(found: Variables, name: str | None, option: str, path: Path) -> str:
    chosen = [key for key in found if name in (None, key, key.rpartition("/")[2])]
    if name is None:
        chosen = [key for key in chosen if not found[key].is_coordinate]
    if len(chosen) != 1:
        raise ValueError(
            f"{option}: {path} holds {shortened(map(repr, found))}. Name one, as in "
            f"{path}:VARIABLE."
        )
    return chosen[0]


def _stored_order(pred: Trajectories, axes: tuple[str, ...], labels: Labels) -> list[str]:
    """The forecasts' dimensions, with space in the order in which their file stores it."""
    space = axes[3:]
    stored = max(
        ([str(axis) for axis in block.axes if axis in space] for block in pred._parts[0].blocks),
        key=len,
    )
    order = (*axes[:3], *(stored if len(stored) == len(space) else space))
    return [labels.dims[axes.index(axis)] for axis in order]
