"""The spectral convolution of a Fourier operator, with weights laid out once."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import backends, native
from cpfast.kernels.fourier import Alone, Modes, real_inverse, summands
from cpfast.kernels.layout import Workspace, laid_out, padded_width
from cpfast.kernels.operation import Operation
from cpfast.kernels.spectral_cuda import cuda_ways
from cpfast.kernels.trials import noise, noise_field

__all__ = ["OPERATION", "Modes", "Spectral", "spectral", "spectral_ways"]

Spectral = Callable[[Tensor, Tensor, Workspace], Tensor]
"""Takes a field, room for the result and a workspace. The return may be that room."""

# The kernel's transform spends about this many products on a value, at most, before torch's wins.
_MAX_TERMS = 64


def spectral(axes: Sequence[Modes], weight: Tensor) -> Spectral:
    """irfftn(weight · rfftn(field)) on the kept modes; `weight` is complex [in, out, *kept].

    With axes that are `Alone`, it is a factorised convolution.
    """
    return next(iter(spectral_ways(axes, weight).values()))()


def spectral_ways(axes: Sequence[Modes], weight: Tensor) -> dict[str, Callable[[], Spectral]]:
    """What makes each way to compute `spectral`, by name. The likely fastest comes first."""
    ways: dict[str, Callable[[], Spectral]] = {}
    if backends.runs_cuda(weight.device):
        for name, way in cuda_ways(axes, weight.device).items():
            ways[name] = functools.partial(way, tuple(axes), weight)
    elif backends.has_native(weight.device) and all(_terms(axis) <= _MAX_TERMS for axis in axes):
        ways["kernel"] = lambda: _OnCpu(axes, weight)
    if isinstance(axes[0], Alone):
        return ways | {"torch": lambda: _FactorisedByTorch(axes, weight)}
    return ways | {"torch": lambda: _ByTorch(axes, weight)}


class _OnCpu:
    """One kernel makes both transforms, of the kept modes alone, and the product."""

    def __init__(self, axes: Sequence[Modes], weight: Tensor) -> None:
        self._factorised, self._channels = isinstance(axes[0], Alone), len(weight)
        self._axes = [Modes(1, 0 if self._factorised else 1)] * (3 - len(axes)) + list(axes)
        parts = torch.view_as_real(weight.movedim((0, 1), (-2, -1)).resolve_conj()).mT
        self._weight = parts.new_zeros(*parts.shape[:-1], padded_width(len(weight), weight.device))
        self._weight[..., : len(weight)].copy_(parts)
        if self._factorised:
            for axis, own in zip(axes, self._weight.split([a.kept for a in axes]), strict=True):
                own.div_(axis.size)
        else:
            self._weight.div_(math.prod(axis.size for axis in axes))

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        rows, points, width = field.shape
        last = self._axes[-1]
        shape = (rows, points // last.size, last.kept, 2, width)
        spectrum = None if self._factorised else workspace.take("spectrum", field.device, *shape)
        sizes = (rows, self._axes, self._channels, width, self._factorised)
        native.launch(field, "spectral", *sizes, field, self._weight, spectrum, result)
        return result


class _ByTorch:
    """It keeps the order in which the field lies in memory, so that few copies are made."""

    def __init__(self, axes: Sequence[Modes], weight: Tensor) -> None:
        def grid(firsts: list[int]) -> tuple[Tensor, ...]:
            indices = np.ix_(*map(Modes.indices, axes, firsts))
            return tuple(torch.from_numpy(index).to(weight.device) for index in indices)

        self._space, self._channels = [axis.size for axis in axes], len(weight)
        self._weight = weight.movedim((0, 1), (-2, -1)).contiguous()
        self._read, self._written = grid([a.read for a in axes]), grid([a.written for a in axes])

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        dims = list(range(1, len(self._space) + 1))
        spectrum = torch.fft.rfftn(field[..., : self._channels].unflatten(1, self._space), dim=dims)
        mixed = spectrum[:, *self._read].movedim(0, -2) @ self._weight
        # The last axis is inverted last, so the others need not transform its zeros.
        spectrum = torch.zeros_like(spectrum.narrow(-2, 0, self._weight.shape[-3]))
        spectrum.movedim(0, -2)[self._written] = mixed
        values = real_inverse(spectrum, self._space, dims).flatten(1, -2)
        if padding := field.shape[2] - self._channels:
            values = functional.pad(values, (0, padding))
        return laid_out(values)


class _FactorisedByTorch:
    def __init__(self, axes: Sequence[Modes], weight: Tensor) -> None:
        self._summands, self._channels = summands(axes, weight), len(weight)

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        result.zero_()
        for outer, axis, inner, weight in self._summands:
            lines, total = (
                values[..., : self._channels].unflatten(1, (outer, axis.size, inner))
                for values in (field, result)
            )
            spectrum = torch.fft.rfft(lines, dim=2)[:, :, : axis.kept]
            mixed = torch.einsum("rakbi,iok->rakbo", spectrum, weight)
            total += real_inverse(mixed, [axis.size], [2])
        return result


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
        (5, [Alone(7, 3), Alone(64, 25)]),
    ]:
        kept = [axis.kept for axis in axes]
        modes = [sum(kept)] if isinstance(axes[0], Alone) else kept
        weight = noise(channels, channels, *modes, dtype=torch.complex64)
        field = noise_field(math.prod(axis.size for axis in axes), channels, device)
        ways = spectral_ways(axes, weight.to(device) / channels)
        # Either of a GPU's ways may be chosen for a job. Other devices repeat their first.
        for name in ("truncated", "cuFFT"):
            convolve = ways.get(name, next(iter(ways.values())))()
            yield convolve(field, torch.empty_like(field), Workspace())[..., :channels]


OPERATION = Operation("spectral", _trial, exact=False)
