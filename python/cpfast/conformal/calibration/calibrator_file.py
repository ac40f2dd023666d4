"""A calibrator's HDF5 file. docs/reference/formats.md describes the layout."""

import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.lazy import LazyArray
from cpfast.conformal.bands.band_file import by_key, check_load, create_groups, read_groups
from cpfast.conformal.calibration.stream import Stream
from cpfast.fits.fit_file import read_fitted_scale, write_fitted_scale
from cpfast.fits.fitted import schema_of
from cpfast.samples.partitioned import Partitioned
from cpfast.scoring import ScoreOption, WrongScoreError, stored_scorer
from cpfast.storage.entries import (
    as_flag,
    create_file,
    open_file,
    read_confidence,
    read_labels,
    read_share,
    read_tensor,
    write_labels,
    write_tensor,
)
from cpfast.storage.files import PathLike
from cpfast.streaming.accumulator import join_fields
from cpfast.streaming.distributed import Packet

_KIND = "calibrator"
_ARRAYS = ("mask", "weights")
_OF_ALL_FIELDS = ("alpha", "max_samples", "together")


def write_calibrator(
    path: PathLike, streams: Partitioned[Stream], several: bool, samples: int, *, overwrite: bool
) -> None:
    """`several` says whether its alphas came as a sequence."""

    def write(stream: Stream, file: h5py.Group) -> None:
        options, (facts, tensors) = stream.options, stream.packet(samples)
        given = {
            "alpha": [*map(str, stream.alphas)],
            "several": several,
            "over": options.over,
            "sample_dim": options.sample_dim,
            "meshes": options.meshes,
            "fitted_field": options.fitted and schema_of(options.fitted).field,
        }
        write_fitted_scale(file, options.fitted)
        header = json.dumps({"options": given, **facts}, default=operator.index)
        write_tensor(
            file, "header", torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
        )
        arrays, state = file.create_group("options"), file.create_group("state")
        for name in _ARRAYS:
            if (array := getattr(options, name)) is not None:
                arrays[name] = array.read().astype(float)[None]
                write_labels(arrays, None if array.is_plain else array.labels, f"{name}_labels")
        for name, tensor in tensors.items():
            write_tensor(state, name, tensor)

    with create_file(path, _KIND, overwrite=overwrite) as file:
        streams.map(write, create_groups(file, streams))


@contextmanager
def read_calibrator(
    path: PathLike, device: torch.device | str, score: Any, *, verify: bool
) -> Iterator[tuple[dict[str, Any], Packet]]:
    """Yield the arguments of `Calibrator` and its state. What the block finds wrong is damage."""
    device = check_load(device, score)

    def read(file: h5py.Group, own: ScoreOption) -> tuple[dict[str, Any], Packet]:
        facts = json.loads(_read(file, "header").numpy().tobytes())
        state = {name: _read(file["state"], name).to(device) for name in file["state"]}
        if state:
            read_tensor(file["state"], "gives_tensors", (1,), "b")
        as_count(facts["samples"], "samples", least=0)
        return _arguments(file, facts.pop("options"), facts["settings"], own), Packet(facts, state)

    with open_file(path, _KIND, verify=verify) as file:
        try:
            groups = read_groups(file)
            fields = groups.map(read, by_key(groups, score))
            arguments, _ = next(iter(fields.values()))
            if fields.is_split:
                own = arguments.keys() - {*_OF_ALL_FIELDS}
                arguments = arguments | {
                    k: {key: x[0][k] for key, x in fields.items()} for k in own
                }
            yield arguments, join_fields(fields.map(operator.itemgetter(1)))
        except WrongScoreError:
            raise
        except (ValueError, TypeError) as error:
            raise OSError(error) from error


def _arguments(
    file: h5py.Group, options: dict[str, Any], settings: dict[str, Any], score: ScoreOption
) -> dict[str, Any]:
    given, fraction = file["options"], settings["fraction"]
    alphas = [read_share("alpha", text) for text in options["alpha"]]
    scorer = stored_scorer(settings.get("score"), score)
    arguments = {name: settings[name] for name in ("max_samples", "guarantee", "tails")}
    for name in _ARRAYS:
        arguments[name] = array = _read(given, name)[0] if name in given else None
        if array is not None and (labels := read_labels(given, array.shape, f"{name}_labels")):
            arguments[name] = LazyArray.from_values(labels, array.numpy())
    return arguments | {
        "alpha": alphas if as_flag("several", options["several"]) else alphas[0],
        "together": settings.get("together", False),
        "over": options["over"],
        "fraction": fraction and read_share("fraction", fraction, one=True),
        "confidence": read_confidence(settings.get("confidence")),
        "gaps": settings.get("gaps", "whole"),
        **{name: settings.get(name) for name in ("limits", "period")},
        "score": scorer and scorer.option,
        "fit_scale": read_fitted_scale(file, tuple(options["fitted_field"] or ())),
        "sample_dim": options.get("sample_dim"),
        "meshes": as_flag("meshes", options.get("meshes", False)),
    }


def _read(group: h5py.Group, name: str) -> Tensor:
    return read_tensor(group, name, group[name].shape, np.dtype(group[name].dtype).kind)
