"""Work that is done for each part by itself. Fields split a call's arguments, strata its rows."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any, Generic, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from cpfast.errors import naming
from cpfast.labels.labels import has_names
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.predictions import Members, Quantiles
from cpfast.samples.strata import Strata, listed

Key: TypeAlias = str | int
T = TypeVar("T")
U = TypeVar("U")
Function = TypeVar("Function", bound=Callable[..., Any])

_LEAST_ROWS = 16  # Each batch passes over the radii and the totals of every cell.
_CPU_ENTRIES = 2**19  # A copy of these stays in the cache, and its memory is reused.
_GPU_ENTRIES = 2**26


class Partitioned(dict[Any, T], Generic[T]):
    """A value for each field or each stratum. What is not split has the one key None."""

    def __init__(self, parts: Mapping[Any, T] | Iterable[tuple[Any, T]] = (), kind: str = "field"):
        super().__init__(parts)
        self.kind = kind

    @property
    def is_split(self) -> bool:
        return None not in self

    def map(self, work: Callable[..., U], *others: Mapping[Any, Any]) -> "Partitioned[U]":
        """`work` takes each value, and the same key's in `others`. An error names the key."""
        results: Partitioned[U] = Partitioned((), self.kind)
        for key, value in self.items():
            with nullcontext() if key is None else naming(f"{self.kind} {key!r}"):
                results[key] = work(value, *(other.get(key) for other in others))
        return results

    def restore(self, pred: object) -> Any:
        """The one value, or a dict of them, or a Dataset if `pred` is one and they are arrays."""
        if not self.is_split:
            return self[None]
        given: Any = _mappings_in(pred)[0]
        return (
            type(given)(self)
            if has_names(given) and all(map(has_names, self.values()))
            else dict(self)
        )


def has_fields(pred: object) -> bool:
    """Whether it is a dict or a Dataset, or `Quantiles` or `Members` of those."""
    return not isinstance(pred, Tensor) and bool(_mappings_in(pred))


def by_field(
    known: Sequence[Key] | None = None, /, **arguments: Any
) -> Partitioned[dict[str, Any]]:
    """Each field's arguments. The first says which fields there are, among any `known` ones.

    An argument that is no mapping is shared, except for a truth.
    """
    name, pred = next(iter(arguments.items()))
    if not has_fields(pred):
        if known is not None:
            raise TypeError(
                f"{name} is a {type(pred).__name__}, but there are the fields {listed(known)}. "
                "Pass a dict or a Dataset, or use one field's band, as in bands['u']."
            )
        return Partitioned({None: arguments})
    keys = [*_mappings_in(pred)[0]]
    if not keys or not all(isinstance(key, Key) for key in keys):
        raise ValueError(
            f"{name} has the keys {keys}. It needs one for each field: text or an int."
        )
    if not isinstance(truth := arguments.get("truth", {}), Mapping):
        raise TypeError(
            f"{name} has the fields {listed(keys)}, but truth is a {type(truth).__name__}. It must "
            "be a dict or a Dataset with the same keys."
        )
    return split_arguments(keys, arguments, known, needed=(name, "truth", "strata"))


def split_arguments(
    keys: Sequence[Key],
    arguments: Mapping[str, Any],
    known: Sequence[Key] | None = None,
    needed: Sequence[str] = (),
) -> Partitioned[dict[str, Any]]:
    """A mapping may lack a field unless it is `needed`, and then that field lacks the argument."""
    allowed, parts = dict.fromkeys(keys if known is None else known), Partitioned[dict[str, Any]]()
    split = {name: _mappings_in(value) for name, value in arguments.items()}
    for name, mappings in split.items():
        for mapping in mappings:
            if unknown := [key for key in mapping if key not in allowed]:
                raise ValueError(
                    f"{name} has {listed(unknown)}, but the fields are {listed([*allowed])}. Leave "
                    f"the others out, as with dataset[{[*allowed]}]."
                )
            if name in needed and (missing := [key for key in keys if key not in mapping]):
                raise ValueError(
                    f"{name} lacks {listed(missing)}. It needs each of the fields {listed(keys)}."
                )
    for key in keys:
        parts[key] = {
            name: _field_of(value, key) if split[name] else value
            for name, value in arguments.items()
            if not split[name] or key in split[name][0]
        }
    return parts


def for_each_field(function: Function) -> Function:
    """Let a function of arrays take dicts and Datasets, and give a result for each field."""
    signature = inspect.signature(function)
    first = next(iter(signature.parameters))

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leader = arguments[0] if arguments else options.get(first)
        if not has_fields(leader):
            return function(*arguments, **options)
        parts = by_field(**signature.bind(*arguments, **options).arguments)
        return parts.map(lambda own: function(**own)).restore(leader)

    return cast(Function, call)


def by_stratum(batch: Batch, strata: Strata | None) -> Partitioned[Rows]:
    """The rows of each label that has samples: a slice if they are evenly spaced."""
    return Partitioned(
        [(None, slice(None))] if strata is None else strata.split(batch.device), "stratum"
    )


def copied_at_once(device: torch.device) -> int:
    """Scattered samples have to be copied, which is done about this many entries at a time."""
    return _CPU_ENTRIES if device.type == "cpu" else _GPU_ENTRIES


def few_at_a_time(batch: Batch, rows: Rows) -> Sequence[Rows]:
    if isinstance(rows, slice):
        return [rows]
    return rows.split(max(_LEAST_ROWS, copied_at_once(batch.device) // batch.field.numel()))


def in_row_order(
    batch: Batch, parts: Partitioned[Rows], work: Callable[[Any, Batch], Sequence[Any]]
) -> Sequence[Any]:
    """What `work` gives for each key and its samples, put back in the order of all the samples."""
    if len(parts) == 1:
        return work(next(iter(parts)), batch)
    results: list[Any] = []
    for key, own in parts.items():
        for rows in few_at_a_time(batch, own):
            found = work(key, batch.rows(rows))
            results = results or [_room_for(batch.shape[0], part) for part in found]
            for result, part in zip(results, found, strict=True):
                _put(result, rows, part)
    return results


def _mappings_in(value: object) -> list[Mapping[Any, Any]]:
    held = [value]
    if isinstance(value, Quantiles | Members):
        held = [value.lower, value.upper] if isinstance(value, Quantiles) else [value.array]
    return [mapping for mapping in held if isinstance(mapping, Mapping)]


def _field_of(value: Any, key: Key) -> Any:
    if isinstance(value, Quantiles):
        return Quantiles(
            *(x[key] if isinstance(x, Mapping) else x for x in (value.lower, value.upper))
        )
    return Members(value.array[key], value.axis) if isinstance(value, Members) else value[key]


def _room_for(count: int, part: Tensor | list[Tensor]) -> Any:
    """The results of meshes are lists."""
    return [None] * count if isinstance(part, list) else part.new_empty((count, *part.shape[1:]))


def _put(result: Any, rows: Rows, part: Tensor | list[Tensor]) -> None:
    if isinstance(rows, slice):
        result[rows] = part
    elif isinstance(part, Tensor):
        result.index_copy_(0, rows, part)
    else:
        for row, mesh in zip(rows.tolist(), part, strict=True):
            result[row] = mesh
