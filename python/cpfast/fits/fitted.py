"""A scale that was fitted to a model's errors, and its use on other samples."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, get_args

import torch
from torch import Tensor

from cpfast.arrays.convert import Data, Result
from cpfast.errors import public
from cpfast.fits.corrected.applying import corrected_batch
from cpfast.fits.corrected.frames import Frames, constants_for
from cpfast.fits.corrected.history import frames_of
from cpfast.fits.corrected.layout import Layout
from cpfast.fits.encoding import stacked_features
from cpfast.fits.features import copy_of_centre, forecast_of, inputs_of, relative
from cpfast.fits.fingerprints import count_shared
from cpfast.fits.fitting import found_nothing
from cpfast.fits.linear import follows_season, linear_batch
from cpfast.fits.meshes import by_rows
from cpfast.fits.network import predict
from cpfast.fits.space import Block, Space
from cpfast.kernels.device_cache import DeviceCache
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch
from cpfast.samples.gather import gather
from cpfast.samples.predictions import Prediction
from cpfast.samples.schema import Schema
from cpfast.scoring import Scorer
from cpfast.streaming.accumulator import fingerprint

ScaleMethod = Literal["lead", "profile", "std", "linear", "learned", "corrected"]
MOVING_METHODS = ("linear", "corrected")
"""Those that move the centre of a band."""
_SAME_FEATURES = 1e-6  # Relative, so that a float32 copy passes.


@public
@dataclass(frozen=True, eq=False, repr=False)
class FittedScale:
    """A map from a forecast to its scale, and perhaps to a better centre. `fit_scale` makes one.

    Pass it to `calibrate` as `fit_scale=`, with other samples than it was fitted on. What it gives
    for a sample depends on that sample alone. Threads may share it.

    Examples:
        Errors are 1 at the first lead and 3 at the second.

        >>> truth = np.tile([1.0, 3.0], (5, 1))
        >>> fitted = cpfast.fit_scale(np.zeros((5, 2)), truth, "lead")
        >>> fitted(np.zeros((1, 2)))
        array([[1., 3.]])
    """

    method: ScaleMethod
    """The method in use. It is "learned" where "corrected" was asked for and did no better."""
    _space: Space
    _takes_scale: bool
    _mask: Tensor | None
    _parameters: dict[str, Tensor]
    _fingerprints: Tensor
    _score: str | None
    """The name of the score whose size it follows, if that is not the error."""
    _history: int = 0
    """How many frames of history it takes."""
    _fell_back: bool = False
    _features: int = 0
    """How many features it takes for each cell."""
    _kept: Tensor | None = None
    """Those that all samples share. They broadcast to [*field, k]."""

    def __call__(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the scale for new predictions.

        Args:
            pred: Predictions [n, *field], or a list of meshes.
            scale: Their std, if the fit had one.
            history: The frames that they started from, if the fit had those.
            features: The values at each point, if the fit had those and does not keep them.

        Returns:
            The scale, in the shape of `pred`. It is NaN where `scale` is not finite.
        """
        samples = gather(
            pred, expect=schema_of(self), scale=scale, history=history, features=features
        )
        found = apply_fit(self, samples.whole()).scale
        if not self._space.meshes:
            found = found.clone(memory_format=torch.contiguous_format)
        return samples.form.restore(found)

    def corrected(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the centre for new predictions. The arguments are those of a call.

        Returns:
            The predictions, moved by a "linear" or "corrected" fit. Others leave them as they are.
        """
        samples = gather(
            pred, expect=schema_of(self), scale=scale, history=history, features=features
        )
        return samples.form.restore(copy_of_centre(apply_fit(self, samples.whole())))

    def __repr__(self) -> str:
        inputs = ["a scale"] * self._takes_scale + ["a history"] * bool(self._history)
        if count := self._features:
            kind = "feature" if self._kept is None else "shared feature"
            inputs.append(f"a {kind}" if count == 1 else f"{count} {kind}s")
        space = self._space
        where = f"field {space.field}, space axes {space.axes}"
        return (
            f"FittedScale({self.method!r}; "
            f"{schema_of(self).field_in_words() if space.meshes else where}, "
            f"fitted on {len(self._fingerprints)} samples"
            f"{' with ' if inputs else ''}{' and '.join(inputs)}"
            f"{'' if self._score is None else f' for score {self._score!r}'}{outcome_of(self)})"
        )

    def _scale(
        self, batch: Batch, base: Tensor, fitted: dict[str, Tensor], mask: Tensor | None
    ) -> Tensor:
        scale, space = base.new_empty(batch.shape), self._layout.space
        for rows in space.batches(len(scale), batch.device):
            count, columns = len(scale[rows]), stacked_features(batch, rows, mask)
            forecast = _padded(forecast_of(batch, rows, mask), space)
            columns = None if columns is None else _padded(columns, space)
            for block in space.blocks(batch.device):
                factors = self._factors(block, forecast, columns, fitted)[:count]
                block.of(scale[rows]).copy_(block.of(base) * factors)
        return scale

    @cached_property
    def _cache(self) -> DeviceCache:
        return DeviceCache()

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._space.as_grid, self._takes_scale, self._history, self._features)

    def _placed(
        self, device: torch.device, dtype: torch.dtype
    ) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """The part of the scale that all samples share, the parameters and the mask."""
        constants = constants_for(self._layout) if self.method == "corrected" else {}
        fitted = {
            name: parameter.to(device) for name, parameter in (self._parameters | constants).items()
        }
        if self.method == "linear":  # Features may have more digits than the predictions.
            fitted |= {name: x.to(dtype) for name, x in fitted.items() if name != "feature_units"}
        if self._kept is not None:
            fitted["features"] = self._kept.to(device)
        base = (fitted["level"] * fitted.get("pattern", 1.0)).to(dtype)
        return base, fitted, None if self._mask is None else self._mask.to(device)

    def _factors(
        self, block: Block, forecast: Tensor, columns: Tensor | None, fitted: dict[str, Tensor]
    ) -> Tensor:
        given = forecast, columns, self._features
        return factors_of(self.method, self._smoothing, block, *given, fitted)

    @cached_property
    def _smoothing(self) -> int:
        chosen = self._parameters.get("smoothing")
        return 0 if chosen is None else int(chosen.argmax())


def factors_of(
    method: ScaleMethod,
    smoothing: int,
    block: Block,
    forecast: Tensor,
    columns: Tensor | None,
    features: int,
    fitted: dict[str, Tensor],
) -> Tensor:
    """[batch, *block]: what a "std" or "learned" fit multiplies the shared scale by."""
    if method == "std":
        ratios = relative(block.of(forecast[1]), block.of(fitted["typical"]))
        smoothed = block.space.smoothings(ratios)[smoothing].nan_to_num(1.0)
        return (smoothed + fitted["floor"]) / (1 + fitted["floor"])
    inputs = inputs_of(block, forecast, columns, features, fitted)
    return predict(fitted, inputs.flatten(1).T).view(inputs.shape[1:])


def _padded(stacked: Tensor, space: Space) -> Tensor:
    """Matrix products round differently by size, so a short batch is filled up."""
    if missing := space.batch(stacked.device) - stacked.shape[1]:
        return torch.cat([stacked, stacked.new_zeros((len(stacked), missing, *space.field))], 1)
    return stacked


def check_features(given: int, features: int) -> None:
    if given != features:
        raise ValueError(
            f"features has {given} values at each point, but the scale was fitted with {features}. "
            "Give the same features to both, in the same order."
        )


def check_frames(history: Tensor | None, frames: int) -> None:
    if history is not None and history.shape[1] != frames:
        raise ValueError(
            f"history has {history.shape[1]} frames, but the scale was fitted with {frames}. Give "
            "the same history to both."
        )


def schema_of(fitted: FittedScale) -> Schema:
    """What the samples that it is used on must be like."""
    space, inputs = fitted._space, {"scaled": fitted._takes_scale, "history": bool(fitted._history)}
    features = bool(fitted._features) if fitted._kept is None else None
    return Schema(
        space.field, space.labels, space.meshes, features=features, origin="the fit was made",
        **inputs,
    )  # fmt: skip


def apply_fit(fitted: FittedScale, batch: Batch) -> Batch:
    """With this scale in place of the batch's own, and with any correction."""
    if batch.features is not None:
        check_features(batch.features[0].shape[-1], fitted._features)
    if not batch.meshes:
        return apply_on_grid(fitted, batch)
    apply, moves = partial(apply_on_grid, fitted), fitted.method in MOVING_METHODS
    return by_rows(batch, fitted._layout.space, apply, moves)


def apply_on_grid(fitted: FittedScale, batch: Batch) -> Batch:
    """The same for a grid's samples, or for rows of the points of meshes."""
    frames = frames_of(batch, fitted._space)
    check_frames(frames, fitted._history)
    dtype, device = compute_dtype([batch.pred, batch.upper, batch.scale]), batch.device
    base, parameters, mask = fitted._cache.get(dtype, device, lambda: fitted._placed(device, dtype))
    if (kept := parameters.get("features")) is not None:
        _check_kept(batch, kept, mask)
        batch = replace(batch, features=kept.expand(*batch.shape, -1))
    if fitted.method in ("lead", "profile"):
        return replace(batch, scale=base.expand(batch.shape))
    if fitted.method == "linear":
        found = linear_batch(parameters, batch, fitted._score is not None)
    elif fitted.method == "corrected":
        reader = Frames(fitted._layout, batch, frames, mask, parameters, fitted._score is not None)
        found = corrected_batch(reader, fitted._smoothing)
    else:
        found = replace(batch, scale=fitted._scale(batch, base, parameters, mask))
    if batch.scale is not None:
        for rows in fitted._layout.space.batches(batch.shape[0], device):
            found.scale[rows].masked_fill_(~batch.scale[rows].isfinite(), torch.nan)
    return found


def _check_kept(batch: Batch, kept: Tensor, mask: Tensor | None) -> None:
    """Other features here than where they are left out would give the radius another scale."""
    if batch.features is None:
        return
    for given in batch.features[: 1 if batch.features.stride(0) == 0 else None]:
        same = given.double().isclose(kept.double(), _SAME_FEATURES, 0.0, equal_nan=True).all(-1)
        if not bool(same.all() if mask is None else (same | ~mask).all()):
            raise ValueError(
                "features differs from those that the fit keeps, which all of its samples shared. "
                "Leave it out, or fit on features that have an axis for the samples."
            )


def check_unseen(fitted: FittedScale, batch: Batch) -> None:
    """Samples that are to set a radius must be new to the scale."""
    if shared := count_shared(fitted._space, fitted._fingerprints, batch.truth):
        raise ValueError(
            f"the scale was fitted on {shared} of these {batch.shape[0]} samples, so the band "
            "would be too narrow. Calibrate on other samples, or let calibrate split them with "
            f"fit_scale={fitted.method!r}."
        )


def check_fit_score(fitted: FittedScale, scorer: Scorer | None) -> None:
    if (name := scorer and scorer.name) != fitted._score:
        raise ValueError(
            f"score is {name!r}, but the scale was fitted for score {fitted._score!r}, and is in "
            "its units. Pass the same score to fit_scale."
        )


def outcome_of(fitted: FittedScale) -> str:
    """What a repr adds about a fit that needs dates, or that fell short of its method."""
    if follows_season(fitted._parameters):
        return ", which follows the season"
    nothing = ", which found nothing" if found_nothing(fitted.method, fitted._parameters) else ""
    return f"{nothing}, as a fallback from the corrected fit" if fitted._fell_back else nothing


def fit_fingerprint(fitted: FittedScale | None) -> str | None:
    if fitted is None:
        return None
    parameters = (tensor for _, tensor in sorted(fitted._parameters.items()))
    kept = [] if fitted._kept is None else [fitted._kept]
    return f"{fitted!r} of {fingerprint(*parameters, *kept, fitted._mask)}"


def check_method(method: object, has_std: bool) -> None:
    if not isinstance(method, str) or method not in get_args(ScaleMethod):
        shown = repr(method) if isinstance(method, str | bool) else f"a {type(method).__name__}"
        raise ValueError(
            f"the scale's method is {shown}. It must be one of {get_args(ScaleMethod)}; "
            "an array goes in scale=."
        )
    if method == "std" and not has_std:
        raise ValueError("method 'std' needs a standard deviation, as scale=.")
    if method in ("lead", "profile") and has_std:
        raise ValueError(
            f"method {method!r} would ignore scale, or the spread of Members. Leave it "
            "out, or choose 'std', 'linear' or 'learned'."
        )
