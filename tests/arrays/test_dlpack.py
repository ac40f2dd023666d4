"""Other libraries' arrays arrive without a copy."""

import numpy as np
import pytest
import torch

import cpfast
from cpfast.arrays.convert import as_tensor


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_memory_is_shared():
    values = np.zeros((4, 6), np.float32)
    tensor = as_tensor(Foreign(values[:, ::2]), "pred")
    values[3, 4] = 7
    assert (tensor.data_ptr(), tensor[3, 2]) == (values.ctypes.data, 7)


def test_negative_strides():
    values = np.arange(6.0)[::-1]
    assert as_tensor(Foreign(values), "pred").tolist() == [5, 4, 3, 2, 1, 0]


def test_bfloat16_which_numpy_lacks():
    values = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert as_tensor(Foreign(values), "pred").equal(values)
    assert cpfast.Transform.identity(ndim=1)(Foreign(values[None])).tolist() == [[1.5, -2]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("max_memory", [None, "64MB"])
def test_jax_on_all_its_devices(dtype, max_memory, monkeypatch):
    """XLA_FLAGS=--xla_force_host_platform_device_count=4 gives a CPU several."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "samples")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "samples"))
    errors = np.arange(1, 20)[:, None] * np.ones(mesh.size)
    truth = jax.device_put(jax.numpy.asarray(errors, dtype), sharding)
    assert (cpfast.calibrate(0 * truth, truth, 0.1, max_memory=max_memory).radius == 18).all()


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
    reversed_band = cpfast.calibrate(
        pred[::-1], [*truth][::-1], 0.1, scale=scale[::-1], mask=scale[0] > 0.1
    )
    np.testing.assert_array_equal(reversed_band.radius, expected.radius)
    assert band.evaluate(pred, arrays[1], scale=scale).coverage == pytest.approx(18 / 19)
    _, upper = band.interval(pred, scale=scale)
    assert isinstance(upper, module.ndarray if library == "cupy" else np.ndarray)
    np.testing.assert_array_equal(
        torch.from_dlpack(upper).cpu(), expected.interval(arrays[0], scale=arrays[2])[1]
    )


@pytest.mark.cuda
@pytest.mark.hardware
def test_cupys_managed_memory_on_the_last_card():
    cupy = pytest.importorskip("cupy")
    values = np.random.default_rng(0).normal(size=(2, 19, 8))
    last = cupy.cuda.Device(torch.cuda.device_count() - 1)
    with last, cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        pred, truth = map(cupy.asarray, values)
    scores = cpfast.scores(pred, truth)
    assert scores.device == last
    np.testing.assert_array_equal(scores.get(), abs(values[0] - values[1]))
