"""`pair` on records as archives hold them. Each value tells its own time, so a slip shows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import Band, Members, calibrate, open_trajectories, pair
from cpfast.arrays.lazy import LazyArray
from cpfast.data.opening import open_record
from cpfast.data.pairing.records import Pairing

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HOUR = np.timedelta64(3600, "s")


def every_way(folder, forecast, record, **options):
    """The truth from the arrays, from their files, and as the command line reads those."""
    paths = folder / "forecast.nc", folder / "record.nc"
    for array, path in zip((forecast, record), paths, strict=True):
        array.to_netcdf(path)

    def streamed():
        with open_trajectories(paths[0]) as data, open_record(paths[1]) as parts:
            labels = LazyArray.of("pred", data).labels
            return Pairing.of(labels, parts, by_position=True, **options).truth().read().squeeze()

    return (
        lambda: pair(forecast, record, **options)[1],
        lambda: pair(*paths, **options)[1],
        streamed,
    )


def with_bounds(array, dim, starts, ends):
    dataset = array.to_dataset().assign({f"{dim}_bnds": ((dim, "nv"), np.stack([starts, ends], 1))})
    dataset[dim].attrs["bounds"] = f"{dim}_bnds"
    if dim == "time":
        dataset[dim].encoding = {"units": "hours since 2000-01-01", "dtype": "f8"}
    return dataset


def monthly(calendar=None, **options):
    options |= {"calendar": calendar, "use_cftime": True} if calendar else {}
    firsts = xr.date_range("2000-01-01", periods=41, freq="MS", **options)
    coords = {"init": firsts[:30], "lead": ("lead", [0, 1, 5], {"units": "months"})}
    forecast = xr.DataArray(np.arange(30.0)[:, None] + [0, 1, 5], coords, name="t")
    return forecast, firsts[:-1], firsts[1:]


def record_at(times):
    return xr.DataArray(np.arange(float(len(times))), {"time": times}, name="t")


@pytest.mark.parametrize("calendar", [None, "noleap", "360_day"])
@pytest.mark.parametrize("stamp", ["middle", "15th", "last day", "end, with bounds"])
def test_monthly_means_pair_with_the_same_month(tmp_path, calendar, stamp):
    forecast, starts, ends = monthly(calendar)
    day = pd.Timedelta(days=1)
    record = {
        "middle": record_at([a + (b - a) / 2 for a, b in zip(starts, ends, strict=True)]),
        "15th": record_at(starts + 14 * day),
        "last day": record_at(ends - day),
        "end, with bounds": with_bounds(record_at(ends), "time", starts, ends),
    }[stamp]
    for truth in every_way(tmp_path, forecast, record.isel(time=slice(None, None, -1))):
        assert_array_equal(truth(), forecast)
    gappy = pair(forecast, record.drop_isel(time=[0, 7]).isel(time=slice(0, 30)))[1]
    assert_array_equal(gappy, forecast.where(~forecast.isin([0, 7]) & (forecast < 32)))


def test_no_offset_is_advised_for_months_and_a_year_is_no_month():
    forecast, starts, ends = monthly()
    in_days = forecast[:, :1].assign_coords(lead=[0 * HOUR])
    with pytest.raises(ValueError, match="leads in those units") as error:
        pair(in_days, record_at(starts + 15 * 24 * HOUR))
    assert "lead_offset" not in str(error.value)
    years = record_at(starts[6::12] + 24 * HOUR)
    years = with_bounds(years, "time", starts[:36:12], ends[11::12])
    with pytest.raises(ValueError, match="no init"):
        pair(forecast, years)
    yearly = forecast[:13:12, :2].assign_coords(lead=("lead", [0, 1], {"units": "years"}))
    assert pair(yearly, years)[1].values.tolist() == [[0, 1], [1, 2]]


ZONES = [None, "UTC", "Europe/Berlin", "America/New_York"]


@pytest.mark.parametrize("ours", ZONES)
@pytest.mark.parametrize("theirs", ZONES)
def test_times_with_a_zone_pair_by_the_instant(ours, theirs):
    hours = pd.date_range("2020-03-25", periods=200, freq="h", tz="UTC")  # Clocks change.
    coords = {"init": hours[:150:6].tz_convert(ours), "lead": np.array([1, 24]) * HOUR}
    forecast = xr.DataArray(np.arange(0.0, 150, 6)[:, None] + [1, 24], coords)
    pred, truth = pair(forecast, record_at(hours.tz_convert(theirs)))
    assert_array_equal(truth, forecast)
    assert not calibrate(pred, truth, 0.1).radius.any()


@pytest.mark.parametrize("zone", ZONES[1:])
def test_months_and_periods_go_by_the_clock_of_their_zone(zone):
    forecast, starts, _ = monthly(tz=zone)
    naive = monthly()[1]
    for times in (starts, naive, naive + 14 * 24 * HOUR):
        assert_array_equal(pair(forecast, record_at(times))[1], forecast)
    elsewhere = record_at(naive.tz_localize("UTC").tz_convert(zone))
    assert_array_equal(pair(monthly()[0], elsewhere)[1], forecast)
    truth = pair(forecast[3:], record_at(starts), climatology=("2000-01", "2000-03"))[1]
    assert truth.climatology == 1


def rain(begins, ends=(6, 12, 18), units=False):
    times = np.datetime64("2020-01-01", "s") + 6 * HOUR * np.arange(40)
    lead = ("lead", [*ends], {"units": "hours"}) if units else np.array(ends) * HOUR
    values = np.arange(30.0)[:, None] + np.array(ends) / 6
    forecast = xr.DataArray(values, {"init": times[:30], "lead": lead}, name="t")
    scale = 1 if units else HOUR
    return with_bounds(forecast, "lead", np.array(begins) * scale, np.array(ends) * scale), times


@pytest.mark.parametrize("units", [False, True])
@pytest.mark.parametrize("bounded", [False, True])
def test_sums_must_be_over_the_same_periods(tmp_path, units, bounded):
    steps, times = rain([0, 6, 12], units=units)
    record = record_at(times)
    record = with_bounds(record, "time", times - 6 * HOUR, times) if bounded else record
    for truth in every_way(tmp_path, steps, record):
        assert_array_equal(truth(), steps.t)
    for truth in every_way(tmp_path, rain([0, 0, 0], units=units)[0], record):
        with pytest.raises(ValueError, match=r"period of 12 h, .* 6 h\. The periods must agree"):
            truth()


def test_bounds_say_more_than_stamps():
    steps, times = rain([0, 6, 12])
    for shift in (-6, -3):
        record = with_bounds(record_at(times + shift * HOUR), "time", times - 6 * HOUR, times)
        for offset in (None, f"{shift}h"):
            assert_array_equal(pair(steps, record, lead_offset=offset)[1], steps.t)
    centred = with_bounds(record_at(times), "time", times - 3 * HOUR, times + 3 * HOUR)
    with pytest.raises(ValueError, match="one of 6 h that ends 3 h away"):
        pair(steps, centred)
    hourly = with_bounds(record_at(times), "time", times - HOUR, times)
    for offset in (None, "6h"):
        with pytest.raises(ValueError, match="one of 1 h"):
            pair(steps, hourly, lead_offset=offset)
    with pytest.warns(UserWarning, match="every truth is missing at lead 0"):
        truth = pair(rain([0, 0], (0, 6))[0], record_at(times))[1]
    assert truth.isnull().all("init").values.tolist() == [True, False]


def globe():
    days = pd.date_range("2019-12-20", periods=200, freq="12h")
    coords = {
        "time": days,
        "level": [500, 700, 850],
        "lat": [60, 50, 40],
        "lon": [0, 120, 240, 350],
    }
    values = np.random.default_rng(0).normal(size=(200, 3, 3, 4))
    record = xr.DataArray(values, coords, name="t", attrs={"units": "K"})
    init, lead = xr.DataArray(days[:160:4], dims="init"), np.array([12, 48]) * HOUR
    valid = init.assign_coords(init=init) + xr.DataArray(lead, {"lead": lead})
    return record, valid, record.sel(time=valid).drop_vars("time")


@pytest.mark.parametrize("level", [[850, 500], [700], 700])
def test_a_record_may_have_more_levels_and_area(tmp_path, level):
    record, _, whole = globe()
    forecast = whole.sel(level=level, lat=[40, 50], lon=[350, 0]).assign_coords(lon=[-10, 0])
    forecast = forecast.rename(lat="latitude")
    for truth in every_way(tmp_path, forecast, record):
        assert_array_equal(np.squeeze(truth()), forecast.squeeze())
    lazy = pair(forecast, record.chunk(time=50), climatology=record[-1].drop_vars("time"))[1]
    assert lazy.chunks
    assert_allclose(lazy + lazy.climatology, forecast)
    for wrong in (
        forecast.assign_coords(level=forecast.level + 1),
        forecast.assign_coords(lon=[1, 0]),
    ):
        with pytest.raises(ValueError, match=r"level|lon"):
            pair(wrong, record)


@pytest.mark.parametrize("cycle", [["month"], ["season"], ["dayofyear"], ["dayofyear", "hour"]])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_seasonal_climatology_is_taken_off_at_each_valid_time(tmp_path, cycle, chunked):
    record, valid, whole = globe()
    labels = {dim: np.unique(getattr(record.time.dt, dim))[::-1] for dim in cycle}
    mean = record[0].drop_vars("time").expand_dims(labels)
    mean = mean.copy(data=np.random.default_rng(1).normal(size=mean.shape))
    expected = whole - mean.sel({dim: getattr(valid.dt, dim) for dim in cycle})
    forecast = expected.drop_vars(cycle).isel(lat=[2, 0]) + 1
    record = record.chunk(time=70) if chunked else record
    pred, truth = pair(forecast, record[:158], climatology=mean.T)
    assert bool(truth.chunks) == chunked
    assert_allclose(truth, (forecast - 1).where(valid < record.time[158].values))
    calibrate(pred[:30], truth[:30], 0.1).save(tmp_path / "band.h5")
    band = Band.load(tmp_path / "band.h5")
    assert_allclose(band.radius, 1)
    assert band.evaluate(*pair(forecast - 0.5, record, climatology=mean)).coverage == 1
    wider = 2 * mean - mean.mean(cycle)
    with pytest.raises(ValueError, match="same climatology"):
        band.evaluate(*pair(forecast, record, climatology=wider))
    with pytest.raises(ValueError, match="climatology is seasonal"):
        pair(forecast, record, climatology=band.climatology)
    with pytest.raises(ValueError, match=f"climatology has no {cycle[0]}"):
        pair(
            forecast,
            record,
            climatology=mean.drop_sel({cycle[0]: getattr(valid[9, 0].dt, cycle[0]).item()}),
        )


def test_a_band_says_if_its_climatology_holds_its_own_truths(tmp_path):
    record, _, forecast = globe()
    apart = calibrate(*pair(forecast, record, climatology=("2020-03-20", "2020-03")), 0.1)
    assert "climatology" not in repr(apart)
    with pytest.warns(UserWarning, match="overlaps"):
        paired = pair(forecast, record, climatology=("2020-01", "2020-03"))
    calibrate(*paired, 0.1).save(tmp_path / "band.h5")
    words = Band.load(tmp_path / "band.h5").to_dataset(forecast).attrs["guarantee"]
    assert "only approximately, since the climatology" in words


def test_datasets_of_members_with_seasons_and_heights_of_their_own():
    record, valid, whole = globe()
    records = xr.Dataset({"t": record, "z": 10 * record, "unused": -record})
    mean = records.groupby("time.month").mean()
    exact = xr.Dataset({"t": whole, "z": 10 * whole}) - mean.sel(month=valid.dt.month)
    exact = exact.drop_vars("month").sel(level=[500, 850])
    members = exact + xr.DataArray([0.0, 1, 2], dims="member")
    pred, truth = pair(members, records, climatology=mean)
    bands = calibrate(Members(pred, "member"), truth, 0.1)
    lower = bands.interval(Members(pred, "member"))[0]
    for key in ("t", "z"):
        assert_allclose(lower[key], exact[key], atol=1e-9)


def test_files_of_one_start_each_may_state_their_valid_times():
    record, valid, whole = globe()
    pred, truth = pair([*whole.assign_coords(valid_time=valid)[:3]], record)
    assert_array_equal(truth, whole[:3])
    assert_array_equal(pred.valid_time, valid[:3])
