"""Models of one 64 × 64 channel that have no fast path."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolutions(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.GELU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GELU(),
    )


class UNet(nn.Module):
    """Three levels, of 16, 32 and 64 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, (1, 16, 32), (16, 32, 64)))
        self.up = nn.ModuleList(map(_convolutions, (96, 48), (32, 16)))
        self.project = nn.Conv2d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.down[0](x)]
        for block in self.down[1:]:
            levels.append(block(functional.avg_pool2d(levels[-1], 2)))
        h = levels.pop()
        for block in self.up:
            h = block(torch.cat([functional.interpolate(h, scale_factor=2), levels.pop()], dim=1))
        return self.project(h)


class Transformer(nn.Module):
    """Four encoder layers of width 64, on 256 patches of 4 × 4."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Conv2d(1, 64, 4, 4), nn.ConvTranspose2d(64, 1, 4, 4)
        self.places = nn.Parameter(torch.randn(256, 64) / 8)
        layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.layers(self.embed(x).flatten(2).mT + self.places)
        return self.project(patches.mT.unflatten(2, (16, 16)))


def spherical_fno() -> nn.Module:
    """neuraloperator's SFNO, which needs torch-harmonics."""
    from neuralop.models import SFNO

    return SFNO(n_modes=(16, 32), in_channels=1, out_channels=1, hidden_channels=16)
