"""The options `static`, `forcing` and `state` for meshes, where each may also be a list."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor

from cpfast.arrays.convert import is_list_of_arrays
from cpfast.forecast.batch import (
    Batch,
    as_forcing,
    as_rows,
    by_keyword,
    by_step,
    for_steps,
    then,
)
from cpfast.forecast.trees import leaves, map_leaves


@dataclass(frozen=True)
class _Listed:
    """An array for each mesh, which a tree does not take apart."""

    arrays: list[Any]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.arrays),)


class MeshInputs:
    """A row of an array reaches the model as `[1, ...]`, and a list's entry as `x` does."""

    def __init__(self, static: object, forcing: object, state: object, steps: int) -> None:
        self._steps = steps
        self._static = {
            name: _checked(value, f"static[{name!r}]")
            for name, value in by_keyword(static, "static").items()
        }
        self._forcing: dict[str, Any] = {
            name: _Listed(value) if _is_listed(value) else as_forcing({name: value}, None)[name]
            for name, value in by_keyword(forcing, "forcing").items()
        }
        self._state = None if state is None else _checked(state, "state", is_tree=True)
        self.names = [*self._static, *self._forcing, *(() if state is None else ["state"])]
        self.counts = {
            array.shape[0]
            for array in leaves([self._static, self._forcing, self._state])
            if array.shape[0] > 1 or isinstance(array, _Listed)
        }
        """How many meshes those are for that are not shared."""

    def added_to(self, batch: Batch, index: int) -> Batch:
        """The batch of the mesh of that number, with its own."""
        if any(index >= count for count in self.counts):
            raise self._miscounted("more")
        is_graph, forcing = batch.meshes[0].graph is not None, {}
        for name, series in self._forcing.items():
            if listed := isinstance(series, _Listed):
                series = as_forcing({name: series.arrays[index][None]}, 1)[name]
            read = by_step(for_steps({name: series}, self._steps), slice(index, index + 1), 1)[name]
            forcing[name] = then(read, itemgetter(0)) if listed and is_graph else read
        static, state = map_leaves(partial(_own, index, is_graph), (self._static, self._state))
        return replace(batch, static=static, forcing=forcing, state=state)

    def check_used(self, meshes: int) -> None:
        if self.counts - {meshes}:
            raise self._miscounted(str(meshes))

    def _miscounted(self, found: str) -> ValueError:
        return ValueError(
            f"static, forcing or state has {' or '.join(map(str, sorted(self.counts)))} entries, "
            f"but there are {found} meshes. Give one for each, or a first axis of 1 to share it."
        )


def _is_listed(value: object) -> bool:
    return isinstance(value, list) and is_list_of_arrays(value)


def _checked(value: Any, name: str, *, is_tree: bool = False) -> Any:
    if _is_listed(value):
        return _Listed(value)
    if is_tree and isinstance(value, Mapping):
        return {key: _checked(part, name, is_tree=True) for key, part in value.items()}
    if is_tree and isinstance(value, tuple):
        parts = [_checked(part, name, is_tree=True) for part in value]
        return getattr(type(value), "_make", tuple)(parts)
    return as_rows(value, name, None)


def _own(index: int, is_graph: bool, value: Tensor | _Listed) -> Any:
    if isinstance(value, _Listed):
        return value.arrays[index] if is_graph else value.arrays[index][None]
    return value[index : index + 1] if len(value) > 1 else value
