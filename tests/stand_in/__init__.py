"""A stand-in for a GPU, on which cpfast's CUDA branch runs with a CPU build of torch.

Its tensors lie in ordinary memory, and their storages carry a mark. It refuses what CUDA refuses,
rounds products to TF32 where torch's flags allow it, and counts what costs time on a GPU. It says
nothing of speed or of streams.
"""

from contextlib import contextmanager

import pytest

from stand_in.calls import Calls
from stand_in.ledger import Ledger
from stand_in.operators import Operators
from stand_in.runtime import Randomness, install


@contextmanager
def stand_in_gpu(emulator):
    """Within the block, this thread has a `cuda:0`. Yields its `Ledger`."""
    ledger, randomness = Ledger(), Randomness()
    operators = Operators(ledger)
    with pytest.MonkeyPatch.context() as patch:
        install(patch, ledger, emulator, randomness)
        with operators, Calls(ledger, operators, randomness):
            yield ledger
