"""The sums and the rank histogram behind the metrics of a raw ensemble."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cpfast.kernels import backends
from cpfast.kernels.inputs import compute_dtype
from cpfast.kernels.native import DTYPES, Matrix, Run
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.reference import is_observed
from cpfast.kernels.trials import noise

MAX_MEMBERS = 4096
_RANK_UNIT = 2.0**40
_CPU_PART = 8192


def ensemble_sums(
    members: Tensor, truth: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Sums [groups, 6], as csrc/core/ensembles.h lists them, and ranks' weights [groups, m + 1].

    `members` is [m, groups, rows, cols] and the others [groups, rows, cols], with any strides.
    Weights are from 0 to 1.
    """
    return OPERATION.call(members, truth, mask, weights)


def _cuda_part(cells: int) -> int:
    """A power of two near √cells / 4, so that the blocks and their work grow together.

    Too few blocks would leave a GPU idle, and too many would spend their time on starting.
    """
    return 1 << min(max((cells.bit_length() - 3) // 2, 3), 13)


def _by_kernel(
    run: Run, members: Tensor, truth: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, groups, rows, cols = members.shape
    cells = _cuda_part(truth.numel()) if backends.runs_cuda(truth.device) else _CPU_PART
    parts = -(-rows * cols // cells)
    sums = truth.new_empty((groups, parts, 6), dtype=torch.float64)
    steps = truth.new_empty((groups, parts, count + 2), dtype=torch.int64)
    volumes = (members[0], truth, mask, weights)
    run(
        truth,
        "ensemble_sums",
        (groups, rows, cols, parts),
        DTYPES[compute_dtype((members, truth))],
        count,
        members.stride(0),
        [Matrix(None if tensor is None else tensor[0]) for tensor in volumes],
        [0 if tensor is None else tensor.stride(0) for tensor in volumes],
        sums,
        steps,
    )
    return sums.sum(1), steps.cumsum_(2)[..., :-1].sum(1, dtype=torch.float64) / _RANK_UNIT


def _by_torch(
    members: Tensor, truth: Tensor, mask: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    count = len(members)
    weight = is_observed(truth, mask).double() * (1 if weights is None else weights)
    x, y = members.double().sort(0).values, truth.double()
    below, ties = (x < y).sum(0), (x == y).sum(0)
    ranks = torch.arange(count + 1, device=x.device).view(-1, 1, 1, 1)
    shares = ((ranks >= below) & (ranks <= below + ties)) * (weight / (ties + 1))
    offsets = x - x[count // 2]
    terms = (
        torch.ones_like(y),
        (x - y).abs().sum(0),
        (offsets * (2 * ranks[:-1] + 1 - count)).sum(0),
        (x - y).mean(0).square(),
        (offsets - offsets.mean(0)).square().sum(0),
    )
    sums = [(weight > 0).double(), *((weight * term).where(weight > 0, 0.0) for term in terms)]
    return torch.stack(sums, 1).sum((2, 3)), shares.sum((2, 3)).T.contiguous()


def _trial(device: torch.device) -> Iterator[Tensor]:
    for shape, dtype in (((19, 2, 3, 700), torch.float32), ((3, 5, 40, 9), torch.float64)):
        members = (4 * noise(*shape, dtype=dtype)).round().to(device)
        truth, luck, areas = noise(3, *shape[1:], dtype=dtype).to(device)
        yield from ensemble_sums(members, truth.round(), luck < 2, areas.abs().clamp(max=1))


OPERATION = Operation(
    "ensemble_sums",
    _trial,
    exact=False,
    operator=Operator(
        "(Tensor members, Tensor truth, Tensor? mask, Tensor? weights) -> (Tensor, Tensor)",
        _by_kernel,
        _by_torch,
    ),
)
