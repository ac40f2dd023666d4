"""dask's workers reduce their own chunks, and give the results of arrays in memory."""

import os
import pickle
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast import Members, Quantiles, calibrate
from processes import run_python

da, xr = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
PRED, TRUTH, STD = RNG.uniform(1, 2, (3, 60, 3, 6, 5)).astype(np.float32)
GAPPY = np.where(RNG.random(TRUTH.shape) < 0.01, np.nan, TRUTH)
GAPPY[:25, 0, 0, 0] = GAPPY[:, 1, 1, 1] = np.nan
ENSEMBLE = PRED[:, None] + RNG.normal(size=(60, 4, 3, 6, 5)).astype(np.float32)
ENSEMBLE[::4, :, 1, 2] = 0
AREAS = STD[0] * np.array([1, 3, 0.1])[:, None, None]
CHUNKS, DIMS = (17, 1, 6, 3), ("init", "lead", "y", "x")


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    run_python("")  # Starts the server with torch, before dask could start one without.
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        distributed.LocalCluster(n_workers=2, memory_limit=0, **options) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster):
    with dask.config.set(scheduler=cluster):
        yield cluster


@pytest.fixture
def _scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


def on_cluster(value):
    return pytest.param("cluster", value, marks=pytest.mark.slow)


def chunked(value):
    if isinstance(value, Members):
        return Members(da.from_array(value.array, (17, 3, *CHUNKS[1:])))
    if isinstance(value, Quantiles):
        return Quantiles(chunked(value.lower), value.upper)
    return da.from_array(value, CHUNKS) if np.shape(value) == PRED.shape else value


def dated(values):
    dates = np.datetime64("2020-01-01", "ns") + np.arange(len(values)) * np.timedelta64(1, "D")
    coords = {"init": dates, "x": np.arange(values.shape[-1])}
    return xr.DataArray(values, coords, DIMS)


def logged(values, chunks, folder, fatal=False):
    """A dask array that notes the process of each read. The first `fatal` read ends its worker."""

    def read(block, block_id=None):
        if fatal and block_id[0] == 2 and not Path(f"{folder}.died").exists():
            Path(f"{folder}.died").touch()
            os._exit(1)
        (folder / f"{block_id} {os.getpid()} {time.time_ns()}").touch()
        return block

    folder.mkdir()
    array = da.from_array(values, chunks)
    return array.map_blocks(read, meta=array._meta)


def reads_in(folder):
    """The most reads of one chunk, and the processes that read."""
    chunks, readers, _ = zip(*(x.name.rsplit(" ", 2) for x in folder.iterdir()), strict=True)
    return max(Counter(chunks).values()), {*map(int, readers)}


def assert_same(found, expected):
    assert repr(found) == repr(expected)
    for ours, theirs in zip(*([*x.strata.values()] or [x] for x in (found, expected)), strict=True):
        for name in ("radius_below", "radius_above", "samples"):
            assert_array_equal(getattr(ours, name), getattr(theirs, name))


OPTIONS = {
    "cell": {},
    "split": {"tails": "split", "scale": STD, "mask": STD[0] > 1.1},
    "confidence": {"confidence": 0.6, "mask": STD > 1.05, "scale": STD[:, :1, :1]},
    "log": {"score": "log", "limits": (0, None)},
    "period": {"period": 1.5, "pred": Members(ENSEMBLE)},
    "quantiles": {"pred": Quantiles(PRED, PRED + 0.1)},
    "members": {"pred": Members(ENSEMBLE), "guarantee": "joint", "over": 3},
    "strata": {"strata": np.arange(60) // 35, "guarantee": "joint", "over": (2, 3)},
    "clusters": {"clusters": RNG.integers(25, size=60)},
    "fraction": {"guarantee": "fraction", "fraction": 0.8, "weights": AREAS, "over": 2},
    "average": {"guarantee": "average", "weights": AREAS, "over": (2, 3), "gaps": "observed"},
    "pool": {"guarantee": "average", "weights": AREAS, "over": 2, "alpha": 0.02, "times": 6},
    "l2": {"guarantee": "l2", "weights": AREAS, "over": 1},
    "fitted": {"fit_scale": lambda: cpfast.fit_scale(STD, STD[::-1] ** 2, "profile")},
}


@pytest.mark.usefixtures("_scheduler")
@pytest.mark.parametrize(
    ("_scheduler", "name"),
    [*(("threads", name) for name in OPTIONS), on_cluster("members"), on_cluster("fitted")],
    indirect=["_scheduler"],
)
def test_every_option_gives_the_results_in_memory(name):
    options = {key: x() if callable(x) else x for key, x in OPTIONS[name].items()}
    pred, alpha, truth = options.pop("pred", PRED), options.pop("alpha", 0.2), GAPPY
    lazy_pred, lazy_truth = chunked(pred), chunked(truth)
    if times := options.pop("times", 0):
        pred, truth = (
            np.concatenate([PRED + i / 9 for i in range(times)]),
            np.vstack([truth] * times),
        )
        lazy_pred, lazy_truth = da.from_array(pred, (100, 1, 6, 5)), truth
    lazy = {key: chunked(x) if key in ("scale", "mask") else x for key, x in options.items()}
    band = calibrate(lazy_pred, lazy_truth, alpha, **lazy)
    assert_same(band, calibrate(pred, truth, alpha, **options))

    def taken(given, *names):
        return {key: given[key] for key in ("scale", "strata", *names) if key in given}

    found = band.evaluate(lazy_pred, lazy_truth, **taken(lazy, "mask", "clusters"))
    expected = band.evaluate(pred, truth, **taken(options, "mask", "clusters"))
    for figure in ("coverage", "mean_width", "standard_error", "samples"):
        assert_allclose(getattr(found, figure), getattr(expected, figure), 1e-6)
    if name != "l2":
        bounds = band.interval(lazy_pred, **taken(lazy))
        assert all(isinstance(side, da.Array) for side in bounds)
        assert_array_equal(dask.compute(*bounds), band.interval(pred, **taken(options)))


@pytest.mark.parametrize("name", ["fraction", "average", "l2"])
def test_weighted_groups_are_tiles_that_give_the_whole_field_s_band(name):
    from calibration_ways import in_least_memory

    expected = calibrate(PRED, GAPPY, 0.2, **OPTIONS[name])
    assert_same(in_least_memory(PRED, GAPPY, 0.2, kilobytes=4, **OPTIONS[name]), expected)
    shifted = [
        cpfast.calibrate_shifted(pred, GAPPY, 0.3, ratio=STD[:, 0, 0, 0], **OPTIONS[name])
        for pred in (chunked(PRED), PRED)
    ]
    found, whole = (band.contains(PRED, TRUTH, ratio=np.ones(60)) for band in shifted)
    assert_array_equal(found, whole)


@pytest.mark.slow
def test_dated_samples_in_another_order_are_read_once_by_the_workers(client, tmp_path):
    drift = np.cumsum(RNG.normal(size=(240, 1, 1, 1)), 0) + RNG.normal(size=(240, 3, 6, 5)) / 9
    pred, truth = dated(0 * drift), dated(drift)[::-1, ..., [3, 1, 0, 2, 4]].T
    expected = calibrate(pred, truth, 0.2)
    assert "about" in repr(expected)
    lazy = pred.copy(data=logged(pred.values, (60, 1, 6, 5), tmp_path / "pred"))
    assert_same(calibrate(lazy, truth.chunk(init=100), 0.2), expected)
    most, readers = reads_in(tmp_path / "pred")
    assert most == 1
    assert os.getpid() not in readers


def test_fields_together_and_bounds_in_the_forecast_s_own_order():
    pred, truth = (xr.Dataset({"u": dated(x), "v": dated(x**2)}) for x in (PRED, TRUTH))
    options = {"alpha": 0.2, "guarantee": "joint", "together": True}
    lazy = pred.chunk(init=25, lead=1), truth.chunk(init=40)
    bands, expected = calibrate(*lazy, **options), calibrate(pred, truth, **options)
    assert_same(bands["v"], expected["v"])
    assert bands.evaluate(*lazy).coverage == expected.evaluate(pred, truth).coverage
    turned = pred.roll(x=2, roll_coords=True).transpose("x", "init", "y", "lead")
    for forecast in (turned, turned.isel(init=3)):
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
            found = bands.to_dataset(forecast.chunk(lead=1))
        xr.testing.assert_identical(found.compute(), bands.to_dataset(forecast))


@pytest.mark.usefixtures("_scheduler")
@pytest.mark.parametrize(
    ("_scheduler", "along"),
    [("threads", None), ("threads", 0), on_cluster(1)],
    indirect=["_scheduler"],
)
def test_the_metrics_are_those_in_memory(along):
    def both(function, *arrays, **options):
        found = (function(*x, along=along, **options) for x in (map(chunked, arrays), arrays))
        for ours, theirs in zip(*(x if along is not None else [x] for x in found), strict=True):
            for name, value in vars(theirs).items():
                if isinstance(value, int | float | np.ndarray):
                    assert_allclose(getattr(ours, name), value, 1e-5, 1e-9, err_msg=name)

    both(cpfast.gaussian_metrics, PRED, STD, GAPPY)
    both(cpfast.ensemble_metrics, Members(ENSEMBLE), GAPPY, weights=AREAS * (STD[0] > 1.5))


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_a_distribution_is_the_one_in_memory():
    strata = np.arange(60) % 2
    lazy, whole = (dated(PRED).chunk(init=17, lead=1), dated(GAPPY)), (dated(PRED), dated(GAPPY))
    found, expected = (cpfast.calibrate_distribution(*x, strata=strata) for x in (lazy, whole))
    for call, argument in (("quantile", [0.2, 0.5, 0.9]), ("exceedance", dated(STD))):
        ours = getattr(found, call)(lazy[0], argument, strata=strata)
        theirs = getattr(expected, call)(whole[0], argument, strata=strata)
        assert (ours.dtype, isinstance(ours.data, da.Array)) == (theirs.dtype, True)
        xr.testing.assert_identical(ours.compute(), theirs)
    with pytest.warns(UserWarning, match="date of a calibration sample"):
        ours, theirs = (found.evaluate(*x, threshold=1.5, strata=strata) for x in (lazy, whole))
    for name in ("crps", "crps_by_cell", "observed", "brier_score", "truths"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-6, 1e-12)


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_a_worker_s_refusal_names_the_call():
    with pytest.raises(ValueError, match=r"^calibrate: scale has negative values"):
        calibrate(chunked(PRED), chunked(TRUTH), scale=chunked(STD - 1.01))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_memory": "2MB"}])
def test_the_client_receives_little_more_than_the_band(client, monkeypatch, options):
    received, gather = [], client.gather

    def watched(*arguments, **more):
        received.append(len(pickle.dumps(found := gather(*arguments, **more))))
        return found

    monkeypatch.setattr(client, "gather", watched)
    pred, truth = da.random.default_rng(0).random((2, 200, 2, 2000), chunks=(1, 50, 1, 2000))
    band = calibrate(pred, truth, **options)
    assert band.radius.nbytes < sum(received) < 3 * band.radius.nbytes


@pytest.mark.slow
def test_a_worker_that_dies_changes_nothing(client, tmp_path):
    pred = logged(PRED, CHUNKS, tmp_path / "pred", fatal=True)
    assert_same(calibrate(pred, chunked(GAPPY), 0.2), calibrate(PRED, GAPPY, 0.2))
    assert (tmp_path / "pred.died").exists()
