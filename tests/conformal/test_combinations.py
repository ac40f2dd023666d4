"""Strata, several fields, parts and other grids, with meshes, ensembles, confidence and fits."""

import numpy as np
import pytest
from scipy import stats

import cpfast

RNG = np.random.default_rng(0)
LABELS = RNG.permutation(40) % 2
MESHES = [RNG.normal(size=(size, 2)) for size in [5] * 6 + [*RNG.integers(3, 9, 34)]]
ZEROS = [0 * each for each in MESHES]
AREAS = [RNG.uniform(1, 2, len(each)) for each in MESHES]
ENSEMBLE, TRUTH = RNG.normal(size=(40, 5, 2, 6)), RNG.normal(size=(40, 2, 6))


def of(label, samples):
    return [each for each, own in zip(samples, LABELS, strict=True) if own == label]


@pytest.mark.parametrize(
    ("options", "areas"), [({"guarantee": "joint"}, None), ({"guarantee": "average"}, AREAS)]
)
def test_meshes_in_strata(options, areas, tmp_path):
    band = cpfast.calibrate(ZEROS, MESHES, 0.2, strata=LABELS, weights=areas, over=1, **options)
    calibrator = cpfast.Calibrator(0.2, max_samples=40, over=1, **options)
    for rows in (slice(6), slice(6, 40)):  # The first batch has one size.
        calibrator.update(
            ZEROS[rows], MESHES[rows], strata=LABELS[rows], weights=areas and areas[rows]
        )
    calibrator.band().save(tmp_path / "band.h5")
    np.testing.assert_equal(cpfast.Band.load(tmp_path / "band.h5").radius, band.radius)
    upper = band.interval(ZEROS, strata=LABELS)[1]
    held = band.contains(ZEROS, MESHES, strata=LABELS, weights=areas)
    result = band.evaluate(ZEROS, MESHES, strata=LABELS, weights=areas)
    for label in (0, 1):
        data, weights = (of(label, ZEROS), of(label, MESHES)), areas and of(label, areas)
        own = cpfast.calibrate(*data, 0.2, weights=weights, over=1, **options)
        np.testing.assert_equal(of(label, upper), own.interval(data[0])[1])
        np.testing.assert_equal(of(label, held), [*own.contains(*data, weights=weights)])
        expected = own.evaluate(*data, weights=weights).coverage
        assert result.by_stratum[label].coverage == pytest.approx(expected)


def test_meshes_of_several_fields_hold_together():
    pred, truth = {"u": ZEROS, "p": 0 * TRUTH}, {"u": MESHES, "p": TRUTH}
    bands = cpfast.calibrate(pred, truth, 0.2, guarantee="joint", together=True)
    largest = {key: np.array([np.abs(x).max() for x in truth[key]])[:, None] for key in truth}
    zeros = dict.fromkeys(truth, np.zeros((40, 1)))
    expected = cpfast.calibrate(zeros, largest, 0.2, guarantee="joint", together=True)
    assert all(bands.radius[key].item() == expected.radius[key].item() for key in truth)
    assert bands.evaluate(pred, truth).coverage == expected.evaluate(zeros, largest).coverage
    assert [len(x) for x in bands.interval(pred)[0]["u"]] == [*map(len, MESHES)]


def test_a_band_on_meshes_has_parts_by_channel_alone():
    band = cpfast.calibrate(ZEROS, MESHES, 0.2, guarantee="average", weights=AREAS, over=1)
    pred, truth = ([each[:, 1] for each in meshes] for meshes in (ZEROS, MESHES))
    own = cpfast.calibrate(pred, truth, 0.2, guarantee="average", weights=AREAS)
    assert repr(band[:, 1]) == repr(own)
    np.testing.assert_equal(band[:, 1].interval(pred), own.interval(pred))
    pooled = cpfast.calibrate(ZEROS, MESHES, 0.2, guarantee="average", weights=AREAS)
    assert "no guarantee" in repr(pooled[:, 1])
    for refused in (lambda: band[:3], lambda: band.regrid((9, 2))):
        with pytest.raises((IndexError, ValueError), match="meshes"):
            refused()


def test_ensembles_in_strata_fields_parts_and_on_another_grid():
    members = cpfast.Members(ENSEMBLE)
    band = cpfast.calibrate({"u": members}, {"u": TRUTH}, 0.2, strata=LABELS)["u"]
    upper = band.interval(members, strata=LABELS)[1]
    own = cpfast.Members(ENSEMBLE[LABELS == 1])
    expected = cpfast.calibrate(own, TRUTH[LABELS == 1], 0.2).interval(own)[1]
    np.testing.assert_equal(upper[LABELS == 1], expected)
    part = band[1].interval(cpfast.Members(ENSEMBLE[:, :, 1]), strata=LABELS)[1]
    np.testing.assert_allclose(part, upper[:, 1])
    finer = band.regrid((2, 18)).interval(cpfast.Members(ENSEMBLE.repeat(3, -1)), strata=LABELS)[1]
    np.testing.assert_allclose(finer[..., 1::3], upper)
    fields = cpfast.calibrate(cpfast.Members({"u": ENSEMBLE}), {"u": TRUTH}, 0.2, strata=LABELS)
    np.testing.assert_equal(fields["u"].radius, band.radius)


@pytest.mark.parametrize("guarantee", ["cell", "joint"])
def test_confidence_is_for_each_stratum_and_stays_with_a_part(guarantee):
    options = {"guarantee": guarantee, "confidence": 0.9}
    band = cpfast.calibrate(0 * TRUTH, TRUTH, 0.3, strata=LABELS, **options)
    own = cpfast.calibrate(0 * TRUTH[:20], TRUTH[LABELS == 0], 0.3, **options)
    np.testing.assert_equal(band.radius[0], own.radius)
    assert "90% confidence" in repr(band[0])
    assert "confidence" not in repr(band.regrid((2, 3)))


def test_fields_that_hold_together_share_out_alpha_and_the_risk():
    truth = {"u": TRUTH, "p": ENSEMBLE[:, 0]}
    pred = {key: 0 * values for key, values in truth.items()}
    bands = cpfast.calibrate(pred, truth, 0.4, guarantee="joint", confidence=0.8, together=True)
    rank = next(k for k in range(33, 41) if stats.beta.sf(0.8, k, 41 - k) >= 0.9)
    for key, values in truth.items():
        assert bands.radius[key].item() == np.sort(abs(values).max((1, 2)))[rank - 1]


def test_each_of_several_fields_is_read_within_a_budget():
    pred, truth = {"u": 0 * TRUTH, "p": ENSEMBLE[:, 0, 0]}, {"u": TRUTH, "p": TRUTH[:, 0]}
    bands = cpfast.calibrate(pred, truth, 0.2, max_memory="20kB")
    np.testing.assert_equal(bands.radius, cpfast.calibrate(pred, truth, 0.2).radius)
    assert bands.evaluate(pred, truth, max_memory="20kB").coverage["p"] == 33 / 40
    shifted = cpfast.calibrate_shifted(pred, truth, 0.2, ratio=np.ones(40), max_memory="40kB")
    np.testing.assert_equal({key: own.at(1).radius for key, own in shifted.items()}, bands.radius)


@pytest.mark.slow
def test_a_corrected_centre_serves_all_strata_and_has_no_parts():
    truth = RNG.normal(size=(120, 2, 1, 8))
    labels, noise = np.arange(120) % 2, RNG.uniform(-1, 1, truth.shape)
    pred = truth - 5 + np.where(labels, 1, 0.01)[:, None, None, None] * noise
    band = cpfast.calibrate(pred, truth, 0.2, strata=labels, fit_scale="corrected")
    assert band.fitted_scale.method == "corrected"
    calm, rough = band.evaluate(pred, truth, strata=labels).by_stratum.values()
    assert calm.mean_width < rough.mean_width < 5
    assert min(calm.coverage, rough.coverage) > 0.75
    for refused in (lambda: band[:1], lambda: band[:, 0], lambda: band.regrid((2, 1, 16))):
        with pytest.raises(ValueError, match="'corrected' fit_scale"):
            refused()
