"""What bands ask of a GPU, counted on the stand-in."""

import pytest
import torch

import cpfast

pytestmark = pytest.mark.usefixtures("stand_in")

GUARANTEES = [
    {},
    {"tails": "split"},
    {"guarantee": "joint", "over": 1},
    {"guarantee": "fraction", "fraction": 0.9, "weights": torch.arange(8.0)},
]


@pytest.fixture
def arrays(stand_in):
    pred, truth, scale = torch.rand(3, 60, 3, 8, generator=torch.Generator().manual_seed(0)).cuda()
    scale[0, 0, 0] = torch.nan
    return pred, truth, scale


def cost(ledger, job):
    ledger.clear()
    job()
    return len(ledger.syncs), ledger.uploads


@pytest.mark.parametrize("options", GUARANTEES, ids=str)
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_call_with_a_scale_and_a_mask_waits_once(stand_in, arrays, options, device, dtype):
    pred, truth, scale = arrays
    mask = (torch.arange(8) < 7).to(device, dtype)
    band = cpfast.calibrate(pred, truth, scale=scale, mask=mask, **options)
    waits = [
        cost(stand_in, job)[0]
        for job in (
            lambda: cpfast.calibrate(pred, truth, scale=scale, mask=mask, **options),
            lambda: band.evaluate(pred, truth, scale=scale, mask=mask),
            lambda: band.interval(pred, scale=scale),
        )
    ]
    assert waits == [1 + ("guarantee" in options), 1, 1]  # One more finds the gaps in groups.


@pytest.mark.parametrize(
    ("options", "fit"), [*zip(GUARANTEES, [None, "learned", "profile", None], strict=True)], ids=str
)
def test_a_second_call_uploads_nothing(stand_in, arrays, options, fit, tmp_path):
    pred, truth, _ = arrays
    mask = torch.arange(8) < 7
    made = cpfast.calibrate(pred.cpu(), truth.cpu(), 0.1, mask=mask, fit_scale=fit, **options)
    made.save(tmp_path / "band.h5")
    band = cpfast.Band.load(tmp_path / "band.h5")
    assert cost(stand_in, lambda: band.evaluate(pred, truth))[1]
    assert cost(stand_in, lambda: band.evaluate(pred, truth)) == (1, [])
    assert cost(stand_in, lambda: band.interval(pred)) == (0, [])


def test_bad_values_are_still_refused(arrays):
    pred, truth, scale = arrays
    band = cpfast.calibrate(pred, truth, scale=scale)
    negative = scale.clone()
    negative[-1, -1, -1] = -2
    for call in (cpfast.calibrate, band.evaluate, band.contains):
        with pytest.raises(ValueError, match="negative values, down to -2"):
            call(pred, truth, scale=negative)
        with pytest.raises(TypeError, match="other than 0 and 1"):
            call(pred, truth, scale=scale, mask=pred[0])
        call(pred, truth, scale=-0.0 * scale)
    with pytest.raises(ValueError, match="negative values"):
        band.interval(pred, scale=negative)


def test_costs_do_not_grow_with_each_sample(stand_in, arrays):
    pred, truth, _ = arrays
    shifted = cpfast.calibrate_shifted(pred, truth, ratio=torch.ones(60), mask=torch.arange(8) < 7)
    waits = [
        cost(stand_in, lambda n=n: shifted.evaluate(pred[:n], truth[:n], ratio=torch.ones(n)))[0]
        for n in (2, 20)
    ]
    assert waits == [1, 1]

    fields = torch.rand(2, 16, 1, 128, 128)
    scale, on_gpu, launches = cpfast.fit_scale(*fields), fields[0].cuda(), []
    for n in (1, 2, 16):
        cost(stand_in, lambda n=n: scale(on_gpu[:n]))
        launches.append(len(stand_in.launches))
    assert launches[1] == launches[2]
