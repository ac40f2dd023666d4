"""Keeps torch and locks working in a forked child. Importing this module is all that it takes."""

import copy
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch

Method = TypeVar("Method", bound=Callable[..., Any])

# Kept outside their owners, which can then be pickled and copied.
_locks: WeakKeyDictionary[object, AbstractContextManager[object]] = WeakKeyDictionary()
# A child lacks the threads that would release them.
os.register_at_fork(after_in_child=_locks.clear)
# GNU OpenMP waits forever for threads that only the parent has. torch's DataLoader does the same.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def lock_of(owner: object) -> AbstractContextManager[object]:
    """The re-entrant lock of an object that threads may change."""
    return _locks.setdefault(owner, threading.RLock())


def locked(method: Method) -> Method:
    """Make a method hold its object's lock."""

    @wraps(method)
    def holding(self: object, *arguments: Any, **options: Any) -> Any:
        with lock_of(self):
            return method(self, *arguments, **options)

    return cast(Method, holding)


class Guarded:
    """A state that threads may change. A copy or a pickle of it shares nothing with it."""

    def __getstate__(self) -> dict[str, Any]:
        # Between processes, torch would send the very memory that this object goes on changing.
        with lock_of(self), torch.inference_mode(False):
            return copy.deepcopy(vars(self))
