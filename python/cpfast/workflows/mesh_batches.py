"""A steady operator's dict batches, whose samples may be meshes with their own weights and mask."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import SequentialSampler

from cpfast.arrays.convert import as_raw_tensor, is_list_of_arrays

_NAMES = ("mask", "weights")


def of_one_size(batch: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The batch itself, or if its truths are in a list, each sample as a batch of one."""
    if not is_list_of_arrays(batch.get("y")):
        yield batch
        return
    for i in range(len(batch["y"])):
        yield {
            key: as_raw_tensor(value[i], f"a batch's {key!r}")[None]
            if is_list_of_arrays(value)
            else value
            for key, value in batch.items()
        }


class OwnArrays:
    """The options `mask` and `weights` where they name a batch's key or list all samples."""

    def __init__(
        self, options: Mapping[str, Any], first: object, sampler: object, shared: bool
    ) -> None:
        """`first` is the first batch, and `shared` says that several ranks share the samples."""
        steady = isinstance(first, Mapping)
        self.given = {
            name: value
            for name in _NAMES
            if isinstance(value := options.get(name), str) or (steady and is_list_of_arrays(value))
        }
        for name, value in self.given.items():
            if not steady:
                raise ValueError(f"{name} is {value!r}, but the batches are not dicts.")
            if not isinstance(value, str) and (
                shared or not isinstance(sampler, SequentialSampler | None)
            ):
                raise ValueError(
                    f"{name} is a list, but the samples may come in another order. Put "
                    f"each one's in its batch, and give that key, as in {name}='area'."
                )

    def of(self, batch: Mapping[str, Any], start: int, count: int) -> dict[str, list[Any]]:
        """Those of a batch's first `count` samples, when `start` have come before."""
        found = {}
        for name, value in self.given.items():
            if isinstance(value, str) and value not in batch:
                raise ValueError(f"{name} is {value!r}, but a batch has the keys {list(batch)}.")
            found[name] = [*(batch[value] if isinstance(value, str) else value[start:])[:count]]
        return found

    def check_used(self, samples: int) -> None:
        for name, value in self.given.items():
            if not isinstance(value, str) and len(value) != samples:
                raise ValueError(
                    f"data has {samples} samples but {name} has {len(value)}. Give "
                    "one array for each."
                )
