"""A chain of layers that act on each point by itself, with weights laid out once.

A group norm is one too, once a pass over its input has found each row's means and variances.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import backends, native
from cpfast.kernels.layout import laid_out, new_field, padded_width
from cpfast.kernels.operation import Operation
from cpfast.kernels.operations.dropout import Activation, dropout
from cpfast.kernels.trials import noise, noise_field

# A group norm sums a row in parts of about this many points, whatever the batch and the threads.
_PART_POINTS = 2048


class Norm(NamedTuple):
    """Gives a mean of 0 and a variance of 1 to each of the `groups` of a row's channels.

    Without groups it is a layer norm, which does that to the channels of each point.
    """

    channels: int
    groups: int | None
    epsilon: float


@dataclass(frozen=True)
class Stage:
    """A product, an activation and dropout. A skip adds its product of the chain's input."""

    weight: Tensor
    """[channels in, width], or [width] for a diagonal."""
    bias: Tensor
    skip: bool = False
    activation: Activation = Activation.NONE
    rate: float = 0.0
    draw: int = 0
    norm: Norm | None = None
    """What comes before the product, which is then a diagonal and no skip."""
    offset: Tensor | None = None
    """[width], which a group norm first adds to the value."""

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None, *, skip: bool = False) -> "Stage":
        """From a weight [channels in, channels out] or [channels], and a bias [channels out]."""
        padding = (0, padded_width(weight.shape[-1], weight.device) - weight.shape[-1])
        bias = weight.new_zeros(weight.shape[-1]) if bias is None else bias
        weight, bias = (functional.pad(tensor, padding).contiguous() for tensor in (weight, bias))
        return cls(weight, bias, skip)

    @classmethod
    def of_norm(
        cls, norm: Norm, weight: Tensor | None, bias: Tensor | None, device: torch.device
    ) -> "Stage":
        if weight is None:
            weight = torch.ones(norm.channels, dtype=torch.float32, device=device)
        stage = cls.of(weight, bias)
        return replace(stage, norm=norm, offset=torch.zeros_like(stage.bias))

    @property
    def width(self) -> int:
        return self.weight.shape[-1]

    @property
    def is_group_norm(self) -> bool:
        return self.norm is not None and self.norm.groups is not None


def pointwise(
    field: Tensor,
    value: Tensor,
    stages: Sequence[Stage],
    result: Tensor,
    keys: Tensor | None = None,
    first_draw: int = 0,
) -> Tensor:
    """Take `value` through the stages, whose skips read `field`. The return may be `result`.

    All three fields must be `laid_out`, and so is the return. The value is kept in `result` before
    each group norm but a first stage, so it must have that width there.
    """
    if not is_fused(field.device, field.shape[2], stages):
        return pointwise_by_torch(field, value, stages, result, keys, first_draw)
    for first, *others in _runs(stages):
        run = [_by_row(first, value) if first.is_group_norm else first, *others]
        skipped = field if any(stage.skip for stage in run) else value
        chain = _chain(run, first_draw)
        native.launch(value, "pointwise", *value.shape, skipped, value, keys, chain, result)
        value = result
    return result


def _runs(stages: Sequence[Stage]) -> list[Sequence[Stage]]:
    """The stages of each launch. A group norm has to wait for the whole of its input."""
    starts = [index for index, stage in enumerate(stages) if index == 0 or stage.is_group_norm]
    return [stages[start:stop] for start, stop in pairwise([*starts, len(stages)])]


def _by_row(stage: Stage, value: Tensor) -> Stage:
    """A group norm of `value` as a diagonal, with a weight and a bias for each row."""
    assert stage.norm is not None
    (rows, points, width), (channels, groups, epsilon) = value.shape, stage.norm
    parts = -(-points // _PART_POINTS)
    sums = value.new_empty(rows, parts, 2, width, dtype=torch.float64)
    found = value.new_empty(2, rows, width)
    sizes = (points, width, channels, groups, parts)
    vectors = (stage.offset, stage.weight, stage.bias)
    native.launch(value, "group_norm", rows, sizes, epsilon, value, *vectors, sums, found)
    return replace(stage, weight=found[0], bias=found[1])


def is_fused(device: torch.device, width: int, stages: Sequence[Stage]) -> bool:
    """Whether the kernel runs the chain. A GPU leaves one that it cannot hold to torch."""
    if not backends.runs_cuda(device):
        return backends.has_native(device)
    with torch.cuda.device_of(stages[0].weight):  # Cards differ in their shared memory.
        fits = backends.module_for(device).chain_fits
        return all(fits(width, _chain(run, 0)) for run in _runs(stages))


def _chain(stages: Sequence[Stage], first_draw: int) -> list[tuple[float, ...]]:
    return [
        (s.skip, s.weight.shape[0] if s.weight.ndim == 2 and not s.norm else 0, s.width,
         s.weight.data_ptr(), s.bias.data_ptr(), s.activation, first_draw + s.draw, s.rate,
         *_norm_arguments(s.norm))
        for s in stages
    ]  # fmt: skip


def _norm_arguments(norm: Norm | None) -> tuple[bool, int, float]:
    """The `by_row`, `normed` and `epsilon` of the kernels' Stage."""
    if norm is None or norm.groups is not None:
        return norm is not None, 0, 0.0
    return False, norm.channels, norm.epsilon


def pointwise_by_torch(
    field: Tensor,
    value: Tensor,
    stages: Sequence[Stage],
    result: Tensor,
    keys: Tensor | None = None,
    first_draw: int = 0,
) -> Tensor:
    """`pointwise` by torch's own products, a stage at a time and in the fields' own layout."""
    for stage in stages:
        source = field if stage.skip else _standardised(value, stage)
        addend = value + stage.bias if stage.skip else stage.bias
        if stage.weight.ndim == 2:
            value = _add_product(addend, source[..., : len(stage.weight)], stage.weight)
        else:
            value = torch.addcmul(addend, source, stage.weight)
        if stage.rate > 0:
            assert keys is not None
            value = _dropped(value, keys, first_draw + stage.draw, stage)
        else:
            value = stage.activation(value)
    return laid_out(value)


def _standardised(value: Tensor, stage: Stage) -> Tensor:
    if stage.norm is None:
        return value
    channels, groups, epsilon = stage.norm
    if groups is None:
        values = functional.layer_norm(value[..., :channels], [channels], eps=epsilon)
    else:
        assert stage.offset is not None
        values = (value + stage.offset)[..., :channels].mT.contiguous()
        values = functional.group_norm(values, groups, eps=epsilon).mT
    return laid_out(functional.pad(values, (0, stage.width - channels)))


def _add_product(addend: Tensor, source: Tensor, weight: Tensor) -> Tensor:
    """`addend + source @ weight`, which overwrites `addend` if that is a field."""
    total = addend
    if addend.ndim == 1:
        rows, points, _ = source.shape
        total = new_field(source.device, rows, points, len(addend)).copy_(addend)
    terms = [(source, weight)]
    if source.is_cuda and _allows_tf32():
        # The flag belongs to every thread, so it stays. The parts lose next to nothing to it.
        source_top, weight_top = _tf32_part(source), _tf32_part(weight)
        terms = [(source - source_top, weight), (source_top, weight - weight_top)]
        terms.append((source_top, weight_top))
    for left, right in terms:
        # cuBLAS takes each operand either way round, so torch copies none.
        total.baddbmm_(left, right.expand(len(left), -1, -1))
    return total


def _allows_tf32() -> bool:
    # From torch 2.9 on, the older flag raises an error once a program has set the newer.
    flags = torch.backends.cuda.matmul
    precision = getattr(flags, "fp32_precision", None)
    return bool(flags.allow_tf32 if precision is None else precision == "tf32")


def _tf32_part(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & ~0x1FFF).view(torch.float32)


def _dropped(value: Tensor, keys: Tensor, draw: int, stage: Stage) -> Tensor:
    if value.is_contiguous():
        return dropout(value, keys, draw, stage.rate, stage.activation)
    # A mask numbers its places channel by channel, which is how these values lie.
    line = value.mT.flatten(1).unsqueeze(2)
    return dropout(line, keys, draw, stage.rate, stage.activation).view(value.mT.shape).mT


def _trial(device: torch.device) -> Iterator[Tensor]:
    def weights(*shape: int) -> Tensor:
        return noise(*shape).to(device)

    for points, channels, hidden in [(1, 3, 40), (71, 19, 7), (18, 40, 70), (16, 72, 16)]:
        stages = [
            replace(Stage.of(weights(channels, channels) / channels, skip=True), rate=0.25),
            Stage.of(weights(channels, hidden) / channels, weights(hidden)),
            replace(Stage.of(weights(hidden, channels) / hidden), activation=Activation.GELU),
            replace(Stage.of(weights(channels), skip=True), activation=Activation.RELU),
        ]
        for groups, activation in [(None, Activation.SILU), (1, Activation.TANH)]:
            norm = Stage.of_norm(Norm(channels, groups, 1.0), weights(channels), None, device)
            stages.append(replace(norm, activation=activation))
        field, keys = noise_field(points, channels, device), torch.tensor([4, 5], device=device)
        yield pointwise(field, -field, stages, torch.empty_like(field), keys)[..., :channels]


OPERATION = Operation("pointwise", _trial, exact=False)
