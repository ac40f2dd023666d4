import copy

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast import OnlineBand

DAYS = pd.date_range("2020-02-01", periods=200)
DAY = pd.Timedelta("1D")


def forecasts(values, leads):
    """From [init, lead, x]."""
    coords = {"init": DAYS[: len(values)], "lead": pd.to_timedelta(leads, "D")}
    return xr.DataArray(values, coords | {"x": np.arange(values.shape[2])}, ("init", "lead", "x"))


def record_of(values):
    return xr.DataArray(values, {"time": DAYS[: len(values)], "x": np.arange(values.shape[1])})


def band_like(pred, alpha=0.25, dim="init", **options):
    """Its radii are 1."""
    dated = [key for key in pred.coords if dim in pred[key].dims]
    past = xr.concat([0 * pred.isel({dim: 0}).reset_coords(dated, drop=True)] * 19, "sample")
    return cpfast.calibrate(past, past + 1, alpha, **options)


def walk(days=24, leads=(0, 1, 3), cells=2):
    """Persistence forecasts of a random walk with a little noise, and its record."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(days + max(leads), cells)).cumsum(0)
    pred = values[:days, None] + 0.5 * rng.normal(size=(days, len(leads), cells))
    return forecasts(pred, leads), record_of(values)


def cycle(online, pred, truth_of):
    """The upper bounds, when each day's truths come before its forecast."""
    uppers = []
    for day, forecast in enumerate(pred):
        online.observe(truth_of(day))
        uppers.append(online.issue(forecast)[1].values)
    return np.array(uppers)


EVENT = st.tuples(st.integers(0, 7), st.sampled_from(["issue", "issue", "all", 0, 1]))


@pytest.mark.filterwarnings("ignore:.*no truth has met")
@settings(max_examples=25)
@given(st.lists(EVENT, min_size=8, max_size=20))
def test_any_order_of_forecasts_and_truths_against_a_table(events):
    """Days are skipped, repeated and late, and so are single cells."""
    leads = (0, 1, 3)
    pred, record = walk(8, leads)
    online = OnlineBand(band_like(pred), step=0.5)
    waiting, judged, starts, newest, dates = {}, [], set(), {}, set()

    def radii(until):
        radius = np.ones((3, 2))
        for date, lead, x, missed in judged:
            radius[lead, x] += 0.5 * (missed - 0.25) * (date <= until)
        return radius

    def meet(date, values):
        for key in [(start, i, x) for start, i, x in waiting if start + leads[i] == date]:
            if not np.isnan(truth := values[key[2]]):
                lower, upper = waiting.pop(key)
                judged.append((date, *key[1:], not lower <= truth <= upper))

    learnt = -1
    for day, what in events:
        if what == "issue" and day < learnt:
            with pytest.raises(ValueError, match="would see its future"):
                online.issue(pred[day])
        elif what == "issue":
            if day not in starts:
                learnt = max([learnt, *(date for date, *_ in judged if date <= day)])
            lower, upper = (x.values for x in online.issue(pred[day]))
            if day not in starts:
                np.testing.assert_allclose(upper - pred.values[day], radii(day), atol=1e-12)
            for i, x in np.ndindex(3, 2):
                if day not in starts or (day == max(starts) and (day, i, x) in waiting):
                    waiting[day, i, x] = lower[i, x], upper[i, x]
            if day not in starts and dates:
                meet(max(dates), newest[max(dates)])
            starts.add(day)
        else:
            frame = record[day].where(record.x != (-1 if what == "all" else what))
            online.observe(frame)
            meet(day, newest.__setitem__(day, frame.values) or frame.values)
            dates.add(day)
    np.testing.assert_allclose(online.band.radius, radii(np.inf))
    covered = 1 - np.mean([missed for *_, missed in judged]) if judged else np.nan
    assert (online.coverage, online.time) == (pytest.approx(covered, nan_ok=True), len(dates))


@pytest.mark.parametrize("delays", [None, [1, 2, 3]])
def test_todays_frame_is_not_taken_for_tomorrows(delays):
    """Persistence is exact against the frame that it started from."""
    record = record_of(np.arange(40.0)[:, None] ** 2)
    pred = forecasts(record.values[:, None].repeat(3, 1), [1, 2, 3])
    online, hits = OnlineBand(band_like(pred), delays=delays, step=0.01), []
    for day in range(40):
        upper = online.issue(pred[day])[1].values[:, 0]
        online.observe(record[day])
        hits += [(day + lead) ** 2 <= upper[lead - 1] for lead in (1, 2, 3) if day + lead < 40]
    assert online.coverage == pytest.approx(np.mean(hits))
    assert online.coverage < 0.1


def test_no_way_of_giving_the_truths_lets_a_forecast_see_its_future():
    pred, record = walk(leads=(1, 2, 3))
    truth, band = cpfast.pair(pred, record)[1], band_like(pred)
    wanted = cycle(OnlineBand(band), pred, record.__getitem__)
    back = slice(None, None, -1)
    ways = [
        lambda day: record[: day + 1],
        lambda day: record[back, back].T.chunk(time=5),
        lambda day: truth[max(day - 1, 0), back],
        lambda day: truth.transpose("x", "lead", "init")[:, back],
        lambda day: record[day].rename(time="valid_time").assign_coords(step=0 * DAY),
    ]
    for way in ways:
        np.testing.assert_array_equal(cycle(OnlineBand(band), pred, way), wanted)


def test_dates_give_what_delays_give_wherever_the_leads_lie():
    pred, record = walk(leads=(1, 2, 4))
    plain = cpfast.calibrate(np.zeros((19, 3, 2)), np.ones((19, 3, 2)), 0.25)
    counted, wanted = OnlineBand(plain, delays=[1, 2, 4]), []
    for day in range(len(pred)):
        counted.observe(record.values[day])
        wanted.append(counted.issue(pred.values[day])[1])
    band = band_like(pred.transpose("init", "x", "lead"))
    found = cycle(OnlineBand(band), pred.isel(lead=[2, 0, 1]), record.__getitem__)
    np.testing.assert_allclose(found, np.array(wanted)[:, [2, 0, 1]])
    undated = OnlineBand(band, delays=[1, 2, 4])
    np.testing.assert_allclose(cycle(undated, pred, record.drop_vars("time").__getitem__), wanted)


def in_years(pred, record):
    pred = pred.assign_coords(init=np.arange(len(pred), dtype="f4") + 1950, lead=[1, 2, 3])
    return pred, record.assign_coords(time=np.arange(len(record)) + 1950)


def in_float32_days(pred, record):
    hours = pd.date_range("2020", periods=len(record), freq="241h")
    lead = ("lead", np.float32([1, 2, 3]) * np.float32(241 / 24), {"units": "days"})
    return pred.assign_coords(init=hours[: len(pred)], lead=lead), record.assign_coords(time=hours)


def in_the_middle_of_days(pred, record):
    pred = pred.assign_coords(valid_time=pred.init + pred.lead)
    return pred.assign_coords(lead=pred.lead + DAY / 2), record


def as_weatherbench(pred, record):
    return pred.rename(init="time", lead="prediction_timedelta"), record


def without_starts(pred, record):
    return pred.assign_coords(valid_time=pred.init + pred.lead).drop_vars("init"), record


@pytest.mark.parametrize(
    "labelled",
    [in_years, in_float32_days, in_the_middle_of_days, as_weatherbench, without_starts],
)
def test_every_way_to_write_the_dates(labelled):
    pred, record = walk(10, (1, 2, 3))
    wanted = cycle(OnlineBand(band_like(pred)), pred, record.__getitem__)
    pred, record = labelled(pred, record)
    online = OnlineBand(band_like(pred, dim=pred.dims[0]))
    np.testing.assert_array_equal(cycle(online, pred, lambda _: record), wanted)


def test_one_lead_a_file_of_one_start_and_tables(tmp_path):
    pred, record = walk(10, (2,))
    band = band_like(pred)
    wanted = cycle(OnlineBand(band), pred, record.__getitem__)
    scalar = pred.isel(lead=0)
    found = cycle(OnlineBand(band_like(scalar)), scalar, lambda _: record)
    np.testing.assert_array_equal(found, wanted[:, 0])
    record.to_netcdf(tmp_path / "record.nc")
    with cpfast.open_trajectories(tmp_path / "record.nc") as file:
        found = cycle(OnlineBand(band), [pred[[day]] for day in range(10)], lambda _: file)
    np.testing.assert_array_equal(found[:, 0], wanted)
    table, truths = scalar.to_pandas().shift(2, "D"), record.to_pandas()
    online = OnlineBand(cpfast.calibrate(0 * truths, 0 * truths + 1, 0.25))
    found = cycle(online, [table.iloc[[day]] for day in range(10)], lambda day: truths[: day + 1])
    np.testing.assert_array_equal(found[:, 0], wanted[:, 0])


def test_a_daily_job_may_stop_and_be_run_again(tmp_path):
    """One cell reports two days late, and every third forecast is of another stratum."""
    pred, record = walk(12, cells=3)
    past = xr.concat([0 * pred.isel(init=0, drop=True)] * 20, "sample")
    band = cpfast.calibrate(past, past + 1, 0.25, strata=[0, 1] * 10)
    unbroken, path = OnlineBand(band), tmp_path / "online.h5"
    unbroken.save(path)
    for day in range(12):
        known = record[: day + 1].where((record.x > 0) | (record.time <= DAYS[day] - 2 * DAY))
        unbroken.observe(known)
        wanted = unbroken.issue(pred[day], strata=int(day % 3 == 0))
        for _ in range(2):
            online = OnlineBand.load(path)
            online.observe(known)
            np.testing.assert_array_equal(online.issue(pred[day], strata=int(day % 3 == 0)), wanted)
            online.save(path, overwrite=True)
    assert repr(online) == repr(unbroken)
    counts = [tracker.counts[1] for tracker in online._latest()]
    assert sum(counts).tolist() == [[10, 12, 12], [9, 11, 11], [7, 9, 9]]


def test_the_state_holds_only_what_is_pending_and_a_replay_changes_nothing(tmp_path):
    """Cell 0 is land, cell 1 has stopped reporting, and day 3 never comes."""
    pred, record = walk(50, (1, 2, 3, 4), cells=50)
    record[:, :2] = np.nan
    online = OnlineBand(band_like(pred.astype("f4"), mask=pred.x > 0))
    cycle(online, pred.astype("f4"), lambda day: record[day - (day == 3)])
    before = copy.copy(online)
    for day in range(0, 49, 7):
        online.observe(record[day])
        with pytest.raises(ValueError, match="in time order"):
            online.issue(pred[day])
    assert repr(online) == repr(before)
    online.save(tmp_path / "online.h5")
    with h5py.File(tmp_path / "online.h5") as file:
        values = file["waiting/values"]
        assert (values.shape, values.dtype) == ((3, (1 + 2 + 3 + 4) * 50 + 30 * 4), "f4")


def test_what_cannot_be_matched_is_refused_and_loses_nothing():
    pred, record = walk(leads=(1, 2))
    online = OnlineBand(band_like(pred))
    online.issue(pred[0])
    unitless = pred.assign_coords(lead=[1, 2])
    stamped = pred.isel(lead=0).rename(init="time")
    stamped.time.attrs["standard_name"] = "time"
    refused = [
        (lambda: online.issue(pred[1].drop_vars("init")), "pred has no dates.*delays="),
        (lambda: online.issue(pred.values[1]), "pred has no dates"),
        (lambda: online.issue(pred[:2]), "one forecast"),
        (lambda: online.issue(pred[1].assign_coords(init=pd.NaT.to_numpy())), "missing start"),
        (lambda: online.observe(record.values[1]), "truth has no dates"),
        (lambda: online.observe(pred[1].drop_vars("init")), "truth has no dates"),
        (lambda: online.observe(record.convert_calendar("noleap")), "noleap dates, but"),
        (lambda: OnlineBand(band_like(unitless)).issue(unitless[0]), "have no units"),
        (lambda: OnlineBand(band_like(stamped, dim="time")).issue(stamped[0]), "Rename it"),
    ]
    for call, words in refused:
        with pytest.raises(ValueError, match=words):
            call()
    online.observe(pred[0].copy(data=pred.values[0] + [[0], [5]]))
    assert (online.coverage, online.time) == (0.5, 2)


def test_truths_that_never_meet_a_forecast_are_pointed_out():
    pred, record = walk(leads=(1, 2))
    online = OnlineBand(band_like(pred))
    online.issue(pred[0])
    with pytest.warns(UserWarning, match="no truth has met a forecast"):
        online.observe(record.assign_coords(time=record.time + DAY / 2))


def test_forecasts_that_waited_without_dates_meet_dated_frames():
    pred, record = walk(leads=(1, 2))
    band = band_like(pred)
    mixed, counted = (OnlineBand(band, delays=[1, 2], step=0.5) for _ in range(2))
    for day in range(6):
        mixed.issue(pred[day] if day > 1 else pred.values[day])
        if day == 1:
            with pytest.raises(ValueError, match="one frame at a time"):
                mixed.observe(record)
        for _ in range(2):
            mixed.observe(record[day + 1])
        counted.issue(pred.values[day])
        counted.observe(record.values[day + 1])
    xr.testing.assert_equal(mixed.band.radius, counted.band.radius)


@pytest.mark.slow
def test_persistence_on_the_german_record(public_data):
    record = xr.load_dataset(public_data / "climpred" / "Observations_Germany.nc").t2m[: 3 * 365]
    leads, first = np.array([1, 2, 5, 10]), 365
    pred = record.rename(time="init").expand_dims(lead=pd.to_timedelta(leads, "D"), axis=1)
    past = cpfast.pair(pred[: first - 10], record)
    online, hits = OnlineBand(cpfast.calibrate(*past, 0.1)), []
    truths = np.append(record.values, [np.nan] * 10)
    for day in range(first, len(record)):
        online.observe(record[day])
        lower, upper = (x.values for x in online.issue(pred[day]))
        truth = truths[day + leads]
        hits.append(np.where(np.isnan(truth), np.nan, (lower <= truth) & (truth <= upper)))
    np.testing.assert_allclose(online.coverage_by_cell, np.nanmean(hits, 0))
    assert online.coverage_by_cell.values == pytest.approx(0.9, abs=0.01)


def test_a_forecast_that_still_has_the_date_of_its_input_is_refused():
    record = walk()[1]
    online = OnlineBand(band_like(record, dim="time"))
    online.issue(record[0])
    online.observe(record[1])
    with pytest.raises(ValueError, match="may still carry its input's date"):
        online.issue(record[1])
