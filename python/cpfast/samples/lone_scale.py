"""A scale that comes with no prediction."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from cpfast.arrays.devices import ValueChecks
from cpfast.arrays.lazy import is_file
from cpfast.labels.dimensions import same_dims
from cpfast.labels.labels import Labels, has_names
from cpfast.labels.matching import Match
from cpfast.labels.quantities import check_same_quantity
from cpfast.labels.tables import is_table
from cpfast.samples.aligning import as_lazy
from cpfast.samples.batch import Values
from cpfast.samples.forms import Form, LabelledForm
from cpfast.samples.gather import gather
from cpfast.samples.grids import broadcast, further_tensor
from cpfast.samples.meshes import is_shared
from cpfast.samples.schema import Schema


def gather_scale(scale: Any, expect: Schema, dtype: torch.dtype) -> tuple[Values, Form]:
    """The scale as [n, *field] or as meshes, and the form of results like it."""
    form, labels, checks = Form(scale), expect.labels, ValueChecks()
    if expect.meshes and not is_shared(scale, expect.field):
        samples = gather(scale, expect=_of_scale(expect), names={"pred": "scale"}, single=True)
        meshes = [further_tensor("scale", "scale", x, dtype, checks) for x in samples.whole().pred]
        checks.read()
        return meshes, samples.form
    if is_table(scale) or is_file(scale):
        samples = gather(scale, expect=_of_scale(expect), names={"pred": "scale"}, single=True)
        form, scale = samples.form, samples.whole().pred
        factor = further_tensor("scale", "scale", scale, dtype, checks)
        checks.read()
        return factor, form
    if labels is not None and (has_names(scale) or (np.isscalar(scale) and expect.shown_labels)):
        own = as_lazy("scale", scale).labels
        check_same_quantity(
            "scale",
            own,
            "the band's",
            cast(Labels, _of_scale(expect).labels),
            Match({}, {}),
            ["units"],
        )
        extra = own.only([dim for dim in own.dims if dim not in same_dims(own, labels)][:1])
        given = replace(
            labels, sizes=extra.sizes | labels.sizes, coords=extra.coords | labels.coords
        )
        form = LabelledForm.of_field(labels, given, *extra.dims)
        scale = form.place("scale", scale)
    factor = further_tensor("scale", "scale", scale, dtype, checks)
    checks.read()
    single = factor.ndim <= len(expect.field)
    factor = broadcast("scale", factor, (1 if single else len(factor), *expect.field))
    return factor, replace(form, single=single)


def _of_scale(schema: Schema) -> Schema:
    if (labels := schema.labels) is not None:
        units = labels.stated.get("scale units")
        labels = replace(labels, stated={} if units is None else {"units": units})
    return Schema(schema.field, labels, schema.meshes, origin=schema.origin)
