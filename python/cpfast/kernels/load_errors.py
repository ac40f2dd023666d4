"""Why the CUDA kernels do not load on a GPU, and the cure, in words."""

import re
from collections.abc import Sequence

# The kernels' __grid_constant__ parameters need Volta.
_OLDEST_CARD = 70
_OLD_DRIVER = (
    "cudaErrorInsufficientDriver",
    "cudaErrorCallRequiresNewerDriver",
    "cudaErrorUnsupportedPtxVersion",
)
_NO_CODE = (
    "cudaErrorNoKernelImageForDevice",
    "cudaErrorInvalidDeviceFunction",
    "cudaErrorJitCompilerNotFound",
    "cudaErrorJitCompilationDisabled",
)
# What a driver says of code in a format that is newer than itself.
_UNREADABLE = ("cudaErrorInvalidKernelImage", "cudaErrorInvalidPtx")


def dotted(version: int) -> str | None:
    """From CUDA's 1000 · major + 10 · minor, which is 0 where there is no driver."""
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


def foreseen_error(*, card: int, driver: int, runtime: int, built: Sequence[str]) -> str:
    """CUDA's name for what loading a kernel would give, or "". Trying it would open a context."""
    if driver // 1000 < runtime // 1000:
        return "cudaErrorInsufficientDriver"
    targets = [re.fullmatch(r"(\d+)[af]?(-real|-virtual)?", target) for target in built]
    if not all(targets):  # CMake also takes "all" and "native".
        return ""
    older = [(int(target[1]), target[2]) for target in targets if target and int(target[1]) <= card]
    if any(number // 10 == card // 10 and kind != "-virtual" for number, kind in older):
        return ""
    if all(kind == "-real" for _, kind in older):
        return "cudaErrorNoKernelImageForDevice"
    return "cudaErrorUnsupportedPtxVersion" if driver < runtime else ""


def explain(error: str, *, card: int, driver: int, runtime: int, built: Sequence[str]) -> str:
    """`error` is CUDA's name for what loading a kernel gave, and `card` is 86 for an sm_86."""
    if card < _OLDEST_CARD:
        return f"the card is sm_{card}, but the kernels need a card of sm_{_OLDEST_CARD} or later"
    if error in _OLD_DRIVER or (error in _UNREADABLE and driver < runtime):
        return (
            f"the NVIDIA driver supports CUDA {dotted(driver)}, but the kernels were built with "
            f"CUDA {dotted(runtime)}. Update the driver, or install a cpfast built with an older "
            "CUDA"
        )
    if error in _NO_CODE:
        return (
            f"the card is sm_{card}, but the kernels were built for {', '.join(built)}. Reinstall "
            f"from source with CUDAARCHS={card} and an nvcc that supports it"
        )
    return f"CUDA reports {error}. Check the driver and the device with nvidia-smi"
