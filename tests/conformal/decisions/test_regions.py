"""Regions against exact counts, and against a search written by hand."""

import warnings
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xarray as xr

import cpfast
from cpfast import plots

RNG = np.random.default_rng(0)
PRED, NOISE = RNG.normal(size=(2, 40, 2, 6))
SCALE = RNG.uniform(0.5, 2, PRED.shape)
TRUTH = PRED + SCALE * NOISE
LIMIT = 2.0  # About one sample in five passes it nowhere.
BOTH = pytest.mark.parametrize("guarantee", ["joint", "average"])


def held(guarantee, inside, passing, weights=1):
    """The event, or the share, for one sample."""
    if not passing.any():
        return Fraction(1)
    share = Fraction(int((weights * (inside & passing)).sum()), int((weights * passing).sum()))
    return share if guarantee == "average" else Fraction(int(share == 1))


def least_radius(guarantee, scores, passing, alpha, weights=1):
    """The first radius at which the losses, and 1 for the new sample, are within α (n + 1)."""
    for radius in [-np.inf, *np.sort(np.concatenate([x.ravel() for x in scores]))]:
        pairs = zip(scores, passing, strict=True)
        loss = sum(1 - held(guarantee, x <= radius, own, weights) for x, own in pairs)
        if loss + 1 <= Fraction(str(alpha)) * (len(scores) + 1):
            return radius
    return np.inf


@BOTH
@pytest.mark.parametrize("side", ["above", "below"])
def test_the_radius_is_the_least_that_will_do(guarantee, side, backend):
    sign = 1 if side == "above" else -1
    pred, truth, scale = (torch.tensor(x, device=backend.device) for x in (PRED, TRUTH, SCALE))
    region = cpfast.calibrate_region(
        sign * pred, sign * truth, sign * LIMIT, 0.2, guarantee=guarantee, side=side, scale=scale
    )
    scores, passing = (LIMIT - PRED) / SCALE, TRUTH > LIMIT
    radius = least_radius(guarantee, scores, passing, 0.2)
    assert not passing.any((1, 2)).all()
    assert region.radius.item() == radius
    assert (region.mask(sign * pred, scale=scale).cpu().numpy() == (scores <= radius)).all()
    result = region.evaluate(sign * pred, sign * truth, scale=scale)
    shares = [held(guarantee, *pair) for pair in zip(scores <= radius, passing, strict=True)]
    expected = float(np.mean(shares)), (scores <= radius).mean(), passing.mean()
    assert (result.coverage, result.area, result.true_area) == pytest.approx(expected)


@BOTH
def test_leaving_one_out(guarantee):
    total = 0
    for i in range(40):
        others = np.arange(40) != i
        region = cpfast.calibrate_region(
            PRED[others], TRUTH[others], LIMIT, 0.2, guarantee=guarantee
        )
        total += held(guarantee, region.mask(PRED[i]), TRUTH[i] > LIMIT)
    assert total == 32 if guarantee == "joint" else 32 <= total <= 34


@BOTH
def test_new_samples_are_covered_at_the_level(guarantee):
    """Each position on axis 1 is a trial of its own."""
    pred, noise = np.random.default_rng(1).normal(size=(2, 49, 1000, 12))
    truth = pred + noise + noise[..., :1]
    region = cpfast.calibrate_region(pred[:29], truth[:29], 2, 0.2, guarantee=guarantee, over=2)
    passing = truth[29:] > 2
    missed = (passing & ~region.mask(pred[29:])).sum(2) / passing.sum(2).clip(1)
    loss = (missed > 0 if guarantee == "joint" else missed).mean()
    assert (0.188 if guarantee == "joint" else 0.16) < loss < 0.212
    assert region.evaluate(pred[29:], truth[29:]).coverage == pytest.approx(1 - loss)


@BOTH
def test_samples_with_gaps_are_left_out_but_not_those_that_never_pass(guarantee):
    truth = TRUTH.copy()
    truth[:5, 0, 0] = truth[:, 1, 5] = np.nan
    region = cpfast.calibrate_region(PRED, truth, LIMIT, 0.2, guarantee=guarantee)
    assert region.radius == least_radius(guarantee, LIMIT - PRED[5:], truth[5:] > LIMIT, 0.2)
    assert "35 calibration samples" in repr(region)
    assert not region.mask(PRED + 99)[:, 1, 5].any()


def test_weights_and_a_mask():
    weights, mask = np.arange(6), np.array([[True], [True]]) & (np.arange(6) != 3)
    region = cpfast.calibrate_region(
        PRED, TRUTH, 1, 0.2, guarantee="average", weights=weights, mask=mask
    )
    passing = (TRUTH > 1) & mask & (weights > 0)
    assert region.radius == least_radius("average", 1 - PRED, passing, 0.2, weights)
    result, inside = region.evaluate(PRED, TRUTH), region.mask(PRED)
    shares = [held("average", *pair, weights) for pair in zip(inside, passing, strict=True)]
    assert result.coverage == pytest.approx(float(np.mean(shares)))
    assert result.area_ratio == pytest.approx((inside * weights).sum() / (passing * weights).sum())


@BOTH
def test_meshes_with_strata(guarantee):
    pred, truth = ([x.ravel()[i % 5 :] for i, x in enumerate(each)] for each in (PRED, TRUTH))
    strata = np.arange(40) % 2
    region = cpfast.calibrate_region(pred, truth, LIMIT, 0.2, guarantee=guarantee, strata=strata)
    for label in (0, 1):
        scores, passing = [LIMIT - x for x in pred[label::2]], [x > LIMIT for x in truth[label::2]]
        assert region.radius[label] == least_radius(guarantee, scores, passing, 0.2)
    pairs = zip(region.mask(pred, strata=strata), truth, strict=True)
    shares = [held(guarantee, inside, x > LIMIT) for inside, x in pairs]
    result = region.evaluate(pred, truth, strata=strata)
    assert result.coverage == pytest.approx(float(np.mean(shares)))
    assert result.true_area == pytest.approx((np.concatenate(truth) > LIMIT).mean())


@BOTH
def test_copies_in_a_cluster_count_once(guarantee):
    pred, truth = (x.repeat(3, 0) for x in (PRED, TRUTH))
    options = {"guarantee": guarantee, "clusters": np.arange(120) // 3}
    radius = least_radius(guarantee, LIMIT - PRED, TRUTH > LIMIT, 0.2)
    assert cpfast.calibrate_region(pred, truth, LIMIT, 0.2, **options).radius == radius


@BOTH
def test_dependence_in_time_is_found(guarantee):
    pred, steps = np.random.default_rng(2).normal(size=(2, 300, 40))
    drift = np.stack([0.9 ** np.arange(i, -1, -1) @ steps[: i + 1] for i in range(300)])
    days = {"init": np.datetime64("2001-01-01", "ns") + np.arange(300) * np.timedelta64(1, "D")}
    arrays = (xr.DataArray(x, days, ("init", "x")) for x in (pred, pred + drift + drift[:, :1]))
    region = cpfast.calibrate_region(*arrays, 4, 0.1, guarantee=guarantee)
    assert "about 90%" in repr(region)


def test_failed_forecasts_are_in_the_region_and_cost_nothing():
    pred = PRED.copy()
    pred[:15] = np.nan
    region = cpfast.calibrate_region(pred, TRUTH, LIMIT, 0.2)
    assert region.radius == least_radius(
        "joint", np.nan_to_num(LIMIT - pred, nan=-1e9), TRUTH > LIMIT, 0.2
    )
    assert region.mask(pred)[:15].all()
    assert region.evaluate(pred[:15], TRUTH[:15]).coverage == 1


@BOTH
def test_too_rare_an_event_and_too_few_samples(guarantee):
    with pytest.warns(UserWarning, match="an empty region keeps the guarantee"):
        region = cpfast.calibrate_region(PRED, TRUTH, 50, 0.2, guarantee=guarantee)
    assert not region.mask(PRED).any()
    assert region.evaluate(PRED, TRUTH).coverage == 1
    with pytest.warns(UserWarning, match="needs at least 19"):
        region = cpfast.calibrate_region(PRED[:5], TRUTH[:5], 50, guarantee=guarantee)
    assert region.mask(PRED).all()


def test_log_scores_limits_and_quantiles():
    expected = cpfast.calibrate_region(PRED, TRUTH, 1, 0.2).mask(PRED)
    region = cpfast.calibrate_region(np.exp(PRED), np.exp(TRUTH), np.e, 0.2, score="log")
    assert (region.mask(np.exp(PRED)) == expected).all()
    rain = cpfast.calibrate_region(PRED - 1, (TRUTH - 1).clip(0), 0, 0.2, limits=(0, None))
    assert (rain.mask(PRED - 1) == expected).all()
    pair = cpfast.Quantiles(PRED - SCALE, PRED)
    assert (cpfast.calibrate_region(pair, TRUTH, 1, 0.2).mask(pair) == expected).all()


def test_a_fit_sees_the_real_truth():
    truth = 3 * PRED + 5 + NOISE / 100
    region = cpfast.calibrate_region(PRED, truth, 7, 0.2, fit_scale="linear")
    np.testing.assert_allclose(region.fitted_scale.corrected(PRED), truth, atol=0.1)
    assert (region.mask(PRED) == (truth > 7))[np.abs(truth - 7) > 0.3].all()


@BOTH
def test_a_budget_changes_nothing(guarantee, tmp_path):
    pred, noise, limits = np.random.default_rng(3).normal(size=(3, 30, 40, 50))
    members = np.stack([pred, pred + (pred > 0) * noise[::-1]], 1)
    options = {"guarantee": guarantee, "over": 2}
    given = cpfast.Members(members), pred + noise
    whole = cpfast.calibrate_region(*given, limits[0] + 1, 0.2, **options)
    budget = "100kB" if guarantee == "joint" else "8MB"
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["members"], file["truth"] = members, pred + noise
        stored = cpfast.Members(file["members"]), file["truth"]
        read = cpfast.calibrate_region(*stored, limits[0] + 1, 0.2, max_memory=budget, **options)
        result = read.evaluate(*stored, max_memory="1MB")
    np.testing.assert_array_equal(read.radius, whole.radius)
    assert repr(result) == repr(whole.evaluate(*given))


def named(values):
    return xr.DataArray(values, {"lead": [1, 2], "x": np.arange(6.0)}, ("sample", "lead", "x"))


def stored_region():
    limits = xr.DataArray([-1.0, -2.0], {"lead": [2, 1]})
    options = {"guarantee": "average", "side": "below", "over": "x"}
    return cpfast.calibrate_region(named(PRED), named(TRUTH), limits, 0.2, **options)


def test_thresholds_by_label_through_a_file_and_for_a_part(tmp_path):
    stored_region().save(tmp_path / "region.h5")
    radii = [
        least_radius("average", PRED[:, i] - limit, TRUTH[:, i] < limit, 0.2)
        for i, limit in enumerate((-2, -1))
    ]
    expected = named(PRED + np.array([[2], [1]]) <= np.array(radii)[:, None])
    for path in (tmp_path / "region.h5", Path(__file__).parents[2] / "fixtures" / "region-v4.h5"):
        region = cpfast.Region.load(path)
        assert repr(region) == repr(stored_region())
        xr.testing.assert_equal(region.mask(named(PRED)), expected)
    xr.testing.assert_equal(region.mask(named(PRED).sel(lead=[2])), expected.sel(lead=[2]))
    assert region.threshold.values[:, 0].tolist() == [-2, -1]
    with pytest.raises(ValueError, match="splits its groups"):
        region.mask(named(PRED).sel(x=[0, 1, 2, 3, 4]))
    with pytest.raises(ValueError, match=r"holds a cpfast\.region"):
        cpfast.Band.load(tmp_path / "region.h5")


def test_several_fields_and_alphas():
    regions = cpfast.calibrate_region(
        {"u": PRED, "v": -PRED}, {"u": TRUTH, "v": -TRUTH}, {"u": 1, "v": -1}, [0.1, 0.2],
        side={"u": "above", "v": "below"},
    )  # fmt: skip
    radii = [least_radius("joint", 1 - PRED, TRUTH > 1, alpha) for alpha in (0.1, 0.2)]
    assert [[x.radius.item() for x in own] for own in regions.values()] == [radii, radii]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threshold": np.nan}, "no finite value"),
        ({"threshold": None}, "no threshold"),
        ({"threshold": "hot"}, "threshold"),
        ({"threshold": PRED}, "subtract it"),
        ({"guarantee": "cell"}, "'joint' or 'average'"),
        ({"side": "over"}, "'above' or 'below'"),
        ({"tails": "lower"}, "side="),
        ({"period": 360}, "circle"),
        ({"limits": (0, None)}, "outside the limits"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=f"^calibrate_region: .*{message}"):
        cpfast.calibrate_region(PRED, TRUTH, **{"threshold": 1} | changes)


@pytest.mark.parametrize("space", [2, (1, 2)])
def test_the_picture_counts_the_misses(space):
    region = cpfast.calibrate_region(PRED, TRUTH, 1, 0.4, guarantee="average")
    missed = ((TRUTH > 1) & ~region.mask(PRED)).sum((1, 2))
    row = int(missed.argmax())
    with warnings.catch_warnings(action="error"):
        figure = plots.plot_region(region, PRED, TRUTH, sample=row, space=space)
    assert f"misses {missed[row]} of the {(TRUTH[row] > 1).sum()} passing" in figure.get_suptitle()
