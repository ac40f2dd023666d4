"""Files that line up differently give the same band, or a message."""

import h5py
import numpy as np
import pytest

from cpfast import Band, calibrate

VALUES = np.random.default_rng(0).normal(size=(2, 20, 2, 4, 4))
SEA = np.triu(np.ones((4, 4), bool))


def radius():
    return Band.load("band.h5").radius[:, 0]


@pytest.fixture
def truth(run):
    xarray = pytest.importorskip("xarray")
    days = np.arange("2020-01-01", "2020-01-21", dtype="M8[D]").astype("M8[ns]")
    grid = {"init": days, "lead": [1, 2], "lat": np.arange(4.0), "lon": np.arange(4.0)}
    pred, truth = (xarray.DataArray(each, grid, tuple(grid), "t") for each in VALUES)
    pred.to_netcdf("pred.nc")
    truth.to_netcdf("truth.nc")
    return truth


def test_latitude_is_lat_and_dates_may_have_other_units(run, truth):
    renamed = truth.rename(lat="latitude", lon="longitude").T
    renamed.to_netcdf("other.nc", encoding={"init": {"units": "hours since 1900-01-01"}})
    renamed[:, :, 0, 0].copy(data=SEA.T.astype("i1")).to_netcdf("mask.nc")
    run("calibrate pred.nc other.nc --mask mask.nc --out band.h5")
    assert not run.stderr
    np.testing.assert_array_equal(radius(), calibrate(*VALUES, mask=SEA).radius)


@pytest.mark.parametrize("axis", ["init", "lead", "latitude"])
def test_a_truth_in_another_order_is_realigned(run, truth, axis):
    truth.rename(lat="latitude").isel({axis: slice(None, None, -1)}).to_netcdf("other.nc")
    run("calibrate pred.nc other.nc --out band.h5")
    assert not run.stderr
    np.testing.assert_array_equal(radius(), calibrate(*VALUES).radius)


@pytest.mark.parametrize("option", ["mask", "weights"])
def test_a_mask_or_weights_may_be_upside_down_but_not_shifted(run, truth, option):
    cells = truth[0, 0].copy(data=SEA.astype("i1"))[::-1]
    cells.to_netcdf("cells.nc")
    cells.assign_coords(lat=cells.lat + 0.5).to_netcdf("shifted.nc")
    line = f"calibrate pred.nc truth.nc --guarantee average --out band.h5 --{option}"
    assert "'lat' differ" in run(line, "shifted.nc", code=1)
    run(line, "cells.nc")
    expected = calibrate(*VALUES, guarantee="average", **{option: SEA.astype("i1")})
    np.testing.assert_array_equal(radius(), expected.radius)


def test_other_dates_are_refused_unless_the_user_pairs_them(run, truth):
    truth.assign_coords(init=truth.init + np.timedelta64(1, "D")).to_netcdf("later.nc")
    line = "calibrate pred.nc later.nc --out band.h5 --overwrite"
    assert "labels of 'init' differ" in run(line, code=1)
    run(f"{line} --samples 1: --truth-samples :-1")
    assert not run.stderr


def test_times_that_are_no_dates_are_compared_as_numbers(run, truth):
    years = truth.assign_coords(init=("init", np.arange(20), {"units": "years since 1950"}))
    years.to_netcdf("years.nc")
    years[::-1].to_netcdf("reversed.nc")
    run("calibrate years.nc reversed.nc --out band.h5")
    assert not radius().any()


def test_an_unnamed_mask_has_the_forecasts_stored_order(run):
    np.savez("runs.npz", pred=VALUES[0], truth=VALUES[1], sea=SEA)
    files = "runs.npz:pred runs.npz:truth --mask runs.npz:sea"
    run(f"calibrate {files} --axes sample,time,y,x --out band.h5")
    np.testing.assert_array_equal(radius(), calibrate(*VALUES, mask=SEA).radius.swapaxes(1, 2))


def test_float32_forecasts_keep_a_float64_band_s_bounds(run):
    pred = VALUES[0].astype(np.float32)
    truth = pred.astype(np.float64) + 0.1
    np.savez("runs.npz", pred=pred, truth=truth)
    run("calibrate runs.npz:pred runs.npz:truth --axes sample,time,x,y --out band.h5")
    run("predict band.h5 runs.npz:pred --axes sample,time,x,y --out new.h5")
    with h5py.File("new.h5") as file:
        assert (truth <= file["upper"][:, :, 0]).all()


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        (lambda data: data.transpose(..., "lon", "lat"), lambda bound: bound.swapaxes(3, 4)),
        (lambda data: data.sortby("lat", ascending=False), lambda bound: bound[:, :, :, ::-1]),
        (lambda data: data[["v", "u"]], lambda bound: bound[:, :, ::-1]),
    ],
)
def test_a_band_follows_forecasts_whose_cells_are_in_another_order(run, truth, change, seen):
    data = truth.to_dataset(name="u").assign(v=2 * truth)
    data.to_netcdf("first.nc")
    (0 * data).to_netcdf("zero.nc")
    change(data).to_netcdf("other.nc")
    run("calibrate first.nc zero.nc --alpha 0.3 --out band.h5")
    run("predict band.h5 first.nc --out same.h5")
    run("predict band.h5 other.nc --out new.h5")
    with h5py.File("same.h5") as same, h5py.File("new.h5") as new:
        np.testing.assert_array_equal(new["upper"], seen(same["upper"][...]))
    assert run("evaluate band.h5 other.nc zero.nc")["coverage"] == 0.75
