"""The kernels that read meshes in place, against Python's own sort and integers."""

import math
from itertools import accumulate

import numpy as np
import pytest
import torch

from cpfast.kernels import Meshes, Reduction, ScoreKind, reduce_meshes, select_meshes
from kernel_support import as_numpy, values

# The first has two parts on a GPU. Cut from one array, they start at every alignment.
SIZES = [16385, 1, 2049, 7, 255]


def cut(backend, *wholes):
    return [backend.put(whole).split(SIZES) for whole in wholes]


def by_sorting(scores, amounts, rank):
    pairs = sorted(pair for pair in zip(scores, amounts, strict=True) if not math.isnan(pair[0]))
    reached = list(accumulate((amount for _, amount in pairs), initial=0))[1:]
    if not any(reached):
        return math.nan, 0
    found = (score for (score, _), weight in zip(pairs, reached, strict=True) if weight >= rank)
    return next(found, math.inf), reached[-1]


@pytest.mark.parametrize(
    ("pattern", "dtype", "per_sample"),
    [
        ("normal", torch.float32, True),
        ("ties", torch.float32, False),
        ("ties", torch.float64, True),
    ],
)
def test_selection_counts_weights_past_32_bits(backend, pattern, dtype, per_sample):
    rng = np.random.default_rng(0)
    scores = values(rng, (sum(SIZES),), pattern, dtype)
    scores[torch.from_numpy(rng.random(len(scores)) < 0.1)] = scores[SIZES[0]] = torch.nan
    weights = torch.from_numpy(rng.random(len(scores)) - 0.1).float()
    units = [2.0**33, 1.0, 3e13, 5.0, 2.0**31]
    stated = zip(weights.tolist(), np.repeat(units, SIZES), strict=True)
    amounts = torch.tensor([math.ceil(max(weight, 0) * unit) for weight, unit in stated])
    pools = SIZES if per_sample else [len(scores)]
    ranks = [2**45, 1, 1, 1000, 2**36] if per_sample else [2**53 + 1]
    truth, areas = cut(backend, scores, weights)
    found, totals = select_meshes(
        Meshes(ScoreKind.VALUE, truth, weights=areas),
        backend.put(np.array(units)[:, None]),
        lambda _: backend.put(np.array(ranks)[:, None]),
        per_sample=per_sample,
    )
    given = ([pool.tolist() for pool in whole.split(pools)] for whole in (scores, amounts))
    expected, expected_totals = zip(*map(by_sorting, *given, ranks), strict=True)
    np.testing.assert_array_equal(as_numpy(found)[:, 0], expected)
    assert totals[:, 0].tolist() == list(expected_totals)


@pytest.mark.parametrize("reduction", Reduction)
def test_reduction_leaves_out_what_is_not_observed(backend, reduction):
    rng = np.random.default_rng(0)
    truth, pred, weights = (values(rng, (sum(SIZES),), "normal") for _ in range(3))
    weights = weights.clamp(min=0)
    truth[::7], weights[::11], truth[SIZES[0]], weights[-1] = (*[torch.nan] * 3, -1)
    pred[SIZES[0] - 1], weights[SIZES[0] - 1] = 9, 1
    truths, preds, areas = cut(backend, truth, pred, weights)
    found, totals = reduce_meshes(Meshes(ScoreKind.BELOW, truths, preds, weights=areas), reduction)
    expected = []
    for errors, own in zip((pred - truth).split(SIZES), weights.split(SIZES), strict=True):
        seen = (own > 0) & ~errors.isnan()
        kept, shares = errors[seen].double(), own[seen].double()
        if not seen.any():
            expected.append((math.nan, 0))
        else:
            value = kept.max() if reduction == Reduction.MAXIMUM else shares @ kept**2
            expected.append((float(value), float(shares.sum())))
    np.testing.assert_allclose(as_numpy(torch.cat([found, totals], 1)), expected, rtol=1e-12)
