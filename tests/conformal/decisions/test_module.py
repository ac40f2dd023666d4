"""A band as a module: the bounds of `interval`, gradients, and exports."""

from functools import cache

import numpy as np
import pytest
import torch
import xarray as xr

import cpfast

FIELD = (3, 1, 8, 6)
PRED, NOISE, SPREAD = torch.randn(3, 64, *FIELD, generator=torch.Generator().manual_seed(0))
STD = SPREAD.abs() + 0.2
TRUTH = 1.5 * PRED + 0.2 * STD * (1 + PRED.abs()) * NOISE
MASK = torch.arange(6) > 0
MEMBERS = torch.stack([PRED + STD * (PRED > -1) * x for x in (-1, 0.2, 1)], 1)
STRATA = torch.arange(64) % 2


class Relative(cpfast.Score):
    def __call__(self, pred, truth):
        return (truth - pred).abs() / (1 + pred.abs())

    def bounds(self, pred, radius):
        return pred - radius * (1 + pred.abs()), pred + radius * (1 + pred.abs())


# Each has the module's input, the truth, the arguments by sample, and the options.
CASES = {
    "plain": (PRED, TRUTH, {}, {"mask": MASK}),
    "upper": (PRED, TRUTH, {"scale": STD, "strata": STRATA}, {"tails": "upper"}),
    "limits": (PRED, TRUTH.clamp(0, 2), {}, {"limits": (0, 2), "tails": "split"}),
    "period": (MEMBERS * 40 % 360, TRUTH * 30 % 360, {}, {"period": 360}),
    "members": (MEMBERS, TRUTH, {}, {}),
    "log members": (MEMBERS.exp(), TRUTH.exp(), {}, {"score": "log"}),
    "own score": (MEMBERS, TRUTH, {}, {"score": Relative()}),
    "quantiles": (MEMBERS[:, ::2], TRUTH, {}, {"fit_scale": "linear"}),
    "lead": (PRED, TRUTH, {}, {"fit_scale": "lead"}),
    "profile": (PRED, TRUTH, {}, {"fit_scale": "profile"}),
    "std": (PRED, TRUTH, {"scale": STD}, {"fit_scale": "std", "mask": MASK}),
    "linear": (MEMBERS.exp(), TRUTH.exp(), {}, {"fit_scale": "linear", "score": "log"}),
    "learned": (PRED, TRUTH, {"scale": STD}, {"fit_scale": "learned", "mask": MASK}),
    "corrected": (PRED, TRUTH + 3 * PRED, {"scale": STD, "history": SPREAD[:, :2]}, {"mask": MASK}),
}


def as_prediction(pred):
    if pred.ndim == PRED.ndim:
        return pred
    return cpfast.Members(pred) if pred.shape[1] == 3 else cpfast.Quantiles(*pred.unbind(1))


def rows(arrays, chosen):
    return {name: values[chosen] for name, values in arrays.items()}


@cache
def band_of(name):
    pred, truth, given, options = CASES[name]
    if name == "corrected":
        fitted = cpfast.fit_scale(
            pred[:24], truth[:24], name, iterations=40, periodic=3, **rows(given, slice(24)),
            **options,
        )  # fmt: skip
        assert fitted.method == name
        options = options | {"fit_scale": fitted}
    rest = slice(24, None)
    return cpfast.calibrate(
        as_prediction(pred[rest]), truth[rest], 0.2, **rows(given, rest), **options
    )


def assert_close(found, expected, name):
    for side, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(side, wanted, 1e-4, 1e-3 if name == "period" else 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_bounds_of_interval(name):
    band, (pred, _, given, _) = band_of(name), CASES[name]
    pred = pred[:5].clone()
    pred[0, ..., 2, 3] = torch.nan
    for chosen in (slice(5), slice(1, 2)):
        own = rows(given, chosen)
        expected = band.interval(as_prediction(pred[chosen]), **own)
        assert_close(band.as_module()(pred[chosen], **own), expected, name)


@pytest.mark.parametrize("name", ["members", "std", "linear", "learned", "corrected"])
def test_the_widths_gradient_is_that_of_interval(name):
    band, (pred, _, given, _) = band_of(name), CASES[name]
    inputs = {"pred": pred[:2], **rows(given, slice(2))}
    inputs = {key: x.clone().requires_grad_() for key, x in inputs.items()}
    lower, upper = band.as_module()(**inputs)
    (upper - lower)[..., 1:].sum().backward()
    gradients = {k: x.grad if x.grad is not None else 0 * x.detach() for k, x in inputs.items()}
    norm = float(sum(x.square().sum() for x in gradients.values()) ** 0.5)

    def width(step):
        moved = {k: x.detach().double() + step / norm * gradients[k] for k, x in inputs.items()}
        lower, upper = band.interval(as_prediction(moved.pop("pred")), **moved)
        return float((upper - lower)[..., 1:].sum())

    assert norm > 0.01
    assert (width(0.01) - width(-0.01)) / 0.02 == pytest.approx(norm, rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot export the fits")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["upper", "period", "linear", "learned", "corrected"])
def test_its_export_runs_under_onnx_runtime_at_any_batch_size(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    band, (pred, _, given, _) = band_of(name), CASES[name]
    inputs, path = {"pred": pred, **given}, tmp_path / "band.onnx"
    torch.onnx.export(
        band.as_module(), (), path, kwargs=rows(inputs, slice(2)), dynamo=True, verbose=False,
        dynamic_shapes={key: {0: torch.export.Dim.DYNAMIC} for key in inputs},
    )  # fmt: skip
    session = runtime.InferenceSession(path)
    for chosen in (slice(1), slice(7)):
        found = session.run(None, {key: x.numpy() for key, x in rows(inputs, chosen).items()})
        assert_close(found, band.interval(as_prediction(pred[chosen]), **rows(given, chosen)), name)


def test_meshes_of_any_size():
    meshes = [[x.view(-1, 2)[i % 5 :] for i, x in enumerate(each)] for each in (PRED, TRUTH)]
    band = cpfast.calibrate(*meshes, guarantee="joint", over=1)
    expected = [side[0][None] for side in band.interval(meshes[0][3:4])]
    assert_close(band.as_module()(meshes[0][3][None]), expected, "meshes")


def test_a_seasonal_fit_takes_the_time_of_year():
    days = np.datetime64("2001-01-01", "ns") + np.arange(240) * np.timedelta64(5, "D")
    pred, noise = np.random.default_rng(0).normal(size=(2, 240, 1))
    season = days.astype("M8[D]").astype(float) / 365.2425 % 1
    truth = pred + noise / 4 + np.sin(2 * np.pi * season)[:, None]
    arrays = [xr.DataArray(x, {"init": days}, ("init", "station")) for x in (pred, truth)]
    band = cpfast.calibrate(*arrays, 0.2, fit_scale="linear")
    with pytest.raises(ValueError, match="needs season="):
        band.as_module()(torch.tensor(pred))
    found = band.as_module()(torch.tensor(pred), season=torch.tensor(season))
    np.testing.assert_allclose(found[1], band.interval(arrays[0])[1], atol=1e-9)


def test_wrong_inputs_are_refused():
    with pytest.raises(ValueError, match=r"must be \[n, 3, 3, 1, 8, 6\]"):
        band_of("members").as_module()(PRED)
    with pytest.raises(ValueError, match="needs scale="):
        band_of("std").as_module()(PRED)
    with pytest.raises(ValueError, match="no bounds"):
        cpfast.calibrate(PRED, TRUTH, guarantee="l2").as_module()


def test_changing_the_module_leaves_the_band():
    band = band_of("profile")
    before = band.interval(PRED)
    for buffer in band.as_module().buffers():
        buffer.zero_()
    torch.testing.assert_close(band.interval(PRED), before)


def test_absent_and_further_members_are_taken_as_by_the_band():
    draws = torch.randn(40, 8, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    band, members = cpfast.calibrate(cpfast.Members(draws[:, 1:5]), draws[:, 0], 0.2), draws[:, 1:]
    members[0, 0], members[1, 1:], members[2, :, 0] = torch.nan, torch.nan, torch.nan
    members[3, 2, 1] = torch.inf
    expected = band.interval(cpfast.Members(members))
    torch.testing.assert_close(band.as_module()(members), expected, equal_nan=True)
