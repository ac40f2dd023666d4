from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast.fits import network, space
from stored_files import edited

METHODS = ("lead", "profile", "std", "learned")
GUARANTEES = [
    {"guarantee": "cell"},
    {"guarantee": "joint"},
    {"guarantee": "fraction", "fraction": 0.8},
    {"guarantee": "average"},
    {"guarantee": "l2"},
]
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(autouse=True)
def small_work(monkeypatch):
    monkeypatch.setattr(network, "_STEPS", 60)
    monkeypatch.setattr(network, "_BATCH", 512)
    monkeypatch.setattr(space, "_CPU_BATCH_CELLS", 2**11)


def world(n, field=(3, 1, 16), seed=0):
    """Predictions, truths and a noisy std. Errors are correlated along the last axis, Student t,
    and larger at later leads and where the prediction is."""
    rng = np.random.default_rng(seed)
    shape = (n, *field)
    pred, noise = rng.normal(size=(2, *shape))
    if field:
        pred, noise = (sum(np.roll(x, i, -1) for i in range(3)) / 3**0.5 for x in (pred, noise))
    noise /= np.sqrt(rng.chisquare(4, (n, *[1] * len(field))) / 4)
    std = 0.1 + pred**2
    if len(field) > 1:
        std = std * np.arange(1, field[0] + 1).reshape(-1, *[1] * (len(field) - 1))
    return pred, pred + std * noise, std * rng.lognormal(0, 0.5, shape)


def options(method, std):
    return {"scale": std} if method == "std" else {}


def fit(method, n=40, field=(3, 1, 16), **others):
    pred, truth, std = world(n, field, seed=99)
    return cpfast.fit_scale(pred, truth, method, **options(method, std), **others)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("promise", GUARANTEES, ids=lambda promise: promise["guarantee"])
def test_leaving_one_out_covers_exactly_the_rank(method, promise):
    fitted, (pred, truth, std) = fit(method), world(15)
    held = 0
    for i in range(15):
        rest, one = np.arange(15) != i, slice(i, i + 1)
        band = cpfast.calibrate(
            pred[rest], truth[rest], 0.2, fit_scale=fitted, **options(method, std[rest]), **promise
        )
        held = held + band.contains(pred[one], truth[one], **options(method, std[one]))
    if promise["guarantee"] == "average":
        assert 12 <= held.mean() <= 13
    else:
        assert np.all(held == 12)


@pytest.mark.slow
@pytest.mark.parametrize("promise", GUARANTEES, ids=lambda promise: promise["guarantee"])
def test_coverage_with_correlated_heavy_tailed_errors(promise):
    fitted = fit("learned")
    found = []
    for seed in range(150):
        pred, truth, _ = world(99, seed=1000 + seed)
        band = cpfast.calibrate(pred[:39], truth[:39], 0.1, fit_scale=fitted, **promise)
        found.append(band.evaluate(pred[39:], truth[39:]).coverage)
    error = 3 * np.std(found) / len(found) ** 0.5
    assert 0.9 - error <= np.mean(found) <= 0.9 + 1 / 40 + error
    assert error < 0.02


@pytest.mark.slow
def test_a_joint_band_of_1024_cells_keeps_its_coverage_with_a_fitted_scale():
    generator = torch.Generator().manual_seed(0)
    spread = torch.linspace(0.1, 10, 1024)
    honest, cheating = [], []
    for _ in range(100):
        truth = torch.randn(150, 1024, generator=generator) * spread
        pred = torch.zeros_like(truth)
        band = cpfast.calibrate(pred[:50], truth[:50], 0.1, guarantee="joint", fit_scale="profile")
        honest.append(band.evaluate(pred[50:], truth[50:]).coverage)
        std = truth[:50].std(0)
        band = cpfast.calibrate(pred[:50], truth[:50], 0.1, guarantee="joint", scale=std)
        cheating.append(band.evaluate(pred[50:], truth[50:], scale=std).coverage)
    assert np.mean(honest) >= 0.9
    assert np.mean(cheating) < 0.7


@pytest.mark.parametrize(
    ("method", "most"), [("lead", 0.9), ("profile", 0.9), ("std", 0.5), ("learned", 0.5)]
)
def test_a_fitted_scale_narrows_a_joint_band(method, most):
    pred, truth, std = world(400, (6, 1, 16))
    fitted = fit(method, 100, (6, 1, 16))
    plain = cpfast.calibrate(pred, truth, 0.1, guarantee="joint").evaluate(pred, truth)
    extra = options(method, std)
    band = cpfast.calibrate(pred, truth, 0.1, guarantee="joint", fit_scale=fitted, **extra)
    assert band.evaluate(pred, truth, **extra).mean_width < most * plain.mean_width


def test_profiles_are_the_mean_errors():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(4000, 2, 1, 4)) * np.array([[1, 2, 4, 8], [3, 3, 3, 3]])[:, None]
    pred, mean = np.zeros_like(truth), np.abs(truth).mean(0)
    by_lead = np.broadcast_to(mean.mean(-1, keepdims=True), mean.shape)
    np.testing.assert_allclose(cpfast.fit_scale(pred, truth, "lead")(pred)[0], by_lead, rtol=1e-3)
    np.testing.assert_allclose(cpfast.fit_scale(pred, truth, "profile")(pred)[0], mean, rtol=0.03)


def test_a_std_of_zero_or_of_pure_noise_does_no_harm():
    rng = np.random.default_rng(0)
    truth, std = rng.normal(size=(200, 32)), rng.exponential(size=(200, 32))
    std[:, ::3] = 0
    pred = np.zeros_like(truth)
    band = cpfast.calibrate(pred, truth, 0.1, scale=std, fit_scale="std")
    assert band.evaluate(pred, truth, scale=std).mean_width == pytest.approx(2 * 1.645, rel=0.06)


@settings(max_examples=25)
@given(
    st.sampled_from([(), (3,), (9,), (5, 6), (2, 2, 7), (2, 1, 4, 5), (2, 1, 4, 4, 4)]),
    st.sampled_from(["std", "learned"]),
    st.sampled_from([{}, {"periodic": True}, {"mesh": True}, {"space": ()}]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_a_samples_scale_depends_on_nothing_else(field, method, layout, dtype):
    pred, truth, std = (torch.tensor(each).to(dtype) for each in world(11, field))
    fitted = cpfast.fit_scale(pred, truth, method, scale=std, **layout)
    pred[3], pred[4] = torch.nan, 1e30
    whole = fitted(pred, scale=std)
    assert bool((whole.isfinite() & (whole > 0)).all())
    for rows in ([0], [10, 2], [7, 3, 4, 1]):
        assert torch.equal(fitted(pred[rows], scale=std[rows]), whole[rows])


@pytest.mark.parametrize("method", ["std", "learned"])
def test_periodic_space_has_no_edge_and_a_mesh_no_order(method):
    pred, _, std = world(5)
    order = np.random.default_rng(0).permutation(16)
    for layout, moved in (({"periodic": True}, np.roll(range(16), 5)), ({"mesh": True}, order)):
        fitted = fit(method, **layout)
        if method == "learned":
            fitted._parameters["pattern"].fill_(1)
        np.testing.assert_allclose(
            fitted(pred[..., moved], **options(method, std[..., moved])),
            fitted(pred, **options(method, std))[..., moved],
            rtol=1e-5,
        )


@pytest.mark.parametrize("method", METHODS)
def test_units_do_not_matter(method):
    pred, truth, std = world(30)
    first = cpfast.fit_scale(pred, truth, method, **options(method, std))
    moved, extra = pred / 1024 + 300, options(method, std / 1024)
    second = cpfast.fit_scale(moved, truth / 1024 + 300, method, **extra)
    expected = first(pred, **options(method, std))
    np.testing.assert_allclose(second(moved, **extra) * 1024, expected, rtol=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_land_missing_truths_and_failed_forecasts(method):
    pred, truth, std = world(90)
    sea = np.arange(16) > 2
    truth[::7, 1], pred[5], pred[6] = np.nan, np.inf, 1e20
    found = []
    for land in (np.nan, 9.97e36):
        on_land = [np.where(sea, each, land) for each in (pred, truth, std)]
        extra = options(method, on_land[2])
        band = cpfast.calibrate(*on_land[:2], 0.1, mask=sea, fit_scale=method, **extra)
        found.append(band.interval(on_land[0], **extra)[1])
    np.testing.assert_array_equal(*found)
    assert np.isnan(found[0][..., :3]).all()
    assert np.isnan(found[0][5]).all()
    assert np.median((found[0] - on_land[0])[7:, ..., 3:]) < 10


def test_a_failed_std_is_a_failed_forecast():
    pred, truth, std = world(60)
    band = cpfast.calibrate(pred, truth, 0.1, scale=std, fit_scale="learned")
    std[0, 0, 0, 4] = np.nan
    assert band.evaluate(pred, truth, scale=std).failed == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_band_applies_and_saves_its_scale(method, tmp_path):
    pred, truth, std = world(30)
    fitted, extra = fit(method, periodic=True, mask=np.arange(16) > 0), options(method, std)
    scale = fitted(pred, **extra)
    by_hand = cpfast.calibrate(pred, truth, 0.1, scale=scale)
    cpfast.calibrate(pred, truth, 0.1, fit_scale=fitted, **extra).save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    bounds = band.interval(pred, **extra)
    np.testing.assert_array_equal(bounds, by_hand.interval(pred, scale=scale))
    np.testing.assert_array_equal(
        band.interval(pred[3], **options(method, std[3]))[0], bounds[0][3]
    )
    np.testing.assert_array_equal(band.std(pred=pred, **extra), by_hand.std(scale=scale))
    within = (bounds[0] <= truth) & (truth <= bounds[1])
    np.testing.assert_array_equal(band.contains(pred, truth, **extra), within)
    assert band.evaluate(pred, truth, **extra).coverage == pytest.approx(within.mean())
    assert f"{method} scale" in repr(band)


def test_quantiles_take_a_fitted_scale():
    pred, truth, _ = world(58)
    pair = cpfast.Quantiles(pred - 0.5, pred + 0.5)
    band = cpfast.calibrate(pair, truth, 0.1, fit_scale=fit("learned"))
    assert band.evaluate(pair, truth).coverage == pytest.approx(54 / 58)


def test_fitting_is_repeatable_and_leaves_torch_alone():
    pred, _, _ = world(3)
    state = torch.get_rng_state()
    with torch.inference_mode():
        inside = fit("learned")
    np.testing.assert_array_equal(inside(pred), fit("learned")(pred))
    assert torch.equal(state, torch.get_rng_state())


def test_a_version_1_file_opens():
    band = cpfast.Band.load(FIXTURES / "band-fitted-v1.h5")
    lower, upper = band.interval(np.linspace(-2, 2, 8).reshape(2, 1, 4))
    assert (band.guarantee, band.fitted_scale.method) == ("joint", "learned")
    widths = [4.54357, 2.92878, 2.12069, 0.973544, 3.92909, 6.24433, 7.57837, 6.49516]
    np.testing.assert_allclose((upper - lower).ravel(), widths, rtol=1e-4)


def test_a_damaged_scale_is_refused(tmp_path):
    pred, truth, _ = world(60)
    cpfast.calibrate(pred, truth, 0.1, fit_scale="profile").save(tmp_path / "band.h5")
    with edited(tmp_path / "band.h5") as file:
        del file["fitted_scale/pattern"]
    with pytest.raises(ValueError, match="damaged"):
        cpfast.Band.load(tmp_path / "band.h5")


def test_the_fitting_samples_are_refused_for_calibration(tmp_path):
    pred, truth, _ = world(60)
    fitted = cpfast.fit_scale(pred[:20], truth[:20], "profile")
    cpfast.calibrate(pred[20:], truth[20:], fit_scale=fitted).save(tmp_path / "band.h5")
    for scale in (fitted, cpfast.Band.load(tmp_path / "band.h5").fitted_scale):
        with pytest.raises(ValueError, match="fitted on 2 of these 42 samples"):
            cpfast.calibrate(pred[:17:-1], truth[:17:-1].astype(np.float32), fit_scale=scale)


def test_plain_samples_may_recur():
    truth = np.random.default_rng(0).poisson(0.05, (200, 12)).astype(float)
    pred = np.zeros_like(truth)
    fitted = cpfast.fit_scale(pred[:100], truth[:100], "lead")
    assert cpfast.calibrate(pred[100:], truth[100:], fit_scale=fitted).samples.min() == 100
    with pytest.raises(ValueError, match="fitted on 100"):
        cpfast.calibrate(pred[:100], truth[:100], fit_scale=fitted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, t: cpfast.fit_scale(p, t, "best"), "must be one of"),
        (lambda p, t: cpfast.fit_scale(p, t, "std"), "needs a standard deviation"),
        (lambda p, t: cpfast.fit_scale(p, t, "lead", scale=p * p), "would ignore scale"),
        (lambda p, t: cpfast.fit_scale(p, t * np.nan), "no error to fit"),
        (lambda p, t: cpfast.fit_scale(p, t, space=0), "axis 0 holds the samples"),
        (lambda p, t: cpfast.fit_scale(p, t, periodic=1), "periodic names axes"),
        (lambda p, t: cpfast.calibrate(p, t, fit_scale=p), "an array goes in scale="),
        (lambda p, t: cpfast.calibrate(p[:2], t[:2], fit_scale="lead"), "at least 3"),
        (lambda p, t: cpfast.calibrate(p, t, fit_scale=fit("std")), "needs scale= too"),
        (lambda p, t: cpfast.calibrate(p, t, fit_scale="lead").std(), "needs pred="),
        (lambda p, t: fit("lead")(p, scale=p * p), "made without a scale"),
        (lambda p, t: fit("lead")(p[:, :2]), "made with the field"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(*world(30)[:2])
