"""The interpreter refuses what it does not know, runs the code that it is given, and counts."""

import re

import pytest
import torch

import cpfast
from cpfast import kernels
from cpfast.forecast.fast.precision import TOLERANCE
from cpfast.kernels import ScoreKind, Source, backends
from interpreter import Interpreter, Listing, short_name, why_undecodable, workloads
from interpreter.cards import A100, H100
from kernel_support import interpreted_module, machine_code


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def architecture(request):
    machine_code(request.param)
    return request.param


def test_every_instruction_of_every_kernel_is_known(architecture):
    code = machine_code(architecture)
    assert all("EXIT" in listing.text for listing in code.values())
    assert {why_undecodable(listing) for listing in code.values()} == {None}


@pytest.mark.parametrize(
    ("instruction", "complaint"),
    [
        ("FSWZADD R0, R1, R2", "unknown instruction"),
        ("MUFU.SIN R0, R1", "unknown instruction"),
        ("FADD.RU R0, R1, R2", "unknown modifier RU"),
        ("FADD.WIDE R0, R1, R2", "unknown modifier WIDE"),
        ("ATOMG.E.ADD.F32 PT, R0, [R2.64], R4", "unknown modifier F32"),
        ("FADD R0, R1.ROW, R2", "unknown suffix ROW"),
        ("S2R R0, SR_CLOCKLO", "unknown operand"),
    ],
)
def test_what_is_unknown_is_an_error(instruction, complaint):
    machine_code(90)
    assert why_undecodable(Listing(0, f"0 0 {instruction}")) == f"{complaint} in `{instruction}`"


def scores_with(architecture, change, truth, pred):
    """`scores`, after `change` has been made to the text of its kernels."""
    code = machine_code(architecture).items()
    changed = {name: Listing(0, change(each.text)) for name, each in code if "scores_" in name}
    with backends.forced(emulator=Interpreter(changed)):
        return kernels.scores(Source(ScoreKind.ABSOLUTE, truth, pred))


def test_a_changed_instruction_is_caught(architecture):
    truth, pred = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
    assert scores_with(architecture, str, truth, pred).equal((truth - pred).abs())

    def add_instead(text):
        return re.sub(r"(FADD R\d+, [^-;\n]*)-", r"\1", text)

    assert scores_with(architecture, add_instead, truth, pred).equal((truth + pred).abs())
    with pytest.raises(RuntimeError, match="scores failed: unknown instruction in `FSUB"):
        scores_with(architecture, lambda text: text.replace("FADD", "FSUB"), truth, pred)


def watch_program(program, **options):
    """One warp runs `program`, with a lane's index in R0 and the address of 4 KiB in R2.

    A line starts with the scoreboards that it waits for, as a mask, and the one that it holds.
    """
    memory = torch.zeros(1024)
    lines = [
        "0 7 S2R R0, SR_TID.X",
        "0 7 ISETP.GE.AND P0, PT, R0, 0x20, PT",
        "0 7 @P0 EXIT",
        f"0 7 MOV R2, {memory.data_ptr() & 0xFFFFFFFF:#x}",
        f"0 7 MOV R3, {memory.data_ptr() >> 32:#x}",
        *program.strip().splitlines(),
        "0 7 EXIT",
    ]
    fields = (line.split(maxsplit=2) for line in lines)
    code = "".join(f"{int(a) << 11 | 7 << 8 | int(b) << 5:x} 0 {text}\n" for a, b, text in fields)
    # It takes the place of the kernel for `scores`, with static shared memory.
    listing = Listing(0, f"kernel program 80 16 0 8192\n{code}")
    device = Interpreter(dict.fromkeys(machine_code(90), listing))
    with backends.forced(emulator=device), device.watch(**options) as launches:
        kernels.scores(Source(ScoreKind.VALUE, torch.zeros(1, 1)))
    return launches[0]


@pytest.mark.parametrize(
    ("load", "stride", "waves", "least"),
    [
        ("LDS", 0, 1, 1),
        ("LDS", 4, 1, 1),
        ("LDS", 8, 2, 1),
        ("LDS", 128, 32, 1),
        ("LDS", 132, 1, 1),
        ("LDS.128", 16, 4, 4),
        ("LDS.128", 32, 8, 4),
    ],
)
def test_bank_conflicts_are_counted(load, stride, waves, least):
    launch = watch_program(f"0 7 IMAD R1, R0, {stride:#x}, RZ\n0 0 {load} R4, [R1]")
    assert (launch.shared_waves, launch.least_shared_waves) == (waves, least)


@pytest.mark.parametrize(("awaited", "round_trips"), [(0, 1), (1, 3)])
def test_loads_in_flight_are_counted_and_timed(awaited, round_trips):
    loads = "".join(f"{awaited} 0 LDG.E R{4 + i}, [R2.64+{1024 * i:#x}]\n" for i in range(3))
    program = f"0 7 IMAD.WIDE R2, R0, 0x8, R2\n{loads}1 7 NOP"
    launch = watch_program(program, card=H100, timed=True)
    assert (launch.global_loads, launch.round_trips) == (3, round_trips)
    assert (launch.loaded_bytes, launch.fetched_bytes) == (3 * 128, 3 * 256)
    cycles = 1e3 * launch.microseconds * H100.gigahertz
    assert 0 < cycles - round_trips * H100.dram_latency < 150


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("0 0 LDS R4, [0x2000]", "out of bounds in shared memory"),
        ("0 0 LDG.E.128 R4, [R2.64+0x4]", "misaligned access"),
        ("0 7 R2P PR, R0, 0x1\n0 0 @P0 SHFL.BFLY PT, R4, R0, 0x1, 0x1f", "inactive lane"),
    ],
)
def test_a_fault_stops_the_launch(program, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        watch_program(program)


@pytest.mark.parametrize("card", [H100, A100])
def test_a_stream_is_modelled_near_the_memorys_speed_and_keeps_its_result(card):
    small = card._replace(multiprocessors=2, dram_rate=2 * card.dram_rate / card.multiprocessors)
    device, workload = interpreted_module(90), workloads.scores(64, 4096)
    with backends.forced(emulator=device), device.watch(small, timed=True) as launches:
        found = workload.run()
    assert found.equal(workload.run())
    (launch,) = launches
    assert short_name(launch.kernel) == "scores"
    assert 1 <= launch.microseconds / (workload.bytes / small.dram_rate / 1e3) < 1.5


def test_the_public_fno_gives_the_cpus_band(architecture, public_data, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    from support.public_fno import PublicFNO

    # The job is far too short to repay capture.
    monkeypatch.setattr("cpfast.forecast.fast.capture.family.LEAST_STEP_POINTS", 0)
    monkeypatch.setattr("cpfast.forecast.fast.capture.family.LEAST_JOB_POINTS", 0)
    model = PublicFNO()
    weights = public_data / "ukaea" / "FNO_NavierStokes_glum-muntin.pth"
    model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    model = cpfast.wrap(model, input="b x y (t c)", output="b x y (t c)")
    # Waves that drift across a 16 × 16 grid, with 10 frames of history and 20 of truth.
    angle = torch.arange(16) * (torch.pi / 8)
    phase = torch.arange(14).view(-1, 1, 1, 1, 1) + 0.02 * torch.arange(30).view(-1, 1, 1, 1)
    frames = torch.sin(angle + phase) * torch.cos(angle[:, None] - phase)
    history, truth = frames.split([10, 20], 1)

    def band_and_evaluation(pred):
        band = cpfast.calibrate(pred[:9], truth[:9], alpha=0.2)
        return band, band.evaluate(pred[9:], truth[9:])

    device = interpreted_module(architecture)
    with backends.forced(emulator=device), cpfast.record_paths() as paths, device.watch() as ran:
        pred = cpfast.rollout(model, history, 20)
        band, evaluation = band_and_evaluation(pred)
    assert paths[0].fast, paths[0].reason
    assert {"pointwise", "mix_modes", "coverage"} < {short_name(each.kernel) for each in ran}
    # From the same forecasts, the CPU gives the same bits.
    cpu_band, cpu_evaluation = band_and_evaluation(pred)
    assert band.radius.equal(cpu_band.radius)
    assert 0 < evaluation.coverage == cpu_evaluation.coverage < 1
    assert evaluation.mean_width == pytest.approx(cpu_evaluation.mean_width, rel=1e-9)
    # The tolerance is for one call of the model. This one's second call quadruples any error.
    stock = cpfast.rollout(model, history, 20, fast=False)
    assert (pred - stock)[:, :10].norm() <= TOLERANCE * stock[:, :10].norm()
    assert (pred - stock)[:, 10:].norm() <= 5 * TOLERANCE * stock[:, 10:].norm()
    stock_radius = band_and_evaluation(stock)[0].radius
    assert (band.radius - stock_radius).norm() <= 5 * TOLERANCE * stock_radius.norm()
