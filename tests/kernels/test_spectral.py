"""Each way in which the CUDA kernels and torch make a spectral convolution."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from cpfast.kernels.fourier import Modes
from cpfast.kernels.layout import Workspace, laid_out, padded_width
from cpfast.kernels.operations.spectral import spectral_ways
from cpfast.kernels.trials import noise

pytestmark = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
    indirect=True,
)
every_way = pytest.mark.parametrize("way", ["truncated", "cuFFT", "torch"])


def centred(size, kept):
    return Modes(size, kept, -(kept // 2) % size, -(kept // 2) % size)


def convolved(backend, way, axes, x, weight, offset=0):
    """`x` is [rows, *space, channels]. Its padding is NaN, which no way may read."""
    channels = x.shape[-1]
    width = padded_width(channels, torch.device(backend.device))
    field = laid_out(functional.pad(x.flatten(1, -2), (0, width - channels), value=math.nan))
    fields = backend.put(torch.zeros(2, field.numel() + 4))[:, offset : offset + field.numel()]
    source, result = (each.view(field.mT.shape).mT for each in fields)
    source.copy_(field)
    found = spectral_ways(axes, backend.put(weight))[way]()(source, result, Workspace())
    assert found.mT.is_contiguous()
    return found.cpu()[..., :channels].reshape(x.shape)


def by_numpy(axes, x, weight):
    dims = range(1, len(axes) + 1)
    spectrum = np.fft.rfftn(x.double().numpy(), axes=dims)
    read = np.ix_(*((a.read + np.arange(a.kept)) % a.size for a in axes))
    written = np.ix_(*((a.written + np.arange(a.kept)) % a.size for a in axes))
    mixed = np.zeros_like(spectrum)
    mixed[:, *written] = np.einsum("b...i,io...->b...o", spectrum[:, *read], weight.numpy())
    return np.fft.irfftn(mixed, x.shape[1:-1], dims)


def problem(axes, rows, channels):
    weight = noise(channels, channels, *(axis.kept for axis in axes), dtype=torch.complex64)
    return noise(rows, *(axis.size for axis in axes), channels), weight


CASES = {
    "one point": ([Modes(1, 1), Modes(1, 1)], 1, 1),
    "the usual grid": ([centred(64, 16), Modes(64, 9)], 1, 3),
    "odd and shifted": ([Modes(37, 7, 34, 33), Modes(45, 6)], 2, 2),
    "every mode": ([Modes(6, 6, 1, 4), Modes(8, 5)], 2, 5),
    "three teams down": ([Modes(35, 34, 3, 20), Modes(68, 2)], 1, 1),
    "more strips than warps": ([Modes(3, 2, 2, 1), Modes(301, 5)], 1, 2),
    "more lines than warps": ([centred(150, 3), Modes(4, 3)], 1, 2),
    "a prime line": ([Modes(211, 19)], 2, 3),
    "a short line": ([Modes(12, 7)], 3, 4),
    "a long line": ([Modes(4100, 3)], 1, 1),
    "three axes": ([Modes(5, 3, 4, 3), Modes(6, 4, 4, 4), Modes(4, 3)], 2, 3),
    "a long first axis": ([centred(37, 4), Modes(2, 1), Modes(3, 2)], 1, 1),
    "many rows": ([Modes(2, 2), Modes(2, 2)], 35, 3),
    "many channels": ([Modes(3, 2, 2, 2), Modes(4, 3)], 1, 41),
}


@every_way
@pytest.mark.parametrize("case", CASES)
def test_each_way_equals_numpy(backend, way, case):
    axes, rows, channels = CASES[case]
    x, weight = problem(axes, rows, channels)
    expected = by_numpy(axes, x, weight)
    error = np.abs(convolved(backend, way, axes, x, weight).numpy() - expected).max()
    assert error <= 5e-6 * np.abs(expected).max()


def test_a_wide_spectrum_fits_a_card_with_little_shared_memory(backend):
    if backend.name != "emulated":
        pytest.skip("only the emulator's card can be chosen")
    axes = [Modes(1, 1), Modes(512, 33)]
    x, weight = problem(axes, 1, 1)
    backend.module.set_card(40, 64 << 10)
    try:
        found = convolved(backend, "truncated", axes, x, weight)
    finally:
        backend.module.set_card(2, 227 << 10)
    np.testing.assert_allclose(found, by_numpy(axes, x, weight), atol=1e-5)


def test_a_field_need_not_be_aligned(backend):
    axes = [centred(8, 4), Modes(8, 3)]
    x, weight = problem(axes, 1, 4)
    found = convolved(backend, "truncated", axes, x, weight, offset=1)
    np.testing.assert_allclose(found, by_numpy(axes, x, weight), atol=1e-5)


@every_way
@pytest.mark.parametrize(
    "axes",
    [[Modes(37, 3)], [Modes(5, 3, 4, 4), Modes(7, 3)], [Modes(3, 2), Modes(1, 1), Modes(2, 1)]],
)
def test_a_failed_value_stays_in_its_row(backend, way, axes):
    x, weight = problem(axes, 3, 4)
    clean = convolved(backend, way, axes, x, weight)
    x[1].view(-1)[[0, -1]] = torch.tensor([math.nan, math.inf])
    found = convolved(backend, way, axes, x, weight)
    assert found[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])


@pytest.mark.parametrize(
    ("axes", "order"),
    [
        ([centred(64, 16), Modes(64, 9)], ["truncated", "cuFFT", "torch"]),
        ([centred(256, 32), Modes(256, 17)], ["truncated", "cuFFT", "torch"]),
        ([Modes(8192, 17)], ["truncated", "cuFFT", "torch"]),
        ([centred(32, 8), centred(32, 8), Modes(32, 5)], ["truncated", "cuFFT", "torch"]),
        ([centred(128, 128), Modes(128, 64)], ["cuFFT", "truncated", "torch"]),
        ([centred(256, 129), Modes(256, 2)], ["cuFFT", "torch"]),
        ([centred(256, 128), Modes(256, 65)], ["cuFFT", "torch"]),
    ],
)
def test_transforms_are_truncated_where_few_modes_are_kept(backend, axes, order):
    weight = backend.put(torch.zeros(1, 1, *(axis.kept for axis in axes), dtype=torch.complex64))
    assert list(spectral_ways(axes, weight)) == order
