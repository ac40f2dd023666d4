"""Samples that lack some of a group's truths."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpfast
from calibration_ways import every_way, streamed

GUARANTEES = {
    "joint": {"guarantee": "joint"},
    "l2": {"guarantee": "l2"},
    "weighted l2": {"guarantee": "l2", "weights": np.array([1.0, 2, 3])},
    "fraction": {"guarantee": "fraction", "fraction": 0.7},
    "average": {"guarantee": "average"},
    "scored": {"guarantee": "joint", "score": "log"},
}
each_guarantee = pytest.mark.parametrize("options", GUARANTEES.values(), ids=GUARANTEES)


def growing(count, seed=0):
    """Errors [count, 10 leads, 3] that grow with the lead, above a prediction of 1."""
    errors = np.random.default_rng(seed).random((count, 10, 3)) * np.arange(1, 11)[:, None]
    return np.ones_like(errors), 1 + errors


@each_guarantee
def test_samples_that_lack_their_last_leads_do_not_count(options, tmp_path):
    pred, truth = growing(60)
    for row in range(25, 60):
        truth[row, 1 + row % 9 :] = np.nan
    whole = cpfast.calibrate(pred[:25], truth[:25], 0.1, **options)
    tensors = cpfast.calibrate(torch.tensor(pred), torch.tensor(truth), 0.1, **options)
    masked = cpfast.calibrate(pred, np.nan_to_num(truth), 0.1, mask=~np.isnan(truth), **options)
    for band in (*every_way(pred, truth, 0.1, tmp_path, **options), tensors, masked):
        assert (band.radius.item(), band.samples.item()) == (whole.radius.item(), 25)
        assert "for samples like those that had no gaps" in repr(band)
    observed = cpfast.calibrate(pred, truth, 0.1, gaps="observed", **options)
    assert observed.samples.item() == 60
    assert observed.radius < whole.radius


@each_guarantee
@pytest.mark.parametrize("gaps", ["whole", "observed"])
def test_leaving_each_sample_out_keeps_its_promise(options, gaps):
    pred, truth = growing(40)
    truth[20:, 5:] = np.nan
    tested = 20 if gaps == "whole" else 40
    held = [
        cpfast.calibrate(pred[1:], np.delete(truth, row, 0), 0.1, gaps=gaps, **options)
        .evaluate(pred[:1], truth[row : row + 1])
        .coverage
        for row in range(tested)
    ]
    if options["guarantee"] == "average":
        assert 0.9 <= np.mean(held) <= 0.96
    else:
        assert sum(held) == 0.9 * tested


@pytest.mark.parametrize("gaps", ["whole", "observed"])
@pytest.mark.parametrize("over", [None, 1], ids=["field", "leads"])
def test_cells_that_no_sample_observed_get_no_bounds(gaps, over, tmp_path):
    pred, truth = growing(30)
    truth[:, 5:] = np.nan
    radius = np.sort(np.nanmax(truth - pred, over or (1, 2)), 0)[27]
    for band in every_way(pred, truth, 0.1, tmp_path, guarantee="joint", gaps=gaps, over=over):
        upper = band.interval(pred[0])[1]
        assert np.isnan(upper[5:]).all()
        np.testing.assert_allclose(upper[:5], 1 + radius + np.zeros((5, 3)))
        assert ("gaps like these" in repr(band)) == (gaps == "observed")


def test_scattered_gaps_are_refused_by_name():
    pred, truth = growing(100)
    truth[np.random.default_rng(0).random(truth.shape) < 0.5] = np.nan
    for calibrate in (cpfast.calibrate, streamed):
        with pytest.raises(ValueError, match=r"only 0 have a truth in every cell.*gaps='observed'"):
            calibrate(pred, truth, 0.1, guarantee="l2")
    with pytest.raises(ValueError, match="gaps has no meaning for guarantee 'cell'"):
        cpfast.calibrate(pred, truth, gaps="observed")
    with pytest.raises(ValueError, match="gaps is 'all'"):
        cpfast.calibrate(pred, truth, guarantee="l2", gaps="all")


def test_a_group_with_no_whole_sample_is_infinite():
    pred, truth = growing(30)
    truth[::2, 0, 0] = truth[1::2, 0, 1] = np.nan
    with pytest.warns(UserWarning, match="in 1 of 10 groups, too few samples"):
        radius = cpfast.calibrate(pred, truth, 0.1, guarantee="joint", over=2).radius
    assert np.isinf(radius.ravel()).tolist() == [True] + [False] * 9


@pytest.mark.filterwarnings("ignore:.*infinite")
@given(st.integers(0, 999), st.sampled_from(["joint", "average"]), st.sampled_from([1, 2]))
def test_a_cell_that_comes_late_undoes_the_earlier_samples(seed, guarantee, over):
    pred, truth = growing(16, seed)
    rng = np.random.default_rng(seed)
    truth[:, rng.random((10, 3)) < 0.2] = np.nan
    truth[: rng.integers(12), rng.random((10, 3)) < 0.1] = np.nan
    options = {"guarantee": guarantee, "over": over}
    seen = ~np.isnan(truth)
    whole = (seen == seen.any(0)).all(over, keepdims=True)
    by_hand = cpfast.calibrate(
        pred, np.where(whole, truth, np.nan), 0.25, gaps="observed", **options
    )
    calibrator = cpfast.Calibrator(0.25, max_samples=16, **options)
    for row in range(16):
        calibrator.update(pred[:1], truth[row : row + 1])
    for band in (calibrator.band(), streamed(pred, truth, 0.25, **options)):
        np.testing.assert_array_equal(band.radius, by_hand.radius)


def test_each_back_end_finds_the_gaps(backend):
    pred, truth = growing(30)
    truth[:12, 7:] = truth[:, 0, 0] = np.nan
    radius = np.sort(np.nanmax(truth - pred, (1, 2))[12:])[17]
    given = [torch.tensor(x, device=backend.device) for x in (pred, truth)]
    calibrator = cpfast.Calibrator(0.1, max_samples=30, guarantee="joint")
    for rows in (slice(10), slice(10, None)):
        calibrator.update(*(x[rows] for x in given))
    for band in (calibrator.band(), cpfast.calibrate(*given, 0.1, guarantee="joint")):
        assert band.radius.item() == radius
