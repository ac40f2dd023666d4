"""The split for a fit, the axes that it takes for space, and what it says of itself."""

import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast.fits import network, space


@pytest.fixture(autouse=True)
def small_work(monkeypatch):
    monkeypatch.setattr(network, "_STEPS", 40)
    monkeypatch.setattr(network, "_BATCH", 256)


def widths(band, pred, **extra):
    lower, upper = band.interval(pred, **extra)
    return upper - lower


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["lead", "profile", "std", "learned"]),
    st.sampled_from([(), (7,), (3, 1, 6)]),
    st.sampled_from(["plain", "dry", "shifted", "masked", "quantiles"]),
)
def test_the_order_of_samples_changes_nothing(seed, method, field, kind):
    rng = np.random.default_rng(seed)
    pred, truth, std = rng.lognormal(size=(3, 30, *field))
    mask = rng.random(pred.shape) < (0.8 if kind == "masked" else 2)
    if kind == "dry":
        truth[:18] = pred[:12] = 0
    if kind == "shifted" and field:  # The same values in other places.
        pred, truth, std = (
            np.stack([np.roll(each[i // 6], i, -1) for i in range(30)])
            for each in (pred, truth, std)
        )

    def arguments(rows):
        one = pred[rows]
        extra = {"scale": std[rows]} if method == "std" else {}
        return cpfast.Quantiles(one, 2 * one) if kind == "quantiles" else one, extra

    found = []
    for rows in (np.arange(30), rng.permutation(30)):
        (given, extra), (new, new_extra) = arguments(rows), arguments(np.arange(30))
        band = cpfast.calibrate(
            given, truth[rows], 0.3, guarantee="joint", mask=mask[rows], gaps="observed",
            fit_scale=method, **extra,
        )  # fmt: skip
        fitted = cpfast.fit_scale(given, truth[rows], method, mask=mask[rows], **extra)
        found.append([*band.interval(new, **new_extra), fitted(new, **new_extra)])
    np.testing.assert_array_equal(*found)


def sorted_by_difficulty(rng, n):
    return rng.normal(size=(n, 2, 1, 4)) * rng.lognormal(size=(n, 1, 1, 1))


def dry_days(rng, n):
    return rng.exponential(size=(n, 2, 1, 4)) * (rng.random((n, 1, 1, 1)) > 0.6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", [sorted_by_difficulty, dry_days])
def test_the_guarantee_holds_on_sorted_samples(draw):
    """Of 28 samples, 19 set the radius, so the coverage is 18/20 exactly."""
    rng, found = np.random.default_rng(0), []
    new = draw(rng, 4000)
    for _ in range(600):
        truth = draw(rng, 28)
        truth = truth[np.abs(truth).max((1, 2, 3)).argsort()]
        band = cpfast.calibrate(0 * truth, truth, 0.1, guarantee="joint", fit_scale="lead")
        found.append(band.evaluate(0 * new, new).coverage)
    assert np.mean(found) == pytest.approx(0.9, abs=0.012)


def test_transposing_the_field_keeps_the_split():
    pred, truth = np.random.default_rng(0).normal(size=(2, 40, 3, 5, 6))
    radii = [
        cpfast.calibrate(p, t, 0.1, guarantee="joint", fit_scale="lead").radius
        for p, t in ((pred, truth), (pred.swapaxes(2, 3), truth.swapaxes(2, 3)))
    ]
    np.testing.assert_allclose(*radii)


@pytest.mark.filterwarnings("error")
def test_dry_days_beside_a_climatology_are_no_copies():
    rng = np.random.default_rng(0)
    truth = dry_days(rng, 60)
    truth[..., 0] = np.nan
    climatology = np.broadcast_to(rng.random(truth.shape[1:]), truth.shape)
    band = cpfast.calibrate(climatology, truth, 0.1, guarantee="joint", fit_scale="profile")
    assert band.samples == 40


def test_the_fitting_samples_are_refused_in_any_order():
    truth = np.random.default_rng(0).normal(size=30)
    fitted = cpfast.fit_scale(0 * truth, truth, "lead")
    with pytest.raises(ValueError, match="fitted on 30"):
        cpfast.calibrate(0 * truth, np.sort(truth), 0.1, fit_scale=fitted)


@pytest.mark.filterwarnings("ignore:.*found nothing")
@pytest.mark.parametrize("method", ["lead", "profile", "std", "learned"])
@pytest.mark.parametrize("rest", [(), (16,), (2,), (1, 16), (4, 4), (1, 4, 4, 4)])
def test_widths_follow_the_lead(method, rest):
    growth = np.arange(1, 21)
    truth = np.random.default_rng(0).normal(size=(150, 20, *rest))
    truth *= growth.reshape(-1, *[1] * len(rest))
    extra = {"scale": 1.0} if method == "std" else {}
    band = cpfast.calibrate(0 * truth, truth, 0.1, guarantee="joint", fit_scale=method, **extra)
    by_lead = widths(band, 0 * truth[:1], **extra).reshape(20, -1).mean(1) / growth
    assert by_lead.max() < 2 * by_lead.min()


@pytest.mark.parametrize(
    ("dims", "options", "axes"),
    [
        (None, {"method": "lead"}, (2,)),
        (None, {"method": "profile"}, (1, 2)),
        (None, {"method": "lead", "space": (1, 2)}, (1, 2)),
        (None, {"method": "lead", "periodic": 1}, (1, 2)),
        (("sample", "lead", "x"), {"method": "profile"}, (2,)),
        (("sample", "x", "lead_time"), {"method": "lead"}, (1,)),
        (("sample", "lat", "lon"), {"method": "lead"}, (1, 2)),
    ],
)
def test_which_axes_are_space(dims, options, axes):
    truth = np.random.default_rng(0).normal(size=(20, 8, 8))
    truth = truth if dims is None else xr.DataArray(truth, dims=dims)
    assert f"space axes {axes}" in repr(cpfast.fit_scale(0 * truth, truth, **options))


@pytest.mark.parametrize("method", ["std", "learned"])
def test_a_fit_that_found_nothing_says_so(method, tmp_path):
    rng = np.random.default_rng(0)
    pred, std = rng.normal(size=(90, 2, 1, 64)), rng.lognormal(0, 2, (90, 2, 1, 64))
    truth = pred + rng.choice([-1, 1], pred.shape)
    with pytest.warns(UserWarning, match="found nothing in 30 samples") as caught:
        band = cpfast.calibrate(pred, truth, 0.1, scale=std, fit_scale=method)
    assert caught[0].filename == __file__
    band.save(tmp_path / "band.h5")
    assert f"{method} scale, which found nothing" in repr(cpfast.Band.load(tmp_path / "band.h5"))
    assert "found nothing" in repr(band.fitted_scale)
    with warnings.catch_warnings(action="error"):
        useful = cpfast.fit_scale(pred, pred + std * (truth - pred), method, scale=std)
    assert "nothing" not in repr(useful)


@pytest.mark.parametrize("samples", [1, 3, 20])
def test_a_learned_scale_on_few_burgers_samples_learns_or_says_so(public_data, samples):
    data = torch.load(public_data / "neuraloperator" / "burgers_test_16.pt")["y"][:samples]
    pred, truth = data[:, :1, None].expand(-1, 16, -1, -1), data[:, 1:, None]
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted = cpfast.fit_scale(pred, truth, periodic=True)
    scales = fitted(torch.cat([pred, 2 * pred]))
    assert (len(caught) == 1) == ("nothing" in repr(fitted)) == bool((scales == scales[0]).all())
    assert samples < 20 or not caught


@pytest.mark.parametrize("method", ["std", "learned"])
def test_a_large_sample_is_scaled_a_few_leads_at_a_time(monkeypatch, method):
    rng = np.random.default_rng(0)
    pred, std = rng.lognormal(size=(2, 20, 7, 2, 16))
    truth = pred + std * rng.normal(size=pred.shape)
    whole = cpfast.fit_scale(pred, truth, method, scale=std)
    expected = whole(pred, scale=std)
    monkeypatch.setattr(space, "_CPU_BATCH_CELLS", 32)
    np.testing.assert_allclose(whole(pred, scale=std), expected, rtol=1e-5)
    parts = cpfast.fit_scale(pred, truth, method, scale=std)
    for name in ("level", "typical"):
        torch.testing.assert_close(parts._parameters[name], whole._parameters[name])
    assert np.corrcoef(np.log(parts(pred, scale=std).ravel()), np.log(expected.ravel()))[0, 1] > 0.8
