"""Group reductions, moments and Gaussian sums on every back end."""

import math
from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpfast import kernels
from cpfast.kernels import Moments, Reduction, ScoreKind, Source
from kernel_support import (
    DTYPES,
    as_numpy,
    assert_same_bits,
    laid_out,
    numpy_scores,
    random_source,
    sizes,
    sources,
    values,
)


@given(sources(rows=6, cols=2100), st.sampled_from(Reduction), st.booleans())
def test_reduce_groups_matches_numpy(backend, drawn, reduction, weighted):
    source, group = drawn
    scores = numpy_scores(source).astype(np.float64)
    weights = np.random.default_rng(0).integers(1, 9, scores.shape[1]) / 4 if weighted else None
    found, totals = kernels.reduce_groups(
        backend.put(source), group, reduction, backend.put(weights)
    )
    weights = np.where(np.isnan(scores), 0.0, 1 if weights is None else weights)
    scores, weights = (each.reshape(len(each), -1, group) for each in (scores, weights))
    np.testing.assert_array_equal(as_numpy(totals), weights.sum(-1))
    if reduction == Reduction.MAXIMUM:
        assert_same_bits(found, np.fmax.reduce(scores, axis=-1))
    else:
        with np.errstate(all="ignore"):
            expected = np.where(weights.any(-1), np.nansum(weights * scores**2, axis=-1), np.nan)
        np.testing.assert_allclose(as_numpy(found), expected, rtol=1e-12, atol=1e-300)


def test_a_samples_norm_does_not_depend_on_its_batch(backend):
    truth = backend.put(values(np.random.default_rng(0), (9, 9000), "normal", torch.float64))

    def norms(rows):
        return kernels.reduce_groups(Source(ScoreKind.VALUE, rows), 9000, Reduction.SUM_OF_SQUARES)[
            0
        ]

    assert torch.equal(norms(truth), torch.cat([norms(row[None]) for row in truth]))


@given(st.integers(2, 20), sizes(1100), st.sampled_from(DTYPES), st.integers(0, 20))
def test_moments_match_numpy_for_any_batching(backend, rows, cols, dtype, cut):
    rng = np.random.default_rng(cols)
    members = laid_out(rng, values(rng, (rows, cols), "normal", dtype))
    moments = Moments()
    for batch in (members[:cut], members[cut:]):
        moments.update(backend.put(batch))
    exact = as_numpy(members, np.float64)
    tolerance = {"rtol": 1e-12 if dtype == torch.float64 else 1e-6, "atol": 1e-14}
    assert moments.count == rows
    np.testing.assert_allclose(as_numpy(moments.mean), exact.mean(0), **tolerance)
    np.testing.assert_allclose(as_numpy(moments.std), exact.std(0, ddof=1), **tolerance)


def test_moments_keep_the_variance_far_from_zero(backend):
    moments = Moments()
    moments.update(backend.put(torch.tensor([[10000.0], [10001.0], [10002.0]])))
    assert (moments.mean.item(), moments.std.item()) == (10001, 1)

    field = (1e5 + 0.1 * np.random.default_rng(0).normal(size=(200, 400))).astype(np.float32)
    moments = Moments()
    moments.update(backend.put(field))
    np.testing.assert_allclose(as_numpy(moments.std), field.astype(float).std(0, ddof=1), rtol=1e-6)


def test_moments_refuse_another_shape():
    moments = Moments()
    moments.update(torch.zeros(2, 3))
    with pytest.raises(ValueError, match=r"\(4,\).*\(3,\)"):
        moments.update(torch.zeros(2, 4))


def assert_gaussian_sums_as_defined(backend, mean, std, truth, mask, group, edges, table):
    operands = (mean, std, truth, mask, group, edges, table)
    sums, counts, invalid = map(as_numpy, kernels.gaussian_sums(*map(backend.put, operands)))
    counted = kernels.gaussian_sums(*map(backend.put, operands[:-1]), None)
    np.testing.assert_equal([*map(as_numpy, counted)], [np.zeros_like(sums), counts, invalid])
    in_float32 = backend.name in ("emulated", "cuda") and truth.dtype != torch.float64
    cdf = np.vectorize(NormalDist().cdf, otypes=[float])
    for index in range(truth.shape[1] // group):
        columns = slice(index * group, (index + 1) * group)
        m, s, y = (as_numpy(each, np.float64)[:, columns] for each in (mean, std, truth))
        observed = ~np.isnan(y) & (True if mask is None else mask.numpy()[:, columns])
        valid = observed & np.isfinite(m) & (s > 0)
        error, s = np.abs(m - y)[valid], s[valid]
        z = error / s
        bins = (edges < z[:, None]).sum(1)
        log_density = -(z**2) / 2 - math.log(2 * math.pi) / 2
        crps = s * (z * (2 * cdf(z) - 1) + 2 * np.exp(log_density) - math.pi**-0.5)
        linear = table[bins, 0] * s + table[bins, 1] * error
        terms = np.array([error, error**2, s**2, np.log(s) - log_density, crps, linear])
        slack = 1e-10 * np.abs(terms.sum(1))
        if in_float32:  # Only the terms of the log likelihood can cancel.
            bulk = terms.sum(1)
            bulk[3] = np.sum(np.abs(np.log(s)) - log_density)
            slack = 1e-6 * bulk
        assert (np.abs(sums[index] - terms.sum(1)) <= slack).all(), (sums[index], terms.sum(1))
        np.testing.assert_array_equal(counts[index], np.bincount(bins, minlength=len(edges) + 1))
        assert invalid[index] == (observed & ~valid).sum()


@pytest.mark.parametrize(
    ("shape", "group", "edge_count", "dtype"),
    [
        ((1, 1), 1, 0, torch.float32),
        ((7, 33), 11, 99, torch.float64),
        ((3, 2100), 1050, 255, torch.bfloat16),
        ((70, 1000), 1000, 6, torch.float32),
    ],
)
def test_gaussian_sums_match_the_definitions(backend, shape, group, edge_count, dtype):
    rng = np.random.default_rng(0)
    mean, std, truth = (values(rng, shape, "normal", dtype) for _ in range(3))
    std = std.abs() + 0.1
    for tensor, odd in ((mean, np.inf), (std, 0), (std, -1), (std, np.nan), (truth, np.nan)):
        tensor[torch.from_numpy(rng.random(shape) < 0.02)] = odd
    mask = random_source(rng, shape, ScoreKind.VALUE, "normal", dtype, masked=True).mask
    edges, table = np.linspace(0, 3, edge_count), rng.random((edge_count + 1, 2))
    operands = (laid_out(rng, each) for each in (mean, std, truth))
    assert_gaussian_sums_as_defined(backend, *operands, mask, group, edges, table)


def test_gaussian_bins_are_exact_where_float32_cannot_tell(backend):
    rng = np.random.default_rng(0)
    mean, std, truth = (values(rng, (2, 125), "normal") for _ in range(3))
    std, truth[:, :3] = std.abs(), mean[:, :3]
    z = ((mean.double() - truth.double()).abs() / std.double()).flatten().numpy()
    offsets = rng.choice([0, 2e-16, 1e-9, 3e-8, 1e-7, 5e-7, 2e-6], z.size)
    edges = np.sort(
        [*z * (1 + offsets * rng.choice([-1, 1], z.size)), -1e-300, -0.0, 1e-300, 1e300]
    )
    table = rng.random((len(edges) + 1, 2))
    assert_gaussian_sums_as_defined(backend, mean, std, truth, None, 125, edges, table)


def test_each_gaussian_term_is_accurate_over_all_of_float32(backend):
    scales = [1e-44, 1e-30, 3e-19, 1e-18, 1e-9, 1, 1e9, 1e18, 3e19, 3e38]
    cases = [(error, std, 0) for error in [0, *scales] for std in scales]
    cases += [(3e38, 1, -3e38), (3e38, 3e38, -3e38), (1e30, 1e-3, 1e30), (1e7 + 1, 0.7, 1e7)]
    cases += [(z, 0.39, 0) for z in np.linspace(0, 3, 40)]
    mean, std, truth = torch.tensor(cases, dtype=torch.float32).T[:, None]
    edges, table = np.linspace(0, 3, 7), np.random.default_rng(0).random((8, 2))
    assert_gaussian_sums_as_defined(backend, mean, std, truth, None, 1, edges, table)
