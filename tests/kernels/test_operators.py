"""The kernels as PyTorch operators, and as guests in a process."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

from cpfast import kernels
from cpfast.kernels import (
    Intervals,
    Rank,
    Reduction,
    ScoreKind,
    Source,
    _cpu,
    backends,
    native,
    operations,
)
from processes import in_fork, run_python


def operator_arguments(device):
    generator = torch.Generator().manual_seed(0)
    truth, pred, scale = torch.rand(3, 20, 12, generator=generator).to(device)
    source = ([truth, pred, None, scale, truth > 0.1], int(ScoreKind.ABSOLUTE))
    intervals = [pred, None, scale, scale[0], scale[1]]
    counts, wide = torch.ones(12, dtype=torch.int64, device=device), truth.double()
    return {
        "scores": ([truth, pred, None, scale, None], source[1]),  # NaN would fail opcheck.
        "select": (*source, [0, 1, 9, 10]),
        "select_pooled": (*source, 6, True, [0, 0, 1, 2], None, counts, None),
        "keep_largest": (*source, torch.zeros(8, 12, device=device), counts.clone()),
        "sort": (*source, torch.tensor([[0, 1, 9, 10], [2, 0, 0, 1]])),
        "look_up": (*source, scale.cumsum(0), 20 * counts),
        "crps": (source[0], scale.cumsum(0), 20 * counts, 0.0, torch.inf, wide[0]),
        "reduce_groups": (*source, 4, 1, wide[0]),
        "bounds": (intervals,),
        "coverage": (intervals, truth, None, 6, counts),
        "update_moments": (truth, 3, wide[0].clone(), wide[1].clone()),
        "gaussian_sums": (pred, scale, truth, None, 6, wide[0, :3].cumsum(0), wide[:4, :2]),
        "ensemble_sums": (pred.view(5, 2, 2, 12), truth[:4].view(2, 2, 12), None, None),
        "dropout": (truth.view(12, 5, 4).mT, counts, 1, 3 << 32, 0.25),
    }


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.hardware])]
)
def device(request):
    return request.param


def test_every_operator_is_tried_here():
    assert {each.name for each in operations.OPERATIONS if each.operator} == {
        *operator_arguments("cpu")
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", operator_arguments("cpu"))
def test_opcheck(device, name):
    results = torch.library.opcheck(
        getattr(torch.ops.cpfast, name).default, operator_arguments(device)[name]
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "place"), [("scores", 1), ("bounds", 2), ("bounds", 3)])
def test_an_operand_on_another_device_is_refused(name, place):
    operands, *others = operator_arguments("cpu")[name]
    operands[place] = operands[place].to("meta")
    with pytest.raises(ValueError, match="on cpu was given a tensor on meta"):
        getattr(operations, name).OPERATION.operator.by_kernel(native.launch, operands, *others)


@pytest.mark.cuda
@pytest.mark.hardware
@pytest.mark.parametrize("name", operator_arguments("cpu"))
def test_an_operator_queues_on_the_current_stream_without_waiting(name):
    operator = getattr(torch.ops.cpfast, name).default
    plain, late = operator_arguments("cuda")[name], operator_arguments("cuda")[name]
    tensors = [each for each in tree_leaves(late) if torch.is_tensor(each)]
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        # This also loads every kernel, which may wait for the device.
        expected = operator(*plain)
        copies = [each.clone() for each in tensors]
        for each, copy in zip(tensors, copies, strict=True):
            each.copy_(copy).zero_()
        # Until this stream wakes, `late` holds zeros, which a kernel on any other would read.
        torch.cuda._sleep(2 * 10**8)
        for each, copy in zip(tensors, copies, strict=True):
            each.copy_(copy)
        found = operator(*late)
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close((found, late), (expected, plain), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_the_kernels_compile_into_one_graph(device):
    def pipeline(pred, truth):
        source = Source(ScoreKind.ABSOLUTE, truth, pred)
        radius = kernels.select(source, [Rank(0, 1, 9, 10)])[0][0]
        intervals = Intervals(pred, None, None, radius, radius)
        return (
            kernels.scores(source),
            *kernels.select(source, [Rank(0, 1, i, 10) for i in range(1, 10)]),
            *kernels.look_up(source, *kernels.sort(source)),
            *kernels.select_pooled(source, 4, Rank(2), per_row=True),
            *kernels.reduce_groups(source, 4, Reduction.MAXIMUM),
            *kernels.bounds(intervals),
            *kernels.coverage(intervals, truth, None, 4),
        )

    compiled = torch.compile(pipeline, fullgraph=True, backend="aot_eager")
    for rows in (20, 31):
        pred, truth = torch.randn(2, rows, 8, device=device)
        torch.testing.assert_close(compiled(pred, truth), pipeline(pred, truth), rtol=0, atol=0)


def median_of(data):
    return kernels.select(Source(ScoreKind.VALUE, data), [Rank(len(data) // 2)])[0]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(60, 5000), (300, 1001), (300_000, 1)])
def test_results_do_not_depend_on_the_threads(threads, shape):
    pred, truth = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    intervals = Intervals(pred, None, None, pred[0].abs(), pred[0].abs())
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append((median_of(truth), *kernels.coverage(intervals, truth, None, shape[1])))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_hang(threads):
    threads(2)
    data = torch.randn(100, 2000)
    expected = median_of(data).tolist()
    assert in_fork(lambda: os._exit(median_of(data).tolist() != expected)) == 0


def test_cpfast_isa_forces_an_instruction_set():
    slowest = _cpu.instruction_sets()[0]
    code = "import cpfast; print(cpfast.info()['cpu_isa'])"
    assert run_python(code, CPFAST_ISA=slowest).stdout.strip() == slowest
    error = run_python(code, CPFAST_ISA="mmx", exit_code=1).stderr
    assert "CPFAST_ISA is 'mmx'" in error
    assert slowest in error


def test_the_native_kernels_are_the_default():
    ran = []
    with backends.forced(ran=ran):
        median_of(torch.randn(20, 20))
        median_of(torch.randn(50, 20))
        median_of(torch.randn(200, 20))
        median_of(torch.randn(20000, 1))
        median_of(torch.randn(20000, 16))
    assert ran == ["network", "bisect", "bytes", "bracket", "bracket"]
