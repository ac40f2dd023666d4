"""Calibrating a zarr archive on two dask workers, beside dask's own mean and xarray's quantile.

    python benchmarks/cluster.py FOLDER [--gigabytes 20]

It writes a store of that size in FOLDER, and removes it at the end. The store has 730 dated
forecasts and their truths on a half-degree grid, with as many leads as make up the size. Each time
is the shorter of two runs. `quantile` runs once, on one lead, since it holds all of a cell's
samples at once. Memory is the larger of the workers' resident peaks, which needs Linux.
"""

import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster
from zarr.codecs import BloscCodec

import cpfast

SAMPLES, GRID, DIMS = 730, (361, 720), ("init", "lead", "lat", "lon")
ALPHA = 0.05


class Cost(NamedTuple):
    seconds: float
    processor: float
    """Seconds, in all the processes."""
    gigabytes: float


def write_store(path: str, leads: int, chunk: int) -> None:
    random, shape = da.random.default_rng(0), (SAMPLES, leads, *GRID)
    fields = {
        name: (DIMS, random.random(shape, dtype=np.float32, chunks=(chunk, 1, *GRID)))
        for name in ("forecast", "truth")
    }
    starts = np.datetime64("2020-01-01", "ns") + np.arange(SAMPLES) * np.timedelta64(12, "h")
    encoding = {name: {"compressors": BloscCodec(cname="lz4")} for name in fields}
    xr.Dataset(fields, {"init": starts}).to_zarr(path, encoding=encoding, consolidated=False)


def calibrate(data: xr.Dataset) -> Any:
    return cpfast.calibrate(data.forecast, data.truth, ALPHA).radius


def mean_error(data: xr.Dataset) -> Any:
    return abs(data.forecast.data - data.truth.data).mean(0).compute()


def quantile(data: xr.Dataset) -> Any:
    """At the conformal rank, and without the slow search for NaN."""
    level = (np.ceil((1 - ALPHA) * (SAMPLES + 1)) - 0.5) / SAMPLES
    errors = abs(data.forecast - data.truth).chunk(init=-1, lat=32)
    return errors.quantile(level, "init", method="inverted_cdf", skipna=False).compute()


def measure(client: Client, job: Callable[[xr.Dataset], Any], data: xr.Dataset) -> tuple[Cost, Any]:
    def processor() -> float:
        return time.process_time() + sum(client.run(time.process_time).values())

    client.run(lambda: Path("/proc/self/clear_refs").write_text("5"))  # Forgets the peak.
    used, start = processor(), time.perf_counter()
    result = job(data)
    seconds, used = time.perf_counter() - start, processor() - used
    statuses = client.run(lambda: Path("/proc/self/status").read_text()).values()
    peak = max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)
    return Cost(seconds, used, peak * 1024 / 1e9), result


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--gigabytes", default=20.0, help="The size of the forecasts and truths together.")
@click.option("--chunk", default=16, help="The forecasts in a chunk, which has one lead.")
def main(folder: Path, gigabytes: float, chunk: int) -> None:
    leads = max(1, round(gigabytes * 1e9 / (8 * SAMPLES * np.prod(GRID))))
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        tempfile.TemporaryDirectory(dir=folder.resolve()) as scratch,
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit="2GB", local_directory=scratch, **local
        ) as cluster,
        Client(cluster) as client,
    ):
        write_store(path := f"{scratch}/archive.zarr", leads, chunk)
        archive = xr.open_zarr(path, consolidated=False)
        for job in (calibrate, mean_error):  # Imports and self-checks happen once.
            job(archive.isel(init=slice(4 * chunk + 20), lead=[0]))
        print("| GB | job | seconds | processor seconds | GB a worker | against calibrate |")
        print("|--:|---|--:|--:|--:|--:|")
        for size in sorted({1, max(1, leads // 4), leads}):
            data, costs, results = archive.isel(lead=slice(size)), {}, {}
            for job in [calibrate, mean_error] * 2 + ([quantile] if size == 1 else []):
                cost, results[job] = measure(client, job, data)
                costs.setdefault(job, []).append(cost)
            if size == 1 and not np.array_equal(results[quantile], results[calibrate]):
                raise SystemExit("The radii differ from xarray's quantile.")
            for job, runs in costs.items():
                best, peak = min(runs), max(run.gigabytes for run in runs)
                print(
                    f"| {data.nbytes / 1e9:.1f} | {job.__name__} | {best.seconds:.1f} | "
                    f"{best.processor:.1f} | {peak:.2f} | "
                    f"{best.seconds / min(costs[calibrate]).seconds:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
