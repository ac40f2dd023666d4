"""A surface of triangles as an image, in which each pixel shows the face that is nearest."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from cpfast.arrays.convert import as_raw_tensor
from cpfast.metrics.curve import Floats

_PIXELS = 480  # Along the longer side of one view.
_GAP = 0.06
_FACES_AT_ONCE = 2**14
_OUTLINED = 60  # Faces with more pixels than this, on average, have their edges drawn.


class Surface(NamedTuple):
    """What the pixels [rows, columns] show. A solid is seen from two opposite sides."""

    face: Any
    """−1 for the background."""
    corners: Any
    """[rows, columns, 3]: the places in the field of the values that a pixel mixes."""
    shares: Floats
    shade: Floats
    extent: tuple[float, float, float, float]
    eyes: list[Floats]
    """For each side of a solid, from the top: the directions across, up and toward the viewer."""

    def image(self, values: Floats, *, smooth: bool) -> Floats:
        around = values[self.corners]
        image = np.take_along_axis(around, self.shares.argmax(-1)[..., None], -1)[..., 0]
        if smooth:
            mixed = (around * self.shares).sum(-1)
            image = np.where(np.isnan(mixed), image, mixed)
        return np.where(self.face < 0, np.nan, image)

    def draw(self, ax: Axes, values: Floats, *, smooth: bool, **colours: Any) -> None:
        place: dict[str, Any] = {"extent": self.extent, "origin": "lower"}
        if not ax.images:
            body = np.where(self.face[..., None] < 0, 0.0, [0.8, 0.8, 0.8, 1])
            ax.imshow(body, **place)
            ax.imshow(self.shade[..., None] * [0, 0, 0, 1], zorder=1, **place)
            self._name_axes(ax)
        image = self.image(values, smooth=smooth)
        ax.imshow(image, interpolation_stage="rgba", **place, **colours)

    def _name_axes(self, ax: Axes) -> None:
        if self.eyes:
            ax.set_axis_off()
        if not ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            return
        for side, eye in enumerate(self.eyes):
            origin = (-0.12, 0.62 - 0.5 * side)
            for name, tip in zip("xyz", 18 * eye[:2].T, strict=True):
                ax.annotate(
                    name, origin, tip, "axes fraction", "offset points", {"arrowstyle": "-",
                    "color": "0.4", "shrinkA": 0, "shrinkB": 0}, ha="center", va="center", size=8,
                )  # fmt: skip


def checked_triangles(triangles: Any, points: int) -> Any:
    faces = as_raw_tensor(triangles, "triangles").cpu().numpy()
    if faces.shape[1:] != (3,) or faces.dtype.kind not in "iu" or not len(faces):
        raise ValueError(
            f"triangles is {faces.dtype} of shape {faces.shape}. It must be integers [faces, 3]."
        )
    if faces.min() < 0 or faces.max() >= points:
        raise ValueError(
            f"triangles has corners from {faces.min()} to {faces.max()}, but there are {points} "
            "points, which count from 0."
        )
    return faces


def surface_of(
    points: Floats, faces: Any, by_face: bool, angles: tuple[float, float] | None
) -> Surface:
    """`by_face` says that the field has a value for each triangle, and not for each point."""
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    spans = np.ptp(points, axis=0)
    if flat := spans.min() <= 1e-9 * spans.max() and angles is None:
        sides = [points[:, [*sorted(spans.argsort()[1:]), spans.argmin()]]]
        eyes = []
    else:
        eye = _eye(spans, angles)
        eyes = [eye, eye * [[-1], [1], [-1]]]
        sides = [(points - points.mean(0)) @ own.T for own in eyes]
    step = np.ptp(sides[0], axis=0)[:2].max() / _PIXELS or 1.0
    seen = [(side - side.min(0)) / step for side in sides]
    width, height = np.ceil(seen[0].max(0)[:2]).astype(int) + 1
    gap = 0 if flat else int(_GAP * _PIXELS)
    shifted = [np.add(own, [0, i * (height + gap), 0]) for i, own in enumerate(reversed(seen))]
    corners = np.concatenate([own[faces] for own in shifted])
    face = _nearest_faces(corners, len(seen) * (height + gap) - gap, width)

    a, b, c = corners[face].transpose(2, 0, 1, 3)
    pixel = np.stack([*np.indices(face.shape)[::-1], 0 * face], -1)
    shares = np.stack([np.cross(p - pixel, q - pixel)[..., 2] for p, q in ((b, c), (c, a), (a, b))])
    normal = np.cross(b - a, c - a)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.nan_to_num(shares / normal[..., 2]).clip(0, 1).transpose(1, 2, 0)
        shade = 0.35 * (1 - np.nan_to_num(abs(normal[..., 2]) / np.linalg.norm(normal, axis=-1)))
    if (face >= 0).sum() > _OUTLINED * len(np.unique(face)):
        shade += 0.2 * ((face != np.roll(face, 1, 0)) | (face != np.roll(face, 1, 1)))
    own = np.where(face < 0, -1, face % len(faces))
    left, bottom = sides[0].min(0)[:2] - step / 2
    return Surface(
        own,
        own[..., None].repeat(3, -1) if by_face else faces[own],
        shares,
        np.where(face < 0, 0, shade),
        (left, left + step * face.shape[1], bottom, bottom + step * face.shape[0]),
        eyes,
    )


def _eye(spans: Floats, angles: tuple[float, float] | None) -> Floats:
    """By default the longest axis runs across, and z is up unless it is that one."""
    order = [0, 1, 2]
    if angles is None:
        order, angles = [[0, 1, 2], [1, 0, 2], [2, 0, 1]][spans.argmax()], (-60, 20)
    turn, rise = np.radians(angles)
    toward = np.array([np.cos(rise) * np.cos(turn), np.cos(rise) * np.sin(turn), np.sin(rise)])
    toward, up = (np.eye(3)[:, order] @ own for own in (toward, [0, 0, 1]))
    across = np.cross(up, np.eye(3)[:, order] @ [np.cos(turn), np.sin(turn), 0])
    return np.stack([across, np.cross(toward, across), toward])


def _nearest_faces(corners: Floats, rows: int, columns: int) -> Any:
    """`corners` is [faces, 3, 3], in pixels: across, up, and toward the viewer."""
    nearest, face = np.full(rows * columns, -np.inf), np.full(rows * columns, -1)
    for first in range(0, len(corners), _FACES_AT_ONCE):
        own = corners[first : first + _FACES_AT_ONCE]
        line, y = _whole_numbers(own[..., 1].min(1), own[..., 1].max(1))
        # Where each row of pixels crosses the three edges of its face.
        start, end = own[line], np.roll(own, 1, 1)[line]
        with np.errstate(divide="ignore", invalid="ignore"):
            along = (y[:, None] - start[..., 1]) / (end - start)[..., 1]
            crossing = start + along[..., None] * (end - start)
        x = np.ma.array(crossing[..., 0], mask=~((along >= 0) & (along <= 1)))
        ends = (crossing[np.arange(len(y)), pick(1)] for pick in (x.argmin, x.argmax))
        left, right = (np.nan_to_num(end, nan=-0.5, posinf=-0.5, neginf=-0.5) for end in ends)
        run, column = _whole_numbers(left[:, 0], right[:, 0])
        slope = (right - left)[:, 2] / np.maximum((right - left)[:, 0], 1e-9)
        depth = left[run, 2] + slope[run] * (column - left[run, 0])
        pixel = y[run] * columns + column
        np.maximum.at(nearest, pixel, depth)
        shown = depth == nearest[pixel]
        face[pixel[shown]] = first + line[run[shown]]
    return face.reshape(rows, columns)


def _whole_numbers(low: Floats, high: Floats) -> tuple[Any, Any]:
    """All those within each range, and which range each is from."""
    first = np.ceil(low).astype(int)
    counts = (np.floor(high).astype(int) - first + 1).clip(0)
    which = np.arange(len(counts)).repeat(counts)
    return which, first[which] + np.arange(len(which)) - (counts.cumsum() - counts)[which]
