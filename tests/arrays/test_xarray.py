"""DataArrays in any order give what their values give in the one right order."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast import Band, Calibrator, Quantiles, calibrate
from processes import run_python

xr = pytest.importorskip("xarray")

FIXTURES = Path(__file__).parents[1] / "fixtures"
DIMS = ("init", "lead", "lat", "lon")
SEEDS = st.integers(0, 2**32)


def forecasts(seed=0, n=24):
    """pred, truth and scale. All field axes are equally long, so that no shape shows a mix-up."""
    rng = np.random.default_rng(seed)
    coords = {
        "init": np.datetime64("2020-01-01") + np.arange(n) * np.timedelta64(1, "D"),
        "lead": np.arange(1, 5) * np.timedelta64(6, "h"),
        "lat": ("lat", [0.1, 0.2, 0.3, 0.4], {"units": "degrees_north"}),
        "lon": np.array(["a", "b", "ç", "dd"], dtype=object),
        "area": (("lat", "lon"), np.arange(1.0, 17).reshape(4, 4)),
    }
    pred, truth, scale = (xr.DataArray(each, coords, DIMS) for each in rng.random((3, n, 4, 4, 4)))
    return pred, truth * truth.area, scale + 0.5


def shuffled(array, seed):
    rng = np.random.default_rng(seed)
    array = array.isel({dim: rng.permutation(size) for dim, size in array.sizes.items()})
    return array.transpose(*rng.permutation(array.dims).tolist())


def ordered(result, model):
    """The result's values in the order of `model`, by xarray's own alignment."""
    result = result.sel({dim: model[dim] for dim in result.dims})
    return result.transpose(*(dim for dim in model.dims if dim in result.dims)).values


@pytest.mark.parametrize("guarantee", ["cell", "joint", "fraction", "average", "l2"])
@settings(max_examples=4)
@given(seed=SEEDS)
def test_a_band_does_not_depend_on_the_order_of_dimensions_or_labels(guarantee, seed):
    pred, truth, scale = forecasts(seed)
    mask, weights = pred.area != 7, pred.lat * 3
    plain, named = {"mask": mask.values}, {"mask": shuffled(mask, seed)}
    if guarantee != "cell":
        plain["over"], named["over"] = (2, 3), ("lon", "lat")
    if guarantee not in ("cell", "joint"):
        plain["weights"], named["weights"] = weights.values[:, None], weights[::-1]
    shared = {"alpha": 0.2, "guarantee": guarantee}
    shared |= {"fraction": 0.7} if guarantee == "fraction" else {}
    expected = calibrate(pred.values, truth.values, scale=scale.values, **shared, **plain)
    p, t, s = (shuffled(each, seed + i) for i, each in enumerate((pred, truth, scale)))
    whole = calibrate(p, t, scale=s, sample_dim="init", **shared, **named)
    stream = Calibrator(max_samples=24, **shared, **named)
    stream.update(pred[:9], truth[:9], scale=scale[:9])
    p, t, s = (shuffled(each[9:], seed - i + 9) for i, each in enumerate((pred, truth, scale)))
    stream.update(p, t, scale=s)

    values = pred.values[9:], truth.values[9:]
    report = expected.evaluate(*values, scale=scale.values[9:])
    held = expected.contains(*values, scale=scale.values[9:])
    for band in (whole, stream.band()):
        assert_allclose(ordered(band.radius, pred), expected.radius.squeeze(), rtol=1e-14)
        assert_array_equal(ordered(band.contains(p, t, scale=s), pred[9:]), held)
        batches = cpfast.Evaluator(band).update(p, t, scale=s)
        for found in (band.evaluate(p, t, scale=s), batches.result()):
            assert found.coverage == pytest.approx(report.coverage)
            assert_allclose(ordered(found.width_by_cell, pred), report.width_by_cell.squeeze())
            assert_allclose(ordered(found.coverage_along("lead"), pred), report.coverage_along(1))


@settings(max_examples=8)
@given(seed=SEEDS)
def test_bounds_come_back_in_the_order_and_with_the_coordinates_of_pred(seed):
    pred, truth, scale = forecasts()
    band = calibrate(pred, truth, 0.2, scale=scale)
    radius = (abs(pred - truth) / scale).reduce(lambda x, axis: np.sort(x, axis)[19], "init")
    xr.testing.assert_identical(band.radius, radius.drop_attrs(deep=False))
    for rows in (slice(5), 3):
        p, s = shuffled(pred[rows], seed), shuffled(scale[rows], seed + 1)
        lower, upper = band.interval(p, scale=s)
        xr.testing.assert_allclose(lower, p - radius * s)
        xr.testing.assert_allclose(upper, p + radius * s)
        std = ordered(band.std(scale=s), pred[rows])
        assert_allclose(std, band.std(scale=scale[rows].values))
    assert band.std(scale=2.0).dims == band.dims == DIMS[1:]
    assert type(band.interval(pred.values, scale=1.0)[0]) is np.ndarray
    assert type(band.evaluate(pred.values, truth.values, scale=1).width_by_cell) is np.ndarray


def test_the_primitives_keep_names():
    pred, truth, _ = forecasts()
    scores = cpfast.scores(pred, shuffled(truth, 1))
    xr.testing.assert_equal(scores, abs(pred - truth))
    moved = scores.transpose("lon", "init", ...)
    xr.testing.assert_equal(cpfast.kth_smallest(moved, 1, sample_dim="init"), moved.min("init"))
    found = cpfast.conformal_quantile(moved.rename(init="sample"), [0.04, 0.96])
    xr.testing.assert_equal(found.sel(alpha=0.04, drop=True), moved.max("init"))
    xr.testing.assert_equal(cpfast.conformal_quantile(scores, 0.96), scores.min("init"))
    share = cpfast.coverage(pred - 2, shuffled(pred + 2, 2), shuffled(truth, 3))
    xr.testing.assert_equal(share, (scores <= 2).mean("init"))


def test_quantiles_stacked_samples_and_coarser_labels_are_taken():
    pred, truth, _ = forecasts()
    pair = Quantiles(*((pred + q).assign_coords(quantile=q) for q in (0.1, 0.9)))
    band = calibrate(pair, truth.assign_coords(lat=truth.lat.astype("f4"))[:, :, ::-1], 0.2)
    plain = calibrate(Quantiles(pair.lower.values, pair.upper.values), truth.values, 0.2)
    assert_array_equal(band.radius, plain.radius)
    assert "quantile" not in band.interval(pair)[1].coords
    p, t = (each.stack(sample=("init", "lead")) for each in (pred, truth))
    band = calibrate(p, t[..., ::-1], clusters=np.arange(p.sizes["sample"]))
    assert band.contains(p, t).unstack().sizes == dict(pred.sizes)
    assert_array_equal(
        band.radius, abs(p - t).reduce(lambda x, axis: np.sort(x)[..., 92], "sample")
    )


def test_a_dimension_without_labels_follows_the_array_that_has_them():
    pred, truth, _ = forecasts()
    band, bare = calibrate(pred, truth), pred[:, :, ::-1].drop_vars(["lat", "area"])
    found = band.evaluate(bare, truth[:, :, ::-1], mask=pred.lat > 0.15)
    expected = band.evaluate(pred, truth, mask=pred.lat > 0.15)
    xr.testing.assert_identical(found.coverage_by_cell, expected.coverage_by_cell)


def test_what_cannot_be_matched_is_refused():
    pred, truth, _ = forecasts()
    band, plain = calibrate(pred, truth), calibrate(pred.values, truth.values)
    late = truth.assign_coords(init=truth.init + np.timedelta64(1, "D"))
    grid = [each.drop_vars("lat") for each in (pred, truth)]
    twice = [each.assign_coords(lat=[1, 1, 2, 3]) for each in (pred, truth)]
    refusals = {
        "labels of 'init' differ: truth has .*01-25": lambda: calibrate(pred, late),
        "'init' has size 23 in truth but 24": lambda: calibrate(pred, truth[1:]),
        "labels of 'lat' differ": lambda: band.interval(pred.assign_coords(lat=pred.lat + 1)),
        "labels of 'lead' differ": lambda: band.interval(pred.assign_coords(lead=range(4))),
        "coordinate 'area'": lambda: calibrate(grid[0], grid[1][:, :, ::-1]),
        "repeat": lambda: calibrate(twice[0], twice[1][:, :, ::-1]),
        "same ones, in any order": lambda: calibrate(pred, truth.rename(lat="y")),
        "truth has none to match": lambda: calibrate(pred, truth.values),
        "truth has dimension names": lambda: calibrate(pred.values, truth),
        "mask has none to match": lambda: calibrate(pred, truth, mask=np.eye(4)),
        "scale has dimension names": lambda: calibrate(pred.values, truth.values, scale=pred),
        "but truth is a DataArray": lambda: calibrate(pred.to_dataset(name="sst"), truth),
        "pred has dimension names": lambda: calibrate(list(pred), truth.values),
        "calibrated with plain arrays": lambda: plain.interval(pred),
        "one more for the samples": lambda: band.evaluate(pred[0], truth[0]),
        "at most one more": lambda: band.interval(pred.expand_dims(member=2)),
        "must be among": lambda: calibrate(pred, truth, scale=pred.expand_dims(member=2)),
        "sample_dim is 'time'": lambda: calibrate(pred, truth, sample_dim="time"),
        "no dimension names": lambda: calibrate(pred.values, truth.values, sample_dim="init"),
        "over has 'init'": lambda: calibrate(pred, truth, guarantee="joint", over="init"),
        "over has 1": lambda: calibrate(pred, truth, guarantee="joint", over=1, sample_dim="lat"),
        "history has dimensions": lambda: cpfast.rollout(torch.nn.Identity(), pred, 1),
        "the labelling is": lambda: Calibrator(max_samples=48).update(pred, truth).merge(
            Calibrator(max_samples=48).update(pred[:, :, ::-1], truth)
        ),
    }  # fmt: skip
    for message, refused in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            refused()


def test_gaussian_metrics_match_by_name():
    arrays = [forecasts()[i] for i in (0, 2, 1)]
    mean, std, truth = arrays
    expected = cpfast.gaussian_metrics(*(each.values for each in arrays), along=2)
    whole = cpfast.gaussian_metrics(mean, shuffled(std, 1), shuffled(truth, 2), along="lat")
    first = cpfast.GaussianEvaluator(along="lat").update(*(each[:9] for each in arrays))
    stream = cpfast.GaussianEvaluator(along="lat").merge(first)
    stream.update(*(shuffled(each[9:], i) for i, each in enumerate(arrays)))
    for found in (whole, stream.result()):
        assert [each.nll for each in found] == pytest.approx([each.nll for each in expected])
    recalibration = expected[0].recalibration
    lower, _ = recalibration.interval(mean, shuffled(std, 3), 0.9)
    xr.testing.assert_allclose(lower, mean - recalibration.half_width(0.9) * std)


def test_a_fitted_scale_keeps_its_labels(tmp_path):
    pred, truth, _ = forecasts(n=48)
    values = pred.values, truth.values
    fitted = cpfast.fit_scale(pred[:20], truth[:20], "profile", space=("lat", "lon"))
    plain = cpfast.fit_scale(*(each[:20] for each in values), "profile", space=(2, 3))
    p, t = shuffled(pred[20:], 1), shuffled(truth[20:], 2)
    calibrate(p, t, guarantee="joint", fit_scale=fitted).save(tmp_path / "band.h5")
    band = Band.load(tmp_path / "band.h5")
    expected = calibrate(*(each[20:] for each in values), guarantee="joint", fit_scale=plain)
    assert_allclose(ordered(band.fitted_scale(p), pred[20:]), plain(values[0][20:]))
    assert_allclose(ordered(band.interval(p)[1], pred[20:]), expected.interval(values[0][20:])[1])
    mask = pred.area > 2
    split = calibrate(pred, shuffled(truth, 3), fit_scale="profile", mask=shuffled(mask, 4))
    expected = calibrate(*values, fit_scale="profile", mask=mask.values)
    assert_allclose(ordered(split.std(pred=p), pred[20:]), expected.std(pred=values[0][20:]))


def test_ratios_and_difficulties_follow_their_samples():
    pred, truth, scale = forecasts()
    ratio, values = scale.mean(DIMS[1:]) ** 8, (pred.values, truth.values)
    plain = cpfast.calibrate_shifted(*values, 0.3, ratio=ratio.values)
    band = cpfast.calibrate_shifted(pred, shuffled(truth, 1), 0.3, ratio=ratio[::-1])
    p = shuffled(pred, 2)
    upper = plain.interval(pred.values, ratio=ratio.values)[1]
    assert_array_equal(ordered(band.interval(p, ratio=ratio)[1], pred), upper)
    held = plain.contains(*values, ratio=ratio.values)
    assert_array_equal(ordered(band.contains(p, truth, ratio=ratio), pred), held)
    found = cpfast.coverage_by_difficulty(band.at(1), p, truth, difficulty=shuffled(scale, 3))
    expected = cpfast.coverage_by_difficulty(plain.at(1), *values, difficulty=scale.values)
    assert_array_equal(found.coverage, expected.coverage)


def test_an_online_band_matches_forecasts_and_frames_by_name(tmp_path):
    pred, truth = (array.drop_vars("init") for array in forecasts()[:2])
    delays = range(1, 5)
    named = cpfast.OnlineBand(calibrate(pred, truth, 0.3), delays=delays, step=pred.lat[::-1])
    plain = cpfast.OnlineBand(
        calibrate(pred.values, truth.values, 0.3), delays=delays, step=pred.lat.values[:, None]
    )
    for i in range(6):
        _, upper = named.issue(shuffled(pred[i], i))
        assert_array_equal(ordered(upper, pred), plain.issue(pred.values[i])[1])
        named.observe(shuffled(truth[i, 0], i + 1), mask=pred.lat > 0.15)
        plain.observe(truth.values[i, 0], mask=pred.lat.values[:, None] > 0.15)
    named.save(tmp_path / "online.h5")
    found = cpfast.OnlineBand.load(tmp_path / "online.h5").coverage_by_cell
    assert_array_equal(ordered(found, pred), plain.coverage_by_cell)


def test_a_calibrator_saves_its_labels_before_and_after_its_first_batch(tmp_path):
    pred, truth, _ = forecasts()
    options = {"guarantee": "average", "over": "lat", "weights": pred.area.T, "sample_dim": "init"}
    options["mask"] = (pred.lat > 0.15)[::-1]
    calibrator, path = Calibrator(0.2, max_samples=24, **options), tmp_path / "state.h5"
    for p, t in ((pred[:9], truth[:9]), (shuffled(pred[9:], 1), truth[9:])):
        calibrator.save(path, overwrite=True)
        calibrator = Calibrator.load(path).update(p, t)
    expected = calibrate(pred, truth, 0.2, **options)
    xr.testing.assert_equal(calibrator.band().radius, expected.radius)


def test_calendar_dates_are_saved_as_text_and_still_match(tmp_path):
    dates = xr.date_range("2000-02-28", periods=4, calendar="360_day", use_cftime=True)
    pred, truth, _ = (each.assign_coords(lead=dates) for each in forecasts())
    band = calibrate(pred, truth)
    band.save(tmp_path / "band.h5")
    found = Band.load(tmp_path / "band.h5").interval(pred[:, ::-1])[0]
    xr.testing.assert_identical(found[:, ::-1], band.interval(pred)[0])


def test_version_1_with_labels_opens():
    """Sample i of nine has the score i times 1 to 4, cell by cell; the state has the first five."""
    band = Band.load(FIXTURES / "band-labelled-v1.h5")
    coords = {"lead": np.array([6, 12], "m8[h]"), "site": ["Ås", "Bø"]}
    coords["opened"] = ("site", np.array(["1999-01-01", "2001-05-17"], "M8[s]"))
    unit = xr.DataArray([[1.0, 2], [3, 4]], coords, ("lead", "site"))
    xr.testing.assert_equal(band.radius, 8 * unit)
    rest = (unit * xr.DataArray([6, 7, 8, 9], dims="sample")).T[:, ::-1]
    calibrator = Calibrator.load(FIXTURES / "calibrator-labelled-v1.h5")
    xr.testing.assert_equal(calibrator.update(0 * rest, rest).band().radius, 8 * unit)


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"sizes": [["lead", 2]], "coords": {}}'])
def test_damaged_labels_are_refused(tmp_path, text):
    path = shutil.copy(FIXTURES / "band-labelled-v1.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        del file["labels"]
        file["labels"] = np.frombuffer(text, np.uint8)
    with pytest.raises(ValueError, match="damaged"):
        Band.load(path)


def test_a_labelled_band_works_without_xarray():
    script = """
import sys
sys.modules["xarray"] = None
import cpfast, numpy
band = cpfast.Band.load(sys.argv[1])
print(band.dims, band.radius.tolist(), band.interval(numpy.zeros((2, 2)))[1].round().tolist())
"""
    printed = run_python(script, FIXTURES / "band-labelled-v1.h5").stdout
    assert printed == "('lead', 'site')" + " [[8.0, 16.0], [24.0, 32.0]]" * 2 + "\n"


def test_sea_temperatures_on_a_curvilinear_grid(public_data):
    pred, observed = (
        xr.load_dataset(public_data / "climpred" / f"{name}.SST.eastern_pacific.nc").SST
        for name in ("CESM-DP-LE", "FOSI")
    )
    pred = pred.sel(init=slice(None, 2005))
    truth = (observed - observed.mean("time")).sel(time=(pred.init + pred.lead).astype(int))
    options = {"guarantee": "average", "alpha": 0.1}
    band = calibrate(pred, truth.T, over=("nlat", "nlon"), weights=pred.TAREA.T, **options)
    plain = calibrate(pred.values, truth.values, over=(2, 3), weights=pred.TAREA.values, **options)
    assert_array_equal(band.radius, plain.radius.squeeze())
    report = band.evaluate(pred, truth)
    assert int(report.coverage_by_cell.sel(lead=1).isnull().sum()) == 10
    xr.testing.assert_equal(report.width_by_cell.TLAT, pred.TLAT)
    with pytest.raises(ValueError, match=r"coordinate 'T.*differs"):
        band.interval(pred.isel(nlat=slice(None, None, -1)))
