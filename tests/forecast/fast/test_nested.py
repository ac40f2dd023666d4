"""neuraloperator's FNO inside other code, against the same model as it is."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from neuralop.models import FNO
from torch import nn
from torch.nn import functional

from cpfast import build_operator, ensemble, mc_dropout, predict, record_paths, rollout, wrap
from cpfast.forecast import memory
from cpfast.forecast.fast import nested
from cpfast.forecast.fast.plan import Plan

pytestmark = pytest.mark.neuraloperator2

PLANNED = "the plan matched the operator within the model"


class Outer(nn.Module):
    def __init__(self, script, **options):
        super().__init__()
        self.fno, self.script, self.calls = FNO((4, 6), 4, 2, 8, n_layers=2, **options), script, 0
        self.dropout = nn.Dropout(0.2)

    def forward(self, x):
        self.calls += 1
        return self.script(self, x)


def both_ways(call, model, **options):
    """The fast path, and the results with it and without."""
    history = torch.randn(3, 2, 2, 9, 12)
    with record_paths() as paths:
        results = [
            call(copy.deepcopy(model), history, 3, fast=fast, **options) for fast in (True, False)
        ]
    return paths[0], *results


def assert_close(found, expected, tolerance=1e-5):
    assert (found - expected).norm() <= tolerance * expected.norm()


def by_keyword(self, x):
    return self.fno(x=x, output_shape=None)


def on_two_grids(self, x):
    return self.fno(x) + self.fno(functional.pad(x, (0, 3)))[..., :-3]


def keeps_its_results(self, x):
    first, second = self.fno(x), self.fno(x.flip(1).mT.contiguous().mT)
    return first.view(len(x), -1).view_as(second) - 2 * second


def folds_the_batch(self, x):
    return self.fno(torch.cat([x, -x])).unflatten(0, (2, -1)).diff(dim=0)[0]


def resamples(self, x):
    return self.fno(x[..., ::2], output_shape=(9, 12))


def differentiates(self, x):
    with torch.enable_grad():
        return torch.autograd.grad(self.fno(x.requires_grad_()).square().sum(), x)[0][:, :2]


def scales_a_weight(self, x):
    self.fno.lifting.fcs[0].weight.mul_(1.5 if self.calls > 1 else 1)
    return self.fno(x)


def replaces_a_weight(self, x):
    y = self.fno(x)
    self.fno.projection.fcs[1].bias = nn.Parameter(self.fno.projection.fcs[1].bias + 1)
    return y


def drops_modes(self, x):
    y = self.fno(x)
    self.fno.fno_blocks.convs[0].n_modes = (2, 2)
    return y


def edits_a_list(self, x):
    y = self.fno(x)
    self.fno.fno_blocks.convs[0].n_modes[0] = 2
    return y


def adds_a_hook(self, x):
    y = self.fno(x)
    self.fno.lifting.register_forward_hook(lambda _, __, output: 2 * output)
    return y


def trains_itself(self, x):
    with torch.enable_grad():
        self.fno(x).square().sum().backward()
    torch.optim.Adam(self.fno.lifting.parameters(), 0.1, fused=True).step()
    return self.fno(x)


def writes_through_data(self, x):
    self.fno.lifting.fcs[0].weight.data.mul_(1.5)
    return self.fno(x)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        *((each, PLANNED) for each in (by_keyword, keeps_its_results, folds_the_batch)),
        *((each, "has not called") for each in (resamples, differentiates)),
        *(
            (each, "changed")
            for each in (scales_a_weight, replaces_a_weight, drops_modes, adds_a_hook)
        ),
        *((each, "changed") for each in (trains_itself, writes_through_data, edits_a_list)),
        (on_two_grids, "changed"),  # The operator keeps the grid that it saw last.
    ],
)
def test_the_outer_code_runs_as_it_is(script, reason):
    path, fast, plain = both_ways(rollout, Outer(script), batch_size=3)
    assert reason in path.reason
    assert_close(fast, plain)


def replicated(module):
    """A replica with tensors of its own, as DataParallel makes one for each card."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = child and replicated(child)
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.detach().clone())
    return replica


@pytest.mark.parametrize(
    "duplicate", [replicated, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_that_is_made_during_a_step_runs_its_own_layers(duplicate):
    def script(self, x):
        other = duplicate(self.fno)
        other._modules = {**other._modules, "projection": nn.Identity()}
        return self.fno(x) + other(x)[:, :2]

    path, fast, plain = both_ways(rollout, Outer(script), batch_size=3)
    assert path.reason.startswith(PLANNED)
    assert_close(fast, plain)


def test_data_parallel_gives_each_card_its_own_weights():
    def replicate(module, cards):
        first, second = (replicated(module) for _ in cards)
        second.projection.fcs[1].bias += 1  # Which tells them apart.
        return first, second

    def parallel_apply(replicas, inputs, _):
        with ThreadPoolExecutor(2) as pool:
            return [*pool.map(torch.no_grad()(lambda each, x: each(*x)), replicas, inputs)]

    class TwoCards(nn.DataParallel):
        def __init__(self, module):
            nn.Module.__init__(self)
            self.module, self.device_ids, self.output_device = module, [0, 1], 0
            self.src_device_obj = torch.device("cpu")
            self.replicate, self.parallel_apply = replicate, parallel_apply
            self.scatter = lambda inputs, *_: ([(half,) for half in inputs[0].chunk(2)], None)
            self.gather = lambda outputs, _: torch.cat(outputs)

    inner, x = FNO((4, 6), 4, 2, 8, n_layers=2), torch.randn(4, 4, 9, 12)
    expected = inner(x) + torch.tensor([0, 0, 1, 1]).view(4, 1, 1, 1)
    assert_close(predict(TwoCards(inner), x, batch_size=4), expected)


def test_only_the_calls_thread_and_stream_use_the_plans_memory(monkeypatch):
    users, stream, unroll = set(), [0], Plan.unroll

    def noted(*args, **kwargs):
        users.add((threading.get_ident(), *stream))
        return unroll(*args, **kwargs)

    def script(self, x):
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(torch.no_grad()(self.fno), -x).result()
        stream[0] = 1
        aside = self.fno(2 * x)
        stream[0] = 0
        return self.fno(x) + elsewhere + aside

    monkeypatch.setattr(Plan, "unroll", noted)
    monkeypatch.setattr(nested, "current_stream", lambda _: stream[0])
    _, fast, plain = both_ways(rollout, Outer(script), batch_size=3)
    assert users == {(threading.get_ident(), 0)}
    assert_close(fast, plain)


def drops_around(self, x):
    return self.dropout(self.fno(self.dropout(x))) + functional.dropout(self.fno(x), 0.1, False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("script", [drops_around, folds_the_batch])
def test_dropout_has_the_masks_of_the_plain_path(script, device, monkeypatch):
    monkeypatch.setattr(memory, "_PLAN_MEMORY_PER_THREAD", 1)  # The plan takes a batch in parts.
    model = Outer(script, channel_mlp_dropout=0.3)
    with torch.backends.cudnn.flags(allow_tf32=False):
        path, fast, plain = both_ways(mc_dropout, model, samples=3, seed=0, device=device)
    assert path.fast == (script is drops_around)
    assert_close(fast.mean, plain.mean)
    assert_close(fast.std, plain.std, 1e-4)


def test_a_uno_keeps_its_plan_too():
    inner = build_operator("uno", modes=(4, 4), width=4, in_channels=4, out_channels=2, dropout=0.2)
    path, fast, plain = both_ways(mc_dropout, wrap(inner, residual=True), samples=3, seed=0)
    assert path.reason.startswith(PLANNED)
    assert_close(fast.mean, plain.mean)
    assert_close(fast.std, plain.std, 1e-4)


def test_wrapped_models_that_share_an_fno_leave_it_as_it_was():
    inner, x = FNO((4, 6), 4, 2, 8, n_layers=2), torch.randn(3, 4, 9, 12)
    models = [wrap(inner, decode=lambda y: y * inner.n_layers), wrap(inner, encode=torch.sin)]
    names = set(vars(inner))
    with record_paths() as paths:
        forecast = ensemble(models, x)
    assert [path.reason[: len(PLANNED)] for path in paths] == [PLANNED] * 2
    assert_close(forecast.mean, inner(x) + inner(x.sin()) / 2)
    with pytest.raises(RuntimeError, match="channels"):
        predict(models[0], x[:, :3])
    assert set(vars(inner)) == names


def test_the_check_catches_another_version(monkeypatch):
    model = Outer(by_keyword)
    layer = type(model.fno.fno_blocks.convs[0])
    monkeypatch.setattr(layer, "transform", lambda self, x, **_: 1.01 * x)
    path, fast, plain = both_ways(rollout, model, batch_size=3)
    assert not path.fast
    assert "differed" in path.reason
    assert torch.equal(fast, plain)
