"""What the names of dimensions mean: which holds the samples, and which of two arrays' are one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cpfast.labels.labels import Labels

SAMPLE, TIME, CHANNEL = ROLES = ("sample", "time", "channel")

INITS = {"init", "init_time", "forecast_reference_time"}
LEADS = {"lead", "lead_time", "leadtime", "prediction_timedelta", "forecast_period", "step"}
MEMBERS = {"member", "number", "realization", "ensemble"}
SPACE = {"x", "y", "z", "depth", "cell", "node", "point", "station"} | {
    "lat", "lon", "latitude", "longitude", "nlat", "nlon", "rlat", "rlon",
}  # fmt: skip
LEVELS = {"level", "lev", "pressure_level", "plev", "model_level", "isobaricinhpa"}
SAMPLE_NAMES = {"sample", "batch", "trajectory", "time", "t", "valid_time", *INITS, *MEMBERS} | {
    "run", "case", "split", "seed", "fold", "year", "month", "season", "index", "id", "expver",
}  # fmt: skip
"""As scalar coordinates, these only say which samples an array holds."""
_NAMES_OF_ROLE = {
    SAMPLE: {"sample", "batch", "trajectory", *INITS},
    TIME: {"time", "t", "valid_time", *LEADS},
    CHANNEL: {"channel", "variable", "component", "level", "pressure_level", "plev"},
}
_ROLE_OF_NAME = {name: role for role, names in _NAMES_OF_ROLE.items() for name in names}
_FAMILIAR = {*_ROLE_OF_NAME, *MEMBERS, *SPACE}
_CF_AXES = {"T": "time", "X": "x", "Y": "y", "Z": "z"}


def short_name(name: str) -> str:
    """One name for a space axis that files spell in several ways."""
    return {"latitude": "lat", "longitude": "lon"}.get(name.lower(), name.lower())


def usual_name(name: str, attrs: Mapping[str, Any]) -> str:
    """A coordinate's name in lower case, or for an unfamiliar one, what its CF attributes say."""
    if name.lower() in _FAMILIAR:
        return short_name(name)
    if (standard := str(attrs.get("standard_name"))) in _FAMILIAR:
        return short_name(standard)
    if compass := compass_name(attrs):
        return compass
    return _CF_AXES.get(str(attrs.get("axis")), name.lower())


def compass_name(attrs: Mapping[str, Any]) -> str | None:
    """Return "lat" or "lon" for any of CF's spellings of degrees north and east."""
    units = str(attrs.get("units")).lower().replace("degrees", "degree").replace("_", "")
    return {"degreenorth": "lat", "degreen": "lat", "degreeeast": "lon", "degreee": "lon"}.get(
        units
    )


def usual_names(labels: Labels) -> dict[str, str]:
    return {
        dim: usual_name(dim, labels.coords[dim].attrs if dim in labels.coords else {})
        for dim in labels.sizes
    }


def with_roles(names: Sequence[str]) -> tuple[str, ...]:
    """Replace the usual names of the sample, time and channel axes with those three."""
    lower = [name.lower() for name in names]
    # Beside a lead, "time" is when the forecast starts.
    known = _ROLE_OF_NAME | {"time": SAMPLE} if LEADS.intersection(lower) else _ROLE_OF_NAME
    return tuple(known.get(key, name) for key, name in zip(lower, names, strict=True))


def meanings(labels: Labels) -> dict[str, str]:
    """For each dimension, its role if it has one, and otherwise its usual name."""
    usual = usual_names(labels)
    found = dict(zip(usual, with_roles([*usual.values()]), strict=True))
    return found | {dim: short_name(name) for dim, name in labels.read_as.items()}


def sample_dim_of(name: str, labels: Labels, chosen: str | None = None) -> str:
    """The dimension that holds the samples, if no band says which the field's are."""
    dims = labels.dims
    if not dims or chosen not in (None, *dims):
        raise ValueError(
            f"sample_dim is {chosen!r}, and {name} has dimensions {dims}. It must name "
            "the one that holds the samples."
        )
    if chosen is not None:
        return chosen
    if stated := _stated_sample(labels):
        return stated
    if SAMPLE in dims:
        return SAMPLE
    usual, meant = usual_names(labels), meanings(labels)
    if named := [dim for dim in dims if meant[dim] == SAMPLE]:
        # "time" is the start only if no other dimension is.
        plain = [dim for dim in named if usual[dim] != "time"]
        return (plain or named)[0]
    unfamiliar = [dim for dim in dims if usual[dim] not in _FAMILIAR]
    if usual[dims[0]] in LEADS - {"step"} and unfamiliar:
        raise ValueError(
            f"{name} has dimensions {dims}, and its first, {dims[0]!r}, holds leads, not "
            f"samples. Name the one that holds the samples, as in sample_dim={unfamiliar[0]!r}."
        )
    return dims[0]


def same_dims(own: Labels, target: Labels, *, by_position: bool = False) -> dict[str, str]:
    """For each of `own`'s dimensions that `target` has too, its name there.

    With `by_position`, those that the names leave over are taken in their order.
    """
    if own.dims == target.dims and own.read_as == target.read_as:
        return {dim: dim for dim in own.dims}
    found = _by_name_and_meaning(own, target)
    ours, theirs = _left_over(own, target, found)
    # Without a lead beside it, "time" may be what the other array calls "init".
    ours = [dim for dim in ours if _may_be_start(own, dim)]
    theirs = [dim for dim in theirs if _may_be_start(target, dim)]
    if len(ours) == len(theirs) == 1:
        found[ours[0]] = theirs[0]
    return _with_the_rest(own, target, found, by_position)


def field_dims(own: Labels, field: Labels, *, by_position: bool = False) -> dict[str, str]:
    """As `same_dims`, for samples against a field: their own dimension is left out."""
    stated = _stated_sample(own)
    if stated is not None and stated not in own.added:
        own = own.only([dim for dim in own.dims if dim != stated])
    found = _by_name_and_meaning(own, field)
    ours, _ = _left_over(own, field, found)
    if stated is None and ours:
        meant = meanings(own)
        sample = max(ours, key=lambda dim: (meant[dim] == SAMPLE, own.sizes[dim] > 1))
        own = own.only([dim for dim in own.dims if dim != sample])
    return _with_the_rest(own, field, found, by_position)


def _stated_sample(labels: Labels) -> str | None:
    return next((dim for dim, name in labels.read_as.items() if name == SAMPLE), None)


def _may_be_start(labels: Labels, dim: str) -> bool:
    return meanings(labels)[dim] in (SAMPLE, TIME) and usual_names(labels)[dim] not in LEADS


def _left_over(own: Labels, target: Labels, found: dict[str, str]) -> tuple[list[str], list[str]]:
    return (
        [dim for dim in own.dims if dim not in found and dim not in own.added],
        [dim for dim in target.dims if dim not in found.values() and dim not in target.added],
    )


def _by_name_and_meaning(own: Labels, target: Labels) -> dict[str, str]:
    """Names come first, unless that fits worse: "time" may be a start here and a lead there."""
    ours, theirs = _left_over(own, target, {})
    names = {dim: dim for dim in ours}, {dim: dim for dim in theirs}
    if set(theirs) == set(ours) or not ours:
        return names[0]
    meant = _among(meanings(own), ours), _among(meanings(target), theirs)
    return max(
        _extended(_extended({}, *names), *meant),
        _extended(_extended({}, *meant), *names),
        key=lambda found: sum(own.sizes[a] == target.sizes[b] for a, b in found.items()),
    )


def _with_the_rest(
    own: Labels, target: Labels, found: dict[str, str], by_position: bool
) -> dict[str, str]:
    """Pair the axes of length 1 that reading a file added, and if asked, the others in order."""
    if own.added or target.added:
        single = (
            _among(meanings(labels), [dim for dim, size in labels.sizes.items() if size == 1])
            for labels in (own, target)
        )
        found = _extended(found, *single)
    ours, theirs = _left_over(own, target, found)
    if by_position and len(ours) == len(theirs):
        return found | dict(zip(ours, theirs, strict=True))
    return found


def _among(keys: dict[str, str], dims: Collection[str]) -> dict[str, str]:
    return {dim: keys[dim] for dim in dims}


def _extended(
    found: dict[str, str], ours: dict[str, str], theirs: dict[str, str]
) -> dict[str, str]:
    """Add the pairs whose key no other free dimension has."""
    more = {}
    for key in dict.fromkeys(ours.values()):
        first = [dim for dim, own in ours.items() if own == key and dim not in found]
        second = [dim for dim, own in theirs.items() if own == key and dim not in found.values()]
        if len(first) == len(second) == 1:
            more[first[0]] = second[0]
    return found | more
