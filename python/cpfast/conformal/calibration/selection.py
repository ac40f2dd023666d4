"""The radii of samples that are all in memory, in a single selection where that is possible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import torch
from torch import Tensor

from cpfast.conformal.calibration.radii import Radii, side_by_side
from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.guarantees.selecting import select
from cpfast.conformal.spec import BandSpec
from cpfast.kernels import ScoreKind, Source
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.partitioned import by_stratum, copied_at_once

_SELECTED_AT_ONCE = 16  # Batches of scores.
_LEAST_COLUMNS = 1024  # Memory streams well only along runs of a page or more.


def select_radii(spec: BandSpec, batch: Batch, alphas: Sequence[Fraction]) -> Radii:
    """The batch has the band's own centre and scale."""
    if spec.strata is None:
        return _of_one_stratum(spec, batch, alphas)
    guarantee, strata = spec.guarantee, by_stratum(batch, batch.strata)
    if (guarantee.covers_cells and guarantee.over) or spec.scorer is not None:
        found = strata.map(lambda rows: _of_one_stratum(spec, batch.rows(rows), alphas))
        return side_by_side(spec.strata, found)
    # Groups are reduced in one pass, and only their scores are split up.
    sides = [*map(guarantee.reduced, spec.sources(batch))]
    ranks = [guarantee.rank(alpha / len(sides)) for alpha in alphas]

    def of_rows(rows: Rows) -> Radii:
        found = [[select(tile, ranks) for tile in _tiles(side, rows)] for side in sides]
        radii = [torch.cat([radius for radius, _ in tiles], 1) for tiles in found]
        return Radii(radii, torch.cat([samples for _, samples in found[0]]))

    return side_by_side(spec.strata, strata.map(of_rows))


def _of_one_stratum(spec: BandSpec, batch: Batch, alphas: Sequence[Fraction]) -> Radii:
    guarantee, count, sides = spec.guarantee, batch.shape[0], len(spec.kinds)
    each_side = alphas if sides == 1 else [alpha / sides for alpha in alphas]
    pieces = []
    if spec.scorer is not None and not batch.meshes:
        least = guarantee.batch_rows(max(each_side), count)
        pieces = [*batch.pieces(times=_SELECTED_AT_ONCE, least=least)]
    if len(pieces) <= 1:
        return Radii.of([guarantee.find_radii(source, each_side) for source in spec.sources(batch)])
    if guarantee.streams_fast(max(each_side), count):
        state = RadiusState(spec, max(alphas), count, batch.dtype, batch.device)
        for rows in pieces:
            state.add(replace(batch.rows(rows), strata=None))
        return state.radii(alphas)[None]
    shape = (sides, count, math.prod(guarantee.radius_shape))
    reduced = torch.empty(shape, dtype=batch.dtype, device=batch.device)
    for rows in pieces:
        for side, source in zip(reduced, spec.sources(batch.rows(rows)), strict=True):
            assert isinstance(source, Source)
            side[rows] = guarantee.reduce(source)
    ranks = [*map(guarantee.rank, each_side)]
    return Radii.of([select(Source(ScoreKind.VALUE, side), ranks) for side in reduced])


def _tiles(source: Source, rows: Rows) -> Iterator[Source]:
    """These rows, some columns at a time. Each tile takes over the memory of the one before."""
    given = {name: x for name, x in source._asdict().items() if isinstance(x, Tensor)}
    if isinstance(rows, slice):
        yield Source(source.score, **{name: operand[rows] for name, operand in given.items()})
        return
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
