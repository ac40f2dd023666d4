"""`info`, the self-check, and what happens on a GPU that the kernels cannot use."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import torch

import cpfast
from cpfast.kernels import backends, native
from cpfast.kernels.selfcheck import check_kernels
from kernel_support import slow_on


def run_info(*flags):
    testing = pytest.importorskip("click.testing")
    from cpfast.cli.info import info

    return testing.CliRunner().invoke(info, flags)


def pretend_gpu(monkeypatch, error, card, driver):
    module = SimpleNamespace(
        obstacle=lambda _: error,
        driver_version=lambda: driver,
        runtime_version=lambda: 13010,
        architectures=lambda: ["80-real", "90"],
    )
    monkeypatch.setattr(backends, "cuda_module", lambda: module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    return module


def test_info_says_what_will_run():
    facts = cpfast.info()
    assert facts["cpu_isa"] in facts["cpu_isas"]
    assert facts["threads"] == torch.get_num_threads()
    assert facts["cuda_built"] == bool(facts["cuda_architectures"])
    assert f"CPU kernels: {facts['cpu_isa']}" in run_info().output


@slow_on("emulated", "cuda")
def test_the_self_check_passes(backend):
    if backend.name == "reference":
        pytest.skip("the reference is what the others are checked against")
    outcomes = list(check_kernels(torch.device(backend.device)))
    assert len(outcomes) > 10
    assert [each for each in outcomes if each.mismatch] == []


@pytest.fixture
def _one_problem(monkeypatch):
    """A planted fault shows on any input."""
    problem = ((61, 34), torch.float32, cpfast.kernels.ScoreKind.ABSOLUTE)
    monkeypatch.setattr("cpfast.kernels.trials._PROBLEMS", [problem])


@pytest.mark.usefixtures("_one_problem")
def test_the_self_check_notices_one_wrong_bit(monkeypatch):
    def off_by_one(like, name, *arguments, right=native.launch):
        right(like, name, *arguments)
        if name == "select":
            values = arguments[-2]
            values[0, -1] = values[0, -1].nextafter(values.new_zeros(()))

    monkeypatch.setattr(native, "launch", off_by_one)
    result = run_info("--check", "--json")
    assert result.exit_code == 1
    assert {row["operation"] for row in json.loads(result.stdout)["check"] if row["mismatch"]} == {
        "select"
    }


@pytest.mark.usefixtures("_one_problem")
@pytest.mark.parametrize("operation", ["dropout", "pointwise", "spectral"])
def test_the_self_check_notices_a_wrong_layer(monkeypatch, operation):
    def spoiled(like, name, *arguments, right=native.launch):
        right(like, name, *arguments)
        if name == operation:
            arguments[-1][-1, -1, 0] += 1e-3

    monkeypatch.setattr(native, "launch", spoiled)
    outcomes = check_kernels(torch.device("cpu"))
    assert [each.operation for each in outcomes if each.mismatch] == [operation]


@pytest.mark.parametrize(
    ("error", "card", "driver", "words"),
    [
        ("InsufficientDriver", (9, 0), 0, "no NVIDIA driver"),
        ("InsufficientDriver", (9, 0), 12020, "supports CUDA 12.2, .* CUDA 13.1. Update the"),
        ("UnsupportedPtxVersion", (12, 0), 13000, "supports CUDA 13.0, .* Update the driver"),
        ("InvalidKernelImage", (9, 0), 13000, "Update the driver"),
        ("InvalidKernelImage", (9, 0), 13010, "CUDA reports cudaErrorInvalidKernelImage"),
        ("NoKernelImageForDevice", (7, 5), 13010, "sm_75, .* for 80-real, 90. .* CUDAARCHS=75 "),
        ("JitCompilerNotFound", (12, 0), 13010, "CUDAARCHS=120 "),
        ("NoKernelImageForDevice", (6, 1), 13010, "sm_61, .* sm_70 or later$"),
        ("InsufficientDriver", (6, 0), 12020, "sm_60, .* sm_70 or later$"),
        ("DevicesUnavailable", (9, 0), 13010, "cudaErrorDevicesUnavailable. Check .* nvidia-smi"),
    ],
)
def test_an_obstacle_comes_with_its_cure(monkeypatch, error, card, driver, words):
    pretend_gpu(monkeypatch, f"cudaError{error}", card, driver)
    assert re.search(words, backends.why_unusable(0))


@pytest.mark.parametrize(
    ("card", "driver", "words"),
    [
        ((8, 6), 13000, None),
        ((9, 0), 13000, None),
        ((12, 0), 13010, None),
        ((12, 0), 13000, "Update the driver"),
        ((9, 0), 12080, "Update the driver"),
        ((7, 5), 13010, "CUDAARCHS=75"),
    ],
)
def test_info_opens_no_context(monkeypatch, card, driver, words):
    pretend_gpu(monkeypatch, "", card, driver).obstacle = None
    monkeypatch.setattr(torch.cuda, "device", None)
    (gpu,) = cpfast.info()["cuda_devices"]
    assert words in gpu["obstacle"] if words else gpu["obstacle"] is None


def test_info_survives_a_driver_that_is_too_old_for_torch(monkeypatch):
    pretend_gpu(monkeypatch, "cudaErrorInsufficientDriver", (9, 0), 11040)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", None)
    assert "driver: 11.4" in run_info().output
    assert cpfast.info()["cuda_devices"] == []


def test_an_amd_gpu_is_not_taken_for_an_nvidia_one(monkeypatch):
    pretend_gpu(monkeypatch, "", (9, 0), 13010)
    assert backends.why_unusable(0) is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "AMD" in backends.why_unusable(0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("built", [False, True])
def test_an_unusable_gpu_gets_the_reference_and_one_warning(monkeypatch, built):
    if not built:
        monkeypatch.setattr(backends, "cuda_module", lambda: None)
    elif backends.cuda_module() is None:
        pytest.skip("this build has no CUDA kernels")
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    backends._cuda_is_usable.cache_clear()
    with pytest.warns(RuntimeWarning, match="driver" if built else "CPFAST_CUDA=ON") as caught:
        answers = [backends.has_native(torch.device("cuda:0")) for _ in range(3)]
    assert (answers, len(caught)) == ([False] * 3, 1)
