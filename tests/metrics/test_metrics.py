import numpy as np
import pytest
import torch
import uncertainty_toolbox as uct
from hypothesis import given, settings
from hypothesis import strategies as st

from cpfast.metrics import gaussian_metrics, sums

FIGURES = (
    "mae",
    "rmse",
    "sharpness",
    "nll",
    "crps",
    "interval_score",
    "miscalibration_area",
    "recalibrated_area",
)


def forecast(shape, seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    mean, std = rng.normal(size=shape), rng.uniform(0.2, 2, shape)
    return mean, std, mean + spread * std * rng.standard_t(4, shape)


def toolbox_map(mean, std, truth):
    flat = mean.ravel(), std.ravel(), truth.ravel()
    return uct.iso_recal(*uct.get_proportion_lists_vectorized(*flat))


def toolbox(mean, std, truth):
    flat = mean.ravel(), std.ravel(), truth.ravel()
    return {
        "mae": np.abs(mean - truth).mean(),
        "rmse": np.sqrt(np.square(mean - truth).mean()),
        "sharpness": uct.sharpness(flat[1]),
        "nll": uct.nll_gaussian(*flat),
        "crps": uct.crps_gaussian(*flat),
        "interval_score": uct.interval_score(*flat),
        "miscalibration_area": uct.miscalibration_area(*flat),
        "recalibrated_area": uct.miscalibration_area(*flat, recal_model=toolbox_map(*flat)),
    }


def figures(metrics):
    return {name: getattr(metrics, name) for name in FIGURES}


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple),
    seed=st.integers(0, 999),
    spread=st.sampled_from([0.01, 0.3, 1.0, 4.0, 100.0]),
)
def test_figures_are_the_toolbox_s(shape, seed, spread):
    arrays = forecast(shape, seed, spread)
    assert figures(gaussian_metrics(*arrays)) == pytest.approx(toolbox(*arrays), 1e-6, 1e-9)


def test_curves_and_held_out_area_are_the_toolbox_s():
    first, second = forecast((3000,), 1, 1.5), forecast((2000,), 2, 1.7)
    metrics = gaussian_metrics(*second, recalibration=gaussian_metrics(*first).recalibration)
    expected, observed = uct.get_proportion_lists_vectorized(*second)
    np.testing.assert_array_equal(metrics.expected, expected)
    np.testing.assert_array_equal(metrics.observed, observed)
    area = uct.miscalibration_area(*second, recal_model=toolbox_map(*first))
    assert metrics.held_out_area == pytest.approx(area, abs=1e-9)
    assert metrics.recalibrated_area < metrics.held_out_area < metrics.miscalibration_area
    assert gaussian_metrics(*second).held_out_area is None


@pytest.mark.parametrize("exact", [slice(None, None, 2), slice(None)])
def test_exact_predictions_count_as_covered_and_print_nothing(exact, capsys):
    mean, std, truth = forecast((200,))
    truth[exact] = mean[exact]
    metrics = gaussian_metrics(mean, std, truth)
    assert capsys.readouterr().out == ""
    assert figures(metrics) == pytest.approx(toolbox(mean, std, truth), 1e-6, 1e-9)


def test_missing_cells_are_left_out_whatever_was_forecast_there():
    mean, std, truth = forecast((6, 3, 5, 4))
    mask = np.random.default_rng(1).random(truth.shape[1:]) > 0.2
    truth[::2, 1] = np.nan
    kept = mask & ~np.isnan(truth)
    mean[~kept], std[~kept] = np.nan, 0
    metrics = gaussian_metrics(mean, std, truth, mask=mask)
    assert metrics.count == kept.sum()
    assert figures(metrics) == pytest.approx(toolbox(mean[kept], std[kept], truth[kept]), 1e-6)
    masked = gaussian_metrics(mean, std, np.ma.array(truth, mask=~kept))
    assert figures(masked) == pytest.approx(figures(metrics))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_along_an_axis_with_a_field_shaped_std(axis):
    mean, std, truth = forecast((4, 3, 2, 5))
    whole = mean, np.broadcast_to(std[0], std.shape), truth
    results = gaussian_metrics(mean, std[0], truth, along=axis)
    assert len(results) == truth.shape[axis]
    for i, metrics in enumerate(results):
        assert figures(metrics) == pytest.approx(toolbox(*(x.take(i, axis) for x in whole)), 1e-6)


def test_a_lead_with_no_observation_is_none():
    mean, std, truth = forecast((8, 3, 5))
    truth[:, 1] = np.nan
    results = gaussian_metrics(mean, std, truth, along=1)
    assert [result and result.count for result in results] == [40, None, 40]


@pytest.mark.parametrize("samples", [1, 7])
def test_awkward_strides_are_copied_in_bounded_blocks(samples, monkeypatch):
    monkeypatch.setattr(sums, "COPY_BLOCK", 50)
    mean, std, truth = forecast((samples, 5, 6, 9))
    awkward = np.asfortranarray(mean), std, truth
    blocks = list(sums.GaussianForecast.of(sums.gather_gaussian(*awkward).whole()).matrices())
    owner = torch.from_numpy(awkward[0]).untyped_storage().data_ptr()
    copies = [b[0] for b in blocks if b[0].untyped_storage().data_ptr() != owner]
    assert 0 < max(copy.numel() for copy in copies) <= 50
    assert figures(gaussian_metrics(*awkward)) == pytest.approx(toolbox(mean, std, truth), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_tensors(dtype):
    tensors = [torch.tensor(x).to(dtype).requires_grad_() for x in forecast((20, 300))]
    wide = [x.detach().double().numpy() for x in tensors]
    assert figures(gaussian_metrics(*tensors)) == pytest.approx(toolbox(*wide), 1e-4, 1e-4)


def test_a_large_offset_costs_no_accuracy():
    mean, std, truth = (x / 10 for x in forecast((50, 40)))
    shifted = gaussian_metrics(mean + 1e5, std, truth + 1e5)
    assert figures(shifted) == pytest.approx(toolbox(mean, std, truth), 1e-6)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (1, 0.0, "std is 0 at 5 observed"),
        (1, -1.0, "std has negative values"),
        (1, np.inf, "std is NaN or infinite at 5"),
        (1, np.nan, "std is NaN or infinite at 5"),
        (0, np.nan, "mean is NaN or infinite at 5"),
        (2, -np.inf, "truth is infinite at 5"),
    ],
)
def test_values_without_a_score_are_named(index, value, message):
    arrays = forecast((10,))
    arrays[2][:5] = arrays[0][:5]
    arrays[index][:5] = value
    with pytest.raises(ValueError, match=message):
        gaussian_metrics(*arrays)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mean": np.zeros((4, 1, 3))}, ValueError, r"\(4, 1, 3\)"),
        ({"mean": np.zeros(3)}, ValueError, "mean has shape"),
        ({"std": np.ones(4)}, ValueError, "std has shape"),
        ({"truth": np.full((4, 3), np.nan)}, ValueError, "every truth is NaN"),
        ({"mask": np.zeros(3, bool), "along": 1}, ValueError, "every truth is NaN"),
        ({"along": 2}, ValueError, "along is 2"),
        ({"along": -3}, ValueError, "along is -3"),
        ({"along": "lead"}, TypeError, "along is 'lead'"),
        ({"recalibration": 0.5}, TypeError, "recalibration is a float"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("mean", "std", "truth"), forecast((4, 3)), strict=True))
    with pytest.raises(error, match=message):
        gaussian_metrics(**arguments | change)
