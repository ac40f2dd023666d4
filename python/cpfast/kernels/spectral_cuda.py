"""The ways in which the CUDA kernels make a spectral convolution; see csrc/core/layers.h."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from cpfast.kernels import native
from cpfast.kernels.fourier import Alone, Modes, summands
from cpfast.kernels.layout import Workspace, padded_width

# A warp's product takes as long as moving this many values, with tensor cores and without.
_VALUES_A_PRODUCT = 34
_VALUES_A_PLAIN_PRODUCT = 100
# A line's products grow with its modes. With more, they should take longer than torch's passes.
_MOST_LINE_MODES = 128


class _Sites(NamedTuple):
    """The `sites`, `paired_count` and `places` of MixModesArgs."""

    table: Tensor
    paired: int
    places: int


class _Mixing:
    """The kernel that multiplies each mode by its matrix; `weight` is [modes, out, in]."""

    def __init__(self, weight: Tensor, sites: _Sites, input_width: int, width: int) -> None:
        modes, _, channels = weight.shape
        self._sites, paired, places = sites
        self._sizes = (channels, input_width, width, places, modes, self._sites.shape[1], paired)
        self._weight = _tiled(weight, 8, width)

    @classmethod
    def of_layer(cls, weight: Tensor, factors: Tensor, sites: _Sites) -> "_Mixing":
        """For a layer's weights, with a factor for each mode."""
        width = padded_width(len(weight), weight.device)
        return cls((weight.flatten(2) * factors).permute(2, 1, 0), sites, width, width)

    def __call__(self, rows: int, spectrum: Tensor, result: Tensor) -> None:
        tensors = (self._sites, self._weight, spectrum, result)
        native.launch(spectrum, "mix_modes", rows, self._sizes, *tensors)


def _tiled(matrices: Tensor, multiple: int, height: int) -> Tensor:
    """As the kernels read them, padded to `height` rows and then to a `multiple` each way."""
    rows, columns = matrices.shape[-2:]
    sides = (0, -columns % multiple, 0, height + -height % multiple - rows)
    padded = functional.pad(matrices, sides) if any(sides) else matrices
    return padded.unflatten(-1, (-1, 8)).transpose(-2, -3).contiguous()


def _uploaded(values: NDArray[Any], device: torch.device) -> Tensor:
    dtype = {"i": np.int32, "f": np.float32, "c": np.complex64}[values.dtype.kind]
    return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(device)


class ByCufft:
    """cuFFT makes the transforms, and the mixing between them writes a Hermitian spectrum."""

    def __init__(self, axes: tuple[Modes, ...], weight: Tensor) -> None:
        self._axes, self._space = axes, [axis.size for axis in axes]
        self._dims = list(range(-len(axes), 0))
        sites, factors = _hermitian_sites(axes, weight.device)
        self._mix = _Mixing.of_layer(weight, factors, sites)

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        rows, _, width = field.shape
        spectrum = torch.fft.rfftn(field.mT.unflatten(2, self._space), dim=self._dims).contiguous()
        # The kernel writes only the sites, which are the same for each use of this name.
        mixed = workspace.take((self._axes, width), field.device, *spectrum.shape, 2, zeros=True)
        self._mix(rows, spectrum, mixed)
        values = torch.fft.irfftn(torch.view_as_complex(mixed), self._space, self._dims, "forward")
        return values.contiguous().flatten(2).mT


@functools.lru_cache(maxsize=16)
def _hermitian_sites(axes: tuple[Modes, ...], device: torch.device) -> tuple[_Sites, Tensor]:
    """The sites in cuFFT's spectrum, and the factor of each mode's weights.

    Where the last frequency is 0 or Nyquist's, a place and its mirror image are both stored. Each
    gets the mean of its own mode and the conjugate of the other's, which is what a CPU inverts.
    """
    *others, last = axes
    shape = (*(axis.size for axis in others), last.size // 2 + 1)
    kept = np.indices([axis.kept for axis in axes]).reshape(len(axes), -1)
    sizes, _, read, first_written = np.array(axes).T[..., None]
    # The mode -1, which stands for none, reads the place -1.
    reads = np.r_[np.ravel_multi_index(tuple((kept + read) % sizes), shape), -1]
    written = (kept + first_written) % sizes
    paired = 2 * written[-1] % last.size == 0
    mirrored = np.vstack([-written[:-1], written[-1:]])[:, paired]
    count = math.prod(shape)
    own, conjugated = terms = np.full((2, count + -count % 4), -1)
    own[np.ravel_multi_index(tuple(written), shape)] = np.arange(len(paired))
    conjugated[np.ravel_multi_index(tuple(mirrored), shape, "wrap")] = np.flatnonzero(paired)
    # A block of the kernel takes four sites, and is fastest if they fill one sector of memory.
    has_own, has_conjugated = np.asarray((terms >= 0).reshape(2, -1, 4).any(2))
    sectors = np.r_[np.flatnonzero(has_conjugated), np.flatnonzero(has_own & ~has_conjugated)]
    places = (4 * sectors[:, None] + np.arange(4)).ravel()
    own, conjugated = terms[:, places]
    places[places >= count] = -1
    table = _uploaded(np.stack([places, reads[own], own, reads[conjugated], conjugated]), device)
    factors = np.where(paired, 0.5, 1) / math.prod(axis.size for axis in axes)
    return _Sites(table, 4 * int(has_conjugated.sum()), count), _uploaded(factors, device)


class _Plane(NamedTuple):
    """The sizes of TruncatedDftArgs, for a field's last two axes."""

    points: int
    height: int
    length: int
    kept_down: int
    kept_across: int
    diagonal: bool

    @classmethod
    def of(cls, axes: Sequence[Modes]) -> "_Plane":
        """A single axis is cut into lines, and its modes are the diagonal of their spectrum."""
        if len(axes) == 1:
            size, kept = axes[0].size, axes[0].kept
            length = 32 * math.ceil(size / 4096)
            return cls(size, math.ceil(size / length), length, kept, kept, True)
        down, across = axes[-2:]
        return cls(down.size * across.size, down.size, across.size, down.kept, across.kept, False)

    @property
    def modes(self) -> int:
        return self.kept_down * (1 if self.diagonal else self.kept_across)

    @property
    def tiles(self) -> tuple[int, int]:
        """The forward kernel's teams, of 16 modes down, and its runs, of 4 modes across."""
        return math.ceil(self.kept_down / 16), math.ceil(self.kept_across / 4)

    @property
    def fits(self) -> bool:
        teams, runs = self.tiles
        return teams <= 8 and teams * runs <= 128 and self.points < 2**30

    @property
    def products(self) -> int:
        """The products of csrc/cuda/mma.cuh in one transform."""
        teams, runs = self.tiles
        down, across = teams * math.ceil(self.height / 16), runs * (1 if self.diagonal else teams)
        return 8 * math.ceil(self.length / 32) * (down + across)


class Truncated:
    """Kernels transform the kept modes alone. A third axis is one more mixing, each way."""

    def __init__(self, axes: tuple[Modes, ...], weight: Tensor) -> None:
        device, self._plane = weight.device, _Plane.of(axes)
        self._down, self._up, self._across, factors = _plane_waves(axes, device)
        mix = _Mixing.of_layer(weight, factors, _plain_sites(len(factors), True, device))
        width = padded_width(len(weight), device)
        # Each comes with the number of its rows that one row of the field has.
        self._mixings, self._planes = [(mix, 1)], width
        if len(axes) == 3:
            first, sites = axes[0], _plain_sites(self._plane.modes, False, device)
            there, back = (
                _uploaded(_waves(first, start, np.arange(first.size))[None], device)
                for start in (first.read, first.written)
            )
            self._mixings = [
                (_Mixing(there, sites, first.size, first.kept), width),
                (mix, 1),
                (_Mixing(back.mH.resolve_conj(), sites, first.kept, first.size), width),
            ]
            self._planes *= first.size

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        rows = field.shape[0]
        size = rows * self._planes * self._plane.modes * 2
        spectrum, mixed = workspace.take("spectra", field.device, 2, size)
        self._transform(rows, False, field, spectrum)
        for mix, repeats in self._mixings:
            mix(rows * repeats, spectrum, mixed)
            spectrum, mixed = mixed, spectrum
        self._transform(rows, True, spectrum, result)
        return result

    def _transform(self, rows: int, inverse: bool, source: Tensor, result: Tensor) -> None:
        tensors = (self._up if inverse else self._down, self._across, source, result)
        native.launch(source, "truncated_dft", rows, self._planes, inverse, self._plane, *tensors)


def _waves(axis: Modes, first: int, positions: NDArray[Any]) -> NDArray[np.complex128]:
    """The forward transform's factors, as [kept mode, position]."""
    turns = np.outer(axis.indices(first), positions) % axis.size / axis.size
    return np.exp(-2j * np.pi * turns)


@functools.lru_cache(maxsize=16)
def _plane_waves(axes: tuple[Modes, ...], device: torch.device) -> tuple[Tensor, ...]:
    """The kernels' `down` for each direction, their `across`, and a factor for each mode."""
    plane, last = _Plane.of(axes), axes[-1]
    down, pitch = (last, plane.length) if plane.diagonal else (axes[-2], 1)
    middle = (plane.height - 1) / 2 * pitch
    lines = np.arange(math.ceil(plane.height / 2)) * pitch - middle
    forward = _waves(down, down.read, lines) * np.where(lines == 0, 0.5, 1)
    inverse = _waves(down, down.written, lines).T
    waves = _waves(last, 0, np.arange(plane.length))
    across = np.stack([waves.real, waves.imag], axis=1)
    across = np.pad(across, [(0, -last.kept % 4), (0, 0), (0, -plane.length % 32 + 4)])
    # The weights make up for phases that count from the middle line.
    read, written = (_waves(down, first, np.array([middle])) for first in (down.read, down.written))
    phases = (read / written)[:, 0] if plane.diagonal else read / written
    factors = np.broadcast_to(phases * _mirror_counts(last), [axis.kept for axis in axes]).ravel()
    return (
        *(_tiled(_uploaded(table, device), 16, len(table)) for table in (forward, inverse)),
        _uploaded(across, device),
        _uploaded(factors / math.prod(axis.size for axis in axes), device),
    )


@functools.lru_cache(maxsize=16)
def _plain_sites(count: int, own_weights: bool, device: torch.device) -> _Sites:
    """Sites that read the place that they write. They have a mode each, or all have the first."""
    places, none = np.arange(count), np.full(count, -1)
    table = np.stack([places, places, places * own_weights, none, none])
    return _Sites(_uploaded(table, device), 0, count)


class ByLines:
    """A factorised convolution. Each axis has products with its waves, around a mixing."""

    def __init__(self, axes: tuple[Modes, ...], weight: Tensor) -> None:
        self._summands = []
        for outer, axis, inner, own in summands(axes, weight):
            there, back, factors = _line_waves(axis, weight.device)
            mix = _Mixing.of_layer(own, factors, _plain_sites(axis.kept, True, weight.device))
            self._summands.append(((outer, axis.size, inner, 2 * axis.kept), there, mix, back))

    def __call__(self, field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
        rows, _, width = field.shape
        for index, ((outer, size, inner, terms), there, mix, back) in enumerate(self._summands):
            lines, sizes = rows * outer * inner, (width, outer, size, inner, terms)
            spectrum, mixed = workspace.take("spectra", field.device, 2, lines * width * terms)
            native.launch(field, "line_dft", rows, sizes, False, False, there, field, spectrum)
            mix(lines, spectrum, mixed)
            native.launch(field, "line_dft", rows, sizes, True, index > 0, back, mixed, result)
        return result


@functools.lru_cache(maxsize=16)
def _line_waves(axis: Modes, device: torch.device) -> tuple[Tensor, ...]:
    """The `matrix` of LineDftArgs for each direction, and a factor for each mode."""
    waves = _waves(axis, 0, np.arange(axis.size))
    matrix = np.stack([waves.real, waves.imag], axis=1).reshape(-1, axis.size)
    tables = (_in_blocks(matrix.T), _in_blocks(matrix), _mirror_counts(axis) / axis.size)
    return tuple(_uploaded(table, device) for table in tables)


def _in_blocks(matrix: NDArray[Any]) -> NDArray[Any]:
    """In the order of `read_block` in csrc/cuda/slices.cuh, 32 columns at a time."""
    padded = np.pad(matrix, [(0, -size % 32) for size in matrix.shape])
    # A row is (slice, place in a quad, lane % 4). A column is (run, block, lane / 4 % 2, lane / 8).
    return padded.reshape(len(padded) // 16, 4, 4, -1, 4, 2, 4).transpose(3, 0, 4, 6, 5, 2, 1)


def _mirror_counts(axis: Modes) -> NDArray[Any]:
    """Only the real part is kept, so a mode that stands for its mirror image too counts twice."""
    return np.where(2 * axis.indices(0) % axis.size == 0, 1, 2)


def cuda_ways(
    axes: Sequence[Modes], device: torch.device
) -> dict[str, type[Truncated | ByCufft | ByLines]]:
    """The ways that can serve these axes, by name. The likely fastest comes first."""
    if isinstance(axes[0], Alone):
        return {"lines": ByLines} if all(axis.kept <= _MOST_LINE_MODES for axis in axes) else {}
    plane = _Plane.of(axes)
    if not plane.fits:
        return {"cuFFT": ByCufft}
    # Times are counted in passes over the field. cuFFT reads and writes it for each axis, each way,
    # and torch copies the spectrum in between.
    plain = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    arithmetic = plane.products * (_VALUES_A_PLAIN_PRODUCT if plain else _VALUES_A_PRODUCT)
    one_way = max(plane.points + 2 * plane.modes, arithmetic)
    if 2 * one_way / plane.points < 4 * len(axes) + 2:
        return {"truncated": Truncated, "cuFFT": ByCufft}
    return {"cuFFT": ByCufft, "truncated": Truncated}
