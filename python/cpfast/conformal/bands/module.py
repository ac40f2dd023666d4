"""A band in plain PyTorch. Nothing here calls a kernel, or depends on the size of a batch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import both_sides
from cpfast.conformal.coinciding import floored, floored_by_mesh
from cpfast.errors import public
from cpfast.fits.module import FitModule
from cpfast.samples.batch import Batch


@public
class BandModule(nn.Module):
    """What `Band.as_module` returns. Its tensors are buffers, so an optimiser leaves them alone."""

    radii: Tensor
    """[2, strata, *field], below and above. It is NaN where there is no radius."""
    floor: Tensor | None

    def __init__(self, core: BandCore) -> None:
        super().__init__()
        spec, like = core.spec, core.radii[0]
        spec.check_has_bounds()
        self._schema = replace(spec.schema, labels=None)
        self._domain = spec.domain
        self._score: Any = spec.scorer and spec.scorer.option
        radii = torch.stack(both_sides(spec.guarantee.tails, core.radii))
        radii = radii if spec.strata else radii[:, None]
        if (mask := spec.guarantee.mask_on(like.device)) is not None:
            radii = radii.where(mask, torch.nan)
        self.register_buffer("radii", radii)
        self.register_buffer("floor", None if spec.floor is None else spec.floor.to(like).clone())
        self.fit = None if spec.fitted is None else FitModule(spec.fitted, like)
        self.eval()

    def forward(
        self,
        pred: Tensor,
        scale: Tensor | None = None,
        strata: Tensor | None = None,
        history: Tensor | None = None,
        season: Tensor | None = None,
        features: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        schema, domain = self._schema, self._domain
        if schema.members and isinstance(pred, Tensor) and pred.ndim > 1:
            pred = pred[:, : schema.members]
        self._check(pred, scale)
        given = {"strata": strata, "history": history, "features": features}
        schema.check_given(**{name: x is not None for name, x in given.items()})
        pred = pred.to(torch.promote_types(pred.dtype, self.radii.dtype))
        upper = None
        if schema.quantiles:
            pred, upper = pred.unbind(1)
        elif schema.members:
            pred, scale = self._centre_and_spread(pred.movedim(1, -1))
        scale = None if scale is None else scale.to(pred.dtype).expand_as(pred)
        batch = Batch(pred.shape, pred.device, pred=pred, upper=upper, scale=scale, history=history)
        if self.fit is not None:
            batch = self.fit(replace(batch, season=season, features=features))
        if domain is not None:
            batch = domain.moved(batch)
        below, above = self.radii if strata is None else self.radii.index_select(1, strata)
        top = batch.pred if batch.upper is None else batch.upper
        sides = self._bound(batch.pred, below, batch, -1), self._bound(top, above, batch, 1)
        return sides if domain is None else domain.shown(*domain.within(batch, *sides))

    def _check(self, pred: Tensor, scale: Tensor | None) -> None:
        schema = self._schema
        if not isinstance(pred, Tensor):
            raise TypeError(f"pred is a {type(pred).__name__}. A module takes tensors.")
        if schema.members and scale is not None:
            raise ValueError("Members are scaled by their own spread, so leave scale out.")
        schema.check_given(scaled=scale is not None or bool(schema.members))
        stacked = [2] if schema.quantiles else [schema.members] if schema.members else []
        wanted = ["n", *stacked, *["points"] * schema.meshes, *schema.field[schema.meshes :]]
        if pred.ndim != len(wanted) or any(
            size != given
            for size, given in zip(wanted, pred.shape, strict=True)
            if isinstance(size, int)
        ):
            raise ValueError(
                f"pred has shape {tuple(pred.shape)}. It must be [{', '.join(map(str, wanted))}]."
            )

    def _centre_and_spread(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """For members [n, *field, m], as `BandSpec.scaled` finds them."""
        if self._domain is not None and self._schema.keeps_members:
            members = self._domain.in_one_turn(members)
        absent = members.isnan()
        count = (~absent).sum(-1)
        # From one of the members, so that equal ones have exactly no spread.
        largest = members.masked_fill(absent, -torch.inf).amax(-1, keepdim=True).detach()
        apart = (members - largest).masked_fill(absent, 0.0)
        mean = apart.sum(-1) / count
        centre, deviations = (
            largest[..., 0] + mean,
            (apart - mean[..., None]).masked_fill(absent, 0.0),
        )
        spread = _root(deviations.square().sum(-1), count.clamp(min=2))
        coincide = spread <= torch.finfo(centre.dtype).eps * centre.abs()
        if self._score is not None and self.fit is None and self._schema.keeps_members:
            scores = torch.stack([self._scores(centre, x) for x in members.unbind(-1)], -1)
            usable = scores.isfinite()
            spread = _root(scores.where(usable, 0.0).square().sum(-1), usable.sum(-1).clamp(min=2))
        spread = spread.masked_fill(coincide, 0.0)
        if self.fit is not None:
            return centre, spread
        meshes = self._schema.meshes
        return centre, floored_by_mesh(spread) if meshes else floored(spread, self.floor)

    def _scores(self, pred: Tensor, truth: Tensor) -> Tensor:
        if self._score != "log":
            return self._score(pred.clone(), truth.clone())
        usable = (pred > 0) & (truth > 0)
        return (truth.where(usable, 1.0) / pred.where(usable, 1.0)).log().where(usable, torch.inf)

    def _bound(self, pred: Tensor, radius: Tensor, batch: Batch, side: int) -> Tensor:
        # Radii that are not finite come in last, or they would spoil other cells' gradients.
        eps, usable = torch.finfo(pred.dtype).eps, pred.isfinite() & ~radius.isnan()
        reach = radius.to(pred.dtype).nan_to_num(0.0, 0.0)
        if batch.scale is not None:
            reach, usable = reach * batch.scale, usable & batch.scale.isfinite()
            usable = usable & (batch.scale >= 0)
        reach = reach + reach.abs() * (4 * eps)  # Outward, so that rounding loses no truth.
        if self._score is None:
            bound = pred + side * reach
        elif self._score == "log":
            bound, usable = pred * (side * reach).exp() * (1 + 4 * side * eps), usable & (pred >= 0)
        else:
            bound = self._score.bounds(pred.clone(), reach.expand_as(pred).clone())[side > 0]
        return bound.where(usable, torch.nan).where(radius != torch.inf, side * torch.inf)


def _root(squares: Tensor, count: Tensor) -> Tensor:
    """A standard deviation whose gradient is 0, and not NaN, where it is 0."""
    none = squares == 0
    return (squares.masked_fill(none, 1.0) / (count - 1)).sqrt().masked_fill(none, 0.0)
