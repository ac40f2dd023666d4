"""Inputs without correlation, on which a network trains several times as fast.

Nearby cells and leads are nearly equal, and it is their small differences that tell.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast.fits.corrected.unet import Layers, UNet

_FLOOR = 1e-3  # Of an input's variance. Weaker directions are not blown up to full size.
_PATCHES_PER_INPUT = 2  # With only so many, the regression is shrunk by half.


class Whitening(NamedTuple):
    """For each channel, over the inputs of one patch."""

    centre: Tensor
    matrix: Tensor
    regression: Tensor
    """The least-squares map from the whitened inputs to the patch's errors."""
    intercept: Tensor

    @classmethod
    def of(cls, network: UNet, batches: Iterable[tuple[Tensor, Tensor]]) -> "Whitening":
        """From batches of inputs and errors."""
        total: Tensor | float = 0.0
        for inputs, errors in batches:
            given, wanted = map(network.patched, (inputs, errors.nan_to_num(0.0)[:, None]))
            values = torch.cat([given, wanted, torch.ones_like(given[..., :1])], 2).double()
            total = total + values.mT @ values
        sums, size = torch.as_tensor(total, device="cpu"), given.shape[2]
        count = sums[0, -1, -1]
        means = sums[:, -1, :-1] / count
        covariance = sums[:, :-1, :size] / count - means[:, :, None] * means[:, None, :size]
        among, with_errors = covariance[:, :size], covariance[:, size:]
        variance = among.diagonal(dim1=1, dim2=2)
        inverse = variance.rsqrt().where(variance > 1e-8, 0.0)[:, None]
        strengths, axes = torch.linalg.eigh(among * inverse * inverse.mT)
        matrix = (axes * (strengths[:, None] + _FLOOR).rsqrt()) @ axes.mT * inverse
        regression = with_errors @ matrix.mT * (count / (count + _PATCHES_PER_INPUT * size))
        found = means[:, :size], matrix, regression, means[:, size:]
        return cls(*(part.float().to(inputs.device) for part in found))

    def start(self, layers: Layers) -> None:
        """Set the direct shifts to the regression. Widths lie between them."""
        layers["direct"][:, ::2] = self.regression
        layers["direct.bias"][:, ::2] = self.intercept

    def folded(self, layers: Layers) -> Layers:
        """From layers that read whitened inputs, those that read the inputs as they are."""
        by_channel = layers["stem"].unflatten(1, self.centre.shape).transpose(0, 1)
        stem = (by_channel @ self.matrix).transpose(0, 1).flatten(1)
        direct = layers["direct"] @ self.matrix
        return layers | {
            "stem": stem,
            "stem.bias": layers["stem.bias"] - stem @ self.centre.flatten(),
            "direct": direct,
            "direct.bias": layers["direct.bias"] - (direct * self.centre[:, None]).sum(2),
        }
