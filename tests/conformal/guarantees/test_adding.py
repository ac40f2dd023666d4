"""A guarantee is one class."""

import numpy as np
import pytest
import torch

import cpfast
from cpfast import kernels
from cpfast.conformal.guarantees import GUARANTEES, Guarantee

TRUTH = np.random.default_rng(0).normal(size=(39, 2, 6))
PRED = np.zeros_like(TRUTH)


@pytest.fixture
def somewhere():
    class Somewhere(Guarantee):
        name = "somewhere"

        def reduce(self, source):
            scores = kernels.scores(source).unflatten(1, (-1, self.group))
            return scores.sort(-1).values[..., 0], None

        def held(self, covered, observed):
            return covered > 0

        def describe(self, group, level):
            return f"some cell of {group} is covered with probability {level}"

    yield {"guarantee": "somewhere", "over": 2}
    GUARANTEES.pop("somewhere", None)


def test_a_new_guarantee_needs_no_other_edit(somewhere, tmp_path):
    least = np.abs(TRUTH).min(2, keepdims=True)
    radius = np.sort(least, 0)[35]
    band = cpfast.calibrate(PRED, TRUTH, 0.1, **somewhere)
    stream = cpfast.Calibrator(0.1, max_samples=39, **somewhere)
    stream.update(PRED[:9], TRUTH[:9]).update(PRED[9:], TRUTH[9:])
    shifted = cpfast.calibrate_shifted(PRED, TRUTH, 0.1, ratio=np.ones(39), **somewhere)
    band.save(tmp_path / "band.h5")
    for each in (band, stream.band(), shifted.at(1), cpfast.Band.load(tmp_path / "band.h5")):
        np.testing.assert_array_equal(each.radius, radius)
        np.testing.assert_array_equal(each.contains(PRED, TRUTH), (least <= radius)[..., 0])
        assert each.evaluate(PRED, TRUTH).coverage == 36 / 39
    assert "some cell of each group over axes (2,) is covered" in repr(band)
    with pytest.raises(ValueError, match="tails has no meaning for guarantee 'somewhere'"):
        cpfast.calibrate(PRED, TRUTH, tails="split", **somewhere)


def test_an_unknown_name_is_an_error_everywhere(somewhere, tmp_path):
    cpfast.calibrate(PRED, TRUTH, **somewhere).save(tmp_path / "band.h5")
    cpfast.Calibrator(max_samples=39, **somewhere).save(tmp_path / "state.h5")
    del GUARANTEES["somewhere"]
    for attempt in (
        lambda: cpfast.calibrate(PRED, TRUTH, **somewhere),
        lambda: cpfast.calibrate_shifted(PRED, TRUTH, ratio=np.ones(39), **somewhere),
        lambda: cpfast.Calibrator(max_samples=39, **somewhere),
        lambda: cpfast.Band.load(tmp_path / "band.h5"),
        lambda: cpfast.Calibrator.load(tmp_path / "state.h5"),
    ):
        with pytest.raises(ValueError, match="guarantee is 'somewhere'"):
            attempt()


@pytest.mark.parametrize("guarantee", ["average", "l2"])
def test_a_weight_that_rounding_left_negative_is_zero(guarantee):
    weights = torch.linspace(-90, 90, 6).deg2rad().cos()
    assert weights[0] < 0
    given, clamped = (
        cpfast.calibrate(PRED, TRUTH, guarantee=guarantee, weights=each).radius
        for each in (weights, weights.clamp(min=0))
    )
    assert given == clamped
    with pytest.raises(ValueError, match="at least 0"):
        cpfast.calibrate(PRED, TRUTH, guarantee=guarantee, weights=weights - 1e-5)
