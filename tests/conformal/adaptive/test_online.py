import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpfast
from cpfast import OnlineBand


def band_of_radius_one(field, alpha=0.25, **options):
    return cpfast.calibrate(np.zeros((19, *field)), np.ones((19, *field)), alpha, **options)


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.tuples(st.booleans(), st.sampled_from([0.01, 0.9, -1.1, 3.1, np.nan]))),
)
def test_against_a_list_of_open_forecasts(delays, times):
    online = OnlineBand(band_of_radius_one((len(delays),)), delays=delays, step=0.5)
    radii, waiting, hits = [1.0] * len(delays), {}, []
    for time, (issued, truth) in enumerate(times):
        if issued:
            assert online.issue(np.zeros(len(delays)))[1] == pytest.approx(radii)
            waiting |= {(time + d - 1, lead): radii[lead] for lead, d in enumerate(delays)}
        online.observe(np.array(truth))
        for lead in range(len(delays)):
            if (time, lead) in waiting and not np.isnan(truth):
                hits.append(abs(truth) <= waiting[time, lead])
                radii[lead] += 0.5 * ((not hits[-1]) - 0.25)
    assert online.band.radius.tolist() == radii
    assert online.coverage == pytest.approx(np.mean(hits) if hits else np.nan, nan_ok=True)
    assert online.time == len(times)


@pytest.mark.parametrize("kind", ["drift", "jumps", "zero"])
def test_the_missed_share_obeys_its_bound_on_any_sequence(kind):
    delays, count, step, largest = np.array([1, 5]), 600, 0.25, 4
    time = np.arange(count)
    sizes = {"drift": time / count, "jumps": time // 50 % 2, "zero": 0 * time}[kind]
    truths = largest * sizes[:, None] * np.random.default_rng(0).uniform(-1, 1, (count, 3))
    online = OnlineBand(band_of_radius_one((2, 3), 0.1), delays=delays, step=step)
    for truth in truths:
        online.issue(np.zeros((2, 3)))
        online.observe(truth)
    bound = (largest / step + delays) / (count - delays + 1)
    assert np.all(np.abs(online.coverage_by_cell - 0.9) <= bound[:, None])


@pytest.mark.parametrize(
    ("tails", "below", "above"),
    [("split", -1.125, 1.875), ("upper", np.inf, 1.75), ("lower", -1.25, np.inf)],
)
def test_each_tail_is_tracked_by_itself(tails, below, above):
    online = OnlineBand(band_of_radius_one((), tails=tails), step=1)
    online.issue(np.array(0.0))
    online.observe(np.array(5.0))
    assert (online.band.radius_below, online.band.radius_above) == (below, above)


def test_land_masks_and_failed_forecasts():
    online = OnlineBand(band_of_radius_one((4,), mask=np.arange(4) > 0), step=0.1)
    online.issue(np.array([0, 0, np.nan, 0]))
    online.observe(np.zeros(4), mask=np.arange(4) < 3)
    np.testing.assert_allclose(online.band.radius, [np.nan, 0.975, 1.075, 1])
    np.testing.assert_array_equal(online.coverage_by_cell, [np.nan, 1, 0, np.nan])


@pytest.mark.parametrize("delays", [None, (1, 3)])
def test_a_saved_state_goes_on_alike(delays, tmp_path):
    pred, truth, std = torch.rand(3, 60, 2, 5, generator=torch.Generator().manual_seed(0))
    band = cpfast.calibrate(pred[:45], truth[:45], 0.2, scale=std[:45], fit_scale="std")
    unbroken, resumed = (OnlineBand(band, delays=delays) for _ in range(2))
    for t in range(45, 60):
        found = [torch.stack(each.issue(pred[t], scale=std[t])) for each in (unbroken, resumed)]
        assert torch.equal(*found)
        resumed.save(tmp_path / "state.h5", overwrite=True)
        resumed = OnlineBand.load(tmp_path / "state.h5")
        for each in (unbroken, resumed):
            each.observe(truth[t] if delays is None else truth[t, 0])
    assert repr(resumed) == repr(unbroken)
    assert not torch.equal(resumed.band.radius, band.radius)


def test_a_version_1_file_opens():
    """It has radii of 1, delays 1 and 2 and a step of 1; one forecast of 0 has met a truth of 5."""
    online = OnlineBand.load(Path(__file__).parents[2] / "fixtures" / "online-v1.h5")
    assert online.band.radius.tolist() == [1.75, 1]
    online.observe(np.array(0.0))
    assert (online.band.radius.tolist(), online.time, online.coverage) == ([1.75, 0.75], 2, 0.5)


@pytest.mark.filterwarnings("ignore:calibrate")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda band: OnlineBand(0.1), "band is a float"),
        (lambda band: OnlineBand(band_of_radius_one((2,), guarantee="joint")), "cell by cell"),
        (lambda band: OnlineBand(band_of_radius_one((2,), 0.01)), "infinite"),
        (lambda band: OnlineBand(band, delays=[1]), "one for each lead"),
        (lambda band: OnlineBand(band, delays=[0, 1]), "at least 1"),
        (lambda band: OnlineBand(band, delays=[1, 10**9]), "The limit"),
        (lambda band: OnlineBand(band, delays=2), "one a lead"),
        (lambda band: OnlineBand(band, step=0), "above 0"),
        (lambda band: OnlineBand(band, step="best"), "a number, an array or 'auto'"),
        (lambda band: OnlineBand(band).issue(np.zeros((1, 2, 3))), "one forecast"),
        (lambda band: OnlineBand(band, delays=[1, 2]).observe(np.zeros((2, 3))), "one frame"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(band_of_radius_one((2, 3)))


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
    st.lists(st.tuples(st.booleans(), st.sampled_from([0.01, 0.9, -1.3, 3.1, 1e30, np.nan]))),
)
def test_the_automatic_step_against_a_list_of_open_forecasts(delays, times):
    leads = len(delays)
    online = OnlineBand(band_of_radius_one((leads,), scale=1), delays=delays, step="auto")
    radii, sizes, counts, waiting = np.ones(leads), np.ones(leads), np.zeros(leads), {}
    factor = 1.0
    for time, (issued, truth) in enumerate(times):
        if issued:
            pred, scale, shown = time % 3 / 7, 1 + time % 2, radii * factor ** np.sign(radii)
            online.issue(np.full(leads, pred), scale=scale)
            waiting |= {(time + d - 1, i): (pred, scale, shown[i]) for i, d in enumerate(delays)}
        online.observe(np.array(truth))
        excess = 0
        for lead in range(leads):
            if (time, lead) in waiting and not np.isnan(truth):
                pred, scale, radius = waiting[time, lead]
                score = abs(truth - pred) / scale
                counts[lead] += 1
                sizes[lead] = np.clip(score, sizes[lead], 2 * sizes[lead])
                radii[lead] += sizes[lead] / 4 / counts[lead] ** 0.5 * ((score > radius) - 0.25)
                excess += ((score > radius) - 0.25) / leads
        factor = np.clip(factor * np.exp(excess and excess / counts.mean() ** 0.5), 0.1, 10)
    assert online.band.radius == pytest.approx(radii * factor ** np.sign(radii))


def test_the_default_recovers_from_doubled_errors_within_thirty_steps():
    errors = np.random.default_rng(0).normal(size=(130, 200))
    online = OnlineBand(cpfast.calibrate(0 * errors[:100], errors[:100], 0.1))
    for error in 2 * errors[100:]:
        online.issue(np.zeros(200))
        online.observe(error)
    assert 0.87 < online.coverage < 0.9


def test_each_cell_keeps_its_own_bound_whatever_the_others_do():
    """The others always fail, which drives the shared factor up for good."""
    count, online = 600, OnlineBand(band_of_radius_one((20,), 0.5))
    for truth in np.random.default_rng(0).uniform(-1, 1, (count, 20)):
        online.issue(np.where(np.arange(20), np.nan, 0))
        online.observe(truth)
    assert online.coverage_by_cell[0] == pytest.approx(0.5, abs=0.1)


def test_an_older_automatic_step_stays_as_it_was(tmp_path):
    """It has no shared factor. The radii are those that version 2 reached."""
    online = OnlineBand.load(Path(__file__).parents[2] / "fixtures" / "v2" / "online-auto.h5")
    for time in range(4):
        online.issue(np.zeros((2, 1, 3)), scale=1)
        online.observe(np.array([[0.1, -1, 3]]) * time)
        online.save(tmp_path / "online.h5", overwrite=True)
        online = OnlineBand.load(tmp_path / "online.h5")
    assert online.band.radius.ravel() == pytest.approx(
        [0.1830765, 0.1895704, 0.1892177, 0.3233546, 1.2622258, 1.8437066]
    )


def test_the_automatic_step_follows_what_a_small_step_cannot_in_any_unit():
    rng, count, unit = np.random.default_rng(0), 500, np.logspace(-6, 6, 40)
    past = unit * rng.uniform(-1, 1, (99, 1, 40))
    truths = unit * rng.uniform(-1, 1, (count, 40)) * np.linspace(1, 20, count)[:, None]
    band = cpfast.calibrate(0 * past, past, 0.1)
    fixed, automatic = (
        OnlineBand(band, delays=[1], step=step) for step in (band.radius / 10, None)
    )
    for truth in truths:
        for online in (fixed, automatic):
            online.issue(np.zeros((1, 40)))
            online.observe(truth)
    assert fixed.coverage < 0.7
    assert 0.83 < automatic.coverage_by_cell.min() <= automatic.coverage_by_cell.max() < 0.92


@pytest.mark.parametrize(
    "options",
    [{"tails": "split"}, {"tails": "upper"}, {"score": "log"}, {"fit_scale": "lead"}, {"pair": 1}],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_automatic_step_takes_every_option_and_is_saved(options, device, tmp_path):
    options, count = dict(options), 200 if device == "cpu" else 64
    noise = torch.randn(count, 2, 8, generator=torch.Generator().manual_seed(0))
    truth = (noise * (1 + 2 * (torch.arange(count) >= 60)).view(-1, 1, 1) / 10).exp().to(device)
    one = torch.ones_like(truth)
    given = (
        (lambda x: cpfast.Quantiles(0.9 * x, 1.1 * x)) if options.pop("pair", 0) else torch.clone
    )
    band = cpfast.calibrate(given(one[:60]), truth[:60], 0.2, **options)
    unbroken, resumed = (OnlineBand(band, delays=[1, 2], step="auto") for _ in range(2))
    for t in range(60, count):
        for each in (unbroken, resumed):
            each.issue(given(one[t]))
        if t == 62:
            resumed.save(tmp_path / "state.h5")
            resumed = OnlineBand.load(tmp_path / "state.h5", device=device)
        for each in (unbroken, resumed):
            each.observe(truth[t, 0])
    assert torch.equal(resumed.band.radius_above, unbroken.band.radius_above)
    assert "automatic step" in repr(resumed)
    assert device == "cuda" or resumed.coverage == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (np.asarray, {"score": "log"}),
        (np.asarray, {"confidence": 0.6}),
        (np.asarray, {"fit_scale": "lead"}),
        (lambda x: cpfast.Quantiles(x, 1.01 * x), {}),
        (lambda x: cpfast.Members(np.stack([x, x**2 / 3], -1), -1), {}),
    ],
)
def test_the_automatic_step_grows_with_the_bands_own_score(given, options):
    """Its first size is the radius, so that just the misses have a score that raises it."""
    pred, truth = np.random.default_rng(0).uniform(1, 2, (2, 41, 2, 30))
    band = cpfast.calibrate(given(pred[1:]), truth[1:], 0.25, **options)
    online = OnlineBand(band, step="auto")
    lower, upper = online.issue(given(pred[0]))
    online.observe(truth[0])
    missed = (truth[0] < lower) | (truth[0] > upper)
    factor = np.exp(missed.mean() - 0.25)
    change = 4 * (online.band.radius / factor / band.radius - 1)
    assert change[~missed] == pytest.approx(-0.25)
    assert 0.75 + 1e-6 < change[missed].min() <= change.max() < 1.5 + 1e-6


@pytest.mark.parametrize("step", ["auto", 3.0])
@pytest.mark.parametrize("options", [{"period": 360}, {"limits": (0, 360)}], ids=str)
def test_what_is_counted_on_a_circle_or_within_limits_is_what_was_issued(options, step):
    rng, hits = np.random.default_rng(0), []
    pred = rng.uniform(-20, 20, (160, 30)) % 360
    truth = pred + rng.normal(size=pred.shape) * np.repeat([10, 20], 80)[:, None]
    truth = truth % 360 if "period" in options else truth.clip(0, 360)
    online = OnlineBand(cpfast.calibrate(pred[:80], truth[:80], 0.2, **options), step=step)
    for forecast, seen in zip(pred[80:], truth[80:], strict=True):
        lower, upper = online.issue(forecast)
        online.observe(seen)
        wraps = (lower > upper) & ("period" in options)
        hits.append(
            np.where(wraps, (lower <= seen) | (seen <= upper), (lower <= seen) & (seen <= upper))
        )
    assert online.coverage == pytest.approx(np.mean(hits))
    assert online.coverage == pytest.approx(0.8, abs=0.06)
    assert online.band.radius.max() < 45


def test_several_fields_are_refused():
    bands = cpfast.calibrate({"u": np.zeros((19, 2))}, {"u": np.ones((19, 2))})
    with pytest.raises(TypeError, match=r"several fields.*band\[key\]"):
        OnlineBand(bands)


def test_failed_forecasts_and_radii_of_zero_leave_the_automatic_step_sound():
    past = np.ones((19, 3)) * [0, 1, 1]
    online = OnlineBand(cpfast.calibrate(0 * past, past, 0.25), step="auto")
    online.issue(np.array([0, np.nan, 0]))
    online.observe(np.array([0.5, 0, -np.inf]))
    own = np.array([0, 1, 1]) + np.array([0.5, 1, 1]) * 0.75 / 4
    assert online.band.radius == pytest.approx(own * np.exp(0.75))


def test_threads_lose_no_frame():
    online = OnlineBand(band_of_radius_one((500,)), step=1)

    def turn(_):
        online.issue(np.zeros(500))
        online.observe(np.full(500, 1e9))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(turn, range(400))]
    judged = int(online._latest()[0].counts[1, 0])
    assert (online.time, online.band.radius[0]) == (400, 1 + 0.75 * judged)


def test_the_default_on_sea_temperature(public_data):
    script = runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "sea_temperature.py")
    band, _, pred, truth = script["experiment"](public_data / "climpred")
    coverage, width = script["figures"](*script["track"](band, pred, truth), truth)
    assert coverage >= 0.88
    assert width <= 2.7


def test_the_band_as_it_stands_promises_nothing_once_it_has_moved(tmp_path):
    first = band_of_radius_one((2,), confidence=0.5)
    online = OnlineBand(first, step=1.0)
    online.issue(np.zeros(2))
    assert repr(online.band) == repr(first)
    online.observe(np.zeros(2))
    online.band.save(tmp_path / "band.h5")
    for band in (online.band, cpfast.Band.load(tmp_path / "band.h5"), online.band[:1]):
        assert repr(band).startswith("Band(no guarantee by itself, since its radii were adapted")
        assert (band.radius[0], band.confidence) == (0.75, None)
