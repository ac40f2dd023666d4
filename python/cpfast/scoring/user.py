"""A user's own score."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from cpfast.kernels import ScoreKind
from cpfast.samples.batch import Batch
from cpfast.scoring.scorer import Scorer

_PROBES = 1024
_SLACK = 1e-3  # The share by which a score and its bounds may differ, through their rounding.


class Score(ABC):
    """How badly a prediction missed its truth, in each cell. Pass an instance as `score`.

    Any score keeps the guarantee, provided that it was fixed before the calibration samples were
    seen, and that a sample's scores do not depend on the other samples of its batch.

    Both methods see tensors [batch, *field] of float32 or float64, on the inputs' device. They
    need not look out for missing truths, failed forecasts, masks or scales.

    A scale divides the score, so `bounds` gets radius · scale. Named arrays come in the order of
    `Band.dims`.

    Examples:
        >>> class Relative(cpfast.Score):
        ...     def __call__(self, pred, truth):
        ...         return (truth - pred).abs() / (1 + pred.abs())
        ...
        ...     def bounds(self, pred, radius):
        ...         reach = radius * (1 + pred.abs())
        ...         return pred - reach, pred + reach
        >>> truth = torch.arange(1.0, 20)
        >>> cpfast.calibrate(torch.ones(19), truth, 0.1, score=Relative()).radius
        tensor(8.5000)
    """

    @abstractmethod
    def __call__(self, pred: Tensor, truth: Tensor) -> Tensor:
        """Return each cell's score, in the same shape. Larger is worse, and NaN counts as +inf."""

    def bounds(self, pred: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Return (lower, upper), between which lie the truths that score at most `radius`.

        `radius` has the shape of `pred`. Leave this method out if those truths form no interval:
        the band then has `contains` and `evaluate`, but no `interval`. Calibration refuses
        bounds that leave out one of its truths at that truth's own score.
        """
        raise NotImplementedError(f"{type(self).__name__} has no bounds.")


class UserScorer(Scorer):
    """The score gets copies, so that one that works in place changes no input."""

    why_infinite = "So is a score of NaN. See what the score gives for these samples."

    def __init__(self, score: Score) -> None:
        self.option, self.name = score, f"class {type(score).__name__}"
        self.has_bounds = getattr(score.bounds, "__func__", None) is not Score.bounds

    def probe(self, field: tuple[int, ...], like: Tensor) -> Tensor:
        """Its scores on fixed positive pairs from 1e-9 to 1e6. They are part of the file format."""
        cells = math.prod(field)
        places = torch.arange(-(-_PROBES // cells) * cells, device="cpu")
        pred = (1 + places % 7 / 8) * 2.0 ** (places * 37 % 51 - 30)
        pair = pred, pred * (2 * (places % 11) + 1) / 8
        pred, truth = (side.view(-1, *field).to(like) for side in pair)
        scores = self._score(pred, None, truth, ScoreKind.ABSOLUTE).reshape(-1)
        return scores.to("cpu", torch.float64)[places[:_PROBES] * len(places) // _PROBES]

    @torch.no_grad()
    def _score(self, pred: Tensor, upper: Tensor | None, truth: Tensor, kind: ScoreKind) -> Tensor:
        return self._checked("__call__", self.option(_copy(pred), _copy(truth)), pred)

    @torch.no_grad()
    def _bounds(
        self, pred: Tensor, upper: Tensor, below: Tensor, above: Tensor
    ) -> tuple[Tensor, Tensor]:
        low, high = self._own_bounds(pred, below)
        return self._outward(pred, low, below, -1), self._outward(pred, high, below, 1)

    @torch.no_grad()
    def _check_bounds(self, batch: Batch, rows: slice, scores: Tensor) -> None:
        if not self.has_bounds:
            return
        pred, truth = batch.pred[rows].to(scores.dtype), batch.truth[rows].to(scores.dtype)
        radius = scores.nan_to_num(0.0, 0.0, 0.0)
        low, high = self._own_bounds(pred, radius)
        slack = (truth - pred).abs_().mul_(_SLACK)
        slack.add_(truth.abs(), alpha=16 * torch.finfo(truth.dtype).eps)
        beyond = torch.maximum(low - truth, truth - high).sub_(slack)
        if beyond.amax() <= 0:
            return
        counted = scores.isfinite() & truth.isfinite()
        counted = counted if batch.mask is None else counted & batch.mask[rows]
        if not (left_out := counted & ~(beyond <= 0)).any():
            return
        # A score may round far more than its arguments, which the slower bounds allow for.
        wider = radius + _SLACK * (radius.abs() + radius[counted].abs().mean())
        lower, upper = self._bounds(pred, pred, wider, wider)
        if (left_out := left_out & ~((lower <= truth) & (truth <= upper))).any():
            place = beyond.where(left_out, -torch.inf).reshape(-1).argmax()
            shown = (float(x.reshape(-1)[place]) for x in (pred, truth, radius, low, high))
            raise ValueError(
                "{}.bounds disagrees with its scores, so the band would cover too little. For a "
                "pred of {:.6g}, a truth of {:.6g} scores {:.6g}, but the bounds for that radius "
                "are {:.6g} and {:.6g}. They must hold every truth that scores at most the "
                "radius.".format(type(self.option).__name__, *shown)
            )

    def _own_bounds(self, pred: Tensor, radius: Tensor) -> list[Tensor]:
        pair = self.option.bounds(_copy(pred), _copy(radius.expand_as(pred)))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{type(self.option).__name__}.bounds returned a {type(pair).__name__}. It must "
                "return (lower, upper); a score with no interval leaves the method out."
            )
        return [self._checked("bounds", side, pred) for side in pair]

    def _outward(self, pred: Tensor, bound: Tensor, radius: Tensor, side: int) -> Tensor:
        """Move a bound past the truths that only the score's rounding brings within the radius.

        That rounding is unknown, so the score is tried just outside the bound: a search of fixed
        length finds the first of 1, 4, ..., 4096 ulp at which it exceeds the radius. One more try
        serves scores that add an offset to a tiny value. A bound with truths within the radius
        even beyond that was cut short on purpose, at 0 say, and stays.
        """

        def inside(step: Tensor | float) -> Tensor:
            return self._score(pred, None, bound + step, ScoreKind.ABSOLUTE) <= radius

        eps = torch.finfo(pred.dtype).eps
        step = first = bound.abs().maximum(pred.abs()).nan_to_num_(0.0, 0.0).mul_(side * eps / 4)
        for factor in (256, 16, 4):
            step = (longer := step * factor).where(inside(longer), step)
        unchanged = (step == first) & (bound == 0)  # A bound of 0 does not change sign for nothing.
        fixed = (~inside(side * 16 * eps)).to(pred.dtype) * (side * 16 * eps)
        step = (4 * step).where(step != first * 4**7, fixed)
        return bound + step.masked_fill_(unchanged, 0.0)

    def _checked(self, method: str, result: object, pred: Tensor) -> Tensor:
        where = f"{type(self.option).__name__}.{method}"
        if not isinstance(result, Tensor) or result.is_complex():
            kind = f"tensor of {result.dtype}" if torch.is_tensor(result) else type(result).__name__
            raise TypeError(f"{where} returned a {kind}. It must return real tensors.")
        if result.shape != pred.shape or result.device != pred.device:
            raise ValueError(
                f"{where} returned shape {tuple(result.shape)} on {result.device} for pred of "
                f"shape {tuple(pred.shape)} on {pred.device}. It must give one value for each "
                "cell; use .expand_as(pred) where cells share one."
            )
        return result.detach().to(pred.dtype)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
