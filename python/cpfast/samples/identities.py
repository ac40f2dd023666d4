"""What the samples' own labels say of them: when they are, and which of them belong together."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.labels.dimensions import INITS, MEMBERS, usual_name
from cpfast.labels.labels import Coordinate, Labels
from cpfast.labels.times import in_years
from cpfast.samples.strata import along_samples

_TIMES = (*sorted(INITS), "time", "date", "valid_time", "t")


def identities(samples: Labels | None) -> dict[str, Tensor]:
    """Those of a batch's `dates`, `season` and `names` that these labels give."""
    if samples is None or not (coords := along_samples(samples)):
        return {}
    dim = next(iter(samples.dims), "")
    index, found = coords.get(dim), dict[str, NDArray[Any]]()
    indexes = [dim, *index.levels] if index else []
    usual = {name: usual_name(name, own.attrs) for name, own in coords.items()}
    timed = [name for meant in _TIMES for name in coords if usual[name] == meant]
    for name in [*indexes, *timed]:
        if (years := in_years(coords[name])) is not None:
            found = {"dates": years, "season": years % 1}
            break
    else:
        # A simulation's times have no calendar, and only order samples that they index.
        numbers = (coords[name].values for name in timed if name in indexes)
        if (times := next((x for x in numbers if x.dtype.kind in "iufm"), None)) is not None:
            found = {"dates": np.asarray(times).astype(float)}
    if found and not np.isfinite(found["dates"]).all():
        found = {}
    if "trajectory" in coords and dim != "trajectory":
        found["names"] = _keys_of(coords["trajectory"])
    elif found:
        found["names"] = (found["dates"] + 0.0).view(np.int64)
    elif index and (others := [x for x in index.levels if usual[x] not in MEMBERS]):
        found["names"] = keys(zip(*(coords[x].plain().tolist() for x in others), strict=True))
    elif index and not np.array_equal(index.values, np.arange(len(index.values))):
        found["names"] = _keys_of(index)  # Numbers from 0 only count the rows of one batch.
    return {name: torch.tensor(values, device="cpu") for name, values in found.items()}


def keys(labels: Iterable[Any]) -> NDArray[np.int64]:
    """A number for each label, which is the same in every batch and process."""
    return np.array([*map(_key, labels)], np.int64)


def _keys_of(coordinate: Coordinate) -> NDArray[np.int64]:
    values = coordinate.plain()
    return values.astype(np.int64) if values.dtype.kind in "iu" else keys(values.tolist())


def _key(label: Any) -> int:
    if isinstance(label, int | float) and abs(label) < 2**63 and label == int(label):
        return int(label)
    digest = hashlib.blake2b(repr(label).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def clusters_among(given: Tensor | None, names: Tensor | None) -> Tensor | None:
    """A batch's `clusters` if it has them, or else its `names` if any recurs."""
    if given is not None or names is None:
        return given
    return names if len(names.unique()) < len(names) else None
