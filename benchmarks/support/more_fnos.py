"""Two more FNOs of the usual size. Each maps [batch, 1, 64, 64] to the same shape."""

import torch
from neuralop.models import FNO
from torch import Tensor, nn
from torch.nn import functional


def normed_fno() -> nn.Module:
    """neuraloperator's FNO, with group norms and SiLU."""
    return FNO((16, 16), 1, 1, 32, norm="group_norm", non_linearity=functional.silu)


def factorised_fno() -> nn.Module:
    """The F-FNO of Tran et al. (2023), with four layers of width 32 and 16 modes on each axis."""
    return FactorisedFNO(width=32, modes=16, layers=4)


class FactorisedLayer(nn.Module):
    """A spectral convolution along each axis, and a feed-forward network on their sum."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.down, self.across = (
            nn.Parameter(torch.randn(width, width, modes, 2) / (2 * width) ** 0.5) for _ in range(2)
        )
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        height, length = x.shape[2:]

        spectrum = torch.fft.rfft(x, dim=-1, norm="ortho")
        mixed = spectrum.new_zeros(spectrum.shape)
        mixed[..., : self.modes] = torch.einsum(
            "bixy,ioy->boxy", spectrum[..., : self.modes], torch.view_as_complex(self.across)
        )
        across = torch.fft.irfft(mixed, n=length, dim=-1, norm="ortho")

        spectrum = torch.fft.rfft(x, dim=-2, norm="ortho")
        mixed = spectrum.new_zeros(spectrum.shape)
        mixed[:, :, : self.modes] = torch.einsum(
            "bixy,iox->boxy", spectrum[:, :, : self.modes], torch.view_as_complex(self.down)
        )
        down = torch.fft.irfft(mixed, n=height, dim=-2, norm="ortho")

        return self.feed_forward((down + across).permute(0, 2, 3, 1))


class FactorisedFNO(nn.Module):
    """It appends the coordinates, and works with the channels last."""

    def __init__(self, width: int, modes: int, layers: int) -> None:
        super().__init__()
        self.lift = nn.Linear(3, width)
        self.layers = nn.ModuleList(FactorisedLayer(width, modes) for _ in range(layers))
        self.project = nn.Sequential(nn.Linear(width, 128), nn.Linear(128, 1))

    def forward(self, x: Tensor) -> Tensor:
        lines = [torch.linspace(0, 1, size, device=x.device) for size in x.shape[2:]]
        grid = torch.stack(torch.meshgrid(*lines, indexing="ij"), dim=-1)
        x = self.lift(torch.cat([x.permute(0, 2, 3, 1), grid.expand(len(x), -1, -1, -1)], dim=-1))
        for layer in self.layers:
            x = x + layer(x)
        return self.project(x).permute(0, 3, 1, 2)
