"""A file that changes while it is read is refused, and never mixed with its new version."""

import os
import shutil
import time

import h5py
import numpy as np
import pytest

import cpfast
from cpfast import open_trajectories

FIELD = np.random.default_rng(0).normal(size=(24, 2, 16, 16)).astype(np.float32)
AXES = "sample,time,x,y"
CHANGED = "has changed since it was opened"


def next_tick():
    time.sleep(0.02)  # A file system's clock moves in steps of up to 10 ms.


def replace(path, copy=shutil.copy):
    os.replace(copy(path, path.with_name(".new")), path)


def replace_with_the_same_date(path):
    replace(path, shutil.copy2)


def rewrite(path):
    path.write_bytes(path.read_bytes())


def truncate(path):
    os.truncate(path, path.stat().st_size // 3)


CHANGES = [replace_with_the_same_date, rewrite, truncate, os.remove]


def largest_file(path):
    files = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".json"]
    files = [file for file in files if not file.name.startswith(".")]
    return max(files, key=lambda file: file.stat().st_size, default=path)


@pytest.mark.parametrize("change", CHANGES)
def test_every_format_after_its_first_read(written, tmp_path, change):
    original, expected, options = written
    path = tmp_path / original.name
    (shutil.copytree if original.is_dir() else shutil.copy)(original, path)
    with open_trajectories(path, **options) as data:
        np.testing.assert_array_equal(data[:], expected)
        next_tick()
        change(largest_file(path))
        with pytest.raises(ValueError, match=CHANGED):
            data[:]


def test_a_change_during_the_last_read(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["u"] = FIELD
    read = h5py.Dataset.read_direct
    monkeypatch.setattr(h5py.Dataset, "read_direct", lambda *a: (truncate(path), read(*a)))
    with pytest.raises(ValueError, match=CHANGED):
        open_trajectories(path, axes=AXES)[:]


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_that_is_written_again(tmp_path, version):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    path, options = tmp_path / "a.zarr", {"zarr_format": version, "consolidated": False}
    dataset = xarray.Dataset({"u": (AXES.split(","), FIELD)})
    dataset.u.encoding["chunks"] = (12, 2, 16, 16)

    def swap():
        path.rename(tmp_path / "old.zarr")
        (tmp_path / "other.zarr").rename(path)

    dataset.to_zarr(tmp_path / "other.zarr", **options)
    for change in (
        lambda: dataset.to_zarr(path, mode="w", **options),
        lambda: (-dataset.u[12:]).to_zarr(path, region={"sample": slice(12, 24)}, **options),
        swap,
    ):
        dataset.to_zarr(path, mode="w", **options)
        data = open_trajectories(path)
        dataset.rename(u="bounds").to_zarr(path, mode="a", **options)
        np.testing.assert_array_equal(data[:12, :, 0], FIELD[:12])
        next_tick()
        change()
        with pytest.raises(ValueError, match=CHANGED):
            data[12:]


@pytest.mark.parametrize("kind", ["virtual", "link"])
def test_a_file_that_holds_another_s_values(tmp_path, kind):
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["u"] = FIELD
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["u"] = h5py.ExternalLink("values.h5", "u")
        else:
            layout = h5py.VirtualLayout(FIELD.shape, "f4")
            layout[:] = h5py.VirtualSource("values.h5", "u", FIELD.shape)
            file.create_virtual_dataset("u", layout)
    with open_trajectories(tmp_path / "a.h5", axes=AXES) as data:
        np.testing.assert_array_equal(data[:, :, 0], FIELD)
        next_tick()
        truncate(tmp_path / "values.h5")
        with pytest.raises(ValueError, match=CHANGED):
            data[:]


class Changing(cpfast.Score):
    """The absolute error, which replaces a file whenever it is computed."""

    def __init__(self, path):
        self.path = path

    def __call__(self, pred, truth):
        replace(self.path)
        return (pred - truth).abs()


def test_within_a_budget(tmp_path):
    np.save(path := tmp_path / "a.npy", FIELD)
    truth = open_trajectories(path, axes=AXES)
    with pytest.raises(ValueError, match=CHANGED):
        cpfast.calibrate(np.zeros(truth.shape), truth, 0.1, score=Changing(path), max_memory=2**17)


def test_between_a_model_s_batches(tmp_path):
    def model(history):
        replace(path)
        return history

    np.save(path := tmp_path / "a.npy", FIELD)
    data = open_trajectories(path, axes=AXES)
    with pytest.raises(ValueError, match=CHANGED):
        cpfast.calibrate_model(model, data, 0.1, history=1, batch_size=8)


def test_a_record_after_pair_has_returned(tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("h5netcdf")
    days = np.arange("2000-01-01", "2000-01-25", dtype="M8[D]").astype("M8[ns]")
    coords = {"init": days, "lead": np.array([0, 1], "m8[D]").astype("m8[ns]")}
    forecast = xarray.DataArray(FIELD, coords, ("init", "lead", "x", "y"), "u")
    forecast.to_netcdf(path := tmp_path / "a.nc")
    record = xarray.DataArray(FIELD[:, 0], {"time": days}, ("time", "x", "y"))
    pred, _ = cpfast.pair(path, record)
    np.testing.assert_array_equal(pred[:2], FIELD[:2])
    replace(path)
    with pytest.raises(ValueError, match=CHANGED):
        pred[2:].to_numpy()
