"""No global setting of torch breaks a public call, or moves its result."""

import ast
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._device import _device_constructors

import cpfast
from every_call.public_calls import CASES, NAMES, Data, contents

# Training follows the precision that was asked for, and any fit keeps the guarantee.
TRAINS_ON_THE_DEVICE = {"calibrate, corrected"}


@contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "default device": partial(changed, torch.set_default_device, "cuda", None),
    "default dtype": partial(changed, torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": partial(changed, torch.use_deterministic_algorithms, True, False),
    "precision": partial(changed, torch.set_float32_matmul_precision, "medium", "highest"),
    "inference mode": torch.inference_mode,
}


@contextmanager
def all_settings(device):
    with ExitStack() as stack:
        for setting in SETTINGS.values():
            stack.enter_context(setting())
        # The stand-in's tensors would follow the CPU's autocast, and none of the GPU's.
        if device == "cpu" or not hasattr(torch.Generator("cuda"), "on_gpu"):
            stack.enter_context(torch.autocast(device, torch.bfloat16))
        yield


def assert_same(found, expected, tolerance):
    found, expected = contents(found), contents(expected)
    assert found.keys() == expected.keys()
    assert expected
    for path, value in expected.items():
        assert (type(found[path]), found[path].dtype) == (type(value), value.dtype), path
        pair = found[path], value
        if torch.is_tensor(value):
            assert found[path].device == value.device, path
            pair = [each.numpy(force=True) for each in pair]
        if pair[0].dtype.kind == "f":
            np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(*pair, err_msg=path)


@pytest.fixture(autouse=True)
def _cublas_workspace(monkeypatch):
    """Older versions of torch ask for this in deterministic mode."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", NAMES)
def test_a_call_under_every_setting_at_once(name, device):
    data = Data(device)
    call, usual = CASES[name](data), CASES[name](data)
    with all_settings(device):
        found = call()
    if name in TRAINS_ON_THE_DEVICE:
        assert found.evaluate(*data.pair).coverage > 0.9
    else:
        assert_same(found, usual(), 1e-5)


def operator():
    return cpfast.build_operator("fno", modes=(4, 4), width=4, in_channels=1, out_channels=1)


@pytest.mark.cuda
def test_an_operator_is_built_on_the_cpu_from_its_seed():
    with SETTINGS["default device"]():
        found = operator()
    assert_same([*found.parameters()], [*operator().parameters()], 0)


def test_an_operator_runs_whatever_the_default_dtype():
    with SETTINGS["default dtype"]():
        assert cpfast.rollout(operator(), torch.ones(1, 1, 1, 8, 8), 1).isfinite().all()


@pytest.mark.cuda
@pytest.mark.neuraloperator2
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_planned_rollout(device):
    """Without autocast, under which the model runs as it is."""
    model, history = operator().to(device), Data(device).pred[:2, :1]
    with ExitStack() as stack, cpfast.record_paths() as paths:
        for setting in SETTINGS.values():
            stack.enter_context(setting())
        found = cpfast.rollout(model, history, 2)
    assert [path.reason for path in paths if not path.fast] == []
    assert_same(found, cpfast.rollout(model, history, 2), 1e-5)


def test_training_under_autocast_sees_its_own_updates():
    model = torch.nn.Conv1d(1, 1, 1)
    torch.nn.init.constant_(model.weight, 0.5)
    torch.nn.init.zeros_(model.bias)
    data = torch.linspace(-1, 1, 32).view(4, 1, 1, 8) * torch.tensor([1.0, 2]).view(2, 1, 1)
    options = {"history": 1, "cycles": 1, "epochs_per_cycle": 16, "max_learning_rate": 0.05}
    usual = cpfast.train_snapshots(model, data, **options).epochs
    with torch.autocast("cpu", torch.bfloat16):
        found = cpfast.train_snapshots(model, data, **options).epochs
    assert usual[-1].loss < 0.7 * usual[0].loss
    assert found[-1].loss == pytest.approx(usual[-1].loss, rel=0.1)


@pytest.mark.cuda
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_precision_that_is_set_for_one_backend():
    data, matmul = Data("cuda"), torch.backends.cuda.matmul
    usual = data.learned(data.pred)
    with changed(partial(setattr, matmul, "fp32_precision"), "tf32", matmul.fp32_precision):
        assert_same(data.learned(data.pred), usual, 1e-5)


def on_the_default_device(source):
    """The lines that make a tensor and do not say where."""
    makers = {each.__name__.removeprefix("fft_") for each in _device_constructors()}
    return [
        call.lineno
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        if call.func.attr in makers and ast.unparse(call.func.value) in ("torch", "torch.fft")
        if not any(keyword.arg in ("device", None) for keyword in call.keywords)
    ]


def test_every_new_tensor_names_its_device():
    assert on_the_default_device("torch.ones(1, device=d)\ntorch.fft.fftfreq(2)") == [2]
    package = Path(cpfast.__file__).parent
    # Only the command line runs a study, and nothing can set a default there.
    paths = [path for path in package.rglob("*.py") if path.parent.name != "study"]
    found = {str(each): on_the_default_device(each.read_text()) for each in paths}
    assert {path: lines for path, lines in found.items() if lines} == {}
