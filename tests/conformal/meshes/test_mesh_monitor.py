"""A monitor of shapes, by the coordinates and the normals of their points."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast.monitoring.meshes import _summary
from shapes import draw_shapes, normals_and_areas


@pytest.fixture(scope="module")
def shapes():
    return draw_shapes(90, rings=(6, 9))


@pytest.fixture(scope="module")
def monitor(shapes):
    return cpfast.Monitor(shapes[:78].features)


def deformed(shapes, move):
    moved = [*map(move, shapes.points)]
    return [
        np.hstack([points, normals_and_areas(points, triangles)[0]])
        for points, triangles in zip(moved, shapes.triangles, strict=True)
    ]


@pytest.mark.parametrize(
    "move",
    [
        lambda p: p * [4, 1, 1],
        lambda p: p + 0.2 * p[:, [2]] * [1, 0, 0],
        lambda p: p * (1 + 0.1 * p[:, [0]] * [0, 1, 1]),
        lambda p: p + 0.3 * np.exp(-4 * p[:, [0]] ** 2) * (p[:, [2]] > 0) * [0, 0, 1],
    ],
    ids=["longer", "sheared", "tapered", "with a hump"],
)
def test_a_shape_outside_the_family_is_flagged(monitor, shapes, move):
    assert (monitor.p_value(deformed(shapes[78:], move)) <= 0.05).mean() > 0.8
    assert (monitor.p_value(shapes[78:].features) <= 0.05).mean() < 0.2


def test_a_change_too_small_to_matter_changes_no_verdict(monitor, shapes):
    """These shapes are exactly symmetric, so many of their summaries never vary."""
    rough = deformed(shapes[78:], lambda p: p + 1e-6 * np.sin(np.arange(p.size)).reshape(p.shape))
    assert_allclose(monitor.p_value(rough), monitor.p_value(shapes[78:].features), atol=0.03)


def test_neither_the_order_nor_the_number_of_points_matters(shapes):
    rng, columns = np.random.default_rng(0), shapes.features[0].T
    assert_array_equal(_summary(rng.permutation(columns, axis=1)), _summary(columns))
    assert_allclose(_summary(np.tile(columns, 3)), _summary(columns), atol=2e-9)


def test_p_values_are_ranks_whatever_the_order_of_the_reference(monitor, shapes):
    rng, reference = np.random.default_rng(0), shapes[:78].features
    other = cpfast.Monitor([rng.permutation(reference[i]) for i in rng.permutation(78)])
    found = monitor.p_value(reference)
    assert_array_equal(other.p_value(reference), found)
    # Each of the 39 ranked meshes ties with itself.
    assert {*np.round(40 * found)} >= {*range(2, 41)}


def test_through_a_file_with_a_mask_and_numbers_for_each_mesh(shapes, tmp_path):
    meshes, speeds = shapes[:34].features, np.linspace(1, 2, 34)
    options = {"mask": np.arange(6) < 3, "features": speeds[:30]}
    monitor = cpfast.Monitor(meshes[:30], **options)
    monitor.save(tmp_path / "monitor.h5")
    wanted = monitor.explain(meshes[30:], features=speeds[30:]).parts
    spoilt = [mesh * [1, 1, 1, 9, np.nan, 0] for mesh in meshes[30:]]
    for copy in (cpfast.Monitor.load(tmp_path / "monitor.h5"), pickle.loads(pickle.dumps(monitor))):
        np.testing.assert_equal(copy.explain(spoilt, features=speeds[30:]).parts, wanted)
        assert "meshes [points, 6]" in repr(copy)


def test_meshes_of_one_size_serve_any_and_raise_the_alarm(shapes):
    monitor = cpfast.Monitor(draw_shapes(78, rings=(4, 4)).features, meshes=True)
    assert monitor.p_value(shapes.features[0]).shape == ()
    assert monitor.update([3 * mesh for mesh in shapes[:25].features])
    assert monitor.p_value(np.full((7, 6), np.nan)) == monitor.least_p_value
    with pytest.raises(ValueError, match=r"meshes \[points, 6\]"):
        monitor.p_value(shapes[:2].points)
