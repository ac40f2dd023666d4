"""Models that keep something between their calls, against a loop on a fresh copy."""

import copy
import pickle
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import cpfast
from cpfast import rollout, wrap
from cpfast.forecast import hidden_state

close = torch.testing.assert_close
STEPS, X = 3, 2048  # Too many points for 12 samples to skip the trial step.


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.h = nn.Conv1d(2, 1, 3, padding=1), None

    def forward(self, x):
        self.h = self.mix(torch.cat([x, 0 * x if self.h is None else self.h], 1)).tanh()
        return x + self.h


class Creates(nn.Module):
    def forward(self, x):
        self.total = getattr(self, "total", 0) + x
        return self.total.sin()


class Buffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("clock", torch.tensor([1.0, torch.nan]))
        self.register_buffer("h", torch.ones(1, 1, 1))

    def forward(self, x):
        self.clock += 1
        self.h = self.h / 2 + x
        return self.h.sin() * self.clock[0]


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = {"past": deque([0.5], 2), "own": SimpleNamespace(count=np.zeros(1), all=[])}

    def forward(self, x):
        self.kept["past"].append(x)
        self.kept["own"].all.append(1)
        self.kept["own"].count += 1
        return (
            x.cos()
            + self.kept["past"][0] * len(self.kept["own"].all) / self.kept["own"].count[0] ** 2
        )


class Swaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.average = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1)

    def forward(self, x):
        self.mix.weight.data, self.average = self.average, self.mix.weight.data
        self.mix.bias.data.add_(1)
        return self.mix(x)


class Learns(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.optimiser = torch.optim.Adam(self.parameters(), 0.1, fused=True)

    def forward(self, x):
        with torch.enable_grad():
            self.gain.square().sum().backward()
        self.optimiser.step()
        return x * self.gain


class Plain:
    def __init__(self):
        self.h = 1

    def __call__(self, x):
        self.h = self.h / 2 + x
        return self.h


@torch.no_grad()
def loop(model, history):
    model, frames = copy.deepcopy(model), [history[:, 0]]
    for _ in range(STEPS):
        frames.append(model(frames[-1]))
    return torch.stack(frames[1:], 1)


@pytest.mark.parametrize(("n", "size"), [(12, 4), (12, 5), (12, None), (1, None)])
@pytest.mark.parametrize("kind", [Rebinds, Creates, Buffer, Containers, Swaps, Learns, Plain])
def test_each_batch_starts_from_the_model_as_it_was_given(kind, n, size):
    model, history = kind(), torch.randn(n, 1, 1, X)
    expected, before = loop(model, history), pickle.dumps(model)
    close(rollout(model, history, STEPS, batch_size=size), expected)
    assert pickle.dumps(model) == before


@pytest.mark.filterwarnings("ignore:.*equal")
@pytest.mark.parametrize("size", [1, 5, None])
def test_so_does_each_member(size):
    model, history = Rebinds(), torch.randn(3, 1, 1, X)
    options = {"steps": STEPS, "batch_size": size}
    same = [cpfast.Transform.identity(ndim=1)] * 2
    means = [
        cpfast.ensemble([model, wrap(model), lambda x: model(x)], history, **options).mean,
        cpfast.mc_dropout(model, history, samples=3, rate=1e-12, **options).mean,
        cpfast.symmetry_average(model, history, transforms=same, **options).mean,
        cpfast.sample(model, history, members=3, **options).array[:, 2],
        rollout(nn.Identity(), history, adapt=lambda _, x: model(x), **options),
    ]
    close(means, [loop(model, history)] * 5)
    assert model.h is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_and_a_method_are_put_back():
    history, plain = torch.randn(5, 1, 1, 4), Plain()
    scripted = torch.jit.script(nn.Sequential(Buffer()))
    close(rollout(scripted, history, STEPS, batch_size=2), loop(Buffer(), history))
    for model in (plain.__call__, wrap(plain.__call__, arrays="numpy")):
        close(rollout(model, history, STEPS, batch_size=2), loop(Plain(), history))


@pytest.mark.filterwarnings("ignore:.*equal")
@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("resets", [False, True])
def test_a_state_that_was_spun_up_on_the_samples_stays_with_them(size, resets):
    class Resets(Rebinds):
        def forward(self, x):
            self.h = self.h if len(self.h) == len(x) else None
            return super().forward(x)

    model, history = Resets() if resets else Rebinds(), torch.randn(12, 1, 1, X)
    model.h = torch.randn(12, 1, X)
    expected = loop(model, history)
    close(rollout(model, history, STEPS, batch_size=size), expected)
    close(cpfast.sample(model, history, STEPS, members=2, batch_size=size).array[:, 1], expected)


@pytest.mark.parametrize("kind", [Rebinds, Plain])
def test_threads_may_share_a_model_with_a_state(kind):
    def adapt(model, x):
        time.sleep(0.001)  # The other threads' chance to run.
        return model(x)

    model, history = kind(), torch.randn(2, 1, 1, 4)
    with ThreadPoolExecutor(3) as pool:
        preds = [*pool.map(lambda _: rollout(model, history, STEPS, adapt=adapt), range(3))]
    close(preds, [loop(model, history)] * 3)


def test_an_error_leaves_the_state_as_it_was():
    model = Rebinds()
    with pytest.raises(ValueError, match="returned shape"):
        rollout(model, torch.ones(2, 1, 1, 4), 1, adapt=lambda model, x: model(x)[..., 1:])
    assert model.h is None


@pytest.mark.parametrize("own", [False, True])
def test_the_search_for_a_batch_size_takes_no_random_numbers(own):
    generator = torch.Generator() if own else torch.default_generator
    options = {"generator": generator} if own else {}

    def model(x):
        return x + torch.randn(x.shape, **options)

    history = torch.zeros(12, 1, 1, X)
    generator.manual_seed(1)
    expected = loop(model, history)
    generator.manual_seed(1)
    assert rollout(model, history, STEPS).equal(expected)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2**16), (12, 1, 1, 256)])
def test_one_sample_or_a_small_job_has_no_trial_step(shape):
    rows = []
    rollout(lambda x: rows.append(len(x)) or x, torch.zeros(shape), STEPS)
    assert rows == [shape[0]] * STEPS


def test_a_lazy_layer_keeps_the_weights_that_it_makes():
    model, history = wrap(nn.LazyConv1d(1, 1), decode=lambda y: y), torch.randn(4, 1, 1, 3)
    pred = rollout(model, history, STEPS, batch_size=2)
    close(pred, loop(model.model, history))


def test_a_write_that_cannot_be_undone_is_refused(monkeypatch):
    monkeypatch.setattr(hidden_state, "_MOST_BYTES", 0)
    with pytest.raises(ValueError, match=r"too large.*state="):
        rollout(Buffer(), torch.ones(2, 1, 1, 4), 1)


def test_large_weights_are_saved_if_the_code_may_write_them(monkeypatch):
    monkeypatch.setattr(hidden_state, "_FEW_BYTES", 0)
    model, history = Swaps(), torch.randn(4, 1, 1, 3)
    close(rollout(model, history, STEPS, batch_size=1), loop(model, history))


def test_training_resets_the_state_and_keeps_the_statistics():
    class Counting(Rebinds):
        seen = 0

        def forward(self, x):
            if self.training:
                self.seen += len(x)
            return super().forward(x)

    model, data = Counting(), torch.randn(5, 1 + STEPS, 1, 8)
    frozen = {"max_learning_rate": 0, "min_learning_rate": 0, "cycles": 1, "epochs_per_cycle": 2}
    run = cpfast.train_snapshots(
        model, data, history=1, validation=data, batch_size=2, normalise=False, **frozen
    )
    errors = (loop(model, data[:, :1]) - data[:, 1:]) / data.std(correction=0)
    loss = float(errors.square().mean((1, 2, 3)).sqrt().mean())
    assert (run.epochs[1].loss, run.epochs[1].validation_loss) == pytest.approx((loss, loss), 1e-5)
    assert (run.snapshots[0].h, run.snapshots[0].seen) == (None, 2 * 5 * STEPS)
