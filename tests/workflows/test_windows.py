"""Sliding windows, as `calibrate_model` finds them."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.signal import lfilter
from torch.utils.data import DataLoader

import cpfast

PERSISTENCE = torch.nn.Identity()


def windows(lengths):
    """Of 3 frames, from trajectories whose steps are slow to change."""
    rng = np.random.default_rng(0)
    runs = [
        lfilter([1], [1, -0.9], rng.normal(size=(n + 2, 1, 12)), axis=0).cumsum(0) for n in lengths
    ]
    cut = [torch.tensor(run).unfold(0, 3, 1).movedim(-1, 1) for run in runs]
    return torch.cat(cut), np.repeat(np.arange(len(lengths)), lengths)


def by_hand(samples, alpha, **options):
    return cpfast.calibrate(samples[:, [0, 0]], samples[:, 1:], alpha, **options)


def by_model(samples, alpha, shuffle=False, **options):
    loader = DataLoader(samples, 7, shuffle, generator=torch.Generator().manual_seed(0))
    return cpfast.calibrate_model(PERSISTENCE, loader, alpha, history=1, **options)


def test_the_windows_of_two_trajectories_are_two_clusters():
    with pytest.warns(UserWarning, match="at least 19 clusters, so with 2 observed"):
        assert by_model(windows([30, 30])[0], 0.05).radius.isinf().all()


@pytest.mark.parametrize("shuffle", [False, True])
def test_found_clusters_give_the_band_of_named_ones(shuffle):
    samples, runs = windows([5] * 12)
    assert by_model(samples, 0.2, shuffle).radius.equal(by_hand(samples, 0.2, clusters=runs).radius)


def test_named_clusters_are_final_and_exact():
    samples, runs = windows([2, 9, 4, 3, 7, 1, 5])
    for labels in (runs, np.arange(len(runs))):
        wanted = by_hand(samples, 0.3, clusters=labels).radius
        assert by_model(samples, 0.3, clusters=labels).radius.equal(wanted)


def test_separate_samples_keep_the_plain_band_though_they_are_sorted_and_start_from_rest():
    samples = windows([1] * 80)[0] * torch.arange(1, 81).view(-1, 1, 1, 1)
    samples[:, 0] = 0
    assert repr(band := by_model(samples, 0.1)) == repr(plain := by_hand(samples, 0.1))
    assert band.radius.equal(plain.radius)


def test_one_trajectory_and_a_dated_file_are_in_time_order(tmp_path):
    samples = windows([100])[0]
    days = {"init": pd.date_range("2020-01-01", periods=100)}
    dated = xr.DataArray(samples, days, ("init", "lead", "channel", "x"), "u")
    dated[np.random.default_rng(0).permutation(100)].to_netcdf(tmp_path / "u.nc")
    wanted = cpfast.calibrate(dated[:, [0, 0]], dated[:, 1:], 0.2)
    from_file = cpfast.calibrate_model(PERSISTENCE, tmp_path / "u.nc", 0.2, history=1)
    for band in (by_model(samples, 0.2), by_model(samples, 0.2, shuffle=True), from_file):
        assert "about 80%" in repr(band)
        np.testing.assert_allclose(band.radius, wanted.radius, 1e-5)
