"""`Band.regrid`, against NumPy's interpolation."""

import numpy as np
import pytest

import cpfast

RNG = np.random.default_rng(0)
TRUTH = RNG.normal(size=(30, 2, 4, 6))
PRED = np.zeros_like(TRUTH)


def interpolated(values, shape):
    for axis, size in enumerate(shape):
        old, new = ((np.arange(n) + 0.5) / n for n in (values.shape[axis], size))
        values = np.apply_along_axis(
            lambda x, old=old, new=new: np.interp(new, old, x), axis, values
        )
    return values


@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 3, 7), (3, 1, 2), (2, 4, 6)])
@pytest.mark.parametrize("options", [{}, {"guarantee": "joint", "over": 3, "tails": "split"}])
def test_radii_are_interpolated_and_the_band_says_that_it_has_no_guarantee(
    shape, options, tmp_path
):
    band = cpfast.calibrate(PRED, TRUTH, 0.2, **options)
    band.regrid(shape).save(tmp_path / "band.h5")
    other = cpfast.Band.load(tmp_path / "band.h5")
    expected = [interpolated(bound, shape) for bound in band.interval(PRED[0])]
    np.testing.assert_allclose(other.interval(np.zeros(shape)), expected)
    assert "no guarantee" not in repr(band)
    for each in (other, other[:1]):
        assert repr(each).startswith(
            "Band(no guarantee, since its radii were calibrated on another"
        )


def test_masked_cells_and_infinite_radii_do_not_leak_finite_values():
    truth = np.tile([1, 2, np.nan, 4, np.inf, 6, 7], (30, 1))
    with pytest.warns(UserWarning, match="infinite"):
        band = cpfast.calibrate(np.zeros((30, 7)), truth, mask=np.arange(7) < 6)
    expected = [1, 1.25, 1.75, 2, np.nan, np.nan, 4, *[np.inf] * 4, 6, np.nan, np.nan]
    np.testing.assert_allclose(band.regrid(14).interval(np.zeros(14))[1], expected)
    np.testing.assert_equal(band.regrid(14).samples == 0, np.isnan(expected))


@pytest.mark.parametrize("weights", [None, np.full(6, 0.1)])
def test_a_ball_holds_the_same_errors_on_a_finer_grid(weights):
    band = cpfast.calibrate(PRED, TRUTH, 0.3, guarantee="l2", weights=weights)
    finer = (1.01 * TRUTH).repeat(2, 2).repeat(3, 3)
    held = band.regrid((2, 8, 18)).contains(0 * finer, finer)
    np.testing.assert_equal(held, band.contains(PRED, 1.01 * TRUTH))
    assert 0 < held.sum() < 30


@pytest.mark.filterwarnings("ignore:.*found nothing")
def test_strata_and_a_profile_are_carried_over():
    truth, strata = TRUTH * np.arange(1, 7), np.arange(30) % 2
    band = cpfast.calibrate(PRED, truth, 0.3, guarantee="joint", strata=strata, fit_scale="profile")
    for label in (0, 1):
        found = band.regrid((2, 8, 9)).interval(np.zeros((2, 8, 9)), strata=label)[1]
        expected = interpolated(band.interval(PRED[0], strata=label)[1], (2, 8, 9))
        np.testing.assert_allclose(found, expected, 1e-6)
    with pytest.raises(ValueError, match="'learned' fit_scale"):
        cpfast.calibrate(PRED, truth, 0.3, fit_scale="learned").regrid((2, 8, 9))


def test_a_named_band_is_interpolated_by_its_coordinates():
    xarray = pytest.importorskip("xarray")
    coords = {"lat": [60, 30, 20, 0], "lon": [180, 240, 300, 0, 60, 120]}
    truth = xarray.DataArray(TRUTH, coords, ("init", "lead", "lat", "lon"))
    truth = truth.assign_coords(climatology=truth.lat * 2.0)
    band, lats = cpfast.calibrate(0 * truth, truth, 0.2), [0, 5, 25, 50]
    other = band.regrid({"lat": lats, "lon": [30, 130]})
    by_lat = np.apply_along_axis(
        lambda x: np.interp(lats, [0, 20, 30, 60], x[::-1]), 1, band.radius.values
    )
    expected = np.stack([by_lat[..., 3:5].mean(-1), by_lat[..., 5]], -1)
    np.testing.assert_allclose(other.radius, expected)
    np.testing.assert_allclose(other.climatology, 2 * other.radius.lat)
    assert [*band.regrid({"lon": 12}).radius.indexes] == ["lat"]
    assert "no guarantee" in other.to_dataset(np.zeros((2, 4, 2))).guarantee
    with pytest.raises(ValueError, match="more than a cell beyond"):
        band.regrid({"lon": [-170, 0]})


@pytest.mark.parametrize("shape", [(8, 12), (30, 1, 8, 12), (1, 0, 12), (1, 8.5, 12), (3, 8, 12)])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises((ValueError, TypeError), match=r"Band\.regrid"):
        cpfast.calibrate(PRED[:, :1], TRUTH[:, :1]).regrid(shape)
