"""Exact symmetries of a grid, and how they act on scalar, pseudoscalar and vector fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations
from typing import TypeVar

import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import Array, as_tensor, like
from cpfast.errors import public
from cpfast.forecast.arguments import as_size

_KINDS = ("scalar", "pseudoscalar", "vector", "pseudovector")
# A float such as 1 / 3 stands for the nearest ratio of numbers up to this size.
_LARGEST_GRID = 2**20
_MOST_AXES = 64
_MOST_SHIFTS = 2**16

Offset = TypeVar("Offset", int, Fraction)


@public
@dataclass(frozen=True)
class Transform:
    """A map of the grid onto itself. Call it on fields `[..., channel, *space]`.

    Build one with `identity`, `rotation`, `reflection`, `swap`, `shift` or `roll`. `a @ b` is `b`
    followed by `a`. Space axes count from 0, so in two dimensions x is 0 and y is 1. Channels are
    scalars unless `acting_on` says otherwise. Values only move and change sign: nothing rounds.

    Examples:
        >>> glide = cpfast.Transform.roll(1) @ cpfast.Transform.reflection(0, ndim=1)
        >>> glide(torch.tensor([[0.0, 1.0, 2.0, 3.0]]))
        tensor([[0., 3., 2., 1.]])
    """

    # Coordinate i of a point's image is signs[i] * point[axes[i]], plus periods[i] of the domain,
    # plus cells[i] grid spacings. The two offsets stay apart so that one transform fits any grid.
    _axes: tuple[int, ...]
    _signs: tuple[int, ...]
    _periods: tuple[Fraction, ...]
    _cells: tuple[int, ...]
    _kinds: tuple[str, ...] = ()
    _forcing_kinds: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def identity(cls, *, ndim: int = 2) -> "Transform":
        """The transform that changes nothing."""
        ndim = as_size(ndim, "ndim", most=_MOST_AXES)
        return cls(tuple(range(ndim)), (1,) * ndim, (Fraction(0),) * ndim, (0,) * ndim)

    @classmethod
    def rotation(
        cls,
        turns: int = 1,
        *,
        axes: tuple[int, int] = (0, 1),
        ndim: int = 2,
        about_origin: bool = False,
    ) -> "Transform":
        """Make a rotation by quarter turns.

        Args:
            turns: How many quarter turns.
            axes: The turn goes from the first of these space axes toward the second.
            ndim: The number of space axes.
            about_origin: By default the turn is about the array's centre, as in `torch.rot90`, so
                index i goes to N − 1 − i. If true, it is about point 0 of a periodic grid, so i
                goes to −i mod N. The difference of one cell matters if a forcing depends on place.
        """
        swap = cls.swap(axes=axes, ndim=ndim)
        quarter = cls.reflection(axes[0], ndim=ndim, about_origin=about_origin) @ swap
        result = cls.identity(ndim=ndim)
        for _ in range(_as_integer(turns, "turns") % 4):
            result = quarter @ result
        return result

    @classmethod
    def reflection(cls, axis: int, *, ndim: int = 2, about_origin: bool = False) -> "Transform":
        """Reverse the space axis `axis`. The other arguments are those of `rotation`."""
        start = cls.identity(ndim=ndim)
        axis = _as_axis(axis, ndim)
        signs = tuple(-1 if i == axis else 1 for i in range(ndim))
        cells = tuple(-1 if i == axis and not about_origin else 0 for i in range(ndim))
        return replace(start, _signs=signs, _cells=cells)

    @classmethod
    def swap(cls, *, axes: tuple[int, int] = (0, 1), ndim: int = 2) -> "Transform":
        """Exchange two axes: the reflection in their diagonal."""
        start = cls.identity(ndim=ndim)
        pair = [_as_axis(axis, ndim) for axis in axes]
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ValueError(f"axes is {axes}. Name two different space axes.")
        other = dict(zip(pair, reversed(pair), strict=True))
        return replace(start, _axes=tuple(other.get(i, i) for i in range(ndim)))

    @classmethod
    def shift(cls, *periods: float | Fraction) -> "Transform":
        """Move a periodic field forward by a share of the domain, one for each space axis.

        Each share must come to a whole number of cells.
        """
        if not all(math.isfinite(period) for period in periods):
            raise ValueError(f"the shift is {periods}. It must be finite.")
        shares = (Fraction(float(p)).limit_denominator(_LARGEST_GRID) % 1 for p in periods)
        return replace(cls.identity(ndim=len(periods)), _periods=tuple(shares))

    @classmethod
    def roll(cls, *cells: int) -> "Transform":
        """Move a periodic field forward by a number of cells, one for each space axis."""
        counts = tuple(_as_integer(count, "a number of cells") for count in cells)
        return replace(cls.identity(ndim=len(cells)), _cells=counts)

    @property
    def ndim(self) -> int:
        """The number of space axes."""
        return len(self._axes)

    def acting_on(self, *kinds: str, **forcing: str | Sequence[str]) -> "Transform":
        """Return the same map, for channels that are not all scalars.

        Args:
            kinds: The channels' kinds, in order. A single kind stands for all channels. A
                "scalar", such as pressure, only moves. A "pseudoscalar", such as vorticity in two
                dimensions, also changes sign under a reflection. A "vector", such as velocity,
                takes one channel for each space axis, and its components turn. A "pseudovector",
                such as vorticity in three dimensions, both turns and changes sign.
            forcing: The kinds of a forcing's channels, by its name, as in `wind="vector"`. Without
                them, one with as many channels as the field has its kinds, and others are scalars.
        """
        named = {name: (own,) if isinstance(own, str) else (*own,) for name, own in forcing.items()}
        for listed in (kinds, *named.values()):
            if not listed or not all(kind in _KINDS for kind in listed):
                raise ValueError(f"kinds are {listed}. Each must be one of {_KINDS}.")
        return replace(self, _kinds=kinds, _forcing_kinds=tuple(sorted(named.items())))

    def inverse(self) -> "Transform":
        """The transform that undoes this one."""
        axes = tuple(self._axes.index(i) for i in range(self.ndim))
        back = replace(self, _axes=axes, _signs=tuple(self._signs[i] for i in axes))
        return replace(
            back,
            _periods=tuple(-period % 1 for period in back._turn(self._periods)),
            _cells=tuple(-count for count in back._turn(self._cells)),
        )

    def __matmul__(self, first: "Transform") -> "Transform":
        if not isinstance(first, Transform):
            return NotImplemented
        kinds = {(each._kinds, each._forcing_kinds) for each in (self, first) if each._kinds}
        if first.ndim != self.ndim or len(kinds) > 1:
            raise ValueError(
                f"cannot compose {self} with {first}. Their numbers of space axes and "
                "their kinds of channel must agree."
            )
        periods = zip(self._turn(first._periods), self._periods, strict=True)
        cells = zip(self._turn(first._cells), self._cells, strict=True)
        return Transform(
            tuple(first._axes[axis] for axis in self._axes),
            self._turn(first._signs),
            tuple((a + b) % 1 for a, b in periods),
            tuple(a + b for a, b in cells),
            self._kinds or first._kinds,
            self._forcing_kinds or first._forcing_kinds,
        )

    def __call__(self, field: Array) -> Array:
        """Transform `field`, `[..., channel, *space]`, into a new array of the same kind."""
        return like(transformed(self, as_tensor(field, "field")), field)

    def __repr__(self) -> str:
        names = "xyz"[: self.ndim] if self.ndim <= 3 else [f"x{i}" for i in range(self.ndim)]
        images = [
            f"{'-' if sign < 0 else ''}{names[axis]}"
            + (f" + {period}" if period else "")
            + (f" {'-' if count < 0 else '+'} {abs(count)}/N" if count else "")
            for axis, sign, period, count in zip(
                self._axes, self._signs, self._periods, self._cells, strict=True
            )
        ]
        kinds = ", ".join(self._kinds or ("scalar",))
        return f"Transform(({', '.join(names)}) -> ({', '.join(images)}) on {kinds})"

    def _turn(self, vector: tuple[Offset, ...]) -> tuple[Offset, ...]:
        return tuple(s * vector[axis] for axis, s in zip(self._axes, self._signs, strict=True))

    def _source_points(self, axis: int, size: int) -> Tensor:
        """For each point along `axis` of the result, the point that it comes from."""
        offset = self._periods[axis] * size + self._cells[axis]
        if offset.denominator != 1 and size > 1:
            raise ValueError(
                f"{self} shifts space axis {axis} by {self._periods[axis]} of its {size} cells. "
                f"The grid must be a multiple of {self._periods[axis].denominator} there."
            )
        return self._signs[axis] * (torch.arange(size, device="cpu") - int(offset) % size) % size

    def _source_channels(
        self, channels: int, among: Sequence[int] | None = None
    ) -> tuple[list[int], list[int]]:
        """For each channel of the result, the channel that it comes from and its sign.

        The field may hold only `among` the channels that the kinds describe.
        """
        swaps = sum(a > b for a, b in combinations(self._axes, 2))
        determinant = (-1) ** swaps * math.prod(self._signs)
        kinds = self._kinds or ("scalar",)
        taken = sum(self.ndim if kind.endswith("vector") else 1 for kind in kinds)
        if among is not None and len(kinds) > 1 and max(among) < taken:
            every, turns = self._source_channels(taken)
            if not {every[channel] for channel in among} <= {*among}:
                raise ValueError(f"{self} turns a vector that feedback={[*among]} splits.")
            return [among.index(every[c]) for c in among], [turns[c] for c in among]
        repeats = max(1, channels // taken) if len(kinds) == 1 else 1
        if taken * repeats != channels:
            raise ValueError(
                f"{self} takes {taken} channels, but the field has {channels} on axis "
                f"{-self.ndim - 1}. Name the kind of each with acting_on."
            )
        sources: list[int] = []
        signs: list[int] = []
        for kind in kinds * repeats:
            axes, turned = (self._axes, self._signs) if kind.endswith("vector") else ((0,), (1,))
            sources += [len(signs) + axis for axis in axes]
            signs += [sign * determinant if kind.startswith("pseudo") else sign for sign in turned]
        return sources, signs


def transformed(transform: Transform, field: Tensor, among: Sequence[int] | None = None) -> Tensor:
    """Apply `transform` to a tensor `[..., channel, *space]`, which may hold only some channels."""
    first = field.ndim - transform.ndim
    if first < 1 or 0 in field.shape[first - 1 :]:
        raise ValueError(
            f"{transform} got a field of shape {tuple(field.shape)}. It must be [..., channel, "
            f"*space] with {transform.ndim} space axes; add a channel axis with field[None]."
        )
    result = field.permute(*range(first), *(first + axis for axis in transform._axes))
    for axis, size in enumerate(result.shape[first:]):
        points = transform._source_points(axis, size)
        result = result.index_select(first + axis, points.to(field.device))
    sources, signs = transform._source_channels(field.shape[first - 1], among)
    result = result.index_select(first - 1, torch.tensor(sources, device=field.device))
    return result.mul_(field.new_tensor(signs).view(-1, *[1] * transform.ndim))


def moved_with(
    transform: Transform, frames: Tensor, among: Sequence[int] | None, name: str, values: Tensor
) -> Tensor:
    """A step of the forcing `name`, or a part of the state, as it goes with transformed `frames`.

    It moves if its last axes are the grid's. Numbers for each sample, such as controls, stay.
    """
    grid, kinds = frames.shape[3:], dict(transform._forcing_kinds).get(name)
    last = values.shape[1:][-len(grid) :]
    on_grid = len(last) == len(grid) and all(a in (1, b) for a, b in zip(last, grid, strict=True))
    if not on_grid or (math.prod(last) == 1 and kinds is None):
        if kinds is None and (on_grid or values.ndim <= 2 or name == "state"):
            return values
        raise ValueError(
            f"a step of forcing[{name!r}] has shape {tuple(values.shape[1:])}, so a transform "
            f"cannot move it. Its last axes must be the grid's, {tuple(grid)}, or have length 1; "
            "lay it out for the model in wrap's encode."
        )
    field = values[:, None] if values.ndim == 1 + len(grid) else values
    if (
        kinds is None
        and field.is_floating_point()
        and field.shape[-len(grid) - 1] == frames.shape[2]
    ):
        result = transformed(transform, field, among)
    else:
        result = transformed(replace(transform, _kinds=kinds or ()), field)
    return result if field is values else result[:, 0]


@public
def navier_stokes_symmetries(*, shifts: int = 1) -> list[Transform]:
    """List the symmetries of the vorticity that `generate_navier_stokes` makes.

    They map w(x, y) to itself, to w(¼ − x, −y), to −w(y, x − ½) and to −w(−y, ¾ − x). These are a
    half turn and the two diagonal reflections, each with the shift that brings the forcing back. A
    quarter turn is not among them, because it changes the forcing.

    Args:
        shifts: Any shift along (1, −1) is a symmetry too. The four are combined with this many
            evenly spaced ones. The grid's size must be a multiple of it, and of 4.

    Returns:
        4 · `shifts` transforms, with the identity first.

    Examples:
        >>> len(cpfast.navier_stokes_symmetries(shifts=2))
        8
    """
    shifts = as_size(shifts, "shifts", most=_MOST_SHIFTS)
    half_turn = Transform.shift(1 / 4, 0) @ Transform.rotation(2, about_origin=True)
    mirror = Transform.shift(1 / 2, 0) @ Transform.swap()
    other_mirror = Transform.shift(3 / 4, 0) @ Transform.rotation(2, about_origin=True)
    turns = [Transform.identity(), half_turn, mirror, other_mirror @ Transform.swap()]
    slides = [Transform.shift(Fraction(j, shifts), Fraction(-j, shifts)) for j in range(shifts)]
    return [(slide @ turn).acting_on("pseudoscalar") for slide in slides for turn in turns]


def _as_integer(value: int, name: str) -> int:
    return as_count(value, name, least=-(2**63))


def _as_axis(axis: int, ndim: int) -> int:
    if not -ndim <= _as_integer(axis, "axis") < ndim:
        raise ValueError(
            f"axis {axis} is not one of {ndim} space axes. They count from 0; "
            "pass ndim for a field with more."
        )
    return int(axis) % ndim
