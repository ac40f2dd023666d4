import pytest


@pytest.fixture(autouse=True)
def _short_loops(monkeypatch):
    """Every torch call is slow on the stand-in, and later steps of a loop repeat its first."""
    monkeypatch.setattr("cpfast.fits.network._STEPS", 8)
    monkeypatch.setattr("cpfast.fits.corrected.training._MOST_ITERATIONS", 4)
    monkeypatch.setattr("cpfast.fits.space._GPU_BATCH_CELLS", 2**15)
    monkeypatch.setattr("cpfast.data.navier_stokes._Flow.stable_steps", lambda *_: 4)
