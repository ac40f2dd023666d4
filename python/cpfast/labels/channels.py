"""The labels of a file's channel axis, on which its variables and their levels lie in turn."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpfast.labels.dimensions import CHANNEL, TIME
from cpfast.labels.labels import Coordinate, Labels

_FROM_FILE = {"long_name": "variable in the file"}
_WITH_LEVEL = re.compile(r"(.*)\[(.*)\]")
# The text of a label of `.stack(channel=("variable", "level"))`.
_STACKED = re.compile(r"\('(.*)', '?(.*?)'?\)")


def channel_labels(channels: Sequence[str]) -> Labels:
    """From names such as "pressure" and "z[500]". A lone variable's name is not a label."""
    variables, levels = zip(*map(_split, channels), strict=True)
    if len(set(variables)) > 1:
        dim = CHANNEL if any(levels) else "variable"
        values, attrs = np.array(channel_names(channels)), dict(_FROM_FILE)
    elif any(levels):
        dim, attrs = CHANNEL, {}
        values = np.array(levels, float if all(map(_is_number, levels)) else str)
    else:
        return Labels({CHANNEL: len(channels)}, {}, {CHANNEL: CHANNEL}, (CHANNEL,))
    return Labels({dim: len(values)}, {dim: Coordinate((dim,), values, attrs)}, {dim: CHANNEL})


def only_count(channels: Labels) -> bool:
    """Whether the labels are 0, 1 and so on, which count components and do not name them."""
    index = channels.index(CHANNEL)
    return index is not None and np.array_equal(index.values, range(len(index.values)))


def labels_of_cell_order(order: Mapping[str, Any], field: Sequence[int]) -> Labels:
    """The field of a band whose file has the entry `cell_order` in place of labels."""
    channels, space = channel_labels(order["channels"]), order["space axes"]
    sizes = dict(zip(("lead", *channels.dims, *space), field, strict=True))
    coords = {
        axis: Coordinate((axis,), np.array(order[f"coordinate {axis}"]), {})
        for axis in space
        if f"coordinate {axis}" in order
    } | channels.coords
    if only_count(channels):
        del coords[CHANNEL]
    if any(index.values.shape != (sizes[dim],) for dim, index in coords.items()):
        raise ValueError(f"the order of cells does not fit the field {tuple(field)}")
    added = ("lead", *channels.added) if field[0] == 1 else channels.added
    return Labels(sizes, coords, {"lead": TIME} | channels.read_as, added)


def channel_names(channels: Sequence[str]) -> list[str]:
    """With each level spelled in one way."""
    return [_joined(*_split(channel)) for channel in channels]


def as_same_channels(ours: Coordinate, theirs: Coordinate) -> tuple[Coordinate, Coordinate]:
    """If either holds a file's variables, give ours the other's names, as "u" for "u_true".

    They go by position, unless some name that both have is in another place.
    """
    from_file = _FROM_FILE in (ours.attrs, theirs.attrs)
    if not from_file or {ours.plain().dtype.kind, theirs.plain().dtype.kind} != {"U"}:
        return ours, theirs
    sides = [[*map(_split, side.plain())] for side in (ours, theirs)]
    own, wanted = ([*dict.fromkeys(variable for variable, _ in side)] for side in sides)
    names = dict(zip(own, wanted, strict=False))
    if len(own) == len(wanted) and not any(a != b and a in wanted for a, b in names.items()):
        sides[0] = [(names[variable], level) for variable, level in sides[0]]
    first, second = (np.array([_joined(*channel) for channel in side]) for side in sides)
    return ours._replace(values=first), theirs._replace(values=second)


def _split(channel: str) -> tuple[str, str]:
    """A variable's name and its level, with 850.0 written as 850."""
    if not (found := _WITH_LEVEL.fullmatch(channel) or _STACKED.fullmatch(channel)):
        return channel, ""
    levels = found[2].split(",")
    return found[1], ",".join(f"{float(x):.7g}" if _is_number(x) else x for x in levels)


def _joined(variable: str, level: str) -> str:
    return f"{variable}[{level}]" if level else variable


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
