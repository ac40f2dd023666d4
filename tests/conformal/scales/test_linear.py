"""The linear fit, against least squares, a direct search of its likelihood and known truths."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import optimize, stats

import cpfast
from cpfast.fits.linear import shift_and_scale

pytestmark = pytest.mark.filterwarnings("error")


def world(n, field=(2, 1, 8), seed=0):
    """Predictions that are cold and damped, their truths, and a std that tells of the error."""
    rng = np.random.default_rng(seed)
    pred, noise = rng.normal(size=(2, n, *field))
    std = rng.uniform(0.2, 2, pred.shape)
    return pred, 3 + 1.5 * pred + np.hypot(0.3, std) * noise, std


def dated(values, days):
    return xr.DataArray(values, {"time": pd.Timestamp("2001-01-01") + pd.to_timedelta(days, "D")})


def test_without_a_std_it_is_least_squares():
    pred, truth, _ = world(500, ())
    fitted = cpfast.fit_scale(pred, truth, "linear")
    line = np.polyval(np.polyfit(pred, truth, 1), pred)
    np.testing.assert_allclose(fitted.corrected(pred), line, atol=0.01)
    np.testing.assert_allclose(fitted(pred), (truth - line).std(), rtol=0.01)


@pytest.mark.parametrize("limits", [(None, None), (3, None), (None, 4), (2, 5)])
def test_it_finds_the_largest_censored_likelihood(limits):
    pred, latent, std = world(1000, ())
    low, high = limits[0] or -np.inf, limits[1] or np.inf
    truth = latent.clip(low, high)

    def loss(centre, scale):
        z = (truth - centre) / scale
        inside = stats.norm.logpdf(z) - np.log(scale)
        at_limits = [truth == low, truth == high], [stats.norm.logcdf(z), stats.norm.logsf(z)]
        return -np.select(*at_limits, inside).mean()

    best = optimize.minimize(
        lambda x: loss(x[0] + x[1] * pred + x[2] * std, np.hypot(x[3], x[4] * std)), [3, 1, 0, 1, 1]
    )
    fitted = cpfast.fit_scale(pred, truth, "linear", scale=std, limits=limits)
    found = loss(fitted.corrected(pred, scale=std), fitted(pred, scale=std))
    assert found == pytest.approx(best.fun, abs=0.002)


@pytest.mark.parametrize(("differences", "most"), [(0, 0.1), (5, 0.4)])
def test_cells_pool_their_samples_as_far_as_they_agree(differences, most):
    """Least squares in each cell would miss by 0.45."""
    rng = np.random.default_rng(0)
    pred, noise = rng.normal(size=(2, 112, 400))
    centre = 2 + differences * rng.normal(size=400) + 0.5 * pred
    fitted = cpfast.fit_scale(pred[:12], (centre + noise)[:12], "linear")
    assert np.sqrt(np.mean((fitted.corrected(pred) - centre)[12:] ** 2)) < most
    assert fitted(pred).mean() == pytest.approx(1, abs=0.1)


def test_it_follows_the_season_and_then_needs_dates(tmp_path):
    days = np.arange(0, 4500, 3)
    pred, noise = np.random.default_rng(0).normal(size=(2, len(days)))
    wave = np.cos(2 * np.pi * (days - 30) / 365.25)
    pred, truth = dated(pred, days), dated(pred + 4 * wave + np.exp(wave / 2) * noise, days)
    fitted = cpfast.fit_scale(pred[:1000], truth[:1000], "linear")
    np.testing.assert_allclose(fitted.corrected(pred) - pred, 4 * wave, atol=0.25)
    np.testing.assert_allclose(fitted(pred), np.exp(wave / 2), rtol=0.15)
    band = cpfast.calibrate(pred[1000:], truth[1000:], 0.1, fit_scale=fitted)
    band.save(tmp_path / "band.h5")
    loaded = cpfast.Band.load(tmp_path / "band.h5")
    assert "follows the season" in repr(loaded)
    assert loaded.interval(pred[7])[1] == band.interval(pred)[1][7]
    for undated in (pred.values, pred.drop_vars("time")):
        with pytest.raises(ValueError, match="follows the season, but pred has no dates"):
            loaded.interval(undated)


@pytest.mark.parametrize("days", [np.arange(200), np.arange(200) * 365.25])
def test_dates_that_leave_out_much_of_the_year_give_no_season(days):
    pred, truth, _ = world(200, ())
    fitted = cpfast.fit_scale(dated(pred, days), dated(truth, days), "linear")
    np.testing.assert_allclose(fitted(pred), cpfast.fit_scale(pred, truth, "linear")(pred))


@pytest.mark.parametrize("guarantee", ["cell", "joint"])
def test_leaving_one_out_covers_exactly_the_rank(guarantee):
    pred, truth, std = world(45)
    fitted, held = cpfast.fit_scale(pred[15:], truth[15:], "linear", scale=std[15:]), 0
    for i in range(15):
        rest, one = np.delete(np.arange(15), i), [i]
        band = cpfast.calibrate(
            pred[rest], truth[rest], 0.2, guarantee=guarantee, scale=std[rest], fit_scale=fitted
        )
        held = held + band.contains(pred[one], truth[one], scale=std[one])
    assert np.all(held == 12)


def test_parts_files_and_batches_give_the_same_bounds(tmp_path):
    pred, truth, std = world(60)
    band = cpfast.calibrate(pred, truth, 0.1, scale=std, fit_scale="linear")
    bounds = np.array(band.interval(pred, scale=std))
    band[1, :, 2:5].save(tmp_path / "part.h5")
    part = cpfast.Band.load(tmp_path / "part.h5").interval(
        pred[:, 1, :, 2:5], scale=std[:, 1, :, 2:5]
    )
    np.testing.assert_array_equal(part, bounds[:, :, 1, :, 2:5])
    np.testing.assert_array_equal(band.interval(pred[3], scale=std[3]), bounds[:, 3])
    finer = band.regrid((2, 1, 16)).interval(pred.repeat(2, -1), scale=std.repeat(2, -1))
    assert np.mean(finer[1] - finer[0]) == pytest.approx(np.mean(bounds[1] - bounds[0]), rel=0.05)


@pytest.mark.parametrize(("factor", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e4)])
def test_units_do_not_matter(factor, offset):
    pred, truth, std = (x.astype(np.float32) for x in world(40))
    first = cpfast.fit_scale(pred, truth, "linear", scale=std)
    moved, extra = pred * factor + offset, {"scale": std * factor}
    second = cpfast.fit_scale(moved, truth * factor + offset, "linear", **extra)
    np.testing.assert_allclose(second(moved, **extra) / factor, first(pred, scale=std), rtol=0.01)
    centre = (second.corrected(moved, **extra) - offset) / factor
    np.testing.assert_allclose(centre, first.corrected(pred, scale=std), atol=0.01)


def test_land_gaps_exact_cells_and_failed_forecasts_leave_the_others_alone():
    pred, truth, std = world(200)
    centre, sea = 3 + 1.5 * pred, np.arange(8) > 0
    truth[::7, 1], truth[..., 1], truth[..., 2] = np.nan, np.nan, pred[..., 2]
    pred[5], pred[6], std[7], std[..., 3] = np.inf, 1e20, np.nan, 0
    found = []
    for land in (np.nan, 9.97e36):
        on_land = [np.where(sea, each, land) for each in (pred, truth, std)]
        fitted = cpfast.fit_scale(*on_land[:2], "linear", scale=on_land[2], mask=sea)
        found.append([fitted.corrected(pred, scale=std)[8:], fitted(pred, scale=std)[8:]])
    np.testing.assert_array_equal(*found)
    assert np.isfinite(found).all()
    assert (found[0][1] > 0).all()
    assert np.abs(found[0][0] - centre[8:])[..., 3:].mean() < 0.2


def test_cells_that_are_always_dry_stay_dry():
    pred, latent, std = world(80)
    pred, truth = pred.clip(0), (latent - 4).clip(0)
    pred[..., 0] = truth[..., :2] = std[..., 0] = 0
    fitted = cpfast.fit_scale(pred, truth, "linear", scale=std, limits=(0, None))
    assert np.isfinite(fitted(pred, scale=std)).all()
    assert (fitted.corrected(pred, scale=std)[..., :2] < 0).mean() > 0.95


def test_with_the_log_score_it_corrects_by_a_factor():
    pred, truth, _ = world(40)
    plain = cpfast.fit_scale(pred, truth, "linear")
    fitted = cpfast.fit_scale(np.exp(pred), np.exp(truth), "linear", score="log")
    np.testing.assert_allclose(np.log(fitted.corrected(np.exp(pred))), plain.corrected(pred), 1e-4)
    np.testing.assert_allclose(fitted(np.exp(pred)), plain(pred), rtol=1e-4)


def test_gradients_flow_through_it():
    pred, truth, std = map(torch.tensor, world(40, (3,)))
    fitted = cpfast.fit_scale(pred, truth, "linear", scale=std)._parameters
    inputs = pred[:2].requires_grad_(), std[:2].requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: shift_and_scale(fitted, *x, None, None), inputs)


@pytest.mark.parametrize(
    ("limits", "message"),
    [(0, "must be .low, high."), ((1, 0), "below the second"), ((0, None), "outside the limits")],
)
def test_bad_limits(limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cpfast.fit_scale(*world(30)[:2], "linear", limits=limits)
