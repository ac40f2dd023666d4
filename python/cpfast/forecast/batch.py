"""All that a model is given for some rollouts, and the checks of what users pass for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import as_raw_tensor, as_tensor
from cpfast.arrays.lazy import LazyArray, is_on_disk
from cpfast.forecast.arguments import check_same_order, without_names
from cpfast.forecast.meshes.reading import Mesh
from cpfast.forecast.trees import map_leaves

Series = Tensor | LazyArray
"""A forcing `[n or 1, steps, ...]`, which may still be in its file."""


@dataclass(frozen=True)
class Batch:
    """Histories `[rows, time, channel, *space]`, and the other inputs with one entry a row."""

    history: Tensor
    static: Mapping[str, Tensor] = field(default_factory=dict)
    copies: int = 1
    """How many times the whole batch is rolled out, one copy after another."""
    keys: Tensor | None = None
    """What decides the random numbers of each row of each copy."""
    forcing: Mapping[str, Callable[[int], Tensor]] = field(default_factory=dict)
    """Each gives its entries for a step, counted from 0."""
    state: Any = None
    meshes: Sequence[Mesh] = ()
    """In place of the history, one mesh, or graphs that run as one. They are a single row."""

    def repeated(self) -> "Batch":
        """The same rollouts with a row for each."""
        if self.copies == 1:
            return self
        return replace(self._changed(lambda rows: torch.cat([rows] * self.copies)), copies=1)

    def rows(self, rows: slice) -> "Batch":
        """Some of the rollouts of a batch that has a row for each."""
        keys = None if self.keys is None else self.keys[rows]
        return replace(self._changed(lambda values: values[rows]), keys=keys)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            history=change(self.history),
            static=map_leaves(change, self.static),
            forcing={name: then(read, change) for name, read in self.forcing.items()},
            state=map_leaves(change, self.state),
        )


def then(read: Callable[[int], Tensor], change: Callable[[Tensor], Tensor]) -> Any:
    """A batch's forcing, with `change` applied to each step's entries."""
    return lambda step: change(read(step))


def as_static(static: object, n: int, frames: object = None) -> dict[str, Tensor]:
    """Each field with `n` rows. `frames` are the user's own, whose axes may have names."""
    return {
        name: _expanded(as_rows(array, f"static[{name!r}]", n, frames), n)
        for name, array in by_keyword(static, "static").items()
    }


def as_state(state: object, n: int | None, name: str = "state", frames: object = None) -> Any:
    """The tree with tensors as its leaves, each with one row or `n`, if that is known."""
    return map_leaves(lambda leaf: as_rows(leaf, name, n, frames), state)


def as_rows(array: object, name: str, n: int | None, frames: object = None) -> Any:
    """A tensor with one row or `n`, if that is known."""
    return _checked(_as_values(array, name, frames), name, n)


def as_forcing(
    forcing: object, n: int | None, frames: object = None, name: str = "forcing"
) -> dict[str, Series]:
    """Each forcing with one row or `n`, if that is known. Nothing is read from a file."""
    found: dict[str, Series] = {}
    for key, array in by_keyword(forcing, name).items():
        shown = f"{name}[{key!r}]"
        check_same_order(array, frames, shown)
        series = LazyArray.of(shown, array) if is_on_disk(array) else _as_values(array, shown)
        if len(series.shape) < 2:
            raise ValueError(
                f"{shown} has shape {tuple(series.shape)}. It must be [n or 1, steps, ...]; add "
                "the first axis with [None] if all samples share it."
            )
        found[key] = _checked(series, shown, n)
    return found


def for_steps(forcing: Mapping[str, Series], steps: int, history: int = 0) -> dict[str, Series]:
    """The entries of the `steps` frames that follow the history, or an error.

    Give `history` where a forcing may also have entries for those frames, as trajectories have.
    """
    found = {}
    for name, series in forcing.items():
        if (length := series.shape[1]) not in (steps, history + steps):
            raise ValueError(
                f"forcing[{name!r}] has shape {tuple(series.shape)}. Its second axis must be "
                f"{steps}, an entry for each frame that is predicted"
                + (f", or {history + steps}, for each frame of a trajectory." if history else ".")
            )
        found[name] = cut(series, slice(None), slice(length - steps, None))
    return found


def cut(series: Series, samples: slice, steps: slice = slice(None)) -> Series:
    """A view of some samples and steps. What all samples share keeps its one row."""
    samples = samples if series.shape[0] > 1 else slice(None)
    if isinstance(series, Tensor):
        return series[samples, steps]
    return series.select(dict(zip(series.labels.dims, (samples, steps), strict=False)))


def by_step(forcing: Mapping[str, Series], samples: slice, rows: int) -> dict[str, Any]:
    """The forcing of a batch that holds those samples."""
    return {name: partial(_entries, series, samples, rows) for name, series in forcing.items()}


def entries(series: Series, samples: slice, steps: slice) -> Tensor:
    """The values of some samples and steps."""
    if isinstance(series, Tensor):
        return series[samples if len(series) > 1 else slice(None), steps]
    block = (samples if series.shape[0] > 1 else slice(None), steps)
    return as_raw_tensor(series.read(block), "forcing")


def state_of(state: Any, samples: Any, rows: int) -> Any:
    """The first state of those samples, with a row for each."""
    return map_leaves(lambda leaf: _expanded(leaf[samples] if len(leaf) > 1 else leaf, rows), state)


def _entries(series: Series, samples: slice, rows: int, step: int) -> Tensor:
    return _expanded(entries(series, samples, slice(step, step + 1))[:, 0], rows)


def by_keyword(arrays: Any, name: str) -> Mapping[str, Any]:
    """The option of that name, which must be a dict if it was given."""
    if arrays is None:
        return {}
    if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
        raise TypeError(
            f"{name} is a {type(arrays).__name__}. Pass a dict from the model's keyword "
            "names to arrays, such as {'force': force}."
        )
    return arrays


def _as_values(array: object, name: str, frames: object = None) -> Tensor:
    check_same_order(array, frames, name)
    if isinstance(array, Tensor) and array.is_complex():  # As a spectral model's state may be.
        return array.detach()
    convert = as_tensor if isinstance(array, np.ma.MaskedArray) else as_raw_tensor
    return convert(without_names(array), name)


def _checked(values: Any, name: str, n: int | None) -> Any:
    if not values.shape or (n is not None and values.shape[0] not in (1, n)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}. Its first axis must "
            f"be {n or 'n'}, one entry a sample, or 1 to share it; add that axis with [None]."
        )
    return values


def _expanded(values: Tensor, rows: int) -> Tensor:
    return values.expand(rows, *values.shape[1:])
