import json
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from torch.utils.data import DataLoader

from cpfast.data import open_trajectories
from cpfast.data.opening import describe


def test_the_values_come_out_in_order(written):
    path, expected, options = written
    with open_trajectories(path, **options) as data:
        assert (len(data), data.shape) == (len(expected), expected.shape)
        assert (len(data.channels), len(data.axes)) == (expected.shape[2], expected.ndim)
        assert data[:].dtype == data.dtype
        np.testing.assert_array_equal(data[:].numpy(), expected, strict=True)


@settings(max_examples=15)
@given(draw=st.data())
def test_any_index_reads_what_numpy_would(written, draw):
    path, expected, options = written
    with open_trajectories(path, **options) as data:
        index = draw.draw(basic_indices(expected.shape))
        np.testing.assert_array_equal(data[index].numpy(), expected[index], strict=True)
        samples = draw.draw(st.lists(st.integers(-len(data), len(data) - 1), max_size=6))
        np.testing.assert_array_equal(data[samples, 1:].numpy(), expected[samples, 1:], strict=True)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_and_pickled_copies_read_an_open_file(written):
    path, expected, options = written
    with open_trajectories(path, **options) as data:
        data[0]
        loader = DataLoader(data, 3, num_workers=1, multiprocessing_context="fork", timeout=60)
        np.testing.assert_array_equal(torch.cat(list(loader)), expected)
        with pickle.loads(pickle.dumps(data)) as copy:
            np.testing.assert_array_equal(copy[-1], expected[-1])


def test_describe_gives_plain_data(written):
    description = describe(written[0])
    assert json.loads(json.dumps(description))["variables"] == description["variables"] != {}
    assert not any(name.startswith("#") for name in description["variables"])


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_truncated_file_is_one_line(written, tmp_path, share):
    path, _, options = written
    if path.is_dir():
        path = max(
            (file for file in path.rglob("*") if file.is_file()), key=lambda f: f.stat().st_size
        )
    cut = tmp_path / path.name
    cut.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=re.escape(path.name)) as error:
        open_trajectories(cut, **options)
    assert "\n" not in str(error.value)
    if share >= 0.5 and not written[0].is_dir():  # Less may not even show the format.
        assert "truncated or damaged" in str(error.value)


@pytest.mark.parametrize(
    ("written", "channels", "axes"),
    [
        ("netcdf4", ("t2m", "z[500]", "z[850]"), ("lon", "lat")),
        ("pdebench_incompressible", ("velocity[0]", "velocity[1]", "particles"), ("x", "y")),
        ("pdebench_darcy", ("tensor",), ("x", "y")),
        ("pdearena", ("u", "vx", "vy"), ("x", "y")),
    ],
    indirect=["written"],
)
def test_channels_and_axes_are_named(written, channels, axes):
    data = open_trajectories(written[0])
    assert data.channels == channels
    assert data.axes == ("sample", "time", "channel", *axes)


@pytest.mark.parametrize(
    ("written", "variables", "channels"),
    [
        ("the_well_folder", ["stress", "tide"], [5, 6, 7, 8, 2]),
        ("the_well_folder", "tide", [2]),
        ("the_well_folder", "t1_fields", [3, 4]),
        ("pdearena", "vy,valid/u", [2, 0]),
        ("pdebench_groups", "data", [0, 1, 2]),
    ],
    indirect=["written"],
)
def test_variables_choose_and_order_the_channels(written, variables, channels):
    path, expected, _ = written
    data = open_trajectories(path, variables=variables)
    np.testing.assert_array_equal(data[:], expected[:, :, channels])


@pytest.mark.parametrize("split", ["train", "test"])
def test_public_neuraloperator_files(public_data, split):
    burgers, darcy = (
        public_data / "neuraloperator" / f"{name}_{split}_16.pt" for name in ("burgers", "darcy")
    )
    data = open_trajectories(burgers)
    assert torch.equal(data[:], torch.load(burgers)["y"][:, :, None])
    assert (data.dtype, data.metadata["steady"]) == (torch.float64, False)
    data, stored = open_trajectories(darcy), torch.load(darcy)
    assert torch.equal(data[:, :, 0], torch.stack([stored["x"].float(), stored["y"]], 1))
    assert data.metadata["steady"]


def test_public_sea_temperature(public_data):
    xr = pytest.importorskip("xarray")
    forecasts = public_data / "climpred" / "CESM-DP-LE.SST.eastern_pacific.nc"
    data = open_trajectories(forecasts)
    assert data.shape == (64, 10, 1, 37, 26)
    assert data[3, 2].isnan().sum() == 10
    np.testing.assert_array_equal(data[:, :, 0], xr.load_dataset(forecasts).SST)
    assert open_trajectories(forecasts, variables="TAREA").shape == (1, 1, 1, 37, 26)
    assert describe(forecasts)["variables"]["SST"]["dimensions"] == ["init", "lead", "nlat", "nlon"]

    reference = public_data / "climpred" / "FOSI.SST.eastern_pacific.nc"
    assert open_trajectories(reference).shape == (1, 68, 1, 37, 26)
    assert open_trajectories(reference, axes="sample,nlat,nlon").shape == (68, 1, 1, 37, 26)
