"""Which samples belong together, and splits that keep those on one side.

A fit that has seen a sample's near twin predicts that sample too well. If the twin then sets a
radius, the band is too narrow. If it judges the fit, overfitting passes for skill.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.fits.fingerprints import mesh_fingerprints
from cpfast.fits.order import Contents
from cpfast.fits.time_order import are_in_time_order, probed_errors
from cpfast.samples.batch import Batch
from cpfast.samples.dependence import are_dependent, centred_ranks, cluster_means, correlation_time
from cpfast.samples.identities import clusters_among
from cpfast.samples.shared_frames import describe_frames, linked, telling_hashes

_Mask = NDArray[np.bool_]


class Folds(NamedTuple):
    """Rows of a fit's samples. Those in the gap between the two parts are in neither."""

    training: Tensor
    halves: Tensor
    """For each training row 0 or 1, for halves that know little of each other."""
    held_out: Tensor
    owners: Tensor
    """For every row, the sample that it is of. A mesh has several rows."""


@dataclass(frozen=True)
class Relations:
    """Clusters stand in a line: in time order if they depend on each other, and else at random.

    A sample that belongs with no other is a cluster by itself.
    """

    order: Tensor
    """Of the samples, by their contents alone."""
    places: NDArray[Any]
    """Of each sample's cluster in the line."""
    times: NDArray[np.float64]
    """Each sample's date, or else its position."""
    hashes: NDArray[np.int64]
    """[n, k], of the frames that may be shared."""
    clusters: Tensor | None
    gap: int
    """How many places the dependence reaches. It is 0 if the line is at random."""
    rows_each: int = 1
    """How many rows stand for one sample."""

    @classmethod
    def of(cls, batch: Batch, mask: Tensor | None) -> "Relations":
        """`mask` is the one that all samples share."""
        count, contents = batch.shape[0], Contents.of(batch, mask)
        order = contents.order(batch.strata, batch.history)
        times = np.arange(count, dtype=float) if batch.dates is None else batch.dates.numpy()
        clusters, hashes = _clusters_and_frames(batch, mask, contents)
        codes = np.arange(count) if clusters is None else clusters.unique(return_inverse=True)[1]
        codes = np.asarray(codes)
        gap, line = _time_line(batch, codes, times, hashes)
        if not gap:
            line = (order if clusters is None else contents.of_clusters(codes).order()).numpy()
        return cls(order, line.argsort()[codes], times, hashes, clusters, gap)

    @property
    def redundancy(self) -> float:
        """About how many samples are worth one independent sample."""
        count = len(self.places)
        return min(count, count / len(np.unique(self.places)) * max(1, self.gap))

    def of_rows(self, samples: Tensor, each: int) -> "Relations":
        """For `each` rows of every one of these samples in turn. A sample's rows stay together."""
        places = self.places[samples.numpy()].repeat(each)
        order, hashes = (
            torch.arange(len(places), device="cpu"),
            np.zeros((len(places), 0), np.int64),
        )
        return Relations(order, places, order.double().numpy(), hashes, None, 0, each)

    def split(self, batch: Batch) -> tuple[Batch, "Relations", Batch]:
        """About a third of the clusters to fit on, their relations, and the rest."""
        # A series that is short for its memory has few independent samples to spare.
        parts = 4 if 9 * self.gap > self.places.max() + 1 else 3
        chosen = _first_part(self.places, parts)
        if self.gap and batch.strata is not None and self.clusters is None:
            chosen = self._sparing_strata(chosen, batch.strata.codes, parts)
        first = self._apart(chosen)
        seen = np.setdiff1d(self.hashes[first], [0])
        others = ~chosen & ~np.isin(self.hashes, seen).any(1)
        if not others.any():
            raise ValueError(
                f"fit_scale takes a third of the samples, but all {len(chosen)} are one cluster or "
                "share frames with that third, so none is left to set the radius. Give several "
                "clusters, or the windows of one long trajectory in time order."
            )
        rows, rest = self._rows(first), self._rows(others)
        places, times, hashes = (x[rows.numpy()] for x in (self.places, self.times, self.hashes))
        own = Relations(
            torch.arange(len(rows), device="cpu"), places, times, hashes, None, self.gap
        )
        dates = torch.tensor(self.times, device="cpu") if self.gap else batch.dates
        return batch.rows(rows), own, replace(batch, clusters=self.clusters, dates=dates).rows(rest)

    def folds(self, order: Tensor) -> Folds:
        """A fifth to judge a network on. The rows keep this `order`, from easy to hard."""
        count, (kinds, places) = len(order), np.unique(self.places, return_inverse=True)
        rows = torch.arange(count, device="cpu")
        if len(kinds) == count and not self.gap:
            training = order[rows % 5 != 1]
            return Folds(training, rows[: len(training)] % 2, order[rows % 5 == 1], rows)
        line = replace(self, order=order, places=places)
        if len(kinds) < 3:  # Too few clusters to spare one, so it goes by time.
            line = replace(line, places=self.times.argsort(kind="stable").argsort(), gap=count)
        last = line.places >= max(1, round(0.8 * (line.places.max() + 1)))
        training = line._rows(line._apart(~last))
        own = line.places[training.numpy()]
        halves = torch.from_numpy(own > own.max() / 2).long()
        return Folds(training, halves, line._rows(last), rows // self.rows_each)

    def _rows(self, chosen: _Mask) -> Tensor:
        return self.order[torch.from_numpy(chosen)[self.order]]

    def _apart(self, chosen: _Mask) -> _Mask:
        """Less those within the gap of any other, but with at least two thirds of them."""
        others = np.concatenate([[-np.inf], np.unique(self.places[~chosen]), [np.inf]])
        after = others.searchsorted(self.places)
        distances = np.minimum(others[after] - self.places, self.places - others[after - 1])
        least = min(self.gap + 1, np.sort(distances[chosen])[chosen.sum() // 3])
        return np.logical_and(chosen, distances >= least)

    def _sparing_strata(self, chosen: _Mask, strata: NDArray[Any], parts: int) -> _Mask:
        """Where one block would take most of a stratum, each stratum gives a block of its own."""
        sizes = np.bincount(strata)
        if not (np.bincount(strata, chosen) > 2 / 3 * sizes).any():
            return chosen
        chosen = chosen.copy()
        for own in (strata == code for code in sizes.nonzero()[0]):
            chosen[own] = _first_part(self.places[own], parts)
        return chosen


def _first_part(places: NDArray[Any], parts: int) -> _Mask:
    kinds, ranks = np.unique(places, return_inverse=True)
    return np.less(ranks, max(1, len(kinds) // parts))


def _clusters_and_frames(
    batch: Batch, mask: Tensor | None, contents: Contents
) -> tuple[Tensor | None, NDArray[np.int64]]:
    """The clusters, and the hashes of any frames that samples of different clusters may share.

    The user's own clusters are final. Windows that have dates, or that all hang together, are a
    series in time: as clusters they would leave no band.
    """
    none = np.zeros((batch.shape[0], 0), np.int64)
    if batch.clusters is not None:
        return batch.clusters, none
    truth, counted = batch.truth, batch.mask
    if (contents.places[0] == contents.places[0, 0]).all():  # The errors lie in the predictions.
        truth = batch.pred
    if batch.meshes:
        wholes = torch.cat([describe_frames(mesh[None, None]) for mesh in truth])
        wholes[:, 0, 0] = mesh_fingerprints(truth)
        return linked(telling_hashes(wholes), batch.names), none
    if batch.field.numel() == 1:
        wholes = describe_frames(torch.stack([batch.pred, batch.truth], -1)[:, None])
    else:
        wholes = describe_frames(truth[:, None], None if counted is None else counted[:, None])
    copies, described = telling_hashes(wholes), []
    if len(batch.field) > 1:
        described.append(describe_frames(truth, counted))
    if (history := batch.history) is not None:
        history = history if history.ndim >= max(3, truth.ndim) else history[:, None]
        if mask is not None and mask.shape != history.shape[2:]:
            mask = mask.any(0) if mask.shape[1:] == history.shape[2:] else None
        described.append(describe_frames(history, None if mask is None else mask.to(batch.device)))
    frames = telling_hashes(torch.cat(described, 1)) if described else none
    if len(batch.field) == 2 and history is None:
        frames = _moving(frames)
    clusters = linked(np.hstack([copies, frames]), batch.names)
    if clusters is None or (batch.dates is None and clusters.any()):
        return clusters, none
    if linked(copies) is None:
        return clusters_among(None, batch.names), frames
    return linked(copies, batch.names), frames


def _moving(hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Those met in several places. Axis 1 may be space, where samples may share a boundary."""
    kinds, counts = np.unique(np.concatenate([*map(np.unique, hashes.T)]), return_counts=True)
    return np.where(np.isin(hashes, kinds[counts > 1]), hashes, 0)


def _time_line(
    batch: Batch, codes: NDArray[Any], times: NDArray[np.float64], hashes: NDArray[np.int64]
) -> tuple[int, NDArray[Any]]:
    """The gap, which is 0 for independent clusters, and the clusters in time order."""
    starts = np.full(codes.max() + 1, np.inf)
    np.minimum.at(starts, codes, times)
    line = starts.argsort(kind="stable")
    # Meshes have no cells to follow in time, and sorting them by kind makes neighbours alike too.
    if batch.meshes or (batch.clusters is not None and batch.dates is None):
        return 0, line
    owned = np.stack([np.broadcast_to(codes[:, None], hashes.shape), hashes])[:, hashes != 0]
    sharing = np.unique(np.unique(owned, axis=1)[1], return_counts=True)[1].max(initial=1)
    errors, sizes = probed_errors(batch)
    signed, absolute = (
        cluster_means(centred_ranks(values), codes, times) for values in (errors, np.abs(errors))
    )
    if batch.dates is not None:
        dependent = are_dependent(signed) or are_dependent(absolute)
    else:
        strata = None if batch.strata is None else batch.strata.codes
        dependent = are_in_time_order(errors, sizes, codes, strata)
        # The fit takes the easier end, so that a mere trend cannot narrow the band.
        early, _, late = (np.nansum(part) for part in np.array_split(absolute, 3))
        line = line[::-1] if early > late else line
    if not dependent and sharing == 1:
        return 0, line
    return max(int(sharing), math.ceil(correlation_time(signed))), line
