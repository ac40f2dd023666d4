"""The compiled CUDA module, as far as it can be checked without a GPU."""

import pytest
import torch

from cpfast.kernels.backends import cuda_module, why_unusable


@pytest.fixture(scope="module")
def module():
    return cuda_module() or pytest.skip("built without CUDA")


def test_it_says_what_it_was_built_for(module):
    assert module.architectures()
    assert module.runtime_version() >= 12_000
    assert module.plan("select", 1000, 40_960, depth=50)["algorithm"] == "top"


def test_without_a_driver_it_says_so_and_launches_nothing(module):
    if module.driver_version():
        pytest.skip("there is a driver")
    assert why_unusable(0) == "no NVIDIA driver was found. Install one"
    values = torch.ones(1, 1)
    source = (1, 1, 0, 0, [(values.data_ptr(), 0, 1, 1), *[(0, 0, 0, 0)] * 4])
    with pytest.raises(RuntimeError, match="CUDA failed"):
        module.scores((0, 0, None, "auto", {}), source, values.data_ptr())
