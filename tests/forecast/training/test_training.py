import math
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cpfast.forecast import build_operator, mc_dropout, rollout, train_snapshots
from processes import run_python

FIXTURES = Path(__file__).parents[2] / "fixtures"


def waves(n, seed=0):
    """Travelling waves [n, 6, 1, 16], each with its own phase."""
    phase = np.random.default_rng(seed).uniform(0, 2 * np.pi, (n, 1, 1, 1))
    return np.sin(phase + np.arange(16) * np.pi / 8 - 0.5 * np.arange(6)[:, None, None])


def operator(name="fno", **options):
    return build_operator(name, modes=(4,), width=8, in_channels=2, out_channels=1, **options)


def line():
    model = nn.utils.skip_init(nn.Conv1d, 1, 1, 1)
    nn.init.constant_(model.weight, 0.5)
    nn.init.zeros_(model.bias)
    return model


def train_line(**change):
    """The run that wrote the version-1 fixture, which stopped after its third epoch."""
    arguments = {
        "model": line(),
        "trajectories": torch.arange(24.0).reshape(4, 3, 1, 2),
        "history": 1,
        "cycles": 2,
        "epochs_per_cycle": 2,
    }
    return train_snapshots(**arguments | change)


def train_operator(name, **change):
    arguments = {"history": 2, "steps": 2, "cycles": 3, "epochs_per_cycle": 2, "batch_size": 4}
    model = operator(name, dropout=0.1)
    return train_snapshots(model, waves(6), validation=waves(3, 1), **arguments | change)


def values(training):
    return [[t.tolist() for t in model.state_dict().values()] for model in training.snapshots]


def stop_after(number):
    def callback(epoch):
        if epoch.number == number:
            raise KeyboardInterrupt

    return callback


def test_the_schedule_is_the_papers_cosine_at_every_update():
    rates = []
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        training = train_line(cycles=3, epochs_per_cycle=5, batch_size=3)
    cycle = [0.0001 + (0.01 - 0.0001) * (1 + math.cos(t / 10 * math.pi)) / 2 for t in range(10)]
    assert rates == pytest.approx(cycle * 3, rel=1e-12)
    assert [epoch.learning_rate for epoch in training.epochs] == rates[::2]
    assert [epoch.number for epoch in training.epochs if epoch.snapshot] == [5, 10, 15]
    assert len(training.snapshots) == 3
    assert training.epochs[0].validation_loss is None


def test_the_loss_is_the_rollouts_error_and_a_snapshot_ends_its_cycle():
    data = waves(5)
    training = train_line(trajectories=data, validation=data[:3], batch_size=5)

    def loss(model, truth):
        error = rollout(model, truth[:, :1], 5) - truth[:, 1:]
        return np.sqrt(np.mean(error**2, axis=(1, 2, 3))).mean() / data.std()

    for model, epoch in zip(training.snapshots, training.epochs[1::2], strict=True):
        assert epoch.validation_loss == pytest.approx(loss(model, data[:3]), rel=1e-5)
    assert training.epochs[2].loss == pytest.approx(loss(training.snapshots[0], data), rel=1e-5)


def test_short_windows_start_anywhere():
    seen, model = set(), line()
    model.register_forward_pre_hook(lambda _, args: seen.update(args[0].flatten().tolist()))
    data = torch.arange(6.0).reshape(1, 6, 1, 1)
    train_line(model=model, trajectories=data, steps=1, windows=20, normalise=False)
    assert seen == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("name", "offset", "unit"),
    [("fno", 1e5, 1e3), ("tfno", 0, 1e-6), pytest.param("uno", 0, 1, marks=pytest.mark.slow)],
)
def test_a_few_epochs_beat_persistence_in_any_units(name, offset, unit):
    data, test = offset + unit * waves(32), offset + unit * waves(8, 1)
    training = train_snapshots(
        operator(name), data, history=2, steps=1, cycles=1, epochs_per_cycle=8, batch_size=4
    )
    error = rollout(training.snapshots[-1], test[:, :2], 4) - test[:, 2:]
    assert np.abs(error).mean() < 0.3 * np.abs(test[:, 1:2] - test[:, 2:]).mean()


def test_a_constant_channel_stays_constant():
    data = np.concatenate([waves(4), np.full((4, 6, 1, 16), 0.1)], axis=2)
    model = train_line(model=nn.Conv1d(2, 2, 1), trajectories=data).snapshots[-1]
    assert np.all(rollout(model, data[:, :1], 3)[:, :, 1] == np.float32(0.1))


def test_the_seed_decides_and_the_caller_is_untouched():
    model = nn.Sequential(nn.Dropout(), line()).eval()
    first = values(train_line(model=model))
    torch.rand(1)
    state = torch.get_rng_state()
    with torch.no_grad():
        assert values(train_line(model=model, validation=waves(2))) == first
    assert values(train_line(model=model, seed=1)) != first
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.training, model[1].weight.item(), model[1].weight.grad) == (False, 0.5, None)


def test_snapshots_take_dropout_and_save_as_plain_weights(tmp_path):
    first, second = train_operator("fno", cycles=2, epochs_per_cycle=1).snapshots
    history = waves(2)[:, :2]
    assert not first.training
    assert mc_dropout(first, history, 1, samples=3).std.any()
    torch.save(second.state_dict(), tmp_path / "model.pt")
    first.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert np.array_equal(rollout(first, history, 2), rollout(second, history, 2))


@pytest.mark.parametrize(
    ("name", "stop"),
    [("fno", 2), ("tfno", 3), pytest.param("uno", 1, marks=pytest.mark.slow), ("fno", 6)],
)
def test_an_interrupted_run_resumes_to_the_same_bits(name, stop, tmp_path):
    path, resumed_epochs = tmp_path / "run.h5", []
    with pytest.raises(KeyboardInterrupt):
        train_operator(name, checkpoint=path, callback=stop_after(stop))
    written = {file: file.stat().st_ino for file in tmp_path.glob("*snapshot*")}
    resumed = train_operator(name, checkpoint=path, callback=resumed_epochs.append)
    whole = train_operator(name)
    assert values(resumed) == values(whole)
    assert resumed.epochs == whole.epochs
    assert resumed_epochs == whole.epochs[stop:]
    assert len(written) == stop // 2
    assert all(file.stat().st_ino == inode for file, inode in written.items())


@pytest.mark.slow
def test_a_kill_between_the_snapshot_and_its_epoch_loses_nothing(tmp_path):
    path = tmp_path / "run.h5"
    # The sixth write is the state of epoch 4; it follows three epochs and two snapshots.
    code = f"""
import itertools, os, runpy, signal
writes, fsync = itertools.count(1), os.fsync
os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == 6 else fsync(fd)
runpy.run_path({__file__!r})["train_line"](checkpoint={str(path)!r})
"""
    run_python(code, exit_code=-signal.SIGKILL)
    assert (tmp_path / "run.snapshot-2.h5").exists()
    epochs = []
    assert values(train_line(checkpoint=path, callback=epochs.append)) == values(train_line())
    assert [epoch.number for epoch in epochs] == [4]


@pytest.fixture
def stored(tmp_path):
    for file in FIXTURES.glob("checkpoint-v1.*"):
        shutil.copy(file, tmp_path)
    return tmp_path / "checkpoint-v1.h5"


def test_a_version_1_checkpoint_resumes(stored):
    epochs = []
    resumed, whole = train_line(checkpoint=stored, callback=epochs.append), train_line()
    assert [epoch.number for epoch in epochs] == [4]
    assert [e.loss for e in resumed.epochs] == pytest.approx([e.loss for e in whole.epochs])
    for found, expected in zip(resumed.snapshots, whole.snapshots, strict=True):
        torch.testing.assert_close(found.state_dict(), expected.state_dict())
    assert (resumed.snapshots[0].mean.item(), resumed.snapshots[0].change.item()) == (11.5, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"cycles": 3}, "cycles 2, not 3"),
        ({"max_learning_rate": 0.1}, "max_learning_rate 0.01, not 0.1"),
        ({"trajectories": torch.arange(24.0).reshape(4, 3, 1, 2).flip(0)}, "other trajectories"),
        ({"validation": waves(2)}, "other validation"),
        ({"model": nn.Conv1d(1, 1, 1)}, "other initial weights"),
        ({"model": nn.Sequential(line(), nn.Dropout())}, r"model layers; dropout rates \[\]"),
    ],
)
@pytest.mark.parametrize("only_snapshot", [False, True])
def test_another_runs_files_are_refused_and_kept(stored, change, message, only_snapshot):
    if only_snapshot:
        stored.unlink()
    before = {file: file.read_bytes() for file in stored.parent.iterdir()}
    with pytest.raises(ValueError, match=message):
        train_line(checkpoint=stored, **change)
    assert {file: file.read_bytes() for file in stored.parent.iterdir()} == before


def make_newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99


def flip_a_weight(path):
    with h5py.File(path) as file:
        offset = file["weights/model.weight"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: torch.save({}, path), "not a cpfast checkpoint"),
        (lambda path: path.with_suffix(".snapshot-1.h5").unlink(), "which is missing"),
        (make_newer, "version 99"),
        (flip_a_weight, "damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(stored, damage, message):
    damage(stored)
    with pytest.raises(ValueError, match=message):
        train_line(checkpoint=stored)


def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="diverged in epoch"):
        train_line(max_learning_rate=1e30)


def test_progress_shows_epochs_and_loss(capsys):
    train_line(progress=True)
    shown = capsys.readouterr().err
    assert "4/4" in shown
    assert "loss=" in shown


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Tanh()}, TypeError, "no parameters"),
        ({"model": nn.Conv1d(1, 1, 2)}, ValueError, "returned shape"),
        ({"history": 3}, ValueError, "has 3 frames"),
        ({"steps": 3}, ValueError, "need 4"),
        ({"validation": torch.zeros(2, 2, 1, 2)}, ValueError, "validation has 2 frames"),
        ({"validation": torch.zeros(2, 3, 2, 2)}, ValueError, "channels"),
        ({"trajectories": np.ma.masked_less(waves(2), 0)}, ValueError, "masked"),
        ({"min_learning_rate": 0.1}, ValueError, "at most"),
        ({"cycles": 0}, ValueError, "cycles is 0"),
        ({"callback": 1}, TypeError, "callback is 1"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=f"train_snapshots: .*{message}"):
        train_line(**change)
