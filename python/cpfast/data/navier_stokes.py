"""A pseudo-spectral solver for the vorticity of incompressible flow on the unit torus.

    ∂w/∂t + u·∇w = ν Δw + f,    w = ∂v/∂x − ∂u/∂y,    f = 0.1 (sin 2π(x + y) + cos 2π(x + y))

Axis -2 is x and axis -1 is y, with grid points at i/N.
"""

import math
from collections.abc import Iterable
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor

MIN_RESOLUTION = 4  # The coarsest grid on which the forcing survives dealiasing.
TYPICAL_SPEED = 0.25  # About the largest |u| + |v| that `random_vorticity` gives.
_FORCING_RMS = 0.1


def random_vorticity(indices: Iterable[int], resolution: int, *, seed: int = 0) -> Tensor:
    """Return float64 draws [n, x, y] of the Gaussian field of Li et al. (2020).

    Each index has a random stream of its own, so a draw does not depend on the others.
    """
    k = np.fft.fftfreq(resolution, 1 / resolution)
    amplitude = math.sqrt(2) * 7**1.5 * (4 * math.pi**2 * (k[:, None] ** 2 + k**2) + 49) ** -1.25
    amplitude[0, 0] = 0
    fields = []
    for index in indices:
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
        real, imaginary = rng.standard_normal((2, resolution, resolution))
        fields.append(np.fft.ifft2(amplitude * (real + 1j * imaginary), norm="forward").real)
    return torch.from_numpy(np.stack(fields))


def solve(
    initial: object,
    frames: int,
    *,
    viscosity: float = 1e-5,
    forcing: bool = True,
    steps_per_frame: int | None = None,
    speed: float | None = None,
) -> Tensor:
    """Advance vorticity [n, x, y], and return [n, frames, x, y] for t = 1, ..., frames.

    The result is on the device of `initial`, in float64 if that is, and otherwise in float32.
    Wavenumbers of N/3 or more are dropped from the start (the 2/3 rule). The default step is
    stable for an initial |u| + |v| of `speed`, which is measured unless it is given.
    """
    field = _as_vorticity(initial)
    frames = as_count(frames, "frames")
    if steps_per_frame is not None:
        steps_per_frame = as_count(steps_per_frame, "steps_per_frame")
    flow = _Flow(field, as_viscosity(viscosity), forcing)
    w = torch.fft.rfft2(field) * flow.kept
    if speed is None:
        # Vortices that merge speed the flow up, even without forcing.
        speed = max(TYPICAL_SPEED, 1.5 * float(flow.velocity(w).abs().sum(0).max()))
    result = field.new_empty(len(field), frames, *flow.grid)
    initial_rms = _rms(field)
    for time in range(1, frames + 1):
        steps = steps_per_frame or flow.stable_steps(speed, time)
        w = flow.advance(w, steps)
        result[:, time - 1] = torch.fft.irfft2(w, s=flow.grid)
        # The equation keeps the rms under this bound, so a blow-up shows before it overflows.
        bound = initial_rms + forcing * _FORCING_RMS * time
        if not bool((_rms(result[:, time - 1]) <= 1.05 * bound).all()):
            raise ValueError(
                f"solve: the flow blew up before t = {time} on the {flow.grid[0]} × {flow.grid[1]} "
                f"grid, with {steps} steps a frame. Pass steps_per_frame={2 * steps} or more."
            )
    return result


def edge_share(fields: Tensor) -> Tensor:
    """For fields [..., N, N], the share of the RMS in the top fifth of the solver's wavenumbers.

    Vorticity that should pass to finer scales piles up there, so it tracks the solver's error.
    """
    grid = fields.shape[-1]
    modes = torch.fft.fftfreq(grid, 1 / grid, device=fields.device).abs()
    edge = torch.maximum(modes[:, None], modes) > 0.8 * ((grid - 1) // 3)
    power = torch.fft.fft2(fields).abs().square()
    return ((power * edge).sum((-2, -1)) / power.sum((-2, -1))).sqrt()


def as_viscosity(value: object) -> float:
    """Return `value` as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"viscosity is {value!r}. It must be a number, such as 1e-5.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"viscosity is {value}. It must be finite and at least 0.")
    return float(value)


def _as_vorticity(initial: object) -> Tensor:
    field = as_tensor(initial, "initial")
    if field.ndim != 3 or len(field) == 0 or min(field.shape[1:]) < MIN_RESOLUTION:
        raise ValueError(
            f"solve: initial has shape {tuple(field.shape)}. It must be [n, x, y], with at least "
            f"one sample and {MIN_RESOLUTION} points each way."
        )
    if not bool(field.isfinite().all()):
        raise ValueError("solve: initial has NaN or infinite values. It must be finite.")
    return field.to(torch.promote_types(field.dtype, torch.float32))


def _rms(field: Tensor) -> Tensor:
    return field.square().mean((1, 2)).sqrt()


class _Flow:
    """The equation in Fourier space, for the grid, precision and device of `field`."""

    def __init__(self, field: Tensor, viscosity: float, forcing: bool) -> None:
        self.grid = nx, ny = field.shape[1], field.shape[2]
        self.viscosity, self.forced = viscosity, forcing
        self.device, self.dtype = field.device, field.dtype.to_complex()
        i, j = (torch.arange(size, dtype=torch.float64, device="cpu") for size in self.grid)
        mx, my = ((i + nx // 2) % nx - nx // 2)[:, None], j[: ny // 2 + 1]
        kept = (3 * mx.abs() < nx) & (3 * my < ny)
        kx, ky = 2 * math.pi * mx, 2 * math.pi * my
        self.k2 = kx**2 + ky**2
        stream = torch.where(self.k2 > 0, 1 / self.k2, 0)
        phase = 2 * math.pi * (i[:, None] / nx + j / ny)
        force = forcing * _FORCING_RMS * (phase.sin() + phase.cos())
        self.kept = self._place(kept)
        self.force = self._place(torch.fft.rfft2(force) * kept)
        self.to_velocity = self._place(torch.stack([1j * ky * stream, -1j * kx * stream])[:, None])
        self.from_shear = self._place((kx**2 - ky**2) * kept)
        self.from_strain = self._place(kx * ky * kept)

    def _place(self, constant: Tensor) -> Tensor:
        return constant.to(self.device, self.dtype)

    def velocity(self, w: Tensor) -> Tensor:
        return torch.fft.irfft2(self.to_velocity * w, s=self.grid)

    def tendency(self, w: Tensor) -> Tensor:
        """Return f − u·∇w, as f − (∂xx − ∂yy)(uv) − ∂xy(v² − u²): four transforms, not five."""
        u, v = self.velocity(w)
        shear = torch.fft.rfft2(u * v)
        strain = torch.fft.rfft2(v.mul_(v).addcmul_(u, u, value=-1))
        return torch.addcmul(self.force, self.from_shear, shear).addcmul_(self.from_strain, strain)

    def advance(self, w: Tensor, steps: int) -> Tensor:
        """Advance one time unit by Runge-Kutta steps, with viscosity as an integrating factor."""
        dt = 1 / steps
        half = self._place(torch.exp(-self.viscosity * self.k2 * dt / 2))
        for _ in range(steps):
            k1 = self.tendency(w).mul_(half)
            w = w * half
            k2 = self.tendency(torch.add(w, k1, alpha=dt / 2))
            k3 = self.tendency(torch.add(w, k2, alpha=dt / 2))
            k4 = self.tendency(torch.add(w, k3, alpha=dt).mul_(half))
            w.add_(k1, alpha=dt / 6).add_(k2.add_(k3), alpha=dt / 3)
            w.mul_(half).add_(k4, alpha=dt / 6)
        return w

    def stable_steps(self, speed: float, time: int) -> int:
        """Return enough steps for the frame that ends at `time`, by the CFL condition."""
        if self.forced:
            # The forcing drives one mode, whose |u| + |v| grows until viscosity balances it.
            decay = 8 * math.pi**2 * self.viscosity
            driven = min(time, 1 / decay) if decay else time
            speed += driven * _FORCING_RMS / (math.sqrt(2) * math.pi)
        fastest = speed * 2 * math.pi * max(self.grid) / 3
        # The method is stable up to 2√2 on the imaginary axis; the floor is for accuracy.
        return max(12, math.ceil(fastest / (2 * math.sqrt(2))))
