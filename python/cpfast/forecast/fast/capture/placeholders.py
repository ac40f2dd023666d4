"""The tensors that a model gets for deferred calls, and how they come to hold real values."""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cpfast import torch_private
from cpfast.forecast.fast.capture.graph import Function, Node, mapped
from cpfast.forecast.fast.capture.lowering import Lowering
from cpfast.forks import lock_of

# torch refuses these methods to a tensor that has a dispatch of its own, or changes their result.
_FORWARDED = ("as_subclass", "data_ptr", "detach", "numpy", "tolist")
_OWN_ATTRIBUTES = ("__torch_dispatch__", "_deferred", *_FORWARDED)


class Deferred:
    """What a placeholder stands for. `held` is a node, and once it is needed, the node's value."""

    held: Any

    def __init__(self, node: Node, lowering: Lowering) -> None:
        self._lowering = lowering
        self._lent: object = None
        self.stand_for(node)

    def stand_for(self, node: Node) -> None:
        """Become an alias of the node's memory. All of the earlier aliases must move with it."""
        self.held = node
        (node.base or node).holders.append(weakref.ref(self))

    def aliases(self) -> list["Deferred"]:
        """All that the model still holds of this one's memory, itself included."""
        base = self.held.base or self.held
        return [alias for holder in base.holders if (alias := holder())]

    def value(self) -> Tensor:
        if type(self.held) is Node:
            # The call was made without gradients or autocast, whatever holds at this point.
            with (
                lock_of(self._lowering),
                torch.no_grad(),
                torch_private.without_autocast(),
                torch_private.without_transforms(),
            ):
                if type(self.held) is Node:  # Another thread may have been first.
                    self._leave_graph()
        return self.held

    def _leave_graph(self) -> None:
        """Give all aliases their values at once, in memory that no deferred call reads."""
        base = self.held.base or self.held
        whole = self._lowering.tensor(base)
        values = {base: whole.clone() if base.uses else whole}
        for alias in self.aliases():
            alias.held = _viewed(values, alias.held)

    def lend(self, placeholder: Tensor) -> None:
        """Point the placeholder at its value, for native code that goes on to read its memory."""
        value = self.held
        if (place := (value.data_ptr(), value.shape, value.stride())) != self._lent:
            self._lent = place
            placeholder.data = value

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.without_torch_function():
            value = self.value()
        return getattr(value, method)(*args, **kwargs)


class _Hollow(Tensor):
    """torch gives a dispatch only to a subclass, so each placeholder starts as one of these."""

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves the code that no mode sees, such as TorchScript, extensions and other threads."""
        with torch_private.without_torch_function():  # Or the kernels' own calls would be deferred.
            result = run_on_values(func, args, kwargs or {})
            # `nn.Parameter(x)` detaches `x` in C++, and cannot change the class of what we return.
            return nn.Parameter(result, False) if func is torch.ops.aten.detach.default else result


def placeholder(node: Node, lowering: Lowering) -> Tensor:
    """A plain `Tensor` with the node's shape and type, which computes it for any other question.

    Native code asks for a tensor's device or strides before it reads the memory. Code that does
    not ask gets an error, and never a wrong value.
    """
    tensor = torch_private.make_placeholder(
        _Hollow,
        node.shape,
        dtype=node.dtype,
        device=node.device,
        dispatch_sizes_strides_policy="strides",
        dispatch_device=True,
    )
    torch_private.forbid_data_pointer(tensor)
    tensor.__class__ = Tensor
    deferred, attributes = Deferred(node, lowering), vars(tensor)
    attributes.update(_deferred=deferred, __torch_dispatch__=_Hollow.__torch_dispatch__)
    for method in _FORWARDED:
        attributes[method] = partial(deferred.call, method)
    return tensor


def deferred_of(argument: object) -> Deferred | None:
    """What `argument` stands for, if it is a placeholder."""
    return getattr(argument, "_deferred", None) if type(argument) is Tensor else None


def held_by(argument: Any) -> Any:
    """A placeholder's node or value. Anything else is returned as it is."""
    deferred = type(argument) is Tensor and getattr(argument, "_deferred", None)
    return deferred.held if deferred else argument


def value_of(argument: Any) -> Any:
    """A placeholder's value. Anything else is returned as it is."""
    return deferred.value() if (deferred := deferred_of(argument)) else argument


def run_on_values(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let torch make a call, with each placeholder replaced by its value."""
    met: list[tuple[Deferred, Tensor]] = []

    def value(argument: Any) -> Any:
        if (deferred := deferred_of(argument)) is None:
            return argument
        met.append((deferred, argument))
        return deferred.value()

    result = function(*mapped(value, args), **mapped(value, kwargs))
    for deferred, tensor in met:  # Afterwards, since the call may have changed their shapes.
        with torch_private.without_torch_function():
            deferred.lend(tensor)
    return result


def make_ordinary(tensor: Tensor) -> None:
    """Turn a placeholder that the model has kept into its value."""
    value = value_of(tensor).detach()
    vars(value).update({k: v for k, v in vars(tensor).items() if k not in _OWN_ATTRIBUTES})
    with suppress(RuntimeError):  # With a weak reference to it, it goes on standing for the value.
        torch.utils.swap_tensors(tensor, value)


def _viewed(values: dict[Node, Tensor], view: Node) -> Tensor:
    if view not in values:
        values[view] = view.by_torch(partial(_viewed, values))
    return values[view]
