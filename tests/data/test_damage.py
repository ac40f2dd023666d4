"""Generated trajectories are checked chunk by chunk, as they are read."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from cpfast import generate_navier_stokes, open_trajectories
from cpfast.storage import digests

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = {"resolution": 8, "frames": 3, "device": "cpu"}


def flipped(whole, bit):
    changed = bytearray(whole)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


@pytest.mark.parametrize("chunk_bytes", [100, 768])
def test_a_read_checks_the_chunks_that_it_touches(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(digests, "_CHUNK_BYTES", chunk_bytes)
    with generate_navier_stokes(path := tmp_path / "a.h5", 4, **SETTINGS) as data:
        expected = data[:]
    with h5py.File(path) as file:
        start = file["vorticity"].id.get_offset()
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in [0, expected.numel() - 1, *rng.integers(expected.numel(), size=20)]:
        path.write_bytes(flipped(whole, 8 * (start + 4 * int(place))))
        index = tuple(map(int, np.unravel_index(place, expected.shape)))
        with open_trajectories(path) as data:
            other = (index[0] + 2) % 4
            assert torch.equal(data[other], expected[other])
            for touching in (index, (slice(None), *index[1:]), (..., index[-1]), index[:2]):
                with pytest.raises(ValueError, match="is damaged"):
                    data[touching]


def test_damage_after_a_read_is_found(tmp_path):
    with generate_navier_stokes(path := tmp_path / "a.h5", 2, **SETTINGS) as data:
        whole = path.read_bytes()
        path.write_bytes(flipped(whole, 8 * whole.index(data[1].numpy().tobytes())))
        os.utime(path, (0, 0))  # A file system's clock may not have moved yet.
        with pytest.raises(ValueError, match="has changed"):
            data[1]
    with pytest.raises(ValueError, match="is damaged"):
        open_trajectories(path)[1]


def test_overwrite_replaces_a_damaged_cache(tmp_path):
    expected = generate_navier_stokes(path := tmp_path / "a.h5", 2, **SETTINGS)[:]
    whole = path.read_bytes()
    path.write_bytes(flipped(whole, 8 * whole.index(expected[1].numpy().tobytes())))
    assert torch.equal(generate_navier_stokes(path, 2, overwrite=True, **SETTINGS)[:], expected)


def test_the_settings_of_version_1_must_fit_its_values(tmp_path):
    whole = (FIXTURES / "trajectories-v1.h5").read_bytes()
    (path := tmp_path / "a.h5").write_bytes(whole.replace(b'"frames": 3', b'"frames": 7'))
    with pytest.raises(
        ValueError, match=r"damaged: its settings call for vorticity \[2, 7, 8, 8\]"
    ):
        open_trajectories(path)
