"""Rules for an inverse transform in two parts, between which imaginary parts may be zeroed.

Once its other axes are inverted, a real field's spectrum is real at frequency 0 and at Nyquist's. A
model may zero the imaginary parts there, to give cuFFT a Hermitian spectrum. The kernels ignore
those parts, so to them it is the same convolution.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.fourier import NORMS, as_spectrum, inverse
from cpfast.forecast.fast.capture.graph import (
    Call,
    Kind,
    Node,
    axis_of,
    getter,
    is_number,
    require,
    rule,
)
from cpfast.forecast.fast.capture.terms import transformed_axes
from cpfast.forecast.fast.capture.views import ranges_of

Places = list[range | int]
"""What a view takes of each axis of its base, and lastly of the real and imaginary parts."""

_REAL, _IMAGINARY, _BOTH = 0, 1, range(2)
_PARTS: dict[Any, range | int] = {
    torch.real: _REAL, getter("real"): _REAL, torch.imag: _IMAGINARY, getter("imag"): _IMAGINARY,
    torch.view_as_real: _BOTH,
}  # fmt: skip


class _Progress(NamedTuple):
    """The meaning of a node of the kind HALFWAY."""

    inverted: frozenset[int] = frozenset()
    factor: float = 1.0
    """Of the norms so far, against torch's default."""
    zeroed: frozenset[int] = frozenset()
    """The frequencies that this very call makes real."""


def _origin(x: Node) -> tuple[Node, tuple[int, ...], _Progress]:
    """The spectrum that `x` is or comes from, its transformed sizes, and how far it has come."""
    require(type(x) is Node and x.dtype is torch.complex64)
    progress = x.meaning if x.kind is Kind.HALFWAY else _Progress()
    while x.kind is Kind.HALFWAY:
        x = x.inputs[0]
    source = as_spectrum(x).source
    assert source is not None
    return x, tuple(source.space[axis] for axis in transformed_axes(x)), progress


def _begun(
    default: Any, /, input: Node, s: Any = None, dim: Any = ..., norm: Any = None, *, n: Any = None
) -> Node:
    spectrum, space, before = _origin(input)
    dims, sizes = default if dim is ... else dim, n if s is None else s
    axes = [axis_of(each, len(input.shape)) for each in ([dims] if type(dims) is int else dims)]
    own = [input.shape[axis] for axis in axes]
    require(
        norm in NORMS and (sizes is None or own == ([sizes] if type(sizes) is int else [*sizes]))
    )
    require(all(0 <= spectrum.roles[axis] < len(space) - 1 for axis in axes))
    require(len(inverted := before.inverted.union(axes)) == len(before.inverted) + len(axes))
    progress = _Progress(inverted, before.factor * math.prod(own) ** NORMS[norm])
    return Node(Kind.HALFWAY, [input], input.shape, progress)


rule(torch.fft.ifft)(partial(_begun, -1))
rule(torch.fft.ifft2)(partial(_begun, (-2, -1)))
rule(torch.fft.ifftn)(partial(_begun, None))


@rule(torch.fft.irfft)
def _finished(input: Node, n: Any = None, dim: int = -1, norm: Any = None) -> Node:
    spectrum, space, progress = _origin(input)
    require(norm in NORMS and (2 * input.shape[dim] - 2 if n is None else n) == space[-1])
    node = inverse(None, spectrum, space, [*sorted(progress.inverted), dim])
    node.inputs, node.meaning = [input], progress.factor * space[-1] ** NORMS[norm]
    return node


@rule(Tensor.__getitem__)
def _slice(x: Node, index: Any) -> Node:
    require(type(x) is Node and x.channel is None)
    taken = ranges_of(index, x.shape)
    if x.kind not in (Kind.HALFWAY, Kind.SLICE):  # Or else it is a block of a spectrum.
        roles = as_spectrum(x).roles
        require(any(type(each) is int and roles[axis] >= 0 for axis, each in enumerate(taken)))
    shape = [len(each) for each in taken if isinstance(each, range)]
    return Node(Kind.SLICE, [x], shape, base=x.base or x)


def _part(part: range | int, /, x: Node) -> Node:
    require(x.kind in (Kind.HALFWAY, Kind.SLICE) and x.dtype is torch.complex64)
    shape = (*x.shape, 2) if part == _BOTH else x.shape
    return Node(Kind.SLICE, [x], shape, dtype=torch.float32, base=x.base or x)


for _function, _taken in _PARTS.items():
    rule(_function)(partial(_part, _taken))


@rule(Tensor.zero_, Tensor.fill_)
def _zero(x: Node, value: Any = 0) -> Node:
    return _assigned(x, ..., value)


@rule(Tensor.__setitem__)
def _assigned(x: Node, index: Any, value: Any) -> Node:
    listed = type(index) is tuple and type(index[-1]) is list
    indices = [(*index[:-1], each) for each in index[-1]] if listed else [index]
    written = [_within(x, each) for each in indices]
    if is_number(value):
        require(value == 0)
        return _zeroed(x, written)
    # Values that are assigned their own real parts.
    ((*places, part),) = written
    require(x.dtype is torch.complex64 and value.base is (x.base or x) and not listed)
    require(part == _BOTH and _places(value) == [*places, _REAL])
    return _zeroed(x, [[*places, _IMAGINARY]])


def _zeroed(view: Node, written: Sequence[Places]) -> Node:
    """The base of `view` with zeros in those places, if the kernels ignore them."""
    base = view.base or view
    spectrum, space, before = _origin(base)
    require(base.tensor is None and len(before.inverted) == len(space) - 1)
    axis, frequencies = spectrum.roles.index(len(space) - 1), set[int]()
    for places in written:
        spans = [range(each, each + 1) if isinstance(each, int) else each for each in places]
        whole = [*map(range, base.shape), range(_IMAGINARY, _IMAGINARY + 1)]
        whole[axis] = spans[axis]
        require(spans == whole and all(2 * each in (0, space[-1]) for each in spans[axis]))
        frequencies.update(spans[axis])
    progress = before._replace(zeroed=frozenset(frequencies))
    call = Call(_made_real, (base, axis, progress.zeroed), {})
    return Node(Kind.HALFWAY, [base], base.shape, progress, call=call)


def _made_real(spectrum: Tensor, axis: int, frequencies: frozenset[int]) -> Tensor:
    spectrum = spectrum.clone()
    for each in frequencies:
        spectrum.imag.select(axis, each).zero_()
    return spectrum


def _places(view: Node) -> Places:
    if view.base is None:
        return [*map(range, view.shape), _BOTH]
    function, parent, others = _made_by(view)
    if function is Tensor.__getitem__:
        return _within(parent, *others)
    return [*_places(parent)[:-1], _PARTS[function]]


def _within(view: Node, index: Any) -> Places:
    """The places of `view[index]`."""
    require(type(view) is Node and view.channel is None)
    places = _places(view)
    spans = [(axis, each) for axis, each in enumerate(places) if isinstance(each, range)]
    for (axis, span), taken in zip(spans, ranges_of(index, view.shape), strict=False):
        places[axis] = span[taken] if isinstance(taken, int) else span[taken.start : taken.stop]
    return places


def _made_by(view: Node) -> tuple[Any, Node, Sequence[Any]]:
    """The function, the viewed node and the other arguments, if it is known to make no copy."""
    assert view.call is not None
    function, args, kwargs = view.call
    require((function is Tensor.__getitem__ or function in _PARTS) and not kwargs)
    return function, args[0], args[1:]


def same_view(view: Node, base: Node) -> Node:
    """What `view` is of its own base, but of that one."""
    if view.base is None:
        return base
    function, parent, others = _made_by(view)
    parent = same_view(parent, base)
    call = Call(function, (parent, *others), {})
    return Node(Kind.SLICE, [parent], view.shape, dtype=view.dtype, base=base, call=call)
