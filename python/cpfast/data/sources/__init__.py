"""Open a file by what it holds, whatever its name."""

import zipfile
from pathlib import Path

import h5py

from cpfast.data.errors import DataError, reading
from cpfast.data.sources.base import LIBRARY_LOCK, Source
from cpfast.data.sources.hdf5 import ENCODINGS, CheckedHdf5, EncodedHdf5, Hdf5, Matlab73
from cpfast.data.sources.labelled import Cdf5, ClassicNetCdf, NetCdf
from cpfast.data.sources.matlab import Matlab5
from cpfast.data.sources.npy import Npy, Npz
from cpfast.data.sources.pytorch import PyTorch, Safetensors
from cpfast.data.sources.zarr import Zarr, root_in_zip
from cpfast.data.sources.zarr import is_zarr as is_zarr
from cpfast.storage.digests import read_digests

# Which files of a folder are data.
SUFFIXES = (".h5", ".hdf5", ".hdf", ".mat", ".nc", ".nc4", ".cdf", ".npy", ".npz", ".pt", ".pth")
# These count only where there are no others, beside which they are likelier weights or downloads.
OTHER_SUFFIXES = (".safetensors", ".zip")

_SIGNATURES: dict[bytes, type[Source]] = {
    b"\x93NUMPY": Npy,
    b"MATLAB 7.3": Matlab73,
    b"MATLAB 5.0": Matlab5,
    b"CDF\x01": ClassicNetCdf,
    b"CDF\x02": ClassicNetCdf,
    b"CDF\x05": Cdf5,
    b"\x80\x02\x8a\nl\xfc\x9cF": PyTorch,  # torch.save before it wrote zip archives.
}


def open_source(path: Path) -> Source:
    """Open `path`; a foreign or damaged file is a `ValueError` of one line."""
    with LIBRARY_LOCK, reading(path):
        if is_zarr(path):
            return Zarr(path)
        with path.open("rb") as file:
            start = file.read(16)
        if digests := read_digests(path):
            return CheckedHdf5(path, digests)
        for signature, kind in _SIGNATURES.items():
            if start.startswith(signature):
                return kind(path)
        if start[4:9] == b"\0\0\0\0{":  # The length of a header, and the start of its JSON.
            return Safetensors(path)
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
    if root_in_zip(names) is not None:
        return Zarr(path)
    raise _foreign(path)


def _open_hdf5(path: Path) -> Source:
    source = Hdf5(path)
    attributes = source.array_attributes()
    kind: type[Source]
    if path.suffix.lower() == ".mat" and source.has_user_block():
        kind = Matlab73
    elif source.attributes().get("format") == "cpfast.intervals" and not source.has_netcdf_mark():
        return source  # It is netCDF too, but must be refused if it has lost its digests.
    elif source.has_netcdf_mark() or "_Netcdf4Dimid" in attributes:
        kind = NetCdf
    elif attributes & ENCODINGS:
        # With dimension scales as well, it is netCDF in all but the mark.
        kind = NetCdf if "DIMENSION_LIST" in attributes else EncodedHdf5
    else:
        return source
    source.close()
    return kind(path)


def _foreign(path: Path) -> DataError:
    what = "empty" if path.stat().st_size == 0 else "in no format that cpfast reads"
    return DataError(
        f"{path} is {what}. Give an HDF5, MATLAB, PyTorch, safetensors, NumPy, netCDF or zarr "
        "file, or a folder of them."
    )
