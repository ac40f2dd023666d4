"""Whether a command's files line up, as far as their names and coordinates tell."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from cpfast.data import Trajectories
from cpfast.data.axes import SAMPLE, same_labels, short_name
from cpfast.data.choice import shortened
from cpfast.data.errors import reading
from cpfast.data.sources import open_source


def order_like(ours: Sequence[str], theirs: Sequence[str]) -> list[int]:
    """Our axes in their order if they have the same names, and otherwise as they are."""
    own, wanted = [*map(short_name, ours)], [*map(short_name, theirs)]
    if sorted(own) == sorted(wanted) and len(set(own)) == len(own):
        return [own.index(name) for name in wanted]
    return [*range(len(own))]


def check_channels(ours: Trajectories, theirs: Trajectories) -> None:
    if ours.channels != theirs.channels and sorted(ours.channels) == sorted(theirs.channels):
        raise ValueError(
            f"{theirs.path} has channels {shortened(theirs.channels)}, but {ours.path} has "
            f"{shortened(ours.channels)}. Name them in one order with --variable."
        )


def check_grid(path: Path, axes: Sequence[str], theirs: Trajectories) -> None:
    """Refuse a file whose coordinates along these space axes are not those of `theirs`."""
    names = {short_name(axis): axis for axis in theirs.axes[3:]}
    for axis in axes:
        if (name := names.get(short_name(axis))) is None:
            continue
        first, second = coordinate(path, axis), coordinate(theirs._parts[0].path, name)
        if first and second and len(first) == len(second) and not same_labels(first, second):
            raise ValueError(
                f"{name} runs from {second[0]} to {second[-1]} in {theirs.path}, but has other "
                f"values, from {first[0]} to {first[-1]}, in {path}. Put them on one grid."
            )


def check_times(role: str, span: range, ours: Trajectories, theirs: Trajectories) -> None:
    """Samples and frames are paired by position, which their coordinates may contradict."""
    first, second = times_of(ours, role), times_of(theirs, role)
    if first is None or second is None or first.name != second.name:
        return
    first, second = first[span], second[span]
    if first.equals(second):
        return
    flag = "--truth-samples" if role == SAMPLE else "--truth-frames"
    fault = (
        f"{first.name} runs from {second[0]} to {second[-1]} in {theirs.path}, but has other "
        f"values, from {first[0]} to {first[-1]}, in {ours.path}"
    )
    if set(first) == set(second):
        raise ValueError(f"{fault}. Put them in one order.")
    warnings.warn(f"{fault}. They are paired by position; {flag} shifts that.", stacklevel=1)


def times_of(data: Trajectories, role: str) -> Any:
    """The sample or time axis's decoded, distinct labels as a pandas index, or else None."""
    if data.metadata.get("format") not in ("netcdf", "zarr") or len(data._parts) > 1:
        return None
    import xarray

    part = data._parts[0]
    group, _, variable = part.blocks[0].name.rpartition("/")
    options: dict[str, Any] = {"group": group} if group else {}
    if data.metadata["format"] == "zarr":
        options |= {"engine": "zarr", "consolidated": False}
    with xarray.open_dataset(part.path, decode_cf=False, **options) as file:
        name = dict(zip(part.blocks[0].axes, file[variable].dims, strict=True)).get(role)
        if name not in file.coords:
            return None
        try:
            times = xarray.decode_cf(file[[name]], decode_timedelta=True).indexes[name]
        except ValueError:  # Units such as "years since 1950" have no dates.
            times = file.indexes[name]
    return times if times.is_unique else None


def coordinate(path: Path, dimension: str) -> list[Any] | None:
    with closing(open_source(path)) as source, reading(path):
        return source.labels(dimension)
