import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast.kernels import Meshes, Reduction, ScoreKind, reduce_meshes
from mesh_support import GUARANTEES, draw, least_radius, missed, observed, only, oracle_radius, part

SIZES = [5, 9, 3, 12, 7, 1, 8, 11, 6, 4, 10]
every_guarantee = pytest.mark.parametrize("guarantee", GUARANTEES)


def band_of(guarantee, arrays, alpha=0.25, **options):
    return cpfast.calibrate(
        **arrays, alpha=alpha, guarantee=guarantee, **GUARANTEES[guarantee] | options
    )


def drawn(guarantee, *names, seed=0, sizes=SIZES, rest=(2,), gaps=0.0):
    arrays = draw(np.random.default_rng(seed), sizes, rest, gaps=gaps)
    return only(arrays, *(name for name in names if (name, guarantee) != ("weights", "joint")))


@every_guarantee
@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(1, 12), min_size=2, max_size=9).filter(lambda s: len(set(s)) > 1),
    rest=st.sampled_from([(), (2,), (2, 3)]),
    names=st.sets(st.sampled_from(["scale", "mask", "weights"])),
    gaps=st.sampled_from([0.0, 0.2]),
    alpha=st.sampled_from([0.1, 0.35, 0.6]),
)
def test_the_radius_is_the_oracles(backend, guarantee, sizes, rest, names, gaps, alpha):
    arrays = drawn(guarantee, *names, seed=sum(sizes), sizes=sizes, rest=rest, gaps=gaps)
    placed = {name: [*map(backend.put, each)] for name, each in arrays.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        radius = band_of(guarantee, placed, alpha).radius
    assert radius.shape == (1,) * (1 + len(rest))
    expected = oracle_radius(guarantee, alpha, observed(arrays))
    assert radius.item() == pytest.approx(expected, rel=1e-12)


@every_guarantee
def test_over_the_points_leaves_a_radius_for_each_channel(backend, guarantee):
    arrays = drawn(guarantee, "scale", "mask", "weights", rest=(3,), gaps=0.1)
    placed = {name: [*map(backend.put, each)] for name, each in arrays.items()}
    expected = [oracle_radius(guarantee, 0.25, observed(arrays, channel)) for channel in range(3)]
    np.testing.assert_allclose(band_of(guarantee, placed, over=1).radius.cpu(), [expected], 1e-12)


@every_guarantee
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_long_meshes_with_any_strides_give_the_references_radius(backend, guarantee, dtype):
    arrays = drawn(guarantee, "scale", "weights", sizes=[17000, 300, 1, 2049], rest=(2,))
    tensors = {
        name: [torch.tensor(a.T.copy()).to(dtype).t() for a in each]
        for name, each in arrays.items()
    }
    placed = {name: [*map(backend.put, each)] for name, each in tensors.items()}
    found = band_of(guarantee, placed, 0.5, over=1).radius.cpu()
    with backend.named("reference").forced():
        expected = band_of(guarantee, tensors, 0.5, over=1).radius
    torch.testing.assert_close(found, expected, rtol=1e-6 * (guarantee == "l2"), atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_error_is_found_at_every_place_of_a_mesh(backend, dtype):
    cases = [(size, place) for size in (15, 16, 31, 32, 33, 67) for place in range(size)]
    pred = [
        torch.from_numpy(np.eye(size, dtype=dtype)[place] * -(size + place))
        for size, place in cases
    ]
    truth = [torch.zeros_like(each) for each in pred]
    truth[-2][0], pred[-1][1] = np.nan, np.nan
    meshes = Meshes(ScoreKind.ABSOLUTE, *([*map(backend.put, each)] for each in (truth, pred)))
    largest, counts = (each.flatten().tolist() for each in reduce_meshes(meshes, Reduction.MAXIMUM))
    assert largest == [*map(sum, cases[:-1]), np.inf]
    assert counts == [*(size for size, _ in cases[:-2]), 66, 67]


@every_guarantee
@pytest.mark.parametrize("tails", ["symmetric", "split"])
def test_left_out_meshes_are_covered_as_promised(guarantee, tails):
    arrays, count = drawn(guarantee, "scale", "weights", sizes=range(2, 22)), 20
    tails = "symmetric" if guarantee == "l2" else tails
    covered = 0
    for i in range(count):
        band = band_of(guarantee, part(arrays, set(range(count)) - {i}), 0.2, tails=tails)
        covered += band.evaluate(**part(arrays, [i])).coverage
    if tails == "symmetric" and guarantee != "average":
        assert covered == 16
    assert 16 <= covered < count


@every_guarantee
def test_evaluate_and_contains_agree_with_a_count_by_hand(backend, guarantee):
    names = ("scale", "mask", "weights")
    band = band_of(guarantee, drawn(guarantee, *names), 0.4)
    new = drawn(guarantee, *names, seed=1, sizes=range(6, 26), gaps=0.1)
    radius, meshes = band.radius.item(), [*observed(new)]
    placed = {name: [*map(backend.put, each)] for name, each in new.items()}
    evaluation, held = band.evaluate(**placed), band.contains(**placed)
    if guarantee == "average":
        expected = [float(1 - missed(*mesh, radius)) for mesh in meshes]
        assert [int(each.sum()) for each in held] == [(s <= radius).sum() for s, _ in meshes]
    else:
        expected = [least_radius(guarantee, *mesh) <= radius for mesh in meshes]
        assert held.tolist() == expected
    assert 0 < np.mean(expected) < 1
    assert (evaluation.coverage, evaluation.samples) == (pytest.approx(np.mean(expected)), 20)


def test_the_interval_fits_a_new_mesh_of_any_size():
    band = band_of("joint", drawn("joint", "scale"), over=1)
    new = drawn("joint", "scale", sizes=[40, 2])
    lowers, uppers = band.interval(new["pred"], scale=new["scale"])
    for lower, upper, pred, scale in zip(lowers, uppers, new["pred"], new["scale"], strict=True):
        np.testing.assert_allclose(
            [lower, upper], [pred + s * band.radius * scale for s in (-1, 1)]
        )
    single = band.interval(new["pred"][0], scale=new["scale"][0])
    np.testing.assert_array_equal(single, (lowers[0], uppers[0]))
    stacked = band.interval(new["pred"][0][None], scale=new["scale"][0][None])
    np.testing.assert_array_equal(stacked, ([lowers[0]], [uppers[0]]))
    widths = np.array([(b - a).mean(0) for a, b in zip(lowers, uppers, strict=True)])
    evaluation = band.evaluate(**new)
    np.testing.assert_allclose(evaluation.width_along(2), widths.mean(0))
    assert "meshes [points, 2]" in repr(band)


@pytest.mark.parametrize("guarantee", ["fraction", "average"])
def test_a_mesh_counts_once_whatever_its_size_and_units(guarantee):
    arrays = drawn(guarantee, "weights")
    changed = {name: [np.repeat(each[0], 50, 0), *each[1:]] for name, each in arrays.items()}
    changed["weights"] = [each * 2.0 ** (9 * i) for i, each in enumerate(changed["weights"])]
    assert band_of(guarantee, changed).radius == band_of(guarantee, arrays).radius


class Squared(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth).square()

    def bounds(self, pred, radius):
        return pred - radius.sqrt(), pred + radius.sqrt()


def options_for(name, arrays):
    """An option as a change to the arrays of each sample, and as keywords."""
    pred = arrays["pred"]
    return {
        "none": ({}, {}),
        "quantiles": ({"pred": cpfast.Quantiles(pred, type(pred)(map(np.exp, pred)))}, {}),
        "split": ({}, {"tails": "split"}),
        "confidence": ({}, {"confidence": 0.6}),
        "upper": ({}, {"tails": "upper"}),
        "log": ({key: [*map(np.exp, arrays[key])] for key in ("pred", "truth")}, {"score": "log"}),
        "score": ({}, {"score": Squared()}),
        "channel mask": ({}, {"mask": np.array([True, False])}),
        "channel weights": ({}, {"weights": np.array([1.0, 3.0])}),
    }[name]


@pytest.mark.parametrize("guarantee", ["fraction", "average"])
@pytest.mark.parametrize(
    "name",
    [
        "none",
        "quantiles",
        "split",
        "confidence",
        "upper",
        "log",
        "score",
        "channel mask",
        "channel weights",
    ],
)
def test_an_option_means_what_it_does_on_padded_grids(guarantee, name, tmp_path):
    meshes = drawn(guarantee, "scale", sizes=[*SIZES, *SIZES])
    padded = {
        key: [np.pad(a, ((0, 12 - len(a)), (0, 0)), constant_values=1) for a in each]
        for key, each in meshes.items()
    }
    for truth, mesh in zip(padded["truth"], meshes["truth"], strict=True):
        truth[len(mesh) :] = np.nan
    found = []
    for arrays in (meshes, padded):
        changed, options = options_for(name, arrays)
        given = arrays | changed
        options |= {"gaps": "observed"} if arrays is padded else {}
        band_of(guarantee, given, **options).save(tmp_path / "band.h5", overwrite=True)
        band = cpfast.Band.load(tmp_path / "band.h5", score=options.get("score"))
        evaluation, bounds = (
            band.evaluate(**given),
            band.interval(given["pred"], scale=given["scale"]),
        )
        own = [
            x[: len(mesh)] for side in bounds for x, mesh in zip(side, meshes["truth"], strict=True)
        ]
        found.append(np.concatenate([evaluation.coverage, *own], axis=None))
    np.testing.assert_allclose(*found, 1e-12)


def test_lists_of_equal_shapes_are_one_array():
    arrays = drawn("joint", "scale", "mask", sizes=[6] * 9)
    stacked = {name: np.stack(each) for name, each in arrays.items()}
    for options in ({}, {"guarantee": "joint"}):
        band = cpfast.calibrate(**arrays, alpha=0.2, **options)
        assert repr(band) == repr(cpfast.calibrate(**stacked, alpha=0.2, **options))
        assert band.interval(arrays["pred"], scale=arrays["scale"])[0].shape == (9, 6, 2)


def test_equal_meshes_may_each_have_their_own_areas():
    arrays = drawn("fraction", "weights", sizes=[6] * 9)
    assert band_of("fraction", arrays).radius == oracle_radius("fraction", 0.25, observed(arrays))


def test_a_failed_forecast_misses_and_the_order_does_not_matter():
    arrays = drawn("joint")
    arrays["pred"][3][0, 0] = np.nan
    band = band_of("joint", arrays)
    assert band.radius == band_of("joint", part(arrays, range(10, -1, -1))).radius
    assert band.evaluate(**arrays).failed == 1
    assert not band.contains(**arrays)[3]


def changed(name, index, value):
    arrays = drawn("fraction", "scale", "mask", "weights")
    arrays[name][index] = value
    return arrays


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"guarantee": "cell", "fraction": None, "weights": None},
            "'joint', 'fraction', 'average' or 'l2'",
        ),
        ({"over": 2}, "must include axis 1"),
        ({"fit_scale": "profile"}, "meshes have no cells in common"),
        ({"features": np.ones((1, 2))}, "fit_scale='learned'"),
        ({"features": [np.ones((2, 2))] * 11}, r"features\[0\] has shape \(2, 2\)"),
        ({"history": np.ones((11, 2))}, "features="),
        ({"sample_dim": "case"}, "sample_dim"),
        ({"weights": np.ones(5)}, r"weights has shape \(5,\), but the samples are meshes"),
        ({"scale": [np.ones(5)]}, "11 samples but scale has 1"),
        (changed("truth", 2, np.ones((4, 2))), r"pred\[2\] has shape \(3, 2\) but truth\[2\]"),
        (changed("pred", 2, np.ones((3, 3))), "only the number of points may differ"),
        (changed("pred", 2, np.ones((0, 2))), "at least one point"),
        (changed("weights", 2, np.ones(4)), r"weights\[2\] has shape \(4,\)"),
        (changed("weights", 2, -np.ones(3)), r"weights\[2\] range from -1"),
        (changed("weights", 2, np.full(3, np.inf)), r"weights\[2\] range"),
        (changed("scale", 2, -np.ones(3)), r"scale\[2\] has negative"),
    ],
)
def test_calibrate_refuses_by_name(options, message):
    given = drawn("fraction", "weights") | {"guarantee": "fraction", "fraction": 0.5} | options
    with pytest.raises(ValueError, match=message):
        cpfast.calibrate(**given, alpha=0.25)


def test_a_band_refuses_by_name():
    arrays = drawn("average", "weights")
    plain, grids = only(arrays), drawn("average", sizes=[4] * 9)
    weighted, unweighted, on_grid = (band_of("average", each) for each in (arrays, plain, grids))
    for call, message in [
        (lambda: weighted.evaluate(**plain), "needs weights="),
        (lambda: unweighted.contains(**arrays), "without weights"),
        (
            lambda: on_grid.evaluate(**grids, weights=[np.ones(4)] * 9),
            "meshes",
        ),
        (lambda: on_grid.evaluate(**plain), "of different sizes"),
        (lambda: weighted.interval([np.ones((4, 3))]), r"meshes \[points, 2\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
