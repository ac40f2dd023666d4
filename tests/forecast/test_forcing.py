"""Forcings, explicit states and diagnostics, each against a loop written by hand."""

from collections import namedtuple

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import cpfast
from cpfast import Transform, rollout, wrap

N, STEPS, X = 7, 4, 6
FEEDBACK = [2, 0]
Memory = namedtuple("Memory", "field others")
close = torch.testing.assert_close
batch_sizes = pytest.mark.parametrize(("n", "size"), [(N, None), (N, 1), (N, 3), (1, None)])


class Ocean(nn.Module):
    """Two frames of two channels, a wind, a tide and a memory give three channels."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(2 * 2 + 2, 3, 3, padding=1)

    def forward(self, x, wind, tide, state):
        out = self.mix(torch.cat([x, wind, state.field], 1)).tanh() * tide[:, None, None]
        age = state.others["age"]
        return out + age[:, None, None], Memory(out[:, :1] + state.field / 2, {"age": age + 1})


def inputs(n=N, steps=STEPS):
    forcing = {"wind": torch.randn(n, steps, 1, X), "tide": torch.rand(1, steps)}
    state = Memory(torch.randn(n, 1, X), {"age": torch.zeros(1)})
    return torch.randn(n, 2, 2, X), {"forcing": forcing, "state": state}


@torch.no_grad()
def loop(model, history, forcing, state, residual=False):
    n, window, frames = len(history), history, []
    state = Memory(state.field.expand(n, -1, -1), {"age": state.others["age"].expand(n)})
    for step in range(forcing["tide"].shape[1]):
        wind, tide = forcing["wind"][:, step].expand(n, -1, -1), forcing["tide"][:, step].expand(n)
        out, state = model(window.flatten(1, 2), wind=wind, tide=tide, state=state)
        if residual:
            out[:, FEEDBACK] += window[:, -1]
        frames.append(out)
        window = torch.stack([window[:, 1], out[:, FEEDBACK]], dim=1)
    return torch.stack(frames, dim=1)


@batch_sizes
@pytest.mark.parametrize("residual", [False, True])
def test_a_forced_recurrent_model_with_a_diagnostic(n, size, residual):
    model, (history, given) = Ocean(), inputs(n)
    expected = loop(model, history, **given, residual=residual)
    wrapped = wrap(model, feedback=FEEDBACK, residual=residual)
    close(rollout(wrapped, history, STEPS, batch_size=size, **given), expected)
    whole = torch.full((n, 2, 3, X), torch.nan)
    whole[:, :, FEEDBACK] = history
    close(rollout(wrapped, whole, STEPS, batch_size=size, **given), expected)
    if not residual:
        close(rollout(model, history, STEPS, feedback=FEEDBACK, batch_size=size, **given), expected)


@pytest.mark.filterwarnings("ignore:.*equal")
@pytest.mark.parametrize("size", [None, 1, 5])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_forecast_function_takes_them(size, device):
    model, (history, given) = Ocean(), inputs()
    expected = loop(model, history, **given)
    options = given | {"steps": STEPS, "batch_size": size, "feedback": FEEDBACK, "device": device}
    means = [
        cpfast.ensemble([model, model], history, **options).mean,
        cpfast.mc_dropout(model, history, samples=3, rate=1e-12, **options).mean,
        *cpfast.sample(model, history, members=2, **options).array.unbind(1),
    ]
    close(means, [expected] * 4, atol=1e-2 if device == "cuda" else 1e-5, rtol=0)


def test_a_steady_operator_takes_one_step_of_them():
    x, push = torch.randn(2, N, 3)
    found = cpfast.predict(
        lambda x, push, state: (x + push * state, None),
        x,
        forcing={"push": push[:, None]},
        state=torch.full((1, 1), 2.0),
        batch_size=2,
    )
    close(found, x + 2 * push)


def test_a_call_that_predicts_two_frames_gets_the_entry_of_the_first():
    def model(x, clock):
        return clock.view(-1, 1, 1, 1).expand(-1, 2, 1, 1)

    pred = rollout(model, torch.zeros(2, 1, 1, 1), 5, forcing={"clock": np.arange(5.0)[None]})
    assert pred[1].flatten().tolist() == [0, 0, 2, 2, 4]


def test_diagnostics_in_another_layout():
    model, history = nn.Linear(2, 3), torch.randn(N, 2, 1, X)
    first = model(history[:, :, 0].mT).mT
    second = model(torch.stack([history[:, 1, 0], first[:, 1]], -1)).mT
    pred = rollout(wrap(model, input="b x (t c)", feedback=slice(1, 2)), history, 2, batch_size=3)
    close(pred, torch.stack([first, second], 1).detach())


class Watched:
    def __init__(self, values):
        self.values, self.shape, self.dtype, self.largest = values, values.shape, values.dtype, 0

    def __getitem__(self, key):
        self.largest = max(self.largest, self.values[key].size)
        return self.values[key]


@pytest.mark.parametrize("kind", ["watched", "hdf5", "dask"])
def test_a_lazy_forcing_is_read_a_step_at_a_time(kind, tmp_path):
    model, (history, given) = wrap(Ocean(), feedback=FEEDBACK), inputs()
    expected, values = loop(model.model, history, **given), given["forcing"]["wind"].numpy()
    with h5py.File(tmp_path / "wind.h5", "w") as file:
        wind = Watched(values) if kind == "watched" else file.create_dataset("wind", data=values)
        if kind == "dask":
            dims = ("sample", "time", "channel", "x")
            wind = pytest.importorskip("xarray").DataArray(values, dims=dims).chunk(time=1)
        given["forcing"]["wind"] = wind
        close(rollout(model, history, STEPS, batch_size=3, **given), expected)
        batches = zip(history.split(3), torch.zeros_like(expected).split(3), strict=True)
        band = cpfast.calibrate_model(model, batches, 0.2, max_samples=N, **given)
    close(band.radius, expected.abs().amax(0))
    assert kind != "watched" or wind.largest == 3 * X


def test_a_model_may_overwrite_its_forcing_and_its_state():
    def model(x, push, state):
        return x + push.mul_(2) + state.add_(1), state

    push, state = torch.ones(1, 2, 1, 1), torch.zeros(1, 1, 1)
    pred = rollout(
        model, torch.zeros(3, 1, 1, 1), 2, forcing={"push": push}, state=state, batch_size=1
    )
    assert pred.flatten().tolist() == [3, 7] * 3
    assert (push.sum(), state.sum()) == (2, 0)


@pytest.mark.parametrize("size", [None, 2])
def test_a_transform_moves_the_forcing_and_the_state(size):
    model, (history, given) = Ocean(), inputs()
    # The output is (scalar, scalar, vector), so the input is (vector, scalar).
    mirror = Transform.reflection(0, ndim=1).acting_on("scalar", "scalar", "vector", wind="vector")
    forcing = given["forcing"] | {"wind": -given["forcing"]["wind"].flip(-1)}
    state = given["state"]._replace(field=given["state"].field.flip(-1))
    mirrored = loop(model, history.flip(-1) * torch.tensor([[-1], [1]]), forcing, state)
    mirrored = mirrored.flip(-1) * torch.tensor([[1], [1], [-1]])
    plain = loop(model, history, **given)
    options = given | {"steps": STEPS, "feedback": FEEDBACK, "batch_size": size}
    both = [Transform.identity(ndim=1), mirror]
    average = cpfast.symmetry_average(model, history, transforms=both, **options)
    close(average.mean, (plain + mirrored) / 2)
    error = cpfast.equivariance_error(model, history, transform=mirror, **options)
    assert error == pytest.approx(float((plain - mirrored).norm() / plain.norm()), rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "kinds", "step"),
    [
        ((1, 4, 4), ["pseudoscalar"], lambda x, f: x + f),
        ((4, 4), ["scalar"], lambda x, f: x + f[:, None]),
        ((1, 4, 1), ["scalar"], lambda x, f: x + f),
        ((2, 4, 4), ["vector"], lambda x, f: x + f),
        ((1, 4, 4), ["vector"], lambda x, f: x * f),
        ((1, 1, 1), ["pseudoscalar"], lambda x, f: x * f),
    ],
)
def test_dynamics_that_have_a_symmetry_keep_it_under_a_forcing(shape, kinds, step):
    glide = (Transform.shift(1 / 4, 1 / 2) @ Transform.swap()).acting_on(*kinds)
    history, f = torch.randn(3, 1, 1 + (kinds == ["vector"]), 4, 4), torch.randn(3, 2, *shape)
    assert cpfast.equivariance_error(step, history, 2, transform=glide, forcing={"f": f}) == 0


@pytest.mark.parametrize("frames", [STEPS, 2 + STEPS])
@pytest.mark.parametrize("source", ["loader", "file"])
def test_calibrate_model_cuts_the_forcing_like_the_trajectories(frames, source, tmp_path):
    model, (_, given), data = Ocean(), inputs(steps=frames), torch.randn(N, 2 + STEPS, 3, X)
    used = {name: values[:, -STEPS:] for name, values in given["forcing"].items()}
    errors = loop(model, data[:, :2, FEEDBACK], used, given["state"]) - data[:, 2:]
    options, samples = given | {"history": 2, "feedback": FEEDBACK}, DataLoader(data, 3)
    if source == "file":
        np.save(tmp_path / "data.npy", data.numpy())
        samples = cpfast.open_trajectories(tmp_path / "data.npy", axes="sample,time,channel,x")
        options["batch_size"] = 3
    for steps in (None, 2):
        band = cpfast.calibrate_model(model, samples, 0.2, steps=steps, **options)
        close(band.radius, errors.abs().amax(0)[:steps])


def test_a_loader_that_shuffles_brings_its_own_forcing():
    history, push = torch.zeros(N, 1, 1, X), torch.randn(N, STEPS, 1, X)
    samples = [(h, p, {}, {"push": p}) for h, p in zip(history, push, strict=True)]
    loader = DataLoader(samples, 3, shuffle=True)
    assert not cpfast.calibrate_model(lambda x, push: push, loader, 0.2).radius.any()
    with pytest.raises(ValueError, match="another order"):
        cpfast.calibrate_model(lambda x, push: push, loader, 0.2, forcing={"push": push})


@pytest.mark.parametrize("rows", [N - 1, N + 1])
def test_calibrate_model_counts_the_rows_of_a_forcing(rows):
    loader, forcing = DataLoader(torch.zeros(N, 2, 1, X), 3), {"push": torch.zeros(rows, 1, 1, X)}
    with pytest.raises(ValueError, match=f"has {rows} rows"):
        cpfast.calibrate_model(lambda x, push: push, loader, 0.2, history=1, forcing=forcing)


FROZEN = {"cycles": 1, "epochs_per_cycle": 1, "max_learning_rate": 0, "min_learning_rate": 0}


@pytest.mark.parametrize("normalise", [False, True])
def test_the_loss_is_that_of_a_forced_rollout(normalise, tmp_path):
    model, (_, given), data = Ocean(), inputs(steps=2 + STEPS), torch.randn(N, 2 + STEPS, 3, X)
    options = FROZEN | {"history": 2, "feedback": FEEDBACK, "normalise": normalise, "batch_size": 3}
    options |= {"validation": data, "checkpoint": tmp_path / "run.h5"}
    options |= {f"validation_{name}": value for name, value in given.items()}
    run = cpfast.train_snapshots(model, data, **options, **given)
    used = {name: values[:, 2:] for name, values in given["forcing"].items()}
    pred = loop(run.snapshots[0], data[:, :2, FEEDBACK], used, given["state"])
    scaled = (pred - data[:, 2:]) / data.std((0, 1, 3), correction=0)[:, None]
    loss = float(scaled.square().mean((1, 2, 3)).sqrt().mean())
    assert (run.epochs[0].loss, run.epochs[0].validation_loss) == pytest.approx((loss, loss), 1e-5)
    again = {"forcing": used, "state": given["state"], "feedback": None if normalise else FEEDBACK}
    close(rollout(run.snapshots[0], data[:, :2], STEPS, **again), pred)
    given["forcing"]["tide"] += 1
    with pytest.raises(ValueError, match="other forcing or state"):
        cpfast.train_snapshots(model, data, **options, **given)


def test_each_window_gets_the_forcing_of_its_own_times():
    model = wrap(nn.Conv1d(1, 1, 1), encode=lambda x, answer: answer)
    nn.init.ones_(model.model.weight), nn.init.zeros_(model.model.bias)
    data = torch.randn(N, 9, 1, X)
    options = FROZEN | {"history": 2, "steps": 2, "windows": 3, "normalise": False}
    run = cpfast.train_snapshots(model, data, forcing={"answer": data + 0.5}, **options)
    assert run.epochs[0].loss == pytest.approx(0.5 / float(data.std(correction=0)), rel=1e-5)
    with pytest.raises(ValueError, match="validation_forcing"):
        cpfast.train_snapshots(model, data, forcing={"answer": data}, validation=data, **options)


@pytest.mark.neuraloperator2
def test_an_fno_keeps_its_fast_path():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.fno = cpfast.build_operator(
                "fno", modes=(4,), width=8, in_channels=6, out_channels=3
            )

        def forward(self, x, wind, tide, state):
            out = self.fno(torch.cat([x, wind, state.field], 1))
            return out, state._replace(field=out[:, 1:2])

    model, (history, given) = Recurrent(), inputs()
    joined = wrap(
        model.fno, encode=lambda x, wind: torch.cat([x, wind, wind], 1), feedback=FEEDBACK
    )
    forced = {"forcing": {"wind": given["forcing"]["wind"]}}
    with cpfast.record_paths() as paths:
        pred = rollout(model, history, STEPS, feedback=FEEDBACK, **given)
        found = rollout(joined, history, STEPS, **forced)
    assert [path.fast for path in paths] == [True, True]
    close(pred, loop(model, history, **given))
    close(found, rollout(joined, history, STEPS, fast=False, **forced))
    with pytest.raises(TypeError, match=r"does not take 'wind'.*encode=lambda x, wind"):
        rollout(model.fno, history, STEPS, **forced)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"forcing": torch.ones(2, 3)}, TypeError, "Pass a dict"),
        ({"forcing": {"f": torch.ones(3)}}, ValueError, r"\[n or 1, steps"),
        ({"forcing": {"f": torch.ones(3, 3)}}, ValueError, "first axis must be 2"),
        ({"forcing": {"f": torch.ones(2, 2)}}, ValueError, "second axis must be 3"),
        ({"forcing": {"f": torch.ones(2, 4)}}, ValueError, "second axis must be 3"),
        ({"forcing": {"f": torch.ones(2, 3)}, "static": {"f": torch.ones(2)}}, ValueError, "twice"),
        ({"state": (torch.ones(2), torch.ones(3))}, ValueError, "state has shape"),
        ({"state": torch.ones(2)}, TypeError, r"must return \(output, state\)"),
        ({"feedback": 1}, TypeError, "List the output channels"),
        ({"feedback": [0, 0]}, ValueError, "each once"),
        ({"feedback": [0, 2]}, ValueError, "only 2 channels"),
        ({"feedback": [1, 0]}, ValueError, "every channel in another order"),
        ({"feedback": [2]}, ValueError, "history has 2 channels"),
    ],
)
def test_bad_inputs(options, error, message):
    with pytest.raises(error, match=f"rollout: .*{message}"):
        rollout(lambda x, **_: x, torch.zeros(2, 1, 2, 4), 3, **options)


@pytest.mark.parametrize("option", ["static", "forcing", "state"])
def test_labels_in_another_order_than_the_historys_are_refused(option):
    xarray = pytest.importorskip("xarray")
    dims = ("sample", "time", "channel", "lat")
    history = xarray.DataArray(
        np.random.default_rng(0).random((2, 1, 1, 3)), {"lat": [0, 1, 2]}, dims
    )

    def run(values):
        def model(x, f=None, state=None):
            return x + f.reshape(x.shape) if state is None else (x + state[:, 0], state)

        return rollout(
            model, history, 1, **{option: values if option == "state" else {"f": values}}
        )

    np.testing.assert_allclose(run(history), 2 * history)
    with pytest.raises(ValueError, match="labels of 'lat' in another order"):
        run(history.isel(lat=[2, 1, 0]))


@pytest.mark.neuraloperator2
def test_an_fno_with_diagnostics_keeps_its_plan():
    model = cpfast.build_operator("fno", modes=(4,), width=8, in_channels=4, out_channels=3)
    history = inputs()[0]
    with cpfast.record_paths() as paths:
        pred = rollout(model, history, STEPS, feedback=FEEDBACK)
    assert "the plan matched" in paths[0].reason
    close(pred, rollout(model, history, STEPS, feedback=FEEDBACK, fast=False))


def test_a_forcing_that_a_transform_cannot_place_is_refused():
    options = {"transform": Transform.swap(), "forcing": {"f": torch.ones(1, 1, 4, 4, 2)}}
    with pytest.raises(ValueError, match="last axes must be the grid's"):
        cpfast.equivariance_error(lambda x, f: x, torch.ones(1, 1, 1, 4, 4), 1, **options)
