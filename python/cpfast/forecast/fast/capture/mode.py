"""Runs a model's own code, and defers each call that a rule knows until its value is needed."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpfast import torch_private
from cpfast.forecast.fast.capture import blocks, views  # noqa: F401 (They add their rules.)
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
from cpfast.forecast.model_state import attribute_set
from cpfast.forks import lock_of, locked
from cpfast.torch_private import Overload, OverloadPacket, is_plain_arithmetic, memory_of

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
_WRITERS = {
    "__setitem__", "__set__", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")),
}  # fmt: skip
_NOT_COVERED = (UnknownCallError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Deferred(Tensor):
    """Stands for the value of `node` in the model's code. It has a shape, and no memory."""

    __module__ = "torch"  # Libraries such as opt_einsum choose their back end by this.
    __torch_function__ = torch_private.no_torch_function
    node: Node
    capture: "Capture"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves the code that no mode sees, such as TorchScript."""
        given: list[Any] = []
        mapped(given.append, (args, kwargs))
        capture = next(value.capture for value in given if type(value) is Deferred)
        # Otherwise the mode would defer the kernels' own calls.
        with torch_private.without_torch_function():
            return capture.run_now(func, args, kwargs or {})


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
        self._handles: list[weakref.ref[Deferred]] = []
        self._inputs: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()

    def __call__(self, model: Function, /, *args: Any, **static: Any) -> Any:
        # The first step may have begun its only convolution unwatched, and then gets a second.
        if self._steps > (self.inverses == 1) and not self.lowering.enabled:
            return self._call(model, *args, **static)
        self._steps += 1
        self.inverses = 0
        self.lowering.start_step()
        with self:
            result = self._call(model, *args, **static)
        result = mapped(self._value, result)
        self._hand_over()
        # Between torch's transforms, the changes of layout would cost more than the chains save.
        self.lowering.enabled = self.lowering.lowered[Kind.CONVOLUTION] > 0
        self._report(self)
        return result

    def as_it_is(self, model: Function, x: Tensor, /, **static: Any) -> Any:
        """A step that is not captured. It leaves `x` fit for another attempt."""
        self.lowering.forget(lambda _: True)  # Its writes to the weights would not be seen.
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
        pending = args and type(args[0]) is Deferred and args[0].node.tensor is None
        if not self._deferring or (func in _QUESTIONS and (pending or type(args[0]) is Tensor)):
            return func(*args, **kwargs)
        if pending:
            if func in _PLACES:
                return _PLACES[func](args[0].node.device)
            off = func in _DROPOUTS and kwargs.get("training") is False and not self._dropout
            if off or _is_idle_cast(func, args[0].node, args[1:], kwargs):
                return args[0]
        if func in RULES and is_plain_arithmetic() and (node := self._node(func, args, kwargs)):
            self.lowering.enabled |= node.kind is Kind.CONVOLUTION
            if not _writes(func, kwargs):
                return self._handle(node, args)
            if self._overwrite(args[0], node):
                return None if func is Tensor.__setitem__ else args[0]
        return self.run_now(func, args, kwargs)

    def run_now(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Let torch make the call, after all the deferred ones that read what it writes."""
        args, kwargs = mapped(self._value, (args, kwargs))
        if _writes(func, kwargs):
            targets: list[Any] = []
            opaque = isinstance(func, (Overload, OverloadPacket))
            mapped(targets.append, (args, kwargs) if opaque else _target(args, kwargs))
            self._before_writing({memory_of(t) for t in targets if isinstance(t, Tensor)})
        return func(*args, **kwargs)

    def _node(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Node | None:
        args, kwargs = mapped(_pending, args), kwargs and mapped(_pending, kwargs)
        for handler in RULES[func]:
            try:
                node = handler(*args, **kwargs)
            except _NOT_COVERED:  # If the call itself is wrong, torch will say why.
                continue
            if node.call is None:
                node.call = Call(func, args, kwargs)
            return node
        return None

    def _handle(self, node: Node, args: Any) -> Tensor:
        if args and type(args[0]) is Deferred and args[0].node is node:
            return args[0]
        self._link(node)
        handle = torch_private.make_placeholder(
            Deferred, node.shape, dtype=node.dtype, device=node.device
        )
        torch_private.forbid_data_pointer(handle)
        handle.node, handle.capture = node, self
        self._handles.append(weakref.ref(handle))
        return handle

    def _link(self, node: Node) -> None:
        """Count the uses of the node's inputs, with one input node for each of torch's tensors."""
        given, node.inputs = node.inputs, []
        for source in given:
            if source.tensor is not None:
                source = self._inputs.setdefault((id(source.tensor), source.channel), source)
            node.inputs.append(source)
            node.depth = max(node.depth, source.depth + 1)
            source.origin.uses += node.kind is not Kind.VIEW
        if node.kind is Kind.TRANSFORM:
            node.source = node.inputs[0]
        # Only torch can compute a spectrum, so it may wait a little for its inverse transform.
        if node.depth > _DEEPEST + _DEEPEST_SPECTRUM * (node.channel is None):
            with lock_of(self):
                self.lowering.settle(node.origin)
            node.depth = 0

    def _overwrite(self, target: Any, node: Node) -> bool:
        """Let `target` stand for `node`, if nothing else could see it written in place."""
        if type(target) is not Deferred or (old := target.node).tensor is not None:
            return False
        base = old.base or old
        aliases = [alias for alias in self._alive() if (alias.node.base or alias.node) is base]
        if node.kind is Kind.HALFWAY:
            return self._rebase(aliases, node)
        if len(aliases) > 1 or base.tensor is not None or node.dtype != old.dtype:
            return False
        assert node.call is not None
        function, args, kwargs = node.call
        node.call = Call(_on_a_copy(function), args, kwargs)
        self._link(node)
        target.node = node
        return True

    def _rebase(self, aliases: list[Deferred], base: Node) -> bool:
        """Let a tensor and its views stand for `base` and the same views of that."""
        try:
            views = [same_view(alias.node, base) for alias in aliases]
        except UnknownCallError:
            return False
        self._link(base)
        for handle, view in zip(aliases, views, strict=True):
            handle.node = view
        return True

    @locked
    def _before_writing(self, memories: set[int]) -> None:
        def is_written(tensor: Tensor | None) -> bool:
            return tensor is not None and memory_of(tensor) in memories

        for handle in self._alive():
            read = (t for node in handle.node.ancestors() for t in (node.tensor, *node.weights))
            if handle.node.tensor is None and any(map(is_written, read)):
                self._value(handle)
        for key, node in list(self._inputs.items()):
            if is_written(node.tensor):
                del self._inputs[key]
        self.lowering.forget(is_written)

    def _value(self, argument: Any) -> Any:
        if type(argument) is not Deferred:
            return argument
        if argument.node.tensor is None:
            # The call was made without gradients or autocast, whatever holds now.
            with (
                lock_of(argument.capture),
                torch.no_grad(),
                torch_private.without_autocast(),
                torch_private.without_transforms(),
            ):
                return argument.capture.lowering.tensor(argument.node)
        return argument.node.tensor

    def _alive(self) -> list[Deferred]:
        alive = [(ref, handle) for ref in self._handles if (handle := ref()) is not None]
        self._handles = [ref for ref, _ in alive]
        return [handle for _, handle in alive]

    def _hand_over(self) -> None:
        """Turn what the model or a hook has kept of this step into ordinary tensors."""
        kept = self._alive()
        self._handles.clear()
        for handle in kept:
            value = self._value(handle)
            with suppress(RuntimeError):  # With a weak reference to it, it has to stay a stand-in.
                torch.utils.swap_tensors(handle, value.detach())


def _pending(argument: Any) -> Any:
    if type(argument) is not Deferred:
        return argument
    return argument.node if argument.node.tensor is None else argument.node.tensor


def _is_idle_cast(func: Function, node: Node, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether torch would return the very tensor that the call is made on."""
    if func is Tensor.to:
        given = (*args, *kwargs.values())
        return all(value is node.dtype or _is_device(value, node.device) for value in given)
    return func is Tensor.float and node.dtype is torch.float32 and not kwargs


def _is_device(value: object, device: torch.device) -> bool:
    return isinstance(value, str | torch.device) and str(value) == str(device)


def _writes(func: Function, kwargs: dict[str, Any]) -> bool:
    """Whether a call writes to a tensor, or gives out its memory."""
    return _always_writes(func) or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


@lru_cache(maxsize=1024)
def _always_writes(func: Function) -> bool:
    if isinstance(func, Overload):
        return torch_private.schema_of(func).is_mutable
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITERS or isinstance(func, OverloadPacket)


def _target(args: Any, kwargs: dict[str, Any]) -> Any:
    return kwargs["out"] if kwargs.get("out") is not None else args[:1] or kwargs


@lru_cache(maxsize=32)
def _on_a_copy(function: Function) -> Function:
    def call(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function(target := target.clone(), *args, **kwargs)
        return target

    return call
