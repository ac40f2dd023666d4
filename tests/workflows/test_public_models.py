"""Other people's data, loaders and weights, from the files to an evaluated band."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import cpfast

pytestmark = [pytest.mark.slow, pytest.mark.neuraloperator2]


def test_neuraloperators_darcy_loader_gives_a_band_in_the_datas_units(public_data):
    from neuralop.data.datasets import DarcyDataset
    from neuralop.models import FNO

    darcy = DarcyDataset(
        public_data / "neuraloperator", n_train=1000, n_tests=[50], batch_size=32,
        test_batch_sizes=[50], train_resolution=16, test_resolutions=[16], download=False,
    )  # fmt: skip
    processor = darcy.data_processor
    torch.manual_seed(0)
    model = FNO(n_modes=(8, 8), in_channels=1, out_channels=1, hidden_channels=16, n_layers=2)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    training = DataLoader(Subset(darcy.train_db, range(800)), batch_size=16)
    for batch in map(processor.preprocess, training):
        optimiser.zero_grad()
        (model(batch["x"]) - batch["y"]).square().mean().backward()
        optimiser.step()

    held_out = DataLoader(Subset(darcy.train_db, range(800, 1000)), batch_size=32)
    band = cpfast.calibrate_model(model, held_out, alpha=0.1, data_processor=processor)

    test = next(iter(DataLoader(darcy.test_dbs[16], batch_size=50)))
    pred = cpfast.predict(cpfast.wrap(model, data_processor=processor), test)
    assert abs(band.evaluate(pred, test["y"]).coverage - 0.9) < 0.05
    assert (pred - test["y"]).norm() < 0.3 * test["y"].norm()


def test_ukaeas_pretrained_fno_is_captured_and_covered(public_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from support.public_fno import PublicFNO

    network = PublicFNO()
    weights = public_data / "ukaea" / "FNO_NavierStokes_glum-muntin.pth"
    network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    model = cpfast.wrap(network, input="b x y t", output="b x y t")
    with cpfast.generate_navier_stokes(tmp_path / "flow.h5", 16, frames=20, viscosity=1e-4) as data:
        history, truth = data[:].split(10, dim=1)
    with cpfast.record_paths() as paths:
        pred = cpfast.rollout(model, history, steps=10)

    band = cpfast.calibrate(pred[:9], truth[:9], alpha=0.1)
    assert paths[0].fast
    assert (pred - truth).norm() < 0.3 * truth.norm()
    assert band.evaluate(pred[9:], truth[9:]).coverage > 0.75
