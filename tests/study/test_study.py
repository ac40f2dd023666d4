import csv
import html
import json
import re
import shutil
import signal
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import h5py
import numpy as np
import pytest
import uncertainty_toolbox as uct
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy.stats import norm

import cpfast
from cpfast import forecast
from cpfast.cli import main
from cpfast.conformal.bands.band import Band
from cpfast.study import report
from processes import run_python

TINY = [
    *("--train=8", "--validation=2", "--calibration=9", "--test=4", "--history=2", "--steps=2"),
    *("--modes=4", "--width=4", "--cycles=2", "--epochs-per-cycle=2", "--dropout-samples=3"),
    "--device=cpu",
]
GENERATED = [*TINY, "--alpha=0.2", "--resolution=8"]

# The study, killed without warning once its third epoch is saved.
KILLED = """
import functools, os, signal
from cpfast import forecast
from cpfast.cli import main

def kill(epoch):
    if epoch.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)

forecast.train_snapshots = functools.partial(forecast.train_snapshots, callback=kill)
main()
"""


def study(out, *arguments, code=0):
    result = CliRunner().invoke(main, ["study", f"--out={out}", *map(str, arguments)])
    assert result.exit_code == code, (result.output, result.exception)
    return result


def tiny_but(flags):
    return {flag.partition("=")[0]: flag for flag in (*TINY, *flags)}.values()


def results(out):
    return json.loads((out / "results.json").read_text())


def stored(out, name, array="mean"):
    with h5py.File(out / name) as file:
        return file[array][...]


@pytest.fixture(scope="module", autouse=True)
def _short_loops():
    """The fits have their own tests, and later splits repeat the first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cpfast.fits.network._STEPS", 20)
        patch.setattr("cpfast.study.scoring.WIDTH_SPLITS", 3)
        yield


@contextmanager
def without_figures():
    """Drawing is most of a tiny study's time, so only two tests draw."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        patch.setattr(report, "draw_band", lambda *_: [])
        patch.setattr(report, "draw_trials", lambda *_: [])
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    with without_figures():
        return out, study(out, *GENERATED)


@pytest.fixture
def no_figures():
    with without_figures():
        yield


def truths(out, split):
    frames = stored(out, "navier_stokes.h5", "vorticity")
    return frames[results(out)["data"]["splits"][split], :, None]


@pytest.mark.parametrize(
    ("protocol", "calibration", "test"),
    [("neither", 0, 0), ("both", 1, 1), ("calibration", 1, 0), ("test", 0, 1)],
)
def test_table_2_follows_from_the_stored_rollouts(finished, protocol, calibration, test):
    out, _ = finished

    def errors(split, turns):
        pred = stored(out, f"fno/rollout-{'rotated' if turns else 'plain'}-{split}.h5")
        return np.abs(pred - np.rot90(truths(out, split)[:, 2:], turns, (3, 4)))

    radius = np.sort(errors("calibration", calibration), axis=0)[7]  # ⌈10 · 0.8⌉ = 8
    covered = (errors("test", test) <= radius).mean((1, 2, 3, 4))
    past, new = errors("calibration", calibration), errors("test", test)
    error = cpfast.calibrate(0 * past, past, 0.2).evaluate(0 * new, new).standard_error
    assert error > covered.std(ddof=1) / 2  # It also counts the luck of the calibration split.
    expected = {
        "mae": errors("test", test).mean(),
        "sharpness": np.sqrt(np.mean(radius**2)) / norm.ppf(0.9),
        "coverage": covered.mean(),
        "coverage_error": error,
        "mean_width": 2 * radius.mean(),
    }
    figures = results(out)["operators"]["fno"]["rotation"][protocol]
    assert {name: figures[name] for name in expected} == pytest.approx(expected, 1e-4)
    if protocol == "neither":
        np.testing.assert_array_equal(Band.load(out / "fno/band.h5").radius, radius)


@pytest.mark.parametrize("method", ["dropout", "ensemble"])
def test_table_1_follows_from_the_stored_forecasts(finished, method):
    out, _ = finished

    def flat(split):
        arrays = [stored(out, f"fno/{method}-{split}.h5", name) for name in ("mean", "std")]
        return [x.astype(float).ravel() for x in (*arrays, truths(out, split)[:, 2:])]

    mean, std, truth = flat("test")
    held_out = uct.iso_recal(*uct.get_proportion_lists_vectorized(*flat("calibration")))
    expected = {
        "miscalibration_area": uct.miscalibration_area(mean, std, truth),
        "held_out_area": uct.miscalibration_area(mean, std, truth, recal_model=held_out),
        "coverage": np.mean(np.abs(mean - truth) <= norm.ppf(0.9) * std),
    }
    with (out / "table1.csv").open(newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if method in row["method"].lower())
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-3)


def test_the_distribution_of_table_1_follows_from_the_stored_rollouts(finished):
    out, _ = finished
    known, new = (
        truths(out, split)[:, 2:] - stored(out, f"fno/rollout-plain-{split}.h5")
        for split in ("calibration", "test")
    )
    # Among 9 errors, a new one takes one of 10 equal spans of levels.
    starts, levels = (known < new[:, None]).sum(1).reshape(-1, 1) / 10, np.linspace(0, 1, 100)
    within = np.minimum(starts + 0.1, 0.5 + levels / 2) - np.maximum(starts, 0.5 - levels / 2)
    expected = {
        "mae": np.abs(new - np.median(known, 0)).mean(),
        "sharpness": np.sqrt(known.var(0).mean()),
        "miscalibration_area": np.abs(10 * within.clip(0).mean(0) - levels).sum() / 99,
        "coverage": np.mean((known.min(0) <= new) & (new <= known.max(0))),
    }
    with (out / "table1.csv").open(newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if row["method"] == "Distribution")
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_monitor_flags_a_turn_of_one_split_alone(finished, tmp_path, no_figures):
    assert results(finished[0])["operators"]["fno"]["rotation"]["test"]["flagged"] is None
    stripes = walks(6, 6, samples=64) + 9 * (np.arange(6) % 2)
    np.save(tmp_path / "u.npy", stripes)
    flags = ("--calibration=24", "--test=16", "--epochs-per-cycle=1", "--axes=sample,time,x,y")
    run = study(tmp_path / "run", tmp_path / "u.npy", *tiny_but(flags))
    with (tmp_path / "run/table2.csv").open(newline="") as file:
        shares = {row["rotated"]: float(row["flagged"]) for row in csv.DictReader(file)}
    assert shares["test only"] == shares["calibration only"] == 1
    assert max(shares["nothing"], shares["both splits"]) <= 0.25
    assert re.search(r"test only.* 100%", run.stdout)


def test_the_output_has_the_baseline_the_tables_and_a_report(finished):
    out, run = finished
    test = truths(out, "test")
    assert results(out)["persistence"]["mae"] == pytest.approx(
        np.abs(test[:, 2:] - test[:, 1:2]).mean(), 1e-5
    )
    assert "control" in results(out)["operators"]["fno"]["rotation"]
    page = (out / "report.html").read_text(encoding="utf-8")
    for text in ("Table I.", "Table II.", "by lead", "persistence"):
        assert text in run.stdout
        assert text in page
    covered = results(out)["operators"]["fno"]["methods"]["conformal"]["coverage"]
    finding = f"The band held {covered:.1%} of the test values"
    assert finding in page
    assert finding in run.stdout
    assert "Warning: generate_navier_stokes: a grid of 16 × 16 does not resolve" in run.stderr


@pytest.mark.slow
def test_the_report_holds_its_figures_between_its_findings_and_its_tables(finished, tmp_path):
    study(out := shutil.copytree(finished[0], tmp_path / "copy"), *GENERATED)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.count("data:image/png;base64,iVBOR") == 15
    assert page.index("The band held") < page.index("<img") < page.index("<table")
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_the_sampling_error_is_that_of_every_division(finished):
    out, held_out = finished[0], ("calibration", "test")
    errors = np.concatenate(
        [np.abs(stored(out, f"fno/rollout-plain-{s}.h5") - truths(out, s)[:, 2:]) for s in held_out]
    )
    coverages = [
        np.mean(errors[list(test)] <= np.sort(np.delete(errors, test, 0), 0)[7])
        for test in combinations(range(13), 4)
    ]
    found = results(out)["operators"]["fno"]["resplit_coverage"]
    assert found["count"] == 200
    assert found["mean"] == pytest.approx(0.8, abs=4 * np.std(coverages) / 200**0.5)
    assert found["std"] == pytest.approx(np.std(coverages), rel=0.2)


def test_the_table_of_widths_follows_from_the_stored_rollouts(finished):
    (out, run), held_out = finished, ("calibration", "test")
    errors = np.concatenate(
        [np.abs(stored(out, f"fno/rollout-plain-{s}.h5") - truths(out, s)[:, 2:]) for s in held_out]
    )
    with (out / "widths.csv").open(newline="") as file:
        rows = {(r["guarantee"], r["predictor"], r["scale"]): r for r in csv.DictReader(file)}
    assert len(rows) == 24
    assert rows["cell", "rollout", "corrected"]["rollouts"] == "1"
    assert rows["joint", "symmetries", "learned"]["rollouts"] == "4"
    for guarantee, scores in (("cell", errors), ("joint", errors.max((1, 2, 3, 4)))):
        # Rank 8 of any 9 among the 13 lies between their ranks 8 and 12.
        least, most = (2 * np.sort(scores, 0)[rank].mean() for rank in (7, 11))
        assert least < float(rows[guarantee, "rollout", "none"]["width"]) < most
    for row in rows.values():
        baseline = float(rows[row["guarantee"], "rollout", "none"]["width"])
        assert float(row["ratio"]) == pytest.approx(float(row["width"]) / baseline, rel=0.1)
    assert "Guarantee against width" in run.stdout
    assert "Guarantee against width" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_results(finished, tmp_path, no_figures):
    run_python(KILLED, "study", f"--out={tmp_path}", *GENERATED, exit_code=-signal.SIGKILL)
    assert len(stored(tmp_path, "fno/training.h5", "log")) == 3
    assert "resuming" in study(tmp_path, *GENERATED).stderr
    assert results(tmp_path) == results(finished[0])


def test_a_finished_study_is_rebuilt_without_running_a_model(
    finished, tmp_path, no_figures, monkeypatch
):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    (out / "results.json").unlink()
    monkeypatch.setattr(forecast.stepping.Stepper, "unroll", lambda *_: pytest.fail("ran a model"))
    study(out, *GENERATED)
    assert results(out) == results(finished[0])


def test_other_settings_are_refused_in_one_line(finished):
    message = study(finished[0], *GENERATED, "--seed=1", code=1).stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    assert "seed is 0 there and 1 here" in message


@pytest.mark.slow
def test_a_folder_from_before_the_viscosity_setting_keeps_its_presets(tmp_path, no_figures):
    out = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/study_first_presets", tmp_path / "a"
    )
    data = (out / "navier_stokes.h5").read_bytes()
    study(out, *GENERATED)
    expected = {"viscosity": 1e-5, "solve_factor": 1, "unroll": 3, "windows": 1}
    assert results(out)["settings"].items() >= expected.items()
    assert (out / "navier_stokes.h5").read_bytes() == data
    refusal = study(out, *GENERATED, "--viscosity=1e-4", code=1).stderr
    assert "viscosity is 1e-05 there and 0.0001 here" in refusal


def walks(*frame, samples=23):
    return np.random.default_rng(0).normal(size=(samples, 4, *frame)).cumsum(1)


@pytest.mark.slow
def test_channels_missing_cells_and_an_oblong_grid(tmp_path):
    values = walks(2, 6, 5)
    values[..., 0, :2] = np.nan
    values[3:, 3, 0, 4, 4] = np.nan
    path = tmp_path / "<b>[red]sea.npy"
    np.save(path, values)
    arguments = (path, *TINY, "--alpha=0.2", "--axes=sample,time,channel,x,y")
    run = study(tmp_path / "run", *arguments)
    assert "<b>[red]sea.npy" in run.stdout
    assert "rotation test is skipped" in run.stdout
    assert "<b>" not in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert not (tmp_path / "run/table2.csv").exists()
    radius = np.asarray(Band.load(tmp_path / "run/fno/band.h5").radius).reshape(2, 2, 6, 5)
    assert np.isnan(radius[..., 0, :2]).all()
    assert np.isfinite(radius[0, :, 1:]).all()
    np.save(path, values + 1)
    assert "data is sha256" in study(tmp_path / "run", *arguments, code=1).stderr


def test_a_users_names_stay_text(tmp_path, no_figures):
    names = ["=1+1", "<i>u[bold]"]
    with h5py.File(path := tmp_path / "=@{{ 7 * 7 }}<i>.h5", "w") as file:
        for shift, name in enumerate(names):
            file[name] = walks(8) + shift
    variables = [f"--variable={name}" for name in names]
    out = tmp_path / "run"
    run = study(out, path, *TINY, "--alpha=0.2", "--axes=sample,time,x", *variables)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<i>" not in page
    for name in (*names, path.name):
        assert name in html.unescape(page)
        assert name in run.stdout
    assert not any("=" in table.read_text(encoding="utf-8") for table in out.glob("*.csv"))


def test_each_split_has_its_own_dropout_masks(tmp_path, no_figures):
    # Equal trajectories leave only the masks to tell the forecasts apart.
    values = walks(8)
    np.save(tmp_path / "u.npy", np.broadcast_to(values[:1], values.shape))
    study(tmp_path / "run", tmp_path / "u.npy", *TINY, "--alpha=0.2", "--axes=sample,time,x")
    stds = np.concatenate(
        [stored(tmp_path / "run", f"fno/dropout-{s}.h5", "std") for s in ("calibration", "test")]
    )
    assert len(np.unique(stds, axis=0)) == len(stds)


def test_a_static_channel_and_a_field_near_the_limit_of_float32(tmp_path, no_figures):
    values = (1e5 + walks(2, 8) / 10).astype(np.float32)
    values[:, :, 1] = values[:, :1, 1]
    np.save(tmp_path / "u.npy", values)
    out = tmp_path / "run"
    run = study(out, tmp_path / "u.npy", *TINY, "--alpha=0.2", "--axes=sample,time,channel,x")
    assert "Channel 1 never changes" in run.stdout
    assert (stored(out, "fno/dropout-test.h5", "std")[:, :, 0] == 0).any()
    found = results(out)
    errors = stored(out, "fno/dropout-test.h5") - values[found["data"]["splits"]["test"], 2:]
    mae = found["operators"]["fno"]["methods"]["dropout"]["mae"]
    assert mae == pytest.approx(np.abs(errors[:, :, 0]).mean(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("space", "protocols"), [((9,), 0), ((5, 5, 4), 4)])
def test_every_operator_in_one_and_three_dimensions(tmp_path, no_figures, space, protocols):
    np.save(tmp_path / "u.npy", walks(*space))
    axes = ",".join(["sample", "time", *"xyz"[: len(space)]])
    flags = ("--operators=tfno,fno,uno", "--max-score", "--epochs-per-cycle=1", f"--axes={axes}")
    study(tmp_path / "run", tmp_path / "u.npy", *tiny_but(flags))
    found = results(tmp_path / "run")
    assert {name: len(operator["rotation"]) for name, operator in found["operators"].items()} == (
        dict.fromkeys(("fno", "uno", "tfno"), protocols)
    )
    truth = walks(*space)[found["data"]["splits"]["calibration"], 2:, None]
    largest = np.abs(stored(tmp_path / "run", "uno/rollout-plain-calibration.h5") - truth).max(0)
    np.testing.assert_array_equal(Band.load(tmp_path / "run/uno/band.h5").radius, largest)


@pytest.mark.parametrize(
    ("flag", "code", "message"),
    [
        ("--alpha=95", 1, "--alpha is 95"),
        ("--alpha=nan", 1, "--alpha is nan"),
        ("--calibration=5", 1, "at least 19"),
        ("--viscosity=-1", 1, "--viscosity is -1"),
        ("--device=abacus", 1, "abacus"),
        ("--operators=fno,mlp", 2, "'mlp' is not one of"),
        ("--cycles=1", 2, "--cycles"),
        ("--axes=sample,x", 2, "none was given"),
        ("absent.h5", 2, "does not exist"),
    ],
)
def test_bad_flags_write_nothing(tmp_path, flag, code, message):
    assert message in study(tmp_path / "run", flag, code=code).stderr
    assert not (tmp_path / "run").exists()


def test_ctrl_c_gives_one_line(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(forecast, "train_snapshots", interrupt)
    run = study(tmp_path, *GENERATED, "--viscosity=0.1", "--quiet", code=130)
    assert run.stderr.strip().startswith("Interrupted")
