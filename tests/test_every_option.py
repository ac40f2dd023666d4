"""An option works everywhere, or is refused by name.

To add one, add a line to `OPTIONS`. Every guarantee and every place in `PLACES` must then give what
`calibrate` gives on plain arrays, except those that the line lists as refusing it.
"""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import cpfast
from cpfast.cli import main
from cpfast.conformal.guarantees import GUARANTEES
from cpfast.streaming import distributed

# At a round α, the shares of a shifted "average" band tie, and rounding takes the next score.
ALPHA, SAMPLES = 0.23, 48
CALIBRATION, HALVES = slice(0, 36), (slice(0, 13), slice(13, 36))
FIELD = {"lead": 2, "channel": 2, "x": 4, "y": 3}
# An array's number of axes says what they are.
DIMS = {1: ["sample"], 4: [*FIELD], 5: ["sample", *FIELD], 6: ["sample", "member", *FIELD]}

RNG = np.random.default_rng(0)
PRED, TRUTH, STD = RNG.uniform(1, 2, (3, SAMPLES, *FIELD.values()))
TRUTH[:, 1] *= 2
OTHERS = RNG.uniform(1, 2, (2, 9, *FIELD.values())) ** 3
BIASED = np.random.default_rng(1).uniform(1, 2, (3, 40, *FIELD.values()))
BIASED[1] = 1.5 * BIASED[0] + BIASED[1] / 100


class Cubed(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred**3 - truth**3).abs()

    def bounds(self, pred, radius):
        return (pred**3 - radius).clamp(min=0) ** (1 / 3), (pred**3 + radius) ** (1 / 3)


CORRECTIONS = {}


def in_order(array):
    return array.transpose(*DIMS[5]).sortby([*array.indexes])


def correction(*arrays):
    """A corrected fit, made once. Its training would differ with the device and the axes' order."""
    named = hasattr(arrays[0], "dims")
    if (key := (named, len(arrays))) not in CORRECTIONS:
        arrays = [*map(in_order, arrays)] if named else BIASED[: len(arrays)]
        more = {"history": arrays[2]} if len(arrays) > 2 else {}
        CORRECTIONS[key] = cpfast.fit_scale(*arrays[:2], "corrected", iterations=8, **more)
        assert CORRECTIONS[key].method == "corrected"
    return CORRECTIONS[key]


def with_features(pred, truth, feature):
    """A quick fit whose centre follows the feature. Its rounding differs with the axes' order."""
    if hasattr(pred, "dims"):
        pred, truth, feature = map(in_order, (pred, truth, feature))
    features = feature if hasattr(feature, "dims") else feature[..., None]
    return cpfast.fit_scale(pred, truth + feature, "linear", features=features)


def option(name, refused="", flags="", inert="", gpu_error=0, **keywords):
    """`refused` lists the guarantees and places whose error must hold `name`.

    `inert` lists the guarantees whose width it does not change. `gpu_error` is how far a GPU's
    results may lie from the CPU's, beyond rounding.

    `keywords` are those of `calibrate`, and may replace `pred` and `truth`. A `partial` is called
    once its arrays have been sliced, named or moved. On the command line, each keyword becomes a
    flag and a `partial` its first array. `flags` come too, and `1.npy` is its second array.
    """
    lists = {"refused": refused.split(), "inert": inert.split()}
    return SimpleNamespace(name=name, flags=flags, keywords=keywords, gpu_error=gpu_error, **lists)


IN_BATCHES = "streaming ranks saved_state max_memory shifted"
OPTIONS = {
    "none": option(""),
    "over": option("over", "cell", over=(3, 4)),
    "fraction": option("fraction", "cell joint average l2", fraction=0.5),
    "weights": option("weights", "cell joint", weights=STD[0] ** 4),
    "mask": option("mask", mask=STD[0] > 1.3),
    "sample masks": option(
        "mask", "command_line band_on_command_line", mask=STD > 1.6, gaps="observed"
    ),
    "missing truths": option("", truth=np.where(STD > 1.6, TRUTH, np.nan), gaps="observed"),
    "partial samples": option("", truth=np.where(STD > 1.01, TRUTH, np.nan)),
    "clusters": option("clusters", clusters=np.repeat(np.arange(12), [1, 2, 9] * 4)),
    "limits": option("limits", inert="l2", limits=(1, 4)),
    "period": option("period", period=2.0),
    "scale": option("scale", scale=STD),
    "strata": option("strata", strata=RNG.permutation(SAMPLES) % 3),
    "meshes": option(
        "mesh",
        "cell named command_line band_on_command_line",
        pred=[each.reshape(-1, 2, 2, 1)[: 4 + i % 7] for i, each in enumerate(PRED)],
        truth=[each.reshape(-1, 2, 2, 1)[-4 - i % 7 :] for i, each in enumerate(TRUTH)],
    ),
    "meshes of one size": option(
        "mesh",
        "cell named command_line band_on_command_line",
        inert=" ".join(GUARANTEES),
        meshes=True,
    ),
    "features": option(
        "features",
        "command_line band_on_command_line",
        features=STD[..., None],
        fit_scale=partial(with_features, *BIASED),
        gpu_error=1e-4,
    ),
    "split tails": option("tails", "l2", tails="split"),
    "lower tail": option("tails", "l2", tails="lower"),
    "upper tail": option("tails", "l2", tails="upper"),
    "quantiles": option(
        "Quantiles", "l2", "--upper 1.npy", pred=partial(cpfast.Quantiles, PRED, PRED + STD)
    ),
    "members": option(
        "members",
        flags="--members member --axes sample,member,time,channel,x,y",
        pred=partial(cpfast.Members, np.stack([PRED, PRED + STD, PRED * STD], 1)),
    ),
    "confidence": option("confidence", confidence=0.9),
    "log score": option("score", score="log"),
    "own score": option("score", "command_line band_on_command_line", score=Cubed()),
    "scale to fit": option("fit_scale", f"{IN_BATCHES} command_line", fit_scale="profile"),
    "fitted scale": option(
        "fit_scale",
        "command_line",
        inert="cell",
        fit_scale=partial(cpfast.fit_scale, *OTHERS, "profile"),
    ),
    "corrected fit": option(
        "fit_scale", "command_line", fit_scale=partial(correction, *BIASED[:2]), gpu_error=1e-4
    ),
    "history": option(
        "history",
        "command_line band_on_command_line",
        history=STD,
        fit_scale=partial(correction, *BIASED),
        gpu_error=1e-4,
    ),
}


class Case:
    """An option with a guarantee. `convert` gives a place its own kind of array."""

    def __init__(self, option, guarantee, convert=lambda name, array: array):
        self.option, self.guarantee, self.convert = option, guarantee, convert
        share = {"fraction": 0.8} if guarantee == "fraction" else {}
        self.keywords = {"pred": PRED, "truth": TRUTH, "alpha": ALPHA, "guarantee": guarantee}
        self.keywords |= share | option.keywords
        if guarantee == "cell":
            self.keywords.pop("gaps", None)
        self.by_sample = [name for name, value in self.keywords.items() if has_samples(value)]
        score = self.keywords.get("score")
        self.loading = {"score": score} if isinstance(score, cpfast.Score) else {}

    def given(self, name, value, rows):
        if isinstance(value, partial):
            return value.func(
                *(self.given(name, each, rows) for each in value.args), **value.keywords
            )
        if isinstance(value, dict):
            return {key: self.given(name, each, rows) for key, each in value.items()}
        if isinstance(value, list):
            return [self.given(name, each, slice(None)) for each in value[rows]]
        if isinstance(value, np.ndarray):
            return self.convert(name, value[rows] if has_samples(value) else value)
        return value

    def samples(self, rows=slice(None), without=()):
        names = [name for name in self.by_sample if name not in without]
        return {name: self.given(name, self.keywords[name], rows) for name in names}

    def settings(self):
        names = [name for name in self.keywords if name not in self.by_sample]
        return {name: self.given(name, self.keywords[name], slice(None)) for name in names}

    def band(self, calibrate=cpfast.calibrate, **more):
        return calibrate(**self.samples(CALIBRATION), **self.settings() | more)

    def calibrator(self, rows):
        return cpfast.Calibrator(max_samples=SAMPLES, **self.settings()).update(
            **self.samples(rows)
        )

    def outcome(self, band, evaluation=None, **more):
        """What a user gets from the band, on all the samples."""
        if evaluation is None:
            evaluation = band.evaluate(**self.samples(), **more)
        found = {"coverage": evaluation.coverage, "mean_width": evaluation.mean_width}
        if self.guarantee != "l2":
            bounds = band.interval(**self.samples(without=("truth", "mask", "clusters")), **more)
            found |= dict(zip(("lower", "upper"), bounds, strict=True))
        return {name: flat(value) for name, value in found.items()}


def has_samples(value):
    if isinstance(value, partial):
        return has_samples(value.args[0])
    if isinstance(value, dict):
        return any(map(has_samples, value.values()))
    return isinstance(value, np.ndarray | list) and len(value) == SAMPLES


def flat(value):
    if isinstance(value, dict | list):
        return np.concatenate([*map(flat, value.values() if isinstance(value, dict) else value)])
    return np.ravel(value.cpu() if torch.is_tensor(value) else value)


def plain(case):
    return case.outcome(case.band())


def streaming(case):
    band = case.calibrator(HALVES[0]).update(**case.samples(HALVES[1])).band()
    halves = (cpfast.Evaluator(band).update(**case.samples(slice(i, None, 2))) for i in range(2))
    return case.outcome(band, reduce(cpfast.Evaluator.merge, halves).result())


def max_memory(case):
    band = case.band(max_memory="400kB" if case.guarantee == "average" else "60kB")
    return case.outcome(band, band.evaluate(**case.samples(), max_memory="60kB"))


class TwoRanks(threading.local):
    """In place of `torch.distributed`, with a thread for each rank."""

    is_available = is_initialized = staticmethod(lambda: True)
    get_world_size = staticmethod(lambda group: 2)
    get_backend_config = staticmethod(lambda group: "cpu:gloo")

    def __init__(self, inboxes):
        self.inboxes, self.rank = inboxes, None

    def get_rank(self, group):
        return self.rank

    def send(self, tensor, group, group_dst):
        self.inboxes[group_dst].put(tensor.clone())

    def recv(self, tensor, group, group_src):
        tensor.copy_(self.inboxes[self.rank].get(timeout=60))

    def broadcast(self, tensor, group, group_src):
        self.recv(tensor, group, 0) if self.rank else self.send(tensor, group, 1)


def ranks(case):
    wire = TwoRanks([queue.Queue(), queue.Queue()])

    def run(rank):
        wire.rank = rank
        band = case.calibrator(HALVES[rank]).merge_ranks().band()
        evaluator = cpfast.Evaluator(band).update(**case.samples(slice(rank, None, 2)))
        return case.outcome(band, evaluator.merge_ranks().result())

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(distributed, "dist", wire)
        first, second = pool.map(run, range(2))
    np.testing.assert_equal(first, second)
    return second


def named(case):
    xarray = pytest.importorskip("xarray")

    def with_names(name, values):
        dims = [*DIMS[5], "feature"] if name == "features" else DIMS[values.ndim]
        array = xarray.DataArray(values, dims=dims)
        array = array.assign_coords({dim: range(size) for dim, size in array.sizes.items()})
        return array if name == "pred" else array[..., ::-1].T

    case = Case(case.option, case.guarantee, with_names)
    over = [DIMS[5][axis] for axis in case.keywords.get("over", ())]
    return case.outcome(case.band(over=over or None))


def cuda(case):
    def moved(name, values):
        return torch.from_numpy(values).cuda() if values.dtype.kind in "bif" else values

    return plain(Case(case.option, case.guarantee, moved))


def shifted(case):
    band = case.band(cpfast.calibrate_shifted, ratio=np.ones(SAMPLES)[CALIBRATION])
    return case.outcome(band, ratio=np.ones(SAMPLES))


def saved_band(case):
    band = case.band()
    for _ in range(2):
        band.save("band.h5", overwrite=True)
        band = type(band).load("band.h5", **case.loading)
    return case.outcome(band)


def saved_state(case):
    case.calibrator(HALVES[0]).save("state.h5", overwrite=True)
    calibrator = cpfast.Calibrator.load("state.h5", **case.loading)
    return case.outcome(calibrator.update(**case.samples(HALVES[1])).band())


def command(line, case, names):
    """Run a command with these of the case's keywords. A failure is a `ValueError`."""
    arguments = line.split()
    if "--axes" not in case.option.flags:
        arguments += ["--axes", "sample,time,channel,x,y"]
    for name in names:
        value = case.keywords[name]
        if isinstance(value, partial):
            value, *others = value.args
            for place, other in enumerate(others, 1):
                np.save(f"{place}.npy", other)
        if isinstance(value, np.ndarray):
            np.save(f"{name}.npy", value)
            value = f"{name}.npy"
        elif isinstance(value, list):
            Path(name).mkdir(exist_ok=True)
            for place, sample in enumerate(value):
                np.save(f"{name}/{place}.npy", sample[None])
            value = name
        elif name == "over":
            value = ",".join(DIMS[5][axis] for axis in value)
        elif name == "limits":
            arguments += ["--low", str(value[0]), "--high", str(value[1])]
            continue
        flag = [] if name in ("pred", "truth") else [f"--{name.replace('_', '-')}"]
        arguments += [*flag, str(value)]
    result = CliRunner().invoke(
        main, [*arguments, *case.option.flags.split()], catch_exceptions=False
    )
    if result.exit_code:
        raise ValueError(result.stderr.splitlines()[-1].replace("-", "_"))
    return result.stdout


def command_line(case):
    command(f"calibrate --samples :{CALIBRATION.stop} --out b.h5 --overwrite", case, case.keywords)
    return case.outcome(cpfast.Band.load("b.h5"))


def band_on_command_line(case):
    case.band().save("band.h5", overwrite=True)
    facts = json.loads(command("evaluate band.h5 --json", case, case.by_sample))
    found = {name: flat(float(facts[name])) for name in ("coverage", "mean_width")}
    if case.guarantee == "l2":
        return found
    names = [name for name in case.by_sample if name not in ("truth", "mask", "clusters")]
    command("predict band.h5 --out bounds.h5 --overwrite", case, names)
    with h5py.File("bounds.h5") as file:
        return found | {name: flat(file[name][...]) for name in ("lower", "upper")}


PLACES = [
    *(streaming, max_memory, ranks, named, shifted, saved_band, saved_state),
    *(command_line, band_on_command_line, pytest.param(cuda, marks=pytest.mark.cuda)),
]


def assert_refused(place, case):
    with pytest.raises((ValueError, TypeError), match=f"(?i){case.option.name}"):
        place(case)


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize("key", [*OPTIONS][1:])
def test_with_each_guarantee_an_option_has_an_effect_and_covers(key, guarantee):
    case = Case(OPTIONS[key], guarantee)
    if guarantee in case.option.refused:
        assert_refused(plain, case)
        return
    found, without = plain(case), plain(Case(OPTIONS["none"], guarantee))
    same = np.allclose(found["mean_width"], without["mean_width"], 1e-6)
    assert same == (guarantee in case.option.inert)
    # A radius covers its own samples. A fit takes a third of them, and so do gaps.
    fewer = isinstance(case.keywords.get("fit_scale"), str) or key == "partial samples"
    own = case.band().evaluate(**case.samples(CALIBRATION)).coverage
    assert own >= (1 - ALPHA) * (2 / 3 if fewer else 1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("key", OPTIONS)
def test_in_each_place_an_option_gives_the_plain_result(key, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = OPTIONS[key]
    cases = [Case(chosen, name) for name in GUARANTEES if name not in chosen.refused]
    assert cases
    for case in cases:
        if place.__name__ in chosen.refused:
            assert_refused(place, case)
            continue
        found, expected = place(case), plain(case)
        for name, values in expected.items():
            message = f"{name} with guarantee {case.guarantee}"
            tolerance = chosen.gpu_error * (place is cuda)
            np.testing.assert_allclose(found[name], values, 1e-6, tolerance, err_msg=message)
