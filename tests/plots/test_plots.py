import io

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from cpfast import plots
from cpfast.forecast import Epoch
from cpfast.metrics import gaussian_metrics


def forecast(*shape):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=shape)
    return truth + rng.normal(size=shape) / 4, rng.uniform(0.1, 0.3, shape), truth


@pytest.mark.parametrize("space", [(6, 4), (6, 4, 3)])
def test_maps_show_the_chosen_frames_on_shared_scales(space):
    mean, std, truth = forecast(4, 2, *space)
    truth[:, :, 0, 0] = np.nan
    figure = plots.plot_rollout(mean, std, truth, channel=1, leads=[1, 4], error_limit=3)
    figure.savefig(io.BytesIO(), dpi=20)
    images = [image for ax in figure.axes for image in ax.images]
    frame = (3, 1) if len(space) == 2 else (3, 1, ..., 1)
    shown = [truth, mean, np.abs(mean - truth), std]
    for image, values in zip(images[1::2], shown, strict=True):
        expected = np.where(np.isnan(truth), np.nan, values)[frame].T
        np.testing.assert_array_equal(image.get_array().filled(np.nan), expected)
    assert len({image.get_clim() for image in images[:4]}) == 1
    assert {image.get_clim() for image in images[4:]} == {(0, 3)}


def test_one_space_axis_is_drawn_as_lines():
    mean, std, truth = (torch.tensor(x) for x in forecast(2, 1, 9))
    last = plots.plot_rollout(mean, std, truth).axes[1]
    np.testing.assert_array_equal(
        [line.get_ydata() for line in last.lines], [truth[1, 0], mean[1, 0]]
    )


@pytest.mark.parametrize(
    ("shape", "dims", "options", "maps"),
    [
        ((2, 6, 5), None, {}, True),
        ((2, 3, 5), ("lead", "lat", "lon"), {}, True),
        ((2, 3, 5), None, {}, False),
        ((2, 6, 5), None, {"channel": 0}, False),
        ((2, 6, 5), ("lead", "channel", "x"), {}, False),
    ],
)
def test_a_rollout_needs_no_channel_axis(shape, dims, options, maps):
    arrays = mean, _, truth = forecast(*shape)
    if dims:
        arrays = [pytest.importorskip("xarray").DataArray(x, dims=dims) for x in arrays]
    last = plots.plot_rollout(*arrays, **options).axes[1]
    if maps:
        np.testing.assert_array_equal(last.images[0].get_array(), truth[1].T)
    else:
        np.testing.assert_array_equal(last.lines[1].get_ydata(), mean[1, 0])


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 5), {}, "must be one sample"),
        ((2, 1, 5), {"channel": 1}, "channel is 1"),
        ((2, 1, 5), {"leads": [3]}, "from 1 to 2"),
        ((2, 1, 5), {"leads": [0]}, "at least 1"),
    ],
)
def test_bad_rollouts(shape, options, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_rollout(*forecast(*shape), **options)


def test_intervals_are_ordered_and_count_their_misses():
    mean, std, truth = forecast(5, 8)
    truth[0] = np.nan
    ax = plots.plot_intervals(mean, std, truth).axes[0]
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), np.sort(truth[1:], axis=None))
    misses = np.sum(np.abs(mean - truth) > 1.959964 * std)
    assert f"95% interval misses ({misses})" in ax.get_legend_handles_labels()[1]


def test_calibration_is_drawn_on_the_user_s_axes():
    metrics = gaussian_metrics(*forecast(50, 8))
    figure = Figure()
    ax = figure.add_subplot()
    assert plots.plot_calibration(metrics, ax=ax) is figure
    curves = [line.get_ydata() for line in ax.lines[1:]]
    np.testing.assert_array_equal(curves, [metrics.observed, metrics.recalibrated])


def test_coverage_by_lead():
    left, right = plots.plot_coverage({"a": [0.9, 0.8]}, {"a": torch.tensor([1, 2])}).axes
    assert left.lines[0].get_xydata().tolist() == [[1, 0.9], [2, 0.8]]
    assert right.lines[0].get_xydata().tolist() == [[1, 1], [2, 2]]
    with pytest.raises(ValueError, match="same methods"):
        plots.plot_coverage({"a": [1]}, {"b": [1]})


def test_training_marks_the_snapshots():
    epochs = [Epoch(i, 1 / i, 2 / i, 0.01, i % 2 == 0) for i in range(1, 5)]
    figure = plots.plot_training(epochs)
    figure.savefig(io.BytesIO(), dpi=20)
    training, validation, *marks = figure.axes[0].lines
    assert (training.get_ydata()[-1], validation.get_ydata()[-1]) == (0.25, 0.5)
    assert [mark.get_xdata()[0] for mark in marks] == [2, 4]


def test_names_are_shown_as_text():
    series = {name: [0.9, 0.8] for name in (r"$\bad{$", "_base", "a\x1b[2J")}
    figure = plots.plot_coverage(series, series)
    figure.savefig(io.BytesIO())
    shown = [text.get_text() for text in figure.legends[0].get_texts()]
    assert shown == [r"$\bad{$", "_base", r"a\x1b[2J", "target"]
