"""The choice of the fastest way, by a fake clock on the stand-in."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cpfast import build_operator, ensemble, mc_dropout, predict, record_paths, rollout, wrap
from cpfast.forecast import runner
from cpfast.forecast.fast import timing
from cpfast.forecast.fast.capture import family
from cpfast.forecast.fast.phases import watching
from handwritten import Handwritten, Style

pytestmark = pytest.mark.neuraloperator2
LONG = 10
KINDS = ["known", pytest.param("uno", marks=pytest.mark.slow), "nested", "captured"]


class Clock:
    """Charges for each call of a way. The device's share shows once the host has waited for it.

    The model as it is counts as the way "convolution", since no plan makes one.
    """

    def __init__(self, ledger):
        self.ledger, self.device, self.host = ledger, {}, {}
        self.faults = {}
        """What to do to the result of each way."""
        self.readings = self._waited = 0

    def __call__(self):
        self.readings += 1
        done, launched = Counter(self.ledger.launches[: self._waited]), self.ledger.launches
        on_host = sum(cost * launched.count(name) for name, cost in self.host.items())
        return on_host + sum(cost * done[name] for name, cost in self.device.items())

    def synchronize(self, _):
        self._waited = len(self.ledger.launches)

    def charged(self, name, way):
        def call(*arguments):
            self.ledger.launches.append(name)
            return self.faults.get(name, lambda result: result)(way(*arguments))

        return call

    def calls(self, name, since=0):
        return self.ledger.launches[since:].count(name)


@pytest.fixture
def clock(stand_in, monkeypatch):
    clock, spectral_ways = Clock(stand_in), timing.spectral_ways

    def charged_ways(axes, weight):
        makers = spectral_ways(axes, weight)
        usual, by_torch = next(iter(makers.values())), makers["torch"]
        return {
            "usual": lambda: clock.charged("usual spectral", usual()),
            "torch": lambda: clock.charged("torch spectral", by_torch()),
        }

    monkeypatch.setattr(timing, "spectral_ways", charged_ways)
    for name, way in [("kernel chain", "pointwise"), ("torch chain", "pointwise_by_torch")]:
        monkeypatch.setattr(timing, way, clock.charged(name, getattr(timing, way)))
    monkeypatch.setattr(timing, "perf_counter", clock)
    monkeypatch.setattr(torch.cuda, "synchronize", clock.synchronize)
    monkeypatch.setattr(timing, "_remembered", timing.Remembered())
    monkeypatch.setattr(timing, "LEAST_STEPS", LONG)
    monkeypatch.setattr(family, "_GPU_FACTOR", 0)
    clock.device = {"kernel chain": 1, "usual spectral": 1, "convolution": 100}
    clock.device |= {"torch chain": 2, "torch spectral": 2}
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield clock


def favour_the_model(clock):
    clock.device |= {"kernel chain": 1000, "torch chain": 2000}


def build(kind, dropout=0.0):
    from neuralop.models import FNO

    if kind == "captured":
        style = Style(modes=(3,), width=4, channels_last=False, grid=False, dropout=dropout)
        return Handwritten(style, layers=1).cuda()
    if kind == "uno":
        sizes = {"modes": (4,), "width": 4, "in_channels": 4, "out_channels": 2}
        return build_operator("uno", **sizes, dropout=dropout).cuda()
    model = FNO((4,), 4, 2, 4, n_layers=1, channel_mlp_dropout=dropout).cuda()
    return model if kind == "known" else wrap(model, encode=torch.tanh)


def run(model, steps=LONG, rows=2, call=rollout, **options):
    history = torch.randn(rows, 2, 2, 8, generator=torch.Generator().manual_seed(0))
    options = options if "max_memory" in options else {"batch_size": rows} | options
    with record_paths() as paths:
        return call(model, history, steps, **options), paths[0]


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_wins", [False, True])
def test_a_long_job_keeps_the_faster_and_a_short_one_remembers(clock, kind, model_wins):
    model = build(kind)
    expected, _ = run(model, fast=False)
    if model_wins:
        favour_the_model(clock)
    pred, path = run(model)
    assert_close(pred, expected)
    assert path.fast != model_wins
    assert ("of 2 rows runs by the model (" in path.reason) == model_wins
    assert "the model took" in path.reason

    readings, start = clock.readings, len(clock.ledger.launches)
    _, path = run(build(kind), steps=3)
    assert clock.readings == readings
    assert "earlier" in path.reason
    assert path.fast != model_wins
    # A known model's plan is checked all the same, by at most three chains.
    assert (clock.calls("kernel chain", start) <= 3) == model_wins


@pytest.mark.parametrize("kind", ["known", "nested", "captured"])
@pytest.mark.parametrize("slow", ["kernel chain", "usual spectral"])
@pytest.mark.parametrize("side", ["device", "host"])
def test_each_layer_takes_its_faster_way(clock, kind, slow, side):
    getattr(clock, side)[slow] = 5
    model = build(kind)
    pred, path = run(model)
    assert_close(pred, run(model, fast=False)[0])
    assert ("chain of 2 rows runs by torch" in path.reason) == (slow == "kernel chain")
    assert ("convolution of 2 rows runs by torch" in path.reason) == (slow == "usual spectral")

    def calls(steps):
        start = len(clock.ledger.launches)
        run(model, steps)
        return Counter(clock.ledger.launches[start:])

    step = calls(3) - calls(2)
    used = {name for name in clock.device if step[name]}
    chain = slow == "kernel chain"
    assert used == (
        {"torch chain", "usual spectral"} if chain else {"kernel chain", "torch spectral"}
    )


def test_a_warm_up_and_a_gain_within_the_noise_do_not_count(clock):
    def slow_at_first(result):
        if len(result) == 2 and "warm-up" not in clock.ledger.launches:
            clock.ledger.launches.append("warm-up")
        return result

    clock.faults["torch spectral"] = slow_at_first
    clock.device |= {"warm-up": 1000, "torch spectral": 0.5, "torch chain": 0.99}
    reason = run(build("known"))[1].reason
    assert "convolution of 2 rows runs by torch" in reason
    assert "chain of 2 rows runs by torch" not in reason


def test_a_choice_is_for_one_card_shape_and_rounding(clock, monkeypatch):
    favour_the_model(clock)
    model = build("known")
    run(model)
    assert not run(model, 1)[1].fast
    assert run(model, 1, rows=3)[1].fast
    assert run(build("known", dropout=0.1), 1)[1].fast
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert run(model, 1)[1].fast
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another card")
    assert run(model, 1)[1].fast


@pytest.mark.parametrize(
    ("options", "timed"),
    [
        ({"steps": LONG - 1}, []),
        ({"steps": 2, "rows": 11, "batch_size": 2}, [2]),
        ({"steps": LONG, "rows": 3, "batch_size": 2}, [2, 1]),
        ({"steps": 2, "rows": 1, "batch_size": 2, "call": mc_dropout, "samples": 10}, [2]),
        ({"steps": 2, "rows": 1, "batch_size": 10, "call": mc_dropout, "samples": 10}, []),
        ({"steps": LONG, "device": "cpu"}, []),
    ],
)
def test_only_a_batch_size_with_many_steps_is_timed(clock, options, timed):
    reason = run(build("known", dropout=0.1), **options)[1].reason
    assert [rows for rows in range(11, 0, -1) if f"a step of {rows} rows" in reason] == timed
    assert bool(clock.readings) == bool(timed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["known", "nested", "captured"])
def test_a_pinned_job_repeats_whatever_has_been_timed(clock, kind):
    model = build(kind)
    first, _ = run(model, fast="untimed")
    assert not clock.readings
    favour_the_model(clock)
    assert not torch.equal(run(model)[0], first)
    readings = clock.readings
    pinned = [run(model, fast="untimed")]
    assert run(model, max_memory=2**30)[1].fast
    torch.use_deterministic_algorithms(True)
    try:
        pinned.append(run(model))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(path.fast and torch.equal(pred, first) for pred, path in pinned)
    assert clock.readings == readings


@pytest.mark.parametrize("kind", ["known", "nested", "captured"])
def test_a_model_that_rounds_to_tf32_does_not_win(clock, kind):
    favour_the_model(clock)
    model = build(kind)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        (pred, path), (expected, _) = run(model), run(model, fast="untimed")
    assert "the model differed by" in path.reason
    assert torch.equal(pred, expected)


@pytest.mark.parametrize("fault", [lambda x: 1.001 * x, lambda x: torch.nan * x])
def test_a_layer_with_another_answer_does_not_win(clock, fault):
    clock.device |= {"torch chain": 0.1, "torch spectral": 0.1}
    clock.faults = {"torch chain": fault, "torch spectral": fault}
    model = build("known")
    pred, path = run(model)
    assert "torch differed by" in path.reason
    assert torch.equal(pred, run(model, fast="untimed")[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("winner", ["the model", "torch's layers"])
def test_dropout_keeps_its_masks(clock, kind, winner):
    if winner == "the model":
        favour_the_model(clock)
    else:
        clock.device |= {"torch chain": 0.1}
    model, options = build(kind, 0.3), {"call": mc_dropout, "samples": 2, "seed": 0}
    (found, path), (expected, _) = (
        run(model, rows=1, batch_size=2, fast=fast, **options) for fast in (True, False)
    )
    assert ("runs by the model" if winner == "the model" else "runs by torch") in path.reason
    assert_close(found.mean, expected.mean)


class Restless(nn.Module):
    """Counts its steps, draws random numbers and overwrites its input."""

    def __init__(self, model, change=lambda _: None, noise=0.1):
        super().__init__()
        self.model, self.change, self.noise, self.calls = model, change, noise, 0

    def forward(self, x):
        self.calls += 1
        self.change(self)
        return self.model(x.mul_(0.5)) + self.noise * self.calls * torch.randn_like(x[:, :2])


def shrink_unseen(self):
    if self.calls == 7:  # It is the model's turn, so capture is not watching.
        self.model.project[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("kind", ["known", "captured"])
@pytest.mark.parametrize("model_wins", [False, True])
def test_a_model_with_state_notices_nothing(clock, kind, model_wins):
    if model_wins:
        favour_the_model(clock)
    results = []
    for fast in (True, False):
        torch.manual_seed(1)
        model = Restless(build(kind), *[shrink_unseen] * (kind == "captured"))
        pred, path = run(model, LONG + 2, fast=fast)
        assert model.calls == 0
        assert ("the model took" in path.reason) == fast
        results.append((pred, torch.get_rng_state()))
    assert_close(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1])


def test_a_uno_with_the_users_code_gets_no_trials(clock):
    calls, model = [], build("uno")
    model.fno_blocks[0].non_linearity = lambda x: calls.append(len(x)) or x.tanh()
    assert "runs <lambda>" in run(model)[1].reason
    timed = calls.copy()
    calls.clear()
    run(model, fast=False)
    assert timed == calls


def out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError("no room")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["known", "nested", "captured"])
@pytest.mark.parametrize("when", ["timed", "chosen"])
def test_a_model_that_runs_out_of_memory_loses(clock, kind, when, monkeypatch):
    favour_the_model(clock)
    model = Restless(build(kind, 0.3), noise=0) if kind == "captured" else build(kind, 0.3)
    options = {"call": mc_dropout, "samples": 3, "seed": 0}  # The first may run alone.
    options |= {"rows": 1, "batch_size": 3}
    expected, _ = run(model, fast="untimed", **options)
    if when == "chosen":
        run(model, **options)
    launch = clock.ledger.launch

    def within_memory(name, tensors):
        # The last convolution, which follows the dropout, on more rows than the checks have.
        last = name == "convolution" and tensors[0].shape[:2] in [(2, 2), (3, 2)]
        if last and tensors[1].shape[1] > 4:
            out_of_memory()
        launch(name, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(clock.ledger, "launch", within_memory)
        found, path = run(model, **options)
    assert ("could not run" if when == "timed" else "ran out of memory") in path.reason
    assert path.fast
    assert_close(found.mean, expected.mean)
    assert not run(model, **options)[1].fast  # With room again, it wins.


@pytest.mark.parametrize("way", ["torch chain", "torch spectral"])
def test_a_layer_that_runs_out_of_memory_loses(clock, way):
    clock.device[way], clock.faults[way] = 0.1, out_of_memory
    model = build("known")
    pred, path = run(model)
    assert "torch could not run" in path.reason
    assert torch.equal(pred, run(model, fast="untimed")[0])


def test_a_job_with_no_room_for_trials_runs_untimed(clock, monkeypatch):
    model = build("known")
    expected, _ = run(model, fast="untimed")
    monkeypatch.setattr(torch.cuda, "synchronize", out_of_memory)  # Only a trial waits.
    pred, path = run(model)
    assert "runs by" not in path.reason
    assert torch.equal(pred, expected)


@pytest.mark.parametrize("kind", ["nested", "captured"])
def test_the_search_for_a_batch_size_meets_the_usual_ways(clock, kind, monkeypatch):
    sizes, rows_within = [], runner.rows_within
    monkeypatch.setattr(runner, "is_small", lambda *_: False)
    monkeypatch.setattr(runner, "rows_within", lambda *args: sizes.append(rows_within(*args)) or 1)
    favour_the_model(clock)
    model = build(kind)
    monkeypatch.setattr(runner, "is_small", lambda *_: False, raising=False)
    for fast in ("untimed", True, True):  # The last has verdicts for the trial's single row.
        _, path = run(model, rows=2, batch_size=None, fast=fast)
    assert "earlier" in path.reason
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("kind", ["nested", "captured"])
def test_no_time_is_taken_under_the_watch(clock, kind):
    watched = []
    clock.faults["torch chain"] = lambda result: watched.append(watching.get()) or result
    run(build(kind))
    assert set(watched) == {False}


def test_members_of_one_shape_are_timed_once(clock):
    x = torch.randn(LONG, 4, 8)
    with record_paths() as paths:
        ensemble([build("known"), build("known")], x, batch_size=1)
    assert ["earlier" in path.reason for path in paths] == [False, True]


@pytest.mark.parametrize("kind", ["known", "captured"])
def test_no_weight_outlives_the_call(clock, kind):
    model = build(kind)
    predict(model, torch.randn(LONG, 4, 8), batch_size=1)
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    gc.collect()
    assert clock.readings
    assert not any(each() is not None for each in weights)


def test_threads_share_a_bounded_number_of_verdicts():
    verdicts = timing.Remembered(3)
    with ThreadPoolExecutor(4) as pool:
        agreed = set(pool.map(lambda way: verdicts.add("used", timing.Verdict(way, "")), "abcdef"))
    assert len(agreed) == 1
    for key in range(5):
        verdicts.add(key, timing.Verdict("a", ""))
        assert {verdicts.get("used")} == agreed
    assert [key for key in range(5) if verdicts.get(key)] == [3, 4]
