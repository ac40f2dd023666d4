"""The course of snapshot training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cpfast.errors import public
from cpfast.plots.canvas import BLUE, GREEN, GREY, ORANGE, tidy

if TYPE_CHECKING:
    from cpfast.forecast import Epoch


@public
def plot_training(epochs: Sequence["Epoch"]) -> Figure:
    """Draw the losses and the learning rate of a training run, with its snapshots marked.

    Args:
        epochs: The `epochs` of what `train_snapshots` returned.

    Returns:
        A figure with the losses above and the learning rate below.

    Examples:
        >>> from cpfast import plots
        >>> model, trajectories = torch.nn.Conv1d(1, 1, 1), torch.randn(4, 2, 1, 8)
        >>> options = {"history": 1, "steps": 1, "cycles": 2, "epochs_per_cycle": 2}
        >>> training = cpfast.train_snapshots(model, trajectories, **options)
        >>> plots.plot_training(training.epochs).axes[1].get_xlabel()
        'epoch'
    """
    if not epochs:
        raise ValueError("epochs is empty. Pass train_snapshots(...).epochs.")
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    numbers = [epoch.number for epoch in epochs]
    top.plot(numbers, [epoch.loss for epoch in epochs], color=BLUE, label="training")
    if epochs[0].validation_loss is not None:
        losses = [epoch.validation_loss or 0.0 for epoch in epochs]
        top.plot(numbers, losses, color=ORANGE, label="validation")
    bottom.plot(numbers, [epoch.learning_rate for epoch in epochs], ".-", color=GREEN, ms=4)
    for ax in (top, bottom):
        for i, number in enumerate(epoch.number for epoch in epochs if epoch.snapshot):
            ax.axvline(number, color=GREY, ls="--", lw=1, label=None if i else "snapshot")
        tidy(ax)
    spans_decades = epochs[0].loss > 10 * min(epoch.loss for epoch in epochs) > 0
    top.set(yscale="log" if spans_decades else "linear", ylabel="loss")
    bottom.set(xlabel="epoch", ylabel="learning rate at\nthe epoch's start", ylim=(0, None))
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*top.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
