"""A field as frames. A frame is one sample at one lead: [channel, *space]."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from cpfast.fits.space import Space

_NEAR_LEADS, _FIXED_LEADS, _STD_LEADS = 2, 4, (-2, 0, 2)


@dataclass(frozen=True)
class Layout:
    """Axis 1 is the lead unless it is space. All other axes outside space make up the channels."""

    space: Space
    has_std: bool
    history: int
    """How many frames of history there are."""
    features: int = 0
    """How many features the user gave for each cell."""

    @property
    def leads(self) -> int:
        return self.space.field[0] if self.space.has_leads else 1

    @cached_property
    def size(self) -> tuple[int, ...]:
        """Of a frame's space. Cells that are no grid lie along one axis."""
        sizes = tuple(self.space.field[axis - 1] for axis in self.space.axes)
        return sizes if self.space.grid else (math.prod(sizes),)

    @property
    def channels(self) -> int:
        return math.prod(self.space.field) // (self.leads * math.prod(self.size))

    @property
    def entries(self) -> int:
        """Of one frame."""
        return self.channels * math.prod(self.size)

    @property
    def is_grid(self) -> bool:
        return bool(self.space.grid)

    @cached_property
    def periodic(self) -> tuple[bool, ...]:
        return tuple(axis in self.space.periodic for axis in self.space.grid) or (False,)

    @cached_property
    def frame_space(self) -> Space:
        axes = tuple(range(2, 2 + len(self.size)))
        wrapped = tuple(axis for axis, wraps in zip(axes, self.periodic, strict=True) if wraps)
        return Space((self.channels, *self.size), axes, wrapped, not self.is_grid)

    @property
    def near_leads(self) -> list[int]:
        """The distances to the leads that a frame sees, its own first."""
        reach = min(_NEAR_LEADS, self.leads - 1)
        return sorted(range(-reach, reach + 1), key=abs)

    @property
    def fixed_leads(self) -> list[int]:
        """Those that every frame sees, spread from the first to the last."""
        count = min(_FIXED_LEADS, self.leads)
        return [i * (self.leads - 1) // (count - 1) for i in range(count)] if count > 1 else []

    @property
    def std_leads(self) -> list[int]:
        return [] if not self.has_std else [*_STD_LEADS] if self.leads > 1 else [0]

    def by_lead(self, values: Tensor) -> Tensor:
        """A view of [n, *field] as [n, lead, *channel axes, *space axes]."""
        axes = self.space.axes
        moved = values.movedim(axes, tuple(range(-len(axes), 0))) if axes else values
        return moved if self.space.field and 1 not in axes else moved[:, None]

    def as_field(self, frames: Tensor) -> Tensor:
        """[n, *field] from all of its frames in order, [n × lead, channel, *space]."""
        field, axes = self.space.field, self.space.axes
        order = sorted(range(1, len(field) + 1), key=lambda axis: axis in axes)
        values = frames.reshape(-1, *(field[axis - 1] for axis in order))
        return values.permute(0, *(1 + order.index(axis) for axis in sorted(order)))

    def take(self, values: Tensor, rows: Tensor, leads: Tensor) -> Tensor:
        """For `rows` [batch] and `leads` [batch, k], the frames [batch, k, channel, *space].

        `values` is [n, *field], or has one value for each slice.
        """
        taken = self.by_lead(values)[rows[:, None], leads]
        whole = math.prod(taken.shape[2:]) == self.entries
        return taken.reshape(*leads.shape, -1, *(self.size if whole else [1] * len(self.size)))
