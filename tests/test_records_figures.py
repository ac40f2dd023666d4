"""What docs/figures/records.md says of an ensemble and of another grid."""

import runpy
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.neuraloperator2]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "records.py"))


def test_bands_cover_a_real_ensemble_in_each_season(script, public_data):
    with pytest.warns(UserWarning, match="found nothing"):
        results = script["ensemble_bands"](*script["hindcast"](public_data))
    assert {"SON", "DJF", "MAM"} < results.keys()
    assert all(abs(result.coverage - 0.9) < 0.03 for result in results.values())


def test_a_regridded_band_covers_a_little_less(script, public_data):
    coarse, fine = script["darcy_bands"](public_data).values()
    assert 0.8 < fine.coverage < coarse.coverage
