"""A band's options, checked once for every way of making or reading a band.

`BandOptions` is what the user asked for. Bound to the schema of some samples it gives a `BandSpec`,
which is all of a band but its α and its radii.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypedDict, get_args

from torch import Tensor

from cpfast.arguments import Share, as_confidence, as_share
from cpfast.arrays.convert import Data
from cpfast.conformal.bands.scorecard import check_groups_have_one_unit
from cpfast.conformal.coinciding import (
    floor_of,
    floored,
    needing_floor,
    with_mesh_floors,
    with_spread,
)
from cpfast.conformal.guarantees import GUARANTEES, Guarantee, guarantee_named
from cpfast.conformal.guarantees.base import GapRule
from cpfast.conformal.guarantees.groups import check_axes, check_weights
from cpfast.conformal.passing import Threshold, for_region
from cpfast.conformal.tails import Tails, check_tails, scores_for
from cpfast.fits.fitted import (
    MOVING_METHODS,
    FittedScale,
    ScaleMethod,
    apply_fit,
    check_fit_score,
    check_unseen,
    schema_of,
)
from cpfast.kernels import Meshes, ScoreKind, Source
from cpfast.samples.batch import Batch
from cpfast.samples.call import kept_copy
from cpfast.samples.domain import Domain, Limits
from cpfast.samples.forms import Axes, Form
from cpfast.samples.gather import Samples, gather
from cpfast.samples.grids import broadcast
from cpfast.samples.meshes import check_meshes_flag
from cpfast.samples.schema import Schema
from cpfast.samples.stored import Stored, Tile
from cpfast.samples.stored_meshes import StoredMeshes
from cpfast.samples.strata import Label
from cpfast.scoring import ScoreOption, Scorer, as_scorer

_MOST_AXES = 25
_DOMAIN_COPIES = 6
_SCORE_COPIES = 8  # The arrays that a score or its bounds pass through.


class BandKeywords(TypedDict, total=False):
    """Those of `BandOptions.check`, for the overloads of the functions that take them."""

    guarantee: str
    over: Axes | None
    fraction: Share | None
    tails: Tails
    confidence: Share | None
    gaps: GapRule
    limits: Limits | None
    period: float | None
    mask: Data | None
    weights: Data | None
    score: ScoreOption
    fit_scale: Any
    meshes: bool
    sample_dim: str | None


@dataclass(frozen=True, eq=False)
class BandSpec:
    guarantee: Guarantee
    scorer: Scorer | None = None
    fitted: FittedScale | None = None
    domain: Domain | None = None
    strata: tuple[Label, ...] | None = None
    """The labels that each have radii of their own, in order."""
    floor: Tensor | None = None
    """[*field]: the scale where members coincide. Without one it is 1."""
    dates: Tensor | None = None
    """The distinct ones of the calibration samples, in order."""
    offset: bool = False
    """Whether nearly all of the calibration samples' error was the same in each."""
    threshold: Threshold | None = None
    """That of a region, whose radii apply to what `Threshold.applied` makes of a batch."""

    @property
    def needs_floor(self) -> bool:
        return bool(self.schema.members) and self.fitted is None and not self.schema.meshes

    @property
    def schema(self) -> Schema:
        return self.guarantee.schema

    @property
    def radius_shape(self) -> tuple[int, ...]:
        """The guarantee's, after an axis for any strata."""
        shape = self.guarantee.radius_shape
        return shape if self.strata is None else (len(self.strata), *shape)

    @property
    def kinds(self) -> tuple[ScoreKind, ...]:
        """The score of each side that gets a radius."""
        return scores_for(self.guarantee.tails, bool(self.schema.quantiles))

    @property
    def has_bounds(self) -> bool:
        return self.guarantee.has_bounds and (self.scorer is None or self.scorer.has_bounds)

    @property
    def why_infinite(self) -> str | None:
        return self.scorer.why_infinite if self.scorer else None

    def changed(self, **changes: Any) -> "BandSpec":
        """With these changes to its guarantee."""
        return replace(self, guarantee=replace(self.guarantee, **changes))

    def with_fit(self, fitted: FittedScale) -> "BandSpec":
        """The fit says whether later samples need features."""
        schema = replace(self.schema, features=schema_of(fitted).features)
        return replace(self.changed(schema=schema), fitted=fitted)

    def for_region(self, threshold: Threshold) -> "BandSpec":
        return replace(self, guarantee=for_region(self.guarantee), threshold=threshold)

    @property
    def of_scaled(self) -> "BandSpec":
        """For what `scaled` gives. A region's margins have left any score and limits behind."""
        return self if self.threshold is None else replace(self, scorer=None, domain=None)

    @property
    def can_be_tiled(self) -> bool:
        """A fitted scale and a user's score may read any cell of a sample."""
        return self.fitted is None and (self.scorer is None or self.scorer.cellwise)

    def on_tile(self, tile: Tile) -> "BandSpec":
        """For a box of whole groups. It shares no memory with this, so it is small to send."""
        if tuple(cut.stop - cut.start for cut in tile) == self.schema.field:
            return self
        floor = None if self.floor is None else self.floor[tile].clone()
        threshold = self.threshold and self.threshold.on_tile(tile)
        return replace(
            self, guarantee=self.guarantee.on_tile(tile), floor=floor, threshold=threshold
        )

    def check_has_bounds(self) -> None:
        if not (guarantee := self.guarantee).has_bounds:
            raise ValueError(
                f"there are no bounds by cell for guarantee {guarantee.name!r}{guarantee.aside}. "
                "Use Band.contains, or calibrate with guarantee='joint'."
            )
        if self.scorer is not None and not self.scorer.has_bounds:
            raise ValueError(
                f"the score {type(self.scorer.option).__name__} has no bounds. Use Band.contains, "
                "or give it a method bounds(pred, radius)."
            )

    def probe(self, like: Tensor) -> Tensor | None:
        """What identifies a user's score, for scores of the dtype and device of `like`."""
        return self.scorer.probe(self.guarantee.example_field, like) if self.scorer else None

    def centred(self, batch: Batch) -> Batch:
        """With the centre and the spread of any members that the batch still holds."""
        if batch.members is not None and self.domain is not None:
            turn, members = self.domain.in_one_turn, batch.members
            batch = replace(batch, members=[*map(turn, members)] if batch.meshes else turn(members))
        return with_spread(batch, self.scorer if self.fitted is None else None)

    def with_floor(self, spreads: Tensor, count: int) -> "BandSpec":
        """From the summed spreads of so many samples."""
        return replace(
            self, floor=floor_of(spreads, count, self.guarantee.mask, self.guarantee.over)
        )

    def needing_floor(self, batch: Batch) -> Tensor:
        """[n]: the centred samples with a score that depends on the floor."""
        if self.threshold is not None:  # A margin needs it even where there is no error.
            return (batch.scale == 0).reshape(batch.shape[0], -1).any(1)
        return needing_floor(batch.masked(self.guarantee.mask_on(batch.device)), self.scorer)

    def scaled(self, batch: Batch) -> Batch:
        """With the centre and the scale that the band works out, and truths moved in its domain."""
        batch = self.centred(batch)
        if self.fitted is not None:
            batch = apply_fit(self.fitted, batch)
        elif self.needs_floor:
            batch = replace(batch, scale=floored(batch.scale, self.floor))
        elif self.schema.members:
            batch = with_mesh_floors(batch)
        if self.domain is not None:
            self.domain.check_truth(batch.masked(self.guarantee.mask_on(batch.device)))
        if self.threshold is not None:
            return self.threshold.applied(batch, self.scorer)
        return batch if self.domain is None else self.domain.moved(batch)

    def scaled_to_calibrate(self, batch: Batch) -> Batch:
        """The same, for samples that are to set a radius."""
        if self.fitted is not None:
            check_unseen(self.fitted, batch)
        return self.scaled(batch)

    def sources(self, batch: Batch) -> Sequence[Source | Meshes]:
        """Each side's arranged scores. A scorer forms them, in an array of the batch's size."""
        return [self.of_scaled._source(batch, kind) for kind in self.kinds]

    def copy_bytes(self, source: Stored | StoredMeshes) -> float:
        """What realigning, scoring and a fit add for each entry of a batch that is read."""
        copies = (self.fitted is not None or self.needs_floor) + _SCORE_COPIES * (
            self.scorer is not None
        )
        if self.fitted is not None and self.fitted.method in MOVING_METHODS:
            copies += 1 + bool(self.schema.quantiles)  # The predictions are moved.
        copies += _DOMAIN_COPIES * (self.domain is not None or self.threshold is not None)
        if self.schema.strata and isinstance(source, Stored):
            copies += len(source.arrays)  # A stratum's samples are gathered.
        return source.copy_bytes + copies * source.dtype.itemsize

    def _source(self, batch: Batch, kind: ScoreKind) -> Source | Meshes:
        if self.scorer is not None and batch.meshes:
            scored = [self.scorer.scored(batch.mesh(i), kind) for i in range(batch.shape[0])]
            batch, kind = batch.with_meshes([grid for grid, _ in scored]), scored[0][1]
        elif self.scorer is not None:
            batch, kind = self.scorer.scored(batch, kind)
        if batch.meshes:
            return self.guarantee.meshes_of(batch, kind)
        return self.guarantee.arrange(batch).source(kind)


class BandOptions(NamedTuple):
    """Options that go together. Those that depend on the field are as the user gave them."""

    guarantee: type[Guarantee]
    over: Any
    fraction: Fraction | None
    tails: Tails
    mask: Any
    weights: Any
    scorer: Scorer | None
    fit_scale: ScaleMethod | FittedScale | None
    sample_dim: str | None
    confidence: Fraction | None
    gaps: GapRule
    domain: Domain | None
    meshes: bool

    @classmethod
    def check(
        cls,
        *,
        guarantee: str = "cell",
        over: Axes | None = None,
        fraction: Share | None = None,
        tails: Tails = "symmetric",
        confidence: Share | None = None,
        gaps: GapRule = "whole",
        limits: Limits | None = None,
        period: float | None = None,
        mask: object = None,
        weights: object = None,
        score: ScoreOption = None,
        fit_scale: ScaleMethod | FittedScale | None = None,
        meshes: bool = False,
        sample_dim: str | None = None,
    ) -> "BandOptions":
        """Validate the options of `calibrate`, as far as that can be done without a field."""
        kind, scorer = guarantee_named(guarantee), as_scorer(score)
        check_tails(tails)
        check_meshes_flag(meshes)
        if fraction is None and "fraction" in kind.takes:
            raise ValueError(f"guarantee {kind.name!r} needs a share, such as fraction=0.9.")
        for option, value in (("over", over), ("fraction", fraction), ("weights", weights)):
            if value is not None:
                _check_taken(option, kind)
        if tails != "symmetric":
            _check_taken("tails", kind, scorer)
        if gaps not in get_args(GapRule):
            raise ValueError(f"gaps is {gaps!r}. It must be 'whole' or 'observed'.")
        if gaps != "whole" and "over" not in kind.takes:
            raise ValueError(
                f"gaps has no meaning for guarantee {kind.name!r}, under which each cell has its "
                "own samples. Leave it out."
            )
        if isinstance(fit_scale, FittedScale):
            check_fit_score(fit_scale, scorer)
        share = None if fraction is None else as_share(fraction, "fraction", one=True)
        level, domain = as_confidence(confidence), Domain.check(limits, period)
        if domain is not None and domain.period and (scorer or tails in ("lower", "upper")):
            raise ValueError(
                "with a period, the error is the distance round the circle and a band is an arc, "
                "so it takes no other score and needs both of its bounds."
            )
        return cls(
            kind, over, share, tails, mask, weights, scorer, fit_scale, sample_dim, level, gaps,
            domain, meshes,
        )  # fmt: skip

    @property
    def fitted(self) -> FittedScale | None:
        return self.fit_scale if isinstance(self.fit_scale, FittedScale) else None

    @property
    def expected(self) -> Schema | None:
        """What a fitted scale asks of the samples."""
        return schema_of(self.fitted) if self.fitted else None

    def domain_for(self, schema: Schema) -> Domain | None:
        """A direction gets its period by itself, unless other options say how to measure it."""
        free = self.scorer is None and self.tails in ("symmetric", "split")
        return self.domain or (Domain.stated_by(schema.labels) if free else None)

    def gather(self, *arrays: Any, **arguments: Any) -> Samples:
        """The first samples. Members are kept if their plain mean and spread will not do."""
        own_terms = self.scorer is not None and self.fit_scale is None
        arguments["meshes"] = self.meshes or arguments.get("meshes", False)
        samples = gather(*arrays, keep_members=own_terms, **arguments)
        if samples.schema.members and (domain := self.domain_for(samples.schema)) and domain.period:
            return gather(*arrays, keep_members=True, **arguments)
        return samples

    def keywords(self) -> dict[str, Any]:
        """Those that give these options again."""
        options = self._asdict()
        scorer, domain = options.pop("scorer"), options.pop("domain")
        options |= {"limits": domain and domain.limits, "period": domain and domain.period}
        return options | {"guarantee": self.guarantee.name, "score": scorer and scorer.option}

    def refuse_unfitted(self, reason: str) -> None:
        """For those that cannot set samples aside to fit a scale on."""
        if self.fit_scale is not None and self.fitted is None:
            raise (ValueError if isinstance(self.fit_scale, str) else TypeError)(
                f"fit_scale is {self.fit_scale!r:.40}, but {reason}. Call cpfast.fit_scale on "
                "other samples, and pass what it returns."
            )

    def for_later(self) -> "BandOptions":
        """Options to keep until the field is known, by when the user's arrays may have changed.

        Axis numbers that no field would allow are refused now.
        """
        several = isinstance(self.over, Iterable) and not isinstance(self.over, str)
        axes = tuple(self.over) if several else (self.over,)
        over = axes if several else self.over
        if not any(isinstance(axis, str) for axis in axes):
            check_axes(over, _MOST_AXES)
        mask, weights = (kept_copy(name, getattr(self, name)) for name in ("mask", "weights"))
        return self._replace(over=over, mask=mask, weights=weights)

    def bind(self, schema: Schema, form: Form, shared: Mapping[str, Tensor]) -> BandSpec:
        """For such samples. `shared` has the mask and the weights that stay with the band."""
        kind, field = self.guarantee, schema.field
        if schema.quantiles:
            _check_taken("Quantiles", kind, self.scorer)
        if schema.history and self.fit_scale is None:
            raise ValueError(
                "history is an input of the 'corrected' fit, and there is no fit_scale."
            )
        if schema.features and self.fit_scale is None:
            raise ValueError(
                "features are inputs of a fitted scale, and there is none. Pass "
                "fit_scale='learned' or 'corrected' as well, or leave features out."
            )
        if schema.own_weights and not schema.meshes:
            raise ValueError(
                f"weights has a sample axis, but the samples share the field {field}. Give weights "
                "that broadcast to it, or for meshes, lists with an array for each."
            )
        axes = (
            check_axes(form.axes("over", self.over), len(field) + 1) if "over" in kind.takes else ()
        )
        if schema.meshes:
            self._check_meshes(schema, axes)
        mask, weights = (shared.get(name) for name in ("mask", "weights"))
        if mask is not None:
            mask = broadcast("mask", mask, (1, *field))[0].clone()
        if weights is not None:
            weights = check_weights(weights, field)
        schema = replace(schema, listed=False, origin="this band was calibrated")
        guarantee = kind(
            schema, axes, None, weights, self.fraction, self.tails, self.confidence, self.gaps
        )
        if self.scorer is None and self.fit_scale is None:
            check_groups_have_one_unit(guarantee)
        spec = BandSpec(guarantee.with_mask(mask), self.scorer, None, self.domain_for(schema))
        return spec if self.fitted is None else spec.with_fit(self.fitted)

    def _check_meshes(self, schema: Schema, axes: tuple[int, ...]) -> None:
        if "meshes" not in self.guarantee.takes:
            raise ValueError(
                "these samples are taken as meshes, which may have different sizes or their own "
                f"weights, so they have no cells in common for guarantee {self.guarantee.name!r}. "
                f"Choose the guarantee {_taking('meshes')}."
            )
        if 1 not in axes:
            raise ValueError(
                f"over is {self.over!r}, but meshes have no points in common. It must include axis "
                "1, which holds the points."
            )
        if schema.own_weights:
            _check_taken("weights", self.guarantee)


def _check_taken(option: str, guarantee: type[Guarantee], scorer: Scorer | None = None) -> None:
    if option not in guarantee.takes:
        raise ValueError(
            f"{option} has no meaning for guarantee {guarantee.name!r}{guarantee.aside}. Leave it "
            f"out, or choose the guarantee {_taking(option)}."
        )
    if scorer is not None:
        scorer.check_takes(option)


def _taking(option: str) -> str:
    *others, last = (repr(name) for name, kind in GUARANTEES.items() if option in kind.takes)
    return f"{', '.join(others)} or {last}" if others else last
