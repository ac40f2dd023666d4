"""The area of regions, and what screening keeps. docs/figures/widths.md has the results.

    python benchmarks/regions.py DATA [--cache FOLDER]

DATA is the folder of public data. The public FNO forecasts 150 flows. Fifty fit the correction,
and the rest are divided at random into 59 that calibrate and 41 that test. Regions are for the
top 5% of values at lead 10. The threshold and the tolerance come from the first fifty.
"""

from pathlib import Path

import click
import numpy as np

import cpfast
from cpfast.study.widths import draw_divisions
from widths import CALIBRATION, DIVISIONS, FITTING, HELD_OUT, fit_and_apply, navier_stokes

ALPHA, TOP, GOOD = 0.1, 0.05, 0.7
ROWS = {
    'a one-sided `"cell"` band': ("band", "cell"),
    'a one-sided `"joint"` band': ("band", "joint"),
    'a `"joint"` region': ("region", "joint"),
    'an `"average"` region': ("region", "average"),
}


def taken(values, rows):
    return None if values is None else values[rows]


def measure_region(kind, guarantee, centre, scale, truth, threshold, past, new):
    """How often it held all passing cells, the mean share that it held, and its relative area."""
    given = {"alpha": ALPHA, "guarantee": guarantee, "scale": taken(scale, past)}
    if kind == "band":
        band = cpfast.calibrate(centre[past], truth[past], tails="upper", **given)
        inside = band.interval(centre[new], scale=taken(scale, new))[1] > threshold
    else:
        region = cpfast.calibrate_region(centre[past], truth[past], threshold, **given)
        inside = region.mask(centre[new], scale=taken(scale, new))
    passing = truth[new] > threshold
    missed = (passing & ~inside).flatten(1).sum(1) / passing.flatten(1).sum(1).clamp(min=1)
    return (missed == 0).double().mean(), 1 - missed.mean(), inside.sum() / passing.sum()


def measure_screening(centre, scale, truth, tolerance, past, new):
    """The accepted share, the bad share of those, and the bad share of all."""
    difficulty, error = scale.flatten(1).mean(1), errors_of(centre, truth)
    accepted = cpfast.screen(difficulty[past], error[past], difficulty[new], tolerance, ALPHA)
    bad = error[new] > tolerance
    wrong = (bad & accepted).sum() / accepted.sum().clamp(min=1)
    return accepted.double().mean(), wrong, bad.double().mean()


def errors_of(pred, truth):
    return (pred - truth).flatten(1).square().mean(1).sqrt()


def report(problem, fit=fit_and_apply):
    divisions, truth = draw_divisions(HELD_OUT, CALIBRATION, DIVISIONS), problem.truth[FITTING:]
    threshold = float(problem.truth[:FITTING, -1].quantile(1 - TOP))
    for predictor, (mean, std) in problem.predictors.items():
        print(f"\n{predictor}, above {threshold:.3g}\n")
        print("| fit | | holds all of it | holds on average | area |\n|---|---|--:|--:|--:|")
        for method in (None, "corrected"):
            centre, scale, *_ = fit(problem, mean, std, method, {})
            last = centre[:, -1], taken(scale, np.s_[:, -1]), truth[:, -1], threshold
            for name, kinds in ROWS.items():
                found = np.array([measure_region(*kinds, *last, *rows) for rows in divisions])
                whole, share, area = found.mean(0)
                figures = f"{whole:.1%} | {share:.1%} | {area:.2f} ± {found[:, 2].std():.2f}"
                print(f"| {method or 'none'} | {name} | {figures} |", flush=True)
        tolerance = float(errors_of(mean[:FITTING], problem.truth[:FITTING]).quantile(GOOD))
        raw = mean[FITTING:], scale, truth, tolerance
        kept, wrong, bad = np.mean([measure_screening(*raw, *rows) for rows in divisions], 0)
        print(f"\nOf all rollouts {bad:.1%} are bad. By the corrected scale, screening accepts")
        print(f"{kept:.1%}, of which {wrong:.1%} are bad.")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--cache", type=click.Path(file_okay=False, path_type=Path), default="runs/widths")
@click.option("--seed", type=click.IntRange(min=0), default=1)
def main(data, cache, seed):
    cache.mkdir(parents=True, exist_ok=True)
    report(navier_stokes(data, cache, seed))


if __name__ == "__main__":
    main()
