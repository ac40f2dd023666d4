"""Computes nodes by the kernels, once each piece of a graph has been checked against torch."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.forecast.fast.capture.chains import STEPS, Chain, factorised_summands
from cpfast.forecast.fast.capture.graph import Kind, Node, UnknownCallError
from cpfast.forecast.fast.capture.layouts import Layouts, Order, rows_to_check
from cpfast.forecast.fast.capture.terms import along, convolution_of
from cpfast.forecast.fast.precision import ExactProducts, difference, failed_rows, noise
from cpfast.forecast.fast.timing import Timer
from cpfast.kernels.layout import Workspace, laid_out, new_field, padded_width, resized
from cpfast.kernels.operations.pointwise import Stage


@dataclass(frozen=True)
class _Piece:
    """The calls that lead from the fields `inputs` to `node`, which one kernel is to make."""

    node: Node
    inputs: Sequence[Node]
    chain: Chain | None = None
    convolutions: Sequence[Node] = ()
    """One, or the summands of a factorised one."""


class Lowering:
    """Keeps the checks and the laid-out weights of one call's graphs from step to step."""

    def __init__(self, workspace: Workspace, timer: Timer) -> None:
        self.enabled = False
        """Whether the kernels are used at all."""
        self.lowered: Counter[Kind] = Counter()
        """The pieces of this step that the kernels made, by their last calls."""
        self.differences: list[float] | None = None
        """While this is a list, torch also makes each piece, and how far they differ is added."""
        self._workspace, self._timer = workspace, timer
        self.layouts = Layouts()

    def start_step(self) -> None:
        self.layouts.start_step()
        self.lowered.clear()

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
        if not self.enabled or node.declined or not (piece := _piece(node)):
            return False
        for source in piece.inputs:
            self.settle(source)
        convolves = bool(piece.convolutions)
        ready = self.layouts.kernel(
            *_describe(piece),
            partial(_build, piece, self._timer),
            partial(self._check, piece),
            costly=convolves,
            rows=rows_to_check(node),
        )
        if ready is None:
            node.declined = True
            return False
        kernel, node.order = ready
        for source in piece.inputs:
            if source.field is None:
                source.field = _as_field(self.tensor(source), source)
        fields = [source.field for source in piece.inputs]
        node.field = self._run(piece, kernel, fields, self._workspace)
        if convolves:
            # A transform of all axes spreads a NaN as if the grid were one line.
            lines = node.field.shape[1:2] if along(piece.convolutions[0]) is None else node.space
            if (rows := failed_rows(node.field, lines)) is not None:
                # torch may keep it to its own channel.
                _on_grid(node.field, node)[rows] = _by_torch(piece, rows)
        if self.differences is not None:
            found = _on_grid(node.field, node)
            self.differences.append(difference(partial(_by_torch, piece), found))
        node.release()
        self.lowered.update(part.kind for part in piece.convolutions or [node])
        return True

    def _check(self, piece: _Piece, kernel: Any) -> tuple[Order, float]:
        """Run a few rows of noise both ways. Return the order of torch's result, and the error."""
        values = {}
        for number, source in enumerate(piece.inputs):
            shape = [rows_to_check(piece.node), *source.shape[1:]]
            drawn = noise([shape[axis] for axis in source.order], source.device, number)
            values[source] = drawn.permute([*map(source.order.index, range(len(shape)))])
        fields = [_as_field(values[source], source) for source in piece.inputs]
        found = self._run(piece, kernel, fields, Workspace())
        with ExactProducts() if found.is_cuda else nullcontext():
            expected = _replayed(values, piece.node)
        size = expected.norm().clamp(min=torch.finfo(expected.dtype).tiny)  # A ReLU may give all 0.
        error = float((_on_grid(found, piece.node) - expected).norm() / size)
        return _order_of(expected), error

    def _run(self, piece: _Piece, kernel: Any, fields: list[Any], workspace: Workspace) -> Tensor:
        node, (rows, points, _) = piece.node, fields[0].shape
        if node.kind in (Kind.PAD, Kind.CROP):
            return _resized(fields[0], node)
        if node.kind is Kind.BY_TORCH:
            return _as_field(node.by_torch(lambda each: _on_grid(fields[0], each)), node)
        result = new_field(node.device, rows, points, padded_width(node.channels, node.device))
        if piece.chain is None:
            return kernel(_padded(fields[0]), result, workspace)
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


def _by_torch(piece: _Piece, rows: Tensor | slice = slice(None)) -> Tensor:
    """What torch makes of those rows, from the fields that the kernel was given."""
    fields: dict[Node, Any] = {source: source.field for source in piece.inputs}
    values = {s: _in_order(_on_grid(fields[s], s)[rows], s.order) for s in fields}
    return _replayed(values, piece.node)


def _replayed(values: dict[Node, Tensor], node: Node) -> Tensor:
    """What torch makes of the `values` of a piece's inputs, however many rows they have."""
    if node.kind is Kind.ZEROS:
        rows = len(next(iter(values.values())))
        return torch.zeros(rows, *node.shape[1:], dtype=node.dtype, device=node.device)
    if node not in values:
        values[node] = node.by_torch(partial(_replayed, values))
    return values[node]


def _order_of(tensor: Tensor) -> tuple[int, ...]:
    strides, shape = tensor.stride(), tensor.shape
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1)))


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
