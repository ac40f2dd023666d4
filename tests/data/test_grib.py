"""GRIB files, against what ecCodes itself reads from their messages."""

import shutil
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import calibrate, open_trajectories, pair
from cpfast.data.opening import describe

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
eccodes, _ = pytest.importorskip("eccodes"), pytest.importorskip("cfgrib")

START, HOUR = pd.Timestamp("2020-01-01"), pd.Timedelta(hours=1)


def messages(path, *keys):
    with path.open("rb") as file:
        while (message := eccodes.codes_grib_new_from_file(file)) is not None:
            yield (
                [eccodes.codes_get(message, key) for key in keys],
                eccodes.codes_get_values(message),
            )
            eccodes.codes_release(message)


def write(path, fields):
    """Each field is its start, its value everywhere, and its other keys."""
    with path.open("wb") as file:
        for start, value, keys in fields:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            dates = {"dataDate": int(f"{start:%Y%m%d}"), "dataTime": 100 * start.hour}
            for key, setting in (dates | keys).items():
                eccodes.codes_set(message, key, setting)
            count = eccodes.codes_get(message, "numberOfPoints")
            eccodes.codes_set_values(message, np.full(count, float(value)))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return path


def record_like(path, times):
    with open_trajectories(path, variables=next(iter(describe(path)["default_variables"]))) as data:
        sizes = dict(zip(data.axes[3:], data.shape[3:], strict=True))
    return xr.DataArray(np.arange(float(len(times))), {"time": times}).expand_dims(sizes)


def test_era5_is_read_and_nothing_is_left_beside_it(public_data, tmp_path):
    path = tmp_path / "era5.grib"
    shutil.copy(public_data / "cfgrib/era5-levels-members.grib", path)
    with open_trajectories(tmp_path) as data:
        assert data.axes[3:] == ("number", "isobaricInhPa", "latitude", "longitude")
        values, channels = data[:, 0].numpy(), data.channels
    keys = ("dataDate", "dataTime", "shortName", "number", "level")
    for (date, time, name, member, level), field in messages(path, *keys):
        frame = 2 * (date - 20170101) + time // 1200
        found = values[frame, channels.index(name), member, [850, 500].index(level)]
        assert_array_equal(found.ravel(), field.astype("f4"))
    assert [*tmp_path.iterdir()] == [path]
    for size in (30, 100_000):
        (cut := tmp_path / f"{size}.grib").write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            open_trajectories(cut)


def test_seasonal_means_pair_with_the_month_that_they_are_for(public_data):
    path = public_data / "cfgrib/forecast_monthly_ukmo.grib"
    opened = xr.open_dataset(path, engine="cfgrib", indexpath="").t2m
    months = pd.date_range("2015-12-01", periods=8, freq="MS")
    record = xr.DataArray(100 * months.year + months.month, {"time": months})
    record = record.expand_dims(latitude=opened.latitude, longitude=opened.longitude)
    for forecast in (path, opened):
        truth = pair(forecast, record)[1]
        for (date, step, month), _ in messages(path, "dataDate", "endStep", "verifyingMonth"):
            assert (truth.sel(time=str(date), step=step * HOUR) == month).all()


@pytest.mark.slow
def test_a_folder_of_runs_with_fields_at_two_heights(tmp_path):
    for run in range(20):
        fields = [
            (START + 6 * run * HOUR, scale * (run + step / 6), {"shortName": name, "step": step})
            for name, scale in (("2t", 1), ("10u", 2))
            for step in (6, 12)
        ]
        write(tmp_path / f"{run}.grib2", fields)
    with open_trajectories(tmp_path, variables="t2m,u10") as data:
        expected = (np.arange(20)[:, None] + [1, 2])[..., None] * [1, 2]
        assert_array_equal(data[:, :, :, 0, 0], expected)
    (tmp_path / "record").mkdir()
    # These truths are short forecasts, and so are valid after their own `time`.
    record = write(
        tmp_path / "record/all.grib2",
        [
            (START + 6 * (frame - 1) * HOUR, scale * frame + 1, {"shortName": name, "step": 6})
            for name, scale in (("2t", 1), ("10u", 2))
            for frame in range(23)
        ],
    )
    bands = calibrate(*pair(tmp_path, record), 0.1)
    for key in ("t2m", "u10"):
        assert_allclose(bands[key].radius, 1)


@pytest.mark.parametrize("from_start", [False, True])
def test_rain_keeps_the_periods_of_its_sums(tmp_path, from_start):
    keys = {"productDefinitionTemplateNumber": 8, "shortName": "tp", "stepType": "accum"}
    fields = [
        (START, end / 6, keys | {"stepRange": f"{0 if from_start else end - 6}-{end}"})
        for end in (6, 12, 18)
    ]
    path = write(tmp_path / "rain.grib2", fields)
    record = record_like(path, pd.date_range(START, periods=5, freq="6h"))
    if from_start:
        with pytest.raises(ValueError, match="period of 12 h"):
            pair(path, record)
    else:
        assert_array_equal(*pair(path, record))


def test_without_cfgrib_the_error_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "a.grib2", [(START, 1, {})])
    monkeypatch.setitem(sys.modules, "cfgrib", None)
    with pytest.raises(ImportError, match=r"cpfast\[grib\]"):
        open_trajectories(path)
