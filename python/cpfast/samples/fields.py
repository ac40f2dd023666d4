"""What the samples of several fields must have in common."""

import numpy as np
import torch

from cpfast.labels.matching import match
from cpfast.samples.gather import Samples
from cpfast.samples.partitioned import Partitioned


def check_sample_dims(fields: Partitioned[Samples]) -> None:
    """A variable without samples, such as orography, has its first dimension taken for them."""
    named = {k: x.form for k, x in fields.items() if x.form.samples and x.form.is_labelled}
    samples = {key: form.samples.dims[0] for key, form in named.items() if form.samples}
    cells = {dim: key for key, form in named.items() if form.labels for dim in form.labels.dims}
    for key, dim in samples.items():
        if dim in cells:
            raise ValueError(
                f"field {key!r} would have its samples along {dim!r}, but {cells[dim]!r} has them "
                f"along {samples[cells[dim]]!r}, and its cells along {dim!r}. Leave out any "
                "variable without samples, or name their dimension with sample_dim=."
            )


def in_one_order(fields: Partitioned[Samples]) -> Partitioned[Samples]:
    """With each field's samples in the first one's order, for an event about all of them."""
    (first, ours), *_ = fields.items()

    def ordered(theirs: Samples) -> Samples:
        if theirs.count != ours.count:
            raise ValueError(
                f"together needs the same samples in every field, but this has {theirs.count} and "
                f"{first!r} has {ours.count}."
            )
        if (own := theirs.form.samples) and (target := ours.form.samples):
            found = match("this field", own, f"field {first!r}", target, by_position=True)
            for move in found.moves.values():
                theirs = theirs.rows(torch.from_numpy(move))
        a, b = ours.by_sample("strata"), theirs.by_sample("strata")
        if a and b and not (a.labels == b.labels and np.array_equal(a.codes, b.codes)):
            raise ValueError(
                f"together needs the same strata in every field, and those of {first!r} differ."
            )
        return theirs

    return fields.map(ordered)
