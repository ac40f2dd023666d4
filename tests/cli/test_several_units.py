"""Commands on files with several variables, or with a single lead."""

import numpy as np
import pytest
import xarray as xr

import cpfast


@pytest.fixture
def files(run):
    days = np.datetime64("2020-01-01", "ns") + np.arange(32).astype("m8[D]")
    values = np.random.default_rng(0).normal(size=(32, 3))
    t = xr.DataArray(280 + values, {"time": days, "x": range(3)}, attrs={"units": "K"}).astype("f4")
    record = xr.Dataset({"t": t, "z": (100 * t).assign_attrs(units="m")})
    record.to_netcdf("record.nc")
    pred = record.isel(time=slice(30)).assign_coords(step=np.timedelta64(1, "D").astype("m8[ns]"))
    pred.to_netcdf("pred.nc")
    return pred, record


def test_a_group_never_spans_units(run, files):
    line = "calibrate pred.nc record.nc --valid-time --guarantee average --out band.h5"
    assert "in 'K', 'm'. Give each its own with --over lead,x" in run(line, code=1)
    assert run(f"{line} --over lead,x")["median_radius"] is None
    pred, record = files
    alone = cpfast.calibrate(*cpfast.pair(pred.t, record.t), guarantee="average")
    assert cpfast.Band.load("band.h5").radius.ravel()[0] == alone.radius.item()
    assert run(f"{line} --score log --overwrite")["median_radius"] < 0.1


def test_a_constant_width_has_no_error_and_a_forgotten_option_is_named(run, files):
    run("calibrate pred.nc:t record.nc:t --valid-time --out band.h5")
    text = run("evaluate band.h5 pred.nc:t record.nc:t --valid-time", as_json=False)
    assert "e-0" not in text
    assert text.splitlines()[-1].count("±") == 1  # The coverage's, as nothing was missed.
    facts = run("online state.h5 pred.nc:t record.nc:t --band band.h5 --samples :1 --out o.nc")
    assert facts["coverage"] == 1
    line = "evaluate band.h5 pred.nc:t record.nc:t --samples 2020-01-01:2020-01-09"
    assert "--valid-time" in run(line, code=1)


def test_a_grib_file_with_a_single_step_has_a_sample_for_each_start(run, public_data):
    path = public_data / "cfgrib/era5-levels-members.grib"
    assert run(f"inspect {path}")["trajectories"]["shape"][:2] == [4, 1]
    opened = xr.load_dataset(path, engine="cfgrib", indexpath="").t
    opened.isel(number=0, drop=True).to_netcdf("record.nc")
    line = f"calibrate {path}:t record.nc --valid-time --members number --alpha 0.5 --out band.h5"
    assert run(line)["samples"] == 4
