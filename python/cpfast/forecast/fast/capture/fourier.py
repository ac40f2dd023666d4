"""Rules for real Fourier transforms, and for the products with weights that lie between them."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.fields import MULTIPLY, as_field, labels_of
from cpfast.forecast.fast.capture.graph import Kind, Node, axis_of, is_plain, require, rule
from cpfast.forecast.fast.capture.terms import (
    CHANNELS,
    HALVES,
    LINES,
    ROWS,
    Contraction,
    transformed_axes,
)

FORWARD = {torch.fft.rfft: -1, torch.fft.rfft2: (-2, -1), torch.fft.rfftn: None}
INVERSE = {torch.fft.irfft: -1, torch.fft.irfft2: (-2, -1), torch.fft.irfftn: None}
# The power of the number of points that each norm divides a forward transform by.
NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def as_spectrum(x: Any) -> Node:
    require(type(x) is Node and x.roles)
    return x


def _transformed(
    default: Any, input: Any, s: Any = None, dim: Any = ..., norm: Any = None, *, n: Any = None
) -> tuple[list[int], list[int] | None, float]:
    """The axes of a transform, the sizes that were asked for, and the power of its norm."""
    ndim, sizes = len(input.shape), n if s is None else s
    sizes = None if sizes is None else [sizes] if type(sizes) is int else list(sizes)
    dims = default if dim is ... else dim
    dims = range(-len(sizes or ()), 0) if dims is None else [dims] if type(dims) is int else dims
    axes = [axis_of(number, ndim) for number in dims]
    require(norm in NORMS and 3 <= ndim <= 5 and len(axes) in (1, ndim - 2))
    require(axes == sorted(set(axes)) and axes[0] > 0)
    return axes, sizes, NORMS[norm]


def _forward(default: Any, /, input: Any, *args: Any, **kwargs: Any) -> Node:
    axes, sizes, power = _transformed(default, input, *args, **kwargs)
    # Beside a single axis, a tensor's channels are a guess. If it is wrong, no product will fit.
    free = [axis for axis in range(1, len(input.shape)) if axis not in axes]
    known_channel = input.channel if type(input) is Node else None
    x = as_field(input, known_channel if known_channel in free else 1 if 1 in free else free[-1])
    space = [axis for axis in range(1, len(x.shape)) if axis != x.channel]
    own = [x.shape[axis] for axis in axes]
    require(sizes in (None, own))
    roles = {axis: axes.index(axis) if axis in axes else LINES - n for n, axis in enumerate(space)}
    after = (ROWS, *(roles.get(axis, CHANNELS) for axis in range(1, len(x.shape))))
    shape = [size // 2 + 1 if axis == axes[-1] else size for axis, size in enumerate(x.shape)]
    known: dict[str, Any] = {"roles": after, "source": x, "dtype": torch.complex64}
    return Node(Kind.TRANSFORM, [x], shape, math.prod(own) ** -power, **known)


def inverse(default: Any, /, input: Any, *args: Any, **kwargs: Any) -> Node:
    x = as_spectrum(input)
    assert x.source is not None
    axes, sizes, power = _transformed(default, x, *args, **kwargs)
    taken, space = transformed_axes(x), x.source.space
    own, (*others, last) = [space[axis] for axis in taken], [x.shape[axis] for axis in axes]
    require([x.roles[axis] for axis in axes] == [*range(len(own))])
    in_order = [taken.index(axis) if axis in taken else LINES - axis for axis in range(len(space))]
    require([role for role in x.roles if role != CHANNELS] == [ROWS, *in_order])
    require((channel := x.roles.index(CHANNELS)) > 0 and x.shape[channel] == x.source.channels)
    require(own == (sizes or [*others, 2 * last - 2]) and others == own[:-1])
    require(last <= own[-1] // 2 + 1)
    shape = [own[-1] if axis == axes[-1] else size for axis, size in enumerate(x.shape)]
    known: dict[str, Any] = {"channel": channel, "source": x.source, "dtype": torch.float32}
    return Node(Kind.CONVOLUTION, [x], shape, math.prod(own) ** power, **known)


for _function, _default in FORWARD.items():
    rule(_function)(partial(_forward, _default))
for _function, _default in INVERSE.items():
    rule(_function)(partial(inverse, _default))


def _product(
    operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
) -> Node:
    """The einsum of one spectrum with weights."""
    (at,) = [index for index, operand in enumerate(operands) if type(operand) is Node]
    x, weights = as_spectrum(operands[at]), [*operands[:at], *operands[at + 1 :]]
    dtype, shapes = x.dtype, [x.shape]
    for weight in weights:
        require(is_plain(weight, x.device) and weight.dtype in (torch.float32, torch.complex64))
        dtype = weight.dtype if weight.dtype.is_complex else dtype
        shapes.append(weight.shape)
    ordered = tuple(map(tuple, (labels[at], *labels[:at], *labels[at + 1 :])))
    shape, roles, contraction = _contraction(x.roles, tuple(shapes), ordered, tuple(result))
    known: dict[str, Any] = {"roles": roles, "source": x.source, "dtype": dtype}
    return Node(Kind.PRODUCT, [x], shape, contraction, weights, **known)


@lru_cache(maxsize=256)
def _contraction(
    roles: tuple[int, ...],
    shapes: tuple[tuple[int, ...], ...],
    labels: tuple[tuple[Hashable, ...], ...],
    result: tuple[Hashable, ...],
) -> tuple[list[int], tuple[int, ...], Contraction]:
    """The result's shape and roles. The spectrum is the first operand, and never broadcasts."""
    require(HALVES not in roles and all(len(set(axes)) == len(axes) for axes in (*labels, result)))
    number = dict(zip(labels[0], roles, strict=True))
    sizes = dict(zip(labels[0], shapes[0], strict=True))
    for own, shape in zip(labels[1:], shapes[1:], strict=True):
        for label, size in zip(own, shape, strict=True):
            number.setdefault(label, CHANNELS + len(number))
            require(size in (1, sizes.setdefault(label, size)))
            require(size == 1 or number[label] >= 0)
    require(set(result) <= set(number) and all(sizes.values()))
    require(all(label in result for label in number if number[label] < CHANNELS))
    kept = [number[label] for label in result if number[label] >= CHANNELS]
    after = [number[label] for label in result]
    after = [role if role < CHANNELS else CHANNELS + kept.index(role) for role in after]
    spare = CHANNELS + len(number)  # For a weight's axis of size 1 that meets rows or lines.
    weights = [[spare if number[each] < 0 else number[each] for each in own] for own in labels]
    channels = tuple(sorted(role for role in roles if role >= CHANNELS))
    require(kept)
    contraction = Contraction(channels, tuple(map(tuple, weights[1:])), tuple(kept))
    return [sizes[label] for label in result], tuple(after), contraction


@rule(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Node:
    operands = operands[0] if len(operands) == 1 else operands
    require(len({operand.dtype for operand in operands}) == 1)
    *labels, result = labels_of(equation, *[len(operand.shape) for operand in operands])
    return _product(operands, labels, result)


@rule(torch.tensordot)
def _tensordot(a: Any, b: Any, dims: Any = 2, out: None = None) -> Node:
    require(a.dtype == b.dtype)
    left, right = list(range(len(a.shape))), list(range(-len(b.shape), 0))
    for one, other in zip(*dims, strict=True):
        require(a.shape[one] == b.shape[other])
        right[other] = left[one]
    result = [label for label in left + right if (label in left) != (label in right)]
    return _product([a, b], [left, right], result)


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
def _matmul(a: Any, b: Any) -> Node:
    require(a.dtype == b.dtype and len(b.shape) > 1 and a.shape[-1] == b.shape[-2])
    left, right = (list[Hashable](range(2 - len(operand.shape), 0)) for operand in (a, b))
    labels = [[*left, "row", "inner"], [*right, "inner", "column"]]
    return _product([a, b], labels, [*max(left, right, key=len), "row", "column"])


@rule(*MULTIPLY)
def _multiply(input: Any, other: Any) -> Node:
    x, weight = (input, other) if type(input) is Node else (other, input)
    require(isinstance(weight, Tensor) and weight.ndim <= len(as_spectrum(x).shape))
    labels = [range(-len(operand.shape), 0) for operand in (x, weight)]
    return _product([x, weight], labels, labels[0])
