"""The files of a command, opened as lazy arrays under the names of `calibrate`'s arguments."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from cpfast.arrays.lazy import LazyArray
from cpfast.data import Trajectories, open_trajectories
from cpfast.data.opening import open_record
from cpfast.data.pairing.records import Pairing
from cpfast.errors import warn
from cpfast.labels.labels import Labels
from cpfast.labels.valid_times import offset_text, offset_to_use, stated_offset
from cpfast.samples.aligning import aligned
from cpfast.samples.predictions import Members, Quantiles
from cpfast.workflows.cell_arrays import read_cell_array
from cpfast.workflows.ensembles import as_members, axes_with_members, axes_without_members
from cpfast.workflows.files import Files
from cpfast.workflows.mesh_inputs import names_meshes
from cpfast.workflows.paths import split_argument
from cpfast.workflows.spans import positions_of
from cpfast.workflows.strata import read_strata


class Inputs(NamedTuple):
    pred: Trajectories
    axes: tuple[str, ...]
    """Those of the arrays: the file's, less any of members."""
    labels: Labels
    """The forecasts', on those axes."""
    arguments: dict[str, Any]
    """By their names in `calibrate`."""

    @property
    def size(self) -> int:
        return math.prod(self.labels.sizes.values())


@contextmanager
def open_inputs(files: Files, band: Labels | None = None) -> Iterator[Inputs]:
    """`band` has the labels of a band that they are for, whose offset and climatology apply."""
    if names_meshes(files):
        raise ValueError(
            f"{files.pred} holds meshes, which have no cells in common, and this needs a grid. "
            "Meshes take a band that cpfast calibrate made from meshes, and a monitor."
        )
    if files.feature:
        raise ValueError(f"--feature names an array of mesh files, and {files.pred} is none.")
    with ExitStack() as stack:

        def opened(name: str, opener: Any = open_trajectories) -> Any:
            path, variables = split_argument(files.arguments[name])
            axes: str | list[str] | None = files.axes
            if name == "truth":
                axes = files.truth_axes or axes_without_members(files.axes, files.members)
            elif files.members is not None and axes is None:
                axes = axes_with_members(path, files.members)
            chosen = variables or files.variable or None
            return stack.enter_context(opener(path, variables=chosen, axes=axes))

        names = ["pred", "upper", "scale", *["truth"] * (not files.valid_time)]
        data = {name: opened(name) for name in names if name in files.arguments}
        arrays = {name: LazyArray.of(name, opened_file) for name, opened_file in data.items()}
        axes, by_sample = data["pred"].axes, {}
        if files.members is not None:
            arrays["pred"], axes = as_members(
                data["pred"], files.members, sort_space=bool(files.axes)
            )
        dims = arrays["pred"].labels.dims[: len(axes)]
        for name in ("strata", "clusters"):
            if (argument := getattr(files, name)) is not None:
                own = read_strata(name, argument, arrays["pred"].labels)
                by_sample[name] = own[
                    positions_of(files.samples, arrays["pred"].labels, 0)
                ].present()
        _select(files, data, arrays, dims)
        labels = arrays["pred"].labels.only(dims)
        if files.valid_time:
            arrays["truth"] = _truth(files, labels, opened("truth", open_record), band)
        for name in files.arguments.keys() & {"mask", "weights"}:
            arrays[name] = read_cell_array(
                files.arguments[name], f"--{name}", data["pred"], axes, labels
            )
        arguments: dict[str, Any] = arrays | by_sample
        if files.members is not None:
            arguments["pred"] = Members(arguments["pred"], -1)
        elif "upper" in arguments:
            arguments["pred"] = Quantiles(arguments["pred"], arguments.pop("upper"))
        yield Inputs(data["pred"], axes, labels, arguments)


def _select(
    files: Files, data: dict[str, Trajectories], arrays: dict[str, LazyArray], dims: tuple[str, ...]
) -> None:
    """Cut `arrays` to the samples and frames asked for. `dims` are pred's, less any of members.

    Files that hold as many are matched whole, so that a slice is of the same dates in each. A
    truth with a range of its own goes by position along that axis.
    """
    shape, after_matching = data["pred"].shape, {}
    spans = ((files.samples, files.truth_samples), (files.frames, files.truth_frames))
    # Without leads beside them, one file's start times may be read as another's frames.
    swapped = shape[1::-1] if 1 in shape[:2] else None
    for axis, (span, truth_span) in enumerate(spans):
        alike = all(x.shape[axis] == shape[axis] or x.shape[:2] == swapped for x in data.values())
        late = alike and truth_span is None and not files.valid_time
        if late and span:
            after_matching[dims[axis]] = positions_of(span, arrays["pred"].labels, axis)
        for name, array in arrays.items():
            if late and name != "pred":
                continue
            dim = array.labels.dims[axis]
            own = positions_of((name == "truth" and truth_span) or span, array.labels, axis)
            if not range(array.shape[axis])[own]:
                _refuse_empty(
                    data[name], record=name == "truth" and len(data[name]) == 1 < shape[0]
                )
            if not late and own != slice(None):
                array = array.select({dim: own})
            if name == "truth" and truth_span:
                coords = {k: x for k, x in array.labels.coords.items() if dim not in x.dims}
                array = replace(array, labels=replace(array.labels, coords=coords))
            arrays[name] = array
    pred = arrays["pred"]
    for name, array in arrays.items():
        if name != "pred":
            _check_shape(name, data, array.shape, pred.shape[: len(dims)])
            array = (
                aligned(name, array, pred.labels.only(dims), pred.is_plain)
                if after_matching
                else array
            )
        arrays[name] = array.select(after_matching)


def _refuse_empty(data: Trajectories, *, record: bool) -> None:
    samples, frames = data.shape[:2]
    advice = " Use --valid-time if the truth is one long record." if record else ""
    raise ValueError(
        f"{data.path} has {samples} sample{'' if samples == 1 else 's'} of {frames} "
        f"frame{'' if frames == 1 else 's'}, and the chosen ranges leave none.{advice}"
    )


def _check_shape(
    name: str, data: dict[str, Trajectories], shape: tuple[int, ...], wanted: tuple[int, ...]
) -> None:
    """The order of the axes is left to their names."""
    if sorted(shape) == sorted(wanted):
        return
    advice = ""
    if name == "truth" and sorted(shape[2:]) == sorted(wanted[2:]):
        advice = (
            " Choose the matching ones with --truth-samples or --truth-frames, or use --valid-time "
            "if the truth is one long record."
        )
    raise ValueError(
        f"as [sample, time, channel, *space], pred in {data['pred'].path} is {list(wanted)}, but "
        f"{name} in {data[name].path} is {list(shape)}. They must be equal.{advice}"
    )


def _truth(files: Files, pred: Labels, record: list[LazyArray], band: Labels | None) -> LazyArray:
    offset = offset_to_use(files.lead_offset, stated_offset(band))
    pairing = Pairing.of(pred, record, lead_offset=offset, name=str(files.truth), by_position=True)
    pairing = pairing.stating_offset(offset_text(offset))
    if missing := pairing.missing():
        warn(missing)
    if files.climatology:
        return pairing.truth(pairing.climatology(*files.climatology, "--climatology"))
    return truth_for(band, pairing)


def truth_for(band: Labels | None, pairing: Pairing) -> LazyArray:
    """Less the band's climatology, if it has one."""
    if band is None or (found := band.climatology()) is None:
        return pairing.truth()
    stored = LazyArray.from_values(found[0], found[1].values)
    return pairing.truth(pairing.on_frame(stored, found[1].attrs, by_position=True))
