"""The samples that a report of an evaluation shows, read again from their files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from torch import Tensor

from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.evaluation import Evaluation, tally_of
from cpfast.fits.features import centre_of
from cpfast.labels.labels import Labels
from cpfast.samples.batch import Batch
from cpfast.samples.forms import Form, LabelledForm


class Drawn(NamedTuple):
    """One sample on a grid, as a picture shows it."""

    bounds: Batch
    """They are its `pred` and `upper`. Its truth is NaN where it is masked or has no radius."""
    centre: Tensor


def drawn_sample(applied: Applied, row: int) -> Drawn:
    given = replace(applied, samples=applied.samples.rows(slice(row, row + 1))).whole()
    lower, upper = applied.thresholds.bounds(given)
    shown, domain = replace(given, pred=lower, upper=upper, scale=None), applied.core.spec.domain
    shown = (shown.mesh(0) if shown.meshes else shown).masked(applied.thresholds.has_radius(given))
    if shown.truth is not None:
        shown = replace(shown, truth=shown.truth.where(shown.mask, math.nan))
    centre = centre_of(given.mesh(0) if given.meshes else given)
    if domain is None:
        return Drawn(shown, centre)
    truth = None if shown.truth is None else domain.clamped(shown.truth)
    return Drawn(replace(shown, truth=truth), domain.clamped(centre))


class Example(NamedTuple):
    """One sample, and its `row` among those that `samples` labels."""

    role: str
    row: int
    samples: Labels
    batch: Drawn
    form: Form


def read_examples(applied: Applied, result: Evaluation) -> Iterator[Example]:
    """The median of the well observed samples by coverage and, if one has less, the least."""
    samples = applied.samples
    if not applied.core.spec.has_bounds or math.prod(samples.schema.field) == 1:
        return
    held, seen = tally_of(result).samples.double()
    shares = held / seen
    order = shares.argsort(stable=True)[: result.samples]  # Unobserved ones, NaN, come last.
    full = order[seen[order] >= seen[order].median()]
    median, least = int(full[len(full) // 2]), int(order[0])
    rows = {"A typical sample": median}
    if shares[least] < shares[median]:
        rows["A sample with the lowest coverage"] = least
    form = cast(LabelledForm, samples.form)
    for role, row in rows.items():
        yield Example(role, row, cast(Labels, form.samples), drawn_sample(applied, row), form)
