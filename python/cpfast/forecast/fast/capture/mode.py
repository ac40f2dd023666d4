"""Runs a model's own code, and defers each call that a rule knows until its value is needed."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpfast.forecast.fast.capture import blocks, views  # noqa: F401 (They add their rules.)
from cpfast.forecast.fast.capture.copies import Copies
from cpfast.forecast.fast.capture.fourier import FORWARD, INVERSE
from cpfast.forecast.fast.capture.graph import (
    RULES,
    Call,
    Function,
    Kind,
    Node,
    UnknownCallError,
    getter,
    mapped,
)
from cpfast.forecast.fast.capture.halfway import same_view
from cpfast.forecast.fast.capture.lowering import Lowering
from cpfast.forecast.fast.capture.placeholders import (
    Deferred,
    deferred_of,
    held_by,
    make_ordinary,
    placeholder,
    run_on_values,
    value_of,
)
from cpfast.forecast.model_state import attribute_set
from cpfast.forks import lock_of
from cpfast.torch_private import is_plain_arithmetic

# Computing a node recurses through those before it.
_DEEPEST, _DEEPEST_SPECTRUM = 100, 40
_QUESTIONS = {
    Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_complex, torch.is_complex,
    Tensor.is_floating_point, torch.is_floating_point,
    *map(getter, ("shape", "ndim", "dtype", "requires_grad")),
}  # fmt: skip
_PLACES: dict[Function, Callable[[torch.device], object]] = {
    getter("device"): lambda device: device,
    getter("is_cuda"): lambda device: device.type == "cuda",
}
_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_NOT_COVERED = (UnknownCallError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Capture(TorchFunctionMode):
    """Calls a model as `adapt` does. A mode belongs to one thread, and the model is not changed.

    Nothing is deferred before the first Fourier transform, unless one is `expected`. With
    `dropout`, another mode may switch on the dropout that the model calls as switched off.
    The model may hand its placeholders to other threads, which then take turns to compute them.
    """

    def __init__(
        self,
        adapt: Function | None,
        lowering: Lowering,
        report: Callable[["Capture"], None],
        *,
        expected: bool,
        dropout: bool,
    ) -> None:
        super().__init__()
        self.lowering = lowering
        self.inverses = 0
        """The inverse Fourier transforms of the latest step, whoever made them."""
        self._adapt, self._report, self._deferring = adapt, report, expected
        self._steps, self._dropout = 0, dropout
        self._copies = Copies()
        self._placeholders: list[weakref.ref[Tensor]] = []

    def __call__(self, model: Function, /, *args: Any, **static: Any) -> Any:
        # The first step may have begun its only convolution unwatched, and then gets a second.
        if self._steps > (self.inverses == 1) and not self.lowering.enabled:
            return self._call(model, *args, **static)
        self._steps += 1
        self.inverses = 0
        self._copies.start_step()
        self.lowering.start_step()
        with self:
            result = self._call(model, *args, **static)
        result = mapped(value_of, result)
        self._hand_over()
        # Between torch's transforms, the changes of layout would cost more than the chains save.
        self.lowering.enabled = self.lowering.lowered[Kind.CONVOLUTION] > 0
        self._report(self)
        return result

    def as_it_is(self, model: Function, x: Tensor, /, **static: Any) -> Any:
        """A step that is not captured. It leaves `x` fit for another attempt."""
        return self._call(model, x.clone(), **static)

    def compared(self, model: Function, x: Tensor, /, **static: Any) -> tuple[Any, float]:
        """A captured step, and the most by which torch differs on a piece that the kernels made."""
        differences: list[float] = []
        with attribute_set(self.lowering, "differences", differences):
            return self(model, x, **static), max(differences, default=0.0)

    def _call(self, model: Function, /, *args: Any, **static: Any) -> Any:
        if self._adapt is None:
            return model(*args, **static)
        return self._adapt(model, *args, **static)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        self._deferring |= func in FORWARD
        self.inverses += func in INVERSE
        if not self._deferring:
            return func(*args, **kwargs)
        first: Any = held_by(args[0]) if args else None
        pending = type(first) is Node
        if func in _QUESTIONS and args:
            return func(args[0] if pending else first, *args[1:], **kwargs)
        if pending:
            if func in _PLACES:
                return _PLACES[func](first.device)
            off = func in _DROPOUTS and kwargs.get("training") is False and not self._dropout
            if off or _is_idle_cast(func, first, args[1:], kwargs):
                return args[0]
        if func in RULES and kwargs.get("out") is None and is_plain_arithmetic():
            in_place = _is_in_place(func) or kwargs.get("inplace")
            if (pending or not in_place) and (node := self._node(func, args, kwargs)):
                self.lowering.enabled |= node.kind is Kind.CONVOLUTION
                if not in_place:
                    return args[0] if node is first else self._placeholder(node)
                if (target := deferred_of(args[0])) and self._overwrite(target, node):
                    return None if func is Tensor.__setitem__ else args[0]
        return run_on_values(func, args, kwargs)

    def _node(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Node | None:
        """The call as a node that reads nothing of the model's, if a rule covers it."""
        args, kwargs = mapped(held_by, args), kwargs and mapped(held_by, kwargs)
        for handler in RULES[func]:
            try:
                node = handler(*args, **kwargs)
            except _NOT_COVERED:  # If the call itself is wrong, torch will say why.
                continue
            if node.call is None:
                node.call = Call(func, args, kwargs)
            if node.weights or Kind.INPUT in [source.kind for source in node.inputs]:
                self._copies.put_into(node)
            return node
        return None

    def _placeholder(self, node: Node) -> Tensor:
        self._link(node)
        tensor = placeholder(node, self.lowering)
        self._placeholders.append(weakref.ref(tensor))
        return tensor

    def _link(self, node: Node) -> None:
        """Count the uses of the node's inputs, and compute it if it waits for too many calls."""
        for source in node.inputs:
            node.depth = max(node.depth, source.depth + 1)
            source.origin.uses += node.kind is not Kind.VIEW
        # Only torch can compute a spectrum, so it may wait a little for its inverse transform.
        if node.depth > _DEEPEST + _DEEPEST_SPECTRUM * (node.channel is None):
            with lock_of(self.lowering):
                self.lowering.settle(node.origin)
            node.depth = 0

    def _overwrite(self, target: Deferred, node: Node) -> bool:
        """Let `target` stand for `node`, if nothing else could see it written in place."""
        aliases = target.aliases()
        if node.kind is Kind.HALFWAY:  # Its views become the same views of the new spectrum.
            try:
                nodes = [same_view(alias.held, node) for alias in aliases]
            except UnknownCallError:
                return False
        elif len(aliases) > 1 or node.dtype != target.held.dtype:
            return False
        else:
            assert node.call is not None
            nodes, node.call = [node], node.call._replace(function=_on_a_copy(node.call.function))
        self._link(node)
        for alias, new in zip(aliases, nodes, strict=True):
            alias.stand_for(new)
        return True

    def _hand_over(self) -> None:
        """Turn what the model or a hook has kept of this step into ordinary tensors."""
        kept = [tensor for ref in self._placeholders if (tensor := ref()) is not None]
        self._placeholders.clear()
        for tensor in kept:
            make_ordinary(tensor)


def _is_idle_cast(func: Function, node: Node, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch would return the very tensor that the call is made on."""
    if func is Tensor.to:
        given = (*args, *kwargs.values())
        return all(value is node.dtype or _is_device(value, node.device) for value in given)
    return func is Tensor.float and node.dtype is torch.float32 and not kwargs


def _is_device(value: object, device: torch.device) -> bool:
    return isinstance(value, str | torch.device) and str(value) == str(device)


@lru_cache(maxsize=1024)
def _is_in_place(func: Function) -> bool:
    name = func.__name__
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


@lru_cache(maxsize=32)
def _on_a_copy(function: Function) -> Function:
    def call(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function(target := target.clone(), *args, **kwargs)
        return target

    return call
