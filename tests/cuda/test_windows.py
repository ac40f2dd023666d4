"""Inputs that defeat the guesses of CUDA's selection, against a NumPy sort.

A sampled window can miss its rank on either side or overflow its store, and counts can mislead a
bisection. Each must cost only time. The card is a small one, so that small inputs are sampled.
"""

from fractions import Fraction

import numpy as np
import pytest
import torch

from cpfast import kernels
from cpfast.kernels import Rank, ScoreKind, Source
from cpfast.kernels.backends import forced
from kernel_support import assert_same_bits, order_statistic

pytestmark = pytest.mark.emulated

SHARED_BYTES = 64 << 10
WINDOWS = ["window", "window_split"]
MEDIAN = Rank.of_share(Fraction(1, 2))


@pytest.fixture
def small_card(emulated):
    emulated.set_card(2, SHARED_BYTES)
    yield emulated
    emulated.set_card(2, 227 << 10)


def hard_columns(rows, dtype):
    """Eight columns, each of which fails a window or a bisection in its own way."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=rows).astype(dtype)
    unsigned = np.dtype(f"u{noise.itemsize}")
    near_one = (np.ones(rows, dtype).view(unsigned) + rng.integers(0, 3, rows, unsigned)).view(
        dtype
    )
    rare = rng.permutation(rows) < 3
    columns = [
        np.where(rare, np.sort(noise), 0),  # A sample sees one tie, and no extreme.
        np.where(rare, noise, np.inf),
        np.where(rare, noise, np.nan),  # It sees nothing.
        np.where(noise > 0, np.inf, -np.inf),  # The window takes in every score.
        np.where(np.abs(noise) < 1.5, near_one, 1e30 * noise),  # Only the last byte tells.
        np.sort(noise),
        np.sign(noise) * 2.0 ** rng.integers(-120, 120, rows),
        np.full(rows, np.nan),
    ]
    scores = np.stack(columns, 1).astype(dtype)
    scores[:2, 0] = [-7, 7]
    return scores


def check_columns(module, algorithm, scores):
    rules = [Rank(1), MEDIAN, Rank.of_share(Fraction(1))]
    ran = []
    with forced(emulator=module, algorithm=algorithm, ran=ran):
        values, counts = kernels.select(Source(ScoreKind.VALUE, torch.from_numpy(scores)), rules)
    found = [[order_statistic(column, rule.among) for column in scores.T] for rule in rules]
    assert ran == [algorithm]
    assert_same_bits(values, np.array([[value for value, _ in row] for row in found], scores.dtype))
    assert counts.tolist() == [count for _, count in found[0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bisection_where_counts_mislead(emulated, dtype):
    check_columns(emulated, "bisect", hard_columns(1000, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("algorithm", WINDOWS)
def test_windows_that_miss_or_overflow_in_one_tile(small_card, algorithm, dtype):
    scores = hard_columns(2100 if algorithm == "window" else 8000, dtype)
    options = {"float64": dtype is np.float64, "shared_bytes": SHARED_BYTES}
    assert small_card.plan("select", *scores.shape, algorithm=algorithm, **options)["sampled"]
    check_columns(small_card, algorithm, scores)


@pytest.mark.parametrize("algorithm", WINDOWS)
@pytest.mark.parametrize("column", [0, 3, 4])
def test_a_window_that_fails_alone(small_card, algorithm, column):
    """No other failure has its tile read again."""
    scores = np.random.default_rng(1).normal(size=(5000, 8)).astype(np.float32)
    scores[:, 5] = hard_columns(len(scores), np.float32)[:, column]
    check_columns(small_card, algorithm, scores)


@pytest.mark.parametrize("algorithm", WINDOWS)
@pytest.mark.parametrize("per_row", [False, True])
def test_one_score_with_most_of_the_weight(small_card, algorithm, per_row):
    """It is the median, wherever it lies among the others, and a sample is unlikely to draw it."""
    group = 30_000
    scores = np.random.default_rng(2).normal(size=(1, 3 * group)).astype(np.float32)
    heavy = [11, group + 12_345, 3 * group - 1]
    scores[0, heavy] = [-3, 0.001, 3]
    weights = np.full(3 * group, 2**31 + 1)
    weights[heavy] = 2**50
    source = Source(ScoreKind.VALUE, torch.from_numpy(scores))
    with forced(emulator=small_card, algorithm=algorithm):
        values, totals = kernels.select_pooled(
            source, group, MEDIAN, per_row=per_row, cell_weights=torch.from_numpy(weights)
        )
    assert_same_bits(values, scores[:, heavy])
    assert totals.tolist() == [weights.reshape(3, group).sum(1).tolist()]


@pytest.mark.parametrize("algorithm", WINDOWS)
@pytest.mark.parametrize("weighted", [False, True])
def test_given_ranks_of_errors_with_gaps(small_card, algorithm, weighted):
    """As "average" asks for them. The second pool's ties overflow the store."""
    rng = np.random.default_rng(3)
    rows, group = 40, 1000
    truth = rng.normal(size=(rows, 2 * group)).astype(np.float32)
    truth[:, group:] = rng.integers(0, 2, (rows, group))
    mask = rng.random(truth.shape) < 0.8
    by_row = rng.integers(1, 2**40 if weighted else 2, (rows, 2))
    pools = [np.where(mask, np.abs(truth), np.nan)[:, i * group : (i + 1) * group] for i in (0, 1)]
    weights = [by_row[:, i].repeat(group) for i in (0, 1)]
    ranks = [int(weights[0].sum() * 0.75), int(weights[1].sum() * 0.4)]
    expected = [
        order_statistic(pool.ravel(), Rank(rank).among, weight)
        for pool, rank, weight in zip(pools, ranks, weights, strict=True)
    ]
    operands = torch.from_numpy(truth), torch.zeros(truth.shape)
    source = Source(ScoreKind.ABSOLUTE, *operands, mask=torch.from_numpy(mask))
    with forced(emulator=small_card, algorithm=algorithm):
        values, totals = kernels.select_pooled(
            source, group, torch.tensor([ranks]), per_row=False,
            row_weights=torch.from_numpy(by_row) if weighted else None,
        )  # fmt: skip
    assert_same_bits(values, np.array([[value for value, _ in expected]], np.float32))
    assert totals.tolist() == [[total for _, total in expected]]
