"""The rules that every score keeps: for missing truths, failed forecasts, scales and rounding."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from cpfast.kernels import ScoreKind
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch


class WrongScoreError(ValueError):
    """Sound radii or scores have met another score than the one that made them."""


class Scorer(ABC):
    """Forms scores in PyTorch, a few samples at a time, for the kernels to select from."""

    name: str
    """What files and merges know it by."""
    option: Any
    """What the user passed as `score`."""
    has_bounds = True
    takes: ClassVar[frozenset[str]] = frozenset()
    """Those of tails, signed and Quantiles that it has a meaning for."""
    cellwise: ClassVar[bool] = False
    """Whether it is known to read no other cell, so that a field may be cut into tiles."""
    why_infinite: ClassVar[str]

    @abstractmethod
    def _score(self, pred: Tensor, upper: Tensor | None, truth: Tensor, kind: ScoreKind) -> Tensor:
        """New unscaled scores. Those of missing truths and failed forecasts do not matter."""

    @abstractmethod
    def _bounds(
        self, pred: Tensor, upper: Tensor, below: Tensor, above: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Bounds that hold every truth whose unscaled scores are within `below` and `above`."""

    def _usable(self, pred: Tensor) -> Tensor:
        """False where a forecast has failed."""
        return pred.isfinite()

    def _check_bounds(self, batch: Batch, rows: slice, scores: Tensor) -> None:  # noqa: B027
        """Refuse bounds that leave out a truth at its own score. Built-in ones never do."""

    def check_takes(self, option: str) -> None:
        if option not in self.takes:
            raise ValueError(
                f"{option} has no meaning for a score of {self.name}, which gives one "
                "number for one prediction. Leave it out; a signed score bounds one side."
            )

    def probe(self, field: tuple[int, ...], like: Tensor) -> Tensor | None:
        """Values that tell this score from others of its name, if the name is not enough."""
        return None

    def check_probe(self, field: tuple[int, ...], like: Tensor, known: Tensor | None) -> None:
        """Refuse to be used with what a score made whose `probe` gave `known`."""
        found = self.probe(field, like)
        if found is None:
            return
        if known is None or known.shape != found.shape:
            raise OSError("the values that identify its score are missing")
        # Devices and versions of torch differ in the last bits of their functions.
        known, tolerance = known.to("cpu", torch.float64), torch.finfo(like.dtype).eps ** (2 / 3)
        typical = float(known[known.isfinite()].abs().median().nan_to_num(0.0))
        if not found.allclose(known, tolerance, tolerance * typical, equal_nan=True):
            raise WrongScoreError(
                f"the score, of {self.name}, gives other values than the one that was "
                "calibrated with. It must have the same formula and parameters."
            )

    def errors(self, pred: Tensor, truth: Tensor) -> Tensor:
        """The sizes that a scale is fitted to; not finite where there is none."""
        dtype = compute_dtype([pred, truth])
        return self._values(pred.to(dtype), None, truth.to(dtype), ScoreKind.ABSOLUTE).abs_()

    def scored(self, batch: Batch, kind: ScoreKind) -> tuple[Batch, ScoreKind]:
        """A batch whose scores of the returned kind are this score's, scaled and masked."""
        truth, pred, upper = batch.truth, batch.pred, batch.upper
        dtype = compute_dtype([truth, pred, upper, batch.scale])
        if upper is not None and kind != ScoreKind.INTERVAL:
            pred, upper = upper if kind == ScoreKind.ABOVE else pred, None
        values = truth.new_empty(batch.shape, dtype=dtype)
        for rows in batch.pieces():
            other = None if upper is None else upper[rows].to(dtype)
            values[rows] = self._values(pred[rows].to(dtype), other, truth[rows].to(dtype), kind)
            self._check_bounds(batch, rows, values[rows])
        if batch.scale is None:
            return Batch(batch.shape, batch.device, values, mask=batch.mask), ScoreKind.VALUE
        # As errors above a prediction of 0, they are divided by the scale under the kernels' rules.
        zero = values.new_zeros(batch.field).expand(batch.shape)
        scaled = Batch(batch.shape, batch.device, values, zero, scale=batch.scale, mask=batch.mask)
        return scaled, ScoreKind.ABOVE

    def bounds(self, batch: Batch, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        """The bounds [n, *field] for radii of the field's shape, by the kernels' rules."""
        dtype = compute_dtype([batch.pred, batch.upper, batch.scale, below])
        sides = [batch.pred.new_empty(batch.shape, dtype=dtype) for _ in range(2)]
        radii = below.to(dtype), above.to(dtype)
        for rows in batch.pieces():
            pred = batch.pred[rows].to(dtype)
            preds = pred, pred if batch.upper is None else batch.upper[rows].to(dtype)
            scale = None if batch.scale is None else batch.scale[rows].to(dtype)
            down = _reach(radii[0], scale)
            reaches = down, down if below is above else _reach(radii[1], scale)
            for i, bound in enumerate(self._bounds(*preds, *reaches)):
                bound = bound.where(self._usable(preds[i]) & ~reaches[i].isnan(), torch.nan)
                sides[i][rows] = bound.where(radii[i] != torch.inf, torch.inf if i else -torch.inf)
        return sides[0], sides[1]

    def _values(self, pred: Tensor, upper: Tensor | None, truth: Tensor, kind: ScoreKind) -> Tensor:
        scores = self._score(pred, upper, truth, kind)
        usable = self._usable(pred) if upper is None else self._usable(pred) & self._usable(upper)
        # A NaN here would pass for a missing truth, and dropping a sample narrows the band.
        scores = scores.where(usable, torch.inf).nan_to_num_(torch.inf, torch.inf, -torch.inf)
        return scores.masked_fill_(truth.isnan(), torch.nan)


def _reach(radius: Tensor, scale: Tensor | None) -> Tensor:
    """The radius for unscaled scores, rounded up. It is NaN where the scale has failed."""
    limits = torch.finfo(radius.dtype)
    if scale is not None:
        stepped = radius.nextafter(torch.full_like(radius, torch.inf))
        radius = (stepped * scale).where(scale.isfinite(), torch.nan)
    radius = radius.clamp(min=limits.min)
    return radius + radius.abs() * (2 * limits.eps)
