"""The labels of trajectories: those of each file, and of a folder's files together."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpfast.data.errors import DataError, shortened
from cpfast.data.parts import Part
from cpfast.data.sources.base import Source
from cpfast.labels.channels import channel_labels, channel_names, only_count
from cpfast.labels.dimensions import (
    CHANNEL,
    INITS,
    LEADS,
    SAMPLE,
    SAMPLE_NAMES,
    TIME,
    same_dims,
    usual_name,
    usual_names,
)
from cpfast.labels.labels import Coordinate, Labels, stated_by
from cpfast.labels.matching import Match, first_difference, match
from cpfast.labels.quantities import PLACES, QUANTITY, check_same_quantity, check_same_scalars
from cpfast.labels.valid_times import holds_dates

# What libraries call a dimension that nobody named.
_UNNAMED = re.compile(r"(phony_)?dim_\d+")


def labels_of_part(source: Source, part: Part) -> Labels:
    """On [sample, time, channel, *space], with the file's own names where it has any."""
    coords: dict[str, Coordinate] = {}
    for name in dict.fromkeys(block.name for block in part.blocks):
        coords = source.coordinates(name) | coords
    stored = {
        axis: dim
        for block in reversed(part.blocks)
        for axis, dim in zip(block.axes, block.dimensions or (), strict=False)
        if not _UNNAMED.fullmatch(dim)
    }
    channels = channel_labels(part.channels)
    # Only one variable with one such dimension has the file's own coordinate as its channels.
    if CHANNEL not in stored or len({block.channels for block in part.blocks}) > 1:
        stored[CHANNEL] = channels.dims[0]
        coords = {k: own for k, own in coords.items() if k != stored[CHANNEL]} | channels.coords
        if only_count(channels):
            del coords[CHANNEL]
    if SAMPLE not in stored and part.shape[0] == 1 and (start := _scalar_start(coords, stored)):
        stored[SAMPLE] = start
        for name, own in coords.items():
            # Valid times lie along the leads, but belong to this start.
            by_lead = own.dims == (stored.get(TIME),) and name not in own.dims
            dated = usual_name(name, own.attrs) in SAMPLE_NAMES or holds_dates(own)
            if name == start or (by_lead and dated):
                coords[name] = Coordinate((start, *own.dims), own.values[None], own.attrs)

    def free(axis: str) -> str:
        name = "lead" if axis == TIME and TIME in {*stored.values(), *coords} else axis
        return f"{name} axis" if name in {*stored.values(), *coords} else name

    dims = [stored.get(axis) or free(axis) for axis in part.axes]
    held = {axis for block in part.blocks for axis in block.axes} | (stored.keys() - {CHANNEL})
    labels = Labels(
        dict(zip(dims, part.shape, strict=True)),
        coords,
        dict(zip(dims, part.axes, strict=True)),
        tuple(
            dim
            for dim, axis, size in zip(dims, part.axes, part.shape, strict=True)
            if size == 1 and axis not in held
        ),
        _stated(source, part, dims[2]),
    )
    # A space axis that keeps the file's name means what its attributes say.
    renamed = {dim: axis for dim, axis in labels.read_as.items() if axis != dim or dim in dims[:3]}
    return replace(labels, read_as=renamed).only(dims)


def _stated(source: Source, part: Part, channel: str) -> dict[str, Coordinate]:
    """A name counts only where the file names its dimensions too: "train" is no variable."""
    variables: list[tuple[str | None, dict[str, Any]]] = [(None, {})] * part.shape[2]
    for block in part.blocks:
        named = any(not _UNNAMED.fullmatch(dim) for dim in block.dimensions or ())
        # HDF5 writers may store a text as a list of one.
        attrs = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value
            for key, value in source.attributes(block.name).items()
        }
        own = block.name.rpartition("/")[2] if named else None, attrs
        variables[block.channels.start : block.channels.stop] = [own] * len(block.channels)
    return stated_by(variables, channel)


def join(parts: Sequence[Part], labels: Sequence[Labels]) -> tuple[list[Part], Labels | str]:
    """Bring all parts into the first one's order, and return their labels.

    Files on different grids can be read together, but have no labels in common. In place of
    labels comes the reason.
    """
    first, fault, frames_differ = labels[0], None, False
    sample, time, *others = first.dims
    frame = first.only(others)
    placed = [parts[0]]
    # A file that states no units or level must not hide that two others disagree.
    witnesses = {_kinds_stated(first): (str(parts[0].path), first)}
    for part, own in zip(parts[1:], labels[1:], strict=True):
        names = same_dims(own.only(own.dims[2:]), frame)
        names = dict(zip(own.dims[:3], first.dims, strict=False)) | names
        _check_alike(parts[0], part, first, own, names)
        moves: dict[str, Any] = {}
        for dims in (own.dims[1:2], own.dims[2:]):
            ours = own.only(dims)
            theirs = first.only([names[dim] for dim in dims])
            try:
                moves |= match(str(part.path), ours, str(parts[0].path), theirs).moves
            except ValueError as error:
                # Trajectories may cover different times, but forecasts must share their leads.
                if theirs.dims != (time,) or usual_names(first)[time] in LEADS:
                    fault = fault or str(error)
                frames_differ |= theirs.dims == (time,)
        placed.append(_placed(part, own, Match(names, moves), first))
        ordered = str(part.path), own.moved(moves).renamed(names)
        for witness in witnesses.values():
            _check_same_quantity(*ordered, *witness)
            try:
                check_same_scalars(*ordered, *witness, only=PLACES)
            except ValueError as error:  # As for another grid, or other leads.
                fault = fault or str(error)
        witnesses.setdefault(_kinds_stated(own), ordered)
    if fault:
        return placed, fault
    stating = [witness for _, witness in reversed(witnesses.values())]
    scalars = {k: x for witness in stating for k, x in witness.coords.items() if not x.dims}
    # A scalar that differs between files, such as a member or a viscosity, is not the folder's.
    coords = {
        name: scalar
        for name, scalar in scalars.items()
        if name not in first.sizes and not any(_differs(name, scalar, own) for own in labels)
    } | {
        name: own
        for name, own in first.coords.items()
        if own.dims and sample not in own.dims and not (frames_differ and time in own.dims)
    }
    stated = {key: own for witness in stating for key, own in witness.stated.items()}
    if (index := _joined_samples(labels)) is not None:
        coords[sample] = index
    sizes = first.sizes | {sample: sum(part.shape[0] for part in parts)}
    added = tuple(dim for dim in first.added if dim != sample)
    return placed, Labels(sizes, coords, first.read_as, added, stated)


def _kinds_stated(labels: Labels) -> frozenset[tuple[str, bytes]]:
    """Which scalar coordinates a file has, and for which channels it states units and names."""
    scalars = {(name, b"") for name, own in labels.coords.items() if own.values.size == 1}
    return frozenset(scalars | {(k, (x.values != "").tobytes()) for k, x in labels.stated.items()})


def _differs(name: str, scalar: Coordinate, labels: Labels) -> bool:
    own = labels.coords.get(name, scalar)
    return bool(own.dims or first_difference(name, own, name, scalar))


def _check_same_quantity(name: str, own: Labels, other: str, target: Labels) -> None:
    """Files in other units or at another level are refused even for training."""
    vertical = [
        usual_name(key, scalar.attrs)
        for key, scalar in own.coords.items()
        if key == "height" or "positive" in scalar.attrs or scalar.attrs.get("axis") == "Z"
    ]
    try:
        check_same_quantity(name, own, other, target, Match({}, {}), QUANTITY)
        check_same_scalars(name, own, other, target, only=("level", *vertical))
    except ValueError as error:
        raise DataError(f"Samples must be alike to be joined, but {error}") from None


def _scalar_start(coords: dict[str, Coordinate], stored: Mapping[Any, str]) -> str | None:
    """A file of one forecast often has its start as a coordinate with no dimension."""
    usual = {name: usual_name(name, own.attrs) for name, own in coords.items()}
    starts = INITS | {"time"} if usual.get(stored.get(TIME, "")) in LEADS else INITS
    return next((name for name in coords if not coords[name].dims and usual[name] in starts), None)


def _placed(part: Part, own: Labels, found: Match, first: Labels) -> Part:
    names = [found.names[dim] for dim in own.dims]
    order = tuple(map(names.index, first.dims))
    moves = {own.dims.index(dim): move for dim, move in found.moves.items()}
    return replace(part, order=order, moves=moves) if moves or order != (*sorted(order),) else part


def _joined_samples(labels: Sequence[Labels]) -> Coordinate | None:
    """Numbers that start again in each file count its samples, and do not name them."""
    indexes = [own.index(own.dims[0]) for own in labels]
    found = [index for index in indexes if index is not None]
    kinds = {(own.values.dtype.kind.replace("i", "f"), own.attrs.get("units")) for own in found}
    if len(found) < len(labels) or len(kinds) > 1:
        return None
    values = np.concatenate([index.values for index in found])
    if values.dtype.kind in "iuf" and len(np.unique(values)) < len(values):
        return None
    return found[0]._replace(values=values)


def _check_alike(
    first: Part, other: Part, theirs: Labels, ours: Labels, names: dict[str, str]
) -> None:
    def summary(part: Part) -> str:
        sizes = zip(part.axes[1:], part.shape[1:], strict=True)
        axes = ", ".join(f"{name}={size}" for name, size in sizes)
        return f"{part.blocks[0].name!r} in {part.path} is [{axes}] of {shortened(part.channels)}"

    sizes = {names.get(dim): ours.sizes[dim] for dim in ours.dims[1:]}
    if sizes != {dim: theirs.sizes[dim] for dim in theirs.dims[1:]} or (
        sorted(channel_names(first.channels)) != sorted(channel_names(other.channels))
    ):
        raise DataError(
            f"Samples must be alike to be joined, but {summary(first)}, and {summary(other)}. "
            "Open one of them, or keep unlike files in separate folders. For meshes of different "
            "sizes, pass lists of arrays in Python."
        )
