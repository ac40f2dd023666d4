"""A call changes a model and puts it back, so calls that share a module take turns."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from cpfast.forecast.user_code import is_library, reached_from

_changed = threading.Condition()
_claims: list[tuple[int, set[int]]] = []
"""The thread of each running call, and the ids of its modules."""


@contextmanager
def holding(*models: object) -> Iterator[None]:
    """Wait until no other thread holds a module that `models` use, and hold them for the block.

    Taking them all at once keeps two ensembles that list their members in different orders from
    waiting for each other.
    """
    thread = threading.get_ident()
    wanted = {id(value) for value in reached_from(*models) if _is_model(value)}
    with _changed:
        _changed.wait_for(lambda: all(t == thread or ids.isdisjoint(wanted) for t, ids in _claims))
        _claims.append((thread, wanted))
    try:
        yield
    finally:
        with _changed:
            _claims.remove((thread, wanted))
            _changed.notify_all()


def _is_model(value: object) -> bool:
    """An object of the user's that can be called may keep a state, as a module may."""
    kind = type(value)
    return issubclass(kind, nn.Module) or (callable(value) and not is_library(kind.__module__))


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _claims[:] = [claim for claim in _claims if claim[0] == threading.get_ident()]


os.register_at_fork(after_in_child=_forget_other_threads)
