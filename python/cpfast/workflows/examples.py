"""The samples that a report of an evaluation shows, read again from their files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.evaluation import Evaluation, tally_of
from cpfast.labels.labels import Labels
from cpfast.samples.batch import Batch
from cpfast.samples.forms import Form, LabelledForm


class Example(NamedTuple):
    """One sample: its `row` among those that `samples` labels, with bounds as pred and upper."""

    role: str
    row: int
    samples: Labels
    batch: Batch
    form: Form


def read_examples(applied: Applied, result: Evaluation) -> Iterator[Example]:
    """The median of the well observed samples by coverage and, if one has less, the least."""
    samples, thresholds = applied.samples, applied.thresholds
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
        given = replace(applied, samples=samples.rows(slice(row, row + 1))).whole()
        lower, upper = thresholds.bounds(given)
        shown = replace(
            given.masked(thresholds.has_radius(given)), pred=lower, upper=upper, scale=None
        )
        yield Example(role, row, cast(Labels, form.samples), shown, form)
