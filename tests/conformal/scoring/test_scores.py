"""The score "log" and users' own, against plain bands on transformed data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cpfast

FIXTURES = Path(__file__).parents[2] / "fixtures"
PRED, TRUTH, SCALE = np.random.default_rng(0).lognormal(size=(3, 60, 3, 4))
GAPPY, FAILING = np.where(SCALE > 5, np.nan, TRUTH), np.where(SCALE < 0.12, np.nan, PRED)
GUARANTEES = [
    {},
    {"guarantee": "joint", "over": 1},
    {"guarantee": "fraction", "fraction": 0.7, "weights": np.arange(1.0, 5)},
    {"guarantee": "average", "over": 1},
    {"guarantee": "l2", "over": 2},
]


class Gap(cpfast.Score):
    def __init__(self, power=0.5):
        self.power, self.largest = power, 0

    def __call__(self, pred, truth):
        self.largest = max(self.largest, pred.numel())
        return pred.pow_(self.power).sub_(truth**self.power).abs_()


class Root(Gap):
    def bounds(self, pred, radius):
        centre = pred**self.power
        return [(centre + side * radius).clamp(min=0) ** (1 / self.power) for side in (-1, 1)]


class Offset(cpfast.Score):
    def __call__(self, pred, truth):
        return ((truth + 1).log() - (pred + 1).log()).abs()

    def bounds(self, pred, radius):
        return (pred + 1) * (-radius).exp() - 1, (pred + 1) * radius.exp() - 1


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("cpfast.samples.batch.CPU_ENTRIES", 24)


@pytest.mark.parametrize("options", GUARANTEES)
@pytest.mark.parametrize("scale", [None, SCALE], ids=["plain", "scaled"])
@pytest.mark.parametrize(("score", "to"), [("log", np.log), (Root(), np.sqrt), (Gap(), np.sqrt)])
def test_a_score_is_the_error_of_transformed_data(small_batches, options, scale, score, to):
    options = options | {"mask": np.arange(4) > 0}
    plain = cpfast.calibrate(to(FAILING), to(GAPPY), 0.2, scale=scale, **options)
    band = cpfast.calibrate(FAILING, GAPPY, 0.2, scale=scale, score=score, **options)
    assert_allclose(band.radius, plain.radius, rtol=1e-12)
    assert_array_equal(band.samples, plain.samples)
    stream = cpfast.Calibrator(0.2, max_samples=60, score=score, **options)
    assert_array_equal(stream.update(FAILING, GAPPY, scale=scale).band().radius, band.radius)
    test = FAILING, GAPPY[::-1]
    assert_array_equal(
        band.contains(*test, scale=scale), plain.contains(*map(to, test), scale=scale)
    )
    wanted = plain.evaluate(*map(to, test), scale=scale)
    streamed = cpfast.Evaluator(band).update(*test, scale=scale).result()
    for found in (band.evaluate(*test, scale=scale), streamed):
        assert found.coverage == pytest.approx(wanted.coverage)
        assert found.failed == wanted.failed > 0
        assert_array_equal(found.coverage_by_cell, wanted.coverage_by_cell)
    assert getattr(score, "largest", 0) <= 24


@pytest.mark.parametrize("tails", ["symmetric", "split", "lower", "upper"])
@pytest.mark.parametrize("quantiles", [False, True])
def test_log_takes_tails_and_quantiles_on_every_back_end(backend, tails, quantiles):
    def given(to):
        low, high, truth = (backend.put(to(each)) for each in (FAILING, 2 * PRED, TRUTH))
        return cpfast.Quantiles(low, high) if quantiles else low, truth

    (pred, truth), logs = given(np.array), given(np.log)
    found = cpfast.calibrate(pred, truth, 0.2, tails=tails, score="log").interval(pred)
    wanted = cpfast.calibrate(*logs, 0.2, tails=tails).interval(logs[0])
    for bound, log in zip(found, wanted, strict=True):
        torch.testing.assert_close(bound, log.exp().where(log.isfinite(), log), equal_nan=True)


@pytest.mark.parametrize("score", ["log", Root(), Offset()])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_truth_at_the_radius_lies_within_the_bounds(score, dtype, scaled):
    rng = np.random.default_rng(1)
    pred = 10 ** rng.uniform(-8, 8, (1, 20000))
    truth = pred * np.exp(rng.normal(size=pred.shape) * 10 ** rng.uniform(-8, 0.5, pred.shape))
    pred, truth = pred.astype(dtype), truth.astype(dtype)
    scale = rng.lognormal(size=pred.shape).astype(dtype) if scaled else None
    band = cpfast.calibrate(pred, truth, 0.5, scale=scale, score=score)
    lower, upper = band.interval(pred, scale=scale)
    assert ((lower <= truth) & (truth <= upper)).all()
    assert_allclose(np.where(truth > pred, upper, lower), truth, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("guarantee", ["cell", "joint"])
def test_many_samples_get_the_exact_rank(monkeypatch, guarantee):
    monkeypatch.setattr("cpfast.samples.batch.CPU_ENTRIES", 256)
    truth = np.random.default_rng(2).lognormal(size=(9999, 2))
    band = cpfast.calibrate(0 * truth, truth, 0.3, guarantee=guarantee, score=Gap(1))
    scores = truth if guarantee == "cell" else truth.max(1, keepdims=True)
    assert_array_equal(band.radius, np.sort(scores, 0)[6999])


def test_log_never_drops_a_value_that_is_not_positive():
    pred, truth = np.array([[0.0, 0, 1, 1, -1, 1]]), np.array([[0.0, 1, 0, -1, -1, np.nan]])
    assert_array_equal(cpfast.scores(pred, truth, score="log")[0], [0, *[np.inf] * 4, np.nan])
    with pytest.warns(UserWarning, match="12 of 12 radii are infinite.*offset"):
        band = cpfast.calibrate(PRED, TRUTH * (SCALE > 1), score="log")
    assert band.evaluate(PRED, -TRUTH).coverage == 1
    band = cpfast.calibrate(PRED, TRUTH, score="log")
    assert not np.any(band.interval(0 * PRED))
    assert band.evaluate(-PRED, TRUTH).failed == PRED.size
    assert (cpfast.scores(PRED, -TRUTH, score=Root()) == np.inf).all()


def test_fits_shifts_and_online_bands_follow_the_score(tmp_path):
    def joint(pred, truth, **score):
        # Split here, since `calibrate` would split the values and their logarithms differently.
        scale = cpfast.fit_scale(pred[:20], truth[:20], "profile", **score)
        return cpfast.calibrate(pred[20:], truth[20:], guarantee="joint", fit_scale=scale, **score)

    logs = np.log(PRED), np.log(TRUTH)
    joint(PRED, TRUTH, score="log").save(tmp_path / "band.h5")
    fitted = cpfast.Band.load(tmp_path / "band.h5").interval(PRED)
    assert_allclose(np.log(fitted), joint(*logs).interval(logs[0]), atol=1e-5)
    ratio = SCALE[:, 0, 0].clip(0.5, 2)
    shifted = cpfast.calibrate_shifted(PRED, TRUTH, 0.2, ratio=ratio, score="log")
    wanted = cpfast.calibrate_shifted(*logs, 0.2, ratio=ratio).interval(logs[0], ratio=ratio)
    assert_allclose(shifted.interval(PRED, ratio=ratio), np.exp(wanted))
    online = cpfast.OnlineBand(cpfast.calibrate(PRED, TRUTH, score="log"))
    plain = cpfast.OnlineBand(cpfast.calibrate(*logs))
    for pred, truth in zip(PRED, TRUTH[::-1], strict=True):
        assert_allclose(online.issue(pred), np.exp(plain.issue(np.log(pred))))
        online.observe(truth)
        plain.observe(np.log(truth))


def test_named_arrays_and_models_take_a_score():
    xr = pytest.importorskip("xarray")
    band = cpfast.calibrate(PRED, TRUTH, score=Root())
    pred, truth = (xr.DataArray(each, dims=("sample", "y", "x")) for each in (PRED, TRUTH))
    named = cpfast.calibrate(pred, truth.T, score=Root())
    assert_array_equal(named.interval(pred.T)[1].T, band.interval(PRED)[1])
    pairs = [tuple(torch.tensor(each)[:, None] for each in (PRED, TRUTH))]
    rolled = cpfast.calibrate_model(lambda x: x, pairs, max_samples=60, score=Root())
    assert_allclose(rolled.radius[0], band.radius, rtol=1e-5)


def test_what_cannot_work_is_refused_by_name():
    def band(score, pred=PRED, **options):
        return cpfast.calibrate(pred, TRUTH, score=score, **options)

    def stream(score):
        return cpfast.Calibrator(max_samples=200, score=score).update(PRED, TRUTH)

    total = type("Total", (cpfast.Score,), {"__call__": lambda _, pred, truth: truth.sum(1)})
    for message, attempt in {
        "score is 'sqrt'": lambda: band("sqrt"),
        "score is a class": lambda: band(Root),
        "one value for each cell": lambda: band(total()),
        "tails has no meaning": lambda: band(Root(), tails="split"),
        "Quantiles has no meaning": lambda: band(Root(), cpfast.Quantiles(PRED, PRED)),
        "interval: the score Gap has no bounds": lambda: band(Gap()).interval(PRED),
        "OnlineBand: the score Gap has no bounds": lambda: cpfast.OnlineBand(band(Gap())),
        "std: with a score": lambda: band("log").std(),
        "fitted for score None": lambda: band(
            "log", fit_scale=cpfast.fit_scale(PRED, SCALE, "lead")
        ),
        "score is log in the other": lambda: stream(None).merge(stream("log")),
        "gives other values": lambda: stream(Root()).merge(stream(Root(0.4))),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
    assert np.isnan(band(Gap()).evaluate(PRED, TRUTH).mean_width)


WRONG_BOUNDS = {
    "unsquared": lambda pred, radius: (pred - radius, pred + radius),
    "a little short": lambda pred, radius: (pred - radius.sqrt(), pred + 0.98 * radius.sqrt()),
    "swapped": lambda pred, radius: (pred + radius.sqrt(), pred - radius.sqrt()),
    "cut above a truth": lambda pred, r: ((pred - r.sqrt()).clamp(min=0.2), pred + r.sqrt()),
    "NaN": lambda pred, radius: ((pred**2 - radius).sqrt() - 99, pred + radius.sqrt()),
}


def squared(bounds):
    members = {"__call__": lambda _, a, b: (a - b) ** 2, "bounds": staticmethod(bounds)}
    return type("Squared", (cpfast.Score,), members)()


@pytest.mark.parametrize("fault", WRONG_BOUNDS)
@pytest.mark.parametrize("unit", [1e-3, 1])
def test_bounds_that_leave_out_a_truth_at_its_own_score_are_refused(fault, unit):
    score, pred, truth = squared(WRONG_BOUNDS[fault]), unit * PRED, unit * TRUTH
    if fault == "NaN":
        pred = pred / 10
    stream = cpfast.Calibrator(max_samples=60, score=score)
    meshes = [[mesh[: 2 + i % 2] for i, mesh in enumerate(each)] for each in (pred, truth)]
    for attempt in (
        lambda: cpfast.calibrate(pred.astype("f4"), truth.astype("f4"), score=score),
        lambda: cpfast.calibrate(*meshes, guarantee="joint", score=score),
        lambda: cpfast.calibrate_shifted(pred, truth, ratio=np.ones(60), score=score),
        lambda: stream.update(pred, truth, scale=SCALE),
    ):
        with pytest.raises(ValueError, match=r"Squared.bounds disagrees .* a truth of \S+ scores"):
            attempt()
    assert stream.samples == 0


def test_bounds_need_not_hold_what_does_not_count():
    score = squared(WRONG_BOUNDS["cut above a truth"])
    band = cpfast.calibrate(FAILING, GAPPY, 0.2, mask=TRUTH > 0.2, score=score)
    plain = cpfast.calibrate(FAILING, GAPPY, 0.2, mask=TRUTH > 0.2)
    assert_allclose(band.radius, plain.radius**2)


@pytest.mark.parametrize("kind", [cpfast.Band, cpfast.Calibrator, cpfast.OnlineBand])
def test_version_2_opens_with_its_score_and_no_other(kind, tmp_path):
    name = {cpfast.OnlineBand: "online"}.get(kind, kind.__name__.lower())
    kind.load(FIXTURES / f"{name}-v2.h5", score=Root()).save(path := tmp_path / "again.h5")
    band = kind.load(path, score=Root())
    band = band.band() if kind is cpfast.Calibrator else getattr(band, "band", band)
    assert band.radius.tolist() == [18, 36]
    for score in (None, "log", Gap(), Root(0.499)):
        with pytest.raises(ValueError, match=r"^(?!.*damaged).*calibrated with"):
            kind.load(path, score=score)


def test_a_band_with_no_score_takes_none(tmp_path):
    cpfast.calibrate(PRED, TRUTH).save(path := tmp_path / "band.h5")
    with pytest.raises(ValueError, match="with no score"):
        cpfast.Band.load(path, score="log")
