"""CUDA's rules for torch's operators, and their costs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from stand_in.ledger import mark, on_gpu, tensors_in

# The host waits for these, to learn a value or the size of the result.
SYNCS = {
    "_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select",
    "_unique2", "unique_dim", "unique_consecutive", "bincount",
}  # fmt: skip
FREE = {"_unsafe_view", "set_", "resize_", "lift_fresh"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "baddbmm_", "mv", "dot"}


class Operators(TorchDispatchMode):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger
        self.for_gpu = False
        """Whether the torch function being run makes its new tensors on the GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, func.overloadpacket.__name__, args, kwargs or {})

    def _run(self, func, name, args, kwargs):
        inputs = tensors_in(args, kwargs)
        if not (any(map(on_gpu, inputs)) if inputs else self.for_gpu):
            return func(*args, **kwargs)
        if name == "copy_" and on_gpu(args[0]) != on_gpu(args[1]):
            non_blocking = any(args[2:])
            if on_gpu(args[0]):
                self.ledger.upload(args[1].shape, non_blocking)
            elif not non_blocking:
                self.ledger.syncs.append("download")
            return func(*args, **kwargs)
        self._refuse(name, args, kwargs, inputs)
        if _takes_tf32(name):
            sums = int("add" in name)  # What a product is added to is not rounded.
            args = (*args[:sums], *tree_map_only(torch.Tensor, _as_tf32, args[sums:]))
        result = func(*args, **kwargs)
        if name == "_fft_c2r" and self.ledger.leaky_fft:
            result += _leak(*args)
        if name in SYNCS:
            self.ledger.syncs.append(name)
        elif not (func.is_view or name in FREE or "empty" in name):
            self.ledger.launch(
                name, tensors_in(result, args[name in ("copy_", "zero_", "fill_") :])
            )
        return mark(result)

    def _refuse(self, name, args, kwargs, inputs):
        if name in INDEXING:
            for index in tensors_in(args[1]):
                if not on_gpu(index):
                    self.ledger.upload(index.shape)
                elif index.dtype == torch.bool:
                    self.ledger.syncs.append("boolean index")
            inputs = tensors_in(args[0], args[2:])
        written = args[0] if name.endswith("_") or name in INDEXING else None
        if any(not on_gpu(each) and (each.ndim or each is written) for each in inputs):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if torch.are_deterministic_algorithms_enabled() and _is_nondeterministic(name, args):
            raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
        if name in MATRIX_PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            raise NotImplementedError(f"{name} is not implemented for integers on CUDA")


def _is_nondeterministic(name, args):
    """In any supported version of torch. A median needs a dimension, and a bincount weights."""
    if name in ("median", "nanmedian", "bincount"):
        return len(args) > 1 and args[1] is not None
    return name in ("kthvalue", "histc", "put_")


def _takes_tf32(name):
    if name == "convolution" and torch.backends.cudnn.enabled:
        return torch.backends.cudnn.allow_tf32
    product = name == "convolution" or name in MATRIX_PRODUCTS
    if hasattr(torch.backends, "fp32_precision"):  # From torch 2.9.
        return product and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return product and torch.backends.cuda.matmul.allow_tf32


def _as_tf32(values):
    if values.dtype == torch.complex64:
        return torch.view_as_complex(_as_tf32(torch.view_as_real(values.resolve_conj())))
    if values.dtype != torch.float32:
        return values
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _leak(spectrum, dims, normalisation, size):
    aten = torch.ops.aten
    hermitian = aten._fft_r2c(aten._fft_c2r(spectrum, dims, 2, size), dims, 0, True)
    return aten._fft_c2r(1j * (spectrum - hermitian), dims, normalisation, size)
