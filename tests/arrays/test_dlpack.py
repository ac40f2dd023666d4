"""Other libraries' arrays arrive without a copy."""

import numpy as np
import pytest
import torch

import cpfast
from cpfast.arrays.convert import as_tensor


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_memory_is_shared():
    values = np.zeros((4, 6), np.float32)
    tensor = as_tensor(Foreign(values[:, ::2]), "pred")
    values[3, 4] = 7
    assert (tensor.data_ptr(), tensor[3, 2]) == (values.ctypes.data, 7)


def test_a_band_from_dlpack_equals_numpys():
    pred, truth = np.random.default_rng(0).normal(size=(2, 19, 5))
    band = cpfast.calibrate(Foreign(pred), Foreign(truth), 0.1)
    np.testing.assert_array_equal(band.radius, np.sort(abs(pred - truth), 0)[17])


@pytest.mark.cuda
@pytest.mark.hardware
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_arrays_on_a_gpu(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    arrays = np.random.default_rng(0).random((3, 19, 8), np.float32)
    pred, truth, scale = map(module.asarray, arrays)
    if pred.__dlpack_device__()[0] != 2:
        pytest.skip("this library has no GPU")
    address = pred.data.ptr if library == "cupy" else pred.unsafe_buffer_pointer()
    assert as_tensor(pred, "pred").data_ptr() == address

    band = cpfast.calibrate(pred, truth, 0.1, scale=scale, mask=scale[0] > 0.1)
    expected = cpfast.calibrate(*arrays[:2], 0.1, scale=arrays[2], mask=arrays[2, 0] > 0.1)
    np.testing.assert_array_equal(band.radius, expected.radius)
    assert band.evaluate(pred, arrays[1], scale=scale).coverage == pytest.approx(18 / 19)
    _, upper = band.interval(pred, scale=scale)
    assert isinstance(upper, module.ndarray if library == "cupy" else np.ndarray)
    np.testing.assert_array_equal(
        torch.from_dlpack(upper).cpu(), expected.interval(arrays[0], scale=arrays[2])[1]
    )
