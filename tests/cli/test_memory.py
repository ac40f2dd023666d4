"""What a command holds at once does not grow with the number of samples.

benchmarks/budget.py measures the process's memory.
"""

import weakref

import h5py
import numpy as np
import pytest

from cpfast import Band, Trajectories
from cpfast.conformal.bands.thresholds import GridThresholds

BUDGET = 400_000
FILES = f"--axes sample,time,x --memory {BUDGET // 1000}kB"


@pytest.mark.parametrize("samples", [100, 1000])
def test_reads_and_live_bounds_stay_within_the_budget(run, monkeypatch, samples):
    pred, truth = np.random.default_rng(0).random((2, samples, 5, 100), np.float32)
    np.savez("runs.npz", pred=pred, truth=truth)
    reads, live, made = [], [], []
    read, bounds = Trajectories._read, GridThresholds.bounds

    def watched_read(*arguments):
        values = read(*arguments)
        reads.append(values.nbytes)
        return values

    def watched_bounds(*arguments):
        found = bounds(*arguments)
        made.extend(weakref.ref(each.untyped_storage()) for each in found)
        live.append(sum(each().nbytes() for each in made if each() is not None))
        return found

    monkeypatch.setattr(Trajectories, "_read", watched_read)
    monkeypatch.setattr(GridThresholds, "bounds", watched_bounds)
    run(f"calibrate runs.npz:pred runs.npz:truth {FILES} --out band.h5")
    run(f"evaluate band.h5 runs.npz:pred runs.npz:truth {FILES}")
    assert 4 * max(reads) <= BUDGET  # Two arrays, each with a batch read ahead.
    reads.clear()
    run(f"predict band.h5 runs.npz:pred {FILES} --out bounds.h5")
    assert max(live) > 0
    assert 2 * max(reads) + max(live) <= BUDGET
    with h5py.File("bounds.h5") as file:
        upper = pred[:, :, None] + Band.load("band.h5").radius
        np.testing.assert_allclose(file["upper"], upper, 1e-6)
