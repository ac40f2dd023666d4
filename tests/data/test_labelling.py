"""Files and folders have labels, which match those of DataArrays and of other files."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cpfast import calibrate, open_trajectories
from cpfast.arrays.lazy import LazyArray
from cpfast.labels.channels import labels_of_cell_order
from cpfast.labels.labels import Labels, labels_of
from cpfast.samples.aligning import aligned
from cpfast.samples.gather import gather
from cpfast.samples.schema import Schema

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

COORDS = {
    "init": np.arange("2020-01-01", "2020-01-13", dtype="M8[D]").astype("M8[ns]"),
    "lead": np.array([6, 12, 18], "m8[h]").astype("m8[ns]"),
    "level": [500, 700, 850],
    "lat": ("lat", [0.1, 0.2, 0.3], {"units": "degrees_north"}),
    "lon": [0, 120, 240],
}
PRED, TRUTH = (
    xr.DataArray(values, COORDS, tuple(COORDS), "z")
    for values in np.random.default_rng(0).normal(size=(2, 12, 3, 3, 3, 3))
)


def lazy(path, **options):
    return LazyArray.of("file", open_trajectories(path, **options))


def saved(array, path):
    array.to_netcdf(path)
    return lazy(path)


def field_of(array):
    """As a band stores it."""
    field = array.labels.only(array.labels.dims[1:])
    return Labels.unpack(field.pack(), array.shape[1:])


def on(field, pred, **others):
    return gather(pred, expect=Schema((*field.sizes.values(),), field), **others)


def on_field(array, field):
    return on(field, array).whole().pred


def disguised(array, rng, samples=True):
    """The same values at the same labels."""
    array = array.assign_coords(level=array.level.astype(rng.choice(["i4", "f4"])))
    if rng.random() < 0.5:
        array = array.assign_coords(lon=(array.lon + 180) % 360 - 180, lat=array.lat.astype("f4"))
    for dim in array.dims[0 if samples else 1 :]:
        array = array.isel({dim: rng.permutation(array.sizes[dim])})
    names = {"init": "time", "lead": "step", "lat": "latitude", "level": "plev"}
    array = array.transpose(*rng.permutation(array.dims).tolist())
    return array.rename({old: new for old, new in names.items() if rng.random() < 0.5})


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), cut=st.integers(1, 11))
def test_permuted_renamed_and_split_data_give_the_same_band(tmp_path_factory, seed, cut):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("truth")
    expected = np.sort(abs(PRED - TRUTH).values, 0)[10]
    band = calibrate(disguised(PRED, rng), disguised(TRUTH, rng), 0.2)
    assert_array_equal(band.contains(PRED, TRUTH), abs(PRED - TRUTH).values <= expected)
    for name, part in zip(rng.permutation(["a", "b"]), (TRUTH[:cut], TRUTH[cut:]), strict=True):
        disguised(part, rng).to_netcdf(folder / f"{name}.nc")
    labels = labels_of("pred", PRED)
    truth = aligned("truth", lazy(folder), labels, False)
    assert_array_equal(truth.read(), TRUTH)
    block = (slice(2, 9), slice(1, 3), slice(0, 3, 2), slice(1), slice(1, 3))
    assert_array_equal(truth.read(block), TRUTH[block])
    dim = str(rng.choice(PRED.dims))
    other = TRUTH.assign_coords(
        {dim: np.append(TRUTH[dim][1:], TRUTH[dim][1] + TRUTH[dim].diff(dim)[0].values * 51)}
    )
    with pytest.raises(ValueError, match="differ"):
        calibrate(disguised(PRED, rng), disguised(other, rng), 0.2)


@pytest.mark.parametrize("without", [(), ("level",), ("lead",), ("lead", "level", "lon")])
def test_a_field_from_files_takes_data_arrays_and_the_reverse(tmp_path, without):
    array = PRED.isel(dict.fromkeys(without, 0))
    file = saved(array, tmp_path / "a.nc")
    assert [dim for dim in file.labels.dims if dim not in file.labels.added] == [*array.dims]
    assert file.labels.coords["lat"].attrs == {"units": "degrees_north"}
    given = array.isel(lat=[2, 0, 1]).T
    samples = on(field_of(file), given, mask=given.lat > 0.15)
    assert_array_equal(samples.whole().pred, file.read())
    assert_array_equal(
        samples.whole().mask[0].squeeze(), (array.lat > 0.15).broadcast_like(array[0])
    )
    xr.testing.assert_equal(samples.form.restore(samples.whole().pred), given)
    field = gather(given).schema.labels
    assert_array_equal(on_field(file, field), given.transpose("init", ...))


def test_a_stored_order_of_cells_serves_as_labels():
    order = {"space axes": ["lat", "lon"], "channels": ["z[500.0]", "z[700.0]", "z[850.0]"]}
    field = labels_of_cell_order(order | {"coordinate lat": [0.1, 0.2, 0.3]}, (3, 3, 3, 3))
    given = PRED[:, :, ::-1, ::-1].T.rename(init="time", lead="step", lat="latitude")
    assert_array_equal(on(field, given).whole().pred, PRED)
    field = labels_of_cell_order(order | {"channels": ["z"]}, (1, 1, 3, 3))
    samples = on(field, PRED[:, 0, 0])
    assert_array_equal(samples.whole().pred, PRED[:, :1, :1])


@pytest.mark.parametrize("levels", [slice(None), 0])
def test_variables_match_by_name_or_else_by_position(tmp_path, levels):
    data = xr.Dataset({"u": PRED[:, :, levels], "v": TRUTH[:, :, levels]})
    pred = saved(data, tmp_path / "pred.nc")
    other = data.isel(level=slice(None, None, -1), missing_dims="ignore")
    other = other.assign_coords(level=other.level.astype(float))
    for i, truth in enumerate((other[["v", "u"]], other.rename(u="a", v="b"))):
        truth = aligned("truth", saved(truth, tmp_path / f"{i}.nc"), pred.labels, False)
        assert_array_equal(truth.read(), pred.read())
    with pytest.raises(ValueError, match=r"truth has \['w"):
        aligned("truth", saved(data.rename(u="v", v="w"), tmp_path / "w.nc"), pred.labels, False)
    given = other[["v", "u"]].to_dataarray().T
    if "level" in given.dims:
        with pytest.raises(ValueError, match=r"\.stack\(channel"):
            on(field_of(pred), given)
        given = given.stack(channel=("variable", "level"))
    samples = on(field_of(pred), given)
    assert_array_equal(samples.whole().pred, pred.read())
    xr.testing.assert_equal(samples.form.restore(samples.whole().pred), given)
    assert_array_equal(on_field(given, field_of(pred)), pred.read())
    field = gather(given).schema.labels
    assert_array_equal(on_field(pred, field), given.transpose("init", ...))


def test_files_without_names_go_by_position(tmp_path):
    np.save(tmp_path / "a.npy", PRED.values)
    plain, named = (
        lazy(tmp_path / "a.npy", axes="sample,time,channel,x,y"),
        saved(PRED, tmp_path / "a.nc"),
    )
    assert (plain.named, named.named) == (False, True)
    assert_array_equal(aligned("truth", plain, named.labels, False).read(), PRED)
    assert_array_equal(on_field(plain, field_of(named)), PRED)


def test_a_folder_of_different_regions_can_be_read_but_not_matched(tmp_path):
    PRED[:4].to_netcdf(tmp_path / "a.nc")
    PRED[4:8].assign_coords(lat=PRED.lat + 10).to_netcdf(tmp_path / "b.nc")
    PRED[8:, :, :, ::-1].to_netcdf(tmp_path / "c.nc")
    assert_array_equal(open_trajectories(tmp_path)[:], PRED)
    with pytest.raises(ValueError, match=r"'lat' differ: .*b\.nc has \[10\.1.*a\.nc has \[0\.1"):
        lazy(tmp_path)


def test_a_folder_with_a_start_time_in_each_file(tmp_path):
    for i in range(3):
        PRED[2 - i].to_netcdf(tmp_path / f"{i}.nc")
    found = aligned("a", lazy(tmp_path), labels_of("b", PRED[:3]), False)
    assert_array_equal(found.read(), PRED[:3])


def test_axes_that_only_attributes_name(tmp_path):
    array = PRED[:, :, 0, 0].rename(init="S", lead="L", lon="X").T
    array["S"].attrs["standard_name"], array["X"].attrs["axis"] = "forecast_reference_time", "X"
    array["L"].attrs["standard_name"] = "forecast_period"
    file = saved(array, tmp_path / "a.nc")
    assert file.labels.dims == ("S", "L", "channel", "X")
    assert_array_equal(file.read()[:, :, 0], array.T)


def test_hdf5_dimension_scales_are_coordinates(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["u"], file["lon"] = PRED.values[:, 0, 0, 0, ::-1], [-120, 120, 0]
        file["u"].dims[0].label, file["u"].dims[1].label = "sample", "lon"
        file["lon"].make_scale()
        file["u"].dims[1].attach_scale(file["lon"])
    found = aligned("a", lazy(tmp_path / "a.h5"), labels_of("b", PRED[:, 0, 0, 0]), False)
    assert_array_equal(found.read(), PRED[:, 0, 0, 0])
