"""A monitor of mesh files. It watches their geometry, and any arrays that the command names."""

from dataclasses import replace
from typing import Any

from cpfast.monitoring.monitor import Monitor
from cpfast.workflows.files import Files
from cpfast.workflows.mesh_inputs import MeshInputs, Provenance, check_like, open_mesh_inputs


def monitor_of_meshes(files: Files, **options: Any) -> tuple[Monitor, MeshInputs]:
    if files.mask is not None:
        raise ValueError("--mask is for the cells of a grid, and these are meshes. Leave it out.")
    inputs = open_mesh_inputs(files, unnamed=())
    contents = inputs.pred.contents
    features = (*contents.geometry, *contents.variables)
    reference: Any = inputs.with_features(features).pred.features
    monitor = Monitor(reference, meshes=True, **inputs.by_sample, **options)
    state = monitor.__getstate__()
    space, made = state.novelty.space, Provenance(contents, contents.variables, features, None)
    space = replace(space, labels=made.added_to(None, space.field))
    monitor.__setstate__(state._replace(novelty=replace(state.novelty, space=space)))
    return monitor, inputs


def meshes_for(monitor: Monitor, files: Files) -> MeshInputs:
    """Their `features` are what the monitor takes."""
    if (earlier := Provenance.of(monitor.__getstate__().novelty.space.labels)) is None:
        raise ValueError(
            "the monitor was made in Python, from columns that have no names. Use it there, or "
            "make one with cpfast monitor fit."
        )
    inputs = open_mesh_inputs(files, earlier)
    check_like(inputs, earlier, "monitor")
    return inputs.with_features(earlier.features)
