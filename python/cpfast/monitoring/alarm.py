"""A conformal test martingale: an alarm for a stream of scores that stop being exchangeable."""

import bisect
import math
from array import array
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

# A bet multiplies its stake by ε·p^(ε − 1), whose mean is 1 for a uniform p. A small ε suits a
# gross shift, and one near 1 a faint shift.
EXPONENTS = np.array([0.1, 0.2, 0.35, 0.5, 0.7, 0.85])
_HALF_STAKED = 20  # After this many samples, half of the wealth has been staked.


@dataclass(eq=False)
class Alarm:
    """Bets against uniform p-values, with a new stake at each sample in case a shift starts there.

    Each score is ranked among all earlier ones, with ties broken at random, which makes the
    p-values independent and uniform while scores are exchangeable. The wealth is then a martingale
    that starts at 1, so by Ville's inequality it ever reaches 1 / `false_alarm` with probability
    at most `false_alarm`. The stake at time t is about 20 / t², so a quiet time of t costs
    2 log t of evidence.

    If only scores that lie k apart are independent, each gain is raised to the power 1 / k. That
    is the geometric mean of the bets on k thinned streams, and so at most their arithmetic mean.

    Attributes:
        scores: All so far, the reference's included, in rising order.
        log_stakes: For each exponent, the logarithm of what its stakes are worth now.
        clock: The sum of the bets' weights, which is the stakes' time.
        raised_at: The time at which it went off, or 0.
    """

    false_alarm: Fraction
    seed: int
    scores: "array[float]"
    log_stakes: NDArray[np.float64] = field(
        default_factory=lambda: np.full(len(EXPONENTS), -np.inf)
    )
    time: int = 0
    raised_at: int = 0
    clock: float = 0.0

    def add(self, score: float, *, weight: float = 1, inputs: int = 1) -> None:
        """Bet on a score that stands for so many `inputs`, with a `weight` from 0 to 1."""
        if (stake := _unstaked(self.clock) - _unstaked(self.clock + weight)) > 0:
            gains = np.log(EXPONENTS) + (EXPONENTS - 1) * math.log(self.p_value(score))
            staked = np.logaddexp(self.log_stakes, math.log(stake / len(EXPONENTS)))
            self.log_stakes = staked + weight * gains
            bisect.insort(self.scores, score)
            self.clock += weight
        self.time += inputs
        if not self.raised_at and self.log_wealth >= -math.log(self.false_alarm):
            self.raised_at = self.time

    def p_value(self, score: float) -> float:
        """The randomised p-value of the next score. The draw depends only on seed and time."""
        below = bisect.bisect_left(self.scores, score)
        through = bisect.bisect_right(self.scores, score)
        draw = 1 - np.random.default_rng([self.seed, self.time]).random()
        return (len(self.scores) - through + draw * (through - below + 1)) / (len(self.scores) + 1)

    @property
    def log_wealth(self) -> float:
        return float(np.logaddexp.reduce(self.log_stakes, initial=math.log(_unstaked(self.clock))))


def _unstaked(time: float) -> float:
    return _HALF_STAKED / (_HALF_STAKED + time)
