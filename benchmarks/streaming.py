"""Calibration from HDF5 files larger than its memory budget, against only reading them.

    python benchmarks/streaming.py /scratch/folder --gigabytes 20 --out results

Each measurement runs in a process of its own. Its time leaves out imports, and its peak memory
includes them. The exit code is 1 if the band is wrong or a target is missed.
"""

import argparse
import contextlib
import io
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np

ALPHA, LEADS, WIDTH = Fraction(1, 20), 10, 512
MEMORY = "1600MiB"  # With Python and torch on top, this stays under 2 GB.
KEEP_BLOCK = 8
LEAST_SHARE, MOST_MEMORY = 0.7, 2e9
NAMES = ("pred", "truth")


def write_files(folder: Path, shape: tuple[int, ...]) -> None:
    """Each sample is a window at its own offset into one stretch of noise, which is quick to make
    and still gives every cell independent errors."""
    rng, cells = np.random.default_rng(0), math.prod(shape[1:])
    for name in NAMES:
        noise = rng.standard_normal(cells + 16 * shape[0], dtype=np.float32)
        with h5py.File(folder / f"{name}.h5", "w") as file:
            data = file.create_dataset("u", shape, np.float32)
            for i, start in enumerate(rng.choice(16 * shape[0], shape[0], replace=False)):
                data[i] = noise[start : start + cells].reshape(shape[1:])


def evict(folder: Path) -> None:
    for name in NAMES:
        with (folder / f"{name}.h5").open("rb+") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def only_read(folder: Path) -> dict:
    """From start to end, into one reused buffer."""
    start = time.perf_counter()
    for name in NAMES:
        with h5py.File(folder / f"{name}.h5") as file:
            data = file["u"]
            buffer = np.empty(data.shape[1:], data.dtype)
            for i in range(len(data)):
                data.read_direct(buffer, i)
    return {"seconds": time.perf_counter() - start}


def calibrate(folder: Path) -> dict:
    import cpfast.workflows.from_files  # noqa: F401  The command would import it on the clock.
    from cpfast.cli import main

    arguments = [str(folder / f"{name}.h5") for name in NAMES]
    arguments += [f"--out={folder / 'band.h5'}", "--axes=sample,time,x,y", "--overwrite"]
    arguments += [f"--alpha={float(ALPHA)}", f"--memory={MEMORY}", "--json", "--quiet"]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["calibrate", *arguments], standalone_mode=False)
    return {"seconds": time.perf_counter() - start, **json.loads(printed.getvalue())}


TASKS = {"read": only_read, "calibrate": calibrate}


def measure(task: str, folder: Path, cache: str) -> dict:
    if cache == "cold":
        evict(folder)
    command = [sys.executable, __file__, str(folder), f"--task={task}"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def peak_bytes() -> int:
    """Unlike getrusage's figure, this one does not start from the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def band_is_right(folder: Path) -> bool:
    """Against a sort, on the last row of each lead."""
    with h5py.File(folder / "pred.h5") as pred, h5py.File(folder / "truth.h5") as truth:
        scores = np.sort(abs(pred["u"][:, :, -1] - truth["u"][:, :, -1]), axis=0)
    with h5py.File(folder / "band.h5") as band:
        radius = band["radius"][0, :, 0, -1]
    return np.array_equal(radius, scores[math.ceil((len(scores) + 1) * (1 - ALPHA)) - 1])


def benchmark(folder: Path, options: argparse.Namespace) -> dict:
    height = max(1, round(options.gigabytes * 1e9 / (8 * options.samples * LEADS * WIDTH)))
    shape = (options.samples, LEADS, height, WIDTH)
    size, cells = 8 * math.prod(shape), math.prod(shape[1:])
    write_files(folder, shape)
    evict(folder)
    if options.cache == "warm":
        only_read(folder)
    rounds = [[measure(t, folder, options.cache) for t in TASKS] for _ in range(options.repeats)]
    by_share = sorted(rounds, key=lambda pair: pair[0]["seconds"] / pair[1]["seconds"])
    read, ours = by_share[(len(rounds) - 1) // 2]
    results = {
        "machine": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "shape": shape,
        "bytes": size,
        "cache": options.cache,
        "seconds": [[run["seconds"] for run in pair] for pair in rounds],
        "read_bytes_per_second": size / read["seconds"],
        "calibrate_bytes_per_second": size / ours["seconds"],
        "share_of_read_speed": read["seconds"] / ours["seconds"],
        "peak_bytes": max(pair[1]["peak_bytes"] for pair in rounds),
        "tiles": ours["tiles"],
        # Beside its float32 scores, a cell has one int64 count. A few bytes are not by cell.
        "kept_per_cell": (ours["state_bytes"] // cells - 8) / 4,
        "kept_limit": math.ceil((ALPHA * options.samples + 1) / KEEP_BLOCK) * KEEP_BLOCK,
    }
    results["checks"] = {
        "band": band_is_right(folder),
        "speed": results["share_of_read_speed"] >= LEAST_SHARE,
        "memory": results["peak_bytes"] < MOST_MEMORY,
        "state": results["kept_per_cell"] <= results["kept_limit"],
    }
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the files go; they are removed afterwards")
    parser.add_argument("--gigabytes", type=float, default=20, help="of both files together")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3, help="the median pair is reported")
    parser.add_argument(
        "--cache",
        choices=["cold", "warm"],
        default="cold",
        help="cold evicts the files before each run; warm needs the memory to hold them",
    )
    parser.add_argument("--out", type=Path, help="a folder for streaming.json")
    parser.add_argument("--task", choices=TASKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        print(json.dumps(TASKS[options.task](options.folder) | {"peak_bytes": peak_bytes()}))
        return 0
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        results = benchmark(Path(scratch), options)
    for name, value in results.items():
        print(f"{name:28}{value:.4g}" if isinstance(value, float) else f"{name:28}{value}")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "streaming.json").write_text(json.dumps(results, indent=2) + "\n")
    return 0 if all(results["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
