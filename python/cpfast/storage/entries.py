"""What the files of bands, calibrators and online bands share. See docs/reference/formats.md."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from fractions import Fraction

import h5py
import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_share
from cpfast.labels.labels import Labels
from cpfast.storage.files import PathLike, create_stored, open_stored

VERSION = 4


def create_file(path: PathLike, kind: str, *, overwrite: bool) -> AbstractContextManager[h5py.File]:
    return create_stored(path, kind, VERSION, overwrite=overwrite)


def open_file(
    path: PathLike, kind: str, *, verify: bool = True
) -> AbstractContextManager[h5py.File]:
    return open_stored(path, kind, VERSION, verify=verify)


def read_flag(group: h5py.Group, name: str) -> bool:
    return as_flag(name, group.attrs[name])


def as_flag(name: str, flag: object) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise OSError(f"{name} is {flag!r}, where true or false belongs")
    return bool(flag)


def read_share(name: str, text: object, *, one: bool = False) -> Fraction:
    """Read what `str` gave for a Fraction. Other texts could keep Fraction busy for ever."""
    if not isinstance(text, str) or not re.fullmatch(r"\d{1,4000}(/[1-9]\d{0,4000})?", text):
        raise OSError(f"{name} is {text!r}, where a fraction such as 1/20 belongs")
    if not 0 < (share := Fraction(text)) <= 1:
        raise OSError(f"{name} is {text}, which is not between 0 and 1")
    return as_share(share, name, one=one)


def read_confidence(text: object) -> Fraction | None:
    return None if text is None else read_share("confidence", text)


def read_members(count: object, *, scaled: bool) -> int:
    if count is None:
        return 0
    if not (isinstance(count, int | np.integer) and count >= 2 and scaled):
        raise OSError(f"members is {count!r}, where the size of an ensemble belongs")
    return int(count)


def write_labels(file: h5py.Group, labels: Labels | None, name: str = "labels") -> None:
    if labels is not None:
        write_tensor(file, name, labels.pack())


def read_labels(file: h5py.Group, shape: Sequence[int], name: str = "labels") -> Labels | None:
    if name not in file:
        return None
    try:
        return Labels.unpack(read_tensor(file, name, (file[name].size,), "u"), shape)
    except (ValueError, TypeError) as error:
        raise OSError(f"{name}: {error}") from error


def write_tensor(file: h5py.Group, name: str, tensor: Tensor) -> None:
    file[name] = tensor.cpu().numpy()


def read_tensor(file: h5py.Group, name: str, shape: Sequence[int], kind: str) -> Tensor:
    """Read what `write_tensor` stored, given its shape and its kind of NumPy dtype."""
    data = file[name]
    if data.shape != tuple(shape) or data.dtype.kind != kind:
        raise OSError(f"{name} is {data.dtype} {data.shape}, where shape {tuple(shape)} belongs")
    return torch.from_numpy(data[...].astype(data.dtype.newbyteorder("="), copy=False))
