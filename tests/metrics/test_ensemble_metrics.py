"""`ensemble_metrics` against scoringrules and the definitions."""

import math

import h5py
import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpfast import Members, ensemble_metrics

NAMES = ("crps", "fair_crps", "rmse", "spread", "spread_skill")


def expected_from(members, truth, weights=1.0):
    """The members are on the last axis."""
    weights = np.broadcast_to(weights, truth.shape) * ~np.isnan(truth)
    if not (seen := weights > 0).any():
        return None
    x, y, w = members[seen].astype(float), truth[seen].astype(float), weights[seen]
    crps, fair = (
        np.average(scoringrules.crps_ensemble(y, x, estimator=name, backend="numpy"), weights=w)
        for name in ("nrg", "fair")
    )
    rmse, spread = (
        math.sqrt(np.average(each, weights=w)) for each in ((x.mean(1) - y) ** 2, x.var(1, ddof=1))
    )
    histogram = np.zeros(x.shape[1] + 1)
    for row, value, weight in zip(np.sort(x), y, w / w.sum(), strict=True):
        first, last = (row.searchsorted(value, side) for side in ("left", "right"))
        histogram[first : last + 1] += weight / (last + 1 - first)
    return len(y), [crps, fair, rmse, spread, spread / rmse], histogram


def assert_equal(found, expected, rtol=1e-9):
    if expected is None:
        assert found is None
        return
    assert found.count == expected[0]
    figures = [getattr(found, name) for name in NAMES]
    assert {type(each) for each in figures} == {float}
    np.testing.assert_allclose(figures, expected[1], rtol, 1e-12)
    np.testing.assert_allclose(found.rank_histogram, expected[2], atol=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_back_end_agrees_with_scoringrules(backend, dtype):
    rng = np.random.default_rng(0)
    members = rng.gamma(0.5, size=(6, 11, 3, 40)).round(1).astype(dtype)
    truth = rng.gamma(0.5, size=(6, 3, 40)).round(1).astype(dtype)
    truth[:, 1], weights, mask = np.nan, 1e9 * rng.random((3, 40)), rng.random(40) < 0.8
    given = Members(backend.put(members)), backend.put(truth)
    last = np.moveaxis(members, 1, -1)
    assert_equal(ensemble_metrics(*given), expected_from(last, truth), 1e-6)
    by_lead = ensemble_metrics(*given, mask=mask, weights=weights, along=1)
    assert len(by_lead) == 3
    for lead, found in enumerate(by_lead):
        assert_equal(
            found, expected_from(last[:, lead], truth[:, lead], weights[lead] * mask), 1e-6
        )


@given(st.lists(st.sampled_from([1, 2, 3, 17]), min_size=1, max_size=4), st.integers(0, 2**32))
def test_any_layout_and_axis(shape, seed):
    rng = np.random.default_rng(seed)
    shape = [size if math.prod(shape[:i]) < 40 else min(size, 2) for i, size in enumerate(shape)]

    def laid_out(array):
        order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
        return np.stack([array.transpose(order)] * 2)[1].copy().transpose(order.argsort())

    def broadcastable():
        return laid_out(rng.random([size if rng.random() < 0.6 else 1 for size in shape]))

    members, truth = rng.normal(size=(*shape, 4)), laid_out(rng.normal(size=shape))
    mask, weights, axis = broadcastable() < 0.9, broadcastable(), rng.integers(len(shape) + 1)
    mask.flat[0] = True
    given = Members(laid_out(np.moveaxis(members, -1, axis)), axis), truth
    counted = np.broadcast_to(weights * mask, shape)
    found = ensemble_metrics(*given, mask=mask, weights=weights)
    assert_equal(found, expected_from(members, truth, counted))
    along = rng.integers(len(shape))
    parts = ensemble_metrics(*given, mask=mask, weights=weights, along=along - len(shape))
    assert len(parts) == shape[along]
    for i, part in enumerate(parts):
        assert_equal(part, expected_from(*(x.take([i], along) for x in (members, truth, counted))))


def test_a_reliable_ensemble_has_a_flat_histogram_and_an_unbiased_fair_score():
    draws = np.random.default_rng(0).normal(size=(100, 5, 2000))
    metrics = ensemble_metrics(Members(draws[:, 1:]), draws[:, 0])
    assert metrics.rank_histogram == pytest.approx([0.2] * 5, abs=0.004)
    assert metrics.fair_crps == pytest.approx(math.pi**-0.5, rel=0.01)
    assert metrics.spread_skill == pytest.approx(math.sqrt(4 / 5), rel=0.01)


def test_a_perfect_ensemble_shares_its_ties():
    metrics = ensemble_metrics(Members(np.ones((2, 3), int)), np.ones(2))
    assert (metrics.crps, metrics.rmse, metrics.spread) == (0, 0, 0)
    assert math.isnan(metrics.spread_skill)
    assert metrics.rank_histogram.tolist() == [0.25] * 4


def test_named_and_stored_members(tmp_path):
    xarray = pytest.importorskip("xarray")
    rng = np.random.default_rng(0)
    members, truth = rng.normal(size=(3, 3, 3, 4)), rng.normal(size=(3, 3, 3))
    coords = {"init": [1, 2, 3], "lead": [1, 2, 3], "lat": [0.0, 40, 80]}
    pred = xarray.DataArray(members, coords, (*coords, "number")).transpose("lat", "number", ...)
    truths, areas = xarray.DataArray(truth, coords)[..., ::-1], np.cos(np.deg2rad(pred.lat))
    parts = ensemble_metrics(Members(pred, "number"), truths, weights=areas[::-1], along="lead")
    for lead, found in enumerate(parts):
        assert_equal(found, expected_from(members[:, lead], truth[:, lead], areas.values))
    with h5py.File(tmp_path / "members.h5", "w") as file:
        file["members"], file["truth"] = members, truth
        found = ensemble_metrics(Members(file["members"], -1), file["truth"])
    assert_equal(found, expected_from(members, truth))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"members": np.ones((5, 3, 2))}, r"cpfast.Members\(array, axis=1\)"),
        ({"members": Members(torch.ones(5, 4097, 2))}, "The limit is 4096"),
        ({"members": Members(np.full((5, 3, 2), np.nan))}, "every member is NaN"),
        ({"truth": np.full((5, 2), np.inf)}, "a truth is infinite"),
        ({"truth": np.full((5, 2), np.nan)}, "every truth is NaN or masked"),
        ({"truth": np.ones((5, 3))}, r"a member has shape \(5, 2\) but truth has \(5, 3\)"),
        ({"weights": np.array([1, -1])}, "weights range from -1 to 1"),
        ({"weights": np.ones(3)}, "does not broadcast"),
        ({"along": 2}, "truth has only 2 axes"),
        ({"along": "lead"}, "along is 'lead'"),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {"members": Members(np.ones((5, 3, 2))), "truth": np.ones((5, 2))}
    with pytest.raises((ValueError, TypeError), match=message):
        ensemble_metrics(**arguments | changes)
