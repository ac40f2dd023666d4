"""Things that users really do, which must not change a band."""

import numpy as np
import pytest
import torch

import cpfast

PRED, TRUTH = np.random.default_rng(0).normal(size=(2, 40, 3))
FILLED = np.ma.masked_greater(np.r_[1.0:21, [9.97e36] * 5][:, None], 1e30)


def test_masks_survive_a_list_of_masked_arrays():
    assert cpfast.calibrate(np.zeros((25, 1)), list(FILLED), 0.1).radius == 19


def test_masks_survive_a_netcdf_variable(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "truth.nc", "w") as file:
        file.createDimension("sample", 25)
        file.createVariable("u", "f4", "sample", fill_value=999)[:] = FILLED[:, 0]
        assert cpfast.calibrate(np.zeros(25), file["u"], 0.1).radius == 19


def test_a_mask_with_a_broadcast_sample_axis_stays_with_the_band():
    options = {"guarantee": "joint", "mask": np.array([[True, False, True]])}
    streamed = cpfast.Calibrator(max_samples=40, **options).update(PRED, TRUTH)
    given_late = cpfast.Calibrator(max_samples=40, guarantee="joint")
    given_late.update(PRED, TRUTH, mask=options["mask"])
    for band in (cpfast.calibrate(PRED, TRUTH, **options), streamed.band(), given_late.band()):
        assert np.isnan(band.interval(PRED[0])[0]).tolist() == [False, True, False]


def test_batches_of_one_keep_their_own_masks():
    mask, calibrator = np.abs(TRUTH) < 1.5, cpfast.Calibrator(max_samples=40)
    for i in range(40):
        calibrator.update(PRED[i : i + 1], TRUTH[i : i + 1], mask=mask[i : i + 1])
    assert (calibrator.band().radius == cpfast.calibrate(PRED, TRUTH, mask=mask).radius).all()


@pytest.mark.parametrize("guarantee", ["cell", "average"])
def test_a_state_outlives_inference_mode(guarantee):
    pred, truth = torch.from_numpy(PRED), torch.from_numpy(TRUTH)
    first, second = (cpfast.Calibrator(max_samples=40, guarantee=guarantee) for _ in range(2))
    with torch.inference_mode():
        first.update(pred[:20], truth[:20])
        online = cpfast.OnlineBand(cpfast.calibrate(pred, truth))
        online.issue(pred[0])
    first.merge(second.update(pred[20:30], truth[20:30])).update(pred[30:], truth[30:])
    assert first.band().radius.equal(cpfast.calibrate(pred, truth, guarantee=guarantee).radius)
    online.observe(truth[0])
    assert online.time == 1


def test_changing_a_radius_leaves_the_band_alone():
    band = cpfast.calibrate(PRED, TRUTH)
    radius = band.radius
    radius *= 0
    assert (band.radius > 0).all()


def test_axes_may_come_as_a_set(tmp_path):
    cpfast.Calibrator(max_samples=40, guarantee="joint", over={1}).save(tmp_path / "state.h5")
    band = cpfast.Calibrator.load(tmp_path / "state.h5").update(PRED, TRUTH).band()
    assert band.radius == cpfast.calibrate(PRED, TRUTH, guarantee="joint").radius


def test_weights_too_far_apart_to_count_are_refused():
    weights, data = np.r_[1, [1e-9] * 5000], np.ones((20, 5001))
    with pytest.raises(ValueError, match="weights range from 1e-09 to 1"):
        cpfast.calibrate(data, data, guarantee="fraction", fraction=0.25, weights=weights)


def test_difficulty_bins_count_failed_forecasts_as_misses():
    band, failing = cpfast.calibrate(PRED, TRUTH, guarantee="average"), PRED.copy()
    failing[:20] = np.nan
    bins = cpfast.coverage_by_difficulty(band, failing, TRUTH, bins=4)
    assert bins.entries.tolist() == [60, 60]
    assert bins.coverage.tolist() == [pytest.approx(2 * band.evaluate(failing, TRUTH).coverage), 0]
