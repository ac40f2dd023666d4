"""The public functions on a GPU, against the same calls on the CPU."""

import copy
from dataclasses import astuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cpfast

pytestmark = pytest.mark.cuda


def samples(device, n=60):
    generator = torch.Generator().manual_seed(0)
    pred, noise, scale = torch.randn(3, n, 3, 1, 8, 12, generator=generator)
    scale = scale.abs() + 0.1
    truth = pred + scale * noise
    truth[::7, 0, 0, 2] = torch.nan
    mask = torch.rand(8, 12, generator=generator) < 0.9
    return [each.to(device) for each in (pred, truth, scale, mask)]


def agree(job, tolerance=0.0):
    found, expected = (tree_leaves(job(device)) for device in ("cuda", "cpu"))
    assert {each.device.type for each in found if torch.is_tensor(each)} <= {"cuda"}
    found = [each.cpu() if torch.is_tensor(each) else each for each in found]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


GUARANTEES = [
    {},
    {"tails": "split"},
    {"guarantee": "joint", "over": (3, 4)},
    {"guarantee": "fraction", "fraction": 0.8, "weights": torch.arange(1.0, 13)},
    {"guarantee": "average", "weights": torch.arange(1.0, 13)},
    {"guarantee": "l2", "over": (1, 4)},
]


@pytest.mark.parametrize("options", GUARANTEES, ids=str)
def test_bands(options, tmp_path):
    def job(device):
        pred, truth, scale, mask = samples(device)
        cpfast.calibrate(pred, truth, 0.2, scale=scale, mask=mask, **options).save(
            tmp_path / device
        )
        band = cpfast.Band.load(tmp_path / device, device=device)
        calibrator = cpfast.Calibrator(0.2, max_samples=60, mask=mask, **options)
        evaluator = cpfast.Evaluator(band)
        for rows in (slice(25), slice(25, 60)):
            calibrator.update(pred[rows], truth[rows], scale=scale[rows])
            evaluator.update(pred[rows], truth[rows], scale=scale[rows])
        results = (band.evaluate(pred, truth, scale=scale), evaluator.result())
        return (
            [each.radius_above for each in (band, calibrator.band())],
            [(each.coverage, each.mean_width, each.coverage_by_cell) for each in results],
            band.contains(pred, truth, scale=scale),
            () if band.guarantee == "l2" else band.interval(pred, scale=scale),
        )

    agree(job, 1e-6)


@pytest.mark.parametrize("options", GUARANTEES, ids=str)
def test_shifted_bands(options):
    def job(device):
        pred, truth, _, mask = samples(device)
        ratio = torch.linspace(0.5, 2, 60).to(device)
        band = cpfast.calibrate_shifted(pred, truth, 0.2, ratio=ratio, mask=mask, **options)
        new = {"pred": pred[:6], "truth": truth[:6], "ratio": ratio[:6]}
        return band.at(1.0).radius_above, band.evaluate(**new).coverage, band.contains(**new)

    agree(job, 1e-6)


@pytest.mark.parametrize("method", ["lead", "profile", "learned"])
def test_fitted_scales(method):
    pred, truth, _, mask = samples("cuda", 240)
    truth = pred + (pred.abs() + 0.1) * (truth - pred)  # Something to learn.
    old, new = slice(120), slice(120, None)
    options = {"guarantee": "average", "fit_scale": method, "mask": mask}
    band = cpfast.calibrate(pred[old], truth[old], 0.1, **options)
    assert 0.88 < band.evaluate(pred[new], truth[new]).coverage < 0.94
    agree(lambda device: band.interval(pred[:3].to(device)), 1e-4)


def test_online_bands():
    def job(device):
        pred, truth, _, _ = samples(device)
        online = cpfast.OnlineBand(cpfast.calibrate(pred, truth, 0.2), delays=[1, 2, 3], step=0.1)
        bounds = []
        for time in range(6):
            bounds.append(online.issue(pred[time]))
            online.observe(truth[time, 0])
        return bounds, online.coverage

    agree(job, 1e-6)


def test_primitives_and_metrics():
    def job(device):
        pred, truth, scale, mask = samples(device)
        scores = cpfast.scores(pred, truth, scale=scale)
        metrics = cpfast.gaussian_metrics(pred, scale, truth, mask=mask)
        return (
            cpfast.conformal_quantile(scores, [0.1, 0.5]),
            cpfast.kth_smallest(scores, 3),
            cpfast.coverage(pred - 1, pred + 1, truth),
            [each for each in astuple(metrics) if isinstance(each, float)],
            metrics.recalibration.interval(pred, scale, 0.1),
        )

    agree(job, 1e-6)


def operator(name, **options):
    pytest.importorskip("neuralop")
    return cpfast.build_operator(
        name, modes=(6, 8), width=6, in_channels=3, out_channels=1, **options
    )


@pytest.mark.parametrize("name", ["fno", "tfno", "uno"])
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.neuraloperator2
def test_forecasts_take_the_plan(name, precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    models = [operator(name, seed=seed) for seed in (0, 1)]

    def job(device):
        torch.set_float32_matmul_precision(precision if device == "cuda" else "highest")
        history, own = samples(device, 3)[0], [copy.deepcopy(each).to(device) for each in models]
        with cpfast.record_paths() as paths:
            spreads = [
                cpfast.mc_dropout(own[0], history, 4, samples=3, rate=0.1, seed=0),
                cpfast.ensemble(own, history, 4),
            ]
            pred = cpfast.rollout(own[0], history, 4)
        assert [path.reason for path in paths if not path.fast] == []
        return pred, [(each.mean, each.std) for each in spreads]

    # A UNO's blocks run their own convolutions, which cuDNN rounds to TF32.
    agree(job, 1e-2 if name == "uno" else 1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_that_moves_between_rollouts(fast):
    model, history = operator("fno"), samples("cpu", 2)[0]
    before = cpfast.rollout(model, history, 2, fast=fast)
    after = cpfast.rollout(model.cuda(), history, 2, fast=fast)
    torch.testing.assert_close(after, before, rtol=0, atol=1e-2)
    torch.testing.assert_close(cpfast.rollout(model.cpu(), history, 2, fast=fast), before)


@pytest.mark.slow
def test_training(tmp_path):
    data = cpfast.generate_navier_stokes(
        tmp_path / "flow.h5", 8, resolution=16, frames=5, device="cuda"
    )[:]
    options = {"history": 3, "cycles": 2, "epochs_per_cycle": 2, "checkpoint": tmp_path / "run.h5"}
    training = cpfast.train_snapshots(operator("fno").cuda(), data, validation=data, **options)
    assert training.epochs[-1].loss < training.epochs[0].loss
    band = cpfast.calibrate_model(
        training.snapshots[-1], tmp_path / "flow.h5", 0.2, history=3, steps=2
    )
    assert band.field_shape == (2, 1, 16, 16)
    assert bool((band.radius > 0).all())
