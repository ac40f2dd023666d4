"""The inference plan against neuraloperator's own forward pass."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from cpfast.forecast import (
    Transform,
    build_operator,
    ensemble,
    equivariance_error,
    mc_dropout,
    record_paths,
    rollout,
    symmetry_average,
)
from cpfast.forecast.normalised import Normalised

neuralop = pytest.importorskip("neuralop")
pytestmark = [
    pytest.mark.neuraloperator2,
    pytest.mark.filterwarnings("ignore::UserWarning:(tensorly|tltorch|neuralop)"),
]


def fno(modes=(4, 6), channels=(4, 2), **options):
    model = neuralop.models.FNO(modes, *channels, 6, **{"n_layers": 3, **options})
    for name, parameter in model.named_parameters():
        if "skips" in name or "norm" in name:  # These start at 1 or 0, which would hide them.
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def stock(model, history, steps):
    frames = list(history.unbind(1))
    for _ in range(steps):
        frames.append(model(torch.cat(frames[-history.shape[1] :], dim=1)))
    return torch.stack(frames[history.shape[1] :], dim=1)


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def path_of(model, history, steps=3, **options):
    """The path that ran, once its answer has been compared with the stock loop's."""
    with record_paths() as paths:
        pred = rollout(model, history, steps, **options)
    assert_close(pred, stock(model, history, steps))
    (path,) = paths
    return path


GRIDS = [((6,), (17,)), ((4, 6), (9, 12)), ((5, 3, 4), (6, 7, 5))]
PLANNED = [
    {},
    {"n_layers": 1},
    {"positional_embedding": None},
    {"lifting_channel_ratio": 0, "projection_channel_ratio": 0.5},
    {"non_linearity": functional.relu},
    {"non_linearity": nn.GELU()},
    {"non_linearity": functional.silu, "norm": "group_norm"},
    {"non_linearity": nn.SiLU(), "norm": "group_norm", "preactivation": True},
    {"non_linearity": torch.tanh, "norm": "instance_norm", "domain_padding": 0.2},
    {"non_linearity": nn.Tanh(), "norm": "group_norm", "fno_skip": None, "use_channel_mlp": False},
    {"use_channel_mlp": False},
    {"use_channel_mlp": False, "preactivation": True},
    {"channel_mlp_expansion": 3, "channel_mlp_skip": "linear", "fno_skip": "soft-gating"},
    {"channel_mlp_skip": "identity", "fno_skip": "identity"},
    {"channel_mlp_skip": None, "fno_skip": None},
    {"domain_padding": 0.2},
    {"domain_padding": 0.3, "preactivation": True, "stabilizer": "tanh"},
    {"separable": True},
    {"factorization": "tucker", "rank": 0.5},
    {"factorization": "tucker", "rank": 0.5, "separable": True},
    {"factorization": "cp", "rank": 0.5},
    {"factorization": "tt", "rank": 0.5, "implementation": "reconstructed"},
]


@pytest.mark.parametrize(("modes", "space"), GRIDS)
@pytest.mark.parametrize("options", PLANNED, ids=", ".join)
def test_constructor_options(modes, space, options):
    model, history = fno(modes, channel_mlp_dropout=0.2, **options), torch.randn(2, 2, 2, *space)
    path = path_of(model.eval(), history)
    assert path.fast, path.reason
    if options.get("use_channel_mlp", True):
        with record_paths() as paths:
            fast, plain = (
                mc_dropout(model, history, 2, samples=3, seed=1, fast=on) for on in (True, False)
            )
        assert [path.fast for path in paths] == [True, False]
        assert_close(fast.mean, plain.mean)
        assert (fast.std - plain.std).norm() <= 1e-5 * plain.mean.norm()


@pytest.mark.parametrize(
    ("modes", "space"),
    [
        ((32, 32), (8, 8)),
        ((32, 32), (7, 9)),
        ((7, 7), (16, 10)),
        ((4, 4), (31, 2)),
        ((200,), (131,)),
        ((4, 4, 4), (3, 8, 4)),
    ],
)
def test_grids_on_every_back_end(backend, modes, space):
    history = backend.put(torch.randn(2, 2, 2, *space))
    with torch.backends.cudnn.flags(allow_tf32=False):
        path = path_of(fno(modes).to(backend.device), history)
    assert path.fast, path.reason


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"non_linearity": torch.sin}, "non_linearity is sin"),
        ({"non_linearity": nn.GELU("tanh")}, "non_linearity is GELU"),
        ({"resolution_scaling_factor": [2, 0.5, 1]}, "resolution_scaling_factor"),
    ],
)
def test_other_options_run_as_they_are(options, reason):
    path = path_of(fno(**options), torch.randn(2, 2, 2, 8, 8))
    assert not path.fast
    assert reason in path.reason


@pytest.mark.parametrize("norm", ["group_norm", "instance_norm"])
@pytest.mark.parametrize("preactivation", [False, True])
def test_norms_on_every_back_end(backend, norm, preactivation):
    model = fno(norm=norm, preactivation=preactivation, non_linearity=functional.silu, n_layers=2)
    with torch.backends.cudnn.flags(allow_tf32=False):
        path = path_of(model.to(backend.device), backend.put(torch.randn(2, 2, 2, 7, 8)), steps=2)
    assert path.reason.startswith("the plan matched")


def test_an_instance_norm_with_options_is_not_planned():
    model = fno(norm="instance_norm")
    model.fno_blocks.norm[3].kwargs = {"eps": 1.0001e-5}
    assert "kwargs={}" in path_of(model, torch.randn(2, 2, 2, 8, 8)).reason


def test_fewer_modes_than_are_stored():
    model = fno((9, 8))
    model.n_modes = (4, 4)
    assert path_of(model, torch.randn(2, 2, 2, 12, 12)).fast


def test_a_snapshots_wrapper_is_seen_through():
    mean, std, change = torch.tensor([[280.0, -3], [15, 2], [4, 0.5]]).view(3, 2, 1, 1)
    model, history = Normalised(fno(), mean, std, change), mean + std * torch.randn(3, 2, 2, 8, 8)
    assert path_of(model, history).fast
    assert_close(rollout(model, history, 3) - mean, stock(model, history, 3) - mean)


def test_changed_weights_are_seen():
    model, history = fno(), torch.randn(2, 2, 2, 8, 8)
    before = rollout(model, history, 3)
    for parameter in model.parameters():
        parameter.data *= 1.5
    assert path_of(model, history).fast
    assert not torch.allclose(rollout(model, history, 3), before)


def subclassed(module):
    # The clamp is out of the self-check's reach, so only the type can give it away.
    def forward(self, *args, **kwargs):
        return base.forward(self, *args, **kwargs).clamp(-50, 50)

    base = type(module)
    module.__class__ = type("Clamped", (base,), {"forward": forward})


def patched(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs).clamp(-50, 50)


def hooked(module):
    module.register_forward_hook(lambda _, __, output: output.clamp(-50, 50))


@pytest.mark.parametrize(
    ("change", "reason"), [(subclassed, "Clamped"), (patched, "own forward"), (hooked, "hook")]
)
def test_changed_code_is_seen_in_every_layer(change, reason):
    original, history = fno(n_layers=1, channel_mlp_dropout=0.1), 1e4 * torch.randn(1, 2, 2, 8, 8)
    for name, module in original.eval().named_modules():
        if not isinstance(module, nn.ModuleList) and not name.endswith("weight"):
            model = copy.deepcopy(original)
            change(model.get_submodule(name))
            path = path_of(model, history, 1)
            if (name, change) == ("", subclassed):
                assert path.reason.startswith("captured 1 of 1")
            else:
                assert not path.fast, name
                assert reason in path.reason


def test_a_global_hook_is_seen():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global" in path_of(fno(), torch.randn(1, 2, 2, 8, 8)).reason


def test_the_self_check_catches_another_version(monkeypatch):
    layer = neuralop.layers.spectral_convolution.SpectralConv
    transform = layer.transform
    monkeypatch.setattr(
        layer, "transform", lambda *args, **kwargs: 1.01 * transform(*args, **kwargs)
    )
    path = path_of(fno(), torch.zeros(1, 2, 2, 8, 8))
    assert not path.fast
    assert "differed" in path.reason


def test_options_that_rule_out_the_plan():
    model, history = fno(), torch.randn(1, 2, 2, 8, 8)
    assert "fast=False" in path_of(model, history, fast=False).reason
    with pytest.raises(TypeError, match="fast is 'no'"):
        rollout(model, history, 1, fast="no")
    with pytest.raises(ValueError, match="returned shape"):
        rollout(model, history.view(1, 4, 1, 8, 8), 1)


def test_a_failed_sample_stays_failed_and_alone():
    model, history = fno(), torch.randn(3, 2, 2, 8, 8)
    history[0, 0, 0, 0, 0], history[1, 1, 1, 2, 3] = torch.nan, torch.inf
    pred = rollout(model, history, 2)
    assert pred[:2].isnan().all()
    assert_close(pred[2:], stock(model, history[2:], 2))


def test_ensembles_and_symmetries_take_the_plan():
    models, history = [fno(), fno(non_linearity=torch.sin), fno((2, 2))], torch.randn(3, 2, 2, 8, 8)
    transforms = [Transform.identity(), Transform.rotation()]
    with record_paths() as paths:
        forecast = ensemble(models, history, 3, batch_size=2)
        averaged = symmetry_average(models[0], history, 3, transforms=transforms)
    assert [path.fast for path in paths] == [True, False, True, True]
    assert_close(forecast.std, torch.stack([stock(m, history, 3) for m in models]).std(0))
    plain = symmetry_average(models[0], history, 3, transforms=transforms, fast=False)
    assert_close(averaged.mean, plain.mean)


def test_seeded_dropout_has_the_same_bits_for_any_batch_and_threads():
    model, history, threads = fno(n_layers=2), torch.randn(3, 2, 2, 96, 96), torch.get_num_threads()
    forecasts = []
    try:
        for count, size in [(1, 1), (2, 1), (1, 3), (3, 4), (2, 64)]:
            torch.set_num_threads(count)
            options = {"samples": 4, "rate": 0.1, "seed": 3, "batch_size": size}
            forecasts.append(mc_dropout(model, history, 2, **options))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(forecast.std, forecasts[0].std) for forecast in forecasts)


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_operator("uno", modes=(4, 4), width=4, in_channels=2, out_channels=2),
        lambda: nn.Sequential(nn.Conv2d(2, 5, 1), nn.Conv2d(5, 2, 1)),
        nn.Dropout2d,
        nn.AlphaDropout,
    ],
)
def test_seeded_dropout_of_other_models_ignores_the_batch(build):
    model, history = build(), torch.randn(3, 1, 2, 8, 8)
    first, *others = (
        mc_dropout(model, history, 2, samples=5, rate=0.3, seed=0, batch_size=size)
        for size in (1, 3, 20)
    )
    assert first.std.any()
    for other in others:
        torch.testing.assert_close(other.std, first.std)


def test_channel_dropout_drops_whole_channels():
    forecast = mc_dropout(nn.Dropout2d(0.2), torch.ones(4, 1, 50, 2, 3), 1, samples=50, seed=0)
    assert (forecast.mean == forecast.mean[..., :1, :1]).all()
    assert forecast.std.square().mean() == pytest.approx(0.25, rel=0.05)


def test_each_sample_and_each_use_of_a_layer_has_its_own_mask():
    layer = nn.Dropout(0.5)
    forecast = mc_dropout(nn.Sequential(layer, layer), torch.ones(2, 1, 1, 4000), 1, seed=0)
    assert forecast.std.square().mean() == pytest.approx(3, rel=0.02)
    assert torch.corrcoef(forecast.mean.flatten(1))[0, 1].abs() < 0.06


def test_dropout_agrees_with_stock_sampling():
    model, history, n = fno(channel_mlp_dropout=0.2), torch.randn(1, 2, 2, 6, 6), 2000
    members = stock(model.train(), history.expand(n, -1, -1, -1, -1), 2)
    forecast = mc_dropout(model, history, 2, samples=n, seed=0)
    squares = (members - members.mean(0)).square()
    for found, draws in [(forecast.mean, members), (forecast.std.square(), squares)]:
        z = (found[0] - draws.mean(0)) / (draws.std(0) * (2 / n) ** 0.5)
        assert z.abs().max() < 4.5
        assert z.square().mean() < 2


def uno(modes=(4, 6), **options):
    scalings = [[factor] * len(modes) for factor in (1.0, 0.5, 2.0)]
    layers = {"uno_out_channels": [3, 5, 4], "uno_n_modes": [modes] * 3, "uno_scalings": scalings}
    ends = {"lifting_channels": 9, "projection_channels": 7, "channel_mlp_skip": "linear"}
    return neuralop.models.UNO(4, 2, 6, n_layers=3, **layers, **ends, **options)


@pytest.mark.parametrize(("modes", "space"), GRIDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"norm": "group_norm", "domain_padding": 0.2}, {"factorization": "tucker", "rank": 0.5}],
    ids=", ".join,
)
def test_a_uno_takes_its_plan_and_comes_back(modes, space, options):
    model, history = uno(modes, **options), torch.randn(2, 2, 2, *space)
    before = [(module, set(vars(module))) for module in model.modules()]
    path = path_of(model, history)
    assert path.fast, path.reason
    with record_paths() as paths:
        fast, plain = (
            mc_dropout(model, history, 2, samples=3, rate=0.2, seed=1, fast=on)
            for on in (True, False)
        )
    assert [path.fast for path in paths] == [True, False]
    assert_close(fast.mean, plain.mean)
    assert (fast.std - plain.std).norm() <= 1e-5 * plain.mean.norm() < fast.std.norm()
    assert [(module, set(vars(module))) for module in model.modules()] == before


def test_a_uno_in_a_snapshots_wrapper():
    mean, std, change = torch.tensor([[3.0, -3], [15, 2], [4, 0.5]]).view(3, 2, 1, 1)
    model = Normalised(uno(), mean, std, change)
    assert path_of(model, mean + std * torch.randn(3, 2, 2, 8, 8)).fast


@pytest.mark.parametrize("change", [subclassed, patched, hooked])
def test_changed_code_is_seen_in_a_uno(change):
    original, history = uno(), 1e4 * torch.randn(1, 2, 2, 8, 8)
    for name in ("", "lifting", "projection.fcs.0", "fno_blocks.1", "fno_blocks.1.convs.0"):
        model = copy.deepcopy(original)
        change(model.get_submodule(name))
        assert not path_of(model, history, 1).fast, name


@pytest.mark.parametrize("build", [fno, uno])
def test_a_patch_that_noise_does_not_reach_is_seen(build, monkeypatch):
    model, history = build(), 1e4 * torch.randn(1, 2, 2, 8, 8)
    forward = type(model.lifting).forward
    with monkeypatch.context() as patch:
        clamped = functools.wraps(forward)(lambda *args: forward(*args).clamp(-50, 50))
        patch.setattr(type(model.lifting), "forward", clamped)
        assert "replaced forward" in path_of(model, history, 1).reason
    conv = next(module for module in model.modules() if hasattr(module, "_contract"))
    contract = conv._contract
    conv._contract = lambda x, *args, **kwargs: contract(x * (x.abs() < 50), *args, **kwargs)
    reason = "own contraction" if build is fno else "convs.0 runs <lambda>"
    assert reason in path_of(model, history, 1).reason


def spectral_weight(model):
    return model.fno_blocks.convs[0].weight


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.parametrizations.weight_norm(model.lifting.fcs[0]),
        lambda model: nn.utils.parametrizations.spectral_norm(model.projection.fcs[0].eval()),
        lambda model: prune.l1_unstructured(model.lifting.fcs[1], "weight", 0.5),
        lambda model: spectral_weight(model).tensor.data[..., 0].zero_(),
        lambda model: setattr(model, "n_layers", 2),
        lambda model: setattr(model.fno_blocks, "n_layers", 2),
        lambda model: setattr(model.fno_blocks, "non_linearity", functional.relu),
        lambda model: setattr(model.fno_blocks.convs[1], "bias", None),
        lambda model: setattr(model.fno_blocks.convs[1], "fft_norm", "ortho"),
        lambda model: setattr(model, "projection", nn.Sequential(model.projection, nn.Tanh())),
        lambda model: model.fno_blocks.convs.insert(0, model.fno_blocks.convs[2]),
        lambda model: model.lifting.fcs.append(nn.Conv1d(6, 6, 1)),
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_an_edited_model_keeps_its_answer(edit):
    model = fno().eval()
    edit(model)
    path_of(model.eval(), torch.randn(2, 2, 2, 9, 7))


@pytest.mark.parametrize("build", [fno, uno])
@pytest.mark.parametrize("fast", [True, False])
def test_torchs_default_device_is_not_mixed_in(build, fast):
    model, history = build(), torch.randn(2, 2, 2, 8, 8)

    def run():
        turn = Transform.rotation()
        return (
            mc_dropout(model, history, 2, samples=3, rate=0.1, seed=0, fast=fast).std.tolist(),
            equivariance_error(model, history, 2, transform=turn, fast=fast),
        )

    expected = run()
    model(history.flatten(1, 2))  # neuraloperator builds its grid on the default device, once.
    with torch.device("meta"):
        assert run() == expected
