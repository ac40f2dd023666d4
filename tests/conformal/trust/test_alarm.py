import math
from array import array
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from cpfast.monitoring.alarm import EXPONENTS, Alarm


def alarm_on(reference, seed=0, false_alarm=Fraction(1, 100)):
    return Alarm(false_alarm, seed, array("d", sorted(reference)))


def feed(alarm, scores):
    found = []
    for score in scores:
        found.append(alarm.p_value(score))
        alarm.add(score)
    return np.array(found)


def test_p_values_are_uniform_and_independent_with_ties_and_an_unlucky_reference():
    scores = np.random.default_rng(0).choice([-np.inf, 0, 1, np.inf], 3000)
    found = feed(alarm_on([-np.inf] * 3), scores)
    assert stats.kstest(found, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 0.05


def test_the_wealth_is_the_mixture_over_all_starts_and_bets():
    rng, alarm = np.random.default_rng(1), alarm_on(range(-3, 3))
    found = feed(alarm, rng.normal(size=30) + np.arange(30) / 10)
    stakes = [Fraction(20, (20 + start) * (21 + start)) for start in range(30)]
    grown = sum(
        stake * np.mean([np.prod(power * found[start:] ** (power - 1)) for power in EXPONENTS])
        for start, stake in enumerate(stakes)
    )
    assert math.isclose(math.exp(alarm.log_wealth), grown + 1 - sum(stakes))


@pytest.mark.slow
def test_false_alarms_keep_to_their_bound_where_fixed_p_values_would_not():
    """A fifth of references of four are exceeded by a third of all later samples."""
    rng, raised = np.random.default_rng(2), 0
    for seed in range(300):
        alarm = alarm_on(rng.normal(size=4), seed, Fraction(1, 5))
        feed(alarm, rng.normal(size=80))
        raised += alarm.raised_at > 0
    assert 0 < raised <= 300 / 5


def test_the_delay_grows_no_faster_than_the_logarithm_of_the_quiet_time():
    def delay(quiet, seed):
        rng = np.random.default_rng(seed)
        alarm = alarm_on(rng.normal(size=100), seed)
        for score in np.concatenate([rng.normal(size=quiet), rng.normal(2, 1, 60)]):
            alarm.add(score)
        assert alarm.raised_at > quiet
        return alarm.raised_at - quiet

    for quiet in (10, 300, 5000):
        # The best bet gains about 1.5 a sample on this shift, and must make up for its stake.
        needed = math.log(100 * len(EXPONENTS) * (20 + quiet) ** 2 / 20)
        assert np.mean([delay(quiet, seed) for seed in range(5)]) < needed
