"""A band's HDF5 file. docs/formats.md describes the layout."""

import math
from collections.abc import Sequence
from fractions import Fraction

import h5py
import numpy as np
import torch
from torch import Tensor

from ..files import PathLike, create_stored, open_stored
from .guarantees import Guarantee
from .predictions import scores_for
from .ranks import as_share

_VERSION = 1
_FLAGS = ("scaled", "quantiles", "tensors")


def write_band(
    path: PathLike,
    guarantee: Guarantee,
    alpha: Fraction,
    radii: Sequence[Tensor],
    samples: Tensor,
    flags: dict[str, bool],
    *,
    overwrite: bool,
) -> None:
    with create_stored(path, "band", _VERSION, overwrite=overwrite) as file:
        write_guarantee(file, guarantee)
        file.attrs.update(alpha=str(alpha), **flags)
        write_tensor(file, "radius", torch.stack(list(radii)))
        write_tensor(file, "samples", samples[None])


def read_band(path: PathLike) -> tuple[Guarantee, Fraction, list[Tensor], Tensor, dict[str, bool]]:
    with open_stored(path, "band", _VERSION) as file:
        guarantee = read_guarantee(file)
        alpha = as_share(Fraction(file.attrs["alpha"]), "alpha", str(path))
        flags = {name: bool(file.attrs[name]) for name in _FLAGS}
        sides = len(scores_for(guarantee.tails, flags["quantiles"]))
        radii = read_tensor(file, "radius", (sides, *guarantee.radius_shape), "f")
        samples = read_tensor(file, "samples", (1, *guarantee.radius_shape), "i")
    return guarantee, alpha, list(radii), samples[0], flags


def write_guarantee(file: h5py.Group, guarantee: Guarantee) -> None:
    file.attrs["guarantee"] = guarantee.name
    file.attrs["field_shape"] = np.array(guarantee.field, dtype=np.int64)
    file.attrs["over"] = np.array(guarantee.over, dtype=np.int64)
    file.attrs["tails"] = guarantee.tails
    if guarantee.fraction is not None:
        file.attrs["fraction"] = str(guarantee.fraction)
    for name, tensor in {"mask": guarantee.mask, "weights": guarantee.weights}.items():
        if tensor is not None:
            write_tensor(file, name, tensor[None])


def read_guarantee(file: h5py.Group) -> Guarantee:
    field = tuple(file.attrs["field_shape"].tolist())
    fraction = file.attrs.get("fraction")
    mask, weights = (
        read_tensor(file, name, (1, *field), kind)[0] if name in file else None
        for name, kind in (("mask", "b"), ("weights", "f"))
    )
    return Guarantee.check(
        file.file.filename,
        field,
        name=file.attrs["guarantee"],
        over=file.attrs["over"].tolist() or None,
        fraction=None if fraction is None else Fraction(fraction),
        tails=file.attrs["tails"],
        mask=mask,
        weights=weights,
    )


def write_tensor(file: h5py.Group, name: str, tensor: Tensor) -> None:
    """Store a tensor of at least one axis with a checksum, so that damage is not read as data."""
    file.create_dataset(name, data=tensor.cpu().numpy(), fletcher32=True)


def read_tensor(file: h5py.Group, name: str, shape: Sequence[int], kind: str) -> Tensor:
    """Read what `write_tensor` stored, given its shape and its kind of NumPy dtype."""
    data = file[name]
    if data.shape != tuple(shape) or data.dtype.kind != kind:
        raise OSError(f"{name} is {data.dtype} {data.shape}, where shape {tuple(shape)} belongs")
    # Deflate, which h5repack may have added, shrinks data by at most this factor.
    if math.prod(shape) * data.dtype.itemsize > 1032 * data.id.get_storage_size():
        raise OSError(f"{name} declares shape {data.shape}, which is more than the file holds")
    return torch.from_numpy(data[...].astype(data.dtype.newbyteorder("="), copy=False))
