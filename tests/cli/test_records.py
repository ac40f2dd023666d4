"""`--valid-time` gives the band of `pair`, and a band keeps its climatology."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import Band, Calibrator, Evaluator, calibrate, pair

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

STARTS = np.arange(10, 70, 5)
LINE = "forecast record --valid-time"


def perfect(freq="D", leads=(1, 2), units="days", steps=(1, 2), calendar=None):
    """A forecast and its record. `steps` are the leads in steps of the record."""
    options = {"calendar": calendar, "use_cftime": True} if calendar else {}
    times, lon = xr.date_range("2000-01-01", periods=80, freq=freq, **options), [0, 120, 240]
    values = np.random.default_rng(0).normal(15, size=(80, 3))
    coords = {"init": times[STARTS], "lead": ("lead", [*leads], {"units": units}), "lon": lon}
    forecast = xr.DataArray(values[STARTS[:, None] + steps], coords, tuple(coords), "t")
    return forecast, xr.DataArray(values, {"time": times, "lon": lon}, name="t")


def save(**sides):
    for name, parts in sides.items():
        Path(name).mkdir()
        for i, part in enumerate(parts if isinstance(parts, list) else [parts]):
            part.to_netcdf(f"{name}/{i}.nc")


def assert_perfect(run, offset=None):
    run(f"calibrate {LINE} --alpha 0.1 --out band.h5", *["--lead-offset", offset] * bool(offset))
    assert not run.stderr
    named = calibrate(*pair("forecast", "record", lead_offset=offset), 0.1)
    for band in (Band.load("band.h5"), named):
        assert not band.radius.any()
        assert (band.samples == len(STARTS)).all()


@pytest.mark.parametrize(
    "case",
    [
        ("6h", (0, 6, 12), "hour", (0, 1, 2)),
        ("30min", (30, 90), "min", (1, 3)),
        ("D", (0, 1), "weeks", (0, 7)),
        ("MS", (1, 7), "months", (1, 7)),
        ("YS", (1, 9), "years", (1, 9)),
        *(("D", (1, 9), "days", (1, 9), each) for each in ("360_day", "noleap", "julian")),
        ("MS", (1, 9), "months", (1, 9), "360_day"),
    ],
    ids=str,
)
def test_leads_in_any_unit_and_calendar(run, case):
    forecast, record = perfect(*case)
    save(forecast=forecast, record=record)
    assert_perfect(run)


def test_a_file_for_each_start_and_a_record_in_two(run):
    forecast, record = perfect()
    west = record.assign_coords(lon=[0, 120, -120]).sortby("lon")
    save(forecast=[*forecast], record=[west[33:], record[:33].T])
    assert_perfect(run)


def test_axes_by_their_attributes_with_missing_times_and_leads_at_half_days(run):
    forecast, record = perfect(leads=(1.5, 2.5))
    forecast = forecast.rename(init="S", lead="L")
    forecast["S"].attrs["standard_name"] = "forecast_reference_time"
    forecast["L"].attrs["standard_name"] = "forecast_period"
    save(
        forecast=forecast,
        record=record.assign_coords(time=record.time.shift(time=-3).shift(time=3)),
    )
    assert "-12h" in run(f"calibrate {LINE} --out band.h5", code=1)
    assert "--valid-time" in run("calibrate forecast record --lead-offset 1h --out b.h5", code=2)
    assert "'soon'" in run(f"calibrate {LINE} --lead-offset soon --out band.h5", code=1)
    assert "with a unit" in run(f"calibrate {LINE} --lead-offset -12 --out band.h5", code=1)
    assert_perfect(run, "-12h")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.assign_attrs(units="degC"), "the units 'degC'"),
        (lambda record: record.assign_attrs(standard_name="rain"), "the standard_name 'rain'"),
        (lambda record: record.assign_coords(level=850), "'level' differs"),
    ],
)
def test_a_record_of_something_else_is_refused(run, change, message):
    forecast, record = (
        array.assign_attrs(units="K", standard_name="air_temperature").assign_coords(level=500)
        for array in perfect()
    )
    other = change(record)
    save(forecast=forecast, record=record, other=other, mixed=[record[:9], other[9:]])
    assert_perfect(run)
    for name in ("other", "mixed"):
        assert message in run(f"calibrate forecast {name} --valid-time --out new.h5", code=1)
        assert message in run(f"evaluate band.h5 forecast {name} --valid-time", code=1)


def test_the_day_of_a_climatology_is_not_guessed(run):
    save(**dict(zip(("forecast", "record"), perfect(), strict=True)))
    line = f"calibrate {LINE} --out band.h5 --climatology 02.01.2000 05.01.2000"
    assert "--climatology is from '02.01.2000'" in run(line, code=1)
    assert "ambiguous" in run.stderr


def test_a_lead_without_any_truth_is_named(run):
    forecast, record = perfect(leads=(1, 200))
    save(forecast=forecast, record=record)
    assert run(f"calibrate {LINE} --alpha 0.1 --out band.h5")["unobserved_radii"] == 3
    assert "every truth is missing at lead 200" in run.stderr


@pytest.mark.parametrize("side", ["python", "shell"])
def test_a_band_applies_its_climatology_or_refuses(run, side):
    forecast, record = perfect()
    period, mean = ("2000-01-01", "2000-01-08"), record[:8].mean("time")
    anomalies = forecast - mean + np.random.default_rng(1).normal(size=forecast.shape)
    save(forecast=anomalies, record=record, truth=forecast, turned=anomalies[:, :, ::-1])
    if side == "python":
        calibrate(*pair(anomalies, record, climatology=period), 0.2).save("first.h5")
    else:
        run(f"calibrate {LINE} --alpha 0.2 --out first.h5 --climatology", *period)
    Band.load("first.h5").save("band.h5")
    band, covered = Band.load("band.h5"), pytest.approx(11 / 12)
    assert_allclose(band.climatology, mean)

    assert run(f"evaluate band.h5 {LINE}")["coverage"] == covered
    assert run("evaluate band.h5 turned record --valid-time")["coverage"] == covered
    assert run(f"evaluate band.h5 {LINE} --climatology", *period)["coverage"] == covered
    assert "climatology" in run(f"evaluate band.h5 {LINE} --climatology", *period[:1] * 2, code=1)
    assert "climatology" in run("evaluate band.h5 forecast truth", code=1)

    paired = pair(anomalies, record, climatology=band.climatology)
    assert band.evaluate(*paired).coverage == covered
    assert band.evaluate(*paired, max_memory="1MB").coverage == covered
    calibrator = Calibrator(0.2, max_samples=24).update(*paired)
    for use in (band.evaluate, band.contains, Evaluator(band).update, calibrator.update):
        with pytest.raises(ValueError, match="climatology"):
            use(*pair(anomalies, record))


def test_a_band_without_a_climatology_is_not_changed_by_one(run):
    forecast, record = perfect()
    save(forecast=forecast, record=record)
    assert_perfect(run)
    assert Band.load("band.h5").climatology is None
    assert run(f"evaluate band.h5 {LINE}")["coverage"] == 1


def test_the_rmm1_hindcast_gives_one_band_on_both_sides(run, public_data):
    observed = public_data / "climpred" / "RMM1.observed.interannual.1974-06.2017-07.nc"
    hindcast = public_data / "climpred" / "GMAO-GEOS-V2p1.RMM1.nc"
    pred, truth = pair(hindcast, observed, lead_offset="-12h")
    mean = pred.mean("M")
    mean.to_netcdf("mean.nc")
    files = "--valid-time", "--lead-offset", "-12h", "mean.nc", f"{observed}:rmm1"
    calibrate(mean[:300], truth[:300], 0.1).save("python.h5")
    run("calibrate --samples :300 --alpha 0.1 --out shell.h5", *files)
    python, shell = Band.load("python.h5"), Band.load("shell.h5")
    assert_array_equal(shell.radius.squeeze(), python.radius)
    ordered = np.sort(abs(mean - truth)[:300], 0)
    assert "about 90%" in repr(python)  # Starts five days apart raise the plain rank, 271.
    assert any((python.radius == ordered[rank - 1]).all() for rank in range(272, 280))
    coverage = run("evaluate python.h5 --samples 300:", *files)["coverage"]
    assert coverage == shell.evaluate(mean[300:], truth[300:]).coverage
    assert 0.85 < coverage < 0.95
