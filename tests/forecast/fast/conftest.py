import pytest

from cpfast.forecast.fast.capture import layouts
from cpfast.forecast.fast.timing import Remembered


@pytest.fixture(autouse=True)
def no_earlier_checks(monkeypatch):
    monkeypatch.setattr(layouts, "passed", Remembered())
