import math

import numpy as np
import pytest
import torch

from cpfast.data.navier_stokes import random_vorticity, solve

TAU = 2 * math.pi


def grid(nx, ny):
    return np.meshgrid(np.arange(nx) / nx, np.arange(ny) / ny, indexing="ij")


def forcing(x, y):
    return 0.1 * (np.sin(TAU * (x + y)) + np.cos(TAU * (x + y)))


def test_a_taylor_green_vortex_decays_at_the_viscous_rate():
    x, y = grid(16, 24)
    initial = np.sin(TAU * x) * np.sin(2 * TAU * y)
    frames = solve(initial[None], 3, viscosity=1e-3, forcing=False)[0]
    decay = np.exp(-1e-3 * 5 * TAU**2 * np.arange(1, 4))
    np.testing.assert_allclose(frames, decay[:, None, None] * initial, atol=1e-12)


@pytest.mark.parametrize("viscosity", [1e-5, 1e-2])
def test_forcing_spins_up_a_laminar_flow_from_rest(viscosity):
    rate = 2 * TAU**2 * viscosity
    frames = solve(np.zeros((1, 12, 16)), 4, viscosity=viscosity)[0]
    growth = -np.expm1(-rate * np.arange(1, 5)) / rate
    np.testing.assert_allclose(frames, growth[:, None, None] * forcing(*grid(12, 16)), atol=1e-8)


def test_a_weak_wave_is_advected_by_the_forced_shear():
    # The forcing builds w = t f, a shear along the diagonal, which carries a short wave with it.
    # The wave is so short that its own velocity hardly disturbs the shear.
    x, y = grid(96, 96)
    phase = 12 * TAU * (x - y)
    frame = solve(1e-6 * np.cos(phase)[None], 1, viscosity=0, steps_per_frame=16)[0, 0].numpy()
    u = 0.1 * (np.cos(TAU * (x + y)) - np.sin(TAU * (x + y))) / (2 * TAU)  # At t = 1; v = -u.
    expected = np.cos(phase - 12 * TAU * u)  # x - y has moved by the integral of 2 u t.
    assert np.abs(expected - np.cos(phase)).max() > 0.7
    np.testing.assert_allclose((frame - forcing(x, y)) / 1e-6, expected, atol=0.01)


def test_two_modes_interact_as_the_taylor_series_says():
    # For w = a (cos X + cos 2Y), X = 2πx and Y = 2πy, -u·∇w is (3/2) a² sin X sin 2Y.
    x, y = grid(16, 20)
    a = 1e-3
    initial = a * (np.cos(TAU * x) + np.cos(2 * TAU * y))
    change = solve(initial[None], 1, viscosity=0, forcing=False)[0, 0].numpy() - initial
    np.testing.assert_allclose(
        change / a**2, 1.5 * np.sin(TAU * x) * np.sin(2 * TAU * y), atol=2e-3
    )


def test_turbulence_agrees_with_the_advective_form_under_another_integrator():
    from scipy.integrate import solve_ivp

    n, viscosity = 16, 1e-3
    m = np.fft.fftfreq(n, 1 / n)
    kept = (3 * abs(m[:, None]) < n) & (3 * abs(m) < n)
    kx, ky = TAU * m[:, None], TAU * m
    k2 = kx**2 + ky**2

    def physical(spectrum):
        return np.fft.ifft2(spectrum).real

    def tendency(_, flat):
        w = np.fft.fft2(flat.reshape(n, n))
        psi = w / np.where(k2 > 0, k2, np.inf)
        advection = physical(1j * ky * psi) * physical(1j * kx * w)
        advection -= physical(1j * kx * psi) * physical(1j * ky * w)
        rest = -physical(kept * np.fft.fft2(advection) + viscosity * k2 * w)
        return (rest + forcing(*grid(n, n))).ravel()

    initial = 4 * random_vorticity([0], n)
    start = physical(np.fft.fft2(initial[0].numpy()) * kept).ravel()
    exact = solve_ivp(tendency, (0, 3), start, t_eval=[1, 2, 3], rtol=1e-9, atol=1e-10).y
    frames = solve(initial, 3, viscosity=viscosity, steps_per_frame=64)
    np.testing.assert_allclose(frames[0], exact.T.reshape(3, n, n), atol=1e-6)


def test_inviscid_flow_keeps_its_enstrophy():
    frames = solve(random_vorticity(range(2), 32), 6, viscosity=0, forcing=False)
    enstrophy = frames.square().mean((2, 3))
    assert (frames[:, -1] - frames[:, 0]).abs().max() > 0.2
    np.testing.assert_allclose(enstrophy / enstrophy[:, :1], 1, atol=1e-5)


def test_the_initial_field_has_the_stated_variance_and_no_mean():
    fields = random_vorticity(range(600), 16)
    m = np.fft.fftfreq(16, 1 / 16)
    power = 2 * 7**3 * (TAU**2 * (m[:, None] ** 2 + m**2) + 49) ** -2.5
    assert fields.mean((1, 2)).abs().max() < 1e-15
    assert float(fields.square().mean()) == pytest.approx(power.sum() - power[0, 0], rel=0.06)


@pytest.mark.parametrize(("resolution", "frames", "viscosity"), [(32, 60, 0.0), (64, 30, 1e-4)])
def test_the_default_step_is_stable_on_long_runs(resolution, frames, viscosity):
    initial = random_vorticity(range(2), resolution).float()
    result = solve(initial, frames, viscosity=viscosity)
    assert result.dtype == torch.float32
    assert 1 < result[:, -1].std() < 0.1 * frames + 0.5


def test_a_blow_up_names_the_cure():
    with pytest.raises(ValueError, match=r"blew up before t = \d+ .* steps_per_frame=2 "):
        solve(10 * random_vorticity([0], 32), 20, steps_per_frame=1)


@pytest.mark.parametrize(
    ("initial", "message"),
    [(np.zeros((8, 8)), "must be .n, x, y."), (np.full((1, 8, 8), np.nan), "NaN")],
)
def test_bad_initial_vorticity_is_refused(initial, message):
    with pytest.raises(ValueError, match=message):
        solve(initial, 1)
