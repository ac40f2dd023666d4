"""Weighted evaluations and scorecards, against sums that are written out."""

import pickle

import numpy as np
import pytest
import xarray as xr

import cpfast

DIMS = ("init", "lead", "lat", "lon")
AREA = np.array([[0.0], [1.0], [3.0], [2.0]])


def named(values, name="t", units="K"):
    coords = {"lead": [0, 1, 2], "lat": [60.0, 30, 0, -30]}
    return xr.DataArray(values, coords, DIMS, name, {"units": units})


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    truth = 5 + rng.normal(size=(2, 40, 3, 4, 5))
    truth[1][rng.random(truth[1].shape) < 0.1] = np.nan
    return np.full(truth[0].shape, 5.0), truth[0], truth[1]


@pytest.mark.parametrize(
    ("options", "both"),
    [
        ({}, {}),
        ({"guarantee": "average", "over": (2, 3)}, {}),
        ({"score": "log"}, {}),
        ({"tails": "split", "limits": (0, None)}, {}),
        ({}, {"strata": np.arange(40) % 2}),
    ],
)
@pytest.mark.parametrize("max_memory", [None, "200kB"])
def test_weighted_figures(arrays, options, both, max_memory):
    pred, old, new = arrays
    band = cpfast.calibrate(pred, old, 0.2, **options, **both)
    lower, upper = band.interval(pred, **both)
    result = band.evaluate(pred, new, weights=AREA, max_memory=max_memory, **both)
    weight, covered = AREA * ~np.isnan(new), (lower <= new) & (new <= upper)
    score = upper - lower + 10 * np.nan_to_num((lower - new).clip(0) + (new - upper).clip(0))
    assert result.coverage == pytest.approx(np.average(covered, weights=weight))
    assert result.mean_width == pytest.approx(np.average(upper - lower, weights=weight))
    card = result.to_dataset(by=1)
    for name, values in {
        "coverage": covered,
        "width": upper - lower,
        "interval_score": score,
    }.items():
        assert card[name].values == pytest.approx(np.average(values, (0, 2, 3), weight))
    assert result.coverage_along(1) == pytest.approx(card.coverage.values)
    assert result.width_along(1) == pytest.approx(card.width.values)
    for label, own in result.by_stratum.items():
        expected = np.average(covered[label::2], weights=weight[label::2])
        assert [own.coverage, own.to_dataset().coverage.item()] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("guarantee", ["joint", "l2"])
def test_a_group_weighs_as_much_as_its_cells(arrays, guarantee):
    pred, old, _ = arrays
    band, new = cpfast.calibrate(pred, old, 0.3, guarantee=guarantee, over=3), old[::-1] * 1.01
    held, result = band.contains(pred, new), band.evaluate(pred, new, weights=AREA)
    assert result.coverage == pytest.approx(np.average(held.mean((0, 1)), weights=AREA[:, 0]))
    card = band.evaluate(pred, new).to_dataset(by=2)
    assert card.coverage.values == pytest.approx(held.mean((0, 1)))
    assert ("interval_score" in card) == (guarantee == "joint")
    tiny = band.evaluate(pred, new, weights=1e-9 + 0 * AREA)
    assert tiny.standard_error == pytest.approx(band.evaluate(pred, new).standard_error)


def test_fields_keep_their_labels_and_units_in_batches_too(arrays):
    pred, old, new = (
        xr.Dataset({"t": named(x), "z": named(100 * x, "z", "m2 s-2").isel(lat=0, drop=True)})
        for x in arrays
    )
    bands, by = cpfast.calibrate(pred, old, 0.2), ("lead", "lat")
    card = bands.evaluate(pred, new).to_dataset(by=by)
    assert (card.t_width.dims, card.z_width.dims) == (by, ("lead",))
    assert (card.t_width.units, card.z_interval_score_error.units) == ("K", "m2 s-2")
    assert card.lat.values.tolist() == [60, 30, 0, -30]
    first, second = (
        cpfast.Evaluator(bands, by=by).update(pred.isel(init=rows), new.isel(init=rows))
        for rows in (slice(15), slice(15, None))
    )
    merged = first.merge(pickle.loads(pickle.dumps(second))).result()
    xr.testing.assert_allclose(merged.to_dataset(by=by), card)
    with pytest.raises(ValueError, match=r"Evaluator\(band, by="):
        merged.to_dataset(by="lon")


def test_what_cannot_be_scored_is_refused(arrays):
    pred, old, new = arrays
    band = cpfast.calibrate(pred, old, 0.2)
    with pytest.raises(ValueError, match="weights range from -3"):
        band.evaluate(pred, new, weights=-AREA)
    with pytest.raises(ValueError, match="weights has a sample axis"):
        band.evaluate(pred, new, weights=pred)
    with pytest.raises(ValueError, match="weights is left out"):
        cpfast.Evaluator(band).update(pred, new, weights=AREA).update(pred, new)
    result = band.evaluate(pred, new)
    new += 1
    with pytest.raises(ValueError, match="have changed"):
        result.to_dataset()


@pytest.mark.parametrize("kind", ["independent", "in time", "clusters"])
@pytest.mark.parametrize("positions", [300, 2100])
def test_the_truth_lies_within_two_errors(kind, positions):
    """Each position is an experiment of its own, with a calibration of its own."""
    rng, options = np.random.default_rng(0), {}
    errors = rng.normal(size=(400, positions))
    if kind == "in time":
        for day in range(1, 400):
            errors[day] = 0.8 * errors[day - 1] + 0.6 * errors[day]
    elif kind == "clusters":
        errors, options = errors[::5].repeat(5, 0), {"clusters": np.arange(200) // 5}
    days = {"init": np.datetime64("2020-01-01", "ns") + np.arange(400).astype("m8[D]")}
    truth = xr.DataArray(errors, days, ("init", "x"))
    band = cpfast.calibrate(0 * truth[:200], truth[:200], 0.2, **options)
    card = band.evaluate(0 * truth[200:], truth[200:], **options).to_dataset(by="x")
    radius = band.radius.values
    excess = abs(rng.normal(size=(4000, 1))) - radius
    score = 2 * radius + 10 * excess.clip(0).mean(0)
    assert 0.92 < (abs(card.coverage - 0.8) < 2 * card.coverage_error).mean() <= 1
    assert 0.85 < (abs(card.interval_score - score) < 2 * card.interval_score_error).mean() < 0.99
    assert card.coverage_error.median() < 2 * card.coverage.std()
    assert (card.width_error == 0).all()
