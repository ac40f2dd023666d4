"""The planner, at sizes that no test could run."""

import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.emulated

OPERATIONS = [
    "scores",
    "select",
    "select_pooled",
    "keep_largest",
    "reduce_groups",
    "bounds",
    "coverage",
    "update_moments",
    "gaussian_sums",
]
GROUPED = {"select_pooled", "reduce_groups", "coverage", "gaussian_sums"}
ALGORITHMS = ["auto", "direct", "split", "top", "top_split", "bisect", "window", "window_split"]


@pytest.fixture
def plan(emulated):
    return emulated.plan


@pytest.mark.parametrize(
    ("rows", "cols", "options", "algorithm"),
    [
        (60, 40_960, {"depth": 3}, "top"),
        (1000, 40_960, {"depth": 50}, "top"),
        (1000, 655_360, {"depth": 65}, "bisect"),
        (1000, 655_360, {"depth": 50, "float64": True}, "bisect"),
        (1000, 40_960, {"depth": 500}, "bisect"),
        (1000, 1024, {"depth": 50}, "bisect"),
        (100, 1, {"depth": 5}, "bisect"),
        (2579, 15_872, {"depth": 129}, "window"),
        (10_000, 4096, {"depth": 500}, "window"),
        (10**7, 3, {"depth": 10}, "window_split"),
        (10**7, 64, {"depth": 10**5}, "window_split"),
    ],
)
def test_selection_regimes(plan, rows, cols, options, algorithm):
    assert plan("select", rows, cols, **options)["algorithm"] == algorithm


def test_every_algorithm_can_be_forced(emulated):
    for operation, algorithms in emulated.algorithms().items():
        for rows, cols in [(1, 1), (100, 7), (1500, 1000)]:
            for algorithm in algorithms:
                chosen = emulated.plan(operation, rows, cols, algorithm=algorithm)
                assert chosen["algorithm"] == algorithm


def test_an_algorithm_that_cannot_serve_is_replaced(plan):
    assert plan("select", 1000, 10**5, depth=65, algorithm="top")["algorithm"] == "bisect"
    assert plan("select", 3073, 4096, algorithm="bisect")["algorithm"] == "window"
    assert plan("select", 2**33, 1, algorithm="window")["algorithm"] == "window_split"
    assert plan("select", 10, 2**24, algorithm="window_split")["algorithm"] == "window"
    assert plan("scores", 10, 10, algorithm="window")["algorithm"] == "direct"


def test_thresholds_can_be_overridden(plan):
    shape = (1000, 40_960)
    fewer = {"top_cols_per_sm": 1000}
    assert plan("select", *shape, depth=50, thresholds=fewer)["algorithm"] == "bisect"
    assert plan("keep_largest", *shape, depth=56, thresholds={"top_blocks_per_sm": 5})["parts"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": {"depth": 1}}, "no threshold 'depth'.*top_cols_per_sm"),
        ({"thresholds": {"warps_per_sm": 0}}, "warps_per_sm is 0"),
        ({"group": 3}, "group must divide cols"),
        ({"depth": 0}, "depth is 0"),
        ({"shared_bytes": 1000}, "shared_bytes is 1000"),
    ],
)
def test_bad_requests_are_refused(plan, options, message):
    with pytest.raises(ValueError, match=message):
        plan("select", 10, 10, **options)


def test_only_a_pool_that_does_not_fit_in_shared_memory_is_sampled(plan):
    for cols, sampled in [(16_384, False), (40_960, True)]:
        assert plan("select_pooled", 1000, cols, group=cols, per_row=True)["sampled"] == sampled


def test_the_order_of_a_group_sum_ignores_the_batch_and_the_device(plan):
    for group in [1, 10, 4096, 40_960]:
        plans = [
            plan("reduce_groups", rows, group * groups, group=group, multiprocessors=sms)
            for rows, groups, sms in [(1, 1, 1), (1000, 7, 132), (3, 1000, 20)]
        ]
        assert len({(p["lanes"], p["part"], p["parts"]) for p in plans}) == 1


def assert_launchable(chosen, operation, rows, cols, shared_bytes=227 << 10):
    if chosen["transposed"]:
        rows, cols = cols, rows
    (tile_rows, tile_cols), (part_rows, part_cols) = chosen["tile"], chosen["part"]
    parts = -(-tile_rows // part_rows) * -(-tile_cols // part_cols)
    teams = -(-rows // tile_rows) * -(-cols // tile_cols) * parts
    assert chosen["parts"] == parts
    assert chosen["blocks"] == -(-teams * chosen["lanes"] // chosen["threads"])
    assert 0 < chosen["blocks"] < 2**31
    assert chosen["shared_bytes"] <= shared_bytes
    if chosen["algorithm"].startswith("window") or operation == "gaussian_sums":
        assert part_rows * part_cols < 2**32, "a block's counters would wrap"
    assert (chosen["workspace_bytes"] > 0) == chosen["algorithm"].endswith("split")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("rows", "cols"),
    [(2**31 + 1, 1), (1, 2**32 + 4), (70_000, 70_000), (2**24, 512), (4000, 655_360), (5, 2**31)],
)
def test_shapes_past_32_bits_fit_the_grid(plan, operation, rows, cols):
    for group in {1, cols} if operation in GROUPED else {1}:
        for per_row in [False, True]:
            chosen = plan(operation, rows, cols, group=group, per_row=per_row, depth=50)
            assert_launchable(chosen, operation, rows, cols)
            assert chosen["workspace_bytes"] <= rows * cols * 4 / 10


@st.composite
def shapes(draw, most=2**33):
    """Rows, groups and group, on a logarithmic scale, with no more than `most` values."""
    sizes = []
    for _ in range(3):
        room = most // math.prod(sizes)
        sizes.append(draw(st.integers(1, min(room, 2 ** draw(st.integers(0, 33))))))
    return draw(st.permutations(sizes))


@settings(max_examples=500)
@given(
    operation=st.sampled_from(OPERATIONS),
    shape=shapes(),
    options=st.fixed_dictionaries(
        {
            "algorithm": st.sampled_from(ALGORITHMS),
            "depth": st.integers(1, 200),
            "shared_bytes": st.sampled_from([64 << 10, 99 << 10, 163 << 10, 227 << 10]),
            "multiprocessors": st.integers(1, 200),
            **dict.fromkeys(["float64", "per_row", "weighted", "column_major"], st.booleans()),
        }
    ),
)
def test_every_plan_can_be_launched(emulated, operation, shape, options):
    rows, groups, group = shape
    cols = groups * group
    # Each pool has a block, and `launch` refuses more blocks than a grid can have.
    assume(operation != "select_pooled" or groups * (rows if options["per_row"] else 1) < 2**31)
    chosen = emulated.plan(
        operation, rows, cols, group=group if operation in GROUPED else 1, **options
    )
    assert_launchable(chosen, operation, rows, cols, options["shared_bytes"])
