"""Whether new inputs are like those that a band was calibrated on."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpfast.arguments import Share, as_count, as_share
from cpfast.arrays.convert import Data, Result
from cpfast.arrays.devices import to_device
from cpfast.errors import public
from cpfast.fits.space import Space
from cpfast.forks import lock_of
from cpfast.kernels.device_cache import DeviceCache
from cpfast.monitoring.meshes import RESOLUTION, summarised
from cpfast.monitoring.monitor_file import MonitorState, read_monitor, write_monitor
from cpfast.monitoring.novelty import Inputs, Novelty
from cpfast.monitoring.reference import Reference
from cpfast.samples.batch import Batch
from cpfast.samples.forms import Axes, Form
from cpfast.samples.gather import gather
from cpfast.samples.identities import clusters_among
from cpfast.samples.schema import Schema
from cpfast.samples.strata import StrataOption
from cpfast.storage.files import PathLike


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


@public
class Monitor:
    """Tells when new inputs are unlike the calibration inputs, with no need for their truth.

    If a new input is exchangeable with the reference, its p-value is at most t with probability
    at most t, for every t and every size of reference. A small p-value says that the band's
    guarantee may not apply. A large one does not prove that it applies. Threads may share it.

    Where neighbouring reference samples are more alike than chance, by their dates or else in
    their order, the monitor allows for that. Its bounds are then approximate, and it says so.

    Args:
        reference: The model's inputs for the calibration samples, [n, *field]. About half of them
            fit the scores, and new inputs are ranked among the others. For meshes, give a list of
            [points, k], such as coordinates and normals. Each mesh is judged by how these values
            are distributed over its points, whatever the number and the order of those.
        clusters: A label for each sample, as for `calibrate`. Samples of one cluster may depend
            on each other, and the p-values are for an input of a new cluster.
        mask: True in the cells that count. All samples share it; mark other gaps with NaN.
        features: Your own numbers for each sample, [n] or [n, k], such as a Reynolds number.
            The methods then need them too.
        space: The axes that are space, as for `fit_scale`. By default, the last one to three.
        periodic: Whether the grid wraps around, or the axes along which it does.
        mesh: Whether the cells are a mesh's points, which have no spectrum.
        meshes: Whether samples of one size are meshes, so that new ones may have any size.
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
        clusters: StrataOption = None,
        space: Axes | None = None,
        periodic: bool | Axes = False,
        mesh: bool = False,
        meshes: bool = False,
        false_alarm: Share = 0.01,
        seed: int = 0,
        sample_dim: str | None = None,
    ) -> None:
        risk = as_share(false_alarm, "false_alarm")
        if (seed := as_count(seed, "seed", least=0)) >= 2**63:
            raise ValueError(f"seed is {seed}. It must be below 2**63.")
        given = gather(
            reference,
            mask=mask,
            covariates=features,
            clusters=clusters,
            names={"pred": "reference", "covariates": "features"},
            sample_dim=sample_dim,
            meshes=meshes,
        )
        counted, meshes = given.shared_mask(), given.schema.meshes
        if mask is not None and counted is None:
            raise ValueError(
                "mask has a sample axis. It must be one mask for all samples; put NaN in the cells "
                "that only some samples lack."
            )
        if meshes and (space is not None or periodic):
            raise ValueError("space and periodic describe a grid, and these samples are meshes.")
        batch = summarised(given, counted) if meshes else given.whole()
        layout = Space.check(batch.field, () if meshes else space, periodic, mesh, given.form)
        cells, resolution = (None, RESOLUTION) if meshes else (counted, 0.0)
        split = Reference.split(batch, cells)
        placed = None if cells is None else to_device(cells, batch.device)
        samples = Inputs(layout, placed, batch.pred, batch.covariates, split.fitted, resolution)
        novelty, held_out = Novelty.fit(samples, split.folds)
        if bool(novelty.cells.mean.isnan().all()):
            raise ValueError(
                f"the {len(split.fitted)} samples of reference that fit the scores have no "
                "value that is finite and not masked."
            )
        scores = novelty(samples._replace(rows=split.ranked)).amax(1)
        stream = split.stream(scores, held_out.amax(1), risk, seed)
        scores, order = scores.sort()
        shares, mesh_field = split.shares[order], given.schema.field if meshes else None
        self.__setstate__(MonitorState(novelty, counted, scores, shares, stream, mesh_field))

    def p_value(self, x: Data, *, features: Data | None = None) -> Result:
        """Measure how ordinary each new input is. The stream of `update` is not used or changed.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.

        Returns:
            Each input's p-value, in float64. It is the share of the ranked reference samples, with
            the input itself, that are at least as unusual as the input.
        """
        parts, form, _ = self._score(x, features)
        return form.restore(self._rank(parts))

    def explain(self, x: Data, *, features: Data | None = None) -> Explanation:
        """Give the p-values together with their causes.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.

        Returns:
            Each p-value and the part that drove it, such as "spectrum" or "cells".
        """
        parts, form, _ = self._score(x, features)
        names = self._novelty.parts
        return Explanation(
            form.restore(self._rank(parts)),
            [names[i] for i in parts.argmax(1).tolist()],
            {name: form.restore(parts[:, i].clone()) for i, name in enumerate(names)},
        )

    def update(
        self, x: Data, *, features: Data | None = None, clusters: StrataOption = None
    ) -> bool:
        """Add inputs to the stream, in time order.

        While the stream is exchangeable with the reference, the alarm ever goes off with
        probability at most `false_alarm`, however long the stream runs. If the reference's samples
        depend on each other, each input counts for less, and the bound is approximate.

        Args:
            x: New inputs, [n, *field], or one field.
            features: Their features, if the reference had any.
            clusters: Their clusters, whose labels hold from call to call. A cluster counts once,
                when the next one begins. Without labels, runs of inputs are taken for clusters
                as large as the reference's.

        Returns:
            Whether the alarm is on. Once on, it stays on.
        """
        parts, _, batch = self._score(x, features, clusters)
        names = batch.names
        if bool((self._shares == 1).all()):  # One label on all inputs must not silence the alarm.
            names = None if batch.dates is None else batch.dates.view(torch.int64)
        keys, dates = (
            None if given is None else given.tolist()
            for given in (clusters_among(batch.clusters, names), batch.dates)
        )
        with lock_of(self):
            self._stream.add(parts.amax(1).tolist(), keys, dates)
            return self.alarm_time is not None

    @property
    def time(self) -> int:
        """How many inputs `update` has taken."""
        with lock_of(self):
            return self._stream.time

    @property
    def alarm_time(self) -> int | None:
        """The `time` at which the alarm went off, or None."""
        return self._stream.alarm.raised_at or None

    @property
    def least_p_value(self) -> float:
        """The p-value of an input that is more unusual than all the ranked reference samples."""
        return 1 / float(self._places[0])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one HDF5 file, with the state of the alarm. It holds no reference sample.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        write_monitor(path, self.__getstate__(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, *, verify: bool = True) -> "Monitor":
        """Read a saved monitor.

        Args:
            path: A file that `save` or `cpfast monitor fit` wrote.
            verify: As for `Band.load`.

        Returns:
            A monitor that works on any device, and whose stream goes on where it stopped.
        """
        monitor = cls.__new__(cls)
        monitor.__setstate__(read_monitor(path, verify=verify))
        return monitor

    def __repr__(self) -> str:
        space = self._novelty.space
        field = f"field {space.field if space.labels is None else space.labels.sizes}"
        field = field if self._mesh_field is None else self._expected.field_in_words()
        alarm = f"alarm at input {self.alarm_time} of" if self.alarm_time else "no alarm in"
        stream, units, samples = self._stream, int(self._places[0]) - 1, len(self._scores)
        among = f"{samples} reference samples{f' in {units} clusters' if units < samples else ''}"
        if stream.span > 1:
            among += f", where it takes about {stream.span:.1f} in a row to count as one"
        bound = "about" if stream.span > 1 or stream.size > 1 else "at most"
        return (
            f"Monitor({field}, ranked among {among}; {alarm} {self.time} so far, with a "
            f"chance of {bound} {float(stream.alarm.false_alarm):g} of ever a false one)"
        )

    def __getstate__(self) -> MonitorState:
        with lock_of(self):
            stream = copy.deepcopy(self._stream)
        return MonitorState(
            self._novelty, self._mask, self._scores, self._shares, stream, self._mesh_field
        )

    def __setstate__(self, state: MonitorState) -> None:
        self._novelty, self._mask, self._scores, self._shares, self._stream = state[:-1]
        self._mesh_field = state.mesh_field
        # The weight of the ranked samples from each one on, and of the new input.
        self._places = torch.cat([self._shares, self._shares.new_ones(1)]).flip(0).cumsum(0).flip(0)
        self._places[0] = self._places[0].round()
        self._cache = DeviceCache()

    @property
    def _expected(self) -> Schema:
        space, meshes = self._novelty.space, self._mesh_field
        return Schema(
            meshes or space.field, space.labels, bool(meshes), origin="the reference came"
        )

    def _score(
        self, x: Any, features: Data | None, clusters: StrataOption = None
    ) -> tuple[Tensor, "_BySample", Batch]:
        """Each part's score, [n, parts] on the CPU."""
        space, expect = self._novelty.space, self._expected
        given = gather(
            x, expect=expect, covariates=features, clusters=clusters, single=True,
            names={"pred": "x", "covariates": "features"},
        )  # fmt: skip
        batch = summarised(given, self._mask) if expect.meshes else given.whole()
        count, mask = given.count, None if expect.meshes else self._mask
        device, own = batch.device, batch.covariates
        cloud = self._novelty.clouds.get("features")
        wanted, found = (
            0 if rows is None else rows.shape[-1] for rows in (cloud and cloud.mean, own)
        )
        if wanted != found:
            raise ValueError(
                f"the reference had {wanted} features for each sample, and x has {found}. "
                "Pass the same features= to both, or to neither."
            )
        placed = (
            None
            if mask is None
            else self._cache.get("mask", device, lambda: to_device(mask, device))
        )
        parts = self._novelty(
            Inputs(space, placed, batch.pred, own, torch.arange(count, device="cpu"))
        )
        return parts, _BySample(given.form, len(expect.field), device), batch

    def _rank(self, parts: Tensor) -> Tensor:
        return self._places[torch.searchsorted(self._scores, parts.amax(1))] / self._places[0]


@dataclass(frozen=True)
class _BySample:
    """Gives a number for each sample back in the kind, and on the device, that the samples had."""

    form: Form
    field_axes: int
    device: torch.device

    def restore(self, values: Tensor) -> Result:
        values = to_device(values, self.device)
        return self.form.restore(values, range(1, self.field_axes + 1))
