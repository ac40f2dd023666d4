"""A model's steps on one mesh, or on several graphs that are joined into one."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import isbuiltin
from typing import Any

import numpy as np
import torch
from einops import EinopsError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cpfast.arrays.convert import as_raw_tensor, as_tensor
from cpfast.forecast.batch import Batch
from cpfast.forecast.conventions import keywords
from cpfast.forecast.conventions.feedback import check_fed_back
from cpfast.forecast.conventions.foreign import refuse_foreign_output, refuse_if_foreign
from cpfast.forecast.conventions.wrapping import Wrapped, check_takes, fields_for, wrap
from cpfast.forecast.float_types import at_least_float32, widened
from cpfast.forecast.meshes.reading import collated, is_graph
from cpfast.forecast.stepping import Model, Stepper
from cpfast.forecast.trees import map_leaves
from cpfast.torch_private import uncompiled_module


@dataclass(frozen=True)
class Convention:
    """What is read once from a model's signature."""

    shell: Wrapped
    """The model as `wrap` describes it, which by default says nothing."""
    receiver: Model
    """What takes the keywords: the user's `adapt`, or else the network or its first layer."""
    names: list[str]
    """Its parameters, of which the first takes the input."""
    required: list[str]

    @classmethod
    def of(cls, model: Any, adapt: Model | None) -> "Convention":
        shell: Any = uncompiled_module(model) if isinstance(model, nn.Module) else model
        shell = shell if isinstance(shell, Wrapped) else wrap(model)
        receiver: Any = partial(adapt, shell.model) if adapt else shell.model
        while isinstance(receiver, nn.Sequential | DistributedDataParallel | nn.DataParallel):
            receiver = next(receiver.children(), None)
        return cls(shell, receiver, keywords.parameters(receiver), keywords.required(receiver))

    def for_graph(self, graph: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The first argument and the keywords, as for `model(data)` or `model(x, edge_index)`."""
        first, *others = [name for name in self.names if name not in given] or [""]
        # Beside its keys, a graph has `num_nodes` and the like, and None for an absent `edge_attr`.
        wanted = [name for name in others if name in graph or name in self.required]
        named = {name: getattr(graph, name) for name in wanted if hasattr(graph, name)}
        named = {name: value for name, value in named.items() if not callable(value)}
        if first != "batch" and (first == "x" or first in graph):
            return getattr(graph, first), named
        is_plain = type(self.receiver).__module__.startswith(("torch.nn.", "cpfast."))
        if is_plain or isbuiltin(self.receiver) or not named.keys().isdisjoint(self.required):
            return graph.x, named
        return graph.update(given), named


@dataclass(frozen=True, kw_only=True)
class MeshStepper(Stepper):
    """Each call of the model gets its own copy of the mesh, without the truth."""

    convention: Convention

    def unroll(self, batch: Batch, steps: int) -> Tensor:
        """Predict `[1, steps, points, *rest]` for the batch's meshes."""
        if self.hidden is not None:
            return super().unroll(batch, steps)
        mesh, graph = batch.meshes[0], None
        if mesh.graph is not None:
            graph = collated(batch.meshes).to(self.device)
        entries = {k: v for k, v in mesh.entries.items() if k != "y"} if graph is None else graph
        x, parts = entries.get("x") if graph is None else graph.x, list[Tensor]()
        if x is not None:
            x = self._copied(x if graph is not None else as_tensor(mesh["x"], "x"))
        elif not self.steady or self.convention.shell.residual:
            raise ValueError("a mesh has no x, which a rollout or a residual starts from.")
        state = {} if batch.state is None else {"state": map_leaves(self._copied, batch.state)}
        keys, done = None if batch.keys is None else batch.keys.to(self.device), 0
        while done < steps:
            if self.masks is not None:
                self.masks.start(keys, len(parts))
            given = {**batch.static, **{name: read(done) for name, read in batch.forcing.items()}}
            output = self._output(entries, x, map_leaves(self._copied, given), state)
            if self.steady and not self.convention.shell.residual:
                return output[None, None]
            new, x = self._advanced(x, output)
            if self.steady:
                return new.reshape(1, 1, *output.shape)
            parts.append(new)
            done += new.shape[1]
        return torch.cat(parts, 1)[:, :steps].transpose(0, 1)[None]

    def _output(
        self, entries: Any, x: Tensor | None, given: dict[str, Any], state: dict[str, Any]
    ) -> Tensor:
        """One call's `[points, *rest]`, in memory of its own. It puts the next state in `state`."""
        shell, graph = self.convention.shell, None
        if is_graph(entries):
            graph = copy.copy(entries).apply(self._copied)
        sample = (map_leaves(self._copied, entries) if graph is None else graph.to_dict()) | given
        if x is not None:
            own = _laid_out(shell, x.clone(), batched=graph is None)
            sample["x"] = shell.encoded(own, sample)
        if processor := shell.data_processor:  # It expects a truth, which it leaves alone.
            blank = {} if x is None else {"y": torch.zeros_like(sample["x"][..., :1])}
            sample = map_leaves(self._copied, processor.preprocess(blank | sample))
        output = self._call(graph, sample, given | state)
        if state:
            output, state["state"] = keywords.output_and_state(output)
        output = widened(output)
        if processor:
            output = processor.postprocess(output, sample)[0]
        output = shell.decoded(output, sample)
        if not isinstance(output, Tensor) or output.is_complex():
            refuse_foreign_output(output)
            raise TypeError(
                f"the model returned a {getattr(output, 'dtype', type(output).__name__)}. It must "
                "return one real tensor; pick that out with wrap(model, decode=...)."
            )
        output = _read(shell, output, batched=graph is None)
        return torch.atleast_1d(output).to(self.device, at_least_float32(self.dtype), copy=True)

    def _call(self, graph: Any, sample: dict[str, Any], given: dict[str, Any]) -> Any:
        shell, receiver = self.convention.shell, self.convention.receiver
        x: Any = sample.get("x")
        if graph is None:
            fields = fields_for(receiver, sample)
            if x is None and (names := self.convention.names):
                x = fields.pop(names[0], None)
        else:
            graph.x = x
            x, fields = self.convention.for_graph(graph, given)
        if not is_graph(x):
            check_takes(receiver, [name for name in given if not shell.codes_with(name)])
        fields |= fields_for(receiver, given)
        x = x.apply(self._narrowed) if is_graph(x) else self._narrowed(x)
        assert self.adapt is not None
        try:
            with (self.masks and self.masks.calls) or nullcontext():
                return self.adapt(shell.model, x, **map_leaves(self._narrowed, fields))
        except Exception as error:
            refuse_if_foreign(shell.model, error)
            first = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)
            error.add_note(
                f"the model got {first} and the keywords {[*fields]}, and is never given the "
                "truth y. To call it in another way, pass adapt=."
            )
            raise

    def _advanced(self, x: Any, output: Tensor) -> tuple[Tensor, Tensor]:
        """The new frames `[points, time, channel]`, and `x` with them in its first channels."""
        frames, new = _as_frames(x), _as_frames(output)
        count, channels = len(self.feedback or range(new.shape[2])), frames.shape[2]
        if len(new) != len(x) or count > channels or (count < channels and not self.feedback):
            raise ValueError(
                f"the model returned shape {tuple(output.shape)} for an x of {tuple(x.shape)}. To "
                "be fed back, it must be [points, channel] with x's points and channels. Or name "
                "the output channels that replace x's first ones, as in feedback=[0, 1]."
            )
        check_fed_back(self.feedback, new.shape[2])
        fed = [*(self.feedback or range(count))]
        if self.convention.shell.residual:
            new[..., fed] += frames[:, -1:, :count]
        following = frames[:, -1:].repeat(1, new.shape[1], 1).to(new.dtype)
        following[..., :count] = new[..., fed]
        return new, torch.cat([frames, following], 1)[:, -frames.shape[1] :].reshape(x.shape)

    def _copied(self, value: Any) -> Any:
        """An array as a new tensor on the model's device. Labels and masks keep their types."""
        if not isinstance(value, Tensor):
            if getattr(getattr(value, "dtype", None), "kind", "O") not in "biuf":
                return value
            convert = as_tensor if np.ma.isMaskedArray(value) else as_raw_tensor
            value = convert(value, "a mesh's array")
        dtype = at_least_float32(self.dtype) if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype, copy=True)

    def _narrowed(self, value: Any) -> Any:
        is_real = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self.dtype) if is_real else value


def _as_frames(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)


def _laid_out(shell: Wrapped, x: Tensor, *, batched: bool) -> Tensor:
    if shell.input is None:
        return x[None] if batched else x
    try:
        return shell.input.from_frames(_as_frames(x).movedim(0, -1)[None]).contiguous()
    except EinopsError:
        raise ValueError(
            f"wrap's input={shell.input.text!r} does not fit a mesh of shape {tuple(x.shape)}. "
            "Its points are the one axis of space, as in 'b (t c) n'."
        ) from None


def _read(shell: Wrapped, output: Tensor, *, batched: bool) -> Tensor:
    returned = f"the model returned shape {tuple(output.shape)} for a batch of one mesh"
    if (pattern := shell.output or shell.input) is not None:
        sizes = {"b": 1} | ({"t": 1} if pattern.merges_time_and_channel else {})
        try:
            return pattern.to_frames(output, sizes, ())[0].movedim(-1, 0).squeeze(1)
        except EinopsError:
            raise ValueError(f"{returned}, which does not fit {pattern.text!r}.") from None
    if batched and output.shape[:1] != (1,):
        raise ValueError(
            f"{returned}. Its first axis must be the batch. If the model has no such axis, say "
            "so with wrap(model, input='(b n) c')."
        )
    return output[0] if batched else output
