"""Isotonic recalibration of Gaussian intervals (Kuleshov, Fenner and Ermon 2018)."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_share
from cpfast.arrays.convert import Data, Result
from cpfast.errors import public
from cpfast.metrics.curve import LEVELS, Floats, half_widths
from cpfast.metrics.sums import gather_gaussian
from cpfast.storage.files import PathLike, create_stored, open_stored

FORMAT_VERSION = 2
_LEEWAY = 0.1  # The share of α by which a coverage may lie beyond the fitted ones.


@public
@dataclass(frozen=True, eq=False, repr=False)
class Recalibration:
    """A monotone map from the coverage that you want to the Gaussian level that gave it.

    Take one from `gaussian_metrics(...).recalibration`, and apply it to other samples than those.
    It corrects coverage on average over the cells that it saw, with no finite-sample guarantee.

    Attributes:
        coverages: Ascending shares of the truths.
        levels: The level of the Gaussian's central interval that held each share.

    Examples:
        >>> truth = np.random.default_rng(0).normal(0, 1.3, (100, 1000))  # A std of 1 is too small.
        >>> recalibration = cpfast.gaussian_metrics(np.zeros_like(truth), 1.0, truth).recalibration
        >>> round(recalibration.half_width(0.2), 1)  # 1.3 times the Gaussian's 1.28
        1.7
    """

    coverages: Floats
    levels: Floats

    def __post_init__(self) -> None:
        for knots in (self.coverages, self.levels):
            well_formed = knots.ndim == 1 and knots.size and knots.shape == self.levels.shape
            if not (well_formed and np.all(np.diff(knots, prepend=0, append=1) >= 0)):
                raise ValueError(
                    "coverages and levels must be equally long, ascending and "
                    "within [0, 1]. Take a map from gaussian_metrics(...).recalibration."
                )

    def __repr__(self) -> str:
        if not self._reaches(0.05):
            return f"Recalibration(fitted only for coverages up to {self._most:.1%})"
        return f"Recalibration(95% of the truths lay within {self.half_width(0.05):.3g} std)"

    def half_width(self, alpha: float = 0.05) -> float:
        """Give half the width of the recalibrated central interval.

        Args:
            alpha: The share of the truths that the interval should miss.

        Returns:
            The number of stds that takes the place of the Gaussian's Φ⁻¹(1 − α/2).

        Raises:
            ValueError: The widest interval that the map was fitted on, ±2.57 stds, held too few
                truths for this α.
        """
        share = as_share(alpha, "alpha")
        if not self._reaches(float(share)):
            raise ValueError(
                f"alpha is {alpha}, but the map's widest interval held only {self._most:.1%} of "
                "the truths, so it knows no width for that level. Raise alpha, fit the map on a "
                "larger std, or pass the std to cpfast.calibrate as scale=."
            )
        return float(recalibrated_half_widths(self, np.array([float(1 - share)]))[0])

    def interval(self, mean: Data, std: Data, alpha: float = 0.05) -> tuple[Result, Result]:
        """Give the recalibrated central intervals of new forecasts.

        Args:
            mean: The forecasts, [n, *field].
            std: Their standard deviations. They broadcast to `mean`.
            alpha: The share of the truths that the intervals should miss.

        Returns:
            The lower and the upper bounds, as arrays like `mean`.

        Raises:
            ValueError: α is beyond the fitted range, as for `half_width`.
        """
        samples, stds = gather_gaussian(mean, std), self.half_width(alpha)

        def bound(sign: int, centre: Tensor, std: Tensor) -> Tensor:
            spread = std.to(torch.promote_types(std.dtype, torch.float32))
            return centre + torch.where(spread == 0, spread, spread * (sign * stds))

        batch = samples.whole()
        lower, upper = (
            [*map(side, batch.pred, batch.scale)] if batch.meshes else side(batch.pred, batch.scale)
            for side in (partial(bound, -1), partial(bound, 1))
        )
        return samples.form.restore(lower), samples.form.restore(upper)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the map to one HDF5 file.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that exists.
        """
        with create_stored(path, "recalibration", FORMAT_VERSION, overwrite=overwrite) as file:
            file["coverages"], file["levels"] = self.coverages, self.levels

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved map.

        Args:
            path: A file from `save`.

        Returns:
            The map.

        Raises:
            ValueError: The file is damaged, of another kind, or from a newer cpfast.
        """
        with open_stored(path, "recalibration", FORMAT_VERSION) as file:
            knots = [
                file[name][...].astype(float, casting="safe") for name in ("coverages", "levels")
            ]
            try:
                return cls(*knots)
            except ValueError as error:
                raise OSError("its coverages and levels are no ascending map") from error

    @property
    def _most(self) -> float:
        """The largest coverage of a finite interval. That of level 1 is infinite."""
        return float(self.coverages[self.levels < 1].max(initial=0.0))

    def _reaches(self, alpha: float) -> bool:
        return 1 - self._most <= alpha * (1 + _LEEWAY)


def check_recalibration(given: object) -> None:
    if not isinstance(given, Recalibration | None):
        raise TypeError(
            f"recalibration is a {type(given).__name__}. It must be a Recalibration: "
            "pass gaussian_metrics(...).recalibration, from other samples."
        )


def fit_recalibration(observed: Floats) -> Recalibration:
    """Fit the map that straightens the calibration curve `observed`.

    The curve never falls, so isotonic regression only averages the levels of equal coverage.
    """
    coverages, knot = np.unique(observed, return_inverse=True)
    return Recalibration(coverages, np.bincount(knot, LEVELS) / np.bincount(knot))


def recalibrated_half_widths(recalibration: Recalibration, coverages: Floats) -> Floats:
    """Half the width, in stds, of the intervals that should hold `coverages`."""
    return half_widths(np.interp(coverages, recalibration.coverages, recalibration.levels))
