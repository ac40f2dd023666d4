"""Gaussian metrics from batches."""

from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import Data
from cpfast.errors import public
from cpfast.forks import lock_of, locked
from cpfast.labels.labels import Labels
from cpfast.metrics.curve import LEVELS, Floats
from cpfast.metrics.gaussian import GaussianMetrics, metrics_from, score_bins
from cpfast.metrics.recalibration import (
    Recalibration,
    check_recalibration,
    recalibrated_half_widths,
)
from cpfast.metrics.sums import (
    GaussianSums,
    edges_at,
    forecasts_along,
    gather_gaussian,
    sum_part,
)
from cpfast.samples.schema import Schema
from cpfast.streaming.accumulator import (
    Accumulator,
    check_alike,
    check_same_labels,
    fingerprint,
    labels_fingerprint,
)
from cpfast.streaming.distributed import Packet


@public
class GaussianEvaluator(Accumulator):
    """Takes batches and gives what `gaussian_metrics` would give on them all.

    Counts are exact, and sums agree to rounding. `recalibrated` and `recalibrated_area` judge a
    map that is known only at the end, so they are NaN, unless this is a second pass that was given
    the first one's `recalibration`. Threads may share an evaluator.

    Args:
        along: One of the field's axes, counted from 1, or its name, to get a result for each
            position on it.
        recalibration: A map that was fitted on other samples, for `held_out_area`.
        meshes: Whether the samples are meshes, even if the first batch's have one size.
        sample_dim: As for `calibrate`.

    Examples:
        >>> evaluator = cpfast.GaussianEvaluator()
        >>> for truth in (np.full((4, 3), 1.0), np.full((4, 3), -3.0)):
        ...     evaluator = evaluator.update(np.zeros((4, 3)), 1.0, truth)
        >>> evaluator.result().mae
        2.0
    """

    def __init__(
        self,
        *,
        along: int | str | None = None,
        recalibration: Recalibration | None = None,
        meshes: bool = False,
        sample_dim: str | None = None,
    ) -> None:
        check_recalibration(recalibration)
        self._along = along if isinstance(along, str | None) else as_count(along, "along")
        self._given, self._meshes, self._sample_dim = recalibration, meshes, sample_dim
        self._passes: list[tuple[Floats, Floats | None]] = [score_bins()]
        if recalibration is not None:
            edges = edges_at(recalibrated_half_widths(recalibration, LEVELS))
            self._passes.append((edges, None))
        self._schema: Schema | None = None
        self._sums: dict[str, Tensor] = {}

    def update(
        self,
        mean: Data,
        std: Data,
        truth: Data,
        *,
        mask: Data | None = None,
        weights: Data | None = None,
    ) -> Self:
        """Add a batch of samples. A batch that is refused changes nothing.

        Args:
            mean: The forecasts, [n, *field].
            std: Their standard deviations. They broadcast to `mean`.
            truth: Of the same shape as `mean`. A NaN or masked truth is left out.
            mask: True where a value counts.
            weights: As for `gaussian_metrics`.

        Returns:
            Self.
        """
        # The first batch settles the field that the others are matched with.
        with lock_of(self) if self._schema is None else nullcontext():
            self._update(mean, std, truth, mask=mask, weights=weights)
        return self

    def _update(self, mean: Data, std: Data, truth: Data, **options: Any) -> None:
        sample_dim = None if self._schema else self._sample_dim
        samples = gather_gaussian(
            mean, std, truth, expect=self._schema, meshes=self._meshes, sample_dim=sample_dim,
            **options,
        )  # fmt: skip
        tensors: dict[str, Tensor] = {}
        for place, part in enumerate(forecasts_along(samples, self._along)):
            for i, bins in enumerate(self._passes):
                tensors |= sum_part(part, bins).tensors(f".{i}.{place}")
        schema = samples.schema
        self._add(Schema(schema.field, schema.labels, schema.meshes), tensors, samples.count)

    def result(self) -> GaussianMetrics | list[GaussianMetrics | None]:
        """Work out the metrics of the samples so far. More batches may follow.

        Returns:
            The metrics, or with `along` a list of them.
        """
        sums = self._sums  # An update replaces them all at once.
        parts = sum(name.startswith("count.0.") for name in sums)
        if not any(results := [self._measure(sums, i) for i in range(parts)]):
            raise ValueError("no observed truth has gone in yet.")
        return results[0] if self._along is None and results[0] else results

    def __repr__(self) -> str:
        return f"GaussianEvaluator({self._samples} samples)"

    def _measure(self, state: dict[str, Tensor], part: int) -> GaussianMetrics | None:
        sums, *others = (
            GaussianSums.of(edges, state, f".{i}.{part}")
            for i, (edges, _) in enumerate(self._passes)
        )

        def curve(recalibration: Recalibration) -> Floats:
            """Only the given map's intervals were counted."""
            widths = recalibrated_half_widths(recalibration, LEVELS)
            if self._given and np.array_equal(
                widths, recalibrated_half_widths(self._given, LEVELS)
            ):
                return others[0].share_within(widths)
            return np.full_like(LEVELS, np.nan)

        return metrics_from(sums, self._given, lambda maps: [*map(curve, maps)])

    def _packet(self) -> Packet:
        knots = () if self._given is None else (self._given.coverages, self._given.levels)
        settings: dict[str, Any] = {
            "along": self._along,
            "recalibration": fingerprint(*map(torch.tensor, knots)),
        }
        tensors = dict(self._sums)
        if (schema := self._schema) is not None:
            settings |= {"field": [*schema.field], "meshes": schema.meshes}
            settings["the labelling"] = labels_fingerprint(schema.cell_labels)
            tensors |= {} if schema.labels is None else {"labels": schema.labels.pack()}
        return Packet({"settings": settings, "samples": self._samples}, tensors)

    def _absorb(self, packet: Packet) -> None:
        settings, sums = packet.facts["settings"], dict(packet.tensors)
        check_alike(self._packet().facts["settings"], settings)
        if sums:
            field, packed = tuple(settings["field"]), sums.pop("labels", None)
            check_same_labels(self._schema.labels if self._schema else None, packed, field)
            labels = None if packed is None else Labels.unpack(packed, field)
            self._add(Schema(field, labels, settings["meshes"]), sums, packet.facts["samples"])

    @locked
    def _add(self, schema: Schema, sums: dict[str, Tensor], samples: int) -> None:
        self._schema = self._schema or schema
        self._sums = {name: tensor.cpu() + self._sums.get(name, 0) for name, tensor in sums.items()}
        self._samples += samples

    def _blank(self) -> Self:
        return type(self)(
            along=self._along,
            recalibration=self._given,
            meshes=self._meshes,
            sample_dim=self._sample_dim,
        )
