"""Copies are independent, states grow with their samples, and options work with one another."""

import copy
import multiprocessing
import pickle

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal

import cpfast

TRUTH = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
PRED, LABELS = 0 * TRUTH, np.arange(200) % 3
BAND = cpfast.calibrate(PRED, TRUTH, 0.1)


def turn(online, scale):
    online.issue(PRED[0])
    online.observe(scale * TRUTH[0])


STATES = {
    "calibrator": (
        lambda: cpfast.Calibrator(0.1, max_samples=999),
        lambda state, scale: state.update(PRED, scale * TRUTH),
        lambda state: state.band().radius.tolist(),
    ),
    "evaluator": (
        lambda: cpfast.Evaluator(BAND),
        lambda state, scale: state.update(PRED, scale * TRUTH),
        lambda state: repr(state.result()),
    ),
    "metrics": (
        cpfast.GaussianEvaluator,
        lambda state, scale: state.update(PRED, 1.0, scale * TRUTH),
        lambda state: state.result().crps,
    ),
    "online": (lambda: cpfast.OnlineBand(BAND), turn, lambda state: state.band.radius.tolist()),
    "monitor": (
        lambda: cpfast.Monitor(TRUTH),
        lambda state, scale: state.update(scale * TRUTH[:3]),
        lambda state: pickle.dumps(state.__getstate__().stream.alarm),
    ),
}


def advanced(name, state):
    _, advance, read = STATES[name]
    advance(state, 9)
    return read(state)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", STATES)
def test_a_copy_or_a_workers_state_shares_nothing(name):
    make, advance, read = STATES[name]
    advance(state := make(), 1)
    before, found = read(state), [advanced(name, way(state)) for way in (copy.copy, copy.deepcopy)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        found += pool.starmap(advanced, [(name, state)] * 3, 1)
    assert read(state) == before
    assert found == [advanced(name, state)] * 5 != [before] * 5


def test_the_states_of_strata_grow_with_their_samples(tmp_path):
    calibrator = cpfast.Calibrator(0.5, max_samples=10**6)
    calibrator.update(PRED, TRUTH, strata=np.arange(200) // 2)
    assert calibrator.nbytes < 6 * TRUTH.nbytes
    calibrator.save(tmp_path / "state.h5")
    loaded = cpfast.Calibrator.load(tmp_path / "state.h5")
    for rows in torch.arange(200).split(7):
        loaded.update(PRED[rows], TRUTH[rows], strata=0)
    errors = torch.cat([TRUTH[:2], TRUTH]).abs()
    assert_array_equal(loaded.band().radius[0], np.sort(errors, 0)[101])


@pytest.mark.parametrize("name", ["band", "calibrator", "online", "monitor"])
def test_a_file_with_a_users_own_attribute_loads_if_asked(name, tmp_path):
    state, path = BAND, tmp_path / "file.h5"
    if name != "band":
        STATES[name][1](state := STATES[name][0](), 1)
    state.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["note"] = "mine"
    with pytest.raises(ValueError, match="verify=False"):
        type(state).load(path)
    type(state).load(path, verify=False).save(path, overwrite=True)
    assert repr(type(state).load(path)) == repr(state)


@pytest.mark.parametrize("together", [False, True])
def test_several_fields_in_batches_and_files(together, tmp_path):
    pred, truth = {"u": PRED, "p": PRED[:, :2]}, {"u": TRUTH, "p": 9 * TRUTH[:, 4:].flip(0)}
    options = {"guarantee": "joint", "together": together}

    def part(rows):
        return [{key: x[rows] for key, x in fields.items()} for fields in (pred, truth)]

    first, second = (
        cpfast.Calibrator(0.1, max_samples=200, **options).update(*part(rows), strata=LABELS[rows])
        for rows in (slice(70), slice(70, 200))
    )
    first.save(tmp_path / "state.h5")
    bands = cpfast.Calibrator.load(tmp_path / "state.h5").merge(second).band()
    whole = cpfast.calibrate(pred, truth, 0.1, strata=LABELS, **options)
    within = cpfast.calibrate(pred, truth, 0.1, strata=LABELS, max_memory="9kB", **options)
    assert bands.radius == whole.radius == within.radius
    halves = [
        cpfast.Evaluator(bands).update(*part(rows), strata=LABELS[rows])
        for rows in (slice(9), slice(9, 200))
    ]
    assert (
        halves[0].merge(halves[1]).result().coverage
        == whole.evaluate(pred, truth, strata=LABELS).coverage
    )


def test_an_online_band_tracks_each_stratum_by_itself(tmp_path):
    band = cpfast.calibrate(PRED, TRUTH, 0.2, strata=LABELS)
    online, apart = (
        cpfast.OnlineBand(band, step="auto"),
        {k: cpfast.OnlineBand(x, step="auto") for k, x in band.strata.items()},
    )
    for time, label in enumerate(LABELS[:30]):
        online.issue(PRED[0], strata=(label + 1) % 3)  # The next one replaces it.
        assert_equal(
            *(
                np.stack(x)
                for x in (online.issue(PRED[0], strata=label), apart[label].issue(PRED[0]))
            )
        )
        for own in (online, apart[label]):
            own.observe(TRUTH[time] * (1 + label))
        if time == 11:
            online.save(tmp_path / "online.h5")
            online = cpfast.OnlineBand.load(tmp_path / "online.h5")
    assert online.coverage == pytest.approx(np.mean([own.coverage for own in apart.values()]))


def test_a_shifted_band_with_a_confidence_holds_for_that_share_of_calibration_sets():
    """Errors are x, which is uniform. Under the new density 2x, a radius r covers r²."""
    rng, short = np.random.default_rng(0), {None: 0, 0.9: 0}
    for x in rng.uniform(size=(100, 120)):
        for confidence in short:
            band = cpfast.calibrate_shifted(0 * x, x, 0.2, ratio=x, confidence=confidence)
            beyond = 1 - x.max() ** 2 if confidence else 0  # These get infinite bounds.
            short[confidence] += band.at(0.5).radius ** 2 + beyond < 0.8
    assert short[0.9] <= 15 < 30 <= short[None]
    order = rng.permutation(120)
    again = cpfast.calibrate_shifted(
        0 * x, x[order], 0.2, ratio=x[order], confidence=0.9, max_memory="4kB"
    )
    assert again.at(0.5).radius == band.at(0.5).radius < band.at(1).radius == np.inf


def test_a_shifted_confidence_keeps_the_sample_of_the_largest_ratio():
    """It may be the only one of a hard regime, which more than α of the new inputs are in."""
    errors, ratio = np.r_[np.linspace(0, 1, 90), 10], np.r_[np.full(90, 0.3), 1]
    band = cpfast.calibrate_shifted(0 * errors, errors, 0.1, ratio=ratio, confidence=0.85).at(1)
    assert (band.radius, band.confidence) == (10, 0.85)
