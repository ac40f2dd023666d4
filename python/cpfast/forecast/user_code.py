"""The modules and functions that a model may call, as far as its attributes and names show."""

import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpfast import torch_private
from cpfast.torch_private import children_of, hooks_of

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DATA = frozenset({
    type(None), bool, int, float, complex, str, bytes, range, slice, *weakref.ProxyTypes,
    Tensor, nn.Parameter, torch.Size, torch.dtype, torch.device, np.ndarray,
})  # fmt: skip
# What these hold outside their `__dict__`.
_FIELDS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    partial: ("func", "args", "keywords"),
}
_STOCK = ("torch.nn.", "neuralop.", "tltorch.", "cpfast.", "builtins.", "typing.", "abc.")
_MOST_OBJECTS = 50_000  # A model may hold a whole data set.


def is_stock(code: type | FunctionType) -> bool:
    """Whether a function, or a class with its bases, is from torch.nn, neuraloperator or cpfast."""
    parts = code.__mro__ if isinstance(code, type) else [code]
    return all(f"{part.__module__}.".startswith(_STOCK) for part in parts)


def reached_from(*roots: object) -> list[object]:
    """`roots`, and what their layers, hooks, attributes, classes, closures and globals hold."""
    found: dict[int, object] = {}
    waiting = list(roots)
    for value in waiting:  # It grows, so the nearest values come first.
        if type(value) not in _DATA and id(value) not in found and len(found) < _MOST_OBJECTS:
            found[id(value)] = value
            waiting += _held_by(value)
    return list(found.values())


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that `code`, and the functions within it, name."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def has_own_code(reached: Iterable[Any]) -> bool:
    """Whether any of what `reached_from` gave is code that is not stock."""
    return not torch_private.reads_modules or any(
        issubclass(type(code), type | FunctionType) and not is_stock(code) for code in reached
    )


def own_names(reached: Iterable[object]) -> set[str]:
    """The globals and attributes that any function among them names, unless it is stock."""
    functions = [code for code in reached if type(code) is FunctionType and not is_stock(code)]
    return set().union(*(names_in(function.__code__) for function in functions))


def _held_by(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        attributes = map(vars(value).get, vars(value).keys() - _MODULE_ATTRIBUTES)
        return [kind, *hooks_of(value), *attributes, *children_of(value).values()]
    if issubclass(kind, list | tuple | set | dict):
        return list(dict.values(value) if issubclass(kind, dict) else value)
    if issubclass(kind, type):
        bases = [base for base in value.__mro__ if not is_library(base.__module__)]
        members = [pair for base in bases for pair in [*vars(base).items()]]
        return [member for name, member in members if name != "__init__"]
    if issubclass(kind, ModuleType | Tensor | np.generic):
        return []
    held: list[object] = _globals_of(value) if kind is FunctionType else [kind]
    with suppress(AttributeError, ValueError):  # There may be no `__dict__`, or an empty cell.
        held += [getattr(value, name) for name in _FIELDS.get(kind, ())]
        held += object.__getattribute__(value, "__dict__").values()
    return held


def _globals_of(function: FunctionType) -> list[object]:
    if is_library(function.__globals__.get("__name__")):
        return []
    names = names_in(function.__code__)
    found = list(map(function.__globals__.get, names))
    for source in found:  # It grows, to follow `package.settings.model`.
        if type(source) is ModuleType and not is_library(source.__name__):
            named = map(vars(source).get, names)
            found += [value for value in named if all(value is not old for old in found)]
    return found


@lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Whether `module` is installed code, whose globals do not hold a user's model."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package in ("cpfast", "torch", "neuralop"):
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and ("site-packages" in path or "dist-packages" in path)
