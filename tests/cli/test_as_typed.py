"""Options as people type them, and labels and masks as they save them."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import cpfast
from cpfast.cli import main
from cpfast.workflows.text_files import read_labels, read_numbers

xr, _ = pytest.importorskip("xarray"), pytest.importorskip("netCDF4")

ERRORS = np.random.default_rng(0).uniform(size=(40, 2, 3, 4))
LINE = "calibrate pred.nc truth.nc --out band.h5 --overwrite"
ESCAPE = "\x1b[2J"


def dated(values, freq="D", **calendar):
    starts = xr.date_range("2019-01-20", periods=len(values), freq=freq, **calendar)
    return xr.DataArray(values, {"init": starts}, ("init", "lead", "x", "y"), "u")


def save(truth):
    (0 * truth).to_netcdf("pred.nc")
    truth.to_netcdf("truth.nc")


@pytest.fixture
def radius(run):
    """Calibrates on `ERRORS` with some options."""
    save(dated(ERRORS))

    def calibrated(options, *more):
        run(f"{LINE} {options}", *more)
        found = cpfast.Band.load("band.h5").radius
        return found if isinstance(found, dict) else found.squeeze()

    return calibrated


@pytest.mark.parametrize("alpha", ["5%", "5 %", "5,0%", "0,05", ".05", "5e-2", "1/20", " 1 / 20"])
def test_a_share_in_any_spelling(radius, alpha):
    assert_array_equal(radius("--alpha", alpha), np.sort(ERRORS, 0)[38])


def test_a_ratio_is_exact(radius):
    assert_array_equal(radius("--samples :2 --alpha 1/3"), ERRORS[:2].max(0))


def test_every_share_and_choice_is_read_alike(run, radius):
    plain = radius(
        "--alpha 0.3 --guarantee fraction --fraction 0.75 --confidence 0.9 --tails upper"
    )
    assert plain == radius(
        "--alpha 30% --guarantee Fraction --fraction 3/4 --confidence 0,9 --tails UPPER"
    )
    run("evaluate band.h5 pred.nc truth.nc --min-coverage 50%")
    assert "below 0.99" in run("evaluate band.h5 pred.nc truth.nc --min-coverage 99%", code=3)
    run("monitor fit truth.nc --false-alarm 1% --out monitor.h5")
    assert "p ≤ 0.1." in run("monitor check monitor.h5 truth.nc --level 1/10", as_json=False)


@pytest.mark.parametrize("text", ["five", "nan", "1/0", "1/2/3", "%", "1,000", "1e999999999%"])
def test_what_is_no_number_is_refused(run, text):
    assert "not a number such as" in run(f"evaluate a b c --min-coverage {text}", code=2)


@pytest.mark.parametrize(
    ("line", "option"),
    [
        (f"{LINE} --alpha 0.1 --alpha=0.2", "--alpha"),
        (f"{LINE} --out other.h5", "--out"),
        (f"{LINE} --climatology 1 2 --climatology 3 4", "--climatology"),
        ("monitor check a b --samples :1 --samples 1:", "--samples"),
        ("inspect a --axes x --axes y", "--axes"),
    ],
)
def test_an_option_with_one_value_is_refused_twice(run, line, option):
    assert f"{option} is given 2 times" in run(line, code=2)


def test_a_list_may_be_given_in_parts(radius):
    expected = np.sort(ERRORS.max((2, 3)), 0)[38]
    assert_array_equal(radius("--guarantee joint --over x --over y --json"), expected)
    study = main.commands["study"]
    given = study.make_context("study", ["--operators", "FNO", "--operators", "uno,tfno"]).params
    assert (given["operators"], given["kinds"]) == (("fno", "uno", "tfno"), None)


def test_a_lone_number_is_a_frame_but_no_count_of_samples(run, radius):
    for frame in (0, 1, -1):
        assert_array_equal(radius(f"--frames {frame}"), np.sort(ERRORS, 0)[38, frame])
    assert ":30 for those before" in run(f"{LINE} --samples 30", code=2)


@pytest.mark.parametrize(
    ("dates", "rows", "options"),
    [
        ("2019-01-25:2019-02-10", slice(5, 22), {}),
        ("2019-02", slice(12, 40), {}),
        (":2019-01", slice(12), {"calendar": "noleap", "use_cftime": True}),
        ("2019-02-01:", slice(11, 40), {"calendar": "360_day", "use_cftime": True}),
        ("2019-01-21T06:00:2019-01-24", slice(5, 20), {"freq": "6h"}),
        ("2019-01-21:2019-01-24 06:00", slice(4, 18), {"freq": "6h"}),
    ],
)
def test_samples_by_their_dates(radius, dates, rows, options):
    truth, chosen = dated(ERRORS, **options), np.sort(ERRORS[rows], 0)
    save(truth)
    truth[::-1].to_netcdf("truth.nc")
    assert_array_equal(radius("--alpha 0.5 --samples", dates), chosen[len(chosen) // 2])


def test_dates_choose_in_each_file_and_among_the_strata(radius):
    dated(ERRORS)[7:].to_netcdf("truth.nc")
    by_month = radius("--alpha 0.5 --strata month --samples 2019-02")
    assert [*by_month] == [2]
    assert_array_equal(by_month[2].squeeze(), np.sort(ERRORS[12:], 0)[14])


def test_a_position_that_looks_like_one_of_the_years_is_explained(run):
    save(dated(np.ones((2100, 1, 1, 1))))
    assert run(f"{LINE} --samples :2019")["samples"] == 2019
    assert "2019 stands for 2024-07-31" in run.stderr
    run(f"{LINE} --samples :2000")
    assert "stands for" not in run.stderr


def test_dates_that_choose_nothing_clear_are_refused(run, radius):
    assert "year first" in run(f"{LINE} --samples 01.02.2019:10.02.2019", code=2)
    assert "runs from 2019-01-20" in run(f"{LINE} --samples 2020-01:", code=1)
    assert "2019-01:2019-12" in run(f"{LINE} --samples :2019", code=1)
    assert "'lead' has none" in run(f"{LINE} --frames 2019-02", code=1)
    save(dated(ERRORS)[np.r_[0:40:2, 1:40:2]])
    assert "not in order" in run(f"{LINE} --samples 2019-02", code=1)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1.1\n1.10\n01492\n1492", [1.1, "1.10", "01492", 1492]),
        ("1.000000000000000000e+00\n1e-5\n-3\nTrue\n", [1.0, 1e-5, -3, True]),
        ("\ufeffa \r\n b\r\nb\r\na\r\n\r\n,,\r\n", [*"abba"]),
        ('season\na\n"b"\nb\n"a"\n', [*"abba"]),
        ("a;;\nb;;\nb;;\na;;\n", [*"abba"]),
        (",0\n0,0\n1,1\n2,1\n3,0\n", [0, 1, 1, 0]),
        ('"","x"\n"1","EU"\n"2","NA"\n"3","NA"\n"4","EU"\n', ["EU", "NA", "NA", "EU"]),
        ('Paris, TX\n"Paris, TX"\nRome\nNone\n', ["Paris, TX", "Paris, TX", "Rome", "None"]),
    ],
)
def test_labels_as_they_are_saved(tmp_path, text, labels):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert repr(read_labels(tmp_path / "labels.csv", 4)) == repr(labels)


@pytest.mark.parametrize(
    ("content", "count", "message"),
    [
        (b"a\nNA\nb\n", 3, "line 2 .* missing label 'NA'"),
        (b",x\n0,a\n1,\n2,b\n", 3, "line 3 .* missing label ''"),
        (b"a\nb\nb\na\n", 3, "4 labels, and there are 3 samples"),
        (b"kind\n" + b"1\n2\n" * 5, 11, "10 labels, and there are 11 samples"),
        (b"x,a\ny,b\nz,a\n", 3, "several columns"),
        (b"kind,note\na,ok\nb,ok\na,ok\n", 3, "several columns"),
        (b"1\n#DIV/0!\n", 2, "line 2 .* missing label"),
        ("a\nb\n".encode("utf-16"), 2, "not UTF-8"),
        (b"", 3, "0 labels"),
    ],
)
def test_labels_that_are_unclear_are_refused(tmp_path, content, count, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_labels(tmp_path / "labels.csv", count)


def test_labels_that_only_look_alike_are_two_strata(radius):
    Path("versions.csv").write_text("version\n" + "1.1\n1.10\n" * 20)
    found = radius("--strata versions.csv")
    assert_array_equal(found[1.1].squeeze(), ERRORS[::2].max(0))
    assert_array_equal(found["1.10"].squeeze(), ERRORS[1::2].max(0))


def test_a_mask_as_text_or_as_an_image_holds_it(run, radius):
    sea = ERRORS[0, 0] > 0.3
    np.savetxt("spaces.txt", sea)
    np.savetxt("commas.csv", 255 * sea, "%d", ",")
    np.savetxt("words.CSV", np.where(sea, "TRUE", "FALSE"), "%s", ";", "\r\n")
    np.save("image.npy", np.uint8(255 * sea))
    xr.DataArray(np.uint8(255 * sea.T), dims=("y", "x"), name="sea").to_netcdf("image.nc")
    expected = np.where(sea, np.sort(ERRORS, 0)[38], np.nan)
    for name in ("spaces.txt", "commas.csv", "words.CSV", "image.npy", "image.nc"):
        assert_array_equal(radius("--mask", name), expected)
    np.save("codes.npy", np.uint8([0, 1, 255, 1]))
    assert "other than 0 and 1" in run(f"{LINE} --mask codes.npy", code=1)


def test_tables_of_numbers(tmp_path):
    path = tmp_path / "weights.csv"
    for text, values in {"0,5;1\n2;3,25": [[0.5, 1], [2, 3.25]], "area\n1\n2": [1, 2]}.items():
        path.write_text(text)
        assert read_numbers(path).tolist() == values
    refusals = {"a,b\n1,0": "line 1 .* 'a'", ",0\n0,1": "no names of rows", "1,1\n1,": "line 2"}
    for text, message in (refusals | {"": "no numbers"}).items():
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_numbers(path)


def test_escape_codes_never_reach_the_terminal(run, monkeypatch):
    def printed(*arguments):
        result = CliRunner().invoke(main, arguments, color=True, catch_exceptions=False)
        assert "\x1b" not in result.output
        assert "\\x1b[2J" in result.output

    np.save("runs.npy", ERRORS)
    line = ("calibrate", "runs.npy", "runs.npy", "--axes", f"sample,time,x,y{ESCAPE}", "--out")
    printed(*line, "band.h5", "--guarantee", "joint", "--over", "z")
    printed(*line, f"band{ESCAPE}.h5")
    printed(*line, "band.h5", f"extra{ESCAPE}")
    monkeypatch.setattr(cpfast.Band, "save", lambda *_, **__: warnings.warn(ESCAPE, stacklevel=1))
    printed(*line, "band.h5")


def test_names_are_drawn_as_text():
    from cpfast import plots

    name = r"$\frac$"
    coords = {name: [name, "b"], f"x{name}": ("x", range(3), {"units": name})}
    truth = xr.DataArray(ERRORS, coords, ("sample", name, "x", "y"), name, {"units": name})
    figure = plots.plot_band(cpfast.calibrate(0 * truth, truth), 0 * truth, truth)
    figure.draw_without_rendering()
    assert f"{name} {name}" in figure.get_suptitle()


@pytest.mark.parametrize("command", ["calibrate a b --out c", "evaluate a b c", "predict a b"])
@pytest.mark.parametrize("option", ["--fit-scale", "--fit-scale profile", "--history past.nc"])
def test_what_only_python_offers_is_refused_with_its_reason(run, command, option):
    flag = option.split()[0]
    assert f"{flag} is only available in Python, because" in run(f"{command} {option}", code=2)
    for_meshes = (command.split()[0], flag) == ("calibrate", "--fit-scale")
    assert (flag in run(f"{command} --help", as_json=False)) == for_meshes


class Doubled(cpfast.Score):
    def __call__(self, pred, truth):
        return 2 * (pred - truth).abs()

    def bounds(self, pred, radius):
        return pred - radius / 2, pred + radius / 2


def test_a_band_that_needs_python_says_so(run):
    assert "pass it to cpfast.calibrate in Python" in run(f"{LINE} --score Doubled", code=2)
    pred, past, others = np.random.default_rng(1).uniform(1, 2, (3, 40, 2, 2, 4, 3))
    fit = cpfast.fit_scale(
        others, 1.5 * others + pred / 100, "corrected", history=past, iterations=8
    )
    cpfast.calibrate(pred, 1.5 * pred, fit_scale=fit, history=past).save("history.h5")
    cpfast.calibrate(pred, past, score=Doubled()).save("score.h5")
    np.save("runs.npy", pred)
    for band, reason in {"history.h5": "forecast's history", "score.h5": "own score"}.items():
        for line in (f"evaluate {band} runs.npy", f"predict {band} --out new.h5"):
            message = run(f"{line} runs.npy --axes sample,time,channel,x,y", code=1)
            assert reason in message
            assert "Use the band in Python" in message
