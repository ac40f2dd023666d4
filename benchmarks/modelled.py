"""Modelled times of the CUDA kernels, from their machine code. It needs `make test`, and no GPU.

The floor is the time that the card's memory takes for the bytes that must be read and written.
With --jumps it finds the sizes at which other kernels take over, and compares the two sides.
docs/gpu.md states the model's error.
"""

import argparse
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cpfast
from cpfast.forecast.fast.plan import Plan
from cpfast.kernels import backends
from support.measuring import save

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from interpreter import Interpreter, Launch, listings, short_name, why_absent
from interpreter import workloads as w
from interpreter.cards import CARDS, Card
from interpreter.workloads import Workload

# Microseconds between two launches on one stream.
GAP = 1.5
ROWS, COLS, BATCH = 1000, 40960, 64
# For the operations on sorted columns. A table has as many entries.
SAMPLES = (100, 300, 600, 1000)


def fno_step(width: int) -> Workload:
    """neuraloperator's FNO, with four blocks of 16 × 16 modes, from ten frames to the next."""
    model = cpfast.build_operator(
        "fno", modes=(16, 16), width=width, in_channels=10, out_channels=1
    )
    history = torch.randn(BATCH, 10, 1, w.SIDE, w.SIDE)
    with mock.patch.object(Plan, "unroll", autospec=True, side_effect=Plan.unroll) as unroll:
        cpfast.rollout(model, history[:1], 1)
    plan = unroll.call_args.args[0]
    run = functools.partial(plan.unroll, history, 1)
    with backends.choices.get().emulator.watch(every_block=False):
        run()  # This fills the workspace.
    # The lifting writes a field, and the projection reads one. A block's convolution reads one and
    # writes one, and its chain reads two and writes one.
    values = BATCH * w.SIDE**2 * width
    return Workload(run, values, 4 * values * (2 + 5 * len(plan.blocks)), w.small_tensors(plan))


def case(make: Callable[..., Workload], *sizes: Any) -> Callable[[], Workload]:
    return functools.partial(make, *sizes)


CASES = {
    **{
        f"select 1000 x 40960, alpha {alpha}": case(w.select, ROWS, COLS, alpha)
        for alpha in (0.05, 0.1, 0.2, 0.5)
    },
    "select 10000 x 4096, alpha 0.05": case(w.select, 10_000, 4096, 0.05),
    "select 2579 x 15872, alpha 0.05": case(w.select, 2579, 15_872, 0.05),
    'select_pooled for "average"': case(w.select_pooled, ROWS, COLS, 4096, False),
    'select_pooled for "fraction"': case(w.select_pooled, ROWS, COLS, COLS, True),
    **{f"99 alphas, {n} x 40960": case(w.select_many, n, COLS, 99) for n in SAMPLES},
    **{f"sort {n} x 40960": case(w.sort, n, COLS) for n in SAMPLES},
    **{f"look_up {n} x 40960": case(w.look_up, n, COLS, n) for n in SAMPLES},
    **{f"crps {n} x 40960": case(w.crps, n, COLS, n) for n in SAMPLES},
    "crps 1000 x 40960, one limit": case(w.crps, ROWS, COLS, ROWS, 0.0),
    "coverage": case(w.coverage, ROWS, COLS, COLS),
    "reduce_groups": case(w.reduce_groups, ROWS, COLS, COLS),
    "gaussian_sums": case(w.gaussian_sums, ROWS, COLS),
    "ensemble_sums, 50 members": case(w.ensemble_sums, 50, ROWS * COLS // 50),
    "ensemble_sums, one 64 x 64 field": case(w.ensemble_sums, 50, 4096),
    "reduce_meshes 200 x 100000": case(w.reduce_meshes, 200, 100_000),
    "select_meshes 200 x 100000": case(w.select_meshes, 200, 100_000),
    **{f"chain, width {n}": case(w.block_chain, BATCH, n) for n in (32, 64, 128)},
    **{f"convolution, width {n}": case(w.convolution, BATCH, n, 16) for n in (32, 64, 128)},
    "factorised convolution, width 32": case(w.factorised_convolution, BATCH, 32, 16),
    "group norm, width 32": case(w.norm, BATCH, 32, 1),
    "layer norm, width 32": case(w.norm, BATCH, 32, None),
    **{f"FNO step, width {n}": case(fno_step, n) for n in (32, 64, 128)},
}

# Each makes a workload from one size. The steps keep rows aligned, which decides another kernel.
SWEEPS: dict[str, tuple[Callable[[int], Workload], range]] = {
    "select 1000 x 40960, depth": (lambda n: w.select(ROWS, COLS, n / 1001), range(1, 501)),
    "select n x 40960": (lambda n: w.select(n, COLS, 0.05), range(20, 1601)),
    "select n x 4096": (lambda n: w.select(n, 4096, 0.05), range(20, 10_001)),
    "select n x 32": (lambda n: w.select(n, 32, 0.05), range(20, 1_000_001)),
    "select 1000 x n": (lambda n: w.select(ROWS, n, 0.05), range(4, COLS + 1, 4)),
    "select_pooled, 1000 pools of n": (
        lambda n: w.select_pooled(ROWS, n, n, True),
        range(32, COLS + 1, 4),
    ),
    "select_pooled, n pools of 262144": (
        lambda n: w.select_pooled(n, 2**18, 2**18, True),
        range(1, 257),
    ),
    "coverage n x 40960": (lambda n: w.coverage(n, COLS, COLS), range(1, ROWS + 1)),
    "reduce_groups 1000 x n": (lambda n: w.reduce_groups(ROWS, n, n), range(4, COLS + 1, 4)),
    "gaussian_sums 1000 x n": (lambda n: w.gaussian_sums(ROWS, n), range(4, COLS + 1, 4)),
    "ensemble_sums, members": (lambda n: w.ensemble_sums(n, 2**17), range(2, 257)),
    "chain, width": (lambda n: w.block_chain(16, n), range(8, 257, 8)),
    "convolution, modes": (lambda n: w.convolution(16, 32, n), range(2, 65, 2)),
}


class TorchOperators(TorchDispatchMode):
    """The bytes that each of torch's own operators moves. An FFT makes a pass for each axis."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "cpfast":
            return func(*args, **(kwargs or {}))
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh")):
            read = args[name in ("copy_", "zero_", "fill_") :]
            tensors = [each for each in tree_leaves((read, result)) if torch.is_tensor(each)]
            moved = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
            self.bytes += [moved] * (len(args[1]) if name.startswith("_fft") else 1)
        return result


class Estimate(NamedTuple):
    launches: list[Launch]
    kernels: float
    """Microseconds, with the gaps between them, like the next two."""
    torch: float
    floor: float

    @property
    def total(self) -> float:
        return self.kernels + self.torch


def estimate(device: Interpreter, card: Card, workload: Workload) -> Estimate:
    options = {"timed": True, "every_block": workload.adaptive, "cached": workload.cached}
    with device.watch(card, **options) as launches, TorchOperators() as operators:
        workload.run()
    rate = 1e3 * card.dram_rate
    kernels = sum(each.microseconds for each in launches) + GAP * max(len(launches) - 1, 0)
    by_torch = sum(GAP + moved / rate for moved in operators.bytes)
    return Estimate(launches, kernels, by_torch, workload.bytes / rate)


def times(device: Interpreter, card: Card, label: str) -> Iterator[tuple[str, dict[str, Any]]]:
    found = estimate(device, card, CASES[label]())
    line = f"{found.total:8.1f} µs, floor {found.floor:6.1f}; launches: {len(found.launches)}"
    if longest := max(found.launches, key=lambda each: each.microseconds, default=None):
        line += f"; {short_name(longest.kernel)} takes {longest.microseconds:.1f}"
        line += f", {longest.busiest} {longest.busiest_share:.0%} busy"
    if found.torch:
        line += f"; {found.torch:.1f} are torch's operators, estimated from their bytes"
    yield line, found._asdict() | {"launches": [each._asdict() for each in found.launches]}


def jumps(device: Interpreter, card: Card, label: str) -> Iterator[tuple[str, dict[str, Any]]]:
    make, sizes = SWEEPS[label]

    @functools.cache
    def kernels_at(index: int) -> tuple[str, ...]:
        workload = make(sizes[index])
        with device.watch(card, every_block=False) as launches:
            workload.run()
        return tuple(each.kernel for each in launches)

    def changes(low: int, high: int) -> list[int]:
        if kernels_at(low) == kernels_at(high):
            return []
        middle = (low + high) // 2
        return changes(low, middle) + changes(middle, high) if middle > low else [high]

    def side(index: int) -> tuple[str, float, int]:
        workload = make(sizes[index])
        total = estimate(device, card, workload).total
        names = "+".join(dict.fromkeys(map(short_name, kernels_at(index)))) or "torch"
        return f"{sizes[index]} ({names}, {total:.1f} µs)", total, workload.values

    # Bisection would miss a kernel that comes and goes, so it starts from points a quarter apart.
    points = sorted({round(len(sizes) / 1.25**power) for power in range(64)} - {0})
    for low, high in itertools.pairwise(points):
        for index in changes(low - 1, high - 1):
            (below, before, fewer), (above, after, more) = side(index - 1), side(index)
            # More values may take longer in proportion, and need not take any less.
            jump = max(after / before * fewer / more, before / after, 1)
            yield f"{jump:5.2f} times, from {below} to {above}", {"at": sizes[index], "jump": jump}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the labels")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--jumps", action="store_true", help="compare the sides of each threshold")
    parser.add_argument("--out", type=Path, help="folder for modelled.json")
    arguments = parser.parse_args()
    measure, labels = (jumps, SWEEPS) if arguments.jumps else (times, CASES)
    results: dict[str, Any] = {"cases": []}
    for name in arguments.cards:
        card, architecture = CARDS[name]
        if reason := why_absent(architecture):
            parser.error(reason)
        device = Interpreter(listings()[architecture])
        device.set_card(card.multiprocessors, card.shared_bytes)
        for label in filter(re.compile(arguments.only).search, labels):
            with backends.forced(emulator=device), torch.no_grad():
                for line, figures in measure(device, card, label):
                    print(f"{name} {label:34}{line}", flush=True)
                    results["cases"].append({"card": name, "case": label, **figures})
                    save(arguments.out, "modelled", results)


if __name__ == "__main__":
    main()
