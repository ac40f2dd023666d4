"""Folders of VTK files, as solvers save them."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import cpfast
from cpfast.data import open_meshes
from shapes import draw_shapes

pv = pytest.importorskip("pyvista")
SHAPES = draw_shapes(12, rings=(3, 5))
SHIPPED = Path(pv.__file__).parent / "examples"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def surface(i=0, triangles=None):
    faces = SHAPES.triangles[i] if triangles is None else triangles
    mesh = pv.PolyData.from_regular_faces(SHAPES.points[i].copy(), faces)
    mesh.point_data["wall p"] = SHAPES.truth[i].copy()
    return mesh


def saved(mesh, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    lower = Path(name).with_suffix(Path(name).suffix.lower())
    (mesh.cast_to_unstructured_grid() if lower.suffix == ".vtu" else mesh).save(lower, **options)
    return lower.rename(name)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", ["a.vtk", "a.vtp", "a.vtu", "car no. 1.VTP", "[a].Vtk"])
def test_every_format_gives_the_values_areas_and_normals(name, binary):
    mesh = surface()
    if binary or pv.vtk_version_info >= (9, 7):
        mesh["wall p"][3] = np.nan
    meshes = open_meshes(saved(mesh, name, binary=binary))
    np.testing.assert_allclose(meshes.values[0], mesh["wall p"], atol=1e-9)
    np.testing.assert_allclose(meshes.areas[0], SHAPES.areas[0], atol=1e-9)
    np.testing.assert_allclose(meshes.features[0], SHAPES.features[0], atol=1e-9)
    np.testing.assert_array_equal(meshes.triangles[0], SHAPES.triangles[0])


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_normals_of_each_closed_part_face_outward_whatever_the_winding(share):
    count = len(SHAPES.points[0])
    triangles = np.vstack([SHAPES.triangles[0], SHAPES.triangles[1] + count])
    turned = np.random.default_rng(0).random(len(triangles)) < share
    triangles[turned] = triangles[turned, ::-1]
    points = np.vstack([SHAPES.points[0], SHAPES.points[1] + 10])
    path = saved(pv.PolyData.from_regular_faces(points, triangles), "a.vtp")
    normals = open_meshes(path, features="normals").features[0]
    np.testing.assert_allclose(normals, np.vstack(SHAPES.normals[:2]), atol=1e-12)


@pytest.mark.parametrize("side", [1, -1])
def test_an_open_surface_faces_as_most_of_it_does(side):
    plane = pv.Plane(i_resolution=4, j_resolution=4).triangulate()
    triangles = plane.regular_faces[:, ::side].copy()
    triangles[:3] = triangles[:3, ::-1]
    path = saved(pv.PolyData.from_regular_faces(plane.points, triangles), "a.vtp")
    assert (open_meshes(path, features="normals").features[0] == [0, 0, side]).all()


def test_polygons_unused_points_and_cell_data():
    points = [[0, 0], [2, 0], [2, 1], [0, 1], [3, 0], [4, 0.5], [3, 1], [9, 9]]
    mesh = pv.PolyData(np.c_[points, np.zeros(8)], [4, 0, 1, 2, 3, 5, 1, 4, 5, 6, 2])
    mesh.cell_data["u"], mesh.point_data["u"] = [[1, 2], [3, 4]], np.arange(8)
    mesh.field_data["speed"] = [30.0]
    path = saved(mesh, "a.vtk")
    with pytest.raises(ValueError, match="'point/u' or 'cell/u'"):
        open_meshes(path, "u")
    cells = open_meshes(path, "cell/u", features="coordinates,normals,speed")
    assert cells.values[0].tolist() == [[1, 2], [3, 4]]
    np.testing.assert_allclose(cells.areas[0], [2, 1.5])
    features = [[1, 0.5, 0, 0, 0, 1, 30], [2.8, 0.5, 0, 0, 0, 1, 30]]
    np.testing.assert_allclose(cells.features[0], features)
    areas = open_meshes(path, "point/u").areas[0]
    np.testing.assert_allclose(areas, [0.5, 0.8, 0.8, 0.5, 0.3, 0.3, 0.3, 0])


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("hexbeam.vtk", "sample_point_scalars"),
        ("uniform.vtk", "Spatial Cell Data"),
        ("rectilinear.vtk", "Random Data"),
    ],
)
def test_the_boxes_that_pyvista_ships_have_their_volumes(name, variable):
    meshes, theirs = open_meshes(SHIPPED / name, variable), pv.read(SHIPPED / name)
    np.testing.assert_array_equal(meshes.values[0], theirs[variable])
    a, b, c = np.ptp(meshes.points[0], axis=0)
    assert meshes.areas[0].sum() == pytest.approx(a * b * c)
    assert meshes.features[0].shape == (len(theirs[variable]), 3)
    first, second, third = meshes.points[0][meshes.triangles[0].T]
    boundary = np.linalg.norm(np.cross(second - first, third - first), axis=1).sum() / 2
    assert boundary == pytest.approx(2 * (a * b + b * c + c * a))
    with pytest.raises(ValueError, match="is a volume, which has no normals"):
        open_meshes(SHIPPED / name, features="normals").features[0]


def test_inverted_cells_and_boundary_faces_of_a_volume():
    cells = {
        pv.CellType.TRIANGLE: np.array([[0, 1, 2]]),
        pv.CellType.TETRA: np.array([[0, 2, 1, 3]]),
    }
    grid = pv.UnstructuredGrid(cells, np.vstack([np.zeros(3), np.eye(3)]))
    np.testing.assert_allclose(open_meshes(saved(grid, "a.vtu")).areas[0], [1 / 24] * 4)


def test_a_real_car_has_its_published_areas_and_normals(public_data):
    """The file lacks the triangles, so most are found again from their centroids."""
    car = torch.load(public_data / "neuraloperator" / "mini_car.pt", weights_only=True)[0]
    points, centres = car["vertices"].double().numpy(), car["centroids"].double().numpy()
    near = KDTree(points).query(centres, 9)[1][:, [*itertools.combinations(range(9), 3)]]
    apart = abs(points[near].mean(2) - centres[:, None]).max(2)
    found = apart.min(1) < 1e-6
    assert found.mean() > 0.9
    triangles, normals = near[found, apart.argmin(1)[found]], car["triangle_normals"].numpy()[found]
    # Each axis was scaled to one range. At the true lengths, edges are square to the normals.
    edges = points[triangles[:, 0]] - points[triangles[:, 1]]
    lengths = abs(np.linalg.svd(edges * normals, full_matrices=False)[2][-1])
    mesh = pv.PolyData.from_regular_faces(points * lengths, triangles)
    mesh.cell_data["area"] = car["triangle_areas"].numpy()[found]
    meshes = open_meshes(saved(mesh, "car.vtk"), features="normals")
    ratios = meshes.areas[0] / meshes.values[0]
    assert np.isclose(ratios, np.median(ratios), rtol=0.01).mean() > 0.99
    assert ((meshes.features[0] * normals).sum(1) > 0.999).mean() > 0.99


def test_folders_are_in_natural_order_and_paired_by_name():
    for i in range(12):
        saved(surface(i), f"pred/run{i}.vtp")
        saved(surface(i), f"truth/run{i}.vtk", binary=i % 2 == 0)
    for stray in ("._run1.vtp", "notes.txt", "mesh.pkl", "run1.vtp.bak"):
        Path("pred", stray).write_text("stray")
    pred = open_meshes("pred")
    assert pred.names == tuple(f"run{i}" for i in range(12))
    truth = pickle.loads(pickle.dumps(open_meshes("truth", like=pred[9:])))
    for own, known in zip(truth.values, SHAPES.truth[9:], strict=True):
        np.testing.assert_allclose(own, known, atol=1e-9)
    assert open_meshes("truth", like=open_meshes("pred/run1*")).names == ("run1", "run10", "run11")
    Path("truth/run7.vtk").rename("truth/run70.vtk")
    with pytest.raises(ValueError, match="truth has no mesh named 'run7',"):
        open_meshes("truth", like=pred)
    saved(surface(7), "truth/run7.vtu")
    with pytest.raises(ValueError, match="pred has no mesh named 'run70',"):
        open_meshes("truth", like=pred)
    saved(surface(7), "truth/run7.vtp")
    with pytest.raises(ValueError, match=r"run7\.vtu have one name"):
        open_meshes("truth")


def reordered(mesh):
    mesh.points = mesh.points[::-1].copy()
    return mesh


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: surface().subdivide(1), r"truth/b\.vtp has \d+ points, but .*pred/b\.vtp has"),
        (lambda: reordered(surface()), r"truth/b\.vtp and .* different coordinates"),
        (lambda: surface().point_data_to_cell_data(), r"b\.vtp is cell data, where point data"),
    ],
)
def test_another_mesh_under_the_same_name_is_refused(other, message):
    for name in ("pred/a.vtp", "pred/b.vtp", "truth/a.vtp"):
        saved(surface(), name)
    saved(other(), "truth/b.vtp")
    with pytest.raises(ValueError, match=message):
        [*open_meshes("truth", like=open_meshes("pred")).values]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", ["a.vtk", "a.vtp", "a.vtu"])
def test_a_truncated_file_is_refused_or_reads_the_same(name, binary, capfd):
    whole = saved(surface(), name, binary=binary).read_bytes()
    known = open_meshes(name).values[0]
    for size in [*range(0, len(whole), len(whole) // 25), *range(len(whole) - 6, len(whole))]:
        Path(name).write_bytes(whole[:size])
        try:
            found = open_meshes(name, "wall p").values[0]
        except ValueError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert size > len(whole) - 6
            np.testing.assert_array_equal(found, known)
    assert capfd.readouterr() == ("", "")


def test_damage_within_a_file_is_refused():
    whole = saved(surface(), "a.vtp").read_bytes()
    start = whole.index(b"\n", whole.index(b'Name="wall p"')) + 100
    Path("a.vtp").write_bytes(whole[:start] + b"AAAAAAAA" + whole[start + 8 :])
    text = "# vtk DataFile Version 2.0\nx\nASCII\nDATASET POLYDATA\nPOINTS 3 float\n0 0 0 1 0 0 0 1"
    Path("b.vtk").write_text(f"{text} 0\nPOLYGONS 1 4\n3 0 1 70000\n")
    saved(pv.PolyData([[0, 0, np.nan]]), "c.vtk")
    Path("d.vtk").write_bytes(pickle.dumps(surface()))
    messages = {"a.vtp": "damaged", "b.vtk": "names a point", "c.vtk": "NaN", "d.vtk": "not begin"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            open_meshes(name)


def test_a_file_that_changes_after_it_was_opened_is_refused():
    saved(surface(), "a.vtp"), saved(surface(), "b.vtp")
    meshes = open_meshes(".")
    saved(surface().subdivide(1), "b.vtp")
    with pytest.raises(ValueError, match=r"b\.vtp has changed"):
        meshes.values[1]


def test_the_sequences_go_where_lists_do():
    for i in range(12):
        mesh = surface(i)
        mesh.point_data["guess"] = SHAPES.pred[i]
        saved(mesh, f"{i}.vtu")
    pred = open_meshes(".", "guess")
    truth = open_meshes(".", "wall p", like=pred)
    band = cpfast.calibrate(pred.values, truth.values, 0.2, guarantee="l2", weights=pred.areas)
    errors = zip(SHAPES.pred, SHAPES.truth, SHAPES.areas, strict=True)
    norms = sorted(np.sqrt(areas @ (a - b) ** 2) for a, b, areas in errors)
    assert band.radius.item() == pytest.approx(norms[10])


def with_units(folder, **units):
    for i in range(6):
        mesh = surface(i)
        mesh["guess"], mesh.field_data["speed"] = SHAPES.pred[i].copy(), [float(i)]
        for name, own in units.items():
            array = (mesh.GetFieldData() if name == "speed" else mesh.GetPointData()).GetArray(name)
            array.GetInformation().Set(array.UNITS_LABEL(), own)
        saved(mesh, f"{folder}/{i}.vtp")
    return folder


def test_a_band_remembers_the_names_and_units_of_what_was_opened():
    def opened(folder, features=("speed", "normals")):
        meshes = open_meshes(folder, "guess", features=features)
        return {"pred": meshes.values, "features": meshes.features}

    truth = open_meshes(with_units("si", guess="Pa", speed="m/s"), "wall p").values
    options = {"alpha": 0.4, "guarantee": "joint", "fit_scale": "linear"}
    cpfast.calibrate(truth=truth, **opened("si"), **options).save("band.h5")
    band, lists = cpfast.Band.load("band.h5"), {k: [*x] for k, x in opened("si").items()}
    found = band.interval(**opened(with_units("spelt", guess="pascal")))
    np.testing.assert_array_equal(found[1][0], band.interval(**lists)[1][0])
    for given, message in [
        (opened("si", ["normals", "speed"]), "in the same order"),
        (opened(with_units("bar", guess="bar")), "in 'bar', and not in 'Pa'"),
        (opened(with_units("knots", speed="knot")), "in 'knot', and not in 'm/s'"),
    ]:
        with pytest.raises(ValueError, match=message):
            band.interval(**given)
    with pytest.raises(ValueError, match="in 'bar', and not in 'Pa'"):
        cpfast.calibrate(truth=open_meshes("bar", "guess").values, **opened("si"), **options)
    Path("knots/5.vtp").replace("si/5.vtp")
    with pytest.raises(ValueError, match=r"5\.vtp has 'field/speed' in 'knot'"):
        opened("si")["features"][5]


def test_calibrators_of_files_and_of_lists_merge():
    with_units("si")
    pred, truth = (open_meshes("si", name).values for name in ("guess", "wall p"))
    for first, second in itertools.permutations(
        [(pred[:3], truth[:3]), ([*pred[3:]], [*truth[3:]])]
    ):
        one, other = (
            cpfast.Calibrator(0.15, guarantee="joint", max_samples=6, meshes=True) for _ in "ab"
        )
        one.update(*first), other.update(*second), one.merge(other)
        assert one.band().radius.item() == max(
            abs(a - b).max() for a, b in zip(pred, truth, strict=True)
        )
