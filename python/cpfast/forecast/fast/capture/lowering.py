"""Computes nodes by the kernels, once each piece of a graph has been checked against torch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.forecast.fast.capture.chains import STEPS, Chain, factorised_summands
from cpfast.forecast.fast.capture.graph import Kind, Node, UnknownCallError
from cpfast.forecast.fast.capture.terms import convolution_of
from cpfast.forecast.fast.phases import during, preparing
from cpfast.forecast.fast.precision import TOLERANCE, ExactProducts, difference
from cpfast.forecast.fast.timing import Timer
from cpfast.kernels.layout import Workspace, laid_out, new_field, padded_width, resized
from cpfast.kernels.operations.pointwise import Stage
from cpfast.torch_private import version_of


@dataclass(frozen=True)
class _Piece:
    """The calls that lead from the fields `inputs` to `node`, which one kernel is to make."""

    node: Node
    inputs: Sequence[Node]
    chain: Chain | None = None
    convolutions: Sequence[Node] = ()
    """One, or the summands of a factorised one."""


@dataclass(frozen=True)
class _Prepared:
    """A piece's weights as the kernel reads them, or None if it cannot, and what they were."""

    kernel: Any
    weights: Sequence[Tensor]
    stamps: list[Hashable]


class Lowering:
    """Keeps the checks and the laid-out weights of one call's graphs from step to step."""

    def __init__(self, workspace: Workspace, timer: Timer) -> None:
        self.enabled = False
        """Whether the kernels are used at all."""
        self.lowered: Counter[Kind] = Counter()
        """The pieces of this step that the kernels made, by their last calls."""
        self.error, self.refused = 0.0, list[float]()
        """The largest error of the checks that passed, and the errors of those that failed."""
        self.differences: list[float] | None = None
        """While this is a list, torch also makes each piece, and how far they differ is added."""
        self._workspace, self._timer = workspace, timer
        self._numbers: dict[Hashable, int] = {}
        self._orders: dict[int, tuple[int, ...] | None] = {}
        self._prepared: dict[Hashable, _Prepared] = {}
        self._met: Counter[Hashable] = Counter()

    def start_step(self) -> None:
        self._met.clear()
        self.lowered.clear()

    def forget(self, is_written: Callable[[Tensor], bool]) -> None:
        """Drop the layouts of weights that are about to change."""
        for key, prepared in list(self._prepared.items()):
            if any(map(is_written, prepared.weights)):
                del self._prepared[key]

    def tensor(self, node: Node) -> Tensor:
        """The value of `node`, with the strides and the aliases that torch would have given it."""
        if node.tensor is None:
            if node.base is None and (node.field is not None or self._lower(node)):
                assert node.field is not None
                node.tensor = _in_order(_on_grid(node.field, node), node.order)
            else:
                node.tensor = node.by_torch(self.tensor)
                node.release()
        return node.tensor

    def settle(self, node: Node) -> None:
        """Compute a node that is no view, in whichever layout comes first."""
        if node.field is None and (node.tensor is not None or not self._lower(node)):
            node.order = _order_of(self.tensor(node))

    def _lower(self, node: Node) -> bool:
        if not self.enabled or not (piece := _piece(node)):
            return False
        for source in piece.inputs:
            self.settle(source)
        description, weights = _describe(piece)
        key = self._numbers.setdefault(description, len(self._numbers))
        if (
            self._orders.get(key, ()) is None
            or (kernel := self._kernel(piece, key, weights)) is None
        ):
            return False
        if key not in self._orders:
            with during(preparing):
                self._orders[key] = self._check(piece, kernel)
        if (order := self._orders[key]) is None:
            return False
        for source in piece.inputs:
            if source.field is None:
                source.field = _as_field(self.tensor(source), source)
        node.field = self._run(piece, kernel, [source.field for source in piece.inputs])
        node.order = order
        if self.differences is not None:
            found = _on_grid(node.field, node)
            self.differences.append(difference(partial(_by_torch, piece), found))
        node.release()
        self.lowered.update(part.kind for part in piece.convolutions or [node])
        return True

    def _kernel(self, piece: _Piece, key: int, weights: list[Tensor]) -> Any:
        # Layers that look alike are told apart by their turns within the step.
        self._met[key] += 1
        place, stamps = (key, self._met[key]), [*map(_stamp, weights)]
        old = self._prepared.get(place)
        if old is None or (old.stamps != stamps and not _has_same_values(old, weights)):
            with during(preparing):
                old = self._prepared[place] = _Prepared(_build(piece, self._timer), weights, stamps)
        return old.kernel

    def _check(self, piece: _Piece, kernel: Any) -> tuple[int, ...] | None:
        """Run one row of noise both ways. If they agree, return the order of torch's result."""
        generator, values = torch.Generator().manual_seed(0), {}
        for source in piece.inputs:
            shape = (1, *source.shape[1:])
            noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            values[source] = _in_order(noise.to(source.device), source.order)
        found = self._run(
            piece, kernel, [_as_field(values[source], source) for source in piece.inputs]
        )
        with ExactProducts() if found.is_cuda else nullcontext():
            expected = _replayed(values, piece.node)
        size = expected.norm().clamp(min=torch.finfo(expected.dtype).tiny)  # A ReLU may give all 0.
        error = float((_on_grid(found, piece.node) - expected).norm() / size)
        if not error <= TOLERANCE:
            self.refused.append(error)
            return None
        self.error = max(self.error, error)
        return _order_of(expected)

    def _run(self, piece: _Piece, kernel: Any, fields: list[Any]) -> Tensor:
        node, (rows, points, _) = piece.node, fields[0].shape
        if node.kind in (Kind.PAD, Kind.CROP):
            return _resized(fields[0], node)
        if node.kind is Kind.BY_TORCH:
            return _as_field(node.by_torch(lambda each: _on_grid(fields[0], each)), node)
        result = new_field(node.device, rows, points, padded_width(node.channels, node.device))
        if piece.chain is None:
            return kernel(_padded(fields[0]), result, self._workspace)
        stages: list[Stage] = kernel
        if piece.chain.skipped is not None or stages[0].weight.ndim == 1:
            fields = [*map(_padded, fields)]
        keys = None
        if draws := piece.chain.draws():
            keys = draws[0][0][:rows].contiguous()
            stages = [replace(s, draw=draws[s.draw][1]) if s.rate else s for s in stages]
        return self._timer.pointwise(fields[-1], fields[0], stages, result, keys)


def _piece(node: Node) -> _Piece | None:
    if convolutions := [node] if node.kind is Kind.CONVOLUTION else factorised_summands(node):
        assert convolutions[0].source is not None
        return _Piece(node, [convolutions[0].source.origin], convolutions=convolutions)
    if node.kind in STEPS:
        chain = Chain.ending_in(node)
        return _Piece(node, [chain.start, *filter(None, [chain.skipped])], chain)
    if node.kind in (Kind.PAD, Kind.CROP, Kind.BY_TORCH):
        return _Piece(node, [node.inputs[0].origin])
    return None


def _build(piece: _Piece, timer: Timer) -> Any:
    if piece.chain is not None:
        return piece.chain.stages()
    if not piece.convolutions:
        return ()
    try:
        return timer.spectral(*convolution_of(piece.convolutions))
    except UnknownCallError:
        return None


def _describe(piece: _Piece) -> tuple[Hashable, list[Tensor]]:
    """All that a piece computes but for its rows and its weights' values, and those weights."""
    numbers = {node: index for index, node in enumerate(piece.inputs)}
    lines: list[Hashable] = [
        (source.shape[1:], source.channel, source.order) for source in piece.inputs
    ]
    weights: list[Tensor] = []
    _number(piece.node, numbers, lines, weights)
    return (piece.node.device, *lines), weights


def _number(
    node: Node, numbers: dict[Node, int], lines: list[Hashable], weights: list[Tensor]
) -> int:
    if node not in numbers:
        assert node.call is not None
        inputs = tuple([_number(source, numbers, lines, weights) for source in node.inputs])
        shapes = [(weight.shape, weight.stride(), weight.dtype) for weight in node.weights]
        own = (node.call.function, node.kind, node.meaning, node.shape[1:], node.channel)
        numbers[node] = len(lines)
        lines.append((*own, node.roles, inputs, *shapes))
        weights += node.weights
    return numbers[node]


def _by_torch(piece: _Piece) -> Tensor:
    """What torch makes of the whole batch, from the fields that the kernel was given."""
    fields: dict[Node, Any] = {source: source.field for source in piece.inputs}
    values = {
        source: _in_order(_on_grid(fields[source], source), source.order) for source in fields
    }
    return _replayed(values, piece.node)


def _replayed(values: dict[Node, Tensor], node: Node) -> Tensor:
    """What torch makes of the `values` of a piece's inputs, however many rows they have."""
    if node.kind is Kind.ZEROS:
        rows = len(next(iter(values.values())))
        return torch.zeros(rows, *node.shape[1:], dtype=node.dtype, device=node.device)
    if node not in values:
        values[node] = node.by_torch(partial(_replayed, values))
    return values[node]


def _stamp(weight: Tensor) -> Hashable:
    """Differs for any other values, so long as `weight` is kept and torch does the writing."""
    version = 0 if weight.is_inference() else version_of(weight)
    return weight.data_ptr(), version, weight.is_conj(), weight.is_neg()


def _has_same_values(old: _Prepared, weights: Sequence[Tensor]) -> bool:
    """For weights that a model forms anew at each step. Asking a GPU would mean waiting for it."""
    return (
        not weights[0].is_cuda
        and old.stamps == [*map(_stamp, old.weights)]
        and all(map(torch.equal, old.weights, weights))
    )


def _order_of(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return (0, *sorted(range(1, tensor.ndim), key=lambda axis: -strides[axis]))


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """`tensor` without gaps and with its axes in that order in memory, copied only if need be."""
    return tensor.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _as_field(tensor: Tensor, node: Node) -> Tensor:
    values = tensor.resolve_neg().movedim(node.channel or 0, -1)
    return laid_out(values.flatten(1, -2))


def _on_grid(field: Tensor, node: Node) -> Tensor:
    return field[..., : node.channels].unflatten(1, node.space).movedim(-1, node.channel or 0)


def _padded(field: Tensor) -> Tensor:
    """`field` with whole vectors of channels, which one from torch may lack."""
    missing = padded_width(field.shape[2], field.device) - field.shape[2]
    return laid_out(functional.pad(field, (0, missing))) if missing else field


def _resized(field: Tensor, node: Node) -> Tensor:
    """`field` with the zeros that `node` adds, or without the margins that it cuts off."""
    space = node.inputs[0].space
    if node.kind is Kind.PAD:
        sides = [each for side in reversed(node.meaning) for each in side]
    else:
        kept = list(zip(node.meaning, space, strict=True))[::-1]
        sides = [each for span, size in kept for each in (-span.start, span.stop - size)]
    return resized(field, space, sides)
