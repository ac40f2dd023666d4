"""A band's evaluation from batches."""

from typing import Any, Self

import torch
from torch import Tensor

from cpfast.arrays.convert import Data
from cpfast.arrays.strata import StrataOption
from cpfast.conformal.band import Band
from cpfast.conformal.evaluation import Evaluation
from cpfast.conformal.predictions import Prediction
from cpfast.conformal.streaming.accumulator import (
    Accumulator,
    fingerprint,
    labels_fingerprint,
    scale_fingerprint,
)
from cpfast.conformal.tally import Tally
from cpfast.forks import locked


class Evaluator(Accumulator):
    """Takes test batches and gives what `band.evaluate` would give on them all.

    Counts are exact, and sums of widths agree to rounding.

    Args:
        band: The band to evaluate.

    Examples:
        >>> band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)))  # a radius of 1
        >>> evaluator = cpfast.Evaluator(band)
        >>> for error in (0.5, 3.0):
        ...     _ = evaluator.update(np.zeros((5, 2)), np.full((5, 2), error))
        >>> evaluator.result().coverage
        0.5
    """

    def __init__(self, band: Band) -> None:
        if not isinstance(band, Band):
            raise TypeError(f"Evaluator: band is a {type(band).__name__}. It must be one Band.")
        self._band = band
        self._sums: dict[str, Tensor] = {}
        self._by_sample: dict[str, list[Tensor]] = {}
        self._gives_tensors = self._gives_names = False

    def update(
        self,
        pred: Prediction,
        truth: Data,
        *,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
    ) -> Self:
        """Add a batch [n, *field], with the arguments of `Band.evaluate`, and return self.

        A batch that is refused changes nothing.
        """
        where, band = "Evaluator.update", self._band
        fields = band._intake.check(
            where, pred, scale, truth=truth, mask=mask, weights=weights, strata=strata,
            history=history,
        )  # fmt: skip
        tally = band._thresholds.tally(fields).tensors()
        gives_tensors = torch.is_tensor(band._intake.example_of(pred))
        tally["gives_tensors"] = torch.tensor([gives_tensors], device="cpu")
        tally["gives_names"] = torch.tensor([fields.form.labels is not None], device="cpu")
        self._add({}, tally, fields.shape[0], where)
        return self

    @locked
    def result(self) -> Evaluation:
        """Return the evaluation of the samples so far. More may follow."""
        if not self._samples:
            raise ValueError("Evaluator.result: there are no samples yet. Call update first.")
        tally = Tally.of(self._tensors())
        return Evaluation(
            self._band._guarantee,
            tally,
            tally.cells if self._gives_tensors else None,
            named=self._gives_names,
        )

    def __repr__(self) -> str:
        return f"Evaluator({self._samples} samples for {self._band!r})"

    def _settings(self) -> dict[str, Any]:
        band, guarantee = self._band, self._band._guarantee
        return {
            "band": repr(band),
            "radius": fingerprint(*band._radii, guarantee.mask, guarantee.weights),
            "the labelling": labels_fingerprint(guarantee.labels),
            "fitted scale": scale_fingerprint(band.fitted_scale),
        }

    def _tensors(self) -> dict[str, Tensor]:
        if not self._samples:
            return {}
        return self._sums | {
            **{name: torch.cat(parts, dim=1) for name, parts in self._by_sample.items()},
            "gives_tensors": torch.tensor([self._gives_tensors], device="cpu"),
            "gives_names": torch.tensor([self._gives_names], device="cpu"),
        }

    @locked
    def _add(
        self, settings: dict[str, Any], tensors: dict[str, Tensor], samples: int, where: str
    ) -> None:
        device = self._home() or tensors["cells"].device
        names = [name for name in tensors if name.startswith(("cells", "widths", "groups"))]
        # New tensors, since earlier results and other evaluators may share the old ones.
        sums = {name: tensors[name].to(device) + self._sums.get(name, 0) for name in sorted(names)}
        self._sums |= {
            name: x.long() if name.startswith("cells") else x for name, x in sums.items()
        }
        for name in (name for name in tensors if name.startswith("samples")):
            self._by_sample.setdefault(name, []).append(tensors[name].to(device))
        if not self._samples:
            self._gives_tensors = bool(tensors["gives_tensors"])
            self._gives_names = bool(tensors["gives_names"])
        self._samples += samples

    def _blank(self) -> Self:
        return type(self)(self._band)

    def _home(self) -> torch.device | None:
        return self._sums["cells"].device if self._samples else None
