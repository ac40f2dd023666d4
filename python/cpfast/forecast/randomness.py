"""Seeded random numbers for one thread, with the bits that torch's global generators would give."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cpfast import torch_private
from cpfast.forecast.model_state import device_of
from cpfast.forecast.user_code import is_stock, names_in, reached_from
from cpfast.torch_private import (
    ThreadMode,
    is_compiled_function,
    is_compiled_layer,
    schema_of,
)

_CPU = torch.device("cpu")
_RANDOM_LAYERS = (nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)
_GENERATOR_CALLS = {"manual_seed", "fork_rng", "get_rng_state", "set_rng_state"}
_global_turn = threading.RLock()


class Draws(Enum):
    """How a piece of code can be given its random numbers."""

    NONE = auto()
    PRIVATE = auto()
    GLOBAL = auto()
    """It knows only torch's global generators, so seeded blocks take turns on those."""


def draws_of(model: object, adapt: object = None, *, dropout: bool) -> Draws:
    """How to seed `model`. `dropout` says whether any of its layers draws masks from torch."""
    if not torch_private.has_thread_modes:
        return Draws.GLOBAL
    code = reached_from(model, adapt)
    if any(map(_needs_global_generator, code)):
        return Draws.GLOBAL
    return Draws.PRIVATE if dropout or any(map(_may_draw, code)) else Draws.NONE


def _needs_global_generator(value: Any) -> bool:
    if issubclass(type(value), nn.Module):
        # cuDNN has its own state for an RNN's masks, and renews it only when the global one is set.
        drops = isinstance(value, nn.RNNBase) and value.dropout > 0
        return is_compiled_layer(value) or (drops and device_of(value) != _CPU)
    if type(value) is FunctionType and not is_stock(value):
        return is_compiled_function(value) or bool(_GENERATOR_CALLS & names_in(value.__code__))
    return False


def _may_draw(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, _RANDOM_LAYERS) or not is_stock(value)
    if isinstance(value, BuiltinFunctionType):
        return value.__name__ not in ("gelu", "tanh")
    return isinstance(value, FunctionType) and (not is_stock(value) or "drop" in value.__name__)


class Stream(ThreadMode):
    """Generators that start from `seed` and `stream`; `None` takes fresh entropy.

    Within `drawing`, this thread's operators use them. Other threads are not affected, since a
    mode belongs to one thread.
    """

    def __init__(self, seed: int | None, *stream: int, hashed: bool = False) -> None:
        super().__init__()
        sequence = None if hashed else np.random.SeedSequence(seed, spawn_key=stream)
        self._seed = int(sequence.generate_state(1, np.uint64)[0]) if sequence else seed or 0
        self._generators: dict[torch.device, torch.Generator] = {}
        self.served = 0
        """How many operators have drawn from the private generators."""

    @classmethod
    def of_key(cls, key: int) -> Self:
        """The stream of one rollout, whose key is a hash already."""
        return cls(key % 2**64, hashed=True)

    def generator(self, device: torch.device = _CPU) -> torch.Generator:
        """The generator for `device`."""
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    @contextmanager
    def drawing(self, draws: Draws, device: torch.device = _CPU) -> Iterator[None]:
        """Serve the block's random numbers, for code that runs on `device`."""
        if draws is Draws.NONE:
            yield
        else:
            private = draws is Draws.PRIVATE and torch_private.has_thread_modes
            with self.pushed() if private else self._as_global(device):
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (device := device_to_draw_on(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        return self.draw(func, args, kwargs, device)

    def draw(self, func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
        """Call a random operator with this stream's numbers."""
        self.served += 1
        if (overload := with_generator(func)) is not None:
            return overload(*args, **kwargs | {"generator": self.generator(device)})
        with self.pushed():
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        with self._as_global(device):  # Fused GPU kernels take no generator.
            return func(*args, **kwargs)

    @contextmanager
    def _as_global(self, device: torch.device) -> Iterator[None]:
        devices = [] if device.type == "cpu" else [device]
        with _global_turn, torch.random.fork_rng(devices, device_type=device.type):
            torch.set_rng_state(self.generator().get_state())
            for gpu in devices:
                torch.get_device_module(gpu).set_rng_state(self.generator(gpu).get_state(), gpu)
            yield
            self.generator().set_state(torch.get_rng_state())
            for gpu in devices:
                self.generator(gpu).set_state(torch.get_device_module(gpu).get_rng_state(gpu))


def seeded(
    draws: Draws, device: torch.device, seed: int | None, *stream: int
) -> AbstractContextManager[None]:
    """A block that draws from a new `Stream`."""
    return Stream(seed, *stream).drawing(draws, device)


def device_to_draw_on(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    """Where an operator would use a global generator, if it would."""
    if not _is_random(func):
        return None
    given = dict(zip(argument_names(func), args, strict=False)) | kwargs
    tensors = (value.device for value in args if isinstance(value, Tensor))
    device = torch.empty(0, device=given.get("device") or next(tensors, _CPU)).device
    unused = given.get("generator") is not None or device.type == "meta" or _is_off(func, given)
    return None if unused else device


@cache
def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


def _is_off(func: Any, given: Mapping[str, Any]) -> bool:
    """Whether an attention or RNN operator was called without dropout."""
    rates = {"dropout", "dropout_p"}.intersection(argument_names(func))
    return given.get("train") is False or any(not given.get(name) for name in rates)


@cache
def argument_names(func: Any) -> list[str]:
    return [argument.name for argument in schema_of(func).arguments]


@cache
def with_generator(func: Any) -> Any:
    """The overload that takes the arguments of `func` and a generator, if there is one."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        arguments = schema_of(overload).arguments
        return [(a.name, str(a.type)) for a in arguments if a.name != "generator"]

    packet = func.overloadpacket
    overloads = (func, *(getattr(packet, name) for name in packet.overloads()))
    return next(
        (
            o
            for o in overloads
            if "generator" in argument_names(o) and signature(o) == signature(func)
        ),
        None,
    )


def _forget_other_threads() -> None:
    global _global_turn
    _global_turn = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)
