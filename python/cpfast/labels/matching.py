"""Whether two arrays' labels name the same cells, and how to bring them into one order.

Only labels are looked at, so the arrays may be on disk. Nothing is joined or dropped.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.labels.channels import as_same_channels
from cpfast.labels.comparing import Comparison, are_longitudes, identical
from cpfast.labels.dimensions import (
    CHANNEL,
    LEVELS,
    MEMBERS,
    SPACE,
    field_dims,
    same_dims,
    usual_name,
)
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels, Moves, Part
from cpfast.labels.times import units_of


class Match(NamedTuple):
    """How an array lies on another's labels. Both are keyed by its own dimensions."""

    names: dict[str, str]
    """The other's name for each dimension that it has too."""
    moves: Moves

    @property
    def back(self) -> Moves:
        """The moves from the other's order to its own."""
        inverses = {}
        for dim, move in self.moves.items():
            inverses[dim] = inverse = np.full(len(move), -1)
            inverse[move] = np.arange(len(move))
            inverse[inverse < 0] = inverse[[0, -1]].max()  # The end of a circle, which came twice.
        return inverses


def match(
    name: str,
    own: Labels,
    other: str,
    target: Labels,
    *,
    broadcast: bool = False,
    by_position: bool = False,
) -> Match:
    """Match the array `name` with the array `other`, or raise a `ValueError`.

    With `broadcast` it may lack dimensions, as a mask does. With `by_position`, dimensions whose
    names have nothing in common are taken in their order.
    """
    names = same_dims(own, target, by_position=by_position)
    extra = set(own.dims) - set(names) - set(own.added)
    if broadcast and extra:
        raise ValueError(f"{name} has dimensions {own.dims}. They must be among {target.dims}.")
    if extra or (not broadcast and set(target.dims) - set(names.values()) - set(target.added)):
        members = [dim for dim in target.dims if dim in MEMBERS and dim not in names.values()]
        advice = f" For an ensemble, pass Members({other}, {members[0]!r})." if members else ""
        raise ValueError(
            f"{other} has dimensions {target.dims} but {name} has {own.dims}. They must "
            f"be the same ones, in any order; see .rename and .squeeze.{advice}"
        )
    return Match(names, _moves(name, own, other, target, names))


def match_field(
    name: str,
    own: Labels,
    field: Labels,
    *,
    single: bool = False,
    by_position: bool = False,
) -> tuple[str | None, Match]:
    """Match samples with a known field, such as a band's. Return their dimension too.

    With `single`, they may be one field with no such dimension.
    """
    names = field_dims(own, field, by_position=by_position)
    left = [dim for dim in own.dims if dim not in names]
    extra = [dim for dim in left if dim not in own.added] or left[:1]
    lacking = set(field.dims) - set(names.values()) - set(field.added)
    if lacking or len(extra) > 1 or not (extra or single):
        needed = tuple(dim for dim in field.dims if dim not in field.added)
        unstacked = CHANNEL in lacking and "variable" in extra
        advice = (
            " Join variables and levels with .stack(channel=('variable', 'level'))."
            if unstacked
            else ""
        )
        raise ValueError(
            f"{name} has dimensions {own.dims}. It must have the field's, {needed}, in "
            f"any order, and {'at most ' if single else ''}one more for the samples.{advice}"
        )
    moves = _moves(name, own, "the field that is expected", field, names)
    return next(iter(extra), None), Match(names, moves)


def part_of_field(given: Labels, field: Labels, names: Mapping[str, str]) -> Part:
    """Where `given` has only some of a field's labels. `names` pairs up their dimensions."""
    part: Part = {}
    sources = {theirs: dim for dim, theirs in names.items()}
    for theirs, size in field.sizes.items():
        dim = sources.get(theirs)
        if (index := field.index(theirs)) is None or given.sizes.get(dim or "", 0) >= size:
            continue
        if dim is not None and given.index(dim) is not None:
            ours, wanted = _codes(given, dim, field, theirs)
        else:
            own = given.coords.get(theirs) or (theirs == "variable" and given.stated.get(theirs))
            if not own or own.dims:
                continue
            own = own._replace(dims=(theirs,), values=own.values.reshape(1))
            ours, wanted = Comparison.of(own, index, (theirs, theirs)).codes()
        positions = np.flatnonzero(np.isin(wanted, ours))
        if len(positions) == len(ours) and np.isin(ours, wanted).all():
            part[theirs] = int(positions[0]) if dim is None and not given.added else positions
    return part


def with_labels_of(labels: Labels, own: Labels, found: Match) -> Labels:
    """`labels`, and those that only `own` has, which was matched with them."""
    theirs = own.moved(found.moves).only([*found.names]).renamed(found.names)
    # Scalars that differ, such as `quantile` in a pair, are dropped, as xarray drops them.
    ours = {
        key: x
        for key, x in labels.coords.items()
        if x.dims
        or key not in theirs.coords
        or not first_difference(key, theirs.coords[key], key, x)
    }
    more = {
        key: x
        for key, x in theirs.coords.items()
        if key not in labels.sizes.keys() - {*x.dims} | ours.keys()
        and (x.dims or key == CLIMATOLOGY or usual_name(key, x.attrs) in LEVELS | SPACE)
    }
    return replace(labels, coords=ours | more, stated=theirs.stated | labels.stated)


def with_field_labels(given: Labels, field: Labels, found: Match) -> Labels:
    """`given`, with the labels that only `field` has, which then order a mask or a scale too."""
    names = {new: old for old, new in found.names.items() if new in field.sizes}
    back = field.only([*names]).renamed(names)
    lacking = {
        key: coordinate
        for key, coordinate in back.coords.items()
        if coordinate.dims and key not in given.coords and key != CLIMATOLOGY
    }
    moves = found.back
    return replace(given, coords=Labels(back.sizes, lacking).moved(moves).coords | given.coords)


def _moves(
    name: str,
    own: Labels,
    other: str,
    target: Labels,
    names: dict[str, str],
) -> Moves:
    moves, settled = {}, set()
    for dim, theirs in names.items():
        if own.sizes[dim] != target.sizes[theirs]:
            raise ValueError(
                f"{dim!r} has size {own.sizes[dim]} in {name} but {target.sizes[theirs]} "
                f"in {other}. Select the same labels in both, with .sel or xarray.align."
            )
        first, second = own.index(dim), target.index(theirs)
        if first is None or second is None:
            continue
        settled |= {dim, *(first.levels if set(first.levels) == set(second.levels) else ())}
        if identical(first, second):
            continue
        codes = _codes(own, dim, target, theirs)
        if np.array_equal(*codes):
            continue
        if (order := _order(*codes)) is not None:
            moves[dim] = order
            continue
        if are_longitudes((dim, theirs), (first, second)) and _are_closed_circles(*codes):
            moves[dim] = codes[0][:-1].argsort()[np.sort(codes[0][:-1]).searchsorted(codes[1])]
            continue
        raise ValueError(
            f"the labels of {dim!r} {_fault(name, first, other, second, *codes)}. Select the same "
            "ones with .sel, or if they mean the same, relabel with .assign_coords."
        )
    rest = {key: coordinate for key, coordinate in own.coords.items() if key not in settled}
    placed = Labels(own.sizes, rest).only([*names])
    _check_other_coordinates(name, placed.moved(moves).renamed(names), other, target)
    return moves


def _codes(
    own: Labels, dim: str, target: Labels, theirs: str
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Stacked dimensions are compared level by level, which spares making their tuples."""
    first, second = own.coords[dim], target.coords[theirs]
    levels = first.levels or second.levels
    if levels and all(level in own.coords and level in target.coords for level in levels):
        both = np.zeros(2 * own.sizes[dim], np.intp)
        for level in levels:
            codes = Comparison.of(own.coords[level], target.coords[level], (level, level)).codes()
            both = np.unique(both * 2 * len(both) + np.concatenate(codes), return_inverse=True)[1]
        return both[: len(both) // 2], both[len(both) // 2 :]
    return Comparison.of(*as_same_channels(first, second), (dim, theirs)).codes()


def _order(ours: NDArray[np.intp], theirs: NDArray[np.intp]) -> NDArray[np.intp] | None:
    order, wanted = ours.argsort(), theirs.argsort()
    if not np.array_equal(ours[order], theirs[wanted]) or not np.diff(ours[order]).all():
        return None
    return order[wanted.argsort()]


def _are_closed_circles(ours: NDArray[np.intp], theirs: NDArray[np.intp]) -> bool:
    """Whether each ends with its first label again, and they have the same ones otherwise."""
    closed = ours[0] == ours[-1] and theirs[0] == theirs[-1]
    return bool(closed) and _order(ours[:-1], theirs[:-1]) is not None


def _fault(
    name: str,
    first: Coordinate,
    other: str,
    second: Coordinate,
    ours: NDArray[np.intp],
    theirs: NDArray[np.intp],
) -> str:
    lone = ~np.isin(ours, theirs), ~np.isin(theirs, ours)
    if not (lone[0].any() or lone[1].any()):
        return f"repeat, and not in the same places in {name} as in {other}"
    shown = [
        _shown(coordinate, np.flatnonzero(at)[:3]) if at.any() else "a repeated label"
        for coordinate, at in zip((first, second), lone, strict=True)
    ]
    if shown[0] == shown[1]:
        shown = [f"{shown[0]} as {coordinate.plain().dtype}" for coordinate in (first, second)]
    return f"differ: {name} has {shown[0]} where {other} has {shown[1]}"


def _shown(coordinate: Coordinate, places: NDArray[np.intp]) -> str:
    """With all the digits that tell a number from its neighbours."""
    values = coordinate.plain().reshape(-1)[places]
    if values.dtype.kind in "mM":
        values = _in_plain_unit(values)
    texts = [repr(str(label)) if values.dtype.kind == "U" else str(label) for label in values]
    return f"[{', '.join(texts)}] {units_of(coordinate)}".strip()


def _in_plain_unit(times: NDArray[Any]) -> NDArray[Any]:
    """In the longest unit that rounds none of them."""
    rounded = (times.astype(f"{times.dtype.kind}8[{unit}]") for unit in ("D", "h", "m", "s"))
    return next((coarse for coarse in rounded if (coarse == times).all()), times)


def _check_other_coordinates(name: str, own: Labels, other: str, target: Labels) -> None:
    """A curvilinear grid has no labels to sort by, but its coordinates show a flip or a shift."""
    for key, ours in own.coords.items():
        wanted = key if key in target.coords else _same_quantity(key, ours, target)
        if wanted is None or not (ours.dims or key == CLIMATOLOGY):
            continue
        if (shown := first_difference(key, ours, wanted, target.coords[wanted])) is None:
            continue
        advice = (
            "Take the same climatology off both."
            if key == CLIMATOLOGY
            else "So they are not the same cells and samples in the same order. Reorder or regrid "
            f"one, or if that is of no account, use .drop_vars({key!r})."
        )
        raise ValueError(
            f"coordinate {key!r} on {ours.dims} differs: {name} has {shown[0]} where "
            f"{other} has {shown[1]}. {advice}"
        )


def _same_quantity(key: str, ours: Coordinate, target: Labels) -> str | None:
    """The one coordinate of `target` that is a latitude, or a longitude, if `ours` is."""
    if (usual := usual_name(key, ours.attrs)) not in ("lat", "lon"):
        return None
    found = [
        name
        for name, coordinate in target.coords.items()
        if usual_name(name, coordinate.attrs) == usual
    ]
    return found[0] if len(found) == 1 else None


def first_difference(
    key: str, ours: Coordinate, wanted: str, theirs: Coordinate
) -> tuple[str, str] | None:
    """Some values that differ, if the two lie on the same dimensions."""
    if set(ours.dims) != set(theirs.dims):
        return None
    if ours.dims != theirs.dims:
        order = [*map(ours.dims.index, theirs.dims)]
        ours = Coordinate(theirs.dims, ours.values.transpose(order), ours.attrs)
    if identical(ours, theirs):
        return None
    places = np.flatnonzero(~Comparison.of(ours, theirs, (key, wanted)).equal())[:3]
    return (_shown(ours, places), _shown(theirs, places)) if len(places) else None
