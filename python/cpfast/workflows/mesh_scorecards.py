"""From a band and mesh files to an evaluation, and the surfaces that its report shows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from cpfast.conformal.bands.evaluation import Evaluation, scorecard_along, tally_of
from cpfast.workflows.examples import Drawn, drawn_sample
from cpfast.workflows.from_files import Reading
from cpfast.workflows.mesh_bands import BandOnMeshes
from cpfast.workflows.scorecards import Channel, Evaluated, Surface


def evaluate_meshes(band: BandOnMeshes, reading: Reading, *, examples: bool) -> Evaluated:
    """As `evaluate_files`. A mesh has no leads, and its components are the channels."""
    contents, guarantee = band.inputs.pred.contents, band.core.guarantee
    names = [
        (name if count == 1 else f"{name}[{i}]", units or None)
        for name, count, units in zip(*contents[2:], strict=True)
        for i in range(count)
    ]
    apart = len(names) > 1 and (guarantee.has_bounds or 2 not in guarantee.over)
    if len(names) > 1 and not apart:
        names = [(", ".join(contents.variables), None)]
    by = (2,) if apart else ()
    with reading.budget("evaluate", band.inputs.size) as budget:
        result = replace(band.applied(budget=budget), by=by, reused=band.reused()).evaluate()
    figures = {k: x.reshape(-1, 1).tolist() for k, x in scorecard_along(result, by).figures.items()}
    channels = [
        Channel(name, units, {key: values[i] for key, values in figures.items()})
        for i, (name, units) in enumerate(names)
    ]
    surfaces = [*_surfaces(band, result)] if examples and band.core.spec.has_bounds else []
    axes = None, (2 if apart else None)
    return Evaluated(result, ["all"], None, channels, axes, None, None, [], surfaces)


def _surfaces(band: BandOnMeshes, result: Evaluation) -> Iterator[Surface]:
    """The median mesh by coverage and, if one has less, the least."""
    held, seen = tally_of(result).samples.double()
    order = (shares := held / seen).argsort(stable=True)[: result.samples]
    rows = {"A typical mesh": int(order[len(order) // 2])}
    if shares[order[0]] < shares[order[len(order) // 2]]:
        rows["A mesh with the lowest coverage"] = int(order[0])
    pred = band.inputs.pred
    for role, row in rows.items():
        mesh, at = pred.mesh(row), pred.contents.location
        drawn, (triangles, cells) = drawn_sample(band.applied(slice(row, row + 1)), 0), mesh.surface
        if not len(triangles):
            yield Surface(role, pred.names[row], drawn, mesh.places(at), None)
        else:
            drawn = drawn if at == "point" else _at(drawn, torch.from_numpy(cells))
            yield Surface(role, pred.names[row], drawn, mesh.points, triangles)


def _at(drawn: Drawn, cells: torch.Tensor) -> Drawn:
    """With a value for each triangle, which is that of its cell."""
    centre = drawn.centre[:, cells]
    taken: dict[str, Any] = {name: x[:, cells] for name, x in drawn.bounds.by_cell.items()}
    return Drawn(replace(drawn.bounds, shape=centre.shape, features=None, **taken), centre)
