"""A label for each sample, such as its season, validated once."""

import difflib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.convert import on_host
from cpfast.arrays.devices import to_device
from cpfast.labels.dimensions import INITS
from cpfast.labels.labels import Coordinate, Labels, has_names
from cpfast.labels.times import with_dates

Label: TypeAlias = str | int | float
StrataOption: TypeAlias = Any
"""A label for each sample, as a sequence or an array of any library, or one label for them all."""

_MOST_LISTED = 12
_OTHER_PARTS_OF_DATES = ("year", "quarter", "day", "dayofyear", "dayofweek", "weekday", "hour")
_SEASONS = ("DJF", "MAM", "JJA", "SON")


@dataclass(frozen=True, eq=False)
class Strata:
    """Which stratum each sample is in."""

    labels: tuple[Label, ...]
    """Distinct and sorted. Some may have no sample."""
    codes: NDArray[np.intp]
    """For each sample, the position of its label."""

    @classmethod
    def check(cls, given: Any, count: int, name: str = "strata") -> "Strata":
        """For `count` samples, in their order. `name` is the argument's."""
        if isinstance(given, Strata):
            return given
        values = _as_array(given)
        if not values.ndim and values.dtype.kind == "O" and _is_no_label(values[()]):
            raise TypeError(
                f"{name} is a {type(given).__name__}. It must be a list or an array, with "
                "a label for each sample in their order."
            )
        if values.shape not in ((), (count,)):
            raise ValueError(
                f"{name} has shape {values.shape}, and there are {count} samples. Give a "
                "label for each sample, or one label for them all."
            )
        values = values.reshape(-1)
        if values.dtype.kind in "OT":
            distinct, places = values, np.arange(len(values))
        else:
            distinct, places = np.unique(values, return_inverse=True)
        named = [as_label(label, name) for label in distinct]
        labels = in_order(named)
        code = {label: i for i, label in enumerate(labels)}
        codes = np.array([code[label] for label in named], np.intp)[places]
        return cls(labels, np.broadcast_to(codes, count))

    def __getitem__(self, rows: slice | Tensor) -> "Strata":
        chosen = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return replace(self, codes=self.codes[chosen])

    def present(self) -> "Strata":
        """Without the labels that have no sample."""
        used, codes = np.unique(self.codes, return_inverse=True)
        return Strata(tuple(self.labels[code] for code in used), codes)

    def split(self, device: torch.device) -> Iterator[tuple[Label, slice | Tensor]]:
        """Each label that has samples, and their rows: a slice if they are evenly spaced."""
        order = self.codes.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.codes[order])) + 1):
            first, last = int(rows[0]), int(rows[-1])
            step = int(rows[1]) - first if len(rows) > 1 else 1
            if (np.diff(rows) == step).all():
                yield self.labels[self.codes[first]], slice(first, last + 1, step)
            else:
                yield self.labels[self.codes[first]], to_device(torch.from_numpy(rows), device)


def along_samples(samples: Labels) -> dict[str, Coordinate]:
    """The coordinates with a value for each sample.

    The `samples` of a single field have no dimension, and their coordinates are scalars.
    """
    return {
        key: coordinate
        if coordinate.dims
        else coordinate._replace(dims=(key,), values=np.reshape(coordinate.values, 1))
        for key, coordinate in samples.coords.items()
        if coordinate.dims == samples.dims
    }


def labels_named(name: str, samples: Labels) -> list[Any] | None:
    """The values of the samples' coordinate of this name, or their "season" or "month", if any."""
    coords = along_samples(samples)
    if name in coords:
        return [*with_dates(coords[name]).plain()]
    owner, _, part = name.rpartition(".")
    if part in ("season", "month"):
        starts = samples.dims or [key for key in (*sorted(INITS), "time") if key in coords]
        months = _months(name, coords.get(owner or next(iter(starts), "")))
        return months if part == "month" else [_SEASONS[month % 12 // 3] for month in months]
    if owner in coords and part in _OTHER_PARTS_OF_DATES:
        raise ValueError(f"{name!r} is no coordinate. Pass the labels, as pred[{name!r}].")
    return None


def refuse_one_label(given: StrataOption, strata: Strata | None) -> None:
    """In a whole calibration set, it can only have been meant as the name of some labels."""
    if isinstance(given, Label) and strata is not None and strata.labels == (given,):
        raise ValueError(
            f"strata is {given!r}, which would put all samples in one stratum. Give a "
            "label for each sample, or with DataArrays the name of a coordinate of the samples."
        )


def check_batch_label(name: str, strata: Strata, samples: Labels | None) -> None:
    """One text may label a whole batch, unless it was more likely meant to name some labels."""
    if strata.labels != (name,):
        return
    names = [key for key, x in ({} if samples is None else samples.coords).items() if x.dims]
    meant = difflib.get_close_matches(name.lower(), [*names, "season", "month"], 1, 0.8)
    if meant or (samples is not None and not samples.of_file):
        guess = f" Did you mean {meant[0]!r}?" if meant and meant[0] != name else ""
        raise ValueError(
            f"strata is {name!r}, which is no coordinate of the samples, and would put them all in "
            f"one stratum.{guess} Give a label for each sample, as in [{name!r}] * len(pred)."
        )


def as_label(value: object, name: str = "strata") -> Label:
    """Text or a Python number. Anything else, such as a pandas `Interval`, goes by its text."""
    if type(value) in (str, int):
        return value  # type: ignore[return-value]
    if isinstance(value := on_host(value), np.ndarray) or has_names(value):
        value = _as_array(value)[()]
    label: Label
    if isinstance(value, bytes):
        label = value.decode(errors="backslashreplace")
    elif isinstance(value, bool | np.bool_):
        label = bool(value)
    elif isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        label = int(value)
    elif isinstance(value, float | np.floating):
        label = float(str(value))  # So that float32's 0.1 is float64's.
    else:
        label = str(value)
    missing = not isinstance(value, str | bytes) and label in ("None", "NaT", "<NA>")
    if missing or (isinstance(label, float) and math.isnan(label)):
        raise ValueError(
            f"{name} has the missing label {label}. Give those samples a label of their "
            "own, or leave them out."
        )
    return label


def count_of(given: StrataOption) -> int:
    """How many samples these labels are for, where nothing else tells."""
    shape = _as_array(given).shape
    return shape[0] if shape else 1


def in_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """The distinct ones: numbers, and then texts."""
    return tuple(sorted(set(labels), key=lambda label: (isinstance(label, str), label)))


def stored_labels(text: str | bytes) -> tuple[Label, ...]:
    """Read a JSON list of labels. Anything else is damage to a file."""
    try:
        stored = json.loads(text)
    except (ValueError, TypeError):
        stored = None
    plain = isinstance(stored, list) and all(isinstance(label, Label) for label in stored)
    if not (isinstance(stored, list) and plain and 0 < len(stored) == len(set(stored))):
        raise OSError(f"{text!r:.100} is not a list of different labels")
    return tuple(stored)


def listed(labels: Sequence[object]) -> str:
    more = len(labels) - _MOST_LISTED
    return ", ".join(map(repr, labels[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")


def _months(name: str, starts: Coordinate | None) -> list[int]:
    if starts is not None:
        dates = with_dates(starts).values
        days = dates.astype("M8[D]").tolist() if dates.dtype.kind == "M" else dates.tolist()
        if all(hasattr(day, "month") for day in days):
            return [day.month for day in days]
    raise ValueError(
        f"strata {name!r} needs the date on which each forecast starts, and the "
        "predictions do not have them all. Give a label for each sample."
    )


def _as_array(given: Any) -> NDArray[Any]:
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        return np.where(given.mask, np.array(None), given.data)
    if isinstance(given, list | tuple):
        # NumPy would make text of the numbers in a mixed list.
        labels = [x[()] if type(x) is np.ndarray else x for x in map(on_host, given)]
        return np.array(labels, object)
    return np.asarray(on_host(given))


def _is_no_label(value: object) -> bool:
    """Such as a set, a generator or a function, whose text would pass for one label."""
    return callable(value) or (isinstance(value, Iterable) and not isinstance(value, str | bytes))
