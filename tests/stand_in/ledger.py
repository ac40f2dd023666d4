"""Which tensors are on the stand-in, and the record of what it was made to do."""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Ledger:
    """Each list names its events. A launch is one operator or kernel, which reads each of its
    operands once and writes each result once: that is how `bytes` are counted."""

    launches: list = field(default_factory=list)
    uploads: list = field(default_factory=list)
    syncs: list = field(default_factory=list)
    bytes: int = 0
    emulated_rows: float = math.inf
    """A layer's kernel on more rows than this is counted, but leaves its result unwritten."""
    leaky_fft: bool = False
    """Whether the part of a spectrum that is not Hermitian reaches the inverse."""
    _last_use: dict = field(default_factory=dict)
    """For the address of each storage, how many waits came before its latest launch."""

    def launch(self, name, tensors):
        self.launches.append(name)
        self._last_use |= {each.untyped_storage().data_ptr(): len(self.syncs) for each in tensors}
        self.bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)

    def upload(self, shape, non_blocking=False):
        self.uploads.append(tuple(shape))
        if not non_blocking:
            self.syncs.append("upload")

    def may_be_using(self, array):
        """Whether a launch on a NumPy array's memory has not been waited for."""
        start = array.ctypes.data
        queued = (at for at, waits in self._last_use.items() if waits == len(self.syncs))
        return any(start <= at < start + array.nbytes for at in queued)

    def clear(self):
        self._last_use = {}
        self.launches, self.uploads, self.syncs, self.bytes = [], [], [], 0


def tensors_in(*values):
    """Called several times for each operator, for which torch's `tree_leaves` is too slow."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def on_gpu(value):
    with torch._C.DisableTorchFunction():
        stored = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
        return stored and hasattr(value.untyped_storage(), "on_gpu")


def mark(values):
    with torch._C.DisableTorchFunction():
        for each in tensors_in(values):
            each.untyped_storage().on_gpu = True
    return values
