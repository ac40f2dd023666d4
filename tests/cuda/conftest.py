import os
import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def emulator_folder():
    default = Path(__file__).parents[2] / "build" / "emulator"
    folder = Path(os.environ.get("CPFAST_EMULATOR_DIR", default))
    if not (folder / "emulator_examples").exists():
        pytest.skip("no emulator; build with CPFAST_EMULATOR=ON")
    return folder


@pytest.fixture(scope="session")
def emulated(emulator_folder):
    sys.path.append(str(emulator_folder))
    return import_module("_emulated")


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    """Every torch call is slow on the stand-in, and a fit's later steps repeat its first."""
    monkeypatch.setattr("cpfast.fits.network._STEPS", 40)
