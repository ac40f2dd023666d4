"""What the network sees of a forecast, and the errors that it learns from."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cpfast.fits.corrected.layout import Layout
from cpfast.fits.corrected.options import Symmetry
from cpfast.fits.corrected.spectral import count_spectral, filters_for, spectral_features
from cpfast.fits.encoding import count_encoded, encoded, softened
from cpfast.fits.features import relative
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch

LARGEST_ERROR = 50.0  # In units of the mean error, as is the next.
_BLOWN_UP = 20.0  # A frame with a larger mean error teaches nothing about the others.


def count_inputs(layout: Layout) -> int:
    """For each channel."""
    leads = len(layout.near_leads) + len(layout.fixed_leads) + len(layout.std_leads)
    given = count_encoded(layout.space, layout.features)
    return leads + count_spectral(layout) + layout.history + given + 4


def constants_for(layout: Layout) -> dict[str, Tensor]:
    """What `Frames` needs beside the fitted parameters."""
    leads = {"near": layout.near_leads, "fixed": layout.fixed_leads, "std": layout.std_leads}
    found = {
        f"{name}_leads": torch.tensor(values, dtype=torch.int64, device="cpu")
        for name, values in leads.items()
    }
    return found | ({"filters": filters_for(layout)} if layout.is_grid else {})


def unmoved(values: Tensor) -> Tensor:
    return values


@dataclass(frozen=True)
class Frames:
    """Reads the frames at `rows` and `leads`, both [batch], as a symmetry `move` leaves them."""

    layout: Layout
    batch: Batch
    history: Tensor | None
    mask: Tensor | None
    """The one that all samples share."""
    fitted: dict[str, Tensor]
    logarithmic: bool

    def batches(self, rows: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every frame of these samples."""
        leads = self.layout.leads
        for places in torch.arange(len(rows) * leads, device=rows.device).split(size):
            yield rows[places // leads], places % leads

    def inputs(
        self, rows: Tensor, leads: Tensor, move: Symmetry = unmoved, bias: Tensor | None = None
    ) -> Tensor:
        """[batch, inputs, channel, *space], finite and free of units. The last marks gaps.

        `bias` [batch, 1, channel, *space] stands in for the fitted one.
        """
        layout, fitted, own = self.layout, self.fitted, leads[:, None]
        near = (own + fitted["near_leads"]).clamp(0, layout.leads - 1)
        seen = torch.cat([near, fitted["fixed_leads"].expand(rows.shape[0], -1)], 1)
        anomalies = self.anomalies(rows, seen, move)
        missing = anomalies[:, :1].isnan().float()
        found = [anomalies.nan_to_num(0.0)]
        if layout.is_grid:
            found.append(spectral_features(layout, found[0][:, :1], fitted["filters"]))
        if self.batch.scale is not None:
            seen = (own + fitted["std_leads"]).clamp(0, layout.leads - 1)
            stds = move(self._read(self.batch.scale, rows, seen)).abs()
            ratios = relative(stds, self.shared(fitted["typical"][-1], seen))
            found.append(ratios.add_(0.1).log_().nan_to_num_(0.0))
        if self.history is not None:
            average, typical = fitted["history"].view(2, layout.history, -1, *self._ones)
            found.append(softened(move(self.past(rows)), average, typical).nan_to_num(0.0))
        if self.batch.features is not None:
            found.append(self._features(rows, own, move))
        by_cell = [move(self.shared(fitted["bias"], own) if bias is None else bias)]
        by_cell += [self.shared(fitted["usual"], own), self.pattern(leads, move).log()[:, None]]
        return torch.cat([*found, *(x.expand_as(missing) for x in by_cell), missing], 1)

    def anomalies(self, rows: Tensor, leads: Tensor, move: Symmetry = unmoved) -> Tensor:
        """For `leads` [batch, k]. They are NaN where the forecast failed or is masked."""
        average, typical = self.fitted["average"], self.fitted["typical"][0]
        centres = move(self._centres(rows, leads))
        return softened(centres, self.shared(average, leads), self.shared(typical, leads))

    def errors(self, rows: Tensor, leads: Tensor, move: Symmetry = unmoved) -> Tensor:
        """[batch, channel, *space], signed and in units of the mean error; NaN where unknown."""
        batch, own = self.batch, leads[:, None]
        centres, truths = self._centres(rows, own), self._read(batch.truth, rows, own)
        if batch.mask is not None:
            truths = truths.where(self.layout.take(batch.mask, rows, own), torch.nan)
        if batch.scale is not None:
            truths = truths.where(~self._read(batch.scale, rows, own).isnan(), torch.nan)
        errors = move((truths / centres).log() if self.logarithmic else truths - centres)
        errors = (errors / self.shared(self.fitted["level"], own))[:, 0]
        errors = errors.where(errors.isfinite(), torch.nan).clamp(-LARGEST_ERROR, LARGEST_ERROR)
        wild = errors.abs().flatten(1).nanmean(1) > _BLOWN_UP
        return errors.float().masked_fill_(wild.view(-1, 1, *self._ones), torch.nan)

    def pattern(self, leads: Tensor, move: Symmetry = unmoved) -> Tensor:
        """[batch, channel, *space]: each cell's mean error over its slice's."""
        pattern: Tensor = move(self.shared(self.fitted["pattern"], leads[:, None]))
        return pattern[:, 0].abs().float()

    def past(self, rows: Tensor) -> Tensor:
        """The history, [batch, frames, channel, *space]."""
        assert self.history is not None
        layout, history = self.layout, self.history[rows]
        history = history.to(compute_dtype([history])).reshape(-1, *self._one_lead)
        if self.mask is not None:
            counted = self.mask[:1] if layout.space.has_leads else self.mask
            history = history.where(counted, torch.nan)
        history = layout.by_lead(history.where(history.isfinite(), torch.nan))
        return history.reshape(rows.shape[0], layout.history, -1, *layout.size)

    def shared(self, values: Tensor, leads: Tensor) -> Tensor:
        """`take` for what all samples share."""
        return self.layout.take(values[None], torch.zeros_like(leads[:, 0]), leads)

    @property
    def _ones(self) -> list[int]:
        return [1] * len(self.layout.size)

    @property
    def _one_lead(self) -> tuple[int, ...]:
        space = self.layout.space
        return (1, *space.field[1:]) if space.has_leads else space.field

    def _features(self, rows: Tensor, leads: Tensor, move: Symmetry) -> Tensor:
        layout, count = self.layout, self.batch.features.shape[-1]
        columns = [self._read(self.batch.features[..., i], rows, leads) for i in range(count)]
        stacked = torch.cat(columns, 1)
        if move is not unmoved:  # A symmetry may change the field's sign, but not a feature's.
            stacked = move(stacked) * move(torch.ones_like(stacked)).sign()
        found = encoded(layout.space, stacked.movedim(1, 0), layout.features, self.fitted)
        return found.movedim(0, 1)

    def _centres(self, rows: Tensor, leads: Tensor) -> Tensor:
        assert self.batch.pred is not None
        centres = self._read(self.batch.pred, rows, leads)
        if self.batch.upper is None:
            return centres
        return centres / 2 + self._read(self.batch.upper, rows, leads) / 2

    def _read(self, values: Tensor, rows: Tensor, leads: Tensor) -> Tensor:
        taken = self.layout.take(values, rows, leads).to(compute_dtype([values]))
        usable = taken.isfinite()
        if self.mask is not None:
            usable &= self.shared(self.mask, leads)
        return taken.where(usable, torch.nan)
