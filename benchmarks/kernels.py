"""cpfast's public calls against the best plain PyTorch and NumPy, and the memory-read limit.

Run it on an idle machine. Every form's result is checked against cpfast's before it is timed.
"""

import argparse
import contextlib
import math
import re
import time
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cpfast
from cpfast import kernels
from support import baselines, sorted_baselines
from support.measuring import Job, extra_bytes, machine, median_seconds, save, seconds

SMALL, DEEP, WIDE = (60, 10, 64, 64), (1000, 10, 64, 64), (200, 10, 256, 256)
TALL = (10_000, 64, 64)
FRACTION = 0.9
# `--only "300, 40960"` runs these jobs alone.
SORTED, SORTED_JOBS = (300, 40960), ("99 alphas", "sort", "look_up", "crps")


@dataclass(frozen=True)
class Case:
    job: str
    shape: tuple[int, ...]
    data: str = "normal"
    alpha: Fraction = Fraction(1, 20)

    def __str__(self) -> str:
        name = f"{self.job} {list(self.shape)}{'' if self.data == 'normal' else ' ' + self.data}"
        return name if self.alpha == Case.alpha else f"{name} at {float(self.alpha)}"


def cases(device: torch.device) -> list[Case]:
    large = (DEEP, WIDE) if device.type == "cpu" else (DEEP, WIDE, (1000, 10, 256, 256))
    others = [
        (100, 10, 64, 64),
        TALL,
        (1000, 64, 64),
        (100, 1000),
        (20, 5000),
        (40, 64),
    ]
    others += [(100_000, 1), (10_000_000, 1), (1_000_000, 4), (20_000, 64)]
    return [
        *(Case("cell", shape) for shape in (SMALL, *large)),
        *(Case("evaluate", shape) for shape in large),
        Case("cell", DEEP, alpha=Fraction(1, 5)),
        *(Case("cell", shape, alpha=Fraction(1, 2)) for shape in (*large, TALL)),
        *(Case("cell", shape, "missing") for shape in (DEEP, WIDE)),
        *(Case("cell", DEEP, data) for data in ("sorted", "tied", "float64", "bfloat16")),
        *(
            Case(job, shape)
            for job in ("joint", "l2", "fraction", "average")
            for shape in (DEEP, WIDE)
        ),
        *(Case("cell", shape) for shape in others),
        *(Case("evaluate", shape) for shape in (SMALL, (100, 1000), (1_000_000, 4))),
        *(Case(job, SORTED) for job in SORTED_JOBS),
    ]


def make_data(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    pred, truth = (torch.randn(case.shape, generator=generator, device=device) for _ in range(2))
    if case.data == "missing":
        truth[torch.rand(case.shape, generator=generator, device=device) < 0.3] = torch.nan
    elif case.data == "sorted":
        pred, truth = pred.zero_(), truth.abs_().cumsum_(0)
    elif case.data == "tied":
        pred, truth = pred.round_(), truth.round_()
    elif case.data != "normal":
        pred, truth = (each.to(getattr(torch, case.data)) for each in (pred, truth))
    return pred, truth


def sorted_contest(job: str, pred: Tensor, truth: Tensor) -> tuple[Job, baselines.Forms]:
    """A list of alphas, and the three kernels of a distribution."""
    if job == "99 alphas":
        alphas = [i / 100 for i in range(1, 100)]
        places = [cpfast.conformal_rank(len(pred), alpha) - 1 for alpha in alphas]
        forms = sorted_baselines.sorted_errors(pred, truth, places)
        return lambda: [band.radius for band in cpfast.calibrate(pred, truth, alphas)], forms
    source = kernels.Source(kernels.ScoreKind.ABOVE, truth, pred)
    if job == "sort":
        return lambda: kernels.sort(source)[0], sorted_baselines.sorted_errors(pred, truth, None)
    table, counts = kernels.sort(source._replace(truth=truth.roll(1, 0)))
    if job == "look_up":
        forms = sorted_baselines.entries_below(pred, truth, table)
        return lambda: kernels.look_up(source, table, counts)[0], forms
    forms = sorted_baselines.crps_by_cell(pred, truth, table)
    return lambda: kernels.crps(source, table, counts)[0], forms


def contest(case: Case, pred: Tensor, truth: Tensor) -> tuple[Job, baselines.Forms]:
    """cpfast's call, and the forms that give the same result."""
    if case.job in SORTED_JOBS:
        return sorted_contest(case.job, pred, truth)
    n, alpha, flat = len(pred), case.alpha, (pred.flatten(1), truth.flatten(1))
    k = cpfast.conformal_rank(n, alpha)
    if case.job == "evaluate":
        band = cpfast.calibrate(pred, truth * 0.9)
        return lambda: band.evaluate(pred, truth).coverage, baselines.coverage(
            *flat, band.radius.flatten()
        )
    options: dict[str, Any] = {"guarantee": case.job}
    if case.job == "fraction":
        options["fraction"] = FRACTION
    if case.job == "average":
        k = math.ceil(flat[0].shape[1] * (n + 1) * (1 - alpha))
    if options["guarantee"] != "cell":
        forms = baselines.group_radius(*flat, k, case.job, FRACTION)
    elif case.data == "missing":
        forms = baselines.cell_radius_with_gaps(*flat, 95)
    else:
        forms = baselines.cell_radius(*flat, k)
    return lambda: cpfast.calibrate(pred, truth, float(alpha), **options).radius, forms


def contenders(
    case: Case, ours: Job, forms: baselines.Forms, device: torch.device
) -> baselines.Forms:
    """Check each form once, and keep those within reach of the fastest of their library."""
    result = ours()
    result = torch.stack(result) if isinstance(result, list) else torch.as_tensor(result)
    expected = result.cpu().double().flatten()
    tolerance = {"l2": 1e-4, "evaluate": 1e-6, "crps": 1e-5}.get(case.job, 0.0)
    first: dict[str, float] = {}
    for name, job in forms.items():
        try:
            start = time.perf_counter()
            found = job().cpu().double().flatten()
            elapsed = time.perf_counter() - start
        except torch.OutOfMemoryError:
            print(f"{case}: {name} does not fit on this device")
            continue
        except RuntimeError as error:
            if "too large" not in str(error):  # torch.quantile stops at 2**24 values.
                raise
            continue
        if "quantile" in name and not torch.equal(found, expected):
            continue  # Its rank is a float32, which misses by one in long columns.
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=0, msg=f"{case}: {name} differs"
        )
        first[name] = seconds(job, device) if "compiled" in name or elapsed < 0.2 else elapsed
    if not first:
        raise torch.OutOfMemoryError("no form fits")
    kept = {}
    for numpy in (False, True):
        own = {name: took for name, took in first.items() if name.startswith("np.") == numpy}
        kept |= {name: forms[name] for name, took in own.items() if took < 1.3 * min(own.values())}
    return kept


def narrowed(forms: baselines.Forms, every_form: bool, pred: Tensor) -> baselines.Forms:
    """On the CPU a full sort of a large input takes many seconds, and has never come near."""
    if every_form or not pred.is_cpu or pred.numel() < 10**7:
        return forms
    return {name: job for name, job in forms.items() if not name.startswith(("sort", "quantile"))}


def measure(case: Case, device: torch.device, every_form: bool) -> dict[str, Any]:
    torch.compiler.reset()
    pred, truth = make_data(case, device)
    ours, forms = contest(case, pred, truth)
    forms = contenders(case, ours, narrowed(forms, every_form, pred), device)
    reads = {f"read {name}": job for name, job in baselines.reads(pred, truth).items()}
    if device.type == "cuda":
        reads["copy"] = pred.clone  # Moves as many bytes as reading both inputs.
    times = median_seconds({"cpfast": ours, **reads, **forms}, device)
    best = min((name for name in forms if not name.startswith("np.")), key=times.__getitem__)
    numpy = [times[name] for name in forms if name.startswith("np.")]
    size = pred.nbytes + truth.nbytes
    return {
        "case": str(case),
        "ms": 1e3 * times["cpfast"],
        "best_pytorch": best,
        "times_pytorch": times[best] / times["cpfast"],
        "times_numpy": min(numpy) / times["cpfast"] if numpy else math.nan,
        "times_read": times["cpfast"] / min(times[name] for name in reads),
        "share_of_copy": times.get("copy", math.nan) / times["cpfast"],
        "extra_memory": extra_bytes(ours, device) / size,
        "pytorch_extra_memory": extra_bytes(forms[best], device) / size,
        "seconds": times,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--only", default="", help="run the cases whose name has this pattern")
    parser.add_argument(
        "--every-form", action="store_true", help="try sort and quantile on large inputs too"
    )
    parser.add_argument("--out", type=Path, help="folder for kernels.json")
    arguments = parser.parse_args()
    results = {"machine": machine(arguments.device), "cases": []}
    print(results["machine"])
    print(f"{'':48}ms  × read of read  memory   NumPy  PyTorch  its form; its memory")
    with contextlib.suppress(KeyboardInterrupt):
        for case in cases(arguments.device):
            if re.search(arguments.only, str(case)):
                try:
                    row = measure(case, arguments.device, arguments.every_form)
                except torch.OutOfMemoryError:
                    print(f"{case} does not fit on this device")
                    continue
                results["cases"].append(row)
                print(
                    "{case:42}{ms:8.2f} {times_read:7.2f} {share:7.0%} {extra_memory:7.1%} "
                    "{times_numpy:6.1f}× {times_pytorch:7.1f}×  {best_pytorch}; "
                    "{pytorch_extra_memory:.0%}".format(**row, share=1 / row["times_read"]),
                    flush=True,
                )
                save(arguments.out, "kernels", results)


if __name__ == "__main__":
    main()
