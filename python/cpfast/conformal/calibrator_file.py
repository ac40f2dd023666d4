"""A calibrator's HDF5 file. docs/streaming.md describes the layout."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from ..files import PathLike, create_stored, open_stored
from .band_file import read_fitted_scale, read_tensor, write_fitted_scale, write_tensor
from .distributed import Packet

_KIND, _VERSION = "calibrator", 1


def write_state(
    path: PathLike,
    options: dict[str, Any],
    arrays: Mapping[str, Any],
    packet: Packet,
    *,
    overwrite: bool,
) -> None:
    """`arrays` has the options that JSON cannot hold: mask, weights and fit_scale."""
    fitted = arrays["fit_scale"]
    options = options | {"fitted_field": fitted and fitted._space.field}
    with create_stored(path, _KIND, _VERSION, overwrite=overwrite) as file:
        write_fitted_scale(file, fitted)
        # As a dataset, unlike as an attribute, the header has a checksum.
        header = bytearray(json.dumps({"options": options, **packet.facts}).encode())
        write_tensor(file, "header", torch.frombuffer(header, dtype=torch.uint8))
        given, state = file.create_group("options"), file.create_group("state")
        for name, array in arrays.items():
            if torch.is_tensor(array):
                write_tensor(given, name, array.cpu().double()[None])
        for name, tensor in packet.tensors.items():
            write_tensor(state, name, tensor)


@contextmanager
def read_state(
    path: PathLike, device: torch.device | str
) -> Iterator[tuple[dict[str, Any], dict[str, Any], Packet]]:
    """Yield what `write_state` took. Whatever the block finds wrong with it is called damage."""
    with open_stored(path, _KIND, _VERSION) as file:
        try:
            facts = json.loads(_read(file, "header").numpy().tobytes())
            arrays = {name: _read(file["options"], name)[0] for name in file["options"]}
            state = {name: _read(file["state"], name).to(device) for name in file["state"]}
            fitted = read_fitted_scale(file, tuple(facts["options"]["fitted_field"] or ()))
            yield facts.pop("options"), arrays | {"fit_scale": fitted}, Packet(facts, state)
        except (ValueError, TypeError) as error:
            raise OSError(error) from error


def _read(group: h5py.Group, name: str) -> Tensor:
    return read_tensor(group, name, group[name].shape, np.dtype(group[name].dtype).kind)
