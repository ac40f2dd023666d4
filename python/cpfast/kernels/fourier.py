"""The kept modes of a Fourier transform, and an inverse that is the same on every device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Modes(NamedTuple):
    """Of `size` frequencies, `kept` are read from `read` on and written from `written` on."""

    size: int
    kept: int
    read: int = 0
    written: int = 0

    def indices(self, first: int) -> NDArray[np.intp]:
        return np.arange(first, first + self.kept) % self.size


class Alone(Modes):
    """The real axis of a convolution along that axis alone, or of none if no mode is kept.

    A *factorised* convolution is the sum of those, with their weights joined: [in, out, modes].
    """


class Summand(NamedTuple):
    """One axis of a factorised convolution, and the points of the axes before and after it."""

    outer: int
    axis: Modes
    inner: int
    weight: Tensor


def summands(axes: Sequence[Modes], weight: Tensor) -> list[Summand]:
    sizes, weights = [axis.size for axis in axes], weight.split([axis.kept for axis in axes], 2)
    return [
        Summand(math.prod(sizes[:index]), axis, math.prod(sizes[index + 1 :]), weights[index])
        for index, axis in enumerate(axes)
        if axis.kept
    ]


def real_inverse(
    spectrum: Tensor, sizes: Sequence[int], dims: Sequence[int], norm: str | None = None
) -> Tensor:
    """`torch.fft.irfftn` as a CPU computes it.

    No real field has a spectrum that is not Hermitian. A CPU drops the part of it that is not,
    but cuFFT leaves the answer undefined, so that part is dropped here.
    """
    *others, last = dims
    spectrum = spectrum.to(spectrum.dtype.to_complex())
    if others:
        spectrum = torch.fft.ifftn(spectrum, sizes[:-1], others, norm)
    else:
        spectrum = spectrum.clone().resolve_conj()
    imaginary = spectrum.imag.movedim(last, 0)
    imaginary[0].zero_()
    if sizes[-1] % 2 == 0:
        imaginary[sizes[-1] // 2 :].zero_()
    return torch.fft.irfft(spectrum, sizes[-1], last, norm)
