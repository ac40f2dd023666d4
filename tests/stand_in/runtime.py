"""The stand-in's `torch.cuda`, and its module of CUDA kernels."""

import contextlib
import importlib
from types import SimpleNamespace

import torch

from cpfast.kernels import _cpu, backends, native
from stand_in.calls import is_gpu
from stand_in.ledger import on_gpu

# These differ from the CPU's in their layout, or have no twin there.
EMULATED = {"pointwise", "mix_modes", "truncated_dft", "line_dft", "group_norm"}


class Kernels:
    """The quicker CPU kernels do the rest of the work, since the emulator has its own tests."""

    def __init__(self, ledger, emulator):
        self.ledger, self.operands = ledger, []
        self.emulator, self.chain_fits = emulator, emulator.chain_fits
        self.longest_columns = emulator.longest_columns
        self.algorithms = _cpu.algorithms
        self.obstacle = lambda _: ""
        self.architectures = lambda: ["90"]
        self.runtime_version = self.driver_version = lambda: 13000

    def __getattr__(self, name):
        def launch(context, *arguments):
            self.ledger.launch(name, self.operands)
            self.operands.clear()
            if name in EMULATED:
                runs = arguments[0] <= self.ledger.emulated_rows
                return getattr(self.emulator, name)(context, *arguments) if runs else "auto"
            return getattr(_cpu, name)((_cpu.instruction_sets()[-1], 1, context[3]), *arguments)

        return launch


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if is_gpu(device):
            generator.on_gpu = True
        return generator

    def __init__(self, device="cpu"):
        pass


class Randomness:
    """The card's default generator, and the state from which cuDNN draws an RNN's masks.

    cuDNN seeds that from the generator, and again only after the generator's state has been set.
    """

    def __init__(self):
        self._default, self._cudnn = torch.Generator().manual_seed(1), None

    def get_state(self, *_):
        return self._default.get_state()

    def set_state(self, state, *_):
        self._default.set_state(state)
        self._cudnn = None

    @contextlib.contextmanager
    def of_cudnn(self):
        with torch.random.fork_rng([], device_type="cpu"):
            if self._cudnn is None:
                seed = torch.randint(2**62, (), generator=self._default, device="cpu")
                self._cudnn = torch.Generator().manual_seed(int(seed)).get_state()
            torch.set_rng_state(self._cudnn)
            yield
            self._cudnn = torch.get_rng_state()


def install(patch, ledger, emulator, randomness):
    importlib.import_module("torch._dynamo")  # Its import would take the stand-in for a real GPU.
    kernels = Kernels(ledger, emulator)

    def address(tensor, device, real=native.address):
        if on_gpu(tensor):
            kernels.operands.append(tensor)
        return real(tensor, device)

    patch.setattr(native, "address", address)
    patch.setattr(backends, "cuda_module", lambda: kernels)
    patch.setattr(backends, "_cuda_is_usable", lambda _: True)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    patch.setattr(torch.cuda, "synchronize", lambda *_: ledger.syncs.append("synchronize"))
    patch.setattr(torch.cuda, "get_rng_state", randomness.get_state)
    patch.setattr(torch.cuda, "set_rng_state", randomness.set_state)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: False)
    # A build of torch for CUDA would ask its own driver, past the answers below.
    patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "device": contextlib.nullcontext(),
        "get_device_name": "stand-in",
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=torch.cuda.synchronize),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
