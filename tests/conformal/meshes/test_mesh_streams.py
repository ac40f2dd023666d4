from functools import reduce

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import cpfast
from cpfast.cli import main
from mesh_support import GUARANTEES, draw, only, part

SIZES = [6, 6, 6, 9, 9, 3, 12, 7, 6, 1, 8, 11, 4, 10]
SPLITS = {
    "one at a time": [[i] for i in range(14)],
    "equal sizes first": [[0, 1, 2], [3, 4], range(5, 14)],
    "equal sizes last": [range(5, 14), [3, 4], [0, 1, 2]],
}
CASES = [(name, extra) for name in GUARANTEES for extra in ("scale", "mask", "weights")]
CASES.remove(("joint", "weights"))


def settings(guarantee, **more):
    return {"alpha": 0.3, "guarantee": guarantee, "over": 1, **GUARANTEES[guarantee], **more}


def drawn(*names):
    return only(draw(np.random.default_rng(0), SIZES, (2,), gaps=0.1), *names)


def assert_same(band, expected):
    assert repr(band) == repr(expected)
    np.testing.assert_allclose(band.radius, expected.radius, 1e-14 * (band.guarantee == "l2"))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("guarantee", "extra"), CASES)
def test_updates_saves_and_merges_give_the_band_of_all_at_once(guarantee, extra, split, tmp_path):
    arrays, path = drawn(extra), tmp_path / "state.h5"
    expected = cpfast.calibrate(**arrays, **settings(guarantee))
    batches = [part(arrays, rows) for rows in SPLITS[split]]
    whole = cpfast.Calibrator(max_samples=14, **settings(guarantee))
    for batch in batches[:2]:
        whole.update(**batch).save(path, overwrite=True)
        whole = cpfast.Calibrator.load(path)
    for batch in batches[2:]:
        whole.update(**batch)
    assert_same(whole.band(), expected)
    each = [cpfast.Calibrator(max_samples=14, **settings(guarantee)).update(**b) for b in batches]
    assert_same(reduce(cpfast.Calibrator.merge, each).band(), expected)
    evaluators = [cpfast.Evaluator(expected).update(**batch) for batch in batches]
    found, direct = reduce(cpfast.Evaluator.merge, evaluators).result(), expected.evaluate(**arrays)
    assert (found.coverage, found.mean_width) == pytest.approx((direct.coverage, direct.mean_width))


@pytest.mark.parametrize(
    "shared",
    [{"mask": np.array([False, True])}, {"weights": np.array([1.0, 3.0])}, {"score": "log"}],
)
def test_options_for_all_points_outlast_a_change_of_size(shared):
    arrays = {name: [*map(np.exp, each)] for name, each in drawn().items()}
    options = settings("average", over=None, **shared)
    calibrator = cpfast.Calibrator(max_samples=14, **options)
    for i in range(14):
        calibrator.update(**part(arrays, [i]))
    assert_same(calibrator.band(), cpfast.calibrate(**arrays, **options))


@pytest.mark.cuda
@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_stream_of_meshes_stays_on_the_gpu(guarantee):
    arrays = drawn("scale")
    placed = {name: [torch.from_numpy(a).cuda() for a in each] for name, each in arrays.items()}
    calibrator = cpfast.Calibrator(max_samples=14, **settings(guarantee))
    for rows in SPLITS["equal sizes first"]:
        calibrator.update(**part(placed, rows))
    radius = calibrator.band().radius
    assert radius.is_cuda
    np.testing.assert_allclose(
        radius.cpu(), cpfast.calibrate(**arrays, **settings(guarantee)).radius
    )


@pytest.mark.parametrize(
    ("options", "stacked", "message"),
    [
        ({"guarantee": "cell"}, False, "Choose the guarantee 'joint'"),
        ({"guarantee": "joint", "over": 2}, False, "must include axis 1"),
        ({"guarantee": "l2", "weights": np.ones((6, 1))}, False, "Give each (sample|mesh)'s own"),
        (
            {"guarantee": "joint", "mask": np.eye(6, 2, dtype=bool)},
            False,
            "Give each (sample|mesh)'s own",
        ),
        ({"guarantee": "joint"}, True, r"field.* \(9, 2\)|meshes is True in the other"),
    ],
)
def test_a_size_that_cannot_be_taken_changes_nothing(options, stacked, message):
    first, second = (part(drawn(), rows) for rows in ([0, 1, 2], [3, 4]))
    if stacked:
        first = {name: np.stack(each) for name, each in first.items()}
    ours = cpfast.Calibrator(0.5, max_samples=14, **options).update(**first)
    before = ours.band()
    with pytest.raises(ValueError, match=message):
        ours.update(**second)
    if options.keys().isdisjoint({"weights", "mask"}):
        theirs = cpfast.Calibrator(0.5, max_samples=14, **options).update(**second)
        with pytest.raises(ValueError, match=message):
            ours.merge(theirs)
    assert_same(ours.band(), before)


def test_own_weights_come_with_every_batch_or_with_none():
    arrays = drawn("weights")
    calibrator = cpfast.Calibrator(max_samples=30, **settings("average")).update(**arrays)
    with pytest.raises(ValueError, match="needs weights= too"):
        calibrator.update(**only(arrays))
    with pytest.raises(ValueError, match="to Calibrator itself"):
        calibrator.update(**arrays | {"weights": np.ones(2)})
    with pytest.raises(ValueError, match="own weights to update"):
        cpfast.Calibrator(max_samples=30, **settings("average", weights=arrays["weights"]))
    with pytest.raises(ValueError, match="weights has no meaning"):
        cpfast.Calibrator(max_samples=30, **settings("joint")).update(**arrays)


def test_the_command_line_describes_such_a_band_and_applies_it_only_to_meshes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cpfast.calibrate(**drawn(), **settings("joint")).save("band.h5")
    np.save("pred.npy", np.ones((3, 5, 2)))
    assert "of a mesh" in CliRunner().invoke(main, ["inspect", "band.h5"]).output
    result = CliRunner().invoke(main, ["predict", "band.h5", "pred.npy", "--out", "out"])
    assert result.exit_code
    assert ".vtu" in result.output


@pytest.mark.parametrize("with_areas", [False, True])
def test_a_mean_width_counts_each_mesh_once_and_its_points_by_area(with_areas):
    rng = np.random.default_rng(0)
    truth, scale, areas = ([rng.random((size, 2)) for size in SIZES] for _ in range(3))
    pred, weights = [0 * x for x in truth], areas if with_areas else None
    band = cpfast.calibrate(pred, truth, 0.2, guarantee="average", scale=scale, weights=weights)
    means = [
        np.average(s, weights=a if with_areas else None) for s, a in zip(scale, areas, strict=True)
    ]
    found = band.evaluate(pred, truth, scale=scale, weights=weights)
    assert found.mean_width == pytest.approx(2 * band.radius.item() * np.mean(means))
    assert found.to_dataset().width.item() == pytest.approx(found.mean_width)
