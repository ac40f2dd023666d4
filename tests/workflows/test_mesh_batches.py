import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import cpfast
from cpfast import evaluate_model
from graph_support import Network, draw_graphs, gino_case, pyg

SIZES = [5, 5, 9, 3, 12, 7, 8, 11]
OPTIONS = {"alpha": 0.3, "guarantee": "fraction", "fraction": 0.7, "over": 1}


@pytest.fixture
def case():
    torch.manual_seed(0)
    samples = [
        {"x": torch.randn(n, 3), "y": torch.randn(n, 2), "area": torch.rand(n) ** 4} for n in SIZES
    ]
    for sample in samples:
        sample["valid"] = sample["x"][:, 0] < 1
    return torch.nn.Linear(3, 2), samples


def in_lists(samples):
    return {key: [each[key] for each in samples] for key in samples[0]}


@pytest.mark.parametrize("batching", [{}, {"batch_size": 3, "collate_fn": in_lists}])
@pytest.mark.parametrize("own", ["none", "keys", "lists"])
def test_a_model_on_meshes_gives_the_band_of_its_predictions(case, batching, own):
    model, samples = case
    lists = in_lists(samples)
    arrays = {} if own == "none" else {"weights": lists["area"], "mask": lists["valid"]}
    given = {"weights": "area", "mask": "valid"} if own == "keys" else arrays
    loader = DataLoader(samples, shuffle=own != "lists", **batching)
    band = cpfast.calibrate_model(model, loader, **OPTIONS, **given)
    expected = cpfast.calibrate([*map(model, lists["x"])], lists["y"], **OPTIONS, **arrays)
    assert repr(band) == repr(expected)
    torch.testing.assert_close(band.radius, expected.radius)


def test_what_cannot_be_matched_to_the_samples_is_refused(case):
    model, samples = case
    areas = in_lists(samples)["area"]
    for loader, options, message in [
        (DataLoader(samples, shuffle=True), OPTIONS | {"weights": areas}, "in another order"),
        (DataLoader(samples[:-1]), OPTIONS | {"weights": areas}, "7 samples but weights has 8"),
        (DataLoader(samples), OPTIONS | {"weights": "size"}, "a batch has the keys"),
        (DataLoader(torch.zeros(4, 2, 1, 3)), OPTIONS | {"weights": "area"}, "not dicts"),
        (DataLoader(samples), {}, "Choose the guarantee 'joint'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cpfast.calibrate_model(model, loader, **options)


def needed(pred, truth, area):
    """The least radius that covers 70% of a mesh's area, by a sort."""
    errors = np.abs(pred.numpy() - truth.reshape(pred.shape).numpy())
    order = errors.argsort(None)
    covered = np.repeat(area.double().numpy(), errors.size // len(area))[order].cumsum()
    return errors.ravel()[order][np.argmax(covered >= 0.7 * covered[-1])]


def check_band(model, loader, samples, pred, **options):
    """From loaders to an evaluated band, with the first 12 samples to calibrate on."""
    scores = np.array([needed(p, s["y"], s["area"]) for p, s in zip(pred, samples, strict=True)])
    radius = np.sort(scores[:12])[math.ceil(13 * 0.7) - 1]
    options["weights"] = "area"
    band = cpfast.calibrate_model(
        model, loader(samples[:12]), 0.3, guarantee="fraction", fraction=0.7, **options
    )
    assert band.radius.item() == pytest.approx(radius, rel=1e-5)
    result = evaluate_model(band, model, loader(samples[12:]), **options)
    assert result.samples == len(samples) - 12
    assert result.coverage == pytest.approx(np.mean(scores[12:] <= radius))


@pytest.mark.parametrize("size", [None, 1, 5, 12])
@pytest.mark.parametrize("sizes", [range(4, 20), [6]])
def test_a_graph_network_goes_from_a_loader_to_an_evaluated_band(size, sizes):
    torch.manual_seed(0)
    graphs, model = draw_graphs(22, sizes), Network().eval()
    pred = [model(graph).detach() for graph in graphs]
    loader = (lambda own: pyg.loader.DataLoader(own, size, shuffle=True)) if size else list
    check_band(model.train(), loader, graphs, pred)


@pytest.mark.neuraloperator2
@pytest.mark.parametrize("size", [None, 1, 5])
@pytest.mark.parametrize("has_x", [True, False])
def test_gino_goes_from_a_loader_to_an_evaluated_band(size, has_x):
    torch.manual_seed(0)
    model, samples, pred = gino_case(18, has_x)
    batching = {"batch_size": size, "collate_fn": in_lists if size != 1 else None}
    loader = (lambda own: DataLoader(own, shuffle=True, **batching)) if size else list
    check_band(model, loader, samples, pred)


@pytest.mark.parametrize("kind", ["truths", "trajectories", "arrays"])
def test_rollouts_on_meshes_meet_their_first_steps_of_truth(kind):
    torch.manual_seed(0)
    runs = [torch.randn(n, 5, 3) for n in range(4, 13)]
    data = {
        "truths": [pyg.data.Data(run[:, 0], y=run[:, 1:]) for run in runs],
        "trajectories": pyg.loader.DataLoader([*map(pyg.data.Data, runs)], 4, shuffle=True),
        "arrays": runs,
    }[kind]
    options = {"guarantee": "joint", "over": (1, 3), "history": None if kind == "truths" else 1}
    band = cpfast.calibrate_model(lambda x: x / 2, data, 0.1, steps=2, **options)
    errors = [max((run[:, 0] / 2**k - run[:, k]).abs().max() for run in runs) for k in (1, 2)]
    torch.testing.assert_close(band.radius.flatten(), torch.stack(errors))


@pytest.mark.parametrize("size", [1, 2])
def test_a_processor_may_make_a_meshs_input_and_truth(case, size):
    class Processor:
        def preprocess(self, sample):
            return {"points": sample["raw"] - 1, "x": None, "y": sample["press"] / 50}

        def postprocess(self, out, sample):
            return 50 * out, sample | {"y": 50 * sample["y"]}

    model, samples = case
    raw = [{"raw": sample["x"], "press": sample["y"]} for sample in samples]
    loader = DataLoader(raw, size, shuffle=True, collate_fn=in_lists if size > 1 else None)
    options = {"guarantee": "joint", "data_processor": Processor(), "meshes": True}
    band = cpfast.calibrate_model(lambda points: model(points), loader, 0.2, **options)
    errors = [(50 * model(sample["x"] - 1) - sample["y"]).abs().max() for sample in samples]
    torch.testing.assert_close(band.radius.squeeze(), max(errors).detach())


def test_neither_points_nor_batches_in_a_list_are_taken_for_meshes():
    samples = [{"x": torch.randn(n, 4, 2), "y": torch.randn(n, 2)} for n in range(3, 12)]
    model, options = lambda x: x.sum(-2), {"alpha": 0.1, "guarantee": "joint"}
    with pytest.raises(ValueError, match="Pass that number as max_samples"):
        cpfast.calibrate_model(model, samples, **options)
    band = cpfast.calibrate_model(model, samples, meshes=True, **options)
    assert band.radius == max((model(sample["x"]) - sample["y"]).abs().max() for sample in samples)


def test_graphs_of_one_size_are_meshes_unless_told_otherwise():
    graphs, model = draw_graphs(9, [6]), Network()
    assert cpfast.calibrate_model(model, graphs, 0.1, meshes=False).radius.shape == (6, 2)
    band = cpfast.calibrate_model(model, graphs, 0.1, guarantee="joint")
    assert band.interval([torch.zeros(11, 2)])[0][0].shape == (11, 2)


def test_a_drag_has_one_row_for_each_graph():
    graphs, model = draw_graphs(9), Network("graph").eval()
    for graph in graphs:
        graph.y = graph.y[0]
    batch = pyg.data.Batch.from_data_list(graphs)
    errors = (model(batch).detach() - batch.y.view(9, 2)).abs()
    band = cpfast.calibrate_model(model, pyg.loader.DataLoader(graphs, 9), 0.1)
    torch.testing.assert_close(band.radius, errors.amax(0, keepdim=True))


def test_labels_are_attributes_of_graphs():
    graphs, model = draw_graphs(12), Network()
    options = {"alpha": 0.3, "guarantee": "joint"}
    loader = pyg.loader.DataLoader(graphs, 5, shuffle=True)
    pred, truth = cpfast.predict(model, graphs), [graph.y for graph in graphs]
    expected = cpfast.calibrate(pred, truth, strata=[*"ab" * 6], **options)
    for data, strata in [(loader, "kind"), (graphs, "kind"), (loader, lambda batch: batch.kind)]:
        band = cpfast.calibrate_model(model, data, strata=strata, **options)
        torch.testing.assert_close(band.radius, expected.radius)


def test_windows_of_one_run_on_a_mesh_are_one_cluster():
    torch.manual_seed(0)
    runs = [torch.randn(n, 5, 1) for n in range(20, 30)]
    graphs = [pyg.data.Data(x[:, t], y=x[:, t + 1 : t + 3]) for x in runs for t in range(3)]
    options = {"alpha": 0.2, "guarantee": "joint", "steps": 2}
    band = cpfast.calibrate_model(torch.sin, graphs, **options)
    told = cpfast.calibrate_model(torch.sin, graphs, clusters=np.arange(30) // 3, **options)
    apart = cpfast.calibrate_model(torch.sin, graphs, clusters=np.arange(30), **options)
    assert band.radius == told.radius != apart.radius


@pytest.mark.parametrize("kind", ["graphs", "dicts"])
def test_named_features_are_joined_for_a_fit(kind):
    torch.manual_seed(0)
    graphs, model = draw_graphs(30), torch.nn.Linear(3, 2)
    pred, truth = cpfast.predict(model, graphs), [graph.y for graph in graphs]
    tables = [torch.column_stack([g.pos, g.area, g.area**0 * g.mach]) for g in graphs]
    fit = cpfast.fit_scale(pred[:15], truth[:15], "linear", features=tables[:15])
    options = {"alpha": 0.2, "guarantee": "joint", "fit_scale": fit}
    expected = cpfast.calibrate(pred[15:], truth[15:], features=tables[15:], **options)
    if kind == "graphs":
        loader = pyg.loader.DataLoader(graphs[15:], 4, shuffle=True)
    else:
        loader = DataLoader([graph.to_dict() for graph in graphs[15:]], shuffle=True)
    names = ["pos", "area", "mach"]
    for data, features in [(loader, names), (loader.dataset, tables[15:])]:
        band = cpfast.calibrate_model(model, data, features=features, **options)
        torch.testing.assert_close(band.radius, expected.radius)
        width = expected.evaluate(pred[15:], truth[15:], features=tables[15:]).mean_width
        found = evaluate_model(band, model, data, features=features).mean_width
        assert found == pytest.approx(width, rel=1e-4)


@pytest.mark.parametrize("given", ["array", "key", pytest.param("shared", marks=pytest.mark.slow)])
def test_features_of_grids_follow_their_samples(given):
    torch.manual_seed(0)
    x, y, land = torch.randn(3, 60, 1, 6, 5)
    own = land[0, 0, ..., None] if given == "shared" else land[..., None]
    first, rest = (own, own) if given == "shared" else own.split(30)
    method = "learned" if given == "shared" else "linear"
    fit = cpfast.fit_scale(x[:30], (y + land)[:30], method, features=first)
    expected = cpfast.calibrate(x[30:], y[30:], 0.2, fit_scale=fit, features=rest)
    samples = [{"x": x[i], "y": y[i], "land": land[i, ..., None]} for i in range(30, 60)]
    loader = DataLoader(samples, 7, shuffle=given != "array")
    features = "land" if given == "key" else rest
    band = cpfast.calibrate_model(lambda x: x, loader, 0.2, fit_scale=fit, features=features)
    torch.testing.assert_close(band.radius, expected.radius)


def test_a_band_on_car_surfaces_covers_the_promised_area(public_data):
    """Patches of real cars, each with a made-up error that is larger on small triangles."""
    cars = torch.load(public_data / "neuraloperator" / "mini_car.pt", weights_only=True)
    surfaces = [
        (
            car["triangle_areas"],
            car["press"][0, torch.cdist(car["centroids"], car["vertices"]).argmin(1)],
        )
        for car in cars
    ]
    rng, pred, truth, areas = np.random.default_rng(0), [], [], []
    for _ in range(300):
        area, pressure = surfaces[rng.integers(len(surfaces))]
        patch = torch.from_numpy(rng.permutation(len(area))[: rng.integers(200, 2000)])
        error = torch.from_numpy(rng.normal(0, rng.uniform(1, 2), len(patch))).float()
        pred.append(pressure[patch] + error * area[patch] ** -0.5)
        truth.append(pressure[patch])
        areas.append(area[patch])
    options = {"alpha": 0.1, "guarantee": "average"}
    band = cpfast.calibrate(pred[:150], truth[:150], weights=areas[:150], **options)
    lowers, uppers = band.interval(pred[150:])
    shares = [
        float(area[(low <= y) & (y <= high)].sum() / area.sum())
        for low, high, y, area in zip(lowers, uppers, truth[150:], areas[150:], strict=True)
    ]
    coverage = band.evaluate(pred[150:], truth[150:], weights=areas[150:]).coverage
    assert coverage == pytest.approx(np.mean(shares), abs=1e-5)
    assert 0.89 < coverage < 0.925
    assert band.radius < cpfast.calibrate(pred[:150], truth[:150], **options).radius
