import gc
import os
import sys
from importlib.metadata import version
from pathlib import Path

# Idle OpenMP threads that spin starve the other test workers. Must be set before torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# On the tests' small arrays a second thread only costs time. See `two_threads`.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Containers often turn the bytecode cache off, and then every process compiles torch anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.dont_write_bytecode = False
    sys.pycache_prefix = str(Path(__file__).parents[1] / "build" / "pycache")
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernel_support import Backend, backend_params, emulated_module
from stand_in import stand_in_gpu

settings.register_profile(
    "cpfast",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("cpfast")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests live to the end, so the garbage collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that docs/index.md describes."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CPFAST_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no public data; set CPFAST_TEST_DATA to its folder")
    return folder


@pytest.fixture
def stand_in():
    """The ledger of a stand-in GPU, which lasts as long as the test."""
    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a GPU")
    with stand_in_gpu(emulated_module()) as ledger:
        yield ledger


@pytest.fixture(autouse=True)
def gpu(request):
    """Gives the tests marked `cuda` a stand-in where there is no GPU."""
    if request.node.get_closest_marker("cuda"):
        if torch.cuda.is_available():
            return
        if request.node.get_closest_marker("hardware"):
            pytest.skip("needs a real GPU")
        request.getfixturevalue("stand_in")


def pytest_runtest_setup(item):
    if item.get_closest_marker("neuraloperator2") and version("neuraloperator") < "2":
        pytest.skip("needs neuraloperator 2")


@pytest.fixture
def two_threads():
    """So that the kernels divide their work."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=backend_params())
def backend(request, gpu, two_threads):
    """Sends the kernels' work to each implementation in turn."""
    chosen = Backend.named(request.param)
    with chosen.forced():
        yield chosen
