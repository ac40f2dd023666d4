"""The stand-in GPU catches a planted fault of each kind."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from cpfast import kernels
from cpfast.kernels import ScoreKind, Source

pytestmark = pytest.mark.usefixtures("stand_in")

REFUSED = {
    "mixed devices": lambda x: x + torch.ones(4),
    "an update of a CPU scalar": lambda x: torch.zeros(()).add_(x[0, 0]),
    "a GPU index into a CPU tensor": lambda x: torch.ones(4)[x[0].long()],
    "NumPy": lambda x: x.numpy(),
    "np.asarray": np.asarray,
    "a CPU generator": lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    "a product of integers": lambda x: x.long() @ x.long(),
    "a CPU operand of a kernel": lambda x: kernels.scores(
        Source(ScoreKind.ABSOLUTE, x, torch.ones(4, 4))
    ),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_it_refuses_what_cuda_refuses(fault):
    REFUSED[fault](torch.ones(4, 4))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"device|CUDA"):
        REFUSED[fault](torch.ones(4, 4, device="cuda"))


@pytest.mark.parametrize("job", [lambda x: x.nanmedian(0), lambda x: x.long().bincount(x)])
def test_it_refuses_what_is_not_deterministic(job, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    job(torch.ones(4))
    with pytest.raises(RuntimeError, match="deterministic"):
        job(torch.ones(4, device="cuda"))


def test_it_can_be_the_default_device():
    with torch.device("cuda"):
        made = torch.ones(2), torch.tensor([1]), torch.ones(2, device="cpu")
    assert [each.is_cuda for each in made] == [True, True, False]


# The launches, uploads and syncs of each.
COSTS = {
    "views": (lambda x: x[0].view(2, 2).T, (0, 0, 0)),
    "arithmetic": (lambda x: (x + 1).sum(), (2, 0, 0)),
    "a kernel": (lambda x: kernels.scores(Source(ScoreKind.VALUE, x)), (1, 0, 0)),
    "a truth value": (lambda x: bool(x[0, 0]), (0, 0, 1)),
    "a list": (lambda x: x.tolist(), (0, 0, 1)),
    "a download": (lambda x: x.cpu(), (0, 0, 1)),
    "a result of unknown size": (lambda x: x.unique(), (0, 0, 1)),
    "a boolean index": (lambda x: x[x > 0], (2, 0, 1)),
    "an upload": (lambda x: torch.ones(3).to(x.device), (0, 1, 1)),
    "an upload that does not wait": (lambda x: torch.ones(3).to(x, non_blocking=True), (0, 1, 0)),
    "a constant": (lambda x: x.new_tensor([1, 2]), (0, 1, 1)),
    "a CPU index": (lambda x: x[[0, 2]], (1, 1, 1)),
}


@pytest.mark.parametrize("name", COSTS)
def test_it_counts_what_takes_time(stand_in, name):
    job, expected = COSTS[name]
    x = torch.ones(4, 4, device="cuda")
    stand_in.clear()
    job(x)
    assert tuple(map(len, (stand_in.launches, stand_in.uploads, stand_in.syncs))) == expected


def test_it_counts_bytes_read_and_written(stand_in):
    x = torch.ones(10, 10, device="cuda")
    stand_in.clear()
    kernels.scores(Source(ScoreKind.ABSOLUTE, x + 1, x))
    assert stand_in.bytes == 5 * 400


def test_convolutions_round_to_tf32():
    x, weight = torch.full((1, 1, 1), 1 + 2.0**-12), torch.ones(1, 1, 1)
    assert functional.conv1d(x, weight).item() > 1
    assert functional.conv1d(x.cuda(), weight.cuda()).item() == 1


def test_a_leaky_inverse_changes_only_spectra_that_are_not_hermitian(stand_in):
    stand_in.leaky_fft = True
    x = torch.randn(6, 8)
    spectrum = torch.fft.rfft2(x)
    torch.testing.assert_close(torch.fft.irfft2(spectrum.cuda()).cpu(), x)
    spectrum[0, 0] += 48j
    torch.testing.assert_close(torch.fft.irfft2(spectrum), x)
    assert (torch.fft.irfft2(spectrum.cuda()).cpu() - x).abs().min() > 0.5
