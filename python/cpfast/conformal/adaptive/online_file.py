"""The moving parts of an online band in its file. docs/reference/formats.md has the layout."""

import math
from collections.abc import Sequence
from dataclasses import replace

import h5py
import numpy as np
import torch
from torch import Tensor

from cpfast.conformal.adaptive.pending import Entry, Pending
from cpfast.conformal.adaptive.tracker import Tracker
from cpfast.labels.periods import SPAN_ROWS
from cpfast.storage.entries import read_tensor, write_tensor

_COLUMNS = 6  # An entry's numbers, and how many cells it has.
_LISTS = ("waiting", "arrived")
_TIMES = ("starts", "observed")


def write_tracker(group: h5py.Group, tracker: Tracker) -> None:
    for name in ("radius", "step", "counts", "shared"):
        if (tensor := getattr(tracker, name)) is not None:
            write_tensor(group, name, tensor)


def read_tracker(group: h5py.Group, blank: Tracker, *, framed: bool) -> Tracker:
    """With `framed`, the arrays have an axis of length 1 before the field."""

    def read(name: str, kind: str) -> Tensor:
        like: Tensor = getattr(blank, name)
        shape = (len(like), *[1] * framed, *like.shape[1:])
        return read_tensor(group, name, shape, kind).to(like).view(like.shape)

    shared = read("shared", "f") if blank.automatic and "shared" in group else None
    radius, step, counts = read("radius", "f"), read("step", "f"), read("counts", "i")
    return replace(blank, radius=radius, step=step, counts=counts, shared=shared)


def write_pending(file: h5py.Group, pending: Pending) -> None:
    for name in _LISTS:
        group, entries = file.create_group(name), getattr(pending, name)
        numbers = [[*entry[: _COLUMNS - 1], entry.values.shape[1]] for entry in entries]
        group["table"] = np.array(numbers, float).reshape(-1, _COLUMNS)
        if entries:
            write_tensor(group, "values", torch.cat([entry.values for entry in entries], 1))
        if any(entry.has_span for entry in entries):
            group["spans"] = np.array([entry.span for entry in entries])
        if cells := [entry.cells for entry in entries if entry.cells is not None]:
            write_tensor(group, "cells", torch.cat(cells))
    for name in _TIMES:
        file[name] = np.array(getattr(pending, name), float)
    file.attrs["learnt"] = pending.learnt
    if pending.newest is not None:
        write_tensor(file, "newest", pending.newest)


def read_pending(file: h5py.Group, blank: Pending, arrays: int) -> Pending:
    """A waiting entry has so many `arrays`."""
    tracked = blank.tracked
    waiting, arrived = (
        _read_entries(file[name], tracked, arrays + truths) for truths, name in enumerate(_LISTS)
    )
    starts, observed = (
        read_tensor(file, name, (file[name].size,), "f").tolist() for name in _TIMES
    )
    newest = (
        read_tensor(file, "newest", tracked.shape[2:], "f").to(tracked.device) if observed else None
    )
    learnt = float(file.attrs.get("learnt", max(starts, default=-math.inf)))
    if not learnt < math.inf:
        raise OSError(f"learnt is {learnt}, where a date belongs")
    return Pending(tracked, blank.time, waiting, arrived, starts, observed, newest, learnt)


def read_queues(
    groups: Sequence[h5py.Group], blank: Pending, parts: int, longest: int, frame: Sequence[int]
) -> Pending:
    """Up to version 3, each stratum has a slot for each lead and each step of the longest delay."""
    waiting, slots = [], (longest, blank.tracked.shape[1])
    for stratum, group in enumerate(groups):
        values = read_tensor(group, "bounds", (2, *slots, *frame), "f")
        if parts:
            forecasts = read_tensor(group, "forecasts", (parts, *slots, *frame), "f")
            values = torch.cat([values, forecasts])
        values = values.reshape(len(values), *slots, -1).to(blank.tracked.device)
        for left, lead in read_tensor(group, "due", slots, "b").nonzero().tolist():
            due, own = blank.time + 1 + left, values[:, left, lead].clone()
            waiting.append(Entry(stratum, lead, math.nan, math.nan, due, own))
    return replace(blank, waiting=waiting)


def _read_entries(group: h5py.Group, tracked: Tensor, arrays: int) -> list[Entry]:
    table = read_tensor(group, "table", (len(group["table"]), _COLUMNS), "f").tolist()
    if not table:
        return []
    strata, leads, whole = tracked.shape
    if not all(0 <= x[0] < strata and 0 <= x[1] < leads and 0 < x[-1] <= whole for x in table):
        raise OSError("it holds a forecast of a stratum, a lead or a size that its band lacks")
    sizes = [int(row[-1]) for row in table]
    values = read_tensor(group, "values", (arrays, sum(sizes)), "f").to(tracked.device)
    lengths, cells = [size % whole for size in sizes], tracked.new_empty(0, dtype=torch.int64)
    if any(lengths):
        cells = read_tensor(group, "cells", (sum(lengths),), "i").to(cells)
        if not bool(((cells >= 0) & (cells < whole)).all()):
            raise OSError("it holds a forecast of a cell that its band lacks")
    entries = [
        Entry(
            int(stratum), int(lead), start, date, int(due), own.clone(), some if len(some) else None
        )
        for (stratum, lead, start, date, due, _), own, some in zip(
            table, values.split(sizes, 1), cells.split(lengths), strict=True
        )
    ]
    if "spans" not in group:
        return entries
    spans = read_tensor(group, "spans", (len(table), SPAN_ROWS), "f").tolist()
    return [entry._replace(span=(*span,)) for entry, span in zip(entries, spans, strict=True)]
