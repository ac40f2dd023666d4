"""Many samples of few cells, which take other paths than a field does."""

from fractions import Fraction

import numpy as np
import pytest

import cpfast
from kernel_support import as_numpy, assert_same_bits


@pytest.mark.parametrize("shape", [(4000, 2, 2), (3001, 3, 1), (16005, 1, 1)])
@pytest.mark.parametrize("options", [{}, {"guarantee": "average", "over": 1, "weights": 2}])
def test_evaluate_counts_every_sample(backend, shape, options):
    rng = np.random.default_rng(0)
    pred, truth = rng.normal(size=(2, *shape))
    scale, mask = rng.random(shape[1:]) + 0.5, rng.random(shape) < 0.9
    band = cpfast.calibrate(pred[:99], truth[:99], 0.3, scale=scale, **options)
    result = band.evaluate(backend.put(pred), backend.put(truth), scale=scale, mask=mask)
    lower, upper = band.interval(pred, scale=scale)
    within = (lower <= truth) & (truth <= upper) & mask
    np.testing.assert_array_equal(as_numpy(result.coverage_by_cell), within.sum(0) / mask.sum(0))
    assert result.mean_width == pytest.approx((upper - lower)[mask].mean())
    seen = mask.any(1)
    shares = within.sum(1)[seen] / mask.sum(1)[seen] if options else within[mask]
    assert result.coverage == pytest.approx(shares.mean())


@pytest.mark.parametrize("depth", [100, 128, 129, 300, 1025])
@pytest.mark.parametrize("ascending", [False, True])
def test_deep_ranks_match_a_sort(backend, depth, ascending):
    scores = np.random.default_rng(depth).random((8999, 9), np.float32)
    ordered = np.sort(scores, axis=0)
    given = backend.put(ordered if ascending else scores)
    assert_same_bits(cpfast.conformal_quantile(given, Fraction(depth, 9000)), ordered[-depth])
