from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from scipy.signal import resample

from cpfast.data import generate_navier_stokes, navier_stokes, open_trajectories

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"resolution": 16, "solve_resolution": 16, "frames": 3, "device": "cpu"}
STORED = {"resolution": 8, "solve_resolution": 8, "frames": 3, "viscosity": 1e-5, "seed": 7}
pytestmark = pytest.mark.filterwarnings("ignore:.*does not resolve")


def test_samples_are_the_solver_s_frames(tmp_path):
    data = generate_navier_stokes(tmp_path / "a.h5", 3, seed=5, viscosity=1e-3, **SMALL)
    initial = navier_stokes.random_vorticity(range(3), 16, seed=5)
    exact = navier_stokes.solve(initial, 3, viscosity=1e-3, steps_per_frame=64)
    np.testing.assert_allclose(data[:, :, 0], exact, atol=1e-4)
    assert data.shape == (3, 3, 1, 16, 16)
    assert data.channels == ("vorticity",)
    assert data.metadata.items() >= {"equation": "navier_stokes", "seed": 5, "frames": 3}.items()


def test_a_sample_depends_on_its_seed_and_not_on_the_count(tmp_path):
    few, many, other = (
        generate_navier_stokes(tmp_path / f"{n}.h5", n, seed=seed, **SMALL)[:]
        for n, seed in [(1, 0), (130, 0), (2, 1)]
    )
    assert torch.equal(few, many[:1])
    assert len(torch.cat([many, other])[:, 0, 0, 0].unique(dim=0)) == 132


def test_a_finer_solution_is_subsampled(tmp_path):
    fine = generate_navier_stokes(tmp_path / "a.h5", 2, **SMALL)
    coarse = generate_navier_stokes(
        tmp_path / "b.h5", 2, resolution=8, solve_resolution=16, frames=3
    )
    np.testing.assert_allclose(coarse[:], fine[..., ::2, ::2], atol=1e-5)


@pytest.mark.parametrize(
    ("grid", "viscosity", "resolved"), [(24, 1e-5, False), (24, 3e-3, True), (48, 1e-4, True)]
)
def test_it_warns_where_a_finer_solve_differs(tmp_path, recwarn, grid, viscosity, resolved):
    options = {"frames": 6, "viscosity": viscosity}
    data = generate_navier_stokes(
        tmp_path / "a.h5", 2, resolution=grid // 2, solve_resolution=grid, device="cpu", **options
    )
    initial = navier_stokes.random_vorticity(range(2), grid).numpy()
    initial = resample(resample(initial, 96, axis=1), 96, axis=2).astype(np.float32)
    fine = navier_stokes.solve(initial, **options)[:, -1, :: 192 // grid, :: 192 // grid]
    assert ((data[:, -1, 0] - fine).norm() < 0.02 * fine.norm()) == resolved
    warned = [each for each in recwarn if f"{grid} × {grid} does not resolve" in str(each.message)]
    assert [each.filename for each in warned] == [__file__] * (not resolved)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "grid"), [({}, 64), ({"resolution": 8, "frames": 4, "viscosity": 5e-5}, 48)]
)
def test_the_default_grid_resolves_the_flow(tmp_path, options, grid):
    data = generate_navier_stokes(tmp_path / "a.h5", 1, device="cpu", **options)
    settings, (frames, _, side, _) = data.metadata, data.shape[1:]
    assert settings["solve_resolution"] == grid
    initial = navier_stokes.random_vorticity([0], grid).numpy()
    initial = resample(resample(initial, 96, axis=1), 96, axis=2).astype(np.float32)
    fine = navier_stokes.solve(initial, frames, viscosity=settings["viscosity"])[0, -1].numpy()
    fine = resample(resample(fine, 192, axis=0), 192, axis=1)[:: 192 // side, :: 192 // side]
    assert np.linalg.norm(data[0, -1, 0].numpy() - fine) < 0.02 * np.linalg.norm(fine)


def test_a_file_of_unresolved_flow_warns_whenever_it_is_reused(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="16 × 16 does not resolve"):
            generate_navier_stokes(tmp_path / "a.h5", 2, viscosity=1e-5, **SMALL).close()


def test_the_file_is_reused_only_with_equal_settings(tmp_path):
    path = tmp_path / "a.h5"
    generate_navier_stokes(path, 2, **SMALL)
    written = path.stat().st_ino, path.stat().st_mtime_ns
    generate_navier_stokes(path, np.int64(2), overwrite=True, **SMALL)
    with pytest.raises(FileExistsError, match=r"seed=0 \(not 1\).*overwrite=True"):
        generate_navier_stokes(path, 2, seed=1, **SMALL)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == written
    assert generate_navier_stokes(path, 2, seed=1, overwrite=True, **SMALL).metadata["seed"] == 1


def test_another_file_is_kept(tmp_path):
    path = tmp_path / "a.h5"
    path.write_text("notes")
    with pytest.raises(FileExistsError, match="cannot be read"):
        generate_navier_stokes(path, 2, **SMALL)
    assert path.read_text() == "notes"


def test_an_interrupt_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    path = tmp_path / "a.h5"
    before = generate_navier_stokes(path, 2, **SMALL)[:]

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(navier_stokes, "solve", interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate_navier_stokes(path, 3, overwrite=True, **SMALL)
    assert list(tmp_path.iterdir()) == [path]
    assert torch.equal(open_trajectories(path)[:], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples is 0"),
        ({"samples": 2**40}, "past the limit"),
        ({"frames": 10**5, "solve_resolution": 4096}, r"100,000 frames .* of .* GiB of memory"),
        ({"frames": 10**6, "solve_resolution": 4096}, "GiB of memory"),
        ({"samples": 10**9, "resolution": 256, "solve_resolution": None}, "GiB of free disk"),
        ({"resolution": 2}, "resolution is 2"),
        ({"resolution": 8192, "solve_resolution": None}, "at most 4096"),
        ({"solve_resolution": 24}, "multiple of resolution"),
        ({"viscosity": float("nan")}, "viscosity is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "abacus"}, "device is 'abacus'"),
    ],
)
def test_bad_settings_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        generate_navier_stokes(tmp_path / "a.h5", **({"samples": 1} | SMALL | options))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_serves_as_a_cache(tmp_path, version, monkeypatch):
    stored = (FIXTURES / f"trajectories-v{version}.h5").read_bytes()
    (path := tmp_path / "a.h5").write_bytes(stored)
    monkeypatch.delattr(navier_stokes, "solve")
    for overwrite in (False, True):
        data = generate_navier_stokes(path, 2, overwrite=overwrite, **STORED)
        assert data.shape == (2, 3, 1, 8, 8)
    assert path.read_bytes() == stored


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_opens_and_its_seed_still_gives_its_values(tmp_path, version):
    stored = open_trajectories(FIXTURES / f"trajectories-v{version}.h5")
    assert stored.shape == (2, 3, 1, 8, 8)
    assert stored.axes == ("sample", "time", "channel", "x", "y")
    assert stored[1, 2, 0, 3, :2].tolist() == pytest.approx([-0.20571, -0.415956], abs=1e-6)
    again = generate_navier_stokes(tmp_path / "a.h5", 2, **STORED)
    assert again.metadata == stored.metadata
    np.testing.assert_allclose(again[:], stored[:], atol=1e-5)


def test_a_newer_version_is_refused(tmp_path):
    path = tmp_path / "a.h5"
    generate_navier_stokes(path, 1, **SMALL).close()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(ValueError, match=r"a.h5 has trajectories format version 3.*Upgrade"):
        open_trajectories(path)
