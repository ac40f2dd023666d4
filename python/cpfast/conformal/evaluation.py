"""How a band did on test samples."""

import math

import torch
from torch import Tensor

from ..kernels.arrays import Array, as_count, like
from .guarantees import Guarantee
from .tally import Tally


class Evaluation:
    """Coverage and width, from `Band.evaluate`. Missing truths count in none of the figures.

    Attributes:
        coverage: How often the event that the band guarantees held.
        standard_error: Of `coverage`, from its spread over the test samples. It leaves out the
            calibration set's own luck, and is NaN for a single sample.
        mean_width: The mean of upper − lower, or for "l2" the ball's diameter. An empty interval
            has width 0, and failed forecasts have none.
        failed: How many observed truths had a failed forecast. Each counts as a miss.
        samples: The test samples with any observation.
    """

    def __init__(self, guarantee: Guarantee, tally: Tally, original: object) -> None:
        self._guarantee, self._tally = guarantee, tally
        self._original = original.new_empty(0) if isinstance(original, Tensor) else None
        held, seen = tally.samples.cpu()
        self.samples = int(seen.count_nonzero())
        if self.samples == 0:
            raise ValueError(
                "evaluate: there is no observation: every truth is NaN or masked, or lies where "
                "the band has no radius."
            )
        self.coverage = float(held.sum() / seen.sum())
        # Samples are the independent units, and may differ in how much of them is observed.
        spread = (held - self.coverage * seen).square().sum() * self.samples / (self.samples - 1)
        self.standard_error = float(spread.sqrt() / seen.sum()) if self.samples > 1 else math.nan
        observed, self.failed = tally.cells[1:].sum(1).tolist()
        self.mean_width = float(tally.widths.sum() / (observed - self.failed))

    @property
    def coverage_by_cell(self) -> Array:
        """Each cell's covered share of the samples under any guarantee; for "l2", each ball's."""
        covered, observed, _ = self._tally.cells
        return like(self._by_cell(covered.double() / observed), self._original)

    @property
    def width_by_cell(self) -> Array:
        _, observed, failed = self._tally.cells
        return like(self._by_cell(self._tally.widths / (observed - failed)), self._original)

    def coverage_along(self, axis: int) -> Array:
        """Coverage at each position on an axis of the input, such as 1 for lead.

        It is of the guaranteed event, unless the axis lies within the groups, where it is the
        share of cells covered.
        """
        axis, groups = self._check_axis(axis), self._tally.groups
        if groups is None or axis in self._guarantee.over:
            held, seen = self._by_cell(self._tally.cells[:2])
        else:
            held, seen = groups.view(2, *self._guarantee.radius_shape)
        return like(_sum_along(held, axis) / _sum_along(seen, axis), self._original)

    def width_along(self, axis: int) -> Array:
        """Mean width at each position on an axis of the input."""
        axis = self._check_axis(axis)
        _, observed, failed = self._tally.cells
        widths, counts = self._by_cell(self._tally.widths), self._by_cell(observed - failed)
        return like(_sum_along(widths, axis) / _sum_along(counts, axis), self._original)

    def __repr__(self) -> str:
        failures = f", {self.failed} failed forecasts" if self.failed else ""
        return (
            f"Evaluation({self._guarantee.name} coverage {self.coverage:.2%} "
            f"± {self.standard_error:.2%} on {self.samples} samples, "
            f"mean width {self.mean_width:.4g}{failures})"
        )

    def _by_cell(self, columns: Tensor) -> Tensor:
        if self._guarantee.name == "l2":
            return columns.reshape((*columns.shape[:-1], *self._guarantee.radius_shape))
        return self._guarantee.unflatten(columns)

    def _check_axis(self, axis: int) -> int:
        last = len(self._guarantee.field)
        number = as_count(axis, "axis", "Evaluation", least=-last)
        if number == 0 or number > last:
            raise ValueError(f"Evaluation: axis is {axis}. It must be a field axis, 1 to {last}.")
        number %= last + 1
        if self._guarantee.name == "l2" and number in self._guarantee.over:
            raise ValueError(
                f"Evaluation: axis {axis} lies within the 'l2' ball, which has no figures along "
                "it. Calibrate with over= to leave that axis out."
            )
        return number


def _sum_along(field: Tensor, axis: int) -> Tensor:
    return field.movedim(axis - 1, 0).reshape(field.shape[axis - 1], -1).sum(1, dtype=torch.float64)
