"""What a band keeps on the device that last used it."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import torch

import cpfast
from cpfast.kernels.device_cache import DeviceCache


def test_only_the_last_device_is_kept_and_a_copy_is_empty():
    resident, cpu, meta = DeviceCache(), torch.device("cpu"), torch.device("meta")
    found = [resident.get("a", on, lambda i=i: i) for i, on in enumerate([cpu, cpu, meta, cpu])]
    assert found == [0, 0, 2, 3]
    assert pickle.loads(pickle.dumps(resident)).get("a", cpu, lambda: 4) == 4


def test_threads_share_a_band_and_later_calls_derive_nothing(monkeypatch):
    pred, truth = torch.randn(2, 60, 4, 5, generator=torch.Generator().manual_seed(0))
    options = {"over": 1, "mask": torch.arange(5) > 0, "weights": torch.arange(1.0, 6)}
    band, serial = (
        cpfast.calibrate(pred, truth, guarantee="average", fit_scale="profile", **options)
        for _ in range(2)
    )

    def use(band):
        return band.evaluate(pred, truth).mean_width, float(band.interval(pred)[1].nansum())

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, [band] * 16)) == {use(serial)}
    asked, get = [], DeviceCache.get

    def only_kept(self, name, device, make):
        asked.append(name)
        return get(self, name, device, None)

    monkeypatch.setattr(DeviceCache, "get", only_kept)
    use(serial)
    assert {"arranged", "flat", "mask", "integer", torch.float32} <= set(asked)
