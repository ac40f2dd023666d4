"""Captured norms, activations and factorised convolutions, against a loop over the same model."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from cpfast.forecast import record_paths, rollout
from cpfast.forecast.fast.capture import family

WIDTH, SPACE = 6, (8, 8)


@pytest.fixture(autouse=True)
def any_job_is_captured(monkeypatch):
    monkeypatch.setattr(family, "LEAST_STEP_POINTS", 0)
    monkeypatch.setattr(family, "LEAST_JOB_POINTS", 0)


def by_assignment(x, weight, dim):
    """As in the authors' code. `x` has its channels first."""
    spectrum = torch.fft.rfft(x, dim=dim, norm="ortho")
    low, space = (slice(None),) * dim + (slice(weight.shape[2]),), "xyz"[: x.ndim - 2]
    mixed = spectrum.new_zeros(spectrum.shape)
    mixed[low] = torch.einsum(f"bi{space},io{space[dim - 2]}->bo{space}", spectrum[low], weight)
    return torch.fft.irfft(mixed, n=x.shape[dim], dim=dim, norm="ortho")


def by_moving_the_axis(x, weight, dim):
    spectrum = torch.fft.rfft(x, dim=dim).movedim(dim, -1)[..., : weight.shape[2]]
    mixed = torch.einsum("bi...k,iok->bo...k", spectrum, weight)
    return torch.fft.irfft(mixed.movedim(-1, dim), x.shape[dim], dim)


def with_channels_last(x, weight, dim):
    spectrum = torch.fft.rfft(x.movedim(1, -1), dim=dim - 1).movedim(dim - 1, -2)
    mixed = torch.einsum("...ki,iok->...ko", spectrum[..., : weight.shape[2], :], weight)
    mixed = functional.pad(mixed, (0, 0, 0, spectrum.shape[-2] - weight.shape[2]))
    return torch.fft.irfft(mixed.movedim(-2, dim - 1), x.shape[dim], dim - 1).movedim(-1, 1)


def made_hermitian(x, weight, dim):
    spectrum = torch.fft.rfft(x, dim=dim)[(slice(None),) * dim + (slice(weight.shape[2]),)]
    mixed = torch.einsum(f"bixy,io{'xy'[dim - 2]}->boxy", spectrum, weight)
    mixed.imag[(slice(None),) * dim + (0,)] = 0
    return torch.fft.irfft(mixed, x.shape[dim], dim)


def add_in_place(terms):
    total, *others = terms
    for term in others:
        total += term
    return total


class Factorised(nn.Module):
    """`after` follows the sum of the convolutions, and `closing` the feed-forward network."""

    def __init__(self, ndim=2, convolve=by_assignment, add=sum, after=(), closing=(), layers=2):
        super().__init__()
        self.convolve, self.add = convolve, add
        self.lift, self.project = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.weights = nn.Parameter(torch.empty(layers, ndim, WIDTH, WIDTH, 3, 2))
        self.after = nn.Sequential(*after)
        hidden = [nn.Linear(WIDTH, 9), nn.Dropout(0.1), nn.ReLU(inplace=True), nn.Linear(9, WIDTH)]
        self.feed_forward = nn.Sequential(*hidden, *closing)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)

    def forward(self, x):
        x = self.lift(x.movedim(1, -1))
        for weights in torch.view_as_complex(self.weights):
            first = x.movedim(-1, 1)
            y = self.add([self.convolve(first, own, 2 + axis) for axis, own in enumerate(weights)])
            x = x + self.feed_forward(self.after(y).movedim(1, -1))
        return self.project(x).movedim(-1, 1)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@torch.no_grad()
def reason_of(model, space=SPACE, device="cpu", history=None, steps=2, **options):
    """Why the path ran, once its answer has been compared with a loop's."""
    frames = [torch.randn(3, 1, *space) if history is None else history]
    for _ in range(steps):
        frames.append(model.eval()(frames[-1]))
    with record_paths() as paths:
        found = rollout(model.to(device), frames[0][:, None].to(device), steps, **options).cpu()
    expected = torch.stack(frames[1:], dim=1)
    size = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * size, equal_nan=True)
    assert "differed" not in paths[0].reason
    return paths[0].reason


def captured(convolutions, chains):
    return f"captured {convolutions} of {convolutions} spectral convolutions and {chains} pointwise"


@pytest.mark.parametrize("convolve", [by_assignment, by_moving_the_axis, with_channels_last])
@pytest.mark.parametrize(
    ("space", "add"), [((8, 8), add_in_place), ((5, 12), sum), ((4, 7, 6), sum)]
)
def test_a_factorised_layer_is_one_convolution_and_one_chain(convolve, space, add):
    reason = reason_of(Factorised(len(space), convolve, add), space, batch_size=2)
    assert captured(2 * len(space), 3) in reason


def test_imaginary_parts_may_be_zeroed_along_one_axis():
    assert captured(4, 3) in reason_of(Factorised(convolve=made_hermitian), batch_size=3)


@pytest.mark.parametrize(
    "add",
    [
        lambda terms: terms[0] + 2 * terms[1],
        lambda terms: terms[0] + terms[1] + terms[0],
        lambda terms: 1 + terms[0] + terms[1],
        lambda terms: terms[0] * terms[1],
        lambda terms: terms[0] + terms[1].mT,
    ],
)
def test_other_uses_of_the_axes_convolutions(add):
    assert "captured 4 of 4" in reason_of(Factorised(add=add), batch_size=1)


@pytest.mark.parametrize(
    "convolve",
    [
        lambda x, weight, dim: by_assignment(x, weight, 2),
        lambda x, weight, dim: by_assignment(x * dim, weight, dim),
        lambda x, weight, dim: by_assignment(
            x.view(-1, WIDTH, *[[4, 16], [16, 4]][dim - 2]), weight, dim
        ).reshape(x.shape),
    ],
    ids=["one axis twice", "two fields", "two grids"],
)
def test_sums_that_are_no_factorised_convolution(convolve):
    assert "captured 4 of 4" in reason_of(Factorised(convolve=convolve))


def varies_between_lines(x, weight, dim):
    spectrum = torch.fft.rfft(x)[..., :3] * torch.arange(8.0)[:, None]
    return torch.fft.irfft(torch.einsum("bixk,iok->boxk", spectrum, weight), 8) / 8


def mixes_lines(x, weight, dim):
    spectrum = torch.einsum("bixk,iok->boxk", torch.fft.rfft(x)[..., :3], weight)
    return torch.fft.irfft(spectrum.roll(1, 2), 8)


def differentiates(x, weight, dim):
    return torch.fft.irfft(torch.fft.rfft(x) * (0.2j * torch.arange(5)), 8)


def returns_along_the_other_axis(x, weight, dim):
    spectrum = torch.einsum("bixk,iok->bokx", torch.fft.rfft(x)[..., :3], weight)
    return torch.fft.irfft(spectrum, 8, dim=2)


@pytest.mark.parametrize(
    "convolve", [varies_between_lines, mixes_lines, differentiates, returns_along_the_other_axis]
)
def test_a_near_miss_is_left_to_torch(convolve):
    assert "no spectral convolution" in reason_of(Factorised(convolve=convolve))


# Each comes with the chains of the whole model. A group norm begins one.
LAYERS = {
    "group": (lambda: {"after": [nn.GroupNorm(2, WIDTH, eps=0.1), nn.SiLU(inplace=True)]}, 3),
    "shifted group": (
        lambda: {"after": [Call(lambda x: x + 2), nn.GroupNorm(1, WIDTH, affine=False)]},
        3,
    ),
    "later group": (
        lambda: {
            "after": [
                nn.Tanh(),
                nn.Conv2d(WIDTH, 10, 1),
                nn.GroupNorm(5, 10),
                nn.Conv2d(10, WIDTH, 1),
            ]
        },
        7,
    ),
    "instance": (lambda: {"after": [nn.InstanceNorm2d(WIDTH, affine=True), Call(torch.tanh_)]}, 3),
    "bias alone": (
        lambda: {"after": [Call(partial(functional.instance_norm, bias=torch.arange(6.0)))]},
        3,
    ),
    "layer": (lambda: {"closing": [nn.LayerNorm(WIDTH), nn.Tanh()]}, 3),
    "layer without bias": (lambda: {"closing": [nn.SiLU(), nn.LayerNorm(WIDTH, bias=False)]}, 3),
    "layer over points": (lambda: {"after": [nn.LayerNorm(SPACE, elementwise_affine=False)]}, 3),
    "layer over all": (
        lambda: {"after": [nn.LayerNorm((WIDTH, *SPACE), elementwise_affine=False)]},
        3,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_norms_and_activations_join_the_chains(name, batch_size):
    options, chains = LAYERS[name]
    assert captured(4, chains) in reason_of(Factorised(**options()), batch_size=batch_size)


@pytest.mark.parametrize(
    "norm",
    [
        partial(nn.LayerNorm, SPACE),
        partial(nn.LayerNorm, SPACE[1], elementwise_affine=False),
        partial(nn.InstanceNorm2d, WIDTH, track_running_stats=True),
    ],
)
def test_other_norms_are_left_to_torch(norm):
    assert "captured 4 of 4" in reason_of(Factorised(after=[norm()]))


def test_every_back_end(backend):
    model = Factorised(after=[nn.GroupNorm(3, WIDTH), nn.SiLU()], closing=[nn.LayerNorm(WIDTH)])
    reason = reason_of(model, (5, 6), backend.device)
    assert captured(4, 3) in reason or backend.name == "reference"


@pytest.mark.parametrize("failure", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["layer", "instance"])
def test_a_failed_value_spreads_as_in_torch(name, failure):
    history = torch.randn(3, 1, *SPACE)
    history[1, 0, 2, 5] = failure
    model = Factorised(**LAYERS[name][0](), layers=1)
    assert "captured 2 of 2" in reason_of(model, history=history, steps=3)
