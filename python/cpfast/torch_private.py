"""Every private name of torch that cpfast uses, and what is done where a release lacks one.

Names are looked up when this module is imported. A missing one costs speed, and changes no result:

- Without `reads_modules`, a module is read through its public methods.
- Without `has_thread_modes`, seeded code borrows torch's global generators.
- With any name in `missing_for_fast_paths`, a model runs as it is.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_OWNERS = SimpleNamespace(torch=torch, module=nn.Module(), operator=torch.ops.aten.neg.out)
_missing_in_modules: list[str] = []
_missing_for_modes: list[str] = []
missing_for_fast_paths: list[str] = []


def _find(name: str, missing: list[str] = missing_for_fast_paths) -> Any:
    """The value of a dotted name. Without one it is None, and the name is added to `missing`."""
    try:
        return attrgetter(name)(_OWNERS)
    except AttributeError:
        missing.append(name)
        return None


# Modules

_find("module._modules", _missing_in_modules)
_find("module._parameters", _missing_in_modules)
_find("module._buffers", _missing_in_modules)
_find("module._forward_pre_hooks", _missing_in_modules)
_find("module._forward_hooks", _missing_in_modules)
_find("module._compiled_call_impl", _missing_in_modules)
reads_modules = not _missing_in_modules
missing_for_fast_paths += _missing_in_modules


# The bases of all of torch's convolutions and dropouts, from which users derive layers too.
CONVOLUTIONS: Any = _find("torch.nn.modules.conv._ConvNd") or nn.Conv1d.__base__
DROPOUTS: Any = _find("torch.nn.modules.dropout._DropoutNd") or nn.Dropout.__base__


def writes_to(tensor: Tensor) -> int:
    """How often torch has written to a tensor, or 0 where it keeps no count."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def exported_inputs(module: nn.Module) -> tuple[Any, dict[str, Any]] | None:
    """The `args` and `kwargs` that a module of `torch.export` takes, with None for each tensor."""
    layout = getattr(module, "_in_spec", None) if isinstance(module, torch.fx.GraphModule) else None
    return None if layout is None else layout.unflatten([None] * layout.num_leaves)


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The module's own layers by name."""
    return module._modules if reads_modules else dict(module.named_children())


def modules_of(*models: object) -> list[nn.Module]:
    """What `modules()` yields for those of `models` that are modules, each once, but quicker."""
    modules: dict[int, nn.Module] = {}
    waiting: list[Any] = [model for model in reversed(models) if isinstance(model, nn.Module)]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in modules:
            modules[id(module)] = module
            if children := module._modules if reads_modules else children_of(module):
                waiting += [*children.values()][::-1]
    return list(modules.values())


def tensors_of(modules: Sequence[nn.Module]) -> Iterator[Tensor]:
    """The parameters of `modules`, and then their buffers."""
    tables: list[Mapping[str, Tensor | None]]
    if reads_modules:
        tables = [module._parameters for module in modules]
        tables += [module._buffers for module in modules]
    else:
        tables = [dict(module.named_parameters(recurse=False)) for module in modules]
        tables += [dict(module.named_buffers(recurse=False)) for module in modules]
    return (tensor for table in tables for tensor in table.values() if tensor is not None)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks before and after the module's forward pass, as far as they can be seen."""
    if not reads_modules:
        return []
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


# torch.compile. Its marks cannot be looked up without its slow import. Unmarked code counts as
# plain code of the user's.


def uncompiled_module(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` made this one from, or else this one."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in children_of(module) else module


def is_compiled_layer(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to this very module."""
    if not reads_modules:
        return "_orig_mod" in children_of(module)
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_compiled_function(function: object) -> bool:
    """Whether `function` came from `torch.compile`."""
    marks = vars(function) if type(function) is FunctionType else {}
    # `torch.compiler.disable`, which activation checkpointing uses, leaves the first mark too.
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def uncompiled_function(function: Any) -> Any:
    """The function that `torch.compile` made this one from, or else this one."""
    return function._torchdynamo_orig_callable if is_compiled_function(function) else function


def uncompiled_attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """The names and values of the attributes with which a compiled module would run eagerly."""
    if reads_modules and module._compiled_call_impl is not None:
        yield "_compiled_call_impl", None
    if (source := uncompiled_module(module)) is not module:
        yield "forward", source.__call__
    elif is_compiled_function(forward := vars(module).get("forward")):
        yield "forward", uncompiled_function(forward)


# Dispatch modes

_Mode: Any = _find("torch.utils._python_dispatch.TorchDispatchMode", _missing_for_modes) or object
_push_mode = _find("torch.utils._python_dispatch._push_mode", _missing_for_modes)
_pop_mode = _find("torch.utils._python_dispatch._pop_mode", _missing_for_modes)
_find("operator._schema", _missing_for_modes)
has_thread_modes = reads_modules and not _missing_for_modes
schema_of = attrgetter("_schema")


class ThreadMode(_Mode):  # type: ignore[misc]
    """A dispatch mode that no other thread can notice. Using it needs `has_thread_modes`."""

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Watch this thread's operators within the block."""
        _push_mode(self)  # `with self` would also set flags that all threads share.
        try:
            yield
        finally:
            _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Compiled code never runs under this mode, and importing dynamo is slow.


# The fast paths. Only `base_of` may be used where any of these names is missing.

REPLICATE = "_replicate_for_data_parallel"
"""The method with which DataParallel copies a module."""
no_torch_function = _find("torch._C._disabled_torch_function_impl")
without_torch_function = _find("torch._C.DisableTorchFunction")
without_autocast = _find("torch._C._DisableAutocast")
without_transforms = _find("torch._C._DisableFuncTorch")
is_under_transform = _find("torch._C._are_functorch_transforms_active")
make_placeholder = _find("torch.Tensor._make_wrapper_subclass")
forbid_data_pointer = _find("torch._C._set_throw_on_mutable_data_ptr")
_is_autocast_on = _find("torch._C._is_any_autocast_enabled")
_find("torch.autograd.forward_ad._current_level")
_find("torch.nn.modules.module._global_forward_pre_hooks")
_find("torch.nn.modules.module._global_forward_hooks")
_find("operator._schema")
_find(f"module.{REPLICATE}")
base_of: Callable[[Tensor], Tensor | None] = (
    attrgetter("_base") if _find("torch.Tensor._base") else lambda tensor: None
)
"""The tensor that this one is known to be a view of."""


def is_plain_arithmetic() -> bool:
    """Whether torch would now only compute values, with no gradients, autocast or transform."""
    return not (
        torch.is_grad_enabled()
        or _is_autocast_on()
        or is_under_transform()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    source = nn.modules.module
    return bool(source._global_forward_hooks or source._global_forward_pre_hooks)


def with_layers(model: M, /, **layers: nn.Module) -> M:
    """A shallow copy of `model` in which the named submodules are replaced."""
    twin = copy.copy(model)
    twin._modules = {**model._modules, **layers}
    return twin


# CUDA. A build without it lacks some of these, so they are looked up as they are used. The public
# routes take longer than a small kernel.


def enter_device(index: int) -> int:
    """Make a GPU the current one, and return the number of the one before."""
    try:
        return torch.cuda._exchange_device(index)
    except AttributeError:
        before = torch.cuda.current_device()
        torch.cuda.set_device(index)
        return before


def restore_device(index: int) -> None:
    """Go back to the GPU that `enter_device` returned."""
    try:
        torch.cuda._maybe_exchange_device(index)
    except AttributeError:
        torch.cuda.set_device(index)


def current_stream(device: torch.device) -> int:
    """The handle of a GPU's current stream, or 0 for any other device."""
    try:
        return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0
    except AttributeError:
        return torch.cuda.current_stream(device).cuda_stream
