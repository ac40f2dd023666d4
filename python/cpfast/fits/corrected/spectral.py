"""Features of a whole frame that a few convolutions could not work out."""

import math

import torch
from torch import Tensor

from cpfast.fits.corrected.layout import Layout


def count_spectral(layout: Layout) -> int:
    axes = len(layout.size)
    return (2 + 2 * axes + axes**2) * layout.is_grid


def filters_for(layout: Layout) -> Tensor:
    """The potential (the inverse Laplacian), the Laplacian, and both fields' slopes.

    They act on the spectrum of a frame that is mirrored along its open axes, and so has no jump.
    """
    sizes = [n if wraps else 2 * n for n, wraps in zip(layout.size, layout.periodic, strict=True)]
    cycles = [torch.fft.fftfreq(n, dtype=torch.float64, device="cpu") for n in sizes]
    cycles[-1] = cycles[-1][: sizes[-1] // 2 + 1]
    waves = torch.stack(torch.meshgrid(cycles, indexing="ij"))
    # A slope at the Nyquist frequency is not real, and FFT libraries differ over it.
    slopes = 1j * max(sizes) * waves.where(waves.abs() < 0.5 - 1e-9, 0.0)
    squares = (max(sizes) * waves).square().sum(0, keepdim=True)
    potential = squares.reciprocal().where(squares > 0, 0.0)
    filters = [potential, squares / max(sizes), potential * slopes, slopes / math.sqrt(max(sizes))]
    return torch.cat(filters).to(torch.complex64)


def spectral_features(layout: Layout, frames: Tensor, filters: Tensor) -> Tensor:
    """[batch, 1, channel, *space] to [batch, features, channel, *space].

    The last features are each slope of the potential times each slope of the field. Transport of
    a field by its own large scales is a sum of those.
    """
    axes = len(layout.size)
    dims = tuple(range(-axes, 0))
    for dim, wraps in zip(dims, layout.periodic, strict=True):
        frames = frames if wraps else torch.cat([frames, frames.flip(dim)], dim)
    spectra = torch.fft.rfftn(frames, dim=dims) * filters[:, None]
    found: Tensor = torch.fft.irfftn(spectra, frames.shape[-axes:], dim=dims)
    for dim, size in zip(dims, layout.size, strict=True):
        found = found.narrow(dim, 0, size)
    products = found[:, 2 : 2 + axes, None] * found[:, None, 2 + axes :]
    return torch.cat([found, products.flatten(1, 2)], 1)
