"""A monitor's HDF5 file. docs/reference/formats.md describes the layout."""

from array import array
from dataclasses import replace
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor

from cpfast.fits.space import Space
from cpfast.monitoring.alarm import EXPONENTS, Alarm
from cpfast.monitoring.meshes import summary_length
from cpfast.monitoring.novelty import CELL_PARTS, Cells, Novelty, slices_and_cells, vector_lengths
from cpfast.monitoring.stream import Stream
from cpfast.monitoring.summaries import Cloud
from cpfast.samples.forms import Form
from cpfast.storage.entries import read_labels, read_share, read_tensor, write_labels, write_tensor
from cpfast.storage.files import PathLike, create_stored, open_stored

KIND, VERSION = "monitor", 3
_COUNTS = ("seed", "time", "raised_at")
_TIMES = ("span", "pace", "last_date", "open_date")


class MonitorState(NamedTuple):
    """All of a monitor. `scores` are those of the ranked reference samples, in rising order."""

    novelty: Novelty
    mask: Tensor | None
    scores: Tensor
    shares: Tensor
    """For each of those, its share of its cluster."""
    stream: Stream
    mesh_field: tuple[int, ...] | None = None
    """[1, *rest] of meshes, which is then the mask's shape. `novelty` is for their summaries."""


def write_monitor(path: PathLike, parts: MonitorState, *, overwrite: bool) -> None:
    novelty, mask, scores, shares, stream, mesh_field = parts
    space, alarm = novelty.space, stream.alarm
    with create_stored(path, KIND, VERSION, overwrite=overwrite) as file:
        axes = {"field_shape": space.field, "space": space.axes, "periodic": space.periodic}
        axes |= {} if mesh_field is None else {"mesh_field": mesh_field}
        file.attrs.update({name: np.array(numbers, np.int64) for name, numbers in axes.items()})
        file.attrs.update({name: getattr(alarm, name) for name in _COUNTS})
        file.attrs.update(mesh=space.mesh, false_alarm=str(alarm.false_alarm))
        write_labels(file, space.labels)
        if mask is not None:
            write_tensor(file, "mask", mask[None])
        write_tensor(file, "cells", torch.stack([*novelty.cells]))
        for name, cloud in novelty.clouds.items():
            write_tensor(file, name, torch.vstack([*cloud]))
        write_tensor(file, "typical", novelty.typical)
        write_tensor(file, "reference_scores", scores)
        write_tensor(file, "all_scores", torch.from_numpy(np.array(alarm.scores)))
        write_tensor(file, "log_stakes", torch.from_numpy(alarm.log_stakes))
        write_tensor(file, "reference_shares", shares)
        _write_stream(file.create_group("stream"), stream)


def read_monitor(path: PathLike, *, verify: bool) -> MonitorState:
    with open_stored(path, KIND, VERSION, verify=verify) as file:
        attrs = file.attrs
        field, axes, periodic = (
            attrs[name].tolist() for name in ("field_shape", "space", "periodic")
        )
        space = Space.check(field, axes, periodic, bool(attrs["mesh"]), Form())
        space = replace(space, labels=read_labels(file, field))
        cells = Cells(*read_tensor(file, "cells", (3, *slices_and_cells(space)), "f"))
        lengths = vector_lengths(space, cells)
        if "features" in file:
            lengths["features"] = file["features"].shape[-1]
        clouds = {name: _read_cloud(file, name, length) for name, length in lengths.items()}
        typical = read_tensor(file, "typical", (2, len(CELL_PARTS) + len(clouds)), "f")
        mesh_field = (*attrs["mesh_field"].tolist(),) if "mesh_field" in attrs else None
        shape = (1, *(mesh_field or field))
        mask = read_tensor(file, "mask", shape, "b")[0] if "mask" in file else None
        if mesh_field is not None and field != [summary_length(mesh_field, mask)]:
            raise OSError("its summaries do not match its meshes")
        scores = read_tensor(file, "reference_scores", (file["reference_scores"].size,), "f")
        counts = {name: int(attrs[name]) for name in _COUNTS}
        every = read_tensor(file, "all_scores", (file["all_scores"].size,), "f")
        alarm = Alarm(
            read_share("false_alarm", attrs["false_alarm"]),
            scores=array("d", every.tolist()),
            log_stakes=read_tensor(file, "log_stakes", EXPONENTS.shape, "f").numpy(),
            clock=counts["time"],
            **counts,
        )
        shares, stream = torch.ones_like(scores), Stream(alarm)
        if "stream" in file:
            shares = read_tensor(file, "reference_shares", scores.shape, "f")
            stream = _read_stream(file["stream"], alarm)
    novelty = Novelty(space, cells, clouds, typical)
    return MonitorState(novelty, mask, scores, shares, stream, mesh_field)


def _write_stream(group: h5py.Group, stream: Stream) -> None:
    group.attrs.update({name: getattr(stream, name) for name in _TIMES})
    group.attrs.update(size=stream.size, clock=stream.alarm.clock)
    if stream.open_key is not None:
        group.attrs["open_key"] = stream.open_key
    group["open_scores"] = np.array(stream.open_scores, float)
    group["closed_keys"] = np.array(sorted(stream.closed_keys), np.int64)


def _read_stream(group: h5py.Group, alarm: Alarm) -> Stream:
    attrs = group.attrs
    span, pace, last_date, open_date = (float(attrs[name]) for name in _TIMES)
    scores, keys = (
        read_tensor(group, name, (group[name].size,), kind).tolist()
        for name, kind in (("open_scores", "f"), ("closed_keys", "i"))
    )
    key = int(attrs["open_key"]) if "open_key" in attrs else None
    alarm = replace(alarm, clock=float(attrs["clock"]))
    return Stream(alarm, int(attrs["size"]), span, pace, last_date, open_date, scores, key, {*keys})


def _read_cloud(file: h5py.Group, name: str, length: int) -> Cloud:
    rows = read_tensor(file, name, (len(file[name]), length), "f")
    return Cloud(rows[0], rows[1], rows[2:])
