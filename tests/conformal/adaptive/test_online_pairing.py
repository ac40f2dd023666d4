"""An online band takes the truths that `pair` takes, and keeps its channels apart."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cpfast
from cpfast import OnlineBand

MONTHS, DAY = pd.date_range("2000", periods=13, freq="MS"), pd.Timedelta("1D")
VALUES = 10 * np.arange(12.0)[:, None]


def record_at(times):
    return xr.DataArray(VALUES, {"time": times, "x": [0]})


def forecasts(starts, lead):
    """They are exact for the frames one and two after the start's."""
    values = np.stack([VALUES[1:9], VALUES[2:10]], 1)
    return xr.DataArray(values, {"init": starts[:8], "lead": lead, "x": [0]}, ("init", "lead", "x"))


def online_for(pred, record, **options):
    truth = cpfast.pair(pred, record, **options)[1]
    np.testing.assert_array_equal(truth, pred)
    return OnlineBand(cpfast.calibrate(pred + 1, truth, 0.25), step=0.4)


def in_months(stamps):
    return forecasts(MONTHS, ("lead", [1, 2], {"units": "months"})), record_at(stamps)


def with_bounds():
    """The record stamps each month's mean with its end."""
    pred, record = in_months(MONTHS[1:])
    return pred, record.assign_coords(time_start=("time", MONTHS[:12]), time_end=record.time)


def daily_sums():
    """The leads stamp each day's end, and the record its start."""
    days = pd.date_range("2000", periods=12)
    pred = forecasts(days, pd.to_timedelta([2, 3], "D"))
    pred = pred.assign_coords(lead_start=pred.lead - DAY, lead_end=pred.lead)
    record = record_at(days)
    return pred, record.assign_coords(time_start=record.time, time_end=record.time + DAY)


def in_a_zone():
    pred, record = in_months(MONTHS[:12].tz_localize("Asia/Tokyo") + 14 * DAY)
    return pred.assign_coords(init=MONTHS[:8].tz_localize("Asia/Tokyo")), record


def in_a_models_calendar():
    months = xr.date_range("2000", periods=12, freq="MS", calendar="noleap")
    return forecasts(months, ("lead", [1, 2], {"units": "months"})), record_at(months)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: in_months(MONTHS[:12]),
        lambda: in_months(MONTHS[:12] + 14 * DAY),
        lambda: in_months(MONTHS[1:] - DAY),
        *(with_bounds, daily_sums, in_a_zone, in_a_models_calendar),
    ],
)
def test_each_forecast_meets_its_period_and_learns_only_once_that_has_ended(make, whole, tmp_path):
    pred, record = make()
    online, radii = online_for(pred, record), []
    for i in range(8):
        radii.append(float(online.issue(pred[[i]])[1][0, 0, 0] - pred[i, 0, 0]))
        if i == 3:
            online.save(tmp_path / "state.h5")
            online = OnlineBand.load(tmp_path / "state.h5")
        online.observe(record if whole else record[[i]])
    assert online.coverage == 1
    assert radii == pytest.approx(1 - 0.1 * np.arange(-1, 7).clip(0))


def test_a_band_keeps_the_offset_of_its_truths():
    days = pd.date_range("2000", periods=12)
    pred, record = forecasts(days, pd.to_timedelta([2, 3], "D")), record_at(days)
    online = online_for(pred, record, lead_offset="-1D")
    with pytest.raises(ValueError, match=r"lead_offset '0h', but .* '-24h'"):
        online.band.evaluate(*cpfast.pair(pred, record, lead_offset="0h"))
    online.issue(pred[0])
    online.observe(record)
    assert online.coverage == 1


def test_a_dry_cell_takes_nothing_from_other_channels_and_gives_them_nothing():
    errors = np.random.default_rng(0).normal(size=(60, 3))
    errors[:, 1], errors[:30, 2] = 0, 0

    def radii(truths):
        online = OnlineBand(cpfast.calibrate(0 * truths[:20], truths[:20], 0.25))
        for truth in truths[20:]:
            online.issue(0 * truth)
            online.observe(truth)
        return online.band.radius

    units = np.array([2.0**12, 1, 2.0**-10])
    np.testing.assert_allclose(radii(errors * units), radii(errors) * units)
    np.testing.assert_allclose(radii(errors)[::2], radii(errors[:, ::2]))
    assert radii(errors)[1] == 0 < radii(errors)[2]
