"""A limit on the memory that reading arrays from disk may take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from cpfast.arguments import as_bytes
from cpfast.samples.stored import Stored

# Larger batches gain nothing, unless they spare passes over a calibrator's state.
BATCH_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Budget:
    size: int
    option: str = "max_memory"
    """What the user calls it."""
    progress: Callable[[int], object] | None = None
    """Is told the entries of each batch."""

    @classmethod
    def of(cls, max_memory: "int | str | Budget | None") -> "Budget | None":
        if isinstance(max_memory, Budget | None):
            return max_memory
        return cls(as_bytes(max_memory, "max_memory"))

    def check(self, needed: int, what: str) -> None:
        if needed > self.size:
            raise ValueError(
                f"{what} needs {math.ceil(needed / 2**20)}MiB, which is more than {self.option}. "
                "Raise it."
            )


def batch_bytes(source: Stored) -> int:
    """For each entry. Two batches are held, and a layout that the kernels cannot read is copied."""
    return 3 * source.entry_bytes
