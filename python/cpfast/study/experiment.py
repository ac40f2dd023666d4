"""One operator's slow stages, training and forecasting. Each keeps its result on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from cpfast import forecast
from cpfast.forecast import Training, Transform
from cpfast.study.folder import cached_forecast
from cpfast.study.settings import PRESETS, Settings
from cpfast.study.splits import Splits

# A step that draws dropout masks, in plain steps; it serves only the estimate.
DROPOUT_COST = 1.5


@dataclass(frozen=True)
class Experiment:
    """Ask for a forecast: it is read from `folder`, or computed and stored there."""

    operator: str
    settings: Settings
    splits: Splits
    transforms: dict[str, Transform]
    folder: Path
    device: torch.device
    progress: bool
    say: Callable[[str], object]

    @cached_property
    def untrained(self) -> nn.Module:
        settings, paper = self.settings, PRESETS["paper"]
        channels, *space = self.splits.frame_shape
        seed = settings.seeds["weights"]
        sizes = (settings.modes, settings.width, settings.history, channels, len(space))
        if sizes == (paper.modes, paper.width, paper.history, 1, 2):
            return forecast.paper_operator(self.operator, seed=seed)
        return forecast.build_operator(
            self.operator,
            modes=[min(settings.modes, cells) for cells in space],
            width=settings.width,
            in_channels=settings.history * channels,
            out_channels=channels,
            seed=seed,
        )

    @property
    def parameters(self) -> int:
        """The number of real weights; a complex one counts twice, as in the paper."""
        return sum(p.numel() * (1 + p.is_complex()) for p in self.untrained.parameters())

    @cached_property
    def training(self) -> Training:
        self.folder.mkdir(exist_ok=True)
        checkpoint = self.folder / "training.h5"
        self.say(f"{self.operator.upper()}: {'resuming' if checkpoint.exists() else 'training'}")
        return self._train(
            self.splits.filled("train"),
            self.settings,
            validation=self.splits.filled("validation"),
            checkpoint=checkpoint,
            progress=self.progress,
        )

    def truth(self, split: str, transform: str = "plain") -> Tensor:
        return self.transformed(self.splits.truth(split), transform)

    def rollout(self, split: str, transform: str = "plain") -> Tensor:
        """The last snapshot's rollout of the split's histories, after the named transform."""

        def compute(**options: Any) -> dict[str, Any]:
            history = self.transformed(self.splits.past(split), transform)
            return {"mean": forecast.rollout(self.training.snapshots[-1], history, **options)}

        return self._cached(f"rollout-{transform}-{split}", compute)["mean"]

    def spread(self, method: str, split: str) -> tuple[Tensor, Tensor]:
        """The mean and std of `"ensemble"`, `"symmetries"` or `"dropout"` on the split."""

        def compute(**options: Any) -> dict[str, Any]:
            snapshots, history = self.training.snapshots, self.splits.past(split)
            if method == "ensemble":
                result = forecast.ensemble(snapshots, history, **options)
            elif method == "symmetries":
                transforms = forecast.navier_stokes_symmetries()
                result = forecast.symmetry_average(
                    snapshots[-1], history, transforms=transforms, **options
                )
            else:
                result = forecast.mc_dropout(
                    snapshots[-1],
                    history,
                    samples=self.settings.dropout_samples,
                    rate=self.settings.dropout_rate,
                    # Each split draws its own masks.
                    seed=4 * self.settings.seeds["dropout"] + [*self.splits.indices].index(split),
                    **options,
                )
            return {"mean": result.mean, "std": result.std}

        arrays = self._cached(f"{method}-{split}", compute)
        return arrays["mean"], arrays["std"]

    def estimate_seconds(self) -> float:
        """Time a batch of training and of rollout, and scale them to the whole experiment."""
        settings = self.settings
        batch = self.splits.filled("train")[: settings.batch_size]
        once = replace(settings, cycles=1, epochs_per_cycle=1, windows=1)
        for _ in range(2):  # The first round pays for imports and plans.
            start = perf_counter()
            model = self._train(batch, once).snapshots[-1]
            middle = perf_counter()
            forecast.rollout(model, batch[:, : settings.history], 3, batch_size=len(batch))
            window, step = middle - start, (perf_counter() - middle) / 3
        epochs = settings.cycles * settings.epochs_per_cycle
        members = DROPOUT_COST * settings.dropout_samples + settings.cycles + len(self.transforms)
        steps = (settings.calibration + settings.test) * settings.steps * (members + 1)
        if "symmetric" in self.transforms:
            steps += (settings.calibration + settings.test) * settings.steps * 4
        steps += settings.validation * settings.steps * (1 + settings.cycles)
        steps += epochs * settings.validation * settings.unroll
        return (epochs * settings.train * settings.windows * window + steps * step) / len(batch)

    def _train(self, trajectories: Tensor, settings: Settings, **options: Any) -> Training:
        return forecast.train_snapshots(
            self.untrained,
            trajectories,
            history=settings.history,
            steps=min(settings.unroll, settings.steps),
            windows=settings.windows,
            cycles=settings.cycles,
            epochs_per_cycle=settings.epochs_per_cycle,
            batch_size=settings.batch_size,
            max_learning_rate=settings.max_learning_rate,
            min_learning_rate=settings.min_learning_rate,
            seed=settings.seeds["training"],
            device=self.device,
            **options,
        )

    def transformed(self, frames: Tensor, name: str) -> Tensor:
        return frames if name == "plain" else torch.as_tensor(self.transforms[name](frames))

    def _cached(self, name: str, compute: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
        def announced() -> dict[str, Tensor]:
            self.say(f"{self.operator.upper()}: {name.replace('-', ', ')} split")
            return compute(steps=self.settings.steps, progress=self.progress)

        return cached_forecast(self.folder / f"{name}.h5", announced)
