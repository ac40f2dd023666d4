"""Whether two arrays hold the same quantity, at the same level and lead."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from cpfast.labels.comparing import same_unit
from cpfast.labels.dimensions import LEADS, LEVELS, SAMPLE_NAMES, SPACE, usual_name, usual_names
from cpfast.labels.labels import CLIMATOLOGY, LEAD_OFFSET, Coordinate, Labels
from cpfast.labels.matching import Match, first_difference
from cpfast.labels.times import units_of

QUANTITY = ("units", "standard_name", LEAD_OFFSET)
"""What a forecast and its truth must have in common. Their variables may have different names."""


def check_same_quantity(
    name: str, own: Labels, other: str, target: Labels, found: Match, keys: Collection[str]
) -> None:
    """Compare those of the `keys` of `Labels.stated` that both have. `found` is their match."""
    if not (shared := [key for key in keys if key in own.stated and key in target.stated]):
        return
    stated = own.moved(found.moves).stated
    for key in shared:
        for ours, theirs in np.broadcast(stated[key].values, target.stated[key].values):
            if not (ours and theirs) or ours == theirs:
                continue
            if key.endswith("units") and same_unit(str(ours), str(theirs)):
                continue
            raise ValueError(
                f"{name} has the {key} {str(ours)!r}, but {other} has {str(theirs)!r}. "
                f"{_advice(key)}"
            )


def check_scale_units(name: str, other: str, labels: Labels) -> None:
    """For a scale, such as a std, that must be in the units of the values."""
    if (units := labels.stated.get("scale units")) is not None:
        own = replace(labels, stated={"units": units})
        check_same_quantity(name, own, other, labels, Match({}, {}), ["units"])


def check_same_scalars(
    name: str,
    own: Labels,
    other: str,
    target: Labels,
    *,
    only: Collection[str] | None = None,
    any_lead: bool = False,
) -> None:
    """Compare the coordinates that have one value for a whole array, such as a level.

    `only` limits that to some usual names, of which "lead" and "level" stand for all their kind.
    """
    ours, theirs = _scalars(own), _scalars(target)
    meanings = ours.keys() & theirs.keys() & {*(ours if only is None else only)}
    for key, wanted in (
        pair
        for meaning in sorted(meanings - {"lead"} if any_lead else meanings)
        for pair in _counterparts(ours[meaning], theirs[meaning])
    ):
        first, second = own.coords[key], target.coords[wanted]
        if first.dims and second.dims:  # Those of length 1 have been matched as dimensions.
            continue
        first, second = (Coordinate((), x.values.reshape(()), x.attrs) for x in (first, second))
        if shown := first_difference(key, first, wanted, second):
            raise ValueError(
                f"coordinate {key!r} differs: {name} has {shown[0]} where {other} has {shown[1]}. "
                f"Select the same one, or if it is of no account, use .drop_vars({key!r})."
            )


def check_truth_scalars(name: str, truth: Labels, first: str, pred: Labels, found: Match) -> None:
    """As `check_same_scalars`. A record has no lead, so forecasts must say when they are valid."""
    dated = [(a, b) for a, b in found.names.items() if _are_dates(pred.index(b))]
    if any(_is_valid_time(dim, pred.coords[dim]) for _, dim in dated):
        check_same_scalars(name, truth, first, pred, any_lead=True)
        return
    key = _scalars(pred).get("lead", [""])[0]
    lead = pred.coords.get(key)
    if lead is not None and lead.values.astype(bool).all() and "lead" not in _scalars(truth):
        for own, dim in dated:
            if usual_names(truth)[own] in ("time", "valid_time"):
                raise ValueError(
                    f"{first} has {key} = {lead.plain().item()}, and its {dim!r} may be when each "
                    f"forecast starts or when it is valid. If those are the starts, take {name} "
                    f"from cpfast.pair (--valid-time). If not, rename {dim!r} to 'valid_time'."
                )
    check_same_scalars(name, truth, first, pred)


PLACES = ("lead", "level", *SPACE)
"""The scalar coordinates that the two sides of `Quantiles` must share."""


def _advice(key: str) -> str:
    if key.endswith("units"):
        return (
            "cpfast converts nothing, since an anomaly and an absolute value convert differently. "
            "Convert one of them, or if only the label is wrong, set its attrs['units']."
        )
    if key == LEAD_OFFSET:
        return "Take the truths from the record with the same one."
    cure = ".rename" if key == "variable" else f".assign_attrs({key}=...)"
    return f"If they are the same quantity all the same, say so with {cure}."


def _counterparts(ours: list[str], theirs: list[str]) -> list[tuple[str, str]]:
    """Among names of one meaning: those that both have, or else the only one of each."""
    same = [(key, key) for key in ours if key in theirs]
    return same or ([(ours[0], theirs[0])] if len(ours) == len(theirs) == 1 else [])


def _scalars(labels: Labels) -> dict[str, list[str]]:
    """Their names, by meaning. Those that only say which sample this is are left out."""
    found: dict[str, list[str]] = {}
    for key, coordinate in labels.coords.items():
        if coordinate.values.size == 1 and not coordinate.levels and key != CLIMATOLOGY:
            meaning = _meaning(usual_name(key, coordinate.attrs))
            if meaning not in SAMPLE_NAMES and not _are_dates(coordinate):
                found.setdefault(meaning, []).append(key)
    return found


def _meaning(usual: str) -> str:
    return "lead" if usual in LEADS else "level" if usual in LEVELS else usual


def _are_dates(coordinate: Coordinate | None) -> bool:
    if coordinate is None or coordinate.levels:
        return False
    values = coordinate.values
    calendars = values.dtype.kind == "O" and all(hasattr(x, "year") for x in values.flat)
    return values.dtype.kind == "M" or calendars or " since " in units_of(coordinate)


def _is_valid_time(dim: str, index: Coordinate) -> bool:
    """CF's standard name "time" is the valid time, and a start has another."""
    return dim == "valid_time" or index.attrs.get("standard_name") in ("time", "valid_time")
