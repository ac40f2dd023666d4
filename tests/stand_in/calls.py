"""What Python sees of the stand-in's tensors: their device, and moves to and from it."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from cpfast.kernels.operations import OPERATIONS
from stand_in.ledger import mark, on_gpu, tensors_in

GPU = torch.device("cuda", 0)
PLACE = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
OWN_OPERATORS = {each.call: each for each in OPERATIONS if each.operator}


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _default_device():
    modes = _get_current_function_mode_stack()
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


class Calls(TorchFunctionMode):
    def __init__(self, ledger, operators, randomness):
        super().__init__()
        self.ledger, self.operators, self.randomness = ledger, operators, randomness

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = args[0] if args else None
        if name == "__get__":
            return PLACE[func.__self__] if func.__self__ in PLACE and on_gpu(first) else func(*args)
        if func in OWN_OPERATORS:
            with self:  # The dispatcher would call it where this mode is off.
                return OWN_OPERATORS[func].dispatch(*args)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._to(func, *args, **kwargs)
        if on_gpu(first) and name in ("numpy", "__array__", "tolist", "__repr__", "__format__"):
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return func(self._move(first, False), *args[1:], **kwargs)
        if on_gpu(first) and name == "__deepcopy__":
            with _disable_current_modes():
                return mark(func(*args))
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if on_gpu(first) and func in RECURRENT:
            with _disable_current_modes(), self.randomness.of_cudnn():
                return mark(func(*args, **kwargs))
        if func in _device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _default_device()  # torch's own mode for this lies below.
        return self._compute(func, name, args, kwargs)

    def _compute(self, func, name, args, kwargs):
        """Any other function, which may be given a device for its result."""
        gpu = given = any(map(on_gpu, tensors_in(args, kwargs)))
        if (device := kwargs.get("device")) is not None and str(device) != "meta":
            gpu, kwargs["device"] = is_gpu(device), "cpu"
        generator = kwargs.get("generator")
        if generator is not None and gpu != hasattr(generator, "on_gpu"):
            raise RuntimeError("Expected a generator of the same device type as the tensor")
        if name in ("tensor", "as_tensor", "new_tensor") or (gpu != given and tensors_in(args)):
            with _disable_current_modes():
                result = func(*args, **kwargs)
            if name.endswith("tensor") or on_gpu(result):
                return self._move(result, gpu)
            return mark(result) if gpu else result
        with self._making_on(gpu):
            return func(*args, **kwargs)

    @contextmanager
    def _making_on(self, gpu):
        before, self.operators.for_gpu = self.operators.for_gpu, gpu
        try:
            yield
        finally:
            self.operators.for_gpu = before

    def _to(self, func, tensor, *args, copy=False, **kwargs):
        if func is not Tensor.to:
            return self._move(tensor, func is Tensor.cuda)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == "meta":
            return tensor.to(*args, copy=copy, **kwargs)
        moved = self._move(tensor, is_gpu(device) or any(map(on_gpu, args)), non_blocking)
        return moved.to(dtype or tensor.dtype, copy=copy and moved is tensor)

    def _move(self, tensor, gpu, non_blocking=False):
        if on_gpu(tensor) == gpu:
            return tensor
        if gpu:
            self.ledger.upload(tensor.shape, non_blocking)
        elif not non_blocking:
            self.ledger.syncs.append("download")
        with _disable_current_modes():
            copy = tensor.clone()
        return mark(copy) if gpu else copy
