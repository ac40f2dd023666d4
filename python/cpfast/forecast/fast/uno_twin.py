"""A twin of a UNO that shares its layers, but for those that dominate its time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast.fast.plan import UnplannedError
from cpfast.forecast.fast.reading import Reader, is_layer, known_layer, stock_convolution
from cpfast.forecast.fast.timing import Timer
from cpfast.kernels import backends
from cpfast.kernels.layout import laid_out, new_field
from cpfast.kernels.operations.pointwise import Stage
from cpfast.torch_private import with_layers


def is_uno(model: object) -> bool:
    """Whether `model` is a UNO, and no subclass."""
    return is_layer(model, "models.uno", "UNO")


def fuse_uno(
    model: Any, device: torch.device, rates: Mapping[nn.Module, float], timer: Timer
) -> nn.Module:
    """The twin, for a single grid. `rates` has the dropout layers that are on."""
    if not backends.has_native(device):
        raise UnplannedError("the plan for a UNO needs cpfast's kernels")
    ends = {}
    for name in ("lifting", "projection"):
        mlp = getattr(model, name)
        stages = Reader(rates).mlp(mlp)
        if any(stage.rate for stage in stages):
            raise UnplannedError("the lifting or the projection has dropout")
        ends[name] = _Pointwise(stages, mlp.out_channels, timer)
    blocks = []
    for block in model.fno_blocks:
        convs = known_layer(block, "layers.fno_block", "FNOBlocks").convs
        blocks.append(with_layers(block, convs=nn.ModuleList(map(_convolution, convs))))
    return with_layers(model, fno_blocks=nn.ModuleList(blocks), **ends)


class _Pointwise(nn.Module):
    """A channel MLP whose wide hidden layer never leaves the cache."""

    def __init__(self, stages: Sequence[Stage], channels: int, timer: Timer) -> None:
        super().__init__()
        self.stages, self.channels, self.timer = stages, channels, timer

    def forward(self, x: Tensor) -> Tensor:
        field = laid_out(x.flatten(2).mT)
        result = new_field(x.device, len(x), field.shape[1], self.stages[-1].width)
        values = self.timer.pointwise(field, field, self.stages, result)[..., : self.channels]
        return values.mT.contiguous().unflatten(2, x.shape[2:])


def _convolution(conv: Any) -> nn.Module:
    twin = with_layers(stock_convolution(conv))
    if not conv.separable:
        twin._contract = _Product()

    def transform(x: Tensor, output_shape: Sequence[int] | None = None) -> Any:
        # The layer interpolates even from a grid to itself.
        scaled = any(factor != 1 for factor in conv.resolution_scaling_factor or ())
        same = not scaled if output_shape is None else tuple(output_shape) == x.shape[2:]
        return x if same else conv.transform(x, output_shape)

    twin.transform = transform
    return twin


class _Product:
    """Mixes the channels of each mode. The layer's own einsum reorders its weights every time."""

    def __init__(self) -> None:
        self._by_mode: Tensor | None = None

    def __call__(self, x: Tensor, weight: Any, separable: bool) -> Tensor:
        if self._by_mode is None:
            dense = weight if isinstance(weight, Tensor) else weight.to_tensor()
            self._by_mode = dense.flatten(2).permute(2, 0, 1).contiguous()
        rows, channels, *modes = x.shape
        by_mode = x.reshape(rows, channels, math.prod(modes)).permute(2, 0, 1).contiguous()
        return (by_mode @ self._by_mode).permute(1, 2, 0).unflatten(2, modes)
