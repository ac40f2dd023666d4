"""Stores as zarr-python and xarray write them."""

import json
import shutil

import numpy as np
import pytest

from cpfast import open_trajectories, pair

xarray, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")

AXES = ("sample", "time", "lat", "lon")
RAIN = np.maximum(np.arange(-60, 60, dtype=np.float32), 0).reshape(2, 3, 4, 5)
HOLED = np.where(RAIN == 7, np.nan, RAIN)


@pytest.fixture(params=[2, 3])
def version(request):
    """The options that choose a format."""
    return {"zarr_format": request.param}


def read(path, **options):
    with open_trajectories(path, **options) as data:
        return data[:, :, 0].numpy()


def create(path, name, values, **options):
    zarr.open_group(str(path), mode="a", **{k: options[k] for k in {"zarr_format"} & {*options}})
    chunks = (1, *values.shape[1:])
    array = zarr.create(
        values.shape, chunks=chunks, dtype=values.dtype, store=str(path), path=name, **options
    )
    array[:] = values
    return array


@pytest.mark.parametrize("dtype", ["f4", "i2", "u1"])
@pytest.mark.parametrize("scale", [{}, {"scale_factor": 0.5}])
def test_the_default_fill_of_zero_is_data(tmp_path, version, dtype, scale):
    array = create(tmp_path, "rain", RAIN.astype(dtype), **version)
    array.attrs.update({"_ARRAY_DIMENSIONS": AXES} | scale)
    np.testing.assert_array_equal(read(tmp_path), RAIN * scale.get("scale_factor", 1))


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.0},
        {"dtype": "i2", "_FillValue": -1},
        {"dtype": "u2", "_FillValue": 0, "add_offset": -1.0, "scale_factor": 0.5},
    ],
)
def test_the_fill_that_xarray_writes_is_missing(tmp_path, version, encoding):
    coords = {"height": 2.0, "lon": ["a", "b", "c", "d", "e"]}
    data = xarray.DataArray(HOLED, coords, AXES, "u")
    data.to_zarr(tmp_path, encoding={"u": encoding}, consolidated=False, **version)
    np.testing.assert_array_equal(read(tmp_path), HOLED)
    coords = open_trajectories(tmp_path)._as_lazy_array().labels.coords
    assert coords["lon"].values.tolist() == [*"abcde"]


def test_a_zero_that_means_missing_is_named_in_an_attribute(tmp_path, version):
    create(tmp_path, "u", RAIN, **version).attrs["missing_value"] = 0
    np.testing.assert_array_equal(read(tmp_path, axes=AXES), np.where(RAIN, RAIN, np.nan))


def test_arrays_without_names_and_in_groups(tmp_path, version):
    for i in (1, 2):
        create(tmp_path, f"runs/sim_{i}/u", RAIN[i - 1], **version)
    with pytest.raises(ValueError, match=r"axes of 'runs/sim_1/u'.*--axes"):
        open_trajectories(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, axes="time,x,y"), RAIN)


def test_a_group_does_not_add_channels_to_the_top(tmp_path, version):
    for group, values in ((None, RAIN), ("old", -RAIN)):
        data = xarray.DataArray(values, dims=AXES, name="u")
        data.to_zarr(tmp_path, group=group, mode="a", consolidated=False, **version)
    assert open_trajectories(tmp_path).channels == ("u",)
    np.testing.assert_array_equal(read(tmp_path, variables="old/u"), -RAIN)


@pytest.mark.parametrize("with_folder", [False, True])
def test_zipped_stores_alone_and_in_a_folder(tmp_path, version, with_folder):
    zarr.save_array(str(store := tmp_path / "a.zarr"), RAIN, **version)
    places = (tmp_path, store.name) if with_folder else (store,)
    path = shutil.make_archive(tmp_path / "zips" / "a.zarr", "zip", *places)
    np.testing.assert_array_equal(read(path, axes=AXES), RAIN)
    np.testing.assert_array_equal(read(tmp_path / "zips", axes=AXES), RAIN)


def test_a_zipped_record_can_be_read_after_pair_returns(tmp_path, version):
    days = np.arange("2000-01-01", "2000-01-04", dtype="M8[D]").astype("M8[ns]")
    record = xarray.DataArray(RAIN[1], {"time": days}, AXES[1:], "u")
    record.to_zarr(tmp_path / "a.zarr", consolidated=False, **version)
    coords = {"init": days[:2], "lead": ("lead", [1], {"units": "days"})}
    forecast = xarray.DataArray(RAIN[:, :1], coords, ("init", "lead", "lat", "lon"))
    _, truth = pair(forecast, shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a.zarr"))
    np.testing.assert_array_equal(truth, RAIN[1, 1:, None])


def test_an_unknown_codec_is_not_damage_but_a_cut_chunk_is(tmp_path):
    zarr.save_array(str(tmp_path), RAIN, zarr_format=2)
    chunk = tmp_path / "0.0.0.0"
    chunk.write_bytes(chunk.read_bytes()[:10])
    with pytest.raises(ValueError, match="damaged"):
        read(tmp_path, axes=AXES)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(metadata | {"compressor": {"id": "squeeze"}}))
    with pytest.raises(ValueError, match=r"cannot be read: .*squeeze"):
        read(tmp_path, axes=AXES)
