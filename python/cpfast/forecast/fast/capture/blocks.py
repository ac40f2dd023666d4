"""Rules for the calls that cut a spectrum into blocks, take it apart, and put it together again."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.forecast.fast.capture.fields import ADD, DIVIDE, MULTIPLY, SUBTRACT, sides_of
from cpfast.forecast.fast.capture.fourier import as_spectrum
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
from cpfast.forecast.fast.capture.terms import CHANNELS, HALVES, ROWS, Move, Part
from cpfast.forecast.fast.capture.views import ranges_of

_REAL, _COMPLEX = torch.float32, torch.complex64


def _rearranged(inputs: Sequence[Any], parts: Sequence[Part], shape: Any, **known: Any) -> Node:
    """A spectrum from `inputs`, which are zeros or spectra of one field with the same roles."""
    first = max(inputs, key=lambda each: len(each.roles))
    require(first.roles)
    for each in inputs:
        if each.kind is Kind.ZEROS:
            require(each.device == first.device and first.roles[0] == ROWS)
        else:
            require(each.source is first.source and each.roles == first.roles)
    known = {"roles": first.roles, "source": first.source} | known
    return Node(Kind.REARRANGED, inputs, shape, tuple(parts), **known)


def _move(x: Node, axis: int, kept: range, shift: int) -> Move:
    require(0 <= x.roles[axis] < CHANNELS)
    return x.roles[axis], kept, shift


def _zeros(shape: Sequence[int], dtype: Any, device: Any) -> Node:
    dtype = dtype or torch.get_default_dtype()
    require(dtype in (_REAL, _COMPLEX) and len(shape) > 2)
    require(all(type(size) is int and size > 0 for size in shape))
    if not isinstance(device, torch.device) or (device.type != "cpu" and device.index is None):
        device = torch.empty(0, device=device).device
    call = Call(torch.zeros, (tuple(shape),), {"dtype": dtype, "device": device})
    return Node(Kind.ZEROS, (), shape, dtype=dtype, device=device, call=call)


@rule(torch.zeros)
def _new(*size: Any, dtype: Any = None, device: Any = None) -> Node:
    return _zeros(size[0] if len(size) == 1 else size, dtype, device)


@rule(Tensor.new_zeros)
def _new_beside(x: Any, *size: Any, dtype: Any = None, device: Any = None) -> Node:
    return _new(*size, dtype=dtype or x.dtype, device=device or x.device)


@rule(torch.zeros_like)
def _new_like(input: Any, *, dtype: Any = None, device: Any = None) -> Node:
    require(dtype in (None, _REAL, _COMPLEX) and device in (None, as_spectrum(input).device))
    return _rearranged([input], [], input.shape, dtype=dtype or input.dtype)


@rule(Tensor.to)
def _sent(x: Node, device: Any) -> Node:
    require(type(x) is Node and x.kind is Kind.ZEROS and isinstance(device, str | torch.device))
    sent = _zeros(x.shape, x.dtype, device)
    return x if sent.device == x.device else sent


@rule(Tensor.__getitem__)
def _block(x: Node, index: Any) -> Node:
    moves, shape, roles, half = [], [], [], None
    for axis, taken in enumerate(ranges_of(index, as_spectrum(x).shape)):
        if isinstance(taken, int):
            require(x.roles[axis] == HALVES)
            half = taken
            continue
        if len(taken) < x.shape[axis]:
            moves.append(_move(x, axis, taken, -taken.start))
        shape.append(len(taken))
        roles.append(x.roles[axis])
    part = Part(moves=tuple(moves), from_half=half, to_half=None if half is None else 0)
    return _rearranged([x], [part], shape, roles=tuple(roles), base=x.base or x)


@rule(Tensor.__setitem__)
def _assigned(x: Node, index: Any, value: Node) -> Node:
    require(type(x) is Node and as_spectrum(value).dtype == x.dtype)
    box: list[Any] = ranges_of(index, x.shape)
    require(tuple(map(len, box)) == value.shape)
    cut = [axis for axis, taken in enumerate(box) if len(taken) < x.shape[axis]]
    moves = [_move(value, axis, range(len(box[axis])), box[axis].start) for axis in cut]
    parts = [Part(1, moves=tuple(moves))]
    # What is left of `x` lies before or after the box on one axis, and within it on the earlier.
    within: list[Move] = []
    for axis in cut if x.kind is not Kind.ZEROS else ():
        sides = (range(box[axis].start), range(box[axis].stop, x.shape[axis]))
        parts += [Part(moves=(*within, _move(value, axis, side, 0))) for side in sides if side]
        within.append(_move(value, axis, box[axis], 0))
    return _rearranged([x, value], parts, x.shape)


@rule(torch.cat, torch.concat, torch.concatenate)
def _joined(tensors: Sequence[Node], dim: int = 0) -> Node:
    spectra = [each for each in tensors if type(each) is Node and each.roles]
    x, parts, size = spectra[0], [], 0
    axis = axis_of(dim, len(x.shape))
    for index, each in enumerate(tensors):
        require(each.dtype == x.dtype and len(each.shape) == len(x.shape))
        require(all(each.shape[other] == n for other, n in enumerate(x.shape) if other != axis))
        parts.append(Part(index, moves=(_move(x, axis, range(each.shape[axis]), size),)))
        size += each.shape[axis]
    return _rearranged(tensors, parts, (*x.shape[:axis], size, *x.shape[axis + 1 :]))


@rule(functional.pad)
def _padded(input: Node, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    x, sides = as_spectrum(input), sides_of(input, pad, mode, value)
    padded = [axis for axis, side in enumerate(sides) if any(side)]
    moves = tuple(_move(x, axis, range(x.shape[axis]), sides[axis][0]) for axis in padded)
    shape = [size + sum(side) for size, side in zip(x.shape, sides, strict=True)]
    return _rearranged([x], [Part(moves=moves)], shape)


@rule(torch.roll, Tensor.roll)
def _rolled(input: Node, shifts: Any, dims: Any) -> Node:
    x, pieces = as_spectrum(input), []
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        size = x.shape[axis := axis_of(dim, len(x.shape))]
        step = int.__mod__(shift, size)
        cut = size - step
        pieces.append([_move(x, axis, range(cut), step), _move(x, axis, range(cut, size), -cut)])
    require(pieces)
    return _rearranged([x], [Part(moves=moves) for moves in product(*pieces)], x.shape)


def _centred(sign: int, /, input: Node, dim: Any) -> Node:
    shape = as_spectrum(input).shape
    return _rolled(input, [sign * (shape[each] // 2) for each in _listed(dim)], dim)


rule(torch.fft.fftshift)(partial(_centred, 1))
rule(torch.fft.ifftshift)(partial(_centred, -1))


def _listed(values: Any) -> list[int]:
    return [values] if type(values) is int else list(values)


def _half(factor: complex, to_half: int | None = None) -> list[Part]:
    """The real part of `factor` times a spectrum."""
    return [
        Part(0, factor / 2, to_half=to_half),
        Part(0, factor.conjugate() / 2, conjugated=True, to_half=to_half),
    ]


def _component(factor: complex, /, input: Node) -> Node:
    require(as_spectrum(input).dtype == _COMPLEX)
    return _rearranged([input], _half(factor), input.shape, dtype=_REAL, base=input.base or input)


rule(torch.real, getter("real"))(partial(_component, 1))
rule(torch.imag, getter("imag"))(partial(_component, -1j))


@rule(torch.view_as_real)
def _split(input: Node) -> Node:
    x = as_spectrum(input)
    require(x.dtype == _COMPLEX and HALVES not in x.roles)
    known = {"roles": (*x.roles, HALVES), "dtype": _REAL, "base": x.base or x}
    return _rearranged([x], _half(1, 0) + _half(-1j, 1), (*x.shape, 2), **known)


@rule(torch.view_as_complex)
def _merged(input: Node) -> Node:
    x = as_spectrum(input)
    require(x.dtype == _REAL and x.roles[-1] == HALVES)
    parts = [Part(from_half=0, to_half=0), Part(factor=1j, from_half=1, to_half=0)]
    known = {"roles": x.roles[:-1], "dtype": _COMPLEX, "base": x.base or x}
    return _rearranged([x], parts, x.shape[:-1], **known)


@rule(torch.stack)
def _paired(tensors: Sequence[Node], dim: int = 0) -> Node:
    x, other = map(as_spectrum, tensors)
    require(x.shape == other.shape and x.dtype == other.dtype and HALVES not in x.roles)
    axis = axis_of(dim, len(x.shape) + 1)
    shape, roles = (*x.shape[:axis], 2, *x.shape[axis:]), (*x.roles[:axis], HALVES, *x.roles[axis:])
    return _rearranged(tensors, [Part(0, to_half=0), Part(1, to_half=1)], shape, roles=roles)


def _sum(factor: complex, /, input: Node, other: Node) -> Node:
    require(type(input) is type(other) is Node and input.shape == other.shape)
    real = input.dtype == other.dtype == _REAL and not isinstance(factor, complex)
    parts = [Part(0), Part(1, factor)]
    return _rearranged([input, other], parts, input.shape, dtype=_REAL if real else _COMPLEX)


rule(*ADD)(partial(_sum, 1))
rule(*SUBTRACT)(partial(_sum, -1))


@rule(torch.complex)
def _complex(real: Node, imag: Node) -> Node:
    require(real.dtype == imag.dtype == _REAL)
    return _sum(1j, real, imag)


@rule(*MULTIPLY)
def _scaled(input: Node, other: Any) -> Node:
    require(is_number(other))
    dtype = _COMPLEX if isinstance(other, complex) else as_spectrum(input).dtype
    return _rearranged([input], [Part(factor=other)], input.shape, dtype=dtype)


@rule(*DIVIDE)
def _divided(input: Node, other: Any) -> Node:
    require(is_number(other) and other != 0)
    return _scaled(input, 1 / other)


@rule(torch.neg, Tensor.neg, Tensor.__neg__)
def _negated(input: Node) -> Node:
    return _scaled(input, -1)
