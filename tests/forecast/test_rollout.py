from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cpfast
from cpfast.forecast import build_operator, ensemble, rollout
from processes import run_python


def persistence(x):
    return x[:, -1:]


@given(
    n=st.integers(1, 5),
    time=st.integers(1, 3),
    channels=st.integers(1, 3),
    space=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    steps=st.integers(1, 5),
    batch_size=st.none() | st.integers(1, 6),
)
def test_a_linear_model_follows_its_recurrence(n, time, channels, space, steps, batch_size):
    rng = np.random.default_rng(0)
    history = rng.normal(size=(n, time, channels, *space))
    weight = rng.normal(size=(channels, time, channels))
    expected = history
    for _ in range(steps):
        frame = np.einsum("otc,ntc...->no...", weight, expected[:, -time:])
        expected = np.concatenate([expected, frame[:, None]], axis=1)

    def model(x):
        return torch.einsum("oi,ni...->no...", torch.from_numpy(weight).flatten(1), x)

    pred = rollout(model, history, steps, batch_size=batch_size)
    assert isinstance(pred, np.ndarray)
    np.testing.assert_allclose(pred, expected[:, time:], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16])
@pytest.mark.neuraloperator2
def test_history_of_another_type_leaves_complex_weights_alone(dtype):
    model = build_operator("fno", modes=(4, 4), width=4, in_channels=2, out_channels=1)
    types = [p.dtype for p in model.parameters()]
    history = torch.arange(96.0).reshape(1, 2, 1, 8, 6) % 7
    pred = rollout(model, history.to(dtype), 1)
    assert pred.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert not pred.requires_grad
    torch.testing.assert_close(pred[:, 0].float(), model(history.flatten(1, 2)))
    assert [p.dtype for p in model.parameters()] == types
    assert torch.complex64 in types


def test_a_float64_model_keeps_its_precision():
    model = nn.Conv1d(1, 1, 1).double()
    nn.init.ones_(model.weight)
    nn.init.constant_(model.bias, 1e-12)
    assert rollout(model, torch.ones(1, 1, 1, 1), 1).item() == 1 + 1e-12


def test_reversed_big_endian_read_only_history():
    history = np.arange(12, dtype=">f4").reshape(2, 2, 1, 3)[..., ::-1]
    history.flags.writeable = False
    np.testing.assert_array_equal(rollout(persistence, history, 1), history[:, -1:])


def test_a_model_may_overwrite_its_input_and_reuse_its_output():
    out = torch.empty(2, 1, 3)

    def model(x, offset):
        out.copy_(x.add_(1).sum(1, keepdim=True))
        offset.zero_()
        return out

    history, offset = torch.zeros(2, 2, 1, 3), torch.ones(2)
    pred = rollout(model, history, 3, static={"offset": offset}, batch_size=2)
    assert pred[0, :, 0, 0].tolist() == [2, 4, 8]
    assert not history.any()
    assert offset.all()


@pytest.mark.parametrize("fails", [False, True])
def test_every_submodule_gets_its_mode_back(fails):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.5), nn.Conv1d(1, 1 + fails, 1))
    model[2].eval()
    history = torch.randn(4, 1, 1, 5)
    if fails:
        with pytest.raises(ValueError, match="returned shape"):
            rollout(model, history, 2)
    else:
        assert torch.equal(rollout(model, history, 2), rollout(model, history, 2))
    assert [m.training for m in model.modules()] == [True, True, True, False]
    assert model[0].num_batches_tracked == 0
    assert torch.is_grad_enabled()


def test_static_fields_follow_their_samples_through_batches():
    def adapt(model, x, *, own, shared, label):
        assert label.dtype == torch.int64
        return model(x) + own + shared * label[:, None, None]

    static = {
        "own": np.arange(5.0).reshape(5, 1, 1),
        "shared": np.array([[[10.0, 20.0]]]),
        "label": np.array([0, 1, 0, 1, 2]),
    }
    pred = rollout(
        persistence, torch.zeros(5, 1, 1, 2), 2, static=static, adapt=adapt, batch_size=2
    )
    assert pred[:, 1, 0].tolist() == [[0, 0], [22, 42], [4, 4], [26, 46], [48, 88]]


def test_batches_fill_the_memory_budget_without_passing_it():
    sizes = []

    def model(x):
        sizes.append(len(x))
        return x.repeat(1, 256, 1).sin().mean(1, keepdim=True)

    history = torch.zeros(100, 1, 1, 256)
    row = 2 * 256 * 256 * 4
    rollout(model, history, 1, max_memory=20 * row)
    assert 5 <= max(sizes) <= 20
    sizes.clear()
    rollout(model, history, 1, max_memory=1)
    assert set(sizes) == {1}


FLIP = cpfast.Transform.reflection(0, ndim=1)


@pytest.mark.parametrize(
    "call",
    [
        partial(rollout, steps=1),
        lambda model, x, **options: cpfast.predict(model, x[:, 0], **options),
        lambda model, x, **options: ensemble([model, model], x, 1, **options),
        partial(cpfast.mc_dropout, steps=1, samples=2),
        partial(cpfast.symmetry_average, steps=1, transforms=[FLIP, FLIP]),
        partial(cpfast.equivariance_error, steps=1, transform=FLIP),
    ],
)
def test_max_memory_takes_a_unit(call):
    def largest_batch(memory):
        model, sizes = nn.Dropout(), []
        model.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
        call(model, torch.ones(100, 1, 1, 256), max_memory=memory)
        return max(sizes)

    assert 1 < largest_batch("64KiB") == largest_batch(2**16) < 100 <= largest_batch("2GB")
    with pytest.raises(ValueError, match=r"^\w+: max_memory is '2 apples'.*'500MB'"):
        largest_batch("2 apples")


def test_a_compiled_model_runs():
    model, history = nn.Conv1d(1, 1, 1), torch.randn(3, 1, 1, 4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(rollout(compiled, history, 2), rollout(model, history, 2))


def test_another_device_gets_a_copy_of_the_model():
    model = build_operator("fno", modes=(4,), width=4, in_channels=1, out_channels=1)
    history = torch.zeros(2, 1, 1, 8)
    before = rollout(model, history, 1)  # Leaves a coordinate grid cached on the CPU.
    pred = rollout(model, history.to("meta"), 3, device="meta")
    assert (pred.device.type, pred.shape) == ("meta", (2, 3, 1, 8))
    assert torch.equal(rollout(model, history, 1), before)


def test_progress_counts_every_rollout(capsys):
    history = torch.zeros(5, 1, 1, 2)
    rollout(persistence, history, 1)
    assert capsys.readouterr().err == ""
    rollout(persistence, history, 1, batch_size=2, progress=True)
    assert "5/5" in capsys.readouterr().err
    ensemble([persistence] * 3, history, 1, batch_size=2, progress=True)
    assert "15/15" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": lambda x: x}, ValueError, r"returned shape \(3, 2, 4\).*\(3, 1, 4\)"),
        ({"model": lambda x: x[:, 0]}, ValueError, "returned shape"),
        ({"model": lambda x: x[:1, :1], "batch_size": 3}, ValueError, "for a batch of 3"),
        ({"model": lambda x: (x,)}, TypeError, "returned a tuple"),
        ({"model": lambda x: x[:, :1] * 1j}, TypeError, "complex64"),
        ({"model": "fno.pt"}, TypeError, "model is a str"),
        ({"history": torch.zeros(3, 2, 4)}, ValueError, "channel axis"),
        ({"history": torch.zeros(0, 2, 1, 4)}, ValueError, "no empty axis"),
        ({"steps": 0}, ValueError, "steps is 0"),
        ({"steps": 2.0}, TypeError, "steps is 2.0"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"batch_size": 1, "max_memory": 1}, ValueError, "Choose one"),
        ({"static": torch.zeros(3, 4)}, TypeError, "Pass a dict"),
        ({"static": {"force": torch.zeros(4)}}, ValueError, r"static\['force'\].*must be 3"),
        ({"adapt": 3}, TypeError, "adapt is 3"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"model": persistence, "history": torch.zeros(3, 2, 1, 4), "steps": 1}
    with pytest.raises(error, match=f"rollout: .*{message}"):
        rollout(**arguments | change)


def test_neuraloperator_loads_only_for_building():
    code = (
        "import sys, torch; from cpfast.forecast import mc_dropout;"
        "mc_dropout(torch.nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1, 9), 1, rate=0.5);"
        "assert 'neuralop' not in sys.modules"
    )
    run_python(code)


@pytest.mark.parametrize(
    "dims",
    [("sample", "time", "channel", "x"), ("init", "Time", "variable", "lon"), None],
)
def test_a_data_array_in_order_is_read(dims):
    values = np.random.default_rng(0).normal(size=(3, 1, 3, 3))
    history = pytest.importorskip("xarray").DataArray(values, dims=dims)
    np.testing.assert_array_equal(rollout(lambda x: 2 * x, history, 1), 2 * values)


@pytest.mark.parametrize(
    "dims", ["time sample channel x", "sample time x y", "sample time x channel", "x t level batch"]
)
def test_a_data_array_out_of_order_is_refused(dims):
    history = pytest.importorskip("xarray").DataArray(np.ones((1, 1, 1, 1)), dims=dims.split())
    with pytest.raises(ValueError, match=r"history has dimensions .* transpose"):
        rollout(lambda x: x, history, 1)


def test_a_transposed_static_field_is_refused():
    dims = ("sample", "time", "channel", "y", "x")
    history = pytest.importorskip("xarray").DataArray(np.ones((2, 1, 1, 3, 3)), dims=dims)
    depth = history.isel(time=0)
    assert (rollout(lambda x, depth: x + depth, history, 1, static={"depth": depth}) == 2).all()
    with pytest.raises(ValueError, match=r"static\['depth'\] has dimensions"):
        rollout(lambda x, depth: x, history, 1, static={"depth": depth.transpose(..., "x", "y")})


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_default_batch_does_not_grow_with_the_threads(threads, monkeypatch):
    rows = []

    def wide(x):
        rows.append(len(x))
        return x.repeat(1, 1024, 1)[:, :1]  # 4 MiB a row.

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rollout(wide, torch.zeros(20, 1, 1, 1024), 1)
    assert 4 <= max(rows) <= 8
    assert max(rows) % threads == 0


def test_a_few_samples_left_over_join_the_default_batch(monkeypatch):
    monkeypatch.setattr("cpfast.forecast.runner.rows_within", lambda *_: 15)

    def batches(n, **options):
        rows = []
        rollout(lambda x: rows.append(len(x)) or x, torch.zeros(n, 1, 1, 2048), 1, **options)
        return rows

    assert (batches(16), batches(20), batches(16, max_memory=9)) == ([16], [15, 5], [15, 1])
