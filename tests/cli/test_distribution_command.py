import json

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import cpfast
from cpfast.cli import main


def run(line):
    return CliRunner().invoke(main, ["distribution", *line.split()], catch_exceptions=False)


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(size=(2, 39, 3, 5))
    coords = {"sample": np.arange(39), "lead": [1, 2, 3], "x": np.arange(5.0)}
    pred, truth = (
        xr.DataArray(x, coords, [*coords], "rain", {"units": "mm"})
        for x in (values[0], values.sum(0).clip(0))
    )
    pred.to_netcdf("pred.nc")
    truth.isel(x=slice(None, None, -1)).to_netcdf("truth.nc")
    assert run("calibrate pred.nc truth.nc --low 0 --out rain.h5").exit_code == 0
    return pred, truth, cpfast.calibrate_distribution(pred, truth, limits=(0, None))


def test_predict_writes_what_python_gives(arrays):
    pred, _, distribution = arrays
    done = run(
        "predict rain.h5 pred.nc --quantile 10% --quantile 0.9 --exceedance 0,5 --out out.nc"
    )
    assert "Saved quantile_0.1, quantile_0.9, exceedance_0.5" in done.output
    found = xr.load_dataset("out.nc", engine="netcdf4").squeeze()
    for level in (0.1, 0.9):
        np.testing.assert_array_equal(
            found[f"quantile_{level}"], distribution.quantile(pred, level)
        )
    np.testing.assert_array_equal(found["exceedance_0.5"], distribution.exceedance(pred, 0.5))
    assert (found["quantile_0.9"].units, found["exceedance_0.5"].units) == ("mm", "1")
    with cpfast.open_trajectories("out.nc", variables="quantile_0.9") as again:
        np.testing.assert_array_equal(again[:].squeeze(), found["quantile_0.9"])


def test_evaluate_prints_what_python_gives(arrays):
    pred, truth, distribution = arrays
    found = json.loads(run("evaluate rain.h5 pred.nc truth.nc --threshold 1 --json").stdout)
    wanted = distribution.evaluate(pred, truth, threshold=1)
    assert found == pytest.approx({name: getattr(wanted, name) for name in found})
    assert {"crps", "brier_score"} <= found.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--quantile or --exceedance"),
        ("--quantile 90", "a level is 90"),
        ("--exceedance nan", "threshold is NaN"),
        ("--quantile 0.9 --scale truth.nc", "distribution was calibrated without --scale"),
    ],
)
def test_a_refusal_writes_nothing(options, message, arrays, tmp_path):
    done = run(f"predict rain.h5 pred.nc --out out.nc {options}")
    assert done.exit_code != 0
    assert message in done.output
    assert not (tmp_path / "out.nc").exists()


def test_a_command_for_bands_names_the_one_for_distributions(arrays):
    done = CliRunner().invoke(main, ["predict", "rain.h5", "pred.nc", "--out", "out.nc"])
    assert "Use cpfast distribution predict" in done.output
