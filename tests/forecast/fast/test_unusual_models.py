"""Models that write, look and change where no torch function shows it, against a plain loop."""

import copy
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import from_dlpack, to_dlpack

from cpfast import record_paths, rollout
from cpfast.forecast.fast import timing
from cpfast.forecast.fast.capture import family
from handwritten import Spectral, Style

STEPS, CHANNELS, SPACE = 3, 8, (6, 10)
DENSE = torch.contiguous_format
SCRIPTED = torch.jit.CompilationUnit("""
def rectify(x):
    return x.relu_().cos()

def rectify_if_dense(x):
    return x.permute(0, 2, 3, 1).contiguous().relu_().permute(0, 3, 1, 2)

def grow(x):
    return x.unsqueeze_(0).size(1)

def shrink(x):
    return x.mul_(0.8)
""")
batchings = pytest.mark.parametrize(("samples", "batch_size"), [(1, 1), (5, 2), (3, 3)])


@pytest.fixture(autouse=True)
def any_job_is_captured(monkeypatch):
    monkeypatch.setattr(family, "LEAST_STEP_POINTS", 0)
    monkeypatch.setattr(family, "LEAST_JOB_POINTS", 0)


class Unusual(nn.Module):
    """Runs `script(self, x)`. Each rollout starts from the first weights, whatever came before."""

    def __init__(self, script, fno=None):
        super().__init__()
        self.script, self.fno, self.calls = script, fno, 0
        self.first, self.spectral = Spectral(Style(modes=(2, 3))), Spectral(Style(modes=(2, 3)))
        self.conv, self.linear = nn.Conv2d(CHANNELS, CHANNELS, 1), nn.Linear(CHANNELS, CHANNELS)
        self.register_buffer("filter", torch.rand(SPACE[0], SPACE[1] // 2 + 1))
        self.register_buffer("gain", 0.5 + torch.rand(CHANNELS, 1, 1))
        self.register_buffer("mean", torch.randn(CHANNELS))
        self.register_buffer("variance", torch.ones(CHANNELS))
        self.start = [weight.detach().clone() for weight in self.weights()]
        viewed = (self.conv.weight, self.spectral.weights[0], self.gain)
        self.arrays = [weight.detach().numpy() for weight in viewed]

    def weights(self):
        return [*self.parameters(), *self.buffers()]

    def forward(self, x):
        self.step, self.calls = self.calls % STEPS, self.calls + 1
        if self.step == 0:
            for weight, start in zip(self.weights(), self.start, strict=True):
                weight.copy_(start)
        return self.script(self, x)

    def layer(self, x):
        return self.first(x) + self.conv(x)


def made(*arguments):
    """A copy would lose the NumPy views, so each side makes its own model."""
    torch.manual_seed(0)
    return Unusual(*arguments).eval()


@torch.no_grad()
def loop(model, history, batch_size, steps=STEPS):
    batches = []
    for x in history[:, 0].split(batch_size):
        frames = [x]
        for _ in range(steps):
            frames.append(model(frames[-1].clone()).clone(memory_format=DENSE))
        batches.append(torch.stack(frames[1:], dim=1))
    return torch.cat(batches)


def noise(samples):
    return torch.randn(samples, 1, CHANNELS, *SPACE, generator=torch.Generator().manual_seed(1))


def assert_agree(found, expected, tolerance=1e-5):
    assert torch.equal(finite := found.isfinite(), expected.isfinite())
    assert (found - expected)[finite].norm() <= tolerance * expected[finite].norm()


def path_of(make, history, batch_size):
    with record_paths() as paths:
        pred = rollout(make(), history, STEPS, batch_size=batch_size)
    assert_agree(pred, loop(make(), history, batch_size))
    assert "differed" not in paths[0].reason
    return paths[0]


def filters(self, x):
    return torch.fft.irfft2(torch.fft.rfft2(x) * self.filter)


def mixes_and_saturates(self, x):
    return self.layer(x).tanh() + filters(self, x.relu())


@batchings
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("script", [filters, mixes_and_saturates])
def test_a_failed_value_spreads_as_in_torch(script, value, samples, batch_size):
    history = noise(samples)
    history[0, 0, 1, 2, 3] = value
    assert path_of(partial(made, script), history, batch_size).fast


@pytest.mark.cuda
def test_a_failed_channel_stays_alone_on_a_gpu():
    history, weights = noise(2), torch.rand(6, 6).cuda()
    history[0, 0, 1, 2, 3] = torch.nan

    def model(x):
        return torch.fft.irfft2(torch.fft.rfft2(x) * weights)

    with pytest.MonkeyPatch.context() as patch, record_paths() as paths:
        patch.setattr(family, "_GPU_FACTOR", 0)
        pred = rollout(model, history.cuda(), 1).cpu()
    assert paths[0].fast
    assert pred.isnan().any(-1).any(-1).nonzero().tolist() == [[0, 0, 1]]


def script_writes_a_field(self, x):
    return self.spectral(x) + SCRIPTED.rectify(x)


def script_writes_an_activation(self, x):
    h = self.layer(x)
    return self.spectral(h) + SCRIPTED.rectify(h) + h


def script_asks_for_strides(self, x):
    h = self.linear(self.layer(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return SCRIPTED.rectify_if_dense(h) + h


def script_changes_a_shape(self, x):
    h = self.layer(x)
    return SCRIPTED.grow(h) * h[0] / h.ndim


def numpy_writes_a_field(self, x):
    array = x.numpy()
    y = self.layer(x)
    array *= -1
    return y + self.layer(x) / 2


def numpy_writes_an_activation(self, x):
    h = self.layer(x)
    before, array, after = self.spectral(h), h.numpy(), self.conv(h)
    array[:, :3] = 1
    return before + after + self.conv(h)


def updates_statistics(self, x):
    h = self.layer(x)
    y = functional.batch_norm(h, self.mean, self.variance)
    return y + functional.batch_norm(x, self.mean, self.variance, training=True, momentum=0.5)


def keeps_views_of_its_weights(self, x):
    y = self.layer(x) + self.spectral(x) * self.gain
    for array in self.arrays:
        array *= 0.8
    return y + self.conv(x)


def script_writes_a_weight(self, x):
    y = self.layer(x)
    SCRIPTED.shrink(self.conv.weight.data)
    return y


def branches_on_type(self, x):
    h = self.layer(x)
    return h if type(h) is torch.Tensor and h.__class__ is torch.Tensor else -h


def makes_a_parameter(self, x):
    h = self.layer(x)
    before, parameter = self.conv(h), nn.Parameter(h)
    assert type(parameter) is nn.Parameter
    assert type(h.detach()) is torch.Tensor
    parameter.mul_(0.5)
    return before + h + parameter


class Tagged(torch.Tensor):
    pass


def makes_a_subclass(self, x):
    return self.layer(x).as_subclass(Tagged).cos().as_subclass(torch.Tensor)


def exports_by_dlpack(self, x):
    h = self.layer(x)
    before = self.conv(h)
    from_dlpack(to_dlpack(h)).mul_(0.5)
    if (view := np.from_dlpack(h)).flags.writeable:  # It is from NumPy 2.1 on.
        view[:, 0] += 1
    return before + h


def reads_in_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return torch.from_numpy(pool.submit(np.cos, self.layer(x).relu()).result().numpy())


@batchings
@pytest.mark.parametrize(
    "script",
    [
        script_writes_a_field, script_writes_an_activation, script_asks_for_strides,
        script_changes_a_shape, numpy_writes_a_field, numpy_writes_an_activation,
        updates_statistics, keeps_views_of_its_weights, script_writes_a_weight, branches_on_type,
        makes_a_parameter, makes_a_subclass, exports_by_dlpack, reads_in_a_thread,
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_code_that_capture_cannot_see(script, samples, batch_size):
    assert path_of(partial(made, script), noise(samples), batch_size).fast


LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "channels last": lambda x: x.movedim(1, -1).clone(memory_format=DENSE).movedim(-1, 1),
    "rows second": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("space", [(6,), (4, 6), (4, 6, 2)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [1, 8])
def test_a_write_to_what_may_be_a_copy_reaches_what_it_does_in_torch(channels, layout, space):
    axes = range(-len(space), 0)
    conv = [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(space) - 1](channels, 8, 1)

    def model(x):
        y = LAYOUTS[layout](torch.fft.irfftn(torch.fft.rfftn(x, dim=[*axes]), dim=[*axes]).cos())
        fields = [conv(y), conv(y), functional.gelu(y + conv(y)), functional.gelu(y + conv(y))]
        for index, field in enumerate(fields):
            field.movedim(1, [1, -1][index % 2]).contiguous().neg_().relu_()
        return sum(fields)[:, :channels] / 4

    before = torch.get_num_threads()
    try:
        for threads, samples, batch_size in [(1, 1, 1), (1, 19, 16), (2, 4, 3)]:
            torch.set_num_threads(threads)
            history = torch.randn(samples, 1, channels, *space)
            assert path_of(lambda: model, history, batch_size).fast
    finally:
        torch.set_num_threads(before)


def swaps_in_averaged_weights(self, x):
    if self.step == 1:
        for weight in self.fno.parameters():
            weight.data = 0.9 * weight.data
    return self.fno(x)


def takes_a_fused_step(self, x):
    weights = [*self.fno.lifting.parameters()]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(weights, 0.1, fused=True).step()
    return self.fno(x)


def drops_modes(self, x):
    self.fno.fno_blocks.convs[0].n_modes = (2, 2) if self.step else (4, 6)
    return self.fno(x)


def hooks_a_layer(self, x):
    with self.fno.lifting.register_forward_hook(lambda _, __, output: self.step * output):
        return self.fno(x)


def on_two_grids(self, x):
    return self.fno(x) + self.fno(functional.pad(x, (0, 3)))[..., :-3]


def folds_the_batch(self, x):
    return self.fno(torch.cat([x, -x])).unflatten(0, (2, -1)).diff(dim=0)[0]


@batchings
@pytest.mark.parametrize(
    "script",
    [swaps_in_averaged_weights, takes_a_fused_step, drops_modes, hooks_a_layer, on_two_grids,
     folds_the_batch],
)  # fmt: skip
@pytest.mark.parametrize("subclassed", [False, True])
@pytest.mark.neuraloperator2
def test_code_around_a_known_fno(subclassed, script, samples, batch_size):
    from neuralop.models import FNO

    fno = FNO((4, 6), CHANNELS, CHANNELS, 8, n_layers=2)
    fno.__class__ = type("Subclass", (FNO,), {}) if subclassed else FNO
    path = path_of(lambda: made(script, copy.deepcopy(fno)), noise(samples), batch_size)
    if subclassed:
        assert path.fast or "change too often" in path.reason
    else:
        assert path.fast == (script is folds_the_batch)


def scales_a_spectrum(self, x):
    return torch.fft.irfft2(torch.fft.rfft2(x) * self.filter * (1 + 1 / self.calls))


def changes_a_filter(self, x):
    self.arrays[1][0] = 1 / self.calls
    return self.spectral(x).tanh()


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("script", [scales_a_spectrum, changes_a_filter])
@pytest.mark.parametrize("beside", [None, Unusual.layer])
def test_a_convolution_that_keeps_changing_goes_to_torch(script, beside, batch_size, monkeypatch):
    def model(self, x):
        return script(self, x) if beside is None else (script(self, x) + beside(self, x)) / 4

    built, most, spectral, steps = [], [], timing.spectral, 40

    def counted(*arguments, **options):
        built.append(weakref.ref(kernel := spectral(*arguments, **options)))
        most.append(sum(each() is not None for each in built))
        return kernel

    monkeypatch.setattr(timing, "spectral", counted)
    with record_paths() as paths:
        pred = rollout(made(model), noise(batch_size), steps, batch_size=batch_size)
    assert_agree(pred, loop(made(model), noise(batch_size), batch_size, steps), 1e-4)
    assert paths[0].fast if beside else "change too often" in paths[0].reason
    assert len(built) <= (10 if beside else 3)
    assert max(most) <= 6


def assign(tensor, index, value):
    tensor[index] = value


def last(self, x):
    return self.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


# Each takes the model and two of the fields so far. A field that it returns is added to those.
LAYERS = [
    lambda self, a, b: self.spectral(a) + self.conv(b),
    lambda self, a, b: filters(self, a),
    lambda self, a, b: last(self, a),
    lambda self, a, b: functional.gelu(a),
    lambda self, a, b: a * self.gain + b,
    lambda self, a, b: a.cos(),
    lambda self, a, b: functional.batch_norm(a, self.mean, self.variance),
    lambda self, a, b: functional.pad(a[..., 1:, :-2], (2, 0, 0, 1)),
]
VIEWS = [
    lambda self, a, b: a.contiguous(),
    lambda self, a, b: a.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    lambda self, a, b: a.flatten(2).view(a.shape),
    lambda self, a, b: a[..., :, :],
    lambda self, a, b: nn.Parameter(a, requires_grad=False),
    lambda self, a, b: from_dlpack(to_dlpack(a)),
]
WRITES = [
    lambda self, a, b: a.relu_(),
    lambda self, a, b: a.add_(self.conv(b)),
    lambda self, a, b: [a[..., :2, 3:].mul_(-1)],
    lambda self, a, b: [a.data.mul_(0.5)],
    lambda self, a, b: np.negative(a.numpy(), out=a.numpy()),
    lambda self, a, b: torch.add(self.conv(b), 1, out=a),
    lambda self, a, b: SCRIPTED.rectify(a),
    lambda self, a, b: SCRIPTED.rectify_if_dense(a),
]
CHANGES = [
    lambda self, a, b: [np.multiply(array, 0.8, out=array) for array in self.arrays],
    lambda self, a, b: [SCRIPTED.shrink(self.linear.weight.data)],
    lambda self, a, b: [self.filter.data.mul_(0.9), self.conv.bias.add_(0.1)],
    lambda self, a, b: [updates_statistics(self, noise(2)[:, 0])],
]
FAILURES = [
    lambda self, a, b: assign(a, (0, 1, 2, 3), torch.nan) if self.step else None,
    lambda self, a, b: assign(a, (-1, 5, 0, 1), -torch.inf) if self.step else None,
]


def composed(seed, self, x):
    draw, fields = random.Random(seed), [x, self.layer(x)]
    for kind in draw.choices([LAYERS, VIEWS, WRITES, CHANGES, FAILURES], [8, 3, 4, 2, 1], k=10):
        result = draw.choice(kind)(self, *draw.choices(fields[-3:], k=2))
        fields += [result] if isinstance(result, torch.Tensor) else []
        if len(fields) > 2 and draw.random() < 0.3:  # Only a field with no alias is overwritten.
            del fields[-2]
    return sum(fields[1:], fields[0]) / len(fields)


@pytest.mark.parametrize(
    "first", [0, pytest.param(40, marks=pytest.mark.slow), pytest.param(80, marks=pytest.mark.slow)]
)
def test_composed_models_agree_with_the_plain_path(first):
    captured = 0
    for seed in range(first, first + 40):
        history, options = noise(1 + seed % 3), {"batch_size": [None, 1, 2, 3][seed % 4]}
        with record_paths() as paths:
            fast, plain = (
                rollout(made(partial(composed, seed)), history, STEPS, fast=on, **options)
                for on in (True, False)
            )
        try:
            assert_agree(fast, plain)
            assert "differed" not in paths[0].reason
        except AssertionError as error:
            error.add_note(f"with the seed {seed}")
            raise
        captured += paths[0].fast
    assert captured >= 30
