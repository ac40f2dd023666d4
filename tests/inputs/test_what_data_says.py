"""Units, variables, scalar coordinates, dates and indexes count as labels, on every way in."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast.cli import main

RNG = np.random.default_rng(0)
HOUR, DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")
COORDS = {
    "init": np.datetime64("2020-01-01", "ns") + np.arange(40) * 10 * DAY,
    "lead": np.array([6, 12]) * HOUR.astype("m8[ns]"),
    "lat": [-30.0, 0.0, 30.0],
}
PRED = xr.DataArray(RNG.normal(size=(40, 2, 3)) + np.array([0, 20, 40]), COORDS, [*COORDS], "t2m")
TRUTH = (PRED + RNG.normal(size=PRED.shape) * [1, 2, 3]).rename("observed")
RADIUS = np.sort(abs(PRED - TRUTH).values, 0)[36]


def in_units(array, units):
    return array.assign_attrs(units=units)


def command(*arguments):
    """DataArrays are saved as files first."""
    for i, argument in enumerate(arguments := [*arguments]):
        if isinstance(argument, xr.DataArray):
            argument.to_netcdf(path := f"{i}.nc")
            arguments[i] = path
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    if result.exit_code:
        raise ValueError(result.stderr)


def on_command_line(pred, truth, *options):
    command("calibrate", pred, truth, "--alpha", "0.1", "--out", "b.h5", "--overwrite", *options)
    return cpfast.Band.load("b.h5")


def streamed(pred, truth):
    return cpfast.Calibrator(0.1, max_samples=40).update(pred, truth).band()


WITH_TRUTH = [
    lambda pred, truth: cpfast.calibrate(pred, truth, 0.1),
    lambda pred, truth: cpfast.calibrate(pred, truth, 0.1, max_memory="1MB"),
    lambda pred, truth: cpfast.calibrate_shifted(pred, truth, 0.1, ratio=np.ones(40)).at(1),
    streamed,
    on_command_line,
]
OTHERS = [
    cpfast.scores,
    lambda pred, truth: cpfast.gaussian_metrics(pred, 1.0, truth),
    lambda pred, truth: cpfast.ensemble_metrics(
        cpfast.Members(pred.expand_dims(member=2), "member"), truth
    ),
]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", WITH_TRUTH[:4])
@pytest.mark.parametrize("opened", [(True, True), (False, True), (True, False)])
def test_files_and_data_arrays_mix_in_any_order(way, opened):
    arrays = [PRED, TRUTH[:, :, ::-1]]
    for i in np.flatnonzero(opened):
        arrays[i].to_netcdf(f"{i}.nc")
        arrays[i] = cpfast.open_trajectories(f"{i}.nc")
    assert_array_equal(np.squeeze(way(*arrays).radius), RADIUS)


@pytest.mark.parametrize("way", [*WITH_TRUTH, *OTHERS])
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"units": "K"}, {"units": "degC"}, "'degC'.*'K'.*converts nothing"),
        ({"units": "m"}, {"units": "mm"}, "'mm'.*'m'"),
        ({"standard_name": "air_temperature"}, {"standard_name": "geopotential"}, "standard_name"),
    ],
)
def test_a_truth_of_another_quantity_is_refused(way, ours, theirs, message):
    with pytest.raises(ValueError, match=message):
        way(PRED.assign_attrs(ours), TRUTH.assign_attrs(theirs))


@pytest.mark.parametrize(
    "units",
    [
        ("m s-1", "m/s"),
        ("m s**-1", "metres/second"),
        ("degC", "Celsius"),
        ("psu", "PSU"),
        ("K", ""),
    ],
)
def test_one_unit_passes_in_any_spelling(units):
    band = cpfast.calibrate(in_units(PRED, units[0]), in_units(TRUTH, units[1]), 0.1)
    assert_allclose(band.interval(in_units(0 * PRED, units[1]))[1][0], RADIUS)


@pytest.mark.parametrize("way", WITH_TRUTH)
@pytest.mark.parametrize("stated_by", ["pred", "truth"])
def test_a_band_remembers_its_quantity(way, stated_by):
    arrays = {"pred": PRED, "truth": TRUTH}
    arrays[stated_by] = in_units(arrays[stated_by], "m").assign_coords(level=500)
    way(*arrays.values()).save("saved.h5")
    band = cpfast.Band.load("saved.h5")
    band.evaluate(in_units(PRED, "metre").assign_coords(level=500.0), TRUTH.rename("other"))
    for pred, message in (
        (in_units(PRED, "mm"), "'mm'"),
        (PRED.rename("z"), "variable 'z'.*'t2m'"),
        (PRED.assign_coords(level=850), "'level' differs"),
    ):
        with pytest.raises(ValueError, match=message):
            band.interval(pred)
        with pytest.raises(ValueError, match=message):
            command("predict", "saved.h5", pred, "--out", "bounds.nc")
    with pytest.raises(ValueError, match="'mm'"):
        band.evaluate(PRED, in_units(TRUTH, "mm"))


def test_states_fits_and_monitors_remember_theirs():
    metres, other = in_units(PRED, "m"), in_units(PRED, "mm")

    def calibrator(pred):
        return cpfast.Calibrator(0.1, max_samples=99).update(pred, TRUTH)

    calibrator(metres).save("state.h5")
    cpfast.Monitor(metres).save("monitor.h5")
    scaled = cpfast.calibrate(metres, TRUTH, 0.1, scale=abs(metres).assign_attrs(units="m"))
    for refused in (
        lambda: cpfast.Calibrator.load("state.h5").update(other, TRUTH),
        lambda: calibrator(metres).merge(calibrator(other)),
        lambda: cpfast.Monitor.load("monitor.h5").p_value(other),
        lambda: cpfast.fit_scale(metres, TRUTH, "lead")(other),
        lambda: cpfast.OnlineBand(cpfast.calibrate(metres, TRUTH, 0.1)).observe(other[0]),
        lambda: cpfast.GaussianEvaluator().update(metres, 1.0, TRUTH).update(other, 1.0, TRUTH),
        lambda: cpfast.gaussian_metrics(metres, abs(other).assign_attrs(units="mm"), TRUTH),
        lambda: cpfast.calibrate(cpfast.Quantiles(metres, other), TRUTH),
        lambda: scaled.interval(metres, scale=abs(other).assign_attrs(units="mm")),
    ):
        with pytest.raises(ValueError, match="'mm'"):
            refused()


def test_scalar_coordinates_count_unless_they_only_name_the_samples():
    band = cpfast.calibrate(PRED.isel(lead=0), TRUTH.isel(lead=0), 0.1)
    for refused in (
        lambda: band.interval(PRED.isel(lead=1)),
        lambda: cpfast.calibrate(PRED.isel(lead=0), TRUTH.isel(lead=1)),
        lambda: cpfast.calibrate(PRED.assign_coords(level=500), TRUTH.assign_coords(plev=850)),
    ):
        with pytest.raises(ValueError, match="differs"):
            refused()
    first = cpfast.calibrate(PRED.assign_coords(split="a", number=0), TRUTH, 0.1)
    assert_allclose(first.interval(0 * PRED.assign_coords(split="b", number=3)[7])[1], RADIUS)


def test_forecasts_with_a_lead_need_to_say_when_they_are_valid():
    pred, record = (
        PRED.isel(lead=0).rename(init="time"),
        TRUTH.isel(lead=0, drop=True).rename(init="time"),
    )
    with pytest.raises(ValueError, match=r"cpfast\.pair"):
        cpfast.calibrate(pred, record)
    band = cpfast.calibrate(pred.rename(time="valid_time"), record, 0.1)
    assert_array_equal(band.radius, RADIUS[0])


def test_tables_are_matched_by_index_and_columns():
    pred, truth = (x[:, 0].to_pandas().rename(columns=str) for x in (PRED, TRUTH))
    band = cpfast.calibrate(pred, truth.iloc[::-1, ::-1], 0.1)
    pd.testing.assert_series_equal(band.radius, pd.Series(RADIUS[0], [*pred.columns]))
    given = pred.iloc[[5, 2], [2, 0]]
    pd.testing.assert_frame_equal(band.interval(given)[1], given + RADIUS[0, [2, 0]])
    with pytest.raises(ValueError, match="labels of 'index' differ"):
        cpfast.calibrate(pred, truth.shift(1, "D"))
    seasons = pd.Series(np.arange(40) // 20, pred.index)
    found = cpfast.calibrate(pred, truth, 0.1, strata=seasons.sample(frac=1, random_state=0))
    assert_array_equal(found.radius[1], np.sort(abs(pred - truth)[20:], 0)[18])


@pytest.mark.parametrize("index", [{"lat": [2, 0]}, {"lead": 1}, {"lead": [1], "lat": 0}])
def test_forecasts_with_some_of_the_labels_get_that_part(index):
    band = cpfast.calibrate(PRED, TRUTH, 0.1)
    upper = band.interval(PRED)[1].isel(index)
    xr.testing.assert_equal(band.interval(PRED.isel(index))[1], upper)
    covered = band.contains(PRED, TRUTH).isel(index).mean()
    assert band.evaluate(PRED.isel(index), TRUTH.isel(index)).coverage == pytest.approx(covered)
    with pytest.raises(ValueError, match="splits its groups"):
        cpfast.calibrate(PRED, TRUTH, 0.1, guarantee="average").interval(PRED.isel(index))


def test_some_of_the_variables_get_their_bands():
    pred, truth = (xr.Dataset({"u": x, "v": 2 * x}) for x in (PRED, TRUTH))
    assert_allclose(
        cpfast.calibrate(pred, truth, 0.1).interval(0 * pred[["v"]])[1].v[0], 2 * RADIUS
    )
    pred.to_netcdf("pred.nc")
    truth.to_netcdf("truth.nc")
    on_command_line("pred.nc", "truth.nc")
    command("predict", "b.h5", (0 * PRED).rename("v"), "--out", "bounds.nc")
    assert_allclose(xr.load_dataset("bounds.nc").upper[0].squeeze(), 2 * RADIUS)


def test_the_command_line_pairs_by_position_only_if_asked():
    on_command_line(PRED, TRUTH)
    with pytest.raises(ValueError, match="labels of 'lead' differ"):
        command("evaluate", "b.h5", *(x.assign_coords(lead=20 * x.lead) for x in (PRED, TRUTH)))
    for dim, option in (("init", "--truth-samples"), ("lead", "--truth-frames")):
        later = TRUTH.assign_coords({dim: TRUTH[dim] + DAY})
        with pytest.raises(ValueError, match=f"labels of '{dim}' differ"):
            on_command_line(PRED, later)
        assert_array_equal(on_command_line(PRED, later, option, "0:").radius.squeeze(), RADIUS)


@pytest.mark.parametrize(
    ("arrays", "name"), [((PRED.values, TRUTH.values), "season"), ((PRED, TRUTH), "regmie")]
)
def test_a_name_that_is_no_coordinate_is_not_one_stratum(arrays, name):
    with pytest.raises(ValueError, match="one stratum"):
        cpfast.Calibrator(max_samples=40).update(*arrays, strata=name)


def test_longitudes_with_both_ends():
    def on(longitudes, values):
        coords = {"lon": ("lon", longitudes, {"units": "degrees_east"})}
        return xr.DataArray(values[:, longitudes % 360 // 90], coords, ["sample", "lon"])

    errors, east, centred = (
        RNG.normal(size=(40, 4)),
        np.arange(0, 361, 90),
        np.arange(-180, 181, 90),
    )
    band, radius = (
        cpfast.calibrate(on(east, 0 * errors), on(centred, errors), 0.1),
        np.sort(abs(errors), 0)[36:37],
    )
    assert_allclose(band.radius, on(east, radius)[0])
    xr.testing.assert_allclose(band.interval(on(centred, 0 * radius))[1], on(centred, radius))


@pytest.mark.parametrize("way", [WITH_TRUTH[0], on_command_line])
@pytest.mark.parametrize(
    "dates",
    [
        COORDS["init"].astype("M8[D]"),
        COORDS["init"].astype("M8[D]").astype(object),
        ("init", np.arange(40) * 10, {"units": "days since 2020-01-01"}),
    ],
)
def test_dates_match_in_any_unit(way, dates):
    if way is on_command_line and getattr(dates, "dtype", None) == np.dtype(object):
        dates = pd.to_datetime(dates)
    truth = TRUTH.assign_coords(init=dates, lead=("lead", [0.25, 0.5], {"units": "days"}))
    assert_array_equal(np.squeeze(way(PRED, truth[::-1]).radius), RADIUS)


def test_what_works_in_one_place_works_in_the_others():
    areas = torch.tensor([90.0, 0, 45]).deg2rad().cos()
    meshes = [torch.arange(3.0) * i for i in range(20)]
    radii = [
        cpfast.calibrate(
            [0 * x for x in meshes], meshes, 0.1, guarantee="l2", weights=[own] * 20
        ).radius
        for own in (areas, areas.clamp(min=0))
    ]
    assert areas[0] < 0 < radii[0] == radii[1]
    shifted = cpfast.calibrate_shifted(PRED.values, TRUTH.values, 0.1, ratio=np.ones(40))
    assert_allclose(shifted.interval(np.zeros((2, 3)), ratio=1)[1], RADIUS)
    scalar = cpfast.calibrate(np.zeros(19), np.arange(1.0, 20), 0.1)
    assert_allclose(scalar.interval(0.5), (-17.5, 18.5), rtol=1e-15)
