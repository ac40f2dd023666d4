"""Which sides of a band get a radius, and from which scores."""

from typing import Literal, get_args

from cpfast.kernels import ScoreKind

Tails = Literal["symmetric", "split", "lower", "upper"]


_TAILS = get_args(Tails)


def check_tails(tails: object) -> None:
    if tails not in _TAILS:
        raise ValueError(f"tails is {tails!r}. It must be one of {_TAILS}.")


def scores_for(tails: Tails, quantiles: bool) -> tuple[ScoreKind, ...]:
    """The scores that each get a radius and an equal part of α, the lower bound's first."""
    return {
        "symmetric": (ScoreKind.INTERVAL if quantiles else ScoreKind.ABSOLUTE,),
        "split": (ScoreKind.BELOW, ScoreKind.ABOVE),
        "lower": (ScoreKind.BELOW,),
        "upper": (ScoreKind.ABOVE,),
    }[tails]
