"""Forecasts against a record. Each value tells its own time, so a wrong look-up shows."""

import datetime
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import Band, calibrate, open_trajectories
from cpfast.arrays.lazy import LazyArray
from cpfast.data import pair
from cpfast.data.opening import open_record
from cpfast.data.pairing.records import Pairing

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
CELLS = np.array([0, 0.25, 0.5])


def perfect(freq="D", leads=(1, 2), units="days", steps=None, calendar=None, start="2000-01-01"):
    """A forecast and its record. `steps` are the leads in steps of the record."""
    options = {"calendar": calendar, "use_cftime": True} if calendar else {}
    times = xr.date_range(start, periods=80, freq=freq, **options)
    lon, starts = [0, 120, 240], np.arange(10, 70, 5)
    record = xr.DataArray(np.arange(80.0)[:, None] + CELLS, {"time": times, "lon": lon}, name="t")
    lead = ("lead", np.array(leads), {"units": units} if units else {})
    values = record.values[starts[:, None] + np.array(steps or leads)]
    coords = {"init": times[starts], "lead": lead, "lon": lon}
    return xr.DataArray(values, coords, tuple(coords), "t"), record


def streamed(forecast, record, period=None, **options):
    """The truth as the command line reads it from files."""
    with (
        open_trajectories(forecast) as data,
        open_record(record, **options.pop("open", {})) as parts,
    ):
        found = Pairing.of(LazyArray.of("pred", data).labels, parts, **options)
        truth = found.truth(period and found.climatology(*period))
        assert truth.shape == data.shape
        return np.concatenate([truth.read([slice(i, i + 7)]) for i in range(0, len(data), 7)])[
            :, :, 0
        ]


@pytest.mark.parametrize(
    ("freq", "leads", "units", "steps"),
    [
        *(("6h", (0, 6, 12), units, (0, 1, 2)) for units in ("hour", "hours", "hr", "h", "Hours")),
        ("6h", (0.25, 0.5), "d", (1, 2)),
        ("h", np.float32([1 / 24, 7 / 24]), "days", (1, 7)),
        ("30min", (30, 90), "min", (1, 3)),
        ("s", (1000, 3000), "ms", (1, 3)),
        ("D", (0, 1), "W", (0, 7)),
        ("D", (1, 2), "pentads", (5, 10)),
        ("D", np.array([24, 48], "m8[h]"), None, (1, 2)),
        *(("MS", (0, 1, 7), units, None) for units in ("months", "month", "M", "MS")),
        ("ME", (1, 2, 7), "months", None),
        ("MS", (1, 2), "seasons", (3, 6)),
        ("MS", (0.25, 0.5), "years", (3, 6)),
        ("YS", (1, 9), "years", None),
    ],
)
@pytest.mark.parametrize("calendar", [None, "noleap"])
def test_leads_in_any_unit(freq, leads, units, steps, calendar):
    forecast, record = perfect(freq, leads, units, steps, calendar)
    pred, truth = pair(forecast, record[::-1].T)
    assert pred is forecast
    xr.testing.assert_identical(truth, forecast)


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(("freq", "units"), [("D", "days"), ("MS", "months"), ("ME", "months")])
def test_every_calendar_in_memory_and_in_files(tmp_path, calendar, freq, units):
    forecast, record = perfect(freq, (1, 9), units, calendar=calendar)
    xr.testing.assert_equal(pair(forecast, record)[1], forecast)
    paths = tmp_path / "forecast.nc", tmp_path / "record.nc"
    forecast.to_netcdf(paths[0])
    record.to_netcdf(paths[1])
    assert_array_equal(pair(*paths)[1], forecast)
    assert_array_equal(streamed(*paths), forecast)


def test_dates_of_the_standard_calendar_are_alike_in_cftime_and_numpy():
    forecast, _ = perfect(calendar="standard")
    assert_array_equal(pair(forecast, perfect()[1])[1], forecast)


@pytest.mark.parametrize("kind", ["arrays", "datasets", "paths", "folders", "classic"])
def test_either_side_may_be_split(tmp_path, kind):
    forecast, record = perfect()
    west = record.assign_coords(lon=[0, 120, -120]).sortby("lon").rename(lon="longitude")
    sides = [[forecast[i, ::-1, ::-1] if i % 2 else forecast[i] for i in range(12)]]
    sides.append([west[33:], record[32], record[:32].T])
    if kind == "datasets":
        sides = [[each.to_dataset() for each in side] for side in sides]
    elif kind != "arrays":
        folders = [tmp_path / name for name in ("forecast", "record")]
        for folder, side in zip(folders, sides, strict=True):
            folder.mkdir()
            for i, each in enumerate(side):
                each.to_netcdf(folder / f"{i}.nc", engine="scipy" if kind == "classic" else None)
        assert_array_equal(streamed(*folders), forecast)
        sides = (
            [[f / f"{i}.nc" for i in range(len(s))] for f, s in zip(folders, sides, strict=True)]
            if kind == "paths"
            else folders
        )
    for found in pair(*sides):
        xr.testing.assert_equal(found, forecast)


def test_members_scalar_leads_and_stacked_times():
    forecast, record = perfect()
    members = forecast.expand_dims(member=[1, 2], axis=1).T
    xr.testing.assert_equal(pair(members, record)[1], forecast.T)
    for part in (
        forecast[:, 1],
        forecast[3],
        forecast[3, 1],
        forecast.stack(sample=("init", "lead")),
    ):
        xr.testing.assert_equal(pair(part, record)[1], part)
    renamed = forecast.rename(init="time", lead="step")
    xr.testing.assert_equal(pair(renamed, record.rename(time="valid_time"))[1], renamed)


@pytest.mark.parametrize("calendar", [None, "360_day"])
def test_times_that_the_record_lacks_are_missing_truths(tmp_path, calendar):
    forecast, record = perfect(calendar=calendar)
    stamps = (
        "time",
        np.arange(80.0),
        {"units": "days since 2000-01-01", "calendar": calendar or "standard"},
    )
    stamps[1][[0, 11, 12, 16]] = np.nan
    truth = pair(forecast, record.assign_coords(time=stamps)[:67])[1]
    xr.testing.assert_equal(truth, forecast.where(~np.isin(forecast.astype(int), [11, 12, 16, 67])))
    with pytest.warns(UserWarning, match="every truth is missing at lead 2,"):
        assert pair(forecast, record[1::5])[1].isnull().all(("init", "lon")).values.tolist() == [
            0,
            1,
        ]


@pytest.mark.parametrize(
    "offset", ["-12h", datetime.timedelta(hours=-12), np.timedelta64(-720, "m")]
)
def test_an_offset_moves_the_middles_of_days_to_their_starts(offset):
    forecast, record = perfect(leads=(0.5, 1.5), steps=(0, 1))
    with pytest.raises(ValueError, match=r"no init \+ lead is among.*lead_offset='-12h'"):
        pair(forecast, record)
    xr.testing.assert_equal(pair(forecast, record, lead_offset=offset)[1], forecast)


@pytest.mark.parametrize("calendar", [None, "noleap"])
def test_a_climatology_is_taken_off_and_stays_with_the_truth_and_its_band(tmp_path, calendar):
    forecast, record = perfect(calendar=calendar)
    record[0, 0] = np.nan
    mean = np.array([2.5, 2.25, 2.5])
    pred, truth = pair(forecast - mean, record[:, ::-1], climatology=("2000-01-01", "2000-01-05"))
    assert_array_equal(truth, pred)
    calibrate(pred[1:], truth[1:], 0.1).save(tmp_path / "band.h5")
    band = Band.load(tmp_path / "band.h5")
    assert_array_equal(band.radius.climatology, mean)
    again = pair(pred, record, climatology=band.radius.climatology[::-1])[1]
    xr.testing.assert_identical(again, truth)
    with pytest.warns(UserWarning, match="overlaps"):
        other = pair(pred, record, climatology=slice("2000-01", "2000-01"))[1]
    with pytest.raises(ValueError, match="same climatology"):
        band.evaluate(pred, other)
    index = calibrate(pred[..., 0], truth[..., 0], 0.1)
    assert index.radius.climatology == 2.5
    with pytest.raises(ValueError, match="same climatology"):
        index.evaluate(pred[..., 0], other[..., 0])


def test_dask_computes_nothing_until_asked():
    dask = pytest.importorskip("dask")
    forecast, record = perfect()
    forecast, period = forecast.transpose("lon", ...), ("2000-01-01", "2000-01-05")
    parts = [record[40:67, ::-1].T.chunk(time=9), record[:40].astype("f4")]
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        found = pair([forecast[:, :5].chunk(), forecast[:, 5:].chunk()], parts, climatology=period)
    assert all(each.chunks for each in found)
    xr.testing.assert_identical(
        found[1].compute(), pair(forecast, record[:67], climatology=period)[1]
    )
    assert found[1].isnull().sum() == 3


def test_a_dask_record_of_one_number_for_each_time_stays_lazy_too():
    forecast, record = (array[..., 0] for array in perfect())
    truth = pair(forecast - 2, record.chunk(time=9), climatology=("2000-01-01", "2000-01-05"))[1]
    assert (truth.chunks is not None, truth.climatology) == (True, 2)
    assert_array_equal(truth, forecast - 2)


@pytest.mark.parametrize("offset", [-12, -12.0, np.int64(-12), "-12", " 12 ", "1.5", "1,5h", "1e3"])
def test_an_offset_needs_a_unit(offset):
    with pytest.raises(ValueError, match="duration with a unit"):
        pair(*perfect(), lead_offset=offset)


@pytest.mark.parametrize("calendar", [None, "noleap"])
def test_a_climatology_takes_only_dates_that_have_one_reading(calendar):
    forecast, record = perfect(calendar=calendar)
    for first in ("02.01.2000", "2/1/2000", "02-01-2000", "02-01-00", "020100", "02012000"):
        with pytest.raises(ValueError, match=r"ambiguous.*year first"):
            pair(forecast, record, climatology=(first, "2000-01-04"))
    others = [] if calendar else ["2 January 2000", "Jan 2, 2000", "2000/01/02"]
    for first in ("2000-01-02", "20000102", "2000-01-02T00:00", *others):
        truth = pair(forecast, record, climatology=(first, "2000-01-04"), lead_offset=0)[1]
        assert_array_equal(truth.climatology, 2 + CELLS)


def test_dates_match_however_they_are_stored():
    forecast, record = perfect()

    def stored(array, dim):
        days = array[dim].values.astype("M8[D]")
        counts = (days - np.datetime64("2000-01-01")).astype(int)
        for values, attrs in (
            (days, {}),
            (days.astype("M8[ns]"), {}),
            (days.astype(object), {}),
            (counts, {"units": "days since 2000-01-01"}),
            (counts * 86400 * 10**9, {"units": "nanoseconds since 2000-01-01"}),
        ):
            yield array.assign_coords({dim: (dim, values, attrs)})

    for pred, observed in itertools.product(stored(forecast, "init"), stored(record, "time")):
        assert_array_equal(pair(pred, observed)[1], forecast)
        assert_array_equal(pair(pred, [record[:40], observed[40:]])[1], forecast)


@pytest.mark.parametrize("kind", ["datasets", "dask", "dicts", "files"])
def test_several_fields_each_take_their_own_record_and_climatology(tmp_path, kind):
    forecast, record = perfect()
    means = {"t": 2 + CELLS, "z": 10 * (2 + CELLS)}
    forecasts = xr.Dataset({"t": forecast - means["t"] + 1, "z": 10 * forecast - means["z"] + 3})
    records = xr.Dataset({"unused": -record, "z": 10 * record[:, ::-1], "t": record})
    if kind == "dask":
        records = records.chunk(time=30)
    elif kind == "dicts":
        forecasts, records = dict(forecasts), dict(records)
    elif kind == "files":
        forecasts.to_netcdf(tmp_path / "forecasts.nc")
        for key in records:
            records[key].to_netcdf(tmp_path / f"{key}.nc")
        forecasts, records = tmp_path / "forecasts.nc", [tmp_path / f"{key}.nc" for key in records]
    pred, truth = pair(forecasts, records, climatology=("2000-01-01", "2000-01-05"))
    assert type(pred) is type(truth) is (dict if kind == "dicts" else xr.Dataset)
    calibrate(pred, truth, 0.1).save(tmp_path / "bands.h5")
    bands = Band.load(tmp_path / "bands.h5")
    again = pair(forecasts, records, climatology=bands.climatology)
    for key, radius in {"t": 1, "z": 3}.items():
        assert (bands[key].radius == radius).all()
        assert_array_equal(bands[key].climatology, means[key])
        assert_array_equal(bands.interval(pred)[0][key], truth[key])
        assert bands.contains(*again)[key].all()
        assert bands.evaluate(*again)[key].coverage == 1
    assert {*bands.to_dataset(pred)} == {"t_lower", "t_upper", "z_lower", "z_upper"}
    with pytest.raises(ValueError, match="less their climatology"):
        bands.evaluate(*pair(forecasts, records))
    with pytest.raises(ValueError, match="same climatology"):
        bands.evaluate(*pair(forecasts, records, climatology=("2000-01-01", "2000-01-02")))
    with pytest.raises(ValueError, match="field 'z': record holds 't'"):
        pair(forecasts, record)
    with pytest.raises(ValueError, match="climatology has 't', but not 'z'"):
        pair(forecasts, records, climatology={"t": bands["t"].climatology})


@pytest.mark.parametrize(
    ("key", "ours", "theirs"),
    [("units", "K", "degC"), ("standard_name", "air_temperature", "geopotential")],
)
def test_the_truth_says_what_the_record_holds(key, ours, theirs):
    forecast, record = (array.assign_attrs({key: ours}) for array in perfect())
    other = record.assign_attrs({key: theirs})
    assert not calibrate(*pair(forecast, record), 0.1).radius.any()
    for given in (other, [record[:9].drop_attrs(), other[9:]]):
        paired = pair(forecast, given)
        with pytest.raises(ValueError, match=f"truth has the {key} '{theirs}'"):
            calibrate(*paired, 0.1)
    with pytest.raises(ValueError, match=f"part 2 of record has the {key} '{theirs}'"):
        pair(forecast, [record[:9], other[9:]])
    with pytest.raises(ValueError, match=f"part 2 of forecast has the {key} '{theirs}'"):
        pair([forecast[:5], forecast[5:].assign_attrs({key: theirs})], record)


def test_a_record_less_its_climatology_is_an_anomaly_in_its_own_units():
    forecast, record = perfect()
    forecast.attrs = {"standard_name": "air_temperature_anomaly"}
    record.attrs = {"standard_name": "air_temperature", "units": "degC"}
    paired = pair(forecast, record, climatology=("2000-01-01", "2000-01-05"))
    assert paired[1].attrs == {"standard_name": "air_temperature_anomaly", "units": "degC"}
    with pytest.raises(ValueError, match="standard_name 'air_temperature'"):
        calibrate(*pair(forecast, record), 0.1)
    with pytest.raises(ValueError, match="climatology has the units 'K'"):
        pair(forecast, record, climatology=record[0].assign_attrs(units="K"))


def test_another_level_is_refused_but_the_lead_of_an_analysis_is_not():
    forecast, record = (array.assign_coords(level=500) for array in perfect())
    low = record.assign_coords(level=850)
    for arguments, options in (
        ((forecast, low), {}),
        ((forecast, low.rename(level="plev")), {}),
        ((forecast, [record[:9], low[9:]]), {}),
        (([forecast[:5], forecast[5:].assign_coords(level=850)], record), {}),
        ((forecast, record), {"climatology": low[0]}),
    ):
        with pytest.raises(ValueError, match=r"differs: .* has \[850\] where .* has \[500\]"):
            pair(*arguments, **options)
    analysis = record.assign_coords(step=np.timedelta64(0, "ns"))
    assert not calibrate(*pair(forecast[:, 1], analysis), 0.1).radius.any()


def test_what_cannot_be_paired_is_refused_by_its_cause():
    forecast, record = perfect()
    refusals = {
        "have no units": lambda: pair(perfect(units=None)[0], record),
        "'km', which are not of time": lambda: pair(perfect(units="km")[0], record),
        "months differ in length": lambda: pair(perfect("D", (0.5,), "months", (1,))[0], record),
        "holds dates, but .* 360_day": lambda: pair(forecast, perfect(calendar="360_day")[1]),
        "holds dates, but .* numbers": lambda: pair(forecast, record.assign_coords(time=range(80))),
        "2000-01-05 twice": lambda: pair(forecast, [record[:5], record[4:]]),
        "labels of 'lon' differ": lambda: pair(forecast, record.assign_coords(lon=[1, 2, 3])),
        "same ones": lambda: pair(forecast, record[:, 0]),
        "hold its leads": lambda: pair(forecast.drop_vars("lead"), record),
        "hold its start times": lambda: pair(forecast.drop_vars("init"), record),
        "one record": lambda: pair(forecast, record.drop_vars("time")),
        "holds 'a', 'b'": lambda: pair(forecast, xr.Dataset({"a": record, "b": record})),
        "record is a ndarray": lambda: pair(forecast, record.values),
        "lead_offset is 'soon'": lambda: pair(forecast, record, lead_offset="soon"),
        "no time of climatology": lambda: pair(forecast, record, climatology=(1990, 1991)),
        "not times like": lambda: pair(forecast, record, climatology=("then", "now")),
        "first and last": lambda: pair(forecast, record, climatology=True),
    }
    for message, refused in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            refused()


def test_the_rmm1_hindcast(public_data, tmp_path):
    hindcast = public_data / "climpred" / "GMAO-GEOS-V2p1.RMM1.nc"
    observed = public_data / "climpred" / "RMM1.observed.interannual.1974-06.2017-07.nc"
    with pytest.raises(ValueError, match="lead_offset='-12h'"):
        pair(hindcast, observed)
    pred, truth = pair(hindcast, observed, lead_offset="-12h")
    record = xr.load_dataset(observed).rmm1
    by_day = dict(zip(record.time.values.astype("M8[D]").tolist(), record.values, strict=True))
    expected = [
        [by_day.get(start + datetime.timedelta(days), np.nan) for days in range(45)]
        for start in xr.load_dataset(hindcast).S.values.astype("M8[D]").tolist()
    ]
    assert_array_equal(truth, expected)
    mean = pred.mean("M")
    assert np.corrcoef(mean[:, 0], truth[:, 0])[0, 1] > 0.9
    undated = calibrate(mean.drop_vars("S"), truth.drop_vars("S"), 0.1, sample_dim="S")
    assert_array_equal(undated.radius, calibrate(mean.values, expected, 0.1).radius)
    mean.to_netcdf(tmp_path / "mean.nc")
    found = streamed(tmp_path / "mean.nc", observed, lead_offset="-12h", open={"variables": "rmm1"})
    assert_array_equal(found, expected)


def test_the_decadal_sea_temperatures(public_data):
    paths = [public_data / f"climpred/{n}.SST.eastern_pacific.nc" for n in ("CESM-DP-LE", "FOSI")]
    _, truth = pair(*paths, climatology=(1948, 1954))
    record = xr.load_dataset(paths[1]).SST.values.astype(float)
    record = np.concatenate([record - record[:7].mean(0), np.full((12, 37, 26), np.nan)])
    assert_allclose(truth, record[np.arange(6, 70)[:, None] + np.arange(1, 11)], atol=1e-6)
    assert_array_equal(streamed(*paths, ("1948", "1954")), truth)
