"""Dicts and Datasets of fields, each by itself and all together."""

import math
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cpfast
from stored_files import edited

pytestmark = pytest.mark.filterwarnings("ignore:.*a radius is infinite")

FIXTURES = Path(__file__).parents[2] / "fixtures"
RNG = np.random.default_rng(0)
SHAPES = {"u": (2, 4), "p": (2, 3, 2)}
PRED = {key: RNG.normal(size=(40, *shape)) for key, shape in SHAPES.items()}
TRUTH = {key: x + (1e5 if key == "p" else 1) * RNG.normal(size=x.shape) for key, x in PRED.items()}
JOINT = {"guarantee": "joint", "together": True}


def rows(fields, chosen):
    return {key: each[chosen] for key, each in fields.items()}


def test_each_field_gets_its_own_band_and_options():
    scale = {"u": RNG.uniform(1, 2, (40, 2, 4))}
    low, high = cpfast.calibrate(PRED, TRUTH, [0.5, 0.1], scale=scale, guarantee={"p": "joint"})
    errors = {key: np.abs(TRUTH[key] - PRED[key]) for key in PRED}
    np.testing.assert_equal(high.radius["u"], np.sort(errors["u"] / scale["u"], 0)[36])
    assert high["p"].radius == np.sort(errors["p"].max((1, 2, 3)))[36]
    assert (low.alpha, high.alpha, high.together) == (0.5, 0.1, False)
    assert "each field keeps its guarantee by itself" in repr(high)
    lower, upper = high.interval(dict(reversed(PRED.items())), scale=scale)
    np.testing.assert_allclose(upper["u"] - PRED["u"], high.radius["u"] * scale["u"])
    np.testing.assert_allclose(PRED["p"] - lower["p"], high.radius["p"].item())
    assert high.contains(PRED, TRUTH, scale=scale)["p"].sum() == 37
    assert high.evaluate(PRED, TRUTH, scale=scale).coverage == {"u": 37 / 40, "p": 37 / 40}


def test_quantiles_may_hold_the_dicts_or_be_held_by_one():
    upper = {key: each + 1 for key, each in PRED.items()}
    pairs = {key: cpfast.Quantiles(PRED[key], upper[key]) for key in PRED}
    expected = {
        key: cpfast.calibrate(pairs[key], TRUTH[key]).interval(pairs[key])[1] for key in PRED
    }
    for pred in (pairs, cpfast.Quantiles(PRED, upper)):
        np.testing.assert_equal(cpfast.calibrate(pred, TRUTH).interval(pred)[1], expected)


def defined_radius(scores, field, alpha):
    """Try a new sample just above each score, and count the extreme ones among all n + 1."""
    scores = scores[~np.isnan(scores).all(1)]
    own = np.sort(scores[~np.isnan(scores[:, field]), field])[::-1]
    radius = np.inf if len(own) else np.nan
    for depth, candidate in enumerate(own[: math.floor(alpha * (len(own) + 1))], 1):
        new = np.where(np.arange(scores.shape[1]) == field, np.inf, np.nan)
        everyone = np.vstack([scores, new])
        depths = np.where(np.isnan(everyone), np.inf, (everyone[:, None] <= everyone).sum(1))
        if (depths.min(1) <= depth).sum() <= alpha * len(everyone):
            radius = candidate
    return radius


@given(
    seed=st.integers(0, 999),
    count=st.integers(2, 16),
    fields=st.integers(1, 3),
    values=st.sampled_from([3, 1000]),
    missing=st.sampled_from([0, 0.3]),
    alpha=st.sampled_from([Fraction(1, 5), Fraction(1, 2), Fraction(4, 5)]),
)
def test_radii_together_meet_their_definition_and_cover(
    seed, count, fields, values, missing, alpha
):
    rng = np.random.default_rng(seed)
    scores = (
        rng.integers(values, size=(count, fields)) + rng.integers(values, size=(count, 1))
    ) / 1
    scores[2:][rng.random((count - 2, fields)) < missing] = np.nan
    scores = scores[~np.isnan(scores).all(1)]

    def radii(chosen):
        truth = {key: chosen[:, [key]] for key in range(fields)}
        pred = dict.fromkeys(truth, np.zeros((len(chosen), 1)))
        return np.ravel([*cpfast.calibrate(pred, truth, alpha, **JOINT).radius.values()])

    np.testing.assert_equal(
        radii(scores), [defined_radius(scores, i, alpha) for i in range(fields)]
    )
    misses = sum(
        (scores[one] > radii(scores[~one])).any() for one in np.eye(len(scores), dtype=bool)
    )
    assert misses <= alpha * len(scores)


@pytest.mark.parametrize(
    "options",
    [
        {"guarantee": "joint", "tails": "split"},
        {"guarantee": "joint", "over": {"u": 2, "p": (2, 3)}},
        {"guarantee": {"u": "l2", "p": "fraction"}, "fraction": {"p": 0.75}},
    ],
    ids=str,
)
def test_leave_one_out_all_fields_hold_at_once(options):
    coverages = {True: [], False: []}
    for together, found in coverages.items():
        for one in np.eye(40, dtype=bool):
            bands = cpfast.calibrate(
                rows(PRED, ~one), rows(TRUTH, ~one), 0.2, together=together, **options
            )
            held = bands.contains(rows(PRED, one), rows(TRUTH, one))
            found.append((held["u"] & held["p"]).mean())
            if together:
                assert bands.evaluate(rows(PRED, one), rows(TRUTH, one)).coverage == found[-1]
    assert np.mean(coverages[False]) < 0.8 <= np.mean(coverages[True]) + 1e-12 <= 0.93


def test_together_is_between_each_fields_own_band_and_a_divided_alpha():
    own, halved = cpfast.calibrate(PRED, TRUTH, [0.3, 0.15], guarantee="joint")
    bands = cpfast.calibrate(PRED, TRUTH, 0.3, **JOINT)
    assert all(own.radius[key] < bands.radius[key] <= halved.radius[key] for key in PRED)
    assert "at once, with probability at least 70%" in repr(bands)
    # Fields that miss in the same samples cost one rank, however many they are.
    errors = np.arange(1.0, 100)[:, None]
    truth = {unit: unit * errors for unit in (1, 10, 100, 1000)}
    alike = cpfast.calibrate(dict.fromkeys(truth, 0 * errors), truth, 0.1, **JOINT)
    assert alike.radius == {unit: 91 * unit for unit in truth}


def test_together_holds_within_each_stratum():
    labels = np.arange(40) % 3 == 0
    bands = cpfast.calibrate(PRED, TRUTH, 0.4, strata=labels, **JOINT)
    held = 0
    for label in (False, True):
        chosen = rows(PRED, labels == label), rows(TRUTH, labels == label)
        own = cpfast.calibrate(*chosen, 0.4, **JOINT)
        assert own.radius == {key: bands.radius[key][label] for key in PRED}
        held += own.evaluate(*chosen).coverage * (labels == label).sum()
    assert bands.evaluate(PRED, TRUTH, strata=labels).coverage == pytest.approx(held / 40)


def test_a_sample_in_which_a_field_is_missing_counts_by_the_others():
    bands = cpfast.calibrate(PRED, TRUTH, 0.3, **JOINT)
    mask = {
        "u": (np.arange(40) < 10)[:, None, None],
        "p": (np.arange(40) < 30)[:, None, None, None],
    }
    held = bands.contains(PRED, TRUTH)
    expected = (held["p"] & (held["u"] | (np.arange(40) >= 10)))[:30].mean()
    assert bands.evaluate(PRED, TRUTH, mask=mask).coverage == expected


@pytest.fixture
def datasets():
    xarray = pytest.importorskip("xarray")
    dims = {"u": ("init", "lead", "x"), "p": ("init", "lead", "y", "level")}
    return [
        xarray.Dataset(
            {key: (dims[key], each[key], {"units": key.upper()}) for key in each},
            {"init": np.arange(40), "lead": [1, 2]},
        )
        for each in (PRED, TRUTH)
    ]


@pytest.mark.parametrize("options", [{}, JOINT])
def test_datasets_give_datasets(datasets, options, tmp_path):
    pred, truth = datasets
    bands = cpfast.calibrate(
        pred, truth.isel(init=slice(None, None, -1)).transpose(), 0.2, **options
    )
    bands.save(tmp_path / "bands.h5")
    loaded = cpfast.Band.load(tmp_path / "bands.h5")
    assert repr(loaded) == repr(bands)
    plain = cpfast.calibrate(PRED, TRUTH, 0.2, **options)
    lower, upper = loaded.interval(pred)
    assert type(lower) is type(loaded.contains(pred, truth)) is type(pred)
    assert upper.sizes == pred.sizes
    whole = loaded.to_dataset(pred)
    for key, expected in plain.interval(PRED)[1].items():
        for found in (upper[key], whole[f"{key}_upper"], plain.to_dataset(PRED)[f"{key}_upper"]):
            np.testing.assert_equal(found.values, expected)
        assert whole[f"{key}_lower"].units == key.upper()
    assert whole.guarantee in repr(bands)
    assert loaded.evaluate(pred, truth).coverage == plain.evaluate(PRED, TRUTH).coverage


def test_together_pairs_the_samples_and_groups_by_their_labels(datasets):
    pred, truth = datasets
    over = {"u": "x", "p": ("y", "level")}
    expected = cpfast.calibrate(pred, truth, 0.4, over=over, **JOINT)
    turned = {"u": pred.u, "p": pred.p.roll(init=7, roll_coords=True)}
    found = cpfast.calibrate(turned, truth, 0.4, over=over, **JOINT)
    assert all(found.radius[key].equals(expected.radius[key]) for key in PRED)
    assert found.evaluate(turned, truth).coverage == expected.evaluate(pred, truth).coverage
    with pytest.raises(ValueError, match="same groups"):
        cpfast.calibrate({"u": pred.u, "p": pred.p[:, ::-1]}, truth, over=over, **JOINT)
    with pytest.raises(ValueError, match="same strata"):
        cpfast.calibrate(turned, truth, strata=np.arange(40) % 2, **JOINT)


@pytest.mark.cuda
def test_together_on_a_gpu():
    pred, truth = ({k: torch.tensor(x).cuda() for k, x in each.items()} for each in (PRED, TRUTH))
    options = {"strata": RNG.permutation(40) % 2, **JOINT}
    bands, plain = (
        cpfast.calibrate(*data, 0.3, **options) for data in ((pred, truth), (PRED, TRUTH))
    )
    assert bands.radius["p"][1].is_cuda
    assert bands.radius["p"][1].item() == plain.radius["p"][1]
    found = bands.evaluate(pred, truth, strata=options["strata"])
    assert found.coverage == plain.evaluate(PRED, TRUTH, strata=options["strata"]).coverage


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truth": {"u": TRUTH["u"]}}, "truth lacks 'p'"),
        ({"truth": TRUTH | {"t": 0}}, "truth has 't'"),
        ({"truth": TRUTH["u"]}, "dict or a Dataset with the same keys"),
        ({"pred": {}, "truth": {}}, "one for each field"),
        ({"mask": {"U": True}}, "mask has 'U'"),
        ({"mask": np.ones(4, bool)}, "field 'p'.*mask has shape"),
        ({"together": True}, "together has no meaning for guarantee 'cell'.*'joint'"),
        ({"together": "each", "guarantee": "joint"}, "True or False"),
        ({"pred": PRED["u"], "truth": TRUTH["u"], **JOINT}, "together is for several fields"),
        ({"fit_scale": "lead", **JOINT}, "together.*fit_scale"),
        ({"over": 1, **JOINT}, "same groups"),
        (
            {"pred": PRED | {"p": PRED["p"][1:]}, "truth": TRUTH | {"p": TRUTH["p"][1:]}, **JOINT},
            "same samples",
        ),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cpfast.calibrate(**{"pred": PRED, "truth": TRUTH} | changes)


def test_later_calls_need_the_same_fields_and_name_the_wrong_one():
    bands = cpfast.calibrate(PRED, TRUTH)
    for use, message in [
        (lambda: bands.interval(PRED | {"t": PRED["u"]}), "pred has 't'"),
        (lambda: bands.interval(PRED["u"]), "there are the fields"),
        (lambda: bands.interval(PRED | {"p": PRED["u"]}), "field 'p'.*calibrated with the field"),
        (lambda: bands["u"].interval(PRED), "several fields"),
        (
            lambda: (
                cpfast.Calibrator(max_samples=99).update(PRED, TRUTH).update(PRED["u"], TRUTH["u"])
            ),
            "one field",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            use()


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("options", [{}, JOINT])
def test_too_few_samples_warn_by_field(options):
    with pytest.warns(UserWarning, match=r"field '[up]'.*infinite") as caught:
        cpfast.calibrate(PRED, TRUTH, 0.01, **options)
    assert [each.filename for each in caught] == [__file__] * 2


class Squared(cpfast.Score):
    def __call__(self, pred, truth):
        return (pred - truth).square()


def test_a_file_takes_each_fields_score_back_and_checks_its_keys(tmp_path):
    bands = cpfast.calibrate(PRED, TRUTH, score={"p": Squared()})
    bands.save(path := tmp_path / "bands.h5")
    np.testing.assert_equal(
        cpfast.FieldBands.load(path, score={"p": Squared()}).radius, bands.radius
    )
    with pytest.raises(ValueError, match=r"field 'p'.*Squared"):
        cpfast.Band.load(path)
    with edited(path) as file:
        file.attrs["fields"] = '["u"]'
    with pytest.raises(ValueError, match="damaged"):
        cpfast.Band.load(path)


def test_stored_files_of_fields_with_strata_and_of_another_grid_still_load():
    """From errors 1..18 in two cells, odd and even apart, and a hundred times those for "p"."""
    bands = cpfast.Band.load(FIXTURES / "band-fields-v2.h5")
    assert bands.together
    assert bands.radius == {"u": {"even": 16, "odd": 15}, "p": {"even": 1600, "odd": 1500}}
    finer = cpfast.Band.load(FIXTURES / "band-regridded-v2.h5")
    assert "no guarantee" in repr(finer)
    np.testing.assert_equal(finer.interval(np.zeros(4), strata="odd")[1].round(6), [15] * 4)


@pytest.mark.parametrize("samples", ["init", "run"])
def test_a_variable_without_samples_is_not_calibrated_on_its_cells(samples):
    xarray = pytest.importorskip("xarray")
    errors = np.arange(1.0, 20)[:, None] * np.ones(30)
    truth = xarray.Dataset({"u": ((samples, "x"), errors), "height": ("x", np.arange(30.0))})
    with pytest.raises(ValueError, match="field 'height' would have its samples along 'x'"):
        cpfast.calibrate(0 * truth, truth, 0.1)
    truth["height"] = truth.u.T
    bands = cpfast.calibrate(0 * truth, truth, 0.1, sample_dim=samples)
    assert bands["height"].radius.values.tolist() == [18] * 30


def test_stored_fields_share_only_the_attributes_that_are_equal(tmp_path):
    errors = np.arange(1.0, 20)[:, None]
    truth = {"u": errors * [1, 2], "p": errors * [1, 2, 3], "v": errors * [3, 4]}
    bands = cpfast.calibrate({key: 0 * x for key, x in truth.items()}, truth, 0.1)
    bands.save(tmp_path / "bands.h5")
    radii = {key: x.tolist() for key, x in cpfast.Band.load(tmp_path / "bands.h5").radius.items()}
    assert radii == {"u": [18, 36], "p": [18, 36, 54], "v": [54, 72]}
    with h5py.File(tmp_path / "bands.h5") as file:
        assert [bool(file[f"field_{place}"].attrs.keys()) for place in range(3)] == [1, 1, 0]
