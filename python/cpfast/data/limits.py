"""The sizes past which a file is taken to be wrong, and a read to be hopeless."""

import math
import os
from collections.abc import Sequence

from cpfast.data.errors import DataError

MAX_SAMPLES = MAX_FRAMES = 2**31
MAX_CHANNELS = 2**16
MAX_CELLS = 2**34  # In one channel of one frame.
MAX_VALUES = 2**48


def check_shape(what: str, shape: Sequence[int]) -> None:
    """Refuse a shape [sample, time, channel, *space] that is empty or past a limit."""
    if 0 in shape:
        raise DataError(f"{what} is empty: as [sample, time, channel, *space] it is {list(shape)}.")
    for count, limit, unit in (
        (shape[0], MAX_SAMPLES, "samples"),
        (shape[1], MAX_FRAMES, "frames"),
        (shape[2], MAX_CHANNELS, "channels"),
        (math.prod(shape[3:]), MAX_CELLS, "cells in a frame"),
        (math.prod(shape), MAX_VALUES, "values"),
    ):
        if count > limit:
            raise DataError(f"{what} declares {count:,} {unit}, past the limit of {limit:,}.")


def check_memory(what: str, size: int, advice: str) -> None:
    """Refuse to hold `size` bytes if the machine has fewer, before the system kills us for it."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory:
        raise DataError(
            f"{what} needs {size / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB "
            f"of memory. {advice}"
        )
