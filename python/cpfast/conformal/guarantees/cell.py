"""Each cell by itself."""

import math
from fractions import Fraction

from torch import Tensor

from cpfast import kernels
from cpfast.conformal.guarantees.base import Guarantee
from cpfast.conformal.tally import Counts, Tally
from cpfast.kernels import Source


class Cell(Guarantee):
    name = "cell"
    takes = frozenset({"tails", "Quantiles"})
    covers_cells = True

    def reduce(self, source: Source) -> tuple[Tensor, None]:
        return kernels.scores(source), None

    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        return covered == observed

    def describe(self, group: str, level: str) -> str:
        return f"each cell is covered with probability {level}"

    def entry_bytes(self, itemsize: int) -> float:
        return 0

    def batch_rows(self, alpha: Fraction, max_samples: int) -> int:
        return self.depth(alpha, max_samples)

    @property
    def counted_together(self) -> int:
        return math.prod(self.field)  # The counts by cell are already those of the events.

    def tally_counts(self, counts: Counts) -> Tally:
        return Tally(counts.cells, counts.widths, None, counts.by_group[..., 0])
