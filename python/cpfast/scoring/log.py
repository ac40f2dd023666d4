"""The score "log", for positive quantities whose errors grow with their size."""

import torch
from torch import Tensor

from cpfast.kernels import ScoreKind
from cpfast.scoring.scorer import Scorer


class Log(Scorer):
    """The usual scores with log(truth / pred) in place of truth − pred.

    A truth of 0 or less lies infinitely far below a positive prediction. A prediction of 0 is
    exact for a truth of 0, and a negative one has failed.
    """

    name = option = "log"
    takes = frozenset({"tails", "signed", "Quantiles"})
    cellwise = True
    why_infinite = (
        "Under score='log' so is the score of a negative value, and of a 0 against a positive "
        "value. For data with zeros, such as rain, add a small offset to pred and truth."
    )

    def _score(self, pred: Tensor, upper: Tensor | None, truth: Tensor, kind: ScoreKind) -> Tensor:
        excess = _log_ratio(truth, pred)
        if upper is not None:
            return excess.neg_().maximum(_log_ratio(truth, upper))
        if kind == ScoreKind.ABSOLUTE:
            return excess.abs_()
        return excess if kind == ScoreKind.ABOVE else excess.neg_()

    def _bounds(
        self, pred: Tensor, upper: Tensor, below: Tensor, above: Tensor
    ) -> tuple[Tensor, Tensor]:
        slack = 3 * torch.finfo(pred.dtype).eps  # For the ratio, the exponential and the product.
        return _times_exp(pred, -below, 1 - slack), _times_exp(upper, above, 1 + slack)

    def _usable(self, pred: Tensor) -> Tensor:
        return (pred >= 0) & (pred < torch.inf)


def _log_ratio(truth: Tensor, pred: Tensor) -> Tensor:
    """In float64, where no ratio of two float32 values overflows or loses a small error."""
    ratio = truth.double() / pred.abs()
    return ratio.nan_to_num_(1.0, torch.inf).clamp_(min=0).log_().to(truth.dtype)


def _times_exp(pred: Tensor, power: Tensor, outward: float) -> Tensor:
    # A finite factor keeps a prediction of 0 at 0.
    factor = (power.double().exp() * outward).clamp(max=torch.finfo(torch.float64).max)
    return (pred.abs().double() * factor).to(pred.dtype)
