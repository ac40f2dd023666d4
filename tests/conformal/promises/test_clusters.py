"""Samples in clusters, whether they are named or found."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import cpfast
from calibration_ways import every_way, streamed

pytestmark = pytest.mark.filterwarnings("ignore:.*infinite")

GUARANTEES = {
    "cell": {},
    "joint": {"guarantee": "joint", "over": 2},
    "fraction": {"guarantee": "fraction", "fraction": 0.6, "over": 2},
    "l2": {"guarantee": "l2", "over": 2},
    "average": {"guarantee": "average", "over": 2},
}
each_guarantee = pytest.mark.parametrize("name", GUARANTEES)


def pools(name, errors):
    """[n, groups, parts] for errors [n, 2, 5]."""
    return {
        "cell": errors.reshape(len(errors), -1, 1),
        "joint": errors.max(2, keepdims=True),
        "fraction": np.sort(errors, 2)[..., 2:3],
        "l2": np.sqrt(np.square(errors).sum(2, keepdims=True)),
        "average": errors,
    }[name]


def by_fractions(pool, clusters, alpha):
    """The least score at which the weight reaches 1 − α, for one group's [n, parts]."""
    rows = [(own[~np.isnan(own)], label) for own, label in zip(pool, clusters, strict=True)]
    sizes, reached = Counter(label for own, label in rows if len(own)), 0
    for score, share in sorted((x, len(own) * sizes[label]) for own, label in rows for x in own):
        reached += Fraction(1, share * (len(sizes) + 1))
        if reached >= 1 - Fraction(str(alpha)):
            return score
    return np.inf if sizes else np.nan


def expected(name, errors, clusters, alpha):
    return [by_fractions(own, clusters, alpha) for own in pools(name, errors).swapaxes(0, 1)]


def clustered(sizes, seed=0):
    rng = np.random.default_rng(seed)
    clusters = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    truth = rng.normal(size=(len(sizes), 2, 5))[clusters]
    return truth + 0.3 * rng.normal(size=truth.shape), clusters


@each_guarantee
@pytest.mark.parametrize(
    "sizes", [[3] * 12, [1, 2, 7, 3, 1, 5, 4, 1, 2, 2, 6]], ids=["even", "uneven"]
)
def test_every_way_gives_the_weighted_quantile(name, sizes, tmp_path):
    truth, clusters = clustered(sizes)
    labels = np.array([f"run {label}" for label in clusters])
    for band in every_way(0 * truth, truth, 0.25, tmp_path, clusters=labels, **GUARANTEES[name]):
        np.testing.assert_allclose(band.radius.ravel(), expected(name, abs(truth), clusters, 0.25))
        assert "for a sample of a new cluster" in repr(band)
        assert (band.samples == len(sizes)).all()


@given(st.lists(st.integers(1, 5), min_size=2, max_size=14), st.integers(0, 99), st.booleans())
def test_missing_truths_and_ties_leave_their_weight_to_the_rest_of_the_cluster(sizes, seed, pooled):
    truth, clusters = clustered(sizes, seed)
    truth = truth.round(1)
    truth[1:][np.random.default_rng(seed).random(truth[1:].shape) < 0.3] = np.nan
    name, more = ("average", {"gaps": "observed"}) if pooled else ("cell", {})
    band = cpfast.calibrate(
        np.zeros_like(truth), truth, 0.3, clusters=clusters, **GUARANTEES[name], **more
    )
    np.testing.assert_array_equal(band.radius.ravel(), expected(name, abs(truth), clusters, 0.3))


def test_each_back_end_agrees(backend):
    truth, clusters = clustered([1, 2, 7, 3, 1, 5, 4])
    given = torch.from_numpy(truth).to(backend.device)
    radius = cpfast.calibrate(0 * given, given, 0.3, clusters=clusters).radius.cpu()
    np.testing.assert_array_equal(radius.ravel(), expected("cell", abs(truth), clusters, 0.3))


@each_guarantee
def test_leaving_each_cluster_out_covers_at_least_the_level(name):
    truth, clusters = clustered([1, 9, 2, 1, 6, 3, 1, 4, 2, 12])
    truth *= np.bincount(clusters)[clusters, None, None] ** -1.0  # Large clusters are easy.

    def coverage(grouped):
        for label in range(10):
            rest, own = truth[clusters != label], truth[clusters == label]
            more = {"clusters": clusters[clusters != label]} if grouped else {}
            band = cpfast.calibrate(0 * rest, rest, 0.3, **more, **GUARANTEES[name])
            yield band.contains(0 * own, own).mean()

    assert 0.7 - 1e-12 <= np.mean([*coverage(True)]) <= 0.85
    assert np.mean([*coverage(False)]) < 0.68


def test_strata_and_split_tails_weigh_their_own_samples(tmp_path):
    truth, clusters = clustered([2, 5, 3, 4, 6, 3] * 3)
    strata = np.arange(len(truth)) % 2
    options = {"clusters": clusters, "strata": strata, "tails": "split"}
    for band in every_way(0 * truth, truth, 0.4, tmp_path, **options):
        for label in (0, 1):
            own = strata == label
            for sign, radii in ((-1, band.radius_below), (1, band.radius_above)):
                wanted = expected("cell", sign * truth[own], clusters[own], 0.2)
                np.testing.assert_array_equal(radii[label].ravel(), wanted)


@pytest.mark.parametrize("name", ["joint", "average"])
def test_meshes_come_in_clusters_too(name, tmp_path):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(8), [1, 3, 2, 4, 1, 2, 2, 5])
    truth = [rng.random(size) for size in rng.integers(3, 7, len(clusters))]
    pool = [mesh if name == "average" else mesh.max(keepdims=True) for mesh in truth]
    for band in every_way(
        [0 * x for x in truth], truth, 0.3, tmp_path, guarantee=name, clusters=clusters
    ):
        assert band.radius == by_fractions(pool, clusters, 0.3)


def test_fields_together_share_alpha_among_them():
    truth, clusters = clustered([1, 2, 3] * 5)
    fields = {"u": truth, "v": 2 * truth[::-1]}
    options = {"clusters": clusters, "together": True, **GUARANTEES["joint"]}
    bands = cpfast.calibrate({key: 0 * x for key, x in fields.items()}, fields, 0.4, **options)
    for key, own in fields.items():
        np.testing.assert_array_equal(
            bands[key].radius.ravel(), expected("joint", abs(own), clusters, 0.2)
        )


def test_a_confidence_holds_over_clusters():
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    truth = rng.random((60, 2000))[clusters]  # Each cell is one calibration set.
    own, ignored = (
        cpfast.calibrate(0 * truth, truth, 0.2, confidence=0.9, clusters=labels).radius
        for labels in (clusters, None)
    )
    assert np.isfinite(own).all()
    assert (own < 0.8).mean() <= 0.1 < (ignored < 0.8).mean()


def test_a_shifted_band_with_equal_ratios_is_the_plain_one():
    truth, clusters = clustered([1, 2, 4, 2, 1, 4, 8, 1, 2])
    shifted = cpfast.calibrate_shifted(0 * truth, truth, 0.3, ratio=np.ones(25), clusters=clusters)
    np.testing.assert_array_equal(
        shifted.at(1).radius.ravel(), expected("cell", abs(truth), clusters, 0.3)
    )
    assert "if no likelihood ratio is above 5" in repr(shifted.at(5))
    with pytest.raises(ValueError, match="one cluster have different ratios"):
        cpfast.calibrate_shifted(0 * truth, truth, ratio=np.arange(25), clusters=clusters)


DAYS = pd.date_range("2020-01-01", periods=10, freq="7D")
LABELS = {"dates": DAYS, "text": [*"abcdefghij"], "numbers": np.arange(10) + 500}


def twice(labels, dim="init"):
    values = np.random.default_rng(0).normal(size=(20, 3))
    return xr.DataArray(values, {dim: np.tile(labels, 2)}, (dim, "x"))


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_repeated_labels_are_clusters(labels, tmp_path):
    truth = twice(labels, "sample")
    with pytest.warns(UserWarning, match="at least 19 clusters.*share a date or a label"):
        assert np.isinf(cpfast.calibrate(0 * truth, truth).radius).all()
    wanted = [by_fractions(x[:, None], [*range(10)] * 2, 0.25) for x in abs(truth.values.T)]
    table = truth.to_pandas()
    for band in (
        *every_way(0 * truth, truth, 0.25, tmp_path),
        cpfast.calibrate(0 * table, table, 0.25),
    ):
        np.testing.assert_array_equal(band.radius, wanted)
    apart = cpfast.calibrate(0 * truth, truth, clusters=np.arange(20))
    np.testing.assert_array_equal(apart.radius, abs(truth).max("sample"))


def test_members_stacked_with_their_starts_are_clusters():
    values = np.random.default_rng(0).normal(size=(10, 4, 3))
    coords = {"case": [*"abcdefghij"], "member": np.arange(4)}
    truth = xr.DataArray(values, coords, ("case", "member", "x")).stack(sample=[*coords])
    assert "10 calibration clusters" in repr(cpfast.calibrate(0 * truth, truth, 0.25))


def test_batches_that_only_count_their_rows_are_no_clusters():
    calibrator = cpfast.Calibrator(max_samples=20)
    for batch in np.split(np.arange(1.0, 21)[:, None], 2):
        calibrator.update(pd.DataFrame(0 * batch), pd.DataFrame(batch))
    assert calibrator.band().radius.tolist() == [20]


def test_a_stream_that_finds_uneven_clusters_is_never_too_narrow():
    values, clusters = clustered([1, 2, 7, 3, 1, 5, 4, 1, 2, 2, 6])
    values[::4, 0, :2] = np.nan
    truth = xr.DataArray(values, {"sample": clusters + 1}, ("sample", "y", "x"))
    with pytest.warns(UserWarning, match="clusters of different sizes"):
        radius = streamed(0 * truth, truth, 0.3).radius.values.ravel()
    assert (radius >= expected("cell", abs(values), clusters, 0.3)).all()
    assert np.isfinite(radius).all()


def test_bad_clusters_are_refused_by_name():
    truth = twice(DAYS)
    for bad, message in (
        ([1, 2], "clusters has shape"),
        ("rn", "no coordinate"),
        ([None] * 20, "clusters has the missing"),
    ):
        with pytest.raises(ValueError, match=message):
            cpfast.calibrate(0 * truth, truth, clusters=bad)
    calibrator = cpfast.Calibrator(max_samples=50).update(0 * truth, truth, clusters="init")
    with pytest.raises(ValueError, match="came with clusters="):
        calibrator.update(0 * truth, truth)
    assert calibrator.samples == 20
