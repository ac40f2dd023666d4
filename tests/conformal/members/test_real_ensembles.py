"""Members that are absent, and more members in use than in calibration."""

import numpy as np
import pytest
import xarray as xr

import cpfast
from cpfast import Members


def ensemble(n=60, members=10, seed=0):
    rng = np.random.default_rng(seed)
    draws = 5 + rng.normal(size=(n, 1, 4)) + rng.normal(size=(n, members + 1, 4))
    return draws[:, 1:], draws[:, 0]


@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_a_member_that_ends_early_is_passed_over(max_memory):
    members, truth = ensemble()
    members[:, 3, 2:], members[::3, 5:8] = np.nan, np.nan
    band = cpfast.calibrate(Members(members), truth, 0.1, max_memory=max_memory)
    mean, std = np.nanmean(members, 1), np.nanstd(members, 1, ddof=1)
    radius = np.sort(abs(truth - mean) / std, 0)[54]
    np.testing.assert_allclose(band.radius, radius)
    np.testing.assert_allclose(band.interval(Members(members))[1], mean + radius * std)


@pytest.mark.parametrize("options", [{}, {"score": "log"}, {"period": 360}], ids=str)
def test_an_infinite_member_or_none_at_all_is_a_failure(options):
    members, truth = ensemble()
    members, truth = members + 9, truth + 9
    band = cpfast.calibrate(Members(members), truth, 0.1, **options)
    members[0, :2, 0] = np.nan, np.inf
    members[1, :, 1], members[2, 1:, 2], members[3, 0, 3] = np.nan, np.nan, np.nan
    assert np.argwhere(np.isnan(band.interval(Members(members))[0])).tolist() == [[0, 0], [1, 1]]
    assert band.evaluate(Members(members), truth).failed == 2


def test_the_guarantee_holds_exactly_however_many_members_are_absent():
    members, truth = ensemble(20, 4)
    members[:, 2:][np.random.default_rng(1).random((20, 2, 4)) < 0.5] = np.nan
    held = 0
    for i in range(20):
        others = np.arange(20) != i
        band = cpfast.calibrate(Members(members[others]), truth[others], 0.2)
        held += band.contains(Members(members[[i]]), truth[[i]])
    assert (held == 16).all()


@pytest.mark.parametrize("named", [False, True])
def test_of_more_members_the_first_are_used(named, tmp_path):
    members, truth = ensemble(members=52)
    if named:
        members = xr.DataArray(members, dims=("init", "number", "x"))
        truth = xr.DataArray(truth, dims=("init", "x"))
    cpfast.calibrate(Members(members[:, :11]), truth, 0.1).save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    expected = band.interval(Members(members[:, :11]))
    np.testing.assert_array_equal(band.interval(Members(members)), expected)
    assert band.evaluate(Members(members), truth, max_memory="1MB").coverage == 55 / 60
    with pytest.raises(ValueError, match="at least as many members"):
        band.interval(Members(members[:, :10]))


def test_metrics_come_from_the_members_that_exist():
    members, truth = ensemble(30, 5)
    members[:, 1:][np.random.default_rng(1).random((30, 4, 4)) < 0.6] = np.nan
    found = cpfast.ensemble_metrics(Members(members), truth)
    crps, variances, histogram = [], [], np.zeros(6)
    for x, y in zip(members.transpose(0, 2, 1).reshape(-1, 5), truth.ravel(), strict=True):
        x = x[~np.isnan(x)]
        crps.append(abs(x - y).mean() - abs(x[:, None] - x).mean() / 2)
        variances += [x.var(ddof=1)] if len(x) > 1 else []
        histogram += np.repeat(np.arange(len(x) + 1) == (x < y).sum(), 6).reshape(6, -1).sum(1) / 6
    assert len(variances) < found.count == 120
    assert found.absent == np.isnan(members).sum()
    assert [found.crps, found.spread**2] == pytest.approx([np.mean(crps), np.mean(variances)])
    assert found.rank_histogram == pytest.approx(histogram / 120)
    members[0, 0, 0] = np.inf
    with pytest.raises(ValueError, match="a member is infinite"):
        cpfast.ensemble_metrics(Members(members), truth)


def test_a_lagged_ensemble_from_grib(public_data):
    pytest.importorskip("cfgrib")
    path = public_data / "cfgrib" / "forecast_monthly_ukmo.grib"
    forecast = xr.load_dataset(path, engine="cfgrib", indexpath="", decode_timedelta=True).t2m
    values = forecast.transpose("time", "number", "step", ...).values
    first = (~np.isnan(values)).argmax(1)[:, None]  # One member that exists stands for the truth.
    truth = np.take_along_axis(values, first, 1)[:, 0]
    np.put_along_axis(values, first, np.nan, 1)
    left = ~np.isnan(values).all(1)
    found = cpfast.ensemble_metrics(Members(values), truth, mask=left)
    assert found.absent == (np.isnan(values).sum(1) * left).sum() > 0
    band = cpfast.calibrate(Members(values), truth, 0.5, guarantee="average", gaps="observed")
    assert np.isfinite(band.interval(Members(values))[0][left]).all()
