"""The forcing and the first state of `calibrate_model`, handed out as the samples come."""

from collections.abc import Mapping
from typing import Any

from cpfast.forecast.batch import Series, as_forcing, as_state, cut, for_steps, state_of
from cpfast.forecast.runner import Options
from cpfast.forecast.trees import leaves


class SampleInputs:
    """Each array has a row for every sample, in their order, or one row that they share."""

    def __init__(self, forcing: object, state: object, *, in_order: bool) -> None:
        """`in_order` says that the samples come as such rows would have them."""
        self._forcing, self._state = as_forcing(forcing, None), as_state(state, None)
        counts = {array.shape[0] for array in leaves([self._forcing, self._state])} - {1}
        if len(counts) > 1:
            raise ValueError(
                f"forcing and state have {sorted(counts)} rows. Each array must have one for every "
                "sample, or 1."
            )
        if counts and not in_order:
            raise ValueError(
                "forcing or state lists the samples, but they may come in another order. Let the "
                "loader give (history, truth, static, forcing), and share the state with [None]."
            )
        self._count = self._end = next(iter(counts), None)
        self._start = self.taken = 0
        self._frames: int | None = None

    def keep(self, samples: range, total: int, frames: int) -> None:
        """Of a file's `total` trajectories with so many `frames`, only these will come."""
        if self._count not in (None, total):
            raise self._miscounted(str(total))
        self._start, self._end, self._frames = samples.start, self._count and samples.stop, frames

    def take(
        self, rows: int, steps: int, following: int = 1, history: int = 0, own: Any = None
    ) -> Options:
        """Those of the next samples, with a batch's `own` forcing, for `steps` frames.

        The data has `following` frames to predict. Trajectories have `history` more before those.
        """
        first = self._start + self.taken
        samples = slice(first, first + rows)
        if self._end is not None and samples.stop > self._end:
            raise self._miscounted("more")
        self.taken += rows
        forcing = {name: cut(series, samples) for name, series in self._forcing.items()}
        forcing |= as_forcing(own, rows)
        following = following if self._frames is None else self._frames - history
        return {
            "forcing": _first_steps(forcing, steps, following, history),
            "state": state_of(self._state, samples, rows),
        }

    def check_used(self) -> None:
        if self._end not in (None, self._start + self.taken):
            raise self._miscounted(str(self.taken))

    def _miscounted(self, found: str) -> ValueError:
        return ValueError(
            f"forcing or state has {self._count} rows, but data has {found} samples. Give one for "
            "each, or 1 to share it."
        )


def _first_steps(
    forcing: Mapping[str, Series], steps: int, following: int, history: int
) -> dict[str, Series]:
    found = {}
    for name, series in forcing.items():
        # An entry for each step, or for each frame of the data, of which the steps take some.
        length = steps if series.shape[1] == steps else following
        found[name] = cut(
            for_steps({name: series}, length, history)[name], slice(None), slice(steps)
        )
    return found
