"""Calibration from batches, in one pass and with a small state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack, cast, overload

import torch

from cpfast.arguments import Share, as_alphas, as_count
from cpfast.arrays.convert import Array, Data
from cpfast.conformal.bands.band import Band, bands_of
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibrator_file import read_calibrator, write_calibrator
from cpfast.conformal.calibration.radii import cores_of, side_by_side
from cpfast.conformal.calibration.state import Commit, RadiusState
from cpfast.conformal.calibration.stream import Stream
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.calibration.together import (
    FieldScores,
    check_options_together,
    check_together,
    cores_together,
)
from cpfast.conformal.guarantees.base import GapRule
from cpfast.conformal.spec import BandKeywords, BandOptions
from cpfast.conformal.tails import Tails
from cpfast.errors import public
from cpfast.fits.fitted import FittedScale
from cpfast.forks import locked
from cpfast.samples.domain import Limits
from cpfast.samples.fields import check_sample_dims, in_one_order
from cpfast.samples.forms import Axes
from cpfast.samples.partitioned import Partitioned, by_field, split_arguments
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption, listed
from cpfast.scoring import ScoreOption
from cpfast.storage.files import PathLike
from cpfast.streaming.accumulator import Accumulator, check_same_fields, join_fields, split_fields
from cpfast.streaming.distributed import Packet

Bands = TypeVar("Bands", Band, list[Band])

_MAX_SAMPLES = 2**31 - 1


@public
class Calibrator(Accumulator, Generic[Bands]):
    """Takes batches and gives the band of `calibrate`, bit for bit, however they are split up.

    It keeps about α · `max_samples` scores for each cell, on the device of the first batch. Each
    sample must go in once. The options that are not listed here are those of `calibrate`. Batches
    of several fields give `FieldBands`.

    Args:
        alpha: The allowed miss rate, or several.
        max_samples: The most samples that will go in, those of merges and other ranks included.
            Fewer are fine. The limit is 2³¹ − 1.
        mask: True where a cell counts. It has no sample axis, and stays with the band.
        fit_scale: What `fit_scale` returned for other samples.

    Examples:
        >>> calibrator = cpfast.Calibrator(alpha=0.1, max_samples=19)
        >>> for truth in torch.arange(1.0, 20).view(19, 1).split(5):
        ...     _ = calibrator.update(torch.zeros_like(truth), truth)
        >>> calibrator.band().radius
        tensor([18.])
    """

    @overload
    def __init__(
        self: "Calibrator[Band]",
        alpha: Share = ...,
        *,
        max_samples: int,
        together: bool = ...,
        **options: Unpack[BandKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "Calibrator[list[Band]]",
        alpha: Sequence[Share] | Array,
        *,
        max_samples: int,
        together: bool = ...,
        **options: Unpack[BandKeywords],
    ) -> None: ...
    def __init__(
        self,
        alpha: Share | Sequence[Share] | Array = 0.05,
        *,
        max_samples: int,
        mask: Data | None = None,
        guarantee: str = "cell",
        over: Axes | None = None,
        fraction: Share | None = None,
        weights: Data | None = None,
        tails: Tails = "symmetric",
        confidence: Share | None = None,
        gaps: GapRule = "whole",
        limits: Limits | None = None,
        period: float | None = None,
        score: ScoreOption = None,
        fit_scale: FittedScale | None = None,
        meshes: bool = False,
        sample_dim: str | None = None,
        together: bool = False,
    ) -> None:
        self._alphas, self._several = as_alphas(alpha)
        self._max_samples = as_count(max_samples, "max_samples")
        if self._max_samples > _MAX_SAMPLES:
            raise ValueError(f"max_samples is {max_samples}. The limit is 2**31 - 1.")
        check_together(together, several=True)
        self._together, self._half_changed = together, False
        self._streams: Partitioned[Stream] = Partitioned()
        self._options: dict[str, Any] = {
            "guarantee": guarantee, "over": over, "fraction": fraction, "tails": tails,
            "mask": mask, "weights": weights, "score": score, "fit_scale": fit_scale,
            "sample_dim": sample_dim, "confidence": confidence, "gaps": gaps,
            "limits": limits, "period": period, "meshes": meshes,
        }  # fmt: skip
        self._known = [
            *{key: 0 for x in self._options.values() if isinstance(x, Mapping) for key in x}
        ]
        kept = self._new_streams(self._known or [None]).map(lambda new: new.options.keywords())
        for name in ("over", "mask", "weights"):  # By the first batch, the user's may have changed.
            own = {key: keywords[name] for key, keywords in kept.items()}
            split = isinstance(self._options[name], Mapping)
            self._options[name] = own if split else next(iter(own.values()))

    @property
    def max_samples(self) -> int:
        """The most samples that may go in."""
        return self._max_samples

    @property
    @locked
    def nbytes(self) -> int:
        """The size of the state, in bytes."""
        parts = ((x.state, x.lenient, x.waiting) for x in self._streams.values())
        return sum(part.nbytes for own in parts for part in own if part is not None)

    def update(
        self,
        pred: Prediction,
        truth: Data,
        *,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        clusters: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Self:
        """Add a batch [n, *field], with the arguments of `calibrate`, and return self.

        A batch that is refused changes nothing. Meshes come as lists, and `weights` is a list with
        each one's own. Once lists have shown two numbers of points, the band takes any number.
        With `strata`, each label gets a state of its own, which grows with its samples.
        With `clusters`, which may span batches and ranks, the state keeps every sample's scores.
        """
        return self._add(
            pred=pred, truth=truth, scale=scale, mask=mask, weights=weights, strata=strata,
            clusters=clusters, history=history, features=features,
        )  # fmt: skip

    @locked
    def _add(self, **arguments: Any) -> Self:
        fields = by_field(**arguments)
        check_together(self._together, fields.is_split)
        streams = self._streams_for(fields, "this batch")
        samples = streams.map(lambda stream, own: stream.gather(**own), fields)
        check_sample_dims(samples)
        samples = in_one_order(samples) if self._together else samples
        count = max(own.count for own in samples.values())
        self._check_room(count)
        self._commit(streams, streams.map(Stream.adding, samples).values(), count)
        return self

    @locked
    def band(self) -> Bands:
        """Return the band of the samples so far, or one for each alpha. More may follow."""
        self._check_whole()
        if not self._samples:
            raise ValueError("there are no samples yet. Call update first.")
        states, alphas = self._streams.map(Stream.finished), self._alphas

        def own_cores(state: RadiusState, found: Findings) -> list[BandCore]:
            radii = side_by_side(found.spec.strata, state.radii(alphas, found))
            return cores_of(found, alphas, radii)

        if self._together:
            scores = states.map(lambda own: FieldScores.of(*own))
            cores = cores_together(states.map(lambda own: own[1]), scores, alphas)
        else:
            cores = states.map(lambda own: own_cores(*own))
        bands = bands_of(cores, together=self._together)
        return cast(Bands, bands if self._several else bands[0])

    @locked
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the state to one HDF5 file, atomically. The arguments are those of `Band.save`."""
        self._check_whole()
        if self._known and not self._samples:
            raise ValueError(
                "the first batch says which fields there are, so there is nothing to save yet."
            )
        streams = self._streams or self._new_streams([None])
        write_calibrator(path, streams, self._several, self._samples, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str = "cpu",
        score: ScoreOption = None,
        verify: bool = True,
    ) -> "Calibrator[Any]":
        """Read a saved state, to go on with it.

        Args:
            path: A file from `save`.
            device: Where the next batches will be.
            score: Your own `Score`, as for `Band.load`.
            verify: As for `Band.load`.

        Returns:
            The calibrator. Its `samples` says how far it got.
        """
        with read_calibrator(path, device, score, verify=verify) as (arguments, packet):
            calibrator: Calibrator[Any] = Calibrator(**arguments)
            calibrator._absorb(packet)
        return calibrator

    def __repr__(self) -> str:
        alphas = ", ".join(f"{float(alpha):g}" for alpha in self._alphas)
        held = f", fields {listed([*self._streams])}" if self._streams else ""
        if (plain := self._streams.get(None)) and plain.state:
            held = f", field {plain.state.spec.schema.field}"
        return (
            f"Calibrator({self._options['guarantee']} at alpha {alphas}; {self._samples} of at "
            f"most {self._max_samples} samples{held})"
        )

    def _new_streams(self, keys: Sequence[Any]) -> Partitioned[Stream]:
        def new(keywords: dict[str, Any]) -> Stream:
            options = BandOptions.check(**keywords).for_later()
            options.refuse_unfitted("batches cannot be split for fitting")
            if self._together:
                check_options_together(options)
            return Stream(options, self._alphas, self._max_samples, self._together)

        if None in keys and self._known:
            raise ValueError(
                f"there are options for the fields {listed(self._known)}, so pred must be a dict "
                "or a Dataset."
            )
        return split_arguments(keys, self._options).map(new)

    def _streams_for(self, fields: Mapping[Any, Any], other: str) -> Partitioned[Stream]:
        if not self._samples:
            return self._new_streams([*fields])
        check_same_fields(self._streams, fields, other)
        return self._streams

    def _commit(self, streams: Partitioned[Stream], commits: Iterable[Commit], count: int) -> None:
        """Ctrl-C or a lack of memory can stop a change halfway, and must not give a wrong band."""
        self._half_changed = True
        for commit in commits:
            commit()
        self._streams, self._samples = streams, self._samples + count
        self._half_changed = False

    def _check_whole(self) -> None:
        if self._half_changed:
            raise ValueError(
                "an update or merge was interrupted halfway, so this state is not that of any set "
                "of samples. Load a saved one, or start again."
            )

    def _check_room(self, more: int) -> None:
        self._check_whole()
        if self._samples + more > self._max_samples:
            raise ValueError(
                f"{self._samples} samples and {more} more would pass max_samples = "
                f"{self._max_samples}. Nothing was added, and band() still works; for more, start "
                "again with a larger max_samples. If you expected no more, some are repeats, as "
                "DistributedSampler makes: use cpfast.shard."
            )

    def _packet(self) -> Packet:
        self._check_whole()
        streams = self._streams or self._new_streams(self._known or [None])
        return join_fields(streams.map(lambda stream: stream.packet(self._samples)))

    def _absorb(self, packet: Packet) -> None:
        packets = split_fields(packet)
        first = next(iter(packets.values()))
        if not (count := first.facts["samples"]):
            # It has settings to compare, but does not know its fields yet.
            for key, stream in (self._streams or self._new_streams(self._known or [None])).items():
                stream.merging(packets.get(key, first))
            return
        streams = self._streams_for(packets, "the other")
        commits = streams.map(Stream.merging, packets).values()
        self._check_room(count)
        self._commit(streams, commits, count)

    def _blank(self) -> Self:
        alpha: Any = self._alphas if self._several else self._alphas[0]
        options: dict[str, Any] = self._options | {
            "max_samples": self._max_samples,
            "together": self._together,
        }
        return cast(Self, Calibrator(alpha, **options))

    def _home(self) -> torch.device | None:
        return next((x.state.like.device for x in self._streams.values() if x.state), None)


def add_samples(calibrator: Calibrator[Any], **arguments: Any) -> None:
    """`update`, which also takes `gather`'s `known`."""
    calibrator._add(**arguments)


def surveys_of(calibrator: Calibrator[Any]) -> list[Survey]:
    return [stream.state.survey for stream in calibrator._streams.values() if stream.state]
