"""Samples that belong together stay on one side of every split that a fit makes."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import cpfast
from cpfast.fits import network
from cpfast.fits.corrected import training
from cpfast.fits.relations import Relations
from cpfast.samples.gather import gather
from cpfast.samples.shared_frames import describe_frames, linked, telling_hashes

FIELD = (2, 1, 16)


def wandering(rng, n, rho, field=FIELD):
    values = rng.normal(size=(n, *field))
    for i in range(1, n):
        values[i] = rho * values[i - 1] + (1 - rho**2) ** 0.5 * values[i]
    return values


def near_copies(rng, n, field=FIELD):
    return rng.normal(size=(n // 5, *field)).repeat(5, 0) + 0.01 * rng.normal(size=(n, *field))


def windows(trajectories, length):
    cut = np.lib.stride_tricks.sliding_window_view(trajectories, length, 1)
    return np.moveaxis(cut, -1, 2).reshape(-1, length, *trajectories.shape[2:])


def dated(values):
    times = {"time": pd.date_range("2001-01-01", periods=len(values))}
    return xr.DataArray(values, times, ("time", "lead", "channel", "x"))


def split(truth, pred=None, **others):
    """The rows that fit, the rows that are left, and the batch of those."""
    rows = np.arange(len(truth), dtype=float)
    batch = gather(0 * truth if pred is None else pred, truth, ratio=rows, **others).whole()
    first, _, rest = Relations.of(batch, None).split(batch)
    return first.ratio.long().numpy(), rest.ratio.long().numpy(), rest


def same_groups(first, second):
    return np.array_equal(*(np.equal.outer(x, x) for x in map(np.asarray, (first, second))))


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(3, 30), st.integers(1, 3), st.integers(1, 7))
def test_clusters_are_the_connected_components_in_batches_of_any_size(seed, n, length, rows):
    rng = np.random.default_rng(seed)
    chosen, names = rng.integers(0, 4 * n, (n, length)), rng.integers(0, 4 * n, n)
    frames = torch.tensor(rng.normal(size=(4 * n, 16))[chosen])
    described = torch.cat([describe_frames(part) for part in frames.split(rows)])
    chosen = chosen[:, (chosen != chosen[0]).any(0)]
    shares = np.equal.outer(chosen, chosen).any((1, 3)) | np.equal.outer(names, names)
    count, expected = connected_components(shares)
    found = linked(telling_hashes(described), torch.tensor(names))
    assert found is None if count == n else same_groups(found, expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.exponential(size=(90, *FIELD)) * (rng.random((90, 2, 1, 1)) > 0.6),
        lambda rng: rng.poisson(0.05, (90, *FIELD)) / 25.4,
        lambda rng: rng.integers(0, 30, 90) / 7,
        lambda rng: rng.normal(size=(900, 2)).round(1),
        lambda rng: np.where([[[0]], [[1]]], rng.normal(size=(90, *FIELD)), rng.normal(size=16)),
        lambda rng: np.hstack([rng.random((3, 1, 16)).repeat(30, 0), rng.random((90, 15, 16))]),
    ],
    ids=["dry days", "sparse counts", "few-valued", "rounded", "one start", "three boundaries"],
)
def test_what_recurs_by_nature_links_nothing(draw):
    truth = draw(rng := np.random.default_rng(0))
    first, _, rest = split(truth, np.broadcast_to(rng.random(truth.shape[1:]), truth.shape))
    assert (len(first), rest.clusters, rest.dates) == (len(truth) // 3, None, None)


@pytest.mark.parametrize("field", [(), (3,), (64,), FIELD])
@pytest.mark.parametrize("errors_in", ["pred", "truth", "both"])
def test_copies_are_clusters(field, errors_in):
    rng = np.random.default_rng(0)
    labels = rng.permutation(60) % 20
    pred, truth = rng.normal(size=(2, 20, *field))[:, labels]
    if field:
        pred, truth = pred * (errors_in != "truth"), truth * (errors_in != "pred")
    first, others, rest = split(truth, pred)
    assert (len(first), len(others)) == (18, 42)
    assert not {*labels[first]} & {*labels[others]}
    assert same_groups(rest.clusters, labels[others])


@pytest.mark.parametrize("frame", [(3,), (16,), (1, 16)])
@pytest.mark.parametrize("leads", [1, 3])
def test_windows_of_a_trajectory_are_a_cluster_in_any_order(frame, leads):
    rng = np.random.default_rng(0)
    cut, kept = windows(rng.normal(size=(9, 8, *frame)), leads + 1), []
    for order in (np.arange(len(cut)), rng.permutation(len(cut))):
        history = {"history": cut[order, :1].astype(np.float32)} if leads == 1 else {}
        first, others, rest = split(cut[order, 1:], **history)
        labels = order // (8 - leads)
        assert len({*labels[first]} - {*labels[others]}) == 3
        assert same_groups(rest.clusters, labels[others])
        kept.append(order[others])
    np.testing.assert_array_equal(*kept)


def test_the_size_of_a_cluster_does_not_decide_its_side():
    rng, labels = np.random.default_rng(0), np.repeat(range(3), [20, 1, 1])
    taken = [0 in split(rng.normal(size=22), clusters=labels)[0] for _ in range(200)]
    assert np.mean(taken) == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("label", [np.asarray, dated])
def test_windows_of_one_series_are_split_where_they_share_no_frame(label):
    truth = windows(np.random.default_rng(0).normal(size=(1, 39, 1, 16)), 10)
    first, others, rest = split(label(truth))
    assert np.abs(np.subtract.outer(first, others)).min() == 10
    assert rest.clusters is None
    assert rest.dates is not None


def test_samples_that_cannot_be_parted_are_refused():
    rng = np.random.default_rng(0)
    truth = rng.permutation(windows(rng.normal(size=(1, 60, 1, 16)), 20))
    with pytest.raises(ValueError, match="none is left to set the radius"):
        cpfast.calibrate(0 * truth, truth, fit_scale="lead")


@pytest.mark.parametrize("label", [np.asarray, dated])
@pytest.mark.parametrize("draw", [near_copies, lambda rng, n: wandering(rng, n, 0.9)])
def test_dependent_samples_are_split_in_blocks(label, draw):
    first, others, rest = split(label(draw(np.random.default_rng(0), 150)))
    assert len(others) == np.ptp(others) + 1 >= 100
    assert np.abs(np.subtract.outer(first, others)).min() >= 5
    if label is dated:
        assert first.min() == 0
    else:
        assert rest.season is None
        np.testing.assert_array_equal(rest.dates, others)


def test_independent_samples_keep_their_split_with_dates_or_clusters_of_one():
    truth = np.random.default_rng(0).normal(size=(60, *FIELD))
    for found in (split(dated(truth)), split(truth, clusters=range(60))):
        np.testing.assert_array_equal(found[0], split(truth)[0])


@pytest.mark.parametrize("field", [(), (2, 1, 4), FIELD])
@pytest.mark.parametrize("shape", [np.positive, np.abs, lambda errors: errors + 1])
def test_samples_sorted_by_difficulty_keep_their_split(field, shape):
    rng = np.random.default_rng(0)
    for _ in range(5):
        truth = (shape(rng.normal(size=(*field, 90))) * rng.lognormal(size=90)).T
        order = np.abs(truth).reshape(90, -1).mean(1).argsort()
        np.testing.assert_array_equal(order[split(truth[order])[0]], split(truth)[0])


def test_no_stratum_is_lost_to_the_fit():
    rng, strata = np.random.default_rng(0), np.arange(120) // 30
    biased = rng.normal(size=(120, *FIELD)) + 3 * rng.normal(size=(4, *FIELD))[strata]
    assert split(biased, strata=strata)[2].dates is None
    others = split(dated(wandering(rng, 120, 0.9)), strata=strata)[1]
    assert np.bincount(strata[others], minlength=4).min() >= 20


@pytest.mark.parametrize("clusters", [None, np.arange(100) // 5, np.arange(100) // 50])
def test_a_fit_is_judged_on_samples_whose_twins_it_has_not_seen(clusters):
    truth = near_copies(np.random.default_rng(0), 100)
    relations = Relations.of(gather(0 * truth, truth, clusters=clusters).whole(), None)
    folds = relations.folds(relations.order)
    assert len(folds.held_out) == 20
    assert not {*(folds.training // 5).tolist()} & {*(folds.held_out // 5).tolist()}
    halves = [{*(folds.training[folds.halves == half] // 5).tolist()} for half in range(2)]
    assert len(halves[0] & halves[1]) <= 1 < min(map(len, halves))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("draw", "n", "least"),
    [(near_copies, 100, 0.85), (lambda rng, n: wandering(rng, n, 0.95), 150, 0.84)],
)
def test_a_corrected_band_covers_on_dependent_samples(monkeypatch, draw, n, least):
    monkeypatch.setattr(network, "_STEPS", 8)
    monkeypatch.setattr(training, "_MOST_ITERATIONS", 30)
    rng, found = np.random.default_rng(0), []
    for _ in range(3):
        pred, new = draw(rng, n), rng.normal(size=(2, 100, *FIELD))
        band = cpfast.calibrate(pred, pred + draw(rng, n), 0.1, fit_scale="corrected")
        found.append(band.evaluate(new[0], new.sum(0)).coverage)
    assert "about" in repr(band)
    assert least < np.mean(found) < 0.97
