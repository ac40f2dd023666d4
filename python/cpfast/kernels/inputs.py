"""The kernels' inputs, as csrc/core/args.h defines them: rows are samples, columns are cells."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

Operands = Sequence[Tensor | None]

MAX_RANKS = 8
MAX_COLUMN = 2**24 - 1
"""The most rows that a kernel sorts, or searches in a table."""
KEEP_BLOCK = 8
MAX_WEIGHT = 2**61
"""The largest count, or total weight, for which ranks are exact."""


class ScoreKind(IntEnum):
    VALUE = 0
    ABSOLUTE = 1
    ABOVE = 2
    BELOW = 3
    INTERVAL = 4


class Reduction(IntEnum):
    MAXIMUM = 0
    SUM_OF_SQUARES = 1


class Source(NamedTuple):
    """Scores that a kernel computes as it reads these matrices, all of one shape."""

    score: ScoreKind
    truth: Tensor
    pred: Tensor | None = None
    upper: Tensor | None = None
    scale: Tensor | None = None
    mask: Tensor | None = None

    @property
    def operands(self) -> list[Tensor | None]:
        return [self.truth, self.pred, self.upper, self.scale, self.mask]

    def columns(self, chosen: slice) -> "Source":
        truth, *others = (None if x is None else x[:, chosen] for x in self.operands)
        assert truth is not None
        return Source(self.score, truth, *others)


class Intervals(NamedTuple):
    """Bounds that a kernel computes as it reads. Without radii they are `pred` and `upper`."""

    pred: Tensor
    upper: Tensor | None = None
    scale: Tensor | None = None
    radius_below: Tensor | None = None
    radius_above: Tensor | None = None


class Rank(NamedTuple):
    """The rule base + ⌈(count + extra) · numerator / denominator⌉."""

    base: int
    extra: int = 0
    numerator: int = 0
    denominator: int = 1

    @classmethod
    def of_share(cls, share: Fraction, *, extra: int = 0) -> "Rank":
        """⌈(count + extra) · share⌉, for 0 < share ≤ 1 of any precision."""
        near = share.limit_denominator(MAX_WEIGHT)
        if near < share:
            # No fraction with a denominator in range lies between `share` and the next one above
            # it, so the two round up alike at every count in range. That is near's Farey neighbour.
            a, b = near.as_integer_ratio()
            d = MAX_WEIGHT - (MAX_WEIGHT + pow(a, -1, b)) % b
            near = Fraction((1 + a * d) // b, d)
        return cls(0, extra, near.numerator, near.denominator)

    def among(self, count: int) -> int:
        return self.base - (-(count + self.extra) * self.numerator // self.denominator)

    def among_each(self, counts: Tensor) -> Tensor:
        if self.denominator < 2**31:  # No product below overflows, and a GPU is not waited for.
            size = counts + self.extra
            rest = -(size % self.denominator * -self.numerator // self.denominator)
            return self.base + size // self.denominator * self.numerator + rest
        distinct, places = counts.unique(return_inverse=True)
        return counts.new_tensor([self.among(count) for count in distinct.tolist()])[places]


def compute_dtype(operands: Iterable[Tensor | None]) -> torch.dtype:
    wide = any(operand is not None and operand.dtype == torch.float64 for operand in operands)
    return torch.float64 if wide else torch.float32
