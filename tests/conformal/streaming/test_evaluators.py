import dataclasses

import numpy as np
import pytest

from cpfast import Evaluator, GaussianEvaluator, calibrate
from cpfast.metrics import gaussian_metrics

CUTS = [slice(0, 1), slice(1, 18), slice(18, 40)]


@pytest.fixture
def forecast():
    rng = np.random.default_rng(0)
    mean, truth = rng.normal(size=(2, 40, 3, 7)).astype(np.float32)
    truth[rng.random(truth.shape) < 0.2] = truth[0] = np.nan
    return mean, rng.uniform(0.5, 2, mean.shape).astype(np.float32), truth


@pytest.mark.parametrize("guarantee", ["cell", "joint", "fraction", "average", "l2"])
def test_coverage_streams_and_merges(backend, forecast, guarantee):
    options = {"guarantee": guarantee, "over": None if guarantee == "cell" else 2}
    options["fraction"] = 0.8 if guarantee == "fraction" else None
    band = calibrate(forecast[0][::-1], forecast[2], 0.3, scale=forecast[1], **options)
    forecast[0][5, 1, :] = np.inf
    pred, scale, truth = map(backend.put, forecast)
    parts = [Evaluator(band).update(pred[cut], truth[cut], scale=scale[cut]) for cut in CUTS]
    found = Evaluator(band).merge(parts[2]).merge(parts[0].merge(parts[1])).result()
    expected = band.evaluate(pred, truth, scale=scale)
    assert (found.samples, found.failed) == (39, expected.failed)
    assert found.coverage_by_cell.equal(expected.coverage_by_cell)
    for name in ("coverage", "standard_error", "mean_width"):
        assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=1e-6)
    assert found.coverage_along(1).allclose(expected.coverage_along(1))
    assert (
        parts[2].result().coverage
        == band.evaluate(pred[18:], truth[18:], scale=scale[18:]).coverage
    )


def test_evaluations_of_different_bands_do_not_merge(forecast):
    pred, _, truth = forecast
    first, second = (Evaluator(calibrate(pred + shift, truth, 0.3)) for shift in (0, 1))
    with pytest.raises(ValueError, match="radius is values with checksum"):
        first.merge(second.update(pred, truth))


def streamed(forecast, **options):
    parts = [GaussianEvaluator(**options).update(*(x[cut] for x in forecast)) for cut in CUTS]
    return parts[1].merge(parts[0]).merge(parts[2]).result()


def assert_close(found, expected, *, but=()):
    for field in dataclasses.fields(expected):
        if field.name not in ("recalibration", *but):
            assert getattr(found, field.name) == pytest.approx(getattr(expected, field.name))


def test_gaussian_metrics_stream_and_a_second_pass_judges_the_map(forecast):
    first = streamed(forecast)
    assert_close(first, gaussian_metrics(*forecast), but=("recalibrated", "recalibrated_area"))
    assert np.isnan(first.recalibrated_area)
    fitted = {"recalibration": first.recalibration}
    assert_close(streamed(forecast, **fitted), gaussian_metrics(*forecast, **fitted))
    leads = streamed(forecast, along=1, **fitted), gaussian_metrics(*forecast, along=1, **fitted)
    for found, expected in zip(*leads, strict=True):
        assert_close(found, expected, but=("recalibrated", "recalibrated_area"))


def test_a_refused_gaussian_batch_loses_nothing(forecast):
    mean, std, truth = forecast
    evaluator = GaussianEvaluator().update(*forecast)
    with pytest.raises(ValueError, match="std is 0"):
        evaluator.update(mean, 0 * std, truth)
    with pytest.raises(ValueError, match="has the field"):
        evaluator.update(*(x[:, :2] for x in forecast))
    assert evaluator.result().count == np.isfinite(truth).sum()
