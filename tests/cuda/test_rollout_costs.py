"""What a rollout asks of a GPU, counted on the stand-in, and what a leaky cuFFT does to it."""

import warnings

import pytest
import torch

import cpfast
from cpfast.forecast.fast.capture import family, lowering
from cpfast.kernels.fourier import Modes
from cpfast.kernels.layout import Workspace, laid_out
from cpfast.kernels.operations.spectral import spectral, spectral_ways
from handwritten import Handwritten, Style

pytest.importorskip("neuralop")


def cost_of_a_step(ledger, model, history, after=1, **options):
    totals = []
    for steps in (after, after, after + 1):  # The first call fills caches.
        ledger.clear()
        cpfast.rollout(model, history, steps, batch_size=len(history), **options)
        totals.append((len(ledger.launches), ledger.bytes, len(ledger.syncs)))
    return [more - fewer for fewer, more in zip(*totals[1:], strict=True)]


@pytest.mark.slow
@pytest.mark.neuraloperator2
def test_a_planned_step_of_the_papers_fno(stand_in):
    model, history = cpfast.paper_operator("fno").cuda(), torch.randn(8, 10, 1, 64, 64).cuda()
    _, stock_bytes, _ = cost_of_a_step(stand_in, model, history, fast=False)
    # Beyond the plan's self-check only the counts matter, and emulation is slow.
    stand_in.emulated_rows = 1
    launches, moved, syncs = cost_of_a_step(stand_in, model, history)
    assert stand_in.launches.count("mix_modes") == 3 * 4
    assert launches <= 28
    assert moved <= 0.4 * stock_bytes
    assert syncs == 0


@pytest.mark.neuraloperator2
def test_a_planned_step_with_few_modes_needs_no_cufft(stand_in):
    model = cpfast.build_operator("fno", modes=(4, 4), width=8, in_channels=2, out_channels=1)
    model, history = model.cuda(), torch.randn(8, 2, 1, 32, 32).cuda()
    _, stock_bytes, _ = cost_of_a_step(stand_in, model, history, fast=False)
    stand_in.emulated_rows = 1
    launches, moved, syncs = cost_of_a_step(stand_in, model, history)
    assert stand_in.launches.count("truncated_dft") == 2 * stand_in.launches.count("mix_modes") > 0
    assert launches <= 21
    assert moved <= 0.2 * stock_bytes
    assert syncs == 0


@pytest.mark.parametrize("way", ["cuFFT", "torch"])
@pytest.mark.parametrize(
    "axes", [[Modes(8, 5)], [Modes(6, 4, 4, 4), Modes(8, 5)], [Modes(5, 4, 3, 2), Modes(7, 3)]]
)
def test_the_plans_convolution_gives_cufft_nothing_to_leak(stand_in, axes, way):
    stand_in.leaky_fft = True
    weight = torch.randn(16, 16, *(axis.kept for axis in axes), dtype=torch.complex64)
    field = torch.randn(2, torch.Size(axis.size for axis in axes).numel(), 16)
    x = laid_out(field.cuda())
    found = spectral_ways(axes, weight.cuda())[way]()(x, x.clone(), Workspace())
    expected = spectral(axes, weight)(field, field.clone(), Workspace())
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("leaky", [True, False])
@pytest.mark.neuraloperator2
def test_a_model_that_differs_between_devices_gets_a_warning(stand_in, fast, leaky):
    stand_in.leaky_fft = leaky
    model = cpfast.build_operator(
        "fno", modes=(4, 4), width=4, in_channels=2, out_channels=1
    ).cuda()
    with warnings.catch_warnings(record=True) as caught, cpfast.record_paths() as paths:
        warnings.simplefilter("always")
        cpfast.rollout(model, torch.randn(3, 2, 1, 8, 8), 2, fast=fast)
    assert sum("not Hermitian" in str(each.message) for each in caught) == leaky
    assert paths[0].fast == (fast and not leaky)


@pytest.mark.parametrize(
    "kind", ["hand-written", pytest.param("wrapped", marks=pytest.mark.neuraloperator2)]
)
def test_a_step_of_another_model_saves_launches_and_waits_only_to_check(
    stand_in, kind, monkeypatch
):
    monkeypatch.setattr(family, "_GPU_FACTOR", 0)
    if kind == "wrapped":
        inner = cpfast.build_operator("fno", modes=(8, 8), width=16, in_channels=4, out_channels=2)
        model = cpfast.wrap(inner, encode=lambda x: x / 2, residual=True)
        waits = 1  # A plan compares all its weights at once.
    else:
        model = Handwritten(Style(width=16, mlp=True, padding=2), layers=4)
        model(torch.ones(1, 4, 24, 24)).sum().backward()
        # Capture compares each weight that is used, and looks for NaN after each convolution.
        waits = sum(weight.grad is not None for weight in model.parameters()) + 4
        model.zero_grad()
    model, history = model.cuda(), torch.randn(64, 2, 2, 24, 24).cuda()
    stock_launches, stock_bytes, _ = cost_of_a_step(stand_in, model, history, fast=False)
    stand_in.emulated_rows, failed_rows = 2, lowering.failed_rows  # Capture checks two rows.
    # Larger batches are left unwritten, and what their memory holds must not pass for a failure.
    monkeypatch.setattr(lowering, "failed_rows", lambda field, grid: failed_rows(field[:0], grid))
    # Capture meets the layers before the first transform in its second step, and checks them then.
    launches, moved, syncs = cost_of_a_step(stand_in, model, history, after=2)
    assert stand_in.launches.count("mix_modes") > 2 * 4
    assert launches <= 0.5 * stock_launches
    assert moved <= 2 / 3 * stock_bytes
    assert syncs == waits


@pytest.mark.neuraloperator2
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_plans_one_comparison_sees_any_weight_change(stand_in, dtype):
    model = cpfast.build_operator("fno", modes=(4,), width=4, in_channels=1, out_channels=1).cuda()

    def adapt(model, x):
        output = model(x)
        [weight for weight in model.parameters() if weight.dtype == dtype][-1].data.mul_(-2)
        return output

    history = torch.randn(2, 1, 1, 8)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), cpfast.record_paths() as paths:
        pred, expected = (
            cpfast.rollout(model, history, 2, adapt=adapt, fast=fast) for fast in (True, False)
        )
    assert "changed its operator" in paths[0].reason
    torch.testing.assert_close(pred, expected)
