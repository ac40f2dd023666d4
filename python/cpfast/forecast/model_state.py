"""Reading a model, copying it, and changing it for the length of a block."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast import neuraloperator
from cpfast.forecast.model_lock import holding
from cpfast.forecast.trees import leaves
from cpfast.torch_private import exported_inputs, is_compiled_layer, modules_of, tensors_of


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name. Unlike a `state_dict`, this holds only tensors."""
    return dict(chain(model.named_parameters(), model.named_buffers()))


def device_of(model: object) -> torch.device | None:
    """Where the model's first weight lies, if it has one."""
    return next((tensor.device for tensor in _weights_of(model)), None)


def dtype_of(model: object) -> torch.dtype | None:
    """The real float type of the model's first weight, if it has one."""
    floats = (t for t in _weights_of(model) if t.is_floating_point() or t.is_complex())
    return next((tensor.dtype.to_real() for tensor in floats), None)


def _weights_of(model: object) -> Iterator[Tensor]:
    modules = modules_of(model)
    yield from tensors_of(modules)
    frozen: list[Any] = [*filter(_is_frozen, modules)]
    for module in frozen:  # Its weights are constants of its graph.
        constants = (
            node.output().toIValue() for node in module.graph.findAllNodes("prim::Constant")
        )
        yield from (value for value in constants if isinstance(value, Tensor) and value.ndim)


def _is_frozen(module: nn.Module) -> bool:
    # Its script has no mode, though a parent's `train` may have left one in Python.
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted and ("training" in vars(module) or not hasattr(module, "training"))


def is_compiled(model: object) -> bool:
    """Whether `torch.compile` was applied to a module or to any part of it."""
    return any(map(is_compiled_layer, modules_of(model)))


def copy_to(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of `model` on `device`. Never a cast: that would drop imaginary parts."""
    # torch copies no result of a computation, such as the weight that the old `weight_norm` keeps.
    held = leaves([[*vars(module).values()] for module in modules_of(model)])
    made = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    duplicate = copy.deepcopy(model, made).to(device)
    if any(map(_is_frozen, modules_of(model))) and device_of(duplicate) not in (None, device):
        raise ValueError(
            f"the model is frozen on {device_of(model)}, so it cannot move to {device}. Freeze it "
            "there, or load it with torch.jit.load(path, map_location=device)."
        )
    neuraloperator.forget_grids(modules_of(duplicate), device)
    neuraloperator.move_processors(modules_of(duplicate), device)
    return duplicate


@contextmanager
def borrowed(
    models: Sequence[Callable[..., Any]], devices: Sequence[torch.device], adapt: object = None
) -> Iterator[list[Callable[..., Any]]]:
    """`models` in eval mode, for this thread alone. One that is not on its device is copied.

    The others are the caller's own, so the block must undo every change that it makes to them.
    """
    with holding(*models, adapt), ExitStack() as undo:
        placed = []
        for model, device in zip(models, devices, strict=True):
            if isinstance(model, nn.Module):
                model = model if device_of(model) in (None, device) else copy_to(model, device)
                undo.enter_context(evaluating(model))
                neuraloperator.forget_grids(modules_of(model), device)
            placed.append(model)
        yield placed


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give each submodule the mode that it had."""
    modules = [module for module in modules_of(model) if not _is_frozen(module)]
    modes = [module.training for module in modules]
    # A `train` of a module's own may do more than set flags, as merging adapters does.
    only_flags = all(map(_has_plain_modes, modules))
    try:
        if only_flags:
            _set_modes(modules, [False] * len(modules))
        else:
            model.eval()
        yield
    finally:
        if not only_flags:
            model.train(modes[0])
        _set_modes(modules, modes)


def _has_plain_modes(module: nn.Module) -> bool:
    kind, own = type(module), vars(module)
    inherited = kind.train is nn.Module.train and kind.eval is nn.Module.eval
    if "train" in own or "eval" in own:  # Those of an exported module only raise an error.
        return exported_inputs(module) is not None
    return inherited


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, training in zip(modules, modes, strict=True):
        if "training" in vars(module):  # Many times quicker than a module's `__setattr__`.
            vars(module)["training"] = training
        else:
            module.training = training


@contextmanager
def attribute_set(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value for the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
