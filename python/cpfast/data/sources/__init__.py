"""Open a file by what it holds, whatever its name."""

import zipfile
from pathlib import Path
from typing import cast

import h5py

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import DataError, reading, shortened
from cpfast.data.sources.base import LIBRARY_LOCK, Source
from cpfast.data.sources.grib import Grib
from cpfast.data.sources.hdf5 import CheckedHdf5, Hdf5, Matlab73
from cpfast.data.sources.labelled import ENCODINGS, Cdf5, ClassicNetCdf, EncodedHdf5, NetCdf4
from cpfast.data.sources.matlab import Matlab5
from cpfast.data.sources.npy import Npy, Npz
from cpfast.data.sources.pytorch import PyTorch, Safetensors
from cpfast.data.sources.zarr import Zarr, root_in_zip
from cpfast.data.sources.zarr import is_zarr as is_zarr
from cpfast.data.urls import Url
from cpfast.storage.digests import read_digests

# Which files of a folder are data.
SUFFIXES = (".h5", ".hdf5", ".hdf", ".mat", ".nc", ".nc4", ".cdf", ".npy", ".npz", ".pt", ".pth")
_GRIB_SUFFIXES = (".grib", ".grib2", ".grb", ".grb2")
# These count only where there are no others, beside which they are likelier weights or downloads.
OTHER_SUFFIXES = (".safetensors", ".zip", *_GRIB_SUFFIXES)

_SIGNATURES: dict[bytes, type[Source]] = {
    b"\x93NUMPY": Npy,
    b"MATLAB 7.3": Matlab73,
    b"MATLAB 5.0": Matlab5,
    b"CDF\x01": ClassicNetCdf,
    b"CDF\x02": ClassicNetCdf,
    b"CDF\x05": Cdf5,
    b"GRIB": Grib,
    b"\x80\x02\x8a\nl\xfc\x9cF": PyTorch,  # torch.save before it wrote zip archives.
}
_MESH = "a VTK mesh. Name it .vtk, .vtu or .vtp, and open it with cpfast.data.open_meshes"
# What often arrives under the name of a data file, and what to do about it.
_FOREIGN = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"BZh": "compressed with bzip2. Unpack it first",
    b"\x0e\x03\x13\x01": "an HDF4 file. Convert it to HDF5 or netCDF",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    b"<!doctype html": "a web page, as a failed download leaves. Download it again",
    b"# vtk DataFile": _MESH,
    b"<VTKFile": _MESH,
    b'<?xml version="1.0"?>\n<VTKFile': _MESH,
    b"<html": "a web page, as a failed download leaves. Download it again",
}
_NETCDF_MARKS = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}


def open_source(path: Path, stamp: Stamp | None = None) -> Source:
    """Open `path`; a foreign or damaged file is a `ValueError` of one line.

    To open a file again, pass the stamp that it had the first time.
    """
    if isinstance(url := cast(object, path), Url) and not is_zarr(path):
        path = url.downloaded()
    stamp = stamp or Stamp.of(path)
    with LIBRARY_LOCK, reading(path, stamp):
        if is_zarr(path):
            return Zarr(stamp)
        with path.open("rb") as file:
            start = file.read(128)
        if digests := read_digests(path):
            return CheckedHdf5(stamp, digests)
        for signature, kind in _SIGNATURES.items():
            if start.startswith(signature):
                return kind(stamp)
        if start[4:9] == b"\0\0\0\0{":  # The length of a header, and the start of its JSON.
            return Safetensors(stamp)
        if start.startswith(b"PK"):
            return _open_zip(stamp)
        if h5py.is_hdf5(path):
            return _open_hdf5(stamp)
        if b"GRIB" in start and path.suffix.lower() in _GRIB_SUFFIXES:  # After a bulletin's header.
            return Grib(stamp)
    for signature, what in _FOREIGN.items():
        if start.lower().startswith(signature.lower()):
            raise DataError(f"{path} is {what}.")
    raise DataError(
        f"{path} is {'in no format that cpfast reads' if start else 'empty'}. Give an HDF5, "
        "MATLAB, PyTorch, safetensors, NumPy, netCDF, GRIB or zarr file, or a folder of them."
    )


def _open_zip(stamp: Stamp) -> Source:
    with zipfile.ZipFile(stamp.path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return PyTorch(stamp)
    if any(name.endswith(".npy") for name in names):
        return Npz(stamp)
    if root_in_zip(names) is not None:
        return Zarr(stamp)
    raise DataError(
        f"{stamp.path} is a zip archive of {shortened(map(repr, names)) or 'nothing'}. Unzip it, "
        "and give one of its files or their folder."
    )


def _open_hdf5(stamp: Stamp) -> Source:
    source = Hdf5(stamp)
    attributes = source.attribute_names()
    kind: type[Source]
    if stamp.path.suffix.lower() == ".mat" and source.has_user_block():
        kind = Matlab73
    elif (
        source.attributes().get("format") == "cpfast.intervals"
        and "_NCProperties" not in attributes
    ):
        return source  # It is netCDF too, but must be refused if it has lost its digests.
    elif attributes & _NETCDF_MARKS:
        kind = NetCdf4
    elif attributes & ENCODINGS:
        # Early versions of the netCDF library left no mark.
        is_netcdf = "DIMENSION_LIST" in attributes and stamp.path.suffix.lower().startswith(".nc")
        kind = NetCdf4 if is_netcdf else EncodedHdf5
    else:
        return source
    source.close()
    return kind(stamp)
