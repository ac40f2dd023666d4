"""Times every selection algorithm on each side of the planner's choices.

On CUDA it also halves and doubles each of the planner's thresholds. A ratio well under 1 means
that the planner could choose better on this machine.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from cpfast import kernels
from cpfast.kernels import Intervals, Rank, Reduction, ScoreKind, Source, _cpu, backends
from support.measuring import machine, median_seconds, save

# Rows, columns, and the rank's distance from the top.
COLUMNS = [(1000, 40960, depth) for depth in (8, 16, 17, 64, 65, 500)]
COLUMNS += [(2048, 16384, 100), (2049, 16384, 100), (10_000, 4096, 500)]
COLUMNS += [(63, 40960, 30), (64, 40960, 30)]
COLUMNS += [(60, 40960, 3), (200, 655360, 10), (1000, 1024, 50), (500, 4, 25), (2000, 4, 100)]
COLUMNS += [(1_000_000, cols, 50_000) for cols in (1, 8, 16, 32)] + [(20_000, 64, 20)]
POOL_SIZES = (512, 2048, 4096, 40960, 2**22)


def jobs(
    device: torch.device, shrink: int
) -> list[tuple[str, str, Callable[[], Callable[[], Any]]]]:
    """Each job's operation, its label, and a function that makes its data and returns it."""

    def source(rows: int, cols: int) -> Source:
        return Source(ScoreKind.ABSOLUTE, *torch.randn(2, rows, cols, device=device))

    def select(rows: int, cols: int, depth: int) -> Callable[[], Any]:
        rows, cols = (rows, -(-cols // shrink)) if cols > rows else (rows // shrink + 1, cols)
        return functools.partial(
            kernels.select, source(rows, cols), [Rank(max(1, rows + 1 - depth))]
        )

    def pooled(size: int) -> Callable[[], Any]:
        data, rank = (
            source(max(1, 2**23 // size // shrink), -(-size // shrink)),
            Rank.of_share(Fraction(9, 10)),
        )
        return functools.partial(
            kernels.select_pooled, data, data.truth.shape[1], rank, per_row=True
        )

    def one_pass(operation: str) -> Callable[[], Any]:
        data = source(1000 // shrink + 1, 40960 // shrink)
        cols, radius = data.truth.shape[1], data.truth[0].abs()
        if operation == "reduce_groups":
            return functools.partial(kernels.reduce_groups, data, cols, Reduction.MAXIMUM)
        intervals = Intervals(data.pred, None, None, radius, radius)
        return functools.partial(kernels.coverage, intervals, data.truth, None, cols)

    return [
        *(
            ("select", "[{}, {}] top {}".format(*each), functools.partial(select, *each))
            for each in COLUMNS
        ),
        *(
            ("select_pooled", f"pools of {size}", functools.partial(pooled, size))
            for size in POOL_SIZES
        ),
        *(
            (name, "[1000, 40960]", functools.partial(one_pass, name))
            for name in ("coverage", "reduce_groups")
        ),
    ]


def variants(module: Any, operation: str) -> dict[str, dict[str, Any]]:
    found = {name: {"algorithm": name} for name in module.algorithms().get(operation, [])}
    own = {"coverage": ("coverage", "warps"), "reduce_groups": ("reduce", "warps")}
    for name, value in getattr(module, "thresholds", dict)().items():
        if name.startswith(own.get(operation, ("top", "bisect", "window"))):
            found |= {
                f"{name}={new}": {"thresholds": {name: new}} for new in (value // 2, value * 2)
            }
    return found


def run_forced(job: Callable[[], Any], **choices: Any) -> str:
    ran: list[str] = []
    with backends.forced(ran=ran, **choices):
        job()
    return ran[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a rehearsal")
    parser.add_argument("--out", type=Path, help="folder for planner.json")
    arguments = parser.parse_args()
    device = arguments.device
    module = (
        backends.cuda_module() if device.type == "cuda" else backends.choices.get().emulator or _cpu
    )
    results = {"machine": machine(device), "cases": []}
    with contextlib.suppress(KeyboardInterrupt):
        for operation, label, make in jobs(device, arguments.shrink):
            job = make()
            calls = {"planned": functools.partial(run_forced, job)}
            for name, choices in variants(module, operation).items():
                call = functools.partial(run_forced, job, **choices)
                if call() == name or "thresholds" in choices:
                    calls[name] = call
            times = median_seconds(calls, device, budget=0.02 / arguments.shrink)
            planned = times.pop("planned")
            ratios = {name: times[name] / planned for name in sorted(times, key=times.__getitem__)}
            chosen = run_forced(job)
            results["cases"].append(
                {
                    "operation": operation,
                    "case": label,
                    "planned": chosen,
                    "ms": 1e3 * planned,
                    "ratios": ratios,
                }
            )
            best = ", ".join(f"{name} {ratio:.2f}" for name, ratio in list(ratios.items())[:4])
            print(f"{operation:14}{label:26}{chosen:12}{1e3 * planned:9.3f} ms  {best}", flush=True)
            save(arguments.out, "planner", results)


if __name__ == "__main__":
    main()
