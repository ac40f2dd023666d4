"""einops patterns that say how a model lays out frames `[batch, time, channel, *space]`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import torch
from einops import EinopsError, rearrange
from torch import Tensor

_FRAME_AXES = ("b", "t", "c")
# What may stand before and after the space axes, the likeliest first.
_AROUND_SPACE = (
    *(("c", ""), ("", "c"), ("", ""), ("(t c)", ""), ("", "(t c)")),
    *(("t c", ""), ("", "t c"), ("t", "c"), ("c t", ""), ("", "c t")),
)


@dataclass(frozen=True)
class Pattern:
    """One side of an einops expression. A `t` or `c` that it leaves out has length 1."""

    text: str
    names: tuple[str, ...]
    space: tuple[str, ...]
    """The names of the space axes, in the order that frames have them."""

    @classmethod
    def parse(cls, text: object, name: str) -> "Pattern":
        """Check `wrap`'s argument `name`."""
        if not isinstance(text, str):
            raise TypeError(f"{name} is {text!r}. Pass a pattern, such as 'b x y (t c)'.")
        names = tuple(word for word in re.findall(r"\.\.\.|\w+", text) if not word.isdigit())
        pattern = cls(text, names, tuple(word for word in names if word not in _FRAME_AXES))
        try:
            if "b" not in names or "->" in text:
                raise EinopsError("it must be one layout, with the batch as b")
            pattern.from_frames(torch.empty([1] * (3 + len(pattern.space)), device="meta"))
        except EinopsError as error:
            raise ValueError(
                f"{name} is {text!r}, but {_last_line(error)}. In a pattern such as "
                "'b x y (t c)', b is the batch, t time, c the channel, and other names are space."
            ) from None
        return pattern

    def following(self, other: "Pattern") -> "Pattern":
        """This pattern, with its space axes in the order of `other` if it has the same ones."""
        return replace(self, space=other.space) if set(self.space) == set(other.space) else self

    def from_frames(self, frames: Tensor) -> Tensor:
        """Lay out `frames` by the pattern."""
        return rearrange(frames, f"{self._frames} -> {self.text}")

    def to_frames(self, array: Tensor, sizes: dict[str, int], space: Sequence[int]) -> Tensor:
        """Read `array` as frames. `space` tells apart the axes that the pattern has merged."""
        merged = set(re.findall(r"\w+", " ".join(re.findall(r"\(.*?\)", self.text))))
        grid = zip(self.space, space, strict=False) if len(space) == len(self.space) else ()
        known = {name: size for name, size in sizes.items() if name in self.names}
        known |= {name: size for name, size in grid if name in merged}
        return rearrange(array, f"{self.text} -> {self._frames}", **known)

    def to_next_frames(
        self, array: Tensor, frame: Sequence[int], *, any_channels: bool = False
    ) -> Tensor | None:
        """`array` as one or more frames of the shape `[batch, channel, *space]`, if it fits."""
        sizes = {"c": frame[1]}
        if any_channels:
            sizes = {"t": 1} if self.merges_time_and_channel else {}
        with suppress(EinopsError):
            frames = self.to_frames(array, sizes, frame[2:])
            channels = frames.shape[2] if any_channels else frame[1]
            if frames.shape[1] and frames[:, 0].shape == (frame[0], channels, *frame[2:]):
                return frames
        return None

    @property
    def merges_time_and_channel(self) -> bool:
        return any({"t", "c"} <= {*group.split()} for group in re.findall(r"\((.*?)\)", self.text))

    @property
    def _frames(self) -> str:
        return " ".join([*(a if a in self.names else "1" for a in _FRAME_AXES), *self.space])


def space_names(count: int) -> list[str]:
    """Names for that many space axes."""
    return list("xyz"[:count]) if count <= 3 else [f"x{i}" for i in range(count)]


def suggest(shape: Sequence[int], frame: Sequence[int], space: Sequence[str] = ()) -> str | None:
    """A pattern that reads an output of `shape` as frames `[batch, channel, *space]`."""
    array = torch.empty(tuple(shape), device="meta")
    names = space if len(space) == len(frame) - 2 else space_names(len(frame) - 2)
    fitting = (
        pattern for pattern in _usual(names) if pattern.to_next_frames(array, frame) is not None
    )
    return next((pattern.text for pattern in fitting), None)


def _usual(space: Sequence[str]) -> Iterator[Pattern]:
    orders = (" ".join(space), " ".join(reversed(space)), f"({' '.join(space)})")
    for order, (before, after) in product(orders, _AROUND_SPACE):
        text = " ".join(filter(None, ("b", before, order, after)))
        yield replace(Pattern.parse(text, "output"), space=tuple(space))


def _last_line(error: EinopsError) -> str:
    line = str(error).splitlines()[-1].strip().rstrip(".")
    return line[0].lower() + line[1:]
