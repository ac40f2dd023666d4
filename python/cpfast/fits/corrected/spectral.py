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
    sizes = _mirrored_size(layout)
    cycles = [torch.fft.fftfreq(n, dtype=torch.float64, device="cpu") for n in sizes]
    cycles[-1] = cycles[-1][: sizes[-1] // 2 + 1]
    waves = torch.stack(torch.meshgrid(cycles, indexing="ij"))
    # A slope at the Nyquist frequency is not real, and FFT libraries differ over it.
    slopes = 1j * max(sizes) * waves.where(waves.abs() < 0.5 - 1e-9, 0.0)
    squares = (max(sizes) * waves).square().sum(0, keepdim=True)
    potential = squares.reciprocal().where(squares > 0, 0.0)
    filters = [potential, squares / max(sizes), potential * slopes, slopes / math.sqrt(max(sizes))]
    return torch.cat(filters).to(torch.complex64)


def as_real_filters(layout: Layout, filters: Tensor) -> Tensor:
    """Their real and imaginary parts over the whole spectrum, since ONNX has no complex numbers."""
    dims = tuple(range(1, filters.ndim))
    kernels = torch.fft.irfftn(filters.to("cpu", torch.complex128), _mirrored_size(layout), dims)
    whole = torch.fft.fftn(kernels, dim=dims)
    return torch.stack([whole.real, whole.imag]).to(filters.device, torch.float32)


def spectral_features(layout: Layout, frames: Tensor, filters: Tensor) -> Tensor:
    """[batch, 1, channel, *space] to [batch, features, channel, *space].

    The last features are each slope of the potential times each slope of the field. Transport of
    a field by its own large scales is a sum of those.
    """
    axes = len(layout.size)
    dims = tuple(range(-axes, 0))
    for dim, wraps in zip(dims, layout.periodic, strict=True):
        frames = frames if wraps else torch.cat([frames, frames.flip(dim)], dim)
    if filters.is_complex():
        spectra = torch.fft.rfftn(frames, dim=dims) * filters[:, None]
        found: Tensor = torch.fft.irfftn(spectra, frames.shape[-axes:], dim=dims)
    else:
        real, imaginary = _transformed(frames, torch.zeros_like(frames), dims)
        even, odd = filters[:, :, None] / math.prod(frames.shape[-axes:])
        # With its parts swapped, the transform is its own inverse.
        found = _transformed(real * odd + imaginary * even, real * even - imaginary * odd, dims)[1]
    for dim, size in zip(dims, layout.size, strict=True):
        found = found.narrow(dim, 0, size)
    products = found[:, 2 : 2 + axes, None] * found[:, None, 2 + axes :]
    return torch.cat([found, products.flatten(1, 2)], 1)


def _mirrored_size(layout: Layout) -> list[int]:
    return [n if wraps else 2 * n for n, wraps in zip(layout.size, layout.periodic, strict=True)]


def _transformed(real: Tensor, imaginary: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The Fourier transform, as products of real matrices."""
    for dim in dims:
        places = torch.arange(size := real.shape[dim], device=real.device)
        angles = (places[:, None] * places % size).to(real.dtype) * (math.tau / size)
        x, y, cos, sin = (
            real.movedim(dim, -1),
            imaginary.movedim(dim, -1),
            angles.cos(),
            angles.sin(),
        )
        real, imaginary = (x @ cos + y @ sin).movedim(-1, dim), (y @ cos - x @ sin).movedim(-1, dim)
    return real, imaginary
