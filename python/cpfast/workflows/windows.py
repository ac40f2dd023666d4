"""Which of a model's samples belong together: those that share a frame, a date or a label."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cpfast.arrays.lazy import LazyArray
from cpfast.conformal.calibration.calibrator import Calibrator, surveys_of
from cpfast.data.trajectories import Trajectories
from cpfast.samples.identities import identities
from cpfast.samples.shared_frames import describe_frames, linked, steps_in_time, telling_hashes
from cpfast.streaming.distributed import Group, Packet, reduce_packets

_RANK_STEP = 2**40


class Windows:
    """Names the samples as they come, and at the end tells a calibrator which names are linked.

    Windows that have dates, or that all hang together, are a series in time, whose order the
    frames tell. As one cluster they would leave no band.
    """

    def __init__(self, data: Any, first: int, *, group: Group, shared: bool) -> None:
        """`first` is the row of this rank's first sample in a file. `shared` is among ranks."""
        self._own: dict[str, Tensor] = {}
        if isinstance(data, Trajectories):
            labels = LazyArray.of("data", data).labels
            self._own = identities(labels.only(labels.dims[:1]))
        elif shared:
            first = dist.get_rank(group) * _RANK_STEP
        self._next, self._group, self._shared = first, group, shared
        self._seen: list[dict[str, Tensor]] = []

    def take(self, frames: Sequence[Tensor | list[Tensor]]) -> dict[str, Tensor]:
        """A batch's `names` and `dates`, given its arrays as [n, frames, *frame], or in lists."""
        rows = torch.arange(self._next, self._next + len(frames[0]), device="cpu")
        self._next += len(rows)
        own = {"names": rows, "dates": rows.double()}
        own |= {name: values[rows] for name, values in self._own.items()}
        described = torch.cat([*map(_described, frames)], 1)
        self._seen.append({"names": own["names"], "frames": described})
        return own

    def link(self, calibrator: Calibrator[Any]) -> None:
        """All ranks call it, with the calibrator of all their samples."""
        if "dates" in self._own:
            return
        seen = _joined(*(Packet({}, batch) for batch in self._seen))
        seen = reduce_packets(seen, _joined, self._group) if self._shared else seen
        if not seen.tensors:
            return
        names, frames = (seen.tensors[name].cpu() for name in ("names", "frames"))
        clusters = linked(hashes := telling_hashes(frames), names)
        is_series = clusters is not None and not clusters.any()
        if is_series and len(names.unique()) < len(names):
            return
        keys = names if clusters is None else steps_in_time(hashes) if is_series else clusters
        for survey in surveys_of(calibrator):
            survey.rename(names, keys, are_times=is_series)


def _described(frames: Tensor | list[Tensor]) -> Tensor:
    parts = [frames] if isinstance(frames, Tensor) else [mesh[None] for mesh in frames]
    return torch.cat([*map(describe_frames, parts)])


def _joined(*packets: Packet) -> Packet:
    parts = [packet.tensors for packet in packets if packet.tensors]
    return Packet({}, {name: torch.cat([x[name] for x in parts]) for name in (parts or [{}])[0]})
