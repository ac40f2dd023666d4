"""A small U-Net from a frame's inputs to a shift and a width for each entry.

Its weights are one vector, and its activations are [batch, *space, units]. It works on patches of
cells, at three resolutions. Without a grid, cells share only their mean, and the points of meshes
not even that. Each channel also has a direct linear map from its own inputs, so that many channels
need not squeeze through few units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.fits.corrected.frames import LARGEST_ERROR, count_inputs
from cpfast.fits.corrected.layout import Layout

Layers = dict[str, Tensor]

_GRID_UNITS, _MESH_UNITS = (32, 48, 64), (32, 32, 32)
_LEAST_TO_HALVE = (32, 8, 8)  # Cells along an axis, on the way to each resolution.
_KNOTS = 5  # A block's dependence on the lead is linear between this many.
_LEAST_WIDTH = 0.005
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


def is_hidden(name: str, layer: Tensor) -> bool:
    """Whether a layer is a matrix whose results stay inside the network."""
    return layer.ndim == 2 and name not in ("head", "direct.bias")


@dataclass(frozen=True)
class UNet:
    layout: Layout

    @cached_property
    def patches(self) -> list[tuple[int, ...]]:
        """For each resolution, how many cells of the one before make a cell."""
        size, found = self.layout.size, []
        for least in _LEAST_TO_HALVE:
            found.append(tuple(1 + (self.layout.is_grid and n >= least) for n in size))
            size = tuple(-(-n // step) for n, step in zip(size, found[-1], strict=True))
        return found

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The layers in the order in which the weights hold them. Matrices are [out, in]."""
        layout, cells = self.layout, [*map(math.prod, self.patches)]
        units = _GRID_UNITS if layout.is_grid else _MESH_UNITS
        taps = 3 ** len(layout.size) if layout.is_grid else 1
        matrices = {
            "stem": (units[0], layout.channels * count_inputs(layout) * cells[0]),
            "mean": (units[-1], units[-1]),
            "head": (2 * layout.channels * cells[0], units[0]),
        }
        by_lead = {}
        for level, count in enumerate(units):
            if level:
                matrices[f"down{level}"] = (count, units[level - 1] * cells[level])
                matrices[f"up{level}"] = (units[level - 1] * cells[level], count)
            for block in (f"before{level}", f"after{level}")[level == 0 :]:
                matrices[f"{block}.in"] = matrices[f"{block}.out"] = (count, taps * count)
                by_lead[f"{block}.lead"] = (_KNOTS, 2, count)
        biases = {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
        direct = (layout.channels, 2 * cells[0], count_inputs(layout) * cells[0])
        return {**matrices, **biases, **by_lead, "direct": direct, "direct.bias": direct[:2]}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def layers(self, weights: Tensor) -> Layers:
        """Views of the weights."""
        parts = weights.split([*map(math.prod, self.shapes.values())])
        shapes = self.shapes.items()
        return {name: part.view(shape) for (name, shape), part in zip(shapes, parts, strict=True)}

    def first_weights(self, generator: torch.Generator) -> Tensor:
        """Those that give no shift and a constant width."""
        weights = torch.zeros(self.size, dtype=torch.float32, device="cpu")
        for name, layer in self.layers(weights).items():
            if is_hidden(name, layer):
                added = name.endswith(".out") or name.startswith(("up", "mean"))
                std = (0.3 if added else 1.0) / math.sqrt(layer.shape[1])
                layer.normal_(0, std, generator=generator)
        return weights

    def shrink_shifts(self, layers: Layers, factor: float) -> None:
        """In place. Each cell of a patch has its channels' shifts, and then their widths."""
        for name in ("head", "head.bias"):
            layers[name].unflatten(0, (-1, 2, self.layout.channels))[:, 0] *= factor
        for name in ("direct", "direct.bias"):
            layers[name][:, ::2] *= factor

    def patched(self, inputs: Tensor) -> Tensor:
        """What the stem multiplies, as [channel, patches, inputs × cells of a patch]."""
        x = _whole_patches(inputs.transpose(1, 2).flatten(1, 2), self.patches[0])
        for dim, step in enumerate(self.patches[0], 2):
            x = x.unfold(dim, step, step)
        x = x.flatten(2, inputs.ndim - 2).unflatten(1, (inputs.shape[2], -1))
        return x.movedim((1, 3), (0, 2)).flatten(3).flatten(1, 2)

    def __call__(self, layers: Layers, inputs: Tensor, leads: Tensor) -> tuple[Tensor, Tensor]:
        """The shifts and the positive widths, each [batch, channel, *space]."""
        size = inputs.shape[3:]
        # A part that was cut from a periodic axis has edges.
        axes = zip(self.layout.periodic, size, self.layout.size, strict=True)
        periodic = [wraps and n == whole for wraps, n, whole in axes]
        place = leads[:, None].to(inputs.dtype) * ((_KNOTS - 1) / max(1, self.layout.leads - 1))
        knots = (1 - (place - torch.arange(_KNOTS, device=leads.device)).abs()).clamp(min=0)

        def linear(name: str, x: Tensor) -> Tensor:
            return _linear(x, layers[name], layers[f"{name}.bias"])

        def local(name: str, x: Tensor) -> Tensor:
            if not self.layout.is_grid:
                return linear(name, x)
            return _convolved(x, layers[name], layers[f"{name}.bias"], periodic)

        def block(name: str, x: Tensor) -> Tensor:
            by_lead = _linear(knots, layers[f"{name}.lead"].flatten(1).T)
            gain, offset = by_lead.view(x.shape[0], *[1] * len(size), -1).chunk(2, -1)
            hidden = _silu(local(f"{name}.in", torch.addcmul(offset, x, 1 + gain)))
            return x + local(f"{name}.out", hidden)

        with torch.autocast(inputs.device.type, enabled=False):
            kernel = layers["stem"].unflatten(1, (-1, *self.patches[0]))
            inputs = inputs.transpose(1, 2).flatten(1, 2)
            x = _gathered(inputs, kernel, layers["stem.bias"])
            finer, levels = [], range(1, len(self.patches))
            for level in levels:
                finer.append(x)
                kernel = layers[f"down{level}"].unflatten(1, (*self.patches[level], -1))
                x = _gathered(x.movedim(-1, 1), kernel.movedim(-1, 1), layers[f"down{level}.bias"])
                x = block(f"before{level}", x)
            pooled = _silu(x)
            if not self.layout.space.meshes:
                pooled = pooled.mean([*range(1, x.ndim - 1)], keepdim=True)
            x = x + linear("mean", pooled)
            for level in reversed(levels):
                coarse, x = linear(f"up{level}", block(f"after{level}", x)), finer.pop()
                x = x + _scattered(coarse, self.patches[level], x.shape[1:-1])
            kernel = layers["direct"].flatten(0, 1).unflatten(1, (-1, *self.patches[0]))
            direct = _gathered(inputs, kernel, layers["direct.bias"].flatten())
            direct = direct.unflatten(-1, (self.layout.channels, -1)).mT.flatten(-2)
            found = _scattered(linear("head", block("after0", x)) + direct, self.patches[0], size)
        shifts, widths = found.movedim(-1, 1).clamp(-LARGEST_ERROR, LARGEST_ERROR).chunk(2, 1)
        return shifts, (widths + 1).exp().log1p() + _LEAST_WIDTH


def _may_round_by_place(*operands: Tensor) -> bool:
    """On a CPU, a sample's place in its batch must not move its band. Training is free of that."""
    return torch.compiler.is_compiling() or any(x.requires_grad or x.is_cuda for x in operands)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """BLAS rounds the rows at the edge of its tiles differently, and a convolution does not."""
    if _may_round_by_place(x, matrix):
        return functional.linear(x, matrix, bias)
    cells = x.reshape(x.shape[0], 1, -1, x.shape[-1]).movedim(-1, 1)
    found = _convolution(cells, matrix[..., None, None], bias)
    return found.movedim(1, -1).reshape(*x.shape[:-1], -1)


def _convolution(x: Tensor, kernel: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    if kernel[0, 0].numel() == 1 and not _may_round_by_place(x, kernel):
        options["dilation"] = 2  # Changes no value, but keeps torch from handing this to BLAS.
    return _CONVOLUTIONS[kernel.ndim - 3](x, kernel, bias, **options)


def _silu(x: Tensor) -> Tensor:
    """torch's silu and softplus round the last entries of each thread's share differently."""
    if _may_round_by_place(x):
        return functional.silu(x)
    divisor = x.neg().exp_().add_(1)
    return torch.div(x, divisor, out=divisor)


def _convolved(x: Tensor, matrix: Tensor, bias: Tensor, periodic: Sequence[bool]) -> Tensor:
    for dim, wraps in enumerate(periodic, 1):
        if wraps:
            x = torch.cat([x.narrow(dim, -1, 1), x, x.narrow(dim, 0, 1)], dim)
    kernel = matrix.view(len(matrix), *[3] * len(periodic), -1).movedim(-1, 1)
    padding = [int(not wraps) for wraps in periodic]
    return _convolution(x.movedim(-1, 1), kernel, bias, padding=padding).movedim(1, -1)


def _whole_patches(x: Tensor, patch: Sequence[int]) -> Tensor:
    """[batch, units, *space], with the last cell of an odd axis repeated."""
    for dim, step in enumerate(patch, 2):
        if x.shape[dim] % step:
            x = torch.cat([x, x.narrow(dim, -1, 1)], dim)
    return x


def _gathered(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """From [batch, units, *space] to activations, with one cell for each patch."""
    patch = tuple(kernel.shape[2:])
    groups = x.shape[1] // kernel.shape[1]
    found = _convolution(_whole_patches(x, patch), kernel, bias, stride=patch, groups=groups)
    return found.movedim(1, -1).contiguous()


def _scattered(x: Tensor, patch: Sequence[int], size: Sequence[int]) -> Tensor:
    """Each cell's units as the cells of a patch, cut to a space of this size."""
    axes = len(patch)
    x = x.unflatten(-1, (*patch, -1))
    x = x.movedim(tuple(range(axes + 1, 2 * axes + 1)), tuple(range(2, 2 * axes + 1, 2)))
    x = x.reshape(x.shape[0], *(x.shape[2 * i + 1] * step for i, step in enumerate(patch)), -1)
    return x[(slice(None), *map(slice, size))]
