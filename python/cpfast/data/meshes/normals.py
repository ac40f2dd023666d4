"""Normals of a surface whose triangles may be wound either way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CLEAR_MAJORITY = 0.5  # Three quarters of the area against one.


def outward_faces(points: NDArray[Any], triangles: NDArray[Any]) -> NDArray[Any]:
    """Each triangle's normal times its area. Neighbours agree, and closed parts face outward.

    An open part has no outside, so it faces as most of it does in the file, if that is clear.
    """
    first, second, third = points[triangles.T] - points.mean(0)
    signs, parts, has_rim = _agreeing(triangles, len(points))
    faces = np.cross(second - first, third - first) * (signs / 2)[:, None]
    areas, centres = np.linalg.norm(faces, axis=1), (first + second + third) / 3

    def total(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(parts, values)[parts]

    size = np.maximum(total(areas), np.finfo(float).tiny)
    middle = np.stack([total(areas * axis) / size for axis in centres.T], 1)
    volume, majority = total(((centres - middle) * faces).sum(1)), total(signs * areas) / size
    as_stored = (total(has_rim) > 0) & (abs(majority) > _CLEAR_MAJORITY)
    return np.where((np.where(as_stored, majority, volume) < 0)[:, None], -faces, faces)


def _agreeing(triangles: NDArray[Any], count: int) -> tuple[NDArray[Any], ...]:
    """For each triangle: the sign that makes it agree, its part, and whether an edge is free."""
    from scipy.sparse import coo_matrix  # SciPy 1.11 misreads the 64-bit indexes of an array.
    from scipy.sparse.csgraph import connected_components

    n, starts, ends = len(triangles), triangles.ravel(), np.roll(triangles, -1, 1).ravel()
    keys = np.minimum(starts, ends) * count + np.maximum(starts, ends)
    order = keys.argsort()
    _, first, sharing = np.unique(keys[order], return_index=True, return_counts=True)
    one, other = order[first[sharing == 2]], order[first[sharing == 2] + 1]
    # A node for each side of each triangle. Neighbours that agree run along their edge both ways.
    turned = n * (starts[one] == starts[other])
    links = np.r_[one // 3, one // 3 + n], np.r_[other // 3 + turned, other // 3 + n - turned]
    graph = coo_matrix((np.ones(len(links[0]), bool), links), shape=(2 * n, 2 * n))
    front, back = connected_components(graph, directed=False)[1].reshape(2, n)
    has_rim = np.bincount(order[first[sharing == 1]] // 3, minlength=n)
    return np.where(front <= back, 1.0, -1.0), np.minimum(front, back), has_rim
