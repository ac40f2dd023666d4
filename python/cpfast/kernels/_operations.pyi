# What _cpu and _cuda both offer; there is no such module at run time. Addresses are integers, and
# 0 is null. The headers in csrc/core give the meaning of each argument.
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

# The instruction set, the threads and the algorithm.
_CpuContext: TypeAlias = tuple[str, int, str]
# The device, its stream, allocate(bytes) -> address, the algorithm and the thresholds.
_CudaContext: TypeAlias = tuple[int, int, Callable[[int], int], str, Mapping[str, int]]
_Context: TypeAlias = _CpuContext | _CudaContext
_Matrix: TypeAlias = tuple[int, int, int, int]
_Source: TypeAlias = tuple[int, int, int, int, Sequence[_Matrix]]
_Intervals: TypeAlias = tuple[int, int, int, Sequence[_Matrix], int, int]
_Meshes: TypeAlias = tuple[int, int, int, Sequence[int]]
_Rank: TypeAlias = Sequence[int]

def algorithms() -> dict[str, list[str]]: ...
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
def sort(
    context: _Context, source: _Source, rank_count: int, ranks: int, values: int, counts: int, /
) -> str: ...
def look_up(
    context: _Context,
    source: _Source,
    table_rows: int,
    entries: int,
    counts: int,
    below: int,
    through: int,
    /,
) -> str: ...
def crps(
    context: _Context,
    source: _Source,
    table_rows: int,
    entries: int,
    counts: int,
    low: float,
    high: float,
    cell_weights: int,
    part_cols: int,
    by_cell: int,
    by_sample: int,
    /,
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
    matrices: Sequence[_Matrix],
    group: int,
    edge_count: int,
    edges: int,
    table: int,
    sums: int,
    counts: int,
    invalid: int,
    /,
) -> str: ...
def reduce_meshes(
    context: _Context,
    meshes: _Meshes,
    parts: int,
    reduction: int,
    by_part: int,
    values: int,
    totals: int,
    /,
) -> str: ...
def bin_meshes(
    context: _Context, meshes: _Meshes, parts: int, units: int, digit: Sequence[int], /
) -> str: ...
def pick_digits(
    context: _Context, compute: int, digit: Sequence[int], ranks: int, totals: int, values: int, /
) -> str: ...
def ensemble_sums(
    context: _Context,
    sizes: Sequence[int],
    compute: int,
    member_count: int,
    member_stride: int,
    matrices: Sequence[_Matrix],
    group_strides: Sequence[int],
    sums: int,
    rank_steps: int,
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
def group_norm(
    context: _Context,
    rows: int,
    sizes: Sequence[int],
    epsilon: float,
    value: int,
    offset: int,
    weight: int,
    bias: int,
    sums: int,
    result: int,
    /,
) -> str: ...
def pointwise(
    context: _Context,
    rows: int,
    points: int,
    width: int,
    input: int,
    value: int,
    keys: int,
    stages: Sequence[tuple[float, ...]],
    result: int,
    /,
) -> str: ...
