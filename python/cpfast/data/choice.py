"""Combine what a file says of itself with the user's `variables` and `axes`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from cpfast.data.axes import ROLES, TIME, Axes, numbered_group, repeated, with_roles
from cpfast.data.errors import DataError
from cpfast.data.errors import shortened as shortened
from cpfast.data.layouts import Layout, Variables
from cpfast.data.sources.base import Variable

Names = tuple[str, ...]


def as_names(value: str | Sequence[str] | None, argument: str) -> Names | None:
    """Return a sequence of names, or one string of them with commas between, as a tuple."""
    if value is None:
        return None
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{argument} is {value!r}. Pass a sequence of names, or one string "
            "with commas between them."
        )
    stripped = tuple(name.strip() for name in names)
    twice = repeated(with_roles(stripped)) if argument == "axes" else repeated(stripped)
    if not stripped or not all(stripped) or twice:
        fault = f"names {twice[0]!r} twice" if twice else "lacks a name"
        raise ValueError(f"{argument} is {value!r}, which {fault}.")
    return stripped


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts run2 before run10."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"(\d+)", name))]


class Choice:
    """The variables to read from one file, and their axes."""

    def __init__(
        self, path: Path, found: Variables, layout: Layout, names: Names | None, axes: Names | None
    ) -> None:
        self._path, self._found, self._layout, self._axes = path, found, layout, axes
        self.steady = names is None and layout.steady
        if self.steady and axes and TIME in with_roles(axes):
            self.steady, names = False, layout.default[1:]  # The user says the output has time.
        self._names = names or layout.default
        largest = max(found, key=lambda name: _extent(found[name]))
        if names is None and layout.name == "plain" and found[largest].dtype.kind == "c":
            raise self._complex(largest)
        if not self._names:
            raise self._unclear("it is not clear which variables to read", self._name_variables())

    def groups(self) -> list[dict[str, Axes]]:
        """Return the variables and axes of each run of samples: one, or one a numbered group."""
        series: dict[tuple[str, str], set[str]] = {}
        for (around, stem), group, rest in filter(None, map(numbered_group, self._found)):
            if any(
                name in self._names and name not in self._found for name in (rest, around + rest)
            ):
                series.setdefault((around, stem), set()).add(group)
        # Bare numbers at the top always count samples, and names with numbers only in a series.
        several = [key for key, groups in series.items() if len(groups) > 1]
        keys = [("", "")] if ("", "") in series else several
        around, groups = (keys[0][0], series[keys[0]]) if len(keys) == 1 else ("", {""})
        names = [name.removeprefix(around) for name in self._names]
        return [
            self._with_axes([full for name in names for full in self._resolve(group + name)])
            for group in sorted(groups, key=lambda group: (natural_order(group), group))
        ]

    def _resolve(self, name: str) -> list[str]:
        """Return a variable by its path or its own name, or the fields of a group."""
        name = name.strip("/")
        if name in self._found:
            return [name]
        if inside := [full for full in self._layout.axes if full.startswith(f"{name}/")]:
            return inside
        matches = [full for full in self._found if full.endswith(f"/{name}")]
        if len(matches) == 1:
            return matches
        fault = f"{len(matches)} variables are" if matches else "no array of real numbers is"
        raise self._unclear(f"{fault} named {name!r}", self._name_variables())

    def _with_axes(self, names: list[str]) -> dict[str, Axes]:
        for name in names:
            if self._found[name].dtype.kind == "c":
                raise self._complex(name)
            if 0 in (shape := self._found[name].shape):
                raise DataError(f"{self._path}: {name!r} is empty: its shape is {list(shape)}.")
        if self._axes is not None:
            widest = max(names, key=lambda name: len(self._found[name].shape))
            return {name: self._given_axes(name, widest, self._axes) for name in names}
        for name in names:
            known = self._layout.axes.get(name)
            if known is None or len(known) != len(self._found[name].shape):
                raise self._unclear(f"it is not clear what the axes of {name!r} are", _NAME_AXES)
        return {name: self._layout.axes[name] for name in names}

    def _given_axes(self, name: str, widest: str, given: Names) -> Axes:
        """The user's names apply by position, and to other variables by dimension name."""
        variable, reference = self._found[name], self._found[widest].dimensions
        by_name = reference and variable.dimensions and set(variable.dimensions) <= set(reference)
        measured = widest if by_name else name
        if (count := len(self._found[measured].shape)) != len(given):
            fault = f"{measured!r} has {count} axes, but axes names {len(given)}"
            raise self._unclear(fault, _NAME_AXES)
        axes = with_roles(given)
        if not (by_name and reference and variable.dimensions):
            return axes
        for old, new in zip(reference, given, strict=True):
            if new != old and new in reference and new not in ROLES:
                fault = f"axes puts {new!r} where {widest!r} has {old!r}"
                raise self._unclear(fault, _NAME_AXES)
        return tuple(axes[reference.index(dimension)] for dimension in variable.dimensions)

    def _name_variables(self) -> str:
        real = [name for name, variable in self._found.items() if variable.dtype.kind != "c"]
        fields = [name for name in real if not self._describes_an_axis(name)]
        example = max(fields or real or self._found, key=lambda name: _extent(self._found[name]))
        clear = self._axes or example in self._layout.axes
        if (place := numbered_group(example)) and place[2] not in self._found:
            siblings = [other for other in map(numbered_group, real) if other]
            if sum((other[0], other[2]) == (place[0], place[2]) for other in siblings) > 1:
                example = place[0][0] + place[2]
        advice = f"Choose with variables={example!r} (--variable {example})."
        return advice if clear else f"{advice} {_NAME_AXES}"

    def _describes_an_axis(self, name: str) -> bool:
        """Whether it is a coordinate, or a table beside one, such as `time_vectors` [time, 6]."""
        variable = self._found[name]
        dimensions = variable.dimensions or ()
        is_table = len(variable.shape) == 2 and name not in self._layout.axes
        prefixes = tuple(f"{dimension}_" for dimension in (TIME, *dimensions))
        return variable.is_coordinate or (is_table and name.rpartition("/")[2].startswith(prefixes))

    def _complex(self, name: str) -> DataError:
        return DataError(
            f"{self._path}: {name!r} is complex. Save its real and imaginary parts as two arrays."
        )

    def _unclear(self, fault: str, advice: str) -> DataError:
        return DataError(f"{self._path}: {fault}. It holds {_listing(self._found)}. {advice}")


_NAME_AXES = (
    "Name each axis in the file's order, as in axes='sample,x,y,time' (--axes sample,x,y,time); "
    "any name but sample, time and channel is a space axis."
)


def _extent(variable: Variable) -> tuple[int, int]:
    """A sort key for how much like a field an array is. MATLAB gives even a vector two axes."""
    size = math.prod(variable.shape)
    return sum(length > 1 for length in variable.shape) if size else -1, size


def _listing(variables: Variables) -> str:
    def entry(name: str) -> str:
        variable = variables[name]
        sizes = [str(size) for size in variable.shape]
        if variable.dimensions:
            sizes = [f"{d}={size}" for d, size in zip(variable.dimensions, sizes, strict=True)]
        kind = "complex " if variable.dtype.kind == "c" else ""
        return f"{name!r} {kind}[{', '.join(sizes)}]"

    return shortened(map(entry, sorted(variables, key=lambda name: -len(variables[name].shape))))
