"""`max_memory` gives the results of arrays in memory, and reads no more at once than it allows."""

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from cpfast import Members, Quantiles, calibrate, fit_scale, open_trajectories

RNG = np.random.default_rng(0)
PRED, TRUTH, STD = RNG.uniform(1, 2, (3, 40, 2, 1, 6, 5)).astype(np.float32)
TRUTH[RNG.random(TRUTH.shape) < 0.05] = np.nan
DIMS = ("init", "lead", "level", "x", "y")


class Watched:
    """Has only a shape and slices, and notes the size of each read."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.reads = values, values.shape, values.dtype, []

    def __getitem__(self, key):
        self.reads.append(self.values[key].nbytes)
        return self.values[key].copy()


def assert_same(found, expected):
    for name in ("radius_below", "radius_above", "samples"):
        assert_array_equal(np.squeeze(getattr(found, name)), np.squeeze(getattr(expected, name)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tails": "split", "scale": STD},
        {"scale": 2.0, "mask": STD[0] > 1.2},
        {"scale": STD[0, 0], "mask": STD > 1.1},
        {"score": "log"},
        {"guarantee": "joint", "over": (3, 4)},
        {"guarantee": "fraction", "fraction": 0.8, "weights": STD[0, 0, 0], "gaps": "observed"},
        {"guarantee": "average", "over": 4},
        {"guarantee": "l2", "over": 1},
        {"fit_scale": lambda: fit_scale(STD, STD[::-1] ** 2, "profile")},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("quantiles", [False, True])
def test_every_option_gives_the_same_band_and_evaluation(options, quantiles):
    options = {name: each() if callable(each) else each for name, each in options.items()}
    if quantiles and (
        options.keys() & {"score", "fit_scale"} or "l2" in map(str, options.values())
    ):
        pytest.skip("these do not go with Quantiles")
    pred, lazy = PRED, Watched(PRED)
    if quantiles:
        pred, lazy = Quantiles(PRED, PRED + 0.1), Quantiles(lazy, Watched(PRED + 0.1))
    expected = calibrate(pred, TRUTH, [0.2, 0.3], **options)
    truth, budget = Watched(TRUTH), 25_000
    found = calibrate(lazy, truth, [0.2, 0.3], max_memory=budget, **options)
    assert len(truth.reads) > 1
    assert sum(truth.reads) == TRUTH.nbytes
    for band, other in zip(found, expected, strict=True):
        assert_same(band, other)
        assert repr(band) == repr(other)
    given = {name: options[name] for name in ("scale", "mask") if name in options}
    result = band.evaluate(lazy, truth, max_memory="25kB", **given)
    whole = band.evaluate(pred, TRUTH, **given)
    assert (result.coverage, result.samples) == (whole.coverage, whole.samples)
    assert_allclose(
        [result.mean_width, result.standard_error], [whole.mean_width, whole.standard_error], 1e-6
    )


@pytest.mark.parametrize("samples", [40, 400])
def test_a_read_stays_within_the_budget_for_any_number_of_samples(samples):
    pred, truth = map(Watched, RNG.normal(size=(2, samples, 500)))
    band = calibrate(pred, truth, 0.1, max_memory="100kB")
    band.evaluate(pred, truth, max_memory="100kB")
    assert_same(band, calibrate(pred.values, truth.values, 0.1))
    assert 4 * max(pred.reads) <= 100_000


@pytest.mark.parametrize("kind", ["hdf5", "map", "zarr", "trajectories", "netcdf", "dask", "torch"])
def test_each_kind_of_lazy_array(tmp_path, kind, request):
    def stored(name, values):
        path = tmp_path / name
        if kind == "torch":
            return torch.from_numpy(values)
        if kind == "zarr":
            return pytest.importorskip("zarr").array(values, chunks=(7, 1, 1, 6, 5))
        if kind == "hdf5":
            file = h5py.File(path, "w")
            request.addfinalizer(file.close)
            return file.create_dataset("u", data=values.astype(">f4"))
        if kind == "map":
            np.save(path, values)
            return np.load(f"{path}.npy", mmap_mode="r")
        xr = pytest.importorskip("xarray")
        array = xr.DataArray(values, {"x": range(6)}, DIMS, "u")
        (array if name == "pred" else array[..., ::-1, :].T).to_netcdf(f"{path}.nc")
        array = (open_trajectories if kind == "trajectories" else xr.open_dataarray)(f"{path}.nc")
        request.addfinalizer(array.close)
        return array.chunk(init=7) if kind == "dask" and pytest.importorskip("dask") else array

    pred, truth, expected = (
        stored("pred", PRED),
        stored("truth", TRUTH),
        calibrate(PRED, TRUTH, 0.2),
    )
    for budget in ("5kB", None):
        assert_same(band := calibrate(pred, truth, 0.2, max_memory=budget), expected)
        result = band.evaluate(pred, truth, max_memory=budget and "20kB")
        assert result.coverage == expected.evaluate(PRED, TRUTH).coverage


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": 100}, "needs 1MiB.*max_memory"),
        ({"max_memory": "lots"}, "with a unit"),
        ({"max_memory": 0}, "max_memory"),
        ({"max_memory": "1MB", "fit_scale": "profile"}, "fit_scale.*max_memory"),
        ({"max_memory": "1MB", "scale": STD[:3]}, "broadcast"),
    ],
)
def test_what_cannot_be_done_is_refused_before_reading(options, message):
    pred = Watched(PRED)
    with pytest.raises(ValueError, match=message):
        calibrate(pred, TRUTH, **options)
    assert not pred.reads


@pytest.mark.cuda
def test_a_gpu_s_tensors_are_refused_by_name():
    pred = torch.from_numpy(PRED).cuda()
    with pytest.raises(ValueError, match="max_memory is for arrays on disk"):
        calibrate(pred, pred, max_memory="1MB")


class Chunked(Watched):
    """Counts the reads that touch each chunk."""

    def __init__(self, values, chunks):
        super().__init__(values)
        self.chunks = chunks
        self.touched = np.zeros([-(-n // step) for n, step in zip(self.shape, chunks, strict=True)])

    def __getitem__(self, key):
        steps = zip(key, self.chunks, strict=True)
        self.touched[tuple(slice(cut.start // n, -(-cut.stop // n)) for cut, n in steps)] += 1
        return super().__getitem__(key)


@pytest.mark.parametrize("members", [0, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "chunks", [(1, 4, 30, 40), (16, 1, 30, 40), (200, 2, 5, 5), (7, 3, 11, 13)]
)
def test_a_budget_of_few_fields_reads_each_chunk_at_most_twice(chunks, members):
    pred, truth = RNG.normal(size=(2, 200, 4, 30, 40)).astype(np.float32)
    field, lazy = truth[0].nbytes, [Chunked(pred, chunks), Chunked(truth, chunks)]
    given = lazy[0]
    if members:
        values = RNG.normal(size=(members, *pred.shape)).astype(np.float32)
        lazy[0] = Chunked(values, (members, *chunks))
        pred, given = Members(values, 0), Members(lazy[0], 0)
    band = calibrate(given, lazy[1], max_memory=15 * field)
    assert_same(band, calibrate(pred, truth))
    assert [1 <= x.touched.min() <= x.touched.max() <= 2 for x in lazy] == [True, True]
    for array in lazy:
        array.touched[...] = 0
    result = band.evaluate(given, lazy[1], max_memory=60 * field)
    assert result.coverage == band.evaluate(pred, truth).coverage
    assert max(array.touched.max() for array in lazy) <= 2


@pytest.mark.parametrize("kind", ["trajectories", "xarray"])
def test_a_zarr_store_chunked_by_time_is_decoded_once(tmp_path, monkeypatch, kind):
    xr, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    values, path = RNG.normal(size=(40, 4, 30, 40)).astype(np.float32), tmp_path / "u.zarr"
    data = xr.Dataset({"u": (("init", "lead", "y", "x"), values)})
    data.to_zarr(path, encoding={"u": {"chunks": (1, 4, 30, 40)}}, consolidated=False)
    lazy = xr.open_zarr(path, chunks=None, consolidated=False).u
    pred, truth = (open_trajectories(path), 0 * values[:, :, None])
    if kind == "xarray":
        pred, truth = lazy, 0 * data.u
    keys, get = [], zarr.storage.LocalStore.get

    def noted(store, key, *arguments, **options):
        keys.append(key)
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", noted)
    band = calibrate(pred, truth, max_memory=15 * values[0].nbytes)
    assert_same(band, calibrate(values, 0 * values))
    assert sorted(key for key in keys if key.startswith("u/c/")) == sorted(
        f"u/c/{i}/0/0/0" for i in range(40)
    )


def test_an_archive_weighted_by_area_needs_memory_for_one_lead():
    class Archive:
        shape, dtype = (730, 40, 181, 360), np.dtype(np.float32)

        def __getitem__(self, key):
            raise InterruptedError([cut.stop - cut.start for cut in key[1:]])

    areas = np.cos(np.linspace(-1.5, 1.5, 181))[:, None]
    options = {"guarantee": "average", "over": (2, 3), "weights": areas}
    with pytest.raises(InterruptedError, match=r"\[1, 181, 360\]"):
        calibrate(Archive(), Archive(), max_memory="500MB", **options)  # Of 15 GB.
