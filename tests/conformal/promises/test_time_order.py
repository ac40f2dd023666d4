"""Dated samples that depend on their neighbours, and a constant offset."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.special import erf

import cpfast
from calibration_ways import every_way

DAYS = pd.date_range("2020-01-01", periods=100)


def errors(rho, *field, seed=0):
    """AR(1) with a variance of 1."""
    noise = np.random.default_rng(seed).normal(size=(300, *field))
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=0)[-100:]


def dated(values, dates=DAYS, dim="init"):
    return xr.DataArray(values, {dim: dates}, (dim, *"xy"[: values.ndim - 1]))


@pytest.mark.parametrize("rho", [0, 0.5, 0.8, 0.9])
@pytest.mark.parametrize(
    ("cells", "runs"), [(2000, 2), pytest.param(1, 250, marks=pytest.mark.slow)]
)
def test_a_95_percent_band_covers_about_that(rho, cells, runs):
    sets = errors(rho, runs, cells).swapaxes(0, 1)
    radii = np.array([cpfast.calibrate(0 * x, x).radius for x in map(dated, sets)])
    assert 0.945 <= erf(radii / np.sqrt(2)).mean() <= 0.975
    assert 1 <= radii.mean() / np.sort(abs(sets), 1)[:, 95].mean() <= 1.25


def test_independent_dated_samples_keep_the_plain_band():
    for seed in range(20):
        truth = dated(errors(0, 8, seed=seed))
        band = cpfast.calibrate(0 * truth, truth)
        np.testing.assert_array_equal(band.radius, np.sort(abs(truth.values), 0)[95])
        assert "at least 95%" in repr(band)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tails": "split"},
        {"guarantee": "joint", "over": "x"},
        {"guarantee": "l2"},
        {"guarantee": "average", "over": "y"},
        {"strata": np.arange(100) % 2},
    ],
    ids=["cell", "split", "joint", "l2", "average", "strata"],
)
def test_every_way_and_order_gives_the_same_raised_rank(options, tmp_path):
    truth = dated(errors(0.9, 4, 30))
    truth[:10, 1, 2] = np.nan
    undated = truth.drop_vars("init")
    plain = cpfast.calibrate(0 * undated, undated, 0.2, **options)
    first, *others = every_way(0 * truth, truth, 0.2, tmp_path, kilobytes=16, **options)
    assert "about 80%" in repr(first)
    assert "at least" not in repr(first)
    assert "independent ones" in repr(first)
    radius, *radii, usual = (
        np.array((x.strata or {0: x})[0].radius_above) for x in (first, *others, plain)
    )
    assert (radius >= usual).all()
    assert first.guarantee == "average" or radius.sum() > usual.sum()
    for band, own in zip(others, radii, strict=True):
        np.testing.assert_array_equal(own, radius)
        assert repr(band) == repr(first)


@pytest.mark.parametrize(
    ("dim", "dates"),
    [
        ("init", DAYS.tz_localize("CET")),
        ("init", xr.date_range("2000-01-01", periods=100, calendar="360_day", use_cftime=True)),
        ("init", ("init", np.arange(100), {"units": "days since 2000-01-01"})),
        ("time", 0.1 * np.arange(100)),
        ("day", DAYS),
    ],
    ids=["zone", "calendar", "undecoded", "simulation", "any name"],
)
def test_any_kind_of_time_orders_the_samples(dim, dates):
    values = errors(0.9, 8)
    truth = dated(values, dates, dim)[np.random.default_rng(0).permutation(100)]
    wanted = cpfast.calibrate(0 * dated(values), dated(values), 0.2).radius
    np.testing.assert_array_equal(cpfast.calibrate(0 * truth, truth, 0.2).radius, wanted)
    assert (wanted > np.sort(abs(values), 0)[80]).all()


def test_dates_that_come_twice_still_depend_on_their_neighbours():
    truth = dated(errors(0.9, 8))
    both = xr.concat([truth, truth], "init")
    once, twice = (cpfast.calibrate(0 * x, x, 0.2) for x in (truth, both))
    np.testing.assert_array_equal(twice.radius, once.radius)
    assert "about 80%" in repr(twice)


def test_a_confidence_is_refused_until_there_are_blocks():
    truth = dated(errors(0.7, 40))
    with pytest.raises(ValueError, match=r"confidence needs independent samples.*clusters="):
        cpfast.calibrate(0 * truth, truth, 0.3, confidence=0.8)
    band = cpfast.calibrate(0 * truth, truth, 0.3, confidence=0.8, clusters=np.arange(100) // 10)
    assert (erf(band.radius / np.sqrt(2)) >= 0.7).mean() >= 0.8


def test_shifted_and_joined_bands_are_raised_too():
    truth = dated(errors(0.9, 8))
    wanted = cpfast.calibrate(0 * truth, truth, 0.2)
    shifted = cpfast.calibrate_shifted(0 * truth, truth, 0.2, ratio=np.ones(100)).at(1)
    np.testing.assert_array_equal(shifted.radius, wanted.radius)
    fields = xr.Dataset({"u": truth, "v": 2 * truth})
    bands = cpfast.calibrate(0 * fields, fields, 0.2, guarantee="joint", together=True)
    assert "at once, with probability about 80%" in repr(bands)


def test_a_band_says_that_its_width_is_an_offset(tmp_path):
    anomalies = dated(errors(0, 8))
    with pytest.warns(UserWarning, match="constant offset.*climatology"):
        bands = [*every_way(0 * anomalies, anomalies + 25, 0.1, tmp_path)]
    assert all("constant offset" in repr(band) for band in bands)
    for shift, tails in ((2, "symmetric"), (25, "split")):
        assert "offset" not in repr(cpfast.calibrate(0 * anomalies, anomalies + shift, tails=tails))
