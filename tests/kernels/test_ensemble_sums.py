"""A raw ensemble's sums and rank histogram on every back end."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpfast import kernels
from cpfast.kernels.operations.ensemble_sums import MAX_MEMBERS
from kernel_support import DTYPES, as_numpy, sizes, values


def by_definition(members, truth, mask, weights):
    """A cell at a time in effect, with every pair of members measured."""
    x, y = as_numpy(members, np.float64), as_numpy(truth, np.float64)
    weight = ~np.isnan(y) * (1.0 if weights is None else as_numpy(weights, np.float64))
    weight = weight if mask is None else weight * mask.numpy()
    sums, ranks = np.zeros((len(y), 6)), np.zeros((len(y), len(x) + 1))
    for group, seen in enumerate(weight > 0):
        own, truths, w = x[:, group][:, seen], y[group][seen], weight[group][seen]
        distance = sum(np.abs(own[k] - own[:k]).sum(0) for k in range(len(own)))
        errors, spread = np.abs(own - truths).sum(0), len(own) * own.var(0)
        terms = (1, errors, distance, (own - truths).mean(0) ** 2, spread)
        sums[group] = [seen.sum(), *(np.sum(w * term) for term in terms)]
        below, ties = (own < truths).sum(0), (own == truths).sum(0)
        for rank in range(len(x) + 1):
            ranks[group, rank] = np.sum(w / (ties + 1) * (below <= rank) * (rank <= below + ties))
    return sums, ranks


def strided(rng, tensor):
    """The same values with their axes stored in any order, and gaps along one of them."""
    order = rng.permutation(tensor.ndim) if rng.random() < 0.5 else np.arange(tensor.ndim)
    stored = tensor.permute(*order.tolist())
    pad, step = [(0, 1), (3, 1), (1, 2)][rng.integers(3)]
    room = stored.new_zeros(*stored.shape[:-1], pad + step * stored.shape[-1])
    return room[..., pad::step].copy_(stored).permute(*order.argsort().tolist())


def assert_as_defined(backend, *operands):
    sums, ranks = map(as_numpy, kernels.ensemble_sums(*map(backend.put, operands)))
    expected_sums, expected_ranks = by_definition(*operands)
    np.testing.assert_allclose(sums, expected_sums, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(ranks, expected_ranks, rtol=1e-9, atol=1e-7)


@settings(max_examples=25)
@given(
    st.tuples(sizes(40), st.integers(1, 3), st.integers(1, 4), sizes(70)),
    st.sampled_from(["normal", "ties", "constant", "descending"]),
    st.tuples(*[st.sampled_from(DTYPES)] * 3),
    st.integers(0, 2**32),
)
def test_any_layout_and_dtype_matches_the_definitions(backend, shape, pattern, dtypes, seed):
    rng = np.random.default_rng(seed)
    members = values(rng, shape, pattern, dtypes[0])
    truth = values(rng, shape[1:], pattern, dtypes[1])
    mask = torch.from_numpy(rng.random(shape[1:]) < 0.7) if rng.random() < 0.5 else None
    weights = (values(rng, shape[1:], "ties", dtypes[2]).abs() / 2) if rng.random() < 0.5 else None
    truth[torch.from_numpy(rng.random(shape[1:]) < 0.1)] = torch.nan
    members[0][truth.isnan() if mask is None else ~mask] = torch.nan
    operands = (members, truth, mask, weights)
    assert_as_defined(backend, *(each if each is None else strided(rng, each) for each in operands))


@pytest.mark.parametrize(
    "shape", [(5, 2, 2, 8192 + 17), (3, 1, 700, 13), (2, 1, 9000, 1), (50, 1, 1, 1100)], ids=str
)
def test_parts_cover_each_cell_once(backend, shape):
    rng = np.random.default_rng(0)
    members, truth = values(rng, shape, "normal"), values(rng, shape[1:], "normal")
    mask = torch.from_numpy(rng.random(shape[-1]) < 0.9).expand(shape[1:])
    weights = torch.from_numpy(rng.random((shape[2], 1))).expand(shape[1:])
    assert_as_defined(backend, members, truth, mask, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_members_are_sorted_in_runs_of_every_length_and_number(backend, dtype):
    rng = np.random.default_rng(0)
    for count in (1, 5, 12, 13, 17, 24, 25, 32, 33, 64, 65, 97, 150, 200, 256, 257):
        members, truth = values(rng, (count, 1, 1, 9), "normal", dtype), torch.zeros(1, 1, 9)
        members[..., :3], members[..., 3], members[..., 4] = members[..., :3].round(), 0, 1
        truth[..., 5], truth[..., 6] = -1e30, 100
        for cells in (slice(5), slice(5, None)):
            assert_as_defined(backend, members[..., cells], truth[..., cells], None, None)


@pytest.mark.parametrize("count", [50, 160, 257])
def test_a_large_fields_parts_hold_several_wide_tiles(backend, monkeypatch, count):
    monkeypatch.setattr("cpfast.kernels.operations.ensemble_sums._cuda_part", lambda _: 256)
    rng = np.random.default_rng(0)
    members, truth = values(rng, (count, 1, 2, 131), "normal"), values(rng, (1, 2, 131), "normal")
    assert_as_defined(backend, members, truth, None, torch.from_numpy(rng.random(truth.shape)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_most_members_are_sorted(backend, dtype):
    ordered = torch.arange(MAX_MEMBERS, dtype=dtype)
    members = ordered[np.random.default_rng(0).permutation(MAX_MEMBERS)].view(-1, 1, 1, 1)
    truth = torch.full((1, 1, 1), MAX_MEMBERS - 1.0)
    sums, ranks = kernels.ensemble_sums(backend.put(members), backend.put(truth), None, None)
    assert sums[0, 3].item() == (MAX_MEMBERS**3 - MAX_MEMBERS) / 6
    assert ranks[0].tolist() == [0] * (MAX_MEMBERS - 1) + [0.5, 0.5]


@pytest.mark.parametrize(("offset", "size"), [(1e5, 0.1), (0, 1e30), (0, 1e-30)])
def test_float32_neither_cancels_nor_overflows(backend, offset, size):
    noise = offset + size * np.random.default_rng(0).normal(size=(21, 1, 2, 40))
    truth, members = torch.from_numpy(noise).float().split([1, 20])
    sums = kernels.ensemble_sums(backend.put(members), backend.put(truth[0]), None, None)[0]
    np.testing.assert_allclose(
        as_numpy(sums), by_definition(members, truth[0], None, None)[0], rtol=1e-9
    )


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_group(backend, odd):
    count = 11
    members = values(np.random.default_rng(0), (count, count + 2, 1, 20), "normal")
    truth = torch.zeros(members.shape[1:])
    for member in range(count):
        members[member, member, 0, member] = odd
    truth[count, 0, 3] = -np.inf if odd < 0 else np.inf
    sums, ranks = kernels.ensemble_sums(backend.put(members), backend.put(truth), None, None)
    assert ranks.sum(1).tolist() == pytest.approx([20] * (count + 2))
    assert sums[:, 2].isfinite().tolist() == [False] * (count + 1) + [True]
