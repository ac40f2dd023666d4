"""Ensembles of meshes, against their means and spreads worked out by hand."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import cpfast
from cpfast import Members
from mesh_support import GUARANTEES, observed, oracle_radius

SIZES = [5, 9, 3, 12, 7, 4, 4, 8, 6]


def ensembles(sizes=SIZES, rest=(2,)):
    """The members coincide at each mesh's first point."""
    rng = np.random.default_rng(0)
    stacks = [rng.normal(size=(4, n, *rest)) for n in sizes]
    for stack in stacks:
        stack[:, 0] = stack[0, 0]
    return stacks, [rng.normal(size=(n, *rest)) for n in sizes]


def by_hand(stacks):
    spreads = [stack.std(0, ddof=1) for stack in stacks]
    for spread in spreads:
        spread[0] = spread.mean(0)
    return {"pred": [stack.mean(0) for stack in stacks], "scale": spreads}


@pytest.mark.parametrize("guarantee", GUARANTEES)
def test_members_are_their_mean_scaled_by_their_spread(guarantee):
    stacks, truth = ensembles()
    options = {"guarantee": guarantee, **GUARANTEES[guarantee]}
    band = cpfast.calibrate(Members(stacks), truth, 0.3, **options)
    expected = oracle_radius(guarantee, 0.3, observed(by_hand(stacks) | {"truth": truth}))
    assert_allclose(band.radius.item(), expected)
    calibrator = cpfast.Calibrator(0.3, max_samples=9, meshes=True, **options)
    for i in range(9):
        calibrator.update(Members(stacks)[i : i + 1], truth[i : i + 1])
    assert_allclose(calibrator.band().radius.item(), expected)


def test_bounds_through_a_file_a_module_and_for_one_mesh(tmp_path):
    stacks, truth = ensembles()
    cpfast.calibrate(Members(stacks), truth, 0.3, guarantee="average").save(tmp_path / "band.h5")
    band, hand = cpfast.Band.load(tmp_path / "band.h5"), by_hand(stacks)
    uppers = [mean + band.radius * std for mean, std in zip(*hand.values(), strict=True)]
    for found, wanted in zip(band.interval(Members(stacks))[1], uppers, strict=True):
        assert_allclose(found, wanted)
    assert_allclose(band.interval(Members(stacks)[3])[1], uppers[3])
    assert isinstance(band.interval(Members(stacks)[5:7])[1], list)  # These have one size.
    assert_allclose(band.as_module()(torch.tensor(stacks[3])[None])[1][0], uppers[3])


@pytest.mark.parametrize("options", [{}, {"period": 7.0}, {"score": "log"}])
def test_every_layout_of_members_gives_one_band(options):
    def radius(members, truth, **more):
        return cpfast.calibrate(members, truth, 0.3, guarantee="joint", **options, **more).radius

    for sizes in (SIZES, [6] * 9):
        stacks, truth = ([np.exp(x) for x in own] for own in ensembles(sizes))
        layouts = [
            Members([np.moveaxis(stack, 0, -1) for stack in stacks], axis=-1),
            Members([[stack[i] for stack in stacks] for i in range(4)], axis=0),
            Members([*map(torch.tensor, stacks)]),
        ]
        for members in layouts:
            assert_allclose(
                radius(members, truth, meshes=True), radius(Members(stacks), truth, meshes=True)
            )


def test_lists_of_one_size_become_meshes_in_a_stream():
    stacks, truth = ensembles()
    varied = [stack[:, 1:] for stack in stacks], [mesh[1:] for mesh in truth]
    calibrator = cpfast.Calibrator(0.3, max_samples=9, guarantee="joint")
    for stack, mesh in zip(*varied, strict=True):
        calibrator.update(Members([stack]), [mesh])
    whole = cpfast.calibrate(Members(varied[0]), varied[1], 0.3, guarantee="joint")
    assert_array_equal(calibrator.band().radius, whole.radius)
    calibrator = cpfast.Calibrator(0.3, max_samples=9, guarantee="joint")
    with pytest.raises(ValueError, match=r"Calibrator\(meshes=True\)"):
        calibrator.update(Members(stacks[:1]), truth[:1]).update(Members(stacks[1:]), truth[1:])


@pytest.mark.parametrize("index", [slice(1, 4), [1, 2, 3], np.isin(range(9), [1, 2, 3])])
def test_an_index_chooses_meshes(index):
    stacks, truth = ensembles()
    chosen = [
        [mesh[0] for mesh in Members(stacks)[index].array],
        [mesh[0] for mesh in Members({"u": stacks})[index].array["u"]],
        cpfast.Forecast(truth, truth, 4)[index].std,
        cpfast.Quantiles(truth, truth)[index].upper,
    ]
    assert [[*map(len, meshes)] for meshes in chosen] == [SIZES[1:4]] * 4


def test_meshes_with_other_numbers_of_members_are_refused():
    stacks, _ = ensembles()
    with pytest.raises(ValueError, match=r"\[members, points, \*rest\]"):
        Members([stack.swapaxes(0, 1) for stack in stacks])


def test_exactly_the_promised_share_is_covered_when_each_is_left_out():
    stacks, truth = ensembles()
    members, held = Members(stacks), 0
    for i in range(9):
        others = [j for j in range(9) if j != i]
        band = cpfast.calibrate(
            members[others], [truth[j] for j in others], 0.25, guarantee="joint"
        )
        held += band.contains(members[[i]], [truth[i]]).item()
    assert held == 7  # ⌈9 × 0.75⌉
