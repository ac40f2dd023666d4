"""Errors and warnings start with the public call that they are about, and any part of it."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

Target = TypeVar("Target", bound=Callable[..., Any])

_NAMED_ERRORS = (ValueError, TypeError, IndexError, ConnectionError, MemoryError, ArithmeticError)
_SPECIAL_METHODS = {"__init__": "", "__call__": "", "__getitem__": "[index]"}
_parts: ContextVar[tuple[str, ...]] = ContextVar("cpfast_parts", default=())


def public(target: Target) -> Target:
    """Name a function, or each method of a class, in the errors and warnings that cpfast gives.

    Where one public call makes another, the user's own is named.
    """
    if not inspect.isclass(target):
        return cast(Target, _named(target, target.__name__))
    for name, member in inspect.getmembers_static(target):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        shown = target.__name__ + _SPECIAL_METHODS.get(name, f".{name}")
        function = member.__func__ if isinstance(member, classmethod) else member
        if inspect.isfunction(function) and function.__module__.startswith("cpfast."):
            named = _named(function, shown)
            setattr(target, name, named if function is member else classmethod(named))
    return cast(Target, target)


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Say which part of a call the errors and warnings are about, as in "field 'u'"."""
    token = _parts.set((*_parts.get(), part))
    try:
        yield
    except _NAMED_ERRORS as error:
        _rename(error, parts=(part,))
        raise
    finally:
        _parts.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """The warning points at the user's own line."""
    frame, level, call = sys._getframe(), 1, ""
    while frame.f_back and (_is_ours(frame) or _module_of(frame) == "contextlib"):
        call = frame.f_locals["call"] if frame.f_code is _WRAPPER else call
        frame, level = frame.f_back, level + 1
    warnings.warn(_headed(call, _parts.get(), message), category, stacklevel=level)


def without_call(error: BaseException) -> str:
    """The message, for a command line whose user made no Python call."""
    parts, message = getattr(error, "_cpfast_message", ((), str(error)))
    return _headed("", parts, message)


def _named(function: Callable[..., Any], call: str) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except _NAMED_ERRORS as error:
            _rename(error, call)
            raise

    return wrapper


_WRAPPER = _named(print, "").__code__


def _rename(error: Exception, call: str = "", parts: tuple[str, ...] = ()) -> None:
    """An error from a user's model or from a library stays as it is."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if _is_ours(frame) and frame.f_code is not _WRAPPER and [*map(type, error.args)] == [str]:
        inner, message = getattr(error, "_cpfast_message", ((), error.args[0]))
        vars(error)["_cpfast_message"] = (*parts, *inner), message
        error.args = (_headed(call, (*parts, *inner), message),)


def _headed(call: str, parts: tuple[str, ...], message: str) -> str:
    head = ", ".join(filter(None, (call, *parts)))
    return f"{head}: {message}" if head else message


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module_of(frame).startswith("cpfast.")
