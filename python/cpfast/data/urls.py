"""Files, folders and zarr stores behind URLs, which fsspec reads."""

import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, cast

import fsspec
from fsspec.utils import tokenize

from cpfast.data.errors import worded
from cpfast.data.limits import check_disk
from cpfast.storage.files import PathLike

ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def is_url(path: object) -> bool:
    return "://" in str(path) and not str(path).startswith("file://")


def as_path(path: PathLike) -> Path:
    """A URL comes as a `Url`, which stands in for a `Path` until `open_source` opens it."""
    if is_url(path):
        return cast(Path, Url(str(path).rstrip("/")))
    return Path(os.fspath(path).removeprefix("file://"))


@cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """A private folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="cpfast-")


@dataclass(frozen=True)
class Url:
    """What the readers ask of a path. Only absence is a no: a refusal or a failure is raised."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        place, mark, query = self.text.partition("?")
        return Url(f"{place}/{name}{mark}{query}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.text.partition("?")[0]).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def absolute(self) -> "Url":
        return self

    def exists(self) -> bool:
        return bool(self._witness._info())

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def iterdir(self) -> Iterator["Url"]:
        with worded(self):
            files, place = fsspec.url_to_fs(self.text)
            names = [name.rstrip("/") for name in files.ls(place, detail=False)]
        return (self / PurePosixPath(name).name for name in names if name != place)

    def stat(self) -> Any:
        """For a `Stamp`: its size, date and tag, or those of a store's metadata, as one number."""
        if not (info := self._witness._info()):
            raise FileNotFoundError(f"there is no file or store at {self}.")
        return SimpleNamespace(st_mode=stat.S_IFDIR, st_ino=int(tokenize(info), 16))

    def downloaded(self) -> Path:
        """A copy on this machine, which is made once for each version of the file."""
        copy = Path(scratch().name, tokenize(self.text, self.stat().st_ino), self.name)
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            size, advice = self._info().get("size") or 0, "Set TMPDIR to a larger disk."
            check_disk(f"A copy of {self}", size, copy.parent, advice)
            with worded(self), tempfile.TemporaryDirectory(dir=copy.parent) as folder:
                files, place = fsspec.url_to_fs(self.text)
                files.get_file(place, partial := f"{folder}/partial")
                os.replace(partial, copy)
        return copy

    @cached_property
    def _witness(self) -> "Url":
        return next((self / name for name in ZARR_METADATA if (self / name).is_file()), self)

    def _info(self) -> dict[str, Any]:
        with worded(self):
            files, place = fsspec.url_to_fs(self.text)
            files.invalidate_cache()
            try:
                info = files.info(place)
            except FileNotFoundError:
                return {}
        keys = ("type", "size", "ETag", "etag", "generation", "LastModified", "mtime", "created")
        return {key: info[key] for key in keys if key in info}
