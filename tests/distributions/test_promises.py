"""What a distribution guarantees, by exact counts and seeded simulations."""

import math
import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.stats import norm

import cpfast
from cpfast import calibrate_distribution

pytestmark = pytest.mark.filterwarnings("ignore:.*its quantile is infinite")
LEVELS = [Fraction(i, 40) for i in range(1, 40) if i != 20]


def left_out(values):
    """Cell i has the calibration samples that are left without sample i."""
    return np.stack([np.delete(values, i) for i in range(len(values))], 1)


def held(distribution, pred, truth, levels=LEVELS, **options):
    """[levels, ...]: whether the truth is on the promised side of each quantile."""
    found = np.asarray(distribution.quantile(pred, levels, **options))
    return np.array(
        [truth <= q if p > 0.5 else truth >= q for p, q in zip(levels, found, strict=True)]
    )


def promised(level):
    return max(level, 1 - level)


@pytest.mark.parametrize("count", [2, 7, 20, 41])
def test_leaving_each_sample_out_gives_exactly_the_conformal_count(count, backend):
    rng = np.random.default_rng(count)
    pred, scale = rng.normal(size=count), rng.uniform(1, 2, count)
    truth = pred + scale * rng.exponential(size=count)
    *pair, spread = (backend.put(torch.tensor(left_out(x))) for x in (pred, truth, scale))
    distribution = calibrate_distribution(*pair, scale=spread)
    counts = held(distribution, pred, truth, scale=scale).sum(1)
    assert counts.tolist() == [math.ceil(promised(level) * count) for level in LEVELS]


@pytest.mark.parametrize("accuracy", [Fraction(1, 2), Fraction(1, 7), Fraction(1, 20)])
def test_fewer_scores_keep_the_guarantee_within_the_stated_accuracy(accuracy):
    truth = np.random.default_rng(0).normal(size=64)
    distribution = calibrate_distribution(0 * left_out(truth), left_out(truth), accuracy=accuracy)
    assert len(distribution._cores[None].scores) <= 1 / accuracy + 1
    for level, count in zip(LEVELS, held(distribution, 0 * truth, truth).sum(1), strict=True):
        exact = math.ceil(promised(level) * 64)
        assert exact <= count <= exact + math.ceil(63 * accuracy)


@pytest.mark.parametrize("accuracy", [0.001, 0.1])
@pytest.mark.parametrize("sizes", [[3] * 9, [1, 2, 3, 5, 8, 1, 4, 2, 7]])
def test_leaving_each_cluster_out_keeps_the_guarantee(sizes, accuracy):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(9), sizes)
    truth = rng.normal(size=(9, 30))[clusters] + 0.3 * rng.normal(size=(len(clusters), 30))
    shares = 0
    for cluster in range(9):
        kept, new = truth[clusters != cluster], truth[clusters == cluster]
        others = {"clusters": clusters[clusters != cluster]}
        distribution = calibrate_distribution(0 * kept, kept, accuracy=accuracy, **others)
        shares += held(distribution, 0 * new, new).mean(1) / 9
        assert (distribution.samples == 8).all()
    wanted = np.array([float(promised(level)) for level in LEVELS])[:, None]
    assert (shares >= wanted - 1e-12).all()
    assert (shares - wanted).mean() < 1 / 9 + max(accuracy, 1 / 25)


@pytest.mark.parametrize("uneven", [False, True])
def test_a_weighted_table_is_that_of_a_loop_over_exact_weights(uneven):
    rng, clusters = (
        np.random.default_rng(1),
        np.repeat(np.arange(5), [1, 2, 3, 5, 4] if uneven else 3),
    )
    truth = np.where(rng.random((15, 8)) < 0.2, np.nan, rng.normal(size=(15, 8)))
    table = calibrate_distribution(np.zeros((15, 8)), truth, clusters=clusters)._cores[None].scores
    for column, entries in zip(truth.T, table.T.tolist(), strict=True):
        values, own = column[~np.isnan(column)], clusters[~np.isnan(column)]
        weights = np.array([Fraction(1, int((own == c).sum()) * len({*own})) for c in own])
        lower = [
            max(x for x in values if weights[values < x].sum() <= Fraction(i, 15)) for i in range(7)
        ]
        upper = [
            min(x for x in values if weights[values > x].sum() <= Fraction(i, 15)) for i in range(8)
        ]
        assert entries == lower + upper[::-1]


def dated(values):
    days = pd.date_range("2001-01-01", periods=len(values))
    return xr.DataArray(values, {"time": days}, ("time", "x"))


def test_dependence_in_time_widens_both_tails(tmp_path):
    series = np.random.default_rng(0).normal(size=(400, 1500))
    for i in range(1, 400):
        series[i] = 0.9 * series[i - 1] + math.sqrt(1 - 0.9**2) * series[i]
    truth, new, levels = series[:100], series[200:], [0.05, 0.2, 0.8, 0.95]
    plain, corrected = (calibrate_distribution(f(0 * truth), f(truth)) for f in (np.array, dated))
    corrected.save(tmp_path / "saved.h5")
    corrected = cpfast.Distribution.load(tmp_path / "saved.h5")
    assert "about as often" in repr(corrected)
    band = cpfast.calibrate(dated(0 * truth), dated(truth), 0.2, tails="upper")
    np.testing.assert_array_equal(corrected.quantile(new, 0.8), band.interval(new)[1])
    before, after = (held(own, 0 * new, new, levels).mean((1, 2)) for own in (plain, corrected))
    assert (before < [0.94, 0.79, 0.79, 0.94]).all()
    assert (after >= [0.95, 0.8, 0.8, 0.95]).all()
    np.testing.assert_allclose(after, after[::-1], atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"accuracy": 0.13}, {"clusters": np.arange(31) ** 2 // 99}]
)
def test_the_two_tails_are_mirror_images(options):
    truth = np.random.default_rng(0).exponential(size=(31, 5))
    truth[:4, 0], pred = np.nan, np.zeros((31, 5))
    pred[3, 1] = np.inf
    ours, mirrored = (calibrate_distribution(s * pred, s * truth, **options) for s in (1, -1))
    np.testing.assert_array_equal(
        ours.quantile(pred[0], LEVELS), -mirrored.quantile(pred[0], LEVELS)[::-1]
    )


def rain(count, cells, seed):
    rng = np.random.default_rng(seed)
    centre = rng.normal(size=(count, cells))
    return centre + 2, (centre + rng.normal(size=centre.shape)).clip(0)


def test_a_censored_fit_gives_the_chance_of_rain_at_every_forecast():
    pred, truth = rain(3000, 4, 0)
    distribution = calibrate_distribution(pred, truth, limits=(0, None), fit_scale="linear")
    centres = np.linspace(-2, 2, 9)[:, None].repeat(4, 1)
    chances = distribution.exceedance(centres + 2, 0)
    np.testing.assert_allclose(chances.mean(1), norm.cdf(centres[:, 0]), atol=0.025)
    new = rain(5000, 4, 1)
    shares = held(distribution, *new).mean((1, 2))
    assert (shares > [float(promised(level)) - 0.015 for level in LEVELS]).all()
    found = distribution.evaluate(*new, threshold=0)
    assert found.miscalibration_area < 0.01
    assert found.reliability < 5e-4


def test_leaving_each_sample_out_keeps_the_guarantee_at_both_limits():
    pred, truth = (x.clip(None, 1.5) for x in rain(400, 30, 0))
    options = {"limits": (0, 1.5)}
    fitted = cpfast.fit_scale(pred[30:], truth[30:], "linear", **options)
    counts = 0
    for i in range(30):
        kept = (np.delete(x[:30], i, 0) for x in (pred, truth))
        counts += held(
            calibrate_distribution(*kept, fit_scale=fitted, **options), pred[i], truth[i]
        )
    assert (counts.min(1) >= [math.ceil(promised(level) * 30) for level in LEVELS]).all()


def test_beyond_the_outermost_score_lies_infinity_or_the_limit():
    truth = np.arange(1.0, 10)
    with pytest.warns(UserWarning, match="level 0.01 needs at least 99 samples, so with 9"):
        found = calibrate_distribution(0 * truth, truth).quantile(0.0, [0.01, 0.1, 0.9, 0.91])
    np.testing.assert_allclose(found, [-np.inf, 1, 9, np.inf])
    limited = calibrate_distribution(0 * truth, truth, limits=(0, 20))
    with warnings.catch_warnings(action="error"):
        assert limited.quantile(0.0, [0.01, 0.99]).tolist() == [0, 20]
    chances = limited.exceedance(np.zeros(5), np.array([-1, 0, 9, 19, 20]))
    np.testing.assert_allclose(chances, [1, 0.95, 0.05, 0.05, 0])


def test_the_levels_of_left_out_truths_are_exactly_uniform_even_with_ties():
    truth = np.random.default_rng(0).poisson(2, 37).astype(float)
    for limits in (None, (0, truth.max())):
        distribution = calibrate_distribution(0 * left_out(truth), left_out(truth), limits=limits)
        found = distribution.evaluate(0 * truth[None], truth[None])
        np.testing.assert_allclose(found.observed, found.expected, atol=1e-12)
