"""Fitting a scale's parameters. A poor fit widens a band, but cannot break its guarantee."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from cpfast.fits import network
from cpfast.fits.corrected.applying import correction_shapes
from cpfast.fits.corrected.layout import Layout
from cpfast.fits.encoding import count_columns, stacked_features, units_of
from cpfast.fits.features import (
    channel_codes,
    count_inputs,
    count_magnitudes,
    forecast_of,
    inputs_of,
    magnitudes,
    relative,
)
from cpfast.fits.linear import Regression, linear_shapes
from cpfast.fits.meshes import as_points
from cpfast.fits.relations import Relations
from cpfast.fits.space import SMOOTHINGS, Block, Space
from cpfast.fits.tempering import POWERS, narrowest, tamed
from cpfast.samples.batch import Batch
from cpfast.samples.domain import Limits
from cpfast.scoring import Scorer

Measure = Callable[[Block, Tensor, Tensor], Tensor]
"""From forecasts and errors to stacked values in a block."""

_ENTRIES, _ENTRIES_FOR_UNITS = 2**18, 2**16
# The error's quantile that a scale follows. From 0.9 to 0.997 it hardly changes a band's width.
_QUANTILE = 0.98
_FLOORS = (0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0, 2.0, 4.0, 100.0)


def parameter_shapes(
    method: str,
    space: Space,
    has_std: bool,
    history: int,
    seasonal: bool = False,
    features: int = 0,
) -> dict[str, tuple[int, ...]]:
    if method == "corrected":
        return correction_shapes(Layout(space, has_std, history, features))
    if method == "linear":
        return linear_shapes(space, has_std, seasonal, features)
    slices = space.slice_shape
    shapes = {"level": slices}
    if method in ("profile", "learned"):
        shapes["pattern"] = space.field
    if method == "std":
        shapes |= {"typical": (1, *slices), "smoothing": (SMOOTHINGS,), "floor": (1,)}
    if method == "learned":
        shapes |= {"average": slices, "typical": (count_magnitudes(space, has_std), *slices)}
        shapes |= network.network_shapes(count_inputs(space, has_std, features), features > 0)
        if columns := count_columns(space, features):
            shapes["feature_units"] = (2, columns + 1)
            shapes["channel_codes"] = tuple(channel_codes(space).shape)
    return shapes


def found_nothing(method: str, fitted: dict[str, Tensor]) -> bool:
    """Whether the part of the fit that the method is named for is a constant."""
    if method == "learned":
        return not fitted["output"][:-1].any()
    if method in ("corrected", "linear"):
        return False  # The first would have fallen back, and the second always has a slope.
    if method == "std":
        return bool(fitted["floor"] == _FLOORS[-1])
    part = fitted["level" if method == "lead" else "pattern"]
    return bool(part.amin() == part.amax())


def errors_grow(batch: Batch) -> bool:
    """Whether errors are typically twice as large at the end of axis 1 as at its start."""
    quarter = max(1, batch.field[0] // 4)
    means = torch.empty((2, batch.shape[0]), dtype=torch.float64, device=batch.device)
    for rows in batch.pieces():
        errors = (forecast_of(batch, rows, None)[0] - batch.truth[rows]).abs()
        if batch.mask is not None:
            errors = errors.where(batch.mask[rows], torch.nan)
        for end, part in zip(means, (errors[:, :quarter], errors[:, -quarter:]), strict=True):
            end[rows] = part.flatten(1).nanmean(1)
    early, late = _median(means, 1).flatten().tolist()
    return bool(late > 2 * early)


def _median(values: Tensor, dim: int) -> Tensor:
    """Of all but the NaNs, keeping `dim`. In deterministic mode torch takes none on a GPU."""
    return values.cpu().nanmedian(dim, keepdim=True).values.to(values.device)


def _errors(block: Block, _: Tensor, errors: Tensor) -> Tensor:
    return block.of(errors)[None]


class Fitting:
    """Passes over the fitting samples, a batch at a time, from the least error to the largest.

    What a pass keeps goes into arrays made beforehand, since small ones made on the way would keep
    the allocator from reusing the large. The results lie on the CPU.
    """

    def __init__(
        self,
        batch: Batch,
        space: Space,
        mask: Tensor | None,
        scorer: Scorer | None,
        relations: Relations,
        features: int,
    ) -> None:
        self._batch, self._space, self._scorer, self._features = batch, space, scorer, features
        self._mask = None if mask is None else mask.to(batch.device)
        self.order = relations.order.to(batch.device)
        self._blocks = [*space.blocks(batch.device)]
        self._generator = torch.Generator().manual_seed(0)
        sizes = self._means(_errors).view(len(self.order), -1).nanmean(1)
        if bool(sizes.isnan().all()):
            raise ValueError(
                "there is no error to fit a scale to: every truth is NaN or masked, or "
                "its forecast is not finite."
            )
        # Unlike a hash, this order is the same in any units.
        self.order = self.order[sizes.nan_to_num(torch.inf).argsort(stable=True)]
        self.folds, self._redundancy = relations.folds(self.order.cpu()), relations.redundancy

    def parameters(self, method: str, limits: Limits | None, tempered: bool) -> dict[str, Tensor]:
        fitted = {"level": self._typical(_errors)[0]}
        if method == "linear":
            return self._linear(fitted["level"], limits)
        if method in ("profile", "learned"):
            fitted["pattern"] = self._pattern(fitted["level"])
        if method == "std":
            fitted |= self._smoothed_std(fitted["level"])
        if method == "learned":
            fitted |= self._learned(fitted, tempered)
        return {name: tensor.cpu() for name, tensor in fitted.items()}

    def _linear(self, level: Tensor, limits: Limits | None) -> dict[str, Tensor]:
        batch, space, order, redundancy = self._batch, self._space, self.order, self._redundancy
        units = self._feature_units()[:, : self._features] if self._features else None
        if space.meshes:  # All points share one regression.
            batch, redundancy = as_points(batch), redundancy * space.field[0]
            space, order = Space.of_meshes(batch.field), torch.arange(batch.shape[0], device="cpu")
        logarithmic = self._scorer is not None
        regression = Regression(batch, space, self._mask, order, level, limits, logarithmic, units)
        return regression.parameters(redundancy)

    def _feature_units(self) -> Tensor:
        batch = self._batch
        parts = [*self._space.batches(batch.shape[0], batch.device)]

        def table(places: slice) -> Tensor:
            columns = stacked_features(batch, self.order[places], None)
            assert columns is not None
            if self._mask is not None:
                columns = columns[:, :, self._mask.expand(batch.field)]
            columns = columns.flatten(1)
            order = torch.randperm(columns.shape[1], generator=self._generator, device="cpu")
            return columns[:, order[: max(1, _ENTRIES_FOR_UNITS // len(parts))].to(batch.device)]

        return units_of(map(table, parts))

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Forecasts, and absolute errors that are NaN where there is none to learn from."""
        batch = self._batch
        for places in self._space.batches(batch.shape[0], batch.device):
            rows = self.order[places]
            forecast = forecast_of(batch, rows, self._mask)
            if self._scorer is None:
                errors = (forecast[0] - batch.truth[rows]).abs()
            else:
                errors = self._scorer.errors(forecast[0], batch.truth[rows])
            usable = errors.isfinite() & ~forecast[-1].isnan()
            if batch.mask is not None:
                usable &= batch.mask[rows]
            yield forecast, errors.where(usable, torch.nan)

    def _means(self, measure: Measure) -> Tensor:
        """Each sample's and slice's mean of the stacked measures: [measures, n, *slices]."""
        space, count = self._space, self._batch.shape[0]
        means = None
        for rows, batch in zip(
            space.batches(count, self._batch.device), self._batches(), strict=True
        ):
            for block in self._blocks:
                found = space.mean(measure(block, *batch).double())
                if means is None:
                    means = found.new_empty((len(found), count, *space.slice_shape))
                block.of(means[:, rows]).copy_(found)
        assert means is not None
        return means

    def _typical(self, measure: Measure) -> Tensor:
        """Each slice's positive mean of the stacked measures, barely moved by a wild sample."""
        means = self._means(measure)
        median = _median(means.where(means > 0, torch.nan), 1)
        typical = means.minimum(5 * median).nanmean(1)
        known = (typical > 1e-30) & typical.isfinite()
        rows = typical.where(known, torch.nan).reshape(len(typical), -1)
        fallback = _median(rows, 1).nan_to_num(1.0)
        return rows.where(~rows.isnan(), fallback).view(typical.shape)

    def _pattern(self, level: Tensor) -> Tensor:
        """Each cell's mean error over its slice's, shrunk toward 1 by how much of it is noise."""
        if self._space.meshes:
            return torch.ones_like(level)
        sums = level.new_zeros((3, *self._space.field))
        for _, errors in self._batches():
            ratios = relative(errors, level).double()
            ratios /= (self._space.mean(ratios) / 5).clamp(min=1)
            sums[0] += (~ratios.isnan()).sum(0)
            sums[1] += ratios.nansum(0)
            sums[2] += ratios.square_().nansum(0)
        count, mean = sums[0], sums[1] / sums[0]
        noise = (sums[2] / count - mean.square()).clamp(min=0) / (count - 1)
        noise = noise.where(count > 1, torch.nan) * self._redundancy
        signal = self._space.mean((mean - 1).square() - noise).clamp(min=0)
        trust = signal / (signal + self._space.mean(noise * count) / count)
        return (1 + trust * (mean - 1)).nan_to_num(1.0).clamp(min=0.05)

    def _smoothed_std(self, level: Tensor) -> dict[str, Tensor]:
        """The smoothing and floor whose band is narrowest when it covers most entries."""
        typical = self._typical(lambda block, forecast, _: block.of(forecast[1:]))

        def smoothings(block: Block, forecast: Tensor, _: Tensor | None) -> Tensor:
            ratios = relative(block.of(forecast[1]), block.of(typical))
            return torch.stack(self._space.smoothings(ratios))

        stds, errors, _ = self._entries(smoothings, SMOOTHINGS, level)
        rank = max(1, round(_QUANTILE * len(errors)))

        def width(choice: tuple[int, float]) -> float:
            scale = stds[:, choice[0]] + choice[1]
            return float(
                scale.clamp(max=20 + choice[1]).mean() * (errors / scale).kthvalue(rank)[0]
            )

        smoothing, floor = min(((s, f) for s in range(SMOOTHINGS) for f in _FLOORS), key=width)
        chosen = (torch.arange(SMOOTHINGS, device="cpu") == smoothing).float()
        return {"typical": typical, "smoothing": chosen, "floor": chosen.new_tensor([floor])}

    def _learned(self, known: dict[str, Tensor], tempered: bool) -> dict[str, Tensor]:
        space, features = self._space, self._features
        centres = self._means(lambda block, forecast, _: block.of(forecast[:1]))
        average = _median(centres[0], 0)[0].nan_to_num()
        typical = self._typical(lambda block, forecast, _: magnitudes(block, forecast, average))
        fitted = known | {"average": average, "typical": typical}
        if self._batch.features is not None:
            more = {"feature_units": self._feature_units(), "channel_codes": channel_codes(space)}
            fitted |= {name: values.to(self._batch.device) for name, values in more.items()}
        width = count_inputs(space, self._batch.scale is not None, features)
        with torch.inference_mode(False):
            inputs, errors, samples = self._entries(
                partial(inputs_of, features=features, fitted=fitted),
                width,
                fitted["level"] * fitted["pattern"],
            )
            rows = self.order.cpu()[samples]
            errors = tamed(errors, self.folds.owners[rows]) if tempered else errors
            training, checking = (
                torch.isin(rows, part).nonzero()[:, 0]
                for part in (self.folds.training, self.folds.held_out)
            )
            with torch.enable_grad():
                shapes = network.network_shapes(width, features > 0)
                layers = network.train(
                    shapes, inputs, errors, training, checking, _QUANTILE, self._generator
                )
        if tempered:  # The output is a logarithm.
            factors = network.predict(layers, inputs[checking])
            best = narrowest(errors[checking], [factors**power for power in POWERS])
            layers["output"] = layers["output"] * POWERS[best]
        return fitted | layers

    def _entries(
        self, describe: Callable[[Block, Tensor, Tensor | None], Tensor], width: int, unit: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Random observed entries: for each, `width` values, its error in `unit`, its sample."""
        batch = self._batch
        size = self._space.batch(batch.device)
        parts = -(-batch.shape[0] // size) * len(self._blocks)
        each = max(1, _ENTRIES // parts)
        room, kept = min(each * parts, batch.shape.numel()), 0
        inputs = torch.empty((room, width), dtype=torch.float32, device="cpu")
        sizes, samples = inputs.new_empty(room), inputs.new_empty(room, dtype=torch.int64)
        for number, (forecast, errors) in enumerate(self._batches()):
            rows = self.order[number * size : (number + 1) * size]
            columns = stacked_features(batch, rows, self._mask)
            for block in self._blocks:
                ratios = relative(block.of(errors), block.of(unit))
                places = (~ratios.isnan()).reshape(-1).nonzero()[:, 0]
                order = torch.randperm(len(places), generator=self._generator, device="cpu")
                places = places[order[:each].to(places.device)]
                new = slice(kept, kept := kept + len(places))
                inputs[new] = describe(block, forecast, columns).flatten(1).T[places].cpu()
                sizes[new] = ratios.reshape(-1)[places].cpu()
                samples[new] = number * size + places.cpu() // ratios[0].numel()
        return inputs[:kept], sizes[:kept], samples[:kept]
