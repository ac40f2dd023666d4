"""Other people's models against the same model in a plain loop at its best batch size.

    python benchmarks/captured.py --out results

All run at 64 × 64 on two threads, with random weights. cpfast has its defaults, and each of its
times includes its set-up. A process checks each kind of captured piece only once, so the first call
is shown apart. The sides take turns, and the medians count. A model's floor is the time that its
dense products would take at the best rate that torch reaches on this device. It leaves out Fourier
transforms, norms and activations.
The exit code is 1 if a result is wrong or, on the CPU, if a target is missed.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from neuralop.models import FNO
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import cpfast
from support.measuring import machine, save, seconds
from support.more_fnos import factorised_fno, normed_fno
from support.other_models import Transformer, UNet, spherical_fno
from support.public_fno import PublicFNO

SAMPLES, STEPS = 16, 10


class Case(NamedTuple):
    ours: Callable[[], Any]
    loop: Callable[[slice, int], Tensor]
    """Takes some samples through so many calls of the model."""
    samples: int = SAMPLES
    calls: int = STEPS


def frame_to_frame(build: Callable[[], nn.Module], device: torch.device) -> Case:
    model, history = build().to(device).eval(), torch.randn(SAMPLES, 1, 1, 64, 64, device=device)

    def loop(samples: slice, calls: int) -> Tensor:
        frames = [history[samples, 0]]
        for _ in range(calls):
            frames.append(model(frames[-1]))
        return torch.stack(frames[1:], dim=1)

    return Case(partial(cpfast.rollout, model, history, STEPS), loop)


class Wrapper(nn.Module):
    """Normalises, adds a static field, and predicts a change."""

    def __init__(self) -> None:
        super().__init__()
        self.fno, self.mean, self.std = FNO((16, 16), 11, 1, 32), 0.1, 1.3

    def forward(self, x: Tensor, force: Tensor) -> Tensor:
        change = self.fno(torch.cat([(x - self.mean) / self.std, force], dim=1))
        return x[:, -1:] + self.std * change


def wrapped(device: torch.device) -> Case:
    model = Wrapper().to(device).eval()
    history, force = (torch.randn(SAMPLES, n, 1, 64, 64, device=device) for n in (10, 1))
    force = force[:, 0]

    def loop(samples: slice, calls: int) -> Tensor:
        window, frames = history[samples, :, 0], []
        for _ in range(calls):
            frames.append(model(window, force[samples]))
            window = torch.cat([window[:, 1:], frames[-1]], dim=1)
        return torch.stack(frames, dim=1)

    return Case(partial(cpfast.rollout, model, history, STEPS, static={"force": force}), loop)


def public(device: torch.device) -> Case:
    model, history = PublicFNO().to(device).eval(), torch.randn(32, 10, 1, 64, 64, device=device)

    def loop(samples: slice, calls: int) -> Tensor:
        windows = [history[samples, :, 0].permute(0, 2, 3, 1)]
        for _ in range(calls):
            windows.append(model(windows[-1]))
        return torch.cat(windows[1:], dim=-1).permute(0, 3, 1, 2)[:, :, None]

    ours = cpfast.wrap(model, input="b x y (t c)", output="b x y (t c)")
    return Case(partial(cpfast.rollout, ours, history, 60), loop, len(history), calls=6)


CASES: dict[str, tuple[Callable[[torch.device], Case], float]] = {
    "FNO((16, 16), 1, 1, 32) with group norm and SiLU": (partial(frame_to_frame, normed_fno), 2.5),
    "a factorised FNO of that size": (partial(frame_to_frame, factorised_fno), 2.0),
    "FNO((16, 16), 11, 1, 32) in a wrapper": (wrapped, 4.0),
    "the public FNO; 32 samples, 60 frames": (public, 3.0),
    "a U-Net": (partial(frame_to_frame, UNet), 0.95),
    "a transformer": (partial(frame_to_frame, Transformer), 0.95),
    "a spherical FNO": (partial(frame_to_frame, spherical_fno), 0.95),
}


class Products(TorchDispatchMode):
    """Counts the floating-point operations of matrix products and convolutions."""

    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.operations += (
                result.numel() * args[-1].shape[-2] * (8 if result.is_complex() else 2)
            )
        elif name == "convolution":
            transposed = args[6]
            self.operations += 2 * (args[0] if transposed else result).numel() * args[1][0].numel()
        return result


def operations_of(case: Case) -> int:
    # With gradients and this back end, attention is made of plain products.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), Products() as products:
        case.loop(slice(2), 1)
    return products.operations // 2 * case.samples * case.calls


def best_rate(device: torch.device) -> float:
    """Operations a second in a large product or convolution, whichever library does better."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    field = torch.randn(size // 128, 128, 32, 32, device=device).to(
        memory_format=torch.channels_last
    )
    weight = torch.randn(128, 128, 3, 3, device=device)
    jobs = [
        (2 * size**3, partial(torch.mm, matrix, matrix)),
        (
            2 * field.numel() * weight[0].numel(),
            partial(functional.conv2d, field, weight, None, 1, 1),
        ),
    ]
    return max(count / seconds(job, device) for count, job in jobs for _ in range(8))


def measure(case: Case, device: torch.device, rounds: int) -> dict[str, Any]:
    def plain(size: int) -> Tensor:
        firsts = range(0, case.samples, size)
        return torch.cat([case.loop(slice(first, first + size), case.calls) for first in firsts])

    expected, results = case.loop(slice(4), case.calls), []
    with cpfast.record_paths() as paths:
        first_call = seconds(lambda: results.append(case.ours()), device)
    found = results.pop()[:4]
    # The model's own convolutions round to TF32 on a GPU.
    tolerance = 1e-2 if found.is_cuda else 1e-5
    if not (error := (found - expected).norm() / expected.norm()) <= tolerance:
        sys.exit(f"cpfast differs from the plain loop by {error:.1e}")
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if size <= case.samples]
    trials = {
        size: min(seconds(partial(case.loop, slice(size), 2), device) for _ in range(4)) / size
        for size in sizes
    }
    best = min(sizes, key=trials.__getitem__)
    jobs = (partial(plain, best), case.ours)
    turns = [[seconds(job, device) for job in jobs] for _ in range(rounds)]
    theirs, own = map(statistics.median, zip(*turns, strict=True))
    times = {"plain": theirs, "cpfast": own, "first_call": first_call}
    return {"batch_size": best, **times, "path": paths[0].reason}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, help="a folder for captured.json")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each side")
    parser.add_argument("--only", default="", help="part of a model's name")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    rate = best_rate(args.device)
    print(f"{SAMPLES} samples and {STEPS} steps, with floors at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| model | best batch | loop, s | cpfast, s | first call, s | floor, s | ratio | path |")
    print("|---" * 8 + "|")
    rows, missed = [], False
    for name, (build, target) in CASES.items():
        if args.only not in name:
            continue
        if "spherical" in name and not find_spec("torch_harmonics"):
            print(f"| {name} | | | | | | | not run: it needs torch-harmonics |")
            continue
        case = build(args.device)
        row = measure(case, args.device, args.rounds) | {"floor": operations_of(case) / rate}
        ratio = row["plain"] / row["cpfast"]
        missed |= (short := args.device.type == "cpu" and ratio < target)
        rows.append({"model": name, "ratio": ratio, "target": target, **row})
        times = " | ".join(
            f"{row[side]:.3f}" for side in ("plain", "cpfast", "first_call", "floor")
        )
        verdict = f"{ratio:.2f}×{' (below target)' if short else ''}"
        print(f"| {name} | {row['batch_size']} | {times} | {verdict} | {row['path']} |", flush=True)
    save(args.out, "captured", {"machine": machine(args.device), "rate": rate, "rows": rows})
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
