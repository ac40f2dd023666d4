"""The arguments that have a row for each sample, and no cells."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.convert import as_tensor
from cpfast.samples.forms import Form
from cpfast.samples.identities import keys
from cpfast.samples.strata import Strata, labels_named


def _labels(given: Any, count: int, form: Form, name: str = "strata") -> Strata:
    if isinstance(given, str) and form.samples is not None:
        given = labels_named(given, form.samples) or given
    return Strata.check(given, count, name)


def _clusters(given: Any, count: int, form: Form) -> Tensor:
    found = _labels(given, count, form, "clusters")
    if isinstance(given, str) and found.labels == (given,) and count > 1:
        raise ValueError(
            f"clusters is {given!r}, which is no coordinate of the samples. Give a label for each "
            f"sample, as in [{given!r}] * len(pred) if they are all of one cluster."
        )
    return torch.from_numpy(keys(found.labels)[found.codes])


def as_ratios(given: Any, count: int, form: Form) -> Tensor:
    ratios = as_tensor(given, "ratio").cpu().double()
    ratios = ratios[None] if form.single and not ratios.ndim else ratios
    if ratios.shape != (count,):
        raise ValueError(
            f"ratio has shape {tuple(ratios.shape)}. It must be ({count},), with one likelihood "
            "ratio for each sample."
        )
    if not bool((ratios.isfinite() & (ratios >= 0)).all()):
        raise ValueError(
            f"ratio ranges from {float(ratios.amin()):g} to {float(ratios.amax()):g}. It must be "
            "finite and at least 0; take exp of a log-ratio."
        )
    return ratios


def _covariates(given: Any, count: int, form: Form) -> Tensor:
    table = as_tensor(given, "features").cpu().double()
    table = table[None] if form.single and table.ndim < 2 else table
    if table.ndim not in (1, 2) or len(table) != count or not table.numel():
        raise ValueError(
            f"features has shape {tuple(table.shape)}. It must be [n] or [n, k], with a row for "
            f"each of the {count} samples."
        )
    if not bool(table.isfinite().all()):
        raise ValueError("features has NaN or infinite values. It must be finite.")
    return table.reshape(count, -1)


BY_SAMPLE: dict[str, Callable[[Any, int, Form], Any]] = {
    "strata": _labels,
    "clusters": _clusters,
    "ratio": as_ratios,
    "covariates": _covariates,
}
"""By its name in `Batch`, what checks an argument that is in the order of so many samples."""
