"""Runs the machine code that nvcc made for cpfast, on CPU tensors, and counts and times it.

An `Interpreter` is the package's own CUDA module with a stand-in for libcudart, so the planner and
the launch code run unchanged. It goes where the emulator does: `backends.forced(emulator=...)`.
"""

import ctypes
import functools
import importlib.util
import json
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from interpreter.cards import H100, Card

BUILT = Path(os.environ.get("CPFAST_EMULATOR_DIR", Path(__file__).parents[2] / "build/emulator"))
_LIBRARY, _LISTINGS = BUILT / "interpreter/_cuda.so", BUILT / "interpreter/kernels.sass"


class Listing(NamedTuple):
    """A kernel as listing.py wrote it."""

    stack_bytes: int
    """What a thread keeps in local memory, because it spills or indexes an array."""
    text: str


class Launch(NamedTuple):
    """The counts are those of counters.h, scaled from the blocks that were watched to them all."""

    kernel: str
    blocks: int
    threads: int
    registers: int
    instructions: float
    global_loads: float
    loaded_bytes: float
    fetched_bytes: float
    """Whole sectors."""
    round_trips: float
    shared_waves: float
    least_shared_waves: float
    microseconds: float
    """This and the rest come from the timing model, if it ran."""
    resident_blocks: int
    busiest: str
    busiest_share: float


class _Settings(ctypes.Structure):
    _fields_ = (
        ("card", ctypes.c_double * len(Card._fields)),
        ("counted", ctypes.c_int),
        ("timed", ctypes.c_int),
        ("every_block", ctypes.c_int),
    )


@functools.cache
def listings() -> dict[int, dict[str, Listing]]:
    """The kernels by architecture and mangled name. It is empty where there was no nvcc."""
    found: dict[int, dict[str, Listing]] = defaultdict(dict)
    for text in ("\n" + _LISTINGS.read_text()).split("\nkernel ")[1:] if _LISTINGS.exists() else []:
        name, architecture, _, stack_bytes, _ = text.split(maxsplit=4)
        found[int(architecture)][name] = Listing(int(stack_bytes), f"kernel {text}")
    return dict(found)


def why_absent(architecture: int) -> str | None:
    if not listings():
        return "the interpreter is not built; `make test` builds it where nvcc is found"
    return None if architecture in listings() else f"CUDAARCHS left out {architecture}"


def short_name(kernel: str) -> str:
    """`top` for a mangled `top_kernel`."""
    found = re.search(r"\d([a-z][a-z_]*)_kernel", kernel)
    return found[1] if found else kernel


def why_undecodable(listing: Listing) -> str | None:
    complaint = _load()[1].interpreter_check(listing.text.encode())
    return complaint and complaint.decode()


@functools.cache
def _load() -> tuple[ModuleType, ctypes.CDLL]:
    spec = importlib.util.spec_from_file_location("interpreter._cuda", _LIBRARY)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    library = ctypes.CDLL(str(_LIBRARY))
    library.interpreter_create.restype = ctypes.c_void_p
    library.interpreter_report.restype = library.interpreter_check.restype = ctypes.c_char_p
    return module, library


class Interpreter:
    """A device that holds `kernels`, such as `listings()[90]`."""

    def __init__(self, kernels: Mapping[str, Listing]) -> None:
        self._module, self._library = _load()
        self._device = ctypes.c_void_p(self._library.interpreter_create())
        weakref.finalize(self, self._library.interpreter_destroy, self._device)
        for name, listing in kernels.items():
            self._library.interpreter_load(self._device, name.encode(), listing.text.encode())
        # As under the emulator, small shapes get both split and unsplit plans.
        self._settings = _Settings(H100._replace(multiprocessors=2), every_block=True)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._module, name)

        def call(*arguments: Any, **options: Any) -> Any:
            self._library.interpreter_use(self._device, ctypes.byref(self._settings))
            return function(*arguments, **options)

        return call

    def seed(self, value: int) -> None:
        """Restart the random order in which blocks and warps run."""
        self._library.interpreter_seed(self._device, ctypes.c_uint64(value))

    def set_card(self, multiprocessors: int, shared_bytes: int) -> None:
        self._settings.card[:2] = multiprocessors, shared_bytes

    @contextmanager
    def watch(
        self,
        card: Card | None = None,
        *,
        timed: bool = False,
        every_block: bool = True,
        cached: Iterable[Tensor] = (),
    ) -> Iterator[list[Launch]]:
        """Yields a list that holds the launches afterwards.

        With `timed`, the blocks of the busiest multiprocessor run on the timing model.
        Without `every_block` no others run, which is quick and leaves the results unfinished.
        `cached` tensors lie in the L2 cache.
        """
        spans = [end for t in cached for end in (t.data_ptr(), t.data_ptr() + t.nbytes)]
        ends = (ctypes.c_uint64 * len(spans))(*spans)
        self._library.interpreter_cache(self._device, ends, len(spans) // 2)
        before, launches = self._settings, []
        self._settings = _Settings(card or before.card, True, timed, every_block)
        try:
            yield launches
        finally:
            self._settings = before
            report = self._library.interpreter_report(self._device)
            launches += [Launch(**json.loads(line)) for line in report.splitlines()]
