import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
