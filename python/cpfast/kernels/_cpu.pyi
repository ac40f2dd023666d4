from collections.abc import Sequence

from ._operations import *  # noqa: F403
from ._operations import _CpuContext

threaded: bool

def instruction_sets() -> list[str]: ...
def spectral(
    context: _CpuContext,
    rows: int,
    axes: Sequence[tuple[int, int, int, int]],
    channels: int,
    width: int,
    factorised: bool,
    input: int,
    weights: int,
    spectrum: int,
    result: int,
    /,
) -> str: ...
