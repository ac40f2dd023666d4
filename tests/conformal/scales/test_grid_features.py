"""Features as inputs of the fits on a grid."""

import numpy as np
import pytest
import torch
import xarray as xr

import cpfast
from cpfast.fits.corrected.frames import Frames, constants_for
from cpfast.samples.gather import gather

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("short_training")]
FIELD = (2, 1, 8, 6)


def world(n, seed=0, shared=False):
    """The feature alone sets the error's size and its mean. It has huge units."""
    rng = np.random.default_rng(seed)
    pred, noise = rng.normal(size=(2, n, *FIELD))
    height = np.random.default_rng(99 if shared else seed + 50).uniform(-1, 1, (n, 1, 1, 8, 6))
    height = height[0, 0, 0] if shared else height
    truth = pred + height + 0.2 * np.exp(height) * noise
    return pred, truth, 1e20 * (height[..., None] + 30)


@pytest.mark.parametrize(
    ("method", "most"), [("linear", 0.5), ("learned", 0.85), ("corrected", 0.75)]
)
def test_each_samples_features_narrow_its_band(method, most, tmp_path):
    pred, truth, features = world(180)
    features[::7, 0, 0, 0, 0] = np.nan
    options = {"alpha": 0.01, "guarantee": "average"}
    band = cpfast.calibrate(pred, truth, fit_scale=method, features=features, **options)
    plain = cpfast.calibrate(pred, truth, **options)
    pred, truth, features = world(40, 1)
    found = band.evaluate(pred, truth, features=features)
    assert found.mean_width < most * plain.evaluate(pred, truth).mean_width
    assert found.coverage == pytest.approx(0.99, abs=0.01)
    band.save(tmp_path / "band.h5")
    loaded, expected = (
        cpfast.Band.load(tmp_path / "band.h5"),
        band.interval(pred, features=features),
    )
    np.testing.assert_array_equal(loaded.interval(pred, features=features), expected)
    bounds = loaded.as_module()(torch.tensor(pred), features=torch.tensor(features))
    np.testing.assert_allclose(torch.stack(bounds), expected, atol=1e-4)
    with pytest.raises(ValueError, match="needs features="):
        loaded.interval(pred)


def test_a_linear_fit_finds_the_features_effect_on_the_centre_and_the_scale():
    pred, truth, features = world(200)
    fitted, height = (
        cpfast.fit_scale(pred, truth, "linear", features=features),
        features / 1e20 - 30,
    )
    height = np.broadcast_to(height[..., 0], pred.shape)
    np.testing.assert_allclose(fitted.corrected(pred, features=features) - pred, height, atol=0.1)
    np.testing.assert_allclose(fitted(pred, features=features), 0.2 * np.exp(height), rtol=0.2)


@pytest.mark.parametrize("method", ["learned", "corrected"])
def test_shared_features_stay_with_the_fit(method, tmp_path):
    pred, truth, land = world(90, shared=True)
    given = land.copy()
    band = cpfast.calibrate(pred, truth, 0.1, fit_scale=method, features=given)
    given[:] = 0
    band.save(tmp_path / "band.h5")
    loaded, expected = cpfast.Band.load(tmp_path / "band.h5"), band.interval(pred, features=land)
    np.testing.assert_array_equal(loaded.interval(pred), expected)
    module = loaded.as_module()
    np.testing.assert_allclose(torch.stack(module(torch.tensor(pred))), expected, atol=1e-4)
    with pytest.raises(ValueError, match="differs from those that the fit keeps"):
        loaded.interval(pred, features=land[::-1])
    with pytest.raises(ValueError, match="keeps the features"):
        module(torch.tensor(pred), features=torch.tensor(land))


def test_labelled_shared_features_are_matched_and_kept():
    pred, truth, land = world(30, shared=True)
    expected = cpfast.fit_scale(pred, truth, features=land)(pred)
    coords = {"y": range(8), "x": range(6)}
    pred, truth = (xr.DataArray(x, coords, ("n", "lead", "c", "y", "x")) for x in (pred, truth))
    land = xr.DataArray(land[..., 0], coords, ("y", "x"))[::-1].T
    np.testing.assert_allclose(cpfast.fit_scale(pred, truth, features=land)(pred), expected, 1e-3)


def test_features_outside_a_mask_are_never_read():
    def scale(garbage):
        pred, truth, features = world(30)
        features[..., 0, :] = garbage
        fitted = cpfast.fit_scale(pred, truth, features=features, mask=np.arange(6) > 0)
        return fitted(pred, features=features)

    np.testing.assert_array_equal(scale(np.nan), scale(1e36))


def test_a_symmetry_moves_the_features_but_keeps_their_sign():
    pred, truth, features = world(40)
    fitted = cpfast.fit_scale(pred, truth, "corrected", features=features)
    parameters, rows = fitted._parameters | constants_for(fitted._layout), torch.arange(2)

    def encoded(features, move):
        batch = gather(pred, features=features).whole()
        frames = Frames(fitted._layout, batch, None, None, parameters, logarithmic=False)
        return frames._features(rows, rows[:, None], move)

    expected = encoded(features[..., ::-1, :], lambda x: x)
    torch.testing.assert_close(encoded(features, lambda x: -x.flip(-1)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "linear"}, "a constant for each cell"),
        ({"method": "profile"}, "would ignore features"),
        ({"weights": np.ones(6)}, "weights are for meshes"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    pred, truth, land = world(9, shared=True)
    with pytest.raises(ValueError, match=message):
        cpfast.fit_scale(pred, truth, features=land, **options)
