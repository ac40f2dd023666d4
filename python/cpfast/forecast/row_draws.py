"""Random numbers for a batch, in which each rollout gets those that it would get alone."""

from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.randomness import Stream, argument_names, device_to_draw_on, with_generator
from cpfast.torch_private import ThreadMode, schema_of


class RowAxes:
    """Tells which axis of a random draw runs over the batch, from that draw's shape for one row.

    A size cannot tell by itself: a DeepONet's trunk has no such axis, and may have 64 points in a
    batch of 8. Unless it `compares` them, the first axis is taken wherever it may be the one.
    """

    def __init__(self, *, compares: bool = False) -> None:
        self.compares = compares
        self.shared = False
        """Whether a draw has had no such axis, and so was common to the rollouts of a batch."""
        self._alone: dict[Hashable, Sequence[int]] = {}

    def axis_of(self, draw: Hashable, shape: Sequence[int], rows: int) -> int | None:
        """The axis whose equal parts belong to the rows, if there is one."""
        if not self.compares:
            return 0 if shape and shape[0] % rows == 0 else None
        if rows == 1:
            self._alone[draw] = shape
            return 0 if shape else None
        alone = self._alone.get(draw, ())
        grown = [
            axis for axis, pair in enumerate(zip(alone, shape, strict=False)) if len({*pair}) > 1
        ]
        if (
            len(alone) == len(shape)
            and len(grown) == 1
            and shape[grown[0]] == rows * alone[grown[0]]
        ):
            return grown[0]
        self.shared = True
        return None


class RowStreams(ThreadMode):
    """Serves each row's part of every draw from a stream of that row's key.

    If it only `watches`, it tells `axes` of each draw and leaves the numbers to torch.
    """

    def __init__(self, keys: Tensor, axes: RowAxes, *, watches: bool = False) -> None:
        super().__init__()
        self._keys: list[int] = keys.tolist()
        self._axes, self._watches, self._draws = axes, watches, 0

    @cached_property
    def _streams(self) -> list[Stream]:
        return [Stream.of_key(key) for key in self._keys]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (device := device_to_draw_on(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        if with_generator(func) is None:
            with self.pushed():
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        given = dict(zip(argument_names(func), args, strict=False)) | kwargs
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        shape = tuple(given.get("size", max(tensors, key=Tensor.numel).shape if tensors else ()))
        self._draws += 1
        axis = self._axes.axis_of(("operator", self._draws), shape, len(self._keys))
        if self._watches:
            return func(*args, **kwargs)
        if axis is None:
            return self._streams[0].draw(func, args, kwargs, device)
        return self._by_row(func, given, len(args), shape, axis, device)

    def _by_row(
        self,
        func: Any,
        given: dict[str, Any],
        positional: int,
        shape: tuple[int, ...],
        axis: int,
        device: torch.device,
    ) -> Any:
        rows, back, written = len(self._keys), axis - len(shape), _written_by(func)
        parts = {
            name: value.tensor_split(rows, back)
            for name, value in given.items()
            if isinstance(value, Tensor)
            and value.ndim >= -back
            and value.shape[back] == shape[back]
        }
        own = dict(given)
        if "size" in own:
            own["size"] = [*shape[:axis], shape[axis] // rows, *shape[axis + 1 :]]
        results = []
        for row, stream in enumerate(self._streams):
            # torch fills a tensor in the order of its memory, and by another method if it has gaps.
            own |= {name: views[row].contiguous() for name, views in parts.items()}
            args, kwargs = [*own.values()][:positional], dict([*own.items()][positional:])
            results.append(stream.draw(func, args, kwargs, device))
            for name in written:
                if name in parts and own[name] is not parts[name][row]:
                    parts[name][row].copy_(own[name])
        if in_place := [name for name in written if results[-1] is own[name]]:
            return given[in_place[0]]
        if isinstance(results[0], Tensor):
            return _joined(results, axis)
        return tuple(_joined(outputs, axis) for outputs in zip(*results, strict=True))


def _joined(parts: Sequence[Any], axis: int) -> Any:
    """A fused operator also returns counters for its backward pass, which no row owns."""
    has_axis = isinstance(parts[0], Tensor) and parts[0].ndim > axis
    return torch.cat(list(parts), axis) if has_axis and len(parts) > 1 else parts[0]


@cache
def _written_by(func: Any) -> list[str]:
    arguments = schema_of(func).arguments
    return [entry.name for entry in arguments if entry.alias_info and entry.alias_info.is_write]
