"""The cards that the timing model knows."""

from typing import NamedTuple

KIB = 1024


class Card(NamedTuple):
    """timing.h has these fields in the same order."""

    multiprocessors: int
    shared_bytes: int
    """The most that a block may ask for, which is 1 KiB less than a multiprocessor has."""
    gigahertz: float
    dram_rate: float
    """In GB/s, like the next. It is what a plain read reaches, and not the data sheet's."""
    l2_rate: float
    l2_bytes: float
    l1_bytes: int
    """Shared memory included."""
    warps: int
    """The most that a multiprocessor holds, like the next."""
    blocks: int
    fma_cycles: int
    """For one warp's instruction on one of the four schedulers, like the next three."""
    f64_cycles: int
    convert_cycles: int
    """To or from 64 bits."""
    tensor_cycles: int
    dram_latency: int
    """In cycles, like the next."""
    l2_latency: int


H100 = Card(132, 227 * KIB, 1.755, 3000, 5500, 50e6, 256 * KIB, 64, 32, 1, 2, 8, 6, 650, 270)
A100 = Card(108, 163 * KIB, 1.41, 1750, 4000, 40e6, 192 * KIB, 64, 32, 2, 4, 8, 8, 560, 230)
RTX_4090 = Card(128, 99 * KIB, 2.52, 920, 5000, 72e6, 128 * KIB, 48, 24, 1, 64, 64, 32, 650, 270)

# Each with the architecture whose code it runs, when cpfast comes from the wheel.
CARDS = {"H100": (H100, 90), "A100": (A100, 80), "4090": (RTX_4090, 80)}
