"""The forecast functions on meshes, against hand-written loops."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close as close
from torch.utils.data import DataLoader

import cpfast
from cpfast import ensemble, mc_dropout, predict, rollout, sample, wrap
from graph_support import Network, draw_graphs, gino_case, pyg

SIZES = [5, 5, 9, 1, 12]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def alone(call, graphs):
    with torch.no_grad():
        return [call(pyg.data.Batch.from_data_list([graph])) for graph in graphs]


def centred(x):
    """It needs the batch's axis, and would show another mesh's points."""
    return x - x.mean(1, keepdim=True)


WAYS = {
    "arrays": lambda xs: xs,
    "objects": lambda xs: np.array([x.numpy() for x in xs], dtype=object),
    "generator": iter,
    "dicts": lambda xs: [{"x": x} for x in xs],
    "batches of one": lambda xs: [{"x": x[None]} for x in xs],
    "dict of lists": lambda xs: {"x": xs},
    "loader": DataLoader,
    "loader of dicts": lambda xs: DataLoader([{"x": x, "name": "car"} for x in xs]),
    "loader of pairs": lambda xs: DataLoader([(x, x) for x in xs]),
    "loader of lists": lambda xs: DataLoader(xs, batch_size=2, collate_fn=list),
    "dataset": lambda xs: torch.utils.data.Subset([{"x": x} for x in xs], range(len(xs))),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_mesh_is_a_batch_of_one(way):
    xs = [torch.randn(n, 3) for n in SIZES]
    pred = predict(centred, WAYS[way](xs))
    assert {*map(type, pred)} == {np.ndarray if way == "objects" else torch.Tensor}
    close([*map(torch.as_tensor, pred)], [x - x.mean(0) for x in xs])


def test_arrays_of_one_size_are_meshes_on_request():
    xs = [*torch.randn(3, 4, 2)]
    assert predict(centred, xs).shape == (3, 4, 2)
    close(predict(centred, xs, meshes=True), [x - x.mean(0) for x in xs])


@pytest.mark.parametrize(
    ("layout", "model"),
    [("b c n", lambda x: x.cumsum(2)[:, :2]), ("(b n) c", lambda x: x.cumsum(0)[:, :2])],
)
def test_wrap_lays_a_mesh_out(layout, model):
    xs = [torch.randn(n, 3) for n in SIZES]
    close(predict(wrap(model, input=layout), xs), [x.cumsum(0)[:, :2] for x in xs])


def test_a_numpy_model_takes_meshes():
    xs = [np.random.default_rng(n).normal(size=(n, 3)) for n in SIZES]
    pred = predict(wrap(lambda x: np.cumsum(x, 1), arrays="numpy"), xs)
    close(pred, [x.cumsum(0) for x in xs])


@pytest.mark.parametrize("size", [None, 1, 3, 20])
@pytest.mark.parametrize("level", ["nodes", "graph", "edges", "mixing"])
def test_a_graphs_result_is_its_own_in_any_batch(size, level):
    graphs, model = draw_graphs(14), Network(level)
    expected = alone(copy.deepcopy(model).eval(), graphs)
    data = graphs if size is None else pyg.loader.DataLoader(graphs, size)
    close(predict(model, data, batch_size=size), expected)
    assert model.training
    assert not model.norm.num_batches_tracked


def test_small_graphs_are_joined_unless_that_is_switched_off():
    graphs, sizes = draw_graphs(40), []

    def model(data):
        sizes.append(data.num_graphs)
        return data.x

    close(predict(model, graphs, batch_size=20), [graph.x for graph in graphs])
    assert sizes == [1, 1, 1, 3, 20, 20]
    sizes.clear()
    predict(model, graphs, fast=False)
    assert sizes == [1] * 40


@pytest.mark.parametrize("size", [None, 9])
def test_mixing_shows_when_the_first_graphs_share_one_geometry(size):
    places = torch.rand(2, 6, 3)
    graphs = [pyg.data.Data(torch.randn(6, 3), pos=places[i // 12]) for i in range(24)]

    def model(data):
        return data.x + data.pos - data.pos.mean(0)

    close(predict(model, graphs, batch_size=size), alone(model, graphs))


@pytest.mark.parametrize("channel", [0, 1])
def test_mixing_shows_beside_a_large_pressure(channel):
    def model(data):
        out = data.x[:, :2] + torch.tensor([1e5, 0])
        out[:, channel] -= data.x[:, channel].mean()
        return out

    graphs = draw_graphs(12)
    close(predict(model, graphs), alone(model, graphs), rtol=0, atol=0)


def test_graphs_come_in_many_containers():
    graphs, model = draw_graphs(4, sizes=[6]), Network().eval()
    expected = alone(model, graphs)
    stored = pyg.data.InMemoryDataset()
    stored.data, stored.slices = stored.collate(graphs)
    for data in (
        pyg.data.Batch.from_data_list(graphs),
        stored,
        pyg.loader.DataListLoader(graphs, 3),
        [*pyg.loader.DataLoader(graphs, 3)],
    ):
        close(predict(model, data), expected)
    close(predict(model, graphs[2]), expected[2:3])


def test_arguments_go_by_the_names_in_the_signature():
    graphs = draw_graphs(3)
    conv, linear = pyg.nn.GCNConv(3, 2), nn.Linear(3, 2)
    stock, whole = pyg.nn.GraphSAGE(3, 4, 2).eval(), Network().eval()
    chain = pyg.nn.Sequential("x, edge_index", [(conv, "x, edge_index -> x"), nn.Tanh()])
    for model, call in [
        (conv, lambda g: conv(g.x, g.edge_index)),
        (stock, lambda g: stock(g.x, g.edge_index)),
        (chain, lambda g: chain(g.x, g.edge_index)),
        (nn.Sequential(linear), lambda g: linear(g.x)),
        (nn.Sequential(whole), whole),
        (nn.DataParallel(conv), lambda g: conv(g.x, g.edge_index)),
        (torch.sin, lambda g: g.x.sin()),
        (lambda h, edge_index: conv(h, edge_index), lambda g: conv(g.x, g.edge_index)),
        (lambda pos, batch: pos + batch[:, None], lambda g: g.pos),
        (lambda batch: batch.pos * batch.num_graphs, lambda g: g.pos),
        (lambda x, edge_attr: x if edge_attr is None else None, lambda g: g.x),
        (lambda x, num_nodes: x / num_nodes, lambda g: g.x / len(g.x)),
    ]:
        close(predict(model, graphs), alone(call, graphs))
    adapted = predict(conv, graphs, adapt=lambda model, g: model(g.pos, g.edge_index))
    close(adapted, alone(lambda g: conv(g.pos, g.edge_index), graphs))
    followed = pyg.loader.DataLoader(graphs, 2, follow_batch=["pos"])
    close(predict(lambda g: g.pos_batch + 1.0, followed), [g.area**0 for g in graphs])


def test_the_model_never_gets_the_truth():
    graphs = draw_graphs(2)
    dicts = [{"x": graph.x, "y": graph.y} for graph in graphs]
    for model, data in [
        (lambda data: data.y + 0, graphs),
        (lambda x, y: y + 0, graphs),
        (lambda x, y: y + 0, dicts),
        (lambda x, **others: others["y"], dicts),
        (wrap(torch.sin, decode=lambda out, y: y), dicts),
    ]:
        with pytest.raises((TypeError, KeyError)):
            predict(model, data)


def test_a_model_that_writes_into_its_graph_changes_nothing():
    graphs = draw_graphs(9)
    before = copy.deepcopy(graphs)

    def model(data):
        data.x += data.pos.mul_(2)
        data.edge_index.zero_()
        data.extra = data.area = None
        return data.x

    expected = [graph.x + 2 * graph.pos for graph in graphs]
    forecast = ensemble([model, model], graphs)
    close(forecast.mean, expected)
    assert not any(std.any() for std in forecast.std)
    last = [frames[:, -1] for frames in rollout(model, graphs, 3)]
    close(last, [graph.x + 6 * graph.pos for graph in graphs])
    for graph, old in zip(graphs, before, strict=True):
        assert graph.to_dict().keys() == old.to_dict().keys()
        assert all(graph[key].equal(old[key]) for key in ("x", "pos", "edge_index", "area", "y"))


@pytest.mark.parametrize("size", [1, 10])
def test_the_output_replaces_the_first_channels_of_x(size):
    graphs, network = draw_graphs(10), Network().eval()
    model = wrap(network, encode=lambda x: x / 2, residual=True, feedback=[1])

    def by_hand(graph):
        x, frames = graph.x, []
        for _ in range(3):
            graph.x = x / 2
            frames.append(network(graph) + x[:, :1] * torch.tensor([0, 1]))
            x = torch.cat([frames[-1][:, 1:], x[:, 1:]], 1)
        return torch.stack(frames, 1)

    close(rollout(model, graphs, 3, batch_size=size), alone(by_hand, graphs))
    with pytest.raises(ValueError, match="replace x's first ones"):
        rollout(network, graphs, 3)


def test_a_window_of_frames_moves_on():
    xs = [torch.randn(n, 2, 3) for n in SIZES]
    for x, pred in zip(xs, rollout(lambda x: x.sum(2), xs, 3), strict=True):
        a, b = x.unbind(1)
        close(pred, torch.stack([a + b, a + 2 * b, 2 * a + 3 * b], 1))


@pytest.mark.parametrize("kind", ["arrays", "graphs", "whole graphs"])
def test_static_forcing_and_state_are_each_meshs_own(kind):
    graphs = draw_graphs(3)
    gain, wind = torch.rand(3, 1), [torch.randn(2, *graph.x.shape) for graph in graphs]
    state = ([graph.pos for graph in graphs], torch.ones(1, 1))

    def model(x, gain, wind, state):
        assert x.shape == wind.shape == state[0].shape
        return gain * x + wind + state[0], (state[0] + state[1], state[1])

    data = [graph.x for graph in graphs] if kind == "arrays" else graphs
    whole = lambda data, state: model(data.x, data.gain, data.wind, state)  # noqa: E731
    options = {"static": {"gain": gain}, "forcing": {"wind": wind}, "state": state}
    pred = rollout(whole if kind == "whole graphs" else model, data, 2, **options)
    for i, graph in enumerate(graphs):
        first = gain[i] * graph.x + wind[i][0] + graph.pos
        close(pred[i], torch.stack([first, gain[i] * first + wind[i][1] + graph.pos + 1], 1))
    for count in (data[:2], data + data):
        with pytest.raises(ValueError, match="has 3 entries, but there are"):
            rollout(model, count, 2, **options)


def test_an_ensemble_has_the_moments_of_its_members():
    graphs, models = draw_graphs(9), [Network().eval() for _ in range(3)]
    members = [torch.stack(own) for own in zip(*(alone(m, graphs) for m in models), strict=True)]
    forecast = ensemble(models, graphs)
    close(forecast.mean, [own.mean(0) for own in members])
    close(forecast.std, [own.std(0) for own in members])
    band = cpfast.calibrate(forecast, [graph.y for graph in graphs], 0.1, guarantee="joint")
    scores = [
        ((g.y - m.mean(0)).abs() / m.std(0)).max() for g, m in zip(graphs, members, strict=True)
    ]
    close(band.radius.squeeze(), max(scores), rtol=1e-3, atol=0)


def test_dropout_is_independent_and_seeded_for_any_batch():
    graphs = [pyg.data.Data(x=torch.ones(300, 1))] * 3
    forecast = mc_dropout(nn.Dropout(0.5), graphs, samples=8, seed=0)
    kept = torch.cat(forecast.mean, 1) * 4
    close(kept.var(0), torch.full((3,), 2.0), atol=0.5, rtol=0)  # That of a binomial count.
    close(kept.T.corrcoef(), torch.eye(3), atol=0.2, rtol=0)
    graphs, model = draw_graphs(5), Network()
    runs = [
        mc_dropout(model, pyg.loader.DataLoader(graphs, size), samples=3, seed=1, batch_size=size)
        for size in (1, 4)
    ]
    close(runs[0].std, runs[1].std, rtol=0, atol=0)
    assert all(std.any() for std in runs[0].std)
    assert not model.norm.num_batches_tracked
    added = mc_dropout(pyg.nn.GCNConv(3, 2), graphs, samples=3, rate=0.5, seed=0)
    assert all(std.any() for std in added.std)


def test_sampled_members_are_independent_and_seeded_for_any_batch():
    graphs = [pyg.data.Data(x=torch.zeros(n, 1)) for n in (400, 400, 300)]
    walk = lambda data: data.x.add_(torch.randn_like(data.x))  # noqa: E731
    runs = [
        sample(walk, pyg.loader.DataLoader(graphs, size), 2, members=3, seed=0) for size in (1, 3)
    ]
    close(runs[0].array, runs[1].array, rtol=0, atol=0)
    assert [own.shape for own in runs[0].array] == [(3, n, 2, 1) for n in (400, 400, 300)]
    last = torch.cat([own[:, :300, 1, 0] for own in runs[0].array])
    close(last.cov(), 2 * torch.eye(9), atol=0.6, rtol=0)
    truth = [torch.zeros(n, 2, 1) for n in (400, 400, 300)]
    assert cpfast.calibrate(runs[0], truth, 0.5, guarantee="average").radius.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_graph_is_cast_to_the_models_type(dtype):
    graphs, model = draw_graphs(3), Network().to(dtype).eval()
    cast = [g.clone().apply(lambda x: x.to(dtype), "x", "pos") for g in graphs]
    wide = torch.promote_types(dtype, torch.float32)
    close(predict(model, graphs), [out.to(wide) for out in alone(model, cast)])


@pytest.mark.cuda
def test_graphs_go_to_the_models_device_and_results_come_back():
    graphs, model = draw_graphs(9), nn.Linear(3, 2)
    expected = predict(model, graphs)
    close(predict(model, graphs, device="cuda"), expected)
    there = predict(model, [graph.clone().cuda() for graph in graphs])
    close(there, [own.cuda() for own in expected])
    assert not any(graph.x.is_cuda for graph in graphs)


@pytest.mark.neuraloperator2
@pytest.mark.parametrize("has_x", [True, False])
def test_gino_takes_dicts_with_or_without_a_batch_axis(has_x):
    model, samples, expected = gino_case(3, has_x)
    close(predict(model, samples), expected)
    close(predict(model, [*DataLoader(samples)]), expected)


def test_what_would_go_wrong_is_refused():
    graphs, xs = draw_graphs(3), [torch.zeros(2, 1, n) for n in (3, 4)]
    changed = pyg.data.Batch.from_data_list(graphs)
    changed.edge_index = pyg.utils.add_self_loops(changed.edge_index)[0]
    joined = pyg.data.Data(x=changed.x, batch=changed.batch)
    for call, message in [
        (lambda: predict(torch.sin, pyg.loader.DataLoader(graphs, shuffle=True)), "shuffles"),
        (lambda: predict(torch.sin, [pyg.data.HeteroData()]), "is a HeteroData"),
        (lambda: predict(torch.sin, changed), "set after its graphs were joined"),
        (lambda: predict(torch.sin, joined), "holds several graphs"),
        (lambda: predict(torch.sin, [(graph, graph.y) for graph in graphs]), "paired with other"),
        (
            lambda: predict(torch.sin, pyg.loader.DenseDataLoader([pyg.data.Data(xs[0])])),
            "cannot be split",
        ),
        (lambda: cpfast.symmetry_average(torch.sin, graphs, 1, transforms=[None] * 2), "a grid"),
        (lambda: predict(torch.sin, [], meshes=True), "no meshes"),
        (lambda: predict(lambda data: data, graphs), "one real tensor"),
        (lambda: predict(lambda x: x[0], xs), "first axis must be the batch"),
        (lambda: predict(lambda x: x, graphs, static={"gain": [1.0]}), "does not take 'gain'"),
        (lambda: rollout(torch.sin, xs, 2), "only the number of points may differ"),
        (lambda: rollout(torch.sin, [{"pos": xs[0][0]}], 2), "has no x"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
