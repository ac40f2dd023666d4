"""When the kernels can stand in for torch, and how closely they must agree with it."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpfast.forecast.fast.capture.graph import mapped

TOLERANCE = 1e-5
"""The relative error up to which the kernels agree with torch."""
_PRODUCTS = {
    torch.conv1d, torch.conv2d, torch.conv3d, functional.linear, torch.einsum, torch.tensordot,
    torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__,
}  # fmt: skip
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def difference(compute: Callable[[], Tensor], expected: Tensor) -> float:
    """The relative error of a result, leaving out failed samples; inf if it cannot be computed."""
    try:
        found, expected = (values.nan_to_num(0, 0, 0) for values in (compute(), expected))
        return float((found.sub_(expected).norm() / expected.norm()).nan_to_num(1, 1))
    except RuntimeError:  # cuFFT, cuBLAS and cuDNN each have their own words for a lack of memory.
        return math.inf


def are_equal(copy: Tensor, tensor: Tensor) -> bool:
    """Whether a tensor has the values that a copy of it has kept.

    Only the values can tell. torch does not count writes through `.data` or NumPy, nor those of
    fused optimisers and of running statistics.
    """
    if copy.dtype is tensor.dtype is torch.complex64 and not tensor.is_conj():
        return torch.equal(copy.view(torch.int64), tensor.view(torch.int64))  # Twice as fast.
    return torch.equal(copy, tensor)


def noise(shape: Sequence[int], device: torch.device, number: int = 0) -> Tensor:
    """Seeded noise, which is another for each `number`.

    It reaches every mode and both sides of each activation, where data may be zero or NaN.
    """
    size, block = math.prod(shape), _noise_block(number)
    return block.repeat(size // len(block) + 1)[:size].view(*shape).to(device)


@lru_cache(maxsize=4)
def _noise_block(number: int) -> Tensor:
    # Repeating is quicker than drawing, and with a prime length no two lines of a grid are equal.
    generator = torch.Generator().manual_seed(number)
    return torch.randn(8191, generator=generator, dtype=torch.float32, device="cpu")


def failed_rows(field: Tensor, space: Sequence[int]) -> Tensor | None:
    """Which rows of a spectral kernel's result are not finite, if any are.

    The kernel spreads such a value along whole lines and to all channels. So each one shows in
    the first channel, on a face of the grid.
    """
    grid = field[..., 0].unflatten(1, space)
    sides = [grid.narrow(1 + axis, 0, 1).flatten(1) for axis in range(len(space))]
    faces = torch.cat(sides, 1) if len(sides) > 1 else sides[0]
    return None if math.isfinite(faces.sum()) else ~faces.isfinite().all(1)


def rounding_flags() -> Hashable:
    """The settings that decide whether torch rounds products to TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # From torch 2.9, reading the older flags may be an error.
        return cudnn.enabled, cudnn.conv.fp32_precision, matmul.fp32_precision
    return cudnn.enabled, cudnn.allow_tf32, matmul.allow_tf32


class ExactProducts(TorchFunctionMode):
    """Forms the products of a float32 model in float64, so that none is rounded to TF32.

    torch's own flags for that are shared by all threads, but a mode belongs to one.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        args, kwargs = mapped(_widened, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result.to(_NARROWER.get(result.dtype, result.dtype))


def _widened(value: object) -> object:
    return value.to(_WIDER.get(value.dtype, value.dtype)) if isinstance(value, Tensor) else value
