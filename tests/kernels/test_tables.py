"""Sorting, looking up and the CRPS on every back end, against NumPy and scoringrules."""

from fractions import Fraction

import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpfast import kernels
from cpfast.kernels import Rank, ScoreKind, Source, backends
from kernel_support import (
    as_numpy,
    assert_same_bits,
    emulated_module,
    numpy_scores,
    random_source,
    slow_on,
    sources,
    values,
)

FLOATS = [torch.float32, torch.float64]
RANKS = [*(Rank.of_share(Fraction(i, 12), extra=i % 2) for i in range(1, 13)), Rank(1), Rank(40)]
LIMITS = [(None, None), (0.0, None), (None, 0.5), (-1.0, 0.25)]
seeds = st.integers(0, 2**32)


def check_sort(backend, source):
    ordered = np.sort(numpy_scores(source), axis=0)
    counts = (~np.isnan(ordered)).sum(0)
    wanted = np.array([[rule.among(int(count)) for count in counts] for rule in RANKS])
    selected = np.take_along_axis(ordered, np.clip(wanted - 1, 0, len(ordered) - 1), 0)
    selected[wanted > counts] = np.inf
    selected[:, counts == 0] = np.nan
    with backend.forced():
        source = backend.put(source)
        results = kernels.sort(source), kernels.select(source, RANKS)
    for (found, observed), expected in zip(results, (ordered, selected), strict=True):
        assert_same_bits(found, expected)
        assert observed.tolist() == counts.tolist()


@settings(max_examples=20)
@given(sources(cols=40))
def test_sort_matches_numpy(backend, drawn):
    check_sort(backend, drawn[0])


@slow_on("emulated")
@pytest.mark.parametrize("dtype", FLOATS)
def test_sort_at_every_level_of_the_network(backend, dtype):
    rng = np.random.default_rng(0)
    for rows in (16, 33, 96, 129, 300, 513, 1024, 1025, 2100):
        score = ScoreKind.ABOVE if rows % 2 else ScoreKind.ABSOLUTE
        truth, pred = (values(rng, (rows, 4), "normal", dtype) for _ in range(2))
        truth[:, 1][rng.random(rows) < 0.5] = torch.nan
        check_sort(backend, Source(score, truth, pred))


@pytest.mark.parametrize("shape", [(5, 1100), (70, 136), (40, 260)])
def test_sort_in_several_tiles(backend, shape):
    rng = np.random.default_rng(1)
    truth, pred, scale = (values(rng, shape, "special") for _ in range(3))
    mask = torch.from_numpy(rng.random(shape) < 0.9)
    check_sort(backend, Source(ScoreKind.ABOVE, truth, pred, None, scale.abs(), mask))


def test_many_ranks_take_one_pass(backend):
    ran = []
    with backend.forced(ran=ran):
        kernels.select(backend.put(Source(ScoreKind.VALUE, torch.zeros(50, 4))), RANKS * 9)
    assert len(ran) == (backend.module is not None)


def test_a_long_column_is_selected_from_a_few_ranks_at_a_time():
    scores, ran = torch.randperm(20_000).float()[:, None], []
    with backends.forced(ran=ran):
        found, _ = kernels.select(Source(ScoreKind.VALUE, scores), RANKS)
    assert found[:, 0].tolist() == [
        rank - 1 if rank <= 20_000 else np.inf for rank in (rule.among(20_000) for rule in RANKS)
    ]
    assert ran == ["bracket", "bracket"]


def random_table(rng, rows, cols, pattern, dtype):
    """Counts of every size, and below them rows that would mislead a kernel that used them."""
    table = np.sort(as_numpy(values(rng, (rows, cols), pattern, dtype)), axis=0)
    counts = (~np.isnan(table)).sum(0)
    counts = np.where(rng.random(cols) < 0.3, rng.integers(0, counts + 1), counts)
    unused = np.arange(rows)[:, None] >= counts
    table[unused] = rng.choice([np.nan, -9.0, 9.0], unused.sum())
    return table, counts


def check_look_up(backend, source, table, counts):
    wide = source._replace(truth=source.truth.double()) if table.dtype == np.float64 else source
    scores = numpy_scores(wide)
    with backend.forced():
        found = kernels.look_up(backend.put(source), backend.put(table), backend.put(counts))
    used = (np.arange(len(table))[:, None] < counts)[:, None]
    for result, holds in zip(found, (np.less, np.less_equal), strict=True):
        expected = (holds(table[:, None], scores) & used).sum(0, dtype=np.int32)
        assert_same_bits(result, np.where(np.isnan(scores), np.int32(-1), expected))


@settings(max_examples=25)
@given(
    sources(rows=80, cols=40),
    seeds,
    st.sampled_from([1, 2, 7, 64, 100]),
    st.sampled_from(["normal", "ties", "special"]),
    st.sampled_from(FLOATS),
)
def test_look_up_matches_counting(backend, drawn, seed, entries, pattern, dtype):
    source, rng = drawn[0], np.random.default_rng(seed)
    check_look_up(
        backend, source, *random_table(rng, entries, source.truth.shape[1], pattern, dtype)
    )


@pytest.mark.parametrize(("rows", "cols", "entries"), [(2, 300, 99), (9, 21, 900), (150, 9, 4000)])
@pytest.mark.parametrize("pattern", ["normal", "ties"])
def test_look_up_in_long_tables(backend, rows, cols, entries, pattern):
    rng = np.random.default_rng(2)
    source = random_source(rng, (rows, cols), ScoreKind.ABOVE, pattern, torch.float32)
    check_look_up(backend, source, *random_table(rng, entries, cols, pattern, torch.float32))


def crps_of_members(source, table, counts, limits):
    truth, pred, _, scale = (as_numpy(operand, np.float64) for operand in source.operands[:4])
    scale = np.ones_like(pred) if scale is None else scale
    low, high = -np.inf if limits[0] is None else limits[0], limits[1]
    terms = np.zeros_like(truth)
    for col in np.flatnonzero(counts):
        entries = table[: counts[col], col].astype(np.float64)
        with np.errstate(invalid="ignore"):
            members = pred[:, col, None] + scale[:, col, None] * entries
            members = np.where(np.isinf(entries), entries, members).clip(low, high)
            crps = scoringrules.crps_ensemble(
                truth[:, col], members, estimator="qd", backend="numpy"
            )
        finite = np.isfinite(truth + pred + scale)[:, col] & np.isfinite(members).all(1)
        terms[:, col] = np.where(finite, crps, np.inf)
    return np.where(np.isnan(numpy_scores(source)), 0, terms)


def check_crps(backend, source, table, counts, limits, weights=None):
    terms = crps_of_members(source, table, counts, limits)
    with backend.forced():
        given = map(backend.put, (source, table, counts))
        by_cell, by_sample = kernels.crps(*given, limits, backend.put(weights))
    tolerance = 1e-12 if table.dtype == np.float64 else 2e-6
    weighed = terms if weights is None else np.where(weights > 0, terms, 0) * weights
    for found, expected in ((by_cell, terms.sum(0)), (by_sample, weighed.sum(1))):
        assert (as_numpy(found).shape, as_numpy(found).dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(as_numpy(found), expected, tolerance, tolerance)


@settings(max_examples=25)
@given(seeds, st.sampled_from(LIMITS), st.sampled_from(FLOATS), st.sampled_from(["normal", "ties"]))
def test_crps_matches_scoringrules(backend, seed, limits, dtype, pattern):
    rng = np.random.default_rng(seed)
    shape, entries = (rng.integers(1, 80), rng.integers(1, 40)), rng.integers(1, 90)
    scaled, masked, weighted = rng.random(3) < 0.5
    stored = [torch.float32, torch.bfloat16, dtype][rng.integers(3)]
    source = random_source(
        rng, shape, ScoreKind.ABOVE, pattern, stored, scaled=scaled, masked=masked
    )
    weights = rng.integers(0, 4, shape[1]) / 2 if weighted else None
    check_crps(
        backend, source, *random_table(rng, entries, shape[1], pattern, dtype), limits, weights
    )


@pytest.mark.parametrize(
    ("rows", "cols", "entries"), [(3, 290, 5), (300, 34, 700), (9, 11, 1500), (20, 7, 5000)]
)
def test_crps_of_long_tables_and_in_parts(backend, rows, cols, entries):
    rng = np.random.default_rng(3)
    source = random_source(rng, (rows, cols), ScoreKind.ABOVE, "normal", torch.float32)
    table, counts = random_table(rng, entries, cols, "normal", torch.float32)
    check_crps(backend, source, table, counts, (0.0, None))


@pytest.mark.parametrize("limits", LIMITS)
def test_crps_with_infinities_and_outliers(backend, limits):
    inf, nan = np.inf, np.nan
    tables = [[-inf, -1, 0, 1], [-1, 0, 1, inf], [-1e30, 0.1, 1e30, 1e30], [-inf, -inf, inf, inf]]
    tables += [[-1, 0, 0, 1]]
    cases = [(0.2, 0, 1), (0.2, 0.2, 0), (3, 0.1, 0), (inf, 0, 1), (0, nan, 1), (0, -inf, 1)]
    cases += [(0, 0, inf), (0, 0, nan), (nan, inf, 1), (-7, 0, 2)]
    # Each pair has a column of its own, so that no infinite term hides another.
    table = np.repeat(np.float32(tables).T, len(cases), axis=1)
    truth, pred, scale = torch.tensor(cases * len(tables)).T[:, None]
    source, counts = Source(ScoreKind.ABOVE, truth, pred, None, scale), np.full(table.shape[1], 4)
    weights = np.float64(np.isfinite(crps_of_members(source, table, counts, limits)[0]))
    check_crps(backend, source, table, counts, limits, weights)


def test_a_dry_forecast_of_a_dry_day_scores_exactly_0(backend):
    table, counts = torch.linspace(-3, 0.7, 50)[:, None], torch.tensor([50])
    source = Source(ScoreKind.ABOVE, torch.zeros(9, 1), -torch.linspace(1, 5, 9)[:, None])
    with backend.forced():
        assert kernels.crps(*map(backend.put, (source, table, counts)), (0, None))[0].item() == 0


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_column_too_long_for_shared_memory_is_left_to_torch(dtype):
    module, rng = emulated_module(), np.random.default_rng(4)
    module.set_card(2, 64 << 10)
    try:
        longest = module.longest_columns(int(dtype == torch.float64))
        for extra in (0, 1):
            scores = Source(
                ScoreKind.VALUE, values(rng, (longest["sort"] + extra, 2), "normal", dtype)
            )
            table, counts = random_table(rng, longest["crps"] + extra, 2, "normal", dtype)
            source, ran = random_source(rng, (3, 2), ScoreKind.ABOVE, "normal", dtype), []
            with backends.forced(emulator=module, ran=ran):
                assert_same_bits(kernels.sort(scores)[0], np.sort(scores.truth.numpy(), axis=0))
                found, _ = kernels.crps(source, *map(torch.from_numpy, (table, counts)))
            expected = crps_of_members(source, table, counts, (None, None)).sum(0)
            np.testing.assert_allclose(found, expected, rtol=2e-6)
            assert len(ran) == (0 if extra else 2)
    finally:
        module.set_card(2, 227 << 10)
