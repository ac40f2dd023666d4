"""Members that coincide: in every way to calibrate, and in any units."""

import h5py
import numpy as np
import pytest

import calibration_ways
import cpfast
from cpfast import Members


def rain(n=120):
    """On dry days all members are 0, and there may still be drizzle."""
    rng = np.random.default_rng(0)
    wet = rng.exponential(3, (n, 1, 2, 8)) * (rng.random((n, 1, 2, 8)) < 0.6)
    draws = wet * rng.exponential(size=(n, 7, 2, 8))
    return draws[:, 1:], draws[:, 0] + rng.exponential(0.1, (n, 2, 8))


def every_way(members, truth, path, **options):
    yield from calibration_ways.every_way(Members(members), truth, 0.1, path, **options)
    with h5py.File(path / "members.h5", "w") as file:
        stored = Members(file.create_dataset("u", data=members))
        yield cpfast.calibrate(stored, truth, 0.1, **options)


@pytest.mark.parametrize("unit", [1, 1 / 25.4, 1e-3])
def test_the_floor_is_the_mean_spread_in_any_units(unit, tmp_path):
    members, truth = rain()
    mean, std = members.mean(1), members.std(1, ddof=1)
    scale = np.where(std == 0, std.sum(0) / 121, std)
    scores, given = abs(truth - mean) / scale, Members(unit * members)
    width = unit * np.sort(scores, 0)[108] * scale
    np.testing.assert_allclose(cpfast.scores(given, unit * truth), scores, 1e-5)
    for band in every_way(unit * members, unit * truth, tmp_path):
        np.testing.assert_allclose(band.interval(given)[1], unit * mean + width, 1e-5)
        np.testing.assert_allclose(band.std(pred=given), width / 1.6448536270, 1e-5)
        found = band.evaluate(given, unit * truth, max_memory="20kB")
        assert found.mean_width == pytest.approx(2 * width.mean(), 1e-5)
    part = band[1].interval(Members(unit * members[:, :, 1]))[1]
    np.testing.assert_array_equal(part, band.interval(given)[1][:, 1])


@pytest.mark.parametrize(
    "options",
    [{"guarantee": "joint"}, {"guarantee": "average"}, {"strata": np.arange(120) % 2}],
    ids=["joint", "average", "strata"],
)
def test_every_way_finds_the_same_floor(options, tmp_path):
    members, truth = rain()
    members[:, :, 0, 0] = 0
    members[:40] += np.random.default_rng(1).random(members[:40].shape) * (np.arange(8) > 0)
    truth[:40, :, 0] = 0
    own = {"strata": options["strata"]} if "strata" in options else {}
    first, *others = (
        x.interval(Members(members), **own)[1]
        for x in every_way(members, truth, tmp_path, **options)
    )
    for upper in others:
        np.testing.assert_array_equal(upper, first)
    metres = cpfast.calibrate(Members(members / 1000), truth / 1000, 0.1, **options)
    np.testing.assert_allclose(
        1000 * metres.interval(Members(members / 1000), **own)[1], first, 1e-5
    )


@pytest.mark.parametrize("guarantee", ["cell", "joint"])
def test_leaving_each_forecast_out_covers_at_least_the_level(guarantee):
    members, truth = rain(30)
    held = [
        cpfast.calibrate(
            Members(np.delete(members, row, 0)), np.delete(truth, row, 0), 0.1, guarantee=guarantee
        ).contains(Members(members[row : row + 1]), truth[row : row + 1])
        for row in range(30)
    ]
    assert 27 <= np.sum(held, 0).min() <= 28


def test_fields_together_keep_their_samples_in_step_though_some_wait():
    members, truth = rain()
    pred = {"wet": Members(members + np.arange(6)[:, None, None]), "dry": Members(members)}
    pred["dry"].array[::3] += np.arange(6)[:, None, None]
    truths, options = {"wet": 10 * truth, "dry": truth}, {"guarantee": "joint", "together": True}
    streamed = cpfast.Calibrator(0.3, max_samples=120, **options).update(pred, truths).band()
    np.testing.assert_equal(streamed.radius, cpfast.calibrate(pred, truths, 0.3, **options).radius)


class Root(cpfast.Score):
    def __call__(self, pred, truth):
        return (truth.clamp(min=0).sqrt() - pred.clamp(min=0).sqrt()).abs()

    def bounds(self, pred, radius):
        root = pred.clamp(min=0).sqrt()
        return (root - radius).clamp(min=0).square(), (root + radius).square()


@pytest.mark.parametrize(
    ("score", "there", "back"), [("log", np.log, np.exp), (Root(), np.sqrt, np.square)]
)
def test_the_spread_is_in_the_terms_of_the_score(score, there, back, tmp_path):
    rng = np.random.default_rng(0)
    draws = np.exp(rng.normal(size=(60, 1, 5)) * 2 + 0.4 * rng.normal(size=(60, 9, 5)))
    members, truth = draws[:, 1:], draws[:, 0]
    centre = there(members.mean(1))
    spread = np.sqrt(np.square(there(members) - centre[:, None]).sum(1) / 7)
    upper = back(centre + np.sort(abs(there(truth) - centre) / spread, 0)[54] * spread)
    for band in every_way(members, truth, tmp_path, score=score):
        np.testing.assert_allclose(band.interval(Members(members))[1], upper)
        assert band.evaluate(Members(members), truth, max_memory="40kB").coverage == 55 / 60


def test_a_fit_gives_the_same_band_in_any_units(tmp_path):
    members, truth = rain()
    mean, std = members.mean(1), members.std(1, ddof=1)
    fitted = cpfast.fit_scale(mean[:60], truth[:60], "std", scale=std[:60])
    plain = cpfast.calibrate(mean[60:], truth[60:], 0.1, scale=std[60:], fit_scale=fitted)
    expected = plain.interval(mean, scale=std)[1]
    for unit in (1e-4, 1e4):
        fitted = cpfast.fit_scale(Members(unit * members[:60]), unit * truth[:60], "std")
        for band in every_way(unit * members[60:], unit * truth[60:], tmp_path, fit_scale=fitted):
            upper = band.interval(Members(unit * members))[1]
            np.testing.assert_allclose(upper / unit, expected, rtol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"guarantee": "joint", "mask": np.arange(4) > 0}], ids=str)
def test_cells_that_always_coincide_or_are_masked_keep_a_narrow_band(options, tmp_path):
    draws = 1e-4 * np.random.default_rng(0).normal(size=(40, 6, 4))
    draws[:, 1:, 0] = 0
    for band in every_way(draws[:, 1:], draws[:, 0], tmp_path, **options):
        assert band.evaluate(Members(draws[:, 1:]), draws[:, 0]).mean_width < 1e-2


def test_an_ensemble_that_was_not_wrapped_is_pointed_to_members():
    xarray = pytest.importorskip("xarray")
    members, truth = rain()
    with pytest.raises(ValueError, match=r"Members\(pred, axis=1\)"):
        cpfast.calibrate(members, truth)
    pred = xarray.DataArray(members, dims=("init", "member", "lead", "x"))
    with pytest.raises(ValueError, match=r"Members\(pred, 'member'\)"):
        cpfast.calibrate(pred, pred.isel(member=0))
