"""Models that make their spectra Hermitian for cuFFT, and the watch on those that do not."""

import warnings
from types import FunctionType

import pytest
import torch
from torch import nn

from cpfast import predict, record_paths
from cpfast.forecast.fast.capture import family
from cpfast.forecast.fast.phases import watching
from cpfast.forecast.fast.spectra import InverseWatch

GRIDS = [(8,), (7,), (5, 6), (6, 7), (4, 3, 6)]


@pytest.fixture(autouse=True)
def any_job_is_captured(monkeypatch):
    monkeypatch.setattr(family, "LEAST_STEP_POINTS", 0)
    monkeypatch.setattr(family, "LEAST_JOB_POINTS", 0)


class InParts(nn.Module):
    """Calls `cure(spectrum, ends)` before its irfft, and adds whatever that returns."""

    def __init__(self, cure, space, norms=(None, None), early=False):
        super().__init__()
        self.cure, self.norms, self.early = cure, norms, early
        modes = (*space[:-1], space[-1] // 2 + 1)
        self.weight = nn.Parameter(torch.randn(3, 3, *modes, dtype=torch.cfloat))

    def forward(self, x):
        size, dims = x.shape[-1], range(2, x.ndim)
        ends = [0] if size % 2 else [0, -1]
        y = torch.einsum("bi...,io...->bo...", torch.fft.rfftn(x, dim=[*dims]), self.weight)
        extra = self.cure(y, ends) if self.early else None
        for dim in dims[:-1]:
            y = torch.fft.ifft(y, dim=dim, norm=self.norms[0])
        extra = extra if self.early else self.cure(y, ends)
        field = torch.fft.irfft(y, n=size, norm=self.norms[1])
        return field if extra is None else field + extra[..., :1]


def zeroes_slices(y, ends):
    for end in ends:
        y[..., end].imag.zero_()


def assigns_zero(y, ends):
    imaginary = y.imag
    for end in ends:
        imaginary[..., end] = 0


def assigns_to_a_list(y, ends):
    y.imag[..., ends] = 0.0


def assigns_the_property(y, ends):
    for end in ends:
        y[..., end].imag = 0


def assigns_real_parts(y, ends):
    for end in ends:
        y[..., end] = y[..., end].real


def fills_pairs(y, ends):
    for end in ends:
        torch.view_as_real(y)[..., end, 1:].fill_(0)


CURES = [
    zeroes_slices, assigns_zero, assigns_to_a_list, assigns_real_parts,
    fills_pairs,
]  # fmt: skip


def path_of(model, space, device="cpu"):
    x = torch.randn(3, 3, *space)
    expected = model(x).detach()
    with record_paths() as paths:
        found = predict(model.to(device), x, batch_size=2)
    assert (found - expected).norm() <= 1e-5 * expected.norm()
    assert "differed" not in paths[0].reason
    return paths[0]


@pytest.mark.parametrize("space", GRIDS)
@pytest.mark.parametrize("cure", CURES)
def test_a_cured_model_is_captured(cure, space):
    assert path_of(InParts(cure, space), space).reason.startswith("captured 1 of 1")


@pytest.mark.parametrize("norms", [("ortho", "forward"), ("forward", None)])
def test_each_part_has_its_own_norm(norms):
    assert path_of(InParts(zeroes_slices, (4, 3, 6), norms), (4, 3, 6)).fast


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("space", [(8,), (5, 6)])
def test_a_cured_model_has_the_cpus_answer_on_a_leaky_gpu(stand_in, space):
    stand_in.leaky_fft = True
    assert path_of(InParts(zeroes_slices, space), space, "cuda").fast


def zeroes_another_frequency(y, ends):
    y[..., 1].imag.zero_()


def zeroes_the_last_frequency(y, ends):  # On an odd axis it is not Nyquist's.
    y[..., -1].imag.zero_()


def zeroes_real_parts(y, ends):
    y[..., 0].real.zero_()


def zeroes_both_parts(y, ends):
    y[..., 0] = 0


def zeroes_a_channel(y, ends):
    y.imag[:, 0] = 0


def assigns_other_real_parts(y, ends):
    y[..., 0] = y[..., 1].real


def assigns_imaginary_parts(y, ends):
    y[..., 0] = y[..., 0].imag


@pytest.mark.parametrize("space", [(7,), (6, 7)])
@pytest.mark.parametrize(
    "change",
    [
        zeroes_another_frequency, zeroes_the_last_frequency, zeroes_real_parts, zeroes_both_parts,
        zeroes_a_channel, assigns_other_real_parts, assigns_imaginary_parts,
    ],
)  # fmt: skip
def test_a_write_that_changes_the_field_is_left_to_torch(change, space):
    assert not path_of(InParts(change, space), space).fast


def test_zeros_before_the_other_axes_are_inverted_change_the_field():
    assert not path_of(InParts(zeroes_slices, (5, 6), early=True), (5, 6)).fast


def reads_before_and_after(y, ends):
    before, view = y.imag * 2, y.imag
    zeroes_slices(y, ends)
    return before + view + y.imag


def reads_a_view(y, ends):
    view = y[..., :2]
    zeroes_slices(y, ends)
    return view.imag + 1


def writes_again(y, ends):
    view = y[..., 1]
    zeroes_slices(y, ends)
    view.mul_(3)


def keeps_a_transposed_view(y, ends):
    view = y.transpose(0, 1)
    zeroes_slices(y, ends)
    return view.transpose(0, 1).imag


@pytest.mark.parametrize("space", [(8,), (5, 6)])
@pytest.mark.parametrize(
    "script",
    [
        assigns_the_property,
        reads_before_and_after,
        reads_a_view,
        writes_again,
        keeps_a_transposed_view,
    ],
)
def test_the_zeros_are_seen_where_torch_would_show_them(script, space):
    path_of(InParts(script, space), space)


def shifts_back(self, x, output_shape=None):
    """A spectral convolution as in neuraloperator after 2.0, for dense weights."""
    space, (*others, last) = x.shape[2:], range(2, x.ndim)
    weight, spectrum = (
        self.weight.to_tensor(),
        torch.fft.rfftn(x, dim=[*others, last], norm="forward"),
    )
    starts = [size // 2 - kept // 2 for size, kept in zip(space[:-1], weight.shape[2:])] + [0]  # noqa: B905
    box = (..., *(slice(at, at + n) for at, n in zip(starts, weight.shape[2:], strict=True)))
    spectrum = torch.fft.fftshift(spectrum, others) if others else spectrum
    y = torch.zeros(spectrum.shape, dtype=torch.cfloat, device=x.device)
    y[box] = torch.einsum("bi...,io...->bo...", spectrum[box], weight)
    y = torch.fft.ifftshift(y, others) if others else y
    y = torch.fft.ifftn(y, s=space[:-1], dim=others, norm="forward")
    for end in [0] if space[-1] % 2 else [0, -1]:
        y[..., end].imag.zero_()
    return torch.fft.irfft(y, n=space[-1], dim=last, norm="forward") + self.bias


@pytest.mark.neuraloperator2
@pytest.mark.parametrize("space", [(9,), (7, 9), (8, 8), (5, 6, 7)])
@pytest.mark.parametrize(("bend", "reason"), [(torch.tanh, "plan matched"), (torch.sin, "2 of 2")])
def test_a_neuraloperator_that_shifts_its_spectrum_back(space, bend, reason, monkeypatch):
    from neuralop.layers import spectral_convolution
    from neuralop.models import FNO

    as_its_own = FunctionType(shifts_back.__code__, vars(spectral_convolution), argdefs=(None,))
    monkeypatch.setattr(spectral_convolution.SpectralConv, "forward", as_its_own)
    path = path_of(FNO((4,) * len(space), 3, 2, 8, n_layers=2, non_linearity=bend), space)
    assert path.fast
    assert reason in path.reason


def smoothed(x):
    return torch.fft.irfft(torch.fft.rfft(x) * 1j, x.shape[-1])


def differentiated(x):
    with torch.enable_grad():
        return torch.autograd.grad(smoothed(x.requires_grad_()).square().sum(), x)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        torch.vmap(smoothed),
        torch.func.grad(lambda x: smoothed(x).square().sum()),
        differentiated,
        lambda x: smoothed(x) + smoothed(x.cpu()).to(x.device),
        lambda x: smoothed(x) * smoothed(torch.empty(8, device="meta")).numel(),
        lambda x: torch.fft.irfftn(input=torch.fft.rfft(x), s=(8,), out=torch.empty_like(x)),
    ],
)
def test_the_watch_lets_any_use_of_irfft_run(stand_in, model, fast):
    x = torch.randn(2, 3, 8)
    torch.testing.assert_close(
        predict(model, x, device="cuda", fast=fast), model(x.clone()).detach()
    )


def test_the_watch_lets_a_whole_graph_be_compiled():
    x, model = torch.randn(2, 3, 8), torch.compile(smoothed, fullgraph=True, backend="eager")
    assert torch.equal(InverseWatch(None)(model, x), smoothed(x))


def test_compiled_code_is_not_watched(stand_in):
    compiled, watched = torch.compile(smoothed, backend="eager"), []

    def model(x):
        watched.append(watching.get())
        return x if len(x) else compiled(x)

    predict(model, torch.ones(2, 8), device="cuda", batch_size=2)
    compiled = smoothed
    predict(model, torch.ones(2, 8), device="cuda", batch_size=2)
    assert watched == [False, True]


def test_the_watch_still_sees_a_leak_beside_a_mapped_transform(stand_in):
    stand_in.leaky_fft = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predict(lambda x: torch.vmap(smoothed)(x) + smoothed(x), torch.ones(2, 8), device="cuda")
    assert sum("not Hermitian" in str(each.message) for each in caught) == 1
