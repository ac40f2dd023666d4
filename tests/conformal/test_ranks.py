"""Which α a float stands for, and the warning of infinite radii."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import cpfast
from cpfast.arguments import as_share


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("alpha", [1 - 0.9, 1 - np.float32(0.9), 1 - torch.tensor(0.9), 0.3 - 0.2])
def test_one_less_a_coverage_is_its_decimal(alpha):
    scores = torch.arange(1.0, 10)[:, None]
    assert cpfast.calibrate(0 * scores, scores, alpha).radius == 9
    assert cpfast.conformal_rank(9, alpha) == cpfast.samples_needed(alpha) == 9


@pytest.mark.parametrize("kind", [float, np.float64, np.float32])
def test_every_coverage_of_four_digits(kind):
    for count in range(1, 10_000):
        alpha = kind(1) - kind(count / 10_000)  # NumPy 1 would widen a float32 beside a plain 1.
        assert as_share(alpha, "alpha") == 1 - Fraction(count, 10_000)


@pytest.mark.parametrize(
    "alpha",
    [Fraction(1 - 0.9), Decimal("0.09999999999999998"), 0.1 - 1e-15, 1 / 3, 1e-20, 1 - 2**-53],
)
def test_other_alphas_stay_as_they_print(alpha):
    assert as_share(alpha, "alpha") == Fraction(str(alpha))


def streamed(pred, truth, alpha, **options):
    calibrator = cpfast.Calibrator(alpha, max_samples=len(pred), **options)
    calibrator.update(pred, truth)
    return calibrator.band()


def shifted(pred, truth, alpha, **options):
    return cpfast.calibrate_shifted(pred, truth, alpha, ratio=torch.ones(40), **options).at(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("make", [cpfast.calibrate, streamed, shifted])
@pytest.mark.parametrize(
    ("options", "count"),
    [({}, "1 of 3"), ({"tails": "split"}, "1 of 3"), ({"guarantee": "joint"}, "1 of 1")],
)
def test_failed_forecasts_that_make_a_radius_infinite_get_a_warning(device, make, options, count):
    truth = torch.arange(120.0, device=device).view(40, 3)
    pred = torch.zeros_like(truth)
    truth[:, 2], pred[:1, 0] = math.nan, math.nan
    with np.testing.assert_no_warnings():
        make(pred, truth, 0.1, **options)
    pred[:5, 0] = math.nan
    with pytest.warns(UserWarning, match=f"{count} radii are infinite.*failed forecast") as caught:
        assert make(pred, truth, 0.1, **options).radius_above.flatten()[0] == math.inf
    assert [warning.filename for warning in caught] == [__file__]
