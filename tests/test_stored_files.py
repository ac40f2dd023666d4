"""A damaged file of any stored format is refused, or loads the same.

CPFAST_TEST_FLIPS sets how many bits are flipped in each, one at a time.
"""

import json
import os
import random
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import cpfast
from cpfast.cli import main
from cpfast.forecast.training.checkpoint import Checkpoint
from cpfast.metrics.recalibration import Recalibration
from cpfast.storage.files import create_stored, open_stored
from cpfast.study.folder import cached_forecast, claim
from processes import in_fork
from stored_files import edited

FIXTURES = Path(__file__).parent / "fixtures"
FLIPS = int(os.environ.get("CPFAST_TEST_FLIPS", 150))
TRUTH = np.sin(np.arange(360.0) ** 2).reshape(60, 2, 1, 3)
PRED = TRUTH.round(1)


class Band:
    name = "band.h5"

    def write(path):
        options = {"mask": np.arange(3) > 0, "fit_scale": "lead"}
        cpfast.calibrate(PRED, TRUTH, 0.1, guarantee="joint", **options).save(path)

    def read(path):
        band = cpfast.Band.load(path)
        return repr(band), band.radius_above, band.samples


class Calibrator:
    name = "calibrator.h5"

    def write(path):
        cpfast.Calibrator(0.1, max_samples=99).update(PRED, TRUTH).save(path)

    def read(path):
        calibrator = cpfast.Calibrator.load(path)
        return repr(calibrator), repr(band := calibrator.band()), band.radius_above


class Online:
    name = "online.h5"

    def write(path):
        band = cpfast.calibrate(PRED, TRUTH, 0.1)
        online = cpfast.OnlineBand(band, delays=[1, 2], step=band.radius.astype(float) / 10)
        online.issue(PRED[0])
        online.observe(TRUTH[0, 0])
        online.save(path)

    def read(path):
        online = cpfast.OnlineBand.load(path)
        return repr(online), np.asarray(online.band.radius_above)


class Anomalies:
    """A part of a band with a climatology and the log score."""

    name = "band-climatology.h5"

    def write(path):
        xr = pytest.importorskip("xarray")
        coords = {"x": [10, 20, 30], "climatology": ("x", [0.5, 1.5, 2.5])}
        dims = ("sample", "lead", "channel", "x")
        pred, truth = (xr.DataArray(2 + each, dims=dims) for each in (PRED, TRUTH))
        band = cpfast.calibrate(pred, truth.assign_coords(coords), 0.1, score="log")
        band[..., 1:].save(path)

    def read(path):
        band = cpfast.Band.load(path)
        return repr(band), band.radius.values.round(9), band.climatology.values


class Monitor:
    name = "monitor.h5"

    def write(path):
        monitor = cpfast.Monitor(TRUTH[:40], mask=np.arange(3) > 0, space=3)
        monitor.update(TRUTH[40:])
        monitor.save(path)

    def read(path):
        monitor = cpfast.Monitor.load(path)
        monitor.update(9 * TRUTH[:12])
        return repr(monitor), monitor.p_value(TRUTH)


class Strata:
    """With members and a confidence too."""

    name = "calibrator-strata.h5"

    def write(path):
        members = cpfast.Members(np.stack([PRED - 1, PRED, PRED + TRUTH], 1))
        calibrator = cpfast.Calibrator(0.3, max_samples=99, confidence=0.8)
        calibrator.update(members, TRUTH, strata=["wet", "dry"] * 30).save(path)

    read = Calibrator.read


class Meshes:
    name = "calibrator-meshes.h5"

    def write(path):
        pred, truth = ([x.ravel()[i % 3 :] for i, x in enumerate(each)] for each in (PRED, TRUTH))
        calibrator = cpfast.Calibrator(0.1, max_samples=99, guarantee="average")
        calibrator.update(pred, truth, weights=[1 + x**2 for x in truth]).save(path)

    read = Calibrator.read


def band_of(state):
    class BandOfState:
        name, read = state.name.replace("calibrator", "band"), Band.read

        def write(path):
            state.write(path.with_name(state.name))
            cpfast.Calibrator.load(path.with_name(state.name)).band().save(path)

    return BandOfState


class Recalibrated:
    name = "recalibration.h5"

    def write(path):
        Recalibration(np.array([0, 0.3, 1]), np.array([0, 0.5, 1])).save(path)

    def read(path):
        return repr(loaded := Recalibration.load(path)), loaded.coverages, loaded.levels


def trained():
    model = torch.nn.utils.skip_init(torch.nn.Linear, 2, 1)
    for parameter in model.parameters():
        parameter.detach().fill_(0.5)
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    return model, optimizer


class Epoch:
    name = "checkpoint.h5"

    def write(path):
        Checkpoint(path, {"seed": 0}, 0).save(*trained(), [[1.0, 2.0, 3.0]])

    def read(path):
        store, (model, optimizer) = Checkpoint(path, {"seed": 0}, 0), trained()
        optimizer.step()
        log = store.restore(model, optimizer)
        optimizer.step()
        return log, [each.detach().numpy().round(5) for each in model.parameters()]


class Snapshot:
    name = "run.snapshot-1.h5"

    def write(path):
        Checkpoint(path.with_name("run.h5"), {"seed": 0}, 1).save_snapshot(1, trained()[0])

    def read(path):
        model = torch.nn.Linear(2, 1)
        Checkpoint(path.with_name("run.h5"), {"seed": 0}, 1).restore_snapshot(1, model)
        return [each.detach().numpy().round(5) for each in model.parameters()]


class Intervals:
    name = "intervals.h5"

    def write(path):
        cpfast.calibrate(PRED, TRUTH, 0.1).save(band := path.with_name("band.h5"))
        np.save(pred := path.with_name("pred.npy"), PRED[:8])
        arguments = ["predict", band, pred, "--axes", "sample,time,channel,x", "--out", path]
        assert CliRunner().invoke(main, [*map(str, arguments)]).exit_code == 0

    def read(path):
        with cpfast.open_trajectories(path) as data:
            return data[:].numpy().round(9)


class Trajectories:
    name = "trajectories.h5"

    def write(path):
        cpfast.generate_navier_stokes(path, 2, resolution=8, frames=3, device="cpu").close()

    read = Intervals.read


class Forecast:
    name = "study-forecast.h5"

    def write(path):
        cached_forecast(path, lambda: {"mean": torch.arange(6.0), "std": torch.ones(6)})

    def read(path):
        return {name: each.numpy() for name, each in cached_forecast(path, dict).items()}


class Settings:
    name = "settings.json"

    def write(path):
        with claim(path.parent, {"seed": 0, "alpha": 0.05}):
            return True

    def read(path):
        """Resume with the settings that the file seems to have, as a user who copied them would."""
        seed = re.search(rb'"seed": (\d)', path.read_bytes())
        with claim(path.parent, settings := {"seed": int(seed[1]) if seed else 0, "alpha": 0.05}):
            return settings


class Distribution:
    name = "distribution.h5"

    def write(path):
        cpfast.calibrate_distribution(PRED, TRUTH, limits=(-1, 1), strata=[0, 1] * 30).save(path)

    def read(path):
        distribution = cpfast.Distribution.load(path)
        return repr(distribution), distribution.quantile(PRED, [0.1, 0.5, 0.8], strata=1)


def test_version_1_of_a_distribution_opens(tmp_path):
    Distribution.write(new := tmp_path / Distribution.name)
    old = FIXTURES / "distribution-v1.h5"
    np.testing.assert_equal(Distribution.read(old), Distribution.read(new))


class Region:
    name = "region.h5"

    def write(path):
        cpfast.calibrate_region(PRED, TRUTH, 0.5, guarantee="average", side="below").save(path)

    def read(path):
        region = cpfast.Region.load(path)
        return repr(region), region.radius, region.mask(PRED)


STORED = [
    Band,
    Distribution,
    Region,
    Calibrator,
    Online,
    Monitor,
    Recalibrated,
    Epoch,
    Snapshot,
    Intervals,
    Trajectories,
    Forecast,
]


def damaged(whole):
    rng = random.Random(0)
    # The last bytes say where the digests are, so each of them takes a turn.
    last = [8 * place + place % 8 for place in range(len(whole) - 112, len(whole))]
    for bit in [*rng.choices(range(8 * len(whole)), k=FLIPS), *last]:
        changed = bytearray(whole)
        changed[bit // 8] ^= 1 << bit % 8
        yield changed
    for cut in [*rng.choices(range(len(whole)), k=FLIPS // 5), *range(-1, -160, -12)]:
        yield whole[:cut]
        yield whole[:cut].ljust(len(whole), b"\0")


def same_or_refused(stored, path, expected):
    for content in damaged(path.read_bytes()):
        path.write_bytes(content)
        try:
            found = stored.read(path)
        except ValueError as error:
            found = error
        if isinstance(found, ValueError):
            assert str(path.parent) in str(found)
        else:
            np.testing.assert_equal(found, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("stored", [*STORED, Settings])
def test_flipped_cut_and_zeroed_files_are_refused_or_load_the_same(tmp_path, stored):
    stored.write(path := tmp_path / stored.name)
    # In a child, so that a hang or a crash is a failure like any other.
    arguments = (stored, path, stored.read(path))
    assert in_fork(same_or_refused, *arguments, seconds=60 + FLIPS / 10) == 0


@pytest.mark.parametrize("stored", STORED)
def test_a_file_that_another_program_wrote_to_is_refused(tmp_path, stored):
    stored.write(path := tmp_path / stored.name)
    with h5py.File(path, "r+") as file:
        file.attrs["note"] = "mine"
    with pytest.raises(ValueError, match=r"damaged.*digest"):
        stored.read(path)


@pytest.mark.parametrize(
    "stored",
    [
        *(Recalibrated, Epoch, Snapshot, Intervals, Forecast, Settings, Anomalies),
        *(Strata, Meshes, band_of(Strata), band_of(Meshes)),
    ],
    ids=lambda stored: stored.name,
)
def test_version_2_opens(tmp_path, stored):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
    shutil.copy(FIXTURES / "v2" / stored.name, old := tmp_path / "old" / stored.name)
    stored.write(new := tmp_path / "new" / stored.name)
    np.testing.assert_equal(stored.read(old), stored.read(new))


class Stated:
    """Two fields that hold together, with strata and with units."""

    name = "calibrator-fields.h5"

    def arrays(units):
        xr = pytest.importorskip("xarray")
        dims, attrs = ("sample", "lead", "channel", "x"), {"units": units}
        return [
            xr.Dataset({"u": (dims, x, attrs), "v": (dims, x**2, attrs)}) for x in (PRED, TRUTH)
        ]

    def write(path):
        calibrator = cpfast.Calibrator(0.3, max_samples=99, guarantee="joint", together=True)
        calibrator.update(*Stated.arrays("m"), strata=[0, 1] * 30).save(path)

    def read(path):
        is_band = path.name.startswith("band")
        bands = cpfast.Band.load(path) if is_band else cpfast.Calibrator.load(path).band()
        with pytest.raises(ValueError, match="'mm'"):
            bands.interval(Stated.arrays("mm")[0], strata=0)
        return repr(bands), bands.interval(Stated.arrays("m")[0], strata=1)[1].v.values


class StatedBands(band_of(Stated)):
    read = Stated.read


class OnlineStrata:
    name, read = "online-strata.h5", lambda path: cpfast.OnlineBand.load(path).band.radius

    def write(path):
        band = cpfast.calibrate(PRED, TRUTH, 0.1, strata=[0, 1] * 30)
        online = cpfast.OnlineBand(band, step=band.radius[1].astype(float) / 10)
        online.issue(PRED[0], strata=1)
        online.observe(9 * TRUTH[0])
        online.save(path)


class StatedMonitor:
    name = "monitor-v2.h5"

    def write(path):
        cpfast.Monitor(Stated.arrays("m")[1].u).save(path)

    def read(path):
        monitor = cpfast.Monitor.load(path)
        with pytest.raises(ValueError, match="'mm'"):
            monitor.p_value(Stated.arrays("mm")[1].u)
        return monitor.p_value(Stated.arrays("m")[1].u).values


@pytest.mark.parametrize("stored", [Stated, StatedBands, OnlineStrata, StatedMonitor])
def test_the_versions_with_units_open(tmp_path, stored):
    stored.write(new := tmp_path / stored.name)
    np.testing.assert_equal(stored.read(FIXTURES / "v3" / stored.name), stored.read(new))


def dependent_rain():
    """Dated members that often coincide, with errors that last, and with gaps."""
    xarray = pytest.importorskip("xarray")
    days = np.datetime64("2020-01-01", "ns") + np.arange(60) * np.timedelta64(1, "D")
    wet = np.sin(np.arange(60.0)[:, None] / 4 + np.arange(3)).clip(0)
    truth = wet + np.arange(60.0)[:, None] / 20
    truth[50:, 2] = np.nan
    members = xarray.DataArray(wet[:, None] * [[1], [2]], {"init": days}, ("init", "member", "x"))
    return cpfast.Members(members), members[:, 0].drop_vars("member", errors="ignore").copy(
        data=truth
    )


class DependentBand:
    name = "band-dependent.h5"

    def write(path):
        cpfast.calibrate(*dependent_rain(), 0.3, guarantee="joint", limits=(0, None)).save(path)

    def read(path):
        band = cpfast.Band.load(path)
        return repr(band), band.interval(dependent_rain()[0])[1].values.round(9)


class ClusteredCalibrator:
    name = "calibrator-clusters.h5"

    def write(path):
        calibrator = cpfast.Calibrator(0.3, max_samples=99, guarantee="average")
        calibrator.update(*dependent_rain(), clusters=np.arange(60) // 7).save(path)

    def read(path):
        band = cpfast.Calibrator.load(path).band()
        return repr(band), band.radius.values.round(9)


class DatedOnline:
    name = "online-dated.h5"

    def write(path):
        members, truth = dependent_rain()
        leads = {"lead": np.array([1, 2], "m8[D]").astype("m8[ns]")}
        pred = members.array[:, 0].expand_dims(leads, 1)
        online = cpfast.OnlineBand(cpfast.calibrate(pred[:40], pred[:40] + truth[:40], 0.3))
        for day in range(40, 45):
            online.observe(truth.rename(init="time")[day])
            online.issue(pred[day])
        online.save(path)

    def read(path):
        online = cpfast.OnlineBand.load(path)
        online.observe(dependent_rain()[1].rename(init="time")[45:47])
        return repr(online), online.band.radius.values.round(9)


class DependentMonitor:
    name = "monitor-v3.h5"

    def write(path):
        inputs = dependent_rain()[1][:50]
        cpfast.Monitor(inputs).save(path)

    def read(path):
        monitor = cpfast.Monitor.load(path)
        return repr(monitor), np.round(monitor.p_value(dependent_rain()[1][:5]).values, 9)


OF_DEPENDENT_SAMPLES = [DependentBand, ClusteredCalibrator, DatedOnline, DependentMonitor]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stored", OF_DEPENDENT_SAMPLES)
def test_the_versions_for_dependent_samples_open(tmp_path, stored):
    stored.write(new := tmp_path / stored.name)
    np.testing.assert_equal(stored.read(FIXTURES / "v4" / stored.name), stored.read(new))


def test_a_stored_correction_still_gives_the_scores_that_set_its_radii():
    """It was fitted on the first half of these samples, and calibrated on the second."""
    band = cpfast.Band.load(FIXTURES / "v2" / "band-corrected.h5")
    fitted, truth = band.fitted_scale, TRUTH[30:]
    pred, history = 0.5 * PRED[30:], PRED[30:, :1]
    centre, scale = fitted.corrected(pred, history=history), fitted(pred, history=history)
    assert fitted.method == "corrected"
    scores = np.sort(np.abs(truth - centre) / scale, axis=0)
    np.testing.assert_allclose(band.radius, scores[cpfast.conformal_rank(30, 0.1) - 1], rtol=1e-3)


def test_a_new_format_needs_its_digests_from_version_1(tmp_path):
    with create_stored(path := tmp_path / "a.h5", "new", 1, overwrite=False) as file:
        file["values"] = [1, 2]
    with open_stored(path, "new", 1) as file:
        assert file["values"][()].tolist() == [1, 2]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="lacks the digests"), open_stored(path, "new", 1):
        pass


def as_version_1(stored, path):
    """Write a file as it would be with no digests."""
    stored.write(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 1
    return path


def odd_changes(file):
    """Each way to give an attribute or an array a wrong type, shape or size."""
    names = ["/"]
    file.visit(names.append)
    for name in names:
        for key in {*file[name].attrs} - {"format", "format_version"}:
            yield from ((name, key, odd) for odd in ("1/0", np.nan, [-1, 2**62], h5py.Empty("f")))
        if isinstance(file[name], h5py.Dataset):
            yield from ((name, None, odd) for odd in ("text", [[[-1]]], h5py.Empty("f"), None))


@pytest.mark.parametrize("stored", [Band, Calibrator, Online, Recalibrated, Epoch, Snapshot])
def test_version_1_with_an_entry_of_another_kind_is_refused(tmp_path, stored):
    path = as_version_1(stored, tmp_path / stored.name)
    whole = path.read_bytes()
    stored.read(path)
    with h5py.File(path) as file:
        changes = [*odd_changes(file)]
    accepted = []
    for name, key, odd in changes:
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            if key is not None:
                file[name].attrs[key] = odd
            else:
                del file[name]
                if odd is None:
                    file.create_dataset(name, (2**20, 2**20), "f4", chunks=True)
                else:
                    file[name] = odd
        try:
            with warnings.catch_warnings(action="ignore"):
                stored.read(path)
            accepted.append((name, key, odd))
        except ValueError:
            pass
    assert accepted == []


@pytest.mark.parametrize("alpha", ["1e-999999999", "1/0", "0", "3/2", "nan", "1e999999999"])
def test_an_impossible_alpha_is_refused(tmp_path, alpha):
    band, online, state = (
        Path(shutil.copy(FIXTURES / f"{name}-v1.h5", tmp_path))
        for name in ("band", "online", "calibrator")
    )
    with h5py.File(band, "r+") as first, h5py.File(online, "r+") as second:
        first.attrs["alpha"] = second["band"].attrs["alpha"] = alpha
    with h5py.File(state, "r+") as file:
        header = json.loads(file.pop("header")[()].tobytes())
        header["options"]["alpha"] = [alpha]
        file["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    for stored, path in ((Band, band), (Online, online), (Calibrator, state)):
        with pytest.raises(ValueError, match=r"damaged.*alpha"):
            stored.read(path)


def test_version_1_of_a_calibrator_with_an_odd_setting_is_refused_or_the_same(tmp_path):
    path = as_version_1(Calibrator, tmp_path / "state.h5")
    expected = Calibrator.read(path)
    with h5py.File(path) as file:
        text = file["header"][()].tobytes()
    parts = {"": json.loads(text)} | {k: json.loads(text)[k] for k in ("options", "settings")}
    for part, key in [(part, key) for part, keys in parts.items() for key in keys]:
        for odd in ("1e999999999", -1, 1.5, 2**62, [2**40, 2**40]):
            header = json.loads(text)
            header.get(part, header)[key] = odd
            with h5py.File(path, "r+") as file:
                del file["header"]
                file["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
            with suppress(ValueError):
                np.testing.assert_equal(Calibrator.read(path), expected, f"{key}: {odd}")


@pytest.mark.parametrize(
    ("stored", "name"), [(Band, "samples"), (Online, "counts"), (Recalibrated, "levels")]
)
def test_negative_counts_and_levels_are_refused(tmp_path, stored, name):
    stored.write(path := tmp_path / stored.name)
    with edited(path) as file:
        file[name][...] = -file[name][...]
    with pytest.raises(ValueError, match="damaged"):
        stored.read(path)


@pytest.mark.parametrize("name", ["Band", "Calibrator", "OnlineBand"])
@pytest.mark.parametrize("argument", [{"device": 1.5}, {"device": "gpu"}, {"score": 3}])
def test_a_bad_argument_is_not_called_damage(name, argument):
    path = FIXTURES / f"{name.lower().replace('eband', 'e')}-v1.h5"
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"^(?!.*damaged)"):
        getattr(cpfast, name).load(path, **argument)
