"""A limit on the memory that reading arrays from disk may take."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from cpfast.arguments import as_bytes
from cpfast.arrays.devices import is_from
from cpfast.samples.stored import Stored
from cpfast.samples.stored_meshes import StoredMeshes

# Larger batches gain nothing, unless they spare passes over a calibrator's state.
BATCH_BYTES = 32 * 2**20
_TASK_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Budget:
    size: int
    option: str = "max_memory"
    """What the user calls it."""
    progress: Callable[[int], object] | None = None
    """Is told the entries of each batch."""
    in_tasks: bool = False
    """Whether dask does the work. The size is then what a task aims at, and refuses nothing."""

    @classmethod
    def of(cls, max_memory: "int | str | Budget | None") -> "Budget | None":
        if isinstance(max_memory, Budget | None):
            return max_memory
        return cls(as_bytes(max_memory, "max_memory"))

    @classmethod
    def for_source(cls, given: "Budget | None", source: object) -> "Budget | None":
        """None if the samples are to be taken whole. Only one loop can keep a limit on this
        process's memory, so with a limit, dask does the work only on a cluster."""
        if not isinstance(source, Stored | StoredMeshes):
            return None
        if not source.suits_dask or (given is not None and not _has_cluster()):
            return given
        return cls(_TASK_BYTES if given is None else given.size, in_tasks=True)

    def check(self, needed: int, what: str) -> None:
        if needed > self.size and not self.in_tasks:
            raise ValueError(
                f"{what} needs {math.ceil(needed / 2**20)}MiB, which is more than {self.option}. "
                "Raise it."
            )


def _has_cluster() -> bool:
    from dask.base import get_scheduler

    return is_from("distributed", "Client", getattr(get_scheduler(), "__self__", None))


def batch_bytes(source: Stored | StoredMeshes) -> int:
    """For each entry. Two batches are held, and a layout that the kernels cannot read is copied."""
    return 3 * source.entry_bytes
