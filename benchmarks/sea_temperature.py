"""Static and online coverage of decadal sea-temperature forecasts, and of made-up drifts.

    python benchmarks/sea_temperature.py FOLDER

FOLDER holds CESM-DP-LE.SST.eastern_pacific.nc and FOSI.SST.eastern_pacific.nc, from
github.com/pangeo-data/climpred-data. docs/figures/records.md has the results.
"""

from pathlib import Path

import click
import h5py
import numpy as np

import cpfast

ALPHA, LEADS = 0.1, 10
# The calibration forecasts' last truth is of this year. Nothing later is known at the start.
START = 1983


def read(folder):
    """Return the forecasts' years, the forecasts, and their truths, NaN where not yet known."""
    with h5py.File(folder / "CESM-DP-LE.SST.eastern_pacific.nc") as file:
        inits, pred = file["init"][:].astype(int), file["SST"][:]
    with h5py.File(folder / "FOSI.SST.eastern_pacific.nc") as file:
        years, frames = file["time"][:], file["SST"][:]
    frames = np.concatenate([frames, np.full((2 * LEADS, *frames.shape[1:]), np.nan, np.float32)])
    truth = frames[inits[:, None] + np.arange(1, LEADS + 1) - years[0]]
    # Forecasts are anomalies and truths are absolute. The offset comes from known years alone.
    past = inits + LEADS <= START
    return inits, pred + (truth[past] - pred[past]).mean(0), truth


def experiment(folder):
    """Return the first band, and the later forecasts' years, predictions and truths."""
    inits, pred, truth = read(folder)
    past, later = inits + LEADS <= START, inits >= START
    return cpfast.calibrate(pred[past], truth[past], ALPHA), inits[later], pred[later], truth[later]


def figures(lower, upper, truth):
    """The coverage and the mean width."""
    seen = ~np.isnan(truth)
    return ((lower <= truth) & (truth <= upper))[seen].mean(), (upper - lower).clip(0)[seen].mean()


def track(band, pred, truth, step="auto"):
    online = cpfast.OnlineBand(band, delays=range(1, pred.shape[1] + 1), step=step)
    bounds = []
    for forecast, following in zip(pred, truth[:, 0], strict=True):
        bounds.append(online.issue(forecast))
        online.observe(following)
    return np.stack(bounds, axis=1)


def compare(band, pred, truth):
    steps = {"step of ½ radius": band.radius / 2, "automatic step": "auto"}
    tracked = {name: track(band, pred, truth, step) for name, step in steps.items()}
    return {"static band": np.stack(band.interval(pred))} | tracked


def drifting(times=600, leads=3, cells=200):
    """Yield a band, forecasts and truths for each of some made-up ways in which errors drift."""
    rng, time = np.random.default_rng(1), np.arange(times + leads)[:, None]
    past = rng.normal(size=(50, leads, cells))
    band, noise = cpfast.calibrate(0 * past, past, ALPHA), rng.normal(size=(len(time), cells))
    kinds = {
        "no drift": noise,
        "a bias that grows to 6": noise + 6 * time / times,
        "a spread that grows twentyfold": noise * 20 ** (time / times),
        "seasons of 50 times": noise * np.exp(np.sin(2 * np.pi * time / 50)),
        "a wandering mean": noise + rng.normal(0, 0.2, noise.shape).cumsum(0),
    }
    for name, frames in kinds.items():
        truth = frames[time[:times] + np.arange(leads)]
        yield name, band, np.zeros_like(truth), truth


def print_table(heading, rows):
    """`rows` has each method's figures, for each row's name."""
    methods = next(iter(rows.values()))
    print(f"\n| {heading} | " + " | ".join(methods) + " |")
    print("|---" * (1 + len(methods)) + "|")
    for name, row in rows.items():
        cells = (f"{coverage:.1%}, {width:.2f}" for coverage, width in row.values())
        print(f"| {name} | {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder):
    band, inits, pred, truth = experiment(folder)
    methods = compare(band, pred, truth)
    years = inits[:, None] + np.arange(1, LEADS + 1)
    parts = {"all": years > 0}
    parts |= {f"lead {lead}": years == inits[:, None] + lead for lead in (1, 2, 5, 10)}
    parts |= {"1984 to 1999": years < 2000, "2000 to 2015": years >= 2000}
    print(band)
    rows = {
        name: {key: figures(*bounds[:, part], truth[part]) for key, bounds in methods.items()}
        for name, part in parts.items()
    }
    print_table("truths", rows)
    rows = {
        name: {key: figures(*bounds, truth) for key, bounds in compare(band, pred, truth).items()}
        for name, band, pred, truth in drifting()
    }
    print_table("made-up errors", rows)


if __name__ == "__main__":
    main()
