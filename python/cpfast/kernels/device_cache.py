"""Tensors that stay on the device that last used them, so that a second call uploads nothing."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from cpfast.torch_private import current_stream

Value = TypeVar("Value")


class DeviceCache:
    """What an unchanging owner has worked out for one device. Using another device drops it.

    Threads need no lock: the table is replaced and never changed, so a race only repeats work.
    Each CUDA stream has its own entries, since a tensor that one stream is still writing is not
    ready for another.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[torch.device, int, Hashable], Any] = {}

    def get(self, name: Hashable, device: torch.device, make: Callable[[], Value]) -> Value:
        """Return what `make` gave for this name and device. Nobody may write to it."""
        key, kept = (device, current_stream(device), name), self._kept
        if key in kept:
            return kept[key]
        value = make()
        self._kept = {k: kept for k, kept in self._kept.items() if k[0] == device} | {key: value}
        return value

    def __reduce__(self) -> tuple[type["DeviceCache"], tuple[()]]:
        """A copy starts empty, so that it opens on a machine without the device."""
        return DeviceCache, ()
