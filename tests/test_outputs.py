"""Datasets are written as their name says, whole or not at all."""

import numpy as np
import pytest

from cpfast.workflows.outputs import names_zarr, staged

xr = pytest.importorskip("xarray")
pytest.importorskip("dask")


def write_dataset(dataset, path, *, overwrite):
    with staged(path, overwrite=overwrite) as partial:
        dataset.to_zarr(partial, zarr_format=2) if names_zarr(path) else dataset.to_netcdf(partial)


def bounds(shift=0.0):
    values = np.arange(35.0).reshape(7, 5) / 7 + shift
    days = np.datetime64("2020-01-01", "ns") + np.arange(7) * np.timedelta64(1, "D")
    lower = xr.DataArray(values, {"time": days, "place": [*"abcde"]}, attrs={"units": "K"})
    return xr.Dataset({"lower": lower}, attrs={"alpha": 0.1}).chunk(time=4)


def failing():
    def fail(block):
        raise RuntimeError("a worker failed")

    return bounds().map_blocks(fail, template=bounds())


@pytest.mark.parametrize(("name", "engine"), [("x.zarr", "zarr"), ("x.nc", "netcdf4")])
def test_an_output_is_what_its_name_says_and_is_replaced_whole(tmp_path, name, engine):
    path = tmp_path / name
    with pytest.raises(RuntimeError, match="a worker"):
        write_dataset(failing(), path, overwrite=False)
    assert not [*tmp_path.iterdir()]
    write_dataset(bounds(), path, overwrite=False)
    with pytest.raises(FileExistsError):
        write_dataset(bounds(1), path, overwrite=False)
    with pytest.raises(RuntimeError, match="a worker"):
        write_dataset(failing(), path, overwrite=True)
    xr.testing.assert_identical(xr.load_dataset(path, engine=engine), bounds())
    write_dataset(bounds(1), path, overwrite=True)
    xr.testing.assert_identical(xr.load_dataset(path, engine=engine), bounds(1))
    assert [*tmp_path.iterdir()] == [path]


def test_a_folder_that_is_no_store_is_never_replaced(tmp_path):
    (tmp_path / "x.zarr").mkdir()
    (tmp_path / "x.zarr/thesis.tex").write_text("years of work")
    with pytest.raises(IsADirectoryError, match="no zarr store"):
        write_dataset(bounds(), tmp_path / "x.zarr", overwrite=True)
    assert (tmp_path / "x.zarr/thesis.tex").read_text() == "years of work"


def test_the_name_of_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"End the name in \.zarr or \.nc"):
        write_dataset(bounds(), tmp_path / "x.grib", overwrite=False)
