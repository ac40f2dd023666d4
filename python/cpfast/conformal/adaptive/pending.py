"""The forecasts of an online band that await their truths, and the truths that await their turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast.labels.periods import SPAN_ROWS

REMEMBERED = 30
"""How many of the latest starts and dates are kept, and so for how long a truth may be late."""


class Entry(NamedTuple):
    """One lead of one forecast. Without dates, `start` and `date` are NaN."""

    stratum: int
    lead: int
    start: float
    date: float
    due: int
    """The count of frames at which an undated truth is its own, or 0 if that never is."""
    values: Tensor
    """[arrays, cells]: the bounds, what the step needs of the forecast, and at last the truth."""
    cells: Tensor | None = None
    """Which cells of the frame those are, if the others have had their truths."""
    span: tuple[float, ...] = (math.nan,) * SPAN_ROWS
    """The period or the month that it is for, as in `Spans`."""

    @property
    def places(self) -> Tensor | slice:
        return slice(None) if self.cells is None else self.cells

    @property
    def has_span(self) -> bool:
        return not all(map(math.isnan, self.span))

    def meeting(self, frame: Tensor, known: float = math.nan) -> "Entry":
        """Its date becomes the one at which its truth was `known`."""
        return self._replace(date=known, values=torch.cat([self.values, frame[None, self.places]]))


class Truth(NamedTuple):
    date: float
    """That of the entries which it is for."""
    known: float
    """The same, or later if it is over a period that ends later."""
    frame: Tensor


@dataclass(eq=False)
class Pending:
    """Frames are flat. Each cell of an entry meets one truth at most."""

    tracked: Tensor
    """[strata, leads, cells]: where there is a radius."""
    time: int = 0
    waiting: list[Entry] = field(default_factory=list)
    arrived: list[Entry] = field(default_factory=list)
    """Those that have met their truths, from which no forecast has learnt yet."""
    starts: list[float] = field(default_factory=list)
    observed: list[float] = field(default_factory=list)
    newest: Tensor | None = None
    """The frame of the last observed date, which is the truth of lead 0 if that comes after it."""
    learnt: float = -math.inf
    """The latest date of a truth that has moved the radii."""

    def add(self, entries: Sequence[Entry]) -> None:
        """Take a forecast, with an entry for each lead. Only the newest one can be replaced."""
        if math.isnan(start := entries[0].start):
            self.waiting = [
                old
                for old in self.waiting
                if not (math.isnan(old.start) and old.due == entries[old.lead].due)
            ] + [*entries]
        elif self.is_new(start):
            self.starts = sorted([*self.starts, start])[-REMEMBERED:]
            self.waiting += [entry for entry in entries if entry.span[0] != entry.span[1]]
            # Only a record can show which of its frames is a period's or a month's.
            if self.newest is not None and not any(entry.has_span for entry in entries):
                self._match([Truth(self.observed[-1], self.observed[-1], self.newest)])
        elif start == self.starts[-1]:
            for place, old in enumerate(self.waiting):
                if old.start == start:
                    new = entries[old.lead]
                    values = new.values[:, old.places]
                    self.waiting[place] = old._replace(stratum=new.stratum, values=values)

    def is_new(self, start: float) -> bool:
        return bool(_unknown([start], self.starts))

    def begins_with_its_truth(self, start: float) -> bool:
        """Whether one of the first two forecasts starts an instant before the newest truth."""
        is_early = len(self.starts) < 2 and self.is_new(start)
        return is_early and self.observed[-1:] == [math.nextafter(start, math.inf)]

    def take_next(self, frame: Tensor) -> list[Entry]:
        """Take a frame that has no date, and give the entries that are due with it."""
        self.time += 1
        due = [entry.meeting(frame) for entry in self.waiting if entry.due == self.time]
        self.waiting = [entry for entry in self.waiting if entry.due != self.time]
        return due

    def take_dated(
        self, dates: Sequence[float], frame: Tensor, truths: Iterable[Truth]
    ) -> list[Entry]:
        """Take the dates that have come, the `frame` of the last, and the truths that are awaited.

        It gives the entries without dates that are due, since those count each new date.
        """
        new = _unknown(dates, self.observed)
        counted = [entry for entry in self.waiting if math.isnan(entry.date)]
        if counted and len(new) > 1:
            raise ValueError(
                f"truth has {len(new)} new dates, and forecasts that had no dates still wait. "
                "Observe one frame at a time until their truths are in."
            )
        self.time += len(new)
        self.observed = sorted([*self.observed, *new])[-REMEMBERED:]
        if max(dates) == self.observed[-1]:
            self.newest = frame.clone()
        self._match(truths)
        # A truth is given up only when both the forecasts and the truths have left it far behind.
        oldest = min(
            x[0] if len(x) == REMEMBERED else -math.inf for x in (self.starts, self.observed)
        )
        self.waiting = [
            entry
            for entry in self.waiting
            if (entry.due > self.time if math.isnan(entry.date) else entry.date >= oldest)
        ]
        return [entry.meeting(frame) for entry in counted if entry.due == self.time]

    def release(self, start: float) -> list[Entry]:
        """Give up the arrived entries that a forecast from `start` may know of."""
        known = [entry for entry in self.arrived if entry.date <= start]
        self.arrived = [entry for entry in self.arrived if entry.date > start]
        self.learnt = max([self.learnt, *(entry.date for entry in known)])
        return known

    def _match(self, truths: Iterable[Truth]) -> None:
        by_date = defaultdict(list)
        for entry in self.waiting:
            by_date[entry.date].append(entry)
        for date, known, frame in truths:
            gaps = frame.isnan()
            entries, by_date[date] = by_date[date], []
            whole = not (entries and gaps.any())
            for entry in entries:
                if not whole and (absent := gaps[entry.places]).all():
                    by_date[date].append(entry)
                    continue
                self.arrived.append(entry.meeting(frame, known))
                if whole:
                    continue
                late = (absent & self.tracked[entry.stratum, entry.lead, entry.places]).nonzero()
                if len(late := late.view(-1)):
                    cells = late if entry.cells is None else entry.cells[late]
                    by_date[date].append(entry._replace(values=entry.values[:, late], cells=cells))
        self.waiting = [entry for entries in by_date.values() for entry in entries]


def in_turns(entries: Iterable[Entry]) -> list[list[Entry]]:
    """In the order of their dates. Those of a turn have one stratum, and each its own lead."""
    turns, earlier = defaultdict(list), Counter[tuple[float, int, int]]()
    for entry in entries:
        date = -math.inf if math.isnan(entry.date) else entry.date
        turns[date, earlier[date, entry.stratum, entry.lead], entry.stratum].append(entry)
        earlier[date, entry.stratum, entry.lead] += 1
    return [turns[key] for key in sorted(turns)]


def _unknown(times: Iterable[float], latest: list[float]) -> list[float]:
    """What is older than all that are remembered is taken to have come before."""
    oldest = latest[0] if len(latest) == REMEMBERED else -math.inf
    return [time for time in {*times} - {*latest} if time > oldest]
