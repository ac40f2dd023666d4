"""What a model keeps between its calls, saved so that it can be put back."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import is_, setitem
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cpfast.forecast.conventions.foreign import Foreign
from cpfast.forecast.user_code import has_own_code, is_library, own_names, reached_from
from cpfast.torch_private import writes_to

# Copying a model's weights for each call would slow the many that never change them. So beyond the
# first of these sizes, they are copied only if its code names a way to write to them.
_FEW_BYTES, _MOST_BYTES = 2**21, 2**29
_WRITING_NAMES = {"data", "numpy", "step", "load_state_dict"}
_MOST_PARTS = 50_000  # A model may hold a whole data set.
_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_ABSENT = object()


class Change(NamedTuple):
    """Something that a model has changed, and what puts it back. That may be called again."""

    was: object
    undo: Callable[[], object]


class HiddenState:
    """The attributes of some models and of their layers, down to the values in their tensors.

    It follows containers, optimisers and objects of the user's own classes. A generator of random
    numbers is no part of it, and neither are the variables of closures and modules.
    """

    def __init__(self, models: Sequence[object], reached: Sequence[object]) -> None:
        self.replaced: list[object] = []
        """What the latest `restore` put back."""
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._rows: list[tuple[Any, list[Any]]] = []
        self._scripted: list[tuple[nn.Module, str, object]] = []
        arrays = self._walk([*models, *(part for part in reached if _is_a(part, nn.Module))])
        self.arrays = [array for array in arrays if not isinstance(array, nn.Parameter)]
        """The tensors and NumPy arrays, but for the weights."""
        self._saved: list[_SavedTensor | _SavedArray] = []
        size = 0
        for array in sorted(self.arrays, key=lambda array: array.nbytes):
            size += array.nbytes
            self._save(array, size <= _MOST_BYTES)
        weights = [array for array in arrays if isinstance(array, nn.Parameter)]
        size = sum(weight.nbytes for weight in weights)
        copied = size <= _FEW_BYTES or (size <= _MOST_BYTES and _may_write(reached))
        for weight in weights:
            self._save(weight, copied)

    @classmethod
    def of(cls, *models: object) -> "HiddenState | None":
        """None for stock layers, which keep nothing in eval mode."""
        reached = reached_from(*models)
        return cls(models, reached) if has_own_code(reached) else None

    def restore(self) -> None:
        """Put everything back as it was."""
        changes = [*self.changes()]
        self.replaced = [change.was for change in changes]
        for change in changes:
            change.undo()

    def changes(self) -> Iterator[Change]:
        """How the models differ from what was saved."""
        for table, saved in self._tables:
            if len(table) != len(saved) or not all(map(is_, table.values(), saved.values())):
                for key in [*saved, *(table.keys() - saved.keys())]:
                    if (was := saved.get(key, _ABSENT)) is _ABSENT:
                        yield Change(None, partial(table.pop, key, None))
                    elif table.get(key, _ABSENT) is not was:
                        yield Change(was, partial(setitem, table, key, was))
        for row, items in self._rows:
            if len(row) != len(items) or not all(map(is_, row, items)):
                yield Change(items, partial(_refill, row, items))
        for module, name, value in self._scripted:
            yield Change(value, partial(setattr, module, name, value))
        for array in self._saved:
            if array.has_changed():
                yield Change(array.live, array.undo)

    def _save(self, array: Any, copied: bool) -> None:
        if isinstance(array, Tensor):
            self._saved.append(_SavedTensor(array, copied))
        elif copied:
            self._saved.append(_SavedArray(array))

    def _walk(self, waiting: list[Any]) -> list[Any]:
        """Save each container and each object's attributes, and return the arrays in them."""
        seen, arrays = set(), []
        for part in waiting:  # It grows, so the nearest parts come first.
            if type(part) in _CONSTANTS or id(part) in seen:
                continue
            seen.add(id(part))
            if _is_a(part, Tensor | np.ndarray):
                arrays += [part] if _has_plain_memory(part) else []
            elif len(seen) < _MOST_PARTS:
                waiting += self._save_parts(part)
        return arrays

    def _save_parts(self, part: Any) -> Sequence[object]:
        if _is_a(part, dict):
            self._tables.append((part, dict(part)))
            return [*part.values()]
        if _is_a(part, list | deque | set):
            self._rows.append((part, [*part]))
            return [*part]
        if _is_a(part, tuple):
            return part
        if _is_a(part, MethodType):
            return [part.__self__]
        if type(part) is Foreign:
            return [part.__wrapped__]
        if _is_a(part, partial):
            return [part.func, part.args, part.keywords]
        if not _may_hold_state(part):
            return []
        self._tables.append((vars(part), dict(vars(part))))
        held = [value for name, value in vars(part).items() if name not in _HOOK_TABLES]
        return held + self._save_scripted(part) if _is_a(part, torch.jit.ScriptModule) else held

    def _save_scripted(self, module: Any) -> list[object]:
        """TorchScript keeps attributes where `vars` does not show them, but its code names them."""
        held: list[object] = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        graph: Any = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
        for kind in ("prim::GetAttr", "prim::SetAttr") if graph else ():
            for name in {node.s("name") for node in graph.findAllNodes(kind)}:
                for layer in (layer for layer in module.modules() if hasattr(layer, name)):
                    held.append(value := getattr(layer, name))
                    if kind == "prim::SetAttr":
                        self._scripted.append((layer, name, value))
        return held


class _SavedTensor:
    def __init__(self, live: Tensor, copied: bool) -> None:
        self.live, self._memory = live, live.detach()
        self._values = self._memory.clone() if copied else None
        self._version, self._is_leaf = writes_to(self.live), live.is_leaf
        self._grad = live.grad if live.is_leaf else None

    def has_changed(self) -> bool:
        live, values = self.live, self._values
        if live.data_ptr() != self._memory.data_ptr() or live.shape != self._memory.shape:
            return True
        if self._is_leaf and (not live.is_leaf or live.grad is not self._grad):
            return True
        if values is None:
            return writes_to(self.live) != self._version
        # A write through `.data` or by a fused optimiser is not counted, so values are compared.
        return not (live.equal(values) or torch.allclose(live, values, 0, 0, equal_nan=True))

    def undo(self) -> None:
        if self._is_leaf and not self.live.is_leaf:  # Training has put it into a graph.
            self.live.detach_()
        if self._values is not None:
            with torch.inference_mode(self._memory.is_inference()):
                self._memory.copy_(self._values)
        elif writes_to(self.live) != self._version:
            raise ValueError(
                f"the model wrote to its tensor of shape {tuple(self.live.shape)}, which is too "
                "large for a copy to have been kept. So it has changed, and later rollouts would "
                "not start as the first did. Pass what changes as state=."
            )
        self.live.data = self._memory
        if self._is_leaf:
            self.live.grad = self._grad


class _SavedArray:
    def __init__(self, live: Any) -> None:
        self.live, self._values = live, live.copy()

    def has_changed(self) -> bool:
        return not np.array_equal(self.live, self._values, equal_nan=self.live.dtype.kind in "fc")

    def undo(self) -> None:
        self.live[...] = self._values


def _is_a(value: object, kind: Any) -> bool:
    return issubclass(type(value), kind)  # `isinstance` would ask a proxy for its class.


def _has_plain_memory(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.flags.writeable and array.dtype.kind in "biufc"
    plain = type(array) in (Tensor, nn.Parameter) and array.layout == torch.strided
    return plain and not (array.is_meta or array.is_quantized or array.is_nested)


def _may_hold_state(part: Any) -> bool:
    source = type(part).__module__ or ""
    if _is_a(part, nn.Module):
        # A lazy layer makes its weights in its first call, and neuraloperator's keep only caches.
        lazy = _is_a(part, nn.modules.lazy.LazyModuleMixin) and part.has_uninitialized_params()
        return not lazy and source not in ("neuralop.layers.embeddings", "neuralop.layers.padding")
    own = (
        source.startswith("torch.optim.") or type(part) is SimpleNamespace or not is_library(source)
    )
    return own and not _is_a(part, type) and type(getattr(part, "__dict__", None)) is dict


def _may_write(reached: Sequence[object]) -> bool:
    names = own_names(reached)
    in_place = (name.endswith("_") and not name.endswith("__") for name in names)
    return not _WRITING_NAMES.isdisjoint(names) or any(in_place)


def _refill(row: Any, items: list[Any]) -> None:
    row.clear()
    (row.update if isinstance(row, set) else row.extend)(items)
