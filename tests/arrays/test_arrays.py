"""Any array that a user has gives the same band, and comes back as its own kind."""

import numpy as np
import pytest
import torch

import cpfast
from processes import run_python

pytestmark = pytest.mark.filterwarnings("error")

PRED, TRUTH = np.random.default_rng(0).normal(size=(2, 30, 3, 4, 5)).astype(np.float32)
RADIUS = np.sort(np.abs(PRED - TRUTH), axis=0)[29]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "fortran": np.asfortranarray,
    "big-endian": lambda array: array.astype(">f4"),
    "reversed": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "sliced": lambda array: np.concatenate([array, array], axis=1)[:, :3],
    "stepped": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "read-only": read_only,
    "unaligned": in_records,
    "masked": np.ma.masked_array,
    "tensor": torch.tensor,
    "gradients": lambda array: torch.tensor(array, requires_grad=True) * 1,
    "channels-last": lambda array: torch.tensor(array).to(memory_format=torch.channels_last),
    "negated-view": lambda array: torch.tensor(array * -1j).conj().imag,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_layout_gives_the_same_results(form):
    pred, truth = form(PRED), form(TRUTH)
    band = cpfast.calibrate(pred, truth)
    results = [band.radius, *band.interval(pred), cpfast.scores(pred, truth)]
    for result in results:
        assert type(result) is (torch.Tensor if torch.is_tensor(pred) else np.ndarray)
        assert not getattr(result, "requires_grad", False)
    expected = [RADIUS, PRED - RADIUS, PRED + RADIUS, np.abs(PRED - TRUTH)]
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, values, atol=2e-6)
    assert band.evaluate(pred, truth).coverage == 1
    assert (pred.tolist(), truth.tolist()) == (PRED.tolist(), TRUTH.tolist())


def test_a_band_serves_the_other_kind_of_array_and_a_single_field():
    band = cpfast.calibrate(PRED, TRUTH)
    lower, _ = band.interval(torch.from_numpy(PRED[0]))
    assert torch.equal(lower, torch.from_numpy(band.interval(PRED)[0][0]))


def test_evaluate_agrees_with_float32_bounds_on_float64_truths():
    band = cpfast.calibrate(PRED, TRUTH)
    upper = band.interval(PRED)[1].astype(np.float64)
    assert band.evaluate(PRED, upper).coverage == 1
    assert band.evaluate(PRED, np.nextafter(upper, np.inf)).coverage == 0


def test_a_scale_and_a_mask_broadcast():
    scale, mask = np.arange(1, 4, dtype=np.float32)[:, None, None], np.eye(4, 5) == 0
    radius = cpfast.calibrate(PRED, TRUTH, scale=scale, mask=mask).radius
    np.testing.assert_array_equal(radius, np.where(mask, RADIUS / scale, np.nan))
    assert cpfast.calibrate(PRED, TRUTH, scale=2.0).radius.dtype == np.float32


def test_a_band_as_a_std():
    np.testing.assert_allclose(cpfast.calibrate(PRED, TRUTH).std(), RADIUS / 1.959964, rtol=1e-6)
    scaled = cpfast.calibrate(PRED, TRUTH, scale=2.0).std(scale=np.full(PRED.shape, 4.0))
    np.testing.assert_allclose(scaled[7], 2 * RADIUS / 1.959964, rtol=1e-6)
    with pytest.raises(ValueError, match="symmetric 'cell'"):
        cpfast.calibrate(PRED, TRUTH, guarantee="joint").std()


@pytest.mark.parametrize(
    "pred",
    [
        None,
        "field",
        PRED * 1j,
        torch.tensor(PRED * 1j),
        torch.tensor(PRED).to_sparse(),
        [[1], [1, 2]],
    ],
)
def test_what_is_no_real_array_is_refused(pred):
    with pytest.raises(TypeError, match="calibrate: pred is a"):
        cpfast.calibrate(pred, TRUTH)


def test_other_misfits_are_named():
    with pytest.raises(TypeError, match="mask has dtype"):
        cpfast.calibrate(PRED, TRUTH, mask=PRED)
    with pytest.raises(ValueError, match="pred is on meta and truth is on cpu"):
        cpfast.calibrate(torch.empty(PRED.shape, device="meta"), torch.from_numpy(TRUTH))
    with pytest.raises(ValueError, match=r"calibrated with the field \(3, 4, 5\)"):
        cpfast.calibrate(PRED, TRUTH).interval(PRED[:, :1])


def test_importing_cpfast_is_light():
    heavy = {"neuralop", "matplotlib", "sklearn", "scipy", "xarray", "wandb"}
    code = f"import sys; from cpfast import *; print(sorted({heavy} & set(sys.modules)))"
    assert run_python(code).stdout.strip() == "[]"
