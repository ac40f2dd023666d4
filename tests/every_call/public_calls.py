"""Every public call at a small size, and its result as plain arrays that can be compared."""

import sys
import tempfile
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import cpfast

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import calls
from cpfast.kernels.device_cache import DeviceCache


class Persistence(nn.Module):
    """It has no products, which torch's settings would rightly change."""

    def __init__(self):
        super().__init__()
        self.gain, self.dropout = nn.Parameter(torch.tensor(0.9)), nn.Dropout(0.1)

    def forward(self, x):
        return self.gain * self.dropout(x[:, -1:])


class Data(calls.Data):
    def __init__(self, device):
        super().__init__(samples=48, side=4)
        self.device = device
        for name in ("pred", "truth", "std", "ratio"):
            setattr(self, name, getattr(self, name).to(device))
        self.pair = (self.pred, self.truth)

    @cached_property
    def model(self):
        return Persistence().to(self.device)

    @cached_property
    def corrected(self):
        fitted = cpfast.fit_scale(self.pred, 2 * self.pred, "corrected")
        assert fitted.method == "corrected"
        return fitted

    named = cached_property(lambda _: calls.Data(48, 4).named)
    hindcast = cached_property(lambda _: calls.Data(48, 4).hindcast)


def reloaded(make, *arrays):
    made = make(*arrays)
    with tempfile.TemporaryDirectory() as folder:
        made.save(Path(folder, "saved.h5"))
        return type(made).load(Path(folder, "saved.h5"))


def updated(accumulator, *arrays, **options):
    accumulator.update(*arrays, **options)
    return accumulator


def online(band, pred, truth):
    adapting = cpfast.OnlineBand(band, delays=range(1, 1 + calls.LEADS))
    adapting.issue(pred[0])
    adapting.observe(truth[0, 0])
    return adapting


def generated(device):
    with tempfile.TemporaryDirectory() as folder:
        options = {"resolution": 8, "frames": 1, "viscosity": 0.1, "device": device}
        return cpfast.generate_navier_stokes(Path(folder, "flow.h5"), 1, **options)[:]


def trained(model, data):
    options = {"history": 3, "cycles": 2, "epochs_per_cycle": 1, "validation": data}
    return [each.loss for each in cpfast.train_snapshots(model, data, **options).epochs]


def new_calibrator(*arrays, **options):
    return updated(cpfast.Calibrator(max_samples=48), *arrays, **options)


# The benchmark has the calls that take arrays. These stop halfway, keep files, or take none.
CASES = calls.CASES | {
    "OnlineBand": lambda d: partial(online, d.band, *d.pair),
    "mc_dropout": lambda d: partial(cpfast.mc_dropout, d.model, d.pred, 1, samples=2, seed=0),
    "FittedScale, corrected": lambda d: partial(d.corrected, d.pred),
    "Calibrator.update": lambda d: partial(new_calibrator, *d.pair, strata=d.ratio > 1),
    "Evaluator.update": lambda d: partial(updated, cpfast.Evaluator(d.band), *d.pair),
    "Band.save": lambda d: partial(reloaded, cpfast.calibrate, *d.pair),
    "Region.save": lambda d: partial(reloaded, cpfast.calibrate_region, *d.pair, 2.0),
    "Calibrator.save": lambda d: partial(reloaded, new_calibrator, *d.pair),
    "OnlineBand.save": lambda d: partial(reloaded, online, d.band, *d.pair),
    "Monitor.save": lambda d: partial(reloaded, cpfast.Monitor, d.truth),
    "Band.regrid": lambda d: partial(d.band.regrid, (calls.LEADS, 1, 6, 6)),
    "a part of a band": lambda d: partial(
        cpfast.calibrate(*d.pair, guarantee="average").__getitem__,
        torch.tensor([0, 2], device=d.device),
    ),
    "generate_navier_stokes": lambda d: partial(generated, d.device),
    "train_snapshots": lambda d: partial(trained, Persistence().to(d.device), d.pred[:4]),
}


NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if "corrected" in name else []) for name in CASES
]


def with_arrays(call, convert):
    """The same call, with `convert` applied to each tensor among its arguments."""

    def converted(value):
        if isinstance(value, cpfast.Members):
            return cpfast.Members(convert(value.array), value.axis)
        if isinstance(value, dict):
            return {key: converted(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(converted, value))
        return convert(value) if torch.is_tensor(value) else value

    return partial(call.func, *converted(call.args), **converted(call.keywords))


def contents(value, path="result"):
    """Each number or array in a result, and in cpfast's objects there, by its path."""
    if isinstance(value, xr.Dataset):
        value = dict(value)
    elif type(value).__module__.startswith("cpfast") and not isinstance(
        value, DeviceCache | tuple | dict
    ):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, each in items for k, v in contents(each, f"{path}.{key}").items()}
    if isinstance(value, xr.DataArray | float | int):
        value = np.asarray(value)
    return {path: value} if hasattr(value, "shape") else {}
