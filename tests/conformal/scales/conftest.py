import pytest

from cpfast.fits import network, space
from cpfast.fits.corrected import training


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(network, "_STEPS", 40)
    monkeypatch.setattr(network, "_BATCH", 256)
    monkeypatch.setattr(space, "_CPU_BATCH_CELLS", 2**12)
    monkeypatch.setattr(space, "_ROW_ENTRIES", 64)
    monkeypatch.setattr(training, "_MOST_ITERATIONS", 12)
    monkeypatch.setattr(training, "_MOST_FRAMES", 8)
    monkeypatch.setattr(training, "_CHECKS", 2)
