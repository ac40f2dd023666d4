"""The file that `predict` writes, as other programs and cpfast itself read it."""

import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from cpfast import calibrate, open_trajectories
from cpfast.arrays.lazy import LazyArray

PRED = np.arange(20.0 * 2 * 300).reshape(20, 2, 300)


def test_bounds_need_no_xarray_gain_no_labels_and_keep_their_digests(run, monkeypatch):
    for name in ("xarray", "netCDF4", "pandas"):
        monkeypatch.setitem(sys.modules, name, None)
    np.save("pred.npy", PRED)
    calibrate(PRED[:, :, None], PRED[:, :, None] + 1).save("band.h5")
    run("predict band.h5 pred.npy --axes sample,time,x --out new.h5")
    with open_trajectories("new.h5") as data:
        assert_allclose(data[:], np.stack([PRED - 1, PRED + 1], 2), atol=1e-12)
        assert LazyArray.of("bounds", data).labels.coords.keys() <= {"channel", "variable"}
    with h5py.File("new.h5") as file:
        offset = file["upper"].id.get_offset()
    damaged = bytearray(Path("new.h5").read_bytes())
    damaged[offset + 100] ^= 1
    Path("new.h5").write_bytes(damaged)
    with pytest.raises(ValueError, match="damaged"), open_trajectories("new.h5") as data:
        data[:]


def test_coordinates_of_every_kind_come_back(run):
    xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")
    coords = {
        "init": xr.date_range("2020-02-27", periods=20, calendar="noleap", use_cftime=True),
        "station": ["Oslo", "Tromsø", "Å"],
        "height": ((), 2.0, {"units": "m"}),
        "coastal": ("station", [0, 1, 1]),
        "code": ("station", ["a", "bb", "c"]),
        "source": "model",
    }
    pred = xr.DataArray(PRED[..., :3], coords, ("init", "lead", "station"), "t")
    pred.to_netcdf("pred.nc")
    calibrate(pred, pred + 1).save("band.h5")
    run("predict band.h5 pred.nc --out new.h5")
    upper = xr.load_dataset("new.h5", engine="netcdf4").upper
    xr.testing.assert_allclose(upper.squeeze(drop=True), pred + 1)
    assert upper.height.attrs == {"units": "m"}
    with open_trajectories("new.h5") as data:
        assert_allclose(data[:][:, :, 1], pred + 1)
