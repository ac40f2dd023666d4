"""Muon for the network's matrices, and Adam for its other weights.

Muon steps along the nearest orthogonal matrix to the momentum. torch has one only from 2.9, and
that works in bfloat16, which most CPUs emulate.
"""

import torch
from torch import Tensor

from cpfast.fits.corrected.unet import UNet, is_hidden

_MATRIX_RATE, _OTHER_RATE = 0.02, 0.01
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99
_NEWTON_SCHULZ, _NEWTON_SCHULZ_ROUNDS = (3.4445, -4.775, 2.0315), 4


class Optimiser:
    """Changes `weights` in place."""

    def __init__(self, network: UNet, weights: Tensor) -> None:
        self._network, self._weights, self._count = network, weights, 0
        self._mean, self._squares = torch.zeros_like(weights), torch.zeros_like(weights)

    def step(self, gradient: Tensor, rate: float) -> None:
        """`rate` is a share of the full learning rate."""
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        gradient /= gradient.norm().clamp(min=1)
        self._count += 1
        self._mean.lerp_(gradient, 1 - _MOMENTUM)
        self._squares.lerp_(gradient.square(), 1 - _SQUARES_MOMENTUM)
        size = (self._squares / (1 - _SQUARES_MOMENTUM**self._count)).sqrt_().add_(1e-8)
        change = (self._mean / size).mul_(_OTHER_RATE / (1 - _MOMENTUM**self._count))
        ahead = self._network.layers(gradient.lerp_(self._mean, _MOMENTUM))
        for name, layer in self._network.layers(change).items():
            if is_hidden(name, layer):
                layer.copy_(_orthogonalised(ahead[name])).mul_(_MATRIX_RATE)
        self._weights.sub_(change, alpha=rate)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    first, third, fifth = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(_NEWTON_SCHULZ_ROUNDS):
        gram = matrix @ matrix.T
        odd = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
        matrix = torch.addmm(matrix, odd, matrix, beta=first)
    return matrix
