"""Half precision begins and ends at the network: 288.25 is 288 in bfloat16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast.model_state import dtype_of
from cpfast.forecast.trees import leaves, map_among
from cpfast.torch_private import uncompiled_module

HALF = (torch.float16, torch.bfloat16)


class Shell(nn.Module):
    """A module of cpfast's around a user's `model`. It works in float32 or more, and casts."""

    model: Any
    feedback: tuple[int, ...] | None = None
    """The channels of its output that it takes as input, if not all."""


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_shell(model: object) -> bool:
    return isinstance(model, nn.Module) and isinstance(uncompiled_module(model), Shell)


def widened(tree: Any) -> Any:
    """With float32 in place of half precision."""
    return _cast(tree, HALF, torch.float32)


def narrowed_for(network: object, tree: Any) -> Any:
    """With the network's type in place of float32, if that is half precision."""
    if not isinstance(network, nn.Module) or is_shell(network):
        return tree
    dtype = dtype_of(network)
    return _cast(tree, (torch.float32,), dtype) if dtype and dtype in HALF else tree


@contextmanager
def taking_float32(model: nn.Module) -> Iterator[None]:
    """Let code around a half-precision model give it, or its own layers, float32."""
    with ExitStack() as undo:
        for module in (model, *model.children()):
            undo.enter_context(module.register_forward_pre_hook(_narrow, with_kwargs=True))
        undo.enter_context(model.register_forward_hook(lambda _, __, output: widened(output)))
        yield


def _narrow(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return narrowed_for(module, (args, kwargs))


def _cast(tree: Any, among: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    # A tree that needs no cast keeps its own classes.
    if not any(isinstance(leaf, Tensor) and leaf.dtype in among for leaf in leaves(tree)):
        return tree
    return map_among(Tensor, lambda leaf: leaf.to(dtype) if leaf.dtype in among else leaf, tree)
