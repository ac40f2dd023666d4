"""The strata of a command's samples, and of the batches that a model is run on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cpfast.labels.labels import Labels
from cpfast.samples.strata import Strata, StrataOption, count_of, labels_named
from cpfast.workflows.text_files import read_labels


def read_strata(option: str, argument: str, pred: Labels) -> Strata:
    """What `--strata` or `--clusters` names, for all the samples of the forecasts' file."""
    dim, path = pred.dims[0], Path(argument)
    values = labels_named(argument, pred.only([dim]))
    if values is None:
        if not path.is_file():
            coords = [name for name, coord in pred.coords.items() if coord.dims == (dim,)]
            raise ValueError(
                f"--{option} is {argument!r}. It must be a file with a label on each line, a .npy "
                f"file, or one of {', '.join(['season', 'month', *coords])}."
            )
        values = (
            _read_npy(option, path) if path.suffix == ".npy" else read_labels(path, pred.sizes[dim])
        )
    return Strata.check(values, pred.sizes[dim], option)


class BatchStrata:
    """The option `strata` or `clusters` of `calibrate_model`, handed out as the samples come."""

    def __init__(self, name: str, strata: StrataOption, *, in_order: bool) -> None:
        """`in_order` says that the samples come as a list of all their labels would have them."""
        self._name, self._given = name, strata
        self._by_batch = callable(strata) or isinstance(strata, str)
        self._left: Strata | None = None
        if strata is None or self._by_batch:
            return
        if not in_order:
            raise ValueError(
                f"{name} lists the labels, but the samples may come in another order. "
                "Give the key of a dict batch that holds its labels, or a function of the batch."
            )
        self._left = self._checked(strata)

    def keep(self, samples: range, total: int) -> None:
        """Of the `total` samples, only these will come."""
        if self._left is not None:
            Strata.check(self._given, total, self._name)
            self._left = self._left[slice(samples.start, samples.stop)]

    def begin(self, batch: Any) -> None:
        if not self._by_batch:
            return
        self.check_used()
        key = self._given
        if isinstance(key, str) and not (isinstance(batch, Mapping) and key in batch):
            raise ValueError(f"{self._name} is {key!r}, but a batch has no such key.")
        self._left = self._checked(batch[key] if isinstance(key, str) else key(batch))

    def take(self, count: int, real: int) -> Strata | None:
        """Of the next `count` samples, the first `real`, which are no padding."""
        if (left := self._left) is None:
            return None
        if len(left.codes) < count:
            raise ValueError(f"{self._name} has fewer labels than there are samples.")
        self._left = left[slice(count, None)]
        return left[slice(real)]

    def check_used(self) -> None:
        if self._left is not None and len(self._left.codes):
            raise ValueError(f"{self._name} has more labels than there are samples.")

    def _checked(self, labels: Any) -> Strata:
        return Strata.check(labels, count_of(labels), self._name)


def _read_npy(option: str, path: Path) -> Any:
    try:
        return np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"--{option}: {path} is no .npy file of numbers or text ({error})."
        ) from error
