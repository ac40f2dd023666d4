"""Python and the command line match, reorder and refuse alike, and share their bands."""

import itertools
from pathlib import Path
from tempfile import mkdtemp

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import Band, calibrate, open_trajectories

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

COORDS = {
    "init": np.arange("2020-01-01", "2020-01-13", dtype="M8[D]").astype("M8[ns]"),
    "lead": np.array([6, 12, 18], "m8[h]").astype("m8[ns]"),
    "level": [500, 700, 850],
    "lat": ("lat", np.arange(0.1, 0.35, 0.1), {"units": "degrees_north"}),
    "lon": [0, 120, 240],
}
PRED, TRUTH = (
    xr.DataArray(values, COORDS, tuple(COORDS), "z", {"units": "m"})
    for values in np.random.default_rng(0).normal(size=(2, 12, 3, 3, 3, 3))
)
RADIUS = abs(PRED - TRUTH).reduce(lambda x, axis: np.sort(x, axis).take(10, axis), "init")
OTHER_NAMES = {"init": "time", "lead": "step", "lat": "latitude", "level": "plev"}
ALPHA = "--alpha 0.2"


def west(array):
    return array.assign_coords(lon=(array.lon + 180) % 360 - 180).sortby("lon")


def disguised(array, rng):
    """The same values at the same labels: permuted, rolled, retyped and renamed."""
    array = array.assign_coords(level=array.level.astype(rng.choice(["i4", "f4"])))
    if rng.random() < 0.5:
        array = west(array).assign_coords(lat=array.lat.astype("f4"))
    for dim in array.dims:
        array = array.isel({dim: rng.permutation(array.sizes[dim])})
    array = array.transpose(*rng.permutation(array.dims).tolist())
    names = {old: new for old, new in OTHER_NAMES.items() if rng.random() < 0.5}
    return array.rename({old: new for old, new in names.items() if old in array.dims})


def plain(array):
    """The values of a disguised array, in the order of `COORDS`."""
    array = array.rename({new: old for old, new in OTHER_NAMES.items() if new in array.dims})
    array = array.assign_coords(lon=array.lon % 360)
    dims = [dim for dim in COORDS if dim in array.dims]
    return array.transpose(*dims).sortby(dims).values


def split(array, rng, name):
    """A folder whose files hold some of the samples each, and all in their own disguise."""
    folder = Path(mkdtemp(dir="."))
    for i, rows in enumerate(np.array_split(rng.permutation(12), rng.integers(1, 4))):
        disguised(array[rows], rng).rename(name).to_netcdf(folder / f"{i}.nc")
    return folder


def upper_bound(path):
    with xr.open_dataset(path, engine="netcdf4", decode_timedelta=True) as file:
        return file.upper.load()


@pytest.mark.slow
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32))
def test_any_disguise_and_split_gives_the_same_band_on_both_sides(run, seed):
    rng = np.random.default_rng(seed)
    pred, truth = disguised(PRED, rng), disguised(TRUTH, rng)
    folders = split(PRED, rng, "z"), split(TRUTH, rng, "observed")
    calibrate(pred, truth, 0.2).save("python.h5", overwrite=True)
    run(f"calibrate {ALPHA} --out shell.h5 --overwrite --memory 6kB", *folders)
    assert not run.stderr
    for name in ("python.h5", "shell.h5"):
        band = Band.load(name)
        assert_allclose(plain(band.interval(disguised(0 * PRED, rng))[1])[0], RADIUS, rtol=1e-12)
        assert band.evaluate(pred, truth, max_memory="30kB").coverage == pytest.approx(11 / 12)
        band.save("again.h5", overwrite=True)
        assert run("evaluate again.h5", *folders)["coverage"] == pytest.approx(11 / 12)
        run("predict again.h5 --out new.h5 --overwrite", folders[0])
        assert_allclose(plain(upper_bound("new.h5")), PRED + RADIUS, atol=1e-12)


@pytest.mark.parametrize("dim", ["lead", "level", "lat", "lon"])
def test_other_cells_are_refused_on_both_sides(run, dim):
    band = calibrate(PRED, TRUTH, 0.2)
    band.save("band.h5")
    other = TRUTH.assign_coords({dim: TRUTH[dim] * 3 / 2})
    PRED.to_netcdf("pred.nc")
    other.to_netcdf("other.nc")
    for options in ({}, {"max_memory": "1MB"}):
        with pytest.raises(ValueError, match=f"labels of '{dim}' differ"):
            calibrate(PRED, other, 0.2, **options)
        with pytest.raises(ValueError, match=f"labels of '{dim}' differ"):
            band.evaluate(other, other, **options)
    for line in (
        f"calibrate pred.nc other.nc {ALPHA} --out new.h5",
        "evaluate band.h5 other.nc other.nc",
        "predict band.h5 other.nc --out new.h5 --overwrite",
    ):
        run(line, code=1)
        assert f"labels of '{dim}' differ" in run.stderr


def test_a_folder_of_other_regions_is_refused(run):
    Path("folder").mkdir()
    PRED[:6].to_netcdf("folder/0.nc")
    PRED[6:].assign_coords(lon=PRED.lon + 5).to_netcdf("folder/1.nc")
    assert "'lon' differ" in run("calibrate folder folder --out band.h5", code=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.assign_coords(level=x.level.astype(float))[:, :, ::-1],
        lambda x: x.rename("geopotential"),
        lambda x: x[::-1].rename(init="time"),
        lambda x: x.transpose("lead", "init", ...),
        lambda x: x.assign_coords(lat=np.arange(0.1, 0.35, 0.1, dtype="f4")),
        west,
    ],
    ids=["levels", "name", "dates", "lead first", "float32", "west"],
)
def test_a_perfect_forecast_has_radius_0(run, change):
    for pred, truth in itertools.permutations([PRED, change(PRED)]):
        pred.to_netcdf("pred.nc")
        truth.to_netcdf("truth.nc")
        assert run(f"calibrate pred.nc truth.nc {ALPHA} --out b.h5 --overwrite")["samples"] == 12
        assert not run.stderr
        for band in (Band.load("b.h5"), calibrate(pred, truth, 0.2)):
            assert not band.radius.any()
            assert (band.samples == 12).all()


def test_a_curvilinear_grid_may_change_its_convention_but_not_flip(run):
    lon = np.array([[0.0, 120, 240]]) + np.arange(3)[:, None]
    pred = PRED.drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    pred = pred.assign_coords(lon=(("j", "i"), lon))
    pred.to_netcdf("pred.nc")
    pred.assign_coords(lon=(pred.lon + 180) % 360 - 180).to_netcdf("west.nc")
    pred.isel(j=slice(None, None, -1)).to_netcdf("flipped.nc")
    assert run(f"calibrate pred.nc west.nc {ALPHA} --out band.h5")["median_radius"] == 0
    assert "'lon'" in run("calibrate pred.nc flipped.nc --out new.h5", code=1)
    assert "'lon'" in run("predict band.h5 flipped.nc --out new.h5", code=1)
    run("predict band.h5 pred.nc --out new.h5")
    assert_array_equal(upper_bound("new.h5").lon, lon)


def test_the_cosine_of_a_float32_pole_is_weight_0(run):
    lat = np.float32([-90, 0, 90])
    pred, truth = (each.assign_coords(lat=lat) for each in (PRED, TRUTH))
    weights = np.cos(np.deg2rad(pred.lat)).rename("weight")
    assert weights.min() < 0
    for name, array in {"pred": pred, "truth": truth, "weights": weights}.items():
        array.to_netcdf(f"{name}.nc")
    run(f"calibrate pred.nc truth.nc {ALPHA} --guarantee average --weights weights.nc --out b.h5")
    equator = calibrate(*(x.sel(lat=0).values for x in (pred, truth)), 0.2, guarantee="average")
    named = calibrate(pred, truth, 0.2, guarantee="average", weights=weights)
    assert Band.load("b.h5").radius.item() == named.radius.item() == equator.radius.item()


@pytest.mark.parametrize("chosen", [{}, {"level": 0}, {"level": 0, "lead": 0}])
def test_bounds_have_names_coordinates_and_units_and_h5py_reads_them_as_arrays(run, chosen):
    pred, truth = (each.isel(chosen) for each in (PRED, TRUTH))
    band = calibrate(pred, truth, 0.2)
    band.save("band.h5")
    west(pred).to_netcdf("pred.nc")
    run("predict band.h5 pred.nc --out new.h5")
    bounds, upper = band.to_dataset(west(pred)), upper_bound("new.h5")
    xr.testing.assert_allclose(bounds.upper, west(pred + RADIUS.isel(chosen)))
    xr.testing.assert_equal(upper.squeeze(), bounds.upper)
    assert upper.attrs["units"] == bounds.lower.attrs["units"] == "m"
    assert "at least 80%" in bounds.attrs["guarantee"]
    with h5py.File("new.h5") as file, open_trajectories("new.h5") as data:
        assert (file.attrs["band"], file.attrs["format"]) == (repr(band), "cpfast.intervals")
        assert [dim.label for dim in file["lower"].dims] == [
            "sample",
            "time",
            "channel",
            "lat",
            "lon",
        ]
        assert_array_equal(file["lower"][...].squeeze(), bounds.lower)
        assert_array_equal(data[:][:, :, -1].squeeze(), upper[:, :, -1].squeeze())


def test_bounds_of_files_without_names_get_those_of_their_axes(run):
    np.savez("runs.npz", pred=PRED[:, :, 0], truth=TRUTH[:, :, 0])
    run(f"calibrate runs.npz:pred runs.npz:truth --axes sample,time,x,y {ALPHA} --out band.h5")
    run("predict band.h5 runs.npz:pred --axes sample,time,x,y --out new.h5")
    expected = Band.load("band.h5").to_dataset(PRED.values[:, :, :1]).upper
    assert expected.dims == ("sample", "time", "channel", "x", "y")
    xr.testing.assert_equal(upper_bound("new.h5"), expected)


def test_the_log_score(run):
    np.savez("runs.npz", pred=np.exp(PRED), truth=np.exp(TRUTH))
    files = "runs.npz:pred runs.npz:truth --axes sample,time,channel,x,y"
    run(f"calibrate {files} {ALPHA} --score log --out band.h5")
    assert_allclose(Band.load("band.h5").radius, RADIUS, rtol=1e-9)
    assert run(f"evaluate band.h5 {files}")["coverage"] == pytest.approx(11 / 12)
