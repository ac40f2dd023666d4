"""MC dropout and ensembles against a stock neuraloperator loop at its best batch size.

    python benchmarks/rollouts.py --device cpu --out results

Every rollout is 10 steps at 64 × 64, from 10 frames. cpfast runs with its defaults, and its time
includes building and checking the plan. The exit code is 1 if a result is wrong or, on the CPU,
if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast import build_operator, ensemble, mc_dropout, paper_operator, record_paths
from measuring import machine, save, seconds

STEPS, RATE, MEMBERS = 10, 0.05, 2
FRAMES = (10, 1, 64, 64)
BATCH_SIZES = (1, 2, 4, 8, 12, 24, 48, 96)
TARGETS = {"mc_dropout": 4.0, "ensemble": 3.0}
MODELS: dict[str, Callable[..., nn.Module]] = {
    "FNO((16, 16), 10, 1, 32)": partial(
        build_operator, "fno", modes=(16, 16), width=32, in_channels=10, out_channels=1
    ),
    "paper FNO": partial(paper_operator, "fno"),
    "paper TFNO": partial(paper_operator, "tfno"),
    "paper UNO": partial(paper_operator, "uno"),
}


def stock_rollouts(model: nn.Module, history: Tensor, steps: int, batch_size: int) -> Tensor:
    batches = []
    for window in history.flatten(1, 2).split(batch_size):
        frames = []
        for _ in range(steps):
            frames.append(model(window))
            window = torch.cat([window[:, 1:], frames[-1]], dim=1)
        batches.append(torch.stack(frames, dim=1))
    return torch.cat(batches)


def stock_members(models: Sequence[nn.Module], rows: Tensor, batch_size: int) -> Tensor:
    """[members, samples, ...]. A single model has dropout on, and each row is a member."""
    members = torch.stack([stock_rollouts(model, rows, STEPS, batch_size) for model in models])
    return members if len(models) > 1 else members.transpose(0, 1)


def best_batch_size(model: nn.Module, rows: Tensor) -> int:
    """The size with the least time a rollout. The search ends once that has clearly risen."""
    times: dict[int, float] = {}
    for size in (size for size in BATCH_SIZES if size <= len(rows)):
        job = partial(stock_rollouts, model, rows[:size], 1, size)
        times[size] = min(seconds(job, rows.device) for _ in range(4 if size <= 8 else 2)) / size
        if size >= 12 and times[size] > 1.15 * min(times.values()):
            break
    return min(times, key=times.__getitem__)


def disagreement(method: str, forecast: Any, mean: Tensor, std: Tensor) -> str | None:
    if method == "ensemble":
        error = max((forecast.mean - mean).norm(), (forecast.std - std).norm()) / mean.norm()
        # The stock model's convolutions round to TF32 on a GPU.
        return None if error <= (1e-2 if mean.is_cuda else 1e-4) else f"differs by {error:.1e}"
    # Two means of n members differ by std √(2 / n).
    z = float((forecast.mean - mean).norm() / std.norm()) * (forecast.members / 2) ** 0.5
    spread = float(forecast.std.norm() / std.norm())
    agrees = z < 2 and abs(spread - 1) < 0.1
    return None if agrees else f"mean off by {z:.1f} standard errors, std ratio {spread:.2f}"


def measure(name: str, method: str, rollouts: int, device: torch.device) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    if method == "ensemble":
        models = [MODELS[name](seed=seed).to(device).eval() for seed in range(MEMBERS)]
        rows = torch.randn(rollouts, *FRAMES, generator=generator).to(device)
        ours = partial(ensemble, models, rows)
    else:
        models = [MODELS[name](dropout=RATE).to(device).train()]
        rows = torch.randn(1, *FRAMES, generator=generator).to(device).repeat(rollouts, 1, 1, 1, 1)
        ours = partial(mc_dropout, models[0], rows[:1], samples=rollouts, seed=0)
    size, results = best_batch_size(models[0], rows), {}

    def stock() -> None:
        members = stock_members(models, rows, size)
        results["stock"] = members.mean(0), members.std(0)

    if device.type != "cpu":
        ours(1)  # The first launch of a kernel loads it.
    with record_paths() as paths:
        fast = seconds(lambda: results.update(cpfast=ours(STEPS)), device)
    slow = seconds(stock, device)
    if fault := disagreement(method, results["cpfast"], *results["stock"]):
        sys.exit(f"{name}, {method}: {fault}")
    steps = len(models) * rollouts * STEPS
    return {
        "model": name,
        "method": method,
        "rollouts": len(models) * rollouts,
        "path": "plan" if paths[0].fast else "model",
        "stock_batch_size": size,
        "stock_ms": 1e3 * slow / steps,
        "cpfast_ms": 1e3 * fast / steps,
        "ratio": slow / fast,
    }


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, help="a folder for rollouts.json")
    parser.add_argument("--rollouts", type=int, default=96, help="of each model; UNO has a quarter")
    parser.add_argument("--only", default="", help="part of a model's name")
    args = parser.parse_args()

    print("| model | method | path | stock batch | stock ms a step | cpfast ms a step | ratio |")
    print("|---" * 7 + "|")
    rows, missed = [], False
    for name in (name for name in MODELS if args.only in name):
        for method, target in TARGETS.items():
            uno = "UNO" in name
            row = measure(name, method, max(8, args.rollouts // (4 if uno else 1)), args.device)
            # A UNO ensemble runs the stock code, so the two times differ only by noise.
            row["target"] = 0.95 if uno else target
            short = args.device.type == "cpu" and row["ratio"] < row["target"]
            missed |= short
            rows.append(row)
            print(
                f"| {name} | {method} | {row['path']} | {row['stock_batch_size']} | "
                f"{row['stock_ms']:.2f} | {row['cpfast_ms']:.2f} | "
                f"{row['ratio']:.1f}{' (below target)' * short} |",
                flush=True,
            )
            save(args.out, "rollouts", {"machine": machine(args.device), "rows": rows})
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
