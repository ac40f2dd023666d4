"""Commands that run at once on one file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from cpfast import Monitor
from cpfast.workflows.inputs import Files
from cpfast.workflows.monitoring import check_files


def test_two_updates_of_a_monitor_both_count(run, monkeypatch):
    np.save("inputs.npy", np.random.default_rng(0).normal(size=(30, 8)))
    run("monitor fit inputs.npy --axes sample,x --out monitor.h5")
    Path("link.h5").symlink_to("monitor.h5")
    load, both_loaded = Monitor.load, threading.Barrier(2)

    def load_and_wait(path):
        """Without a lock, both would go on from the same state."""
        monitor = load(path)
        with suppress(threading.BrokenBarrierError):
            both_loaded.wait(0.5)
        return monitor

    def update(name):
        files = Files("inputs.npy", axes="sample,x")
        return check_files(Path(name), files, update=True, quiet=True).monitor.time

    monkeypatch.setattr(Monitor, "load", load_and_wait)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(update, ["monitor.h5", "link.h5"])) == [30, 60]
    assert load("monitor.h5").time == 60
