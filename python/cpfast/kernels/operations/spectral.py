"""The spectral convolution of a Fourier operator, with weights laid out once."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import backends, native
from cpfast.kernels.fourier import real_inverse
from cpfast.kernels.layout import Workspace, laid_out, padded_width
from cpfast.kernels.operation import Operation
from cpfast.kernels.trials import noise, noise_field

Spectral = Callable[[Tensor, Tensor, Workspace], Tensor]
"""Takes a field, room for the result and a workspace. The return may be that room."""

# The kernel's transform spends about this many products on a value, at most, before torch's wins.
_MAX_TERMS = 64


class Modes(NamedTuple):
    """Of `size` frequencies, `kept` are read from `read` on and written from `written` on."""

    size: int
    kept: int
    read: int = 0
    written: int = 0

    def indices(self, first: int) -> NDArray[np.intp]:
        return np.arange(first, first + self.kept) % self.size


def spectral(axes: Sequence[Modes], weight: Tensor) -> Spectral:
    """irfftn(weight · rfftn(field)) on the kept modes; `weight` is complex [in, out, *kept]."""
    return next(iter(spectral_ways(axes, weight).values()))()


def spectral_ways(axes: Sequence[Modes], weight: Tensor) -> dict[str, Callable[[], Spectral]]:
    """What makes each way to compute `spectral`, by name. The likely fastest comes first."""
    ways: dict[str, Callable[[], Spectral]] = {}
    if backends.runs_cuda(weight.device):
        ways["cuFFT"] = lambda: _OnCuda(tuple(axes), weight)
    elif backends.has_native(weight.device) and all(_terms(axis) <= _MAX_TERMS for axis in axes):
        ways["kernel"] = lambda: _OnCpu(axes, weight)
    return ways | {"torch": lambda: _ByTorch(axes, weight)}


class _OnCpu:
    """One kernel makes both transforms, of the kept modes alone, and the product."""

    def __init__(self, axes: Sequence[Modes], weight: Tensor) -> None:
        self._axes, self._channels = [Modes(1, 1)] * (3 - len(axes)) + list(axes), len(weight)
        parts = torch.view_as_real(weight.movedim((0, 1), (-2, -1)).resolve_conj()).mT
        self._weight = parts.new_zeros(*parts.shape[:-1], padded_width(len(weight), weight.device))
        self._weight[..., : len(weight)].copy_(parts).div_(math.prod(axis.size for axis in axes))

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        rows, points, width = field.shape
        last = self._axes[-1]
        shape = (rows, points // last.size, last.kept, 2, width)
        spectrum = workspace.take("spectrum", field.device, *shape)
        sizes = (rows, self._axes, self._channels, width)
        native.launch(field, "spectral", *sizes, field, self._weight, spectrum, result)
        return result


class _OnCuda:
    """cuFFT makes the transforms, and a kernel between them writes a Hermitian spectrum."""

    def __init__(self, axes: tuple[Modes, ...], weight: Tensor) -> None:
        self._axes, self._space = axes, [axis.size for axis in axes]
        self._dims = list(range(-len(axes), 0))
        self._sites, self._reads, factors = _hermitian_sites(axes, weight.device)
        channels, width = len(weight), padded_width(len(weight), weight.device)
        self._weight = weight.new_zeros(channels, width, len(factors))
        torch.mul(weight.flatten(2), factors, out=self._weight[:, :channels])

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        channels, width, modes = self._weight.shape
        spectrum = torch.fft.rfftn(field.mT.unflatten(2, self._space), dim=self._dims).contiguous()
        # The kernel writes only the sites, which are the same for each use of this name.
        mixed = workspace.take((self._axes, width), field.device, *spectrum.shape, 2, zeros=True)
        sizes = (field.shape[0], channels, width, math.prod(spectrum.shape[2:]), modes)
        sites = (self._sites.shape[1], self._sites, self._reads)
        native.launch(field, "mix_modes", *sizes, *sites, spectrum, self._weight, mixed)
        values = torch.fft.irfftn(torch.view_as_complex(mixed), self._space, self._dims, "forward")
        return values.contiguous().flatten(2).mT


@functools.lru_cache(maxsize=16)
def _hermitian_sites(axes: tuple[Modes, ...], device: torch.device) -> tuple[Tensor, ...]:
    """The `sites` and `reads` of MixModesArgs, and the factor of each mode's weights.

    Where the last frequency is 0 or Nyquist's, a place and its mirror image are both stored. Each
    gets the mean of its own mode and the conjugate of the other's, which is what a CPU inverts.
    """
    *others, last = axes
    shape = (*(axis.size for axis in others), last.size // 2 + 1)
    kept = np.indices([axis.kept for axis in axes]).reshape(len(axes), -1)
    sizes, _, read, first_written = np.array(axes).T[..., None]
    reads, written = (kept + read) % sizes, (kept + first_written) % sizes
    paired = 2 * written[-1] % last.size == 0
    mirrored = np.vstack([-written[:-1], written[-1:]])[:, paired]
    own, conjugated = np.full((2, math.prod(shape)), -1)
    own[np.ravel_multi_index(tuple(written), shape)] = np.arange(len(paired))
    conjugated[np.ravel_multi_index(tuple(mirrored), shape, "wrap")] = np.flatnonzero(paired)
    # Sites with two terms come last, so that few warps wait for a second product.
    places = np.r_[np.flatnonzero((own >= 0) & (conjugated < 0)), np.flatnonzero(conjugated >= 0)]
    tables = (
        np.stack([places, own[places], conjugated[places]]).astype(np.int32),
        np.ravel_multi_index(tuple(reads), shape).astype(np.int32),
        (np.where(paired, 0.5, 1) / math.prod(axis.size for axis in axes)).astype(np.float32),
    )
    return tuple(torch.from_numpy(table).to(device) for table in tables)


class _ByTorch:
    def __init__(self, axes: Sequence[Modes], weight: Tensor) -> None:
        def grid(firsts: list[int]) -> tuple[Tensor, ...]:
            indices = np.ix_(*map(Modes.indices, axes, firsts))
            return tuple(torch.from_numpy(each).to(weight.device) for each in indices)

        self._space, self._channels = [axis.size for axis in axes], len(weight)
        self._weight = weight.movedim((0, 1), (-2, -1)).contiguous()
        self._read, self._written = grid([a.read for a in axes]), grid([a.written for a in axes])

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        dims = list(range(1, len(self._space) + 1))
        spectrum = torch.fft.rfftn(field[..., : self._channels].unflatten(1, self._space), dim=dims)
        mixed = spectrum[:, *self._read].movedim(0, -2) @ self._weight
        spectrum.zero_()[:, *self._written] = mixed.movedim(-2, 0)
        values = real_inverse(spectrum, self._space, dims).flatten(1, -2)
        return laid_out(functional.pad(values, (0, field.shape[2] - self._channels)))


def _terms(axis: Modes) -> int:
    """The cheaper of a product with the kept modes, and a pass for each prime factor."""
    rest, total = axis.size, 0
    for factor in range(2, math.isqrt(axis.size) + 1):
        while rest % factor == 0:
            rest, total = rest // factor, total + factor
    return min(axis.kept, total + rest)


def _trial(device: torch.device) -> Iterator[Tensor]:
    for channels, axes in [
        (3, [Modes(74, 5)]),
        (19, [Modes(32, 12, 26, 26), Modes(24, 13)]),
        (8, [Modes(5, 3, 4, 3), Modes(6, 6), Modes(15, 8)]),
    ]:
        weight = noise(channels, channels, *(axis.kept for axis in axes), dtype=torch.complex64)
        field = noise_field(math.prod(axis.size for axis in axes), channels, device)
        convolve = spectral(axes, weight.to(device) / channels)
        yield convolve(field, torch.empty_like(field), Workspace())[..., :channels]


OPERATION = Operation("spectral", _trial, exact=False)
