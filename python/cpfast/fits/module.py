"""A fitted scale on a whole batch at once, with gradients, and in a form that exports."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cpfast.fits.corrected.applying import precision_on, smoothed_widths
from cpfast.fits.corrected.frames import Frames
from cpfast.fits.corrected.history import frames_of
from cpfast.fits.corrected.spectral import as_real_filters
from cpfast.fits.corrected.unet import UNet
from cpfast.fits.encoding import stacked_features
from cpfast.fits.features import centre_of, forecast_of
from cpfast.fits.fitted import FittedScale, check_features, check_frames, factors_of
from cpfast.fits.linear import follows_season, shift_and_scale
from cpfast.fits.meshes import Summary, as_points, columns_of
from cpfast.fits.space import Block
from cpfast.samples.batch import Batch


class FitModule(nn.Module):
    """It gives what `apply_fit` does, to rounding. Its buffers are like the tensor `like`."""

    base: Tensor
    mask: Tensor | None

    def __init__(self, fitted: FittedScale, like: Tensor) -> None:
        super().__init__()
        base, parameters, mask = fitted._placed(like.device, like.dtype)
        self._method, self._layout = fitted.method, replace(fitted._layout, space=fitted._space)
        self._logarithmic, self._smoothing = fitted._score is not None, fitted._smoothing
        if "weights" in parameters:  # ONNX Runtime cannot load an export that splits them itself.
            parameters |= UNet(self._layout).layers(parameters.pop("weights"))
        self._names = {name: name.replace(".", "_") for name in parameters}
        for name, values in (parameters | {"base": base}).items():
            if values.is_complex():
                values = as_real_filters(self._layout, values)
            elif values.dtype == torch.float64:
                values = values.to(like.dtype)
            self.register_buffer(self._names.get(name, name), values.clone())
        self.register_buffer("mask", None if mask is None else mask.clone())

    def forward(self, batch: Batch) -> Batch:
        """Features broadcast to [n, *field, k]. For meshes they may also be [n, points, k]."""
        fitted = {name: getattr(self, buffer) for name, buffer in self._names.items()}
        meshes = self._layout.space.meshes
        if "features" in fitted and batch.features is not None:
            raise ValueError(
                "this module keeps the features that all samples share. Leave them out."
            )
        if (features := fitted.get("features", batch.features)) is not None:
            check_features(features.shape[-1], self._layout.features)
            while meshes and features.ndim <= len(batch.shape) and len(batch.shape) > 2:
                features = features.unsqueeze(-2 if features.ndim > 2 else 0)
            batch = replace(batch, features=features.expand(*batch.shape, -1))
        if not meshes:
            return self._on_grid(batch, fitted)
        points = as_points(replace(batch, features=columns_of(batch, Summary.of(batch))))
        points = self._on_grid(points, fitted)
        found = {k: x.expand(points.shape).reshape(batch.shape) for k, x in points.by_cell.items()}
        return replace(batch, **found)

    def _on_grid(self, batch: Batch, fitted: dict[str, Tensor]) -> Batch:
        shift, scale = None, self.base
        if self._method == "corrected":
            shift, scale = self._corrected(batch, fitted)
        elif self._method == "linear":
            if follows_season(fitted) and batch.season is None:
                raise ValueError(
                    "the 'linear' fit follows the season, so it needs season=, with each sample's "
                    "time of year from 0 to 1."
                )
            centre = centre_of(batch).log() if self._logarithmic else centre_of(batch)
            columns = stacked_features(batch, slice(None), None)
            shift, scale = shift_and_scale(fitted, centre, batch.scale, batch.season, columns)
            shift = shift.nan_to_num(0.0, 0.0, 0.0)
        elif self._method in ("std", "learned"):
            whole = Block(self._layout.space, 0, self._layout.leads)
            forecast = forecast_of(batch, slice(None), self.mask)
            given = forecast, stacked_features(batch, slice(None), self.mask), self._layout.features
            scale = scale * factors_of(self._method, self._smoothing, whole, *given, fitted)
        if batch.scale is not None:
            scale = scale.where(batch.scale.isfinite(), torch.nan)
        if shift is None:
            return replace(batch, scale=scale)
        pred, upper = (
            None if x is None else x * shift.exp() if self._logarithmic else x + shift
            for x in (batch.pred, batch.upper)
        )
        return replace(batch, pred=pred, upper=upper, scale=scale)

    def _corrected(self, batch: Batch, fitted: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        layout, network = self._layout, UNet(self._layout)
        history = frames_of(batch, layout.space)
        check_frames(history, layout.history)
        places = torch.arange(batch.shape[0] * layout.leads, device=batch.device)
        rows, leads = places // layout.leads, places % layout.leads
        inputs = Frames(layout, batch, history, self.mask, fitted, self._logarithmic).inputs(
            rows, leads
        )
        precision = precision_on(batch.device)
        layers = {name: fitted[name].to(precision) for name in network.shapes}
        shifts, widths = network(layers, inputs.to(precision), leads)
        widths = smoothed_widths(layout, widths, inputs)[self._smoothing]
        shift, scale = (layout.as_field(x).to(batch.pred.dtype) for x in (shifts, widths))
        shift = shift if self.mask is None else shift.where(self.mask, 0.0)
        return shift * fitted["level"], scale * self.base
