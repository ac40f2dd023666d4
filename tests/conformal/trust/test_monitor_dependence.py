import copy

import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

from cpfast import Monitor


def daily(days, correlation, seed=0, cells=8):
    noise = np.random.default_rng(seed).normal(size=(days + 100, cells))
    values = lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=0)[100:]
    return xr.DataArray(values, {"time": xr.date_range("2000", periods=days)}, ("time", "x"))


def windows(clusters, seed=0, size=6):
    """Near copies, one to `size` of each, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(clusters).repeat(rng.integers(1, size + 1, clusters))
    return rng.normal(size=(clusters, 8))[labels] + rng.normal(0, 0.05, (len(labels), 8)), labels


@pytest.mark.filterwarnings("ignore:.*depend on each other")
@pytest.mark.parametrize("dated", [True, False])
def test_a_dependent_stream_is_quiet_until_it_shifts(dated):
    false, noticed, flagged = 0, 0, []
    for seed in range(12):
        x = daily(500, 0.8, seed) if dated else daily(500, 0.8, seed).values
        monitor = Monitor(x[:200], seed=seed)
        noticed += copy.copy(monitor).update(x[200:300] + 4)
        false += monitor.update(x[200:])
        flagged.append(np.mean(np.asarray(monitor.p_value(x[200:])) <= 0.1))
        assert "a chance of about 0.01" in repr(monitor)
    assert (false, noticed) == (0, 12)
    assert np.mean(flagged) == pytest.approx(0.1, abs=0.04)


def test_independent_samples_keep_the_exact_monitor_in_any_order():
    x = daily(150, 0)
    plain = Monitor(x.values[:100])
    plain.update(x.values[100:])
    by_mean = x.values[:100][x.values[:100].mean(1).argsort()]
    by_cell = x.values[:100][x.values[:100, 0].argsort()]
    for reference, new in [
        (x[:100], x[100:]),
        (by_mean, x.values[100:]),
        (by_cell, x.values[100:]),
    ]:
        monitor = Monitor(reference)
        monitor.update(new)
        assert monitor._stream.alarm.log_wealth == pytest.approx(plain._stream.alarm.log_wealth)
        assert "a chance of at most 0.01" in repr(monitor)


def test_the_dates_say_how_much_an_input_counts():
    x = daily(900, 0.8)
    monitor = Monitor(x[np.random.default_rng(0).permutation(400)])
    span, first = monitor._stream.span, 1 / monitor._stream.span
    assert span == Monitor(x[:400])._stream.span
    streams = {first + 9 / span: x[400:410], first + 9: x[400::50], first: x[[400]]}
    for worth, new in streams.items():
        own = copy.copy(monitor)
        for day in new:
            own.update(day)
            own.update(day)
        assert (own.time, own._stream.alarm.clock) == (2 * len(new), pytest.approx(worth))


def test_a_short_dependent_reference_says_what_it_is_worth():
    with pytest.warns(UserWarning, match=r"worth about \d+ independent ones"):
        Monitor(daily(80, 0.9))


def test_each_cluster_weighs_the_same_in_a_p_value():
    x, labels = windows(40)
    monitor, new = Monitor(x, clusters=labels), windows(30, 1)[0]

    def scores(values):
        return np.max([*monitor.explain(values).parts.values()], 0)

    ranked = np.isin(scores(x), monitor._scores)
    assert len({*labels[ranked]}) == 20
    assert not {*labels[ranked]} & {*labels[~ranked]}
    above = [(scores(x[labels == k])[:, None] >= scores(new)).mean(0) for k in {*labels[ranked]}]
    np.testing.assert_allclose(monitor.p_value(new), (1 + sum(above)) / 21)
    assert monitor.least_p_value == 1 / 21
    order = np.random.default_rng(0).permutation(len(x))
    np.testing.assert_allclose(
        Monitor(x[order], clusters=-labels[order]).p_value(new), monitor.p_value(new)
    )
    by_trajectory = xr.DataArray(x, {"trajectory": ("sample", labels)}, ("sample", "x"))
    assert "in 20 clusters" in repr(Monitor(by_trajectory))


def test_a_stream_of_clusters_is_quiet_until_it_shifts():
    false, noticed = 0, 0
    for seed in range(12):
        x, labels = windows(140, seed, size=12)
        old = labels < 60
        monitor = Monitor(x[old], clusters=labels[old])
        false += copy.copy(monitor).update(x[~old])
        noticed += copy.copy(monitor).update(x[~old] + 4, clusters=labels[~old])
        false += monitor.update(x[~old], clusters=labels[~old])
    assert (false, noticed) == (0, 12)


def test_a_cluster_counts_once_however_it_is_cut_and_saved(tmp_path):
    x, labels = windows(60)
    names, old = np.char.add("run ", labels.astype(str)), (labels < 40).sum()
    whole = Monitor(x[:old], clusters=names[:old])
    whole.save(path := tmp_path / "monitor.h5")
    whole.update(x[old:], clusters=names[old:])
    for start in range(old, len(x), 7):
        cut = Monitor.load(path)
        cut.update(x[start : start + 7], clusters=names[start : start + 7])
        cut.save(path, overwrite=True)
    assert (repr(cut), cut._stream.alarm.log_wealth) == (
        repr(whole),
        whole._stream.alarm.log_wealth,
    )
    cut.update(9 * x[old:-6], clusters=names[old:-6])
    assert (cut._stream.alarm.clock, cut.time) == (19, 2 * (len(x) - old) - 6)


def test_a_saved_dependent_monitor_goes_on_alike(tmp_path):
    x = daily(460, 0.8)
    first = Monitor(x[:400])
    first.update(x[400:410])
    first.save(tmp_path / "monitor.h5")
    second = Monitor.load(tmp_path / "monitor.h5")
    assert all(monitor.update(x[412:] + 4) for monitor in (first, second))
    assert repr(first) == repr(second)
    assert first._stream.alarm.log_wealth == second._stream.alarm.log_wealth


def test_one_cluster_is_refused():
    with pytest.raises(ValueError, match="needs more clusters"):
        Monitor(np.eye(30), clusters=[0] * 30)


@pytest.mark.parametrize("year", [2004, 2010, 2018])
def test_german_anomalies_are_quiet_through_the_next_year(public_data, year):
    record = xr.load_dataset(public_data / "climpred" / "Observations_Germany.nc").to_array().T
    days = record.groupby("time.dayofyear")
    anomalies = days - days.mean()
    monitor, new = Monitor(anomalies.loc[str(year - 5) : str(year - 1)]), anomalies.loc[str(year)]
    assert copy.copy(monitor).update(new + 3 * new.std("time"))
    assert not monitor.update(new)


def test_one_label_on_all_inputs_does_not_silence_the_alarm():
    reference, shifted = xr.DataArray(
        np.random.default_rng(0).normal(size=(2, 100, 16)), dims=("kind", "sample", "x")
    )
    monitor = Monitor(reference)
    assert monitor.update((10 * shifted).assign_coords(trajectory=("sample", [7] * 100)))
