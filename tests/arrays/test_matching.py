"""Labels that name the same cells are realigned, and any other difference is refused."""

import itertools
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cpfast
from cpfast import Band, calibrate

xr = pytest.importorskip("xarray")

DAYS = np.arange("2020-01-01", "2020-01-21", dtype="M8[D]")
EAST = {"units": "degrees_east"}
LATS32, LATS64 = (np.arange(-90, 90, 0.1, dtype=dtype) for dtype in ("f4", "f8"))


def along(dim, labels, attrs=None):
    """Twenty samples whose cells all differ."""
    values = np.arange(20.0 * len(labels)).reshape(20, -1)
    return xr.DataArray(values, {dim: (dim, labels, attrs or {})}, ("sample", dim))


def cftimes(calendar):
    return xr.date_range("2020-01-01", periods=20, calendar=calendar, use_cftime=True).values


SAME = {
    "levels": (along("level", [500, 850]), along("level", [500.0, 850.0])),
    "level aliases": (along("level", [500, 850]), along("plev", [500.0, 850.0])),
    "latitude": (along("lat", [1, 2, 3]), along("Latitude", [1, 2, 3])),
    "by attributes": (along("lat", [1, 2]), along("yt", [1, 2], {"units": "degrees_north"})),
    "short arange": tuple(along("lat", np.arange(0, 1, 0.1, dtype=t)) for t in ("f4", "f8")),
    "long arange": (along("lat", LATS32), along("lat", LATS64)),
    "float32 once": (along("lat", LATS64), along("lat", LATS64.astype("f4").astype("f8"))),
    "sums": (along("x", np.cumsum([0.1] * 30)), along("x", np.arange(1, 31) / 10)),
    "many scales": (along("x", np.logspace(-9, 3)), along("x", np.logspace(-9, 3, dtype="f4"))),
    "west": (along("lon", [0, 90, 180, 270]), along("longitude", [0, 90, -180, -90])),
    "west by units": (along("x", [10, 200, 350], EAST), along("x", [10, -160, -10])),
    "just short of 360": (along("lon", [0, 0.1, 359.9]), along("lon", [-1e-12, 0.1, -0.1])),
    "bytes": (along("site", ["Ås", "b"]), along("site", ["Ås".encode(), b"b"])),
    "objects": (along("site", ["a", "b"]), along("site", np.array([b"a", b"b"], object))),
    "stored bytes": (along("site", ["Ås", "b"]), along("site", [*map(str, ("Ås".encode(), b"b"))])),
    "resolutions": (along("day", DAYS.astype("M8[s]")), along("day", DAYS.astype("M8[ns]"))),
    "cftime": (along("day", DAYS), along("day", cftimes("standard"))),
    "undecoded": (
        along("day", DAYS),
        along("day", 24 * np.arange(1, 21), {"units": "hours since 2019-12-31"}),
    ),
    "lead units": (
        along("lead", [12, 48], {"units": "hour"}),
        along("step", [0.5, 2], {"units": "days"}),
    ),
    "durations": (
        along("lead", np.array([6, 12], "m8[h]")),
        along("lead", [6, 12], {"units": "h"}),
    ),
    "years": (along("lead", [1, 2], {"units": "years"}), along("lead", [12, 24], {"units": "MS"})),
}


@pytest.mark.parametrize("case", SAME)
def test_a_perfect_forecast_has_radius_0_however_its_truth_is_labelled(case):
    for pred, truth in itertools.permutations(SAME[case]):
        for order in (slice(None), slice(None, None, -1), np.roll(range(pred.shape[1]), 1)):
            band = calibrate(pred.rename("a"), truth[:, order].T.rename("b"), 0.1)
            assert not band.radius.any()
            lower, _ = band.interval(truth[:, order])
            assert_array_equal(lower.coords[truth.dims[1]], truth[:, order].coords[truth.dims[1]])
            np.testing.assert_allclose(lower, truth[:, order], atol=1e-9)


DIFFERENT = {
    "levels": (along("level", [500, 850]), along("level", [500, 850.5]), "850.5.*850"),
    "close": (along("x", [1, 1 + 1e-9]), along("x", [1, 1 + 2e-9]), "1.000000002.*1.000000001"),
    "tiny": (along("x", [1e-9, 1e-8, 1.0]), along("x", [2e-9, 1e-8, 1.0]), "2e-09.*1e-09"),
    "large": (along("id", [2**60, 1]), along("id", [2**60 + 1, 1]), "977.*976"),
    "seconds": tuple(along("x", 1.7e9 + 3600.0 * np.arange(9) + s) for s in (0, 60)),
    "shifted": (along("lat", LATS32), along("lat", LATS64 + 0.005)),
    "no longitude": (along("x", [0, 90, 270]), along("x", [0, 90, -90]), "-90.*270"),
    "metres": tuple(along("lon", [0, x], {"units": "m"}) for x in (270, -90)),
    "latitudes": (along("lat", [0, 270]), along("lat", [0, -90])),
    "lead units": tuple(along("lead", [1, 2], {"units": u}) for u in ("days", "hours")),
    "epochs": tuple(along("x", [1, 2], {"units": f"years since {y}"}) for y in (1950, 1960)),
    "an hour": (along("day", DAYS), along("day", DAYS + np.timedelta64(1, "h")), "T01"),
    "text": (along("site", [1, 2]), along("site", ["1", "2"]), "'1'"),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_other_labels_are_refused_with_values_that_differ(case):
    pred, truth, *shown = DIFFERENT[case]
    with pytest.raises(
        ValueError, match=f"labels of '{pred.dims[1]}' differ.*{''.join(shown)}"
    ) as error:
        calibrate(pred, truth, 0.1)
    ours, theirs = str(error.value).split(" has ")[1:3]
    assert ours.partition(" where")[0] != theirs.partition(". Select")[0]


def test_a_band_follows_forecasts_into_the_other_longitude_convention(tmp_path):
    lon = np.arange(0, 360, 60)
    pred = 0 * along("lon", lon)
    calibrate(pred, pred + np.where(lon < 180, 1, 100), 0.1).save(tmp_path / "band.h5")
    west = pred.assign_coords(lon=np.arange(-180, 180, 60))
    upper = Band.load(tmp_path / "band.h5").interval(west)[1]
    np.testing.assert_allclose(upper[0], [100, 100, 100, 1, 1, 1])
    assert_array_equal(upper.lon, west.lon)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("step", [1, 2.5, 15, 45, 90])
def test_the_longitude_conventions_match_on_grids_of_whole_degrees_too(step, dtype):
    east = along("lon", np.arange(0, 360, step, dtype))
    west = east.assign_coords(lon=(east.lon + 180) % 360 - 180).sortby("lon")
    assert not calibrate(east, west, 0.1).radius.any()
    assert not calibrate(west, east, 0.1).radius.any()


def test_two_dimensional_coordinates_may_differ_in_convention_and_name_only():
    lon = np.array([[170.0, 190, 210], [171, 191, 211]])
    pred = xr.DataArray(np.ones((20, 2, 3)), {"TLONG": (("j", "i"), lon, EAST)}, ("init", "j", "i"))
    west = (("j", "i"), ((lon + 180) % 360 - 180).astype("f4"), EAST)
    for name in ("TLONG", "longitude"):
        truth = pred.drop_vars("TLONG").assign_coords({name: west})
        assert not calibrate(pred, truth.T, 0.1).radius.any()
        with pytest.raises(ValueError, match=rf"'{name}'.*171\.0.*170\.0"):
            calibrate(pred, truth[:, ::-1], 0.1)


@pytest.mark.parametrize("leads", [{}, {"lead": [1, 2]}, {"step": [1, 2]}])
def test_the_truth_may_call_the_start_times_time(leads):
    pred = (
        along("x", [0, 1])
        .rename(sample="init")
        .assign_coords(init=DAYS)
        .expand_dims(leads, 1 if leads else None)
    )
    truth = pred.rename(init="time")[::-1]
    band = calibrate(pred, truth, 0.1, mask=truth > 1)
    assert not band.radius.any()
    assert band.contains(truth, pred).dims == truth.dims
    with pytest.raises(ValueError, match="labels of 'time' differ"):
        calibrate(pred, truth.assign_coords(time=DAYS + 1), 0.1)


@pytest.mark.parametrize(
    ("dims", "sample"),
    [
        (("lead", "init", "x"), "init"),
        (("step", "x", "time"), "time"),
        (("time", "lead", "batch"), "batch"),
        (("init", "x", "sample"), "sample"),
        (("L", "x", "S"), "S"),
        (("time", "lat", "lon"), "time"),
        (("run", "time", "x"), "run"),
        (("station", "time", "level"), "station"),
    ],
)
def test_which_dimension_holds_the_samples(dims, sample):
    pred = xr.DataArray(np.zeros((9, 9, 9)), dims=dims)
    if sample == "S":
        pred["S"] = ("S", range(9), {"standard_name": "forecast_reference_time"})
    assert calibrate(pred, pred, 0.1).dims == tuple(dim for dim in dims if dim != sample)


def test_leads_are_not_silently_taken_for_samples():
    pred = xr.DataArray(np.zeros((9, 9)), dims=("lead", "run"))
    with pytest.raises(ValueError, match="sample_dim='run'"):
        calibrate(pred, pred, 0.1)
    assert calibrate(pred, pred, 0.1, sample_dim="lead").dims == ("run",)


def stacked(starts, order=("init", "member")):
    coords = {"init": DAYS[0] + np.arange(starts), "member": range(4), "lead": range(45)}
    values = np.arange(starts * 180.0).reshape(starts, 4, 45)
    return xr.DataArray(values, coords).stack(sample=order)


@pytest.mark.parametrize(
    "call",
    [
        lambda *pair: calibrate(*pair, 0.1),
        lambda *pair: calibrate(*pair, 0.1, max_memory="1MB"),
        lambda *pair: cpfast.Calibrator(0.1, max_samples=48).update(*pair).band(),
        lambda *pair: cpfast.calibrate_shifted(*pair, 0.1, ratio=np.ones(48)),
    ],
)
def test_members_stacked_as_samples_are_clusters(call):
    pred = stacked(12)
    assert "12 calibration clusters" in repr(call(pred, pred))
    runs = xr.DataArray(pred.values.T, {"member": range(48), "lead": range(45)})
    assert "48 calibration samples" in repr(call(runs, runs))


def test_stacked_samples_match_by_their_levels():
    pred, truth = stacked(6), stacked(6, ("member", "init"))
    assert not calibrate(pred, truth, 0.2).radius.any()
    with pytest.raises(ValueError, match="labels of 'sample' differ"):
        calibrate(pred[:, 1:], truth[:, :-1], 0.1)


@pytest.mark.parametrize("step", [1, -1])
def test_matching_stacked_samples_makes_no_call_for_each(step):
    def calls(starts):
        pred, truth, events = stacked(starts), stacked(starts)[:, ::step], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            cpfast.scores(pred, truth)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(5)
    assert calls(510) < calls(5) + 200


def test_a_realignment_copies_once_and_the_same_labels_not_at_all():
    pred = xr.DataArray(
        np.zeros((64, 128, 256)), {"init": range(64), "y": range(128), "x": range(256)}
    )
    for truth, copies in ((pred.copy(), 0), (pred[::-1, ::-1].roll(x=9, roll_coords=True).T, 1)):
        tracemalloc.start()
        calibrate(pred, truth, 0.1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert copies <= peak / pred.nbytes < copies + 0.4
