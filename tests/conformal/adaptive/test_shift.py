from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpfast

GUARANTEES = [
    {"guarantee": "cell"},
    {"guarantee": "cell", "tails": "split"},
    {"guarantee": "joint", "over": 1},
    {"guarantee": "fraction", "fraction": 0.7, "weights": [1.0, 2.0, 3.0, 4.0]},
    {"guarantee": "l2"},
]


def shifted(scores, alpha, ratio, **options):
    scores = np.asarray(scores, dtype=float)
    return cpfast.calibrate_shifted(np.zeros_like(scores), scores, alpha, ratio=ratio, **options)


def test_the_new_sample_has_a_weight_too():
    assert shifted([1, 2, 3], 0.1, [1, 1, 1]).at(1).radius == np.inf
    assert shifted([1, 2, 3], 0.25, [1, 1, 1]).at(1).radius == 3
    assert shifted([1, 2, 3], 0.25, [1, 1, 1]).at(1.001).radius == np.inf


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, 3, np.nan, np.inf]), st.integers(0, 5))),
    st.sampled_from([0, 1, 2, 7, 10**30]),
    st.sampled_from([Fraction(1, 10), Fraction(1, 3), Fraction(7, 10)]),
    st.sampled_from([1.0, 2.0**-1060, 2.0**900]),
)
def test_against_exact_fractions(pairs, new, alpha, unit):
    pairs = [(1.5, 1), *pairs]
    seen = [(score, weight) for score, weight in pairs if not np.isnan(score)]
    needed = (1 - alpha) * (sum(weight for _, weight in seen) + new)
    enough = [r for r, _ in seen if sum(w for score, w in seen if score <= r) >= needed]
    scores, weights = zip(*pairs, strict=True)
    band = shifted(scores, alpha, np.array(weights) * unit).at(new * unit)
    assert band.radius == min(enough, default=np.inf)


@pytest.mark.parametrize("promise", GUARANTEES)
def test_equal_ratios_give_the_plain_band(promise):
    generator = torch.Generator().manual_seed(0)
    pred, truth, scale = torch.rand(3, 49, 3, 4, generator=generator)
    truth[::5, 1], truth[:, 2, 0], pred[3, 0, 0] = torch.nan, torch.nan, torch.inf
    given = {"scale": scale, "mask": torch.arange(4) != 2}
    ratio = torch.full((49,), 0.1)
    plain = cpfast.calibrate(pred, truth, 0.2, **given, **promise)
    band = cpfast.calibrate_shifted(pred, truth, 0.2, ratio=ratio, **given, **promise)
    held = band.contains(pred, truth, ratio=ratio, **given)
    assert torch.equal(held, plain.contains(pred, truth, **given))
    found = band.evaluate(pred, truth, ratio=ratio, **given)
    expected = plain.evaluate(pred, truth, **given)
    for name in ("coverage", "standard_error", "mean_width", "failed", "samples"):
        assert getattr(found, name) == pytest.approx(getattr(expected, name))
    if promise["guarantee"] != "l2":
        bounds = band.interval(pred, ratio=ratio, scale=scale)
        np.testing.assert_array_equal(bounds, plain.interval(pred, scale=scale))
        np.testing.assert_array_equal(found.coverage_along(2), expected.coverage_along(2))


@pytest.mark.parametrize("promise", GUARANTEES)
def test_leaving_one_out_covers_the_promised_weight(promise):
    """Given the set of samples, each is the new one with a chance in proportion to its ratio."""
    rng = np.random.default_rng(0)
    truth, ratio = rng.standard_t(3, (30, 3, 4)), rng.integers(1, 6, 30)
    held = 0
    for i in range(30):
        rest, one = np.arange(30) != i, slice(i, i + 1)
        band = shifted(truth[rest], 0.2, ratio[rest], **promise)
        held = held + ratio[i] * band.contains(0 * truth[one], truth[one], ratio=ratio[one])
    assert np.all(5 * held >= 4 * ratio.sum())
    assert np.all(held < 0.8 * ratio.sum() + 5 * (1 + ("tails" in promise)))


@given(st.integers(0, 10**6), st.integers(0, 9))
def test_the_average_guarantee_against_exact_fractions(seed, new):
    rng = np.random.default_rng(seed)
    scores, ratio, area = rng.random((12, 2, 5)), rng.integers(1, 5, 12), rng.integers(1, 4, 5)
    scores[rng.random(scores.shape) < 0.3], scores[0, 0] = np.nan, np.nan
    alpha = Fraction(211, 1009)  # No sum of these shares meets it exactly.
    radius = (
        shifted(scores, alpha, ratio, guarantee="average", over=2, weights=area, gaps="observed")
        .at(new)
        .radius
    )
    for group, found in zip(scores.transpose(1, 0, 2), radius.ravel(), strict=True):
        wholes = ~np.isnan(group) @ area
        allowed = alpha * int(ratio[wholes > 0].sum() + new) - new
        missed = {
            r: sum(map(Fraction, (ratio * ((group > r) @ area)).tolist(), wholes.clip(1).tolist()))
            for r in group[~np.isnan(group)]
        }
        assert found == min((r for r in missed if missed[r] <= allowed), default=np.inf)


def test_leaving_one_out_misses_the_promised_average():
    rng = np.random.default_rng(0)
    ratio = rng.integers(1, 6, 40)
    truth, missed = ratio[:, None] * rng.standard_t(3, (40, 7)), []
    for i in range(40):
        band = shifted(
            np.delete(np.abs(truth), i, 0), 0.2, np.delete(ratio, i), guarantee="average"
        )
        missed.append(np.mean(np.abs(truth[i]) > band.at(ratio[i]).radius))
    assert 0.2 - 2 * 5 / ratio.sum() < np.average(missed, weights=ratio) <= 0.2


def test_coverage_survives_a_shift_that_breaks_the_plain_band():
    rng = np.random.default_rng(0)

    def draw(n, centre):
        x = rng.normal(centre, 1, n)
        noise = rng.standard_t(4, (n, 1)) + rng.normal(size=(n, 8))
        return np.zeros((n, 8)), np.exp(x)[:, None] * noise, np.exp(x)

    fitted, found = cpfast.fit_scale(*draw(50, 0)[:2], "profile"), []
    for _ in range(60):
        (pred, truth, ratio), (new_pred, new_truth, new_ratio) = draw(300, 0), draw(20, 1)
        options = {"guarantee": "joint", "fit_scale": fitted}
        band = cpfast.calibrate_shifted(pred, truth, 0.1, ratio=ratio, **options)
        weighted = band.evaluate(new_pred, new_truth, ratio=new_ratio)
        plain = cpfast.calibrate(pred, truth, 0.1, **options).evaluate(new_pred, new_truth)
        found.append((weighted.coverage, plain.coverage))
    weighted, plain = np.mean(found, 0)
    assert 0.88 < weighted < 0.94
    assert plain < 0.75


@pytest.mark.parametrize(
    ("ratio", "options", "message"),
    [
        ([1, 1], {}, r"must be \(3,\)"),
        ([1, -1, 1], {}, "at least 0"),
        ([1, np.nan, 1], {}, "finite"),
        ([0, 0, 0], {}, "every ratio is 0"),
        ([1, 1, 1], {"mask": False}, "no observation"),
        ([1, 1, 1], {"fit_scale": "lead"}, "other samples"),
    ],
)
def test_bad_input(ratio, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shifted([[1], [2], [3]], 0.5, ratio, **options)
