"""Users' arrays to tensors that the kernels can read, and results back to the users' kind."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from cpfast.arrays.devices import borrow, is_from, is_on_gpu, lend_to_cupy
from cpfast.labels.labels import has_names

Array = Tensor | NDArray[Any]


class HasNames(Protocol):
    """An xarray DataArray, without the import."""

    @property
    def dims(self) -> tuple[Any, ...]: ...


Data = Array | HasNames
Result: TypeAlias = Any
"""A tensor, a NumPy array or a DataArray, as the arguments were."""

KERNEL_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def as_tensor(array: object, name: str) -> Tensor:
    """Return `array` as a floating-point tensor without gradients, sharing memory if it can.

    Masked entries become NaN, and integers become a float type that holds them exactly.
    `name` is the argument's, for error messages.
    """
    if type(array) is Tensor and array.dtype in KERNEL_DTYPES and array.layout == torch.strided:
        return array.detach().resolve_neg()
    if type(array) is np.ndarray and array.dtype.char in "efd":
        return _from_numpy(array)
    array = with_own_mask(array)
    raw = as_raw_tensor(array, name)
    tensor = raw
    if raw.dtype not in KERNEL_DTYPES:
        tensor = raw.to(torch.float32 if raw.element_size() <= 2 else torch.float64)
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        tensor = tensor.masked_fill(_from_numpy(np.ma.getmaskarray(array)), torch.nan)
    if raw.dtype in (torch.int64, torch.uint64) and bool((tensor.abs() >= 2.0**53).any()):
        raise ValueError(
            f"{name} has integers of 2**53 or more, which float64 would round. "
            "Subtract an offset, or convert them to float64 yourself."
        )
    return tensor


def is_list_of_arrays(value: object) -> TypeGuard[list[Any]]:
    """Whether it is a list, tuple or object array of one or more arrays that each have an axis."""
    if not isinstance(value, (list, tuple)) and not _is_row_of_objects(value):
        return False
    return len(value) > 0 and all(map(getattr, value, repeat("ndim"), repeat(0)))


def reads_meshes(value: object) -> bool:
    """Whether it is a sequence of the user's own, which may read a mesh when it is indexed."""
    if isinstance(value, Tensor | np.ndarray | list | tuple | str | Mapping):
        return False
    is_array = any(hasattr(value, name) for name in ("shape", "__array__", "__dlpack__"))
    is_own = type(value).__module__ not in sys.stdlib_module_names
    return is_own and not is_array and hasattr(value, "__len__") and hasattr(value, "__getitem__")


def with_own_mask(array: object) -> object:
    """As one masked array if it holds or yields any, since `np.asarray` would drop their masks."""
    array = _listed(array)
    if isinstance(array, Tensor | np.ndarray) or has_names(array) or _needs_dlpack(array):
        return array
    if _differ_in_size(array):
        return array
    if isinstance(array, list | tuple):
        nested = array and isinstance(array[0], list | tuple | np.ndarray)
        parts: Any = [with_own_mask(part) for part in array] if nested else array
        return np.ma.stack(parts) if any(map(np.ma.isMaskedArray, parts)) else array
    return np.asanyarray(array) if hasattr(array, "__array__") else array


def as_raw_tensor(array: object, name: str) -> Tensor:
    """Return `array` as a dense tensor of real numbers or booleans, keeping its dtype."""
    array = _listed(array)
    if _needs_dlpack(array):
        array = _from_dlpack(array)
    if isinstance(array, Tensor):
        if array.is_complex() or array.layout != torch.strided:
            raise TypeError(
                f"{name} is a {array.layout} tensor of {array.dtype}. It must be dense "
                "and real; make complex parts channels with torch.view_as_real."
            )
        return array.detach().resolve_neg()
    refuse_fields(name, array)
    first = array[0] if isinstance(array, list | tuple) and array else array
    if has_names(first) and getattr(first, "dims", None):
        raise TypeError(
            f"{name} has dimension names, and here there are none to match them with. "
            "Where DataArrays are taken, pass each array as one; otherwise put its axes in order "
            "and pass .values."
        )
    if _differ_in_size(array):
        raise TypeError(
            f"{name} has samples of different sizes, and here they must form one array. "
            "A band or a monitor takes such meshes if it was made from meshes of different sizes, "
            "or with meshes=True."
        )
    if isinstance(array, list | tuple) and _has_only_tensors(array):
        return _stacked(array, name)
    try:
        values = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        _refuse_uneven_lists(array, name)
        raise TypeError(
            f"{name} is a {type(array).__name__} that does not form one array ({error}). "
            "Pass a tensor or a NumPy array."
        ) from error
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        _refuse_uneven_lists(array, name)
        advice = " If it holds numbers, use .astype(float)." if values.dtype == object else ""
        raise TypeError(
            f"{name} is a {type(array).__name__} of dtype {values.dtype}. Pass a tensor "
            f"or a NumPy array of real numbers, up to 64 bits wide.{advice}"
        )
    return _from_numpy(values)


def refuse_fields(name: str, array: object) -> None:
    if isinstance(array, Mapping):
        raise TypeError(
            f"{name} is a {type(array).__name__} of several fields, and here there is only one. "
            "Pass that one, as in dataset['sst']."
        )


def like(result: Tensor, original: Any) -> Array:
    """Return `result` as a tensor or a CuPy array if `original` is one, and else as NumPy's."""
    if not isinstance(original, Tensor):
        if is_from("cupy", "ndarray", original):
            return lend_to_cupy(result, original.device)
        return on_host(result)
    if original.is_mps and not result.is_mps:
        return (result.float() if result.dtype == torch.float64 else result).to(original.device)
    return result


def on_host(array: Any) -> Any:
    """A tensor or another library's array as NumPy's, and anything else as it is."""
    array = _from_dlpack(array) if _needs_dlpack(array) else array
    if not isinstance(array, Tensor):
        return array
    # NumPy has no bfloat16.
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)


def for_kernels(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no float64 to sum in, so their tensors are worked on by the CPU."""
    return tensor.cpu() if tensor.is_mps else tensor


def _is_row_of_objects(value: object) -> TypeGuard[NDArray[np.object_]]:
    """NumPy keeps arrays of different sizes in one of these."""
    return type(value) is np.ndarray and value.dtype == object and value.ndim == 1


def _listed(array: object) -> object:
    return [*array] if isinstance(array, np.ndarray) and is_list_of_arrays(array) else array


def _refuse_uneven_lists(array: object, name: str) -> None:
    if not isinstance(array, list | tuple) and not _is_row_of_objects(array):
        return
    if len({len(part) for part in array if isinstance(part, list | tuple)}) > 1:
        raise TypeError(
            f"{name} is a sequence of Python lists of different lengths. If these are "
            f"meshes, make each one an array, as in [np.asarray(each) for each in {name}]."
        ) from None


def _differ_in_size(array: object) -> bool:
    return is_list_of_arrays(array) and len({tuple(part.shape) for part in array}) > 1


def _has_only_tensors(value: object) -> bool:
    """Whether it is a tensor or another library's array, or lists of nothing else."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_has_only_tensors, value))
    return isinstance(value, Tensor) or _needs_dlpack(value)


def _stacked(arrays: Sequence[object], name: str) -> Tensor:
    tensors = [as_raw_tensor(part, name) for part in arrays]
    if len(shapes := sorted({tuple(tensor.shape) for tensor in tensors})) > 1:
        _refuse_uneven_lists(arrays, name)
        raise TypeError(
            f"{name} has entries of shapes {shapes[0]} and {shapes[1]}, which do not form "
            "one array."
        )
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ValueError(
            f"{name} has tensors on {' and '.join(sorted(devices))}. Move them to one "
            "device with .to()."
        )
    return torch.stack(tensors)


def _needs_dlpack(array: Any) -> bool:
    """Whether `array` is another library's, and NumPy would copy it to the host or not take it."""
    if isinstance(array, Tensor | np.ndarray) or not hasattr(array, "__dlpack__"):
        return False
    for_numpy = hasattr(array, "__array__") and str(getattr(array, "dtype", "")) != "bfloat16"
    return is_on_gpu(array) or not for_numpy


def _from_dlpack(array: Any) -> Tensor:
    if is_from("jax", "Array", array):
        array = _unsharded(array)
    if is_on_gpu(array):
        return borrow(array)
    # torch would abort on negative strides, and NumPy refuses bfloat16.
    with suppress(BufferError, RuntimeError):
        return _from_numpy(np.from_dlpack(array))
    return from_dlpack(array)


def _unsharded(array: Any) -> Any:
    """A JAX array on the first of its devices, since DLPack describes memory on one."""
    if len(array.devices()) == 1:
        return array
    first = min(array.sharding.addressable_devices, key=lambda device: device.id)
    whole = array.addressable_data(0) if array.is_fully_replicated else array
    return sys.modules["jax"].device_put(whole, first)


def _from_numpy(values: NDArray[Any]) -> Tensor:
    shareable = (
        values.dtype.isnative
        and values.flags.aligned
        and all(stride >= 0 and stride % values.itemsize == 0 for stride in values.strides)
    )
    if not shareable:
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    if not values.flags.writeable:
        # torch would warn, and warning filters are shared by threads. Nothing writes to an input.
        interface = values.__array_interface__ | {"data": (values.ctypes.data, False)}
        values = np.asarray(SimpleNamespace(__array_interface__=interface, owner=values))
    return torch.from_numpy(values)
