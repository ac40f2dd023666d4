"""A distribution's results against peers, hand-written loops and bands."""

import pickle

import crepes
import numpy as np
import pandas as pd
import pytest
import scoringrules
import torch
import xarray as xr

import cpfast
from cpfast import Distribution, Members, calibrate_distribution
from stored_files import edited

RNG = np.random.default_rng(0)
PRED, NEW = RNG.uniform(2, 4, (2, 39, 3, 4))
SCALE, NEW_SCALE = RNG.uniform(0.5, 1, (2, 39, 3, 4))
TRUTH, NEW_TRUTH = RNG.lognormal(0, 0.3, (2, 39, 3, 4)) * [PRED, NEW]
GAPPY = np.where(RNG.random(TRUTH.shape) < 0.15, np.nan, TRUTH)
LABELS, LEVELS = np.arange(39) % 3 > 0, [0.1, 0.3, 0.5, 0.75, 0.9]


def named(values):
    dims = ("sample", "lead", "x")[-values.ndim :]
    coords = {dim: 10 * np.arange(size) for dim, size in zip(dims, values.shape, strict=True)}
    return xr.DataArray(values, coords, dims, attrs={"units": "K"})


def test_quantiles_chances_and_the_crps_are_those_of_crepes():
    pred, truth, scale, new, actual, spread = (
        x[:, 0, 0] for x in (PRED, TRUTH, SCALE, NEW, NEW_TRUTH, NEW_SCALE)
    )
    ours = calibrate_distribution(pred, truth, scale=scale)
    theirs = crepes.ConformalPredictiveSystem().fit(truth - pred, sigmas=scale)
    wanted = theirs.predict(
        new, sigmas=spread, lower_percentiles=[6, 12, 33], higher_percentiles=[61, 88, 94]
    )
    found = ours.quantile(new, [0.06, 0.12, 0.33, 0.61, 0.88, 0.94], scale=spread)
    np.testing.assert_allclose(found.T, wanted)
    at_most = theirs.predict(new, sigmas=spread, y=3.0, smoothing=False).ravel()
    np.testing.assert_allclose(ours.exceedance(new, 3.0, scale=spread), 1 - at_most + 0.5 / 40)
    # crepes 0.9 applies a scale twice to the step of its CRPS that holds the truth.
    theirs = crepes.ConformalPredictiveSystem().fit(truth - pred)
    crps = theirs.evaluate(new, actual, metrics=["CRPS"])["CRPS"]
    assert calibrate_distribution(pred, truth).evaluate(new, actual).crps == pytest.approx(crps)


@pytest.mark.parametrize("options", [{}, {"limits": (1.0, 4.5)}, {"score": "log"}], ids=str)
def test_the_crps_is_that_of_scoringrules(options, backend):
    limits, log = options.get("limits", (-np.inf, np.inf)), "score" in options
    truth, actual = GAPPY.clip(*limits), NEW_TRUTH.clip(*limits)
    scores = (np.log(truth / PRED) if log else truth - PRED) / SCALE
    wanted = np.empty((3, 4))
    for cell in np.ndindex(3, 4):
        own, column = scores[:, *cell], (slice(None), *cell)
        errors = NEW_SCALE[column][:, None] * own[~np.isnan(own)]
        members = NEW[column][:, None] * np.exp(errors) if log else NEW[column][:, None] + errors
        wanted[cell] = scoringrules.crps_ensemble(
            actual[column], members.clip(*limits), estimator="nrg", backend="numpy"
        ).mean()
    pred, truth, scale, new, actual, spread = (
        backend.put(torch.tensor(x)) for x in (PRED, truth, SCALE, NEW, actual, NEW_SCALE)
    )
    distribution = calibrate_distribution(pred, truth, scale=scale, **options)
    found = distribution.evaluate(new, actual, scale=spread, threshold=3)
    np.testing.assert_allclose(found.crps_by_cell.cpu(), wanted)
    assert found.crps == pytest.approx(wanted.mean())


def test_the_brier_score_and_reliability_are_those_of_a_loop():
    distribution, threshold = calibrate_distribution(PRED, GAPPY), np.array([2.5, 3, 3.5, 4])
    mask = NEW > 2.2
    chances, outcomes = distribution.exceedance(NEW, threshold)[mask], (threshold < NEW_TRUTH)[mask]
    found = distribution.evaluate(NEW, NEW_TRUTH, threshold=threshold, mask=mask)
    wanted = scoringrules.brier_score(outcomes * 1.0, chances, backend="numpy").mean()
    bins = [np.floor(10 * chances) == i for i in range(10)]
    gaps = [own.mean() * (chances[own] - outcomes[own]).mean() ** 2 for own in bins if own.any()]
    assert (found.brier_score, found.reliability) == pytest.approx((wanted, sum(gaps)))
    assert (found.counts.tolist(), found.truths) == ([own.sum() for own in bins], mask.sum())


def test_the_area_of_a_gaussian_that_is_too_narrow_is_that_of_gaussian_metrics():
    scores = torch.special.ndtri((torch.arange(999).double() + 1) / 1000)
    truth = 2 * torch.randn(5000, generator=torch.Generator().manual_seed(0)).double()
    found = calibrate_distribution(0 * scores, scores).evaluate(0 * truth, truth)
    wanted = cpfast.gaussian_metrics(0 * truth, 0 * truth + 1, truth).miscalibration_area
    assert found.miscalibration_area == pytest.approx(wanted, abs=1e-3)


CASES = {
    "plain": ({}, {}),
    "scale": ({"scale": SCALE}, {"scale": NEW_SCALE}),
    "mask": ({"mask": PRED[0] > 2.5}, {}),
    "strata": ({"strata": LABELS}, {"strata": LABELS[::-1]}),
    "clusters": ({"clusters": np.arange(39) // 3, "truth": TRUTH}, {}),
    "confidence": ({"confidence": 0.7}, {}),
    "limits": ({"limits": (0, 12)}, {}),
    "log": ({"score": "log"}, {}),
    "fit": ({"fit_scale": "linear"}, {}),
}


@pytest.mark.filterwarnings("ignore:.*infinite")
@pytest.mark.parametrize("case", CASES)
def test_a_quantile_is_the_bound_of_a_one_sided_band_and_survives_a_file(case, tmp_path):
    options, later = {"pred": PRED, "truth": GAPPY} | CASES[case][0], CASES[case][1]
    calibrate_distribution(**options).save(tmp_path / "saved.h5")
    distribution = pickle.loads(pickle.dumps(Distribution.load(tmp_path / "saved.h5")))
    assert repr(distribution) == repr(calibrate_distribution(**options))
    for side, (level, tails) in enumerate([(0.2, "lower"), (0.8, "upper")]):
        wanted = cpfast.calibrate(alpha=0.2, tails=tails, **options).interval(NEW, **later)[side]
        np.testing.assert_array_equal(distribution.quantile(NEW, level, **later), wanted)
    found = distribution.quantile(NEW, np.arange(1, 50) / 50, **later)
    assert not (found[1:] < found[:-1]).any()


@pytest.mark.parametrize("accuracy", [0.001, 0.1])
@pytest.mark.parametrize(
    "options", [{}, {"strata": LABELS}, {"clusters": np.arange(39) ** 2 // 99}]
)
def test_a_budget_and_the_order_of_the_samples_change_nothing(options, accuracy):
    pred, truth = (np.tile(x, (1, 1, 150)) for x in (PRED, GAPPY))
    order, options = RNG.permutation(39), options | {"accuracy": accuracy}
    shuffled = {k: x if k == "accuracy" else x[order] for k, x in options.items()}
    whole = calibrate_distribution(pred[order], truth[order], **shuffled)
    room = 4 * whole._cores[None].scores.nbytes // 2 + 300_000
    tiled = calibrate_distribution(pred, truth, max_memory=room, **options)
    np.testing.assert_array_equal(tiled._cores[None].scores, whole._cores[None].scores)
    later = {"threshold": pred + 0.3} | {k: x for k, x in options.items() if k == "strata"}
    found, wanted = (whole.evaluate(pred, truth, max_memory=x, **later) for x in (room, None))
    for name in ("crps", "miscalibration_area", "brier_score", "reliability", "truths"):
        assert getattr(found, name) == pytest.approx(getattr(wanted, name))


def test_labels_are_matched_and_a_part_of_the_field_is_served():
    plain = calibrate_distribution(PRED, TRUTH, strata=LABELS)
    distribution = calibrate_distribution(named(PRED), named(TRUTH).T[::-1], strata=LABELS)
    wanted = plain.quantile(NEW, LEVELS, strata=LABELS)
    new = named(NEW).sel(lead=20, x=[30, 0]).T
    found = distribution.quantile(new, LEVELS, strata=LABELS)
    assert (found.dims, found["quantile"].values.tolist()) == (("quantile", "x", "sample"), LEVELS)
    np.testing.assert_array_equal(found, wanted[:, :, 2, [3, 0]].transpose(0, 2, 1))
    threshold = named(TRUTH[0, 0])
    found = distribution.exceedance(named(NEW).T, threshold[::-1], strata=LABELS)
    np.testing.assert_array_equal(found.T, plain.exceedance(NEW, threshold.values, strata=LABELS))
    by_cell = distribution.evaluate(named(NEW).T, named(NEW_TRUTH), strata=LABELS).crps_by_cell
    np.testing.assert_allclose(
        by_cell.T, plain.evaluate(NEW, NEW_TRUTH, strata=LABELS).crps_by_cell
    )
    with pytest.raises(ValueError, match="degC"):
        distribution.quantile(named(NEW).assign_attrs(units="degC"), 0.5, strata=LABELS)


def test_tables_and_several_fields_come_back_as_they_came(tmp_path):
    pred, truth = (pd.DataFrame(x[:, 0], columns=[*"abcd"]) for x in (PRED, TRUTH))
    found = calibrate_distribution(pred, truth).quantile(pred, LEVELS)
    wanted = calibrate_distribution(PRED, TRUTH).quantile(PRED, 0.9)
    np.testing.assert_array_equal(found.loc[0.9], wanted[:, 0])
    pred, truth = (xr.Dataset({"u": named(x), "v": named(2 * x)}) for x in (PRED, TRUTH))
    calibrate_distribution(pred, truth, limits={"v": (0, None)}).save(tmp_path / "fields.h5")
    both = Distribution.load(tmp_path / "fields.h5")
    np.testing.assert_array_equal(both.quantile(pred, LEVELS)["u"][-1], wanted)
    chances = both.exceedance(pred, {"u": 3, "v": 6})
    np.testing.assert_array_equal(chances["u"], chances["v"])
    assert both.evaluate(pred, truth)["v"].crps == both["v"].evaluate(pred.v, truth.v).crps
    with pytest.raises(ValueError, match="field 'v': threshold lacks"):
        both.exceedance(pred, {"u": 3})


@pytest.mark.parametrize("options", [{}, {"score": "log"}, {"fit_scale": "linear"}], ids=str)
def test_members_keep_their_rank_order_and_take_the_quantiles(options):
    raw = PRED[:, None] * RNG.lognormal(0, 0.1, (39, 4, 3, 4))
    distribution = calibrate_distribution(Members(raw), TRUTH, **options)
    found = distribution.members(Members(raw))
    np.testing.assert_array_equal(found.array.argsort(1), raw.argsort(1))
    if "fit_scale" not in options:  # With 39 samples, these levels fall on scores.
        wanted = distribution.quantile(Members(raw), [0.2, 0.4, 0.6, 0.8])
        np.testing.assert_allclose(np.sort(found.array, 1), wanted.swapaxes(0, 1))
    np.testing.assert_allclose(distribution.members(Members(raw[5], 0)).array, found.array[5])
    labelled = xr.concat([named(raw[:, i]) for i in range(4)], pd.Index([*"abcd"], name="member"))
    distribution = calibrate_distribution(Members(labelled, "member"), named(TRUTH), **options)
    again = distribution.members(Members(labelled, "member")).array
    xr.testing.assert_allclose(again, labelled.copy(data=found.array.swapaxes(0, 1)))


def test_a_direction_goes_round_the_circle():
    errors, pred = np.arange(-19.0, 20), RNG.uniform(0, 360, 39)
    distribution = calibrate_distribution(pred, (pred + errors) % 360, period=360)
    np.testing.assert_allclose(distribution.quantile(355.0, [0.1, 0.5, 0.9]), [339, 355, 11])
    wanted = calibrate_distribution(0 * errors, errors).evaluate(np.zeros(1), np.full(1, 9.0))
    assert distribution.evaluate(np.full(1, 355.0), np.full(1, 4.0)).crps == pytest.approx(
        wanted.crps
    )
    with pytest.raises(ValueError, match="threshold has no meaning"):
        distribution.exceedance(355.0, 10)


def test_a_failed_forecast_is_left_out_and_counted():
    pred = PRED.copy()
    pred[0], pred[1, 0, 0] = np.nan, np.inf
    distribution = calibrate_distribution(pred, TRUTH)
    wanted = calibrate_distribution(PRED, np.where(np.isfinite(pred), TRUTH, np.nan))
    np.testing.assert_array_equal(distribution.quantile(NEW, LEVELS), wanted.quantile(NEW, LEVELS))
    for found in (*distribution.quantile(pred, LEVELS), distribution.exceedance(pred, 3)):
        np.testing.assert_array_equal(np.isnan(found), ~np.isfinite(pred))
    found = distribution.evaluate(pred, NEW_TRUTH, threshold=3)
    assert (found.failed, found.truths, found.counts.sum()) == (13, 455, 455)
    assert np.isfinite(found.crps)


def test_an_error_at_scale_0_is_warned_of():
    scale = SCALE.copy()
    scale[3, 0, 0] = 0
    with pytest.warns(UserWarning, match="1 of 12 cells have an infinite score"):
        calibrate_distribution(PRED, GAPPY, scale=scale)


class Squared(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth) ** 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: calibrate_distribution(cpfast.Quantiles(PRED, NEW), TRUTH), "midpoint"),
        (lambda _: calibrate_distribution(PRED, TRUTH, score=Squared()), "on which side"),
        (lambda _: calibrate_distribution(PRED, TRUTH, accuracy=0), "accuracy is 0"),
        (lambda _: calibrate_distribution(PRED, TRUTH, limits=(0, 1)), "outside the limits"),
        (lambda _: calibrate_distribution(PRED, np.nan * TRUTH), "no observation"),
        (lambda _: calibrate_distribution(*[[PRED[0], PRED[0, :2]]] * 2), "no cells in common"),
        (lambda made: made.quantile(NEW, [10, 90]), "Distribution.quantile: a level is 10"),
        (lambda made: made.quantile(NEW, []), "levels is empty"),
        (lambda made: made.quantile(NEW, 0.5, scale=SCALE), "distribution was calibrated without"),
        (lambda made: made.exceedance(NEW, np.nan), "threshold is NaN"),
        (lambda made: made.exceedance(NEW, np.ones(5)), "does not broadcast"),
        (lambda made: made.members(NEW), "no rank order"),
        (lambda made: made.evaluate(NEW, np.nan * NEW), "nothing to evaluate"),
        (lambda made: made[0], "has no keys"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(calibrate_distribution(PRED, TRUTH))


def test_a_file_of_another_kind_or_with_disordered_scores_is_refused(tmp_path):
    calibrate_distribution(PRED, TRUTH).save(path := tmp_path / "saved.h5")
    with pytest.raises(ValueError, match=r"holds a cpfast\.distribution"):
        cpfast.Band.load(path)
    with edited(path) as file:
        file["scores"][5, 0, 0] = np.nan
    with pytest.raises(ValueError, match="out of order"):
        Distribution.load(path)


@pytest.mark.parametrize("score", [None, "log"])
def test_a_forecast_without_spread_exceeds_its_centre_only_by_infinite_scores(score):
    """Its centre and its scale are 0, as on a day when no member has rain."""
    pred, truth = np.ones((19, 1)), np.linspace(0.5, 2, 19)[:, None]
    pred[:2] = 0
    past, new = ({}, {}) if score else ({"scale": pred}, {"scale": pred[:2]})
    with pytest.warns(UserWarning, match="infinite score"):
        distribution = calibrate_distribution(pred, truth, score=score, **past)
    for threshold, above in ((-1, 19), (0, 2), (3, 2)):
        found = distribution.exceedance(pred[:2], threshold, **new)
        np.testing.assert_allclose(found, (above + 0.5) / 20)
    low, high = distribution.quantile(pred[:2], [0.85, 0.9], **new)
    assert (low < 1e-300).all()
    assert (high == np.inf).all()
    assert distribution.evaluate(pred[:2], truth[:2], **new).crps == np.inf


@pytest.mark.parametrize("options", [{}, {"max_memory": "10MB"}])
@pytest.mark.parametrize("limits", [None, (0, None)])
def test_a_float32_truth_that_equals_the_threshold_does_not_exceed_it(limits, options):
    truth = np.tile(np.float32([0, 0.1, 0.1, 0.2]), 10)[:, None]
    pred = np.zeros(truth.shape)
    distribution = calibrate_distribution(pred, truth, limits=limits)
    assert distribution.evaluate(pred, truth, threshold=0.1, **options).base_rate == 0.25
