"""Getting memory, and getting values to a GPU and back, with as few waits as possible."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

_HUGE_PAGE = 2**21
_LIBC = ctypes.CDLL(None) if hasattr(mmap, "MADV_HUGEPAGE") else None
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux to back a large new CPU tensor with huge pages, as NumPy does for its arrays.

    Taking it in small pages can cost more than the kernel that fills it, and slows later reads.
    """
    in_memory = type(fresh) is Tensor and fresh.is_cpu  # A traced tensor has none.
    if in_memory and fresh.nbytes >= 2 * _HUGE_PAGE and _LIBC is not None:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.data_ptr() + skipped), fresh.nbytes - skipped
        _LIBC.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return fresh


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for all that the GPU has queued."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # Pinned memory would be read later, by when its owner may have changed it.
    return tensor.to(device, non_blocking=not tensor.is_pinned())


def is_from(library: str, kind: str, array: object) -> bool:
    """Whether `array` is of a library's class, without importing that library."""
    return isinstance(array, getattr(sys.modules.get(library), kind, ()))


def is_on_gpu(array: Any) -> bool:
    """For an array that offers DLPack."""
    if is_from("jax", "Array", array):
        array = array.addressable_data(0)  # JAX names no device for one that lies on several.
    try:
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    except (BufferError, TypeError):  # DLPack has no word for its device, or for its values.
        return False


def borrow(array: Any) -> Tensor:
    """Another library's GPU array, as a tensor that shares its memory if torch can.

    The owner knows nothing of torch's stream, and may overwrite the memory once it is handed back.
    So when the last view of the tensor goes, the host waits for the kernels that may still read it.
    """
    kind, index = array.__dlpack_device__()
    device, is_cupy = torch.device("cuda", index), is_from("cupy", "ndarray", array)
    # CuPy copies to its current card, and orders its exports after that card's stream.
    with array.device if is_cupy else nullcontext():
        if is_cupy and any(step < 0 or step % array.itemsize for step in array.strides):
            array = array.copy()
        if kind == _DLPACK_MANAGED:
            # torch takes this only through the CUDA array interface, where it ignores the stream.
            torch.cuda.synchronize(device)
            tensor = torch.as_tensor(array, device=device)
        else:
            tensor = from_dlpack(array)
    _hold_until_done(tensor, torch.cuda.current_stream(device), array)
    return tensor


def lend_to_cupy(result: Tensor, card: Any) -> Any:
    """As a CuPy array on `card`, whose memory torch reuses only once CuPy's stream is done."""
    cupy, result = sys.modules["cupy"], result.to(f"cuda:{card.id}")
    with card, torch.cuda.device(card.id):  # torch exports only from its current card.
        _hold_until_done(result, cupy.cuda.get_current_stream())
        return cupy.from_dlpack(result)


def _hold_until_done(tensor: Tensor, stream: Any, owner: object = None) -> None:
    """Wait for `stream` before the tensor's memory, or its owner, is let go."""
    weakref.finalize(tensor.untyped_storage(), lambda _: stream.synchronize(), owner)


class ValueChecks:
    """Checks of arguments' values that ride on the one wait that a call has anyway.

    Whoever makes one must `read` from it before returning a result.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[], None]]] = []

    def add(self, suspect: Tensor, refuse_if_bad: Callable[[], None]) -> None:
        """`refuse_if_bad` is called if the scalar `suspect` is true: at once on the CPU."""
        if not suspect.is_cpu:
            self._waiting.append((suspect, refuse_if_bad))
        elif suspect:
            refuse_if_bad()

    def read(self, values: Tensor | None = None) -> Any:
        """Make the checks, and return `values.tolist()` for a scalar or a vector."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return None if values is None else values.tolist()
        parts = [suspect for suspect, _ in waiting] + ([] if values is None else [values])
        numbers = torch.cat([part.to(parts[-1]).view(-1) for part in parts]).tolist()
        for suspected, (_, refuse_if_bad) in zip(numbers, waiting, strict=False):
            if suspected:
                refuse_if_bad()
        return numbers[-1] if values is not None and not values.ndim else numbers[len(waiting) :]
