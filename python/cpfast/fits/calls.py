"""The two ways to fit a scale: on samples of the user's choice, or on a part of calibrate's."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from torch import Tensor

from cpfast.arrays.convert import Data
from cpfast.errors import public, warn
from cpfast.fits.corrected.frames import Frames
from cpfast.fits.corrected.history import frames_of
from cpfast.fits.corrected.options import (
    Symmetry,
    TrainingOptions,
    check_can_correct,
    refuse_unless_corrected,
)
from cpfast.fits.corrected.training import fit_correction
from cpfast.fits.fingerprints import fingerprints
from cpfast.fits.fitted import MOVING_METHODS, FittedScale, ScaleMethod, apply_on_grid, check_method
from cpfast.fits.fitting import Fitting, errors_grow, found_nothing
from cpfast.fits.meshes import drawn_rows
from cpfast.fits.relations import Folds, Relations
from cpfast.fits.space import Space
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch
from cpfast.samples.domain import Domain, Limits
from cpfast.samples.forms import Axes, Form
from cpfast.samples.gather import Samples, gather
from cpfast.samples.partitioned import for_each_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption
from cpfast.scoring import ScoreOption, Scorer, as_scorer


@public
@for_each_field
def fit_scale(
    pred: Prediction,
    truth: Data,
    method: ScaleMethod = "learned",
    *,
    scale: Data | None = None,
    mask: Data | None = None,
    weights: Data | None = None,
    features: Data | None = None,
    meshes: bool = False,
    clusters: StrataOption = None,
    limits: Limits | None = None,
    space: Axes | None = None,
    periodic: bool | Axes = False,
    mesh: bool = False,
    score: ScoreOption = None,
    sample_dim: str | None = None,
    history: Data | None = None,
    symmetries: Iterable[Symmetry] | None = None,
    guarantee: str | None = None,
    iterations: int | None = None,
) -> FittedScale:
    """Fit a scale to these errors, for `calibrate(..., fit_scale=)` on other samples.

    A scale makes a band wide where the forecast is hard and narrow where it is easy. The band keeps
    its guarantee however poor the fit is, because its radius comes from other samples.

    Args:
        pred: Predictions [n, *field], or a `Quantiles` pair, whose midpoint is used. Meshes are a
            list of arrays [points, *rest], and each counts once, whatever its size.
        truth: Of the same shape. Missing truths and failed forecasts are left out.
        method: "lead" is the mean error at each lead and channel, and "profile" that in each cell.
            "std" is `scale`, smoothed and floored. "linear" is a quick regression in each cell,
            which moves the band's centre and follows `scale`. If the samples' dates cover the
            year, it follows the season too, and then needs dates wherever it is used. "learned" is
            a small network on the prediction's local slope, curvature and change. "corrected" is
            a larger network that also moves the centre. If that does no better than "learned" on
            a held-out fifth of these samples, you get "learned" and a warning. Meshes take all
            methods but "profile".
        scale: The std of an ensemble, of dropout or of symmetries.
        mask: True where a cell counts. Values outside one without a sample axis are never read.
        weights: For meshes: how much each point counts within its mesh, such as its area.
        features: For "learned", "corrected" and "linear": values at each point that the fit may
            use, such as coordinates and normals, or the height of the land. For meshes they are
            a list of [points, k], and for grids they broadcast to [n, *field, k]. They may have
            any units, and NaN where one is unknown. Those without an axis for the samples stay
            with the fit, and others are needed wherever it is used.
        meshes: Take samples of equal size as meshes, so that the fit serves any size.
        clusters: A label for each sample, as for `calibrate`. The networks are judged on other
            clusters than they learn from. By default, shared frames and dates show which samples
            belong together. Calibrate on other clusters than these.
        limits: The band's (low, high), if it will have them. "linear" takes a truth at a limit,
            such as no rain, for a value that may lie anywhere beyond it, and so may its centre.
        space: The axes of `pred` that are space. By default the last ones of at least 4 cells, up
            to three, but not the lead. Axis 1 is the lead if the field has three axes or more, if
            the method is "lead", or if errors double along it. A DataArray's names tell as well.
        periodic: Whether space wraps around, or the axes that do.
        mesh: The order of cells in space means nothing, so nothing is smoothed. All samples must
            share the one mesh.
        score: The band's, if it will have one. The scale then follows that score's size.
            "linear" and "corrected" take no other score than "log".
        sample_dim: As for `calibrate`. With DataArrays, `space` and `periodic` take names.
        history: For "corrected": the frames that the model started from, in the shape of `pred`
            but with any length on axis 1. The band then needs them as `history=` too.
        symmetries: For "corrected": `Transform`s under which the dynamics stay the same. The
            network also learns from the samples as these transform them.
        guarantee: For "corrected", and for "learned" on meshes: the band's. With "joint", rare
            large errors weigh more in the width. A fit for one guarantee is valid for all.
        iterations: For "corrected": how many batches to train on. By default 150 to 700, by the
            amount of data. More may give a narrower band, and take longer in proportion.

    Returns:
        The fitted scale, which a band keeps, saves and applies by itself.

    Examples:
        This model's predictions are a tenth too small, and the band's centre makes up for it.

        >>> truth = torch.randn(140, 2, 1, 8, generator=torch.Generator().manual_seed(0))
        >>> pred = 0.9 * truth
        >>> fitted = cpfast.fit_scale(pred[:100], truth[:100], "corrected", iterations=60)
        >>> plain = cpfast.calibrate(pred[100:], truth[100:])
        >>> band = cpfast.calibrate(pred[100:], truth[100:], fit_scale=fitted)
        >>> band.evaluate(pred, truth).mean_width < plain.evaluate(pred, truth).mean_width / 2
        True
    """
    samples = gather(
        pred, truth, scale=scale, mask=mask, history=history, clusters=clusters,
        weights=weights, features=features, meshes=meshes, sample_dim=sample_dim,
    )  # fmt: skip
    batch = samples.whole()
    if weights is not None and not batch.meshes:
        raise ValueError(
            "weights are for meshes here, since a grid's cells each get a scale of their own. "
            "Leave them out, or pass meshes=True."
        )
    _check_inputs(method, batch)
    training = {"symmetries": symmetries, "guarantee": guarantee, "iterations": iterations}
    if batch.meshes and method == "learned":
        del training["guarantee"]
    refuse_unless_corrected(method, history=history, **training)
    options = TrainingOptions.check(symmetries, guarantee, iterations)
    if batch.meshes and (space is not None or periodic or symmetries is not None):
        raise ValueError(
            "space, periodic and symmetries describe a grid, and these samples are meshes. Leave "
            "them out, and give the points' coordinates as features=."
        )
    layout = _space_for(batch, samples.form, method, space, periodic, mesh)
    frames_of(batch, layout)  # This checks the history's shape.
    if domain := Domain.check(limits, None):
        domain.check_truth(batch)
    limits, shared = domain.limits if domain else None, samples.shared_mask()
    relations = Relations.of(batch, shared)
    return _fit(batch, relations, method, layout, shared, as_scorer(score), options, limits)


def fit_on_a_third(
    samples: Samples,
    batch: Batch,
    method: ScaleMethod,
    scorer: Scorer | None,
    guarantee: str,
    limits: Limits | None = None,
) -> tuple[FittedScale, Batch]:
    """The fit, and the rest of the whole `batch`, which is left to set the radius.

    The rest has any clusters that were found. If the samples came in time order with no dates,
    their positions are its dates.
    """
    if (count := samples.count) < 3:
        raise ValueError(
            f"fit_scale={method!r} takes a third of the samples, and there are {count}. Give at "
            "least 3."
        )
    _check_inputs(method, batch)
    refuse_unless_corrected(method, history=batch.history)
    if batch.history is not None:  # Its shape is checked before it is split.
        frames_of(batch, _space_for(batch, samples.form, method, None, False, False))
    mask = samples.shared_mask()
    first, relations, rest = Relations.of(batch, mask).split(batch)
    space = _space_for(first, samples.form, method, None, False, False)
    options = TrainingOptions.check(guarantee="joint" if guarantee == "joint" else None)
    return _fit(first, relations, method, space, mask, scorer, options, limits), rest


def _check_inputs(method: ScaleMethod, batch: Batch) -> None:
    check_method(method, batch.scale is not None)
    if batch.meshes and method == "profile":
        raise ValueError(
            "method 'profile' gives each cell a scale, and meshes have no cells in common. Choose "
            "'learned', and give the points' coordinates as features=."
        )
    if batch.features is not None and method in ("lead", "profile", "std"):
        raise ValueError(
            f"method {method!r} would ignore features. Leave them out, or choose 'linear', "
            "'learned' or 'corrected'."
        )
    if method == "linear" and _shares_features(batch):
        raise ValueError(
            "method 'linear' has a constant for each cell, so features that all samples share "
            "would tell it nothing. Leave them out, or choose 'learned' or 'corrected'."
        )


def _shares_features(batch: Batch) -> bool:
    return isinstance(batch.features, Tensor) and batch.features.stride(0) == 0


def _kept_features(batch: Batch) -> Tensor | None:
    """A copy of any that all samples share, without the axes that only repeat them."""
    if not _shares_features(batch):
        return None
    shared: Tensor = batch.features[0]
    kept = shared[tuple(slice(None if step else 1) for step in shared.stride()[:-1])]
    return kept.to("cpu", compute_dtype([kept]), copy=True).contiguous()


def _space_for(
    batch: Batch,
    form: Form,
    method: ScaleMethod,
    space: Axes | None,
    periodic: bool | Axes,
    mesh: bool,
) -> Space:
    def first_is_lead() -> bool:
        return method == "lead" or errors_grow(batch)

    if batch.meshes:
        return Space.of_meshes(batch.field)
    return Space.check(batch.field, space, periodic, mesh, form, first_is_lead)


def _fit(
    batch: Batch,
    relations: Relations,
    method: ScaleMethod,
    space: Space,
    mask: Tensor | None,
    scorer: Scorer | None,
    options: TrainingOptions,
    limits: Limits | None,
) -> FittedScale:
    history = frames_of(batch, space)
    if method in MOVING_METHODS:
        check_can_correct(method, space, scorer)
    features = 0 if batch.features is None else batch.features[0].shape[-1]
    grid, measure = batch, scorer
    if batch.meshes:
        grid, relations = drawn_rows(batch, relations, space.as_grid, scorer)
        measure = scorer if scorer is not None and scorer.cellwise else None
    fitting = Fitting(grid, space.as_grid, mask, measure, relations, features)
    first: ScaleMethod = "learned" if method == "corrected" else method
    parameters = fitting.parameters(first, limits, options.tempers(space))
    fitted = FittedScale(
        first, space, batch.scale is not None, mask, parameters,
        fingerprints(space, batch.truth), None if scorer is None else scorer.name,
        _features=features, _kept=_kept_features(batch),
    )  # fmt: skip
    if method == "corrected":
        fitted = _corrected(fitted, grid, history, fitting.folds, options)
    if shortfall := _shortfall(fitted, batch.shape[0]):
        warn(f"{shortfall}. The guarantee holds; more samples to fit on may give a narrower band.")
    return fitted


def _corrected(
    learned: FittedScale,
    batch: Batch,
    history: Tensor | None,
    folds: Folds,
    options: TrainingOptions,
) -> FittedScale:
    def rival(some: Batch) -> Tensor:
        return cast(Tensor, apply_on_grid(learned, replace(some, history=None)).scale)

    start = replace(learned, _history=0 if history is None else history.shape[1])
    mask = None if start._mask is None else start._mask.to(batch.device)
    logarithmic = start._score is not None
    frames = Frames(start._layout, batch, history, mask, start._parameters, logarithmic)
    if parameters := fit_correction(frames, folds, options, rival):
        return replace(start, method="corrected", _parameters=parameters)
    return replace(start, _fell_back=True)


def _shortfall(fitted: FittedScale, count: int) -> str:
    method, found = fitted.method, []
    if fitted._fell_back:
        found.append(
            f"the 'corrected' fit did no better than 'learned' on a held-out part of its {count} "
            "samples, so it falls back to that and leaves the centre where it is"
        )
    if method in ("std", "learned") and found_nothing(method, fitted._parameters):
        found.append(
            f"the {method!r} fit found nothing in {count} samples that tells hard forecasts from "
            "easy ones, so all get the same scale"
        )
    return "; ".join(found)
