import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import cpfast
from cpfast import plots

PRED, NOISE = np.random.default_rng(0).normal(size=(2, 60, 4, 5))
TRUTH = PRED + NOISE


def lines_of(figure):
    figure.savefig(io.BytesIO(), dpi=10)
    return {line.get_label(): line for line in figure.axes[0].lines}


@pytest.mark.parametrize(
    ("choices", "line"),
    [
        ({}, np.s_[0, :, 2]),
        ({"at": {0: 7, 1: 3}}, np.s_[7, 3]),
        ({"along": 0, "at": {2: 0}}, np.s_[:, 2, 0]),
    ],
)
def test_a_fan_shows_the_quantiles_along_the_chosen_line(choices, line):
    distribution = cpfast.calibrate_distribution(PRED, TRUTH)
    figure = plots.plot_fan(distribution, PRED, TRUTH, coverages=[0.5, 0.9], **choices)
    found = distribution.quantile(PRED, [0.05, 0.95, 0.25, 0.75, 0.5])[:, *line]
    for band, bounds in zip(figure.axes[0].collections, (found[:2], found[2:4]), strict=True):
        assert {*band.get_paths()[0].vertices[:, 1]} == {*bounds.ravel()}
    np.testing.assert_array_equal(lines_of(figure)["median"].get_ydata(), found[4])
    np.testing.assert_array_equal(lines_of(figure)["truth"].get_ydata(), TRUTH[line])


def test_a_fan_of_a_rollout_counts_its_leads_from_one():
    pred, truth = PRED[:, :, None], TRUTH[:, :, None]
    distribution = cpfast.calibrate_distribution(pred, truth)
    (ax,) = plots.plot_fan(distribution, pred).axes
    assert (ax.get_title(), ax.get_xlabel()) == ("sample 0, index 2 of axis 3", "lead")
    assert ax.lines[0].get_xdata().tolist() == [1, 2, 3, 4]
    assert plots.plot_fan(distribution, pred, along=3).axes[0].get_title() == "sample 0, lead 3"


def test_a_fan_takes_its_words_from_named_arrays():
    coords = {"init": pd.date_range("2001", periods=60), "lead": [6, 12, 18, 24], "x": range(5)}
    pred, truth = (xr.DataArray(x, coords, attrs={"units": "K"}) for x in (PRED, TRUTH))
    distribution = cpfast.calibrate_distribution(pred, truth)
    (ax,) = plots.plot_fan(distribution, pred, along="init", at={"lead": 1}).axes
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == (
        "lead 12, x 2",
        "init",
        "value (K)",
    )
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), coords["init"])
    for choices, message in [
        ({"along": "y"}, "one of"),
        ({"at": {"x": 5}}, "below 5"),
        ({"along": 1, "at": {"lead": 0}}, "which is drawn"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.plot_fan(distribution, pred, **choices)


def test_the_diagrams_show_the_evaluation():
    distribution = cpfast.calibrate_distribution(PRED[:30], TRUTH[:30])
    result = distribution.evaluate(PRED[30:], TRUTH[30:], threshold=0.5)
    points = lines_of(plots.plot_reliability(result))["observed"].get_xydata()
    np.testing.assert_array_equal(points.T, [result.probabilities, result.frequencies])
    curve = plots.plot_coverage_by_alpha(result).axes[0].lines[0].get_xydata()
    np.testing.assert_array_equal(curve.T, [1 - result.expected, result.observed])
    with pytest.raises(ValueError, match="no threshold"):
        plots.plot_reliability(distribution.evaluate(PRED, TRUTH))


def test_coverage_by_alpha_takes_bands_in_any_order():
    bands = cpfast.calibrate(PRED[:30], TRUTH[:30], [0.5, 0.1], guarantee="joint")
    results = {band.alpha: band.evaluate(PRED[30:], TRUTH[30:]) for band in bands}
    points = plots.plot_coverage_by_alpha(results).axes[0].lines[0].get_xydata()
    assert points.tolist() == [[alpha, results[alpha].coverage] for alpha in (0.1, 0.5)]
    with pytest.raises(TypeError, match="dict from each alpha"):
        plots.plot_coverage_by_alpha([*results.values()])
