import pytest

from kernel_support import emulated_module


@pytest.fixture(scope="session")
def emulated():
    return emulated_module()


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    """Every torch call is slow on the stand-in, and a fit's later steps repeat its first."""
    monkeypatch.setattr("cpfast.fits.network._STEPS", 40)
