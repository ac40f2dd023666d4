"""A family of closed surfaces, with a pressure and a surrogate whose errors gather at edges."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Shapes:
    """Each is a list with an array for each shape. A slice or a list of rows takes some shapes."""

    points: list
    """[points, 3]"""
    triangles: list
    """[triangles, 3], anticlockwise as seen from outside."""
    normals: list
    """[points, 3], outward and of length 1."""
    areas: list
    """[points]: a third of each triangle around the point."""
    truth: list
    """[points]: the pressure in a wind along x."""
    pred: list
    """[points]"""
    std: list
    """[points]: a rough guess at the size of the surrogate's noise, as an ensemble would give."""

    @property
    def features(self):
        """[points, 6]: the coordinates and the normals."""
        return [np.hstack(pair) for pair in zip(self.points, self.normals, strict=True)]

    def __len__(self):
        return len(self.points)

    def __getitem__(self, rows):
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        return Shapes(*([arrays[row] for row in rows] for arrays in vars(self).values()))


def draw_shapes(count, seed=0, rings=(8, 14)):
    """Independent boxes with rounded edges. One of r rings has 2 r² + 2 points.

    Each has its own r, from the first of `rings` to the last, so `(9, 9)` gives equal sizes.
    """
    rng = np.random.default_rng(seed)
    shapes = [_shape(rng, int(rng.integers(*rings, endpoint=True))) for _ in range(count)]
    return Shapes(*map(list, zip(*shapes, strict=True)))


def sphere(rings):
    """Points and triangles. The poles are the last two points."""
    around = 2 * rings
    down, turn = np.meshgrid(
        np.linspace(0, np.pi, rings + 2)[1:-1], np.arange(around) * np.pi / rings, indexing="ij"
    )
    points = np.stack([np.sin(down) * np.cos(turn), np.sin(down) * np.sin(turn), np.cos(down)], -1)
    here = np.arange(rings * around).reshape(rings, around)
    ahead, north = np.roll(here, -1, 1), np.full(around, here.size)
    corners = [
        (here[:-1], here[1:], ahead[1:]),
        (here[:-1], ahead[1:], ahead[:-1]),
        (north, here[0], ahead[0]),
        (north + 1, ahead[-1], here[-1]),
    ]
    triangles = np.concatenate([np.stack(three, -1).reshape(-1, 3) for three in corners])
    return np.vstack([points.reshape(-1, 3), [[0, 0, 1], [0, 0, -1]]]), triangles


def normals_and_areas(points, triangles):
    """Of the points, from those of the triangles around each."""
    first, second, third = points[triangles.T]
    faces = np.cross(second - first, third - first) / 2
    normals, areas = np.zeros_like(points), np.zeros(len(points))
    for corner in triangles.T:
        np.add.at(normals, corner, faces)
        np.add.at(areas, corner, np.linalg.norm(faces, axis=1) / 3)
    return normals / np.linalg.norm(normals, axis=1, keepdims=True), areas


def _shape(rng, rings):
    directions, triangles = sphere(rings)
    power, sides = rng.uniform(5, 8), rng.uniform([1.5, 0.7, 0.5], [2.5, 1.1, 0.9])
    points = sides * directions / np.linalg.norm(directions, power, axis=1, keepdims=True)
    normals, areas = normals_and_areas(points, triangles)
    # It is 0 on a flat side, 1 on an edge between two, and a little more at a corner.
    edge = (2 * (1 - (normals**4).sum(1))) ** 2
    suction = edge * (0.6 - 0.3 * normals[:, 0])
    truth = np.minimum(normals[:, 0], 0) ** 2 - 0.2 * np.maximum(normals[:, 0], 0) - suction
    # The surrogate smooths over a part of the suction, and is noisy there too.
    noise = (0.005 + 0.08 * edge) * rng.uniform(0.8, 1.25)
    pred = truth + 0.3 * suction + noise * rng.normal(size=len(points))
    std = noise * rng.lognormal(0, 0.3, len(points))
    return points, triangles, normals, areas, truth, pred, std
