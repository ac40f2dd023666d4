import html
import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

AXES = "--axes sample,time,x"
EVALUATE = f"evaluate band.h5 pred.npy new.npy {AXES} --report page.html"


@pytest.fixture
def errors(run):
    truth = np.random.default_rng(0).normal(size=(2, 99, 3, 12))
    for name, values in {"pred": 0 * truth[0], "old": truth[0], "new": truth[1]}.items():
        np.save(f"{name}.npy", values)
    return truth


@pytest.fixture
def figures(monkeypatch):
    """The figures of the page, which are kept and not rendered."""
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    return drawn


def calibrate(run, options=""):
    run(f"calibrate pred.npy old.npy {AXES} --alpha 0.1 --out band.h5 {options}")


def words():
    page = Path("page.html").read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_the_page_leads_with_findings_and_needs_no_other_file(run, errors):
    calibrate(run)
    printed = run(EVALUATE)
    radius = np.sort(np.abs(errors[0]), axis=0)[89]
    covered = np.abs(errors[1]) <= radius
    assert printed["coverage"] == pytest.approx(covered.mean())
    assert f"Its coverage was {covered.mean():.1%}, on 99 samples." in words()
    assert f"lowest at lead {covered.mean((0, 2)).argmin() + 1}." in words()
    assert f"mean width is {2 * radius.mean():.3g}." in words()
    assert "fell short" not in words()
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.index("Its coverage was") < page.index("<img") < page.index("<table")
    assert page.count("data:image/png;base64,iVBOR") == 5
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_the_worst_sample_is_drawn_and_a_shortfall_is_stated(run, errors, figures):
    calibrate(run)
    new = 1.5 * errors[1]
    new[40], new[40, 0, :6], new[3] = 99, np.nan, np.nan
    np.save("new.npy", new)
    run(EVALUATE, "--min-coverage=0.9", "--memory=20kB", code=3)
    assert "The band fell short of its target of 90%." in words()
    assert "index 40 of sample" in words()
    assert figures[1].get_suptitle().endswith("it misses 30 of the 30 truths shown")


@pytest.mark.parametrize(
    ("calibration", "both", "sentence", "pictures"),
    [
        ("--guarantee l2", "", "mean diameter", 1),
        ("--guarantee joint", "", "share of single values", 5),
        ("--tails upper", "", "has an upper bound alone", 5),
        ("--samples :5", "", "infinitely wide", 4),
        ("", "--upper up.npy", "around quantiles", 5),
        ("", "--scale up.npy --mask mask.npy", "scaled", 5),
        ("", "--strata strata.npy", "None of the 2 strata fell short", 5),
    ],
)
def test_each_kind_of_band(run, errors, figures, calibration, both, sentence, pictures):
    np.save("up.npy", np.ones((99, 3, 12)))
    np.save("mask.npy", np.arange(12) > 2)
    np.save("strata.npy", np.arange(99) % 2)
    calibrate(run, f"{calibration} {both}")
    run(f"{EVALUATE} {both}")
    assert sentence in words()
    assert len(figures) == pictures


def test_an_ensemble(run, errors, figures):
    np.save("pred.npy", np.random.default_rng(1).normal(size=(99, 4, 3, 12)))
    files = "--axes sample,member,time,x --members member"
    run(f"calibrate pred.npy old.npy {files} --out band.h5")
    run(f"evaluate band.h5 pred.npy new.npy {files} --report page.html")
    assert "around the mean of 4 members" in words()
    assert "of the 36 truths shown" in figures[0].get_suptitle()


def test_a_users_names_stay_text(run, errors, figures):
    calibrate(run)
    name = "<i>{{7*7}}.npy"
    Path("new.npy").rename(name)
    run(EVALUATE.replace("new.npy", name))
    assert "<i>" not in Path("page.html").read_text(encoding="utf-8")
    assert name in words()


def test_no_file_is_replaced_unasked_and_no_input_at_all(run, errors, figures):
    calibrate(run)
    Path("page.html").write_text("mine")
    assert "already exists" in run(EVALUATE, code=1)
    assert Path("page.html").read_text() == "mine"
    for target in ("band.h5", "new.npy"):
        message = run(EVALUATE.replace("page.html", target), "--overwrite", code=1)
        assert "another place for --report" in message
    assert "needs --report" in run(EVALUATE.replace("--report page.html", "--overwrite"), code=2)
    run(EVALUATE, "--overwrite")
    assert "Findings" in words()


def test_one_sample_is_too_few_to_tell(run, errors, figures):
    calibrate(run)
    np.save("new.npy", 50 * errors[1])
    printed = run(f"{EVALUATE} --samples :1")
    assert printed["coverage"] < 0.1
    assert (printed["verdict"], printed["standard_error"]) == ("too few to tell", None)
    assert "too few samples to tell whether the band keeps its target of 90%" in words()


def test_the_calibrations_own_dates_are_no_test(run, errors, figures):
    days = np.datetime64("2020-01-01", "ns") + np.arange(99).astype("m8[D]")
    for name, values in {"pred": 0 * errors[0], "old": errors[0]}.items():
        xr.DataArray(values, {"init": days}, ("init", "lead", "x"), "u").to_netcdf(f"{name}.nc")
    run("calibrate pred.nc old.nc --alpha 0.1 --samples :60 --out band.h5")
    printed = run("evaluate band.h5 pred.nc old.nc --report page.html")
    assert (printed["verdict"], printed["reused_samples"]) == ("not held out", 60)
    assert "99 samples, 60 of them at the dates of calibration samples" in words()
    assert run("evaluate band.h5 pred.nc old.nc --samples 60:")["reused_samples"] == 0
