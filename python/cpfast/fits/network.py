"""A small network from a cell's features to a quantile of its error."""

import torch
from torch import Tensor

_HIDDEN, _HIDDEN_FOR_SHAPES = 32, 64
_STEPS, _BATCH, _CHECK_EVERY = 400, 2048, 20
_LEAST_GAIN = 0.005  # Of the held-out loss. Less is no better than chance.


def network_shapes(inputs: int, has_features: bool) -> dict[str, tuple[int, ...]]:
    """Each layer's matrix, with its bias as the last row."""
    units = _HIDDEN_FOR_SHAPES if has_features else _HIDDEN
    return {"hidden": (inputs + 1, units), "output": (units + 1, 1)}


def _product_dtype() -> torch.dtype:
    """float32, unless torch is set to round its products, which would move a band."""
    try:
        return torch.float32 if torch.get_float32_matmul_precision() == "highest" else torch.float64
    except RuntimeError:  # A lower precision was set for one backend, through `fp32_precision`.
        return torch.float64


def predict(layers: dict[str, Tensor], inputs: Tensor) -> Tensor:
    """A positive factor for each row of `inputs` [entries, features]."""
    dtype = _product_dtype()
    hidden, output = layers["hidden"].to(dtype), layers["output"].to(dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        units = torch.addmm(hidden[-1], inputs.to(dtype), hidden[:-1]).relu_()
        return torch.addmm(output[-1], units, output[:-1])[:, 0].clamp(-6, 6).exp().float()


def train(
    shapes: dict[str, tuple[int, ...]],
    inputs: Tensor,
    errors: Tensor,
    training: Tensor,
    checking: Tensor,
    quantile: float,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """Minimise the pinball loss, and keep the layers that did best on the `checking` rows.

    Training starts from a constant, which therefore stays if the features tell nothing.
    """
    hidden = torch.randn(shapes["hidden"], generator=generator, dtype=inputs.dtype, device="cpu")
    layers = {"hidden": hidden / len(hidden) ** 0.5, "output": inputs.new_zeros(shapes["output"])}
    layers["output"][-1] = errors.quantile(quantile).clamp(min=0.01).log()
    optimiser = torch.optim.Adam([layer.requires_grad_() for layer in layers.values()])

    def loss(rows: Tensor) -> Tensor:
        factors = predict(layers, inputs[rows])
        return (factors + (errors[rows] - factors).relu() / (1 - quantile)).mean()

    if len(training) == 0 or len(checking) == 0:
        return {name: layer.detach() for name, layer in layers.items()}
    best, least = layers, torch.inf
    for step in range(_STEPS + 1):
        # Few samples are overfitted within the first steps, so those are checked more often.
        due = step % _CHECK_EVERY == 0 or (step < _CHECK_EVERY and step % 4 == 0)
        if due and (found := float(loss(checking).detach())) < least:
            best = {name: layer.detach().clone() for name, layer in layers.items()}
            least = found if step else found - _LEAST_GAIN * found
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / _STEPS)
        optimiser.zero_grad()
        drawn = torch.randint(len(training), (_BATCH,), generator=generator, device="cpu")
        loss(training[drawn]).backward()
        optimiser.step()
    return best
