from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpfast.cli.study import study
from cpfast.data import open_trajectories
from cpfast.study.experiment import Experiment
from cpfast.study.settings import PRESETS, Settings
from cpfast.study.splits import SPLITS, draw_splits, fit_settings
from cpfast.study.symmetry import choose_transforms

SMALL = Settings(train=4, validation=1, calibration=3, test=2, alpha=0.25, history=1, steps=2)


@pytest.fixture
def splits_of(tmp_path):
    def draw(values):
        np.save(tmp_path / "u.npy", values)
        axes = ["sample", "time", "channel", *"xyz"[: values.ndim - 3]]
        with open_trajectories(tmp_path / "u.npy", axes=axes) as data:
            return draw_splits(data, SMALL)

    return draw


def test_every_setting_is_a_flag():
    assert {field.name for field in fields(Settings)} <= {option.name for option in study.params}


@given(samples=st.integers(30, 2000), frames=st.integers(2, 40))
def test_settings_shrink_to_the_data_and_say_so(samples, frames):
    wanted = PRESETS["cpu"]
    fitted, notes = fit_settings(wanted, (samples, frames, 1, 8))
    assert fitted.trajectories == min(samples, wanted.trajectories)
    assert fitted.history + fitted.steps == min(frames, 20)
    assert min(fitted.train, fitted.validation, fitted.history, fitted.steps) >= 1
    assert fitted.calibration >= 19
    assert bool(notes) == (fitted != wanted)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((22, 20, 1, 8), "19 must go to calibration"), ((99, 1, 1, 8), "at least 2 frames")],
)
def test_too_little_data(shape, message):
    with pytest.raises(ValueError, match=message):
        fit_settings(PRESETS["quick"], shape)


def test_calibration_must_give_a_finite_band():
    assert replace(SMALL, alpha=0.1, calibration=9).least_calibration == 9
    with pytest.raises(ValueError, match="at least 9 trajectories"):
        replace(SMALL, alpha=0.1, calibration=8)


def test_splits_are_disjoint_whole_trajectories_in_random_order(splits_of):
    values = np.random.default_rng(0).normal(size=(30, 4, 2, 5, 6))
    splits = splits_of(values)
    drawn = [index for split in SPLITS for index in splits.indices[split]]
    assert len(set(drawn)) == 10
    assert drawn != sorted(drawn)
    for split, index in splits.indices.items():
        np.testing.assert_array_equal(splits.past(split), values[index, :1])
        np.testing.assert_array_equal(splits.truth(split), values[index, 1:3])


def test_missing_cells_are_filled_from_the_training_split_alone(splits_of):
    values = np.random.default_rng(0).normal(size=(10, 3, 1, 5))
    values[..., 0] = values[:, 0, :, 1] = np.nan
    splits = splits_of(values)
    cells = np.nanmean(values[splits.indices["train"], :, 0, 1:], axis=(0, 1))
    np.testing.assert_allclose(splits.past("test")[0, 0, 0, :2], [cells.mean(), cells[0]])
    assert splits.truth("test")[..., 0].isnan().all()


def test_an_infinite_value_is_refused(splits_of):
    values = np.zeros((10, 3, 1, 5))
    values[7, 2, 0, 1] = np.inf
    with pytest.raises(ValueError, match="trajectory 7 has an infinite value"):
        splits_of(values)


@pytest.mark.parametrize(
    ("space", "corner", "reason"),
    [((5,), 0, "two space axes"), ((4, 6), 0, "4 × 6 grid"), ((4, 4), np.nan, "missing cells")],
)
def test_rotation_is_skipped_with_a_reason(splits_of, space, corner, reason):
    values = np.ones((10, 3, 1, *space))
    values[..., 0] = corner
    transforms, notes = choose_transforms(splits_of(values), (), navier_stokes=False)
    assert not transforms
    assert reason in notes[0]


def test_the_paper_preset_builds_the_paper_s_uno(splits_of, tmp_path):
    splits, cpu = splits_of(np.zeros((10, 3, 1, 4, 4))), torch.device("cpu")
    experiment = Experiment("uno", PRESETS["paper"], splits, {}, tmp_path, cpu, False, print)
    assert round(experiment.parameters / 1e6, 1) == 6.8


def test_vector_channels_turn_with_the_grid(splits_of):
    splits = splits_of(np.zeros((10, 3, 2, 4, 4)))
    transforms, _ = choose_transforms(splits, ("vector",), navier_stokes=False)
    eastward = torch.stack([torch.ones(4, 4), torch.zeros(4, 4)])
    assert torch.equal(transforms["rotated"](eastward), eastward.flip(0))
    with pytest.raises(ValueError, match="takes 3 channels"):
        choose_transforms(splits, ("scalar", "vector"), navier_stokes=False)
