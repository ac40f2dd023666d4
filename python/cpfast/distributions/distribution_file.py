"""A distribution's HDF5 file. docs/reference/formats.md describes the layout."""

import h5py
import torch

from cpfast.conformal.bands.band_file import (
    check_load,
    create_groups,
    read_band,
    read_groups,
    write_band,
)
from cpfast.distributions.core import DistributionCore
from cpfast.samples.partitioned import Partitioned
from cpfast.storage.entries import read_share, read_tensor, write_tensor
from cpfast.storage.files import PathLike, create_stored, open_stored

_KIND, _VERSION = "distribution", 1


def write_distribution(
    path: PathLike, cores: Partitioned[DistributionCore], *, overwrite: bool
) -> None:
    with create_stored(path, _KIND, _VERSION, overwrite=overwrite) as file:
        for key, group in create_groups(file, cores).items():
            write_band(cores[key].band, group)
            write_tensor(group, "scores", cores[key].scores)
            group.attrs["independent_share"] = str(1 / cores[key].tau)


def read_distribution(
    path: PathLike, device: torch.device | str, *, verify: bool
) -> Partitioned[DistributionCore]:
    device = check_load(device, None)

    def read(group: h5py.Group) -> DistributionCore:
        band = read_band(group, device, None)
        shape = (max(1, len(group["scores"])), *band.spec.radius_shape)
        scores = read_tensor(group, "scores", shape, "f")
        ascending = bool(((scores[1:] >= scores[:-1]) | scores[1:].isnan()).all())
        if not (ascending and scores[0].isnan().equal(band.samples.cpu() == 0)):
            raise OSError("its scores are out of order, or do not match its counts of samples")
        share = read_share("independent_share", group.attrs["independent_share"], one=True)
        return DistributionCore(band, scores.to(device), 1 / share)

    with open_stored(path, _KIND, _VERSION, verify=verify) as file:
        return read_groups(file).map(read)
