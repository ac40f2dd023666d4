"""The one list of operations. Each has a file with its schema, outputs, reference and trial."""

from cpfast.kernels.operations import (
    bounds,
    coverage,
    crps,
    dropout,
    ensemble_sums,
    gaussian_sums,
    keep_largest,
    look_up,
    meshes,
    pointwise,
    reduce_groups,
    scores,
    select,
    select_pooled,
    sort,
    spectral,
    update_moments,
)

OPERATIONS = (
    scores.OPERATION,
    select.OPERATION,
    select_pooled.OPERATION,
    keep_largest.OPERATION,
    sort.OPERATION,
    look_up.OPERATION,
    crps.OPERATION,
    reduce_groups.OPERATION,
    bounds.OPERATION,
    coverage.OPERATION,
    update_moments.OPERATION,
    gaussian_sums.OPERATION,
    meshes.OPERATION,
    ensemble_sums.OPERATION,
    dropout.OPERATION,
    pointwise.OPERATION,
    spectral.OPERATION,
)

for _operation in OPERATIONS:
    _operation.register()
