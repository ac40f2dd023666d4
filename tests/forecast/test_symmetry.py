import math
from functools import reduce
from operator import matmul

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpfast.data.navier_stokes import random_vorticity, solve
from cpfast.forecast import (
    Transform,
    equivariance_error,
    navier_stokes_symmetries,
    rollout,
    symmetry_average,
)


def transforms(ndim):
    axes = st.permutations(range(ndim)).map(lambda order: tuple(order[:2]))
    common = {"ndim": st.just(ndim), "about_origin": st.booleans()}
    simple = [
        st.builds(Transform.reflection, st.integers(-ndim, ndim - 1), **common),
        st.builds(Transform.roll, *[st.integers(-9, 9)] * ndim),
        st.builds(Transform.shift, *[st.sampled_from([0, 0.5, -0.5, 1.5])] * ndim),
    ]
    if ndim > 1:
        simple.append(st.builds(Transform.rotation, st.integers(-5, 5), axes=axes, **common))
        simple.append(st.builds(Transform.swap, axes=axes, ndim=st.just(ndim)))
    return st.lists(st.one_of(simple), min_size=1, max_size=4).map(lambda t: reduce(matmul, t))


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def gradient(field, ndim):
    """Central differences on a periodic grid, stacked along the channel axis."""
    return np.concatenate([np.roll(field, -1, a) - np.roll(field, 1, a) for a in range(-ndim, 0)])


@pytest.mark.parametrize("turns", range(-2, 6))
def test_rotation_about_the_centre_is_rot90(turns):
    field = noise(2, 3, 4, 5, 6)
    assert np.array_equal(Transform.rotation(turns)(field), np.rot90(field, turns, (-2, -1)))
    turned = Transform.rotation(turns, axes=(2, 0), ndim=3)(field)
    assert np.array_equal(turned, np.rot90(field, turns, (-1, -3)))


def test_simple_transforms_match_numpy():
    field = noise(2, 6, 4)
    assert np.array_equal(Transform.reflection(1)(field), field[:, :, ::-1])
    assert np.array_equal(Transform.swap()(field), field.transpose(0, 2, 1))
    assert np.array_equal(Transform.roll(1, -3)(field), np.roll(field, (1, -3), (1, 2)))
    assert np.array_equal(Transform.shift(1 / 3, -0.25)(field), np.roll(field, (2, -1), (1, 2)))


def test_rotation_about_the_origin_turns_the_function():
    def function(x, y):
        return (np.sin(2 * np.pi * x + 1) + np.cos(2 * np.pi * (x + 2 * y) + 2))[None]

    x, y = np.meshgrid(np.arange(8) / 8, np.arange(8) / 8, indexing="ij")
    turned = Transform.rotation(about_origin=True)(function(x, y))
    np.testing.assert_allclose(turned, function(y, -x), atol=1e-12)


@given(st.data(), st.integers(1, 3))
def test_composition_and_inverse(data, ndim):
    kinds = ("pseudoscalar", "vector", "scalar", "pseudovector")
    a, b = (data.draw(transforms(ndim)).acting_on(*kinds) for _ in range(2))
    field = noise(2, 2 + 2 * ndim, *(4, 6, 8)[:ndim])
    assert np.array_equal((a @ b)(field), a(b(field)))
    assert np.array_equal(a.inverse()(a(field)), field)
    assert a @ a.inverse() == Transform.identity(ndim=ndim).acting_on(*kinds)


@given(st.data(), st.integers(1, 3))
def test_a_gradient_is_a_vector(data, ndim):
    transform, field = data.draw(transforms(ndim)), noise(1, *(4, 6, 8)[:ndim])
    for scalar, vector in [("scalar", "vector"), ("pseudoscalar", "pseudovector")]:
        expected = gradient(transform.acting_on(scalar)(field), ndim)
        assert np.array_equal(transform.acting_on(vector)(gradient(field, ndim)), expected)


@given(transforms(2))
def test_a_curl_is_a_pseudoscalar(transform):
    def curl(velocity):
        return gradient(velocity[1:], 2)[:1] - gradient(velocity[:1], 2)[1:]

    velocity = noise(2, 4, 6)
    expected = curl(transform.acting_on("vector")(velocity))
    assert np.array_equal(transform.acting_on("pseudoscalar")(curl(velocity)), expected)


def test_the_navier_stokes_symmetries_are_a_group_that_keeps_the_forcing():
    group = navier_stokes_symmetries(shifts=4)
    assert len(set(group)) == 16
    assert group[0] == Transform.identity().acting_on("pseudoscalar")
    assert {a @ b for a in group for b in group} == set(group)
    phase = 2 * np.pi * np.add.outer(np.arange(8), np.arange(8))[None] / 8
    forcing = np.sin(phase) + np.cos(phase)
    for transform in group:
        np.testing.assert_allclose(transform(forcing), forcing, atol=1e-12)


def solver_error(transform, *, forcing):
    def solver(x):
        return solve(x[:, 0], 1, forcing=forcing, steps_per_frame=12)

    history = random_vorticity(range(2), 16)[:, None, None]
    return equivariance_error(solver, history, 2, transform=transform, batch_size=2)


@pytest.mark.parametrize("transform", navier_stokes_symmetries(shifts=4)[:8], ids=repr)
def test_the_solver_has_the_navier_stokes_symmetries(transform):
    assert solver_error(transform, forcing=True) < 1e-12


def test_a_quarter_turn_is_a_symmetry_only_without_forcing():
    assert solver_error(Transform.rotation(), forcing=True) > 0.1
    assert solver_error(Transform.rotation(), forcing=False) < 1e-12


def test_a_reflection_must_flip_the_sign_of_vorticity():
    assert solver_error(Transform.reflection(0), forcing=False) > 0.01
    assert solver_error(Transform.reflection(0).acting_on("pseudoscalar"), forcing=False) < 1e-12


def drift(x):
    return x.roll(1, -1)


def test_symmetry_average_runs_over_the_named_transforms():
    history = noise(3, 1, 1, 4, 6)
    turns = [Transform.rotation(k) for k in range(4)]
    forecast = symmetry_average(drift, history, 2, transforms=turns, batch_size=2)
    # Seen through the four turns, the model drifts in each of the four directions.
    members = [
        np.concatenate([np.roll(history, sign * lead, axis) for lead in (1, 2)], axis=1)
        for sign in (1, -1)
        for axis in (-2, -1)
    ]
    np.testing.assert_allclose(forecast.mean, np.mean(members, axis=0), atol=1e-12)
    np.testing.assert_allclose(forecast.std, np.std(members, axis=0, ddof=1), atol=1e-12)


def test_an_equivariant_model_has_no_error_and_no_spread():
    history, shifts = noise(2, 1, 1, 4, 6), [Transform.roll(1, 2), Transform.shift(0.5, 0)]
    forecast = symmetry_average(drift, history, 2, transforms=shifts)
    assert np.array_equal(forecast.mean, rollout(drift, history, 2))
    assert not forecast.std.any()
    assert equivariance_error(drift, history, 2, transform=shifts[0]) == 0


def test_equivariance_error_is_a_relative_norm():
    history, mirror = torch.tensor([[[[1.0, 0, 0, 0]]]] * 3), Transform.reflection(0, ndim=1)
    error = equivariance_error(drift, history, 1, transform=mirror, batch_size=2)
    assert error == pytest.approx(math.sqrt(2))
    assert equivariance_error(torch.abs, history, 1, transform=mirror) == 0
    assert equivariance_error(torch.abs, history, 1, transform=mirror.acting_on("vector")) == 2


def test_repr_gives_the_map():
    text = "Transform((x, y) -> (y + 1/2, x) on pseudoscalar)"
    assert repr(navier_stokes_symmetries()[2]) == text
    assert repr(Transform.rotation()) == "Transform((x, y) -> (-y - 1/N, x) on scalar)"


def average(*members):
    return symmetry_average(drift, noise(1, 1, 1, 4, 4), 1, transforms=members)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Transform.shift(0.25, 0)(noise(1, 6, 6)), "multiple of 4"),
        (lambda: Transform.shift(math.nan), "finite"),
        (lambda: Transform.rotation()(noise(4, 4)), "channel axis"),
        (lambda: Transform.rotation(axes=(0, -2)), "two different"),
        (lambda: Transform.reflection(2), "axis 2"),
        (lambda: Transform.swap().acting_on("tensor"), "must be one of"),
        (lambda: Transform.swap().acting_on("vector")(noise(3, 4, 4)), "field has 3"),
        (lambda: Transform.swap().acting_on("scalar", "vector")(noise(6, 4, 4)), "field has 6"),
        (lambda: Transform.swap() @ Transform.roll(1), "cannot compose"),
        (lambda: Transform.swap().acting_on("vector") @ navier_stokes_symmetries()[0], "agree"),
        (lambda: average(Transform.swap()), "at least 2"),
        (lambda: average(Transform.swap(), Transform.roll(1)), "has 1 space axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
