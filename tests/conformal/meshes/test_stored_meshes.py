"""Meshes that are read a few at a time give the results of lists in memory."""

import weakref
from collections.abc import Sequence

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import cpfast
from mesh_support import GUARANTEES, draw, observed, oracle_radius

SIZES = [50, 90, 30, 120, 70, 40, 80, 60, 20, 100, 10, 110]


class Reading(Sequence):
    """It notes the most meshes that were ever in memory at once."""

    def __init__(self, meshes):
        self.meshes, self.given, self.most = meshes, [], 0

    def __len__(self):
        return len(self.meshes)

    def __getitem__(self, index):
        self.given.append(weakref.ref(mesh := self.meshes[index].copy()))
        self.most = max(self.most, sum(ref() is not None for ref in self.given))
        return mesh


@pytest.fixture(params=["sequence", "memory map", "hdf5"])
def store(request, tmp_path):
    def stored(name, meshes):
        if request.param == "sequence":
            return Reading(meshes)
        if request.param == "hdf5":
            return [file.create_dataset(f"{name}{i}", data=x) for i, x in enumerate(meshes)]
        for i, mesh in enumerate(meshes):
            np.save(tmp_path / f"{name}{i}.npy", mesh)
        return [np.load(tmp_path / f"{name}{i}.npy", "r") for i in range(len(meshes))]

    with h5py.File(tmp_path / "meshes.h5", "w") as file:
        yield lambda arrays: {name: stored(name, meshes) for name, meshes in arrays.items()}


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_a_budget_changes_nothing(guarantee, store):
    arrays = draw(np.random.default_rng(0), SIZES, (2,), gaps=0.1)
    if guarantee == "joint":
        del arrays["weights"]
    options = {"alpha": 0.25, "guarantee": guarantee, **GUARANTEES[guarantee]}
    stored, band = store(arrays), cpfast.calibrate(**arrays, **options)
    budget = "200kB" if guarantee == "average" else "40kB"
    for limit in (None, budget):
        assert_array_equal(
            cpfast.calibrate(**stored, **options, max_memory=limit).radius, band.radius
        )
        found, wanted = band.evaluate(**stored, max_memory=limit), band.evaluate(**arrays)
        assert_allclose([found.coverage, found.mean_width], [wanted.coverage, wanted.mean_width])
    if guarantee != "average":  # Its oracle is slow for so many points.
        assert_allclose(band.radius.item(), oracle_radius(guarantee, 0.25, observed(arrays)))


def test_few_meshes_are_in_memory_at_once():
    rng = np.random.default_rng(0)
    pred, truth = (Reading([*rng.normal(size=(40, 1000))]) for _ in range(2))
    band = cpfast.calibrate(pred, truth, guarantee="joint", max_memory="200kB")
    band.evaluate(pred, truth, max_memory="200kB")
    assert truth.most * 16_000 <= 200_000
    assert "meshes" in repr(band)
    with pytest.raises(ValueError, match=r"one mesh.*more than max_memory"):
        cpfast.calibrate(pred, truth, guarantee="joint", max_memory="10kB")


@pytest.mark.parametrize("guarantee", ["joint", "average"])
def test_with_strata_clusters_members_and_fields(guarantee):
    rng = np.random.default_rng(0)
    stacks, truth = ([rng.normal(size=(*m, n)) for n in SIZES * 2] for m in ([3], []))
    options = {"strata": np.arange(24) % 2, "clusters": np.arange(24) // 3, "guarantee": guarantee}

    def radii(wrap, **more):
        pred = cpfast.Members({"u": wrap(stacks), "v": wrap(stacks[::-1])})
        fields = {"u": wrap(truth), "v": wrap(truth[::-1])}
        together = guarantee == "joint"
        return cpfast.calibrate(pred, fields, 0.4, together=together, **options, **more).radius

    assert_equal(radii(Reading, max_memory="20kB" if guarantee == "joint" else "2MB"), radii(list))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mesh: mesh[1:], "mesh 7.*must be equal"),
        (lambda mesh: mesh.astype("f8"), "mesh 7.*float64"),
    ],
)
def test_a_bad_mesh_is_named(spoil, message):
    pred = [np.zeros(n, "f4") for n in SIZES]
    truth = [*pred[:7], spoil(pred[7]), *pred[8:]]
    with pytest.raises(ValueError, match=message):
        cpfast.calibrate(Reading(pred), Reading(truth), guarantee="joint", max_memory="5kB")
    with pytest.raises(ValueError, match="12 samples but truth has 11"):
        cpfast.calibrate(Reading(pred), Reading(pred[1:]), guarantee="joint")
