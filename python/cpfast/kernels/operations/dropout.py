"""Dropout whose masks are a function of a key, a draw and a place; see csrc/core/masks.h."""

import itertools
from collections.abc import Iterator
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import native
from cpfast.kernels.operation import Operation, Operator
from cpfast.kernels.trials import noise

_GOLDEN = 0x9E3779B97F4A7C15
_WORD = 2**32 - 1
MAX_PLACES = 2**32


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    RELU = 2
    SILU = 3
    TANH = 4

    def __call__(self, values: Tensor) -> Tensor:
        return values if self is Activation.NONE else getattr(functional, self.name.lower())(values)


def split(keys: Tensor, index: Tensor | int) -> Tensor:
    """The key numbered `index` among those that descend from each of the int64 `keys`."""
    x = keys + (_signed(index * _GOLDEN) if isinstance(index, int) else index * _signed(_GOLDEN))
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def dropout(
    values: Tensor, keys: Tensor, draw: int, rate: float, activation: Activation = Activation.NONE
) -> Tensor:
    """Activate and mask `values`, [rows, points, channels], with one of `keys` for each row."""
    if values.shape[1] * values.shape[2] > MAX_PLACES:
        raise ValueError(
            f"dropout: one rollout has {values[0].numel()} values in a layer. "
            f"It can have at most {MAX_PLACES}."
        )
    if values.dtype != torch.float32:
        kept = dropout(values.new_ones(values.shape, dtype=torch.float32), keys, draw, rate) > 0
        return activation(values) * kept * _scale(rate)
    return OPERATION.call(values, keys, int(activation), draw, rate)


def _by_kernel(
    run: native.Run, values: Tensor, keys: Tensor, activation: int, draw: int, rate: float
) -> Tensor:
    result = values.new_empty(values.shape)
    if values.numel() > 0:
        inputs = (values.contiguous(), keys.contiguous())
        run(values, "dropout", *values.shape, *inputs, activation, draw, rate, result)
    return result


def _by_torch(values: Tensor, keys: Tensor, activation: int, draw: int, rate: float) -> Tensor:
    masked = Activation(activation)(values) * _kept(values, keys, draw, rate) * _scale(rate)
    return masked.contiguous()


def _kept(values: Tensor, keys: Tensor, draw: int, rate: float) -> Tensor:
    _, points, channels = values.shape
    state = split(keys, draw).view(-1, 1, 1)
    places = torch.arange(points * channels, device=values.device).view(channels, points).T
    x = (places + state) & _WORD
    x = ((x ^ (x >> 17)) * 0xED5AD4BB) & _WORD
    x = ((x ^ (x >> 11) ^ _shifted(state, 32)) * 0xAC4C1B51) & _WORD
    x = ((x ^ (x >> 15)) * 0x31848BAB) & _WORD
    return x >> 8 >= int(rate * 2**24)


def _scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


# torch has no arithmetic on uint64, but int64 wraps to the same bits.
def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _trial(device: torch.device) -> Iterator[Tensor]:
    keys = torch.tensor([1, -(2**63), 2**40], device=device)
    for shape, activation in itertools.product([(2051, 1), (37, 5), (131, 19)], Activation):
        yield dropout(noise(3, *shape).to(device), keys, 5 << 32, 0.25, activation)


OPERATION = Operation(
    "dropout",
    _trial,
    exact=False,
    operator=Operator(
        "(Tensor values, Tensor keys, int activation, SymInt draw, float rate) -> Tensor",
        _by_kernel,
        _by_torch,
    ),
)
