"""Each public call gives the plain result for every kind of input, or says why it cannot.

Each call gets its first array in one order and the others in another. The table in
docs/reference/combinations.md is made from `CALLS`; run this file as a script to rewrite it.
"""

import inspect
import itertools
import re
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import cpfast
from cpfast import plots
from cpfast.conformal.decisions.region import _OPTIONS as REGION_OPTIONS

PAGE = Path(__file__).parents[2] / "docs/reference/combinations.md"
RNG = np.random.default_rng(0)
SAMPLES, LEADS = 30, 4
PRED, TRUTH, NEW_PRED, NEW_TRUTH = RNG.normal(size=(4, SAMPLES, LEADS)) * [1, 2, 4, 8]
STD, ENSEMBLE = RNG.uniform(1, 2, PRED.shape), RNG.normal(size=(3, 1, LEADS))
RATIO, FRAMES = RNG.uniform(1, 2, SAMPLES), RNG.normal(size=(SAMPLES, LEADS, 1, 4)).astype("f4")
ORDER = {"sample": RNG.permutation(SAMPLES), "lead": np.array([2, 0, 3, 1])}
IN_MESH = np.arange(LEADS) < 2 + np.arange(SAMPLES)[:, None] % 3


class Arrays:
    """A kind of input. `shuffled` asks for its labels in another order, if it has any."""

    options = shares = {}  # noqa: RUF012

    def array(self, values, shuffled=False):
        return values

    def pred(self, values, shuffled=False):
        return self.array(values, shuffled)

    def truth(self, values, shuffled=True):
        return self.array(values, shuffled)

    def by_sample(self, values):
        return values

    def one(self, array):
        """The first sample of what `pred` or `truth` gave."""
        return array[0]

    def plain(self, result):
        """A result for shuffled predictions, as a NumPy array in the original order."""
        return np.asarray(result)

    @property
    def oracle(self):
        return Arrays()


class Tensors(Arrays):
    def array(self, values, shuffled=False):
        return torch.tensor(values)


class DataArrays(Arrays):
    def array(self, values, shuffled=False):
        dims = ("sample", "lead", "channel", "x")[: values.ndim]
        array = xr.DataArray(values, [10 * np.arange(n) for n in values.shape], dims, "u")
        return array.isel(ORDER, missing_dims="ignore").T if shuffled else array

    def by_sample(self, values):
        return DataArrays.array(self, values, shuffled=True)

    def one(self, array):
        return array.sel(sample=0)

    def plain(self, result):
        if not isinstance(result, xr.DataArray):
            return np.asarray(result)
        return result.sortby([*result.dims]).transpose(*sorted(result.dims)[::-1]).values


class Datasets(DataArrays):
    def array(self, values, shuffled=False):
        array = super().array(values, shuffled)
        return (
            xr.Dataset({"u": array, "v": 2 * array})
            if shuffled
            else xr.Dataset({"v": 2 * array, "u": array})
        )

    def plain(self, result):
        return super().plain(result["u"] if isinstance(result, dict | xr.Dataset) else result)


class Tables(Arrays):
    def array(self, values, shuffled=False):
        table = pd.DataFrame(values.reshape(SAMPLES, -1)).rename(columns="c{:02}".format)
        return table.iloc[ORDER["sample"], ::-1] if shuffled else table

    def by_sample(self, values):
        return pd.Series(values).iloc[ORDER["sample"][::-1]]

    def one(self, array):
        return array.loc[0]

    def plain(self, result):
        for axis in range(result.ndim if hasattr(result, "iloc") else 0):
            result = result.sort_index(axis=axis)
        return np.asarray(result)


class Lazy(DataArrays):
    def array(self, values, shuffled=False):
        return super().array(values, shuffled).chunk(sample=7)


class Files(DataArrays):
    names = itertools.count()

    def array(self, values, shuffled=False):
        super().array(values, shuffled).to_netcdf(path := f"{next(self.names)}.nc")
        return cpfast.open_trajectories(path)

    def one(self, array):
        return xr.load_dataarray(array.path).sel(sample=0)

    def plain(self, result):
        """A file's results are plain arrays in its own order."""
        if np.shape(result)[:1] == (SAMPLES,):
            result = np.asarray(result)[ORDER["sample"].argsort()]
            return result[:, ORDER["lead"].argsort()] if result.ndim > 1 else result
        return super().plain(result)


class PlainMembers(Arrays):
    def pred(self, values, shuffled=False):
        return cpfast.Members(np.stack([values * (1 + x) for x in self.factors(values)], 1))

    def factors(self, values):
        return ENSEMBLE.reshape(3, 1, LEADS, *[1] * (values.ndim - 2))

    def one(self, array):
        return cpfast.Members(array.array[0], 0) if isinstance(array, cpfast.Members) else array[0]


class Members(DataArrays):
    oracle = PlainMembers()

    def pred(self, values, shuffled=False):
        members = [self.array(values * (1 + x), shuffled) for x in self.oracle.factors(values)]
        return cpfast.Members(xr.concat(members, "member"), "member")

    def one(self, array):
        if isinstance(array, cpfast.Members):
            return cpfast.Members(array.array.sel(sample=0), "member")
        return super().one(array)


class Padded(Arrays):
    """Meshes as a grid with missing truths."""

    options = {"guarantee": "joint", "gaps": "observed"}  # noqa: RUF012
    shares = {"weights": IN_MESH / IN_MESH.sum(1, keepdims=True)}  # noqa: RUF012

    def truth(self, values, shuffled=True):
        return np.where(IN_MESH, values, np.nan)

    def plain(self, result):
        return result[IN_MESH] if np.shape(result) == IN_MESH.shape else np.asarray(result)


class Meshes(Arrays):
    oracle, options = Padded(), Padded.options

    def array(self, values, shuffled=False):
        return [sample[held] for sample, held in zip(values, IN_MESH, strict=True)]

    def plain(self, result):
        return np.concatenate(result) if isinstance(result, list) else np.asarray(result)


class TensorMeshes(Meshes):
    """The oracle where no grid is one. tests/conformal/meshes has independent ones."""

    def array(self, values, shuffled=False):
        return [*map(torch.tensor, super().array(values))]


KINDS = {
    "tensors": Tensors(),
    "`DataArray`s": DataArrays(),
    "Datasets": Datasets(),
    "tables": Tables(),
    "opened files": Files(),
    "lazy arrays": Lazy(),
    "`Members`": Members(),
    "meshes": Meshes(),
}
REASONS = {
    "no cells": ("have no cells", "Meshes of different sizes have no cells in common."),
    "by cell": (
        "guarantee 'joint'|guarantee='cell'",
        "It is for a band by cell, which meshes cannot have.",
    ),
    "one array": ("must be a single array", "It takes values, and not a spread of predictions."),
    "ensemble": (
        "Say which axis holds them|no rank order",
        "It takes `Members`, and a table has no axis for them.",
    ),
    "one field": ("several fields", "It is about one field. Call it for each."),
    "model": ("Pass a tensor|must form one array|several fields", "It takes one array."),
    "grid": ("move the cells of a grid", "A symmetry moves the cells of a grid."),
    "loader": (
        "Pass a file's name|batch has shape|batch is a",
        "It reads batches. Give it a `DataLoader` of these.",
    ),
    "dates": (
        "Its times are needed",
        "It needs dimensions that hold dates.",
    ),
    "paths": (
        "Its times are needed",
        "It gives `DataArray`s, so it opens files itself. Give it their paths.",
    ),
    "axes": ("has shape", "A table has two axes, and this needs more."),
}
OPTIONS = ("strata", "clusters", "features", "confidence", "max_memory")
CALLS = {}


def call(*names, padded=True, **refused):
    """`refused` gives, for each kind's class, the key of its reason.

    `padded` says whether meshes give the result of a grid with missing truths.
    """

    def register(run):
        CALLS[names] = SimpleNamespace(run=run, padded=padded, refused=refused)
        return run

    return register


def of_u(result):
    return result["u"] if isinstance(result, dict) else result


def band_of(kind, **options):
    return cpfast.calibrate(kind.pred(PRED), kind.truth(TRUTH), 0.2, **kind.options | options)


def new(kind):
    return kind.pred(NEW_PRED, shuffled=True), kind.truth(NEW_TRUTH, shuffled=False)


def figures(result):
    return of_u(result).coverage, of_u(result).mean_width


@call("calibrate", "Band.interval", "Band.corrected")
def _bounds(kind):
    band, (pred, _) = band_of(kind), new(kind)
    return *band.interval(pred), band.corrected(pred)


@call("Band.evaluate", "Band.contains")
def _evaluate(kind):
    strata = {"strata": kind.by_sample(np.arange(SAMPLES) % 2)}
    band = band_of(kind, **strata)
    return *figures(band.evaluate(*new(kind), **strata)), band.contains(*new(kind), **strata)


@call("calibrate_region", "Region.mask", "Region.evaluate", "plot_region", "Band.difficulty")
def _region(kind):
    options = {"guarantee": "joint", "gaps": "observed"}
    region = cpfast.calibrate_region(kind.pred(PRED), kind.truth(TRUTH), 1, 0.2, **options)
    arrays = [array["u"] for array in new(kind)] if isinstance(kind, Datasets) else new(kind)
    plots.plot_region(region := of_u(region), *arrays)
    result, widths = region.evaluate(*arrays), band_of(kind, **options).difficulty(new(kind)[0])
    return region.mask(arrays[0]), result.coverage, result.area, widths


@call("Band.to_dataset", padded=False)
def _dataset(kind):
    found = band_of(kind).to_dataset(kind.pred(NEW_PRED))
    return [found.get("upper", found.get("u_upper")).values.ravel()]


@call("Band.std")
def _std(kind):
    if isinstance(kind, Members | PlainMembers):
        return [band_of(kind).std(pred=new(kind)[0])]
    scale = kind.array(STD, True)
    band = band_of(kind, scale=scale, **({"guarantee": "average"} if kind.options else {}))
    return [
        band["u"].std(scale=scale["u"]) if isinstance(kind, Datasets) else band.std(scale=scale)
    ]


@call("Calibrator.update", "Evaluator.update")
def _streams(kind):
    calibrator = cpfast.Calibrator(0.2, max_samples=99, **kind.options)
    apart = np.arange(len(PRED))  # The two batches have the same labels.
    calibrator.update(kind.pred(PRED), kind.truth(TRUTH), clusters=apart)
    band = calibrator.update(*new(kind), clusters=-1 - apart).band()
    return figures(cpfast.Evaluator(band).update(*new(kind)).result())


@call("calibrate_shifted", "ShiftedBand.interval", "ShiftedBand.evaluate", "ShiftedBand.contains")
def _shifted(kind):
    ratio = {"ratio": kind.by_sample(RATIO)}
    band = cpfast.calibrate_shifted(
        kind.pred(PRED), kind.truth(TRUTH), 0.2, **ratio, **kind.options
    )
    arrays = [array["u"] for array in new(kind)] if isinstance(kind, Datasets) else new(kind)
    band = of_u(band)
    found = band.interval(arrays[0], **ratio)[1], band.contains(*arrays, **ratio)
    return *found, *figures(band.evaluate(*arrays, **ratio))


def started(array, init):
    """Arrays with named leads need dates."""
    if isinstance(array, cpfast.Members) and hasattr(array.array, "dims"):
        return cpfast.Members(started(array.array, init), "member")
    return array.assign_coords(init=init) if hasattr(array, "dims") else array


@call("OnlineBand.issue", "OnlineBand.observe", Meshes="by cell", Datasets="one field")
def _online(kind):
    online, (pred, truth) = cpfast.OnlineBand(band_of(kind), step=1), map(kind.one, new(kind))
    online.issue(started(pred, 0))
    online.observe(started(truth, 0))
    return [online.issue(started(pred, 100))[1]]


@call("fit_scale", "FittedScale.__call__", "FittedScale.corrected", padded=False)
def _fit(kind):
    method = "std" if isinstance(kind, Members | PlainMembers) else "profile"
    options = {"method": "lead"} if kind.options else {"method": method, "space": (), "mesh": True}
    fitted = of_u(cpfast.fit_scale(kind.pred(PRED), kind.truth(TRUTH), **options))
    pred = new(kind)[0]["u"] if isinstance(kind, Datasets) else new(kind)[0]
    return fitted(pred), fitted.corrected(pred)


@call(
    "calibrate_distribution",
    "Distribution.quantile",
    "Distribution.exceedance",
    "Distribution.evaluate",
    Meshes="no cells",
)
def _distribution(kind):
    made, (pred, truth) = (
        cpfast.calibrate_distribution(kind.pred(PRED), kind.truth(TRUTH)),
        new(kind),
    )
    found = of_u(made.evaluate(pred, truth, threshold=1))
    return made.quantile(pred, 0.8), made.exceedance(pred, 1), found.crps, found.brier_score


@call("plot_fan", Meshes="no cells", Datasets="one field")
def _plot_fan(kind):
    made = cpfast.calibrate_distribution(kind.pred(PRED), kind.truth(TRUTH))
    return [plots.plot_fan(made, kind.pred(NEW_PRED), coverages=[0.5]).axes[0].lines[0].get_ydata()]


@call("scores")
def _scores(kind):
    return [cpfast.scores(*new(kind))]


@call("conformal_quantile", "kth_smallest", Meshes="no cells", Members="one array")
def _select(kind):
    return cpfast.conformal_quantile(kind.pred(PRED), 0.2), cpfast.kth_smallest(kind.pred(PRED), 3)


@call("coverage", Meshes="no cells", Members="one array")
def _coverage(kind):
    lower, upper = kind.pred(PRED), kind.array(PRED + 3, True)
    return [of_u(cpfast.coverage(lower, upper, kind.truth(TRUTH)))]


@call("coverage_by_difficulty", Datasets="one field")
def _difficulty(kind):
    bins = cpfast.coverage_by_difficulty(
        band_of(kind), *new(kind), difficulty=kind.array(STD), bins=3
    )
    return bins.coverage, bins.mean_width


@call("trust_horizon", padded=False)
def _horizon(kind):
    if isinstance(kind, Meshes):
        rollouts = kind.pred(FRAMES[:, :, 0] * np.arange(1, 5))
        return [cpfast.trust_horizon(rollouts, kind.truth(0 * FRAMES[:, :, 0]), 3.5, 0.3)]
    return [cpfast.trust_horizon(kind.pred(PRED / 9), kind.truth(TRUTH), 3.5, 0.3)]


@call(
    "Monitor",
    "Monitor.p_value",
    "Monitor.explain",
    "Monitor.update",
    padded=False,
    Members="one array",
    Datasets="one field",
)
def _monitor(kind):
    features = {"features": kind.by_sample(RATIO)}
    monitor, x = (
        cpfast.Monitor(kind.pred(PRED), space=None if kind.options else (), **features),
        kind.pred(2 * NEW_PRED, True),
    )
    return monitor.p_value(x, **features), monitor.explain(x, **features).p_value


@call("gaussian_metrics", "Recalibration.interval", Members="one array")
def _gaussian(kind):
    mean, std = kind.pred(PRED, True), kind.array(STD)
    metrics = of_u(cpfast.gaussian_metrics(mean, std, kind.truth(TRUTH, False), **kind.shares))
    arrays = (mean["u"], std["u"]) if isinstance(kind, Datasets) else (mean, std)
    return metrics.crps, metrics.recalibration.interval(*arrays, 0.5)[1]


@call("GaussianEvaluator.update", Members="one array", Datasets="one field")
def _gaussian_stream(kind):
    evaluator = cpfast.GaussianEvaluator().update(
        kind.pred(PRED), 2.0, kind.truth(TRUTH), **kind.shares
    )
    return [evaluator.update(new(kind)[0], 2.0, new(kind)[1], **kind.shares).result().crps]


def ensemble_of(kind):
    members = (
        Members.oracle.pred(PRED)
        if isinstance(kind, Tensors) or type(kind) in (Arrays, PlainMembers, Padded)
        else None
    )
    if isinstance(kind, Meshes):
        members = cpfast.Members(kind.array(Members.oracle.pred(PRED).array.swapaxes(1, 2)), 2)
    if isinstance(kind, DataArrays):
        array = Members().pred(PRED, True).array
        stored = {Datasets: lambda: xr.Dataset({"u": array, "v": array}), Lazy: array.chunk}
        members = cpfast.Members(stored.get(type(kind), array.copy)(), "member")
    return members or kind.pred(PRED)


@call("ensemble_metrics", Tables="ensemble")
def _ensemble(kind):
    found = cpfast.ensemble_metrics(ensemble_of(kind), kind.truth(TRUTH, False), **kind.shares)
    return [of_u(found).crps]


@call("Distribution.members", Meshes="no cells", Tables="ensemble")
def _members(kind):
    made = cpfast.calibrate_distribution(ensemble_of(kind), kind.truth(TRUTH, False))
    found = made.members(ensemble_of(kind))
    return [of_u(cpfast.ensemble_metrics(found, kind.truth(TRUTH, False))).crps]


@call("plot_band")
def _plot_band(kind):
    field = {"field": "u"} if isinstance(kind, Datasets) else {}
    title = plots.plot_band(band_of(kind), kind.pred(NEW_PRED), kind.truth(NEW_TRUTH), **field)
    return [int(word) for word in title.get_suptitle().split() if word.isdigit()]


@call("plot_intervals", Members="one array", Datasets="one field")
def _plot_intervals(kind):
    figure = plots.plot_intervals(kind.pred(PRED), 2.0, kind.truth(TRUTH), points=999)
    return [np.concatenate([line.get_ydata() for line in figure.axes[0].lines]).astype(float)]


@call("plot_rollout", Members="one array", Datasets="one field", Meshes="no cells", Tables="axes")
def _plot_rollout(kind):
    figure = plots.plot_rollout(kind.pred(FRAMES), 1.0, kind.truth(FRAMES**2), leads=[2])
    return [np.concatenate([np.ravel(x.get_array()) for ax in figure.axes for x in ax.images])]


@call(
    "calibrate_model",
    "evaluate_model",
    Tensors="loader",
    DataArrays="loader",
    Lazy="loader",
    Tables="loader",
    Datasets="loader",
    Members="loader",
    padded=False,
)
def _model(kind):
    if isinstance(kind, Meshes):
        data, options = kind.pred(FRAMES.swapaxes(2, 3)), kind.options
    else:
        data = [torch.tensor(FRAMES)] if kind.__class__ is Arrays else kind.pred(FRAMES)
        options = {"max_samples": SAMPLES}
    band = cpfast.calibrate_model(torch.sin, data, 0.2, history=1, **options)
    return [band.radius, cpfast.evaluate_model(band, torch.sin, data, history=1).coverage]


@call("pair", Tensors="dates", Tables="dates", Members="dates", Meshes="dates", Files="paths")
def _pair(kind):
    record = PRED[:, 0]
    if type(kind) is Arrays:
        return [[np.r_[record, [np.nan] * LEADS][start:][:LEADS] for start in range(SAMPLES)]]
    forecast = kind.pred(PRED, shuffled=True)
    if type(kind) not in (DataArrays, Datasets, Lazy):
        return cpfast.pair(forecast, DataArrays().array(record).rename(sample="time"))
    record = kind.array(record, shuffled=True)
    truth = cpfast.pair(forecast.rename(sample="init"), record.rename(sample="time"))[1]
    return [truth.rename(init="sample")]


def summing(x):
    return x[:, -1:].cumsum(-1)


def layers(frames):
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Conv2d(frames, 1, 1))
    model[1].weight.data[:], model[1].bias.data[:] = 1, 0
    return cpfast.wrap(model, input="b t c x", output="b t c x")


def trained(trajectories):
    run = cpfast.train_snapshots(layers(1), trajectories, history=1, cycles=1, epochs_per_cycle=1)
    return run.epochs[0].loss


FLIP = cpfast.Transform.reflection(0, ndim=1)
FORECASTS = {
    "rollout": lambda x: cpfast.rollout(summing, x, 2),
    "predict": lambda x: cpfast.predict(torch.sin, x),
    "ensemble": lambda x: cpfast.ensemble([summing, lambda x: x[:, :1]], x, 2).std,
    "mc_dropout": lambda x: cpfast.mc_dropout(layers(LEADS), x, 1, samples=2, seed=0).std,
    "sample": lambda x: (
        cpfast.sample(lambda x: torch.normal(summing(x)), x, 1, members=2, seed=0).array
    ),
    "symmetry_average": lambda x: (
        cpfast.symmetry_average(summing, x, 1, transforms=[FLIP] * 2).mean
    ),
    "equivariance_error": lambda x: cpfast.equivariance_error(summing, x, 1, transform=FLIP),
    "train_snapshots": trained,
}
ON_MESHES = {
    "rollout": lambda x: cpfast.rollout(torch.sin, x, 2),
    "predict": FORECASTS["predict"],
    "ensemble": lambda x: cpfast.ensemble([torch.sin, torch.cos], x, 2).std,
    "mc_dropout": lambda x: cpfast.mc_dropout(torch.nn.Dropout(0.5), x, samples=2, seed=0).std,
    "sample": lambda x: [
        stack[1] for stack in cpfast.sample(torch.normal, x, members=2, seed=0).array
    ],
}


def _forecast(name, kind):
    if isinstance(kind, Meshes) and name in ON_MESHES:
        return [ON_MESHES[name](kind.pred(FRAMES[:, :, 0]))]
    return [np.asarray(FORECASTS[name](kind.pred(FRAMES))).ravel()]


for name in FORECASTS:
    refused = {"Datasets": "model", "Members": "model"}
    if name not in ON_MESHES:
        refused["Meshes"] = "model" if name == "train_snapshots" else "grid"
    refused["Tables"] = None if name == "predict" else "axes"
    call(name, padded=False, **refused)(partial(_forecast, name))


@pytest.mark.parametrize("kind", KINDS.values(), ids=lambda kind: type(kind).__name__)
@pytest.mark.parametrize("names", CALLS, ids=lambda names: names[0])
def test_a_call_gives_the_plain_result_or_its_reason(names, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = CALLS[names]
    if reason := entry.refused.get(type(kind).__name__):
        with pytest.raises((ValueError, TypeError), match=REASONS[reason][0]) as refusal:
            entry.run(kind)
        assert str(refusal.value).split(":")[0].split(".")[0] in {*cpfast.__all__, *plots.__all__}
        return
    oracle = TensorMeshes() if isinstance(kind, Meshes) and not entry.padded else kind.oracle
    expected = entry.run(oracle)
    for found, wanted in zip(entry.run(kind), expected, strict=True):
        np.testing.assert_allclose(kind.plain(found).ravel(), oracle.plain(wanted).ravel(), 1e-6)


def resolved(name):
    return reduce(getattr, name.split("."), plots if name.startswith("plot_") else cpfast)


def test_every_public_call_that_takes_arrays_is_listed():
    names = [*cpfast.__all__, *plots.__all__]
    for name in [name for name in names if inspect.isclass(resolved(name))]:
        names += [
            f"{name}.{key}" for key in vars(resolved(name)) if key == "__call__" or key[0] != "_"
        ]
    samples = {
        "pred",
        "truth",
        "history",
        "x",
        "mean",
        "scores",
        "reference",
        "members",
        "forecast",
        "trajectories",
    }
    taking = {
        name
        for name in names
        if inspect.isfunction(function := resolved(name))
        and samples & {*inspect.signature(function).parameters}
        and not name.startswith(
            ("FieldBands.", "Score.")
        )  # The first are reached through Datasets.
    }
    assert taking - {name for names in CALLS for name in names} == set()


def table():
    """Calls that refuse the same inputs and options share a row."""
    keys, rows = [*REASONS], {}
    for names, entry in CALLS.items():
        refused = {}
        for shown, kind in KINDS.items():
            if reason := entry.refused.get(type(kind).__name__):
                refused.setdefault(keys.index(reason) + 1, []).append(shown)
        cell = "; ".join(f"{', '.join(kinds)} ({number})" for number, kinds in refused.items())
        for name in names:
            taken = inspect.signature(resolved(name)).parameters
            taken = REGION_OPTIONS if name == "calibrate_region" else taken
            # A forecast's max_memory is the model's.
            options = [f"`{x}`" for x in OPTIONS if x in taken and name not in FORECASTS]
            shown = f"`{name.removesuffix('.__call__')}`"
            rows.setdefault(f"{cell} | {', '.join(options)}", []).append(shown)
    lines = ["| call | refuses | options |", "|---|---|---|"]
    lines += [f"| {', '.join(names)} | {cells} |" for cells, names in rows.items()]
    notes = [f"{i}. {text}" for i, (_, text) in enumerate(REASONS.values(), 1)]
    return "\n".join([*lines, "", *notes])


def test_the_manual_has_this_table():
    assert table() in PAGE.read_text()


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?ms)^\| call .*^\d+\. [^\n]*", lambda _: table(), PAGE.read_text()))
