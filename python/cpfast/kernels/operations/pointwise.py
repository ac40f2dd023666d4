"""A chain of layers that act on each point by itself, with weights laid out once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import backends, native
from cpfast.kernels.layout import laid_out, new_field, padded_width
from cpfast.kernels.operation import Operation
from cpfast.kernels.operations.dropout import Activation, dropout
from cpfast.kernels.trials import noise, noise_field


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

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None, *, skip: bool = False) -> "Stage":
        """From a weight [channels in, channels out] or [channels], and a bias [channels out]."""
        padding = (0, padded_width(weight.shape[-1], weight.device) - weight.shape[-1])
        bias = weight.new_zeros(weight.shape[-1]) if bias is None else bias
        weight, bias = (functional.pad(tensor, padding).contiguous() for tensor in (weight, bias))
        return cls(weight, bias, skip)

    @property
    def width(self) -> int:
        return self.weight.shape[-1]


def pointwise(
    field: Tensor,
    value: Tensor,
    stages: Sequence[Stage],
    result: Tensor,
    keys: Tensor | None = None,
    first_draw: int = 0,
) -> Tensor:
    """Take `value` through the stages, whose skips read `field`. The return may be `result`.

    All three fields must be `laid_out`, and so is the return.
    """
    if not is_fused(field.device, field.shape[2], stages):
        return pointwise_by_torch(field, value, stages, result, keys, first_draw)
    chain = _chain(stages, first_draw)
    native.launch(field, "pointwise", *field.shape, field, value, keys, chain, result)
    return result


def is_fused(device: torch.device, width: int, stages: Sequence[Stage]) -> bool:
    """Whether one kernel runs the chain. A GPU leaves one that it cannot hold to torch."""
    if not backends.runs_cuda(device):
        return backends.has_native(device)
    with torch.cuda.device_of(stages[0].weight):  # Cards differ in their shared memory.
        return backends.module_for(device).chain_fits(width, _chain(stages, 0))


def _chain(stages: Sequence[Stage], first_draw: int) -> list[tuple[float, ...]]:
    return [
        (s.skip, s.weight.shape[0] if s.weight.ndim == 2 else 0, s.width, s.weight.data_ptr(),
         s.bias.data_ptr(), s.activation, first_draw + s.draw, s.rate)
        for s in stages
    ]  # fmt: skip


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
        source = field if stage.skip else value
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
        field, keys = noise_field(points, channels, device), torch.tensor([4, 5], device=device)
        yield pointwise(field, -field, stages, torch.empty_like(field), keys)[..., :channels]


OPERATION = Operation("pointwise", _trial, exact=False)
