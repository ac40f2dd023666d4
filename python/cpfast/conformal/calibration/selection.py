"""The radii of samples that are all in memory, in a single selection where that is possible."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from cpfast.conformal.calibration.radii import Radii, side_by_side
from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.calibration.survey import Findings, Survey
from cpfast.conformal.guarantees.base import Reduced
from cpfast.conformal.spec import BandSpec
from cpfast.kernels import Meshes, Source
from cpfast.samples.batch import Batch, Rows, rows_of
from cpfast.samples.identities import clusters_among
from cpfast.samples.partitioned import by_stratum, copied_at_once

_SELECTED_AT_ONCE = 16  # Batches of scores.
_LEAST_COLUMNS = 1024  # Memory streams well only along runs of a page or more.


def select_radii(
    spec: BandSpec, batch: Batch, alphas: Sequence[Fraction], sides: Sequence[Reduced] = ()
) -> tuple[Findings, Radii]:
    """The batch has the band's own centre and scale. `sides` spare reducing it again."""
    guarantee, count = spec.guarantee, batch.shape[0]
    each_side = [alpha / len(spec.kinds) for alpha in alphas]
    if spec.scorer is not None and not batch.meshes:
        least = guarantee.batch_rows(max(each_side), count)
        if len(pieces := [*batch.pieces(times=_SELECTED_AT_ONCE, least=least)]) > 1:
            keep_all = not guarantee.streams_fast(max(each_side), count)
            keep_all |= clusters_among(batch.clusters, batch.names) is not None
            like = batch.dtype, batch.device
            state = RadiusState(Survey(spec), max(alphas), count, *like, keep_all=keep_all)
            for rows in pieces:
                state.add(batch.rows(rows))
            found = state.survey.conclude()
            return found, side_by_side(spec.strata, state.radii(alphas, found))
    survey, sources = Survey(spec), spec.sources(batch)
    sides = sides or [*map(guarantee.reduced, sources)]
    survey.add(batch, sources[0], sides, wait=True)
    found = survey.conclude()

    def of_stratum(label: Any, rows: Rows) -> Radii:
        dependence = found.dependence(
            label, len(range(count)[rows] if isinstance(rows, slice) else rows)
        )
        by_tile = [
            [guarantee.find_radii(tile, each_side, dependence) for tile in tiles]
            for tiles in (_tiles(side.source, rows, guarantee.parts) for side in sides)
        ]
        return Radii.of([own[0] if len(own) == 1 else _joined(own) for own in by_tile])

    strata = by_stratum(batch, batch.strata)
    radii = {label: of_stratum(label, rows) for label, rows in strata.items()}
    return found, side_by_side(spec.strata, radii)


def _joined(tiles: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    radii, samples = (torch.cat(part, -1) for part in zip(*tiles, strict=True))
    return radii, samples


def _tiles(source: Source | Meshes, rows: Rows, parts: int) -> Iterator[Source | Meshes]:
    """These rows, some columns at a time. Each tile takes over the memory of the one before."""
    if isinstance(rows, slice) or isinstance(source, Meshes) or parts > 1:
        yield rows_of(source, rows)
        return
    given = {name: x for name, x in source._asdict().items() if isinstance(x, Tensor)}
    count, columns = len(rows), source.truth.shape[1]
    runs = max(1, copied_at_once(rows.device) // count // _LEAST_COLUMNS)
    width = min(columns, runs * _LEAST_COLUMNS)
    buffers = {name: operand.new_empty(count * width) for name, operand in given.items()}
    for start in range(0, columns, width):
        tile = {name: operand[:, start : start + width] for name, operand in given.items()}
        for name, operand in tile.items():
            if operand.stride(0) == 0:
                tile[name] = operand[:1].expand(count, -1)
            else:
                out = buffers[name][: count * operand.shape[1]].view(count, -1)
                tile[name] = torch.index_select(operand, 0, rows, out=out)
        yield Source(source.score, **tile)
