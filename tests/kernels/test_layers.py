"""Keyed dropout, pointwise chains and the spectral convolution, on every back end."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from cpfast.kernels.fourier import Alone, Modes
from cpfast.kernels.layout import Workspace, laid_out, padded_width
from cpfast.kernels.operations.dropout import Activation, dropout, split
from cpfast.kernels.operations.pointwise import Norm, Stage, is_fused, pointwise, pointwise_by_torch
from cpfast.kernels.operations.spectral import spectral, spectral_ways
from cpfast.kernels.trials import noise
from kernel_support import Backend, slow_on


def kept(key, draw, place, rate):
    """The mask, in Python's integers."""
    state = (key + draw * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    state ^= state >> 31
    x = (place + state) % 2**32
    x = (x ^ x >> 17) * 0xED5AD4BB % 2**32
    x = (x ^ x >> 11 ^ state >> 32) * 0xAC4C1B51 % 2**32
    x = (x ^ x >> 15) * 0x31848BAB % 2**32
    return x >> 8 >= int(rate * 2**24)


@pytest.mark.parametrize(("points", "channels"), [(1, 1), (2100, 1), (37, 5), (130, 19)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masks_have_the_same_bits_everywhere(backend, points, channels, dtype):
    keys, draw = [0, -(2**63), 2**63 - 1], 5 << 32 | 3
    values = noise(3, points, channels, dtype=dtype)
    found = dropout(backend.put(values), backend.put(torch.tensor(keys)), draw, 0.75)
    mask = [[kept(key, draw, place, 0.75) for place in range(points * channels)] for key in keys]
    assert torch.equal(found.cpu(), values * 4 * torch.tensor(mask).view(3, channels, points).mT)


def test_gelu_is_accurate_to_float_precision(backend):
    far = torch.logspace(-30, 38, 2000)
    x = torch.cat([torch.linspace(-9, 9, 20001), far, -far])
    key = backend.put(torch.zeros(1, dtype=torch.int64))
    found = dropout(backend.put(x).view(1, -1, 1), key, 0, 0.0, Activation.GELU).cpu().flatten()
    # torch's own float32 GELU, which the reference calls, is the less accurate.
    tolerance = 5e-7 if backend.name == "reference" else 2.4e-7
    error = (found - functional.gelu(x.double())).abs()
    assert (error <= tolerance * x.clamp(-6).abs().clamp(1)).all()


def test_gelu_of_an_infinity_is_not_finite(backend):
    values, key = backend.put(torch.tensor([[[-math.inf, math.inf]]])), torch.tensor([1])
    found = dropout(values, backend.put(key), 0, 0.0, Activation.GELU)
    # torch's own GELU, which the reference calls, may keep +inf.
    assert (~found.isfinite() if backend.name == "reference" else found.isnan()).all()


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.TANH])
def test_silu_and_tanh_keep_their_digits_and_their_special_values(backend, activation):
    far, special = torch.logspace(-30, 38, 1000), torch.tensor([math.inf, -math.inf, math.nan, 0])
    x = torch.cat([torch.linspace(-12, 12, 5001), torch.linspace(-90, -80, 99), far, -far, special])
    key = backend.put(torch.zeros(1, dtype=torch.int64))
    found = dropout(backend.put(x).view(1, -1, 1), key, 0, 0.0, activation).cpu().flatten()
    exact = x.double().tanh() if activation is Activation.TANH else x / (1 + (-x.double()).exp())
    # Far out in SiLU's tail, the exponent's rounding shows, and a subnormal factor may become 0.
    close = torch.isclose(found.double(), exact, rtol=5e-7, atol=2e-36, equal_nan=True)
    assert (close | ((x < -3) & ((found - exact).abs() <= 1e-7 * (x * exact).abs()))).all()


@pytest.mark.parametrize("activation", list(Activation))
@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_a_failed_value_is_never_dropped(backend, activation, rate):
    values = backend.put(torch.full((1, 70, 1), math.nan))
    assert dropout(values, backend.put(torch.tensor([1])), 0, rate, activation).isnan().all()


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_are_independent(rate):
    size, keys = 2**17, split(torch.tensor([0]), torch.arange(6))
    masks = [dropout(torch.ones(6, size, 1), keys, draw, rate) for draw in (0, 1, 2, 1 << 32)]
    dropped = (torch.cat(masks).flatten(1) == 0).double()
    z = (dropped - rate) / math.sqrt(rate * (1 - rate) * size)
    assert z.sum(1).abs().max() < 4.5
    assert max(abs(a @ b) for a, b in combinations(z, 2)) * math.sqrt(size) < 4.5
    # Every lag within a mask, and every shift between two.
    spectra = torch.fft.rfft(z)
    for other in (0, 1, 6):
        assert torch.fft.irfft(spectra[0] * spectra[other].conj())[1:].abs().max() < 6 / size**0.5


def padded(backend, values):
    width = padded_width(values.shape[-1], torch.device(backend.device))
    return laid_out(backend.put(functional.pad(values, (0, width - values.shape[-1]))))


@slow_on("cuda")
@given(points=st.integers(1, 80), channels=st.integers(1, 35), hidden=st.integers(1, 35))
def test_a_chain_equals_its_layers(backend, points, channels, hidden):
    x, start, keys = (
        noise(2, points, channels),
        noise(3, points, channels)[1:],
        torch.tensor([4, 5]),
    )
    skip, up, down = noise(channels, channels), noise(channels, hidden), noise(hidden, channels)
    gate, bias = noise(channels), noise(hidden)
    put = backend.put
    stages = [
        replace(Stage.of(put(skip), skip=True), activation=Activation.GELU),
        replace(Stage.of(put(up), put(bias)), activation=Activation.RELU, rate=0.3, draw=1),
        Stage.of(put(down)),
        Stage.of(put(gate), skip=True),
    ]
    value = padded(backend, start)
    found = pointwise(padded(backend, x), value, stages, value, put(keys), 6).cpu()
    inner = (functional.gelu(start + x @ skip) @ up + bias).relu()
    expected = dropout(inner, keys, 7, 0.3) @ down + gate * x
    assert (found[..., :channels] - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(("hidden", "outputs"), [(256, 16), (600, 16), (64, 1), (32, 3), (128, 18)])
def test_a_wide_chain_equals_its_layers(backend, hidden, outputs):
    x, up, down = noise(2, 43, 12), noise(12, hidden), noise(hidden, outputs)
    stages = [replace(Stage.of(backend.put(up)), activation=Activation.GELU)]
    stages.append(Stage.of(backend.put(down)))
    field = laid_out(backend.put(x))
    result = Workspace().field("result", field.device, 2, 43, stages[1].width)
    expected = functional.gelu(x @ up) @ down
    found = pointwise(field, field, stages, result).cpu()[..., :outputs]
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_a_failed_value_passes_through_weights_of_zero(backend):
    field, stage = noise(1, 9, 32), Stage.of(backend.put(torch.zeros(32, 2)))
    field[0, 4, 7] = math.inf
    field = laid_out(backend.put(field))
    result = Workspace().field("result", field.device, 1, 9, stage.width)
    failed = pointwise(field, field, [stage], result).cpu()[0, :, :2].isnan()
    assert failed.tolist() == [[point == 4] * 2 for point in range(9)]


# The input's channels, then each stage as its kind and its result's channels. Together they take
# every width of the CUDA kernel's products, with and without a hidden layer.
CHAINS = {
    "block of 20": (20, "skip 20, layer 10, layer 20, gate 20"),
    "block of 47": (47, "skip 47, layer 23, layer 47, gate 47, scale 47"),
    "block of 128": (128, "skip 128, layer 64, layer 128, gate 128"),
    "skips apart": (70, "scale 70, gate 70, skip 70, layer 110, layer 70, skip 70"),
    "lifting": (3, "layer 150, layer 90"),
    "projection": (130, "layer 45, layer 1"),
    "two hidden layers": (7, "layer 56, layer 30, layer 72, layer 7, skip 7"),
    "activations alone": (5, "scale 5, scale 5"),
}
POINTWISE = pytest.mark.parametrize("way", [pointwise, pointwise_by_torch])


class Case:
    """A chain with each activation in turn, and dropout in every second stage."""

    keys = (4, -5)

    def __init__(self, backend, name, points, rate=0.25):
        self.backend, (channels, text) = backend, CHAINS[name]
        self.x, self.start = noise(4, points, channels).chunk(2)
        self.layers, self.stages, depth = [], [], channels
        for draw, (kind, width) in enumerate(map(str.split, text.split(","))):
            skip, width = kind in ("skip", "gate"), int(width)
            bias, weight = noise(width), noise(draw + 2, width)[-1]
            if kind in ("layer", "skip"):
                weight = noise(channels if skip else depth, width) / math.sqrt(depth)
            activation = Activation((draw + channels) % len(Activation))
            layer = Stage(weight, bias, skip, activation, rate * (draw % 2 == 0), draw)
            laid = Stage.of(backend.put(weight), backend.put(bias))
            self.layers.append(layer)
            self.stages.append(replace(layer, weight=laid.weight, bias=laid.bias))
            depth = width

    def found(self, way=pointwise):
        field, value = padded(self.backend, self.x), padded(self.backend, self.start)
        result = Workspace().field("result", field.device, *field.shape[:2], self.stages[-1].width)
        keys = self.backend.put(torch.tensor(self.keys))
        found = way(field, value, self.stages, value if self.stages[0].skip else result, keys, 9)
        assert laid_out(found).data_ptr() == found.data_ptr()
        return found.cpu()[..., : self.layers[-1].width]

    def expected(self):
        value, points = self.start.double(), self.x.shape[1]
        for layer in self.layers:
            source, weight = self.x.double() if layer.skip else value, layer.weight.double()
            product = (source @ weight if weight.ndim == 2 else source * weight) + layer.bias
            value = layer.activation(value + product if layer.skip else product)
            if layer.rate:
                places = range(points * layer.width)
                mask = [[kept(k, 9 + layer.draw, p, layer.rate) for p in places] for k in self.keys]
                value = value * torch.tensor(mask).view(2, -1, points).mT / (1 - layer.rate)
        return value

    def check(self, way=pointwise):
        expected = self.expected()
        # One product in TF32 would be off by 1e-4.
        assert (self.found(way) - expected).abs().max() <= 2e-6 * expected.abs().max()


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("points", [11, 18])
def test_chains_have_float32_accuracy(backend, name, points):
    case = Case(backend, name, points)
    assert backend.name == "reference" or is_fused(case.stages[0].bias.device, 1, case.stages)
    case.check()


@pytest.mark.parametrize("name", ["block of 47", "projection"])
def test_torchs_products_run_a_chain_too(backend, name):
    Case(backend, name, 11).check(pointwise_by_torch)


@pytest.mark.cuda
@POINTWISE
def test_a_chain_ignores_the_tf32_flag(way):
    torch.set_float32_matmul_precision("high")
    try:
        Case(Backend.named("cuda"), "block of 20", 11).check(way)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "points", "kib", "fused"),
    [
        ("block of 20", 200, 48, True),  # More tiles than warps.
        ("block of 47", 18, 48, True),  # The input is read twice.
        ("skips apart", 11, 163, True),
        ("block of 128", 11, 99, False),
    ],
)
def test_a_card_with_little_shared_memory(name, points, kib, fused):
    backend = Backend.named("emulated")
    backend.module.set_card(1, kib << 10)
    try:
        with backend.forced():
            case = Case(backend, name, points)
            assert is_fused(torch.device("cpu"), case.x.shape[2], case.stages) == fused
            case.check()
    finally:
        backend.module.set_card(2, 227 << 10)


@pytest.mark.parametrize("name", ["block of 20", "projection"])
@pytest.mark.parametrize("failure", [math.inf, -math.inf, math.nan])
def test_a_failed_value_stays_in_its_point(backend, name, failure):
    case = Case(backend, name, 18, rate=0)
    sound = case.found()
    case.start[1, 6, 2] = failure
    found = case.found()
    assert not found[1, 6].isfinite().any()
    found[1, 6] = sound[1, 6]
    assert torch.equal(found, sound)


def test_an_infinity_stays_one_in_each_column_of_a_narrow_product(backend):
    if backend.name in ("cuda", "emulated"):
        pytest.skip("a tensor core's product of an infinity is NaN")
    field, weight = noise(1, 9, 32), noise(32, 2)
    field[0, 4, 7] = math.inf
    stage = replace(Stage.of(weight), activation=Activation.TANH)
    found = pointwise(field, field, [stage], torch.empty(1, 9, stage.width))[..., :2]
    assert torch.allclose(found, (field @ weight).tanh(), atol=1e-5)


def normalised(x, groups, epsilon):
    """By the definition, in float64."""
    rows, points, channels = x.shape
    values = x.double() if groups is None else x.double().mT.reshape(rows, groups, -1)
    centred = values - values.mean(2, keepdim=True)
    values = centred / (centred.square().mean(2, keepdim=True) + epsilon).sqrt()
    return values if groups is None else values.view(rows, channels, points).mT


def norm_stage(backend, channels, groups):
    weight, bias = backend.put(noise(2, channels))
    return Stage.of_norm(Norm(channels, groups, 0.01), weight, bias, weight.device)


@POINTWISE
@pytest.mark.parametrize(
    ("points", "channels", "groups"),
    [
        (2, 1, 1),
        (35, 6, 3),
        (18, 50, 1),
        (2101, 3, 3),
        (11, 5, None),
        (18, 32, None),
        (9, 77, None),
    ],
)
def test_a_norm_equals_its_definition(backend, way, points, channels, groups):
    (x, start), (weight, bias) = noise(4, points, channels).chunk(2), noise(2, channels)
    offset = noise(channels) * (groups is not None)
    norm = norm_stage(backend, channels, groups)
    stages = [
        replace(norm, offset=Stage.of(backend.put(offset)).weight, activation=Activation.SILU),
        Stage.of(backend.put(weight), skip=True),
        norm,
        Stage.of(backend.put(bias), skip=True),
    ]
    field, value = padded(backend, x), padded(backend, start)
    field[..., channels:] = value[..., channels:] = math.nan
    found = way(field, value, stages, value).cpu()[..., :channels]
    inner = functional.silu(normalised(start + offset, groups, 0.01) * weight + bias) + weight * x
    expected = normalised(inner, groups, 0.01) * weight + bias + bias * x
    assert (found - expected).abs().max() <= 2e-6 * expected.abs().max()


@pytest.mark.parametrize("groups", [None, 2])
def test_a_large_mean_leaves_the_variance_whole(backend, groups):
    x, (weight, bias) = 1000 + noise(1, 300, 8), noise(2, 8)
    field = padded(backend, x)
    found = pointwise(field, field, [norm_stage(backend, 8, groups)], torch.empty_like(field))
    # The values themselves are good to 3e-5. Squares summed in float32 would be off by a tenth.
    error = found.cpu()[..., :8] - (normalised(x, groups, 0.01) * weight + bias)
    assert error.abs().max() < 5e-4


@pytest.mark.parametrize("groups", [None, 1, 3, 6])
@pytest.mark.parametrize("failure", [math.inf, math.nan])
def test_a_failed_value_spoils_its_own_group_alone(backend, groups, failure):
    x = noise(3, 20, 6)
    x[1, 7, 2] = failure
    field = padded(backend, x)
    found = pointwise(field, field, [norm_stage(backend, 6, groups)], torch.empty_like(field))
    assert torch.equal(found.cpu()[..., :6].isnan(), normalised(x, groups, 0.01).isnan())


def test_a_product_reads_no_padding(backend):
    x, up, down = noise(1, 5, 13), noise(13, 13), noise(13, 3)
    field = padded(backend, x)
    field[..., 13:] = math.nan
    stages = [Stage.of(backend.put(up), skip=True), Stage.of(backend.put(down))]
    result = Workspace().field("result", field.device, 1, 5, stages[1].width)
    found = pointwise(field, field, stages, result).cpu()[..., :3]
    assert torch.allclose(found, (x + x @ up) @ down, atol=1e-4)


def test_fields_need_no_alignment(backend):
    x, weight = padded(backend, noise(1, 6, 16)), noise(16, 16)
    field = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    found = pointwise(x, field, [Stage.of(backend.put(weight), skip=True)], field)
    assert torch.allclose(found.cpu(), x.cpu() + x.cpu() @ weight, atol=1e-5)


@st.composite
def spectra(draw):
    ndim = draw(st.integers(1, 3))
    sizes = draw(st.lists(st.integers(1, (150, 36, 10)[ndim - 1]), min_size=ndim, max_size=ndim))
    axes = [
        Modes(n, draw(st.integers(1, n)), draw(st.integers(0, n - 1)), draw(st.integers(0, n - 1)))
        for n in sizes[:-1]
    ]
    return [*axes, Modes(sizes[-1], draw(st.integers(1, sizes[-1] // 2 + 1)))]


@slow_on("emulated", "cuda")
@given(axes=spectra(), rows=st.integers(1, 4), channels=st.sampled_from([1, 3, 8, 17]))
def test_the_spectral_convolution_equals_numpys(backend, axes, rows, channels):
    space, dims = [axis.size for axis in axes], range(1, len(axes) + 1)
    x = noise(rows, *space, channels)
    weight = noise(channels, channels, *(axis.kept for axis in axes), dtype=torch.complex64)
    field = padded(backend, x.flatten(1, -2))
    found = spectral(axes, backend.put(weight))(field, torch.empty_like(field), Workspace())

    spectrum = np.fft.rfftn(x.double().numpy(), axes=dims)
    read = np.ix_(*((a.read + np.arange(a.kept)) % a.size for a in axes))
    written = np.ix_(*((a.written + np.arange(a.kept)) % a.size for a in axes))
    mixed = np.zeros_like(spectrum)
    mixed[:, *written] = np.einsum("b...i,io...->b...o", spectrum[:, *read], weight.numpy())
    expected = np.fft.irfftn(mixed, space, dims).reshape(rows, -1, channels)
    error = np.abs(found.cpu().numpy()[..., :channels] - expected).max()
    assert error <= 1e-5 * max(np.abs(expected).max(), 1 / x[0].numel())


def factorised(x, axes, weight):
    """The sum of NumPy's convolutions along each axis of `x`, which is [rows, *space, channels]."""
    total, weights = 0, weight.split([axis.kept for axis in axes], dim=2)
    for dim, (axis, own) in enumerate(zip(axes, weights, strict=True), start=1):
        if axis.kept:
            spectrum = np.fft.rfft(np.moveaxis(x.double().numpy(), dim, -1))[..., : axis.kept]
            mixed = np.einsum("...ik,iok->...ok", spectrum, own.numpy())
            total = total + np.moveaxis(np.fft.irfft(mixed, axis.size), -1, dim)
    return total


@pytest.mark.parametrize(
    ("space", "kept", "channels"),
    [
        ((12, 8), (7, 5), 3),  # With Nyquist's frequencies.
        ((5, 27), (0, 4), 8),
        ((7, 26), (3, 0), 17),
        ((64, 3), (33, 1), 5),  # The CPU takes an FFT for so many modes.
        ((2, 64), (2, 23), 19),
        ((3, 4, 5), (2, 3, 2), 4),
        ((2, 9, 1), (0, 4, 1), 1),
    ],
)
def test_a_factorised_convolution_equals_numpys_and_fails_along_lines(
    backend, space, kept, channels
):
    axes, x = [*map(Alone, space, kept)], noise(2, *space, channels)
    weight = noise(channels, channels, sum(kept), dtype=torch.complex64)
    x[1].flatten()[channels] = math.nan
    field = padded(backend, x.flatten(1, -2))
    field[..., channels:] = math.nan
    expected = factorised(x, axes, weight).reshape(2, -1, channels)
    for way in spectral_ways(axes, backend.put(weight)).values():
        found = way()(field, torch.empty_like(field), Workspace()).cpu()[..., :channels]
        np.testing.assert_allclose(found, expected, atol=2e-6 * np.nanmax(np.abs(expected)))
