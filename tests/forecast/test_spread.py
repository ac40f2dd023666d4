"""Ensembles and MC dropout."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cpfast.forecast import build_operator, ensemble, mc_dropout, rollout


@given(st.lists(st.floats(-2, 2), min_size=2, max_size=6), st.integers(1, 4))
def test_each_member_rolls_out_its_own_trajectory(gains, batch_size):
    history = np.random.default_rng(0).normal(size=(3, 1, 2, 4))
    models = (lambda x, gain=gain: gain * x for gain in gains)
    forecast = ensemble(models, history, 3, batch_size=batch_size)
    members = [np.concatenate([gain**k * history for k in (1, 2, 3)], axis=1) for gain in gains]
    assert isinstance(forecast.std, np.ndarray)
    assert forecast.members == len(gains)
    np.testing.assert_allclose(forecast.mean, np.mean(members, axis=0), atol=1e-12)
    np.testing.assert_allclose(forecast.std, np.std(members, axis=0, ddof=1), atol=1e-12)


def test_a_large_offset_keeps_the_spread():
    models = [lambda x, value=value: x + value for value in (10000, 10001, 10002)]
    forecast = ensemble(models, torch.zeros(1, 1, 1, 1), 1)
    assert (forecast.mean.item(), forecast.std.item()) == (10001, 1)


def test_a_failed_member_is_not_dropped():
    models = [lambda x: x, lambda x: x, lambda x: x / x]
    forecast = ensemble(models, torch.tensor([[[[0.0, 1.0]]]]), 1)
    assert forecast.mean.isnan().flatten().tolist() == [True, False]


def test_a_member_listed_twice_gets_its_mode_back():
    model = nn.Dropout()
    assert not ensemble([model, model], torch.ones(1, 1, 1, 9), 1).std.any()
    assert model.training


@pytest.mark.parametrize(
    ("models", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least 2"),
        ([nn.Identity()], {}, ValueError, "at least 2"),
        (nn.Identity(), {}, TypeError, "Pass a list"),
        (nn.Sequential(nn.ReLU(), nn.ReLU()), {}, TypeError, "one Sequential"),
        ([nn.Identity(), {}], {}, TypeError, r"models\[1\] is a dict"),
        ([nn.Identity()] * 2, {"batchsize": 1}, TypeError, "no option 'batchsize'"),
    ],
)
def test_bad_ensembles(models, options, error, message):
    with pytest.raises(error, match=f"ensemble: .*{message}"):
        ensemble(models, torch.zeros(1, 1, 1, 1), 1, **options)


@pytest.mark.parametrize(("rate", "p"), [(None, 0.2), (0.1, 0.1)])
@pytest.mark.parametrize("batch_size", [None, 2, 7])
def test_dropout_has_the_moments_of_independent_masks(rate, p, batch_size):
    level = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1)
    history = level[..., None].expand(3, 1, 1, 2000)
    forecast = mc_dropout(
        nn.Dropout(0.2), history, 3, samples=41, rate=rate, seed=0, batch_size=batch_size
    )
    # After k steps a cell is its level / (1 - p)^k with probability (1 - p)^k, and otherwise 0.
    variance = (1 - p) ** -torch.arange(1.0, 4).view(1, 3, 1) - 1
    torch.testing.assert_close(forecast.mean.mean(-1), level.expand(3, 3, 1), rtol=0.02, atol=0)
    torch.testing.assert_close(
        forecast.std.square().mean(-1), level**2 * variance, rtol=0.05, atol=0
    )


@pytest.mark.parametrize(("samples", "batch_size"), [(5, 1), (5, 4), (5, 100)])
def test_static_fields_and_the_member_count_survive_shared_batches(samples, batch_size):
    rows = []

    def adapt(model, x, level):
        rows.append(len(x))
        return torch.cat([level, model(x[..., 1:])], dim=-1)

    static = {"level": torch.tensor([3.0, 4.0]).view(2, 1, 1)}
    options = {"static": static, "adapt": adapt, "batch_size": batch_size}
    forecast = mc_dropout(nn.Dropout(), torch.ones(2, 1, 1, 20), 1, samples=samples, **options)
    assert forecast.mean[:, 0, 0, 0].tolist() == [3, 4]
    assert sum(rows) == 2 * samples
    assert max(rows) <= batch_size


def test_the_seed_alone_decides_the_masks():
    def run(seed):
        return mc_dropout(nn.Dropout(), torch.ones(1, 1, 1, 99), 1, samples=4, seed=seed).mean

    first = run(1)
    torch.rand(1)
    assert torch.equal(run(1), first)
    assert not torch.equal(run(2), first)
    assert not torch.equal(run(None), run(None))


def with_dropout():
    return nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.3).eval(), nn.Conv1d(1, 1, 1))


def without_dropout():
    return nn.Sequential(nn.Conv1d(1, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 1, 1))


def operator(name="fno", dropout=0.0):
    return build_operator(name, modes=(4,), width=4, in_channels=1, out_channels=1, dropout=dropout)


def fingerprint(model):
    layers = [(m.training, len(m._forward_pre_hooks), list(m._modules)) for m in model.modules()]
    buffers = [buffer.tolist() for buffer in model.buffers()]
    return repr(model), layers, buffers, torch.get_rng_state().tolist()


@pytest.mark.parametrize("build", [with_dropout, without_dropout, operator])
@pytest.mark.parametrize("seed", [None, 0])
def test_the_model_and_random_state_come_back(build, seed):
    def interrupted(model, x):
        model(x)
        raise KeyboardInterrupt

    model, history = build(), torch.randn(2, 1, 1, 8)
    plain, before = rollout(model, history, 1), fingerprint(model)
    assert mc_dropout(model, history, 2, samples=8, rate=0.5, seed=seed).std.mean() > 1e-4
    assert fingerprint(model) == before
    with pytest.raises(KeyboardInterrupt):
        mc_dropout(model, history, 2, rate=0.5, seed=seed, adapt=interrupted)
    assert fingerprint(model) == before
    assert torch.equal(rollout(model, history, 1), plain)


@pytest.mark.parametrize("name", ["fno", "tfno", "uno"])
def test_added_dropout_equals_the_constructors(name):
    history, options = torch.randn(2, 1, 1, 8), {"samples": 3, "seed": 0, "batch_size": 4}
    added = mc_dropout(operator(name), history, 2, rate=0.05, **options)
    built = mc_dropout(operator(name, 0.05), history, 2, **options)
    assert torch.equal(added.std, built.std)
    assert added.std.any()


def test_dropout_reaches_into_a_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    model = nn.TransformerEncoder(layer, 1)
    assert mc_dropout(model, torch.randn(2, 1, 3, 4), 1, samples=5, batch_size=4).std.min() > 0


def test_dropout_that_never_runs_is_reported():
    with pytest.warns(UserWarning, match="rollouts were equal"):
        mc_dropout(nn.Dropout(), torch.ones(1, 1, 1, 2), 1, adapt=lambda _, x: x)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (without_dropout(), {}, ValueError, "Pass rate="),
        (nn.Dropout(0.0), {}, ValueError, "Pass rate="),
        (nn.Tanh(), {"rate": 0.1}, ValueError, "Tanh has none"),
        (torch.tanh, {"rate": 0.1}, TypeError, "adapt="),
        (nn.Dropout(), {"rate": 0}, ValueError, "rate is 0"),
        (nn.Dropout(), {"rate": 1}, ValueError, "rate is 1"),
        (nn.Dropout(), {"rate": float("nan")}, ValueError, "rate is nan"),
        (nn.Dropout(), {"rate": "0.1"}, TypeError, "rate is '0.1'"),
        (nn.Dropout(), {"samples": 1}, ValueError, "samples is 1"),
        (nn.Dropout(), {"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_dropout(model, options, error, message):
    with pytest.raises(error, match=f"mc_dropout: .*{message}"):
        mc_dropout(model, torch.ones(1, 1, 1, 2), 1, **options)


class Dropping(nn.Module):
    def __init__(self, drop, p):
        super().__init__()
        self.norm, self.mix, self.drop, self.p = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), drop, p

    def forward(self, x):
        hidden = self.norm(x)
        if isinstance(self.drop, nn.Module):
            return self.mix(self.drop(hidden))
        return self.mix(self.drop(hidden, self.p, self.training))


def in_place(x, p, training):
    nn.functional.dropout(x, p=p, training=training, inplace=True)
    return x


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (nn.functional.dropout, nn.Dropout),
        (nn.functional.dropout2d, nn.Dropout2d),
        (torch.dropout, nn.Dropout),
        (lambda x, p, _: nn.functional.dropout(x, p), nn.Dropout),
        (in_place, nn.Dropout),
    ],
)
@pytest.mark.parametrize(("p", "rate"), [(0.3, None), (0.3, 0.1), (0.0, 0.1)])
def test_functional_dropout_equals_a_layer(function, layer, p, rate):
    called, layered, history = (
        Dropping(function, p),
        Dropping(layer(p), p),
        torch.randn(3, 1, 3, 4, 5),
    )
    layered.load_state_dict(called.state_dict())
    options, before = {"samples": 4, "seed": 1, "rate": rate}, fingerprint(called)
    expected = mc_dropout(layered, history, 2, **options).std
    for batch_size in (1, 5, None):
        found = mc_dropout(called, history, 2, batch_size=batch_size, **options).std
        torch.testing.assert_close(found, expected)
    assert expected.any()
    assert fingerprint(called) == before


def test_layers_and_calls_work_side_by_side():
    def run(*rates):
        model = nn.Sequential(nn.Dropout(rates[0]), Dropping(nn.functional.dropout, rates[1]))
        twin = nn.Sequential(nn.Dropout(rates[0]), Dropping(nn.Dropout(rates[1]), None))
        twin.load_state_dict(model.state_dict())
        return [mc_dropout(m, torch.ones(2, 3, 4, 5), rate=0.2, seed=0).std for m in (model, twin)]

    for rates in [(0.5, 0.5), (0.0, 0.5), (0.5, 0.0), (0.0, 0.0)]:
        torch.testing.assert_close(*run(*rates))


def test_a_call_at_rate_0_is_no_dropout():
    with pytest.raises(ValueError, match="Pass rate="):
        mc_dropout(Dropping(nn.functional.dropout, 0.0), torch.ones(2, 3, 4, 5))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 4, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.layers(x)[0]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_seed_decides_the_masks_of_cudnn(kind):
    model, x = Recurrent(kind).cuda(), torch.ones(2, 3, 4, device="cuda")
    state = torch.cuda.get_rng_state()
    first, other, again = (mc_dropout(model, x, samples=3, seed=seed).std for seed in (0, 1, 0))
    assert first.equal(again)
    assert not first.equal(other)
    assert not first[0].equal(first[1])
    assert torch.cuda.get_rng_state().equal(state)
