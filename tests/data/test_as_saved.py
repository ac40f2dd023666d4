"""Files as climate models, archives, MATLAB and h5py really save them."""

import gzip
import struct
import sys
import warnings
import zipfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.io
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import cpfast
from cpfast import open_trajectories
from cpfast.cli import main
from cpfast.data.sources import open_source
from processes import run_python

xr, netcdf = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

FIELD = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
DIMS = ("sample", "time", "lat", "lon")


def inspect(path):
    return CliRunner().invoke(main, ["inspect", str(path)], catch_exceptions=False).output


def with_scales(path, values, attrs=(), time_attrs=(), **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("u", data=values, **options).attrs.update(attrs)
        for axis, dim, size in zip(file["u"].dims, DIMS, values.shape, strict=True):
            file[dim] = np.arange(size)
            file[dim].make_scale()
            axis.attach_scale(file[dim])
        file["time"].attrs.update(time_attrs)
    return path


@pytest.mark.parametrize(
    ("shape", "reads"),
    [((1, 10, 21, 32), True), ((2, 10, 21, 32), False), ((1, 21, 21, 32), False)],
)
def test_pdebench_with_an_axis_of_devices(tmp_path, shape, reads):
    tensor = np.random.default_rng(0).normal(size=shape)
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file.update({"tensor": tensor, "x-coordinate": range(32), "t-coordinate": range(22)})
    if reads:
        assert_array_equal(open_trajectories(path)[:], tensor[0, :, :, None], strict=True)
    else:
        with pytest.raises(ValueError, match="--axes"):
            open_trajectories(path)


@pytest.mark.parametrize("flag", ["True", "TRUE ", np.bytes_("true"), np.int8(1)])
def test_unsigned_in_any_spelling(tmp_path, flag):
    stored = np.int8([-56, 5]).reshape(1, 1, 1, 2)
    with netcdf.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        for dim, size in zip(DIMS, stored.shape, strict=True):
            file.createDimension(dim, size)
        file.createVariable("u", "i1", DIMS)[:] = stored
        file["u"].setncattr("_Unsigned", flag)
    for path in (tmp_path / "a.nc", with_scales(tmp_path / "a.h5", stored, {"_Unsigned": flag})):
        assert open_trajectories(path)[:].ravel().tolist() == [200, 5]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [([0, 50, 101], [273.15, 273.65, np.nan]), ([-27315, -20000, 50], [0, 73.15, np.nan])],
)
def test_the_values_tell_whether_a_range_of_floats_is_packed(tmp_path, stored, expected):
    attrs = {"scale_factor": 0.01, "add_offset": 273.15, "valid_range": [0.0, 100.0]}
    path = with_scales(tmp_path / "a.h5", np.int16(stored).reshape(1, 1, 1, 3), attrs)
    np.testing.assert_allclose(open_trajectories(path)[:].ravel(), expected, atol=1e-9)


def test_formulas_and_measures_of_cells_are_read_quietly(tmp_path):
    dims = ("init", "lead", "lev", "lat")
    for name, values in (("pred", FIELD), ("truth", 2 * FIELD)):
        formula = {"formula_terms": "sigma: lev ps: ps ptop: ptop", "bounds": "absent"}
        fields = {
            "ta": (dims, values, {"cell_measures": "area: areacella", "grid_mapping": "crs: lat"}),
            "ps": (("init", "lead", "lat"), values[:, :, 0]),
            "ptop": 100.0,
        }
        dataset = xr.Dataset(fields, {"lev": ("lev", [0.1, 0.2, 0.5, 0.9], formula)})
        dataset.to_netcdf(tmp_path / f"{name}.nc")
    with warnings.catch_warnings(action="error"):
        pred, truth = (open_trajectories(tmp_path / f"{name}.nc") for name in ("pred", "truth"))
        assert_array_equal(cpfast.calibrate(pred, truth, 0.4).radius[:, 0], FIELD[1])
    assert_array_equal(open_trajectories(pred.path, variables="ps")[:, :, 0], FIELD[:, :, 0])


@pytest.mark.parametrize("options", [{"compression": "lzf"}, hdf5plugin.LZ4(), hdf5plugin.Blosc2()])
def test_scales_and_a_fill_value_with_any_filter(tmp_path, options):
    values = np.tile(FIELD, 40)
    expected = np.where(values == 7, np.nan, values)
    path = with_scales(tmp_path / "a.h5", values, {"_FillValue": np.float32(7)}, **options)
    with open_trajectories(path) as data:
        assert_array_equal(data[:, :, 0], expected)
        assert data._as_lazy_array().labels.coords["lat"].values.tolist() == [0, 1, 2, 3]
    dataset = xr.DataArray(expected, dims=DIMS, name="u")
    dataset.to_netcdf(tmp_path / "a.nc", engine="h5netcdf", encoding={"u": dict(options)})
    assert_array_equal(open_trajectories(tmp_path / "a.nc")[:, :, 0], expected)


def test_chunks_that_were_left_to_the_fill_value_are_missing(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("u", FIELD.shape, "f4", chunks=(1, 3, 4, 5), fillvalue=-9)
        array[0], array.attrs["_FillValue"] = FIELD[0], -9
    data = open_trajectories(path, axes=DIMS)
    assert_array_equal(data[:, :, 0], [FIELD[0], FIELD[1] * np.nan])


def test_a_variable_that_ends_before_its_unlimited_dimension(tmp_path):
    with netcdf.Dataset(path := tmp_path / "a.nc", "w") as file:
        for dim, size in zip(DIMS, (None, *FIELD.shape[1:]), strict=True):
            file.createDimension(dim, size)
        file.createVariable("u", "f4", DIMS)[:] = FIELD
        file.createVariable("v", "f4", DIMS)[:1] = FIELD[:1]
    data = open_trajectories(path, variables="v")
    assert_array_equal(data[:, :, 0], [FIELD[0], FIELD[1] * np.nan])
    assert data[1:].isnan().all()


def test_a_variable_with_the_name_of_another_axis(tmp_path):
    with netcdf.Dataset(path := tmp_path / "a.nc", "w") as file:
        for dim in ("time", "x"):
            file.createDimension(dim, 3)
        file.createVariable("x", "f4", ("time",))[:] = [4, 5, 6]
        file.createVariable("u", "f4", ("time", "x"))[:] = np.ones((3, 3))
    assert open_trajectories(path, variables="x")[:].ravel().tolist() == [4, 5, 6]


@pytest.mark.parametrize("encoding", [{}, {"dtype": "S1"}])
def test_text_as_strings_or_as_characters(tmp_path, encoding):
    names = ["Köln", "Bonn", "", "Trier", "Ulm"]
    coords = {"station": np.array(names, object), "expver": "0001"}
    array = xr.DataArray(FIELD[0, 0], coords, ("time", "station"), "u")
    array.to_netcdf(tmp_path / "a.nc", encoding=dict.fromkeys(coords, encoding))
    found = open_trajectories(tmp_path / "a.nc")._as_lazy_array().labels.coords
    assert (found["station"].values.tolist(), found["expver"].values.item()) == (names, "0001")


def test_matlab_with_a_string(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    def array(flags, *elements):
        return element(14, element(6, struct.pack("<II", flags, 0)) + b"".join(elements))

    def unnamed(flags, kind, content):
        return array(
            flags, element(5, struct.pack("<ii", 1, 8)), element(1, b""), element(kind, content)
        )

    names = (element(1, name) for name in (b"title", b"MCOS", b"string"))
    string = array(17, *names, unnamed(13, 6, bytes(32)))
    scipy.io.savemat(path := tmp_path / "a.mat", {"u": FIELD})
    plain = path.read_bytes()
    path.write_bytes(plain[:128] + string + plain[128:] + unnamed(9, 2, bytes(8)))
    assert_array_equal(open_trajectories(path, axes=DIMS)[:, :, 0], FIELD)


def test_matlab_s_own_files_are_listed_as_scipy_loads_them():
    files = sorted((Path(scipy.io.__file__).parent / "matlab/tests/data").glob("test*_[67].[15]*"))
    if not files:
        pytest.skip("SciPy was installed without its test data")
    for path in files:
        loaded = scipy.io.loadmat(path)
        expected = {
            name: (value.shape, value.dtype.kind == "c")
            for name, value in loaded.items()
            if type(value) is np.ndarray and value.dtype.kind in "biufc" and name[0] != "_"
        }
        listed = open_source(path).arrays()
        assert {name: (x.shape, x.dtype.kind == "c") for name, x in listed.items()} == expected


def test_dates_without_xarray_name_the_extra(tmp_path, monkeypatch):
    path = with_scales(tmp_path / "a.h5", FIELD, time_attrs={"units": "hours since 2000-01-01"})
    monkeypatch.setitem(sys.modules, "xarray", None)
    data = open_trajectories(path)
    assert_array_equal(data[:, :, 0], FIELD)
    with pytest.raises(ImportError, match=r"hours since.*cpfast\[xarray\]"):
        cpfast.calibrate(data, data, 0.4)


@pytest.mark.parametrize(
    "dims",
    [
        ("location", "time"),
        ("time", "ncol"),
        ("time", "model_level", "lat", "lon"),
        ("time", "isobaricInhPa", "values"),
        ("number", "time", "latitude"),
        ("time", "j", "i"),
        ("i", "j", "time"),
    ],
)
def test_usual_names_of_space(tmp_path, dims):
    array = xr.DataArray(FIELD[(0,) * (4 - len(dims))], dims=dims, name="u")
    array.to_netcdf(tmp_path / "a.nc")
    data = open_trajectories(tmp_path / "a.nc")
    assert data.axes[3:] == tuple(dim for dim in dims if dim != "time")
    assert_array_equal(data[0, :, 0], array.transpose("time", ...))


def test_a_lone_first_i_may_count_the_samples(tmp_path):
    xr.DataArray(FIELD[0], dims=("i", "t", "x"), name="u").to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="--axes"):
        open_trajectories(tmp_path / "a.nc")


def test_inspect_suggests_the_field_and_not_a_table_of_its_times(tmp_path):
    fields = {"tasmax": ("time", np.ones(9)), "time_vectors": (("time", "ts"), np.ones((9, 6)))}
    xr.Dataset(fields, {"grid": (("a", "b"), np.ones((20, 20)))}).to_netcdf(tmp_path / "a.nc")
    assert "--variable tasmax" in inspect(tmp_path / "a.nc")


def test_other_things_under_the_name_of_netcdf(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.nc", "w") as archive:
        archive.writestr("data_0.nc", "values")
    assert "is a zip archive of 'data_0.nc'. Unzip it" in inspect(path)
    for content, words in {
        gzip.compress(b"CDF"): "gzip",
        b"\x0e\x03\x13\x01": "HDF4",
        b"<!DOCTYPE html>": "web page",
        b"version https://git-lfs.github.com/spec/v1": "git lfs pull",
    }.items():
        path.write_bytes(content)
        assert words in inspect(path)


def test_names_of_stations_do_not_crash_a_second_opening(tmp_path):
    dims = ("time", "station")
    fields = {"u": (dims, FIELD[0, 0]), "v": (dims, FIELD[0, 1])}
    xr.Dataset(fields, {"station": np.array([*"abcde"], object)}).to_netcdf(tmp_path / "a.nc")
    code = """if True:
        import cpfast
        first = cpfast.open_trajectories("a.nc", variables="u")
        for name in "vuv":
            first[:]
            with cpfast.open_trajectories("a.nc", variables=name) as data:
                print(*data._as_lazy_array().labels.coords["station"].values, int(data[0].sum()))
    """
    output = run_python(code, cwd=tmp_path).stdout
    assert output.splitlines() == ["a b c d e 590", "a b c d e 190", "a b c d e 590"]
