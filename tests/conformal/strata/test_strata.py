"""A radius for each stratum, against NumPy and by leave-one-out counts."""

import math

import numpy as np
import pytest
import torch

import cpfast
from stored_files import edited

GUARANTEES = {"cell": {}, "joint": {}, "fraction": {"fraction": 0.5}, "average": {}, "l2": {}}
RNG = np.random.default_rng(0)
SEASONS = RNG.permutation(np.repeat(["summer", "spring", "winter"], [10, 14, 21]))
NOISE = np.select([SEASONS == "summer", SEASONS == "spring"], [1, 5], 30)[:, None, None]
PRED = RNG.normal(size=(45, 2, 3))
TRUTH = PRED + NOISE * RNG.normal(size=PRED.shape)


def band_of(rows=slice(None), alpha=0.2, strata=SEASONS, **options):
    return cpfast.calibrate(PRED[rows], TRUTH[rows], alpha, strata=strata[rows], **options)


def numpy_radius(guarantee, errors):
    """At α = 1/5."""
    flat, ranked = errors.reshape(len(errors), -1), 4 * (len(errors) + 1)
    if guarantee == "average":
        return np.sort(flat, None)[math.ceil(flat.shape[1] * ranked / 5) - 1]
    scores = {
        "cell": errors,
        "joint": flat.max(1),
        "fraction": np.sort(flat, 1)[:, 2],
        "l2": np.sqrt((flat**2).sum(1)),
    }[guarantee]
    return np.sort(scores, 0)[math.ceil(ranked / 5) - 1]


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize("order", [np.arange(45), SEASONS.argsort()], ids=["mixed", "sorted"])
def test_radii_and_their_use_match_numpy(guarantee, order):
    band = band_of(order, guarantee=guarantee, **GUARANTEES[guarantee])
    errors = np.abs(TRUTH - PRED)
    expected = {label: numpy_radius(guarantee, errors[label == SEASONS]) for label in SEASONS}
    assert [*band.strata] == [*band.radius] == ["spring", "summer", "winter"]
    for label, radius in expected.items():
        np.testing.assert_allclose(band.radius[label], radius, 1e-14)
        assert (band.samples[label] == (label == SEASONS).sum()).all()
    if guarantee != "l2":
        radii = np.stack([np.broadcast_to(expected[label], (2, 3)) for label in SEASONS])
        bounds = band.interval(PRED[order], strata=SEASONS[order])
        np.testing.assert_allclose(bounds, [(PRED - radii)[order], (PRED + radii)[order]], 1e-12)
    held = band.contains(PRED[order], 1.1 * TRUTH[order], strata=SEASONS[order])
    result = band.evaluate(PRED[order], 1.1 * TRUTH[order], strata=SEASONS[order])
    assert 0 < result.coverage == pytest.approx(held.mean()) != 1
    by_sample = held.reshape(45, -1).mean(1)
    assert result.standard_error > by_sample.std(ddof=1) / 45**0.5
    for label, own in result.by_stratum.items():
        rows = SEASONS[order] == label
        assert (own.coverage, own.samples) == (pytest.approx(held[rows].mean()), rows.sum())
        assert own.mean_width == pytest.approx(2 * expected[label].mean())
        assert f"{label!r} {own.coverage:.2%}" in repr(result)


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_leave_one_out_coverage_is_the_rank_within_each_stratum(guarantee):
    options = {"guarantee": guarantee, **GUARANTEES[guarantee]}
    held = np.array(
        [
            band_of(~one, **options).contains(PRED[one], TRUTH[one], strata=SEASONS[one]).mean()
            for one in np.eye(45, dtype=bool)
        ]
    )
    for label, count in zip(*np.unique(SEASONS, return_counts=True), strict=True):
        coverage = held[label == SEASONS].mean()
        if guarantee == "average":
            assert 0.8 - 1e-12 <= coverage <= 0.8 + 2 / count
        else:
            assert coverage == pytest.approx(math.ceil(4 * count / 5) / count)


@pytest.mark.parametrize(
    "options",
    [{"mask": torch.arange(16000) > 0}, {"guarantee": "joint", "tails": "split", "over": 1}],
)
def test_large_scattered_strata_are_each_their_own_samples_band(options):
    generator = torch.Generator().manual_seed(0)
    pred, truth = torch.randn(2, 150, 2, 16000, generator=generator)
    labels = torch.randint(2, (150,), generator=generator)
    band = cpfast.calibrate(pred, truth, 0.1, strata=labels, **options)
    upper = band.interval(pred, strata=labels)[1]
    for label in (0, 1):
        own = cpfast.calibrate(pred[labels == label], truth[labels == label], 0.1, **options)
        np.testing.assert_array_equal(band.radius_above[label], own.radius_above)
        np.testing.assert_array_equal(
            upper[labels == label], own.interval(pred[labels == label])[1]
        )


def test_labels_of_any_kind_name_the_same_strata():
    pandas = pytest.importorskip("pandas")
    codes = np.unique(SEASONS, return_inverse=True)[1]
    band = band_of(strata=codes)
    expected = band.interval(PRED, strata=codes)
    for same in (codes.tolist(), torch.tensor(codes), codes.astype("f4"), pandas.Series(codes)):
        np.testing.assert_equal(band.interval(PRED, strata=same), expected)
    np.testing.assert_equal(band.interval(PRED[0], strata=codes[0])[0], expected[0][0])
    np.testing.assert_equal(band.interval(PRED, strata=1), band.strata[1].interval(PRED))
    np.testing.assert_equal(band.std(strata=1), band.strata[1].std())
    bins = pandas.cut(codes, [-1, 0, 1, 2])
    np.testing.assert_equal(band_of(strata=bins).interval(PRED, strata=bins), expected)
    mixed = [[0, "0", 0.5][code] for code in codes]
    assert [*cpfast.calibrate(PRED, TRUTH, 0.2, strata=mixed).strata] == [0, 0.5, "0"]


@pytest.mark.parametrize("options", [{}, {"max_memory": "1MB"}])
def test_named_strata_are_matched_with_the_samples_by_label(options):
    xarray = pytest.importorskip("xarray")
    pred = xarray.DataArray(PRED, {"init": np.arange(45)}, ("init", "lead", "x"))
    truth, strata = pred.copy(data=TRUTH), pred.init.copy(data=SEASONS)[::-1]
    band = cpfast.calibrate(pred.T, truth, 0.2, strata=strata, **options)
    np.testing.assert_equal(band.radius["winter"].T.values, band_of().radius["winter"])
    upper = band.to_dataset(pred, strata=strata).upper
    np.testing.assert_equal(upper.values, band_of().interval(PRED, strata=SEASONS)[1])
    with pytest.raises(ValueError, match="labels of 'init' differ"):
        band.evaluate(pred, truth, strata=strata.assign_coords(init=np.arange(1, 46)), **options)


def test_a_small_stratum_warns_by_name_and_spares_the_others():
    with pytest.warns(UserWarning, match="stratum 'summer'.*at least 14 samples") as caught:
        band = band_of(alpha=0.07)
    assert [each.filename for each in caught] == [__file__]
    assert [np.isinf(each).all() for each in band.radius.values()] == [False, True, False]
    with pytest.warns(UserWarning, match="strat") as caught:
        band_of(strata=RNG.random(45))
    assert len(caught) == 13
    assert "bins" in str(caught[-1].message)


def test_a_stratum_without_observations_is_infinite(tmp_path):
    truth = np.where(NOISE == 1, np.nan, TRUTH)
    with pytest.warns(UserWarning, match="'summer' has no observed sample"):
        band = cpfast.calibrate(PRED, truth, 0.2, strata=SEASONS)
    band.strata["summer"].save(tmp_path / "band.h5")
    assert (cpfast.Band.load(tmp_path / "band.h5").radius == np.inf).all()
    assert "0 calibration samples" in repr(band.strata["summer"])
    assert [*band.evaluate(PRED, truth, strata=SEASONS).by_stratum] == ["spring", "winter"]
    with pytest.raises(ValueError, match="no observation"):
        cpfast.calibrate(PRED, TRUTH * np.nan, strata=SEASONS)


@pytest.mark.parametrize(
    ("strata", "message"),
    [
        (None, "needs strata="),
        ("autumn", "no radius for the stratum 'autumn'.*'spring', 'summer', 'winter'"),
        (SEASONS[1:], r"shape \(44,\), and there are 45 samples"),
        ([None, *SEASONS[1:]], "missing label"),
        (np.full(45, np.nan), "missing label"),
        (np.ma.masked_equal(np.arange(45), 3), "missing label"),
        ({"summer"}, "strata is a set"),
    ],
)
def test_wrong_strata_are_refused(strata, message):
    band = band_of()
    for use in (
        lambda: band.interval(PRED, strata=strata),
        lambda: band.evaluate(PRED, TRUTH, strata=strata, max_memory="1MB"),
        lambda: cpfast.Evaluator(band).update(PRED, TRUTH, strata=strata),
        lambda: cpfast.coverage_by_difficulty(band, PRED, TRUTH, strata=strata),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            use()


def test_strata_are_refused_where_they_have_no_meaning():
    with pytest.raises(ValueError, match="calibrated without strata"):
        cpfast.calibrate(PRED, TRUTH).contains(PRED, TRUTH, strata=SEASONS)
    calibrator = cpfast.Calibrator(0.2, max_samples=99).update(PRED, TRUTH, strata=SEASONS)
    plain = cpfast.Calibrator(0.2, max_samples=99).update(PRED, TRUTH)
    for mix in (lambda: calibrator.update(PRED, TRUTH), lambda: calibrator.merge(plain)):
        with pytest.raises(ValueError, match="strata"):
            mix()
    np.testing.assert_equal(calibrator.band().radius, band_of().radius)


@pytest.mark.parametrize("guarantee", ["cell", "average"])
def test_streams_that_meet_the_strata_in_different_orders_merge(guarantee, tmp_path):
    options, order = {"guarantee": guarantee, "tails": "split"}, SEASONS.argsort()
    first, second = (cpfast.Calibrator(0.2, max_samples=45, **options) for _ in range(2))
    for calibrator, rows in ((first, order[40:]), (first, order[:5]), (second, order[5:40])):
        calibrator.update(PRED[rows], TRUTH[rows], strata=SEASONS[rows])
    first.save(tmp_path / "state.h5")
    band = cpfast.Calibrator.load(tmp_path / "state.h5").merge(second).band()
    np.testing.assert_equal(band.radius_below, band_of(**options).radius_below)
    np.testing.assert_equal(band.radius_above, band_of(**options).radius_above)
    ours, theirs = (
        cpfast.Evaluator(band).update(PRED[rows], TRUTH[rows], strata=SEASONS[rows])
        for rows in (order[20:], order[:20])
    )
    whole = band.evaluate(PRED, TRUTH, strata=SEASONS)
    budgeted = band.evaluate(PRED, TRUTH, strata=SEASONS, max_memory=8000)
    for result in (ours.merge(theirs).result(), budgeted):
        assert repr(result.by_stratum) == repr(whole.by_stratum)


def test_a_fit_leaves_each_sample_its_stratum_in_any_order():
    labels, errors = np.arange(90) % 2, RNG.uniform(1, 2, (90, 4))
    errors[labels == 1] *= 100
    errors[:30] = 0  # Equal samples, which differ in their strata alone.
    bands = [
        cpfast.calibrate(0 * errors, errors[rows], 0.2, strata=labels[rows], fit_scale="profile")
        for rows in (np.arange(90), RNG.permutation(90))
    ]
    low, high = (bands[0].interval(np.zeros(4), strata=label)[1] for label in (0, 1))
    assert ((low > 1) & (low < 2) & (high > 100) & (high < 200)).all()
    np.testing.assert_equal(bands[0].samples, bands[1].samples)


def test_coverage_by_difficulty_uses_each_samples_radius():
    band = band_of()
    found = cpfast.coverage_by_difficulty(band, PRED, TRUTH, strata=SEASONS, difficulty=NOISE)
    own = band.evaluate(PRED, TRUTH, strata=SEASONS).by_stratum
    expected = [own[label].coverage for label in ("summer", "spring", "winter")]
    np.testing.assert_allclose(found.coverage, expected)


@pytest.mark.parametrize("text", ['["a", "a", "b"]', '["a", "b"]', "[[1], 2, 3]", "{", "[3, 2, 1]"])
def test_a_file_with_impossible_strata_is_refused(text, tmp_path):
    band_of().save(path := tmp_path / "band.h5")
    with edited(path) as file:
        del file["strata"]
        file["strata"] = text
    with pytest.raises(ValueError, match="damaged"):
        cpfast.Band.load(path)
