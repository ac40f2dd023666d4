"""Arguments brought into one order by their labels, with no value read."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.lazy import LazyArray, is_lazy
from cpfast.labels.dimensions import (
    CHANNEL,
    TIME,
    field_dims,
    meanings,
    same_dims,
    sample_dim_of,
)
from cpfast.labels.labels import Coordinate, Labels, Part, has_names, labels_of
from cpfast.labels.matching import (
    Match,
    match,
    match_field,
    part_of_field,
    with_field_labels,
    with_labels_of,
)
from cpfast.labels.quantities import (
    PLACES,
    QUANTITY,
    check_same_quantity,
    check_same_scalars,
    check_truth_scalars,
)
from cpfast.labels.tables import is_table, labels_of_table, values_of_table
from cpfast.samples.grids import as_mask, broadcasts, check_features, check_shapes
from cpfast.samples.schema import Schema

STACK = "the stack"
"""The last dimension that holds a history's frames, an ensemble's members or the features."""
_SAMPLES, _MEMBERS = "the samples", "the members"
_FEATURE_NAMES = "feature names"


def as_lazy(name: str, array: Any, *, one_row: bool = False) -> LazyArray:
    """`one_row` is as for `labels_of_table`."""
    if is_table(array):
        lazy = LazyArray.from_values(
            labels_of_table(array, one_row=one_row), values_of_table(array)
        )
    elif has_names(array) or is_lazy(array):
        lazy = LazyArray.of(name, array)
    elif name == "mask":
        lazy = LazyArray.of(name, as_mask(array))
    else:
        in_memory = isinstance(array, Tensor | np.ndarray)
        lazy = LazyArray.of(name, array if in_memory else np.ma.asanyarray(array))
    if lazy.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {lazy.dtype}. It must hold real numbers.")
    return lazy


def aligned(
    name: str, array: LazyArray, target: Labels, plain: bool, *, broadcast: bool = False
) -> LazyArray:
    """With the dimensions and the order of pred's labels, which only number its axes if `plain`."""
    found = _match(name, array, "pred", target, plain, broadcast)
    # These come from an analysis as a rule, and GRIB gives that a lead of 0.
    any_lead = name in ("mask", "weights", "history")
    check_same_scalars(name, array.labels, "pred", target, any_lead=any_lead)
    return array.placed(found, target)


def with_truth_labels(arrays: dict[str, LazyArray], members: int | None) -> dict[str, LazyArray]:
    """Plain predictions go by position with a file's or a table's truths, so they share its labels.

    A band and the further arguments are then matched with those. `members` is the axis of any.
    """
    if (truth := arrays.get("truth")) is None or not truth.labels.of_file:
        return arrays
    stated = {key: x for key, x in truth.labels.stated.items() if key in QUANTITY}
    labels = replace(truth.labels, stated=stated)
    if members is not None:
        sizes = [*labels.sizes.items()]
        sizes.insert(members, (_MEMBERS, arrays["pred"].shape[members]))
        labels = replace(labels, sizes=dict(sizes))
    return {
        key: replace(array, labels=labels)
        if array.is_plain and array.shape == (*labels.sizes.values(),)
        else array
        for key, array in arrays.items()
    }


def align_whole(
    arrays: Mapping[str, LazyArray], names: Mapping[str, str]
) -> tuple[dict[str, LazyArray], Labels]:
    """Arrays of the same dimensions in the first one's order, and all their labels together."""
    (key, first), *others = arrays.items()
    placed, given, leader = {key: first}, first.labels, names.get(key, key)
    for key, array in others:
        name, own = names.get(key, key), array.labels
        found = _match(name, array, leader, given, first.is_plain, False)
        check_same_quantity(name, own, leader, given, found, QUANTITY)
        if key == "upper":  # The two sides have a name each.
            given = replace(given, stated={k: x for k, x in given.stated.items() if k in QUANTITY})
        if key == "truth":
            check_truth_scalars(name, own, leader, given, found)
        else:
            check_same_scalars(name, own, leader, given, only=PLACES)
        own = replace(own, stated={k: x for k, x in own.stated.items() if k in QUANTITY})
        placed[key], given = array.placed(found, given), with_labels_of(given, own, found)
    return placed, given


def stack_last(array: LazyArray, dim: str, target: Labels, found: Match) -> LazyArray:
    """Apply a match of all but `dim` with `target`, and make `dim` the last one, as `STACK`."""
    stacked = target.with_dim(STACK, array.labels.sizes[dim])
    return array.placed(Match(found.names | {dim: STACK}, found.moves), stacked)


def align_history(history: LazyArray, given: Labels, lead: str | None) -> LazyArray | None:
    """With its frames last, or None if it has no dimension of them. `lead` is the field's first.

    The frames' own labels are not compared, since their times are not among the leads.
    """
    own = history.labels
    names = same_dims(own, given, by_position=own.of_file and given.of_file)
    frames = [dim for dim in own.dims if dim not in names and dim not in own.added]
    if len(frames) > 1:
        raise ValueError(
            f"history has the dimensions {frames}, which pred lacks. It may have one such, for its "
            "frames."
        )
    for dim in (dim for dim, theirs in names.items() if theirs == lead and not frames):
        if meanings(own)[dim] in (TIME, CHANNEL) or own.sizes[dim] != given.sizes[names[dim]]:
            frames = [dim]
    if not frames:
        return None
    rest = own.only([dim for dim in own.dims if dim != frames[0]])
    by_position = own.of_file and given.of_file
    others = given.only([dim for dim in given.dims if dim != names.get(frames[0])])
    found = match("history", rest, "pred", others, broadcast=True, by_position=by_position)
    return stack_last(history, frames[0], given, found)


def _feature_dims(features: LazyArray, given: Labels) -> list[str]:
    """The one that they lie along. A single labelled feature needs none."""
    own = features.labels
    if features.is_plain:
        check_features(features.shape, [*given.sizes.values()])
        return [own.dims[-1]]
    names = same_dims(own, given, by_position=own.of_file and given.of_file)
    extra = [dim for dim in own.dims if dim not in names and dim not in own.added]
    if len(extra) > 1:
        raise ValueError(
            f"features has the dimensions {extra}, which pred lacks. It may have one such, along "
            "which the features lie."
        )
    return extra


def in_feature_order(
    features: LazyArray, given: Labels, expect: Schema | None
) -> tuple[LazyArray, Labels]:
    """Features that have names take the expected order, and `given` then states those names."""
    dims = _feature_dims(features, given)
    if not dims or (index := features.labels.index(dims[0])) is None:
        return features, given
    names = wanted = [*map(str, index.plain())]
    if expect and expect.labels and (stated := expect.labels.stated.get(_FEATURE_NAMES)):
        wanted = json.loads(str(stated.values))
    if sorted(names) != sorted(wanted):
        raise ValueError(f"features has {names}, but the fit was made with {wanted}.")
    order = np.argsort(names, kind="stable")[np.argsort(wanted, kind="stable").argsort()]
    stated = Coordinate((), np.array(json.dumps(wanted)), {})
    features = features if names == wanted else features.select({dims[0]: order})
    return features, replace(given, stated=given.stated | {_FEATURE_NAMES: stated})


def align_features(features: LazyArray, given: Labels, plain: bool) -> LazyArray:
    """With the features last, as `STACK`."""
    own, extra = features.labels, _feature_dims(features, given)
    one = features.select(dict.fromkeys(extra, slice(1)))
    one = one.transposed([dim for dim in own.dims if dim not in extra])
    found = _match("features", one, "pred", given, plain, True)
    if extra:
        return stack_last(features, extra[0], given, found)
    return features.placed(found, given.with_dim(STACK, 1))


class Placement(NamedTuple):
    """How the arguments lie on [n, *field]. The first three are those of `LabelledForm`."""

    given: Labels
    target: Labels
    found: Match
    part: Part
    """The positions that they hold along each of the expected field's dimensions, if not all."""


def place_samples(
    name: str,
    given: Labels,
    plain: bool,
    expect: Schema | None,
    *,
    sample_dim: str | None,
    single: bool,
    parts: bool,
) -> Placement:
    """Find the samples' dimension, and match the others with the field that is expected."""
    if 0 in given.sizes.values() or not (given.dims or single):
        check_shapes({name: [*given.sizes.values()]})
    if expect is None or plain:
        sample = sample_dim_of(name, given, sample_dim)
        dims = [sample, *(dim for dim in given.dims if dim != sample)]
        return Placement(given, given.only(dims), Match({dim: dim for dim in dims}, {}), {})
    field = expect.labels
    if field is None or _only_shapes_tell(given, field):
        return _by_shape(name, given, expect)
    dims_in_field = field_dims(given, field, by_position=given.of_file)
    if part := part_of_field(given, field, dims_in_field) if parts else {}:
        field = field.part(part)
    dim, found = match_field(name, given, field, single=single, by_position=given.of_file)
    other = "the field that is expected"
    check_same_quantity(name, given, other, field, found, field.stated)
    check_same_scalars(name, given, other, field)
    merged = with_labels_of(field, given, found)
    sizes = {_SAMPLES: 1 if dim is None else given.sizes[dim]} | merged.sizes
    names = found.names if dim is None else {dim: _SAMPLES} | found.names
    given, target = with_field_labels(given, field, found), replace(merged, sizes=sizes)
    return Placement(given, target, Match(names, found.moves), part)


def sample_order(name: str, array: Any, samples: Labels) -> NDArray[Any]:
    """The values of a DataArray or a table, with its rows first and in the order of `samples`."""
    own = labels_of_table(array) if is_table(array) else labels_of(name, array)
    values, index = np.asarray(array), samples.index(samples.dims[0])
    if not own.dims:
        return values
    dim = next(iter(same_dims(own, samples)), own.dims[0])
    rows = own.only([dim])
    if hasattr(getattr(array, "index", None), "step") and index and index.values.dtype.kind != "i":
        rows = replace(rows, coords={})  # pandas has only numbered them.
    found = match(name, rows, "pred", samples, by_position=samples.of_file or own.of_file)
    return np.moveaxis(values, own.dims.index(dim), 0)[found.moves.get(dim, slice(None))]


def _match(
    name: str, array: LazyArray, other: str, target: Labels, plain: bool, broadcast: bool
) -> Match:
    own = array.labels
    if not plain and not array.is_plain:
        return match(name, own, other, target, broadcast=broadcast, by_position=own.of_file)
    # A file or a table gives plain arrays too, so it goes with those by position.
    if not (own.of_file or target.of_file or (plain and array.is_plain)):
        named, bare = (name, other) if plain else (other, name)
        raise TypeError(
            f"{named} has dimension names, and {bare} has none to match them with. Pass each array "
            "as a DataArray, or none."
        )
    shape = tuple(target.sizes.values())
    last = shape[max(0, len(shape) - len(array.shape)) :]
    if not broadcast:
        check_shapes({other: shape, name: array.shape})
    elif not broadcasts(array.shape, shape):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}.")
    return Match(dict(zip(own.dims, target.dims[len(shape) - len(last) :], strict=True)), {})


def _by_shape(name: str, given: Labels, expect: Schema) -> Placement:
    """A file has a time and a channel axis, whether or not the expected field has."""
    if not given.of_file:
        raise TypeError(
            f"{name} is a DataArray, but {expect.origin} with plain arrays, which left no names to "
            "match it with. Use DataArrays throughout, or put the axes in the same order and pass "
            ".values."
        )
    numbered = Labels({f"axis {axis}": size for axis, size in enumerate(expect.field, 1)}, {})
    field = expect.labels or numbered
    sample = [dim for dim in given.dims[:1] if given.read_as.get(dim) != CHANNEL]
    own = given.only(given.dims[len(sample) :])
    ours, theirs = ({dim: n for dim, n in x.sizes.items() if n > 1} for x in (own, field))
    if [*ours.values()] != [*theirs.values()]:
        raise ValueError(
            f"{name} has samples of shape {(*own.sizes.values(),)}, as {', '.join(own.dims)}, but "
            f"{expect.origin} with the field {expect.field}."
        )
    found = Match(dict.fromkeys(sample, _SAMPLES) | dict(zip(ours, theirs, strict=True)), {})
    check_same_quantity(name, given, "the field that is expected", field, found, field.stated)
    count = given.sizes[sample[0]] if sample else 1
    return Placement(given, Labels({_SAMPLES: count} | field.sizes, {}), found, {})


def _only_shapes_tell(given: Labels, field: Labels) -> bool:
    """Whether two files without coordinates were read with other roles for their axes."""
    if not (given.of_file and field.of_file) or (given.coords and field.coords):
        return False
    return [*given.sizes.values()][1:3] != [*field.sizes.values()][:2]
