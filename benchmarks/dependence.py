"""How 95% bands cover when their dated samples depend on each other, in seeded simulations.

Every error is standard normal by itself, so a radius's coverage of a fresh sample is known exactly.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.signal import fftconvolve
from scipy.special import erf, ndtri

import cpfast

Errors = NDArray[np.float64]
RNG = np.random.default_rng(0)
MEMORY = 2000


def filtered(weights: Errors, count: int, cells: int) -> Errors:
    noise = RNG.normal(size=(count + len(weights) - 1, cells))
    return fftconvolve(noise, weights[:, None] / np.linalg.norm(weights), "valid", axes=0)


def regimes(count: int, cells: int) -> Errors:
    """Spells of about 20 samples, in which errors are all in their lower or their upper half."""
    hard = (RNG.integers(2, size=cells) + (RNG.random((count, cells)) < 0.05).cumsum(0)) % 2
    return ndtri(0.5 + (hard + RNG.random((count, cells))) / 4)


def kinds() -> Iterator[tuple[str, Callable[[int, int], Errors]]]:
    for rho in (0, 0.5, 0.8, 0.9, 0.95, 0.98):
        yield f"AR(1), ρ = {rho}", partial(filtered, rho ** np.arange(500.0))
    yield "windows of 10 that overlap", partial(filtered, np.ones(10))
    yield "long memory, H = 0.9", partial(filtered, np.arange(1.0, MEMORY) ** -0.6)
    yield "calm and hard spells", regimes


def radii(errors: Errors) -> tuple[Errors, Errors]:
    """With dates, and without them."""
    dated = xr.DataArray(errors, {"time": np.arange(len(errors))}, ("time", "x"))
    return cpfast.calibrate(0 * dated, dated).radius.values, cpfast.calibrate(
        0 * errors, errors
    ).radius


def main() -> None:
    warnings.filterwarnings("ignore", ".*constant offset")  # A slow error can look like one.
    print("| errors | undated | dated | width | one cell, dated | n = 1,000, dated |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, draw in kinds():
        dated, plain = radii(draw(100, 4000))
        single = np.array([radii(cell[:, None])[0] for cell in draw(100, 500).T])
        shares = [
            f"{erf(x / 2**0.5).mean():.1%}"
            for x in (plain, dated, single, radii(draw(1000, 500))[0])
        ]
        shares.insert(2, f"{dated.mean() / plain.mean():.2f}")
        print("|", " | ".join([name, *shares]), "|")


if __name__ == "__main__":
    main()
