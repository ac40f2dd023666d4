"""A state that grows by batches, and that merges with others through packets."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cpfast.forks import Guarded, lock_of, locked
from cpfast.labels.labels import Labels
from cpfast.labels.matching import Match
from cpfast.labels.quantities import check_same_quantity, check_same_scalars
from cpfast.samples.partitioned import Partitioned
from cpfast.samples.strata import listed
from cpfast.streaming.distributed import Group, Packet, reduce_packets


class Accumulator(Guarded, ABC):
    """Threads may share one: whatever reads or changes the state holds `lock_of` it."""

    _samples = 0

    @property
    def samples(self) -> int:
        """How many samples have gone in."""
        return self._samples

    def merge(self, other: Self) -> Self:
        """Add the samples of another, which must be different samples from those already in.

        Args:
            other: One of the same class and settings. It is left unchanged.

        Returns:
            Self.

        Raises:
            ValueError: A setting differs. The message names it, and nothing is added.
        """
        if type(other) is not type(self):
            raise TypeError(
                f"other is a {type(other).__name__}. It must be a {type(self).__name__}."
            )
        if other is self:
            raise ValueError("other is this very one, whose samples would count twice.")
        first, second = sorted((self, other), key=id)  # One order, for merges in both directions.
        with lock_of(first), lock_of(second):
            self._absorb(other._packet())
        return self

    @locked
    def merge_ranks(self, group: Group = None) -> Self:
        """Join the samples of every rank of `torch.distributed`. All the ranks must call it.

        Args:
            group: The process group. The default is all the ranks.

        Returns:
            A new object with the samples of all the ranks. Self is left unchanged.

        Raises:
            ValueError: The ranks' settings differ. Every rank gets this error.
            ConnectionError: A rank has died, or did not answer in time.
        """
        kind = type(self).__name__

        def sent(accumulator: Self) -> Packet:
            facts, tensors = accumulator._packet()
            return Packet(facts | {"kind": kind}, tensors)

        def join(*packets: Packet) -> Packet:
            for packet in packets:
                check_alike({"kind": kind}, packet.facts)
            return sent(self._made_of(packets))

        whole = reduce_packets(sent(self), join, group)
        if (device := self._home()) is not None:
            whole.tensors.update({name: x.to(device) for name, x in whole.tensors.items()})
        return self._made_of([whole])

    def _made_of(self, packets: Iterable[Packet]) -> Self:
        result = self._blank()
        for packet in packets:
            result._absorb(packet)
        return result

    def _home(self) -> torch.device | None:
        """Where the state lies, if that matters."""
        return None

    @abstractmethod
    def _packet(self) -> Packet:
        """The state, not copied, with the settings that must agree for a merge."""

    @abstractmethod
    def _absorb(self, packet: Packet) -> None:
        """Fold in and count another's samples, or raise before any change."""

    @abstractmethod
    def _blank(self) -> Self:
        """One with the same options and no samples."""


def join_fields(fields: Partitioned[Packet]) -> Packet:
    """One packet of them all. The tensors of several fields are named as "field_0/name"."""
    if not fields.is_split:
        return fields[None]
    packets = [*fields.values()]
    tensors = {f"field_{i}/{k}": x for i, own in enumerate(packets) for k, x in own.tensors.items()}
    return Packet({"fields": [*fields], "each": [packet.facts for packet in packets]}, tensors)


def split_fields(packet: Packet) -> Partitioned[Packet]:
    """The inverse of `join_fields`."""
    if "fields" not in packet.facts:
        return Partitioned({None: packet})
    packets = [Packet(facts, {}) for facts in packet.facts["each"]]
    for key, tensor in packet.tensors.items():
        place, _, name = key.removeprefix("field_").partition("/")
        packets[int(place)].tensors[name] = tensor
    return Partitioned(zip(packet.facts["fields"], packets, strict=True))


def check_same_fields(ours: Mapping[Any, Any], theirs: Mapping[Any, Any], other: str) -> None:
    if ours.keys() != theirs.keys():
        shown = ["one field" if None in x else f"the fields {listed([*x])}" for x in (theirs, ours)]
        raise ValueError(
            f"{other} has {shown[0]}, but so far there were {shown[1]}. Nothing was added."
        )


def check_alike(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], other: str = "the other"
) -> None:
    for name, value in ours.items():
        if name in theirs and theirs[name] != value:
            raise ValueError(
                f"{name} is {_shown(theirs[name])} in {other}, but {_shown(value)} so far. It must "
                "be the same throughout. Nothing was added."
            )


def check_same_labels(ours: Labels | None, packed: Tensor | None, field: Sequence[int]) -> None:
    """Compare what `labels_fingerprint` leaves out with another state's packed labels."""
    if ours is not None and packed is not None:
        theirs, same = Labels.unpack(packed, field), Match({}, {})
        check_same_quantity("the other", theirs, "this one", ours, same, ours.stated)
        check_same_scalars("the other", theirs, "this one", ours)


def fingerprint(*tensors: Tensor | None) -> str | None:
    """A short text that tells tensors of different values apart; None if there are none."""
    present = [tensor for tensor in tensors if tensor is not None]
    digest = hashlib.sha256()
    for tensor in present:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return f"values with checksum {digest.hexdigest()[:16]}" if present else None


def labels_fingerprint(labels: Labels | None) -> str | None:
    """Of what tells cells apart, which leaves out attributes and scalar coordinates."""
    if labels is None:
        return None
    coords = {name: x._replace(attrs={}) for name, x in labels.coords.items() if x.dims}
    return f"{labels.dims} with coordinate {fingerprint(Labels(labels.sizes, coords).pack())}"


def _shown(value: object) -> str:
    return str(tuple(value) if isinstance(value, list) else value)
