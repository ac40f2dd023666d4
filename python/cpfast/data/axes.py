"""The axes of a variable in a file."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from cpfast.labels.dimensions import CHANNEL as CHANNEL
from cpfast.labels.dimensions import INITS, LEVELS, MEMBERS, SPACE
from cpfast.labels.dimensions import ROLES as ROLES
from cpfast.labels.dimensions import SAMPLE as SAMPLE
from cpfast.labels.dimensions import TIME as TIME
from cpfast.labels.dimensions import with_roles as with_roles

# For each stored axis of a variable: a role, the name of a space axis, or one index to keep.
Axes = tuple[str | int, ...]

# Names that are neither samples nor time. ECMWF's "number" always counts an ensemble's members.
_OWN_AXES = SPACE | LEVELS | {
    "number", "location", "locations", "site", "sites", "stations", "cells", "nodes", "points",
    "ncol", "ncells", "gridcell", "lndgrid", "values", "vertex", "i", "j", "ni", "nj", "nx", "ny",
    "nz", "xc", "yc", "south_north", "west_east", "bottom_top", "height", "width", "altitude",
    "hybrid", "ilev", "heightaboveground",
}  # fmt: skip
_NUMBERED = re.compile(r"((?:[^/]*/)*?)([^/\d]*)\d+/")
# Groups with these names and a number are not samples.
_NOT_SAMPLES = MEMBERS | {"frame", "snapshot", "timestep", "iteration", "iter", "cycle", "layer"}


def numbered_group(name: str) -> tuple[tuple[str, str], str, str] | None:
    """Split "runs/sim_7/u" into its series ("runs/", "sim_"), its group "runs/sim_7/" and "u"."""
    if not (found := _NUMBERED.match(name)):
        return None
    stem = found[2].strip("_-=. ").lower()
    if stem in _NOT_SAMPLES or with_roles([stem])[0] in (TIME, CHANNEL):
        return None
    return (found[1], found[2]), found[0], name[found.end() :]


def from_lengths(shape: Sequence[int], lengths: Mapping[str, Collection[int]]) -> list[Axes]:
    """Return each way to give every axis one coordinate, from the lengths that each may have.

    Space axes of one length are told apart by their order, so ways differ in where time is.
    """
    ways: dict[int | None, Axes] = {}
    if len(shape) == len(lengths):
        for axes in itertools.permutations(sorted(lengths)):
            if all(size in lengths[axis] for axis, size in zip(axes, shape, strict=True)):
                ways.setdefault(axes.index(TIME) if TIME in axes else None, axes)
    return [*ways.values()]


def space_names(count: int) -> tuple[str, ...]:
    return ("x", "y", "z")[:count] if count <= 3 else tuple(f"x{i}" for i in range(count))


def from_dimensions(dimensions: Sequence[str], usual: Sequence[str]) -> tuple[str, ...] | None:
    """Return the axes that a file's dimensions imply, or None if they leave a doubt.

    `usual` has the names that their coordinates' attributes give them, which settle some doubts.
    """
    # Beside a single lead, the usual name of "time" is a start's.
    own = [u if u in INITS else d for d, u in zip(dimensions, usual, strict=True)]
    for names in (own, usual):
        axes = with_roles(names)
        others = {name.lower() for name in axes if name not in ROLES}
        # An unknown name is space only if it cannot be the sample or the time axis.
        # A first axis "i" with no "j" may well count the samples.
        may_count = axes[:1] == ("i",) and "j" not in others
        clear = (others <= _OWN_AXES and not may_count) or {SAMPLE, TIME} <= set(axes)
        if clear and not (repeated(axes) or others & (MEMBERS - _OWN_AXES)):
            return tuple(a if a in ROLES else d for a, d in zip(axes, dimensions, strict=True))
    return None


def repeated(axes: Sequence[str]) -> list[str]:
    """Return the names that occur twice. Several channel axes are fine: they are flattened."""
    return [name for name in dict.fromkeys(axes) if name != CHANNEL and axes.count(name) > 1]
