"""Captured models against a plain loop over the same model."""

import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cpfast.forecast import ensemble, mc_dropout, record_paths, rollout
from cpfast.forecast.fast import paths, timing
from cpfast.forecast.fast.capture import family, lowering
from handwritten import (
    ACTIVATIONS,
    NEAR_PLACEMENTS,
    NEAR_PRODUCTS,
    PLACEMENTS,
    PRODUCTS,
    Handwritten,
    Style,
)
from kernel_support import slow_on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(tensorly|tltorch|neuralop)")
SPACE = (9, 12)


@pytest.fixture(autouse=True)
def any_job_is_captured(monkeypatch):
    monkeypatch.setattr(family, "LEAST_STEP_POINTS", 0)
    monkeypatch.setattr(family, "LEAST_JOB_POINTS", 0)


@torch.no_grad()
def loop(model, history, steps, **static):
    frames = list(history.unbind(1))
    for _ in range(steps):
        frames.append(model(torch.cat(frames[-2:], dim=1), **static).clone())
    return torch.stack(frames[2:], dim=1)


def assert_close(found, expected):
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def path_of(model, space=SPACE, steps=3, device="cpu", **options):
    """The path that ran, once its answer has been compared with a loop over a copy."""
    history = torch.randn(3, 2, 2, *space)
    expected = loop(copy.deepcopy(model).eval(), history, steps)
    with record_paths() as found:
        pred = rollout(model.to(device), history.to(device), steps, **options)
    assert_close(pred.cpu(), expected)
    (path,) = found
    return path


@st.composite
def variations(draw):
    def one_of(values):
        return draw(st.sampled_from(list(values)))

    space = draw(st.lists(st.integers(4, 11), min_size=1, max_size=3))
    # Two corners may overlap, and the last axis may keep Nyquist's frequency.
    modes = [draw(st.integers(1, n - 1)) for n in space[:-1]]
    norms = [one_of([None, "ortho", "forward", "backward"])] * 2
    style = Style(
        modes=(*modes, draw(st.integers(1, space[-1] // 2 + 1))),
        width=one_of([1, 3, 8, 17]),
        product=one_of(PRODUCTS * 2 + NEAR_PRODUCTS),
        placement=one_of(PLACEMENTS + NEAR_PLACEMENTS),
        norms=one_of([norms, norms, ("ortho", None), ("forward", "ortho")]),
        activation=one_of(ACTIVATIONS),
        skip=one_of(["conv", "flattened", "linear", "identity", "both", "wide", "none"]),
        padding=one_of([0, 1, 4]),
        **{name: draw(st.booleans()) for name in ("grid", "channels_last", "norm_layer", "mlp")},
    )
    return style, space, one_of([None, 1, 2, 3])


@pytest.mark.slow
@settings(max_examples=80)
@given(variations())
def test_every_variation_agrees_with_torch(variation):
    style, space, batch_size = variation
    torch.manual_seed(0)
    path = path_of(Handwritten(style), space, steps=2, batch_size=batch_size)
    assert "differed" not in path.reason
    if style.product in PRODUCTS and style.placement in PLACEMENTS:
        assert path.reason.startswith("captured 2 of 2 spectral convolutions")


@pytest.mark.parametrize("product", NEAR_PRODUCTS)
def test_a_near_miss_is_left_to_torch(product):
    path = path_of(Handwritten(Style(product=product)))
    assert not path.fast
    assert "no spectral convolution" in path.reason


@slow_on("emulated", "cuda")
@pytest.mark.parametrize(
    ("style", "space"),
    [
        (Style(modes=(5,), product="real parts", skip="flattened"), (17,)),
        (Style(padding=3, width=5, mlp=True, activation="tanh"), SPACE),
        (Style(modes=(2, 2, 3), channels_last=False, norm_layer=True, skip="both"), (5, 4, 6)),
    ],
)
def test_every_back_end(backend, style, space):
    with torch.backends.cudnn.flags(allow_tf32=False):
        path = path_of(Handwritten(style), space, steps=2, device=backend.device)
    assert path.fast or backend.name == "reference"
    assert path.reason.startswith(("captured 2 of 2", "cpfast has no kernels"))
    assert "differed" not in path.reason


def test_li_et_als_fno_is_one_chain_a_layer():
    path = path_of(Handwritten(Style(padding=2), layers=4))
    assert path.reason.startswith("captured 4 of 4 spectral convolutions and 6 pointwise chains")


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_a_convolution_that_begins_with_its_zeros_and_indexes_by_a_list():
    class ZerosFirst(nn.Conv2d):
        def forward(self, x):
            kept = torch.zeros(len(x), 4, 9, 7, dtype=torch.cfloat)
            low = [slice(None)] * 3 + [slice(3)]
            kept[low] = torch.fft.rfft2(x)[low] * 2j
            return super().forward(torch.fft.irfft2(kept))

    assert path_of(ZerosFirst(4, 2, 1), batch_size=3).reason.startswith("captured 1 of 1")


def test_a_very_deep_model():
    assert "captured 90 of 90" in path_of(Handwritten(layers=90), steps=1).reason


def fno(**options):
    return pytest.importorskip("neuralop").models.FNO((4, 6), 5, 2, 8, n_layers=2, **options)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, force):
        return x[:, -2:] + 0.5 * self.model(torch.cat([(x - 1) / 2, force], dim=1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"domain_padding": 0.2, "preactivation": True, "stabilizer": "tanh"},
        {"separable": True, "norm": "instance_norm"},
        {"factorization": "tucker", "rank": 0.5, "implementation": "factorized"},
        {"factorization": "cp", "rank": 0.5, "implementation": "factorized"},
        {"factorization": "tt", "rank": 0.5, "implementation": "factorized"},
    ],
    ids=", ".join,
)
@pytest.mark.parametrize("inside", ["module", "adapt", "function", "subclass"])
@pytest.mark.neuraloperator2
def test_a_known_fno_keeps_its_path_inside_anything(inside, options, monkeypatch):
    monkeypatch.undo()  # However short the job is.
    inner = fno(**options)
    model = wrapper = Wrapper(inner)
    history, force = torch.randn(3, 2, 2, *SPACE), torch.randn(3, 1, *SPACE)
    expected, adapt = loop(wrapper, history, 2, force=force), None
    if inside == "adapt":
        model, adapt = inner, lambda model, x, force: Wrapper(model)(x, force)
    elif inside == "function":
        model = wrapper.forward
    elif inside == "subclass":

        class Forced(type(inner)):
            def forward(self, x, force):
                return Wrapper(super().forward)(x, force)

        model, inner.__class__ = inner, Forced
    with record_paths() as found:
        pred = rollout(model, history, 2, static={"force": force}, adapt=adapt, batch_size=2)
    assert_close(pred, expected)
    assert found[0].fast
    planned = inside in ("module", "adapt")
    assert ("the plan matched" if planned else "captured 2 of 2") in found[0].reason


@pytest.mark.parametrize("rate", [None, 0.3])
@pytest.mark.parametrize("channels_last", [True, False])
def test_dropout_has_the_masks_of_the_plain_path(channels_last, rate):
    model = Handwritten(Style(dropout=0 if rate else 0.2, channels_last=channels_last))
    if rate:
        for block in model.blocks:
            block.dropout = nn.Identity()
    history, options = torch.randn(2, 2, 2, *SPACE), {"samples": 5, "rate": rate, "seed": 1}
    with record_paths() as found:
        fast, plain = (mc_dropout(model, history, 3, fast=on, **options) for on in (True, False))
    assert found[0].reason.startswith("captured 2 of 2")
    assert "differed" not in found[0].reason
    assert_close(fast.mean, plain.mean)
    assert (fast.std - plain.std).norm() <= 1e-5 * plain.mean.norm() < fast.std.norm()


def test_each_member_has_its_own_entry():
    models, history = [Handwritten(), nn.Conv2d(4, 2, 1), Handwritten()], torch.randn(2, 2, 2, 8, 8)
    with record_paths() as found:
        forecast = ensemble(models, history, 2)
    assert [path.fast for path in found] == [True, False, True]
    assert_close(forecast.std, torch.stack([loop(model, history, 2) for model in models]).std(0))


class Scripted(Handwritten):
    """Runs `script(self, x)` between its two blocks."""

    def __init__(self, script):
        super().__init__(Style(grid=False, channels_last=False))
        self.script, self.calls, self.last = script, 0, None
        self.register_buffer("gain", torch.ones(8, 1, 1))
        self.array = np.ones((8, 1, 1), np.float32)

    def forward(self, x):
        self.calls += 1
        x = self.script(self, self.blocks[0](self.lift(x)))
        return self.project(self.blocks[1](x))


def branches_on_data(self, x):
    return x * 2 if x.abs().max() > 3 else x - 1


def counts_steps(self, x):
    return x * 2 if self.calls > 2 else x + 0.1 * self.calls


def changes_an_attribute(self, x):
    self.blocks[1].activation = [functional.gelu, functional.relu][self.calls % 2]
    return x


def changes_weights(self, x):
    self.blocks[0].conv.weight.mul_(1.1)
    self.blocks[0].spectral.weights[1].data *= 0.7
    self.blocks[1].conv.bias.data[2] += 1
    return x


def replaces_weights(self, x):
    self.blocks[0].conv.weight.data = self.blocks[0].conv.weight * 1.2
    self.blocks[1].conv.bias = nn.Parameter(self.blocks[1].conv.bias + 1)
    return x


def writes_after_reading(self, x):
    y = x * self.gain
    torch.add(self.gain, 1, out=self.gain)
    return y + x * self.gain


def writes_through_numpy(self, x):
    y = x * torch.from_numpy(self.array)
    self.array += 1
    return y


def writes_to_a_tensor_as_numpy(self, x):
    y = x * self.gain
    self.gain.numpy()[3] += 1
    return y


def writes_through_views(self, x):
    before, turned, corner = x * 2, x.permute(0, 2, 3, 1), x[..., :3, :3]
    turned += 1
    corner.zero_()
    x[:, 0] = 3
    return x + before + turned.permute(0, 3, 1, 2)


def writes_to_an_input(self, x):
    x = x.clone()
    y = self.blocks[0](x)
    x.neg_()
    return y + self.blocks[0](x)


def changes_a_shape_in_place(self, x):
    x.unsqueeze_(0)
    return x[0] * x.ndim


def remembers(self, x):
    before, self.last = self.last, x
    return x if before is None else x + before


def uses_its_strides(self, x):
    return x.as_strided(x.shape, x.stride()) + x.view(-1).flip(0).view(x.shape)


def mixes_rows(self, x):
    return x + x.transpose(0, 1).roll(1, 1).transpose(0, 1) + x[:1] + len(x)


def swaps_space(self, x):
    return self.blocks[0](x.transpose(2, 3)).mT + x.reshape(3, 9, 8, 12).reshape(x.shape)


def reads_a_spectrum(self, x):
    spectrum = torch.fft.rfft2(x)
    y = torch.fft.irfft2(spectrum[..., :3], s=x.shape[2:])
    spectrum.real.mul_(2)
    return y + torch.fft.irfft2(spectrum) + spectrum.abs().mean()


def differentiates(self, x):
    with torch.enable_grad():
        x.requires_grad_()
        (slope,) = torch.autograd.grad(self.blocks[0](x).square().sum(), x)
    return slope + torch.func.grad(lambda y: self.blocks[0].conv(y).sin().sum())(x * 2)


def casts(self, x):
    x = self.blocks[0].conv(x.to(x.device).float())
    with torch.autocast("cpu", torch.bfloat16):
        same = x.clamp(-9, 9)
    return same.double().float()


def draws(self, x):
    return x + 0.1 * torch.randn_like(x) * random.random()


def uses_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(torch.cos), x).result()


def shares_with_threads(self, x):
    parts = [self.blocks[1](x) * factor for factor in range(1, 5)]
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(torch.no_grad()(torch.cos), parts))


def checkpoints(self, x):
    return checkpoint(self.blocks[0], x, use_reentrant=False)


def uses_torchscript(self, x):
    return torch.jit.CompilationUnit("def f(x):\n  return x.add_(1).cos()\n").f(x) + x


@pytest.mark.parametrize(
    "script",
    [
        branches_on_data, counts_steps, changes_an_attribute, changes_weights, replaces_weights,
        writes_after_reading, writes_through_numpy, writes_to_a_tensor_as_numpy,
        writes_through_views, writes_to_an_input, changes_a_shape_in_place, remembers,
        uses_its_strides, mixes_rows, swaps_space, reads_a_spectrum, differentiates, casts, draws,
        uses_a_thread, shares_with_threads, checkpoints, uses_torchscript,
    ],
)  # fmt: skip
def test_the_models_own_code_runs_at_every_step(script):
    model, history, preds = Scripted(script), 2 * torch.randn(3, 2, 2, *SPACE), []
    with record_paths() as found:
        for fast in (True, False):
            torch.manual_seed(1)
            random.seed(1)
            preds.append(rollout(copy.deepcopy(model), history, 4, batch_size=3, fast=fast))
    assert found[0].fast
    assert "differed" not in found[0].reason
    assert_close(*preds)


def test_a_hook_keeps_ordinary_tensors():
    model, history, seen = Handwritten(), torch.randn(3, 2, 2, *SPACE), []
    model.blocks[1].conv.register_forward_hook(lambda _, __, output: seen.append(output))
    for fast in (True, False):
        rollout(model, history, 2, batch_size=3, fast=fast)
    assert [type(each) for each in seen] == [torch.Tensor] * 4
    assert_close(pickle.loads(pickle.dumps(seen[1])), seen[3])
    assert seen[1].stride() == seen[3].stride()


@pytest.mark.parametrize(
    "script",
    [
        lambda self, x: self.lift(x),
        lambda self, x: x.view(7, -1),
        lambda self, x: x + torch.ones(5, 1, 1),
        lambda self, x: functional.group_norm(x, 3),
        lambda self, x: torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x), torch.ones(8, 8, 9, 7)),
    ],
)
def test_a_models_fault_is_torchs_own(script):
    messages = set()
    for fast in (True, False):
        with pytest.raises(RuntimeError) as caught:
            rollout(Scripted(script), torch.randn(1, 2, 2, *SPACE), 1, fast=fast)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_failed_sample_stays_failed_and_alone():
    model, history = Handwritten(), torch.randn(3, 2, 2, *SPACE)
    history[0, 0, 0, 0, 0] = torch.nan
    pred = rollout(model, history, 2)
    assert pred[0].isnan().all()
    assert_close(pred[1:], loop(model, history[1:], 2))


def test_the_check_catches_a_wrong_kernel(monkeypatch):
    spectral = timing.spectral
    monkeypatch.setattr(timing, "spectral", lambda axes, weight: spectral(axes, 1.001 * weight))
    assert "a kernel differed from torch by 1.0e-03" in path_of(Handwritten()).reason


@pytest.mark.parametrize("product", ["einsum", "complex"])
def test_weights_are_laid_out_once_a_call_and_read_afresh(product, monkeypatch):
    built, spectral, model = [], timing.spectral, Handwritten(Style(product=product))
    monkeypatch.setattr(timing, "spectral", lambda *args: built.append(1) or spectral(*args))
    path_of(model, steps=2, batch_size=2)
    first = len(built)
    for parameter in model.parameters():
        parameter.data *= 0.8
    path_of(model, steps=9, batch_size=2)
    assert len(built) == 2 * first


def test_a_kind_of_piece_is_checked_once_whatever_its_weights(monkeypatch):
    checks, check = [], lowering.Lowering._check
    monkeypatch.setattr(lowering.Lowering, "_check", lambda *args: checks.append(1) or check(*args))
    first = path_of(Handwritten(), batch_size=3)
    checks.clear()
    assert path_of(Handwritten(), batch_size=3) == first
    assert not checks
    path_of(Handwritten(Style(activation="relu")), batch_size=3)
    assert checks


def test_a_short_job_is_not_captured(monkeypatch):
    monkeypatch.undo()
    model, history = Handwritten(replace(Style(), width=3)), torch.randn(8, 2, 2, 32, 32)
    with record_paths() as found:
        rollout(model, history, 2)
        rollout(model, history, 8, batch_size=1)
        rollout(model, history, 8)
    assert [path.fast for path in found] == [False, False, True]
    assert "too short" in found[0].reason


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Conv2d(4, 2, 1).double(), "torch.float64"),
        (nn.Conv2d(4, 2, 1), "no Fourier transform"),
        (lambda x: x[:, :2] * 2, "no spectral convolution"),
    ],
)
def test_reasons(model, reason):
    with record_paths() as found:
        rollout(model, torch.randn(1, 2, 2, *SPACE), 2)
    assert not found[0].fast
    assert reason in found[0].reason


@pytest.mark.neuraloperator2
def test_inference_mode_and_another_default_device():
    with torch.inference_mode():
        assert path_of(Handwritten(Style(product="complex"))).fast
    model, history = Wrapper(fno()), torch.randn(2, 2, 2, *SPACE)
    options = {"static": {"force": torch.randn(1, 1, *SPACE)}}
    expected = rollout(model, history, 2, **options)
    loop(model, history[:1], 1, **options["static"])  # neuraloperator builds its grid once.
    with torch.device("meta"):
        assert torch.equal(rollout(model, history, 2, **options), expected)


def test_another_thread_sees_nothing_of_a_capture():
    inside, done, history = threading.Event(), threading.Event(), torch.randn(2, 2, 2, *SPACE)

    def waits(self, x):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            done.wait(30)
        return x

    model = Scripted(waits)
    expected = loop(model, history, 2)
    with ThreadPoolExecutor(1) as pool:
        pred = pool.submit(rollout, model, history, 2)
        inside.wait(30)
        meanwhile = loop(model, history, 2)
        done.set()
    assert torch.equal(meanwhile, expected)
    assert_close(pred.result(), expected)


def test_a_family_is_one_function_in_a_list(monkeypatch):
    def persistence(stepper, job):
        job.report(True, "nothing moves")
        return replace(stepper, model=lambda x: x[:, -2:])

    monkeypatch.setattr(paths, "FAMILIES", [lambda stepper, job: None, persistence])
    history = torch.randn(1, 2, 2, 4)
    with record_paths() as found:
        assert torch.equal(rollout(nn.Identity(), history, 1), history[:, 1:])
    assert found == [paths.RolloutPath(True, "nothing moves")]
