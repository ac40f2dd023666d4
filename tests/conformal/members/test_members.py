"""Raw ensembles as predictions."""

import math

import h5py
import numpy as np
import pytest
import torch

import cpfast
from cpfast import Members
from cpfast.samples import moments
from stored_files import edited


def ensemble(n=40, members=5, field=(3, 4), seed=0):
    """The truth is like one more member, and some samples are far harder than others."""
    rng = np.random.default_rng(seed)
    spread = np.exp(rng.normal(size=(n, 1, *[1] * len(field))))
    draws = rng.normal(size=(n, 1, *field)) + spread * rng.normal(size=(n, members + 1, *field))
    return draws[:, 1:], draws[:, 0]


def by_definition(members, truth, alpha):
    members = members.astype(float)
    mean = members.mean(1)
    std = members.std(1, ddof=1) * (np.ptp(members, axis=1) > 0)
    scale = np.where(std == 0, std.sum(0) / (len(truth) + 1), std)
    radius = np.sort(abs(truth - mean) / scale, 0)[math.ceil((len(truth) + 1) * (1 - alpha)) - 1]
    return mean - radius * scale, mean + radius * scale


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_the_band_is_the_mean_and_a_multiple_of_the_std(backend, axis, monkeypatch):
    monkeypatch.setattr(moments, "_CPU_VALUES", 200 if axis else 45)
    members, truth = ensemble(12)
    members[::2, :, 0] = members[::2, :1, 0]
    given = Members(backend.put(np.moveaxis(members, 1, axis).copy()), axis)
    band = cpfast.calibrate(given, backend.put(truth), 0.25)
    bounds = band.interval(given)
    assert bounds[0].device.type == backend.device
    np.testing.assert_allclose(
        torch.stack(bounds).cpu(), by_definition(members, truth, 0.25), 0, 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"guarantee": "joint"}, {"guarantee": "l2"}, {"guarantee": "fraction", "fraction": 0.75}],
    ids=str,
)
def test_leaving_one_out_covers_exactly_though_members_coincide(options):
    members, truth = ensemble(20)
    members[:, :, 0] = members[:, :1, 0]  # As at a first lead.
    members[::2, :, 1], members[3] = 0, 7  # As where it may rain, and for a whole sample.
    held = 0
    for i in range(20):
        others = Members(np.delete(members, i, 0)), np.delete(truth, i, 0)
        band = cpfast.calibrate(*others, 0.2, **options)
        assert np.isfinite(band.radius).all()
        held += band.contains(Members(members[[i]]), truth[[i]])
    assert (held == 16).all()


def test_it_is_narrow_where_members_agree_and_covers_hard_samples_too():
    members, truth = ensemble(3000, 20)
    band = cpfast.calibrate(Members(members[:1000]), truth[:1000], 0.1)
    plain = cpfast.calibrate(members[:1000].mean(1), truth[:1000], 0.1)
    members, truth = members[1000:], truth[1000:]
    order = members.std(1).mean((1, 2)).argsort()
    easy, hard = (band.evaluate(Members(members[i]), truth[i]) for i in np.split(order, 2))
    assert [easy.coverage, hard.coverage] == pytest.approx([0.9, 0.9], abs=0.015)
    assert easy.mean_width < hard.mean_width / 3
    assert plain.evaluate(members[order[1000:]].mean(1), truth[order[1000:]]).coverage < 0.85


def test_float32_far_from_zero_keeps_its_spread_and_rounding_is_none():
    step = np.nextafter(np.float32(1e4), np.float32(2e4))
    members = np.float32([[[9998, 1e4], [1e4, step], [10002, 1e4]]])
    band = cpfast.calibrate(Members(members), np.float32([[10006, 10006]]), 0.5)
    assert band.radius.tolist() == [3, 6]


@pytest.mark.parametrize("odd", [np.inf, np.ma.masked], ids=str)
def test_an_infinite_member_or_a_masked_ensemble_fails_its_forecast(odd):
    members, truth = ensemble()
    band = cpfast.calibrate(Members(members), truth, 0.2)
    members = np.ma.array(members) if odd is np.ma.masked else members
    members[7, slice(None) if odd is np.ma.masked else 2, 1, 1] = odd
    assert band.evaluate(Members(members), truth).failed == 1
    assert np.argwhere(np.isnan(band.interval(Members(members))[0])).tolist() == [[7, 1, 1]]


def test_one_forecast_a_list_of_members_and_the_other_uses_of_a_band():
    members, truth = ensemble()
    given, expected = Members(members), np.array(by_definition(members, truth, 0.2))
    band = cpfast.calibrate(Members([*torch.from_numpy(members).unbind(1)], 0), truth, 0.2)
    assert "around the mean of 5 members" in repr(band)
    np.testing.assert_allclose(band.interval(Members(members[3], 0)), expected[:, 3])
    np.testing.assert_allclose(
        cpfast.OnlineBand(band).issue(Members(members[3], 0)), expected[:, 3]
    )
    np.testing.assert_allclose(band.std(pred=given), np.ptp(expected, axis=0) / 2 / 1.2815515655)
    assert cpfast.coverage_by_difficulty(band, given, truth, bins=1).coverage[0] >= 33 / 40 - 0.01


@pytest.mark.filterwarnings("ignore:.*found nothing")
def test_a_fitted_scale_takes_the_spread():
    members, truth = ensemble(60, field=(8,))
    mean, std = members.mean(1), members.std(1, ddof=1)
    fitted = cpfast.fit_scale(Members(members[:20]), truth[:20], "std")
    band = cpfast.calibrate(Members(members[20:]), truth[20:], 0.2, fit_scale=fitted)
    plain = cpfast.calibrate(mean[20:], truth[20:], 0.2, scale=std[20:], fit_scale=fitted)
    np.testing.assert_allclose(band.interval(Members(members)), plain.interval(mean, scale=std))


@pytest.mark.parametrize("lazy", [False, True])
def test_named_members_are_matched_by_name(lazy):
    xarray = pytest.importorskip("xarray")
    members, truth = ensemble()
    coords = {"lead": [1, 2, 3], "lon": [0, 90, 180, 270]}
    pred = xarray.DataArray(members, coords, ("init", "member", *coords), attrs={"units": "K"})
    pred = pred.transpose("member", "lon", "init", "lead")
    pred = pred.chunk(init=16) if lazy else pred
    truths = xarray.DataArray(truth, coords, ("init", *coords))[..., ::-1]
    band = cpfast.calibrate(Members(pred, "member"), truths, 0.2)
    found = band.to_dataset(Members(pred.roll(lon=1, roll_coords=True), "member"))
    assert (found.lower.dims, found.lower.units) == (("lon", "init", "lead"), "K")
    lower = found.lower.sortby("lon").transpose("init", *coords)
    np.testing.assert_allclose(lower, by_definition(members, truth, 0.2)[0])
    np.testing.assert_array_equal(band.interval(Members(pred[:, :, 0], "member"))[0].T, lower[0])
    tiled = cpfast.calibrate(Members(pred, "member"), truths, 0.2, max_memory="3kB")
    xarray.testing.assert_identical(tiled.radius, band.radius)
    with pytest.raises(ValueError, match=r"axis 1 of array is 'lon'.*axis='member'"):
        Members(pred)


@pytest.mark.parametrize("max_memory", [None, "2kB"])
def test_stored_members_are_read_once_for_the_same_band(max_memory, tmp_path):
    members, truth = (each.astype("f4") for each in ensemble())
    band, read = cpfast.calibrate(Members(members), truth, 0.2), []

    class Counted:
        def __init__(self, dataset):
            self.shape, self.dtype, self.dataset = dataset.shape, dataset.dtype, dataset

        def __getitem__(self, key):
            read.append((values := self.dataset[key]).size)
            return values

    with h5py.File(tmp_path / "members.h5", "w") as file:
        stored = Members(Counted(file.create_dataset("u", data=members)))
        found = cpfast.calibrate(stored, truth, 0.2, max_memory=max_memory)
        assert sum(read) == members.size
        assert repr(found) == repr(band)
        np.testing.assert_array_equal(found.interval(stored), band.interval(Members(members)))
        evaluation = found.evaluate(stored, truth, max_memory="9kB")
    assert evaluation.coverage == band.evaluate(Members(members), truth).coverage


def test_a_band_and_a_calibrator_remember_their_members(tmp_path):
    members, truth = ensemble()
    mean, std = members.mean(1), members.std(1)
    cpfast.Calibrator(0.2, max_samples=99).update(Members(members), truth).save(tmp_path / "c.h5")
    calibrator = cpfast.Calibrator.load(tmp_path / "c.h5")
    with pytest.raises(ValueError, match=r"ensemble of 5.*ensemble of 4"):
        calibrator.update(Members(members[:, :4]), truth)
    with pytest.raises(ValueError, match="members is 5 in the other, but None"):
        cpfast.Calibrator(0.2, max_samples=99).update(mean, truth, scale=std).merge(calibrator)
    calibrator.band().save(path := tmp_path / "band.h5")
    band = cpfast.Band.load(path)
    with pytest.raises(ValueError, match=r"ensemble of 5.*ensemble of 4"):
        band.interval(Members(members[:, :4]))
    for use in (band.interval, lambda pred, **scale: band.std(pred=pred, **scale)):
        with pytest.raises(TypeError, match=r"calibrated with Members.*pred is a single array"):
            use(mean, scale=std)
    with pytest.raises(TypeError, match=r"calibrated with a single array.*pred is Members"):
        cpfast.calibrate(mean, truth, 0.2, scale=std).interval(Members(members))
    with edited(path) as file:
        file.attrs["members"] = 1
    with pytest.raises(ValueError, match="members is"):
        cpfast.Band.load(path)


@pytest.mark.parametrize(
    ("array", "axis", "message"),
    [
        (np.ones((9, 1, 3)), 1, "at least two members"),
        (np.ones((0, 4, 3)), 1, "at least one value"),
        (np.ones(9), 1, r"axis is 1, but array has shape \(9,\)"),
        (np.ones((9, 4)), "member", "the array has no names"),
        (np.ones((9, 4)), 1.0, "must be an integer"),
        ([np.ones((4, 3)), np.ones((5, 3))], 1, "For meshes, give each"),
        (None, 1, "Pass a tensor"),
    ],
)
def test_what_is_no_ensemble_is_refused(array, axis, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Members(array, axis)


@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_a_second_scale_is_refused(max_memory):
    members, truth = ensemble()
    with pytest.raises(ValueError, match="Members are scaled by their own spread"):
        cpfast.calibrate(Members(members), truth, scale=2.0, max_memory=max_memory)
