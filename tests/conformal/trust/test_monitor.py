import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

import cpfast
from cpfast import Monitor


def waves(n, seed=0, shape=(3, 2, 12, 16), space=2):
    """Smooth fields that persist from frame to frame, with a wave along the last axis as mean."""
    rng, axes = np.random.default_rng(seed), range(-space, 0)
    x = rng.normal(size=(n, *shape))
    if len(shape) > space:
        x = 0.3 * x + rng.normal(size=(n, 1, *shape[1:]))
    for axis in axes:
        x = (np.roll(x, 1, axis) + 2 * x + np.roll(x, -1, axis)) / 6**0.5
    return x + 2 * np.sin(2 * np.pi * np.arange(shape[-1]) / shape[-1])


@pytest.fixture(scope="module")
def fitted():
    return Monitor(waves(80), periodic=True)


@pytest.fixture
def monitor(fitted):
    return copy.copy(fitted)


def test_the_ranked_part_of_the_reference_gets_each_rank_once(monitor):
    """The other part is fitted, so that it looks more ordinary than a new sample would."""
    places = np.rint(41 * monitor.p_value(waves(80))).astype(int)
    assert set(places) >= set(range(2, 42))
    assert places.min() == 2
    assert monitor.least_p_value == 1 / 41


@pytest.mark.parametrize("kind", ["many cells", "dry days", "heavy tails and gaps"])
def test_p_values_are_valid_on_average_over_references(kind):
    rng, found = np.random.default_rng(0), []
    for _ in range(50):
        x = rng.normal(size=(24 + 60, 48))
        if kind == "dry days":
            x *= rng.random((len(x), 1)) < 0.4
        if kind == "heavy tails and gaps":
            x = np.where(rng.random(x.shape) < 0.1, np.nan, x / rng.normal(size=(len(x), 1)))
        by_size = np.argsort(np.nanstd(x[:24], axis=1))
        found.append(Monitor(x[by_size]).p_value(x[24:]))
    for level in (0.05, 0.2):
        # A reference's flagged share has a Beta law, and 60 inputs then draw on that.
        std = stats.betabinom(60, 20 * level, 20 * (1 - level)).std() / 60
        assert abs((np.array(found) <= level).mean() - level) < 3 * std / 50**0.5


def test_the_order_of_the_reference_and_the_batch_do_not_matter(monitor):
    new, order = waves(30, 1), np.random.default_rng(0).permutation(80)
    found = Monitor(waves(80)[order], periodic=True).p_value(new)
    assert found.tolist() == [monitor.p_value(each) for each in new]
    same, own = np.zeros((80, 4)), np.random.default_rng(1).normal(size=110)
    first, second = (Monitor(same, features=own[rows]) for rows in (order, np.arange(80)))
    found = first.p_value(same[:30], features=own[80:])
    assert found.tolist() == second.p_value(same[:30], features=own[80:]).tolist()
    assert len(set(found)) > 10


def test_a_gap_in_one_input_leaves_the_scores_of_the_others_in_its_batch(monitor):
    x = waves(8, 1)
    wanted = monitor.explain(x[1:]).parts
    x[0, 0, 0, 0, 0] = np.nan
    np.testing.assert_equal({k: each[1:] for k, each in monitor.explain(x).parts.items()}, wanted)


def one_cell(x, value):
    x[:, 1, 0, 5, 5] = value
    return x


@pytest.mark.parametrize(
    ("cause", "shift"),
    [
        ("cells", lambda x: np.roll(x, 8, -1)),
        ("spectrum", lambda x: x + 0.3 * np.random.default_rng(0).normal(size=(12, 16))),
        ("moments", lambda x: x + np.array([0, 1, 0]).reshape(3, 1, 1, 1)),
        ("change", lambda x: np.concatenate([x[:, :1]] * 3, 1)),
        ("peak", lambda x: one_cell(x, x[:, 1, 0, 5, 5] + 12)),
        ("missing", lambda x: one_cell(x, np.nan)),
        ("cells", lambda x: one_cell(x, np.inf)),
        ("cells", lambda x: one_cell(x, 1e300)),
        ("missing", lambda x: x * np.nan),
    ],
)
def test_each_part_flags_its_own_kind_of_shift(monitor, cause, shift):
    found = monitor.explain(shift(waves(20, 1)))
    assert (found.p_value <= 0.05).all()
    assert (found.parts[cause] > 5).all()
    assert found.cause == [
        max(found.parts, key=lambda name: found.parts[name][i]) for i in range(20)
    ]


@pytest.mark.parametrize(
    ("shape", "space", "options"),
    [
        ((64,), 1, {}),
        ((2, 64), 1, {}),
        ((2, 9, 8, 7), 3, {}),
        ((2, 12, 16), 2, {"space": (1, 2)}),
        ((2, 200), 1, {"mesh": True}),
    ],
)
def test_every_layout_notices_a_stronger_input(shape, space, options):
    x = waves(100, 0, shape, space)
    if "space" in options:
        x = np.moveaxis(x, 1, -1)
    monitor = Monitor(x[:80], **options)
    assert (monitor.p_value(x[80:]) <= 0.05).mean() <= 0.15
    assert (monitor.p_value(2 * x[80:]) <= 0.05).all()
    assert ("spectrum" in monitor.explain(x[0]).parts) != ("mesh" in options)


@pytest.mark.parametrize("field", [(), (3,)])
def test_a_field_needs_no_space(field):
    x = np.random.default_rng(0).normal(size=(60, *field))
    assert Monitor(x).p_value(np.stack([0 * x[0], 0 * x[0] + 9])).round(1).tolist()[1] == 0


@pytest.mark.parametrize(("factor", "offset"), [(1e-30, 0), (1e30, 0), (1, 300)])
def test_units_do_not_matter(factor, offset):
    x = factor * waves(120) + offset
    monitor = Monitor(x[:80])
    assert (monitor.p_value(x[80:].astype(np.float32)) <= 0.05).mean() <= 0.15
    assert (monitor.p_value(1.5 * (x[80:] - offset) + offset) <= 0.05).all()


def test_masked_cells_are_ignored_however_they_are_marked():
    x, sea = waves(100), np.random.default_rng(0).random((12, 16)) < 0.7
    masked = Monitor(np.where(sea, x[:80], 9e36), mask=sea)
    found = masked.p_value(x[80:])
    assert found.tolist() == masked.p_value(np.where(sea, x[80:], np.inf)).tolist()
    holed = np.ma.masked_array(x, np.broadcast_to(~sea, x.shape))
    assert found.tolist() == Monitor(holed[:80]).p_value(holed[80:]).tolist()
    assert (found <= 0.05).mean() <= 0.15
    assert (masked.p_value(1.5 * x[80:]) <= 0.05).all()


def test_features_flag_what_the_field_does_not_show():
    x, own = waves(100), np.random.default_rng(1).normal(size=(100, 1)) + np.zeros(2)
    monitor = Monitor(x[:80], features=own[:80])
    assert (monitor.p_value(x[80:], features=own[80:]) <= 0.05).mean() <= 0.15
    found = monitor.explain(x[80], features=[1.5, -1.5])
    assert (found.p_value, found.cause) == (1 / 41, ["features"])
    for features, words in [(None, "x has 0"), (own[80:, 0], "x has 1"), (own, "each of the 20")]:
        with pytest.raises(ValueError, match=words):
            monitor.update(x[80:], features=features)
    assert monitor.time == 0


def test_the_alarm_goes_off_after_a_shift_and_stays_on(monitor):
    before = monitor.p_value(waves(5, 3))
    assert monitor.update(waves(60, 1)) is False
    assert (monitor.time, monitor.alarm_time) == (60, None)
    singly, shifted = copy.copy(monitor), 1.5 * waves(12, 2)
    states = [singly.update(each) for each in shifted]
    assert monitor.update(shifted) is True
    assert monitor.alarm_time == singly.alarm_time == 61 + states.index(True)
    assert monitor.update(waves(60, 4))
    assert f"alarm at input {singly.alarm_time} of 132" in repr(monitor)
    assert monitor.p_value(waves(5, 3)).tolist() == before.tolist()
    assert pickle.loads(pickle.dumps(monitor)).alarm_time == monitor.alarm_time


def test_threads_lose_no_input(monitor):
    x, serial = waves(8, 1), copy.copy(monitor)
    for _ in range(24):
        serial.update(x)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda _: (monitor.update(x), monitor.p_value(x)), range(24))]
    assert monitor._stream.alarm.scores == serial._stream.alarm.scores
    assert (monitor.time, monitor._stream.alarm.log_wealth) == (
        192,
        serial._stream.alarm.log_wealth,
    )
    assert all(p.tolist() == serial.p_value(x).tolist() for _, p in found)


@pytest.mark.parametrize("options", [{}, {"mesh": True}, {"space": ()}, {"periodic": (3,)}])
def test_a_saved_monitor_goes_on_alike(options, tmp_path):
    x, own = waves(70), np.arange(140.0).reshape(70, 2) % 7
    x[50:] *= 2
    first = Monitor(x[:30], mask=np.arange(16) > 0, features=own[:30], seed=5, **options)
    first.update(x[30:52], features=own[30:52])
    first.save(tmp_path / "monitor.h5")
    second = Monitor.load(tmp_path / "monitor.h5")
    np.testing.assert_equal(*(vars(each.explain(x, features=own)) for each in (first, second)))
    assert all(each.update(x[52:], features=own[52:]) for each in (first, second))
    assert (repr(first), first._stream.alarm.log_wealth) == (
        repr(second),
        second._stream.alarm.log_wealth,
    )
    with pytest.raises(FileExistsError):
        first.save(tmp_path / "monitor.h5")


def test_version_1_opens_and_scores_as_it_did():
    monitor = Monitor.load(Path(__file__).parents[2] / "fixtures" / "monitor-v1.h5")
    x = np.sin(np.arange(30 * 8.0) ** 2).reshape(30, 2, 4)
    assert set(np.rint(20 * monitor.p_value(x[:24]))) >= set(range(2, 21))
    scores = np.max([*monitor.explain(x).parts.values()], 0)
    assert all(np.isclose(scores, each, atol=1e-5).any() for each in monitor._stream.alarm.scores)
    assert (monitor.time, monitor.update(9 * x)) == (6, True)


def named(x):
    coords = {"init": np.arange(len(x)), "lat": np.arange(12.0), "lon": np.arange(16) * 22.5}
    return xr.DataArray(x, coords, ("init", "time", "level", "lat", "lon"))


def test_named_arrays_are_realigned_or_refused(monitor, tmp_path):
    Monitor(named(waves(80)), space=("lat", "lon"), periodic=True).save(tmp_path / "named.h5")
    by_name = Monitor.load(tmp_path / "named.h5")
    new, wanted = named(waves(9, 1)), monitor.p_value(waves(9, 1))
    turned = new.assign_coords(lon=(new.lon + 180) % 360 - 180).sortby("lon").transpose()
    found = by_name.p_value(turned)
    xr.testing.assert_equal(found, xr.DataArray(wanted, {"init": new.init}))
    assert by_name.p_value(turned.isel(init=3)).item() == wanted[3]
    with pytest.raises(ValueError, match="labels of 'lat' differ"):
        by_name.p_value(new.assign_coords(lat=new.lat + 0.5))
    with pytest.raises(TypeError, match="plain arrays"):
        monitor.p_value(new)


def test_named_masks_and_features_follow_their_labels():
    x = named(waves(80))
    sea, own, back = x.lat > 3, x.init**2, slice(None, None, -1)
    wanted = Monitor(x.values, mask=sea.values[:, None], features=own.values)
    found = Monitor(x, mask=sea[back], features=own[back]).p_value(x, features=own[back])
    assert found.values.tolist() == wanted.p_value(x.values, features=own.values).tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"reference": np.ones((9, 4))}, "at least 10"),
        ({"reference": np.full((30, 4), np.nan)}, "no value that is finite"),
        ({"mask": np.zeros(4, bool)}, "no value that is finite"),
        ({"mask": np.ones((30, 4), bool)}, "one mask for all samples"),
        ({"features": np.full(30, np.nan)}, "features has NaN"),
        ({"false_alarm": 0}, "false_alarm"),
        ({"seed": 2**70}, "seed"),
        ({"space": 4}, "space"),
    ],
)
def test_bad_arguments_are_refused(change, words):
    with pytest.raises(ValueError, match=words):
        Monitor(**{"reference": np.ones((30, 4))} | change)


def test_a_small_reference_warns_and_another_field_is_refused():
    with pytest.warns(UserWarning, match="no p-value is below 1/16"):
        monitor = Monitor(np.ones((20, 4)))
    assert monitor.p_value(torch.tensor([[1] * 4, [2] * 4])).tolist() == [1, 1 / 16]
    with pytest.raises(ValueError, match=r"reference came with the field \(4,\)"):
        monitor.p_value(np.ones((3, 5)))


def test_a_gpu_gives_the_same_with_one_wait(stand_in):
    x, sea = torch.tensor(waves(60)).float(), torch.arange(16) > 1
    wanted = Monitor(x[:50], mask=sea).p_value(x[50:])
    monitor, new = Monitor(x[:50].cuda(), mask=sea), x[50:].cuda()
    assert monitor.p_value(new).is_cuda
    stand_in.clear()
    found = monitor.p_value(new)
    assert len(stand_in.syncs) == 1
    assert max(map(len, stand_in.uploads)) == 1
    assert found.tolist() == wanted.tolist() == monitor.p_value(x[50:]).tolist()


def test_turned_rescaled_and_viscous_flows_are_flagged(tmp_path):
    def flows(samples, viscosity, seed):
        options = {"resolution": 16, "frames": 10, "viscosity": viscosity, "seed": seed}
        with cpfast.generate_navier_stokes(tmp_path / f"{seed}.h5", samples, **options) as data:
            return torch.as_tensor(data[:])

    reference, new = flows(128, 1e-3, 0).split([110, 18])
    monitor = Monitor(reference)
    for shifted in (new.rot90(1, (-2, -1)), 1.3 * new, flows(18, 3e-3, 1)):
        assert (monitor.p_value(shifted) <= 0.05).all()
    assert (monitor.p_value(new) <= 0.05).sum() <= 3
