import math
import shutil
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cpfast
from cpfast import Calibrator, Quantiles, calibrate
from cpfast.conformal.guarantees import pool
from kernel_support import slow_on, values

pytestmark = pytest.mark.filterwarnings("ignore:.*needs at least")

GUARANTEES = ["cell", "joint", "fraction", "average", "l2"]
FIXTURE = Path(__file__).parents[2] / "fixtures" / "calibrator-v1.h5"


def assert_same(found, expected):
    assert repr(found) == repr(expected)
    for name in ("radius_below", "radius_above", "samples"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype)
        ours, theirs = (torch.as_tensor(each).cpu().numpy() for each in (ours, theirs))
        np.testing.assert_array_equal(ours, theirs)


def errors(n, *field, seed=0):
    return np.random.default_rng(seed).normal(size=(2, n, *field)).astype(np.float32)


def random_case(rng, guarantee, put):
    """The options, and a function from sample indices to the arguments for those samples."""
    n, field = int(rng.integers(1, 70)), (int(rng.integers(1, 4)), int(rng.integers(1, 20)))
    shape, dtype = (n, *field), [torch.float32, torch.float64, torch.float16][rng.integers(3)]
    pattern = rng.choice(["normal", "normal", "ties", "special", "ascending"])
    pred, truth = (values(rng, shape, pattern, dtype) for _ in range(2))
    truth[0, 0, 0] = 1.0
    options, arrays = {"guarantee": guarantee}, {"truth": truth}
    if guarantee != "cell":
        options |= {"over": [None, 1, 2][rng.integers(3)], "gaps": "observed"}
    if guarantee != "l2":
        options["tails"] = str(rng.choice(["symmetric", "split", "lower", "upper"]))
    if guarantee == "fraction":
        options["fraction"] = 0.7
    if guarantee not in ("cell", "joint") and rng.random() < 0.5:
        options["weights"] = rng.uniform(0.01, 3, field)
    if rng.random() < 0.4:
        arrays["scale"] = torch.from_numpy(rng.uniform(0, 2, shape)).to(dtype)
    mask = torch.from_numpy(rng.random(shape) < 0.7)
    mask[0, 0, 0] = True
    if (kind := rng.integers(3)) == 1:
        options["mask"] = mask[0]
    elif kind == 2:
        arrays["mask"] = mask
    paired = guarantee != "l2" and rng.random() < 0.3

    def arguments(rows):
        lower = put(pred[rows])
        taken = {name: put(array[rows]) for name, array in arrays.items()}
        return taken | {"pred": Quantiles(lower, lower + 1) if paired else lower}

    return n, options, arguments


@slow_on("emulated", "cuda")
@pytest.mark.parametrize("guarantee", GUARANTEES)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_any_batching_order_and_merge_tree_gives_the_band_of_calibrate(backend, guarantee, seed):
    rng = np.random.default_rng(seed)
    n, options, arguments = random_case(rng, guarantee, backend.put)
    alphas = [0.02, 0.1, float(rng.choice([0.3, 0.55, 0.9]))]
    limit = n + int(rng.choice([0, 0, 13]))
    parts = [Calibrator(alphas, max_samples=limit, **options) for _ in range(rng.integers(1, 5))]
    for rows in np.split(rng.permutation(n), np.sort(rng.integers(0, n, 5))):
        if len(rows):
            parts[rng.integers(len(parts))].update(**arguments(rows))
    while len(parts) > 1:
        other = parts.pop(rng.integers(len(parts)))
        parts[rng.integers(len(parts))].merge(other)
    assert parts[0].samples == n
    expected = calibrate(**arguments(np.arange(n)), alpha=alphas, **options)
    for found, band in zip(parts[0].band(), expected, strict=True):
        assert_same(found, band)


@pytest.mark.parametrize(
    ("alpha", "n"), [(0.05, 159), (0.05, 179), (0.1, 79), (0.5, 33), (0.01, 5)]
)
def test_the_state_is_small_and_just_deep_enough(alpha, n):
    pred, truth = errors(n, 50)
    calibrator = Calibrator(alpha, max_samples=n)
    for i in range(n):
        calibrator.update(pred[i : i + 1], truth[i : i + 1])
    ordered = np.sort(np.vstack([abs(pred - truth), np.full((1, 50), np.inf)]), axis=0)
    rank = math.ceil((n + 1) * (1 - Fraction(str(alpha))))
    np.testing.assert_array_equal(calibrator.band().radius, ordered[rank - 1])
    assert calibrator.nbytes <= 50 * (4 * 8 * math.ceil((alpha * n + 1) / 8) + 8)


def test_the_pool_keeps_only_its_top_though_samples_differ_in_what_is_observed():
    pred, truth = errors(400, 300)
    truth[np.random.default_rng(1).random(truth.shape) < np.linspace(0, 0.6, 400)[:, None]] = np.nan
    calibrator = Calibrator(0.05, max_samples=400, guarantee="average", gaps="observed")
    for i in range(0, 400, 7):
        calibrator.update(pred[i : i + 7], truth[i : i + 7])
    assert_same(calibrator.band(), calibrate(pred, truth, guarantee="average", gaps="observed"))
    assert calibrator.nbytes < 12 * 0.05 * truth.size + 8 * 401


def test_a_refused_batch_or_merge_loses_nothing():
    pred, truth = errors(30, 4, 3)
    calibrator = Calibrator(0.1, max_samples=30)
    with pytest.raises(ValueError, match="max_samples = 30"):
        calibrator.update(*errors(31, 5))
    with pytest.raises(ValueError, match="no samples yet"):
        calibrator.band()
    early = calibrator.update(pred[:20], truth[:20]).band()
    rest = pred[20:], truth[20:]

    def other(alpha=0.1, **options):
        return Calibrator(alpha, **{"max_samples": 30} | options).update(*rest)

    refusals = {
        "20 samples and 11 more": lambda: calibrator.update(pred[19:], truth[19:]),
        r"field.* \(3, 4\).*\(4, 3\)": lambda: calibrator.update(*errors(2, 3, 4)),
        "precision is float64": lambda: calibrator.update(rest[0].astype(float), rest[1]),
        "came without a scale": lambda: calibrator.update(*rest, scale=2.0),
        "pred is Quantiles": lambda: calibrator.update(Quantiles(rest[0], rest[0]), rest[1]),
        "mask without a sample axis": lambda: calibrator.update(*rest, mask=np.eye(4, 3)),
        "alpha is 1/5": lambda: calibrator.merge(other(0.2)),
        "max_samples is 40": lambda: calibrator.merge(other(max_samples=40)),
        "guarantee is joint": lambda: calibrator.merge(other(guarantee="joint")),
        "checksum": lambda: calibrator.merge(other(mask=np.eye(4, 3))),
        "20 samples and 20 more": lambda: calibrator.merge(other().update(*rest)),
        "count twice": lambda: calibrator.merge(calibrator),
    }
    for message, refused in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            refused()
    assert_same(calibrator.update(*rest).band(), calibrate(pred, truth, 0.1))
    assert_same(early, calibrate(pred[:20], truth[:20], 0.1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_samples": 0}, "at least 1"),
        ({"max_samples": 2**31}, "limit"),
        ({"guarantee": "all"}, "one of"),
        ({"over": 1}, "no meaning"),
        ({"fit_scale": "lead"}, "cpfast.fit_scale"),
    ],
)
def test_bad_options_are_refused_before_any_batch(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Calibrator(**{"max_samples": 10} | options)


def test_a_state_that_no_machine_holds_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        Calibrator(0.5, max_samples=2**30).update(*errors(1, 2**20))


def test_a_mask_given_with_the_batches_stays_with_the_band():
    pred, truth = errors(30, 4, 3)
    mask = np.eye(4, 3, dtype=bool)
    filled = Calibrator(max_samples=30, guarantee="joint")
    filled.update(pred[:9], truth[:9], mask=mask).update(pred[9:], truth[9:], mask=mask)
    band = Calibrator(max_samples=30, guarantee="joint").merge(filled).band()
    assert_same(band, calibrate(pred, truth, guarantee="joint", mask=mask))
    np.testing.assert_array_equal(np.isnan(band.interval(pred[0])[0]), ~mask)


def test_an_update_that_stops_halfway_gives_no_band(monkeypatch):
    calibrator = Calibrator(max_samples=60).update(*errors(30, 3))

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cpfast.kernels, "keep_largest", interrupted)
    with pytest.raises(KeyboardInterrupt):
        calibrator.update(*errors(30, 3))
    with pytest.raises(ValueError, match="interrupted halfway"):
        calibrator.band()


@pytest.mark.parametrize("guarantee", GUARANTEES)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32))
def test_a_saved_state_resumes(tmp_path, guarantee, seed):
    rng = np.random.default_rng(seed)
    n, options, arguments = random_case(rng, guarantee, lambda tensor: tensor.numpy())
    calibrator = Calibrator(0.2, max_samples=n, **options)
    for rows in np.array_split(np.arange(n), min(n, 2)):
        calibrator.save(tmp_path / "state.h5", overwrite=True)
        calibrator = Calibrator.load(tmp_path / "state.h5").update(**arguments(rows))
    assert_same(calibrator.band(), calibrate(**arguments(np.arange(n)), alpha=0.2, **options))


@pytest.mark.parametrize("method", ["profile", "std"])
def test_a_fitted_scale_streams_and_is_saved(tmp_path, method):
    pred, truth = errors(50, 2, 8, 8)

    def part(rows):
        return {"pred": pred[rows], "truth": truth[rows]} | (
            {"scale": abs(pred[rows])} if method == "std" else {}
        )

    fitted = cpfast.fit_scale(**part(slice(20)), method=method)
    calibrator = Calibrator(0.1, max_samples=30, guarantee="joint", fit_scale=fitted)
    with pytest.raises(ValueError, match="was fitted on 5 of these"):
        calibrator.update(**part(slice(15, 25)))
    calibrator.update(**part(slice(20, 33))).save(tmp_path / "state.h5")
    rest = Calibrator(0.1, max_samples=30, guarantee="joint", fit_scale=fitted)
    band = Calibrator.load(tmp_path / "state.h5").merge(rest.update(**part(slice(33, 50)))).band()
    expected = calibrate(**part(slice(20, 50)), alpha=0.1, guarantee="joint", fit_scale=fitted)
    assert_same(band, expected)
    assert (
        band.evaluate(**part(slice(20))).mean_width
        == expected.evaluate(**part(slice(20))).mean_width
    )
    with pytest.raises(ValueError, match="fit_scale is None"):
        calibrator.merge(Calibrator(0.1, max_samples=30, guarantee="joint"))


def test_version_1_opens():
    """The file has scores 1 to 5 in one cell, and ten times those in the other."""
    calibrator = Calibrator.load(FIXTURE)
    assert (calibrator.samples, calibrator.max_samples) == (5, 9)
    truth = np.arange(6, 10, dtype=np.float32)[:, None] * np.float32([1, 10])
    assert calibrator.update(0 * truth, truth).band().radius.tolist() == [8, 80]


def test_version_1_of_a_pool_opens():
    calibrator = Calibrator.load(FIXTURE.with_name("calibrator-average-v1.h5"))
    truth = np.arange(6, 10, dtype=np.float32)[:, None] * np.float32([1, 10])
    assert calibrator.update(0 * truth, truth).band().radius.tolist() == [70]


def test_newer_truncated_and_altered_files_are_refused(tmp_path):
    path = shutil.copy(FIXTURE, tmp_path / "state.h5")
    with h5py.File(path, "r+") as file:
        del file["state/kept.0"]
        file["state/kept.0"] = np.zeros((4, 2), np.float32)
    with pytest.raises(ValueError, match=r"damaged.*do not match"):
        Calibrator.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match="Upgrade"):
        Calibrator.load(path)
    path.write_bytes(FIXTURE.read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged"):
        Calibrator.load(path)


@pytest.mark.parametrize("over", [None, 2])
def test_a_pool_takes_a_large_batch_a_few_samples_at_a_time(monkeypatch, over):
    pred, truth, scale = np.random.default_rng(0).uniform(1, 2, (3, 200, 3, 10))
    given, options = {"scale": scale, "mask": pred > 1.1}, {"guarantee": "average", "over": over}
    options["gaps"] = "observed"
    sorted_at_once, prune = [], pool.Pool._prune

    def watched(self):
        sorted_at_once.append(sum(map(len, self._values)))
        prune(self)

    monkeypatch.setattr(pool, "_CPU_ENTRIES", 100)
    monkeypatch.setattr(pool.Pool, "_prune", watched)
    band = cpfast.Calibrator(max_samples=200, **options).update(pred, truth, **given).band()
    expected = cpfast.calibrate(pred, truth, **given, **options)
    np.testing.assert_array_equal(band.radius, expected.radius)
    assert max(sorted_at_once) < pred.size / 5
