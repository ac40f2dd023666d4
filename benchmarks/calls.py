"""Time and extra memory of every public call that takes arrays, at a usual size and ten times that.

    python benchmarks/calls.py [--only TEXT] [--grow samples|cells]

A call may take its result, twice its input and a fixed working set. The exit status is 1 if one
takes more, or if ten times the input takes over thirty times as long. Memory is the rise of the
process's resident peak, so it counts what the allocator wastes; that needs Linux. Freed
memory goes back to the system before each call, so that both sizes pay for their result's pages.

To add a call, add a line to `CASES`.
"""

import dataclasses
import gc
import sys
import time
import warnings
from collections.abc import Callable
from functools import cached_property, partial

import click
import numpy as np
import torch
import xarray as xr

import cpfast
from support.measuring import extra_bytes, release_freed_memory

SAMPLES, LEADS, SIDE = 48, 10, 64
WORKING_SET, SLOWEST = 128e6, 30
CPU = torch.device("cpu")


class Data:
    """Arrays [n, lead, channel, x, y], and what calls need beside them. None of it is timed."""

    def __init__(self, samples: int, side: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.pred, self.truth = torch.randn(2, samples, LEADS, 1, side, side, generator=generator)
        self.std = self.pred.abs().add_(0.1)
        self.truth.mul_(self.std).add_(self.pred)
        self.ratio = torch.rand(samples, generator=generator) + 0.5
        self.pair = (self.pred, self.truth)

    @cached_property
    def band(self) -> cpfast.Band:
        return cpfast.calibrate(*self.pair)

    @cached_property
    def shifted(self) -> cpfast.ShiftedBand:
        return cpfast.calibrate_shifted(*self.pair, ratio=self.ratio)

    @cached_property
    def learned(self) -> cpfast.FittedScale:
        return cpfast.fit_scale(self.pred[:8], self.truth[:8])

    @cached_property
    def recalibration(self) -> cpfast.Recalibration:
        return cpfast.gaussian_metrics(self.pred[:8], self.std[:8], self.truth[:8]).recalibration

    @cached_property
    def model(self) -> torch.nn.Module:
        return cpfast.build_operator(
            "fno", modes=(8, 8), width=8, in_channels=LEADS, out_channels=1, dropout=0.1
        )

    @cached_property
    def named(self) -> tuple[xr.DataArray, xr.DataArray]:
        dims = ("sample", "lead", "channel", "x", "y")
        pred, truth = (xr.DataArray(each.numpy(), dims=dims) for each in self.pair)
        return pred, truth.transpose(..., "y", "x")

    @cached_property
    def members(self) -> tuple[cpfast.Members, torch.Tensor]:
        return cpfast.Members(self.pred), self.truth[:, 0]

    @cached_property
    def meshes(self) -> list[list[torch.Tensor]]:
        return [[one.view(-1)[i % 7 :] for i, one in enumerate(each)] for each in self.pair]

    @cached_property
    def hindcast(self) -> tuple[xr.DataArray, xr.DataArray]:
        days = np.arange(len(self.pred) + LEADS).astype("timedelta64[D]").astype("timedelta64[ns]")
        times = np.datetime64("2000-01-01", "ns") + days
        starts = {"init": times[:-LEADS], "lead": days[:LEADS]}
        frames = self.truth.flatten(0, 2)[: len(times)].numpy()
        return (
            xr.DataArray(self.pred[:, :, 0].numpy(), starts, ("init", "lead", "x", "y")),
            xr.DataArray(frames, {"time": times}, ("time", "x", "y")),
        )


def fed(make: Callable, finish: str, *arrays: torch.Tensor) -> object:
    accumulator = make()
    accumulator.update(*arrays)
    return getattr(accumulator, finish)()


def online(band: cpfast.Band, pred: torch.Tensor, truth: torch.Tensor) -> None:
    adapting = cpfast.OnlineBand(band)
    for one, observed in zip(pred, truth, strict=True):
        adapting.issue(one)
        adapting.observe(observed)


def calibrating(**options: object) -> Callable[[Data], partial]:
    return lambda d: partial(cpfast.calibrate, *d.pair, **options)


def shifting(**options: object) -> Callable[[Data], partial]:
    return lambda d: partial(cpfast.calibrate_shifted, *d.pair, ratio=d.ratio, **options)


# Each gives the call, whose array arguments are its input.
CASES: dict[str, Callable[[Data], partial]] = {
    "calibrate": calibrating(),
    "calibrate, split tails": calibrating(tails="split"),
    "calibrate, joint": calibrating(guarantee="joint"),
    "calibrate, joint over leads": calibrating(guarantee="joint", over=1),
    "calibrate, fraction": calibrating(guarantee="fraction", fraction=0.9),
    "calibrate, average": calibrating(guarantee="average"),
    "calibrate, l2": calibrating(guarantee="l2"),
    "calibrate, profile": calibrating(guarantee="joint", fit_scale="profile"),
    "calibrate, learned": calibrating(guarantee="joint", fit_scale="learned"),
    "calibrate, corrected": calibrating(fit_scale="corrected"),
    "calibrate, scale": lambda d: partial(cpfast.calibrate, *d.pair, scale=d.std),
    "calibrate, log": lambda d: partial(cpfast.calibrate, d.std, d.truth.abs(), score="log"),
    "calibrate, DataArrays": lambda d: partial(cpfast.calibrate, *d.named),
    "calibrate, max_memory": lambda d: partial(cpfast.calibrate, *d.named, max_memory="64MB"),
    "calibrate, confidence": calibrating(alpha=0.1, confidence=0.9),
    "calibrate, strata": lambda d: partial(cpfast.calibrate, *d.pair, strata=d.ratio > 1),
    "calibrate, Members": lambda d: partial(cpfast.calibrate, *d.members),
    "calibrate, meshes": lambda d: partial(cpfast.calibrate, *d.meshes, guarantee="joint"),
    "calibrate, meshes, average": lambda d: partial(
        cpfast.calibrate, *d.meshes, guarantee="average"
    ),
    "calibrate, two fields together": lambda d: partial(
        cpfast.calibrate,
        *({"u": each[:, :5], "v": each[:, 5:]} for each in d.pair),
        guarantee="joint",
        together=True,
    ),
    "Band.to_dataset": lambda d: partial(cpfast.calibrate(*d.named).to_dataset, d.named[0]),
    "Band.interval": lambda d: partial(d.band.interval, d.pred),
    "Band.evaluate": lambda d: partial(d.band.evaluate, *d.pair),
    "Band.contains": lambda d: partial(d.band.contains, *d.pair),
    "Band.std": lambda d: partial(cpfast.calibrate(*d.pair, scale=d.std).std, scale=d.std),
    "calibrate_distribution": lambda d: partial(cpfast.calibrate_distribution, *d.pair),
    "calibrate_distribution, clusters": lambda d: partial(
        cpfast.calibrate_distribution, *d.pair, clusters=(9 * d.ratio).long()
    ),
    "Distribution.quantile": lambda d: partial(
        cpfast.calibrate_distribution(*d.pair).quantile, d.pred, [0.1, 0.5]
    ),
    "Distribution.exceedance": lambda d: partial(
        cpfast.calibrate_distribution(*d.pair).exceedance, d.pred, 1.0
    ),
    "Distribution.members": lambda d: partial(
        cpfast.calibrate_distribution(*d.members).members, d.members[0]
    ),
    "Distribution.evaluate": lambda d: partial(
        cpfast.calibrate_distribution(*d.pair).evaluate, d.pred, d.std, threshold=1.0
    ),
    "Band.difficulty": lambda d: partial(d.band.difficulty, d.pred),
    "calibrate_region": lambda d: partial(cpfast.calibrate_region, *d.pair, 2.0),
    "calibrate_region, average": lambda d: partial(
        cpfast.calibrate_region, *d.pair, 2.0, guarantee="average"
    ),
    "Region.mask": lambda d: partial(cpfast.calibrate_region(*d.pair, 2.0).mask, d.pred),
    "Region.evaluate": lambda d: partial(cpfast.calibrate_region(*d.pair, 2.0).evaluate, *d.pair),
    "screen": lambda d: partial(cpfast.screen, d.ratio, d.ratio, d.ratio, 1.0),
    "scores": lambda d: partial(cpfast.scores, *d.pair),
    "conformal_quantile": lambda d: partial(cpfast.conformal_quantile, d.std, 0.05),
    "kth_smallest": lambda d: partial(cpfast.kth_smallest, d.std, len(d.std) // 2),
    "coverage": lambda d: partial(cpfast.coverage, d.pred, d.std, d.truth),
    "coverage_by_difficulty": lambda d: partial(cpfast.coverage_by_difficulty, d.band, *d.pair),
    "fit_scale, lead": lambda d: partial(cpfast.fit_scale, *d.pair, "lead"),
    "fit_scale, profile": lambda d: partial(cpfast.fit_scale, *d.pair, "profile"),
    "fit_scale, std": lambda d: partial(cpfast.fit_scale, *d.pair, "std", scale=d.std),
    "fit_scale, learned": lambda d: partial(cpfast.fit_scale, *d.pair, "learned"),
    "FittedScale, learned": lambda d: partial(d.learned, d.pred),
    "calibrate_shifted": shifting(),
    "calibrate_shifted, joint": shifting(guarantee="joint"),
    "calibrate_shifted, average": shifting(guarantee="average"),
    "ShiftedBand.interval": lambda d: partial(d.shifted.interval, d.pred, ratio=d.ratio),
    "ShiftedBand.evaluate": lambda d: partial(d.shifted.evaluate, *d.pair, ratio=d.ratio),
    "ShiftedBand.contains": lambda d: partial(d.shifted.contains, *d.pair, ratio=d.ratio),
    "OnlineBand": lambda d: partial(online, d.band, *d.pair),
    "Monitor": lambda d: partial(cpfast.Monitor, d.truth),
    "Monitor.p_value": lambda d: partial(cpfast.Monitor(d.truth[:24]).p_value, d.truth),
    "Monitor.update": lambda d: partial(cpfast.Monitor(d.truth[:24]).update, d.truth),
    "trust_horizon": lambda d: partial(cpfast.trust_horizon, *d.pair, 1.0),
    "Calibrator": lambda d: partial(
        fed, partial(cpfast.Calibrator, max_samples=len(d.pred)), "band", *d.pair
    ),
    "Calibrator, average": lambda d: partial(
        fed,
        partial(cpfast.Calibrator, max_samples=len(d.pred), guarantee="average"),
        "band",
        *d.pair,
    ),
    "Evaluator": lambda d: partial(fed, partial(cpfast.Evaluator, d.band), "result", *d.pair),
    "gaussian_metrics": lambda d: partial(cpfast.gaussian_metrics, d.pred, d.std, d.truth),
    "GaussianEvaluator": lambda d: partial(
        fed, cpfast.GaussianEvaluator, "result", d.pred, d.std, d.truth
    ),
    "Recalibration.interval": lambda d: partial(d.recalibration.interval, d.pred, d.std, 0.05),
    "ensemble_metrics": lambda d: partial(cpfast.ensemble_metrics, *d.members),
    "pair": lambda d: partial(cpfast.pair, *d.hindcast),
    "Transform": lambda d: partial(cpfast.Transform.rotation(), d.pred),
    "rollout": lambda d: partial(cpfast.rollout, d.model, d.pred, 2),
    "predict": lambda d: partial(cpfast.predict, d.model, d.pred[:, :, 0]),
    "mc_dropout": lambda d: partial(cpfast.mc_dropout, d.model, d.pred, 1, samples=2),
    "sample": lambda d: partial(
        cpfast.sample, lambda x: torch.normal(x[:, -1:]), d.pred, 1, members=2, seed=0
    ),
    "ensemble": lambda d: partial(cpfast.ensemble, [d.model] * 2, d.pred, 1),
    "symmetry_average": lambda d: partial(
        cpfast.symmetry_average,
        d.model,
        d.pred,
        1,
        transforms=[cpfast.Transform.identity(), cpfast.Transform.swap()],
    ),
    "equivariance_error": lambda d: partial(
        cpfast.equivariance_error, d.model, d.pred, 1, transform=cpfast.Transform.swap()
    ),
    "calibrate_model": lambda d: partial(
        cpfast.calibrate_model,
        d.model,
        torch.cat(d.pair, 1).split(16),
        history=LEADS,
        steps=2,
        max_samples=len(d.pred),
    ),
    "evaluate_model": lambda d: partial(
        cpfast.evaluate_model,
        CASES["calibrate_model"](d)(),
        d.model,
        torch.cat(d.pair, 1).split(16),
        history=LEADS,
        steps=2,
    ),
}


def array_bytes(value: object, seen: set[int]) -> int:
    """Of the arrays in `value`, and in the containers and cpfast's objects that it holds."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor | np.ndarray | xr.DataArray | xr.Dataset):
        return value.nbytes
    if type(value).__module__.startswith("cpfast") and not isinstance(value, dict):
        value = getattr(value, "__dict__", value)
    if isinstance(value, dict):
        value = [*value.values()]
    return sum(array_bytes(each, seen) for each in value) if isinstance(value, list | tuple) else 0


@dataclasses.dataclass
class Cost:
    seconds: float
    extra: float
    allowed: float

    @classmethod
    def of(cls, call: partial) -> "Cost":
        results, times = [], []

        def job() -> None:
            results.clear()
            release_freed_memory()
            start = time.process_time()
            results[:] = [call()]
            times.append(time.process_time() - start)

        gc.collect()
        extra = extra_bytes(job, CPU)
        given = array_bytes([call.args, call.keywords], set())
        allowed = array_bytes(results, set()) + 2 * given + WORKING_SET
        while sum(times) < 0.2:
            job()
        return cls(min(times), extra, allowed)

    def __str__(self) -> str:
        return f"{1e3 * self.seconds:,.1f} | {self.extra / 1e6:,.0f}"


@click.command(help=__doc__)
@click.option("--only", multiple=True, help="Measure the calls whose names hold this text.")
@click.option("--grow", type=click.Choice(["samples", "cells"]), default="samples")
def main(only: tuple[str, ...], grow: str) -> None:
    names = [name for name in CASES if not only or any(text in name for text in only)]
    if not names:
        raise click.UsageError(f"No call's name holds {' or '.join(only)}.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    usual = Data(SAMPLES, SIDE)
    large = Data(10 * SAMPLES, SIDE) if grow == "samples" else Data(SAMPLES, round(SIDE * 10**0.5))
    print(f"Shapes {tuple(usual.pred.shape)} and {tuple(large.pred.shape)}; one thread's CPU time.")
    print("\n| call | ms | extra MB | ten times: ms | extra MB | allowed MB | |")
    print("|---" + "|--:" * 5 + "|---|")
    broken = False
    for name in names:
        CASES[name](Data(SAMPLES, 8))()  # Imports and self-checks happen once.
        small, big = (Cost.of(CASES[name](data)) for data in (usual, large))
        faults = {
            "memory": small.extra > small.allowed or big.extra > big.allowed,
            "time": big.seconds > SLOWEST * small.seconds,
        }
        broken |= any(faults.values())
        verdict = ", ".join(f"too much {fault}" for fault, found in faults.items() if found)
        print(f"| {name} | {small} | {big} | {big.allowed / 1e6:,.0f} | {verdict} |", flush=True)
    sys.exit(broken)


if __name__ == "__main__":
    main()
