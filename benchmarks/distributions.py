"""How good and how quick a distribution is. docs/figures/widths.md has the results.

    python benchmarks/distributions.py DATA [--only NAME]

DATA is the folder of public data. The flows are kept in --cache, as for widths.py.
"""

from functools import partial
from pathlib import Path

import click
import numpy as np
import scoringrules
import torch
import xarray as xr
from scipy.optimize import minimize
from scipy.stats import norm

import cpfast
from support.measuring import median_seconds
from widths import ALPHA, CALIBRATION, DIVISIONS, FITTING, HELD_OUT, navier_stokes

CALIBRATION_SHARE = 0.6
SHAPE = (300, 40960)


def emos(days, fitting, low, *, seasonal):
    """Each day's Gaussian, with the least CRPS on the first `fitting` days (Gneiting et al. 2005).

    Its mean is linear in the members' mean, and its variance in theirs. It is censored at `low`.
    The season adds a yearly harmonic to the mean and to the logarithm of the std.
    """
    members, truth = days.fc.values.astype(float), days.obs.values.astype(float)
    angle = 2 * np.pi * days.init.dt.dayofyear.values / 365.25
    season = seasonal * np.stack([np.cos(angle), np.sin(angle)], 1)
    centre, variance = members.mean(1), members.var(1, ddof=1)
    slope, offset = np.polyfit(centre[:fitting], truth[:fitting], 1)

    def gaussian(x):
        std = np.sqrt(x[2] ** 2 + x[3] ** 2 * variance) * np.exp(season @ x[6:])
        return x[0] + x[1] * centre + season @ x[4:6], std

    def crps(x):
        mean, std = gaussian(x)
        if low is None:
            return scoringrules.crps_normal(truth, mean, std, backend="numpy")
        # The integral of Φ² up to z is the part of the CRPS that lies below the limit.
        z = (low - mean) / std
        below = (
            z * norm.cdf(z) ** 2 + 2 * norm.pdf(z) * norm.cdf(z) - norm.cdf(z * 2**0.5) / np.pi**0.5
        )
        return scoringrules.crps_normal(truth, mean, std, backend="numpy") - std * below

    start = [offset, slope, (truth - slope * centre)[:fitting].std(), 1, 0, 0, 0, 0]
    found = minimize(lambda x: crps(x)[:fitting].mean(), start, method="L-BFGS-B")
    assert found.success, found.message
    return crps(found.x)


def innsbruck(data, _):
    """The first 60% of the days calibrate, and the rest test."""
    rows = {}
    for name, low in (("temperature", None), ("rain", 0)):
        days = xr.load_dataset(data / f"ensemblepp/innsbruck_{name}.nc")
        count = int(CALIBRATION_SHARE * days.sizes["init"])
        past, new = days.isel(init=slice(count)), days.isel(init=slice(count, None))
        found = {"raw members": cpfast.ensemble_metrics(cpfast.Members(new.fc), new.obs).crps}
        for seasonal in (False, True):
            for share, fitting in (("a third", count // 3), ("all", count)):
                label = f"EMOS{' with the season' * seasonal}, fitted on {share} of the days"
                found[label] = emos(days, fitting, low, seasonal=seasonal)[count:].mean()
        for method in (None, "linear"):
            distribution = cpfast.calibrate_distribution(
                cpfast.Members(past.fc), past.obs, limits=(low, None), fit_scale=method
            )
            result = distribution.evaluate(cpfast.Members(new.fc), new.obs, threshold=0)
            lower, upper = distribution.quantile(cpfast.Members(new.fc), [0.05, 0.95])
            covered = float(((lower <= new.obs) & (new.obs <= upper)).mean())
            print(f"{name}, fit {method}: {result}\n  the 90% interval covers {covered:.1%}")
            found[f"distribution, fit_scale={method!r}"] = result.crps
        if low is not None:
            past, new = np.sqrt(past), np.sqrt(new)
            result = cpfast.calibrate_distribution(
                cpfast.Members(past.fc), past.obs, limits=(low, None), fit_scale="linear"
            ).evaluate(cpfast.Members(new.fc), new.obs, threshold=0)
            print(f"square roots of {name}, fit linear: {result}")
        for label, crps in found.items():
            rows.setdefault(label, []).append(f"{crps:.3f}")
    print("\n| CRPS | temperature | rain |\n|---|--:|--:|")
    print("\n".join(f"| {label} | {' | '.join(row)} |" for label, row in rows.items()))


def public_fno(data, cache):
    """The miscalibration area, ± its std over divisions into calibration and test."""
    problem = navier_stokes(data, cache, seed=1)
    pred, truth = problem.predictors["one rollout"][0], problem.truth
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(HELD_OUT, generator=generator) for _ in range(DIVISIONS)]
    print("| fit | Gaussian of `Band.std` | distribution | Gaussian's CRPS | distribution's |")
    print("|---|--:|--:|--:|--:|")
    for method in (None, "linear", "corrected"):
        centre, scale = pred[FITTING:], torch.ones_like(pred[FITTING:])
        if method is not None:
            fitted = cpfast.fit_scale(pred[:FITTING], truth[:FITTING], method, periodic=True)
            centre, scale = fitted.corrected(centre), fitted(centre)
        results = []
        for order in orders:
            (*known, spread), (*new, later) = (
                [x[rows] for x in (centre, truth[FITTING:], scale)]
                for rows in order.tensor_split([CALIBRATION])
            )
            std = cpfast.calibrate(*known, ALPHA, scale=spread).std(scale=later)
            both = (
                cpfast.gaussian_metrics(new[0], std, new[1]),
                cpfast.calibrate_distribution(*known, scale=spread).evaluate(*new, scale=later),
            )
            results.append([x.miscalibration_area for x in both] + [x.crps for x in both])
        cells = [f"{column.mean():.4f} ± {column.std():.4f}" for column in np.array(results).T]
        print(f"| {method or 'none'} | {' | '.join(cells)} |", flush=True)


def speed(*_):
    """NumPy sorts on one thread, so cpfast has one too."""
    pred, truth, other = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
    threads, errors = torch.get_num_threads(), truth - pred
    torch.set_num_threads(1)
    distribution = cpfast.calibrate_distribution(pred, truth)
    theirs = {
        "NumPy, sort": partial(np.sort, errors, axis=0),
        "NumPy, sort with the samples last": partial(np.sort, np.ascontiguousarray(errors.T)),
    }
    ours = {
        "calibrate_distribution": partial(cpfast.calibrate_distribution, pred, truth),
        "quantile, one level": partial(distribution.quantile, pred, 0.9),
        "exceedance": partial(distribution.exceedance, pred, 1.0),
        "evaluate": partial(distribution.evaluate, pred, other),
    }
    seconds = median_seconds(theirs | ours, torch.device("cpu"), budget=1)
    torch.set_num_threads(threads)
    for name, taken in seconds.items():
        ratios = " and ".join(f"{seconds[sort] / taken:.1f}" for sort in theirs)
        print(f"{name:35} {1e3 * taken:7.1f} ms, {ratios} times the speed of the two sorts")


PARTS = {"innsbruck": innsbruck, "fno": public_fno, "speed": speed}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--cache", type=click.Path(file_okay=False, path_type=Path), default="runs/widths")
@click.option("--only", type=click.Choice([*PARTS]), multiple=True)
def main(data, cache, only):
    cache.mkdir(parents=True, exist_ok=True)
    for name in only or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}\n")
        PARTS[name](data, cache)


if __name__ == "__main__":
    main()
