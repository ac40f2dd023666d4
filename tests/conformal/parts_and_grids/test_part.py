"""`band[index]`, against NumPy's indexing and by leave-one-out counts."""

import re

import numpy as np
import pytest
import torch

import cpfast

RNG = np.random.default_rng(0)
PRED = RNG.normal(size=(30, 4, 2, 6))
TRUTH = PRED + RNG.normal(size=PRED.shape) * np.array([4, 1, 1, 1])[:, None, None] * (1 + PRED**2)
MASK, WEIGHTS = np.arange(6) != 4, RNG.uniform(1, 2, (4, 2, 6))
INDEXES = np.s_[:3, 0, ..., [2, 0], ::-1], np.s_[:, -1], np.s_[1:, 0, ::2], np.s_[..., 2], (1, 1, 1)


def cut(array, index):
    return np.stack([each[index] for each in array])


def reloaded(band, tmp_path, **options):
    band.save(tmp_path / "band.h5", overwrite=True)
    loaded = cpfast.Band.load(tmp_path / "band.h5", **options)
    assert repr(loaded) == repr(band)
    return loaded


@pytest.mark.parametrize("index", [*INDEXES[0], *INDEXES[1:], MASK[2:]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"tails": "split", "mask": MASK, "fit_scale": "profile"},
        {"guarantee": "joint", "over": 1, "strata": np.arange(30) % 2},
        {"guarantee": "average", "over": (1, 2, 3), "weights": WEIGHTS, "fit_scale": "lead"},
    ],
    ids=["cell", "joint", "average"],
)
def test_a_parts_bounds_are_that_part_of_the_bounds(options, index, tmp_path):
    band, strata = cpfast.calibrate(PRED, TRUTH, 0.2, **options), options.get("strata")
    part = reloaded(band[index], tmp_path)
    assert part.field_shape == PRED[0][index].shape
    expected = [cut(each, index) for each in band.interval(PRED, strata=strata)]
    np.testing.assert_equal(part.interval(cut(PRED, index), strata=strata), expected)


@pytest.mark.parametrize(
    ("options", "index", "words", "level"),
    [
        ({}, np.s_[:1], "each cell is covered with probability at least 80%", 0.8),
        ({"guarantee": "joint"}, np.s_[:1], "all of the field is covered at once", 0.8),
        ({"guarantee": "joint", "over": 1}, 0, "each cell is covered", 0.8),
        ({"guarantee": "l2", "weights": WEIGHTS}, 0, "norm by weight over the field", 0.8),
        ({"guarantee": "average", "over": (2, 3)}, 0, "at least 80% of the field is covered;", 0.8),
        ({"guarantee": "average"}, np.s_[:2], "least 60% of the field is covered, if no", 0.6),
        ({"guarantee": "fraction", "fraction": 0.875}, 0, "at least 50% of the field.*if no", 0.8),
        ({"guarantee": "fraction", "fraction": 1}, 0, "at least 100% of the field.*80%;", 0.8),
    ],
)
def test_a_part_keeps_what_it_states(options, index, words, level):
    """The first lead has the largest errors, so it takes nearly all of a group's misses."""
    coverages = []
    for one in np.eye(30, dtype=bool):
        part = cpfast.calibrate(PRED[~one], TRUTH[~one], 0.2, **options)[index]
        coverages.append(part.evaluate(cut(PRED[one], index), cut(TRUTH[one], index)).coverage)
    assert np.mean(coverages) >= level - 1e-12
    assert 1 - part.alpha == pytest.approx(level)
    assert re.search(words, repr(part))


def test_a_part_of_a_share_goes_by_weight_and_may_keep_nothing(tmp_path):
    weights = np.array([5.0, 1, 1, 1])[:, None, None]
    band = cpfast.calibrate(PRED, TRUTH, 0.125, guarantee="average", weights=weights, mask=MASK)
    assert band[0].alpha == 0.2
    assert band[:2][:1].alpha == pytest.approx(0.2, abs=2e-3)
    assert repr(band[..., MASK]).split(";")[0] == repr(band).split(";")[0]
    for part in (band[1], band[1][0]):
        assert repr(reloaded(part, tmp_path)).startswith("Band(no guarantee")


@pytest.mark.filterwarnings("ignore:.*found nothing")
@pytest.mark.parametrize(
    ("method", "allowed", "refused"),
    [
        ("std", np.s_[:2, 1], [np.s_[..., :3]]),
        ("learned", np.s_[:, 1], [np.s_[:3], np.s_[..., 1:]]),
    ],
)
def test_a_fit_is_cut_only_where_it_reads_no_other_cell(method, allowed, refused, tmp_path):
    scale = 1 + PRED**2
    band = cpfast.calibrate(PRED, TRUTH, 0.2, scale=scale, fit_scale=method)
    part = reloaded(band[allowed], tmp_path)
    found = part.interval(cut(PRED, allowed), scale=cut(scale, allowed))[1]
    np.testing.assert_allclose(found, cut(band.interval(PRED, scale=scale)[1], allowed), 1e-4)
    for index in refused:
        with pytest.raises(ValueError, match=f"{method}' fit_scale reads other cells"):
            band[index]


class RelativeToRow(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth).abs() / pred.abs().amax(-1, keepdim=True)


def test_a_users_score_is_cut_only_where_it_reads_no_other_cell(tmp_path):
    band = cpfast.calibrate(PRED, TRUTH, 0.2, score=RelativeToRow())
    part = reloaded(band[1:], tmp_path, score=RelativeToRow())
    np.testing.assert_equal(
        part.contains(PRED[:, 1:], TRUTH[:, 1:]), band.contains(PRED, TRUTH)[:, 1:]
    )
    with pytest.raises(ValueError, match=r"RelativeToRow.*outside the part"):
        band[..., :5]


def test_a_part_keeps_its_labels_and_climatology(tmp_path):
    xarray = pytest.importorskip("xarray")
    pred = xarray.DataArray(
        PRED, {"lead": [1, 2, 3, 4], "x": np.arange(6)}, ("init", "lead", "v", "x")
    )
    truth = pred.copy(data=TRUTH).assign_coords(climatology=(("v", "x"), WEIGHTS[0]))
    band, chosen = cpfast.calibrate(pred, truth, 0.2), {"lead": slice(1, 3), "v": 1, "x": [5, 0]}
    part = reloaded(band[chosen], tmp_path)
    assert part.dims == ("lead", "x")
    np.testing.assert_equal(part.climatology.values, WEIGHTS[0, 1, [5, 0]])
    held = part.contains(pred.isel(chosen).sortby("x"), truth.isel(chosen))
    assert held.equals(band.contains(pred, truth).isel(chosen).sortby("x"))
    with pytest.raises(ValueError, match="labels of 'lead' differ"):
        part.interval(pred.isel(chosen | {"lead": slice(2)}))


@pytest.mark.cuda
def test_a_part_and_another_grid_stay_on_the_gpu():
    options = {"guarantee": "average", "over": (1, 3), "mask": MASK, "fit_scale": "profile"}
    plain = cpfast.calibrate(PRED, TRUTH, 0.2, **options)
    band = cpfast.calibrate(torch.tensor(PRED).cuda(), torch.tensor(TRUTH).cuda(), 0.2, **options)
    found, expected = (each[:3, [1, 0]].regrid((5, 3, 9)) for each in (band, plain))
    assert found.radius.is_cuda
    upper = found.interval(torch.zeros(5, 3, 9).cuda())[1]
    np.testing.assert_allclose(upper.cpu(), expected.interval(np.zeros((5, 3, 9)))[1], 1e-6)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (4, IndexError, "axis 1, which has length 4"),
        (np.s_[:, :, :, :], IndexError, "none for the samples"),
        (np.s_[2:2], IndexError, "at least one position"),
        ([1, 1], IndexError, "none twice"),
        (([0, 1], [0, 1]), IndexError, "several lists"),
        (None, TypeError, "integer, a slice"),
        (True, TypeError, "integer, a slice"),
        ("winter", TypeError, r"band.strata\[label\]"),
        ({"lead": 0}, ValueError, "no dimension 'lead'"),
        (np.s_[..., 4], ValueError, "no such cell was observed"),
    ],
)
def test_refusals(index, error, message):
    with pytest.raises(error, match=message):
        cpfast.calibrate(PRED, TRUTH, mask=MASK)[index]


def test_a_band_is_no_sequence_and_a_ball_keeps_an_axis():
    band = cpfast.calibrate(PRED, TRUTH, guarantee="l2", over=1)
    with pytest.raises(TypeError):
        iter(band)
    with pytest.raises(ValueError, match="slice"):
        band[0]
