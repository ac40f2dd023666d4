"""The file behind another library's lazy array must not change while it is read."""

import os

import h5py
import numpy as np
import pytest

from cpfast.arrays.lazy import LazyArray

VALUES = np.arange(4000.0).reshape(4, 1000)


def mapped(path):
    np.save(path, VALUES)
    return np.load(path, mmap_mode="r")


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["u"] = VALUES
    return h5py.File(path)["u"]


def netcdf(path):
    xarray = pytest.importorskip("xarray")
    xarray.DataArray(VALUES, name="u").to_netcdf(path)
    return xarray.open_dataarray(path, engine="netcdf4")


@pytest.mark.parametrize("saved", [mapped, hdf5, netcdf])
def test_a_truncated_file_is_refused(tmp_path, saved):
    array = LazyArray.of("truth", saved(path := tmp_path / "a.npy"))
    np.testing.assert_array_equal(array.read([slice(2)]), VALUES[:2])
    os.truncate(path, 1000)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        array.read([slice(2, 4)])
