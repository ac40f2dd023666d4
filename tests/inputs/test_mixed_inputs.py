"""Calls in which only some arguments have labels, and metadata as real files have it."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_array_equal

import cpfast

RNG = np.random.default_rng(0)
COORDS = {"init": np.arange(40), "lead": [1, 2], "lat": np.arange(8.0)}
PRED = xr.DataArray(RNG.normal(size=(40, 2, 8)), COORDS, [*COORDS], "t2m")
TRUTH = PRED + RNG.normal(size=PRED.shape) * np.arange(1, 9)
REVERSED = {"lat": slice(None, None, -1)}


@pytest.fixture
def opened(tmp_path):
    files = []

    def open_as_file(array):
        array.to_netcdf(path := tmp_path / f"{len(files)}.nc")
        files.append(cpfast.open_trajectories(path))
        return files[-1]

    yield open_as_file
    for file in files:
        file.close()


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
@pytest.mark.parametrize("max_memory", [None, "1MB"])
def test_plain_predictions_share_the_labels_of_their_truths(opened, kind, max_memory):
    band = cpfast.calibrate(opened(PRED), opened(TRUTH), 0.2)
    pred, truth = kind(PRED.isel(REVERSED).values[:, :, None].copy()), opened(TRUTH.isel(REVERSED))
    assert band.evaluate(pred, truth, max_memory=max_memory).coverage == 33 / 40

    pred, truth = kind(PRED.values[:, 0]), TRUTH[:, 0].to_pandas()
    strata, scale = pd.Series(np.arange(40) // 20), abs(truth) + 1
    plain = cpfast.calibrate(pred, truth.values, 0.2, strata=strata.values, scale=scale.values)
    band = cpfast.calibrate(
        pred, truth, 0.2, strata=strata[::-1], scale=scale.iloc[::-1, ::-1], max_memory=max_memory
    )
    assert_array_equal(band.radius[0], plain.radius[0])
    assert type(cpfast.scores(pred, truth)) is type(pred)
    assert cpfast.calibrate(pred[:, 0], truth[0.0], 0.2).dims is None


def test_a_plain_history_is_refused_where_its_forecasts_are_reordered(opened):
    history, truth = RNG.normal(size=(40, 1, 1, 8)), 2 * PRED + 0.01 * TRUTH
    fitted = cpfast.fit_scale(
        opened(PRED), opened(truth), "corrected", history=history, iterations=60
    )
    fitted.corrected(opened(PRED), history=history)
    with pytest.raises(ValueError, match="history has no labels"):
        fitted.corrected(opened(PRED.isel(REVERSED)), history=history[..., ::-1])


def test_a_table_of_text_is_refused_by_name():
    with pytest.raises(TypeError, match="calibrate: pred has dtype object"):
        cpfast.calibrate(pd.DataFrame({"a": ["x"] * 30}), pd.DataFrame({"a": [1.0] * 30}))


def test_bytes_state_a_unit_and_unknown_states_nothing():
    with pytest.raises(ValueError, match="units 'degC', but pred has 'K'"):
        cpfast.calibrate(PRED.assign_attrs(units=np.bytes_("K")), TRUTH.assign_attrs(units="degC"))
    cpfast.calibrate(
        PRED.assign_attrs(standard_name="unknown", units="unknown"),
        TRUTH.assign_attrs(standard_name="air_temperature", units="K"),
    )


def test_masks_and_weights_may_come_from_an_analysis():
    pred, truth = PRED.isel(lead=1), TRUTH.isel(lead=1)
    weights = (1 + pred.lat).assign_coords(lead=0)
    cpfast.calibrate(pred, truth, guarantee="average", weights=weights, mask=weights > 1)
    with pytest.raises(ValueError, match="'lead' differs"):
        cpfast.calibrate(pred, truth, scale=weights)


def test_two_scalar_levels_are_each_compared_with_their_own():
    pred = PRED.assign_coords(plev=500, model_level=60)
    cpfast.calibrate(pred, TRUTH.assign_coords(model_level=60).assign_coords(plev=500))
    with pytest.raises(ValueError, match="'plev' differs"):
        cpfast.calibrate(pred, TRUTH.assign_coords(plev=850, model_level=60))


@pytest.mark.parametrize("kind", ["members", "list", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_any_plain_forecast_follows_its_table_of_truths_into_the_order_of_the_band(kind):
    values = np.random.default_rng(0).normal(size=(40, 4, 3)) * [1, 10, 100]

    def given(columns):
        members = values[:, 1:, columns]
        truth = pd.DataFrame(values[:, 0, columns], columns=np.array([*"abc"])[columns])
        if kind == "members":
            return cpfast.Members(members), truth
        return [*members[:, 0]] if kind == "list" else torch.tensor(members[:, 0]).cuda(), truth

    pred, truth = given([0, 1, 2])
    band = cpfast.calibrate(pred if kind == "members" else values[:, 1], truth, 0.2)
    by_cell = band.evaluate(*given([2, 0, 1])).coverage_by_cell
    assert by_cell.to_dict() == dict.fromkeys("abc", 33 / 40)
