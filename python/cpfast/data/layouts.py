"""The conventions of well-known data sets: which variables are fields, and what their axes are.

Each convention is recognised by its names and by how its arrays fit one another.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpfast.data.axes import (
    CHANNEL,
    SAMPLE,
    TIME,
    Axes,
    from_dimensions,
    from_lengths,
    numbered_group,
    space_names,
)
from cpfast.data.errors import DataError, damaged
from cpfast.data.sources.base import Source, Variable
from cpfast.storage.files import open_stored

KIND, VERSION = "trajectories", 2
INTERVALS, INTERVALS_VERSION = "intervals", 2
_OWN = {
    f"cpfast.{kind}": (kind, n) for kind, n in ((KIND, VERSION), (INTERVALS, INTERVALS_VERSION))
}

Variables = dict[str, Variable]

# The vectors whose lengths tell the axes of the arrays beside them, and the axis of each.
_COORDINATES = {"t": TIME, "time": TIME, "t-coordinate": TIME} | {
    name: axis for axis in "xyz" for name in (axis, f"{axis}-coordinate")
}


@dataclass(frozen=True)
class Layout:
    name: str
    axes: dict[str, Axes] = field(default_factory=dict)
    # The variables to read when the user names none; empty if the file leaves a doubt.
    default: tuple[str, ...] = ()
    # Whether `default` is the input and the output of a steady problem.
    steady: bool = False
    # Lengths of axes that the file states apart from its variables.
    sizes: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


def recognise(source: Source, variables: Variables) -> Layout:
    """Return the convention that the file follows, or else what its dimension names say."""
    for convention in _CONVENTIONS.get(source.format, ()):
        if layout := convention(source, variables):
            return layout
    return _named(variables)


def _gridded(variable: Variable, before: Axes, after: Axes = ()) -> Axes:
    """Name the space axes that lie between those which a convention fixes."""
    return (*before, *space_names(max(0, len(variable.shape) - len(before) - len(after))), *after)


def _vectors(variables: Variables, name: str) -> dict[str, str]:
    """The coordinates in the group of `name`, or else at the top of the file, by their axes."""
    return {
        axis: full
        for group in ("", name[: name.rfind("/") + 1])
        for short, axis in _COORDINATES.items()
        if (full := group + short) in variables
        and math.prod(variables[full].shape) == max(variables[full].shape, default=0) > 1
    }


def _lengths(variables: Variables, name: str) -> dict[str, set[int]]:
    """The lengths that those allow. PDEBench's times may run one past the last frame."""
    lengths = {}
    for axis, full in _vectors(variables, name).items():
        size = max(variables[full].shape)
        lengths[axis] = {size, size - 1} if full.endswith("t-coordinate") else {size}
    return lengths


def _as_one_sample(variables: Variables, name: str) -> list[Axes]:
    """The ways in which coordinates account for every axis of an array."""
    shape = variables[name].shape
    return from_lengths(shape, _lengths(variables, name)) if len(shape) > 1 else []


def _steady(name: str, variables: Variables, given: str, solution: str) -> Layout | None:
    if {given, solution} <= variables.keys() and variables[given].shape == variables[
        solution
    ].shape:
        ways = _as_one_sample(variables, given) or [_gridded(variables[given], (SAMPLE,))]
        if TIME not in ways[0]:
            return Layout(name, {given: ways[0], solution: ways[0]}, (given, solution), steady=True)
    return None


def _named(variables: Variables) -> Layout:
    axes: dict[str, Axes] = {}
    vectors: set[str] = set()
    for name, variable in variables.items():
        dimensions = variable.dimensions
        if dimensions and (implied := from_dimensions(dimensions, variable.usual or dimensions)):
            axes[name] = implied
        elif not dimensions:
            ways = _as_one_sample(variables, name)
            # Without time among them, one of the axes could as well hold the samples.
            if len(ways) == 1 and TIME in ways[0]:
                axes[name] = ways[0]
                vectors.update(_vectors(variables, name).values())
    fields = [name for name, v in variables.items() if v.shape and not v.is_coordinate]
    if vectors:  # MATLAB gives a parameter two axes.
        fields = [f for f in fields if f not in vectors and math.prod(variables[f].shape) > 1]
    # Static variables, such as a land mask, are passed over if others vary.
    fields = [f for f in fields if {SAMPLE, TIME} & set(axes.get(f, [TIME]))] or fields
    own = _in_series(fields, axes) or {name: name for name in fields}
    grids = {frozenset(axes.get(name, [own[name]])) - {CHANNEL} for name in fields}
    default = tuple(dict.fromkeys(own.values())) if len(grids) == 1 else ()
    return Layout("named" if axes else "plain", axes, default)


def _in_series(fields: list[str], axes: dict[str, Axes]) -> dict[str, str] | None:
    """Their names within their groups, if all lie in a series of groups of one sample each."""
    places = {name: place for name in fields if (place := numbered_group(name))}
    series, groups = ({place[i] for place in places.values()} for i in (0, 1))
    if len(places) < len(fields) or len(series) != 1 or len(groups) < 2:
        return None
    if any(SAMPLE in axes.get(name, ()) for name in fields):
        return None
    return {name: place[2] for name, place in places.items()}


def _zarr(source: Source, variables: Variables) -> Layout | None:
    """Fields at the top of a store come before those in its groups."""
    top = _named({name: array for name, array in variables.items() if "/" not in name})
    if top.name == "plain" or not top.default:
        return None
    return Layout(top.name, _named(variables).axes, top.default)


def _cpfast(source: Source, variables: Variables) -> Layout | None:
    attributes = source.attributes()
    if (own := _OWN.get(str(attributes.get("format")))) is None:
        return None
    try:
        with open_stored(source.path, *own):
            pass
    except ValueError as error:
        raise DataError(str(error)) from error
    named = _named(variables)
    metadata = dict(json.loads(attributes.get("metadata", "{}")))
    if own[0] == KIND:
        _check_generated(source, variables, metadata)
    return Layout("cpfast", named.axes, named.default, metadata=metadata)


def _check_generated(source: Source, variables: Variables, settings: dict[str, Any]) -> None:
    if settings.get("equation") == "navier_stokes":
        sizes = tuple(map(settings.get, ("samples", "frames", "resolution", "resolution")))
        if "vorticity" not in variables or variables["vorticity"].shape != sizes:
            raise damaged(source.path, f"its settings call for vorticity {list(sizes)}.")


def _fno(source: Source, variables: Variables) -> Layout | None:
    if pair := _steady("fno", variables, "coeff", "sol") or _steady("fno", variables, "a", "u"):
        return pair
    if "u" not in variables:
        return None
    shape = variables["u"].shape
    axes = {"u": _gridded(variables["u"], (SAMPLE,), (TIME,))}
    if "a" in variables and variables["a"].shape == shape[:-1]:
        axes["a"] = axes["u"][:-1]
    elif "a" in variables or "t" not in variables or math.prod(variables["t"].shape) != shape[-1]:
        return None
    lengths = _lengths(variables, "u") | {TIME: {shape[-1]}}
    if ways := from_lengths(shape, lengths):  # One trajectory.
        return Layout("fno", {"u": ways[0]} if len(ways) == 1 else {}, ("u",))
    # The first axis may be space if it is as long as a coordinate, which may serve several axes.
    space = [lengths[axis] for axis in lengths if axis != TIME]
    as_space = {shape[0]} in space and (len(space) == 1 or not from_lengths(shape[1:], lengths))
    doubtful = "a" not in axes and (as_space or len(shape) < 3)
    return Layout("fno", {} if doubtful else axes, ("u",))


def _neuraloperator(source: Source, variables: Variables) -> Layout | None:
    if not ({"x", "y"} <= variables.keys() and variables["x"].shape):
        return None
    if pair := _steady("neuraloperator", variables, "x", "y"):
        return pair
    x, y = variables["x"].shape, variables["y"].shape
    # The axis that y has and x lacks could be time or channels. It is time if y starts from x.
    few = (slice(0, 4), *(slice(0, 64) for _ in x[1:]))
    found = [
        axis
        for axis in range(1, len(y))
        if y[:axis] + y[axis + 1 :] == x
        and y[axis] > 0
        and np.allclose(
            source.read("y", (*few[:axis], slice(0, 1), *few[axis:])).squeeze(axis),
            source.read("x", few),
            atol=0,
            equal_nan=True,
        )
    ]
    if len(found) != 1:
        return Layout("neuraloperator", default=("y",))
    axes = _gridded(variables["x"], (SAMPLE,))
    timed = (*axes[: found[0]], TIME, *axes[found[0] :])
    return Layout("neuraloperator", {"x": axes, "y": timed}, ("y",))


def _pdebench(source: Source, variables: Variables) -> Layout | None:
    def timed(*names: str, after: Axes = ()) -> dict[str, Axes]:
        return {n: _gridded(variables[n], (SAMPLE, TIME), after) for n in names if n in variables}

    def scalars(*names: str) -> Layout:
        """A shock tube's file is one trajectory, [time, x]."""
        fields = timed(*names)
        axes: dict[str, Axes] = {}
        for name, usual in fields.items():
            shape, lengths = variables[name].shape, _lengths(variables, name)
            may_be_time = [i for i, size in enumerate(shape) if size in lengths.get(TIME, ())]
            # The generators write [device, sample, time, *space], before the devices are merged.
            by_device = len(lengths) > 1 and len(shape) == len(lengths) + 2 and 2 in may_be_time
            if ways := [way for way in _as_one_sample(variables, name) if TIME in way]:
                axes[name] = min(ways, key=lambda way: way.index(TIME))
            elif by_device and shape[0] == 1 and 1 not in may_be_time:
                axes[name] = (0, *usual[:-1])
            elif not by_device and len(shape) > 2 and (1 in may_be_time or not may_be_time):
                axes[name] = usual
        return Layout("pdebench", axes, tuple(fields))

    if {"tensor", "nu"} <= variables.keys():
        nu = variables["nu"]
        if variables["tensor"].shape == (*nu.shape[:1], 1, *nu.shape[1:]):
            axes = _gridded(nu, (SAMPLE,))
            both = {"nu": axes, "tensor": (SAMPLE, 0, *axes[1:])}
            return Layout("pdebench", both, tuple(both), steady=True)
    if {"tensor", "x-coordinate", "t-coordinate"} <= variables.keys():
        return scalars("tensor")
    if {"density", "pressure", "Vx"} <= variables.keys():
        return scalars("density", "pressure", "Vx", "Vy", "Vz")
    if {"velocity", "particles"} <= variables.keys():
        fields = timed("velocity", "particles", after=(CHANNEL,))
        static = {"force": (SAMPLE, *fields["velocity"][2:])} if "force" in variables else {}
        return Layout("pdebench", fields | static, tuple(fields))
    grouped = {
        name: _gridded(variable, (TIME,), (CHANNEL,))
        for name, variable in variables.items()
        if name.removesuffix("/data").isdecimal()
        and f"{name.removesuffix('/data')}/grid/x" in variables
    }
    return Layout("pdebench", grouped, ("data",)) if grouped else None


def _pdearena(source: Source, variables: Variables) -> Layout | None:
    splits = [
        names
        for split in ("train", "valid", "test")
        if set(names := tuple(f"{split}/{name}" for name in ("u", "vx", "vy"))) <= variables.keys()
    ]
    axes = {name: _gridded(variables[name], (SAMPLE, TIME)) for names in splits for name in names}
    return Layout("pdearena", axes, splits[0] if len(splits) == 1 else ()) if splits else None


def _the_well(source: Source, variables: Variables) -> Layout | None:
    orders = {
        f"t{order}_fields/{name}": order
        for order in range(3)
        for name in source.attributes(f"t{order}_fields").get("field_names") or ()
    }
    if not orders:
        return None
    if missing := [name for name in orders if name not in variables]:
        raise DataError(f"{source.path} lists the field {missing[0]!r}, but has no such array.")
    root, space = source.attributes(), source.attributes("dimensions").get("spatial_dims")
    sizes = {
        axis: variables[f"dimensions/{axis}"].shape[-1]
        for axis in (TIME, *(space or ()))
        if f"dimensions/{axis}" in variables
    }
    if "n_trajectories" in root:
        sizes[SAMPLE] = int(root["n_trajectories"])
    axes = {
        name: ways[0]
        for name, order in orders.items()
        if len(ways := _well_axes(source.attributes(name), variables[name], order, space, sizes))
        == 1
    }
    return Layout("the_well", axes, tuple(orders), sizes=sizes)


def _well_axes(
    flags: dict[str, Any], field: Variable, order: int, space: Any, sizes: dict[str, int]
) -> list[Axes]:
    """The ways to read a field. An axis along which it is constant has one point or is left out,
    and a tensor has two axes of D components or one of D².
    """
    leading = tuple(role for role in (SAMPLE, TIME) if flags.get(f"{role}_varying", True))
    shape = field.shape[len(leading) :]
    names = space or space_names(len(flags.get("dim_varying", shape[order:])))
    varies = dict(zip(names, flags.get("dim_varying", [True] * len(names)), strict=False))
    ways: dict[Axes, int] = {}
    for stored in ([*varies], [axis for axis in varies if varies[axis]]):
        points, rest = dict(zip(stored, shape, strict=False)), shape[len(stored) :]
        flat = order == 2 and rest == (len(names) ** 2,)
        if len(points) == len(stored) and (len(rest) == order or flat):
            grid = {a: n for a, n in points.items() if varies[a] or n > 1}
            way = (*leading, *(a if a in grid else 0 for a in stored), *[CHANNEL] * len(rest))
            misfits = sum(sizes.get(axis, size) != size for axis, size in grid.items())
            ways[way] = misfits + (not flat and rest != (len(names),) * order)
    return [way for way, misfits in ways.items() if misfits == min(ways.values())]


_CONVENTIONS: dict[str, tuple[Callable[[Source, Variables], Layout | None], ...]] = {
    "hdf5": (_cpfast, _the_well, _pdebench, _pdearena),
    "matlab": (_fno,),
    "pytorch": (_neuraloperator,),
    "safetensors": (_neuraloperator,),
    "zarr": (_zarr,),
}
