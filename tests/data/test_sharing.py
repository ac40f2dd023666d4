"""Threads and forked workers read what one thread would."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cpfast import open_trajectories
from processes import in_fork

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_threads_share_trajectories_and_open_their_own(written):
    path, expected, options = written

    def work(seed):
        with open_trajectories(path, **options) as own:
            for i in np.random.default_rng(seed).integers(len(expected), size=2):
                np.testing.assert_array_equal(shared[i], expected[i])
                np.testing.assert_array_equal(own[i], expected[i])

    with open_trajectories(path, **options) as shared, ThreadPoolExecutor(4) as pool:
        assert len([*pool.map(work, range(4))]) == 4


@pytest.mark.parametrize("written", ["netcdf4", "zarr_zipped", "plain_hdf5", "npz"], indirect=True)
def test_a_fork_while_another_thread_reads(written):
    path, expected, options = written
    stop = threading.Event()

    def keep_reading():
        while not stop.wait(1e-4):
            np.testing.assert_array_equal(data[:], expected)

    def check():
        np.testing.assert_array_equal(data[:], expected)
        data.close()

    with open_trajectories(path, **options) as data, ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            for _ in range(4):
                assert in_fork(check) == 0
        finally:
            stop.set()
        reader.result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_in_a_child_of_a_threaded_parent(tmp_path, dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        values = torch.randn(4, 2**16, generator=torch.Generator().manual_seed(0)).to(dtype)
        expected = values.float().numpy()
        torch.save(values, tmp_path / "a.pt")
        data = open_trajectories(tmp_path / "a.pt", axes="sample,x")
        assert data[1, 0, 0, 5].item() == expected[1, 5]
        assert in_fork(lambda: np.testing.assert_array_equal(data[:, 0, 0], expected)) == 0
    finally:
        torch.set_num_threads(before)
