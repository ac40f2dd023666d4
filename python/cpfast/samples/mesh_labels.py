"""The names and units of meshes' arrays, which the sequences of `open_meshes` state."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpfast.labels.comparing import same_unit
from cpfast.labels.labels import Coordinate, Labels
from cpfast.samples.schema import Schema

Columns = Sequence[Sequence[str]]
"""The name and the units of each array that lies side by side in a mesh's table."""

_KEY = "mesh arrays"
_VALUES, _FURTHER = ("pred", "truth", "upper"), ("scale", "features", "mask")


def stating(labels: Labels | None, field: Sequence[int], key: str, value: object) -> Labels:
    """The labels of meshes, with `value` stated as JSON."""
    sizes = {f"axis_{axis}": size for axis, size in enumerate(field, 1)}
    stated = {} if labels is None else labels.stated
    stated = stated | {key: Coordinate((), np.array(json.dumps(value)), {})}
    return Labels(sizes, {}, {dim: dim for dim in sizes}, stated=stated)


def mesh_labels(
    arrays: Mapping[str, Any], field: Sequence[int], expect: Schema | None
) -> Labels | None:
    """What a call's arrays state. It is compared with what the expected ones did."""
    found = {key: getattr(arrays.get(key), "named", ()) for key in (*_VALUES, *_FURTHER)}
    if not (own := {key: columns for key, columns in found.items() if columns}):
        return None
    for key in own.keys() & _VALUES:
        check_units(key, own[key], "pred", own.get("pred", ()))
    if expect is not None and expect.labels is not None and _KEY in expect.labels.stated:
        _check_like(own, json.loads(str(expect.labels.stated[_KEY].values)), expect.origin)
    return stating(None, field, _KEY, own)


def check_units(name: str, columns: Columns, other: str, wanted: Columns) -> None:
    """Units that are not stated agree with any."""
    for (column, units), (_, theirs) in zip(columns, wanted, strict=False):
        if units and theirs and units != theirs and not same_unit(units, theirs):
            raise ValueError(
                f"{name} has {column!r} in {units!r}, and not in {theirs!r} as {other} has. "
                "Convert one of them."
            )


def _check_like(own: Mapping[str, Columns], earlier: Mapping[str, Columns], origin: str) -> None:
    """A later solver's or model's output may have the name of either, but they may not swap."""
    ours, theirs = ({k: [name for name, _ in x] for k, x in of.items()} for of in (own, earlier))
    pair = [theirs.get("pred"), theirs.get("truth")]
    swapped = [ours.get("truth"), ours.get("pred")] == pair
    for key in [key for key in own if key in earlier]:
        either = key in ("pred", "truth") and not swapped
        if ours[key] not in (pair if either else [theirs[key]]):
            raise ValueError(
                f"{origin} with the arrays {theirs[key]} as {key}, but here that is {ours[key]}. "
                "Give the same ones in the same order, or rename them if only their names differ."
            )
        for other in _VALUES if key in _VALUES else [key]:
            check_units(key, own[key], f"the earlier {other}", earlier.get(other, ()))
