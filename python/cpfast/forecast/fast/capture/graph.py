"""The graph of deferred calls, and the table of the rules that add to it."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
_CONTAINERS = {tuple, list, dict}


class UnknownCallError(Exception):
    """A rule does not cover these arguments, so torch makes the call."""


def require(condition: object) -> None:
    if not condition:
        raise UnknownCallError


class Kind(IntEnum):
    # A field has its rows first, one axis of channels, and its points along the other axes.
    INPUT = auto()
    VIEW = auto()
    CROP = auto()
    PAD = auto()
    LINEAR = auto()
    SCALE = auto()
    SHIFT = auto()
    ACTIVATION = auto()
    NORM = auto()
    DROPOUT = auto()
    SUM = auto()
    CONVOLUTION = auto()
    BY_TORCH = auto()
    # A spectrum is a linear function of one field's Fourier transform.
    ZEROS = auto()
    TRANSFORM = auto()
    REARRANGED = auto()
    PRODUCT = auto()
    # A spectrum on its way through an inverse transform in two parts, and a view to write through.
    HALFWAY = auto()
    SLICE = auto()


class Call(NamedTuple):
    function: Function
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Node:
    """A value that may not have been computed yet.

    `kind`, `meaning` and `weights` say what it is, for the kernels. `call` is how torch makes it.
    """

    dtype: torch.dtype = torch.float32
    device: torch.device
    channel: int | None = None
    """The axis of a field's channels."""
    roles: tuple[Any, ...] = ()
    """What each axis of a spectrum is."""
    source: "Node | None" = None
    """The field that a spectrum or a convolution was made from."""
    base: "Node | None" = None
    """The node whose memory a view may share."""
    call: Call | None = None
    uses = 0
    declined = False
    """Whether the kernels have been asked, and have left it to torch."""
    depth = 0
    """The longest run of calls that it still waits for."""
    tensor: Tensor | None = None
    """The value, as torch lays it out."""
    field: Tensor | None = None
    """The value, as the kernels lay it out."""
    order: tuple[int, ...] = ()
    """The axes from the longest stride to the shortest, in torch's layout."""

    def __init__(
        self,
        kind: Kind,
        inputs: Sequence["Node"],
        shape: Sequence[int],
        meaning: Any = (),
        weights: Sequence[Tensor] = (),
        **known: Any,
    ) -> None:
        self.kind, self.inputs, self.shape = kind, list(inputs), tuple(shape)
        self.meaning, self.weights = meaning, weights
        self.holders: list[Callable[[], Any]] = []
        """Weak references to what the model holds of this node and of its views."""
        if inputs:
            self.dtype, self.device = inputs[0].dtype, inputs[0].device
        self.__dict__.update(known)

    @property
    def origin(self) -> "Node":
        """The node that has the same field, under whatever views."""
        node = self
        while node.kind is Kind.VIEW:
            node = node.inputs[0]
        return node

    @property
    def channels(self) -> int:
        assert self.channel is not None
        return self.shape[self.channel]

    @property
    def space(self) -> tuple[int, ...]:
        assert self.channel is not None
        return self.shape[1 : self.channel] + self.shape[self.channel + 1 :]

    def by_torch(self, value_of: Callable[["Node"], Tensor]) -> Tensor:
        """Make the call, with each input replaced by its value."""
        assert self.call is not None

        def value(argument: Any) -> Any:
            return value_of(argument) if isinstance(argument, Node) else argument

        function, args, kwargs = self.call
        return function(*mapped(value, args), **mapped(value, kwargs))

    def release(self) -> None:
        """Let go of what a computed field was made from."""
        self.depth = 0
        if self.channel is not None and self.base is None:
            self.inputs, self.call, self.source = [], None, None


def mapped(function: Callable[[Any], Any], arguments: Any) -> Any:
    """`arguments` with `function` applied to all that lies in its lists, tuples and dicts."""
    kind = type(arguments)
    if kind is tuple or kind is list:
        return kind([
            mapped(function, argument) if type(argument) in _CONTAINERS else function(argument)
            for argument in arguments
        ])  # fmt: skip
    if kind is dict:
        return {name: mapped(function, argument) for name, argument in arguments.items()}
    return function(arguments)


def is_plain(value: object, device: torch.device) -> bool:
    """Whether `value` is an ordinary, dense tensor on `device`."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        return False
    dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
    return dense and value.device == device


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not isinstance(value, bool)


def axis_of(dim: int, ndim: int) -> int:
    require(type(dim) is int and -ndim <= dim < ndim)
    return dim % ndim


def getter(name: str) -> Function:
    """The function that a mode is given when a tensor's property is read."""
    return getattr(Tensor, name).__get__


RULES: dict[Function, list[Callable[..., Node]]] = {}
"""Each rule takes a function's arguments, with a `Node` for each deferred one.

It must list each tensor that it reads among the node's `weights`, or as an input by `as_field`.
Capture then puts the graph's own copies in their places.
"""


def rule(*functions: Function) -> Callable[[F], F]:
    """Let the decorated function be a rule for each of torch's `functions`."""

    def add(handler: F) -> F:
        for function in functions:
            RULES.setdefault(function, []).append(handler)
        return handler

    return add
