from pathlib import Path

import h5py
import numpy as np
import pytest

import cpfast
from cpfast import Band, Quantiles, calibrate
from cpfast.data import open_trajectories

AXES = "--axes sample,time,channel,x,y"
FILES = f"runs.h5:pred runs.h5:truth {AXES}"
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def arrays(run):
    rng = np.random.default_rng(0)
    pred, truth = rng.normal(size=(2, 45, 3, 2, 10, 7)).astype(np.float32)
    truth[rng.random(truth.shape) < 0.1] = truth[:, 0, 0] = np.nan
    found = {"pred": pred, "truth": truth, "std": abs(pred) + 1, "high": pred + 1}
    found |= {"sea": rng.random((10, 7)) < 0.8, "area": rng.uniform(1, 2, (10, 1))}
    with h5py.File("runs.h5", "w") as file:
        file.update(found)
    return found


@pytest.mark.parametrize(
    ("flags", "options", "memory"),
    [
        ("", {}, "12kB"),
        ("--tails split --mask runs.h5:sea", {"tails": "split", "mask": "sea"}, "30kB"),
        ("--guarantee joint --over x,y", {"guarantee": "joint", "over": (3, 4)}, "4kB"),
        ("--guarantee l2 --over time,x", {"guarantee": "l2", "over": (1, 3)}, "4kB"),
        ("--guarantee fraction --fraction 0.9", {"guarantee": "fraction", "fraction": 0.9}, None),
        (
            "--guarantee average --weights runs.h5:area",
            {"guarantee": "average", "weights": "area"},
            None,
        ),
        ("--scale runs.h5:std", {"scale": "std"}, "20kB"),
    ],
)
def test_calibrate_gives_the_library_s_band_in_tiles_too(run, arrays, flags, options, memory):
    options = {name: arrays.get(value, value) for name, value in options.items()}
    if "guarantee" in options:
        flags, options["gaps"] = f"{flags} --gaps observed", "observed"
    expected = calibrate(arrays["pred"], arrays["truth"], 0.1, **options)
    for budget in filter(None, ["1GB", memory]):
        facts = run(
            f"calibrate {FILES} --alpha 0.1 --out band.h5 --overwrite {flags} --memory {budget}"
        )
        assert (facts["tiles"] > 1) == (budget == memory)
        band = Band.load("band.h5")
        assert repr(band) == repr(expected)
        for name in ("radius_below", "radius_above", "samples"):
            np.testing.assert_array_equal(getattr(band, name), getattr(expected, name))


def test_predict_and_evaluate_agree_with_the_library(run, arrays):
    files = f"{FILES} --upper runs.h5:high"
    run(f"calibrate {files} --samples :30 --alpha 0.2 --out band.h5")
    band, test = Band.load("band.h5"), Quantiles(arrays["pred"][30:], arrays["high"][30:])
    run(
        f"predict band.h5 runs.h5:pred --upper runs.h5:high {AXES} --samples 30: --out new.h5",
        "--memory=60kB",
    )
    with h5py.File("new.h5") as file:
        np.testing.assert_array_equal([file["lower"], file["upper"]], band.interval(test))
    expected = band.evaluate(test, arrays["truth"][30:], mask=arrays["sea"])
    line = f"evaluate band.h5 {files} --samples 30: --mask runs.h5:sea --memory 100kB"
    facts = run(line)
    assert (facts["coverage"], facts["samples"]) == (expected.coverage, 15)
    assert [lead["coverage"] for lead in facts["by_lead"]] == expected.coverage_along(1).tolist()
    assert f"{expected.coverage:.2%}" in run(line, as_json=False)
    assert "below 0.99" in run(line, "--min-coverage=0.99", code=3)
    assert "with --upper" in run(f"evaluate band.h5 {FILES}", code=1)


def test_a_band_from_python_with_a_fitted_scale_and_no_channel_axis(run, arrays):
    pred, truth = arrays["pred"][:, :, 1], arrays["truth"][:, :, 1]
    band = calibrate(pred, truth, 0.1, guarantee="joint", gaps="observed", fit_scale="profile")
    band.save("band.h5")
    np.savez("new.npz", pred=pred, truth=truth)
    run("predict band.h5 new.npz:pred --axes sample,time,x,y --out new.h5")
    with open_trajectories("new.h5", variables="upper") as upper:
        np.testing.assert_array_equal(upper[:, :, 0], band.interval(pred)[1])
    facts = run("evaluate band.h5 new.npz:pred new.npz:truth --axes sample,time,x,y")
    assert facts["coverage"] == band.evaluate(pred, truth).coverage
    assert "calibrated with the field (3, 10, 7)" in run(f"evaluate band.h5 {FILES}", code=1)


def test_too_few_samples_warn_once_and_the_json_stays_valid(run, arrays):
    facts = run(f"calibrate {FILES} --samples :5 --out band.h5 --memory 10kB")
    assert facts["tiles"] > 1
    assert float(facts["median_radius"]) == np.inf
    assert run.stderr.count("Warning:") == len(run.stderr.splitlines()) == 1


def test_named_axes_are_aligned_and_a_shifted_grid_is_refused(run):
    xarray = pytest.importorskip("xarray")
    values = np.random.default_rng(0).normal(size=(2, 20, 2, 4, 4))
    grid = {"lat": np.arange(4.0) / 3, "lon": np.arange(4.0)}
    pred, truth = (xarray.DataArray(v, grid, ("init", "lead", "lat", "lon"), "t") for v in values)
    mask = (pred[0, 0] > -0.5).rename("sea")
    pred.to_netcdf("pred.nc")
    truth.transpose("lon", "init", "lat", "lead").to_netcdf("truth.nc")
    truth.assign_coords(lat=truth.lat + 0.1).to_netcdf("shifted.nc")
    mask.T.astype("i1").to_netcdf("mask.nc")
    run("calibrate pred.nc truth.nc --mask mask.nc --out band.h5 --memory 2kB")
    expected = calibrate(*values, mask=mask.values).radius
    np.testing.assert_array_equal(Band.load("band.h5").radius[:, 0], expected)
    assert "'lat' differ" in run("calibrate pred.nc shifted.nc --out other.h5", code=1)


def test_valid_time_with_dates(run):
    xarray = pytest.importorskip("xarray")
    days = np.arange("2020-01-01", "2020-02-10", dtype="datetime64[D]").astype("datetime64[ns]")
    rng = np.random.default_rng(0)
    record, pred = rng.normal(size=(40, 3)), rng.normal(size=(20, 2, 3))
    xarray.DataArray(record, {"time": days}, ("time", "x"), "t").to_netcdf("record.nc")
    times = {"time": days[10:30], "step": np.array([24, 72], "timedelta64[h]").astype("m8[ns]")}
    xarray.DataArray(pred, times, ("time", "step", "x"), "t").to_netcdf("pred.nc")
    line = "calibrate pred.nc record.nc --valid-time --out band.h5 --overwrite --climatology"
    run(line, "2020-01-01", "2020-01-05")
    truth = np.stack([record[11:31], record[13:33]], axis=1) - record[:5].mean(0)
    np.testing.assert_allclose(Band.load("band.h5").radius[:, 0], calibrate(pred, truth).radius)
    assert not run.stderr
    run(line, "2020-01-01", "2020-01-20")
    assert "overlaps" in run.stderr
    assert "no time of --climatology" in run(line, "1990-01-01", "1991-01-01", code=1)


def test_generate_and_inspect(run, arrays):
    line = "generate --out flow.h5 --resolution 8 --frames 2 --samples"
    assert run(line, 2)["shape"] == [2, 2, 1, 8, 8]
    assert "--overwrite" in run(line, 3, code=1)
    assert run("inspect flow.h5")["trajectories"]["channels"] == ["vorticity"]
    assert "sample=2, time=2" in run("inspect flow.h5", as_json=False)
    unclear = run("inspect runs.h5")
    assert unclear["variables"]["sea"]["shape"] == [10, 7]
    assert "--variable" in unclear["problem"]
    assert run(f"inspect runs.h5 --variable pred {AXES}")["trajectories"]["shape"][0] == 45
    calibrate(arrays["pred"], arrays["truth"], 0.1).save("band.h5")
    assert "at least 90%" in run("inspect band.h5", as_json=False)
    assert "5 of at most 9" in run("inspect", FIXTURES / "calibrator-v1.h5")["summary"]


def test_version_1_of_intervals_opens():
    """The file is a band of radius 2 around 10 and 20."""
    with cpfast.data.open_trajectories(FIXTURES / "intervals-v1.h5") as data:
        assert data.channels == ("lower", "upper")
        np.testing.assert_allclose(data[0, 0], [[8, 18], [12, 22]], rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--truth-frames 1:", 1, "They must be equal"),
        ("--samples 50:", 1, "leave none"),
        ("--alpha 5", 1, "below 1"),
        ("--guarantee joint --over lat", 1, "time,channel,x,y"),
        ("--guarantee joint --memory 1kB", 1, "needs 1MiB"),
        ("--mask runs.h5", 1, "Name one"),
        ("--mask runs.h5:pred", 1, "no sample axis"),
        ("--mask runs.h5:area", 1, "boolean"),
        ("--valid-time", 1, "one record"),
        ("--scale absent.h5", 1, "absent.h5"),
        ("--memory 12", 2, "with a unit"),
        ("--samples 3", 2, "slice"),
        ("--climatology 1 2", 2, "--valid-time"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(run, arrays, flags, code, message):
    assert message in run(f"calibrate {FILES} --out band.h5 {flags}", code=code)
    assert [path.name for path in Path().iterdir()] == ["runs.h5"]
