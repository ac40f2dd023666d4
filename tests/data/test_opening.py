"""Files that leave a doubt, faulty files, and what a read costs."""

import datetime
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from cpfast.data import open_trajectories
from cpfast.storage.files import create_stored
from processes import run_python

FIELD = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
AXES = "sample,time,x,y"


def refusal(path, **options):
    with pytest.raises(ValueError, match=path.name) as error:
        open_trajectories(path, **options)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "a.npy", FIELD)
    return tmp_path / "a.npy"


def test_axes_are_never_guessed_from_their_number(npy, tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"u": FIELD})
    torch.save({"x": torch.ones(2, 4, 5), "y": torch.tensor(FIELD)}, tmp_path / "a.pt")
    for path in (npy, tmp_path / "a.mat", tmp_path / "a.pt"):
        message = refusal(path)
        assert all(text in message for text in ("[2, 3, 4, 5]", "axes=", "--axes"))
        np.testing.assert_array_equal(open_trajectories(path, axes=AXES)[:, :, 0], FIELD)


def test_the_values_find_time_on_a_square_grid(tmp_path):
    y = torch.arange(2 * 4 * 4.0).reshape(2, 4, 4)
    torch.save({"x": y[:, :, 0], "y": y}, tmp_path / "a.pt")
    assert torch.equal(open_trajectories(tmp_path / "a.pt")[:, :, 0], y.transpose(1, 2))


def test_several_arrays_are_listed_with_the_option(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, u=FIELD, v=FIELD[:1])
    for options in ({}, {"variables": "w"}):
        message = refusal(path, axes=AXES, **options)
        assert "'u' [2, 3, 4, 5], 'v' [1, 3, 4, 5]" in message
        assert "variables='u' (--variable u)" in message
    assert "'v' has 1 along sample, but 'u' has 2" in refusal(path, variables="u,v", axes=AXES)
    assert "'u' has 4 axes, but axes names 2" in refusal(path, variables="u", axes="sample,x")


def test_pdearena_splits_are_not_mixed(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name in ("u", "vx", "vy"):
            file[f"train/{name}"], file[f"test/{name}"] = FIELD, -FIELD
    assert "--variable" in refusal(path)
    assert "2 variables are named 'u'" in refusal(path, variables="u")
    np.testing.assert_array_equal(open_trajectories(path, variables="test")[:, :, 1], -FIELD)


def test_numbered_groups_are_samples_in_numeric_order(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["10/u"], file["9/u"] = FIELD[1], FIELD[0]
    data = open_trajectories(path, variables="u", axes="time,x,y")
    np.testing.assert_array_equal(data[:, :, 0], FIELD)


@pytest.mark.parametrize("dims", [("run", "time", "lat", "lon"), ("init", "lead", "member", "x")])
def test_doubtful_dimension_names_need_axes(tmp_path, dims):
    xr = pytest.importorskip("xarray")
    xr.Dataset({"u": (dims, FIELD)}).to_netcdf(path := tmp_path / "a.nc")
    assert f"[{dims[0]}=2, {dims[1]}=3," in refusal(path)
    assert "axes puts" in refusal(path, axes=["sample", "time", dims[3], dims[2]])
    data = open_trajectories(path, axes=["sample", "time", "channel", dims[3]])
    np.testing.assert_array_equal(data[:], FIELD)


def test_variables_on_different_grids_are_not_crossed(tmp_path):
    xr = pytest.importorskip("xarray")
    fields = {"u": (("init", "lead", "xu", "y"), FIELD), "v": (("init", "lead", "xv", "y"), FIELD)}
    xr.Dataset(fields).to_netcdf(path := tmp_path / "a.nc")
    assert "not clear which variables" in refusal(path)
    assert "different grids" in refusal(path, variables="u,v")


@pytest.mark.parametrize("written", ["netcdf4"], indirect=True)
def test_a_missing_extra_is_named(written, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r"pip install 'cpfast\[xarray\]'"):
        open_trajectories(written[0])


def test_foreign_files(tmp_path):
    (text := tmp_path / "text.h5").write_text("x,y\n1,2\n")
    assert "no format that cpfast reads" in refusal(text)
    (empty := tmp_path / "empty.pt").touch()
    assert "is empty" in refusal(empty)
    with create_stored(band := tmp_path / "band.h5", "band", 1, overwrite=False) as file:
        file["radius"] = FIELD
    assert "holds a cpfast.band, not trajectories" in refusal(band, axes=AXES)
    np.save(objects := tmp_path / "objects.npy", np.array([{}]))
    assert "no array of real numbers" in refusal(objects)
    torch.save({"y": torch.ones(2), "day": datetime.date.min}, pickled := tmp_path / "a.pt")
    assert "objects other than tensors" in refusal(pickled)
    with pytest.raises(FileNotFoundError):
        open_trajectories(tmp_path / "absent.h5")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2**40, 1, 1, 1), "samples, past the limit"),
        ((1, 1, 2**20, 2**20), "cells in a frame, past the limit"),
        ((2**20, 2**20, 2**10, 2**10), "values, past the limit"),
        ((1000, 10, 4096, 4096), "only 1 of its"),
        ((0, 1, 1, 1), "is empty"),
    ],
)
def test_an_impossible_size_is_refused(tmp_path, shape, message):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        u = file.create_dataset("u", shape, "f4", chunks=(1, 1, 1, 1), maxshape=[None] * 4)
        u[:1, 0, 0, 0] = 1
    assert message in refusal(path, axes=AXES)


def test_values_that_were_never_written_are_not_zeros(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("unwritten", FIELD.shape, "f4")
        virtual = h5py.VirtualLayout(FIELD.shape, "f4")
        virtual[:] = h5py.VirtualSource("gone.h5", "u", FIELD.shape)
        file.create_virtual_dataset("virtual", virtual)
    assert "holds no values" in refusal(path, variables="unwritten", axes=AXES)
    assert "gone.h5, which is missing" in refusal(path, variables="virtual", axes=AXES)


def test_a_read_past_the_machine_s_memory_is_refused(tmp_path):
    torch.save(torch.ones(1).expand(2**20, 2**6, 2**10, 2**10), tmp_path / "a.pt")
    data = open_trajectories(tmp_path / "a.pt", axes=AXES)
    assert data[5, 1, 0, :2, :2].tolist() == [[1, 1], [1, 1]]
    with pytest.raises(ValueError, match="Read a smaller slice"):
        data[:]


def test_integers_are_never_rounded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([2**53 - 1, -(2**53) - 1]))
    data = open_trajectories(tmp_path / "a.npy", axes="sample")
    assert data[0].item() == 2**53 - 1
    with pytest.raises(ValueError, match="would round"):
        data[1]


def test_one_value_of_a_mapped_file(npy):
    data = open_trajectories(npy, axes=AXES)
    assert data[1, 2, 0, 3, 4].item() == FIELD[1, 2, 3, 4]
    np.save(npy, FIELD.astype(np.int16))
    assert open_trajectories(npy, axes=AXES)[1, 2, 0, 3, 4].item() == FIELD[1, 2, 3, 4]


def test_weights_and_downloads_beside_data_are_passed_over(npy, tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "download.zip").touch()
    assert len(open_trajectories(tmp_path, axes=AXES)) == len(FIELD)


def test_folders_must_hold_like_files(npy, tmp_path):
    np.save(tmp_path / "b.npy", FIELD.swapaxes(2, 3))
    message = refusal(tmp_path, axes=AXES)
    assert "a.npy is [time=3, channel=1, x=4, y=5]" in message
    assert "b.npy is [time=3, channel=1, x=5, y=4]" in message
    (tmp_path / "data" / "train").mkdir(parents=True)
    assert "It holds 'train'" in refusal(tmp_path / "data")


def test_a_changed_or_closed_file_is_not_read(npy):
    with open_trajectories(npy, axes=AXES) as data:
        np.save(npy, FIELD[:1])
        with pytest.raises(ValueError, match="has changed"):
            data[0]
    with pytest.raises(ValueError, match="is closed"):
        data[0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axes": "sample,x,x,time"}, ValueError),
        ({"axes": "sample,batch,x,y"}, ValueError),
        ({"axes": "sample,,x,y"}, ValueError),
        ({"axes": (0, 1, 2, 3)}, TypeError),
        ({"variables": []}, ValueError),
    ],
)
def test_bad_options_are_named(npy, options, error):
    with pytest.raises(error, match=f"open_trajectories: {next(iter(options))} is"):
        open_trajectories(npy, **options)


def test_tensors_and_masks_index_and_bad_indices_do_not(npy):
    data = open_trajectories(npy, axes=AXES)
    np.testing.assert_array_equal(data[torch.tensor([1, 0]), :, 0], FIELD[::-1])
    np.testing.assert_array_equal(data[:, [False, True, True], 0], FIELD[:, 1:])
    np.testing.assert_array_equal(torch.stack(list(data))[:, :, 0], FIELD)
    for index in (2, -3, [0, 2], (0,) * 6, ([0], [0])):
        with pytest.raises(IndexError):
            data[index]
    for index in (0.5, None, "u", True, [[0]]):
        with pytest.raises(TypeError, match="sample index"):
            data[index]


def test_a_result_is_the_caller_s_own(tmp_path):
    torch.save(torch.tensor(FIELD), tmp_path / "a.pt")
    data = open_trajectories(tmp_path / "a.pt", axes=AXES)
    data[:].zero_()
    np.testing.assert_array_equal(data[:, :, 0], FIELD)


@pytest.mark.parametrize("index", [np.s_[2:6], np.s_[:, 1:3], np.s_[1:7, :, :, :64]])
def test_hdf5_is_read_straight_into_the_result(tmp_path, index):
    for name in ("a.h5", "b.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["u"] = np.ones((4, 4, 128, 256), np.float32)
    tracemalloc.start()
    try:
        size = open_trajectories(tmp_path, axes=AXES)[index].nbytes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size <= peak < 1.2 * size


def test_importing_the_layer_loads_no_optional_reader():
    code = "import sys, cpfast.data; print({'scipy', 'xarray', 'zarr'} & set(sys.modules))"
    assert run_python(code).stdout.strip() == "set()"
