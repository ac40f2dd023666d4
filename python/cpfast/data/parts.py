"""Where each stored array lies in [sample, time, channel, *space], and how it is read there."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.axes import CHANNEL, ROLES, SAMPLE, TIME, Axes
from cpfast.data.errors import DataError
from cpfast.data.layouts import Variables
from cpfast.data.limits import check_integers, check_shape
from cpfast.data.sources.base import Source, Variable

Box = Sequence[range]  # Ascending indices along each axis.


def overlap(wanted: range, held: range) -> tuple[slice, range]:
    """Return where in `wanted` the indices in `held` lie, and those indices from its start."""
    first = len(range(wanted.start, min(wanted.stop, held.start), wanted.step))
    last = len(range(wanted.start, min(wanted.stop, held.stop), wanted.step))
    inside = wanted[first:last]
    return slice(first, last), range(
        inside.start - held.start, inside.stop - held.start, inside.step
    )


@dataclass(frozen=True)
class Block:
    """A variable that fills some frames and channels. It repeats along the axes that it lacks."""

    name: str
    dtype: np.dtype[Any]
    axes: Axes
    frames: range
    channels: range
    dimensions: tuple[str, ...] | None

    def fill(self, source: Source, names: Sequence[str], box: Box, out: NDArray[Any]) -> None:
        time_slots, frames = overlap(box[1], self.frames)
        channel_slots, channels = overlap(box[2], self.channels)
        if not (frames and channels):
            return
        out = out[:, time_slots, channel_slots]
        wanted = dict(zip(names, (box[0], frames, channels, *box[3:]), strict=True))
        ranges = [wanted[a] if isinstance(a, str) else range(a, a + 1) for a in self.axes]
        selection = tuple(slice(r[0], r[-1] + 1, r.step) for r in ranges)
        shape = [len(r) for r in ranges]
        # Axes of length one can go anywhere, so only the others need to be put in order.
        places = [names.index(str(a)) for a, n in zip(self.axes, shape, strict=True) if n > 1]
        as_stored = places == sorted(places) and math.prod(shape) == out.size
        if as_stored and out.flags.c_contiguous and out.dtype == self.dtype:
            source.read_into(self.name, selection, out.reshape(shape))
            return
        values = source.read(self.name, selection)
        check_integers(f"{source.path}: {self.name!r}", values)
        spread = [n if axis in places else 1 for axis, n in enumerate(out.shape)]
        out[...] = values.squeeze().transpose(np.argsort(places)).reshape(spread)


@dataclass(frozen=True)
class Part:
    """Consecutive samples from one file, or from one group in it."""

    stamp: Stamp
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    channels: tuple[str, ...]
    blocks: tuple[Block, ...]
    order: tuple[int, ...] | None = None
    """If it must be realigned with a folder's first part, which of its axes is each of those."""
    moves: Mapping[int, NDArray[np.intp]] = field(default_factory=dict)
    """For its axes whose labels are in another order, the positions to take them from."""

    @property
    def path(self) -> Path:
        return self.stamp.path


def build_part(
    source: Source,
    variables: Variables,
    chosen: dict[str, Axes],
    *,
    steady: bool,
    sizes: dict[str, int],
    sort_space: bool,
) -> Part:
    """Lay variables out as channels, or as the two frames of a steady problem."""
    sizes = sizes | _sizes(source.path, variables, chosen)
    space = [axis for axis in sizes if axis not in ROLES]
    if sort_space and set(space) <= {"x", "y", "z"}:
        space.sort()
    counts = [math.prod(_channel_shape(variables[name], axes)) for name, axes in chosen.items()]
    if steady and counts[0] != counts[1]:
        raise DataError(
            f"{source.path}: the input has {counts[0]} channels and the output {counts[1]}, so "
            "they are not two frames. Open each alone with variables= (--variable)."
        )
    frames, channels = (2, counts[0]) if steady else (sizes.get(TIME, 1), sum(counts))
    shape = (sizes.get(SAMPLE, 1), frames, channels, *(sizes[axis] for axis in space))
    check_shape(str(source.path), shape)

    blocks: list[Block] = []
    labels: list[str] = []
    for i, (name, axes) in enumerate(chosen.items()):
        source.check(name)
        if steady:
            labels.clear()  # The output names the channels.
        held = range(i, i + 1) if steady else range(frames)
        blocks += _blocks(name, variables[name], axes, held, len(labels))
        labels += _channel_names(source, name, variables[name], axes)
    return Part(source.stamp, shape, (*ROLES, *space), tuple(labels), tuple(blocks))


def _space_count(axes: Axes) -> int:
    """A sort key that puts first the variable whose order of space axes is the most complete."""
    return -sum(isinstance(axis, str) and axis not in ROLES for axis in axes)


def _sizes(path: Path, variables: Variables, chosen: dict[str, Axes]) -> dict[str, int]:
    """Return the length of each axis but the channels', on which the variables must agree."""
    seen: dict[str, tuple[str, int]] = {}
    for name, axes in sorted(chosen.items(), key=lambda item: _space_count(item[1])):
        for axis, size in zip(axes, variables[name].shape, strict=True):
            if isinstance(axis, str) and axis != CHANNEL:
                other, expected = seen.setdefault(axis, (name, size))
                if size != expected:
                    raise DataError(
                        f"{path}: {name!r} has {size} along {axis}, but {other!r} has {expected}. "
                        "Choose variables on one grid with variables= (--variable)."
                    )
    named = any(variables[name].dimensions for name in chosen)
    if named and not any(seen.keys() - set(ROLES) <= set(axes) for axes in chosen.values()):
        raise DataError(
            f"{path}: {', '.join(map(repr, chosen))} lie on different grids. Choose variables on "
            "one grid with variables= (--variable)."
        )
    return {axis: size for axis, (_, size) in seen.items()}


def _channel_shape(variable: Variable, axes: Axes) -> list[int]:
    return [size for axis, size in zip(axes, variable.shape, strict=True) if axis == CHANNEL]


def _blocks(
    name: str, variable: Variable, axes: Axes, frames: range, start: int
) -> Iterator[Block]:
    """Yield a block for each index of the channel axes but the last, as for a tensor's rows."""
    *outer, width = _channel_shape(variable, axes) or [1]
    for row, index in enumerate(itertools.product(*map(range, outer))):
        fixed = iter(index)
        kept = tuple(next(fixed, axis) if axis == CHANNEL else axis for axis in axes)
        first = start + row * width
        yield Block(
            name, variable.dtype, kept, frames, range(first, first + width), variable.dimensions
        )


def _channel_names(source: Source, name: str, variable: Variable, axes: Axes) -> list[str]:
    short = name.rpartition("/")[2]
    labels = [
        (variable.dimensions and source.labels(variable.dimensions[i])) or range(variable.shape[i])
        for i, axis in enumerate(axes)
        if axis == CHANNEL
    ]
    if all(values == range(1) for values in labels):
        return [short]
    return [f"{short}[{','.join(map(str, index))}]" for index in itertools.product(*labels)]
