"""CUDA against the CPU kernels, on shapes that straddle CUDA's pieces, tiles, parts and queues.

These call the native modules directly, so that operands arrive with exactly the strides, offsets
and mixed dtypes given here.
"""

import mmap
import zlib
from functools import partial

import pytest
import torch

from cpfast.kernels.backends import forced, launch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool]
VALUE, ABSOLUTE, INTERVAL = 0, 1, 4
CPU = torch.device("cpu")

assert_close = partial(torch.testing.assert_close, atol=0, equal_nan=True, check_device=False)


class Case:
    """Random operands. Two cases with the same seed make the same ones, on any device."""

    def __init__(self, seed, device, rows, cols, compute, plain):
        self.random = torch.Generator().manual_seed(seed)
        self.device, self.rows, self.cols = device, rows, cols
        self.compute, self.plain = compute, plain
        self.alive = []

    def integer(self, stop):
        return int(torch.randint(stop, (), generator=self.random))

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.random, dtype=torch.float64)

    def hold(self, tensor):
        self.alive.append(tensor.to(self.device))
        return self.alive[-1]

    def empty(self, *shape, dtype=None):
        return self.hold(torch.empty(shape, dtype=dtype or self.compute))

    def weights(self, *shape):
        """Up to 2^20, so that products and sums carry past 32 bits."""
        return self.hold(torch.randint(1, 2**20, shape, generator=self.random)).data_ptr()

    def matrix(self, values):
        layout = 0 if self.plain else self.integer(5)
        if layout == 1:
            values = self.hold(values.T.contiguous()).T
        elif layout == 2:
            values = self.hold(torch.cat([values[:, :1], values], 1))[:, 1:]
        elif layout == 3:
            values = self.hold(values[:1]).expand(self.rows, self.cols)
        else:
            values = self.hold(values)
        return (values.data_ptr(), DTYPES.index(values.dtype), *values.stride())

    def real(self, low=-4, special=(torch.nan, torch.inf, -torch.inf, -0.0)):
        values = low + 8 * self.uniform(self.rows, self.cols)
        if self.plain:
            return self.matrix(values.to(self.compute))
        for value in special:
            values[self.uniform(self.rows, self.cols) < 0.005] = value
        narrower = [self.compute, self.compute, torch.float32, torch.float16, torch.bfloat16]
        return self.matrix(values.to(narrower[self.integer(5)]))

    def maybe(self, make, absent=(0, 0, 0, 0)):
        return absent if self.plain or self.integer(2) else make()

    def scale(self):
        return self.maybe(lambda: self.real(0, (0.0, torch.nan, torch.inf)))

    def mask(self):
        # Columns range from empty to full.
        kept = self.uniform(self.rows, self.cols) < 2 * self.uniform(self.cols) - 0.3
        return self.maybe(lambda: self.matrix(kept))

    def source(self):
        score = ABSOLUTE if self.plain else self.integer(5)
        absent = (0, 0, 0, 0)
        operands = [
            self.real(),
            self.real() if score != VALUE else absent,
            self.real() if score == INTERVAL else absent,
            self.scale() if score != VALUE else absent,
            self.mask(),
        ]
        return (self.rows, self.cols, DTYPES.index(self.compute), score, operands)

    def radii(self):
        radii = 4 * self.uniform(self.cols) - 0.5
        radii[self.uniform(self.cols) < 0.05] = torch.inf
        radii[self.uniform(self.cols) < 0.05] = torch.nan
        return self.hold(radii.to(self.compute)).data_ptr()

    def intervals(self, with_radii=True):
        shape = (self.rows, self.cols, DTYPES.index(self.compute))
        if not with_radii:
            return (*shape, [self.real(), self.real(), (0, 0, 0, 0)], 0, 0)
        operands = [self.real(), self.maybe(self.real), self.scale()]
        return (*shape, operands, self.radii(), self.radii())

    def run(self, operation, *arguments):
        addresses = (a.data_ptr() if torch.is_tensor(a) else a for a in arguments)
        launch(self.device, operation, *addresses)


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.hardware]),
    ]
)
def target(request):
    if request.param == "emulated":
        return CPU, request.getfixturevalue("emulated")
    return torch.device("cuda", torch.cuda.current_device()), None


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def compare(request, target):
    """Check `call(case) -> (exact results, sums)` on plain operands and on awkward ones."""
    device, emulator = target
    if emulator:
        emulator.seed(zlib.crc32(request.node.name.encode()))

    def on_cuda(call, seed, shape, algorithm, thresholds):
        with forced(emulator=emulator, algorithm=algorithm, thresholds=thresholds):
            return call(Case(seed, device, *shape))

    def compare(call, rows, cols, algorithm="auto", rtol=1e-11, **thresholds):
        for variant in range(3):
            seed = zlib.crc32(request.node.name.encode()) + variant
            shape = (rows, cols, request.param, variant == 0)
            exact, sums = call(Case(seed, CPU, *shape))
            our_exact, our_sums = on_cuda(call, seed, shape, algorithm, thresholds)
            assert_close(our_exact, exact, rtol=0)
            assert_close(our_sums, sums, rtol=rtol)
            if sums:
                # Another schedule must not change the last digit.
                assert_close(on_cuda(call, seed, shape, algorithm, thresholds)[1], our_sums, rtol=0)

    return compare


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (2, 5000), (1100, 1), (9, 1031), (70, 64)])
def test_elementwise(compare, rows, cols):
    def call(case):
        scores, lower, upper = (case.empty(rows, cols) for _ in range(3))
        case.run("scores", case.source(), scores)
        case.run("bounds", case.intervals(), lower, upper)
        mean, squares = (case.hold(case.uniform(cols)) for _ in range(2))
        case.run("update_moments", rows, cols, case.real(special=()), 3, mean, squares)
        return [scores, lower, upper, mean, squares], []

    compare(call, rows, cols)


def selection(ranks):
    def call(case):
        values, counts = case.empty(len(ranks), case.cols), case.empty(case.cols, dtype=torch.int64)
        case.run("select", case.source(), ranks, values, counts)
        return [values, counts], []

    return call


@pytest.mark.parametrize("depth", [1, 8, 9, 17, 32, 33, 64])
def test_top_at_every_capacity(compare, depth):
    rows = 2 * depth + 75
    ranks = [(0, 0, rows + 1 - depth, rows), (0, 1, 99, 100), (0, 0, 1, 1)]
    compare(selection(ranks), rows, 132 if depth < 10 else 12, "top")


# Each number of lanes to a column, and of patches to a lane.
BISECTED = [(1, 3), (33, 260), (65, 132), (70, 68), (130, 35), (1100, 9), (1536, 4), (2049, 4)]


@pytest.mark.parametrize(("rows", "cols"), [*BISECTED, (3072, 1)])
def test_bisect(compare, rows, cols):
    compare(selection([(0, 0, 1, 2), (0, 1, 19, 20), (1, 0, 0, 1)]), rows, cols, "bisect")


@pytest.mark.parametrize("algorithm", ["window", "window_split"])
@pytest.mark.parametrize(("rows", "cols"), [(1, 3), (40, 35), (600, 12), (3100, 9), (9000, 1)])
def test_window(compare, algorithm, rows, cols):
    compare(selection([(0, 0, 1, 2), (0, 1, 19, 20)]), rows, cols, algorithm)


@pytest.mark.parametrize("algorithm", ["window", "window_split"])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    ("rows", "groups", "group"),
    [(3, 18, 1), (5, 7, 5), (70, 9, 12), (3, 3, 171), (2, 2, 4500), (13, 1, 700)],
)
def test_pools(compare, algorithm, per_row, rows, groups, group):
    pools = groups * (rows if per_row else 1)

    def call(case):
        values, totals = case.empty(pools), case.empty(pools, dtype=torch.int64)
        given = case.maybe(lambda: case.hold(1 + torch.arange(pools) % 9).data_ptr(), 0)
        by_cell = case.maybe(lambda: case.weights(case.cols), 0)
        by_row = case.maybe(lambda: case.weights(rows, groups), 0)
        pooling = (group, per_row, (0, 1, 7, 10), given, by_cell, by_row)
        case.run("select_pooled", case.source(), *pooling, values, totals)
        return [values, totals], []

    compare(call, rows, groups * group, algorithm)


@pytest.mark.parametrize("algorithm", ["top", "top_split"])
@pytest.mark.parametrize(("rows", "cols", "depth"), [(5, 130, 8), (90, 9, 40), (150, 4, 200)])
def test_keep_largest(compare, algorithm, rows, cols, depth):
    def call(case):
        kept = case.empty(depth, cols).fill_(torch.nan)
        counts = case.empty(cols, dtype=torch.int64).zero_()
        for _ in range(2):
            case.run("keep_largest", case.source(), depth, kept, counts)
        return [kept, counts], []

    compare(call, rows, cols, algorithm)


GROUPS = [(9, 130, 1), (6, 50, 3), (5, 9, 32), (14, 3, 100), (3, 2, 128), (7, 2, 301), (150, 1, 2)]


@pytest.mark.parametrize("part_cols", [8, 4096])
@pytest.mark.parametrize(("rows", "groups", "group"), GROUPS)
def test_reduce_groups(compare, part_cols, rows, groups, group):
    def call(case):
        source = case.source()
        weights = case.maybe(lambda: case.hold(1 + case.uniform(case.cols)).data_ptr(), 0)
        largest, *sums = (case.empty(rows, groups, dtype=torch.float64) for _ in range(4))
        case.run("reduce_groups", source, group, 0, weights, largest, sums[0])
        case.run("reduce_groups", source, group, 1, weights, sums[1], sums[2])
        return [largest], sums

    compare(call, rows, groups * group, reduce_part_cols=part_cols)


@pytest.mark.parametrize("algorithm", ["direct", "split"])
@pytest.mark.parametrize("with_radii", [False, True])
@pytest.mark.parametrize(("rows", "groups", "group"), GROUPS)
def test_coverage(compare, algorithm, with_radii, rows, groups, group):
    def call(case):
        by_cell = case.empty(3, case.cols, dtype=torch.int32)
        widths = case.empty(case.cols, dtype=torch.float64)
        by_group = case.empty(2, rows, groups, dtype=torch.int64)
        weights = case.maybe(lambda: case.weights(case.cols), 0)
        inputs = (case.intervals(with_radii), case.real(), case.mask(), group, weights)
        case.run("coverage", *inputs, by_cell, widths, by_group)
        return [by_cell, by_group], [widths]

    # The CPU adds a few rows of widths in the compute type before it widens them.
    compare(call, rows, groups * group, algorithm, rtol=1e-6, coverage_part_rows=1)


@pytest.mark.parametrize("algorithm", ["direct", "split"])
@pytest.mark.parametrize(("rows", "groups", "group"), [*GROUPS[1:], (1, 1, 3000), (40, 9, 1)])
def test_gaussian_sums(compare, algorithm, rows, groups, group):
    def call(case):
        count = 255 if case.plain else case.integer(20)
        edges = case.hold((3 * case.uniform(count)).sort().values)
        table = case.hold(case.uniform(count + 1, 2))
        sums = case.empty(groups, 6, dtype=torch.float64)
        counts = case.empty(groups, count + 1, dtype=torch.int64)
        invalid = case.empty(groups, dtype=torch.int64)
        inputs = (rows, case.cols, [case.real(), case.real(-0.1), case.real(), case.mask()], group)
        case.run("gaussian_sums", *inputs, count, edges, table, sums, counts, invalid)
        return [counts, invalid], [sums]

    # Without a float64 operand, CUDA works out the terms in float32.
    compare(call, rows, groups * group, algorithm, rtol=1e-6, gaussian_part_entries=64)


@pytest.mark.parametrize("depth", [8, 50])
def test_rising_scores_fill_every_queue(compare, depth):
    """Each score displaces a kept one, except for gaps that leave queues just short of a drain."""
    rows, cols = 300, 40

    def call(case):
        rising = torch.arange(rows, dtype=case.compute)[:, None].repeat(1, cols)
        rising[torch.arange(rows)[:, None] < torch.arange(cols)] = torch.nan
        operands = [case.matrix(rising), *[(0, 0, 0, 0)] * 4]
        source = (rows, cols, DTYPES.index(case.compute), VALUE, operands)
        values, counts = case.empty(1, cols), case.empty(cols, dtype=torch.int64)
        case.run("select", source, [(0, 0, rows + 1 - depth, rows)], values, counts)
        return [values, counts], []

    compare(call, rows, cols, "top")


@pytest.mark.emulated
@pytest.mark.parametrize("algorithm", ["top", "bisect", "window", "window_split"])
@pytest.mark.parametrize("strides", [(2**30 + 4, 1), (1, 2**30 + 1)])
def test_offsets_past_32_bits(emulated, algorithm, strides):
    no_reserve = 0x4000  # Only the pages that are touched take memory.
    pages = mmap.mmap(-1, 2**34, flags=mmap.MAP_PRIVATE | no_reserve)
    case = Case(0, CPU, 6, 6, torch.float32, plain=True)
    spread = torch.frombuffer(pages, dtype=torch.float16).as_strided((6, 6), strides)
    spread.copy_(case.uniform(6, 6))
    values, counts = case.empty(6), case.empty(6, dtype=torch.int64)
    source = (6, 6, 0, VALUE, [case.matrix(spread), *[(0, 0, 0, 0)] * 4])
    with forced(emulator=emulated, algorithm=algorithm):
        case.run("select", source, [(5, 0, 0, 1)], values, counts)
    assert_close(values, spread.float().sort(0).values[4], rtol=0)
