"""One step of a daily cycle: from a state, a forecast and the record, to bounds and a new state.

The bounds are written before the state. So a run that is killed between the two has changed no
state, and the next run writes them again.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from filelock import FileLock

from cpfast.arrays.lazy import LazyArray
from cpfast.conformal.adaptive.online import OnlineBand, first_core, keep_offset, turn_of
from cpfast.conformal.bands.datasets import bound_attributes
from cpfast.conformal.guarantees.base import percent
from cpfast.data.opening import describe, open_record
from cpfast.data.pairing.records import Pairing
from cpfast.errors import warn
from cpfast.samples.predictions import Members, Quantiles
from cpfast.streaming.accumulator import fingerprint
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import check_options, load_band
from cpfast.workflows.inputs import Inputs, open_inputs, truth_for
from cpfast.workflows.paths import check_dataset_output, check_output, split_argument
from cpfast.workflows.results import create_results

_BOUNDS = ("lower", "upper")


class Stepped(NamedTuple):
    online: OnlineBand
    issued: int
    """How many forecasts got bounds."""
    observed: int
    """How many of the record's dates were new."""


def step_files(
    state: Path, band: Path | None, files: Files, out: str, *, overwrite: bool
) -> Stepped:
    """`files.truth` is the record. `band` starts the state if there is none yet."""
    sources = [*files.read, *([] if band is None else [str(band)])]
    check_output(state, sources, overwrite=True, option="STATE")
    check_dataset_output(out, [str(state), *sources], overwrite=True)
    if (target := state.resolve()) == Path(out).resolve():
        raise ValueError(f"{out} is also the state. Choose another place for --out.")
    # A save replaces the state's file, so the lock lies beside it.
    with FileLock(target.with_name(f".{target.name}.lock")):
        online = _open_state(state, band, files)
        path, variables = split_argument(str(files.truth))
        with (
            open_inputs(replace(files, truth=None, valid_time=False)) as inputs,
            open_record(
                path, variables=variables or files.variable or None, axes=files.truth_axes
            ) as parts,
        ):
            schema, before = first_core(online).spec.schema, online.time
            check_options(schema, inputs.arguments, "band")
            keep_offset(online, files.lead_offset)
            frame = inputs.labels.only(inputs.labels.dims[2:])
            record = truth_for(schema.labels, Pairing.of_each_time(frame, parts, str(path)))
            issued = _cycle(online, inputs, record, out, overwrite=overwrite)
        online.save(state, overwrite=True)
    return Stepped(online, issued, online.time - before)


def _open_state(state: Path, band: Path | None, files: Files) -> OnlineBand:
    if state.exists():
        return OnlineBand.load(state)
    if band is None:
        raise FileNotFoundError(f"there is no state {state}. To start one, give --band.")
    return OnlineBand(load_band(band, files))


def _cycle(
    online: OnlineBand, inputs: Inputs, record: LazyArray, out: str, *, overwrite: bool
) -> int:
    """Observe the record and issue each new forecast in time order, as a loop over days would."""
    dim, count = next(iter(inputs.labels.sizes.items()))
    arguments = dict(inputs.arguments)
    mask = arguments.pop("mask", None)
    forecasts = [_forecast(arguments, row) for row in range(count)]
    turns = [turn_of(online, **forecast) for forecast in forecasts]
    rows = [row for row in range(count) if turns[row].is_new and not turns[row].is_late]
    # Bounds that are there were written when these forecasts were new, and are not made again.
    written = _step_in(out)
    if not rows and (count == 1 or written is None):
        rows = [row for row in range(count) if turns[row].is_newest]
    if not rows and not _includes(written, [turn.start for turn in turns]):
        raise ValueError(
            "the state has gone past every forecast in PRED, and has learnt from later truths, so "
            "it cannot give their bounds again, or for the first time. Use any that were written "
            "then, or --band with a new state."
        )
    rows.sort(key=lambda row: turns[row].start)
    if len({turns[row].start for row in rows}) < len(rows):
        raise ValueError("PRED has several forecasts with one start. Choose one with --samples.")
    if late := sum(turn.is_late for turn in turns):
        warn(
            f"{late} of the forecasts in PRED came after the state had learnt from later truths, "
            "and get no bounds."
        )
    online.observe(cast(Any, record), mask=mask)
    if not rows:
        return 0
    core = first_core(online)
    step = " ".join(
        [str(fingerprint(*core.radii)).split()[-1], *(repr(turns[row].start) for row in rows)]
    )
    attrs = {
        "guarantee": f"each cell covers {percent(1 - core.alpha)} of its truths in the long run",
        "alpha": float(core.alpha),
        "online_step": step,
    }

    def arrays(units: str | None) -> dict[str, dict[str, Any]]:
        return {name: bound_attributes(core, name, units) for name in _BOUNDS}

    labels = inputs.labels.moved({dim: np.array(rows)})
    dtype = f"f{max(core.radii[0].itemsize, inputs.pred.dtype.itemsize, 4)}"
    replaces = overwrite or (written is not None and {*written} <= {*step.split()})
    with create_results(out, inputs, labels, arrays, attrs, dtype, overwrite=replaces) as write:
        for place, row in enumerate(rows):
            for name, side in zip(_BOUNDS, online.issue(**forecasts[row]), strict=True):
                write(name, slice(place, place + 1), np.asarray(side))
            online.observe(cast(Any, record), mask=mask)
    return len(rows)


def _forecast(arguments: dict[str, Any], row: int) -> dict[str, Any]:
    def one(value: Any) -> Any:
        if isinstance(value, Members):
            return Members(one(value.array), value.axis)
        if isinstance(value, Quantiles):
            return Quantiles(one(value.lower), one(value.upper))
        if isinstance(value, LazyArray):
            return value.select({value.labels.dims[0]: slice(row, row + 1)})
        return value[row : row + 1].present()

    return {name: one(value) for name, value in arguments.items()}


def _step_in(out: str) -> list[str] | None:
    """If a step wrote these bounds: its first band's fingerprint, and its forecasts' starts."""
    with suppress(OSError, ValueError, KeyError):
        return str(describe(out)["attributes"]["online_step"]).split()
    return None


def _includes(written: list[str] | None, starts: list[float]) -> bool:
    return written is not None and any(repr(start) in written for start in starts)
