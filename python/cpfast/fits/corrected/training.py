"""Training a correction, and giving it up if the learned scale does as well."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from cpfast.fits.corrected.applying import correction_shapes, frames_at_once
from cpfast.fits.corrected.frames import Frames, constants_for, unmoved
from cpfast.fits.corrected.optimiser import Optimiser
from cpfast.fits.corrected.options import Symmetry, TrainingOptions
from cpfast.fits.corrected.unet import Layers, UNet
from cpfast.fits.corrected.validation import Judge, Verdict
from cpfast.fits.corrected.whitening import Whitening
from cpfast.fits.relations import Folds
from cpfast.fits.space import SMOOTHINGS
from cpfast.samples.batch import Batch

_EPOCHS, _LEAST_ITERATIONS, _MOST_ITERATIONS = 30, 150, 700
_MOST_FOR_MESHES = 500
_WARM_UP, _CHECKS, _PATIENCE = 10, 8, 3
_CHECKED_SHARE = 0.5  # Of the iterations. The others use the held-out samples too.
_LEAST_TRUST = 0.8  # Below this the network overfits, and must not train on unchecked.
_MOST_FRAMES, _MOST_CELLS = 64, 2**15  # In a batch, and in the part of a frame that it takes.
_SAMPLED_ENTRIES = 2**18  # For statistics of the inputs.
# The power of the errors that a width follows, and the quantile that it is judged at.
_FOR_CELLS, _FOR_WHOLE_GROUPS = (2, 0.98), (3, 0.998)


def fit_correction(
    frames: Frames,
    folds: Folds,
    options: TrainingOptions,
    rival: Callable[[Batch], Tensor],
) -> dict[str, Tensor] | None:
    """The parameters, or None if the scale `rival` does as well on the held-out samples.

    `frames` has the learned fit's parameters.
    """
    layout, device = frames.layout, frames.batch.device
    for symmetry in options.symmetries:
        _check_symmetry(symmetry, frames)
    if len(folds.owners[folds.held_out].unique()) < 2:
        return None
    fitted = frames.fitted | constants_for(layout)
    frames = replace(
        frames, fitted={name: parameter.to(device) for name, parameter in fitted.items()}
    )
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), torch.no_grad():
        placed = Folds(*(rows.to(device) for rows in folds))
        found = _Training(frames, placed, options).run(rival)
    return found and {name: found[name].cpu() for name in correction_shapes(layout)}


class _Training:
    def __init__(self, frames: Frames, folds: Folds, options: TrainingOptions) -> None:
        self._frames, self._options = frames, options
        self._folds, self._rows = folds, folds.training
        self._power, self._quantile = _FOR_WHOLE_GROUPS if options.whole_groups else _FOR_CELLS
        self._generator = torch.Generator().manual_seed(0)
        layout = frames.layout
        self._network, self._part = UNet(layout), _part_of(layout.size)
        # Six frames of 64 × 64. Smaller frames come in larger batches, and still take less time.
        entries = layout.channels * math.prod(self._part)
        # A row of points drawn from a whole mesh tells more than as many neighbouring cells.
        size = (192 if layout.space.meshes else 384) / math.sqrt(entries)
        self._batch = min(_MOST_FRAMES, max(1, round(size)))
        self._biases, self._halves = self._describe_samples(folds.halves)
        self._whitening = self._whiten()

    def run(self, rival: Callable[[Batch], Tensor]) -> dict[str, Tensor] | None:
        """Train at a constant rate with checks, and if that pays, anneal on all the samples."""
        network, every = self._network, torch.cat([self._rows, self._folds.held_out])
        usual = _EPOCHS * len(every) * network.layout.leads // self._batch
        usual = min(usual, _MOST_FOR_MESHES) if network.layout.space.meshes else usual
        total = self._options.iterations or min(_MOST_ITERATIONS, max(_LEAST_ITERATIONS, usual))
        checked = math.ceil(_CHECKED_SHARE * total)
        judge = Judge(self._frames, self._folds, self._quantile, self._generator)
        weights = network.first_weights(self._generator).to(every.device)
        self._whitening.start(network.layers(weights))
        optimiser = Optimiser(network, weights)
        verdict, best, improving = self._train_with_checks(weights, optimiser, judge, checked)
        if not verdict.beats(judge.of_scale(rival)):
            return None
        if improving and verdict.trust > _LEAST_TRUST:
            batches, rest = self._batches(every), total - checked
            for step in range(rest):
                # The model's own errors need not be symmetric, so training ends on those alone.
                gradient = self._gradient(weights, *next(batches), augment=step < 0.8 * rest)
                optimiser.step(gradient, 1 - step / rest)
            best = weights
        else:
            network.shrink_shifts(network.layers(best), verdict.trust)
        layers = self._layers(best)
        return self._frames.fitted | {
            "weights": torch.cat([layers[name].flatten() for name in network.shapes]),
            "smoothing": (torch.arange(SMOOTHINGS, device="cpu") == verdict.smoothing).float(),
        }

    def _train_with_checks(
        self, weights: Tensor, optimiser: Optimiser, judge: Judge, count: int
    ) -> tuple[Verdict, Tensor, bool]:
        """The best running mean of the weights, its verdict, and whether it came near the end."""
        batches, between = self._batches(self._rows), math.ceil(count / _CHECKS)
        mean, found = weights.clone(), []
        tempered = self._options.tempers(self._frames.layout.space)
        for step in range(1, count + 1):
            optimiser.step(self._gradient(weights, *next(batches)), min(1, step / _WARM_UP))
            mean.lerp_(weights, min(1, max(2 / between, 4 / step)))
            if (count - step) % between == 0:
                verdict = judge.of_network(self._network, self._layers(mean), tempered)
                found.append((verdict, mean.clone()))
                best = min(range(len(found)), key=lambda i: found[i][0].loss)
                if len(found) - best > _PATIENCE:
                    break
        return *found[best], len(found) - best <= 2

    def _gradient(
        self, weights: Tensor, rows: Tensor, leads: Tensor, *, augment: bool = True
    ) -> Tensor:
        frames, moves = self._frames, (unmoved, *self._options.symmetries * augment)
        move = moves[self._draw(len(moves))]
        inputs, errors, pattern = self._moved_and_cut(
            self._inputs(rows, leads, move),
            frames.errors(rows, leads, move),
            frames.pattern(leads, move),
        )
        known, power = ~errors.isnan(), self._power
        with torch.enable_grad():
            variable = weights.detach().requires_grad_()
            shifts, widths = self._network(self._layers(variable), inputs, leads)
            widths, misses = widths * pattern, (errors.nan_to_num(0.0) - shifts).abs()
            # The width's terms are least where it is the power mean of the misses.
            losses = widths + widths * (misses.detach() / widths) ** power / (power - 1)
            losses = losses + misses.square() / widths.detach()
            loss = losses.where(known, 0.0).sum() / known.sum().clamp(min=1)
            return torch.autograd.grad(loss, variable)[0]

    def _inputs(self, rows: Tensor, leads: Tensor, move: Symmetry = unmoved) -> Tensor:
        bias = self._frames.layout.take(self._biases, self._halves[rows], leads[:, None])
        return self._frames.inputs(rows, leads, move, bias)

    def _layers(self, weights: Tensor) -> Layers:
        return self._whitening.folded(self._network.layers(weights))

    def _batches(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Frames without end, each once in an epoch."""
        leads = self._frames.layout.leads
        while True:
            order = torch.randperm(len(rows) * leads, generator=self._generator, device="cpu")
            batches = order.to(rows.device).split(self._batch)
            for places in batches[: max(1, len(order) // self._batch)]:
                yield rows[places // leads], places % leads

    def _moved_and_cut(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        """The same random part of each, so that no cell keeps one place in its patch."""
        layout = self._frames.layout
        axes = zip(layout.size, self._part, layout.periodic, strict=True)
        for dim, (size, part, wraps) in enumerate(axes, -len(layout.size)):
            if wraps or part < size:
                start = self._draw(size if wraps else size - part + 1)
                arrays = tuple(each.roll(-start, dim).narrow(dim, 0, part) for each in arrays)
        return arrays

    def _draw(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self._generator, device="cpu"))

    def _describe_samples(self, own_halves: Tensor) -> tuple[Tensor, Tensor]:
        """Add each cell's mean error and mean anomaly, and the history's units, to the frames.

        A network would trust a mean error that holds the very errors it is to predict. So each
        half of the samples trains with the other half's. Returns the mean errors [3, *field] of
        the halves and of both, and for each sample which of them it trains with.
        """
        frames, rows, layout = self._frames, self._rows, self._frames.layout
        if layout.space.meshes:  # They have no cells in common.
            means = rows.new_zeros((3, *layout.space.slice_shape), dtype=torch.float32)
            frames.fitted.update(bias=means[0].clone(), usual=means[0].clone())
            return means, rows.new_zeros(frames.batch.shape[:1])
        sums = rows.new_zeros((2, 2, 2, layout.leads, layout.entries), dtype=torch.float32)
        at_once = max(1, frames_at_once(layout, rows.device) // layout.leads)
        for half, lead in itertools.product(range(2), range(layout.leads)):
            for part in filter(len, rows[own_halves == half].split(at_once * layout.leads)):
                leads = torch.full_like(part, lead)
                found = frames.errors(part, leads), frames.anomalies(part, leads[:, None])[:, 0]
                both = torch.stack(found).flatten(2)
                sums[:, :, half, lead] += torch.stack([both.nansum(1), (~both.isnan()).sum(1)])
        sums = torch.cat([sums, sums.sum(2, keepdim=True)], 2)
        means = sums.new_empty((6, *layout.space.field))
        by_lead = layout.by_lead(means)
        by_lead.copy_((sums[0] / sums[1].clamp(min=1)).view(by_lead.shape))
        frames.fitted.update(bias=means[2].clone(), usual=means[5].clone())
        if frames.history is not None:
            frames.fitted["history"] = self._history_units()
        halves = rows.new_full(frames.batch.shape[:1], 2)
        halves[rows] = 1 - own_halves
        return means[:3], halves

    def _history_units(self) -> Tensor:
        """Each frame's and channel's mean, and its mean distance from that."""
        count = max(8, _SAMPLED_ENTRIES // self._frames.layout.entries)
        rows = self._rows[:: math.ceil(len(self._rows) / count)]
        values = self._frames.past(rows).movedim(0, 2).flatten(2).double()
        average = values.nanmean(2).nan_to_num(0.0)
        typical = (values - average[..., None]).abs().nanmean(2)
        return torch.stack([average, typical.where(typical > 1e-30, 1.0)])

    def _whiten(self) -> Whitening:
        frames, layout = self._frames, self._frames.layout
        # The rows go from the least error to the largest, and the last may have blown up.
        rows = self._rows[: math.ceil(0.9 * len(self._rows))]
        count = min(len(rows) * layout.leads, _SAMPLED_ENTRIES // max(128, layout.entries))
        batches = itertools.islice(self._batches(rows), max(2, count // self._batch))
        pairs = ((self._inputs(*batch), frames.errors(*batch)) for batch in batches)
        return Whitening.of(self._network, pairs)


def _part_of(size: tuple[int, ...]) -> tuple[int, ...]:
    """The size of the part of a frame that one iteration looks at."""
    part = [*size]
    while math.prod(part) > _MOST_CELLS:
        part[part.index(max(part))] //= 2
    return tuple(part)


def _check_symmetry(symmetry: Symmetry, frames: Frames) -> None:
    layout = frames.layout
    shape = (1, 1, layout.channels, *layout.size)
    fits = getattr(symmetry, "ndim", len(layout.size)) == len(layout.size)
    probe = torch.zeros(shape, device=frames.batch.device)
    if not fits or getattr(symmetry(probe), "shape", None) != shape:
        raise ValueError(
            f"symmetries has {symmetry!r}, which does not map frames [channel, *space] of "
            f"shape {shape[2:]} to the same shape. Check it, and which axes are space."
        )
