"""The "linear" fit: a Gaussian regression in each cell, censored at any limits.

The centre is linear in the prediction and the std, and the variance in the std's square. Both may
follow the season and the features. This is ensemble model output statistics (Gneiting et al. 2005),
but each cell's coefficients are drawn toward its slice's by how much of their difference is noise.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cpfast.fits.encoding import LARGEST_RATIO, stacked_features, standardised
from cpfast.fits.features import centre_of, forecast_of, moved
from cpfast.fits.space import Space
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch
from cpfast.samples.domain import Limits

_LEAST_DATES, _LONGEST_BREAK = 24, 1 / 3  # Of a year. With less, a harmonic would extrapolate.
_MOST_PASSES, _LEAST_GAIN = 30, 1e-3  # Of the log-likelihood of one entry.
_PRIOR = 0.1  # The precision with which each coefficient, of order 1, is drawn toward 0.
_MOST_SHARE = 0.95  # Of the variance that follows the std. The rest is its floor.
_WIDEST = 6.0  # A std of more times the typical one moves the centre no further.
_FURTHEST = 4.0  # Nor does a feature that lies more of its spreads from its median.
_BLOWN_UP = 50  # Times the usual error, beyond ten times the range of the cell's truths.


def linear_shapes(
    space: Space, has_std: bool, seasonal: bool, features: int
) -> dict[str, tuple[int, ...]]:
    terms = (3 if seasonal else 1) + features
    shapes = {"average": space.field, "shift": (terms + has_std + 1, *space.field)}
    shapes["variance"] = (terms + has_std, *space.field)
    if features:
        shapes["feature_units"] = (2, features)
    return {"level": space.slice_shape} | shapes | ({"typical": space.field} if has_std else {})


def follows_season(fitted: dict[str, Tensor]) -> bool:
    features = fitted["feature_units"].shape[1] if "feature_units" in fitted else 0
    return "variance" in fitted and len(fitted["variance"]) > 2 + features


def shift_and_scale(
    fitted: dict[str, Tensor],
    pred: Tensor,
    std: Tensor | None,
    season: Tensor | None,
    columns: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For `pred` [n, *field] and `season` [n]. It is differentiable, and exports."""
    terms = _season_terms(season if follows_season(fitted) else None, pred)
    terms += _feature_terms(columns, fitted.get("feature_units"), pred)
    scale, spread = fitted["level"] * (_combined(fitted["variance"], terms) / 2).exp(), []
    if std is not None:
        linear, squared = _spread_terms(std, fitted["typical"])
        scale, spread = scale * (1 + fitted["variance"][-1] * squared).sqrt(), [linear]
    return _combined(fitted["shift"], [*terms, *spread, pred - fitted["average"]]), scale


def linear_batch(fitted: dict[str, Tensor], batch: Batch, logarithmic: bool) -> Batch:
    """With the predictions moved, and with the fitted scale."""
    if follows_season(fitted) and batch.season is None:
        raise ValueError(
            "the 'linear' fit follows the season, but pred has no dates. Pass it as a DataArray or "
            "a table with a date for each sample, as the samples that it was fitted on had."
        )
    dtype = compute_dtype([batch.pred, batch.upper, batch.scale])
    shift, scale = (batch.pred.new_empty(batch.shape, dtype=dtype) for _ in range(2))
    season = None if batch.season is None else batch.season.to(batch.device)
    for rows in batch.pieces():
        pred = centre_of(batch, rows)
        shift[rows], scale[rows] = shift_and_scale(
            fitted,
            pred.log() if logarithmic else pred,
            None if batch.scale is None else batch.scale[rows].to(dtype),
            None if season is None else season[rows],
            stacked_features(batch, rows, None),
        )
    return moved(batch, shift.nan_to_num_(0.0, 0.0, 0.0), scale, logarithmic)


def _season_terms(season: Tensor | None, like: Tensor) -> list[Tensor]:
    """The constant and the yearly harmonic, which broadcast to `like`."""
    terms = [like.new_ones([1] * like.ndim)]
    if season is not None:
        angles = (2 * math.pi * season).reshape(-1, *[1] * (like.ndim - 1))
        terms += [angles.cos().to(like.dtype), angles.sin().to(like.dtype)]
    return terms


def _feature_terms(columns: Tensor | None, units: Tensor | None, like: Tensor) -> list[Tensor]:
    if columns is None or units is None:
        return []
    values = standardised(columns[: units.shape[1]], units)
    return [*values.clamp(-_FURTHEST, _FURTHEST).to(like.dtype)]


def _combined(coefficients: Tensor, terms: Sequence[Tensor]) -> Tensor:
    total = coefficients[0] * terms[0]
    for i in range(1, len(terms)):
        total = total + coefficients[i] * terms[i]
    return total


def _spread_terms(std: Tensor, typical: Tensor) -> tuple[Tensor, Tensor]:
    """For the centre and for the variance. Both are 0 for a typical std."""
    ratio = (std / typical).clamp(max=LARGEST_RATIO)
    return ratio.clamp(max=_WIDEST) - 1, ratio.square() - 1


def _covers_the_year(season: Tensor | None) -> bool:
    if season is None or len(season) < _LEAST_DATES:
        return False
    days = season.sort().values
    return bool(days.diff(append=days[:1] + 1).max() < _LONGEST_BREAK)


class Regression:
    """Fisher scoring in all cells at once, a few samples at a time.

    It works in float32, on errors in units of each cell's root mean square error.
    """

    def __init__(
        self,
        batch: Batch,
        space: Space,
        mask: Tensor | None,
        order: Tensor,
        level: Tensor,
        limits: Limits | None,
        logarithmic: bool,
        units: Tensor | None,
    ) -> None:
        """`units` are those of any features."""
        self._units = None if units is None else units.to(batch.device)
        self._batch, self._space, self._order = batch, space, order.to(batch.device)
        self._mask = None if mask is None else mask.to(batch.device)
        self._level, self._logarithmic = level.to(batch.device), logarithmic
        sides = zip(limits or (None, None), (-1, 1), strict=True)
        self._limits = [(limit, side) for limit, side in sides if limit is not None]
        season = batch.season if _covers_the_year(batch.season) else None
        self._season = None if season is None else season.to(batch.device)
        self._largest = self._largest_errors()
        self._count, self._average, self._unit, self._typical = self._moments()

    def parameters(self, redundancy: float) -> dict[str, Tensor]:
        """`redundancy` samples are worth one independent sample."""
        has_std, seasonal = self._batch.scale is not None, self._season is not None
        features = 0 if self._units is None else self._units.shape[1]
        shapes = linear_shapes(self._space, has_std, seasonal, features)
        shift, variance = (self._count.new_zeros(shapes[name]) for name in ("shift", "variance"))
        # Variances are pooled in the units that the cells of a slice share.
        origin = torch.zeros_like(variance)
        origin[0] = 2 * (self._unit / self._level).log()
        for number in range(_MOST_PASSES):
            of_shift, of_variance = self._equations(shift, variance, with_variance=number > 0)
            shift, gain = self._step(of_shift, shift, torch.zeros_like(shift), redundancy)
            if number > 0:
                variance, other = self._variance_step(of_variance, variance, origin, redundancy)
                if gain + other < _LEAST_GAIN:
                    break
        shift, variance = shift.double(), (variance + origin).double()
        shift[:-1] *= self._unit
        usual = self._space.mean((variance[0] / 2).exp().where(self._count > 0, torch.nan))
        variance[0] = variance[0].maximum(2 * (0.05 * usual.nan_to_num(1.0)).log())
        shift[-1] *= self._count > 0  # Such a cell has no average to measure a prediction from.
        if self._mask is not None:
            shift, variance = shift * self._mask, variance * self._mask
        found = {"level": self._level, "average": self._average, "typical": self._typical}
        found |= {"shift": shift, "variance": variance}
        if self._units is not None:
            found["feature_units"] = self._units
        return {name: found[name].cpu() for name in shapes}

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Rows, their stacked predictions and stds, and their truths, NaN where unusable."""
        batch = self._batch
        for places in batch.pieces():
            rows = self._order[places]
            forecast = forecast_of(batch, rows, self._mask)
            truth = batch.truth[rows].to(batch.dtype)
            if self._logarithmic:
                forecast[0], truth = forecast[0].log(), truth.log()
            if batch.mask is not None:
                truth = truth.where(batch.mask[rows], torch.nan)
            yield rows, forecast, truth + 0 * forecast[-1]

    def _largest_errors(self) -> Tensor:
        """In each cell, the size beyond which an error is of a rollout that blew up."""
        low, high = (self._level.new_full(self._space.field, x) for x in (torch.inf, -torch.inf))
        for _, _, truth in self._pieces():
            low = low.minimum(truth.nan_to_num(*[torch.inf] * 3).amin(0))
            high = high.maximum(truth.nan_to_num(*[-torch.inf] * 3).amax(0))
        return (10 * (high - low).clamp(min=0) + _BLOWN_UP * self._level).to(self._batch.dtype)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each cell's count, mean prediction, and root mean squares of its errors and its stds."""
        sums = self._level.new_zeros((5, *self._space.field))
        for _, forecast, truth in self._pieces():
            errors = truth - forecast[0]
            known = errors.abs() <= self._largest
            sums[0] += known.sum(0)
            sums[1] += forecast[0].where(known, 0.0).sum(0, dtype=torch.float64)
            for i, values in enumerate((forecast[0], errors, forecast[-1]), 2):
                sums[i] += values.where(known, 0.0).double().square_().sum(0)
        count, (average, squares, unit, typical) = sums[0], sums[1:] / sums[0]
        # Chance differences between cells in these would pass for differences in the coefficients.
        average = self._pooled(average, (squares - average.square()) / (count - 1))
        unit, typical = (x.sqrt().where(x > 0, self._level) for x in (unit, typical))
        unit = self._pooled(unit.log(), 0.5 / count.clamp(min=1)).exp()
        return count.float(), average.nan_to_num(0.0), unit, typical

    def _pooled(self, values: Tensor, noise: Tensor) -> Tensor:
        """Drawn toward their slice's mean, given the variance of their noise."""
        pool = self._space.mean(values)
        signal = self._space.mean((values - pool).square() - noise).clamp(min=0)
        return values.lerp(pool, (noise / (noise + signal)).nan_to_num(0.0).clamp(0, 1))

    def _equations(self, shift: Tensor, variance: Tensor, with_variance: bool) -> list[Tensor]:
        """For both, each cell's information [k, k], with its gradient as one more column."""
        sums = [x.new_zeros((len(x), len(x) + 1, *x.shape[1:])) for x in (shift, variance)]
        average, unit, typical = (
            x.to(self._batch.dtype) for x in (self._average, self._unit, self._typical)
        )
        for rows, forecast, truth in self._pieces():
            errors = truth - forecast[0]
            known = (errors.abs() <= self._largest).float()
            errors, anomalies = (
                (x / unit).float().mul_(known).nan_to_num_(0.0, 0.0, 0.0)
                for x in (errors, forecast[0] - average)
            )
            terms = _season_terms(None if self._season is None else self._season[rows], errors)
            terms += _feature_terms(stacked_features(self._batch, rows, None), self._units, errors)
            precision = _combined(-variance, terms).exp()
            of_shift, of_variance = [*terms, anomalies], terms
            if len(forecast) > 1:
                linear, squared = (
                    x.float().mul_(known).nan_to_num_(0.0)
                    for x in _spread_terms(forecast[1], typical)
                )
                factor = 1 + variance[-1] * squared
                of_shift, of_variance = [*terms, linear, anomalies], [*terms, squared / factor]
                precision = precision / factor
            root = precision.sqrt()
            first = (errors - _combined(shift, of_shift)).mul_(root)
            second, weights = first.square(), known
            for limit, side in self._limits:
                # At a limit, the residual and its square are replaced by their expectations.
                censored = self._batch.truth[rows] * side >= limit * side
                beyond = (first * side).clamp(-12, 30)
                hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(beyond / math.sqrt(2))
                second = second.where(~censored, 1 + beyond * hazard)
                weights = weights.where(~censored, known * (hazard * (hazard - beyond)).clamp(0, 1))
                first = first.where(~censored, hazard * side)
            _add(sums[0], of_shift, weights * precision, first.mul_(root).mul_(known))
            if with_variance:
                _add(sums[1], of_variance, known / 2, second.sub_(1).mul_(known / 2))
        return sums

    def _variance_step(
        self, sums: Tensor, variance: Tensor, origin: Tensor, redundancy: float
    ) -> tuple[Tensor, float]:
        # A step in a logarithm is poor when it is large, so the level first moves exactly.
        ratio = (1 + sums[0, -1] / sums[0, 0]).nan_to_num(1.0).clamp(1e-6, 1e6)
        sums[:, -1] = (sums[:, -1] + sums[:, 0]) / ratio - sums[:, 0]
        start = variance + origin
        start[0] += ratio.log()
        prior = torch.cat([start[:1], torch.zeros_like(start[1:])])
        found = self._step(sums, start, prior, redundancy)[0] - origin
        found[0].clamp_(-25, 25)
        if self._batch.scale is not None:
            found[-1].clamp_(0, _MOST_SHARE)
        return found, self._gain(sums, found - variance)

    def _step(
        self, sums: Tensor, start: Tensor, prior: Tensor, redundancy: float
    ) -> tuple[Tensor, float]:
        """Each cell's best coefficients, drawn toward its slice's, and what they gain."""
        information, gradient = sums[:, :-1] / redundancy, sums[:, -1] / redundancy
        inverse = _inverse(information, torch.full_like(start, _PRIOR))
        found = start + (inverse * (gradient + _PRIOR * (prior - start))).sum(1)
        if self._space.axes:
            # Residuals are smaller than errors, by the coefficients that were fitted to them.
            spare = (1 - len(start) / self._count).clamp(min=0.5)
            noise = inverse.diagonal().movedim(-1, 0) / spare
            weights = (self._count > 0) / (noise + 0.05)

            def mean(values: Tensor) -> Tensor:
                return (self._space.mean(weights * values) / self._space.mean(weights)).nan_to_num()

            pool = mean(found)
            precision = 1 / mean((found - pool).square() - noise).clamp(min=1e-6)
            inverse = _inverse(information, precision.expand_as(start))
            found = start + (inverse * (gradient + precision * (pool - start))).sum(1)
        found = found.where(found.isfinite(), start)
        return found, self._gain(sums, found - start)

    def _gain(self, sums: Tensor, step: Tensor) -> float:
        """For one entry. It is capped, since a cell that is fitted exactly never settles."""
        gains = ((sums[:, :-1] * step).sum(1) * step).sum(0) / self._count
        return float(gains.clamp(max=10 * _LEAST_GAIN).nanmean())


def _add(sums: Tensor, terms: Sequence[Tensor], weights: Tensor, gradients: Tensor) -> None:
    """The first term is the constant 1."""
    for i, term in enumerate(terms):
        weighted = weights * term if i else weights
        sums[i, -1] += (gradients * term if i else gradients).sum(0)
        for j in range(i + 1):
            sums[i, j] += (weighted * terms[j] if j else weighted).sum(0)
            sums[j, i] = sums[i, j]


def _inverse(matrices: Tensor, diagonal: Tensor) -> Tensor:
    """Of positive matrices [k, k, ...] plus `diagonal` [k, ...], by Gauss-Jordan elimination.

    torch's own solvers take such small matrices one at a time.
    """
    found = matrices.clone()
    # The factor keeps terms that say the same from cancelling in float32.
    found.diagonal().mul_(1 + 1e-5).add_(diagonal.movedim(0, -1))
    for i in range(len(found)):
        column = found[:, i].clone()
        found[:, i], found[i, i] = 0, 1
        row = found[i] / column[i]
        found -= column[:, None] * row
        found[i] = row
    return found
