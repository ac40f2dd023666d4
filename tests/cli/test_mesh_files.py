"""From a folder of VTK files to a band, and to files that PyVista reads back."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import cpfast
from shapes import draw_shapes

pv = pytest.importorskip("pyvista")
SHAPES = draw_shapes(15, rings=(3, 5))
SUFFIXES = [".vtp", ".vtk", ".vtu"]
PAIR = "runs:guess runs:p"
ERRORS = [abs(a - b) for a, b in zip(SHAPES.pred, SHAPES.truth, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    for i in range(len(SHAPES)):
        mesh = pv.PolyData.from_regular_faces(SHAPES.points[i], SHAPES.triangles[i])
        for name, values in {"p": SHAPES.truth, "guess": SHAPES.pred, "std": SHAPES.std}.items():
            mesh.point_data[name] = values[i]
            mesh.cell_data[f"{name} shear"] = values[i][SHAPES.triangles[i]] * [1, 2, 3]
        mesh.field_data["speed"] = [float(i % 4)]
        mesh = mesh.cast_to_unstructured_grid() if i % 3 == 2 else mesh
        mesh.save(folder / f"run{i}{SUFFIXES[i % 3]}")
    return folder


@pytest.fixture
def run(run, folder):
    shutil.copytree(folder, "runs")
    return run


def result(i, folder="out"):
    return pv.read(f"{folder}/run{i}{SUFFIXES[i % 3]}")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def covering(errors, areas, share):
    order = errors.argsort()
    return errors[order][np.searchsorted(areas[order].cumsum(), share * areas.sum())]


def test_a_folder_becomes_a_band_and_results(run):
    run(f"calibrate {PAIR} --samples :9 --alpha 0.2 --guarantee fraction --fraction 0.9 --out b.h5")
    radius = sorted(covering(*pair, 0.9) for pair in zip(ERRORS[:9], SHAPES.areas, strict=False))[7]
    before = contents("runs")
    assert len(run("predict b.h5 runs --samples 9: --out out")["files"]) == 6
    assert contents("runs") == before
    for i in range(9, 15):
        found, given = result(i), result(i, "runs")
        np.testing.assert_allclose(found["guess_lower"], SHAPES.pred[i] - radius, atol=1e-12)
        np.testing.assert_allclose(found["guess_upper"], SHAPES.pred[i] + radius, atol=1e-12)
        np.testing.assert_allclose(found["guess_width"], 2 * radius)
        assert type(found) is type(given)
        np.testing.assert_array_equal(found.points, given.points)
        for name in given.array_names:
            np.testing.assert_array_equal(found[name], given[name])
    held = [covering(ERRORS[i], SHAPES.areas[i], 0.9) <= radius for i in range(9, 15)]
    figures = run("evaluate b.h5 runs runs --samples 9: --memory 20kB")
    assert figures["coverage"] == pytest.approx(np.mean(held))
    assert figures["mean_width"] == pytest.approx(2 * radius)


@pytest.mark.parametrize("weights", ["", "--weights equal", "--weights runs:std"])
def test_the_default_is_the_average_over_the_area(run, weights):
    assert run(f"calibrate {PAIR} --alpha 0.2 --out b.h5 {weights}")["guarantee"] == "average"
    own = {"": SHAPES.areas, "equal": [*map(np.ones_like, ERRORS)], "runs:std": SHAPES.std}
    shares = [x / x.sum() for x in own[weights.partition(" ")[2]]]
    radius = covering(np.hstack(ERRORS), np.hstack(shares), 0.8 * 16 / 15)
    assert cpfast.Band.load("b.h5").radius.item() == radius
    coverage = np.hstack(shares)[np.hstack(ERRORS) <= radius].sum() / 15
    assert run(f"evaluate b.h5 {PAIR} {weights}")["coverage"] == pytest.approx(coverage)
    if "std" in weights:
        assert "give --weights" in run(f"evaluate b.h5 {PAIR}", code=1)


def test_vectors_on_cells_with_a_scale(run):
    scale = "--scale", "runs:std shear"
    line = "calibrate --guarantee joint --over cells --alpha 0.2 --out b.h5"
    said = run(line, "runs:guess shear", "runs:p shear", *scale, as_json=False)
    assert "all of each channel of a mesh" in said
    run("predict b.h5 runs --samples :3 --out out", *scale)
    ratios = zip(ERRORS, SHAPES.std, SHAPES.triangles, strict=True)
    radii = np.sort([(error / std)[corners].max(0) for error, std, corners in ratios], 0)[12]
    for found in map(result, range(3)):
        upper = found["guess shear"] + radii * found["std shear"]
        np.testing.assert_allclose(found.cell_data["guess shear_upper"], upper, atol=1e-12)
    rows = run("evaluate b.h5 runs runs", *scale)["scorecard"]
    assert [row["channel"] for row in rows] == [f"guess shear[{i}]" for i in range(3)]
    assert [row["coverage"] for row in rows] == pytest.approx([13 / 15] * 3)
    assert "with --scale" in run("predict b.h5 runs --out other", code=1)


def test_points_that_no_cell_has_and_missing_truths_do_not_count(run):
    Path("own").mkdir()
    for i in range(9):
        points = np.vstack([SHAPES.points[i], [0, 0, 0]])
        mesh = pv.PolyData.from_regular_faces(points, SHAPES.triangles[i])
        mesh["guess"], mesh["p"] = np.r_[SHAPES.pred[i], 1e9], np.r_[np.nan, SHAPES.truth[i][1:], 0]
        mesh.save(f"own/{i}.vtp")
    run("calibrate own:guess own:p --guarantee joint --gaps observed --alpha 0.1 --out b.h5")
    assert cpfast.Band.load("b.h5").radius.item() == max(own[1:].max() for own in ERRORS[:9])
    run("predict b.h5 own/0.vtp --out out.vtp")
    assert np.isnan(pv.read("out.vtp")["guess_upper"]).nonzero()[0] == [len(SHAPES.pred[0])]


def test_a_band_holds_only_within_its_mask(run):
    Path("own").mkdir()
    for i in range(4):
        mesh = result(i, "runs")
        mesh["calm"] = (ERRORS[i] < np.median(ERRORS[i])).astype("u1")
        mesh.save(f"own/{i}.vtk")
    run("calibrate own:guess own:p --mask own:calm --guarantee joint --alpha 0.2 --out b.h5")
    radius = max(own[own < np.median(own)].max() for own in ERRORS[:4])
    run("predict b.h5 own --samples 3: --out out")
    upper = np.where(mesh["calm"], SHAPES.pred[3] + radius, np.nan)
    np.testing.assert_allclose(pv.read("out/3.vtk")["guess_upper"], upper)
    assert run("evaluate b.h5 own own")["coverage"] == 1
    assert "['point/calm'] as mask" in run("evaluate b.h5 own own --mask own:std", code=1)
    assert "only within its --mask" in run("predict b.h5 runs --out other", code=1)


def test_calibration_files_are_not_held_out(run):
    Path("kinds.txt").write_text("a\n" * 6 + "b\n" * 9)
    run(f"calibrate {PAIR} --samples :9 --alpha 0.4 --strata kinds.txt --out b.h5")
    found = run("evaluate b.h5 runs runs --samples 2: --strata kinds.txt")
    assert (found["verdict"], found["reused_samples"]) == ("not held out", 7)
    assert [own["reused_samples"] for own in found["by_stratum"]] == [4, 3]
    assert run("evaluate b.h5 runs runs --samples 9: --strata kinds.txt")["reused_samples"] == 0


def test_each_array_keeps_its_role(run):
    run(f"calibrate {PAIR} --scale runs:std --alpha 0.2 --out b.h5")
    line = "evaluate b.h5 runs:p runs:guess --scale runs:std"
    assert "['point/guess'] as pred" in run(line, code=1)
    mesh = result(0, "runs")
    mesh["variance"] = mesh["std"] ** 2
    mesh.save("a.vtp")
    assert "['point/std'] as scale" in run(
        "predict b.h5 a.vtp --scale a.vtp:variance --out o", code=1
    )


@pytest.mark.filterwarnings("ignore:.*found nothing")
@pytest.mark.parametrize("options", ["--fit-scale linear", "--guarantee l2", ""])
def test_another_unit_of_length_is_refused_where_it_matters(run, options):
    run(f"calibrate {PAIR} --alpha 0.2 --out b.h5 {options}")
    for factor in (1000, 0.01):
        result(0, "runs").scale(factor).save("mm.vtp")
        found = run("evaluate b.h5 mm.vtp mm.vtp", code=bool(options))
        assert "in the same unit" in found if options else found["samples"] == 1


def test_an_empty_interval_has_no_width(run):
    Path("own").mkdir()
    for i in range(5):
        mesh = result(i, "runs")
        mesh["low"], mesh["high"] = (mesh["p"] + side * (1 if i else 0.25) for side in (-1, 1))
        mesh.save(f"own/{i}.vtk")
    run("calibrate own:low own:p --upper own:high --samples 1: --alpha 0.2 --out b.h5")
    run("predict b.h5 own --upper own:high --samples :1 --out out")
    assert not pv.read("out/0.vtk")["low_width"].any()


@pytest.mark.filterwarnings("ignore:.*found nothing")
def test_a_fit_is_that_of_python_and_remembers_its_features(run):
    line = f"calibrate {PAIR} --alpha 0.2 --fit-scale linear --feature speed"
    run(f"{line} --out b.h5")
    features = [np.c_[x, np.full(len(x), i % 4)] for i, x in enumerate(SHAPES.features)]
    band = cpfast.calibrate(
        SHAPES.pred, SHAPES.truth, 0.2, guarantee="average", weights=SHAPES.areas,
        fit_scale="linear", features=features,
    )  # fmt: skip
    upper = band.interval(SHAPES.pred[0], features=features[0])[1]
    cpfast.Band.load("b.h5").save("again.h5")
    run("predict again.h5 runs/run0.vtp --out one.vtp")
    np.testing.assert_allclose(pv.read("one.vtp")["guess_upper"], upper, atol=1e-6)
    whole, thinned = (
        run(f"{line} --guarantee joint --memory {size} --out {size}.h5") for size in ("1GB", "60kB")
    )
    assert whole["samples"] == thinned["samples"] == 10
    assert whole["median_radius"] != thinned["median_radius"] < math.inf
    band.save("python.h5")
    line = "predict python.h5 runs/run0.vtp:guess --out two.vtp"
    assert "--feature coordinates" in run(line, code=1)
    run(f"{line} --feature coordinates --feature normals --feature speed")
    np.testing.assert_allclose(pv.read("two.vtp")["guess_upper"], upper, atol=1e-6)


def test_strata_and_quantiles(run):
    Path("kinds.txt").write_text("a\nb\nb\n" * 5)
    options = "--upper runs:guess --strata kinds.txt"
    run(f"calibrate runs:std runs:p {options} --guarantee joint --alpha 0.2 --out b.h5")
    run(f"predict b.h5 runs {options} --samples 3:5 --out out")
    sides = zip(SHAPES.std, SHAPES.pred, SHAPES.truth, strict=True)
    radius = max([np.maximum(low - y, y - high).max() for low, high, y in sides][::3])
    np.testing.assert_allclose(result(3)["std_upper"], SHAPES.pred[3] + radius)


def test_results_never_replace_an_input_or_an_array(run):
    run(f"calibrate {PAIR} --alpha 0.2 --out b.h5")
    run("predict b.h5 runs --samples :3 --out out")
    Path("link").symlink_to("runs")
    before = contents(".")
    for line, message in {
        "runs --out runs --overwrite": "is also",
        "runs --out runs/results": "part of",
        "runs/*.vtp --out link --overwrite": "is also an input",
        "runs/run0.vtp --out runs/run0.vtp --overwrite": "is also an input",
        "runs --out out": "already exists",
        "runs --out bounds.nc": "give a folder",
        "out --out twice": "already has an array 'guess_lower'",
        "runs:std --out other": "made from the arrays ['guess']",
    }.items():
        assert message in run(f"predict b.h5 {line}", code=1)
    assert contents(".") == before
    assert sorted(path.name for path in Path().iterdir()) == ["b.h5", "link", "out", "runs"]


def test_a_damaged_file_leaves_no_results(run):
    run(f"calibrate {PAIR} --alpha 0.2 --out b.h5")
    Path("runs/run4.vtk").write_bytes(Path("runs/run4.vtk").read_bytes()[:-50])
    assert "run4.vtk is truncated" in run("predict b.h5 runs --out out/deep", code=1)
    assert not Path("out").exists()


def test_units_and_the_kind_of_data_are_remembered(run):
    def save(units, name):
        mesh = result(0, "runs")
        array = mesh.GetPointData().GetArray("guess")
        array.GetInformation().Set(array.UNITS_LABEL(), units)
        mesh.save(name)

    save("Pa", "pa.vtp"), save("bar", "bar.vtp")
    result(0, "runs").point_data_to_cell_data().save("cells.vtp")
    run("calibrate pa.vtp:guess runs/run0.vtp:p --alpha 0.6 --out b.h5")
    assert "in 'bar', and not in 'Pa'" in run("predict b.h5 bar.vtp --out out", code=1)
    assert "is cell data, where point" in run("predict b.h5 cells.vtp --out out", code=1)
    run("predict b.h5 pa.vtp --out out")
    array = pv.read("out/pa.vtp").GetPointData().GetArray("guess_width")
    assert array.GetInformation().Get(array.UNITS_LABEL()) == "Pa"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate runs runs", "'point/guess'"),
        ("calibrate runs runs --variable p", "the same array"),
        ("calibrate runs:guess runs:q", "has no array 'q'"),
        (f"calibrate {PAIR} --guarantee cell", "no cells in common"),
        (f"calibrate {PAIR} --frames 1", "--frames is for the axes of a grid"),
        (f"calibrate {PAIR} --fit-scale --feature p", "is the truth"),
        (f"calibrate {PAIR} --samples 20:", "leaves none"),
        (f"distribution calibrate {PAIR}", "holds meshes"),
    ],
)
def test_refusals_name_their_cause(run, line, message):
    assert message in run(f"{line} --out b.h5", code=1)


def test_inspect_and_folders_with_other_data(run):
    np.save("runs/speeds.npy", np.arange(15.0))
    facts = run("inspect runs:p")
    assert (len(facts["files"]), facts["points"]) == (15, len(SHAPES.points[0]))
    assert math.isclose(facts["size"], SHAPES.areas[0].sum())
    assert "cell/p shear" in run("inspect runs", as_json=False)
    np.save("runs/speeds.npy", np.zeros((3, 2, 8)))
    assert run("inspect runs --axes sample,time,x")["trajectories"]["shape"] == [3, 2, 1, 8]


@pytest.mark.filterwarnings("ignore")
def test_a_monitor_flags_another_shape(run):
    run("monitor fit runs --out m.h5")
    Path("new").mkdir()
    result(0, "runs").scale([1, 1, 9]).save("new/tall.vtp")
    found = run("monitor check m.h5 new --level 0.2 --update")
    assert (found["flagged"], found["names"], found["time"]) == ([0], ["tall"], 1)
    features = cpfast.data.open_meshes("runs").features
    p_values = cpfast.Monitor([*features], meshes=True).p_value([*features[:3]])
    assert run("monitor check m.h5 runs --samples :3")["p_values"] == p_values.tolist()


@pytest.mark.slow
def test_a_report(run):
    run("calibrate --alpha 0.2 --out b.h5", "runs:guess shear", "runs:p shear")
    run("evaluate b.h5 runs runs --report report.html")
    assert "guess shear[2]" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["hexbeam.vtk", "uniform.vtk", "rectilinear.vtk", "globe.vtk"])
def test_the_files_that_pyvista_ships_come_back_whole(run, name):
    path = Path(pv.__file__).parent / "examples" / name
    given = pv.read(path)
    truth, variable = given.copy(), given.array_names[-1]
    truth[variable] = given[variable] + 2
    truth.save("truth.vtk")
    line = "calibrate --guarantee joint --alpha 0.5 --out b.h5 --variable"
    run(line, variable, path, "truth.vtk")
    run("predict --out out b.h5", path)
    found = pv.read(Path("out", name))
    np.testing.assert_allclose(found[f"{variable}_upper"], truth[variable], rtol=1e-6)
    assert (type(found), found.n_cells) == (type(given), given.n_cells)
    np.testing.assert_array_equal(found.points, given.points)
    for own in given.array_names:
        np.testing.assert_array_equal(found[own], given[own])
