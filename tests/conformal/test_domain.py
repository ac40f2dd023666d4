"""Quantities between limits, and on a circle."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy.stats import circmean

import cpfast
from calibration_ways import every_way


def rain(count=99):
    rng = np.random.default_rng(0)
    pred = rng.normal(size=(count, 6))
    return pred, np.clip(pred + rng.normal(size=pred.shape), 0, 2)


def wind(count=99):
    rng = np.random.default_rng(0)
    pred = rng.normal(0, 30, (count, 6))
    return pred % 360, (pred + rng.normal(0, 20, pred.shape)) % 360


def turn(difference):
    return (difference + 180) % 360 - 180


def on_arc(truth, lower, upper):
    return np.where(
        lower <= upper, (lower <= truth) & (truth <= upper), (lower <= truth) | (truth <= upper)
    )


def test_the_radius_is_the_least_that_covers_within_the_limits(tmp_path):
    pred, truth = rain()
    tried = np.sort(np.vstack([abs(truth - pred), np.zeros(6)]), 0)[:, None] + 1e-12
    covered = (np.clip(pred - tried, 0, 2) <= truth) & (truth <= np.clip(pred + tried, 0, 2))
    radius = tried[(covered.sum(1) >= 80).argmax(0), 0, np.arange(6)]
    assert (radius < cpfast.calibrate(pred, truth, 0.2).radius).all()
    for band in every_way(pred, truth, 0.2, tmp_path, limits=(0, 2)):
        lower, upper = band.interval(pred)
        np.testing.assert_allclose(
            [lower, upper], np.clip([pred - radius, pred + radius], 0, 2), atol=1e-9
        )
        result = band.evaluate(pred, truth)
        assert result.coverage == band.contains(pred, truth).mean() == 80 / 99
        assert result.mean_width == pytest.approx((upper - lower).mean())
        assert "at least 0 and at most 2" in repr(band)


@pytest.mark.parametrize(
    "options",
    [{"tails": "split"}, {"tails": "upper"}, {"guarantee": "joint"}, {"guarantee": "average"}],
    ids=str,
)
def test_counts_agree_with_the_limited_bounds(options):
    pred, truth = rain()
    band = cpfast.calibrate(pred, truth, 0.2, limits=(0, None), **options)
    lower, upper = band.interval(pred)
    inside = (lower <= truth) & (truth <= upper)
    held = inside.all(1) if band.guarantee == "joint" else inside
    assert lower.min() == 0
    assert 0.8 <= held.mean() == pytest.approx(band.evaluate(pred, truth).coverage)


def test_a_truth_outside_the_limits_is_refused():
    pred, truth = rain()
    band = cpfast.calibrate(pred, truth, limits=(0, None))
    truth[3, 1] = -0.5
    for call in (band.evaluate, lambda *given: cpfast.calibrate(*given, limits=(0, None))):
        with pytest.raises(ValueError, match=r"value -0.5, outside the limits \(0.0, None\)"):
            call(pred, truth)
    assert band.evaluate(pred, truth, mask=truth >= 0).samples == 99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limits": 0}, "limits is 0"),
        ({"limits": (1, 0)}, "first must be below"),
        ({"limits": (np.nan, 1)}, "each a number or None"),
        ({"period": 0}, "period is 0"),
        ({"period": 360, "limits": (0, 360)}, "has no limits"),
        ({"period": 360, "tails": "upper"}, "needs both of its bounds"),
    ],
)
def test_bad_domains_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cpfast.calibrate(*rain(), **options)


def test_errors_and_bounds_go_round_the_circle(tmp_path):
    pred, truth = wind()
    radius = np.sort(abs(turn(truth - pred)), 0)[89]
    for band in every_way(pred, truth, 0.1, tmp_path, period=360):
        lower, upper = band.interval(pred)
        np.testing.assert_allclose([lower, upper], np.mod([pred - radius, pred + radius], 360))
        assert (lower > upper).any()
        result = band.evaluate(pred, truth - 360)
        assert on_arc(truth, lower, upper).mean() == band.evaluate(pred, truth).coverage == 90 / 99
        assert result.mean_width == pytest.approx(2 * radius.mean())


def test_too_wide_an_arc_is_the_whole_circle():
    pred, truth = wind()
    band = cpfast.calibrate(pred, truth, 0.1, period=360, scale=1.0)
    lower, upper = band.interval(np.array([10, 10, 10, 10, 10, np.nan]), scale=100.0)
    np.testing.assert_array_equal([lower, upper], [[0] * 5 + [np.nan], [360] * 5 + [np.nan]])
    result = band.evaluate(pred, truth, scale=100.0)
    assert (result.coverage, result.mean_width) == (1, pytest.approx(360, 1e-5))


@pytest.mark.parametrize(("units", "period"), [("degree", 360), ("rad", 2 * np.pi)])
def test_an_ensemble_of_directions_gets_its_period_by_itself(units, period, tmp_path):
    pred, truth = wind()
    members = (pred[:, None] + np.random.default_rng(1).normal(0, 15, (99, 7, 6))) % 360
    centre = circmean(members, 360, axis=1)
    near = centre[:, None] + turn(members - centre[:, None])
    centre, std = near.mean(1), near.std(1, ddof=1)
    upper = (centre + np.sort(abs(turn(truth - centre)) / std, 0)[89] * std) % 360
    attrs = {"standard_name": "wind_from_direction", "units": units}
    given, observed = (
        xr.DataArray(values * period / 360, dims=dims, attrs=attrs)
        for values, dims in ((members, ("sample", "member", "x")), (truth, ("sample", "x")))
    )
    for band in every_way(cpfast.Members(given), observed, 0.1, tmp_path):
        np.testing.assert_allclose(band.interval(cpfast.Members(given))[1], upper * period / 360)


def test_meshes_keep_their_strata_and_clusters_within_limits():
    pred, truth = ([x[: 3 + i % 4] for i, x in enumerate(y)] for y in rain(60))
    options = {"guarantee": "joint", "strata": np.arange(60) % 2, "clusters": np.arange(60) // 4}
    plain, wide = (cpfast.calibrate(pred, truth, 0.2, limits=x, **options) for x in (None, (-9, 9)))
    np.testing.assert_equal((wide.radius, wide.samples), (plain.radius, plain.samples))


def test_meshes_and_each_back_end_keep_the_limits(backend):
    pred, truth = (
        [torch.tensor(x[: 3 + i % 4], device=backend.device) for i, x in enumerate(y)]
        for y in rain()
    )
    band = cpfast.calibrate(pred, truth, 0.2, guarantee="joint", limits=(0, 2))
    lower, upper = band.interval(pred)
    held = [bool(((a <= x) & (x <= b)).all()) for a, x, b in zip(lower, truth, upper, strict=True)]
    assert (min(x.min() for x in lower), max(x.max() for x in upper)) == (0, 2)
    assert np.mean(held) == band.evaluate(pred, truth).coverage == 80 / 99
