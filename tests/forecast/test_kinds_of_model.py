"""Half-precision, NumPy, JAX, exported and frozen models, each against a loop written by hand."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cpfast
from cpfast import rollout, wrap

close = torch.testing.assert_close
batch_sizes = pytest.mark.parametrize(("n", "size"), [(5, None), (5, 1), (5, 3), (1, None)])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm)")


@torch.no_grad()
def loop(step, history, steps=2):
    frames = [history[:, 0]]
    for _ in range(steps):
        frames.append(torch.tensor(np.asarray(step(frames[-1]))))
    return torch.stack(frames[1:], 1)


def linear(weight, bias, dtype):
    model = nn.Conv1d(1, 1, 1)
    nn.init.constant_(model.weight, weight), nn.init.constant_(model.bias, bias)
    return model.to(dtype)


@batch_sizes
@halves
def test_normalisers_work_in_float32(n, size, dtype):
    model, history = linear(0.9, 0.01, dtype), 288 + torch.randn(n, 1, 1, 9)
    expected = loop(lambda x: model(((x - 288) / 5).to(dtype)).float() * 5 + 288, history)
    wrapped = wrap(model, encode=lambda x: (x - 288) / 5, decode=lambda y: y * 5 + 288)
    assert rollout(wrapped, history, 2, batch_size=size).equal(expected)
    options = {"static": {"mean": torch.full((1, 1, 1), 288.0)}, "batch_size": size}
    adapt = lambda model, x, mean: model((x - mean) / 5) * 5 + mean  # noqa: E731
    assert rollout(model, history, 2, adapt=adapt, **options).equal(expected)
    assert model(history[:, 0].to(dtype)).dtype == dtype


@batch_sizes
@halves
def test_small_changes_add_up(n, size, dtype):
    model = wrap(linear(0, 0.25, dtype), residual=True)
    assert (
        rollout(model, torch.full((n, 1, 1, 2), 288.0), 20, batch_size=size)[:, -1] == 293
    ).all()


def test_a_bare_network_and_coding_layers_get_their_own_type():
    model, history = linear(0.5, 1, torch.bfloat16), torch.randn(3, 1, 1, 4)
    assert rollout(model, history, 2).equal(loop(lambda x: model(x.bfloat16()).float(), history))
    thrice = nn.Sequential(model, model, model)
    assert rollout(wrap(model, encode=model, decode=model), history, 2).equal(
        rollout(thrice, history, 2)
    )


def test_a_half_precision_snapshot_works_in_float32():
    data = 288 + 0.25 * torch.arange(4.0).view(1, 4, 1, 1).expand(3, 4, 1, 2)
    frozen = {"max_learning_rate": 0, "min_learning_rate": 0, "cycles": 1, "epochs_per_cycle": 1}
    run = cpfast.train_snapshots(linear(0, 1, torch.bfloat16), data, history=1, **frozen)
    assert rollout(run.snapshots[0], data[:, :1], 3).equal(data[:, 1:])


@batch_sizes
def test_numpy_functions(n, size):
    def model(x, push, state):
        assert type(x) is type(push) is type(state) is np.ndarray
        return np.roll(x, 1, -1) + push * state, state + 1

    history, push = torch.randn(n, 1, 1, 6), torch.randn(n, 2, 1, 6)
    first = history[:, 0].roll(1, -1) + push[:, 0]
    given = {"forcing": {"push": push}, "state": np.ones((1, 1, 1)), "batch_size": size}
    pred = rollout(wrap(model, arrays="numpy"), history, 2, **given)
    close(pred, torch.stack([first, first.roll(1, -1) + 2 * push[:, 1]], 1))


@batch_sizes
def test_a_scikit_learn_model(n, size):
    regression = pytest.importorskip("sklearn.linear_model").Ridge()
    regression.fit(*torch.randn(2, 20, 6).numpy())
    model, history = (
        wrap(regression.predict, input="b (t c x)", arrays="numpy"),
        torch.randn(n, 1, 1, 6),
    )
    expected = loop(lambda x: regression.predict(x[:, 0].numpy())[:, None], history)
    close(rollout(model, history, 2, batch_size=size), expected)
    with pytest.raises(TypeError, match=r"wrap\(model, arrays='numpy'\)"):
        rollout(regression.predict, history, 2)


@pytest.mark.parametrize("function", [lambda x: np.roll(x, 1), lambda x: x.astype("f4")])
@pytest.mark.parametrize("around", [lambda function: function, wrap])
def test_the_error_of_a_numpy_function_names_wrap(function, around):
    with pytest.raises(TypeError, match=r"^rollout: .*wrap\(model, arrays='numpy'\)"):
        rollout(around(function), torch.ones(2, 1, 1, 4), 1)


@pytest.mark.slow
def test_an_equinox_model_takes_one_sample_or_a_batch():
    equinox, jax = pytest.importorskip("equinox"), pytest.importorskip("jax")
    layer = equinox.nn.Conv1d(1, 1, 3, padding=1, key=jax.random.key(0))
    history = torch.randn(3, 1, 1, 6)
    expected = loop(lambda x: jax.vmap(layer)(x.numpy()), history)
    for model in (layer, jax.vmap(layer), equinox.filter_jit(equinox.filter_vmap(layer))):
        for n, size in [(3, None), (3, 1), (1, None)]:
            close(rollout(wrap(model, arrays="jax"), history[:n], 2, batch_size=size), expected[:n])
    with pytest.raises(TypeError, match=r"wrap\(model, arrays='jax'\)"):
        rollout(layer, history, 1)


@pytest.mark.parametrize("library", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
def test_a_seed_reaches_other_libraries(library):
    noises = {
        "numpy": lambda x, rng: x + rng.normal(size=x.shape[1:]),
        "jax": lambda x, key: x + pytest.importorskip("jax").random.normal(key, x.shape[1:]),
    }
    pytest.importorskip(library)
    model, history = wrap(noises[library], arrays=library), torch.zeros(2, 1, 1, 200)
    first, second = (
        cpfast.sample(model, history, 2, members=3, seed=0, batch_size=size) for size in (1, None)
    )
    assert first.array.equal(second.array)
    close(first.array.var(1).mean((0, 2, 3)), torch.tensor([1.0, 2.0]), rtol=0.2, atol=0)
    assert not first.array[0].equal(first.array[1])


class Forced(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.drop = nn.Conv1d(2, 1, 3, padding=1), nn.Dropout()

    def forward(self, x, push):
        return self.drop(self.mix(torch.cat([x, push], 1)))


def exported(model, *example, **options):
    return torch.export.export(model, example, **options)


ANY_BATCH = [{0: torch.export.Dim("batch")}] * 2
STORED = {
    "program": exported,
    "module": lambda model, x, push: exported(model, x, kwargs={"push": push}).module(),
    "dynamic": lambda *given: exported(*given, dynamic_shapes=ANY_BATCH).module(),
    "frozen": lambda model, *_: torch.jit.freeze(torch.jit.script(model)),
    "traced": lambda model, *example: torch.jit.freeze(torch.jit.trace(model, example)),
}


@pytest.mark.parametrize("form", STORED)
def test_exported_and_frozen_models(form):
    model, history, push = Forced().eval(), torch.randn(5, 1, 1, 6), torch.randn(5, 1, 6)
    stored = STORED[form](model, torch.ones(2, 1, 6), torch.ones(2, 1, 6))
    expected = loop(lambda x: model(x, push), history).double()
    for n, size in [(5, None), (5, 1), (5, 3), (1, None)]:
        for each in (stored, wrap(stored)):
            options = {"static": {"push": push[:n]}, "batch_size": size}
            close(
                rollout(each, history[:n].double(), 2, **options), expected[:n], atol=1e-5, rtol=0
            )
    if form in ("program", "dynamic"):
        options = {"static": {"push": push}, "samples": 20, "seed": 0}
        assert cpfast.mc_dropout(stored, history, 1, **options).std.all()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_old_weight_norm_can_be_copied(device):
    model, history = nn.utils.weight_norm(nn.Conv1d(1, 1, 3, padding=1)), torch.randn(3, 1, 1, 6)
    pred = rollout(model, history.to(device), 2, device=device)
    assert (pred.device.type, pred.shape) == (device, (3, 2, 1, 6))
    if device == "cuda":
        close(pred.cpu(), loop(model, history), atol=1e-2, rtol=0)


@pytest.mark.parametrize("size", [1, 4])
def test_pairs_of_a_steady_operator(size):
    model, x, y = nn.Conv1d(2, 1, 1), torch.randn(9, 2, 6), torch.randn(9, 1, 6)
    band = cpfast.calibrate_model(model, DataLoader(TensorDataset(x, y), size), 0.1)
    close(band.radius, (model(x) - y).abs().amax(0).detach())
    on_a_grid = DataLoader(TensorDataset(torch.ones(9, 2, 6, 6), torch.ones(9, 1, 6, 6)), size)
    fno = cpfast.build_operator("fno", modes=(4, 4), width=4, in_channels=2, out_channels=1)
    for model in (nn.Conv2d(2, 1, 1), fno):
        with pytest.raises(ValueError, match=r"steady operator, pass dicts of 'x' and 'y'"):
            cpfast.calibrate_model(model, on_a_grid, 0.1)
