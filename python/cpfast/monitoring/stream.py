"""Inputs in time order as the alarm's bets: one for each cluster, and less for dependent ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cpfast.monitoring.alarm import Alarm


@dataclass(eq=False)
class Stream:
    """A cluster is represented by one of its inputs, drawn at random once the next has begun."""

    alarm: Alarm
    size: int = 1
    """How many successive inputs are taken for a cluster if they have no labels."""
    span: float = 1.0
    """How many successive clusters are worth an independent one."""
    pace: float = 0.0
    """The time between those, or 0 if the reference had no dates."""
    last_date: float = math.nan
    open_date: float = math.nan
    open_scores: list[float] = field(default_factory=list)
    open_key: int | None = None
    closed_keys: set[int] = field(default_factory=set)

    @property
    def time(self) -> int:
        return self.alarm.time + len(self.open_scores)

    def add(
        self, scores: Sequence[float], keys: Sequence[int] | None, dates: Sequence[float] | None
    ) -> None:
        rows = [*range(len(scores))]
        if keys is not None:
            order = {key: place for place, key in enumerate(dict.fromkeys([self.open_key, *keys]))}
            rows.sort(key=[order[key] for key in keys].__getitem__)
        for row in rows:
            key = None if keys is None else keys[row]
            if key in self.closed_keys:
                self.alarm.time += 1
                continue
            if key != self.open_key:
                self._close()
            if not self.open_scores:
                self.open_key, self.open_date = key, math.nan if dates is None else dates[row]
            self.open_scores.append(scores[row])
            if key is None and len(self.open_scores) == self.size:
                self._close()

    def _close(self) -> None:
        if not (count := len(self.open_scores)):
            return
        alarm, elapsed = self.alarm, abs(self.open_date - self.last_date)
        drawn = (
            np.random.default_rng([alarm.seed, alarm.time, 1]).integers(count) if count > 1 else 0
        )
        steps = elapsed / self.pace if self.pace and not math.isnan(elapsed) else 1
        alarm.add(self.open_scores[drawn], weight=min(1, steps / self.span), inputs=count)
        if self.open_key is not None:
            self.closed_keys.add(self.open_key)
        self.last_date, self.open_scores, self.open_key = self.open_date, [], None
