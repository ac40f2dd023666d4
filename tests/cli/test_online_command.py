"""`cpfast online`, against the same loop in Python."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cpfast
from cpfast import OnlineBand
from cpfast.workflows.daily import step_files
from cpfast.workflows.inputs import Files

LEADS = np.array([1, 2, 5], "m8[D]").astype("m8[ns]")
FIRST = 60


def persistence(record):
    return record.rename(time="init").expand_dims(lead=LEADS, axis=1)


def started(record, first=FIRST, **options):
    pred = persistence(record)
    band = cpfast.calibrate(*cpfast.pair(pred[: first - 5], record, **options), 0.1)
    band.save("band.h5")
    return pred, OnlineBand(band)


@pytest.fixture
def record(run):
    days = np.datetime64("2020-01-01", "ns") + np.arange(80).astype("m8[D]")
    values = np.random.default_rng(0).normal(size=(80, 2, 3))
    coords = {"time": days, "lat": [10.0, 0], "lon": [0.0, 1, 2]}
    return xr.DataArray(values, coords, name="t", attrs={"units": "K"})


def morning(run, pred, record, day, *more, code=0):
    pred[day].to_netcdf("today.nc")
    record[: day + 1].to_netcdf("record.nc")
    return run(
        f"online state.h5 today.nc record.nc --band band.h5 --out {day}.nc", *more, code=code
    )


def check_bounds(path, expected):
    written = xr.load_dataset(path, decode_timedelta=True).squeeze()
    np.testing.assert_array_equal([written.lower, written.upper], expected)
    return written


def test_running_twice_and_skipping_days(run, record):
    pred, loop = started(record)
    for day in (60, 61, 61, 62, 70, 70, 71):
        facts = morning(run, pred, record, day)
        loop.observe(record[: day + 1])
        written = check_bounds(f"{day}.nc", loop.issue(pred[day]))
    assert (facts["time"], facts["coverage"]) == (loop.time, loop.coverage)
    assert (written.lower.units, written.lower.dims) == ("K", ("lead", "lat", "lon"))
    before = Path("61.nc").read_bytes()
    assert morning(run, pred, record, 61, "--overwrite")["issued"] == 0
    assert Path("61.nc").read_bytes() == before
    Path("61.nc").unlink()
    assert "cannot give their bounds again" in morning(run, pred, record, 61, code=1)


def test_several_forecasts_catch_up_and_never_see_their_future(run, record):
    pred, loop = started(record)
    pred[FIRST:][::-1].to_netcdf("missed.nc")
    record.to_netcdf("record.nc")
    line = "online state.h5 missed.nc record.nc --band band.h5 --out bounds.nc"
    assert [run(line)["issued"] for _ in range(2)] == [20, 0]
    bounds = []
    for day in range(FIRST, 80):
        loop.observe(record[day])
        bounds.append(loop.issue(pred[day]))
    check_bounds("bounds.nc", np.swapaxes(bounds, 0, 1))


def test_the_bands_climatology_comes_off_the_record(run, record):
    pred, _ = started(record)
    pair = cpfast.pair(pred[10:55], record + 280, climatology=("2020-01-01", "2020-01-09"))
    (band := cpfast.calibrate(*pair, 0.1)).save("band.h5", overwrite=True)
    loop = OnlineBand(band)
    anomalies = (record + 280 - band.climatology).assign_coords(climatology=band.climatology)
    for day in (60, 61, 62):
        facts = morning(run, pred, record + 280, day)
        loop.observe(anomalies[day])
        check_bounds(f"{day}.nc", loop.issue(pred[day]))
    assert facts["coverage"] == loop.coverage > 0.5


def test_a_kill_between_the_bounds_and_the_state(run, record, monkeypatch):
    def killed(*_, **__):
        raise KeyboardInterrupt

    pred, loop = started(record)
    for day in (60, 61, 62):
        with monkeypatch.context() as patch:
            patch.setattr(OnlineBand, "save", killed)
            morning(run, pred, record, day, code=130)
        facts = morning(run, pred, record, day)
        loop.observe(record[: day + 1])
        check_bounds(f"{day}.nc", loop.issue(pred[day]))
    assert facts["coverage"] == loop.coverage


def test_runs_at_once_all_count(record):
    pred, _ = started(record)
    record[: FIRST + 1].to_netcdf("record.nc")
    for day in range(60, 64):
        pred[day].to_netcdf(f"pred{day}.nc")

    def step(day):
        files = Files(f"pred{day}.nc", "record.nc")
        return step_files(Path("state.h5"), Path("band.h5"), files, f"{day}.h5", overwrite=False)

    with ThreadPoolExecutor(4) as pool:
        assert sum(stepped.observed for stepped in pool.map(step, range(60, 64))) == FIRST + 1
    (state := OnlineBand.load("state.h5")).observe(record)
    band = cpfast.Band.load("band.h5")
    assert state.coverage == band.evaluate(*cpfast.pair(pred[60:64], record)).coverage


def test_refusals_lose_nothing(run, record):
    pred, _ = started(record)
    morning(run, pred, record, 60)
    state = Path("state.h5").read_bytes()
    Path("61.nc").write_text("mine")
    assert "already exists" in morning(run, pred, record, 61, code=1)
    assert "units" in morning(run, pred, record.assign_attrs(units="degC"), 62, code=1)
    assert "no dates" in morning(run, pred.drop_vars("init"), record, 62, code=1)
    assert "give --band" in run("online other.h5 today.nc record.nc --out b.nc", code=1)
    assert "is also" in run("online state.h5 today.nc record.nc --out state.h5", code=1)
    assert (Path("state.h5").read_bytes(), Path("61.nc").read_text()) == (state, "mine")


@pytest.mark.slow
def test_a_year_of_the_german_record(run, public_data):
    record = xr.load_dataset(public_data / "climpred" / "Observations_Germany.nc").t2m[:730]
    # The file's `valid_range` is still in Celsius, which must not hide its values in kelvin.
    pred, loop = started(record, 365)
    # A week of mornings, and then a run for each month's forecasts.
    for days in np.split(np.arange(365, 730), [*range(1, 7), *range(7, 360, 30)]):
        pred[days].to_netcdf("new.nc")
        record[: days[-1] + 1].to_netcdf("record.nc")
        facts = run(f"online state.h5 new.nc record.nc --band band.h5 --out {days[0]}.nc")
        bounds = []
        for day in days:
            loop.observe(record[day])
            bounds.append(loop.issue(pred[day]))
        check_bounds(f"{days[0]}.nc", np.swapaxes(bounds, 0, 1).squeeze())
    assert facts["coverage"] == loop.coverage == pytest.approx(0.9, abs=0.03)


def test_a_mask_and_a_record_stamped_at_midday(run, record):
    pred, loop = started(record)
    mask = record[0].drop_vars("time") > 0
    mask[::-1].to_netcdf("mask.nc")
    midday = record.assign_coords(time=record.time - np.timedelta64(12, "h"))
    for day in (60, 61, 62):
        facts = morning(run, pred, midday, day, "--mask", "mask.nc", "--lead-offset", "-12h")
        loop.observe(record[: day + 1].where(mask))
        check_bounds(f"{day}.nc", loop.issue(pred[day]))
    assert facts["coverage"] == loop.coverage


def test_the_band_and_the_state_remember_the_lead_offset(run, record):
    pred, loop = started(record)
    early = record.assign_coords(time=record.time - np.timedelta64(1, "D"))
    pred[:55].to_netcdf("past.nc")
    early.to_netcdf("early.nc")
    for day in (60, 61):
        morning(run, pred, early, day, *["--lead-offset", "-1 day"] * (day == 60))
        loop.observe(record[: day + 1])
        check_bounds(f"{day}.nc", loop.issue(pred[day]))
    assert "made with -24h" in morning(run, pred, early, 62, "--lead-offset", "0h", code=1)
    wanted = cpfast.Band.load("band.h5").evaluate(*cpfast.pair(pred[:55], record)).coverage
    files = "past.nc early.nc --valid-time"
    run(f"calibrate {files} --lead-offset -24h --alpha 0.1 --out kept.h5")
    for more in ("", "--lead-offset -1440min"):
        assert run(f"evaluate kept.h5 {files} {more}")["coverage"] == wanted
    assert "made with -24h" in run(f"evaluate kept.h5 {files} --lead-offset 1D", code=1)
    facts = run("online new.h5 past.nc early.nc --band kept.h5 --samples :1 --out new.nc")
    first = cpfast.Band.load("band.h5").evaluate(*cpfast.pair(pred[:1], record))
    assert facts["coverage"] == first.coverage
    assert run("inspect new.h5")["summary"].startswith("OnlineBand(tracking 0.9")


def test_a_record_of_several_files_with_more_levels_and_area(run, record):
    pred, loop = started(record[:, :, 1:].assign_coords(level=500))
    wide = xr.concat([record + 9, record], xr.DataArray([850, 500], dims="level"))
    Path("record").mkdir()
    wide[:, :62].to_netcdf("record/b.nc")
    wide[:, 62:].to_netcdf("record/a.nc")
    pred[60:64].to_netcdf("new.nc")
    run("online state.h5 new.nc record --band band.h5 --out bounds.nc")
    loop.observe(truths := record[:, :, 1:])
    bounds = [(loop.issue(pred[day]), loop.observe(truths))[0] for day in range(60, 64)]
    check_bounds("bounds.nc", np.swapaxes(bounds, 0, 1))


def test_a_late_forecast_gets_no_bounds_and_does_not_count(run, record):
    pred, _ = started(record)
    for day in (61, 63):
        facts = morning(run, pred, record, day)
    assert "learnt from later truths" in morning(run, pred, record, 60, code=1)
    pred[[60, 64]].to_netcdf("both.nc")
    both = run("online state.h5 both.nc record.nc --out both_bounds.nc")
    assert (both["issued"], both["coverage"]) == (1, facts["coverage"])
    assert "1 of the forecasts" in run.stderr


def test_seasonal_grib_learns_from_the_month_that_it_is_for(run, public_data):
    path = public_data / "cfgrib/forecast_monthly_ukmo.grib"
    opened = xr.load_dataset(path, engine="cfgrib", indexpath="").t2m
    months = np.arange("2015-12", "2016-08", dtype="M8[M]").astype("M8[ns]")
    # Only January is far from the forecasts, and the first of them is for January to March.
    record = opened.mean(["number", "time", "step"]).expand_dims(time=months)
    (record + 1e4 * (record.time == months[1])).rename("t2m").to_netcdf("record.nc")
    record.to_netcdf("calm.nc")
    run(f"calibrate {path} calm.nc --valid-time --members number --alpha 0.5 --out band.h5")
    assert "truths are missing" not in run.stderr
    line = f"{path} record.nc --members number --samples 0:1"
    wanted = run(f"evaluate band.h5 {line} --valid-time")["coverage"]
    assert run(f"online state.h5 {line} --band band.h5 --out o.nc")["coverage"] == wanted
    online = OnlineBand.load("state.h5")
    first = opened[:, 0].notnull().any(["number", "latitude", "longitude"]).values.argmax()
    assert online.coverage_by_cell[first].max() == 0 < wanted
