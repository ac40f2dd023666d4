"""Calls from several threads, in forked workers, and at absurd sizes."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cpfast
from cpfast import build_operator, ensemble, mc_dropout, record_paths, rollout, train_snapshots
from cpfast.forecast.randomness import Draws, Stream
from processes import run_python

HISTORY = torch.linspace(-1, 1, 16).view(2, 1, 1, 8)
TRAJECTORIES = torch.linspace(0, 9, 96).sin().view(4, 3, 1, 8)
train = partial(train_snapshots, history=1, cycles=2, epochs_per_cycle=1, windows=1, progress=False)


def operator(name="fno", **options):
    return build_operator(name, modes=(4,), width=4, in_channels=1, out_channels=1, **options)


class Own(nn.Module):
    def __init__(self, during=lambda: None):
        super().__init__()
        self.first, self.last = nn.Conv1d(1, 4, 1), nn.Conv1d(4, 1, 1)
        self.norm, self.drop, self.during = nn.BatchNorm1d(4), nn.Dropout(0.2), during

    def forward(self, x):
        self.during()
        return self.last(self.drop(self.norm(self.first(x))))


class Closed(Own):
    """Its closure leads to the model itself, even from a copy."""

    def __init__(self):
        super().__init__()
        self.body = lambda x: Own.forward(self, x)

    def forward(self, x):
        return self.body(x)


def attention():
    return nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, batch_first=True)


def state(model):
    layers = [
        (m.training, sorted(vars(m)), list(m._modules), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    flags = torch.backends.cudnn.enabled, torch.backends.cuda.matmul.allow_tf32
    values = [each.tolist() for each in (*model.parameters(), *model.buffers())]
    return repr(model), layers, values, flags, sys.stdout, torch.get_rng_state().tolist()


CALLS = [
    lambda m: rollout(m, HISTORY, 3),
    lambda m: rollout(m, HISTORY, 2, fast=False, adapt=lambda _, x: m(x)),
    lambda m: mc_dropout(m, HISTORY, 2, samples=3, rate=0.1, seed=1).std,
    lambda m: mc_dropout(m, HISTORY, 2, samples=3, rate=0.5, seed=2, fast=False).std,
    lambda m: ensemble([m, nn.Tanh(), m], HISTORY, 2).std,
    lambda m: torch.tensor([epoch.loss for epoch in train(m, TRAJECTORIES, seed=3).epochs]),
    lambda m: next(operator("uno", seed=4).parameters()),
]


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize(
    "build", [operator, partial(operator, dropout=0.1), Own, Closed, attention]
)
def test_any_mix_of_calls_on_one_model_gives_the_serial_results(build):
    model = build()
    # A copy of `Closed` would train the original, with or without threads.
    calls = CALLS[:5] if build is Closed else CALLS
    before, serial = state(model), [call(model) for call in calls]
    order = random.Random(0).choices(range(len(calls)), k=24)
    with ThreadPoolExecutor(4) as pool:
        for index, result in zip(order, pool.map(lambda i: calls[i](model), order), strict=True):
            assert torch.equal(result, serial[index]), index
    assert state(model) == before


@pytest.mark.parametrize("index", [0, 2, 3, 4, 5])
def test_a_call_and_another_threads_generator_do_not_disturb_each_other(index):
    meeting, waits = threading.Barrier(2, timeout=20), []

    def pause():
        for _ in range(waits.pop() if waits else 0):
            meeting.wait()

    model = Own(pause)
    alone = CALLS[index](model)
    before, expected = state(model), torch.rand(6, generator=torch.Generator().manual_seed(5))
    waits.append(2)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(CALLS[index], model)
        meeting.wait()
        during = torch.get_rng_state().tolist()
        torch.manual_seed(5)
        first = torch.rand(3)
        meeting.wait()
        assert torch.equal(running.result(), alone)
    assert (during, state(model)[:-1]) == (before[-1], before[:-1])
    assert torch.equal(torch.cat([first, torch.rand(3)]), expected)


SHARED = {}


def call_shared(x):
    return SHARED["model"](x)


class Holder:
    def __init__(self, model):
        self.model = model

    def step(self, x):
        return self.model(x)


@pytest.mark.parametrize(
    "through",
    [
        lambda model: lambda x: model(x),
        lambda model: partial(nn.Module.__call__, model),
        lambda model: Holder(model).step,
        lambda model: cpfast.wrap(model.forward),
        lambda _: call_shared,
    ],
)
def test_a_function_waits_for_the_model_that_it_calls(through, monkeypatch):
    waiting = []

    def start_a_rollout():
        if not waiting:
            waiting.append(pool.submit(rollout, through(model), HISTORY, 1))
            wait(waiting, timeout=0.05)  # Its chance to run while the dropout is on.

    model = Own().eval()
    monkeypatch.setitem(SHARED, "model", model)
    expected, model.during = model(HISTORY[:, 0]), start_a_rollout
    with ThreadPoolExecutor(1) as pool:
        mc_dropout(model, HISTORY, 1, samples=2, rate=0.5, batch_size=4)
    assert torch.equal(waiting[0].result()[:, 0], expected)


def test_calls_on_different_models_do_not_wait():
    meeting = threading.Barrier(2, timeout=20)
    first, second = Own(meeting.wait), Own(meeting.wait)
    with ThreadPoolExecutor(2) as pool:
        preds = pool.map(lambda model: rollout(model, HISTORY, 1, batch_size=2), (first, second))
        assert [pred.shape for pred in preds] == [HISTORY.shape] * 2


def test_a_model_runs_in_eval_mode_and_gets_each_layers_mode_back():
    model = Closed()
    model.drop.eval()
    pred = rollout(model, HISTORY, 1)
    assert (model.training, model.norm.training, model.drop.training) == (True, True, False)
    assert torch.equal(pred[:, 0], model.eval()(HISTORY[:, 0]))


def test_a_train_method_of_the_models_own_is_called_and_undone():
    class Merging(nn.Module):
        gain = 1

        def train(self, mode=True):
            self.gain = 1 if mode else 2
            return super().train(mode)

        def forward(self, x):
            return self.gain * x

    model = nn.Sequential(Merging())
    assert torch.equal(rollout(model, HISTORY, 1), 2 * HISTORY)
    assert model[0].gain == 1


def fixed_noise(x):
    torch.manual_seed(1)
    return torch.randn(x.shape[1:])


def test_a_model_that_seeds_itself_gets_its_own_numbers():
    def adapt(model, x):
        return 0 * model(x) + fixed_noise(x)

    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="rollouts were equal"):
        forecast = mc_dropout(nn.Dropout(), HISTORY, 1, samples=2, seed=0, adapt=adapt)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(forecast.mean[1, 0], fixed_noise(HISTORY[:, 0]))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(5),
        lambda: torch.rand_like(torch.ones(4)),
        lambda: torch.randperm(9),
        lambda: nn.functional.dropout(torch.ones(40), 0.3),
        lambda: nn.Linear(3, 3).weight,
    ],
)
def test_a_private_stream_has_the_bits_of_the_global_generator(draw):
    results = []
    for draws in (Draws.PRIVATE, Draws.GLOBAL):
        with Stream(7).drawing(draws):
            results.append([draw(), draw()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_replays_the_masks_of_checkpointed_activations(reentrant):
    class Replayed(Own):
        def forward(self, x):
            hidden = self.norm(self.first(x))
            return self.last(checkpoint(self.drop, hidden, use_reentrant=reentrant))

    plain, replayed = Own(), Replayed()
    replayed.load_state_dict(plain.state_dict())
    losses = [[e.loss for e in train(m, TRAJECTORIES).epochs] for m in (plain, replayed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_a_run_does_not_replace_a_checkpoint_that_another_has_begun(tmp_path):
    path = tmp_path / "run.h5"
    with pytest.raises(FileExistsError, match="another run has written"):
        train(Own(lambda: path.write_text("theirs")), TRAJECTORIES, checkpoint=path)
    assert path.read_text() == "theirs"


FORKS = """
import multiprocessing, torch, cpfast
torch.set_num_threads(2)
truth = torch.randn(40, 2, 1, 64, 64)
model = torch.nn.Conv2d(2, 1, 3, padding=1)

def work(_):
    streamed = cpfast.Calibrator(0.1, max_samples=40).update(truth * 0, truth).band()
    fitted = cpfast.calibrate(truth * 0, truth, 0.1, fit_scale="profile")
    std = cpfast.mc_dropout(model, truth, 1, samples=2, rate=0.1, seed=0).std
    values = streamed.radius, fitted.radius, cpfast.rollout(model, truth, 2), std
    return torch.stack([each.abs().mean() for each in values]).tolist()

expected = work(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    torch.testing.assert_close(pool.map_async(work, [0]).get(60), [expected], rtol=1e-4, atol=0)
"""


def test_a_forked_worker_gets_a_result_after_a_threaded_call():
    run_python(FORKS)


@pytest.mark.parametrize(
    "call",
    [
        lambda: rollout(nn.Tanh(), HISTORY, 10**9),
        lambda: rollout(nn.Tanh(), torch.zeros(1, 1, 1, 1).expand(99, 1, 1, 10**6), 10**7),
        lambda: mc_dropout(nn.Dropout(), HISTORY, 1, samples=10**12),
        lambda: build_operator("fno", modes=(9999,) * 3, width=99, in_channels=1, out_channels=1),
        lambda: build_operator("uno", modes=(8,), width=10**9, in_channels=1, out_channels=1),
        lambda: train_snapshots(Own(), TRAJECTORIES, history=1, windows=10**12),
        lambda: train_snapshots(Own(), TRAJECTORIES, history=1, cycles=10**12),
        lambda: cpfast.navier_stokes_symmetries(shifts=10**9),
        lambda: cpfast.Transform.identity(ndim=10**9),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises(ValueError, match="past the limit of"):
        call()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.neuraloperator2
def test_an_infinite_input_is_never_made_finite(seed):
    model = build_operator("fno", modes=(4,), width=2, in_channels=1, out_channels=1, seed=seed)
    history = HISTORY.clone()
    history[0, 0, 0, seed] = (-1) ** seed * torch.inf
    with record_paths() as paths:
        pred = rollout(model, history, 2)
    assert paths[0].fast
    assert torch.equal(pred.isfinite(), rollout(model, history, 2, fast=False).isfinite())


def test_an_unknown_version_of_neuraloperator_runs_as_it_is(monkeypatch):
    model = operator()
    monkeypatch.setattr("neuralop.__version__", "0.3.0")
    with record_paths() as paths:
        pred = rollout(model, HISTORY, 2)
    assert (paths[0].fast, "version 0.3.0" in paths[0].reason) == (False, True)
    assert torch.equal(pred, rollout(model, HISTORY, 2, fast=False))
