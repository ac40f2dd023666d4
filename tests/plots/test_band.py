import io

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure

import cpfast
from cpfast import plots
from cpfast.plots import plot_band
from test_every_option import OPTIONS, Case


def case(*field, **options):
    """A 75% band, and two forecasts with their truths."""
    rng = np.random.default_rng(0)
    pred = rng.normal(size=(21, *field))
    truth = pred + rng.normal(size=pred.shape)
    return cpfast.calibrate(pred[2:], truth[2:], 0.25, **options), pred[:2], truth[:2]


def layers(figure, title):
    """The values that are painted on the axes with this title, from the bottom up."""
    (ax,) = (ax for ax in figure.axes if ax.get_title() == title)
    assert all(isinstance(each, QuadMesh | PathCollection) for each in ax.collections)
    return [each.get_array().filled(np.nan) for each in ax.collections]


def texts(figure):
    labels = (each for ax in figure.axes for each in (ax.title, ax.xaxis.label, ax.yaxis.label))
    return {each.get_text() for each in labels}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_series_is_drawn_with_its_bounds_and_misses(device):
    band, pred, truth = case(30)
    lower, upper = (each[1] for each in band.interval(pred))
    missed = np.flatnonzero((truth[1] < lower) | (truth[1] > upper))
    given = (torch.tensor(each).to(device) for each in (pred, truth))
    figure = plot_band(band, *given, sample=1)
    (ax,) = figure.axes
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {*lower, *upper}
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_array_equal(lines["truth"].get_ydata(), truth[1])
    np.testing.assert_array_equal(lines["miss"].get_xdata(), missed)
    assert f"75% cell band: it misses {len(missed)} of the 30 truths" in figure.get_suptitle()


@pytest.mark.parametrize(("space", "cut"), [((6, 5), ()), ((6, 5, 4), (2,))])
def test_maps_show_the_chosen_lead_channel_and_slice(space, cut):
    band, pred, truth = case(4, 2, *space)
    figure = plot_band(band, pred, truth, leads=[1, 3], channel=1)
    lower, upper, actual = (each[0, 2, 1, :, :, *cut].T for each in (*band.interval(pred), truth))
    for name, wanted in {"lower bound": lower, "truth": actual, "upper bound": upper}.items():
        np.testing.assert_allclose(layers(figure, f"{name}, lead 3")[0], wanted)
    width, marks = layers(figure, "width, lead 3")
    np.testing.assert_allclose(width, upper - lower)
    np.testing.assert_array_equal(marks == 1, (actual < lower) | (actual > upper))


def test_a_cloud_is_seen_along_its_thinnest_axis():
    band, pred, truth = case(50, 2)
    points = np.random.default_rng(1).normal(size=(50, 3)) * [3, 0.1, 1]
    figure = plot_band(band, pred[0], truth[0], points=points, channel=1)
    drawn = figure.axes[2].collections[0]
    found = dict(zip(map(tuple, drawn.get_offsets().tolist()), drawn.get_array(), strict=True))
    assert found == dict(zip(map(tuple, points[:, ::2].tolist()), truth[0, :, 1], strict=True))


@pytest.mark.parametrize("strata", [None, [0, 1] * 10])
def test_a_mesh_is_drawn_at_its_own_points(strata):
    rng = np.random.default_rng(0)
    truth, points = ([rng.normal(size=(30 + i, 2)) for i in range(20)] for _ in range(2))
    pred = [0 * each for each in truth]
    band = cpfast.calibrate(pred, truth, 0.25, guarantee="average", strata=strata)
    upper = band.interval(pred, strata=strata)[1][3]
    missed = abs(truth[3]) > upper
    whole = plot_band(band, pred, truth, sample=3, points=points, leads=[2], strata=strata)
    alone = plot_band(band, pred[3], truth[3], points=points[3], channel=1, strata=strata and 1)
    for figure, lead in ((whole, ", lead 2"), (alone, "")):
        np.testing.assert_array_equal(figure.axes[0].collections[0].get_offsets(), points[3])
        np.testing.assert_array_equal(layers(figure, f"upper bound{lead}")[0], upper[:, 1])
        np.testing.assert_array_equal(layers(figure, f"width{lead}")[1] == 1, missed[:, 1])
    unplaced = plot_band(band, pred, truth, sample=3, strata=strata)
    assert f"misses {missed[:, 0].sum()} of the 33" in unplaced.get_suptitle()


ON_ONE_GRID = [
    key for key, each in OPTIONS.items() if not isinstance(each.keywords.get("truth"), dict | list)
]


@pytest.mark.parametrize("key", ON_ONE_GRID)
def test_with_every_option_the_misses_are_those_of_the_bounds(key, monkeypatch):
    shown = []
    for name in ("_draw_lines", "_draw_maps"):
        monkeypatch.setattr(plots.band, name, lambda view, _: shown.append(view) or Figure())
    case = Case(OPTIONS[key], "average" if "cell" in OPTIONS[key].refused else "cell")
    if case.guarantee in case.option.refused:
        case = Case(OPTIONS[key], "fraction")
    band, given = case.band(), case.samples(without=("mask", "weights", "clusters"))
    plot_band(band, **given, sample=40, channel=1, space=(3, 4))
    truth = given.pop("truth")[40][:, 1]
    lower, upper = (each[40][:, 1] for each in band.interval(**given))
    if period := OPTIONS[key].keywords.get("period"):
        truth = truth % period
    below, above, arc = truth < lower, truth > upper, (lower > upper) & bool(period)
    missed = np.where(arc, below & above, below | above)
    np.testing.assert_array_equal(shown[0].missed.ravel(), missed.ravel())
    np.testing.assert_array_equal(shown[0].upper.ravel(), upper.ravel())


def test_one_of_several_fields_is_drawn_under_its_key():
    (_, u, true_u), (_, p, true_p) = case(6, 5), case(8)
    pred, truth, scale = {"u": u, "p": p}, {"u": true_u, "p": true_p}, {"p": 1 + p**2}
    bands = cpfast.calibrate(pred, truth, 0.5, scale=scale)
    assert "u" in texts(plot_band(bands, pred))
    figure = plot_band(bands, pred, truth, field="p", scale=scale)
    bounds = (each["p"][0] for each in bands.interval(pred, scale=scale))
    drawn = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (set(drawn), figure.axes[0].get_ylabel()) == (set(np.ravel([*bounds])), "p")
    with pytest.raises(ValueError, match="field is 'v'"):
        plot_band(bands, pred, field="v")


def test_a_band_for_another_grid_says_that_it_has_no_guarantee():
    figure = plot_band(case(8)[0].regrid((16,)), np.zeros(16))
    assert figure.get_suptitle() == "75% cell band (no guarantee)"


def test_a_failed_forecast_is_a_miss_and_a_masked_cell_is_not():
    band, pred, truth = case(8, mask=np.arange(8) > 0)
    truth[:], pred[0, 3], truth[0, 4] = pred, np.nan, np.nan
    assert "1 of the 6 truths" in plot_band(band, pred, truth).get_suptitle()


@pytest.mark.parametrize("field", [(8,), (5, 4)])
@pytest.mark.parametrize(
    "options",
    [{"tails": "upper"}, {"guarantee": "joint"}, {"guarantee": "fraction", "fraction": 0.5}],
)
def test_other_bands_draw_without_a_truth(field, options):
    band, pred, _ = case(*field, **options)
    figure = plot_band(band, pred)
    figure.savefig(io.BytesIO(), dpi=10)
    assert figure.get_suptitle() == f"75% {band.guarantee} band"


def test_named_arrays_give_labels_and_units_which_stay_text():
    coords = {
        "lead": np.arange(1, 3).astype("m8[D]").astype("m8[ns]"),
        "lat": ("lat", np.arange(5.0), {"units": "degrees_north"}),
        "lon": np.arange(6.0),
    }
    values = np.random.default_rng(0).normal(size=(20, 2, 5, 6))
    truth = xr.DataArray(values, coords, ("init", *coords), "$\\bad{$", {"units": "K"})
    band, pred = cpfast.calibrate(0 * truth, truth, 0.25), xr.zeros_like(truth)
    figure = plot_band(band, pred.isel(init=3), truth.isel(init=3).transpose())
    figure.savefig(io.BytesIO(), dpi=10)
    assert texts(figure) >= {"lat (degrees_north)", "lon", "$\\bad{$ (K)"}
    np.testing.assert_array_equal(layers(figure, "truth, lead 2 days")[0], values[3, 1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sample": 2}, "sample is 2"),
        ({"channel": 2}, "channel is 2"),
        ({"leads": [4]}, "from 1 to 3"),
        ({"field": "u"}, "this band is for one"),
        ({"cut": 0}, "three space axes"),
        ({"points": np.zeros((7, 2))}, "points has shape"),
    ],
)
def test_bad_choices_are_refused(options, words):
    band, pred, _ = case(3, 2, 8)
    with pytest.raises(ValueError, match=words):
        plot_band(band, pred, **options)


def test_the_prediction_is_drawn_as_a_line_and_as_a_map():
    band, pred, truth = case(30)
    lines = {line.get_label(): line for line in plot_band(band, pred, truth).axes[0].lines}
    np.testing.assert_array_equal(lines["prediction"].get_ydata(), pred[0])
    band, pred, _ = case(6, 5)
    found = layers(plot_band(band, pred, space=(1, 2)), "prediction")[0]
    np.testing.assert_array_equal(found, pred[0].T)


def test_an_arc_through_zero_holds_the_truths_on_both_of_its_sides():
    band = cpfast.calibrate(np.zeros((19, 4)), np.full((19, 4), 20.0), period=360)
    figure = plot_band(band, np.full(4, 355.0), np.array([340.0, 10, 30, 180]))
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert (lines["miss"].get_ydata() % 360).tolist() == [30, 180]
