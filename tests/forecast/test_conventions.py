"""Other people's calling conventions, each against a loop written by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from neuralop.models import FNO
from torch import nn
from torch.utils.data import DataLoader

import cpfast
from cpfast import ensemble, mc_dropout, rollout, wrap
from neuraloperator_names import DefaultDataProcessor, UnitGaussianNormalizer

N, T, C, X, Y, STEPS = 5, 3, 2, 6, 8, 7


def frames(time=T):
    return torch.randn(N, time, C, X, Y)


def loop(step, history, steps=STEPS):
    """`step` maps [b, t, c, x, y] to the frames that follow."""
    with torch.no_grad():
        known = history
        while known.shape[1] < history.shape[1] + steps:
            known = torch.cat([known, step(known[:, -history.shape[1] :])], dim=1)
    return known[:, history.shape[1] :][:, :steps]


def assert_agree(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def normaliser(channels):
    shape = (1, channels, 1, 1)
    return UnitGaussianNormalizer(torch.randn(shape), 1 + torch.rand(shape), dim=[0, 2, 3])


class ChannelsLast(nn.Module):
    """Appends its own grid, unless it is given one."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.lift, self.mix = nn.Linear(inputs + 2, 4), nn.Conv2d(4, outputs, 3, padding=1)

    def forward(self, x, grid=None):
        if grid is None:
            axes = torch.meshgrid(torch.linspace(0, 1, X), torch.linspace(0, 1, Y), indexing="ij")
            grid = torch.stack(axes, dim=-1).to(x.device).expand(len(x), X, Y, 2)
        return self.mix(self.lift(torch.cat([x, grid], -1)).tanh().movedim(-1, 1)).movedim(1, -1)


def last(window):
    return window.flatten(1, 2).movedim(1, -1)


def neuraloperator():
    model = FNO((4, 4), in_channels=T * C, out_channels=C, hidden_channels=4)
    processor = DefaultDataProcessor(normaliser(T * C), normaliser(C))

    def step(window):
        processor.eval()
        sample = processor.preprocess({"x": window.flatten(1, 2), "y": window[:, 0]})
        out = processor.postprocess(model(sample["x"]), sample)[0]
        processor.train()
        return out[:, None]

    return wrap(model, data_processor=processor), {}, step


def li():
    model = ChannelsLast(T * C, C)
    wrapped = wrap(model, input="b x y (t c)")
    return wrapped, {}, lambda window: model(last(window)).movedim(-1, 1)[:, None]


def ukaea():
    model = ChannelsLast(T * C, 4 * C)
    layouts = {"input": "b x y (t c)", "output": "b x y (t c)"}
    wrapped = wrap(model, **layouts, encode=lambda x: x / 2 - 1, decode=lambda y: 3 * y + 1)

    def step(window):
        return (3 * model(last(window) / 2 - 1) + 1).movedim(-1, 1).unflatten(1, (4, C))

    return wrapped, {}, step


def the_well():
    model, constants = nn.Conv2d(T * C + 1, C, 3, padding=1), torch.randn(N, 1, X, Y)
    wrapped = wrap(model, encode=lambda x, constants: torch.cat([x, constants], 1), residual=True)

    def step(window):
        return window[:, -1:] + model(torch.cat([window.flatten(1, 2), constants], 1))[:, None]

    return wrapped, {"constants": constants}, step


def pdebench():
    class Model(ChannelsLast):
        def forward(self, x, grid):
            return super().forward(x, grid).unsqueeze(-2)

    model, grid = Model(T * C, C), torch.rand(1, X, Y, 2)
    wrapped = wrap(model, input="b x y (t c)", output="b x y 1 c")

    def step(window):
        return model(last(window), grid.expand(N, -1, -1, -1)).permute(0, 3, 4, 1, 2)

    return wrapped, {"grid": grid}, step


def pdearena():
    class Model(nn.Conv2d):
        def forward(self, x, dt, cond):
            out = super().forward(x.flatten(1, 2)).unflatten(1, (2, C))
            return out * (dt + cond.sum(1)).view(-1, 1, 1, 1, 1)

    model, static = Model(T * C, 2 * C, 1), {"dt": torch.rand(N), "cond": torch.rand(N, 2)}
    wrapped = wrap(model, input="b t c h w", output="b t c h w")
    return wrapped, static, lambda window: model(window, **static)


def physicsnemo():
    class Model(ChannelsLast):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    model = Model(T * C, C)
    return wrap(model), {}, lambda window: model(window.flatten(1, 2))[:, None]


def points():
    model = nn.Linear(C * T, C)
    wrapped = wrap(model, input="b (x y) (c t)", output="b (x y) c", residual=True)

    def step(window):
        out = model(window.permute(0, 3, 4, 2, 1).flatten(3))
        return window[:, -1:] + out.movedim(-1, 1)[:, None]

    return wrapped, {}, step


PROCESSED = pytest.param(neuraloperator, marks=pytest.mark.neuraloperator2)
CONVENTIONS = [PROCESSED, li, ukaea, the_well, pdebench, pdearena, physicsnemo, points]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_convention_agrees_with_its_loop(convention, batch_size):
    (model, static, step), history = convention(), frames()
    modes = [module.training for module in model.modules()]
    pred = rollout(model, history, STEPS, static=static, batch_size=batch_size)
    assert [module.training for module in model.modules()] == modes
    assert_agree(pred, loop(step, history))


@pytest.mark.cuda
@pytest.mark.parametrize("convention", [PROCESSED, ukaea, pdebench])
def test_a_convention_runs_on_a_gpu(convention):
    (model, static, step), history = convention(), frames()
    pred = rollout(model, history, 2, static=static, device="cuda")
    torch.testing.assert_close(pred, loop(step, history, 2), rtol=1e-2, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*rollouts were equal")
@pytest.mark.parametrize("convention", [PROCESSED, ukaea, the_well, pdebench])
def test_every_forecast_function_takes_a_wrapped_model(convention):
    (model, static, step), history, truth = convention(), frames(), frames(STEPS)
    expected, options = loop(step, history), {"steps": STEPS, "static": static}
    assert_agree(ensemble([model, model], history, **options).mean, expected)
    assert_agree(mc_dropout(model, history, samples=2, rate=1e-12, **options).mean, expected)
    turns = [cpfast.Transform.identity(), cpfast.Transform.rotation(2)]
    turned = loop(step, history.flip(3, 4)).flip(3, 4)
    average = cpfast.symmetry_average(model, history, transforms=turns, **options)
    assert_agree(average.mean, (expected + turned) / 2)
    band = cpfast.calibrate_model(model, [(history, truth, static)], 0.2, max_samples=N)
    assert_agree(band.radius, (expected - truth).abs().amax(0))


@given(
    before=st.permutations(["b", "t", "c", "x", "y"]),
    after=st.permutations(["b", "t", "c", "x", "y"]),
    time=st.integers(1, 3),
    made=st.integers(1, 4),
    steps=st.integers(1, 6),
)
def test_any_order_of_axes_and_number_of_frames(before, after, time, made, steps):
    # The input pattern's first space name is the history's first space axis.
    order = ["b", "t", "c", *(name for name in before if name in "xy")]
    weight, history = torch.randn(made, time) / time, frames(time)

    def model(x):
        out = torch.einsum("ot,btcxy->bocxy", weight, x.permute(*map(before.index, order)))
        return out.permute(*map(order.index, after))

    wrapped = wrap(model, input=" ".join(before), output=" ".join(after))
    expected = loop(lambda window: torch.einsum("ot,btcxy->bocxy", weight, window), history, steps)
    assert_agree(rollout(wrapped, history, steps, batch_size=2), expected)


def test_a_residual_survives_a_model_that_overwrites_its_input():
    model = wrap(lambda x: x.zero_()[:, :C], residual=True)
    history = frames()
    assert torch.equal(rollout(model, history, 1), history[:, -1:])


@pytest.mark.slow
def test_a_compiled_wrapped_model_runs():
    (model, _, step), history = ukaea(), frames()
    assert_agree(
        rollout(torch.compile(model, backend="eager"), history, STEPS), loop(step, history)
    )


@pytest.mark.parametrize("convention", [PROCESSED, ukaea])
def test_a_wrapped_model_trains_as_it_is_rolled_out(convention):
    model, data = convention()[0], frames(T + 2)
    options = {"cycles": 1, "epochs_per_cycle": 1, "windows": 1, "progress": False}
    rates = {"max_learning_rate": 1e-12, "min_learning_rate": 0}
    run = cpfast.train_snapshots(model, data, history=T, validation=data, **options, **rates)
    assert run.epochs[0].loss == pytest.approx(run.epochs[0].validation_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ((X, Y, C), "b x y c"),
        ((X, Y, 4 * C), "b x y (t c)"),
        ((4 * C, X, Y), "b (t c) x y"),
        ((X, Y, 1, C), "b x y t c"),
        ((C, Y, X), "b c y x"),
        ((X * Y, C), "b (x y) c"),
    ],
)
def test_a_shape_that_does_not_fit_suggests_a_pattern_that_does(shape, pattern):
    def model(x):
        return x.new_zeros(len(x), *shape)

    layout = {"input": "b (t c) x y"}
    for each in (model, wrap(model), wrap(model, **layout, output="b t x y")):
        with pytest.raises(ValueError, match="returned shape") as error:
            rollout(each, frames(), 2, batch_size=N)
        for part in ((N, *shape), (N, C, X, Y), f"output={pattern!r}"):
            assert str(part) in str(error.value)
    assert not rollout(wrap(model, **layout, output=pattern), frames(), 2).any()


def test_a_model_that_fails_on_its_input_is_shown_the_shape():
    model = ChannelsLast(T * C, C)
    with pytest.raises(RuntimeError, match=r"\(5, 6, 6, 8\).*input='b x y \(t c\)'"):
        rollout(model, frames(), 1)
    with pytest.raises(RuntimeError, match=r"input='b c t x y' the model got shape \(5, 2, 3,"):
        rollout(wrap(model, input="b c t x y"), frames(), 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input": "x y c"}, ValueError, "batch as b"),
        ({"input": "b c x -> b x c"}, ValueError, "one layout"),
        ({"output": "b x x c"}, ValueError, "output is 'b x x c', but .*duplicate"),
        ({"input": "b (t c x y"}, ValueError, "parentheses"),
        ({"input": 3}, TypeError, "input is 3"),
        ({"encode": 3}, TypeError, "encode is a int"),
        ({"residual": "no"}, TypeError, "residual is 'no'"),
        ({"data_processor": nn.Tanh()}, TypeError, "must have preprocess"),
        ({"input": "b x y t"}, ValueError, r"= \(5, 3, 2, 6, 8\).*'b x y \(t c\)'"),
        ({"input": "b x (t c)"}, ValueError, "name each space axis"),
        ({"decode": lambda y: (y,)}, TypeError, "returned a tuple"),
        ({"decode": lambda y: y[..., 1:]}, ValueError, "crop it with decode"),
    ],
)
def test_bad_conventions(options, error, message):
    with pytest.raises(error, match=f"^(wrap: |rollout: .*wrap).*{message}"):
        rollout(wrap(nn.Conv2d(T * C, C, 1), **options), frames(), 1)


def test_a_static_field_that_nothing_takes_is_refused():
    model = wrap(FNO((4, 4), in_channels=T * C, out_channels=C, hidden_channels=4))
    with pytest.raises(TypeError, match="encode=lambda x, depth"):
        rollout(model, frames(), 1, static={"depth": torch.ones(1, 1, X, Y)})


@pytest.mark.neuraloperator2
def test_a_data_processor_in_calibrate_model_serves_rollouts_too():
    (model, _, step), data = neuraloperator(), frames(T + 2)
    options = {"history": T, "data_processor": model.data_processor}
    band = cpfast.calibrate_model(model.model, DataLoader(data, 2), 0.2, **options)
    assert_agree(band.radius, (loop(step, data[:, :T], 2) - data[:, T:]).abs().amax(0))
