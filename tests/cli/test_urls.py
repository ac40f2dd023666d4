"""Inputs and outputs behind URLs: in memory, and on an S3 server that the tests start."""

import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cpfast import Band, calibrate, open_trajectories, pair
from cpfast.workflows.outputs import names_zarr, staged

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("zarr")

DAYS = np.datetime64("2020-01-01", "ns") + np.arange(32) * np.timedelta64(1, "D")
RECORD = xr.DataArray(
    np.random.default_rng(0).normal(size=(32, 3)), {"time": DAYS, "lat": [5, 6, 7]}, name="t"
)
TRUTH = xr.DataArray(
    np.stack([RECORD[1:31], RECORD[2:]], 1),
    {"init": DAYS[:30], "lead": DAYS[1:3] - DAYS[0], "lat": RECORD.lat},
    name="t",
)
PRED = TRUTH + np.random.default_rng(1).normal(size=TRUTH.shape)


class Faults:
    """Stands before the server, and answers the next reads of one object with an error."""

    def __init__(self, app):
        self.app, self.suffix, self.status, self.left, self.reads = app, None, None, 0, 0

    def set(self, suffix, status, count):
        self.suffix, self.status, self.left, self.reads = suffix, status, count, 0

    def __call__(self, request, respond):
        if self.suffix and request["PATH_INFO"].endswith(self.suffix):
            self.reads += 1
            if self.left:
                self.left -= 1
                respond(self.status, [("Content-Type", "application/xml")])
                code = self.status[4:].replace(" ", "")
                return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return self.app(request, respond)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Before any client exists, all that it could look up is set, so it reaches only loopback."""
    with pytest.MonkeyPatch.context() as patch:
        nothing = str(tmp_path_factory.mktemp("aws") / "none")
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": nothing,
            "AWS_SHARED_CREDENTIALS_FILE": nothing,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
        running = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        running.start()
        try:
            running._server.app = faults = Faults(running._server.app)
            endpoint = f"http://127.0.0.1:{running.get_host_and_port()[1]}"
            options = {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}
            options["config_kwargs"] = {"retries": {"max_attempts": 1, "mode": "legacy"}}
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            patch.setitem(fsspec.config.conf, "s3", options)
            yield faults
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            running.stop()


@pytest.fixture
def bucket(server):
    name = uuid.uuid4().hex
    server.set(None, None, 0)
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def root(request):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return f"memory://{uuid.uuid4().hex}"


def write_dataset(dataset, path, *, overwrite):
    with staged(path, overwrite=overwrite) as partial:
        dataset.to_zarr(partial, zarr_format=2) if names_zarr(path) else dataset.to_netcdf(partial)


def names_in(url):
    files, place = fsspec.url_to_fs(url)
    files.invalidate_cache()
    return sorted(Path(name).name for name in files.ls(place, detail=False))


def test_commands_read_and_write_urls(run, root):
    PRED.to_zarr(f"{root}/pred.zarr", consolidated=False)
    for i, part in enumerate((RECORD[:9], RECORD[9:])):
        write_dataset(part.to_dataset(), f"{root}/record/{i}.nc", overwrite=False)
    assert_array_equal(pair(f"{root}/pred.zarr", f"{root}/record")[1], TRUTH)
    assert run(f"inspect {root}/pred.zarr")["trajectories"]["shape"] == [30, 2, 1, 3]
    run(f"calibrate {root}/pred.zarr:t {root}/record --valid-time --alpha 0.1 --out band.h5")
    band = calibrate(PRED, TRUTH, 0.1)
    assert_array_equal(Band.load("band.h5").radius[:, 0], band.radius)
    line = f"predict band.h5 {root}/pred.zarr --out"
    run(line, f"{root}/new.zarr", "--samples", ":5")
    assert "already exists" in run(line, f"{root}/new.zarr", code=1)
    run(line, f"{root}/new.zarr", "--overwrite")
    xr.testing.assert_equal(
        xr.load_dataset(f"{root}/new.zarr", engine="zarr"), band.to_dataset(PRED)
    )
    run(line, f"{root}/new.h5")
    with open_trajectories(f"{root}/new.h5", variables="upper") as data:
        assert_array_equal(data[:][:, :, 0], band.interval(PRED)[1])
    for out in ("pred.zarr", "pred.zarr/inner.zarr"):
        assert "the input" in run(line, f"{root}/{out}", "--overwrite", code=1)
    assert names_in(root) == ["new.h5", "new.zarr", "pred.zarr", "record"]
    assert f"no file or store at {root}/none.zarr" in run(f"inspect {root}/none.zarr", code=1)


def test_what_is_replaced_is_never_mixed_or_stale(root):
    for name in ("a.nc", "a.zarr"):
        write_dataset(PRED.to_dataset(), f"{root}/{name}", overwrite=False)
    with open_trajectories(f"{root}/a.zarr") as store, open_trajectories(f"{root}/a.nc") as copy:
        for name in ("a.nc", "a.zarr"):
            write_dataset(TRUTH.to_dataset(), f"{root}/{name}", overwrite=True)
            assert_array_equal(open_trajectories(f"{root}/{name}")[:][:, :, 0], TRUTH)
        assert_array_equal(copy[:][:, :, 0], PRED)
        with pytest.raises(ValueError, match="has changed"):
            store[:]


@pytest.mark.slow
def test_a_read_that_fails_is_retried_and_is_never_taken_for_missing_values(run, server, bucket):
    chunks = {"t": {"chunks": (10, 2, 3)}}
    for name, array in (("pred", PRED), ("truth", TRUTH)):
        array.to_zarr(f"{bucket}/{name}.zarr", zarr_format=2, encoding=chunks)
    line = f"calibrate {bucket}/pred.zarr {bucket}/truth.zarr --alpha 0.1 --out"
    server.set("truth.zarr/t/1.0.0", "503 Slow Down", 1)
    run(line, "band.h5")
    assert (server.left, server.reads >= 2) == (0, True)
    assert_array_equal(Band.load("band.h5").radius[:, 0], calibrate(PRED, TRUTH, 0.1).radius)
    server.set("truth.zarr/t/1.0.0", "403 Access Denied", 1000)
    message = run(line, "other.h5", code=1)
    assert f"{bucket}/truth.zarr" in message
    assert "cannot be read" in message
    assert not Path("other.h5").exists()
