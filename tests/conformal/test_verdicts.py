"""Error bars and verdicts, against seeded simulations and counts by hand."""

import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import cpfast

GUARANTEES = ["cell", "joint", "fraction", "average", "l2"]
ONES = xr.DataArray(np.ones((99, 2)), dims=("sample", "x"))
UNIT = cpfast.calibrate(0 * ONES, ONES, 0.1)  # Its radius is 1.


def errors(rng, n, rho=0.0, shared=0.6):
    """AR(1) in time, with a part that all 16 cells share."""
    noise = shared**0.5 * rng.normal(size=(n + 50, 1))
    noise = noise + (1 - shared) ** 0.5 * rng.normal(size=(n + 50, 16))
    return signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], noise, axis=0)[50:]


def dated(values, first=0):
    days = (first + np.arange(len(values))).astype("M8[D]").astype("M8[ns]")
    return xr.DataArray(values, {"time": days}, ("time", "x"))


def calibrate(truth, guarantee="cell", **options):
    fraction = 0.8 if guarantee == "fraction" else None
    zero = xr.zeros_like(truth) if isinstance(truth, xr.DataArray) else 0 * truth
    return cpfast.calibrate(zero, truth, 0.1, guarantee=guarantee, fraction=fraction, **options)


def evaluate(band, truth, **options):
    zero = xr.zeros_like(truth) if isinstance(truth, xr.DataArray) else 0 * truth
    return band.evaluate(zero, truth, **options)


def trial(kind, guarantee, rng):
    if kind == "dated":
        band = calibrate(dated(errors(rng, 100, 0.85)), guarantee)
        return evaluate(band, dated(errors(rng, 100, 0.85), 1000))
    if kind == "clusters":
        options = {"clusters": np.repeat(np.arange(40), 1 + np.arange(40) % 7)}
        old, new = (errors(rng, 40)[options["clusters"]] for _ in range(2))
        return evaluate(calibrate(old, guarantee, **options), new, **options)
    n, tests, shared = {"long test": (60, 600, 0), "short test": (200, 20, 0.8)}[kind]
    band = calibrate(errors(rng, n, shared=shared), guarantee)
    return evaluate(band, errors(rng, tests, shared=shared))


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize(
    "kind", ["long test", "short test", "clusters", pytest.param("dated", marks=pytest.mark.slow)]
)
def test_a_sound_bands_target_lies_in_its_range_which_is_not_much_too_wide(kind, guarantee):
    rng = np.random.default_rng(0)
    results = [trial(kind, guarantee, rng) for _ in range(50)]
    gaps, sizes = np.array([(abs(x.coverage - 0.9), x.standard_error) for x in results]).T
    assert np.mean(gaps <= 2 * sizes) >= 0.9
    assert np.mean([x.likely_range[0] <= 0.9 <= x.likely_range[1] for x in results]) >= 0.9
    assert np.median(sizes) < 2 * np.sqrt(np.mean(gaps**2))


@pytest.mark.parametrize("guarantee", ["cell", "joint"])
def test_a_sound_band_is_seldom_too_low_and_a_narrow_one_mostly(guarantee):
    rng, alarms = np.random.default_rng(0), {1: 0, 2: 0}
    for _ in range(200):
        truth = rng.normal(size=(150, 1)) + rng.normal(size=(150, 20))
        band = calibrate(truth[:39], guarantee)
        for growth in alarms:
            alarms[growth] += evaluate(band, growth * truth[39:]).verdict == "too low"
    assert alarms[1] <= 12
    assert alarms[2] >= 190


@pytest.mark.parametrize("held", [0, 30, 45, 50])
def test_single_events_get_the_binomial_range_of_both_sets_together(held):
    band = calibrate(np.ones((199, 2)), "joint")  # Its rank gives exactly 90%.
    truth = np.random.default_rng(0).permutation(2.0 * (np.arange(50) >= held))
    result = evaluate(band, np.stack([truth, 0 * truth], 1))
    trials, share = 1 / (1 / 50 + 1 / 199), held / 50
    spread = max(share * (1 - share), 0.09)
    assert result.standard_error == pytest.approx((spread / trials) ** 0.5)
    low = stats.beta.ppf(0.025, trials * share, trials * (1 - share) + 1) if held else 0
    high = stats.beta.ppf(0.975, trials * share + 1, trials * (1 - share)) if held < 50 else 1
    assert result.likely_range == pytest.approx((low, high))
    assert result.verdict == ("too low" if held < 45 else "reached")
    assert f"± {result.standard_error:.2%} on 50 samples, likely range {low:.1%} to" in repr(result)


@pytest.mark.parametrize("size", [0.1, 99])
def test_one_sample_or_one_cluster_is_too_few_to_tell(size):
    rng = np.random.default_rng(0)
    band, truth = calibrate(errors(rng, 100)), size * errors(rng, 30)
    for result in (evaluate(band, truth[:1]), evaluate(band, truth, clusters=[7] * 30)):
        assert result.verdict == "too few to tell"
        assert np.isnan(result.standard_error)
        assert repr(result).endswith("too few to tell)")
        assert "nan" not in repr(result)


def test_a_band_that_breaks_down_midway_is_too_low():
    rng = np.random.default_rng(0)
    truth = errors(rng, 400) * np.where(np.arange(400) < 200, 1, 5)[:, None]
    old = errors(rng, 100)
    assert evaluate(calibrate(dated(old)), dated(truth, 500)).verdict == "too low"
    assert evaluate(calibrate(old), truth).verdict == "too low"


def test_sound_strata_are_seldom_too_low_and_a_narrow_one_is():
    rng, strata, alarms = np.random.default_rng(0), np.arange(480) % 12, 0
    for _ in range(40):
        band, truth = calibrate(errors(rng, 480, shared=0), strata=strata), errors(rng, 480, 0, 0)
        truth[strata == 3] *= 1.5
        found = evaluate(band, truth, strata=strata).by_stratum
        assert found.pop(3).verdict == "too low"
        alarms += any(own.verdict == "too low" for own in found.values())
    assert alarms <= 2


def test_a_shifted_band_has_the_luck_of_its_few_heavy_samples():
    rng = np.random.default_rng(0)
    old, new = errors(rng, 400), errors(rng, 2000)
    ratio = np.where(np.arange(400) < 40, 1, 1e-9)
    shifted = cpfast.calibrate_shifted(0 * old, old, 0.1, ratio=ratio)
    found = evaluate(shifted, new, ratio=np.ones(2000)).standard_error
    plain = evaluate(calibrate(old[:40]), new).standard_error
    assert plain <= found < 2 * plain


def test_calibration_dates_are_noticed_in_any_order_and_after_loading(tmp_path):
    truth = dated(errors(np.random.default_rng(0), 300))
    calibrate(truth[:100]).save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    own = evaluate(band, truth[99::-1])
    assert (own.reused_samples, own.verdict) == (100, "not held out")
    assert "100 of them at the dates of calibration samples" in repr(own)
    later = evaluate(band, truth[98:])
    assert later.reused_samples == 2
    assert later.verdict in ("reached", "within chance")


def test_dates_put_shuffled_samples_in_order():
    rng = np.random.default_rng(0)
    band, truth = calibrate(dated(errors(rng, 500))), dated(errors(rng, 400, 0.9), 1000)
    shuffled = truth[rng.permutation(400)]
    assert evaluate(band, shuffled).standard_error == evaluate(band, truth).standard_error
    assert evaluate(band, shuffled).independent_samples < 150
    assert evaluate(band, truth.values).independent_samples < 150
    assert evaluate(band, shuffled.values).independent_samples == 400


def test_clusters_weigh_equally_however_they_come(backend):
    truth = np.array([[0, 0], [5, 5], [0, 5], [np.nan] * 2, [0, 0], [0, 0], [0, 5]])
    clusters = np.array([3, 1, 3, 1, 3, 3, 2])
    truth, named = backend.put(truth), xr.DataArray(truth, {"sample": clusters}, ("sample", "x"))
    parts = [
        cpfast.Evaluator(UNIT).update(0 * truth[cut], truth[cut], clusters=clusters[cut])
        for cut in (slice(3), slice(3, None))
    ]
    for result in (
        evaluate(UNIT, truth, clusters=clusters),
        evaluate(UNIT, named),
        evaluate(UNIT, named, max_memory="1.5kB"),
        parts[1].merge(parts[0]).result(),
    ):
        assert result.coverage == pytest.approx((7 / 8 + 0 + 1 / 2) / 3)
        assert (result.samples, result.independent_samples) == (6, 3)
        assert "6 samples in 3 clusters" in repr(result)
    assert evaluate(UNIT, named, clusters=np.arange(7)).coverage == 8 / 12
    with pytest.raises(ValueError, match=r"clusters is .?left out.? in this batch"):
        parts[0].update(0 * truth, truth)


def test_samples_with_no_label_stand_alone_beside_labelled_ones():
    evaluator, covered = cpfast.Evaluator(UNIT), np.zeros((2, 2))
    missed = xr.DataArray(np.full((3, 2), 5.0), {"sample": [8, 8, 8]}, ("sample", "x"))
    for truth in (covered, missed, covered):
        evaluator.update(0 * truth, truth)
    assert evaluator.result().coverage == 4 / 5


def test_strata_and_fields_together_weigh_their_clusters_equally():
    truth = np.array([[0.0], [0], [0], [5], [0], [5], [5]])
    options = {"clusters": [*"aaabcdd"], "strata": [0, 0, 0, 0, 1, 1, 1]}
    ones = np.ones((40, 1))
    result = evaluate(calibrate(ones, strata=np.arange(40) % 2), truth, **options)
    assert [x.coverage for x in (result, *result.by_stratum.values())] == [0.5] * 3
    bands = cpfast.calibrate({"u": 0 * ones, "v": 0 * ones}, {"u": ones, "v": ones}, 0.1,
                             guarantee="joint", together=True)  # fmt: skip
    truths = {"u": truth, "v": 5.0 * (np.arange(7) == 0)[:, None]}
    both = bands.evaluate(dict.fromkeys("uv", 0 * truth), truths, clusters=options["clusters"])
    assert both.coverage == pytest.approx((2 / 3 + 1) / 4)
    assert f"± {both.standard_error:.2%} on 7 samples in 4 clusters" in repr(both)
