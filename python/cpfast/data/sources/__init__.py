"""Open a file by what it holds, whatever its name."""

import zipfile
from pathlib import Path

import h5py

from cpfast.data.errors import DataError, reading
from cpfast.data.sources.base import Source
from cpfast.data.sources.hdf5 import Hdf5, Matlab73
from cpfast.data.sources.labelled import Cdf5, ClassicNetCdf, NetCdf, Zarr
from cpfast.data.sources.matlab import Matlab5
from cpfast.data.sources.npy import Npy, Npz
from cpfast.data.sources.pytorch import PyTorch

# Which files of a folder are data.
SUFFIXES = (".h5", ".hdf5", ".hdf", ".mat", ".nc", ".nc4", ".cdf", ".npy", ".npz", ".pt", ".pth")

_SIGNATURES: dict[bytes, type[Source]] = {
    b"\x93NUMPY": Npy,
    b"MATLAB 7.3": Matlab73,
    b"MATLAB 5.0": Matlab5,
    b"CDF\x01": ClassicNetCdf,
    b"CDF\x02": ClassicNetCdf,
    b"CDF\x05": Cdf5,
    b"\x80\x02\x8a\nl\xfc\x9cF": PyTorch,  # torch.save before it wrote zip archives.
}


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def open_source(path: Path) -> Source:
    """Open `path`; a foreign or damaged file is a `ValueError` of one line."""
    if is_zarr(path):
        with reading(path):
            return Zarr(path)
    with path.open("rb") as file:
        start = file.read(16)
    with reading(path):
        for signature, kind in _SIGNATURES.items():
            if start.startswith(signature):
                return kind(path)
        if start.startswith(b"PK"):
            return _open_zip(path)
        if h5py.is_hdf5(path):
            return _open_hdf5(path)
    raise _foreign(path)


def _open_zip(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return PyTorch(path)
    if any(name.endswith(".npy") for name in names):
        return Npz(path)
    raise _foreign(path)


def _open_hdf5(path: Path) -> Source:
    source = Hdf5(path)
    if path.suffix.lower() == ".mat" and source.has_user_block():
        source.close()
        return Matlab73(path)
    if source.is_netcdf():
        source.close()
        return NetCdf(path)
    return source


def _foreign(path: Path) -> DataError:
    what = "empty" if path.stat().st_size == 0 else "in no format that cpfast reads"
    return DataError(
        f"{path} is {what}. Give an HDF5, MATLAB, PyTorch, NumPy, netCDF or zarr file, or a "
        "folder of them."
    )
