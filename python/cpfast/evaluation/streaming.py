"""Gaussian metrics from batches."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cpfast.conformal.accumulator import Accumulator, check_alike, fingerprint
from cpfast.evaluation.curve import LEVELS, half_widths, miscalibration_area
from cpfast.evaluation.metrics import (
    SCORE_LEVELS,
    GaussianMetrics,
    _describe_invalid,
    _interval_score_table,
)
from cpfast.evaluation.recalibration import (
    Recalibration,
    fit_recalibration,
    recalibrated_half_widths,
)
from cpfast.evaluation.sums import GaussianForecast, GaussianSums, edges_at, sum_forecast
from cpfast.kernels.arrays import Array, as_count


class GaussianEvaluator(Accumulator):
    """Takes batches and gives what `gaussian_metrics` would give on them all.

    Counts are exact, and sums agree to rounding. `recalibrated` and `recalibrated_area` judge a
    map that is known only at the end, so they are NaN, unless this is a second pass that was given
    the first one's `recalibration`. `along` is a field axis, from 1.
    """

    def __init__(
        self, *, along: int | None = None, recalibration: Recalibration | None = None
    ) -> None:
        where = "GaussianEvaluator"
        if recalibration is not None and not isinstance(recalibration, Recalibration):
            raise TypeError(
                f"{where}: recalibration is a {type(recalibration).__name__}. It must be a "
                "Recalibration."
            )
        self._along = None if along is None else as_count(along, "along", where)
        self._given = recalibration
        edges = edges_at(half_widths(LEVELS), half_widths(SCORE_LEVELS))
        self._passes = [(edges, _interval_score_table(edges))]
        if recalibration is not None:
            edges = edges_at(recalibrated_half_widths(recalibration, LEVELS))
            self._passes.append((edges, np.zeros((len(edges) + 1, 2))))
        self._field: dict[str, Any] = {}
        self._sums: dict[str, Tensor] = {}

    def update(self, mean: Array, std: Array, truth: Array, *, mask: Array | None = None) -> Self:
        """Add a batch [n, *field]. One that is refused changes nothing."""
        where = "GaussianEvaluator.update"
        forecast = GaussianForecast.check(where, mean, std, truth, mask)
        samples, *field = forecast.truth.shape
        check_alike(where, self._field, {"field": field}, "this batch")
        if self._along is not None and self._along > len(field):
            raise ValueError(f"{where}: along is {self._along}, but the field is {tuple(field)}.")
        parts = [forecast] if self._along is None else forecast.unbind(self._along)
        tensors = {}
        for i, bins in enumerate(self._passes):
            sums = [sum_forecast(part, *bins) for part in parts]
            if any(each.invalid for each in sums):
                raise ValueError(f"{where}: {_describe_invalid(forecast)}")
            tensors[f"totals.{i}"] = torch.from_numpy(np.stack([each.totals for each in sums]))
            tensors[f"counts.{i}"] = torch.from_numpy(np.stack([each.counts for each in sums]))
        self._add({"field": field}, tensors, samples, where)
        return self

    def result(self) -> GaussianMetrics | list[GaussianMetrics | None]:
        """Return the metrics of the samples so far, or with `along` a list. More may follow."""
        if not (self._samples and self._sums["counts.0"].any()):
            raise ValueError("GaussianEvaluator.result: no observed truth has gone in yet.")
        results = [self._measure(i) for i in range(len(self._sums["counts.0"]))]
        return results[0] if self._along is None and results[0] else results

    def __repr__(self) -> str:
        return f"GaussianEvaluator({self._samples} samples)"

    def _measure(self, part: int) -> GaussianMetrics | None:
        row = {name: each[part].numpy() for name, each in self._sums.items()}
        sums, *others = (
            GaussianSums(edges, row[f"totals.{i}"], row[f"counts.{i}"], 0)
            for i, (edges, _) in enumerate(self._passes)
        )
        if not sums.count:
            return None
        observed = sums.share_within(half_widths(LEVELS))
        fitted = fit_recalibration(observed)
        recalibrated, held_out = np.full_like(observed, np.nan), None
        if self._given is not None:
            widths = recalibrated_half_widths(self._given, LEVELS)
            held_out = others[0].share_within(widths)
            if np.array_equal(widths, recalibrated_half_widths(fitted, LEVELS)):
                recalibrated = held_out
        mae, square, variance, nll, crps, interval_score = (sums.totals / sums.count).tolist()
        return GaussianMetrics(
            sums.count, mae, math.sqrt(square), math.sqrt(variance), nll, crps, interval_score,
            miscalibration_area=miscalibration_area(observed),
            recalibrated_area=miscalibration_area(recalibrated),
            held_out_area=None if held_out is None else miscalibration_area(held_out),
            expected=LEVELS, observed=observed, recalibrated=recalibrated, held_out=held_out,
            recalibration=fitted,
        )  # fmt: skip

    def _settings(self) -> dict[str, Any]:
        knots = () if self._given is None else (self._given.coverages, self._given.levels)
        given = fingerprint(*map(torch.tensor, knots))
        return {"along": self._along, "recalibration": given, **self._field}

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self._sums)

    def _add(
        self, settings: dict[str, Any], tensors: dict[str, Tensor], samples: int, where: str
    ) -> None:
        self._sums = {name: each.cpu() + self._sums.get(name, 0) for name, each in tensors.items()}
        self._field = {"field": settings["field"]}
        self._samples += samples

    def _blank(self) -> Self:
        return type(self)(along=self._along, recalibration=self._given)
