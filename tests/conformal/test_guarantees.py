"""Each guarantee against its definition in exact fractions, and the theorem itself."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpfast
from kernel_support import as_numpy

pytestmark = pytest.mark.filterwarnings("ignore:.*needs at least")

GUARANTEES = ["cell", "joint", "fraction", "average", "l2"]
FRACTION = Fraction(7, 10)


def options_for(guarantee, over=None, weights=None):
    return {
        "guarantee": guarantee,
        "over": None if guarantee == "cell" else over,
        "fraction": FRACTION if guarantee == "fraction" else None,
        "weights": None if guarantee in ("cell", "joint") else weights,
    }


def share_within(scores, weights, radius):
    observed = ~np.isnan(scores)
    return Fraction(int(weights[scores <= radius].sum()), int(weights[observed].sum()))


def defined_radius(guarantee, samples, weights, alpha):
    """The least radius at which n samples miss by at most α (n + 1) − 1 in all."""
    samples = [each for each in samples if not np.isnan(each).all()]
    if guarantee == "l2":
        samples, weights = [np.sqrt([np.nansum(weights * each**2)]) for each in samples], np.ones(1)
    for radius in sorted({score for each in samples for score in each[~np.isnan(each)]}):
        shares = [share_within(each, weights, radius) for each in samples]
        needed = FRACTION if guarantee == "fraction" else 1
        misses = [1 - share if guarantee == "average" else share < needed for share in shares]
        if sum(misses) <= alpha * (len(samples) + 1) - 1:
            return radius
    return np.inf if samples else np.nan


@pytest.mark.parametrize("guarantee", GUARANTEES)
@given(
    seed=st.integers(0, 999),
    over=st.sampled_from([(1, 2), (1,), (2,)]),
    missing=st.sampled_from([0, 0.3, 0.8]),
    weighted=st.booleans(),
    alpha=st.sampled_from([Fraction(1, 10), Fraction(1, 4), Fraction(2, 3)]),
)
def test_the_radius_meets_its_definition(backend, guarantee, seed, over, missing, weighted, alpha):
    rng = np.random.default_rng(seed)
    truth = rng.integers(0, 30, (rng.integers(1, 13), 2, 3)).astype(float)
    truth[rng.random(truth.shape) < missing] = np.nan
    truth[0, 0, 0] = 1
    options = options_for(guarantee, over, rng.integers(1, 4, (2, 3)) if weighted else None)
    band = cpfast.calibrate(backend.put(np.zeros_like(truth)), backend.put(truth), alpha, **options)
    weights = np.ones((2, 3)) if options["weights"] is None else options["weights"]
    for index in np.ndindex(band.radius.shape):
        cells = tuple(
            slice(None) if axis in (options["over"] or ()) else i for axis, i in enumerate(index, 1)
        )
        samples = [np.ravel(sample[cells]) for sample in truth]
        expected = defined_radius(guarantee, samples, np.ravel(weights[cells]), alpha)
        np.testing.assert_allclose(as_numpy(band.radius)[index], expected, rtol=1e-15)


def leave_one_out(pred, truth, alpha, scale=None, **options):
    """The mean coverage of each sample by the band of all the others."""

    def part(array, chosen):
        if isinstance(array, cpfast.Quantiles):
            return cpfast.Quantiles(array.lower[chosen], array.upper[chosen])
        return None if array is None else array[chosen]

    coverages = []
    for alone in np.eye(len(truth), dtype=bool):
        band = cpfast.calibrate(
            part(pred, ~alone), truth[~alone], alpha, scale=part(scale, ~alone), **options
        )
        coverages.append(
            band.evaluate(part(pred, alone), truth[alone], scale=part(scale, alone)).coverage
        )
    return np.mean(coverages)


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize("over", [None, 1, (1, 3)])
@pytest.mark.parametrize("count", [20, 27])
def test_leave_one_out_coverage_is_exactly_the_rank(guarantee, over, count):
    """Each sample in turn is the new one, which is all that exchangeability says."""
    rng = np.random.default_rng(count)
    pred, truth = rng.standard_t(2, (2, count, 2, 3, 4))
    scale = rng.random(pred.shape) + 0.1
    coverage = leave_one_out(pred, truth, 0.1, scale, **options_for(guarantee, over))
    if guarantee == "average":
        assert 0.9 - 1e-12 <= coverage <= 0.9 + 2 / count
    else:
        assert coverage == pytest.approx(math.ceil(count * 0.9 - 1e-9) / count, abs=1e-12)


@pytest.mark.parametrize("guarantee", GUARANTEES[1:])
@pytest.mark.parametrize("tails", ["symmetric", "split", "lower", "upper"])
@pytest.mark.parametrize("quantiles", [False, True])
def test_leave_one_out_with_gaps_failures_and_weights(guarantee, tails, quantiles):
    rng = np.random.default_rng(0)
    pred = np.zeros((30, 4, 5))
    truth = rng.standard_t(2, pred.shape) * rng.lognormal(size=(30, 1, 1))
    # The worst samples are the least observed, which would mislead a plain pooled rank.
    worst = np.argsort(np.abs(truth).mean((1, 2)))[-8:]
    truth[worst, 1:] = np.nan
    pred[3, 0, 0] = np.nan
    pred = cpfast.Quantiles(pred - 1, np.ones_like(pred)) if quantiles else pred
    options = options_for(guarantee, weights=rng.random((4, 5))) | {"tails": tails}
    options["mask"] = np.arange(5) != 2
    if guarantee == "l2" and (quantiles or tails != "symmetric"):
        with pytest.raises(ValueError, match="ball"):
            cpfast.calibrate(pred, truth, **options)
    else:
        assert 0.8 - 1e-12 <= leave_one_out(pred, truth, 0.2, **options) < 0.99


def test_average_is_the_pooled_rank():
    truth = np.random.default_rng(0).random((19, 7, 11))
    band = cpfast.calibrate(np.zeros_like(truth), truth, 0.07, guarantee="average")
    assert (
        band.radius.item() == np.sort(truth, axis=None)[math.ceil(77 * 20 * Fraction(93, 100)) - 1]
    )


def test_average_stays_safe_when_samples_share_no_common_size():
    rng = np.random.default_rng(0)
    truth = rng.random((40, 400))
    truth[rng.random(truth.shape) < rng.random((40, 1))] = np.nan
    band = cpfast.calibrate(np.zeros_like(truth), truth, 0.1, guarantee="average")
    missed = sum(1 - share_within(each, np.ones(400), band.radius) for each in truth)
    assert Fraction(3) < missed <= Fraction(31, 10)


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize("over", [None, 1, (2, 3)])
def test_evaluate_and_contains_follow_from_the_bounds(backend, guarantee, over):
    rng = np.random.default_rng(1)
    pred, truth, test = rng.normal(size=(3, 30, 2, 3, 4)).astype(np.float32)
    weights, mask = rng.integers(1, 5, (2, 3, 4)), np.arange(4) != 1
    options = options_for(guarantee, over, weights)
    band = cpfast.calibrate(backend.put(pred), backend.put(truth), 0.3, mask=mask, **options)
    result = band.evaluate(backend.put(pred), backend.put(test))
    axes = (
        () if guarantee == "cell" else (1, 2, 3) if over is None else np.atleast_1d(over).tolist()
    )
    weights = mask * (np.ones_like(weights) if options["weights"] is None else weights)

    def total(values):
        return (values * weights).sum(tuple(axes), keepdims=True)

    if guarantee == "l2":
        event = np.sqrt(total((pred - test) ** 2)) <= as_numpy(band.radius)
        event &= total(np.ones_like(pred)) > 0
    else:
        lower, upper = (as_numpy(each, np.float64) for each in band.interval(backend.put(pred)))
        assert np.isnan(lower[..., 1]).all()
        within = (lower <= test) & (test <= upper)
        share = total(within) / total(np.ones_like(pred)).clip(min=1)
        event = (
            share if guarantee == "average" else share >= (0.7 if guarantee == "fraction" else 1)
        )
        assert result.mean_width == pytest.approx(np.nanmean(upper - lower), rel=1e-6)
        np.testing.assert_allclose(
            as_numpy(result.coverage_by_cell), np.where(mask, within.mean(0), np.nan)
        )
        np.testing.assert_allclose(
            as_numpy(result.width_by_cell), (upper - lower).mean(0), rtol=1e-6
        )
        np.testing.assert_allclose(
            as_numpy(result.width_along(2)), np.nanmean(upper - lower, (0, 1, 3)), rtol=1e-6
        )
    seen = np.broadcast_to(total(np.ones_like(pred)) > 0, event.shape)
    by_sample = event.sum((1, 2, 3)) / seen.sum((1, 2, 3))
    assert result.coverage == pytest.approx(by_sample.mean())
    assert result.standard_error > by_sample.std(ddof=1) / math.sqrt(30)
    expected = within if guarantee == "average" else event.squeeze(tuple(axes))
    np.testing.assert_array_equal(
        as_numpy(band.contains(backend.put(pred), backend.put(test))), expected
    )
    if 1 not in axes:
        np.testing.assert_allclose(
            as_numpy(result.coverage_along(1)), event.sum((0, 2, 3)) / seen.sum((0, 2, 3))
        )
    elif guarantee != "l2":
        np.testing.assert_allclose(
            as_numpy(result.coverage_along(1)), within[..., mask].mean((0, 2, 3))
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guarantee": "all"}, "guarantee is 'all'"),
        ({"over": 1}, "over has no meaning"),
        ({"guarantee": "joint", "over": 0}, "axis 0 holds the samples"),
        ({"guarantee": "joint", "over": (1, -2)}, "different field axes"),
        ({"guarantee": "joint", "over": 3}, "from 1 to 2"),
        ({"guarantee": "joint", "fraction": 0.9}, "fraction has no meaning"),
        ({"guarantee": "fraction"}, "needs a share"),
        ({"guarantee": "fraction", "fraction": 90}, "fraction is 90"),
        ({"guarantee": "joint", "weights": np.ones(3)}, "weights has no meaning"),
        ({"guarantee": "l2", "weights": -np.ones(3)}, "at least 0"),
        ({"guarantee": "l2", "weights": np.ones(2)}, "does not broadcast"),
        ({"tails": "both"}, "tails is 'both'"),
        ({"mask": np.ones(2, bool)}, r"mask has shape \(2,\)"),
    ],
)
def test_options_that_would_mislead_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cpfast.calibrate(np.zeros((20, 2, 3)), np.ones((20, 2, 3)), **options)
