"""What the names of axes mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

SAMPLE, TIME, CHANNEL = ROLES = ("sample", "time", "channel")

# For each stored axis of a variable: a role, the name of a space axis, or one index to keep.
Axes = tuple[str | int, ...]

_LEADS = {"lead", "lead_time", "leadtime", "prediction_timedelta", "forecast_period", "step"}
_ROLE_NAMES = {
    SAMPLE: {"sample", "batch", "trajectory", "init", "init_time", "forecast_reference_time"},
    TIME: {"time", "t", "valid_time", *_LEADS},
    CHANNEL: {"channel", "variable", "component", "level", "pressure_level", "plev"},
}
_SPACE_NAMES = {"x", "y", "z", "depth", "cell", "node", "point", "station"} | {
    "lat", "lon", "latitude", "longitude", "nlat", "nlon", "rlat", "rlon",
}  # fmt: skip
_MEMBER_NAMES = {"member", "number", "realization", "ensemble"}


def space_names(count: int) -> tuple[str, ...]:
    return ("x", "y", "z")[:count] if count <= 3 else tuple(f"x{i}" for i in range(count))


def with_roles(names: Sequence[str]) -> tuple[str, ...]:
    """Replace the usual names of the sample, time and channel axes with those three."""
    lower = [name.lower() for name in names]
    roles = {name: role for role, known in _ROLE_NAMES.items() for name in known}
    if _LEADS.intersection(lower):
        roles["time"] = SAMPLE  # Beside a lead, "time" is when the forecast starts.
    return tuple(roles.get(key, name) for key, name in zip(lower, names, strict=True))


def from_dimensions(dimensions: Sequence[str]) -> tuple[str, ...] | None:
    """Return the axes that a file's dimension names imply, or None if they leave a doubt."""
    axes = with_roles(dimensions)
    others = {name.lower() for name in axes if name not in ROLES}
    if repeated(axes) or others & _MEMBER_NAMES:
        return None
    # An unknown name is space only if it cannot be the sample or the time axis.
    return axes if others <= _SPACE_NAMES or {SAMPLE, TIME} <= set(axes) else None


def short_name(axis: str) -> str:
    """One name for a space axis that files spell in several ways."""
    return {"latitude": "lat", "longitude": "lon"}.get(axis.lower(), axis.lower())


def same_labels(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two coordinates of one length agree. One file may hold the grid in float32."""
    ours, theirs = np.asarray(first), np.asarray(second)
    if ours.dtype.kind not in "if" or theirs.dtype.kind not in "if":
        return bool(np.array_equal(ours, theirs))
    return np.allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(ours).max())


def is_reordered(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two coordinates have the same labels in different orders."""
    return (
        len(first) == len(second)
        and not same_labels(first, second)
        and same_labels(sorted(first), sorted(second))
    )


def repeated(axes: Sequence[str]) -> list[str]:
    """Return the names that occur twice. Several channel axes are fine: they are flattened."""
    return [name for name in dict.fromkeys(axes) if name != CHANNEL and axes.count(name) > 1]
