"""An output is zarr or netCDF as its name says, and holds each variable with its units."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import open_trajectories
from cpfast.conformal.bands.thresholds import GridThresholds

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("zarr")

FORMATS = pytest.mark.parametrize(("out", "engine"), [("x.zarr", "zarr"), ("x.nc", "netcdf4")])


@pytest.fixture
def weather(run):
    coords = {
        "init": xr.date_range("2020-02-27", periods=40, calendar="noleap", use_cftime=True),
        "lead": np.array([6, 12], "m8[h]").astype("m8[ns]"),
        "level": ("level", [850, 500], {"units": "hPa"}),
        "station": [f"Tromsø {i}" for i in range(300)],
    }
    z = xr.DataArray(np.random.default_rng(0).normal(size=(40, 2, 2, 300)), coords)
    pred = xr.Dataset({"z": z.assign_attrs(units="m2 s-2"), "t2m": z.isel(level=0, drop=True)})
    pred.t2m.attrs["units"] = "K"
    pred = pred.assign_coords(height=("station", np.arange(300.0)))
    errors = xr.Dataset({"z": 100 * (z.level / 50), "t2m": 1})
    pred.to_netcdf("pred.nc")
    (pred + errors).to_netcdf("truth.nc")
    run("calibrate pred.nc truth.nc --out band.h5")
    return pred, errors


@FORMATS
def test_each_variable_keeps_its_dimensions_and_its_units(run, weather, out, engine):
    pred, errors = weather
    run(f"predict band.h5 pred.nc --memory 600KiB --out {out}")
    found = xr.load_dataset(out, engine=engine)
    assert {*found} == {"z_lower", "z_upper", "t2m_lower", "t2m_upper"}
    for name in pred:
        xr.testing.assert_allclose(found[f"{name}_lower"], pred[name] - errors[name])
        xr.testing.assert_allclose(found[f"{name}_upper"], pred[name] + errors[name])
        assert found[f"{name}_upper"].units == pred[name].units
    assert (found.level.units, found.alpha) == ("hPa", 0.05)
    with open_trajectories(out, variables="z_upper") as data:
        assert_array_equal(data[:], found.z_upper)


def test_hdf5_has_the_units_of_each_channel(run, weather):
    run("predict band.h5 pred.nc --out x.h5")
    with h5py.File("x.h5") as file:
        assert file.attrs["format"] == "cpfast.intervals"
        assert [*file["channel_units"].asstr()] == ["m2 s-2", "m2 s-2", "K"]
    Path("x.h5").rename("x.zarr")  # Any name may hold such a file.
    with open_trajectories("x.zarr", variables="upper") as data:
        assert data.shape == (40, 2, 3, 300)
    run("predict band.h5 pred.nc --out x.zarr --overwrite")
    assert "z_lower" in xr.load_dataset("x.zarr", engine="zarr")


@FORMATS
def test_one_forecast_of_a_plain_array(run, out, engine):
    values = np.arange(120.0).reshape(20, 2, 3)
    for name, array in {"pred": values, "truth": values + 1, "new": values[0]}.items():
        np.save(name, array)
    run("calibrate pred.npy truth.npy --axes sample,time,x --out band.h5")
    run(f"predict band.h5 new.npy --axes time,x --out {out}")
    upper = xr.load_dataset(out, engine=engine).upper
    assert upper.dims == ("time", "x")
    assert_allclose(upper, values[0] + 1)


@FORMATS
def test_a_failure_on_the_way_leaves_the_earlier_output(run, weather, monkeypatch, out, engine):
    line = f"predict band.h5 pred.nc --memory 600KiB --overwrite --out {out}"
    run(line, "--samples", ":3")
    before = {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")}
    bounds, calls = GridThresholds.bounds, []

    def fail_later(*arguments):
        calls.append(None)
        if calls[1:]:
            raise OSError("the disk is gone")
        return bounds(*arguments)

    monkeypatch.setattr(GridThresholds, "bounds", fail_later)
    assert "the disk is gone" in run(line, code=1)
    assert {path: path.is_dir() or path.read_bytes() for path in Path().rglob("*")} == before


def test_a_store_that_holds_an_input_is_not_replaced(run, weather):
    run("predict band.h5 pred.nc --out x.zarr")
    Path("band.h5").rename("x.zarr/band.h5")
    assert "holds the input" in run(
        "predict x.zarr/band.h5 pred.nc --out x.zarr --overwrite", code=1
    )
