"""The Gaussian that has a band's central interval."""

from statistics import NormalDist
from typing import Any

import torch

from cpfast.arrays.convert import Result
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import grid_thresholds
from cpfast.samples.lone_scale import gather_scale
from cpfast.samples.strata import Strata, count_of


def gaussian_std(
    core: BandCore, pred: Any, scale: Any, strata: Any, history: Any, features: Any
) -> Result:
    """The arguments are those of `Band.std`."""
    core.spec.schema.check_given(strata=strata is not None)
    if strata is not None:
        core.check_strata(given := Strata.check(strata, count_of(strata)))
        if len(given.labels) != 1:
            raise ValueError("strata must be one label. Make a call for each stratum.")
        core = core.strata[given.labels[0]]
    spec, guarantee = core.spec, core.guarantee
    if spec.scorer is not None:
        raise ValueError(
            "with a score, the radius is no distance from pred, so no Gaussian matches it, and "
            f"this is Band({core.summary()}). Use Band.interval."
        )
    if not guarantee.covers_cells or guarantee.tails != "symmetric" or spec.schema.quantiles:
        raise ValueError(
            "only a symmetric 'cell' or 'average' band around one prediction matches a Gaussian's "
            f"interval, and this is Band({core.summary()})."
        )
    if spec.fitted is not None or spec.schema.members:
        if pred is None:
            own = "fitted scale" if spec.fitted else "scale from Members"
            raise (ValueError if spec.fitted else TypeError)(
                f"this band has a {own}, so it needs pred=."
            )
        applied = Applied.of(
            core, pred, single=True, scale=scale, history=history, features=features
        )
        factor, form, core = applied.whole().scale, applied.samples.form, applied.core
    else:
        spec.schema.check_given(
            scaled=scale is not None, history=history is not None, features=features is not None
        )
        if scale is None:
            return core.shown(_unscaled(core), whole=True)
        factor, form = gather_scale(scale, spec.schema, core.radii[0].dtype)
    std = _unscaled(core).to(factor[0].device)

    def times(scale: torch.Tensor) -> torch.Tensor:
        return (std * scale).where(std != torch.inf, torch.inf)

    return form.restore([*map(times, factor)] if isinstance(factor, list) else times(factor))


def _unscaled(core: BandCore) -> torch.Tensor:
    (radius,) = grid_thresholds(core.spec, core.radii).by_cell(core.radii[0].device)
    return radius / -NormalDist().inv_cdf(float(core.alpha) / 2)
