"""How narrow each fit makes a band. docs/figures/widths.md has the results.

    python benchmarks/widths.py DATA [--options]

DATA is the folder of public data. The flows and the small models' forecasts are kept in --cache,
so that a second run only fits and calibrates.
"""

import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch

import cpfast
from cpfast.data import generate_navier_stokes
from cpfast.forecast import build_operator, navier_stokes_symmetries, rollout, train_snapshots
from cpfast.storage.files import atomic_write
from cpfast.study.widths import centre_and_scale, draw_divisions, measure
from support.public_fno import PublicFNO

ALPHA, FITTING, HELD_OUT, CALIBRATION, DIVISIONS = 0.05, 50, 100, 59, 10
SAMPLES, GUARANTEES = FITTING + HELD_OUT, ("cell", "joint")


class Problem(NamedTuple):
    """Each predictor's mean and std by name, and the options that have a meaning for them."""

    predictors: dict
    truth: torch.Tensor
    history: torch.Tensor
    periodic: bool
    symmetries: list | None = None


def cached(path, compute):
    if not path.exists():
        with atomic_write(path, overwrite=False) as partial:
            np.save(partial, compute().numpy())
    return torch.from_numpy(np.load(path))


def public(data, name):
    return torch.load(data / name, map_location="cpu", weights_only=True)


def navier_stokes(data, cache, seed):
    path = cache / f"flow-{seed}.h5"
    with generate_navier_stokes(path, SAMPLES, viscosity=1e-4, seed=seed, device="cpu") as flow:
        history, truth = torch.as_tensor(flow[:]).split(10, 1)
    model, symmetries = PublicFNO(), navier_stokes_symmetries()
    model.load_state_dict(public(data, "ukaea/FNO_NavierStokes_glum-muntin.pth"))
    model = cpfast.wrap(model, input="b x y (t c)", output="b x y (t c)")
    pred = rollout(model, history, 10)
    average = cpfast.symmetry_average(model, history, 10, transforms=symmetries)
    predictors = {"one rollout": (pred, None), "four symmetries": (average.mean, average.std)}
    return Problem(predictors, truth, history[:, -3:], True, symmetries)


def burgers(data, cache, seed):
    train, test = (
        public(data, f"neuraloperator/burgers_{split}_16.pt")["y"].float()[:, :, None]
        for split in ("train", "test")
    )
    history, truth = test[:SAMPLES].tensor_split([1], 1)

    def forecast():
        model = build_operator(
            "fno", modes=(16,), width=16, in_channels=1, out_channels=1, seed=seed
        )
        trained = train_snapshots(
            model, train, history=1, steps=2, cycles=1, epochs_per_cycle=12, seed=seed, device="cpu"
        )
        return rollout(trained.snapshots[-1], history, truth.shape[1])

    pred = cached(cache / f"burgers-{seed}.npy", forecast)
    return Problem({"one rollout": (pred, None)}, truth, history, True)


def darcy(data, cache, seed):
    pairs = public(data, "neuraloperator/darcy_train_16.pt")
    both = torch.stack([pairs["x"].float(), pairs["y"]], 1)[:, :, None]
    given, truth = both[:SAMPLES].split(1, 1)

    def forecast():
        model = build_operator(
            "fno", modes=(12, 12), width=16, in_channels=1, out_channels=1, seed=seed
        )
        trained = train_snapshots(
            model, both[SAMPLES:], history=1, cycles=1, epochs_per_cycle=10, seed=seed, device="cpu"
        )
        return rollout(trained.snapshots[-1], given, 1)

    pred = cached(cache / f"darcy-{seed}.npy", forecast)
    return Problem({"one pass": (pred, None)}, truth, given, False)


PROBLEMS = {"navier-stokes": navier_stokes, "burgers": burgers, "darcy": darcy}


def fits(problem, with_options):
    """Each fit's name, its method and its options."""
    yield from (("none", None, {}), ("learned", "learned", {}), ("corrected", "corrected", {}))
    options = {"history": problem.history, "symmetries": problem.symmetries, "guarantee": "joint"}
    for name, value in options.items():
        if with_options and value is not None:
            yield f"corrected, `{name}=`", "corrected", {name: value}


def fit_and_apply(problem, mean, std, method, options):
    """The held-out centre and scale, the fit's seconds, and the method that it ended with."""
    if method is None:
        return mean[FITTING:], None, 0.0, None
    given = {"scale": std, **options}
    inputs = {name: each for name, each in given.items() if torch.is_tensor(each)}
    start = time.perf_counter()
    fitted = cpfast.fit_scale(
        mean[:FITTING], problem.truth[:FITTING], method, periodic=problem.periodic,
        **options | {name: each[:FITTING] for name, each in inputs.items()},
    )  # fmt: skip
    seconds = time.perf_counter() - start
    rest = {name: each[FITTING:] for name, each in inputs.items()}
    return *centre_and_scale(fitted, mean[FITTING:], **rest), seconds, fitted.method


def report(problem, with_options):
    """Widths are relative to the first row's "cell" band, ± their std between divisions."""
    print('| predictor | fit | `"cell"` | coverage | `"joint"` | coverage | MAE | seconds |')
    print("|---|---" + "|--:" * 6 + "|")
    divisions, plain = draw_divisions(HELD_OUT, CALIBRATION, DIVISIONS), None
    truth = problem.truth[FITTING:]
    for place, (predictor, (mean, std)) in enumerate(problem.predictors.items()):
        for name, method, options in fits(problem, with_options and place == 0):
            centre, scale, seconds, used = fit_and_apply(problem, mean, std, method, options)
            results = measure(centre, truth, scale, divisions, ALPHA, GUARANTEES)
            plain = results[0, 1] if plain is None else plain
            cells = [predictor, name + " (fell back)" * (used != method)]
            for coverage, width in results:
                ratio = width / plain
                cells += [f"{ratio.mean():.2f} ± {ratio.std():.2f}", f"{coverage.mean():.3f}"]
            cells += [f"{(centre - truth).abs().mean():.3g}", f"{seconds:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--cache", type=click.Path(file_okay=False, path_type=Path), default="runs/widths")
@click.option("--only", type=click.Choice([*PROBLEMS]), multiple=True)
@click.option("--options", is_flag=True, help="Also try each option of the corrected fit.")
@click.option("--seed", type=click.IntRange(min=0), default=1, help="The fit was tuned on seed 0.")
def main(data, cache, only, options, seed):
    cache.mkdir(parents=True, exist_ok=True)
    for name in only or PROBLEMS:
        print(f"\n{name}, on {torch.get_num_threads()} threads\n")
        report(PROBLEMS[name](data, cache, seed), options)


if __name__ == "__main__":
    main()
