"""The Navier-Stokes data set of Li et al. (2020), generated once and kept as HDF5."""

import json
import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from cpfast.arguments import as_count
from cpfast.data import navier_stokes
from cpfast.data.layouts import KIND, VERSION
from cpfast.data.limits import check_disk, check_shape
from cpfast.data.opening import open_trajectories
from cpfast.data.trajectories import Trajectories
from cpfast.errors import public, warn
from cpfast.forecast.arguments import check_fits
from cpfast.progress import progress_bar
from cpfast.storage.files import PathLike, StoredFile, check_writable, create_stored

_MAX_RESOLUTION = 4096
# Cells in a batch: what stays in a CPU's cache, and what keeps a GPU busy.
_CPU_BATCH_CELLS, _GPU_BATCH_CELLS = 2**15, 2**21
_SOLVER_FIELDS = 32  # About how many float32 fields the solver holds for each sample.
# At this edge share, the flow is about 2% from a much finer solve: benchmarks/resolution.py.
_RESOLVED_EDGE_SHARE = 0.025
_EDGE_SCATTER = 0.015  # How far that of a single resolved sample may lie above the mean.
_FINEST_DEFAULT = 256


@public
def generate_navier_stokes(
    path: PathLike,
    samples: int,
    *,
    resolution: int = 64,
    frames: int = 20,
    viscosity: float = 1e-4,
    seed: int = 0,
    solve_resolution: int | None = None,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Trajectories:
    """Write forced two-dimensional turbulence to `path`, and open it.

    The flow is that of Li et al. (2020). By default it is solved on a grid that resolves it, to
    within about 2% of a much finer solve. Where the solver's grid falls short, there is a warning.

    Args:
        path: The HDF5 file to write. One that already has the same settings is reused.
        samples: The number of trajectories.
        resolution: The cells along each side of the periodic square.
        frames: The number of frames, which are taken at t = 1, ..., frames.
        viscosity: The kinematic viscosity. A lower one gives a more turbulent flow.
        seed: A sample depends on this and on its index, not on how many are asked for.
        solve_resolution: A multiple of `resolution`, to solve on that finer grid and subsample. The
            default follows the viscosity and the frames, up to 256. For 20 frames it is at least 64
            at a viscosity of 1e-4, and 203 at 1e-5. Twice the grid takes 8 times as long.
        device: Where to solve. The default is a GPU if there is one.
        overwrite: Whether to replace a file that has other settings or is damaged.
        progress: Whether to show a bar. The default shows one on a terminal only.

    Returns:
        The vorticity, [samples, frames, 1, resolution, resolution].

    Raises:
        FileExistsError: Another file is at `path`, and `overwrite` is false.

    Examples:
        >>> with cpfast.generate_navier_stokes("flow.h5", 2, frames=3) as data:
        ...     data.shape
        (2, 3, 1, 64, 64)
    """
    resolution = as_count(resolution, "resolution", least=navier_stokes.MIN_RESOLUTION)
    settings: dict[str, Any] = {
        "equation": "navier_stokes",
        "samples": as_count(samples, "samples"),
        "resolution": resolution,
        "frames": as_count(frames, "frames"),
        "viscosity": navier_stokes.as_viscosity(viscosity),
        "seed": as_count(seed, "seed", least=0),
    }
    if solve_resolution is None:
        needed = _resolving_grid(settings["viscosity"], settings["frames"])
        solve_resolution = resolution * -(-needed // resolution)
    settings["solve_resolution"] = _solver_grid(solve_resolution, resolution)
    shape = (settings["samples"], settings["frames"], resolution, resolution)
    check_shape("the data set", (*shape[:2], 1, *shape[2:]))
    if Path(path).is_file():
        difference = _difference(path, settings, read=overwrite)
        if difference is None:
            return _opened(path, settings)
        if not overwrite:
            raise FileExistsError(
                f"{path} already exists, {difference}. Choose another name, or replace "
                "it with overwrite=True (--overwrite on the command line)."
            )
    check_writable(path, overwrite=overwrite)
    target = _as_device(device)
    _check_batch(settings, target)
    check_disk(
        f"the data set {list(shape)}",
        4 * math.prod(shape),
        Path(path).resolve().parent,
        "Ask for fewer samples or frames, or a lower resolution.",
    )
    with create_stored(path, KIND, VERSION, overwrite=overwrite, lazy=["vorticity"]) as file:
        file.attrs["metadata"] = json.dumps(settings)
        vorticity = file.create_dataset("vorticity", shape, np.float32)
        for dimension, label in zip(vorticity.dims, ("sample", "time", "x", "y"), strict=True):
            dimension.label = label
        file.attrs["edge_share"] = _fill(file, settings, target, progress)
    return _opened(path, settings)


def _opened(path: PathLike, settings: dict[str, Any]) -> Trajectories:
    """With a warning if the file says that its flow is not resolved."""
    with h5py.File(path, locking=False) as file:
        edge_share = file.attrs.get("edge_share", 0.0)
    if edge_share > _RESOLVED_EDGE_SHARE + _EDGE_SCATTER / math.sqrt(settings["samples"]):
        grid = settings["solve_resolution"]
        warn(
            f"a grid of {grid} × {grid} does not resolve this flow, at viscosity "
            f"{settings['viscosity']:g}. Its finest scales reach {edge_share:.1%} of its "
            "RMS, so expect frames to differ from a finer solve by a similar share. Raise "
            "solve_resolution (--solve-factor in a study) or the viscosity."
        )
    return open_trajectories(path)


def _resolving_grid(viscosity: float, frames: int) -> int:
    """The finest scale goes as the root of the viscosity over the strain, which grows at first."""
    strain = min(max(frames, 5), 40) / 20
    grid = 64 * math.sqrt(1e-4 * strain / viscosity) if viscosity else math.inf
    return math.ceil(min(max(grid, 1), _FINEST_DEFAULT))


def _solver_grid(solve_resolution: int, resolution: int) -> int:
    grid = as_count(solve_resolution, "solve_resolution")
    name = "resolution" if grid == resolution else "solve_resolution"
    if grid % resolution:
        raise ValueError(f"{name} is {grid}. It must be a multiple of resolution, {resolution}.")
    if grid > _MAX_RESOLUTION:
        raise ValueError(f"{name} is {grid}. It must be at most {_MAX_RESOLUTION}.")
    return grid


def _as_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA.
        raise ValueError(
            f"device is {device!r}, which this PyTorch cannot use. Pass 'cpu', or "
            "'cuda' on a machine with a GPU."
        ) from error


def _batch_size(grid: int, device: torch.device) -> int:
    return max(1, (_CPU_BATCH_CELLS if device.type == "cpu" else _GPU_BATCH_CELLS) // grid**2)


def _check_batch(settings: dict[str, Any], device: torch.device) -> None:
    """The solver keeps every frame of a batch, on its own grid."""
    frames, grid = settings["frames"], settings["solve_resolution"]
    size = 4 * _batch_size(grid, device) * (frames + _SOLVER_FIELDS) * grid**2
    check_fits(
        f"solving {frames:,} frames at resolution {grid}",
        size,
        "Ask for fewer frames or a lower resolution.",
        device,
    )


def _difference(path: PathLike, settings: dict[str, Any], *, read: bool) -> str | None:
    """Say how the file differs from the one that `settings` would give, if it does.

    With `read`, every value of a file with those settings is checked too.
    """
    try:
        with open_trajectories(path) as existing:
            found = existing.metadata
            if read and found.items() >= settings.items():
                for sample in range(len(existing)):
                    existing[sample]
    except (ValueError, ImportError):
        return "and cannot be read as generated trajectories"
    if found.get("equation") != settings["equation"]:
        return "and holds other data"
    changes = [f"{k}={found.get(k)} (not {v})" for k, v in settings.items() if found.get(k) != v]
    return f"with {', '.join(changes)}" if changes else None


def _fill(
    file: StoredFile, settings: dict[str, Any], device: torch.device, progress: bool | None
) -> float:
    """Write every sample, and return the samples' mean edge share at the frame with the most."""
    edge_shares = torch.zeros(settings["frames"], device=device)
    samples, grid = settings["samples"], settings["solve_resolution"]
    stride = grid // settings["resolution"]
    batch = _batch_size(grid, device)
    hidden = None if progress is None else not progress
    with progress_bar(total=samples, desc="Navier-Stokes", unit="sample", disable=hidden) as bar:
        for start in range(0, samples, batch):
            count = min(batch, samples - start)
            # A short batch is padded, because FFT libraries round differently by batch size.
            initial = torch.zeros(batch, grid, grid, dtype=torch.float32, device=device)
            initial[:count] = navier_stokes.random_vorticity(
                range(start, start + count), grid, seed=settings["seed"]
            )
            frames = navier_stokes.solve(
                initial,
                settings["frames"],
                viscosity=settings["viscosity"],
                speed=navier_stokes.TYPICAL_SPEED,
            )
            kept = frames[:count, :, ::stride, ::stride]
            file["vorticity"][start : start + count] = kept.cpu().numpy()
            file.check()
            edge_shares += torch.stack(
                [navier_stokes.edge_share(frame).sum() for frame in frames[:count].unbind(1)]
            )
            bar.update(count)
    return float(edge_shares.max()) / samples
