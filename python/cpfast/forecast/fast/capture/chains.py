"""The longest pointwise chain that ends in a node, and its stages for the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.graph import Kind, Node
from cpfast.forecast.fast.capture.norms import stage_of_norm
from cpfast.forecast.fast.capture.terms import along
from cpfast.kernels.operations.dropout import Activation
from cpfast.kernels.operations.pointwise import Stage

STEPS = (Kind.LINEAR, Kind.SCALE, Kind.SHIFT, Kind.ACTIVATION, Kind.NORM, Kind.DROPOUT, Kind.SUM)


@dataclass(frozen=True)
class Step:
    node: Node
    branch: Sequence[Node] = ()
    """What a sum does to the skipped field before it adds it: a product, a shift, or both."""


@dataclass(frozen=True)
class Chain:
    """`steps` take the field `start` along, and their sums add the field `skipped`."""

    start: Node
    skipped: Node | None
    steps: Sequence[Step]

    @classmethod
    def ending_in(cls, node: Node) -> "Chain":
        steps: list[Step] = []
        skipped, keys = None, None
        longest = None
        while not steps or _is_inner(node):
            # A group norm reads the whole of a stored field, to which it can add a shift.
            if any(_is_group_norm(step.node) for step in steps[-2:]) and not (
                _is_group_norm(steps[-1].node) and node.kind is Kind.SHIFT
            ):
                break
            step, previous = Step(node), node.inputs[0].origin
            if node.kind is Kind.DROPOUT:
                if keys is not None and keys is not _draw(node)[0]:
                    break
                keys = _draw(node)[0]
            elif node.kind is Kind.SUM:
                sides = [(_branch(side.origin), other.origin) for side, other in _both(node)]
                sides = [side for side in sides if skipped in (None, side[0][0])]
                if not sides:
                    break
                (skipped, branch), previous = max(sides, key=lambda side: side[0][0].uses)
                step = Step(node, branch)
            steps.append(step)
            node = previous
            # The kernel reads both of its fields at one width.
            if skipped is None or skipped.channels == node.channels:
                longest = cls(node, skipped, steps[::-1])
        assert longest is not None
        return longest

    def stages(self) -> list[Stage]:
        """With each dropout's `draw` set to its number in the chain."""
        stages: list[Stage] = []
        draws = 0
        for step in self.steps:
            node, last = step.node, stages[-1] if stages else None
            # A stage makes a product, adds a bias, activates and drops, in that order.
            linear = last is not None and not last.activation and not last.rate
            if node.kind in (Kind.LINEAR, Kind.SCALE):
                stages.append(Stage.of(*_affine([node], node)))
            elif node.kind is Kind.SUM:
                stages.append(Stage.of(*_affine(step.branch, node), skip=True))
            elif node.kind is Kind.NORM:
                stages.append(norm := stage_of_norm(node))
                if norm.is_group_norm and last is not None:
                    stages = [replace(norm, offset=last.bias)]
            elif node.kind is Kind.SHIFT:
                stages.append(shift := Stage.of(*_affine([node], node)))
                if linear:
                    stages[-2:] = [replace(stages[-2], bias=stages[-2].bias + shift.bias)]
            else:
                if not linear and (node.kind is Kind.ACTIVATION or last is None or last.rate):
                    stages.append(Stage.of(*_affine([], node)))
                if node.kind is Kind.ACTIVATION:
                    stages[-1] = replace(stages[-1], activation=Activation(node.meaning))
                else:
                    stages[-1] = replace(stages[-1], rate=node.meaning, draw=draws)
                    draws += 1
        # A convolution's bias goes into the skip that follows it.
        if [step.node.kind for step in self.steps[:2]] == [Kind.SHIFT, Kind.SUM]:
            stages[:2] = [replace(stages[1], bias=stages[0].bias + stages[1].bias)]
        return stages

    def draws(self) -> list[tuple[Tensor, int]]:
        """The keys and the draw of each dropout."""
        return [_draw(step.node) for step in self.steps if step.node.kind is Kind.DROPOUT]


def _draw(node: Node) -> tuple[Tensor, int]:
    assert node.call is not None
    return node.call.args[1], node.call.args[2]


def _both(node: Node) -> list[tuple[Node, Node]]:
    first, second = node.inputs
    return [(second, first), (first, second)]


def _is_group_norm(node: Node) -> bool:
    return node.kind is Kind.NORM and node.meaning.norm.groups is not None


def _is_inner(node: Node) -> bool:
    """Whether a chain may compute `node` on its way, and never store it."""
    return node.kind in STEPS and _is_needed_once(node) and not factorised_summands(node)


def _is_needed_once(node: Node) -> bool:
    return node.uses == 1 and node.field is None and node.tensor is None


def factorised_summands(node: Node) -> list[Node]:
    """The convolutions that `node` sums, if each takes the same field along another axis."""
    found, waiting = [], [node]
    while waiting:
        term = waiting.pop()
        if term is not node and not _is_needed_once(term):
            return []
        # Python's `sum` starts by adding 0.
        if term.kind is Kind.SUM or (term.kind is Kind.SHIFT and term.meaning == 0):
            waiting += [side.origin for side in term.inputs]
        elif term.kind is Kind.CONVOLUTION and along(term) is not None:
            found.append(term)
        else:
            return []
    sources = {(term.source and term.source.origin, term.space) for term in found}
    return found if len(sources) == 1 and len({*map(along, found)}) == len(found) else []


def _branch(node: Node) -> tuple[Node, list[Node]]:
    """The field that a summand starts from, and what a skip can do to it on the way."""
    branch: list[Node] = []
    for kinds in ((Kind.SHIFT,), (Kind.LINEAR, Kind.SCALE)):
        if node.kind in kinds and _is_inner(node) and node.inputs[0].channels == node.channels:
            branch.insert(0, node)
            node = node.inputs[0].origin
    return node, branch


def _affine(nodes: Sequence[Node], result: Node) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a product and then a shift, either of which may be absent."""
    weight = torch.ones(result.channels, dtype=torch.float32, device=result.device)
    ones, bias = weight, torch.zeros_like(weight)
    for node in nodes:
        if node.kind is Kind.LINEAR:
            matrix, *own = node.weights
            weight = matrix.flatten(1).T if node.meaning else matrix
            bias = own[0] if own else bias
            continue
        values = node.meaning * (ones * node.weights[0].flatten() if node.weights else ones)
        weight, bias = (values, bias) if node.kind is Kind.SCALE else (weight, bias + values)
    return weight, bias
