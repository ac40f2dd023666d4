"""A folder's files hold one quantity, and a file says what its values are."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cpfast import calibrate, open_trajectories

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("h5netcdf")

STARTS = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]")
STEPS = np.array([6, 12, 18], "m8[h]").astype("m8[ns]")
FORECASTS = xr.DataArray(
    np.random.default_rng(0).normal(size=(4, 3, 5)),
    {"time": STARTS, "step": STEPS, "lat": np.arange(5.0)},
    ("time", "step", "lat"),
    "t",
)


def folder(path, *arrays):
    for i, array in enumerate(arrays):
        array.to_netcdf(path / f"{i}.nc")
    return path


def labels(path, **options):
    with open_trajectories(path, **options) as data:
        return data._as_lazy_array().labels


def stated(path, **options):
    return {key: text.values.tolist() for key, text in labels(path, **options).stated.items()}


def describing(array, attrs=(), **coords):
    return array.assign_attrs(dict(attrs)).assign_coords(coords)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"attrs": {"units": "K"}}, {"attrs": {"units": "degC"}}, "units 'degC'"),
        ({"attrs": {"standard_name": "a"}}, {"attrs": {"standard_name": "b"}}, "standard_name 'b'"),
        ({"level": 500}, {"level": 850}, "'level' differs"),
        ({"level": 500}, {"isobaricInhPa": 850}, "'isobaricInhPa' differs"),
        ({"height": 2.0}, {"height": 10.0}, "'height' differs"),
        ({"zt": ((), 5, {"positive": "down"})}, {"zt": ((), 9, {"positive": "down"})}, "'zt' diff"),
    ],
)
def test_files_that_disagree_are_refused_behind_one_that_is_silent(tmp_path, first, second, words):
    arrays = FORECASTS[:1], describing(FORECASTS[1:2], **first), describing(FORECASTS[2:], **second)
    with pytest.raises(ValueError, match=rf"must be alike.*{words}") as error:
        open_trajectories(folder(tmp_path, *arrays))
    assert all(name in str(error.value) for name in ("1.nc", "2.nc"))


def test_the_folder_says_what_any_of_its_files_says(tmp_path):
    spellings = [
        describing(FORECASTS[i : i + 1], {"units": units}, level=level)
        for i, units, level in ((1, "m s-1", 500), (2, "m/s", 500.0))
    ]
    data = open_trajectories(folder(tmp_path, FORECASTS[:1], *spellings, FORECASTS[3:]))
    assert_array_equal(data[:, :, 0], FORECASTS)
    with pytest.raises(ValueError, match="units 'm s-1'"):
        calibrate(describing(FORECASTS, {"units": "knot"}), data, 0.5)
    with pytest.raises(ValueError, match="'level' differs"):
        calibrate(describing(FORECASTS, level=850), data, 0.5)


def test_units_follow_their_variables_into_another_order(tmp_path):
    units = {"t": "K", "z": "m"}
    both = xr.Dataset({name: FORECASTS.assign_attrs(units=unit) for name, unit in units.items()})
    folder(tmp_path, both.isel(time=[0, 1]), both[["z", "t"]].isel(time=[2, 3]))
    assert stated(tmp_path) == {"units": ["K", "m"], "variable": ["t", "z"]}
    both.z.attrs["units"] = "km"
    both.to_netcdf(tmp_path / "2.nc")
    with pytest.raises(ValueError, match="units 'km'"):
        open_trajectories(tmp_path)


def test_one_forecast_a_file_as_cfgrib_writes_them(tmp_path):
    dated = FORECASTS.assign_coords(valid_time=FORECASTS.time + FORECASTS.step, level=500)
    files = [
        describing(dated[i], number=i, expver=f"000{1 + i // 2}", viscosity=0.1 * i)
        for i in range(4)
    ]
    found = labels(folder(tmp_path, *files))
    assert found.coords.keys() == {"time", "step", "lat", "level"}
    assert_array_equal(found.coords["time"].values, STARTS)
    band = calibrate(0 * dated[::-1], open_trajectories(tmp_path), 0.2)
    assert_array_equal(band.radius, abs(FORECASTS).max("time"))


@pytest.mark.parametrize("dim", ["step", "lat"])
def test_other_leads_or_places_can_be_read_but_not_matched(tmp_path, dim):
    arrays = [FORECASTS[2 * i : 2 * i + 2].isel({dim: i}).rename(time="init") for i in range(2)]
    assert_array_equal(open_trajectories(folder(tmp_path, *arrays))[:].squeeze(), np.vstack(arrays))
    with pytest.raises(ValueError, match=f"{dim!r} differs"):
        labels(tmp_path)


DESCRIPTION = {"units": "K", "standard_name": "air_temperature"}


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", 2, 3])
def test_netcdf_and_zarr_state_their_quantity(tmp_path, kind):
    array = FORECASTS.assign_attrs(DESCRIPTION)
    array.encoding = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999}
    if kind in (2, 3):
        array.to_zarr(tmp_path / "a", zarr_format=kind, consolidated=False)
    else:
        array.to_netcdf(tmp_path / "a", format=kind)
    assert stated(tmp_path / "a") == DESCRIPTION | {"variable": "t"}


@pytest.mark.parametrize("as_text", [str, np.bytes_, lambda text: np.array([text], "S")])
@pytest.mark.parametrize("more", [{}, {"_FillValue": -1.0}])
def test_hdf5_states_its_quantity(tmp_path, as_text, more):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["train"] = FORECASTS.values
        file["train"].attrs.update({key: as_text(text) for key, text in DESCRIPTION.items()} | more)
    assert stated(path, axes="sample,time,x") == DESCRIPTION
