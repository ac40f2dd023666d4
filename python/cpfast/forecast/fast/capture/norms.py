"""Rules for the norms whose statistics are those of one row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from cpfast.forecast.fast.capture.graph import Kind, Node, is_plain, require, rule
from cpfast.kernels.operations.pointwise import Norm, Stage


class Normed(NamedTuple):
    """The meaning of a node of the kind NORM. It says which `weights` the node has."""

    norm: Norm
    has_weight: bool
    has_bias: bool


def stage_of_norm(node: Node) -> Stage:
    norm, has_weight, has_bias = node.meaning
    weight, bias = node.weights[0] if has_weight else None, node.weights[-1] if has_bias else None
    return Stage.of_norm(norm, weight, bias, node.device)


def _normed(x: Node, groups: int | None, weight: Any, bias: Any, eps: float) -> Node:
    weights = [tensor for tensor in (weight, bias) if tensor is not None]
    for tensor in weights:
        require(is_plain(tensor, x.device))
        require(tensor.dtype is x.dtype and tensor.shape == (x.channels,))
    # torch refuses some norms of a single value. Without an epsilon, rounding may decide on NaN.
    require(type(eps) is float and eps > 0 and math.prod(x.space) > 1)
    meaning = Normed(Norm(x.channels, groups, eps), weight is not None, bias is not None)
    return Node(Kind.NORM, [x], x.shape, meaning, weights, channel=x.channel)


@rule(functional.group_norm)
def _group_norm(
    input: Node, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    require(type(input) is Node and input.channel == 1)
    require(type(num_groups) is int and num_groups > 0 and input.channels % num_groups == 0)
    return _normed(input, num_groups, weight, bias, eps)


@rule(functional.instance_norm)
def _instance_norm(
    input: Node,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    require(use_input_stats and running_mean is None and running_var is None)
    return _group_norm(input, input.shape[1], weight, bias, eps)


@rule(functional.layer_norm)
def _layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Node:
    """Over the channels of a point, over the points of a channel, or over both."""
    require(type(input) is Node and input.channel is not None)
    first = len(input.shape) - len(normalized_shape)
    require(first > 0 and tuple(normalized_shape) == input.shape[first:])
    if first == input.channel == len(input.shape) - 1:
        return _normed(input, None, weight, bias, eps)
    require(weight is None and bias is None)  # They would differ from point to point.
    require(first == 1 or (input.channel == 1 and first == 2 < len(input.shape)))
    return _normed(input, 1 if first == 1 else input.channels, None, None, eps)
