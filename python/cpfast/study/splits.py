"""The study's trajectories: drawn at random into four splits."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.data import Trajectories
from cpfast.data.limits import check_memory
from cpfast.study.settings import Settings

SPLITS = ("train", "validation", "calibration", "test")
# The splits, a filled copy, and the forecasts.
WORKING_COPIES = 3


def fit_settings(settings: Settings, shape: tuple[int, ...]) -> tuple[Settings, list[str]]:
    """Shrink the splits and the rollout to what data of `shape` holds, and say what changed."""
    if not 4 <= len(shape) <= 6 or shape[1] < 2 or min(shape[3:]) < 4:
        raise ValueError(
            f"study: the data has shape {shape}, as [sample, time, channel, *space]. The study "
            "needs at least 2 frames, and 1 to 3 space axes of at least 4 cells."
        )
    (samples, frames), notes = shape[:2], []
    changes: dict[str, Any] = {}
    if frames < settings.history + settings.steps:
        history = max(1, frames * settings.history // (settings.history + settings.steps))
        changes |= {"history": history, "steps": frames - history}
        notes.append(f"The data has only {frames} frames: {history} in, {frames - history} out.")
    if samples < settings.trajectories:
        # The band's worth rests on these two splits, so they shrink last.
        calibration = min(settings.calibration, max(samples // 4, settings.least_calibration))
        test = min(settings.test, max(samples // 4, 2))
        rest = samples - calibration - test
        if rest < 2:
            raise ValueError(
                f"study: the data's sample count is {samples}, and {calibration} must go to "
                f"calibration, {test} to the test and 2 to training. Give more, or raise --alpha."
            )
        validation = max(1, rest * settings.validation // (settings.train + settings.validation))
        sizes = (rest - validation, validation, calibration, test)
        changes |= dict(zip(SPLITS, sizes, strict=True))
        notes.append(f"The data has only {samples} trajectories, so the splits are smaller.")
    return replace(settings, **changes), notes


@dataclass(frozen=True)
class Splits:
    """Trajectories `[n, time, channel, *space]` by split, with NaN at missing cells.

    `filler` is the frame whose values stand in for missing ones wherever a model reads them.
    """

    trajectories: dict[str, Tensor]
    indices: dict[str, list[int]]
    history: int
    filler: Tensor | None
    sha256: str

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.trajectories["test"].shape[2:])

    def filled(self, split: str) -> Tensor:
        values = self.trajectories[split]
        return values if self.filler is None else torch.where(values.isnan(), self.filler, values)

    def past(self, split: str) -> Tensor:
        return self.filled(split)[:, : self.history]

    def truth(self, split: str) -> Tensor:
        return self.trajectories[split][:, self.history :]


def draw_splits(source: Trajectories, settings: Settings) -> Splits:
    """Read a random draw of trajectories: a file's order may follow a parameter or a time."""
    order = np.random.default_rng(settings.seeds["split"]).permutation(len(source))
    sizes = [getattr(settings, split) for split in SPLITS]
    drawn = torch.from_numpy(order[: sum(sizes)])
    values = _read(source, drawn.tolist(), settings.history + settings.steps)
    trajectories = dict(zip(SPLITS, values.split(sizes), strict=True))
    indices = {split: part.tolist() for split, part in zip(SPLITS, drawn.split(sizes), strict=True)}
    for split, part in trajectories.items():
        if bool(part[:, settings.history :].isnan().all()):
            raise ValueError(f"study: every truth of the {split} split is missing.")
    filler = _typical_frame(trajectories["train"]) if bool(values.isnan().any()) else None
    digest = hashlib.sha256(str(tuple(values.shape)).encode())
    digest.update(values.numpy().data)
    return Splits(trajectories, indices, settings.history, filler, digest.hexdigest())


def _read(source: Trajectories, samples: list[int], frames: int) -> Tensor:
    shape = torch.Size((len(samples), frames, *source.shape[2:]))
    check_memory(
        f"study: holding {list(shape)} and its forecasts",
        WORKING_COPIES * shape.numel() * source.dtype.itemsize,
        "Lower --train or --steps, or coarsen the data.",
    )
    values = torch.empty(shape, dtype=source.dtype)
    for row, sample in sorted(enumerate(samples), key=lambda pair: pair[1]):
        values[row] = source[sample, :frames]
        if bool(values[row].isinf().any()):
            raise ValueError(
                f"study: trajectory {sample} has an infinite value. Remove it, or mark missing "
                "cells with NaN."
            )
    return values


def _typical_frame(train: Tensor) -> Tensor:
    """Each cell's mean over the training split, or its channel's where it is never observed."""
    cells = train.nanmean((0, 1))
    channels = cells.nanmean(tuple(range(1, cells.ndim)), keepdim=True)
    if bool(channels.isnan().any()):
        raise ValueError(
            f"study: channel {int(channels.isnan().int().argmax())} is missing all through the "
            "training split. Choose the others with --variable."
        )
    return torch.where(cells.isnan(), channels, cells)


def judged_cells(splits: Splits, settings: Settings) -> tuple[Tensor, list[str]]:
    """The cells of the field on which every method is judged, and why the others are not."""
    least = settings.calibration if settings.max_score else settings.least_calibration
    enough = (~splits.truth("calibration").isnan()).sum(0) >= least
    observed = ~splits.truth("test").isnan().all(0)
    train, notes = splits.trajectories["train"], []
    # The model copies such a channel exactly, which would flatter every figure.
    static = [not bool((frames.diff(dim=1).abs() > 0).any()) for frames in train.unbind(2)]
    if all(static):
        raise ValueError("study: the data never changes in time. Check the order of --axes.")
    for channel in (index for index, constant in enumerate(static) if constant):
        enough[:, channel] = observed[:, channel] = False
        notes.append(f"Channel {channel} never changes, so it is only an input, and has no band.")
    if not bool((enough & observed).any()):
        raise ValueError(
            f"study: no cell of the test split is observed in {least} calibration trajectories, "
            "which a finite band needs. Raise --calibration or --alpha."
        )
    if sparse := int((observed & ~enough).sum()):
        notes.append(
            f"{sparse} of the field's cells have no band and stay out of every figure: they are "
            f"observed in fewer than {least} calibration trajectories."
        )
    return enough, notes
