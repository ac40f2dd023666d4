"""The neural operators that the paper compares."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from cpfast.arguments import as_count
from cpfast.errors import public
from cpfast.forecast import neuraloperator
from cpfast.forecast.arguments import as_number, as_size, check_fits
from cpfast.forecast.randomness import Draws, seeded


@public
def build_operator(
    name: str,
    *,
    modes: Sequence[int],
    width: int,
    in_channels: int,
    out_channels: int,
    rank: float = 0.5,
    dropout: float = 0.0,
    seed: int = 0,
) -> nn.Module:
    """Build one of neuraloperator's models on the CPU, with seeded weights.

    Args:
        name: "fno" has four Fourier layers, and "tfno" stores them as Tucker factors. "uno" has
            five, with the middle ones on half the grid. They have ½, ¾, 1, ¾ and ½ of the width,
            and 1, ½, ¼, ½ and 1 of the modes.
        modes: The Fourier modes along each of 1 to 3 space axes. Modes beyond the grid hold weights
            that are never used.
        width: The hidden channels. The lifting and the projection have twice as many.
        in_channels: For a rollout, the frames of history times `out_channels`.
        out_channels: The channels of one frame.
        rank: The size of a TFNO's factors, as a share of the dense weights.
        dropout: The dropout rate in the blocks' channel MLPs.
        seed: Decides the weights. The caller's random state is not used.

    Returns:
        The untrained model.

    Examples:
        >>> model = cpfast.build_operator("fno", modes=(4,), width=4, in_channels=2, out_channels=1)
        >>> model(torch.zeros(5, 2, 16)).shape
        torch.Size([5, 1, 16])
    """
    if not isinstance(modes, Sequence) or not 1 <= len(modes) <= 3:
        raise ValueError(
            f"modes is {modes!r}. Give one number for each of 1 to 3 space axes, such as (16, 16)."
        )
    if not 0 < as_number(rank, "rank") <= 1:
        raise ValueError(f"rank is {rank}. It must be above 0 and at most 1.")
    modes = tuple(as_size(count, "an entry of modes", least=2) for count in modes)
    width = as_size(width, "width", least=2)
    channels = (
        as_size(in_channels, "in_channels"),
        as_size(out_channels, "out_channels"),
    )
    # The real FFT keeps half of the last axis's modes, and a weight is a complex number.
    layer = 8 * width**2 * math.prod(modes) // 2
    layers = 4 * rank if name == "tfno" else 4 if name == "fno" else 1
    size = round(layer * layers) + 8 * width * sum(channels)
    check_fits("the weights", size, "Lower modes or width.")
    return _build(name, modes, channels, width, 2 * width, float(rank), dropout, seed)


@public
def paper_operator(name: str, *, dropout: float = 0.0, seed: int = 0) -> nn.Module:
    """Build an operator of Table III of the paper that `cpfast study` repeats.

    It has 128 × 128 modes and a width of 16, and it maps ten frames to one. Counting complex
    weights twice, the FNO has 17,043,153 parameters, the TFNO 7,956,625 and the UNO 6,838,829. The
    paper does not give its UNO's layers. Those of `build_operator`, with a lifting and a projection
    of 256 channels, meet its count of 6.8 million.

    Args:
        name: "fno", "tfno" or "uno".
        dropout: The dropout rate in the blocks' channel MLPs.
        seed: Decides the weights.

    Returns:
        The untrained model, on the CPU.

    Examples:
        >>> cpfast.paper_operator("uno")(torch.zeros(1, 10, 16, 16)).shape
        torch.Size([1, 1, 16, 16])
    """
    return _build(name, (128, 128), (10, 1), 16, 256, 0.5, dropout, seed)


def _build(
    name: str,
    modes: tuple[int, ...],
    channels: tuple[int, int],
    width: int,
    lifting: int,
    rank: float,
    dropout: float,
    seed: int,
) -> nn.Module:
    dropout = as_number(dropout, "dropout", below=1)
    seed = as_count(seed, "seed", least=0)
    neuraloperator.load()  # Whatever its import draws must not come from the seed's stream.
    # The spectral weights are complex64 whatever the default dtype, so the others must match.
    with torch.device("cpu") as cpu, seeded(Draws.PRIVATE, cpu, seed):
        if name == "fno":
            return neuraloperator.fno(modes, channels, width, dropout).float()
        if name == "tfno":
            return neuraloperator.tfno(modes, channels, width, dropout, rank).float()
        if name == "uno":
            return neuraloperator.uno(modes, channels, width, dropout, lifting).float()
    raise ValueError(f"name is {name!r}. It must be 'fno', 'tfno' or 'uno'.")
