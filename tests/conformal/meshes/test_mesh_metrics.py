"""Metrics and scorecards of meshes, against loops in which each mesh counts once."""

import math
import operator

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast.metrics.curve import LEVELS, half_widths
from mesh_support import draw, only, part

SIZES = [5, 90, 3, 12, 70, 4, 8, 30]


def drawn(weighted=True):
    """Nothing counts in the third mesh."""
    arrays = draw(np.random.default_rng(0), SIZES, (2,), gaps=0.15)
    arrays["mask"][2][:] = False
    return only(arrays, "scale", "mask", *["weights"] * weighted)


def mean_of(arrays, values, channel=...):
    """Over the meshes, of each one's weighted mean."""
    means = []
    for i, own in enumerate(values):
        weights = arrays["mask"][i] & ~np.isnan(arrays["truth"][i])
        weights = (weights * (arrays["weights"][i][:, None] if "weights" in arrays else 1))[
            :, channel
        ]
        if weights.any():
            means.append(np.average(np.nan_to_num(own[:, channel]), weights=weights))
    return np.mean(means)


def errors_of(arrays):
    return [*map(np.abs, map(operator.sub, arrays["pred"], arrays["truth"]))]


def gaussian(arrays):
    names = {"pred": "mean", "scale": "std"}
    return {names.get(name, name): meshes for name, meshes in arrays.items()}


@pytest.mark.parametrize("weighted", [False, True])
def test_gaussian_metrics(weighted):
    arrays = drawn(weighted)
    errors, stds = errors_of(arrays), arrays["scale"]
    zs = [*map(operator.truediv, errors, stds)]
    nlls = [z**2 / 2 + np.log(std * math.sqrt(math.tau)) for z, std in zip(zs, stds, strict=True)]
    whole = cpfast.gaussian_metrics(**gaussian(arrays))
    by_channel = cpfast.gaussian_metrics(**gaussian(arrays), along=2)
    for channel, found in [(..., whole), *enumerate(by_channel)]:
        wanted = [mean_of(arrays, x, channel) for x in (errors, [e**2 for e in errors], nlls)]
        assert_allclose([found.mae, found.rmse**2, found.nll], wanted)
        curve = [mean_of(arrays, [z <= k for z in zs], channel) for k in half_widths(LEVELS)[::9]]
        assert_allclose(found.observed[::9], curve, atol=1e-12)
    by_mesh = cpfast.gaussian_metrics(**gaussian(arrays), along=0)
    assert by_mesh.pop(2) is None
    assert_allclose(np.mean([mesh.crps for mesh in by_mesh]), whole.crps)
    assert sum(mesh.count for mesh in by_mesh) == whole.count


def test_a_stream_of_single_meshes_gives_the_same():
    arrays = drawn(weighted=False)
    whole = cpfast.gaussian_metrics(**gaussian(arrays))
    halves = [
        cpfast.GaussianEvaluator(meshes=True, recalibration=whole.recalibration) for _ in "ab"
    ]
    for i in range(len(SIZES)):
        halves[i % 2].update(**gaussian(part(arrays, [i])))
    found = halves[0].merge(halves[1]).result()
    assert found.count == whole.count
    assert_allclose([found.crps, *found.held_out], [whole.crps, *whole.recalibrated])
    with pytest.raises(ValueError, match="pass meshes=True"):
        cpfast.GaussianEvaluator().update([np.ones(3)], 1, [np.ones(3)]).update(
            [np.ones(4)], 1, [np.ones(4)]
        )


@pytest.mark.parametrize("lazy", [False, True])
def test_a_whole_weight_on_a_grid_is_so_many_copies(lazy):
    mean, truth = np.random.default_rng(0).normal(size=(2, 20, 4))
    weights, arrays = np.array([0.0, 1, 3, 2]), (mean, truth)
    copies = [np.repeat(x, [0, 1, 3, 2], 1) for x in arrays]
    if lazy:
        arrays = [xr.DataArray(x, dims=["sample", "x"]).chunk(sample=7, x=1) for x in arrays]
        weights = xr.DataArray(weights, dims="x")
    found = cpfast.gaussian_metrics(arrays[0], 2.0, arrays[1], weights=weights)
    wanted = cpfast.gaussian_metrics(copies[0], 2.0, copies[1])
    assert found.count == 60
    for name in ("mae", "nll", "crps", "interval_score", "observed", "recalibrated"):
        assert_allclose(getattr(found, name), getattr(wanted, name))


@pytest.mark.parametrize("weighted", [False, True])
def test_ensemble_metrics(weighted):
    arrays, rng = drawn(weighted), np.random.default_rng(1)
    stacks = [rng.normal(size=(3, n, 2)) for n in SIZES]
    pairs = [*zip(stacks, arrays["truth"], strict=True)]
    crps = [abs(x - y).mean(0) - abs(x - x[:, None]).mean((0, 1)) / 2 for x, y in pairs]
    options = {name: arrays[name] for name in arrays.keys() - {"pred", "scale"}}
    whole = cpfast.ensemble_metrics(cpfast.Members(stacks), **options)
    by_channel = cpfast.ensemble_metrics(cpfast.Members(stacks), **options, along=2)
    for channel, found in [(..., whole), *enumerate(by_channel)]:
        assert_allclose(found.crps, mean_of(arrays, crps, channel))
        assert_allclose(
            found.spread**2, mean_of(arrays, [x.var(0, ddof=1) for x in stacks], channel)
        )
        ranks = [
            mean_of(arrays, [(x < y).sum(0) == r for x, y in pairs], channel) for r in range(4)
        ]
        assert_allclose(found.rank_histogram, ranks)
    by_mesh = cpfast.ensemble_metrics(cpfast.Members(stacks), **options, along=0)
    assert_allclose(np.mean([mesh.crps for mesh in by_mesh if mesh]), whole.crps)


@pytest.mark.parametrize(
    "options",
    [{"guarantee": "average"}, {"guarantee": "fraction", "fraction": 0.6, "limits": (-99, 99)}],
)
def test_a_scorecard(options):
    arrays = drawn()
    band = cpfast.calibrate(**arrays, alpha=0.4, over=1, **options)
    widths = [2 * band.radius * scale for scale in arrays["scale"]]
    scores = [w + 5 * (e - w / 2).clip(0) for e, w in zip(errors_of(arrays), widths, strict=True)]
    result, evaluator = band.evaluate(**arrays), cpfast.Evaluator(band, by=2)
    streamed = (
        evaluator.update(**part(arrays, range(3))).update(**part(arrays, range(3, 8))).result()
    )
    for card in (result.to_dataset(by=2), streamed.to_dataset(by=2)):
        assert_allclose(card.coverage, result.coverage_along(2))
        assert_allclose(card.width, [mean_of(arrays, widths, i) for i in range(2)])
        assert_allclose(card.interval_score, [mean_of(arrays, scores, i) for i in range(2)])
        assert (card.width_error > 0).all()
    assert_allclose(result.to_dataset().coverage, result.coverage)
    with pytest.raises(ValueError, match="holds the points"):
        result.to_dataset(by=1)


def test_bounds_as_a_dataset_and_as_a_std():
    arrays = only(drawn(), "scale")
    band, pred, scale = (
        cpfast.calibrate(**arrays, alpha=0.2, guarantee="average"),
        *(arrays[name] for name in ("pred", "scale")),
    )
    dataset, uppers = band.to_dataset(pred, scale=scale), band.interval(pred, scale=scale)[1]
    for i, std in enumerate(band.std(scale=scale)):
        assert_array_equal(dataset.upper[dataset["sample"] == i], uppers[i])
        assert_allclose(pred[i] + 1.2815515655 * std, uppers[i])
    assert_array_equal(band.to_dataset(pred[1], scale=scale[1]).upper, uppers[1])
    fields = {"u": pred, "p": [mesh[1:, 0] for mesh in pred]}
    both = cpfast.calibrate(fields, fields, 0.2, guarantee="joint").to_dataset(fields)
    assert both.sizes == {"u_point": sum(SIZES), "u_axis_2": 2, "p_point": sum(SIZES) - 8}


def test_a_horizon_is_that_of_each_mesh_s_rms_error():
    rng = np.random.default_rng(0)
    errors = [rng.normal(size=(n, 9, 2)) * np.arange(1, 10)[:, None] for n in SIZES]
    leads = [(np.sqrt((e**2).mean((0, 2))) <= 6).cumprod().sum() for e in errors]
    assert len({*leads}) > 1
    for alpha, rank in ((0.12, 0), (0.7, 5)):
        found = cpfast.trust_horizon(errors, [0 * e for e in errors], 6, alpha)
        assert found == sorted(leads)[rank]
