from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypedDict

# The device, its stream, allocate(bytes) -> address, the algorithm and the thresholds.
_Context: TypeAlias = tuple[int, int, Callable[[int], int], str, Mapping[str, int]]
# These mirror csrc/core/args.h. Addresses are integers, and 0 is null.
_Matrix: TypeAlias = tuple[int, int, int, int]
_Source: TypeAlias = tuple[int, int, int, int, Sequence[_Matrix]]
_Intervals: TypeAlias = tuple[int, int, int, Sequence[_Matrix], int, int]
_Rank: TypeAlias = Sequence[int]

class _Plan(TypedDict):
    algorithm: str
    blocks: int
    threads: int
    lanes: int
    tile: tuple[int, int]
    part: tuple[int, int]
    parts: int
    workspace_bytes: int
    shared_bytes: int
    cached: bool
    transposed: bool

def plan(
    operation: str,
    rows: int,
    cols: int,
    *,
    float64: bool = False,
    depth: int = 1,
    group: int = 1,
    per_row: bool = False,
    weighted: bool = False,
    column_major: bool = False,
    multiprocessors: int = 132,
    algorithm: str = "auto",
    thresholds: Mapping[str, int] = ...,
) -> _Plan: ...
def algorithms() -> dict[str, list[str]]: ...
def thresholds() -> dict[str, int]: ...
def obstacle(index: int) -> str: ...
def architectures() -> list[str]: ...
def runtime_version() -> int: ...
def driver_version() -> int: ...
def scores(context: _Context, source: _Source, scores: int, /) -> str: ...
def select(
    context: _Context, source: _Source, ranks: Sequence[_Rank], values: int, counts: int, /
) -> str: ...
def select_pooled(
    context: _Context,
    source: _Source,
    group: int,
    per_row: bool,
    rank: _Rank,
    ranks: int,
    cell_weights: int,
    row_weights: int,
    values: int,
    totals: int,
    /,
) -> str: ...
def keep_largest(
    context: _Context, source: _Source, depth: int, kept: int, counts: int, /
) -> str: ...
def reduce_groups(
    context: _Context,
    source: _Source,
    group: int,
    reduction: int,
    weights: int,
    values: int,
    totals: int,
    /,
) -> str: ...
def bounds(context: _Context, intervals: _Intervals, lower: int, upper: int, /) -> str: ...
def coverage(
    context: _Context,
    intervals: _Intervals,
    truth: _Matrix,
    mask: _Matrix,
    group: int,
    cell_weights: int,
    by_cell: int,
    widths: int,
    by_group: int,
    /,
) -> str: ...
def update_moments(
    context: _Context, rows: int, cols: int, values: _Matrix, seen: int, mean: int, squares: int, /
) -> str: ...
def gaussian_sums(
    context: _Context,
    rows: int,
    cols: int,
    operands: Sequence[_Matrix],
    group: int,
    edge_count: int,
    edges: int,
    table: int,
    sums: int,
    counts: int,
    invalid: int,
    /,
) -> str: ...
def dropout(
    context: _Context,
    rows: int,
    points: int,
    channels: int,
    values: int,
    keys: int,
    activation: int,
    draw: int,
    rate: float,
    result: int,
    /,
) -> str: ...
