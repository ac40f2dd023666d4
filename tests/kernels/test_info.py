"""`info`, the self-check, and what happens on a GPU that the kernels cannot use."""

import contextlib
import json

import pytest
import torch

import cpfast
from cpfast.kernels import backends, native
from cpfast.kernels.selfcheck import check_kernels


def run_info(*flags):
    testing = pytest.importorskip("click.testing")
    from cpfast.cli.info import info

    return testing.CliRunner().invoke(info, flags)


def test_info_says_what_will_run():
    facts = cpfast.info()
    assert facts["cpu_isa"] in facts["cpu_isas"]
    assert facts["threads"] == torch.get_num_threads()
    assert facts["cuda_built"] == bool(facts["cuda_architectures"])
    assert f"CPU kernels: {facts['cpu_isa']}" in run_info().output


def test_the_self_check_passes(backend):
    if backend.name == "reference":
        pytest.skip("the reference is what the others are checked against")
    outcomes = list(check_kernels(torch.device(backend.device)))
    assert len(outcomes) > 10
    assert [each for each in outcomes if each.mismatch] == []


def test_the_self_check_notices_one_wrong_bit(monkeypatch):
    def off_by_one(*arguments, right=native.select):
        values, counts = right(*arguments)
        values[0, -1] = values[0, -1].nextafter(values.new_zeros(()))
        return values, counts

    monkeypatch.setattr(native, "select", off_by_one)
    result = run_info("--check", "--json")
    assert result.exit_code == 1
    assert {row["operation"] for row in json.loads(result.stdout)["check"] if row["mismatch"]} == {
        "select"
    }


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
