import numpy as np
import pytest
from scipy import stats

import cpfast
from cpfast.conformal import diagnostics
from cpfast.samples import batch


def test_the_range_holds_the_coverage_of_simulated_bands():
    rng = np.random.default_rng(0)
    truth = rng.uniform(size=(60, 20_000))
    coverage = cpfast.calibrate(np.zeros_like(truth), truth, 0.1).radius
    expected = np.quantile(coverage, [0.05, 0.95])
    assert cpfast.coverage_range(60, 0.1) == pytest.approx(expected, abs=0.002)
    measured = np.quantile(rng.binomial(40, coverage) / 40, [0.1, 0.9])
    assert cpfast.coverage_range(60, 0.1, probability=0.8, test_samples=40) == tuple(measured)


def test_the_range_of_the_maximum_and_of_an_infinite_radius():
    assert cpfast.coverage_range(19) == pytest.approx((0.05 ** (1 / 19), 0.95 ** (1 / 19)))
    assert cpfast.coverage_range(18) == (1, 1)


@pytest.mark.parametrize(
    ("alpha", "tolerance", "probability"),
    [(0.1, 0.05, 0.9), (0.05, 0.01, 0.9), (0.01, 0.02, 0.99), (0.5, 0.1, 0.5), (0.1, 0.8, 0.9)],
)
def test_samples_needed_against_every_n(alpha, tolerance, probability):
    n = np.arange(cpfast.samples_needed(alpha), 6000)
    rank = np.array([cpfast.conformal_rank(each, alpha) for each in n])
    law = stats.beta(rank, n + 1 - rank)
    failing = n[law.cdf(1 - alpha + tolerance) - law.cdf(1 - alpha - tolerance) < probability]
    expected = failing.max(initial=n[0] - 1) + 1
    assert cpfast.samples_needed(alpha, tolerance, probability=probability) == expected


def test_samples_for_a_finite_radius():
    assert [cpfast.samples_needed(alpha) for alpha in (0.05, 0.1, 0.3, 0.01)] == [19, 9, 3, 99]


def test_difficulty_shows_what_a_scale_mends():
    rng = np.random.default_rng(0)
    std = rng.uniform(0.2, 2, (1000, 20))
    pred, truth = np.zeros_like(std), std * rng.normal(size=std.shape)
    truth[0], pred[1] = np.nan, np.nan
    plain = cpfast.calibrate(pred, truth, 0.1)
    found = cpfast.coverage_by_difficulty(plain, pred, truth, difficulty=std, bins=4)
    assert found.entries.tolist() == [999 * 5] * 4
    hardest = std[1:] > found.edges[3]
    assert found.coverage[3] == (np.abs(truth - pred) <= plain.radius)[1:][hardest].mean() < 0.8
    scaled = cpfast.calibrate(pred, truth, 0.1, scale=std)
    found = cpfast.coverage_by_difficulty(scaled, pred, truth, scale=std, bins=4)
    assert found.coverage == pytest.approx([0.9] * 4, abs=0.015)
    assert np.all((found.edges[:-1] < found.mean_width) & (found.mean_width < found.edges[1:]))


def test_clusters_weigh_equally_in_each_bin(monkeypatch):
    monkeypatch.setattr(batch, "CPU_ENTRIES", 6)
    band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)))
    truth = np.array([[0.0, 0], [0, 5], [0, 5], [0, 5], [5, 0]])
    found = cpfast.coverage_by_difficulty(
        band, 0 * truth, truth, difficulty=[0, 1], bins=2, clusters=[*"aaaab"]
    )
    assert (found.coverage.tolist(), found.entries.tolist()) == ([1 / 2, 5 / 8], [5, 5])


@pytest.mark.parametrize("option", ["period", "limits"])
def test_bins_add_up_to_the_evaluation_on_a_circle_and_within_limits(option):
    rng = np.random.default_rng(0)
    pred = rng.uniform(-40, 60, (80, 6))
    truth = pred + 20 * rng.normal(size=pred.shape)
    if option == "period":
        pred, truth = pred % 360, truth % 360
    truth = truth.clip(0)
    band = cpfast.calibrate(pred, truth, 0.3, **{option: 360 if option == "period" else (0, None)})
    found, whole = cpfast.coverage_by_difficulty(band, pred, truth), band.evaluate(pred, truth)
    assert np.average(found.coverage, weights=found.entries) == pytest.approx(whole.coverage)
    assert np.average(found.mean_width, weights=found.entries) == pytest.approx(whole.mean_width)


def test_equal_difficulties_share_a_bin():
    pred, truth = np.zeros((30, 3)), np.ones((30, 3))
    band = cpfast.calibrate(pred, truth)
    found = cpfast.coverage_by_difficulty(band, pred, truth, difficulty=[0, 0, 1], bins=10**9)
    assert (found.entries.tolist(), found.edges.tolist()) == ([60, 30], [0, 0, 1])
    found = cpfast.coverage_by_difficulty(band, pred, truth, mask=[True, False, False])
    assert found.entries.tolist() == [30]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cpfast.coverage_range(0), "n is 0"),
        (lambda: cpfast.coverage_range(50, probability=90), "probability is 90"),
        (lambda: cpfast.coverage_range(50, test_samples=10**12), "The limit"),
        (lambda: cpfast.samples_needed(0.05, 0), "tolerance is 0"),
        (lambda: cpfast.samples_needed(0.05, 1e-200), "limit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_coverage_by_difficulty_does_not_depend_on_the_working_set(monkeypatch):
    rng = np.random.default_rng(0)
    truth, scale = rng.normal(size=(200, 50)), rng.lognormal(size=(200, 50))
    truth[:3] = truth[:, 0] = np.nan
    band = cpfast.calibrate(np.zeros_like(truth), truth, 0.1, scale=scale)

    def figures():
        return cpfast.coverage_by_difficulty(band, np.zeros_like(truth), truth, scale=scale, bins=4)

    whole = figures()
    monkeypatch.setattr(batch, "CPU_ENTRIES", 100)
    for name, expected in vars(whole).items():
        np.testing.assert_allclose(getattr(figures(), name), expected)
    monkeypatch.setattr(diagnostics, "_EDGE_ENTRIES", 2000)
    sampled = figures()
    np.testing.assert_array_equal(sampled.edges[[0, -1]], whole.edges[[0, -1]])
    np.testing.assert_allclose(sampled.entries, whole.entries, rtol=0.15)
    assert sampled.entries.sum() == 197 * 49
