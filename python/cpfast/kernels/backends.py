"""Which implementation serves a device: the CPU kernels, the CUDA kernels or plain PyTorch."""

import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch  # First, so that _cpu shares torch's OpenMP runtime.

import cpfast.kernels._cpu as _cpu
from cpfast.errors import warn
from cpfast.kernels.load_errors import explain, foreseen_error
from cpfast.torch_private import current_stream, enter_device, restore_device


def _default_isa() -> str:
    supported = _cpu.instruction_sets()
    wanted = os.environ.get("CPFAST_ISA", "").lower() or supported[-1]
    if wanted not in supported:
        raise ValueError(
            f"CPFAST_ISA is {wanted!r}, but this processor and build offer only "
            f"{', '.join(supported)}."
        )
    return wanted


@dataclass(frozen=True)
class Choices:
    """What is normally chosen automatically. Tests, checks and benchmarks set it with `forced`."""

    isa: str = field(default_factory=_default_isa)
    algorithm: str = "auto"
    """Taken by the operations that have it, on the shapes that it can serve."""
    thresholds: Mapping[str, int] = field(default_factory=dict)
    """Replacements for the CUDA planner's thresholds."""
    reference: bool = False
    emulator: ModuleType | None = None
    """A build of the CUDA module that runs on CPU tensors."""
    ran: list[str] | None = None
    """Receives the algorithm of each native call."""


choices = ContextVar("cpfast_choices", default=Choices())  # noqa: B039 (it is frozen)


@contextmanager
def forced(**changes: Any) -> Iterator[None]:
    token = choices.set(Choices(**{**vars(choices.get()), **changes}))
    try:
        yield
    finally:
        choices.reset(token)


@functools.cache
def cuda_module() -> ModuleType | None:
    """The CUDA kernels, or None if this build has none."""
    try:
        return importlib.import_module(f"{__package__}._cuda")
    except ModuleNotFoundError:
        return None


def why_unusable(index: int, *, load: bool = True) -> str | None:
    """Why the kernels cannot run on this CUDA device and what to do about it, or None.

    Without `load` it goes by the versions alone, and takes none of the device's memory.
    """
    if torch.version.hip:  # ROCm's devices are called "cuda" too.
        return "the kernels serve only NVIDIA's GPUs, and this torch is built for AMD's"
    module = cuda_module()
    if module is None:
        return (
            "this build of cpfast has no CUDA kernels. Install a CUDA wheel, or reinstall with "
            "nvcc on the PATH and CPFAST_CUDA=ON"
        )
    if not (driver := module.driver_version()):
        return "no NVIDIA driver was found. Install one"
    major, minor = torch.cuda.get_device_capability(index)
    facts = {"card": 10 * major + minor, "driver": driver}
    facts |= {"runtime": module.runtime_version(), "built": module.architectures()}
    error = module.obstacle(index) if load else foreseen_error(**facts)
    return explain(error, **facts) if error else None


@functools.cache
def _cuda_is_usable(index: int) -> bool:
    with torch.cuda.device(index):
        cause = why_unusable(index)
    if cause:
        warn(
            f"cpfast uses its slower PyTorch code on cuda:{index}, with the same results: {cause}.",
            RuntimeWarning,
        )
    return not cause


def has_native(device: torch.device) -> bool:
    if choices.get().reference:
        return False
    return device.type == "cpu" or (device.type == "cuda" and _cuda_is_usable(device.index))


def runs_cuda(device: torch.device) -> bool:
    """Whether the CUDA kernels serve `device`, on a GPU or under the emulator."""
    return has_native(device) and module_for(device) is not _cpu


def module_for(device: torch.device) -> Any:
    """The native module of a device that has one."""
    return cuda_module() if device.type == "cuda" else choices.get().emulator or _cpu


def launch(device: torch.device, operation: str, *arguments: object) -> None:
    """Run a native operation on `device`. On CUDA it is queued on the current stream."""
    chosen, module = choices.get(), module_for(device)
    kernel = getattr(module, operation)
    if module is _cpu:
        ran = kernel((chosen.isa, torch.get_num_threads(), chosen.algorithm), *arguments)
    elif module is chosen.emulator:
        ran = kernel(_cuda_context(device, chosen), *arguments)
    else:
        before = enter_device(device.index)
        try:
            ran = kernel(_cuda_context(device, chosen), *arguments)
        finally:
            restore_device(before)
    if chosen.ran is not None:
        chosen.ran.append(ran)


def _cuda_context(device: torch.device, chosen: Choices) -> tuple[object, ...]:
    # torch's allocator reuses a freed block only in stream order, so these may go with the context.
    workspaces = []

    def allocate(size: int) -> int:
        workspaces.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspaces[-1].data_ptr()

    stream = current_stream(device)
    return (device.index or 0, stream, allocate, chosen.algorithm, dict(chosen.thresholds))
