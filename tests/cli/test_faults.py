import errno
import os
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

from cpfast import Band, Calibrator, calibrate
from cpfast.storage import files
from processes import run_python

DATA = "runs.npz:pred runs.npz:truth --axes sample,x"
PREDICT = "predict band.h5 runs.npz:pred --axes sample,x"


@pytest.fixture
def earlier(run):
    """Inputs, a band and an earlier output, which must all be as they were after the test."""
    pred, truth = np.random.default_rng(0).normal(size=(2, 20, 5000)).astype(np.float32)
    np.savez("runs.npz", pred=pred, truth=truth)
    for name in ("band.h5", "out.h5"):
        calibrate(pred, truth).save(name)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    yield pred, truth
    assert {path: path.read_bytes() for path in before} == before


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # A module imported meanwhile would leave its bytecode cut short, for every later run.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def leftovers():
    return list(Path().glob(".partial*"))


@pytest.mark.parametrize("line", [f"calibrate {DATA}", PREDICT])
def test_an_existing_file_is_replaced_only_on_request(run, earlier, line):
    assert "--overwrite" in run(f"{line} --out out.h5", code=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("room", [0, 3000, 30000])
@pytest.mark.parametrize(
    "line", [f"calibrate {DATA}", PREDICT, "generate --samples 9 --resolution 32 --frames 1"]
)
def test_a_full_disk(run, earlier, line, room):
    with room_for(room):
        message = run(f"{line} --out out.h5 --overwrite", code=1)
    assert f"cannot write out.h5: {os.strerror(errno.EFBIG)}" in message
    assert not leftovers()


@pytest.mark.filterwarnings("error")
def test_a_save_fails_cleanly_wherever_the_room_ends(run, earlier):
    calibrator = Calibrator(max_samples=20).update(*earlier)
    calibrator.save("whole.h5")
    size = Path("whole.h5").stat().st_size
    for room in [*range(0, size, size // 40), size - 1]:
        with pytest.raises(OSError, match="cannot write"), room_for(room):
            calibrator.save("out.h5", overwrite=True)
    assert not leftovers()


def test_ctrl_c_at_any_write_of_a_save(run, earlier):
    """The signal arrives inside the call from HDF5, where an exception could get lost."""
    for target in range(1, 1000):
        calls = 0

        def interrupt(frame, event, _, target=target):
            nonlocal calls
            if event == "call" and frame.f_code is files._Sink.write.__code__:
                calls += 1
                if calls == target:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

        band, usual = Band.load("band.h5"), signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setprofile(interrupt)
        try:
            band.save("new.h5")
            break
        except KeyboardInterrupt:
            assert not Path("new.h5").exists()
            assert not leftovers()
        finally:
            sys.setprofile(None)
            signal.signal(signal.SIGINT, usual)
    assert calls == target - 1 > 3


# The command, with a signal to itself once part of its output is written.
SIGNALLED = """
import os, signal, sys
from cpfast import cli
from cpfast.storage import files
signal.signal(signal.SIGINT, signal.default_int_handler)
files.StoredFile.check = lambda file: os.kill(os.getpid(), int(sys.argv[1]))
cli.main(sys.argv[2:])
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_during_a_save_leaves_the_old_file(earlier, number, code):
    line = f"{number:d} {PREDICT} --memory 600kB --out out.h5 --overwrite"
    done = run_python(SIGNALLED, *line.split(), exit_code=code)
    assert Band.load("out.h5").field_shape == (5000,)
    if number == signal.SIGINT:
        assert done.stderr.strip() == "Interrupted. What was already saved is whole."
        assert not leftovers()
    else:
        assert leftovers()[0].stat().st_size > 0


def test_truncated_foreign_newer_and_impossible_files(run, earlier):
    whole = Path("band.h5").read_bytes()
    Path("cut.h5").write_bytes(whole[: len(whole) // 2])
    Path("cut.npz").write_bytes(Path("runs.npz").read_bytes()[:9000])
    Path("text.h5").write_text("a,b\n1,2\n")
    Path("newer.h5").write_bytes(whole)
    with h5py.File("newer.h5", "r+") as file:
        file.attrs["format_version"] = 99
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("u", (2**40, 2**20), "f4", chunks=(1, 1024))
    for name, message in {"cut.h5": "damaged", "text.h5": "text.h5", "newer.h5": "Upgrade"}.items():
        assert message in run(f"evaluate {name} {DATA}", code=1)
        assert message in run(f"inspect {name}", code=1)
    inputs = {
        "cut.npz": "damaged",
        "text.h5": "no format",
        "huge.h5": "limit",
        "band.h5": "not traj",
    }
    for name, message in inputs.items():
        assert message in run(
            f"calibrate {name} {name} --axes sample,x --out out.h5 --overwrite", code=1
        )
