"""The corrected fit: what it learns, that it keeps the guarantee, and its options."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import xarray as xr

import cpfast
from cpfast.fits import network, space
from cpfast.fits.corrected import training
from cpfast.fits.corrected.frames import count_inputs
from cpfast.fits.corrected.layout import Layout
from cpfast.fits.corrected.spectral import filters_for, spectral_features
from cpfast.fits.corrected.unet import UNet
from cpfast.fits.fitting import parameter_shapes
from cpfast.forecast import Transform
from stored_files import edited

FIELD = (3, 1, 16)
GUARANTEES = [
    {"guarantee": "cell"},
    {"guarantee": "cell", "tails": "upper"},
    {"guarantee": "joint"},
    {"guarantee": "fraction", "fraction": 0.8},
    {"guarantee": "average"},
    {"guarantee": "l2"},
]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def small_work(monkeypatch):
    monkeypatch.setattr(network, "_STEPS", 8)
    monkeypatch.setattr(network, "_BATCH", 256)
    monkeypatch.setattr(space, "_CPU_BATCH_CELLS", 2**12)
    monkeypatch.setattr(training, "_MOST_ITERATIONS", 24)
    monkeypatch.setattr(training, "_MOST_FRAMES", 16)
    monkeypatch.setattr(training, "_CHECKS", 2)


def world(n, field=FIELD, seed=0):
    """Predictions that are damped, so that most of the error follows from them."""
    pred, noise = np.random.default_rng(seed).normal(size=(2, n, *field))
    return pred, 1.5 * pred + 0.05 * noise


@cache
def usual_fit():
    return cpfast.fit_scale(*world(40, seed=99), "corrected", periodic=True)


def error_left(centre, pred, truth):
    return np.nanmean(np.abs(centre - truth)) / np.nanmean(np.abs(pred - truth))


@pytest.mark.parametrize("options", GUARANTEES, ids=str)
def test_leaving_one_out_covers_exactly_the_rank(options):
    fitted, (pred, truth), held = usual_fit(), world(10), 0
    for i in range(10):
        rest = np.arange(10) != i
        band = cpfast.calibrate(pred[rest], truth[rest], 0.2, fit_scale=fitted, **options)
        held = held + band.contains(pred[i : i + 1], truth[i : i + 1])
    assert 8 <= held.mean() <= 9 if options["guarantee"] == "average" else np.all(held == 8)


def test_the_band_lies_around_the_corrected_centre(tmp_path):
    fitted, (pred, truth) = usual_fit(), world(30)
    centre, scale = fitted.corrected(pred), fitted(pred)
    by_hand = cpfast.calibrate(centre, truth, 0.1, scale=scale)
    cpfast.calibrate(pred, truth, 0.1, fit_scale=fitted).save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    np.testing.assert_array_equal(band.interval(pred), by_hand.interval(centre, scale=scale))
    np.testing.assert_array_equal(band.corrected(pred), centre)
    np.testing.assert_array_equal(band.corrected(pred[3]), centre[3])
    np.testing.assert_array_equal(band.std(pred=pred), by_hand.std(scale=scale))
    plain = cpfast.calibrate(pred, truth, 0.1)
    assert band.evaluate(pred, truth).mean_width < plain.evaluate(pred, truth).mean_width / 2
    assert "corrected scale" in repr(band)
    unmoved = plain.corrected(pred)
    assert np.array_equal(unmoved, pred)
    assert not np.shares_memory(unmoved, pred)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "options"),
    [
        ((), {}),
        ((5,), {"space": ()}),
        ((33,), {"periodic": True}),
        ((2, 2, 9, 35), {"periodic": 4}),
        ((2, 9, 6, 2), {"space": (2, 3)}),
        ((1, 1, 4, 9, 4), {}),
        ((2, 1, 5, 7), {"mesh": True, "space": (3, 4)}),
        ((3, 1, 701), {"mesh": True}),
    ],
    ids=str,
)
def test_any_field_is_corrected_sample_by_sample(field, options):
    fitted = cpfast.fit_scale(*world(40, field, seed=1), "corrected", **options)
    pred, truth = world(9, field)
    assert error_left(fitted.corrected(pred), pred, truth) < 0.7
    for sample in pred:
        copies = np.stack([sample] * 16)
        for found in (fitted.corrected(copies), fitted(copies)):
            assert (found == found[0]).all()
    pred[3], pred[4] = np.nan, 1e30
    centre, scale = fitted.corrected(pred), fitted(pred)
    assert np.all(np.isfinite(scale) & (scale > 0))
    assert np.array_equal(np.isnan(centre), np.isnan(pred))
    for rows in ([8], [7, 3, 4, 1]):
        np.testing.assert_array_equal(fitted.corrected(pred[rows]), centre[rows])
        np.testing.assert_array_equal(fitted(pred[rows]), scale[rows])


@pytest.mark.slow
def test_it_learns_from_other_cells_and_leads_across_a_periodic_edge(monkeypatch):
    monkeypatch.setattr(training, "_MOST_CELLS", 16)

    def lagging(n, seed):
        pred, _ = world(n, (2, 1, 4, 8), seed)
        return pred, pred + np.roll(pred, 1, -2) + pred[:, ::-1]

    fitted = cpfast.fit_scale(*lagging(60, 1), "corrected", periodic=True, iterations=120)
    pred, truth = lagging(20, 0)
    assert error_left(*(x[..., 0, :] for x in (fitted.corrected(pred), pred, truth))) < 0.5


@pytest.mark.parametrize("periodic", [True, False])
def test_the_spectral_features_of_a_wave(periodic):
    layout = Layout(space.Space((32,), (1,), (1,) * periodic, mesh=False), False, 0)
    angle = 2 * torch.pi * 3 * (torch.arange(32) + 0.5) / 32
    found = spectral_features(layout, angle.cos().view(1, 1, 1, 32), filters_for(layout))[0, :, 0]
    k, size = (3, 32) if periodic else (6, 64)
    slope = -k * angle.sin()
    parts = [angle.cos() / k**2, angle.cos() * k**2 / size, slope / k**2, slope / size**0.5]
    torch.testing.assert_close(found, torch.stack([*parts, parts[2] * parts[3]]), atol=1e-4, rtol=0)


def test_shrinking_the_shifts_leaves_the_widths():
    layout = Layout(space.Space((2, 3, 32), (3,), (), mesh=False), False, 0)
    unet, generator = UNet(layout), torch.Generator().manual_seed(0)
    layers = unet.layers(torch.randn(unet.size, generator=generator) / 20)
    inputs = torch.randn(2, count_inputs(layout), 3, 32, generator=generator)
    shifts, widths = unet(layers, inputs, torch.arange(2))
    unet.shrink_shifts(layers, 0.25)
    torch.testing.assert_close(unet(layers, inputs, torch.arange(2)), (shifts / 4, widths))


@pytest.mark.parametrize("samples", [3, 40])
def test_on_noise_it_falls_back_and_says_so(samples, tmp_path):
    pred, noise = np.random.default_rng(0).normal(size=(2, samples + 20, *FIELD))
    old, new = (pred[20:], pred[20:] + noise[20:]), (pred[:20], pred[:20] + noise[:20])
    with pytest.warns(UserWarning, match="no better than 'learned'") as caught:
        fitted = cpfast.fit_scale(*old, "corrected")
    assert [each.filename for each in caught] == [__file__]
    cpfast.calibrate(*new, fit_scale=fitted).save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    assert "fallback from the corrected fit" in repr(band)
    np.testing.assert_array_equal(band.corrected(pred), pred)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(band.fitted_scale(pred), cpfast.fit_scale(*old)(pred))


def test_order_units_threads_and_modes_change_nothing():
    (pred, truth), new = world(40, seed=99), world(4)[0]
    state, order = torch.get_rng_state(), np.random.default_rng(0).permutation(40)

    def reordered():
        with torch.inference_mode(), torch.autocast("cpu"):
            fitted = cpfast.fit_scale(pred[order], truth[order], "corrected", periodic=True)
            return fitted.corrected(new)

    def in_other_units():
        fitted = cpfast.fit_scale(pred / 64 + 300, truth / 64 + 300, "corrected", periodic=True)
        return (fitted.corrected(new / 64 + 300) - 300) * 64

    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(job) for job in (reordered, in_other_units))
    np.testing.assert_allclose(first.result(), usual_fit().corrected(new), atol=1e-5)
    np.testing.assert_allclose(second.result(), usual_fit().corrected(new), atol=0.01)
    assert torch.equal(state, torch.get_rng_state())


def test_land_missing_truths_and_failed_forecasts():
    pred, truth = world(150)
    std, past, sea = np.abs(pred) + 1, pred[:, :1] ** 2, np.arange(16) > 2
    truth[::7, 1], pred[5], pred[6], std[8, 0, 0, 9] = np.nan, np.inf, 1e20, np.nan
    found = []
    for land in (np.nan, 9.97e36):
        p, t, s, h = (np.where(sea, each, land) for each in (pred, truth, std, past))
        band = cpfast.calibrate(p, t, 0.1, scale=s, history=h, mask=sea, fit_scale="corrected")
        found.append(band.interval(p, scale=s, history=h)[1])
    np.testing.assert_array_equal(*found)
    failed = ~sea | ~np.isfinite(pred) | np.isnan(std)
    np.testing.assert_array_equal(np.isnan(found[0]), failed)
    centre = band.corrected(p, scale=s, history=h)
    assert error_left(*(each[9:, ..., 3:] for each in (centre, pred, truth))) < 0.5


def test_the_width_follows_the_std_and_the_centre_each_cells_bias():
    rng = np.random.default_rng(0)
    std, bias = rng.lognormal(0, 1, (80, *FIELD)), 3 * rng.normal(size=FIELD)
    pred, truth = np.zeros_like(std), bias + 0.3 * std * rng.normal(size=std.shape)
    fitted = cpfast.fit_scale(pred[:60], truth[:60], "corrected", scale=std[:60], iterations=100)
    assert np.abs(fitted.corrected(pred[60:], scale=std[60:]) - bias).mean() < 0.3
    scale = fitted(pred[60:], scale=std[60:])
    assert np.corrcoef(np.log(scale).ravel(), np.log(std[60:]).ravel())[0, 1] > 0.6


def test_both_quantiles_move():
    fitted, (pred, truth) = usual_fit(), world(29)
    pair = cpfast.Quantiles(pred - 0.5, pred + 0.5)
    band = cpfast.calibrate(pair, truth, 0.1, fit_scale=fitted)
    np.testing.assert_allclose(sum(band.interval(pair)) / 2, fitted.corrected(pred), atol=1e-5)
    np.testing.assert_allclose(band.corrected(pair), fitted.corrected(pred), atol=1e-5)


def test_under_the_log_score_the_correction_is_a_factor():
    pred, truth = (np.exp(each / 2) for each in world(150))
    band = cpfast.calibrate(pred, truth, 0.1, score="log", fit_scale="corrected")
    centre, (lower, upper) = band.corrected(pred), band.interval(pred)
    np.testing.assert_allclose(np.sqrt(lower * upper), centre)
    assert error_left(*map(np.log, (centre, pred, truth))) < 0.6


@pytest.mark.slow
def test_symmetries_teach_what_the_samples_do_not_show():
    size = 1 + np.abs(world(40)[0])
    old, mirrored = (size, size + 3), (-size, -size - 3)

    def left_on_mirror_images(**options):
        fitted = cpfast.fit_scale(*old, "corrected", iterations=60, **options)
        return error_left(fitted.corrected(mirrored[0]), *mirrored)

    mirror = Transform.reflection(0, ndim=1).acting_on("pseudoscalar")
    assert left_on_mirror_images(symmetries=[mirror]) < 0.6 * left_on_mirror_images()


@pytest.mark.slow
def test_the_fit_for_a_joint_band_is_wider_where_errors_are_rare_and_large():
    rng = np.random.default_rng(0)
    pred, signs = rng.choice([-1.0, 1.0], (2, 200, *FIELD))
    rare = 4.0 * (rng.random(pred.shape) < 1 / 16)  # Of the same root mean square as 1.
    truth = 4 * pred + signs * np.where(pred > 0, rare, 1.0)
    ratios = []
    for guarantee in ("cell", "joint"):
        scale = cpfast.fit_scale(
            pred, truth, "corrected", guarantee=guarantee, mesh=True, iterations=100
        )(pred)
        ratios.append(scale[pred > 0].mean() / scale[pred < 0].mean())
    assert ratios[1] > 1.15 * ratios[0]


def remembering(n, seed=0):
    """The error is the last frame of the history, which the prediction does not show."""
    pred, history = np.random.default_rng(seed).normal(size=(2, n, *FIELD))
    return pred, pred + history[:, -1:] + 0.05 * history[::-1], history[:, 1:]


@cache
def fit_with_history():
    pred, truth, history = remembering(40, 1)
    return cpfast.fit_scale(pred, truth, "corrected", history=history)


def test_a_history_is_an_input_wherever_the_band_is_used(tmp_path):
    fitted, (pred, truth, history) = fit_with_history(), remembering(19)
    cpfast.calibrate(pred, truth, 0.1, fit_scale=fitted, history=history).save(tmp_path / "b.h5")
    band = cpfast.Band.load(tmp_path / "b.h5")
    centre = band.corrected(pred, history=history)
    assert error_left(centre, pred, truth) < 0.6
    np.testing.assert_array_equal(band.corrected(pred[2], history=history[2]), centre[2])
    assert np.all(band.contains(pred, truth, history=history).sum(0) == 18)
    assert band.evaluate(pred, truth, history=history).coverage == pytest.approx(18 / 19)
    binned = cpfast.coverage_by_difficulty(band, pred, truth, history=history, bins=1)
    assert binned.coverage == pytest.approx([18 / 19])
    upper = band.to_dataset(pred, history=history)["upper"]
    np.testing.assert_allclose(
        upper - centre, 1.644854 * band.std(pred=pred, history=history), 1e-5
    )
    for call in (band.interval, lambda pred: cpfast.OnlineBand(band).issue(pred[0])):
        with pytest.raises(ValueError, match="needs history="):
            call(pred)
    with pytest.raises(ValueError, match="history has 1 frames, but the scale was fitted with 2"):
        band.interval(pred, history=history[:, 1:])


@pytest.mark.parametrize("frames", ["lead", "past"])
def test_a_named_history_is_realigned(frames):
    def named(values, dim):
        coords = {"sample": range(len(values)), "x": np.arange(16.0)}
        times = {dim: np.arange(values.shape[1]) - 2 * (values.shape[1] == 2)}
        return xr.DataArray(values, coords | times, ("sample", dim, "channel", "x"))

    pred, truth, history = map(named, remembering(40, 1), ("lead", "lead", frames))
    turned = history.isel(x=slice(None, None, -1), sample=slice(None, None, -1)).T
    fitted = cpfast.fit_scale(pred, truth, "corrected", history=turned)
    expected = fit_with_history().corrected(pred.values, history=history.values)
    xr.testing.assert_allclose(fitted.corrected(pred, history=turned), pred.copy(data=expected))
    with pytest.raises(ValueError, match="history"):
        fitted(pred, history=history.assign_coords(x=history.x + 0.5))


@pytest.mark.slow
def test_it_fits_and_runs_on_a_gpu(stand_in):
    pred, truth = (torch.tensor(each, dtype=torch.float32) for each in world(150))
    given = {"history": pred[:, :1].cuda(), "scale": pred.abs().cuda()}
    band = cpfast.calibrate(
        pred.cuda(), truth.cuda(), 0.1, mask=torch.arange(16) > 0, fit_scale="corrected", **given
    )
    centre = band.corrected(pred.cuda(), **given)
    assert centre.is_cuda
    assert error_left(centre.cpu().numpy(), pred.numpy(), truth.numpy()) < 0.6
    on_cpu = band.corrected(pred, **{name: each.cpu() for name, each in given.items()})
    torch.testing.assert_close(centre.cpu(), on_cpu, atol=1e-4, rtol=0)


def test_stored_parameters_keep_their_meaning():
    """A file's network is defined by the code, so a change here needs a new format version."""
    grid = space.Space((3, 2, 9, 32), (3, 4), (4,), mesh=False)

    def wave(shape):
        return torch.arange(np.prod(shape), dtype=torch.float64).square().sin().view(shape)

    shapes = parameter_shapes("corrected", grid, True, 1)
    parameters = {name: (wave(shape) / 2 + 1).float() for name, shape in shapes.items()}
    parameters["weights"] = (parameters["weights"] - 1) / 10
    fitted = cpfast.FittedScale("corrected", grid, True, None, parameters, torch.ones(1), None, 1)
    pred = wave((1, *grid.field))
    inputs = {"scale": pred.abs(), "history": pred[:, :1].flip(-1)}
    found = [call(pred, **inputs)[0, 1, 1, 8, -2:] for call in (fitted, fitted.corrected)]
    np.testing.assert_allclose(torch.cat(found), [1.8825, 0.9678, 0.7368, 0.0131], atol=1e-3)


@pytest.mark.parametrize("frames", [-1, 1.5, 3])
def test_a_wrong_count_of_frames_is_damage(frames, tmp_path):
    pred, truth = world(19)
    cpfast.calibrate(pred, truth, fit_scale=usual_fit()).save(tmp_path / "band.h5")
    with edited(tmp_path / "band.h5") as file:
        file["fitted_scale"].attrs["history_frames"] = frames
    with pytest.raises(ValueError, match="damaged"):
        cpfast.Band.load(tmp_path / "band.h5")


class Squared(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth) ** 2


def correct(pred, truth, **options):
    return cpfast.fit_scale(pred, truth, "corrected", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, t: cpfast.fit_scale(p, t, history=p), "'learned' would ignore history"),
        (lambda p, t: cpfast.fit_scale(p, t, iterations=5), "would ignore iterations"),
        (lambda p, t: cpfast.calibrate(p, t, history=p), "there is no fit_scale"),
        (lambda p, t: cpfast.calibrate(p, t).interval(p, history=p), "without a history"),
        (lambda p, t: usual_fit()(p, history=p), "made without a history"),
        (lambda p, t: correct(p, t, history=p[:5]), r"must be \[20, frames, 1, 16\]"),
        (lambda p, t: correct(p, t, history=xr.DataArray(p)), "history has dimension names"),
        (lambda p, t: correct(p, t, iterations=0), "iterations is 0"),
        (lambda p, t: correct(p, t, guarantee="all"), "guarantee is 'all'"),
        (lambda p, t: correct(p, t, symmetries=Transform.swap()), "list of one or more"),
        (lambda p, t: correct(p, t, symmetries=[Transform.swap()]), "does not map frames"),
        (lambda p, t: correct(p, t, score=Squared()), "does not go with a score"),
        (lambda p, t: correct(p[..., None], t[..., None], space=(1, 2, 3, 4)), "up to 3 space"),
        (lambda p, t: correct([p[0], p[1, :2]], [t[0], t[1, :2]], space=1), "describe a grid"),
        (lambda p, t: cpfast.calibrate(p, t, fit_scale=usual_fit())[:2], "'corrected' fit_scale"),
        (lambda p, t: cpfast.calibrate(*world(40, seed=99), fit_scale=usual_fit()), "fitted on 40"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*world(20))
