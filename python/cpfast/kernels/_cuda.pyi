from collections.abc import Mapping, Sequence
from typing import TypedDict

from ._operations import *  # noqa: F403
from ._operations import _Context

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
    sampled: bool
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
    shared_bytes: int = 232448,
    algorithm: str = "auto",
    thresholds: Mapping[str, int] = ...,
) -> _Plan: ...
def chain_fits(width: int, stages: Sequence[tuple[float, ...]], /) -> bool: ...
def mix_modes(
    context: _Context,
    rows: int,
    sizes: Sequence[int],
    sites: int,
    weights: int,
    input: int,
    result: int,
    /,
) -> str: ...
def truncated_dft(
    context: _Context,
    rows: int,
    planes: int,
    inverse: bool,
    sizes: Sequence[int],
    down: int,
    across: int,
    input: int,
    result: int,
    /,
) -> str: ...
def line_dft(
    context: _Context,
    rows: int,
    sizes: Sequence[int],
    inverse: bool,
    add: bool,
    matrix: int,
    input: int,
    result: int,
    /,
) -> str: ...
def longest_columns(compute: int, /) -> dict[str, int]: ...
def thresholds() -> dict[str, int]: ...
def obstacle(index: int) -> str: ...
def architectures() -> list[str]: ...
def runtime_version() -> int: ...
def driver_version() -> int: ...
