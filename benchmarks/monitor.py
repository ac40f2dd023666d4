"""Which shifts of Navier-Stokes histories the monitor flags, what it costs, and how
its alarm fares on dependent streams.

    python benchmarks/monitor.py [FOLDER]

The data is kept in FOLDER, so that a second run is quicker. docs/figures/widths.md has the results.
"""

import copy
import math
import statistics
import time
import warnings
from collections import Counter
from itertools import compress
from pathlib import Path

import click
import numpy as np
import torch
import xarray as xr
from scipy.signal import lfilter

import cpfast
from support.public_fno import PublicFNO

REFERENCE, UNCHANGED, SHIFTED, HISTORY, GRID = 110, 110, 30, 10, 64
VISCOSITY, LEVEL, QUIET = 1e-4, 0.05, 50
DAYS, SHIFT = 365, 4


def histories(folder, samples, viscosity, seed):
    path = folder / f"viscosity-{viscosity:g}-seed-{seed}.h5"
    options = {"resolution": GRID, "frames": HISTORY, "viscosity": viscosity, "seed": seed}
    options["solve_resolution"] = GRID
    with cpfast.generate_navier_stokes(path, samples, device="cpu", **options) as flow:
        return torch.as_tensor(flow[:])


def shifts(x, solved):
    """Each kind of new input, from unchanged histories `x` and those at other viscosities."""
    noise = x.std() * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    spiked, gap, spliced = x.clone(), x.clone(), x.clone()
    spiked[:, -1, :, 20, 30] += 3 * x.std()
    gap[:, -1, :, 20, 30] = torch.nan
    spliced[:, -1] = x.roll(1, 0)[:, -1]
    return {
        "turned by 90°": x.rot90(1, (-2, -1)),
        **{f"{factor} times as strong": factor * x for factor in (1.3, 0.8, 1.1, 1.02)},
        **{f"viscosity {viscosity:g}": each for viscosity, each in solved.items()},
        "sign flipped": -x,
        **{f"moved by {cells} of {GRID} cells": x.roll(cells, -1) for cells in (16, 4, 1)},
        "noise of 0.1%": x + noise / 1000,
        "offset of 1%": x + x.std() / 100,
        "one cell off by 3 std": spiked,
        "one cell missing": gap,
        "frames in reverse": x.flip(1),
        "last frame from another sample": spliced,
        "one ordinary sample, repeated": x[:1].expand_as(x),
    }


def cpu_milliseconds(job, samples):
    times = []
    for _ in range(4):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return 1000 * min(times) / samples


def print_costs(reference):
    torch.set_num_threads(1)
    monitor, some = cpfast.Monitor(reference, periodic=True), reference[:32]
    jobs = {"Monitor.update": lambda: monitor.update(some)}
    for width in (16, 32):
        model = cpfast.build_operator(
            "fno", modes=(16, 16), width=width, in_channels=HISTORY, out_channels=1
        )
        jobs[f"10 steps of an FNO of width {width}"] = lambda m=model: cpfast.rollout(m, some, 10)
    public = cpfast.wrap(PublicFNO().eval(), input="b x y (t c)", output="b x y (t c)")
    jobs["the public FNO's 10 frames, which take one step"] = lambda: cpfast.rollout(
        public, some, 10
    )
    for name, job in jobs.items():
        print(f"{name}: {cpu_milliseconds(job, len(some)):.2f} ms a sample on one thread")


def daily(rng, days, cells, correlation):
    """A dated AR(1) record of variance 1."""
    noise = rng.normal(size=(days + 200, cells))
    values = lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=0)[200:]
    return xr.DataArray(values, {"time": xr.date_range("2000", periods=days)}, ("time", "x"))


def print_dependent(streams):
    print("\n| ρ | reference days | cells | false alarms | shifts noticed | days until then |")
    print("|--:|--:|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    cases = [(0, 100, 16), (0.5, 60, 1), (0.8, 100, 1), (0.8, 100, 16), (0.8, 365, 16)]
    for correlation, days, cells in [*cases, (0.95, 100, 16), (0.95, 730, 16)]:
        false, delays = 0, []
        for seed in range(streams):
            record = daily(rng, days + DAYS, cells, correlation)
            with warnings.catch_warnings(action="ignore"):
                monitor = cpfast.Monitor(record[:days], seed=seed)
            shifted = copy.copy(monitor)
            false += monitor.update(record[days:])
            if shifted.update(record[days : days + 100] + SHIFT):
                delays.append(shifted.alarm_time)
        delay = statistics.median_high(delays) if delays else ""
        shares = f"{false / streams:.1%} | {len(delays) / streams:.0%}"
        print(f"| {correlation} | {days} | {cells} | {shares} | {delay} |", flush=True)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="runs/monitor")
@click.option("--draws", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=100, show_default=True)
@click.option("--streams", type=click.IntRange(min=1), default=100, show_default=True)
def main(folder, draws, seed, streams):
    folder.mkdir(parents=True, exist_ok=True)
    pool = histories(folder, REFERENCE + UNCHANGED, VISCOSITY, seed)
    solved = {
        viscosity: histories(folder, SHIFTED, viscosity, seed + 1)
        for viscosity in (1e-3, 2e-4, 1.2e-4, 1e-5)
    }
    flagged, causes, delays = {}, {}, {}
    for draw in range(draws):
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(draw))
        reference, new = pool[order].split([REFERENCE, UNCHANGED])
        monitor = cpfast.Monitor(reference, periodic=True, seed=draw)
        monitor.update(new[:QUIET])
        quiet = new[QUIET:]
        for name, x in {"unchanged": new, **shifts(quiet[:SHIFTED], solved)}.items():
            found, stream = monitor.explain(x), copy.copy(monitor)
            hits = (found.p_value <= LEVEL).tolist()
            flagged.setdefault(name, []).extend(hits)
            causes.setdefault(name, Counter()).update(compress(found.cause, hits))
            raised = any(map(stream.update, x[-len(quiet) :]))
            delays.setdefault(name, []).append(stream.alarm_time - QUIET if raised else math.inf)
    print(f"| new inputs | flagged at p ≤ {LEVEL} | mostly by | inputs until the alarm |")
    print("|---|--:|---|--:|")
    for name, hits in flagged.items():
        share, delay = statistics.fmean(hits), statistics.median_high(delays[name])
        cause = f"`{causes[name].most_common(1)[0][0]}`" if share > 0.2 else ""
        print(f"| {name} | {share:.1%} | {cause} | {'none' if delay == math.inf else delay} |")
    print_costs(pool[:REFERENCE])
    print_dependent(streams)


if __name__ == "__main__":
    main()
