"""Screening, and the difficulty that it goes by."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import false_discovery_control

import cpfast


@pytest.mark.parametrize("seed", range(5))
def test_it_is_benjamini_and_hochbergs_rule_on_conformal_p_values(seed):
    rng = np.random.default_rng(seed)
    rated, new = rng.integers(0, 20, 60), rng.integers(0, 20, 23)
    error = rated / 10 + rng.normal(size=60) / 3 - 0.2
    p_values = [(1 + ((error > 1) & (rated <= x)).sum()) / 61 for x in new]
    accepted = cpfast.screen(rated, error, new, 1, 0.15)
    assert 0 < accepted.sum() < 23
    assert (accepted == (false_discovery_control(p_values) <= 0.15)).all()


def test_leaving_one_out():
    """A single new sample is wrongly accepted in exactly ⌊α (n + 1)⌋ of the n + 1 cases."""
    rated, error = np.random.default_rng(0).random((2, 30))
    wrong = 0
    for i in np.flatnonzero(error > 0.5):
        others = np.arange(30) != i
        wrong += cpfast.screen(rated[others], error[others], rated[[i]], 0.5, Fraction(1, 5))[0]
    assert wrong == 6


def test_the_expected_bad_share():
    rated, noise = np.random.default_rng(0).normal(size=(2, 600, 130))
    shares, kept = [], []
    for own, error in zip(rated, rated + noise, strict=True):
        accepted = cpfast.screen(own[:100], error[:100], own[100:], 0.5, 0.15)
        shares.append((error[100:][accepted] > 0.5).sum() / max(1, accepted.sum()))
        kept.append(accepted.mean())
    assert 0.12 < np.mean(shares) < 0.15 + 2 * np.std(shares) / 600**0.5
    assert np.mean(kept) > 0.3


def test_labels_and_failures():
    rated = pd.Series(np.arange(40.0))
    new = pd.Series([1.0, 39.0, np.nan, np.inf], list("abcd"))
    accepted = cpfast.screen(rated, (rated / 10)[::-1], new, 2)
    assert accepted.to_dict() == {"a": True, "b": False, "c": False, "d": False}
    assert cpfast.screen(rated, 0 * rated, new, 2).tolist() == [True, True, False, False]
    assert not cpfast.screen(rated, np.nan * rated, new + 9, 2).any()


def test_refusals_and_too_few_samples():
    with pytest.raises(ValueError, match=r"^screen: difficulty .* one number for each sample"):
        cpfast.screen(np.ones((20, 2)), np.ones((20, 2)), np.ones(3), 1)
    with pytest.raises(ValueError, match="tolerance is nan"):
        cpfast.screen(np.ones(20), np.ones(20), np.ones(3), np.nan)
    with pytest.warns(UserWarning, match="at least 9"):
        assert not cpfast.screen(np.ones(8), np.zeros(8), np.ones(3), 1).any()


PRED, TRUTH = np.random.default_rng(0).normal(size=(2, 40, 3, 4))
SCALE = 1 + np.abs(PRED)


def test_difficulty_is_the_mean_width_by_weight():
    weights, pred = np.arange(4.0), PRED.copy()
    given = {"scale": SCALE, "strata": np.arange(40) % 2}
    band = cpfast.calibrate(PRED, TRUTH, 0.2, guarantee="average", weights=weights, **given)
    lower, upper = band.interval(PRED, **given)
    expected = np.nansum((upper - lower) * weights, (1, 2)) / 18
    pred[0, 0, 0] = pred[1, 0, 1] = np.nan  # The first has no weight.
    expected[1] = np.inf
    np.testing.assert_allclose(band.difficulty(pred, **given), expected)


def test_difficulty_of_one_side_of_arcs_and_of_meshes():
    band = cpfast.calibrate(PRED, TRUTH, tails="upper", scale=SCALE)
    expected = (band.radius * SCALE).mean((1, 2))
    np.testing.assert_allclose(band.difficulty(PRED, scale=SCALE), expected)
    assert band.difficulty(PRED[0], scale=SCALE[0]) == pytest.approx(expected[0])
    arcs = cpfast.calibrate(PRED % 360, TRUTH % 360, period=360)
    np.testing.assert_allclose(arcs.difficulty(PRED % 360), 2 * arcs.radius.mean())
    pred, truth, scale = (
        [x.ravel()[i % 3 :] for i, x in enumerate(each)] for each in (PRED, TRUTH, SCALE)
    )
    band = cpfast.calibrate(pred, truth, guarantee="joint", scale=scale)
    expected = [2 * band.radius.item() * x.mean() for x in scale]
    np.testing.assert_allclose(band.difficulty(pred, scale=scale), expected)


def test_difficulty_keeps_the_samples_labels():
    dims, labels = ("sample", "x", "y"), {"sample": 2 * np.arange(40)}
    pred, truth, scale = (xr.DataArray(x, labels, dims) for x in (PRED, TRUTH, SCALE))
    band = cpfast.calibrate(pred, truth, scale=scale)
    expected = 2 * (scale * band.radius).mean(["x", "y"])
    xr.testing.assert_allclose(band.difficulty(pred.T, scale=scale), expected)
