"""A forecast file that has a dimension of members."""

from contextlib import closing
from pathlib import Path

from cpfast.arrays.lazy import LazyArray
from cpfast.data import Trajectories
from cpfast.data.axes import from_dimensions
from cpfast.data.errors import reading
from cpfast.data.opening import data_files
from cpfast.data.sources import open_source


def axes_with_members(path: Path, member: str) -> list[str] | None:
    """The stored axes, if the file has this dimension and the names of the others tell theirs."""
    first = data_files(path)[0]
    with closing(open_source(first)) as source, reading(first):
        found = [
            variable
            for variable in source.variables().values()
            if member in (variable.dimensions or ())
        ]
    if not found:
        return None
    widest = max(found, key=lambda each: len(each.shape))
    names = list(widest.dimensions or ())
    usual = list(widest.usual or names)
    place = names.index(member)
    del names[place], usual[place]
    axes = from_dimensions(names, usual)
    return None if axes is None else [*axes[:place], member, *axes[place:]]


def axes_without_members(axes: str | None, member: str | None) -> str | None:
    return axes and ",".join(name for name in axes.split(",") if name.strip() != member)


def as_members(
    pred: Trajectories, member: str, *, sort_space: bool
) -> tuple[LazyArray, tuple[str, ...]]:
    """The forecasts with their members last, and their other axes.

    `sort_space` puts x, y and z in that order, as `open_trajectories` does with given axes.
    """
    if member not in pred.axes[3:]:
        raise ValueError(
            f"--members is {member!r}, but {pred.path} was read as {','.join(pred.axes)}. Name one "
            "of its dimensions other than the samples, the time and the channels, or name all its "
            "stored axes, as in --axes sample,member,time,x --members member."
        )
    if pred.shape[pred.axes.index(member)] < 2:
        raise ValueError(f"--members: {pred.path} has one member. An ensemble needs at least two.")
    members = LazyArray.of("pred", pred)
    dims = dict(zip(pred.axes, members.labels.dims, strict=True))
    space = [axis for axis in pred.axes[3:] if axis != member]
    if sort_space and set(space) <= {"x", "y", "z"}:
        space.sort()
    axes = (*pred.axes[:3], *space)
    return members.transposed([dims[axis] for axis in (*axes, member)]), axes
