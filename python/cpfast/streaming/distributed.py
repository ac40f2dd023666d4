"""Sharing samples out among the ranks of `torch.distributed`, and merging what they found.

States travel as a JSON header and raw tensors, so no rank unpickles what another sent.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.errors import public

Group: TypeAlias = "dist.ProcessGroup | None"

_DTYPES = {
    str(dtype): dtype
    for dtype in (torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool)
}


class Packet(NamedTuple):
    facts: dict[str, Any]
    tensors: dict[str, Tensor]


@public
def shard(n: int, *, group: Group = None) -> range:
    """Give this process its part of the samples, so that each goes to exactly one rank.

    Use it in place of `DistributedSampler`, which repeats samples to make the parts equal, and so
    breaks the guarantee.

    Args:
        n: The number of samples over all ranks.
        group: A `torch.distributed` process group; the default one if it is left out.

    Returns:
        This rank's indices, to pass to a `DataLoader` as `sampler`. Parts may be uneven or empty.
        A single process gets them all.

    Examples:
        >>> list(cpfast.shard(4))
        [0, 1, 2, 3]
    """
    count = as_count(n, "n", least=0)
    if not _is_started():
        return range(count)
    rank, size = _place(group)
    return range(rank * count // size, (rank + 1) * count // size)


def check_ranks_alike(what: str, value: object, group: Group) -> None:
    """Raise on every rank unless all have the same `value`, which JSON must be able to hold."""

    def join(first: Packet, second: Packet) -> Packet:
        if (ours := first.facts["value"]) != (theirs := second.facts["value"]):
            raise ValueError(f"{what} must be the same on all ranks, not {ours} and {theirs}.")
        return first

    reduce_packets(Packet({"value": value}, {}), join, group)


def reduce_packets(own: Packet, join: Callable[[Packet, Packet], Packet], group: Group) -> Packet:
    """Join the ranks' packets in order, up a binary tree, and give all ranks the result."""
    rank, size = _place(group)
    wire = _Wire(group)
    step = 1
    while step < size and rank % (2 * step) == 0:
        if rank + step < size:
            own = _joined(own, wire.receive(rank + step), join, rank + step)
        step *= 2
    if rank:
        wire.send(own, rank - step)
    own = wire.broadcast(None if rank else own)
    if "refusal" in own.facts:
        raise ValueError(own.facts["refusal"])
    return own


def _joined(
    first: Packet, second: Packet, join: Callable[[Packet, Packet], Packet], rank: int
) -> Packet:
    """A refusal travels on in place of the state: raising here would leave other ranks waiting."""
    for packet in (first, second):
        if "refusal" in packet.facts:
            return packet
    try:
        return join(first, second)
    except ValueError as error:
        return Packet({"refusal": f"{error} This was found on joining rank {rank}."}, {})


def _is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _place(group: Group) -> tuple[int, int]:
    if not _is_started():
        raise ValueError(
            "torch.distributed is not started. Launch with torchrun, and call "
            "torch.distributed.init_process_group first."
        )
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("this process is not in the group. Call it only on members.")
    return rank, dist.get_world_size(group)


class _Wire:
    def __init__(self, group: Group) -> None:
        self._group = group
        # NCCL carries only CUDA tensors, and gloo sends only CPU ones.
        self._device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"

    def send(self, packet: Packet, rank: int) -> None:
        self._write(packet, lambda each: dist.send(each, group=self._group, group_dst=rank))

    def receive(self, rank: int) -> Packet:
        return self._read(lambda each: dist.recv(each, group=self._group, group_src=rank))

    def broadcast(self, packet: Packet | None) -> Packet:
        """Rank 0 gives the packet, and the others None."""

        def move(tensor: Tensor) -> None:
            dist.broadcast(tensor, group=self._group, group_src=0)

        if packet is None:
            return self._read(move)
        self._write(packet, move)
        return packet

    def _write(self, packet: Packet, move: Callable[[Tensor], object]) -> None:
        layout = {
            name: [str(tensor.dtype), tensor.shape] for name, tensor in packet.tensors.items()
        }
        header = bytearray(json.dumps([packet.facts, layout]).encode())
        length = torch.tensor([len(header)], device="cpu")
        opening = length, torch.frombuffer(header, dtype=torch.uint8)
        for tensor in (*opening, *packet.tensors.values()):
            self._carry(tensor.to(self._device).contiguous(), move)

    def _read(self, move: Callable[[Tensor], object]) -> Packet:
        def take(dtype: torch.dtype, shape: list[int]) -> Tensor:
            return self._carry(torch.empty(shape, dtype=dtype, device=self._device), move)

        header = take(torch.uint8, take(torch.int64, [1]).tolist())
        facts, layout = json.loads(header.cpu().numpy().tobytes())
        tensors = {name: take(_DTYPES[dtype], shape) for name, (dtype, shape) in layout.items()}
        return Packet(facts, tensors)

    def _carry(self, tensor: Tensor, move: Callable[[Tensor], object]) -> Tensor:
        try:
            if tensor.numel():
                move(tensor)
        except RuntimeError as error:
            raise ConnectionError(
                f"another rank has died or did not answer in time, so nothing was "
                f"merged. This rank's state is whole. ({error})"
            ) from error
        return tensor
