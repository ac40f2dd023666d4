"""Every selection algorithm on every back end, against a NumPy sort."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpfast import kernels
from cpfast.kernels import Rank, ScoreKind, Source, _cpu, backends
from kernel_support import (
    as_numpy,
    assert_same_bits,
    numpy_scores,
    order_statistic,
    random_source,
    slow_on,
    sources,
    values,
)

shares = st.fractions(Fraction(1, 1000), 1, max_denominator=1000)
ranks = st.builds(Rank.of_share, shares, extra=st.integers(0, 1)) | st.integers(1, 150).map(Rank)


def check_select(backend, source, rules):
    scores = numpy_scores(source)
    found = [[order_statistic(column, rule.among) for column in scores.T] for rule in rules]
    expected = np.array([[value for value, _ in row] for row in found], dtype=scores.dtype)
    ran = []
    for algorithm in backend.algorithms("select"):
        with backend.forced(algorithm=algorithm, ran=ran):
            values, counts = kernels.select(backend.put(source), rules)
        assert_same_bits(values, expected)
        assert counts.tolist() == [count for _, count in found[0]]
    return ran


def check_pooled(backend, source, group, rule, per_row, cell_weights=None, row_weights=None):
    scores = numpy_scores(source)
    rows, cols = scores.shape
    weights = np.ones((rows, cols), np.int64) * (1 if cell_weights is None else cell_weights)
    weights *= 1 if row_weights is None else row_weights.repeat(group, axis=1)
    pools = [
        [(row, slice(col, col + group)) for col in range(0, cols, group)]
        for row in (range(rows) if per_row else [slice(None)])
    ]
    expected = np.empty((len(pools), cols // group), scores.dtype)
    totals = np.empty(expected.shape, np.int64)
    for i, j in np.ndindex(expected.shape):
        rank_of = rule.among if isinstance(rule, Rank) else Rank(int(rule[i, j])).among
        pool = pools[i][j]
        expected[i, j], totals[i, j] = order_statistic(
            scores[pool].ravel(), rank_of, weights[pool].ravel()
        )
    for algorithm in backend.algorithms("select_pooled"):
        with backend.forced(algorithm=algorithm):
            found = kernels.select_pooled(
                backend.put(source), group, rule if isinstance(rule, Rank) else backend.put(rule),
                per_row=per_row, cell_weights=backend.put(cell_weights),
                row_weights=backend.put(row_weights),
            )  # fmt: skip
        assert_same_bits(found[0], expected)
        np.testing.assert_array_equal(as_numpy(found[1]), totals)


@given(sources(cols=40), st.lists(ranks, min_size=1, max_size=3))
def test_select_matches_a_sort(backend, drawn, rules):
    check_select(backend, drawn[0], rules)


@slow_on("emulated")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_select_at_the_edge_of_every_depth(backend, dtype):
    rng = np.random.default_rng(0)
    source = random_source(rng, (150, 19), ScoreKind.ABSOLUTE, "normal", dtype)
    for depth in (1, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 150):
        check_select(backend, source, [Rank(151 - depth)])


def test_forcing_an_algorithm_runs_it(backend):
    source = random_source(
        np.random.default_rng(0), (70, 9), ScoreKind.VALUE, "normal", torch.float32
    )
    ran = check_select(backend, source, [Rank(68)])
    assert ran[1:] == backend.algorithms("select")[1:]


def test_select_takes_more_ranks_than_one_call_holds(backend):
    source = random_source(
        np.random.default_rng(0), (20, 5), ScoreKind.VALUE, "ties", torch.float32
    )
    check_select(backend, source, [Rank(k) for k in range(1, 22)])


@slow_on("emulated")
@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ((37, 2600), "normal"),
        ((700, 110), "special"),
        ((70001, 1), "normal"),
        ((70001, 2), "ascending"),
        ((23000, 3), "ties"),
        ((66000, 1), "infinite"),
    ],
)
def test_select_across_tiles_and_threads(backend, shape, pattern):
    rng = np.random.default_rng(1)
    source = random_source(
        rng, shape, ScoreKind.ABSOLUTE, pattern, torch.float32, masked=shape[1] > 1
    )
    top = Rank.of_share(1 - Fraction(min(40, shape[0] // 10), shape[0]), extra=1)
    check_select(backend, source, [top])
    check_select(backend, source, [Rank.of_share(Fraction(1, 2))])


@given(
    sources(rows=9, cols=130),
    ranks,
    st.booleans(),
    st.sets(st.sampled_from(["cell", "row", "ranks"])),
)
def test_pooled_matches_a_sort(backend, drawn, rule, per_row, extras):
    source, group = drawn
    rng = np.random.default_rng(0)
    rows, cols = source.truth.shape
    group = max(group, cols // 8) if cols % max(group, cols // 8) == 0 else cols
    cell_weights = rng.integers(1, 2**20, cols) if "cell" in extras else None
    row_weights = rng.integers(1, 2**20, (rows, cols // group)) if "row" in extras else None
    if "ranks" in extras:
        most = group * (1 if per_row else rows) * 2 ** (19 * len(extras - {"ranks"}))
        rule = torch.from_numpy(rng.integers(1, most + 2, (rows if per_row else 1, cols // group)))
    check_pooled(backend, source, group, rule, per_row, cell_weights, row_weights)


@slow_on("emulated")
@pytest.mark.parametrize("pattern", ["normal", "ties", "descending", "special", "bits"])
@pytest.mark.parametrize("per_row", [False, True])
def test_pooled_on_large_pools(backend, pattern, per_row):
    rng = np.random.default_rng(2)
    dtype = torch.float64 if pattern == "bits" else torch.float32
    source = random_source(rng, (4, 2 * 17001), ScoreKind.ABOVE, pattern, dtype)
    for rule in (Rank(1), Rank.of_share(Fraction(9, 10))):
        check_pooled(backend, source, 17001, rule, per_row)
    check_pooled(backend, source, 17001, rule, per_row, rng.integers(1, 99, 2 * 17001))


@given(sources(rows=60), st.sampled_from([8, 16, 72]), st.lists(st.integers(0, 60), max_size=3))
def test_keep_largest_is_the_top_of_a_sort_for_any_batching(backend, drawn, depth, cuts):
    source = drawn[0]
    scores = numpy_scores(source)
    rows, cols = scores.shape
    kept = backend.put(np.full((depth, cols), np.nan, scores.dtype))
    counts = backend.put(np.zeros(cols, np.int64))
    for part in np.split(np.arange(rows), sorted(cuts)):
        if len(part):
            batch = (
                None if each is None else each[part[0] : part[-1] + 1] for each in source.operands
            )
            kernels.keep_largest(backend.put(Source(source.score, *batch)), kept, counts)
    padded = np.concatenate([scores, np.full((depth, cols), np.nan, scores.dtype)])
    assert_same_bits(kept, -np.sort(-padded, axis=0)[:depth])
    assert counts.tolist() == (~np.isnan(scores)).sum(0).tolist()


@given(st.fractions(0, 1).filter(bool), st.integers(-2, 2), st.integers(1, 2**61 - 1))
def test_a_share_of_any_precision_gives_exact_ranks(near, nudge, count):
    share = min(near + Fraction(nudge, 10**40), Fraction(1))
    if share > 0:
        rule = Rank.of_share(share, extra=1)
        assert rule.denominator <= 2**61
        for n in (count, min(near.denominator, 2**61) - 1):
            assert rule.among(n) == math.ceil((n + 1) * share)


def test_ranks_with_huge_terms_are_exact_in_the_kernels(backend):
    source = Source(ScoreKind.VALUE, torch.arange(1.0, 100)[:, None])
    rules = [Rank.of_share(Fraction(9, 10) + Fraction(d, 10**30), extra=1) for d in (-1, 0, 1)]
    assert kernels.select(backend.put(source), rules)[0].ravel().tolist() == [90, 90, 91]


@slow_on("emulated")
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 145])
@pytest.mark.parametrize("cols", [4, 132])
@pytest.mark.parametrize("pattern", ["special", "ascending"])
def test_select_on_contiguous_float32(backend, rows, cols, pattern):
    rng = np.random.default_rng(rows)
    truth, pred = (values(rng, (rows, cols), each) for each in (pattern, "ties"))
    for depth in {min(rows, each) for each in (1, 9, 17, 50, 128)}:
        check_select(backend, Source(ScoreKind.ABSOLUTE, truth, pred), [Rank(rows + 1 - depth)])


@slow_on("emulated")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_select_when_a_few_values_of_long_rows_are_not_finite(backend, dtype):
    rng = np.random.default_rng(0)
    truth, pred = (values(rng, (39, 1061), "normal", dtype) for _ in range(2))
    for array in (truth, pred):
        for odd in (math.nan, math.inf):
            array[rng.integers(39, size=6), rng.integers(1061, size=6)] = odd
    truth[20, 500] = pred[20, 500] = math.inf
    for depth in (3, 20):
        check_select(backend, Source(ScoreKind.ABSOLUTE, truth, pred), [Rank(40 - depth)])


def _misleading(rng, rows, cols):
    """Columns of every kind that a sample of the rows could misjudge, in runs and mixed."""
    normal = rng.normal(size=(rows, cols))
    row = np.arange(rows)[:, None]
    kinds = [
        normal,
        normal + 1e4,
        np.exp(20 * normal),
        np.round(normal),
        np.where(normal < 1, 0, normal),
        np.where(row % 2, normal, 1e6 * normal),
        np.where(rng.random((rows, cols)) < 0.02, 1e30 * normal, 1 + normal * 1e-6),
        np.where(normal < 1.7, np.nan, normal),
        np.where(normal > 0, np.inf, normal),
        normal * 1e-42,
        normal * 3e37,
    ]
    chosen = np.arange(cols) // 70 % len(kinds)
    chosen[-100:] = rng.integers(len(kinds), size=100)
    return np.choose(chosen, kinds)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.float32, ScoreKind.ABSOLUTE),
        (torch.bfloat16, ScoreKind.ABSOLUTE),
        (torch.float32, ScoreKind.ABOVE),
        (torch.float64, ScoreKind.ABOVE),
    ],
)
def test_select_by_bytes_is_exact_whatever_its_pilot_shows(dtype, kind):
    truth = torch.from_numpy(_misleading(np.random.default_rng(0), 514, 1104)).to(dtype)
    source = Source(kind, truth, torch.zeros_like(truth))
    ordered = np.sort(numpy_scores(source), axis=0)
    counts = (~np.isnan(ordered)).sum(0)
    for percents in ([95], [50], [1, 80, 100]):
        rules = [Rank.of_share(Fraction(percent, 100)) for percent in percents]
        places = (np.outer(percents, counts) + 99) // 100 - 1
        for isa in _cpu.instruction_sets():
            with backends.forced(isa=isa, algorithm="bytes"):
                assert_same_bits(
                    kernels.select(source, rules)[0], np.take_along_axis(ordered, places, 0)
                )
