"""What a spectrum is in terms of a field's transform, and from that a convolution's weights."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.graph import Kind, Node, require
from cpfast.forecast.fast.precision import ExactProducts
from cpfast.kernels.fourier import Alone, Modes

# An axis of a spectrum has one of these roles, or is the transformed axis with that number.
# Factorised weights can leave it with several axes of channels for a while, which follow the first.
# An axis of space that is not transformed has the role LINES minus its number.
ROWS, HALVES, LINES, CHANNELS = -1, -2, -3, 3

Move = tuple[int, range, int]
"""An axis of space, the places on it that are kept, and how far they move."""

_MOST_TERMS = 512
_UNUSED_LABEL = 51  # The last that einsum has.
# Sums of real weights that should cancel may leave their rounding.
_ROUNDING = 1e-6


class Part(NamedTuple):
    """One summand of a rearranged spectrum.

    Real and imaginary parts may lie side by side on an axis; `half` 0 and 1 are its two entries.
    """

    input: int = 0
    factor: complex = 1
    conjugated: bool = False
    moves: tuple[Move, ...] = ()
    from_half: int | None = None
    to_half: int | None = None


class Contraction(NamedTuple):
    """An einsum of a spectrum with weights. Labels below the number of space axes are those."""

    channels: tuple[int, ...]
    weights: tuple[tuple[int, ...], ...]
    result: tuple[int, ...]


@dataclass(frozen=True)
class Term:
    """`factor` times the modes `reads` times `weight`, put at `places` and perhaps conjugated."""

    reads: tuple[range, ...]
    places: tuple[range, ...]
    weight: Tensor
    """[channel in, *channels out, *modes], or without channels out while none are `mixed`."""
    mixed: bool = False
    factor: complex = 1
    conjugated: bool = False
    half: int = 0


def transformed_axes(spectrum: Node) -> list[int]:
    """Which axes of its field's space a spectrum is the transform along."""
    while spectrum.kind is Kind.HALFWAY:
        spectrum = spectrum.inputs[0]
    assert spectrum.source is not None
    axes = range(len(spectrum.source.space))
    return [axis for axis in axes if LINES - axis not in spectrum.roles]


def along(convolution: Node) -> int | None:
    """The one axis of several that a convolution transforms, or None if it transforms all."""
    axes = transformed_axes(convolution.inputs[0])
    return axes[0] if len(axes) < len(convolution.space) else None


def convolution_of(summands: Sequence[Node]) -> tuple[Sequence[Modes], Tensor]:
    """The arguments of `spectral` for one convolution, or for the summands of a factorised one."""
    space = summands[0].space
    if along(summands[0]) is None:
        return _product_by_modes(summands[0], space)
    weights = {
        axis: _product_by_modes(node, [size])[1]
        for axis, size in enumerate(space)
        for node in summands
        if along(node) == axis
    }
    kept = [weights[axis].shape[2] if axis in weights else 0 for axis in range(len(space))]
    return [*map(Alone, space, kept)], torch.cat([*weights.values()], dim=2)


def _product_by_modes(node: Node, sizes: Sequence[int]) -> tuple[list[Modes], Tensor]:
    """A convolution's modes and weights, if it is a complex product mode by mode."""
    terms = _terms_of(node.inputs[0], {})
    require(not all(term.conjugated for term in terms))
    # Along one axis, torch is quicker with a filter or a derivative, which mixes no channels.
    require(along(node) is None or any(term.mixed for term in terms))
    axes = [_modes(terms, axis, sizes) for axis in range(len(sizes))]
    shape = (node.channels, node.channels, *(axis.kept for axis in axes))
    totals = {key: terms[0].weight.new_zeros(shape) for key in {t.conjugated for t in terms}}
    for term in terms:
        total = totals[term.conjugated]
        for dim, (axis, places) in enumerate(zip(axes, term.places, strict=True)):
            total = total.narrow(2 + dim, (places.start - axis.written) % axis.size, len(places))
        total = total if term.mixed else total.diagonal().movedim(-1, 0)
        total.add_(term.weight, alpha=term.factor * node.meaning)
    # The real and imaginary parts of a spectrum each hold its conjugate, which has to cancel.
    require(True not in totals or totals[True].norm() <= _ROUNDING * totals[False].norm())
    return axes, totals[False]


def _modes(terms: Sequence[Term], axis: int, space: Sequence[int]) -> Modes:
    """The shortest run of frequencies, around the axis's end if need be, with all the terms."""
    size, spans = space[axis], {term.places[axis] for term in terms}
    shifts = {(term.reads[axis].start - term.places[axis].start) % size for term in terms}
    last = axis == len(space) - 1
    require(shifts == {0} if last else len(shifts) == 1)
    kept, first = min(
        (max((span.start - first) % size + len(span) for span in spans), first)
        for first in ({0} if last else {span.start for span in spans})
    )
    return Modes(size, kept, (first + shifts.pop()) % size, first)


def _terms_of(node: Node, known: dict[Node, list[Term]]) -> list[Term]:
    if node not in known:
        known[node] = list(_summands(node, known))
        require(len(known[node]) <= _MOST_TERMS)
    return known[node]


def _summands(node: Node, known: dict[Node, list[Term]]) -> Iterator[Term]:
    if node.kind is Kind.TRANSFORM:
        (field,) = node.inputs
        sizes = [n for n, role in zip(node.shape, node.roles, strict=True) if 0 <= role < CHANNELS]
        ones = torch.ones((), dtype=torch.complex64, device=node.device)
        places = tuple(map(range, sizes))
        yield Term(places, places, ones.expand(field.channels, *sizes), factor=node.meaning)
    elif node.kind is Kind.HALFWAY:
        yield from _terms_of(node.inputs[0], known)
    elif node.kind is Kind.PRODUCT:
        for term in _terms_of(node.inputs[0], known):
            yield _contracted(term, node.meaning, node.weights)
    elif node.kind is Kind.REARRANGED:
        for part in node.meaning:
            for term in _terms_of(node.inputs[part.input], known):
                if part.from_half in (None, term.half) and (moved := _rearranged(term, part)):
                    yield moved


def _rearranged(term: Term, part: Part) -> Term | None:
    reads, places, weight = list(term.reads), list(term.places), term.weight
    for axis, kept, shift in part.moves:
        start, stop = max(kept.start, places[axis].start), min(kept.stop, places[axis].stop)
        if start >= stop:
            return None
        first = start - places[axis].start
        reads[axis] = reads[axis][first : first + stop - start]
        places[axis] = range(start + shift, stop + shift)
        weight = weight.narrow(axis - len(places), first, stop - start)
    conjugated = term.conjugated != part.conjugated
    factor = term.factor * (part.factor.conjugate() if conjugated else part.factor)
    half = term.half if part.to_half is None else part.to_half
    return Term(tuple(reads), tuple(places), weight, term.mixed, factor, conjugated, half)


def _contracted(term: Term, contraction: Contraction, weights: Sequence[Tensor]) -> Term:
    modes, operands = list(range(len(term.places))), list[Any]()
    for weight, labels in zip(weights, contraction.weights, strict=True):
        for dim, label in enumerate(labels):
            if label in modes and weight.shape[dim] > 1:
                weight = weight.narrow(dim, term.places[label].start, len(term.places[label]))
        weight = weight.to(torch.complex64)
        operands += [weight.conj() if term.conjugated else weight, labels]
    own, result = list(contraction.channels), list(contraction.result)
    if not term.mixed and result == own:
        return replace(term, weight=_einsum(term.weight, own + modes, *operands, own + modes))
    if term.mixed:
        weight, given = term.weight, [_UNUSED_LABEL, *own]
    elif own[0] in result:
        weight, given = term.weight.movedim(0, -1).diag_embed(0, 0, 1), [_UNUSED_LABEL, *own]
    else:
        weight, given = term.weight, own
    product = _einsum(weight, given + modes, *operands, given[:1] + result + modes)
    return replace(term, weight=product, mixed=True)


def _einsum(*operands: Any) -> Tensor:
    with ExactProducts() if operands[0].is_cuda else nullcontext():
        return torch.einsum(*operands)
