"""CuPy's and JAX's GPU arrays, in the forms that torch does not take as they are."""

import gc

import numpy as np
import pytest
import torch

import cpfast
from cpfast.arrays.convert import as_tensor
from every_call.public_calls import CASES, NAMES, Data, with_arrays
from stand_in import libraries
from stand_in.libraries import Card, CupyArray, JaxArray

FORMS = {
    "CuPy": CupyArray,
    "managed": lambda values: CupyArray(values, managed=True),
    "reversed": lambda values: CupyArray(values[::-1].copy())[::-1],
    "a list": lambda values: [*CupyArray(values)],
    "nested lists": lambda values: [[*each] for each in CupyArray(values)],
    "JAX": JaxArray,
    "sharded": lambda values: JaxArray(values, cards=4),
    "replicated": lambda values: JaxArray(values, cards=4, replicated=True),
}
PRED, TRUTH = np.random.default_rng(0).normal(size=(2, 20, 3))
RADIUS = np.sort(abs(PRED - TRUTH), 0)[18]


@pytest.fixture(autouse=True)
def cupy_waits(stand_in, monkeypatch):
    gc.disable()  # A wait must not be left to the collector.
    yield libraries.install(monkeypatch)
    gc.enable()


@pytest.mark.parametrize("form", ["managed", "sharded"])
@pytest.mark.parametrize("name", NAMES)
def test_no_kernel_reads_an_argument_after_its_call(stand_in, name, form):
    lent = []

    def lend(tensor):
        lent.append(tensor.cpu().numpy())
        return FORMS[form](lent[-1])

    call = with_arrays(CASES[name](Data("cuda")), lend)
    if not lent:
        pytest.skip("this call takes no tensors")
    stand_in.clear()
    _kept = call()
    assert not any(map(stand_in.may_be_using, lent))


def test_the_stand_in_sees_a_kernel_that_is_not_waited_for(stand_in):
    values = np.ones(3)
    total = CupyArray(values).as_tensor().sum()
    assert stand_in.may_be_using(values)
    total.item()
    assert not stand_in.may_be_using(values)


def test_the_wait_comes_when_the_last_view_goes(stand_in):
    view = as_tensor(CupyArray(PRED), "pred")[1:]
    assert (view.data_ptr(), stand_in.syncs) == (PRED[1:].ctypes.data, [])
    del view
    assert stand_in.syncs == ["synchronize"]


def test_managed_memory_is_read_in_place_once_it_is_written(stand_in):
    tensor = as_tensor(FORMS["managed"](PRED), "pred")
    assert (tensor.data_ptr(), stand_in.syncs) == (PRED.ctypes.data, ["synchronize"])


def test_a_result_is_not_reused_while_cupy_may_read_it(cupy_waits):
    result = cpfast.scores(CupyArray(PRED), CupyArray(TRUTH))
    assert (type(result), cupy_waits, Card.current) == (CupyArray, [], 1)
    np.testing.assert_array_equal(result.values, abs(PRED - TRUTH))
    del result
    assert cupy_waits == ["stream"]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_band_is_made_on_the_gpu(stand_in, form):
    band = cpfast.calibrate(form(PRED), form(TRUTH), 0.1)
    assert "select" in stand_in.launches
    np.testing.assert_array_equal(band.radius, RADIUS)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "nested lists"])
def test_labels_and_indexes(name):
    form, labels = FORMS[name], np.arange(20) % 2
    band = cpfast.calibrate(PRED, TRUTH, 0.1, strata=form(labels))
    np.testing.assert_array_equal(band.strata[1].radius, abs(PRED - TRUTH)[1::2].max(0))
    if name != "a list":
        part = cpfast.calibrate(PRED, TRUTH, 0.1)[form(np.array([2, 0]))]
        np.testing.assert_array_equal(part.radius, RADIUS[[2, 0]])


@pytest.mark.parametrize("kind", [CupyArray, JaxArray])
def test_a_list_of_members(kind):
    members = cpfast.Members([kind(PRED + shift) for shift in (-1, 0, 1)], axis=0)
    np.testing.assert_allclose(cpfast.calibrate(members, kind(TRUTH), 0.1).radius, RADIUS)


@pytest.mark.parametrize("kind", [CupyArray, JaxArray])
def test_a_memory_limit(kind):
    band = cpfast.calibrate(kind(PRED), kind(TRUTH), 0.1, max_memory="64MB")
    np.testing.assert_array_equal(band.radius, RADIUS)


def test_lists_that_form_no_array_are_refused():
    one, two = torch.ones(1), torch.ones(2)
    with pytest.raises(TypeError, match=r"pred has entries of shapes \(1, 1\) and \(1, 2\)"):
        as_tensor([[one], [two]], "pred")
