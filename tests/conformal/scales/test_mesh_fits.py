"""Fitted scales on meshes of different sizes."""

from functools import cache

import numpy as np
import pytest
import torch

import cpfast
from cpfast.fits import meshes, network
from cpfast.fits.fitting import parameter_shapes
from cpfast.fits.relations import Relations
from cpfast.fits.space import Space
from cpfast.samples.gather import gather
from mesh_support import GUARANTEES, observed, oracle_radius
from shapes import draw_shapes
from stored_files import edited

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("short_training")]
FRACTION = {"alpha": 0.2, "guarantee": "fraction", "fraction": 0.9}
FITTING, NEW = draw_shapes(20, 1, (6, 9)), draw_shapes(24, 2, (5, 10))
WITH_FEATURES = ["linear", "learned", "corrected"]


def arrays(shapes):
    return {"pred": shapes.pred, "truth": shapes.truth, "features": shapes.features}


@cache
def fit(method):
    return cpfast.fit_scale(**arrays(FITTING), method=method, weights=FITTING.areas)


def band_of(method):
    return cpfast.calibrate(**arrays(NEW), fit_scale=fit(method), **FRACTION)


def joined(meshes):
    return np.concatenate([*meshes])


def with_channels(shapes):
    """The first channel's errors are at the front, and the second's at the back."""
    rng, pred = np.random.default_rng(0), [np.zeros((len(x), 2)) for x in shapes.points]
    sizes = [np.where(x[:, :1] * [-1, 1] > 0, 1, 0.02) for x in shapes.points]
    truth = [size * rng.normal(size=size.shape) for size in sizes]
    return {"pred": pred, "truth": truth, "features": shapes.features}, joined(sizes)


@pytest.mark.parametrize(("method", "most"), [("learned", 0.7), ("corrected", 0.45)])
def test_a_band_is_narrower_where_errors_gather_at_edges(method, most):
    test = draw_shapes(40, 3, (5, 10))
    plain = cpfast.calibrate(NEW.pred, NEW.truth, **FRACTION).evaluate(test.pred, test.truth)
    found = band_of(method).evaluate(**arrays(test))
    assert fit(method).method == method
    assert found.mean_width < most * plain.mean_width
    assert found.coverage > 0.6


def test_a_wild_mesh_does_not_decide_what_is_learned():
    wild = FITTING.pred[0] + 300 * np.random.default_rng(0).normal(size=len(FITTING.pred[0]))
    given = arrays(FITTING) | {"truth": [wild, *FITTING.truth[1:]]}
    fitted = cpfast.fit_scale(**given, method="learned", weights=FITTING.areas)
    band = cpfast.calibrate(**arrays(NEW), fit_scale=fitted, **FRACTION)
    widths = [x.evaluate(**arrays(NEW)).mean_width for x in (band, band_of("learned"))]
    assert widths[0] < 1.4 * widths[1]


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_the_radius_is_that_of_the_fits_own_centre_and_scale(guarantee):
    fitted, given = fit("corrected"), {"pred": NEW.pred[:6], "features": NEW.features[:6]}
    given = {name: [mesh[:12] for mesh in lists] for name, lists in given.items()}
    truth = [mesh[:12] for mesh in NEW.truth[:6]]
    own = {"pred": fitted.corrected(**given), "scale": fitted(**given), "truth": truth}
    options = {"alpha": 0.3, "guarantee": guarantee, **GUARANTEES[guarantee]}
    band = cpfast.calibrate(truth=truth, fit_scale=fitted, **given, **options)
    assert band.radius == pytest.approx(oracle_radius(guarantee, 0.3, observed(own)))


def test_each_mesh_counts_once_and_its_points_by_their_weights():
    truth = [np.full(size, 1.0 + 2 * (size < 100)) for size in (5000, 10, 4000, 20)]
    pred = [np.zeros_like(mesh) for mesh in truth]
    assert cpfast.fit_scale(pred, truth, "lead")(pred)[1] == pytest.approx(2)
    truth = [np.tile([[1.0, 1], [2, 2], [90, np.nan], [80, 80]], (n, 1)) for n in (300, 400)]
    pred = [np.zeros_like(mesh) for mesh in truth]
    weights = [np.tile([[3.0, 1], [1, 3], [0, 5], [9, 9]], (n, 1)) for n in (300, 400)]
    mask = [mesh != 80 for mesh in truth]
    fitted = cpfast.fit_scale(pred, truth, "lead", weights=weights, mask=mask)
    np.testing.assert_allclose(fitted(pred)[0][0], [1.25, 1.75], atol=0.04)


def test_only_a_bounded_number_of_points_is_drawn(monkeypatch):
    monkeypatch.setattr(meshes, "_DRAWN_ENTRIES", 1024)
    monkeypatch.setattr(meshes, "_LEAST_MESHES", 2)
    for sizes in ([5000, 3, 70], [2, 3] * 50):
        pred = [np.arange(size) + i / 1000 for i, size in enumerate(sizes)]
        batch = gather(pred, pred).whole()
        space = Space.of_meshes(batch.field).as_grid
        rows, _ = meshes.drawn_rows(batch, Relations.of(batch, None), space, None)
        assert 900 < rows.pred.numel() <= 1024


@pytest.mark.parametrize("method", ["learned", "corrected"])
def test_the_order_of_the_meshes_changes_nothing(method):
    shuffled = FITTING[np.random.default_rng(0).permutation(len(FITTING)).tolist()]
    again = cpfast.fit_scale(**arrays(shuffled), method=method, weights=shuffled.areas)
    scales = (joined(fitted(NEW.pred, features=NEW.features)) for fitted in (again, fit(method)))
    np.testing.assert_array_equal(*scales)


def test_the_split_depends_on_no_order_and_keeps_copies_and_clusters_together():
    def sides(shapes, **options):
        batch = gather(shapes.pred, shapes.truth, **options).whole()
        first, _, rest = Relations.of(batch, None).split(batch)
        return [{float(mesh.min()) for mesh in side.truth} for side in (first, rest)]

    def backwards(shapes):
        return type(shapes)(*([x[::-1] for x in lists] for lists in vars(shapes).values()))

    assert sides(NEW) == sides(NEW[::-1]) == sides(backwards(NEW))
    twice = type(NEW)(*map(list.__add__, vars(NEW).values(), vars(backwards(NEW)).values()))
    first, rest = sides(twice)
    assert (len(first), len(rest)) == (8, 16)
    first, _ = sides(NEW, clusters=np.arange(24) // 4)
    taken = np.array([mesh.min() in first for mesh in NEW.truth]).reshape(6, 4)
    assert sorted(taken.sum(1)) == [0, 0, 0, 0, 4, 4]


def test_a_network_is_judged_on_whole_meshes_that_it_has_not_seen():
    batch = gather(NEW.pred, NEW.truth).whole()
    space = Space.of_meshes(batch.field).as_grid
    rows, relations = meshes.drawn_rows(batch, Relations.of(batch, None), space, None)
    folds = relations.folds(relations.order)
    owner = {value: i for i, mesh in enumerate(NEW.pred) for value in mesh.tolist()}
    seen, held = ({*map(owner.get, rows.pred[x].flatten().tolist())} for x in folds[:3:2])
    assert (len(seen), len(held), len(seen | held)) == (19, 5, 24)
    assert len(folds.owners[folds.held_out].unique()) == 5


def test_a_mesh_that_was_fitted_on_is_known_in_any_order_of_its_points():
    given = arrays(NEW)
    for name, lists in arrays(FITTING).items():
        given[name] = [*given[name], lists[3][::-1]]
    with pytest.raises(ValueError, match="fitted on 1 of these 25"):
        cpfast.calibrate(**given, fit_scale=fit("learned"), **FRACTION)


@pytest.mark.parametrize("method", WITH_FEATURES)
def test_a_meshs_band_depends_on_neither_its_batch_nor_the_order_of_its_points(method):
    band, large = band_of(method), draw_shapes(1, 5, (50, 50))
    pred, features = NEW.pred[:9] + large.pred + NEW.pred[9:], NEW.features
    together = band.interval(pred, features=features[:9] + large.features + features[9:])
    for place, shape in ((9, large), (12, NEW[11:12])):
        alone = band.interval(shape.pred[0], features=shape.features[0])
        np.testing.assert_array_equal(alone, [side[place] for side in together])
        order = np.random.default_rng(0).permutation(len(shape.pred[0]))
        turned = band.interval(shape.pred[0][order], features=shape.features[0][order])
        np.testing.assert_allclose(turned, np.array(alone)[:, order], atol=1e-5)


@pytest.mark.parametrize("method", ["learned", "corrected"])
def test_units_constants_and_gaps_in_features_do_no_harm(method):
    def spoiled(shapes, constant):
        return [
            np.column_stack([x * [1e100, 1e-100, 1, 1, 1, 1] + [0, 0, 1e6, 0, 0, 0], more])
            for x in shapes.features
            for more in [np.full((len(x), 2), [constant, np.nan])]
        ]

    given = arrays(FITTING) | {"features": spoiled(FITTING, 7.0)}
    for table in given["features"]:
        table[::17, 3], table[5, 4] = np.nan, np.inf
    fitted = cpfast.fit_scale(**given, method=method)
    features = spoiled(NEW, 7.0)
    scale = joined(fitted(NEW.pred, features=features))
    errors = joined(NEW.truth) - joined(NEW.pred)
    if method == "learned":
        assert np.corrcoef(scale, abs(errors))[0, 1] > 0.6
    else:
        left = joined(NEW.truth) - joined(fitted.corrected(NEW.pred, features=features))
        assert abs(left).mean() < 0.7 * abs(errors).mean()
    # What never varied cannot have been learned from.
    np.testing.assert_array_equal(joined(fitted(NEW.pred, features=spoiled(NEW, -1e9))), scale)
    features[0][:] = np.nan
    assert np.isfinite(fitted(NEW.pred, features=features)[0]).all()


def test_each_channel_gets_its_own_widths(monkeypatch):
    monkeypatch.setattr(network, "_STEPS", 200)
    fitted = cpfast.fit_scale(**with_channels(FITTING)[0])
    given, sizes = with_channels(NEW)
    scale = joined(fitted(given["pred"], features=given["features"]))
    for own, size in zip(scale.T, sizes.T, strict=True):
        assert own[size == 1].mean() > 2 * own[size < 1].mean()


def test_a_masked_channel_is_never_read():
    def scale(garbage):
        given = with_channels(FITTING)[0]
        for mesh in given["pred"] + given["truth"]:
            mesh[:, 1] = garbage * np.arange(len(mesh))
        fitted = cpfast.fit_scale(**given, mask=np.array([True, False]))
        return joined(fitted(given["pred"], features=given["features"]))[:, 0]

    np.testing.assert_array_equal(scale(1e30), scale(np.nan))


@pytest.mark.parametrize("method", ["std", "linear", "learned"])
def test_a_std_narrows_a_band_without_features(method):
    shapes, rng = draw_shapes(36, 7, (6, 9)), np.random.default_rng(0)
    stds = [rng.lognormal(0, 1, len(mesh)) for mesh in shapes.pred]
    truth = [x + std * rng.normal(size=len(x)) for x, std in zip(shapes.pred, stds, strict=True)]
    stds[0][0], truth[1][:] = np.nan, np.nan
    options = {"alpha": 0.2, "guarantee": "joint"}
    band = cpfast.calibrate(shapes.pred, truth, scale=stds, fit_scale=method, **options)
    lower, upper = band.interval(shapes.pred, scale=stds)
    assert np.isnan(lower[0]).sum() == 1
    width = np.nanmean(joined(upper) - joined(lower))
    assert width < cpfast.calibrate(shapes.pred, truth, **options).radius


def test_a_score_that_reads_a_whole_mesh_is_given_a_whole_mesh():
    class OfLargest(cpfast.Score):
        def __call__(self, pred, truth):
            return (truth - pred).abs() / pred.flatten(1).amax(1)[:, None]

    pred = [np.r_[8.0, np.ones(size)] for size in (900, 1000)]
    fitted = cpfast.fit_scale(pred, [mesh + 2 for mesh in pred], "lead", score=OfLargest())
    assert fitted(pred)[0] == pytest.approx(0.25)


def test_a_correction_with_nothing_to_correct_falls_back():
    rng = np.random.default_rng(0)
    truth = [mesh + rng.normal(size=len(mesh)) for mesh in FITTING.pred]
    with pytest.warns(UserWarning, match="held-out part of its 20 samples, so it falls back"):
        fitted = cpfast.fit_scale(FITTING.pred, truth, "corrected", features=FITTING.features)
    centre = fitted.corrected(NEW.pred, features=NEW.features)
    np.testing.assert_array_equal(joined(centre), joined(NEW.pred))


def test_meshes_of_one_size_give_a_fit_for_any_size():
    equal = draw_shapes(12, 4, (7, 7))
    fitted = cpfast.fit_scale(**{k: np.stack(x) for k, x in arrays(equal).items()}, meshes=True)
    assert "meshes [points], fitted on 12 samples with 6 features" in repr(fitted)
    scale, errors = fitted(NEW.pred, features=NEW.features), joined(NEW.pred) - joined(NEW.truth)
    assert np.corrcoef(joined(scale), abs(errors))[0, 1] > 0.4


@pytest.mark.parametrize("method", WITH_FEATURES)
def test_a_file_and_a_module_give_the_same_bounds(method, tmp_path):
    band, shapes = band_of(method), draw_shapes(2, 6, (6, 6))
    expected = np.array(band.interval(shapes.pred, features=shapes.features))
    band.save(tmp_path / "band.h5")
    loaded = cpfast.Band.load(tmp_path / "band.h5")
    np.testing.assert_array_equal(loaded.interval(shapes.pred, features=shapes.features), expected)
    with pytest.raises(ValueError, match="needs features="):
        loaded.interval(shapes.pred)
    pred, features = (torch.tensor(np.stack(x)) for x in (shapes.pred, shapes.features))
    bounds = torch.stack(loaded.as_module()(pred.requires_grad_(), features=features))
    np.testing.assert_allclose(bounds.detach(), expected, atol=1e-5)
    assert torch.autograd.grad(bounds.sum(), pred)[0].isfinite().all()
    with edited(tmp_path / "band.h5") as file:
        file["fitted_scale"].attrs["feature_count"] = 5
    with pytest.raises(ValueError, match="damaged"):
        cpfast.Band.load(tmp_path / "band.h5")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot export the fits")
def test_a_module_exports_for_any_number_of_points():
    given = with_channels(NEW)[0]
    given["truth"] = [mesh * [1, 0] + mesh[:, :1] * [0, 2] for mesh in given["truth"]]
    band = cpfast.calibrate(**given, fit_scale="learned", **FRACTION)
    pred, features = ([torch.tensor(x)[None] for x in given[k]] for k in ("pred", "features"))
    points = {1: torch.export.Dim.DYNAMIC}
    inputs = {"pred": pred[0], "features": features[0]}
    program = torch.export.export(
        band.as_module(), (), inputs, dynamic_shapes=dict.fromkeys(inputs, points)
    )
    assert pred[1].shape != pred[0].shape
    found = torch.cat(program.module()(pred=pred[1], features=features[1]))
    expected = band.interval(given["pred"][1], features=given["features"][1])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("method", ["linear", "corrected"])
def test_it_fits_and_runs_on_a_gpu(method):
    def on(device, lists):
        return [torch.tensor(mesh, dtype=torch.float32).to(device) for mesh in lists]

    given = {name: on("cuda", lists) for name, lists in arrays(FITTING).items()}
    fitted = cpfast.fit_scale(**given, method=method, weights=on("cuda", FITTING.areas))
    there, here = (
        torch.cat(fitted.corrected(on(device, NEW.pred[:3]), features=on(device, NEW.features[:3])))
        for device in ("cuda", "cpu")
    )
    assert there.is_cuda
    assert (fitted.method, there.dtype) == (method, torch.float32)
    torch.testing.assert_close(there.cpu(), here, atol=1e-4, rtol=0)


def test_stored_parameters_keep_their_meaning():
    """A file's network is defined by the code, so a change here needs a new format version."""

    def wave(*shape):
        return torch.arange(np.prod(shape), dtype=torch.float64).square().sin().view(shape)

    space, found = Space.of_meshes((1, 2)), []
    for method in ("learned", "corrected"):
        shapes = parameter_shapes(method, space, True, 0, features=2)
        parameters = {name: (wave(*shape) / 2 + 1).float() for name, shape in shapes.items()}
        for name in {"weights", "hidden", "output"} & shapes.keys():
            parameters[name] = (parameters[name] - 1) / 5
        fitted = cpfast.FittedScale(
            method, space, True, None, parameters, torch.ones(1), None, _features=2
        )
        pred = wave(9, 2)
        found.append(fitted([pred], scale=[pred.abs()], features=[pred.flip(0)])[0][4])
    np.testing.assert_allclose(torch.cat(found), [0.5229, 1.7082, 0.9565, 2.2845], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "profile", "features": None}, "no cells in common"),
        ({"method": "lead"}, "would ignore features"),
        ({"periodic": True}, "describe a grid"),
        ({"space": 1}, "describe a grid"),
        ({"method": "corrected", "symmetries": [abs]}, "describe a grid"),
        ({"weights": [0 * x for x in FITTING.areas]}, "no error to fit"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cpfast.fit_scale(**arrays(FITTING) | options)


def test_a_fit_needs_the_same_number_of_features():
    with pytest.raises(ValueError, match="3 values at each point, but the scale was fitted with 6"):
        fit("learned")(NEW.pred, features=NEW.points)
