"""Which of a model's inputs go by which name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch
from torch import nn

from cpfast.arrays.devices import is_from
from cpfast.forecast.conventions.exported import Exported
from cpfast.torch_private import uncompiled_module

_GEOMETRY = frozenset({"input_geom", "latent_queries", "output_queries"})
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters(function: object) -> list[str]:
    """The parameters of a function or module, in order, without `*args` and `**kwargs`."""
    return [entry.name for entry in _signature(function) if entry.kind not in _VARIADIC]


def required(function: object) -> list[str]:
    """Those of its parameters that have no default."""
    entries = (entry for entry in _signature(function) if entry.kind not in _VARIADIC)
    return [entry.name for entry in entries if entry.default is entry.empty]


def takes(function: object, name: str) -> bool:
    """Whether `function` has a use for the keyword. neuraloperator's models ignore `**kwargs`."""
    if name in parameters(function):
        return True
    source = getattr(_forward(function), "__module__", None) or ""
    return not source.startswith(("neuralop.", "torch.")) and any(
        entry.kind is inspect.Parameter.VAR_KEYWORD for entry in _signature(function)
    )


def leads_with(function: object, names: Collection[str]) -> bool:
    """Whether the first parameter is among `names`, so that `x` cannot come first."""
    return bool(names) and any(first in names for first in parameters(function)[:1])


def call(model: Callable[..., Any], x: object, /, **fields: object) -> Any:
    """Call `model`, with `x` as its first parameter that `fields` leaves free."""
    if not leads_with(model, fields):
        return model(x, **fields)
    free = [name for name in parameters(model) if name not in fields]
    return model(**{"x" if "x" in free or not free else free[0]: x}, **fields)


def output_and_state(result: object) -> tuple[Any, Any]:
    """The two results of a model that was given a state."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise TypeError(
            f"the model returned a {type(result).__name__}{size}. Given state=, it must return "
            "(output, state)."
        )
    return result[0], result[1]


def geometry(fields: Mapping[str, object]) -> frozenset[str]:
    """The names of the fields that a GINO takes once for a whole batch, if these are a GINO's."""
    return _GEOMETRY if fields.keys() >= _GEOMETRY else frozenset()


def _forward(function: Any) -> Any:
    if isinstance(function, Exported):
        return function.model.forward
    return uncompiled_module(function).forward if isinstance(function, nn.Module) else function


def _signature(function: object) -> list[inspect.Parameter]:
    forward, kind = _forward(function), inspect.Parameter.POSITIONAL_OR_KEYWORD
    if is_from("torch_geometric.nn", "Sequential", function):
        return [inspect.Parameter(name, kind) for name in cast(Any, function).signature.param_dict]
    if isinstance(forward, torch.ScriptMethod | torch.ScriptFunction):
        names = [argument.name for argument in cast(Any, forward).schema.arguments]
        return [inspect.Parameter(n, kind) for n in names if n != "self" and n.isidentifier()]
    try:
        return list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):  # Built-in functions have none.
        return []
