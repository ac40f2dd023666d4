import numpy as np
import pytest

import cpfast
from cpfast.plots import plot_band, plot_region
from cpfast.plots.surface import _nearest_faces, surface_of

SQUARE = np.array([[0.0, 0], [2, 0], [2, 1], [0, 1]])
HALVES = np.array([[0, 1, 2], [0, 2, 3]])


@pytest.mark.parametrize("seed", range(3))
def test_each_pixel_shows_the_nearest_of_crossing_faces(seed, monkeypatch):
    monkeypatch.setattr("cpfast.plots.surface._FACES_AT_ONCE", 5)
    corners = np.random.default_rng(seed).uniform(0, 19, (12, 3, 3))
    expected = np.full((20, 20), -1)
    for y, x in np.ndindex(20, 20):
        nearest = -np.inf
        for face, own in enumerate(corners):
            shares = np.linalg.solve(np.vstack([own.T[:2], np.ones(3)]), [x, y, 1])
            if (shares >= 0).all() and shares @ own[:, 2] > nearest:
                nearest, expected[y, x] = shares @ own[:, 2], face
    np.testing.assert_array_equal(_nearest_faces(corners, 20, 20), expected)


def test_faces_with_no_area_hide_nothing_but_their_own_pixels():
    point, line = [[3.0, 3, 9]] * 3, [[0.0, 2, 9], [4, 2, 9], [2, 2, 9]]
    seen = _nearest_faces(np.array([[[0.0, 0, 0], [9, 0, 0], [0, 9, 0]], point, line]), 10, 10)
    assert (seen[:2, :8] == 0).all()
    assert (seen[9, 1:] == -1).all()


def test_a_flat_mesh_shows_a_linear_field_at_its_places():
    surface = surface_of(SQUARE, HALVES, False, None)
    image = surface.image(SQUARE @ [1, 10], smooth=True)
    left, right, bottom, top = surface.extent
    y, x = np.indices(image.shape) + 0.5
    x, y = left + x * (right - left) / image.shape[1], bottom + y * (top - bottom) / len(image)
    assert np.isnan(image).mean() < 0.01
    np.testing.assert_allclose(image, np.where(np.isnan(image), np.nan, x + 10 * y), atol=1e-6)


@pytest.mark.parametrize(("turn", "first"), [(-90, 0), (90, 1)])
def test_the_two_sides_show_one_of_two_plates_each(turn, first):
    plates = np.concatenate([np.insert(SQUARE, 1, y, axis=1) for y in (0, 1)])
    surface = surface_of(plates, np.concatenate([HALVES, HALVES + 4]), True, (turn, 0))
    below, above = np.array_split(surface.image(np.array([0.0, 0, 1, 1]), smooth=False), 2)
    assert np.nanmean(above) == pytest.approx(first, abs=0.01)
    assert np.nanmean(below) == pytest.approx(1 - first, abs=0.01)


@pytest.fixture(scope="module")
def band():
    truth = [np.ones(3 + i) for i in range(9)]
    return cpfast.calibrate([0 * x for x in truth], truth, 0.1, guarantee="joint")


@pytest.mark.parametrize(
    ("truth", "share"), [([0, 5.0], 1 / 2), ([0, 5.0, 0, 0], 1 / 6)], ids=["faces", "points"]
)
def test_a_miss_colours_its_own_part_of_the_surface(band, truth, share):
    truth = [np.array(truth)]
    figure = plot_band(band, [0 * truth[0]], truth, points=[SQUARE], triangles=[HALVES])
    assert figure.get_suptitle().endswith(f"misses 1 of the {len(truth[0])} truths on the mesh")
    misses = figure.axes[4].images[-1].get_array()
    assert misses.count() / misses.size == pytest.approx(share, abs=0.01)


def test_a_region_is_drawn_on_a_surface():
    pred = [np.arange(3.0 + i) for i in range(9)]
    region = cpfast.calibrate_region(pred, pred, 1.5, 0.1)
    figure = plot_region(region, [np.array([0.0, 9])], points=SQUARE, triangles=HALVES)
    kinds = figure.axes[1].images[-1].get_array()
    assert (kinds[5, -5], kinds[-5, 5]) == (-1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"triangles": HALVES}, "needs points="),
        ({"points": SQUARE, "angles": (0, 0)}, "needs triangles="),
        ({"points": SQUARE, "triangles": HALVES + 1}, "corners from 1 to 4"),
        ({"points": SQUARE, "triangles": HALVES.T}, r"integers \[faces, 3\]"),
        ({"points": SQUARE, "triangles": 1.0 * HALVES}, "integers"),
    ],
)
def test_a_surface_that_cannot_be_drawn_is_refused(band, options, message):
    with pytest.raises(ValueError, match=message):
        plot_band(band, [np.zeros(4)], **options)
