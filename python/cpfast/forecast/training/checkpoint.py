"""A training run on disk: one file for its latest epoch, and one beside it for each snapshot."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor, nn

from cpfast.forecast.dropout import dropout_rates
from cpfast.forecast.model_state import weights
from cpfast.storage.files import PathLike, check_writable, create_stored, open_stored

_VERSION = 2


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' values, in order."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(np.ascontiguousarray(_to_numpy(tensor)).data)
    return state.hexdigest()


def describe_model(model: nn.Module) -> dict[str, Any]:
    """What tells one untrained model from another."""
    named = weights(model)
    layers = [type(module).__name__ for module in model.modules()]
    shapes = [(name, tuple(value.shape), str(value.dtype)) for name, value in named.items()]
    return {
        "model layers": hashlib.sha256(json.dumps([layers, shapes]).encode()).hexdigest(),
        "dropout rates": [float(getattr(layer, name)) for layer, name in dropout_rates(model)],
        "initial weights": digest(named.values()),
    }


class Checkpoint:
    """The files of the run that `identity` describes. Those of any other run are refused."""

    def __init__(self, path: PathLike, identity: Mapping[str, Any], cycles: int) -> None:
        self._path = Path(path)
        self._identity = json.dumps(identity)
        check_writable(path, overwrite=True)
        # Refuse now, and not hours in, a file that this run would have to replace.
        files = [(self._snapshot_path(cycle), "snapshot") for cycle in range(1, cycles + 1)]
        # A file that appears later is another run's, and is not replaced either.
        self._own: set[Path] = set()
        for existing, kind in [(self._path, "checkpoint"), *files]:
            if existing.exists():
                with open_stored(existing, kind, _VERSION) as file:
                    self._check_identity(file, existing)
                self._own.add(existing)

    def save(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, log: list[list[float]]
    ) -> None:
        """Replace the latest epoch. `log` has a row of loss, validation loss and rate for each."""
        with self._create(self._path, "checkpoint") as file:
            self._write_model(file, model)
            file["log"] = np.array(log, dtype=np.float64)
            states = file.create_group("optimizer")
            for index, state in optimizer.state_dict()["state"].items():
                _write(states.create_group(str(index)), state)

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[float]]:
        """Load the latest epoch, if there is one, and return the log up to it."""
        if self._path not in self._own:
            return []
        with open_stored(self._path, "checkpoint", _VERSION) as file:
            _read_model(file, model)
            state = {int(index): _read(group) for index, group in file["optimizer"].items()}
            _check_moments(state, [p for each in optimizer.param_groups for p in each["params"]])
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            log = file["log"]
            if log.dtype.kind != "f" or log.shape[1:] != (3,):
                raise OSError(f"log is {log.dtype} {log.shape}, where rows of 3 numbers belong")
            return log[()].tolist()

    def save_snapshot(self, cycle: int, model: nn.Module) -> None:
        """Store the snapshot of a cycle, counted from 1. Call it before `save` of that epoch."""
        with self._create(self._snapshot_path(cycle), "snapshot") as file:
            self._write_model(file, model)

    def restore_snapshot(self, cycle: int, model: nn.Module) -> None:
        """Load the snapshot of a finished cycle into `model`."""
        path = self._snapshot_path(cycle)
        if not path.exists():
            raise ValueError(
                f"{self._path} needs its snapshot {path}, which is missing. "
                "Put it back, or choose another checkpoint path to start again."
            )
        with open_stored(path, "snapshot", _VERSION) as file:
            _read_model(file, model)

    @contextmanager
    def _create(self, path: Path, kind: str) -> Iterator[h5py.File]:
        try:
            with create_stored(path, kind, _VERSION, overwrite=path in self._own) as file:
                yield file
        except FileExistsError as error:
            raise FileExistsError(
                f"another run has written {path} since this one began. Give "
                "each run its own checkpoint path."
            ) from error
        self._own.add(path)

    def _snapshot_path(self, cycle: int) -> Path:
        return self._path.with_name(f"{self._path.stem}.snapshot-{cycle}{self._path.suffix}")

    def _write_model(self, file: h5py.File, model: nn.Module) -> None:
        file.attrs["run"] = self._identity
        _write(file.create_group("weights"), weights(model))

    def _check_identity(self, file: h5py.File, path: Path) -> None:
        try:
            stored, wanted = json.loads(file.attrs["run"]), json.loads(self._identity)
        except ValueError as error:
            raise OSError(f"run: {error}") from error
        differences = [
            f"other {name}"
            if isinstance(value, str) or isinstance(stored.get(name), str)
            else f"{name} {stored.get(name)}, not {value}"
            for name, value in wanted.items()
            if stored.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"{path} belongs to a run with {'; '.join(differences)}. Resume "
                "with the same data, settings and seeded model, or choose another checkpoint path."
            )


def _to_numpy(tensor: Tensor) -> Any:
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _write(group: h5py.Group, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        group[name] = _to_numpy(tensor)


def _read(group: h5py.Group) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values[...]) for name, values in group.items()}


def _check_moments(states: Mapping[int, Mapping[str, Tensor]], parameters: list[Tensor]) -> None:
    """The optimizer takes any state, and fails only at its next step."""
    for index, state in states.items():
        shape = parameters[index].shape
        wanted = {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
        if {name: tensor.shape for name, tensor in state.items()} != wanted:
            raise OSError(f"the optimizer's state {index} does not fit its parameter")


def _read_model(file: h5py.File, model: nn.Module) -> None:
    for name, tensor in weights(model).items():
        stored = file["weights"][name]
        if stored.shape != tensor.shape:
            raise KeyError(f"{name} has shape {stored.shape}, not {tuple(tensor.shape)}")
        tensor.detach().copy_(torch.from_numpy(stored[...]))
