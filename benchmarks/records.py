"""Coverage and widths of 90% bands on a real ensemble, and on Darcy flow at a new resolution.

    python benchmarks/records.py FOLDER

FOLDER holds the public data that docs/index.md lists. docs/figures/records.md has the results.
"""

from pathlib import Path

import click
import torch
from neuralop.models import FNO

import cpfast

ALPHA = 0.1
FIRST_TEST_YEAR = 2009


def hindcast(folder):
    """The members and their truths. S holds the start dates, M the members and L the leads."""
    return cpfast.pair(
        folder / "climpred/GMAO-GEOS-V2p1.RMM1.nc",
        folder / "climpred/RMM1.observed.interannual.1974-06.2017-07.nc",
        lead_offset="-12h",
    )


def ensemble_bands(pred, truth):
    """Each kind of band's evaluation on the later years."""
    early = (pred.S.dt.year < FIRST_TEST_YEAR).values

    def evaluated(forecast, strata=None, **options):
        band = cpfast.calibrate(forecast[early], truth[early], ALPHA, strata=strata, **options)
        return band.evaluate(forecast[~early], truth[~early], strata=strata)

    members = cpfast.Members(pred, "M")
    return {
        "Members": evaluated(members),
        'Members with fit_scale="std"': evaluated(members, fit_scale="std"),
        "the members' mean": evaluated(pred.mean("M")),
        **evaluated(members, strata="season").by_stratum,
    }


def darcy_bands(folder):
    """The evaluations of a band from 16 × 16 grids, there and regridded to 32 × 32."""

    def read(name):
        data = torch.load(folder / f"neuraloperator/darcy_{name}.pt", weights_only=True)
        return data["x"][:, None].float(), data["y"][:, None]

    def forecasts(x, y):
        return cpfast.predict(model, x), y

    x, y = read("train_16")
    torch.manual_seed(0)
    model = FNO(n_modes=(8, 8), in_channels=1, out_channels=1, hidden_channels=16, n_layers=2)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for inputs, outputs in zip(x[:800].split(16), y[:800].split(16), strict=True):
        optimiser.zero_grad()
        (model(inputs) - outputs).square().mean().backward()
        optimiser.step()
    band = cpfast.calibrate(*forecasts(x[800:], y[800:]), ALPHA)
    return {
        "16 × 16": band.evaluate(*forecasts(*read("test_16"))),
        "32 × 32": band.regrid((1, 32, 32)).evaluate(*forecasts(*read("test_32"))),
    }


def print_table(evaluations):
    print("\n| band | test samples | coverage | mean width |\n|---|--:|--:|--:|")
    for name, result in evaluations.items():
        coverage = f"{result.coverage:.1%} ± {result.standard_error:.1%}"
        print(f"| {name} | {result.samples} | {coverage} | {result.mean_width:.2f} |")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder):
    pred, truth = hindcast(folder)
    first, *_, last = cpfast.ensemble_metrics(cpfast.Members(pred, "M"), truth, along="L")
    print(f"Spread over error: {first.spread_skill:.0%} at first, {last.spread_skill:.0%} at last")
    print_table(ensemble_bands(pred, truth))
    print_table(darcy_bands(folder))


if __name__ == "__main__":
    main()
