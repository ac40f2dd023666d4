"""CuPy's and JAX's arrays on the stand-in, with the rules by which torch can and cannot take them.

Both hold NumPy arrays. The arrays lie on card 0, and CuPy's current card is another.
"""

import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch

from stand_in.ledger import mark, on_gpu

CUDA, MANAGED = 2, 13
JaxDevice = namedtuple("JaxDevice", "id")


class Card:
    """`cupy.cuda.Device`."""

    current = 1

    def __init__(self, id):
        self.id, self._before = id, []

    def __enter__(self):
        self._before.append(Card.current)
        Card.current = self.id

    def __exit__(self, *_):
        Card.current = self._before.pop()


class GpuArray:
    def __init__(self, values, **options):
        self.values, self._options = np.asarray(values), options

    def __getattr__(self, name):
        if name not in ("shape", "ndim", "dtype", "strides", "itemsize", "any"):
            raise AttributeError(name)
        return getattr(self.values, name)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return type(self)(self.values[index], **self._options)

    def __dlpack__(self, **_):
        return self

    def as_tensor(self):
        assert min(self.strides, default=0) >= 0, "torch aborts on negative strides"
        return mark(torch.from_numpy(self.values))


class CupyArray(GpuArray):
    """Its option is `managed`."""

    device = property(lambda _: Card(0))
    __cuda_array_interface__ = property(lambda self: self.values.__array_interface__)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return MANAGED if self._options.get("managed") else CUDA, 0

    def __dlpack__(self, **_):
        assert Card.current == 0, "CuPy would order torch after the stream of another card"
        return self

    def copy(self):
        assert Card.current == 0, "CuPy would copy to another card"
        return CupyArray(self.values.copy(), **self._options)


class JaxArray(GpuArray):
    """Its options are `cards`, of which it may have several, and `replicated`."""

    is_fully_replicated = property(lambda self: self._options.get("replicated", False))
    sharding = property(lambda self: SimpleNamespace(addressable_devices=self.devices()))

    def __array__(self, *_, **__):
        return self.values.copy()

    def __dlpack_device__(self):
        if len(self.devices()) > 1:
            raise BufferError("__dlpack__ only supported for unsharded arrays.")
        return CUDA, 0

    def devices(self):
        return {*map(JaxDevice, range(self._options.get("cards", 1)))}

    def addressable_data(self, index):
        parts = 1 if self.is_fully_replicated else len(self.devices())
        return JaxArray(np.array_split(self.values, parts)[index] if parts > 1 else self.values)


def install(patch):
    """Put both libraries in `sys.modules`. Returns the list of waits for CuPy's stream."""
    waits = []

    def torch_from_dlpack(capsule, real=torch._C._from_dlpack):
        if not isinstance(capsule, GpuArray):
            return real(capsule)
        if capsule.__dlpack_device__()[0] == MANAGED:
            raise BufferError("Unsupported device_type: 13")
        return capsule.as_tensor()

    def torch_as_tensor(data, *args, real=torch.as_tensor, **kwargs):
        return real(data.as_tensor() if isinstance(data, CupyArray) else data, *args, **kwargs)

    def cupy_from_dlpack(tensor):
        assert on_gpu(tensor)
        assert Card.current == 0, "torch exports only from the current card"
        with torch._C.DisableTorchFunction():
            return CupyArray(tensor.numpy())

    stream = SimpleNamespace(synchronize=lambda: waits.append("stream"))
    cuda = SimpleNamespace(get_current_stream=lambda: stream)
    cupy = SimpleNamespace(ndarray=CupyArray, from_dlpack=cupy_from_dlpack, cuda=cuda)
    jax = SimpleNamespace(Array=JaxArray, device_put=lambda array, _: JaxArray(array.values))
    patch.setitem(sys.modules, "cupy", cupy)
    patch.setitem(sys.modules, "jax", jax)
    for module in (torch._C, torch.utils.dlpack):  # An older torch has the name in both.
        patch.setattr(module, "_from_dlpack", torch_from_dlpack, raising=False)
    patch.setattr(torch, "as_tensor", torch_as_tensor)
    return waits
