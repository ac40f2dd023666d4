"""The counts behind an evaluation. Those of separate samples add up."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.kernels import Intervals
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch, as_matrix
from cpfast.samples.strata import Label

_FEW_CELLS = 64
_FOLDED_CELLS = 8000
_MOST_SERIES = 1024
_SUMMED = ("cells", "widths", "groups", "weighted", "moments")
_BY_SAMPLE = ("samples", "events", "identities", "series")
UNKNOWN = -(2**63)


class Counts(NamedTuple):
    """What the coverage kernel gives. `cells` and `widths` are as in `Tally`."""

    cells: Tensor
    widths: Tensor
    by_group: Tensor
    """[2, n, groups]: the covered and the observed weight."""


@dataclass(eq=False)
class Tally:
    """Sums over samples for each cell and group, and over groups for each sample.

    Cells are in the guarantee's arrangement. One without bounds counts each group as a cell.
    """

    cells: Tensor
    """[3, cells]: the covered, observed and failed entries."""
    widths: Tensor
    """[cells]: the summed widths."""
    groups: Tensor | None
    """[2, groups]: how often the event held, and was observed. None if groups are cells."""
    samples: Tensor
    """[2, n]: the same for each sample."""
    events: Tensor | None = None
    """[2, n, groups]: whether each event held and was observed, for fields judged together."""
    identities: Tensor | None = None
    """int64 [2, n] on the CPU: each sample's cluster or name, and its date's bits, or `UNKNOWN`."""
    weighted: Tensor | None = None
    """[4, *field], under a test's own weights: the covered and the observed weight, the weighted
    widths, and the weight of those. `groups` and `samples` are then weighted too."""
    moments: Tensor | None = None
    """[6, figures, positions] of a scorecard. Each figure is Σa / Σb over the samples, and these
    are Σa, Σb, Σa², Σab, Σb² and the count of samples."""
    series: Tensor | None = None
    """[2, n, figures, some positions]: each sample's a and b, which show their dependence."""
    strata: dict[Label, "Tally"] = field(default_factory=dict)
    """Those of each stratum's samples, if the band has strata."""

    def tensors(self) -> dict[str, Tensor]:
        """By name. A stratum's names end with a colon and its label."""
        named = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        for label, own in self.strata.items():
            named |= {f"{name}:{json.dumps(label)}": x for name, x in own.tensors().items()}
        return named

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Tally":
        """The inverse of `tensors`."""

        def ending(end: str) -> "Tally":
            parts: Any = {name: tensors.get(name + end) for name in (*_SUMMED, *_BY_SAMPLE)}
            return cls(**parts)

        ends = (name.removeprefix("cells") for name in tensors if name.startswith("cells:"))
        return replace(ending(""), strata={json.loads(end[1:]): ending(end) for end in ends})

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Of all the samples of one or more tallies, in their order."""
        parts, state = iter(tallies), None
        first = next(parts)
        for part in parts:
            state = (state or TallyState().add(first)).add(part)
        return first if state is None else state.finish()


class TallyState:
    """Tallies add up in place, since what each left behind would fragment the heap."""

    def __init__(self) -> None:
        self.samples = 0
        self._tensors: dict[str, Tensor] = {}
        self._strata: dict[Label, TallyState] = {}

    @property
    def device(self) -> torch.device | None:
        return self._tensors["cells"].device if self.samples else None

    @torch.inference_mode(False)  # Or the state could be changed only within that mode.
    def add(self, tally: Tally) -> "TallyState":
        kept, device = self._tensors, self.device or tally.cells.device
        rows = slice(self.samples, self.samples + tally.samples.shape[1])
        if "identities" not in kept and tally.identities is not None:
            kept["identities"] = _unknown(rows.start)
        elif "identities" in kept and tally.identities is None:
            tally = replace(tally, identities=_unknown(rows.stop - rows.start))
        for name in (*_SUMMED, *_BY_SAMPLE):
            if (part := getattr(tally, name)) is None:
                continue
            home = "cpu" if name == "identities" else device
            part = part.to(home, torch.int64 if name == "cells" else part.dtype)
            if name in _SUMMED:
                kept[name] = kept[name].add_(part) if name in kept else part.clone()
                continue
            if name not in kept or kept[name].shape[1] < rows.stop:
                larger = part.new_empty((2, rows.start + rows.stop, *part.shape[2:]))
                larger[:, : rows.start] = kept.get(name, part)[:, : rows.start]
                kept[name] = larger
            kept[name][:, rows] = part
        for label, own in tally.strata.items():
            self._strata.setdefault(label, TallyState()).add(own)
        self.samples = rows.stop
        return self

    def finish(self) -> Tally:
        """More may be added afterwards."""
        tensors = {
            name: (kept if name in _SUMMED else kept[:, : self.samples]).clone()
            for name, kept in self._tensors.items()
        }
        return replace(Tally.of(tensors), strata={k: x.finish() for k, x in self._strata.items()})


def series_stride(positions: int) -> int:
    """A map has too many positions to keep a series for each, so every so many get one."""
    return -(-positions // _MOST_SERIES)


def identities_of(batch: Batch) -> Tensor | None:
    """As a tally keeps them. Names that recur are clusters, unless the clusters are given."""
    keys = batch.names if batch.clusters is None else batch.clusters
    if keys is None and batch.dates is None:
        return None
    identities = _unknown(batch.shape[0])
    if keys is not None:
        identities[0] = keys
    if batch.dates is not None:
        identities[1] = (batch.dates + 0.0).view(torch.int64)  # −0 has the bits of `UNKNOWN`.
    return identities


def _unknown(samples: int) -> Tensor:
    return torch.full((2, samples), UNKNOWN, device="cpu")


def count_within(
    batch: Batch, intervals: Intervals, group: int, weights: Tensor | None = None
) -> Counts:
    """Count the truths of an arranged batch within `intervals`."""
    truth, mask = as_matrix(batch.truth), as_matrix(batch.mask)
    rows, cols = truth.shape
    if rows >= 2**31:
        raise ValueError(f"there are {rows} samples. The limit is 2**31 - 1.")
    radius = intervals.radius_above
    if truth.dtype == torch.float64 != compute_dtype(intervals) and radius is not None:
        # Bounds worked out in the truth's precision would not be the ones that the user gets.
        mask = (~radius.isnan()).expand_as(truth) if mask is None else mask & ~radius.isnan()
        intervals = Intervals(*kernels.bounds(intervals))
    if cols < _FEW_CELLS and rows * cols >= _FOLDED_CELLS:
        return Counts(*_count_folded(intervals, truth, mask, group, weights))
    return Counts(*kernels.coverage(intervals, truth, mask, group, weights))


def _count_folded(
    intervals: Intervals, truth: Tensor, mask: Tensor | None, group: int, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Few cells would leave most SIMD lanes idle, so many samples are laid side by side."""
    rows, cols = truth.shape
    side_by_side = _FOLDED_CELLS // cols
    whole = rows - rows % side_by_side

    def count(samples: slice, fold: int) -> tuple[Tensor, Tensor, Tensor]:
        def folded(operand: Tensor | None) -> Any:
            if operand is None or operand.ndim == 1:
                return operand if operand is None else operand.repeat(fold)
            return operand[samples].reshape(-1, fold * cols)

        cells, widths, by_group = kernels.coverage(
            Intervals(*map(folded, intervals)), folded(truth), folded(mask), group, folded(weights)
        )
        cells = cells.view(3, fold, cols).sum(1, dtype=torch.int32)
        return cells, widths.view(fold, cols).sum(0), by_group.view(2, -1, cols // group)

    head = count(slice(whole), side_by_side)
    if whole == rows:
        return head
    tail = count(slice(whole, None), rows - whole)
    return head[0] + tail[0], head[1] + tail[1], torch.cat([head[2], tail[2]], dim=1)
