"""Features reach a fit in the same way from every kind of input, and stay with their samples."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast.samples.gather import gather
from mesh_support import draw, missed, observed, only
from shapes import draw_shapes

RNG = np.random.default_rng(0)
PRED, FEATURES = RNG.normal(size=(40, 2, 5)), RNG.normal(size=(40, 1, 5, 3))
TRUTH = PRED + FEATURES @ [1, 2, 3] + RNG.normal(size=PRED.shape) / 10
SHAPES = draw_shapes(27, rings=(3, 5))
OPTIONS = {"alpha": 0.25, "guarantee": "fraction", "fraction": 0.9}


def named(values):
    if values.ndim == 3:
        return xr.DataArray(values, {"x": range(5)}, ["sample", "lead", "x"])
    return xr.DataArray(values[:, 0], {"x": range(5), "kind": [*"cab"]}, ["sample", "x", "kind"])


@pytest.mark.parametrize("given", [FEATURES, FEATURES[0, 0], FEATURES[:, :, :1]])
@pytest.mark.parametrize("stored", [False, True])
def test_a_grid_s_features_broadcast_and_go_with_their_rows(given, stored):
    samples = gather(PRED, TRUTH, features=given, stored=stored).rows(torch.tensor([7, 2, 30]))
    with samples.batches(2) as batches:
        found = torch.cat([batch.features.clone() for _, _, batch in batches])
    assert_array_equal(found, np.broadcast_to(given, (*PRED.shape, 3))[[7, 2, 30]])


def test_a_square_grid_with_no_axis_for_its_one_feature_is_refused():
    pred = np.zeros((3, 16, 16))
    with pytest.raises(ValueError, match=r"features\[\.\.\., None\]"):
        cpfast.calibrate(pred, pred, fit_scale="learned", features=np.ones((16, 16)))


def test_named_features_are_matched_by_name_through_a_file(tmp_path):
    pred, truth, features = map(named, (PRED, TRUTH, FEATURES))
    fitted = cpfast.fit_scale(pred[:30], truth[:30], "linear", features=features[:30])
    made = cpfast.calibrate(pred[30:], truth[30:], 0.2, fit_scale=fitted, features=features[30:])
    made.save(tmp_path / "band.h5")
    band, shuffled = cpfast.Band.load(tmp_path / "band.h5"), features[:, ::-1, [1, 2, 0]].T
    wanted = made.interval(PRED, features=FEATURES)[1]
    assert_allclose(band.interval(pred, features=shuffled)[1], wanted)
    assert_allclose(band.interval(pred.chunk(sample=9), features=shuffled.chunk())[1], wanted)
    with pytest.raises(ValueError, match=r"features has \['c', 'a'\]"):
        band.interval(pred, features=features[..., :2])
    with pytest.raises(ValueError, match="needs features="):
        band.interval(pred)


@pytest.fixture(scope="module")
def fitted():
    first = SHAPES[:16]
    return cpfast.fit_scale(first.pred, first.truth, "linear", features=first.features)


def arrays_of(shapes):
    return {"pred": shapes.pred, "truth": shapes.truth, "features": shapes.features}


def test_a_fit_on_meshes_streams_saves_and_exports(fitted, tmp_path):
    rest, path = SHAPES[16:], tmp_path / "file.h5"
    band = cpfast.calibrate(**arrays_of(rest), fit_scale=fitted, **OPTIONS)
    centres, scales = (x(rest.pred, features=rest.features) for x in (fitted.corrected, fitted))
    assert_allclose(
        band.radius, cpfast.calibrate(centres, rest.truth, scale=scales, **OPTIONS).radius
    )
    calibrator = cpfast.Calibrator(max_samples=11, fit_scale=fitted, **OPTIONS)
    calibrator.update(**arrays_of(rest[:1])).save(path)
    cpfast.Calibrator.load(path).update(**arrays_of(rest[1:])).band().save(path, overwrite=True)
    loaded, wanted = cpfast.Band.load(path), centres[3] + band.radius * scales[3]
    assert_allclose(loaded.interval(rest.pred, features=rest.features)[1][3], wanted)
    assert_allclose(loaded.interval(rest.pred[3], features=rest.features[3])[1], wanted)
    pred, features = (torch.tensor(x[3])[None] for x in (rest.pred, rest.features))
    assert_allclose(loaded.as_module()(pred, features=features)[1][0], wanted, 1e-5)
    with pytest.raises(ValueError, match="needs features="):
        loaded.evaluate(rest.pred, rest.truth)


def test_exactly_the_promised_share_is_covered_when_each_is_left_out(fitted):
    rest, held = SHAPES[16:], 0
    for i in range(11):
        others = rest[[j for j in range(11) if j != i]]
        band = cpfast.calibrate(**arrays_of(others), fit_scale=fitted, **OPTIONS)
        held += band.contains(**arrays_of(rest[[i]])).item()
    assert held == 9  # ⌈11 × 0.75⌉


def test_a_pool_of_meshes_under_a_shift():
    arrays = only(draw(RNG, [5, 9, 3, 12, 7, 4, 8, 6], (2,), gaps=0.1), "scale", "weights")
    arrays["weights"] = [(1 + weights) / 1000 for weights in arrays["weights"]]
    ratios = RNG.uniform(1, 3, 8)
    band = cpfast.calibrate_shifted(**arrays, alpha=0.3, guarantee="average", over=1, ratio=ratios)
    for channel in range(2):
        meshes = [*observed(arrays, channel)]
        pool = np.sort(np.concatenate([scores for scores, _ in meshes]))
        risks = np.array([ratios @ [float(missed(*mesh, r)) for mesh in meshes] for r in pool])
        wanted = pool[np.argmax(risks + 2 <= 0.3 * (ratios.sum() + 2))]
        assert band.at(2).radius[0, channel] == wanted
