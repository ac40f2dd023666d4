import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import cpfast


def rollouts(n, seed=0, rest=(2, 5)):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(n, 12, *rest))
    growth = np.outer(rng.uniform(0.05, 0.2, n), np.arange(1, 13))
    return truth + growth.reshape(n, 12, *[1] * len(rest)) * rng.normal(size=truth.shape), truth


def counts(pred, truth, tolerance, relative=False):
    def within(forecast, frame):
        seen = ~np.isnan(frame)
        size = math.sqrt(np.mean(frame[seen] ** 2)) if relative else 1
        return math.sqrt(np.mean((forecast - frame)[seen] ** 2)) <= tolerance * size

    flat = (each.reshape(*each.shape[:2], -1) for each in (pred, truth))
    return [[*map(within, *pair), False].index(False) for pair in zip(*flat, strict=True)]


@given(
    n=st.integers(9, 40),
    alpha=st.sampled_from(["0.1", "0.25", "0.7"]),
    tolerance=st.floats(0.1, 4),
    relative=st.booleans(),
    rest=st.sampled_from([(), (7,), (2, 3, 4)]),
)
def test_it_is_an_order_statistic_of_the_counts(n, alpha, tolerance, relative, rest):
    pred, truth = rollouts(n, n, rest)
    wanted = sorted(counts(pred, truth, tolerance, relative))[int(Fraction(alpha) * (n + 1)) - 1]
    found = cpfast.trust_horizon(pred, truth, tolerance, float(alpha), relative=relative)
    assert (found, type(found)) == (wanted, int)


@pytest.mark.parametrize(("n", "alpha", "misses"), [(20, 0.05, 1), (30, 0.1, 3), (34, 0.25, 8)])
def test_leaving_one_out_misses_exactly_its_share(n, alpha, misses):
    lasts = np.random.default_rng(n).permutation(n)
    errors = 2.0 * (np.arange(n) >= lasts[:, None])
    found = [
        cpfast.trust_horizon(np.delete(errors, i, 0), np.zeros((n - 1, n)), 1, alpha)
        for i in range(n)
    ]
    assert (lasts < found).sum() == misses


@pytest.mark.parametrize("alpha", ["0.1", "0.25", "0.4"])
@pytest.mark.parametrize("named", [False, True])
def test_with_clusters_it_is_a_weighted_quantile(alpha, named):
    rng = np.random.default_rng(0)
    clusters = rng.permutation(np.repeat(np.arange(14), rng.integers(1, 6, 14)))
    lasts = rng.permutation(len(clusters))
    errors = 2.0 * (np.arange(len(lasts)) >= lasts[:, None])
    weights = np.array([Fraction(1, 15 * int(size)) for size in np.bincount(clusters)[clusters]])
    wanted = max(h for h in lasts if weights[lasts >= h].sum() >= 1 - Fraction(alpha))
    options = {"clusters": clusters}
    if named:
        errors, options = xr.DataArray(errors, {"sample": clusters}, ("sample", "lead")), {}
    assert cpfast.trust_horizon(errors, 0 * errors, 1, float(alpha), **options) == wanted
    with pytest.warns(UserWarning, match="needs at least 19 clusters, so with 14"):
        assert cpfast.trust_horizon(errors, 0 * errors, 1, **options) == 0


def test_dated_rollouts_that_depend_on_each_other_keep_about_the_level():
    noise = np.random.default_rng(0).normal(size=(150, 200))
    levels = stats.norm.cdf(signal.lfilter([0.6], [1, -0.8], noise)[:, 100:])
    days = {"init": np.arange(100).astype("M8[D]").astype("M8[ns]")}
    misses = []
    for own in levels:  # A new rollout lasts for a uniform share of the 200 leads.
        errors = xr.DataArray(
            2.0 * (np.arange(1, 201) > 200 * own[:, None]), days, ("init", "lead")
        )
        found = (cpfast.trust_horizon(x, 0 * x, 1) for x in (errors, errors.values))
        misses.append([horizon / 200 for horizon in found])
    dated, plain = np.mean(misses, 0)
    assert 0.025 < dated < 0.055 < 0.065 < plain


def test_with_confidence_it_is_the_last_count_that_the_binomial_law_allows():
    errors = 2.0 * (np.arange(91) >= np.arange(1, 91)[:, None])
    found = cpfast.trust_horizon(errors, 0 * errors, 1, 0.1, confidence=0.95)
    # The k-th least count is too high if fewer than k of the 90 lie in the lowest tenth.
    assert stats.binom.cdf(found - 1, 90, 0.1) <= 0.05 < stats.binom.cdf(found, 90, 0.1)
    with pytest.warns(UserWarning, match="with this confidence needs at least 29"):
        assert cpfast.trust_horizon(errors[:28], 0 * errors[:28], 1, 0.1, confidence=0.95) == 0


@pytest.mark.parametrize("bad", [5.0, np.nan, np.inf])
@pytest.mark.parametrize("relative", [False, True])
def test_a_count_ends_at_the_first_bad_lead_even_if_later_ones_are_good(bad, relative):
    pred, truth = np.ones((2, 19, 6, 3))
    assert cpfast.trust_horizon(pred, truth, 0, relative=relative) == 6
    pred[4, 2, 1] = bad
    assert cpfast.trust_horizon(pred, truth, 1, relative=relative) == 2
    assert cpfast.trust_horizon(pred, truth, 1, relative=relative, mask=[True, False, True]) == 6
    truth[4, 2, 1] = np.nan
    assert cpfast.trust_horizon(pred, truth, 1, relative=relative) == 6


def test_a_lead_without_a_truth_is_not_vouched_for():
    pred, truth = np.zeros((2, 19, 6, 3))
    truth[:2, 4] = np.nan
    with pytest.warns(UserWarning, match="2 of 19 rollouts end at a lead with no truth"):
        assert cpfast.trust_horizon(pred, truth, 1) == 4
    pred[5, 1] = 9
    assert cpfast.trust_horizon(pred, truth, 1) == 1
    with pytest.raises(ValueError, match="no observation"):
        cpfast.trust_horizon(pred, truth * np.nan, 1)


def test_too_few_samples_give_zero_with_a_warning():
    with pytest.warns(UserWarning, match="needs at least 19 samples, so with 18 the horizon is 0"):
        assert cpfast.trust_horizon(np.zeros((18, 4)), np.zeros((18, 4)), 1) == 0


def test_members_are_judged_by_their_mean():
    pred, truth = rollouts(30)
    members = cpfast.Members(np.stack([pred - 1, pred + 1], 1))
    assert cpfast.trust_horizon(members, truth, 0.8) == cpfast.trust_horizon(pred, truth, 0.8) > 0


def test_narrow_types_do_not_overflow():
    pred = torch.full((19, 3, 4), 300, dtype=torch.float16)
    assert cpfast.trust_horizon(pred, -pred, 601) == 3
    assert cpfast.trust_horizon(np.full((19, 3), 10, "u1"), np.full((19, 3), 11, "u1"), 1) == 3


def test_named_arrays_are_matched_and_their_leads_found():
    plain = rollouts(30, rest=(5,))
    wanted = cpfast.trust_horizon(*plain, 0.8, 0.2)
    coords = {"lead": np.arange(12), "x": np.arange(5)}
    pred, truth = (xr.DataArray(each, coords, ("init", "lead", "x")) for each in plain)
    flipped = truth.isel(lead=slice(None, None, -1), x=slice(None, None, -1))
    assert (
        cpfast.trust_horizon(pred.transpose("x", "init", "lead"), flipped, 0.8, 0.2) == wanted > 1
    )
    with pytest.raises(ValueError, match="labels of 'lead' do not rise"):
        cpfast.trust_horizon(flipped, pred, 0.8)
    pred, truth = pred.rename(lead="tau"), truth.rename(lead="tau")
    with pytest.raises(ValueError, match="lead_dim is None"):
        cpfast.trust_horizon(pred, truth, 0.8)
    assert cpfast.trust_horizon(pred, truth, 0.8, 0.2, lead_dim="tau") == wanted


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        *(({"tolerance": each}, ValueError, "tolerance") for each in (-1, np.nan, np.inf)),
        *(({"tolerance": each}, TypeError, "one number") for each in ("1", None, np.ones(2))),
        ({"pred": cpfast.Quantiles(*np.ones((2, 20, 3)))}, TypeError, "Quantiles have no RMS"),
        ({"alpha": 1}, ValueError, "alpha"),
        ({"lead_dim": "lead"}, ValueError, "no dimension names"),
        ({"pred": np.ones(20), "truth": np.ones(20)}, ValueError, r"\[n, lead, \*rest\]"),
    ],
)
def test_bad_arguments_are_refused(change, error, words):
    arguments = {"pred": np.ones((20, 3)), "truth": np.ones((20, 3)), "tolerance": 1} | change
    with pytest.raises(error, match=words):
        cpfast.trust_horizon(**arguments)


def test_a_gpu_gives_the_same_with_one_wait(stand_in):
    pred, truth = (torch.tensor(each) for each in rollouts(40))
    mask = torch.arange(5) > 0
    wanted = cpfast.trust_horizon(pred, truth, 0.8, mask=mask)
    pred, truth = pred.cuda(), truth.cuda()
    stand_in.clear()
    assert cpfast.trust_horizon(pred, truth, 0.8, mask=mask) == wanted > 0
    assert len(stand_in.syncs) == 1
