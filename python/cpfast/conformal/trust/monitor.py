"""Whether new inputs are like those that a band was calibrated on."""

import math
import warnings
from array import array
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import Data, Result, as_count, as_tensor
from cpfast.arrays.devices import to_device
from cpfast.arrays.fields import Fields, field_mask
from cpfast.arrays.forms import Axes, Form, NamedForm
from cpfast.arrays.labels import has_names
from cpfast.conformal.ranks import Share, as_share
from cpfast.conformal.resident import Resident
from cpfast.conformal.scales.order import Contents
from cpfast.conformal.scales.space import Space
from cpfast.conformal.trust.alarm import Alarm
from cpfast.conformal.trust.monitor_file import Parts, read_monitor, write_monitor
from cpfast.conformal.trust.novelty import Novelty, Samples
from cpfast.files import PathLike
from cpfast.forks import lock_of

_LEAST_FITTED = 5
_RANKED_FOR_5_PERCENT = 19
LEAST_FOR_5_PERCENT = _LEAST_FITTED + _RANKED_FOR_5_PERCENT


@dataclass(frozen=True, eq=False)
class Explanation:
    """Why each input got its p-value. `Monitor.explain` makes one.

    Attributes:
        p_value: As `Monitor.p_value` gives it.
        cause: For each input, the name of its most unusual part, which decided its p-value.
        parts: For each part, how unusual each input is in it, in about standard deviations of
            ordinary inputs. Unlike the p-value, this keeps growing with the size of a shift.

    Examples:
        >>> inputs = np.random.default_rng(0).normal(size=(79, 64))
        >>> inputs[78, 5] = np.nan
        >>> cpfast.Monitor(inputs[:78]).explain(inputs[78]).cause
        ['missing']
    """

    p_value: Result
    cause: list[str]
    parts: dict[str, Result]


class Monitor:
    """Tells when new inputs are unlike the calibration inputs, with no need for their truth.

    If a new input is exchangeable with the reference, its p-value is at most t with probability
    at most t, for every t and every size of reference. A small p-value says that the band's
    guarantee may not apply. A large one does not prove that it applies. Threads may share it.

    Args:
        reference: The model's inputs for the calibration samples, [n, *field]. About half of them
            fit the scores, and new inputs are ranked among the others, whatever their order.
        mask: True in the cells that count. All samples share it; mark other gaps with NaN.
        features: Your own numbers for each sample, [n] or [n, k], such as a Reynolds number.
            The methods then need them too.
        space: The axes that are space, as for `fit_scale`. By default, the last one to three.
        periodic: Whether the grid wraps around, or the axes along which it does.
        mesh: Whether the cells are a mesh's points, which have no spectrum.
        false_alarm: A bound on the probability that `update` ever raises a false alarm.
        seed: For the random numbers with which `update` breaks ties.
        sample_dim: The samples' dimension, for named arrays whose names do not tell.

    Examples:
        >>> inputs = np.random.default_rng(0).normal(size=(100, 64))
        >>> monitor = cpfast.Monitor(inputs[:78])
        >>> monitor.p_value(3 * inputs[78:80])
        array([0.025, 0.025])
        >>> monitor.update(inputs[80:90]), monitor.update(3 * inputs[90:])
        (False, True)
    """

    def __init__(
        self,
        reference: Data,
        *,
        mask: Data | None = None,
        features: Data | None = None,
        space: Axes | None = None,
        periodic: bool | Axes = False,
        mesh: bool = False,
        false_alarm: Share = 0.01,
        seed: int = 0,
        sample_dim: str | None = None,
    ) -> None:
        where = "Monitor"
        risk = as_share(false_alarm, "false_alarm", where)
        if (seed := as_count(seed, "seed", where, least=0)) >= 2**63:
            raise ValueError(f"{where}: seed is {seed}. It must be below 2**63.")
        fields = Fields.check(
            where, pred=reference, mask=mask, names={"pred": "reference"}, sample_dim=sample_dim
        )
        assert fields.pred is not None
        layout = Space.check(where, fields.field, space, periodic, mesh, fields.form)
        counted = _shared_mask(where, fields, mask)
        own = _check_features(where, fields.form, features, len(fields.pred))
        fitted, ranked = _split(where, fields, counted, own)
        placed = None if counted is None else to_device(counted, fields.device)
        samples = Samples(layout, placed, fields.pred, own, fitted)
        novelty = Novelty.fit(samples)
        if bool(novelty.cells.mean.isnan().all()):
            raise ValueError(
                f"{where}: the {len(fitted)} samples of reference that fit the scores have no "
                "value that is finite and not masked."
            )
        scores = novelty(samples._replace(rows=ranked)).amax(1).sort().values
        alarm = Alarm(risk, seed, array("d", scores.tolist()))
        self.__setstate__(Parts(novelty, counted, scores, alarm))

    def p_value(self, x: Data, *, features: Data | None = None) -> Result:
        """Measure how ordinary each new input is. The stream of `update` is not used or changed.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.

        Returns:
            Each input's p-value, in float64. It is the share of the ranked reference samples, with
            the input itself, that are at least as unusual as the input.
        """
        parts, form = self._score("Monitor.p_value", x, features)
        return form.restore(self._rank(parts))

    def explain(self, x: Data, *, features: Data | None = None) -> Explanation:
        """Give the p-values together with their causes.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.

        Returns:
            Each p-value and the part that drove it, such as "spectrum" or "cells".
        """
        parts, form = self._score("Monitor.explain", x, features)
        names = self._novelty.parts
        return Explanation(
            form.restore(self._rank(parts)),
            [names[i] for i in parts.argmax(1).tolist()],
            {name: form.restore(parts[:, i].clone()) for i, name in enumerate(names)},
        )

    def update(self, x: Data, *, features: Data | None = None) -> bool:
        """Add inputs to the stream, in time order.

        While the stream is exchangeable with the reference, the alarm ever goes off with
        probability at most `false_alarm`, however long the stream runs.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.

        Returns:
            Whether the alarm is on. Once on, it stays on.
        """
        parts, _ = self._score("Monitor.update", x, features)
        with lock_of(self):
            for score in parts.amax(1).tolist():
                self._alarm.add(score)
            return self._alarm.raised_at > 0

    @property
    def time(self) -> int:
        """How many inputs `update` has taken."""
        return self._alarm.time

    @property
    def alarm_time(self) -> int | None:
        """The `time` at which the alarm went off, or None."""
        return self._alarm.raised_at or None

    @property
    def least_p_value(self) -> float:
        """The p-value of an input that is more unusual than all the ranked reference samples."""
        return 1 / (len(self._scores) + 1)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one HDF5 file, with the state of the alarm. It holds no reference sample.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        write_monitor(path, self.__getstate__(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Monitor":
        """Read a saved monitor.

        Args:
            path: A file that `save` or `cpfast monitor fit` wrote.

        Returns:
            A monitor that works on any device, and whose stream goes on where it stopped.
        """
        monitor = cls.__new__(cls)
        monitor.__setstate__(read_monitor(path))
        return monitor

    def __repr__(self) -> str:
        space = self._novelty.space
        field = space.field if space.labels is None else space.labels.sizes
        alarm = f"alarm at input {self.alarm_time} of" if self.alarm_time else "no alarm in"
        return (
            f"Monitor(field {field}, ranked among {len(self._scores)} reference samples; {alarm} "
            f"{self.time} so far, with a chance of at most {float(self._alarm.false_alarm):g} of "
            "ever a false one)"
        )

    def __getstate__(self) -> Parts:
        with lock_of(self):
            alarm = replace(self._alarm, scores=self._alarm.scores[:])
        return Parts(self._novelty, self._mask, self._scores, alarm)

    def __setstate__(self, state: Parts) -> None:
        self._novelty, self._mask, self._scores, self._alarm = state
        self._resident = Resident()

    def _score(self, where: str, x: Any, features: Data | None) -> tuple[Tensor, "_BySample"]:
        """Each part's score, [n, parts] on the CPU."""
        space, given, single = self._novelty.space, x, False
        if not has_names(x):
            x = as_tensor(x, "x", where)
            x = x[None] if (single := x.shape == space.field) else x
        fields = Fields.check(where, pred=x, names={"pred": "x"}, owner=space, single=True)
        if isinstance(fields.form, NamedForm):
            single = fields.form.sample is None
        if fields.field != space.field:
            raise ValueError(
                f"{where}: x has shape {tuple(fields.shape)}, but the reference's field is "
                f"{space.field}. It must be [n, *field], or one field."
            )
        assert fields.pred is not None
        count, device, mask = len(fields.pred), fields.device, self._mask
        own = _check_features(where, fields.form, features, count, single=single)
        cloud = self._novelty.clouds.get("features")
        wanted, found = (
            0 if each is None else each.shape[-1] for each in (cloud and cloud.mean, own)
        )
        if wanted != found:
            raise ValueError(
                f"{where}: the reference had {wanted} features for each sample, and x has {found}. "
                "Pass the same features= to both, or to neither."
            )
        placed = (
            None
            if mask is None
            else self._resident.get("mask", device, lambda: to_device(mask, device))
        )
        rows = torch.arange(count, device="cpu")
        parts = self._novelty(Samples(space, placed, fields.pred, own, rows))
        form = fields.form if has_names(given) else Form(given)
        return parts, _BySample(form, len(space.field), single, device)

    def _rank(self, parts: Tensor) -> Tensor:
        places = len(self._scores) + 1
        return (places - torch.searchsorted(self._scores, parts.amax(1))).double() / places


@dataclass(frozen=True)
class _BySample:
    """Gives a number for each sample back in the kind, and on the device, that the samples had."""

    form: Form
    field_axes: int
    single: bool
    device: torch.device

    def restore(self, values: Tensor) -> Result:
        values = to_device(values[0] if self.single else values, self.device)
        return self.form.restore(values, range(1, self.field_axes + 1))


def _shared_mask(where: str, fields: Fields, mask: Data | None) -> Tensor | None:
    shared = field_mask(
        where, None if mask is None else fields.form.place(where, "mask", mask), fields.field
    )
    if mask is not None and shared is None:
        raise ValueError(
            f"{where}: mask has a sample axis. It must be one mask for all samples; put NaN in "
            "the cells that only some samples lack."
        )
    return shared


def _check_features(
    where: str, form: Form, features: Any, count: int, *, single: bool = False
) -> Tensor | None:
    """As [count, k] in float64, on the CPU."""
    if features is None:
        return None
    if has_names(features) and features.ndim == 1 and not single:
        features = form.per_sample(where, "features", features)
    table = as_tensor(features, "features", where).cpu().double()
    if single and table.ndim < 2:
        table = table[None]
    if table.ndim not in (1, 2) or len(table) != count or not table.numel():
        raise ValueError(
            f"{where}: features has shape {tuple(table.shape)}. It must be [n] or [n, k], with a "
            f"row for each of the {count} samples."
        )
    if not bool(table.isfinite().all()):
        raise ValueError(f"{where}: features has NaN or infinite values. It must be finite.")
    return table.reshape(count, -1)


def _split(
    where: str, fields: Fields, mask: Tensor | None, features: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows that fit the scores, and those that are ranked."""
    count = fields.shape[0]
    ranked = max(math.ceil(count / 2), min(_RANKED_FOR_5_PERCENT, count - _LEAST_FITTED))
    if count - ranked < _LEAST_FITTED:
        raise ValueError(
            f"{where}: reference has {count} samples. It needs at least {2 * _LEAST_FITTED}, and "
            "100 or more to notice faint shifts."
        )
    if ranked < _RANKED_FOR_5_PERCENT:
        warnings.warn(
            f"{where}: with {count} reference samples no p-value is below 1/{ranked + 1}. Reaching "
            f"0.05 takes {LEAST_FOR_5_PERCENT}.",
            stacklevel=3,
        )
    contents = Contents.of(fields, mask)
    if features is not None:
        of_features = Contents.of(Fields.check(where, pred=features), None)
        contents = Contents(*map(np.concatenate, zip(contents, of_features, strict=True)))
    order = contents.order()
    return order[ranked:], order[:ranked]
