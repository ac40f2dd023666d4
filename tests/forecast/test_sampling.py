"""Noise and dropout are independent between rollouts, in any layout and at any batch size."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import cpfast
from cpfast import mc_dropout, sample, wrap

close = torch.testing.assert_close
X = 8  # A multiple of the batch sizes, so that no axis shows by its length what it is.

NOISES = {
    "like": torch.randn_like,
    "sized": lambda x: torch.randn(x.shape),
    "in place": lambda x: torch.empty(X, len(x), 2)[..., :1].normal_().permute(1, 2, 0),
    "merged": lambda x: torch.randn(len(x) * X).view(x.shape),
    "distribution": lambda x: torch.distributions.Normal(0 * x, 1).sample(),
    "discrete": lambda x: torch.multinomial(x.new_ones(len(x), 2), X, True)[:, None] * 2.0 - 1,
    "for the batch": lambda x: torch.randn(X),
    "one number": lambda x: torch.randn(()).item(),
    "numpy": lambda x: torch.tensor(np.random.normal(size=X)).float(),  # noqa: NPY002
    "python": lambda x: random.gauss(),
}


def generator_states():
    return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()  # noqa: NPY002


@pytest.mark.parametrize("noise", NOISES)
def test_a_random_walk_has_independent_members_at_any_batch_size(noise):
    draw, before = NOISES[noise], generator_states()

    def run(n, members=64, **options):
        history = 100.0 * torch.arange(n).view(-1, 1, 1, 1).expand(-1, 1, 1, X)
        found = sample(lambda x: x + draw(x), history, 2, members=members, **options)
        return found.array - history[:, None]

    walks = run(3, seed=0)
    assert walks.shape == (3, 64, 2, 1, X)
    close(walks.var(1).mean((0, 2, 3)), torch.tensor([1.0, 2.0]), rtol=0.3, atol=0)
    for size in (1, 4, 8):
        assert run(2, 6, seed=0, batch_size=size).equal(walks[:2, :6])
    assert run(1, 6, seed=0).equal(walks[:1, :6])
    unseeded = run(2, 6, batch_size=4)
    assert (
        len(torch.cat([unseeded, run(2, 6, seed=1), walks[:2, :6]]).flatten(0, 1).unique(dim=0))
        > 34
    )
    assert generator_states() == before


def test_a_seed_does_not_stop_rollouts_from_sharing_a_batch():
    rows = []
    model = lambda x: rows.append(len(x)) or torch.randn_like(x)  # noqa: E731
    sample(model, torch.zeros(4, 1, 1, X), 1, members=4, seed=0, batch_size=8)
    assert rows == [1, 7, 8]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_members_go_into_a_band_and_its_metrics(device):
    x = 0.5 + torch.rand(200, 1, X)
    members = sample(lambda x: x * torch.randn_like(x), x.numpy(), members=6, seed=0, device=device)
    truth = (x * torch.randn_like(x)).numpy()
    band = cpfast.calibrate(members[:100], truth[:100], 0.1)
    assert band.evaluate(members[100:], truth[100:]).coverage == pytest.approx(0.9, abs=0.04)
    assert cpfast.ensemble_metrics(members, truth).spread_skill == pytest.approx(
        (6 / 7) ** 0.5, 0.1
    )


def test_inference_mode_draws_the_same():
    def run():
        model = lambda x: functional.dropout(x, 0.5) + torch.rand_like(x)  # noqa: E731
        return sample(model, torch.ones(2, X), members=3, seed=0).array

    with torch.inference_mode():
        found = run()
    assert found.equal(run())


def test_a_model_without_noise_is_reported():
    with pytest.warns(UserWarning, match="members are equal"):
        sample(nn.Dropout(), torch.ones(2, X), members=2)
    with pytest.raises(ValueError, match="sample: members is 1"):
        sample(torch.randn_like, torch.ones(2, X), members=1)


class DeepONet(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop

    def forward(self, x):
        return x @ self.drop(torch.ones(X * X, X)).T


@pytest.mark.parametrize(("n", "size"), [(2, 1), (2, 2), (2, 8), (2, None), (1, None)])
@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize(
    "drop", [nn.Dropout(0.2), lambda x: functional.dropout(x, 0.2, False)], ids=["layer", "call"]
)
def test_dropout_in_a_trunk_is_not_shared(n, size, seed, drop):
    forecast = mc_dropout(DeepONet(drop), torch.ones(n, X), samples=32, seed=seed, batch_size=size)
    assert float(forecast.std.square().mean()) == pytest.approx(X * 0.2 / 0.8, rel=0.2)
    assert n == 1 or not forecast.mean[0].equal(forecast.mean[1])


@pytest.mark.slow
@pytest.mark.parametrize("trunk", [True, False])
def test_nor_is_it_in_a_compiled_model(trunk):
    rows = []
    model = torch.compile(DeepONet(nn.Dropout()) if trunk else nn.Dropout(), backend="eager")
    adapt = lambda model, x: rows.append(len(x)) or model(x)  # noqa: E731
    forecast = mc_dropout(model, torch.ones(1, X), samples=16, batch_size=16, adapt=adapt)
    assert forecast.std.all()
    assert rows[-1] == (1 if trunk else 16)


class Laid(nn.Module):
    def __init__(self, there, back, drop):
        super().__init__()
        self.there, self.back, self.drop = there, back, drop

    def forward(self, x):
        return self.back(self.drop(self.there(x)))


@pytest.mark.parametrize("drop", [nn.Dropout, nn.AlphaDropout])
@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
        (lambda x: x.permute(2, 0, 1).flatten(1), lambda x: x.view(X, -1, X).permute(1, 2, 0)),
        (lambda x: x.flatten(0, 1), lambda x: x.view(-1, X, X)),
    ],
)
def test_a_seed_gives_the_same_masks_wherever_the_batch_lies(there, back, drop):
    model, x = Laid(there, back, drop(0.3)), torch.ones(3, X, X)
    stds = [
        mc_dropout(model, x, samples=4, seed=0, batch_size=size).std for size in (1, 4, 8, None)
    ]
    close(stds, [stds[0]] * 4)
    assert stds[0].any()


def test_wrap_may_put_the_batch_second():
    model, x = wrap(nn.Dropout(), input="x b c"), torch.ones(2, X, X)
    close(*(mc_dropout(model, x, samples=4, seed=0, batch_size=size).std for size in (1, 8)))


class Attention(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x):
        rate = self.p if self.training else 0
        mixed = functional.scaled_dot_product_attention(0 * x, x, x, dropout_p=rate)
        return mixed + 100 * self.training


@pytest.mark.parametrize(("n", "size"), [(2, 1), (2, 5), (2, None), (1, None)])
@pytest.mark.parametrize(("rate", "p"), [(None, 0.2), (0.5, 0.5)])
def test_attention_drops_and_the_rest_stays_in_eval_mode(n, size, rate, p):
    model, x = nn.Sequential(Attention(0.0), Attention(0.2)), torch.ones(n, 2, 32, 1)
    forecast = mc_dropout(model, x, samples=20, rate=rate, seed=0, batch_size=size)
    # Each output is the mean of 32 masks.
    assert float(forecast.mean.mean()) == pytest.approx(1, abs=0.02)
    assert float(forecast.std.square().mean()) == pytest.approx(p / (1 - p) / 32, rel=0.15)
    assert model[1].training


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_seeded_transformer_runs_in_batches(device):
    model, rows = nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True).to(device), []
    model.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    x = torch.randn(2, 3, 4)
    alone = mc_dropout(model, x, samples=4, seed=0, batch_size=1)
    rows.clear()
    close(mc_dropout(model, x, samples=4, seed=0, batch_size=8).std, alone.std, atol=1e-3, rtol=0)
    assert rows == [1, 7]


def test_subclasses_of_torchs_bases_are_found():
    class Drop(nn.Dropout.__base__):
        def forward(self, x):
            return x * (torch.rand_like(x) > self.p) if self.training else x

    class Convolution(nn.Conv1d.__base__):
        def __init__(self):
            super().__init__(1, 1, (1,), (1,), (0,), (1,), False, (0,), 1, False, "zeros")

        def forward(self, x):
            return x

    x = torch.ones(1, 1, 999)
    assert float(mc_dropout(Drop(0.2), x, samples=9).mean.mean()) == pytest.approx(0.8, abs=0.03)
    assert mc_dropout(Convolution(), x, samples=9, rate=0.5).std.mean() > 0.9


def test_a_forecast_stands_for_its_mean_and_std():
    forecast, truth = mc_dropout(nn.Dropout(), torch.ones(40, X), seed=0), torch.randn(40, X)
    band = cpfast.calibrate(forecast[:19], truth[:19], 0.1)
    scores = (forecast.mean - truth).abs() / forecast.std
    close(band.radius, scores[:19].sort(0).values[17])
    close(band.interval(forecast[19:])[1], (forecast.mean + band.radius * forecast.std)[19:])
    held = (scores[19:] <= band.radius).double().mean()
    assert band.evaluate(forecast[19:], truth[19:]).coverage == pytest.approx(held)
    streamed = cpfast.Calibrator(0.1, max_samples=19).update(forecast[:19], truth[:19]).band()
    close(streamed.radius, band.radius)
    close(cpfast.scores(forecast, truth), scores)
    with pytest.raises(ValueError, match="leave scale out"):
        cpfast.calibrate(forecast, truth, scale=forecast.std)
    with pytest.raises(TypeError, match="must be a single array"):
        cpfast.calibrate(truth, forecast)
    with pytest.raises(ValueError, match=r"without a scale.*Pass its \.mean as pred"):
        cpfast.calibrate(forecast.mean, truth).interval(forecast)


def test_predictions_are_sliced_by_their_samples():
    values = np.arange(24.0).reshape(4, 3, 2)
    pair = cpfast.Quantiles({"u": values}, {"u": values + 1})[1:3]
    np.testing.assert_array_equal(
        [pair.lower["u"], pair["u"].upper], [values[1:3], values[1:3] + 1]
    )
    for axis, index, expected, after in [
        (1, slice(2), values[:2], 1),
        (0, [2], values[:, [2]], 0),
        (2, 3, values[3], 1),
    ]:
        members = cpfast.Members({"u": values}, axis)[index]
        np.testing.assert_array_equal(members.array["u"], expected)
        assert members.axis == after
    with pytest.raises(TypeError, match="not iterable"):
        _, _ = pair
