from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm

from cpfast.metrics import Recalibration, gaussian_metrics

FIXTURES = Path(__file__).parents[1] / "fixtures"


def overconfident(seed):
    rng = np.random.default_rng(seed)
    mean, std = rng.normal(size=(200, 100)), rng.uniform(0.5, 2, (200, 100))
    return mean, std, mean + 1.3 * std * rng.normal(size=mean.shape)


@pytest.fixture(scope="module")
def fitted():
    return gaussian_metrics(*overconfident(0)).recalibration


@pytest.mark.parametrize("alpha", [0.5, 0.2, 0.1])
def test_the_map_repairs_the_coverage_of_new_forecasts(fitted, alpha):
    mean, std, truth = overconfident(1)
    lower, upper = fitted.interval(mean, std, alpha)
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(1 - alpha, abs=0.015)
    assert fitted.half_width(alpha) == pytest.approx(1.3 * norm.ppf(1 - alpha / 2), rel=0.03)


@pytest.mark.parametrize("factor", [0.2, 1, 1.3, 1.5, 2, 3, 10])
def test_a_level_is_kept_or_refused(factor):
    errors = norm.ppf((np.arange(20_000) + 0.5) / 20_000, scale=factor)
    fitted = gaussian_metrics(0 * errors, 1.0, errors).recalibration
    widest = np.mean(np.abs(errors) <= norm.ppf(0.5 + 49 / 99))
    for alpha in (0.5, 0.2, 0.1, 0.05, 0.01, 0.001):
        if 1 - widest > 1.1 * alpha:
            with pytest.raises(ValueError, match=rf"held only {widest:.1%} .* scale="):
                fitted.interval(0 * errors, 1.0, alpha)
        else:
            lower, upper = fitted.interval(0 * errors, 1.0, alpha)
            assert np.mean((errors < lower) | (errors > upper)) <= 1.1 * alpha
    assert ("fitted only" in repr(fitted)) == (factor >= 1.5)


def test_tensors_stay_tensors_and_halves_widen(fitted):
    lower, upper = fitted.interval(torch.zeros(2, 3).half(), torch.ones(3).half())
    torch.testing.assert_close(upper, torch.full((2, 3), fitted.half_width()))
    torch.testing.assert_close(lower, -upper)


def test_bad_arguments(fitted):
    with pytest.raises(ValueError, match="alpha is 95"):
        fitted.half_width(95)
    with pytest.raises(ValueError, match="std has shape"):
        fitted.interval(np.zeros((2, 3)), np.ones(2))
    with pytest.raises(ValueError, match="negative"):
        fitted.interval(np.zeros(2), -np.ones(2))
    with pytest.raises(ValueError, match="ascending"):
        Recalibration(np.array([0, 1.0]), np.array([1.0, 0]))


def test_save_and_load(fitted, tmp_path):
    fitted.save(tmp_path / "map.h5")
    assert Recalibration.load(tmp_path / "map.h5").half_width(0.1) == fitted.half_width(0.1)
    with pytest.raises(FileExistsError):
        fitted.save(tmp_path / "map.h5")


def test_version_1_file():
    loaded = Recalibration.load(FIXTURES / "recalibration_v1.h5")
    assert loaded.coverages.tolist() == [0, 0.5, 1]
    assert loaded.half_width(0.5) == pytest.approx(norm.ppf(0.9))
