"""A lazy array's blocks are what xarray selects, and little else is read for them."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cpfast.arrays.lazy import LazyArray, is_lazy
from cpfast.labels.labels import labels_of
from cpfast.samples.aligning import aligned

xr = pytest.importorskip("xarray")

VALUES = np.arange(6 * 5 * 12.0).reshape(6, 5, 12)
ARRAY = xr.DataArray(VALUES, {"init": range(6), "lat": range(5), "lon": range(0, 360, 30)})


class Counted:
    shape, dtype = VALUES.shape, VALUES.dtype

    def __init__(self):
        self.sizes = []

    def __getitem__(self, key):
        self.sizes.append(VALUES[key].size)
        return VALUES[key]


@given(st.data())
def test_any_block_of_a_realigned_array(data):
    orders = {dim: data.draw(st.permutations(range(n))) for dim, n in ARRAY.sizes.items()}
    stored = ARRAY.isel(orders).transpose(*data.draw(st.permutations(ARRAY.dims)))
    block = tuple(data.draw(st.slices(n)) for n in ARRAY.shape)
    lazy = LazyArray.of("truth", stored.rename(init="time", lon="longitude"))
    lazy = aligned("truth", lazy, labels_of("pred", ARRAY), False)
    assert_array_equal(lazy.read(block), VALUES[block], strict=True)
    plain = LazyArray.of("truth", Counted())
    plain = plain.select(dict(zip(plain.labels.dims, map(np.array, orders.values()), strict=True)))
    assert_array_equal(plain.read(block), ARRAY.isel(orders).values[block], strict=True)


def test_a_flip_is_one_read_and_a_roll_at_most_two():
    source = Counted()
    lazy = LazyArray.of("truth", source)
    lazy = lazy.select({"axis 1": slice(None, None, -1), "axis 2": np.roll(range(12), 6)})
    assert source.sizes == []
    for columns, sizes in ((slice(None), [48]), (slice(4), [16]), (slice(4, 8), [8, 8])):
        source.sizes.clear()
        block = (slice(2), slice(1, 3), columns)
        assert_array_equal(lazy.read(block), np.roll(VALUES[:, ::-1], 6, 2)[block])
        assert source.sizes == sizes


def test_each_kind_of_stored_array(tmp_path):
    zarr, _ = pytest.importorskip("zarr"), pytest.importorskip("dask")
    ARRAY.to_netcdf(tmp_path / "a.nc")
    with h5py.File(tmp_path / "a.h5", "w") as file, xr.open_dataarray(tmp_path / "a.nc") as backed:
        file["a"] = VALUES
        stored = [file["a"], zarr.array(VALUES), ARRAY.chunk(init=2), backed]
        held = [VALUES, torch.from_numpy(VALUES), ARRAY]
        for array in stored + held:
            lazy = LazyArray.of("pred", array)
            assert lazy.named == isinstance(array, xr.DataArray)
            flipped = lazy.select({lazy.labels.dims[2]: np.array([11, 0])})
            assert_array_equal(flipped.read([slice(1, 4)]), VALUES[1:4, :, [11, 0]])
        assert [*map(is_lazy, stored + held)] == [True] * 4 + [False] * 3


def test_a_mask_has_length_1_where_it_lacks_a_dimension():
    mask = LazyArray.of("mask", ARRAY[0, ::-1, 0])
    placed = aligned("mask", mask, labels_of("pred", ARRAY), False, broadcast=True)
    assert_array_equal(placed.read(), VALUES[:1, :, :1], strict=True)
