"""What the machine code costs, in counts that depend on no timing model."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

from cpfast.kernels import backends
from interpreter import short_name
from interpreter import workloads as w
from kernel_support import interpreted_module, machine_code


class Counts(NamedTuple):
    instructions: float
    """That a thread runs for each value."""
    loads_in_flight: float
    """That a warp has issued to global memory, on average, when it has to wait for one."""
    bytes_a_load: float
    """For each lane of the warp. It is 16 if all loads are wide, and no lane is idle."""
    conflicts: float
    """Passes through the banks of shared memory, against the least that the accesses need."""


# Calls that suit the two multiprocessors of the tests' card, and their `Counts` with about a tenth
# to spare. The outer two are upper limits, and the inner two lower. `pytest -s` prints the counts.
LIMITS = {
    "select, alpha 0.05": (partial(w.select, 1000, 640, 0.05), (26, 7.5, 15.5, 1.05)),
    "select, alpha 0.5": (partial(w.select, 1000, 640, 0.5), (59, 7.5, 15, 1.05)),
    "select, many rows": (partial(w.select, 10_000, 64, 0.05), (40, 7.5, 15, 1.2)),
    "select, float64": (partial(w.select, 1000, 640, 0.05, torch.float64), (125, 7.5, 15, 2.1)),
    "pooled, average": (partial(w.select_pooled, 150, 4096, 4096, False), (38, 7, 14.5, 1.05)),
    "pooled, fraction": (partial(w.select_pooled, 16, 40960, 40960, True), (49, 7.5, 15, 1.05)),
    "keep_largest": (partial(w.keep_largest, 1000, 256, 50), (90, 1.4, 8, 1.05)),
    "select, 99 alphas": (partial(w.select_many, 1000, 64, 99), (118, 4.6, 13.5, 1.05)),
    "sort": (partial(w.sort, 300, 256), (112, 7.5, 15.5, 1.05)),
    "look_up": (partial(w.look_up, 300, 128, 300), (135, 9.5, 3.9, 1.05)),
    "crps": (partial(w.crps, 300, 256, 300), (165, 10, 3.7, 1.7)),
    "scores": (partial(w.scores, 64, 4096), (40, 7.5, 15.5, 1.05)),
    "coverage": (partial(w.coverage, 128, 4096, 4096), (68, 5.5, 14, 1.05)),
    "reduce_groups": (partial(w.reduce_groups, 16, 40960, 40960), (47, 7.5, 15.5, 1.05)),
    "gaussian_sums": (partial(w.gaussian_sums, 8, 40960), (127, 4.7, 14.5, 1.5)),
    "ensemble_sums": (partial(w.ensemble_sums, 50, 12288), (95, 12, 4, 1.2)),
    "reduce_meshes": (partial(w.reduce_meshes, 3, 100_000), (56, 3, 4.9, 1.05)),
    "select_meshes": (partial(w.select_meshes, 3, 100_000), (188, 2.9, 4.6, 1.05)),
    "chain, width 32": (partial(w.block_chain, 1, 32), (110, 14, 7.4, 1.05)),
    "chain, width 128": (partial(w.block_chain, 1, 128), (178, 21, 7.3, 1.05)),
    "convolution": (partial(w.convolution, 8, 32, 16), (55, 3.1, 13.8, 1.2)),
    "factorised": (partial(w.factorised_convolution, 2, 32, 16), (200, 7.5, 7, 1.05)),
    "group norm": (partial(w.norm, 2, 32, 1), (45, 9, 4.4, 1.05)),
    "layer norm": (partial(w.norm, 2, 32, None), (35, 7.2, 7.4, 1.05)),
}

# The most bytes that a thread keeps in local memory. Kernels that are not named keep none.
SPILLS = {
    75: {"coverage": 40, "crps": 8, "mix_modes": 8},
    80: {"bounds": 40, "coverage": 40, "crps": 8},
    90: {},
    100: {"coverage": 80, "mix_modes": 8, "window": 24},
    120: {"coverage": 88, "forward_dft": 8, "top": 16, "window": 40, "window_part": 8},
}


def count(architecture, make):
    device = interpreted_module(architecture)
    with backends.forced(emulator=device):
        workload = make()
        with device.watch() as launches:
            workload.run()

    def total(name):
        return sum(getattr(launch, name) for launch in launches)

    return Counts(
        32 * total("instructions") / workload.values,
        total("global_loads") / total("round_trips"),
        total("loaded_bytes") / total("global_loads") / 32,
        max(total("shared_waves"), 1) / max(total("least_shared_waves"), 1),
    )


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", LIMITS)
def test_a_kernel_keeps_within_its_counts(architecture, name):
    make, figures = LIMITS[name]
    found, limits = count(architecture, make), Counts(*figures)
    print(f"\n{name}, sm_{architecture}:", *(f"{each:.2f}" for each in found))
    assert found.instructions <= limits.instructions
    assert found.loads_in_flight >= limits.loads_in_flight
    assert found.bytes_a_load >= limits.bytes_a_load
    assert found.conflicts <= limits.conflicts


@pytest.mark.parametrize("architecture", [80, 90])
def test_no_atomic_spins(architecture):
    """Shared memory has no 64-bit or float atomics, so nvcc makes a compare-and-swap loop."""
    code = machine_code(architecture)
    assert any("ATOMS" in listing.text for listing in code.values())
    assert [name for name, listing in code.items() if "ATOMS.CAST" in listing.text] == []


@pytest.mark.parametrize("architecture", SPILLS)
def test_kernels_keep_within_their_spills(architecture):
    code, allowed = machine_code(architecture), SPILLS[architecture]
    stacks = sorted((listing.stack_bytes, short_name(name)) for name, listing in code.items())
    largest = {name: size for size, name in stacks if size}
    assert all(size <= allowed.get(name, 0) for name, size in largest.items()), f"found {largest}"
