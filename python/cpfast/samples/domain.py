"""Where a quantity can lie: between limits, as rain does, or on a circle, as a direction does.

Both work by moving each truth, so that the kernels' plain error is the right score.
"""

import math
import re
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cpfast.labels.labels import Labels
from cpfast.samples.batch import Batch

Limits: TypeAlias = tuple[float | None, float | None]

_DIRECTION = re.compile(r".*_(from|to)_direction(_.*)?|direction_of_.*|.*azimuth_angle")


@dataclass(frozen=True)
class Domain:
    low: float | None = None
    high: float | None = None
    period: float | None = None

    @classmethod
    def check(cls, limits: Any, period: Any) -> "Domain | None":
        if period is not None:
            if limits is not None:
                raise ValueError("a quantity with a period has no limits. Leave one of them out.")
            if not (_is_number(period) and 0 < period < math.inf):
                raise ValueError(f"period is {period!r}. It must be a number above 0, such as 360.")
            return cls(period=float(period))
        pair = [*limits] if np.iterable(limits) else [None, None] * (limits is None)
        if len(pair) != 2 or not all(x is None or _is_number(x) for x in pair):
            raise ValueError(
                f"limits is {limits!r}. It must be (low, high), each a number or None, as in "
                "(0, None)."
            )
        low, high = (
            end if x is None else float(x)
            for x, end in zip(pair, (-math.inf, math.inf), strict=True)
        )
        if not low < high:
            raise ValueError(f"limits is {limits!r}. The first must be below the second.")
        ends = [end if math.isfinite(end) else None for end in (low, high)]
        return None if ends == [None, None] else cls(ends[0], ends[1])

    @classmethod
    def stated_by(cls, labels: Labels | None) -> "Domain | None":
        """The circle of a variable whose `standard_name` is that of a direction."""
        stated = {} if labels is None else labels.stated
        names, units = (
            np.ravel(stated[k].values if k in stated else "") for k in ("standard_name", "units")
        )
        if not all(_DIRECTION.fullmatch(name) for name in names):
            return None
        return cls(period=math.tau if all(x.lower().startswith("rad") for x in units) else 360.0)

    @property
    def limits(self) -> Limits | None:
        return None if self.period else (self.low, self.high)

    def in_words(self) -> str:
        if self.period:
            return f"period {self.period:g}"
        ends = (("at least", self.low), ("at most", self.high))
        return "values of " + " and ".join(f"{words} {x:g}" for words, x in ends if x is not None)

    def check_truth(self, batch: Batch) -> None:
        if self.period or batch.truth is None:
            return
        pieces = map(batch.rows, batch.pieces(times=4))
        for piece in map(batch.mesh, range(batch.shape[0])) if batch.meshes else pieces:
            truth = piece.truth if piece.mask is None else piece.truth.where(piece.mask, math.nan)
            beyond = (truth - self.clamped(truth)).abs_().nan_to_num_(0.0).flatten()
            if beyond.amax() > 0:
                raise ValueError(
                    f"truth has the value {float(truth.flatten()[beyond.argmax()]):g}, outside the "
                    f"limits {self.limits}. Correct the limits, or clip or mask such truths."
                )

    def moved(self, batch: Batch) -> Batch:
        """On a circle, a truth takes its value nearest the centre. At a limit, it stands for all
        the values beyond, since a bound beyond a limit is moved onto it."""
        if batch.meshes:
            return batch.with_meshes([self.moved(batch.mesh(i)) for i in range(batch.shape[0])])
        if self.period:
            pred, upper = batch.pred.to(batch.dtype), batch.upper
            if upper is not None:  # Quantiles span the arc from the lower one upwards.
                upper = pred + (upper - pred).remainder(self.period)
            batch = replace(batch, pred=pred, upper=upper)
        if batch.truth is None:
            return batch
        truth = batch.truth.new_empty(batch.shape, dtype=batch.dtype)
        for rows in batch.pieces():
            truth[rows] = self._moved_truth(batch.rows(rows))
        return replace(batch, truth=truth)

    def _moved_truth(self, batch: Batch) -> Tensor:
        truth, pred = batch.truth, batch.pred
        top = pred if batch.upper is None else batch.upper
        if self.period:
            return self.nearest(truth.to(batch.dtype), pred if top is pred else (pred + top) / 2)
        if self.low is not None:
            truth = top.where((truth <= self.low) & (top < truth), truth)
        if self.high is not None:
            truth = pred.where((batch.truth >= self.high) & (pred > truth), truth)
        return truth

    def nearest(self, values: Tensor, centre: Tensor) -> Tensor:
        """The same points of the circle, within half a period of the centre."""
        assert self.period is not None
        turns = ((values - centre) / self.period).round_().nan_to_num_(0.0, 0.0, 0.0)
        return values - turns * self.period

    def in_one_turn(self, members: Tensor) -> Tensor:
        """Members [*shape, m] around their circular mean, where their plain mean has a meaning."""
        if not self.period:
            return members
        members = members.to(torch.promote_types(members.dtype, torch.float32))
        angles = members * (math.tau / self.period)
        mean = angles.sin().nansum(-1, keepdim=True).atan2(angles.cos().nansum(-1, keepdim=True))
        moved = self.nearest(members, mean * (self.period / math.tau))
        return moved.where(members.isfinite(), members)  # A failed one must not turn absent.

    def clamped(self, values: Tensor) -> Tensor:
        return values if self.period else values.clamp(self.low, self.high)

    def within(self, batch: Batch, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds within the limits, or within the turn of the circle that moved truths lie in."""
        if not self.period:
            return self.clamped(lower), self.clamped(upper)
        centre = batch.pred if batch.upper is None else (batch.pred + batch.upper) / 2
        centre, half = centre.nan_to_num(0.0, 0.0, 0.0), self.period / 2 * (1 + 1e-6)
        whole = batch.pred.isfinite() | lower.isnan()
        return lower.maximum(centre - half).where(whole, lower), upper.minimum(centre + half).where(
            whole, upper
        )

    def shown(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Arcs from 0 to the period, rounded outward. The whole circle is from 0 to the period."""
        if not self.period:
            return lower, upper
        slack = 2 * torch.finfo(lower.dtype).eps * (self.period + lower.abs().maximum(upper.abs()))
        # An empty interval would pass for an arc through zero, so it becomes a point.
        lower, upper = lower - slack, upper.maximum(lower) + slack
        whole = (upper - lower >= self.period) | slack.isinf()
        lower, upper = (side.remainder(self.period) for side in (lower, upper))
        return lower.masked_fill_(whole, 0.0), upper.masked_fill_(whole, self.period)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
