"""A few numbers for each slice of a sample, and how far they lie from those of other samples."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.fits.space import Space

TINY = 1e-200
_RIDGE = 0.03


class Spectrum(NamedTuple):
    """Log power in shells of wavenumber, half an octave or more wide, and along each axis.

    Attributes:
        window: Tapers the grid's open edges, whose jump would swamp the fine scales.
        bands: [frequencies, bands], the weight of each frequency in each band.
    """

    window: Tensor
    bands: Tensor

    @classmethod
    def of(cls, space: Space) -> "Spectrum":
        sizes = [space.field[axis - 1] for axis in space.grid]
        on_host: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        tapers = [
            torch.ones(size, **on_host)
            if axis in space.periodic
            else torch.hann_window(size + 2, periodic=False, **on_host)[1:-1]
            for axis, size in zip(space.grid, sizes, strict=True)
        ]
        waves = [torch.fft.fftfreq(size, **on_host) for size in sizes[:-1]]
        waves.append(torch.fft.rfftfreq(sizes[-1], **on_host))
        squares = torch.stack(torch.meshgrid(waves, indexing="ij")).flatten(1).square().T
        total = squares.sum(1, keepdim=True)
        octaves = (total.sqrt() * max(sizes)).clamp(min=1).log2()
        # The offset keeps wavenumbers that are powers of 2 off the shells' edges.
        shells = (octaves * min(2.0, 12 / math.log2(max(sizes) + 1)) + 1e-6).floor()
        bands = [(shells == shells.unique()).double()]
        if len(sizes) > 1:
            bands.append(squares)
        return cls(torch.stack(torch.meshgrid(tapers, indexing="ij")).prod(0), torch.cat(bands, 1))

    def __call__(self, centred: Tensor, floor: Tensor) -> Tensor:
        """[n, slices, cells] of mean 0 to [n, slices, bands]. Power below `floor` is noise."""
        grids = centred.unflatten(2, self.window.shape) * self.window
        waves = torch.fft.rfftn(grids, dim=[*range(2, grids.ndim)], norm="forward").flatten(2)
        power = waves.real.square().addcmul_(waves.imag, waves.imag)
        return (power @ self.bands + floor * self.bands.amax(0) + TINY).log()


class Cloud(NamedTuple):
    """A Mahalanobis distance from some vectors, with a ridge, so that they may be few and long.

    Attributes:
        axes: [directions, length], each scaled by the root of the share that it explains.
    """

    mean: Tensor
    std: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, vectors: Tensor, least_std: float) -> "Cloud":
        vectors = vectors.where(vectors.isfinite(), torch.nan)
        mean = vectors.nanmean(0).nan_to_num(0.0)
        std = (vectors - mean).square().nanmean(0).sqrt()
        std = (std + least_std + 1e-6 * mean.abs() + TINY).nan_to_num(math.inf, math.inf)
        standard = ((vectors - mean) / std).nan_to_num(0.0)
        _, singular, axes = torch.linalg.svd(standard, full_matrices=False)
        variances = singular.square() / len(vectors)
        return cls(mean, std, axes * (variances / (variances + _RIDGE)).sqrt()[:, None])

    def __call__(self, vectors: Tensor) -> Tensor:
        """The squared distance of each, per entry. A NaN entry counts as the mean."""
        standard = ((vectors - self.mean) / self.std).where(~vectors.isnan(), 0.0)
        rest = standard.square().sum(1) - (standard @ self.axes.T).square().sum(1)
        return rest.clamp(min=0) / (_RIDGE * len(self.mean))
