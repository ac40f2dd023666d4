"""The example of hot spots with a fallback to the solver, on the public FNO."""

from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_fno_and_the_solver_find_the_hot_spots(public_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import hot_spots

    maps, accepted, truth = hot_spots.hot_spots(public_data, tmp_path)
    hot = truth > hot_spots.HOT
    assert 0 < accepted.sum() < len(accepted)
    assert (maps != hot)[~accepted].sum() <= 2  # The solver starts again from a rounded frame.
    assert (hot & ~maps).sum() < 0.02 * hot.sum()
    assert maps[accepted].float().mean() < 0.5
