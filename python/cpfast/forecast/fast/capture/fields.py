"""Rules for the layers that act on each point of a field by itself, and for padding."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.forecast.fast.capture.graph import Call, Kind, Node, is_number, is_plain, require, rule
from cpfast.forecast.masks import keyed_dropout
from cpfast.kernels.operations.dropout import MAX_PLACES, Activation

# A larger matrix leaves the cache between tiles of points, and torch's product is then quicker.
_MOST_WEIGHTS = 2**16
# Narrower fields are mostly padding for the kernels, so torch adds its own tensors to those.
_LEAST_CHANNELS = 8

ADD = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)
SUBTRACT = (torch.sub, Tensor.sub, Tensor.sub_, Tensor.__sub__, Tensor.__isub__)
MULTIPLY = (torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__)
DIVIDE = (torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__)
_BY_TORCH = (
    functional.gelu, functional.leaky_relu, functional.elu, functional.selu, functional.softplus,
    functional.mish, torch.sigmoid, Tensor.sigmoid, torch.sin, functional.batch_norm,
)  # fmt: skip


def as_field(x: Any, channel: int) -> Node:
    """`x` as a field with its channels on that axis."""
    if type(x) is not Node:
        require(isinstance(x, Tensor) and is_plain(x, device := x.device))
        require(x.dtype is torch.float32 and x.ndim > 2 and x.numel() > 0)
        x = Node(Kind.INPUT, (), x.shape, channel=channel % x.ndim, device=device, tensor=x)
    require(x.channel == channel % len(x.shape) != 0)
    return x


def _step(kind: Kind, x: Node, meaning: Any = (), weights: Sequence[Any] = ()) -> Node:
    require(type(x) is Node and x.channel is not None)
    require(all(is_plain(weight, x.device) and weight.dtype is torch.float32 for weight in weights))
    return Node(kind, [x], x.shape, meaning, weights, channel=x.channel)


def _linear(x: Node, weight: Tensor, bias: Tensor | None, *, by_rows: bool) -> Node:
    """`weight` has an output's weights in each row if `by_rows`, and else in each column."""
    node = _step(Kind.LINEAR, x, by_rows, [weight] if bias is None else [weight, bias])
    outputs, inputs = weight.shape[:2] if by_rows else reversed(weight.shape)
    require(inputs == x.channels and 0 < inputs * outputs == weight.numel() <= _MOST_WEIGHTS)
    require(bias is None or bias.shape == (outputs,))
    node.shape = tuple(outputs if axis == x.channel else n for axis, n in enumerate(x.shape))
    return node


@rule(functional.linear)
def _dense(input: Any, weight: Any, bias: Any = None) -> Node:
    require(isinstance(weight, Tensor) and weight.ndim == 2)
    return _linear(as_field(input, -1), weight, bias, by_rows=True)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Any, other: Any) -> Node:
    require(isinstance(other, Tensor) and other.ndim == 2)
    return _linear(as_field(input, -1), other, None, by_rows=False)


@lru_cache(maxsize=256)
def labels_of(equation: str, *ndims: int) -> list[str]:
    """The labels of an einsum's operands and of its result, with digits for any dots."""
    given, result = equation.replace(" ", "").split("->")
    terms = given.split(",")
    hidden = [ndim - len(term.replace("...", "")) for ndim, term in zip(ndims, terms, strict=True)]
    return [
        term.replace("...", "".join(map(str, reversed(range(count)))))
        for term, count in zip((*terms, result), (*hidden, max(hidden)), strict=True)
    ]


@rule(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Node:
    x, weight = operands[0] if len(operands) == 1 else operands
    require(isinstance(weight, Tensor) and weight.ndim == 2)
    own, other, result = labels_of(equation, len(x.shape), 2)
    require(len(other) == 2)
    (summed,), (new,) = set(other) & set(own), set(other) - set(own)
    require(len(set(own)) == len(own) == len(x.shape) and result == own.replace(summed, new))
    return _linear(as_field(x, own.index(summed)), weight, None, by_rows=other[0] == new)


def _convolution(
    axes: int,
    /,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    require(stride in (1, (1,) * axes) and padding in (0, (0,) * axes, "valid", "same"))
    require(groups == 1 and isinstance(weight, Tensor))
    require(weight.ndim == len(input.shape) == axes + 2)
    return _linear(as_field(input, 1), weight, bias, by_rows=True)


for _axes, _function in enumerate((torch.conv1d, torch.conv2d, torch.conv3d), start=1):
    rule(_function)(partial(_convolution, _axes))


@rule(functional.gelu)
def _gelu(input: Node, approximate: str = "none") -> Node:
    require(approximate == "none")
    return _step(Kind.ACTIVATION, input, Activation.GELU)


@rule(functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
def _relu(input: Node, inplace: bool = False) -> Node:
    return _step(Kind.ACTIVATION, input, Activation.RELU)


@rule(functional.silu)
def _silu(input: Node, inplace: bool = False) -> Node:
    return _step(Kind.ACTIVATION, input, Activation.SILU)


@rule(torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_)
def _tanh(input: Node) -> Node:
    return _step(Kind.ACTIVATION, input, Activation.TANH)


@rule(*_BY_TORCH)
def _by_torch(input: Node, *args: Any, **kwargs: Any) -> Node:
    """torch makes these calls, but on the kernels' layout, which spares two transposes."""
    given = (*args, *kwargs.values())
    require("out" not in kwargs and not any(isinstance(source, Node) for source in given))
    # Statistics of the batch would tie its rows together, and running ones are written to.
    require(not kwargs.get("training"))
    return _step(
        Kind.BY_TORCH, input, weights=[source for source in given if isinstance(source, Tensor)]
    )


@rule(keyed_dropout)
def _dropout(values: Node, keys: Tensor, draw: int, rate: float) -> Node:
    node = _step(Kind.DROPOUT, values, rate)
    # The kernels number a mask's places with the channels first.
    require(values.channel == 1 and len(keys) == values.shape[0] and 0 < rate < 1)
    require(torch.Size(values.shape[1:]).numel() <= MAX_PLACES)
    node.call = Call(_dropout_of_rows, (values, keys, draw, rate), {})
    return node


def _dropout_of_rows(values: Tensor, keys: Tensor, draw: int, rate: float) -> Tensor:
    return keyed_dropout(values, keys[: len(values)], draw, rate)


def _by_channel(kind: Kind, x: Any, other: Any, factor: float = 1) -> Node:
    """`x` and `factor * other`, which is a number or has one for each channel."""
    if is_number(other):
        return _step(kind, x, float(factor * other))
    node = _step(kind, x, factor, [other])
    shape = (1,) * (len(x.shape) - other.ndim) + tuple(other.shape)
    require(len(shape) == len(x.shape) and other.numel() == shape[x.channel] in (1, x.channels))
    return node


@rule(*MULTIPLY)
def _multiply(input: Any, other: Any) -> Node:
    return _by_channel(Kind.SCALE, *((input, other) if type(input) is Node else (other, input)))


@rule(*DIVIDE)
def _divide(input: Any, other: Any) -> Node:
    require(is_number(other) and other != 0)
    return _by_channel(Kind.SCALE, input, 1 / other)


@rule(*SUBTRACT)
def _subtract(input: Any, other: Any) -> Node:
    return _by_channel(Kind.SHIFT, input, other, -1)


@rule(*ADD)
def _add(input: Any, other: Any) -> Node:
    x, other = (input, other) if type(input) is Node else (other, input)
    require(type(x) is Node and x.channel is not None)
    if getattr(other, "shape", None) != x.shape:
        return _by_channel(Kind.SHIFT, x, other)
    require(type(other) is Node or x.channels >= _LEAST_CHANNELS)
    other = as_field(other, x.channel or 0)
    require(other.device == x.device)
    inputs = [x, other] if x is input else [other, x]
    return Node(Kind.SUM, inputs, x.shape, channel=x.channel)


def sides_of(x: Node, pad: Sequence[int], mode: str, value: Any) -> list[tuple[int, int]]:
    """The zeros that `functional.pad` puts before and after each axis."""
    require(type(x) is Node and mode == "constant" and (value is None or value == 0))
    require(all(type(each) is int and each >= 0 for each in pad) and len(pad) <= 2 * len(x.shape))
    sides = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (len(x.shape) - len(sides)) + sides[::-1]


@rule(functional.pad)
def _pad(input: Node, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    sides = sides_of(input, pad, mode, value)
    require(input.channel is not None)
    shape = [size + sum(side) for size, side in zip(input.shape, sides, strict=True)]
    require(sides.pop(input.channel or 0) == sides.pop(0) == (0, 0))
    return Node(Kind.PAD, [input], shape, tuple(sides), channel=input.channel)
