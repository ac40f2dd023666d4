"""How narrow a correction's band is on samples that its training has not seen."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cpfast.fits.corrected.applying import frames_at_once, smoothed_widths
from cpfast.fits.corrected.frames import Frames
from cpfast.fits.corrected.unet import Layers, UNet
from cpfast.fits.relations import Folds
from cpfast.fits.tempering import narrowest
from cpfast.samples.batch import Batch

_ENTRIES, _LEAST_FRAMES, _MOST_FRAMES = 2**18, 16, 2048
_SMOOTHINGS = 3  # None, and out to 1 and 3 cells.
# A smoother width has fewer bad cells, which a few samples hardly show. Each step of smoothing may
# cost this share of the loss, divided by the share of errors that the quantile leaves out.
_SMOOTHING_BONUS = 1e-4
# The best of several checks is judged, so a small gain may be luck.
_LEAST_GAIN, _STANDARD_ERRORS = 0.05, 1.5


class Verdict(NamedTuple):
    losses: Tensor
    """For each held-out sample."""
    smoothing: int = 0
    trust: float = 1.0
    """The factor on the shifts that fits best. It is well below 1 if they are overfitted."""

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def beats(self, other: "Verdict") -> bool:
        """Whether the gain is worth having, and too large for chance."""
        gains = other.losses - self.losses
        if len(gains) < 2:
            return False
        error = float(gains.std()) / len(gains) ** 0.5
        return float(gains.mean()) > max(
            _STANDARD_ERRORS * error, _LEAST_GAIN * float(other.losses.mean())
        )


class Judge:
    """Takes the pinball loss at `quantile`, after a calibration on the same entries."""

    def __init__(
        self, frames: Frames, folds: Folds, quantile: float, generator: torch.Generator
    ) -> None:
        layout, rows = frames.layout, folds.held_out
        count = min(_MOST_FRAMES, max(_LEAST_FRAMES, _ENTRIES // layout.entries))
        places = torch.randperm(len(rows) * layout.leads, generator=generator, device="cpu")
        places = places[:count].to(rows.device)
        self._frames, self._quantile = frames, quantile
        self._rows, self._leads = rows[places // layout.leads], places % layout.leads
        self._samples, self._owners = folds.owners[self._rows].cpu().unique(return_inverse=True)
        self._errors = frames.errors(self._rows, self._leads).cpu()

    def of_scale(self, scale_of: Callable[[Batch], Tensor]) -> Verdict:
        """For a fit that leaves the centre where it is."""
        frames, own = self._frames, self._leads[:, None]
        rows, places = (x.to(own.device) for x in self._rows.cpu().unique(return_inverse=True))
        taken = frames.layout.take(scale_of(frames.batch.rows(rows)), places, own)
        widths = (taken / frames.shared(frames.fitted["level"], own))[:, 0]
        return Verdict(self._losses(self._errors, widths.float().cpu()))

    def of_network(self, network: UNet, layers: Layers, tempered: bool) -> Verdict:
        """With the trust that suits it best, and the smoothing or, if `tempered`, the power."""
        frames, parts = self._frames, []
        count = None if tempered else 1 if frames.layout.space.meshes else _SMOOTHINGS
        size = frames_at_once(frames.layout, self._rows.device)
        for rows, leads in zip(self._rows.split(size), self._leads.split(size), strict=True):
            inputs = frames.inputs(rows, leads)
            shifts, widths = network(layers, inputs, leads)
            smoothed = torch.stack(smoothed_widths(frames.layout, widths, inputs)[:count])
            parts.append(torch.cat([shifts[None], smoothed * frames.pattern(leads)]))
        shifts, *choices = torch.cat(parts, 1).cpu()
        weighted = (shifts / choices[0]).where(~self._errors.isnan(), 0.0)
        slope = (weighted * self._errors).nansum() / (weighted * shifts).sum()
        trust = float(slope.nan_to_num(0.0).clamp(0, 1))
        errors, bonus = self._errors - trust * shifts, _SMOOTHING_BONUS / (1 - self._quantile)
        if tempered:
            best = narrowest(errors, choices)
            return Verdict(self._losses(errors, choices[best]), best, trust)
        verdicts = (
            Verdict(self._losses(errors, choice), i, trust) for i, choice in enumerate(choices)
        )
        return min(verdicts, key=lambda verdict: verdict.loss * (1 - bonus * verdict.smoothing))

    def _losses(self, errors: Tensor, widths: Tensor) -> Tensor:
        known = ~self._errors.isnan()
        ratios = (errors.abs() / widths)[known]
        if len(ratios) == 0:
            return ratios
        # In deterministic mode, older versions of torch refuse kthvalue on a GPU.
        above = len(ratios) - max(1, round(self._quantile * len(ratios)))
        halves = widths * ratios.topk(above + 1).values[-1]
        losses = halves + (errors.abs() - halves).relu() / (1 - self._quantile)
        by_frame = torch.stack([losses.where(known, 0.0), known.float()]).flatten(2).sum(2)
        totals = by_frame.new_zeros((2, len(self._samples))).index_add_(1, self._owners, by_frame)
        return (totals[0] / totals[1])[totals[1] > 0]
