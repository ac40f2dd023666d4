"""The parts of a call whose memory or time is not that of its steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

preparing = ContextVar("cpfast_preparing", default=False)
"""Whether weights are being laid out or checked, which no batch size makes larger."""
watching = ContextVar("cpfast_watching", default=False)
"""Whether this step's inverse transforms are compared with a CPU's, which slows it."""


@contextmanager
def during(phase: ContextVar[bool]) -> Iterator[None]:
    """Mark the block as being in `phase`, for this thread."""
    token = phase.set(True)
    try:
        yield
    finally:
        phase.reset(token)
