"""The run folder: it belongs to one set of settings, and to one process at a time."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpfast.storage.files import atomic_write, create_stored, open_stored
from cpfast.study.settings import FIRST_PRESETS, PRESETS, Settings

SETTINGS_FILE = "settings.json"
SETTINGS_VERSION = 2
FORECAST_VERSION = 2


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold `folder` for a run with `settings`. It must be new, empty or that same run's."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            # The system drops this lock when the process ends, however it ends.
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another study is running in {folder}. Wait for it, or choose another --out."
            ) from None
        _record_settings(folder, settings)
        for leftover in [*folder.glob(".partial-*"), *folder.glob("*/.partial-*")]:
            leftover.unlink()
        yield
    finally:
        os.close(handle)


def presets_for(folder: Path) -> dict[str, Settings]:
    """The presets as they were when the run in `folder` began."""
    path = folder / SETTINGS_FILE
    return FIRST_PRESETS if path.exists() and "viscosity" not in _read_settings(path) else PRESETS


def _record_settings(folder: Path, settings: dict[str, Any]) -> None:
    path = folder / SETTINGS_FILE
    if path.exists():
        stored, wanted = _read_settings(path), json.loads(json.dumps(settings))
        if stored.get("data") == "generated" and "viscosity" in wanted:
            stored.setdefault("viscosity", FIRST_PRESETS["paper"].viscosity)
        changes = [
            f"{name} is {stored.get(name)} there and {wanted.get(name)} here"
            for name in wanted | stored
            if stored.get(name) != wanted.get(name)
        ]
        if changes:
            raise ValueError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                "Choose another --out."
            )
    elif any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise ValueError(f"{folder} has files but is no study's folder. Choose a new --out.")
    else:
        content = {"settings": settings, "digest": _digest(settings)}
        write_json(path, "study-settings", SETTINGS_VERSION, content)


def _digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        known = (stored["format"], stored["format_version"])
        settings = dict(stored["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or not a study's. Choose another --out.") from error
    if known not in [("cpfast.study-settings", version) for version in (1, SETTINGS_VERSION)]:
        raise ValueError(
            f"{path} is a {known[0]!r} of version {known[1]!r}, and this cpfast resumes up to "
            f"{SETTINGS_VERSION}. Upgrade cpfast, or choose another --out."
        )
    if stored.get("digest") != (None if known[1] == 1 else _digest(settings)):
        raise ValueError(f"{path} is damaged: its settings do not match their digest.")
    return settings


def write_text(path: Path, text: str) -> None:
    with atomic_write(path, overwrite=True) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    marked = {"format": f"cpfast.{kind}", "format_version": version, **content}
    write_text(path, json.dumps(marked, indent=2, allow_nan=False) + "\n")


def cached_forecast(path: Path, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the arrays stored at `path`, computing and storing them first if need be."""
    if not path.exists():
        arrays = compute()
        with create_stored(path, "study-forecast", FORECAST_VERSION, overwrite=False) as file:
            for name, values in arrays.items():
                file[name] = values.cpu().numpy()
    with open_stored(path, "study-forecast", FORECAST_VERSION) as file:
        return {name: torch.from_numpy(values[...]) for name, values in file.items()}
