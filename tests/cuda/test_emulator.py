"""The emulator runs sound kernels rightly and stops faulty ones; see emulator/examples.cu."""

import subprocess

import numpy as np
import pytest

from interpreter import BUILT
from kernel_support import emulator

THREADS = np.arange(64)
WARPS = THREADS.reshape(2, 32)
SEEDS = range(5)


@pytest.fixture
def run():
    emulator()  # It skips the test if nothing is built.

    def run(name, seed):
        command = [BUILT / "emulator_examples", name, str(seed)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def values(result):
    assert result.returncode == 0, result.stderr
    return [int(word) for word in result.stdout.split()]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("reverse", THREADS[::-1]),
        ("reverse_each_warp", WARPS[:, ::-1]),
        ("warp_sums", WARPS.sum(1).repeat(32)),
        ("warp_scan", WARPS.cumsum(1)),
        ("votes", (WARPS < 40).sum(1).repeat(32)),
        ("matches", np.maximum(WARPS // 5 * 5 - WARPS[:, :1], 0) + 1),
        ("block_votes", np.full(64, 0b10)),
    ],
)
def test_sound_kernels_give_the_same_result_in_any_order(run, name, expected):
    for seed in SEEDS:
        assert values(run(name, seed)) == expected.ravel().tolist()


def test_the_seed_shuffles_blocks_and_threads(run):
    orders = [values(run("arrivals", seed)) for seed in SEEDS]
    assert all(sorted(order) == THREADS.tolist() for order in orders)
    assert len({tuple(thread // 8 for thread in order) for order in orders}) == len(SEEDS)
    assert len({tuple(thread % 8 for thread in order) for order in orders}) == len(SEEDS)
    assert values(run("arrivals", 0)) == orders[0]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("no_barrier_before_read", "missing barrier"),
        ("warp_barrier_between_warps", "missing barrier"),
        ("no_warp_barrier", "missing barrier"),
        ("no_barrier_before_reuse", "missing barrier"),
        ("no_barrier_after_atomics", "missing barrier"),
        ("early_return", "divergent barrier"),
        ("two_barriers", "divergent barrier"),
        ("absent_lane", "divergent warp"),
        ("unset_shared", "uninitialised read"),
        ("past_shared", "out of bounds in shared memory"),
        ("read_past_end", "out of bounds in global memory: a read"),
        ("write_before_start", "out of bounds in global memory: a write"),
        ("write_to_input", "out of bounds in global memory: a write"),
        ("misaligned_load", "misaligned access of 16 bytes"),
        ("many_blocks", "more than 2^31 - 1 blocks"),
        ("many_threads", "too many threads"),
        ("much_shared", "too much shared memory"),
    ],
)
def test_faults_are_caught_in_any_order(run, name, complaint):
    for seed in SEEDS:
        result = run(name, seed)
        assert result.returncode == 1
        assert complaint in result.stderr


def test_the_real_kernels_are_watched():
    """An output whose address is off by one byte is a fault, which leaves the emulator usable."""
    emulated = emulator()
    values, scores = np.ones(8, np.float32), np.zeros(9, np.float32)
    absent = (0, 0, 0, 0)
    source = (1, 8, 0, 0, [(values.ctypes.data, 0, 8, 1), absent, absent, absent, absent])
    context = (0, 0, None, "auto", {})
    with pytest.raises(RuntimeError, match="scores failed: misaligned access"):
        emulated.scores(context, source, scores.ctypes.data + 1)
    emulated.scores(context, source, scores.ctypes.data)
    assert scores[:8].tolist() == values.tolist()
