"""Back ends, awkward inputs and NumPy oracles for the tests of kernels and bands."""

import functools
import importlib
import math
import os
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from cpfast.kernels import ScoreKind, Source, _cpu, backends
from interpreter import BUILT, Interpreter, listings, why_absent

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
PATTERNS = ["normal", "ties", "ascending", "descending", "constant", "special", "infinite", "bits"]


def emulator():
    if not list(BUILT.glob("_emulated*")):
        pytest.skip("the emulator is not built; `make test` builds it")
    if str(BUILT) not in sys.path:
        sys.path.append(str(BUILT))
    return importlib.import_module("_emulated")


def machine_code(architecture):
    return pytest.skip(reason) if (reason := why_absent(architecture)) else listings()[architecture]


@functools.cache
def interpreted_module(architecture):
    return Interpreter(machine_code(architecture))


def emulated_module():
    """The emulator, or the interpreter where CPFAST_TEST_MACHINE_CODE names an architecture."""
    architecture = os.environ.get("CPFAST_TEST_MACHINE_CODE")
    return interpreted_module(int(architecture)) if architecture else emulator()


def backend_params(slow=()):
    supported = _cpu.instruction_sets()
    isas = ("baseline", "avx2", "avx512") if "baseline" in supported else supported
    marks = {
        isa: [pytest.mark.skipif(isa not in supported, reason=f"this processor has no {isa}")]
        for isa in isas
    }
    marks |= {"reference": [], "emulated": [pytest.mark.emulated], "cuda": [pytest.mark.cuda]}
    for name in slow:
        marks[name].append(pytest.mark.slow)
    return [
        pytest.param(name, marks=own, id=f"cpu-{name}" if name in isas else name)
        for name, own in marks.items()
    ]


def slow_on(*names):
    """Marks a test that takes the `backend` fixture as slow, on these back ends alone."""
    return pytest.mark.parametrize("backend", backend_params(names), indirect=True)


@dataclass
class Backend:
    name: str
    device: str
    module: object
    choices: dict

    @classmethod
    def named(cls, name):
        if name == "reference":
            return cls(name, "cpu", None, {"reference": True})
        if name == "emulated":
            return cls(name, "cpu", emulated_module(), {"emulator": emulated_module()})
        if name == "cuda":
            assert backends.why_unusable(0) is None
            return cls(name, "cuda", backends.cuda_module(), {})
        return cls(name, "cpu", _cpu, {"isa": name})

    def forced(self, **more):
        return backends.forced(**self.choices, **more)

    def algorithms(self, operation):
        return ["auto", *(self.module.algorithms().get(operation, []) if self.module else [])]

    def put(self, value):
        """On this back end's device, with the same strides and offset."""
        if isinstance(value, tuple):
            return type(value)(*map(self.put, value))
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if not torch.is_tensor(value) or self.device == "cpu":
            return value
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())


def values(rng, shape, pattern, dtype=torch.float32):
    size = math.prod(shape)
    array = rng.normal(size=size)
    if pattern == "ties":
        array = rng.integers(-2, 3, size).astype(float)
    elif pattern in ("ascending", "descending"):
        array = np.sort(array)[:: 1 if pattern == "ascending" else -1].copy()
    elif pattern == "constant":
        array[:] = 0.25
    elif pattern == "infinite":
        array[rng.random(size) < 0.999] = np.inf
    elif pattern == "special":
        limits = torch.finfo(dtype)
        odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, limits.max, limits.min, limits.tiny / 4]
        array = np.where(rng.random(size) < 0.3, rng.choice(odd, size), array)
    elif pattern == "bits":
        raw = rng.integers(0, 256, size * dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(raw).view(dtype).reshape(shape)
    return torch.from_numpy(array).to(dtype).reshape(shape)


def laid_out(rng, matrix, layouts=("dense", "dense", "padded", "columns", "stepped")):
    """The same matrix with other strides, and an offset that no vector is aligned to."""
    rows, cols = matrix.shape
    layout = rng.choice(layouts)
    if layout == "padded":
        return matrix.new_zeros(rows, cols + 3)[:, 1 : cols + 1].copy_(matrix)
    if layout == "stepped":
        return matrix.new_zeros(rows, 2 * cols)[:, ::2].copy_(matrix)
    if layout == "broadcast":
        return matrix[:1].expand(rows, cols)
    return matrix.T.contiguous().T if layout == "columns" else matrix


def random_source(rng, shape, score, pattern, dtype, *, scaled=False, masked=False, mixed=False):
    def operand(pattern):
        own = DTYPES[rng.integers(4)] if mixed else dtype
        return values(rng, shape, pattern, own)

    rough = pattern if pattern in ("special", "bits", "ties") else "constant"
    shared = ("dense", "padded", "broadcast", "columns")
    has_pred = score != ScoreKind.VALUE
    return Source(
        score,
        laid_out(rng, operand(pattern)),
        laid_out(rng, operand(rough)) if has_pred else None,
        laid_out(rng, operand(rough)) if score == ScoreKind.INTERVAL else None,
        laid_out(rng, operand(rough).abs(), shared) if scaled and has_pred else None,
        laid_out(rng, torch.from_numpy(rng.random(shape) < 0.7), shared) if masked else None,
    )


def sizes(most):
    """Any size, with extra weight on those next to a vector's or a tile's."""
    edges = [size + d for size in (8, 16, 32, 64, 128, 256, 1024) for d in (-1, 0, 1)]
    return st.integers(1, most) | st.sampled_from([1, *(size for size in edges if size <= most)])


@st.composite
def sources(draw, rows=140, cols=70, scores=tuple(ScoreKind)):
    """(source, group): the group divides the columns."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (draw(sizes(rows)), draw(sizes(cols)))
    group = draw(st.sampled_from([g for g in range(shape[1], 0, -1) if shape[1] % g == 0]))
    choices = (draw(st.sampled_from(each)) for each in (scores, PATTERNS, DTYPES))
    flags = {name: draw(st.booleans()) for name in ("scaled", "masked")}
    return random_source(rng, shape, *choices, **flags, mixed=draw(st.integers(0, 4)) == 4), group


def as_numpy(tensor, dtype=None):
    if tensor is None or isinstance(tensor, np.ndarray | np.generic):
        return tensor
    tensor = tensor.cpu()
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    with np.errstate(invalid="ignore"):
        return array if dtype is None else array.astype(dtype)


def numpy_scores(source):
    wide = any(each is not None and each.dtype == torch.float64 for each in source.operands)
    dtype = np.float64 if wide else np.float32
    truth, pred, upper, scale = (as_numpy(each, dtype) for each in source.operands[:4])
    with np.errstate(all="ignore"):
        result = {
            ScoreKind.VALUE: lambda: truth.copy(),
            ScoreKind.ABSOLUTE: lambda: np.abs(truth - pred),
            ScoreKind.ABOVE: lambda: truth - pred,
            ScoreKind.BELOW: lambda: pred - truth,
            ScoreKind.INTERVAL: lambda: np.maximum(pred - truth, truth - upper),
        }[source.score]()
        if scale is not None:
            result = np.divide(result, scale, out=np.zeros_like(result), where=result != 0)
    for forecast in (pred, upper, scale):
        if forecast is not None:
            result[~np.isfinite(forecast)] = np.inf
    result[result == 0] = 0
    result[np.isnan(truth)] = np.nan
    if source.mask is not None:
        result[~as_numpy(source.mask)] = np.nan
    return result


def order_statistic(pool, rank_of, weights=None):
    """The value and total weight of a flat pool, by a sort."""
    observed = ~np.isnan(pool)
    weights = np.ones(len(pool), np.int64) if weights is None else weights
    order = np.argsort(pool[observed])
    reached = np.cumsum(weights[observed][order])
    if len(order) == 0:
        return np.nan, 0
    rank = rank_of(int(reached[-1]))
    value = np.inf if rank > reached[-1] else pool[observed][order][np.searchsorted(reached, rank)]
    return value, reached[-1]


def assert_same_bits(actual, expected):
    """Equal, zeros' signs included. Any NaN equals any other."""
    actual = as_numpy(actual)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )
