"""Calibration from batches, in one pass and with a small state."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any, Generic, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from ..files import PathLike
from ..kernels.arrays import Array, as_count, as_tensor
from ..kernels.fields import Fields, as_mask
from ..kernels.inputs import compute_dtype
from .accumulator import Accumulator, check_alike, fingerprint, scale_fingerprint
from .band import Band
from .calibrator_file import read_state, write_state
from .guarantees import Guarantee, GuaranteeName
from .kept import Largest, Pool
from .predictions import Prediction, Tails, array_of, check_fields, scores_for
from .ranks import Share, as_alphas, check_counts
from .scales import FittedScale

Bands = TypeVar("Bands", Band, list[Band])

_MAX_SAMPLES = 2**31 - 1
_MAX_AXES = 24


@dataclass(frozen=True)
class _Batches:
    """What the first batch shows, and the others must repeat."""

    field: list[int]
    precision: str
    scaled: bool
    quantiles: bool


class Calibrator(Accumulator, Generic[Bands]):
    """Takes batches and gives the band of `calibrate`, bit for bit, however they are split up.

    It keeps about α · `max_samples` scores a cell, on the device of the first batch. The options
    are those of `calibrate`, and `mask` is the one without a sample axis, which stays with the
    band.

    Args:
        max_samples: The most samples that will go in, those of merges and other ranks included.
            Fewer are fine.
        fit_scale: What `fit_scale` returned for other samples.
    """

    @overload
    def __init__(
        self: "Calibrator[Band]", alpha: Share = ..., *, max_samples: int, **options: Any
    ) -> None: ...
    @overload
    def __init__(
        self: "Calibrator[list[Band]]",
        alpha: Sequence[Share] | Array,
        *,
        max_samples: int,
        **options: Any,
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        alpha: Share | Sequence[Share] | Array = 0.05,
        *,
        max_samples: int,
        mask: Array | None = None,
        guarantee: GuaranteeName = "cell",
        over: int | Iterable[int] | None = None,
        fraction: Share | None = None,
        weights: Array | None = None,
        tails: Tails = "symmetric",
        fit_scale: FittedScale | None = None,
    ) -> None:
        where = "Calibrator"
        if not isinstance(fit_scale, FittedScale | None):
            raise TypeError(
                f"{where}: fit_scale is {fit_scale!r}. A stream cannot be split for fitting: pass "
                "what cpfast.fit_scale returned for other samples."
            )
        self._fitted: FittedScale | None = fit_scale
        self._alphas, self._several = as_alphas(alpha, where)
        self._max_samples = as_count(max_samples, "max_samples", where)
        if self._max_samples > _MAX_SAMPLES:
            raise ValueError(f"{where}: max_samples is {max_samples}. The limit is 2**31 - 1.")
        self._options: dict[str, Any] = {
            "name": guarantee,
            "over": tuple(over) if isinstance(over, Iterator) else over,
            "fraction": fraction,
            "tails": tails,
            "mask": None if mask is None else as_mask(mask, where).cpu().clone(),
            "weights": None if weights is None else as_tensor(weights, "weights", where).clone(),
        }
        # The field is not known yet, so a stand-in serves to refuse what no field would allow.
        self._promise = self._guarantee(
            where, [1] * _MAX_AXES, mask=None, weights=None if weights is None else 1
        )
        self._batches: _Batches | None = None
        self._sides: list[Largest | Pool] = []
        self._device = torch.device("cpu")
        self._gives_tensors = self._torn = False

    @property
    def max_samples(self) -> int:
        return self._max_samples

    @property
    def nbytes(self) -> int:
        """The size of the state."""
        return sum(each.nbytes for side in self._sides for each in side.tensors().values())

    def update(
        self,
        pred: Prediction,
        truth: Array,
        *,
        scale: Array | None = None,
        mask: Array | None = None,
    ) -> Self:
        """Add a batch [n, *field], as `calibrate` takes it. One that is refused changes nothing."""
        where = "Calibrator.update"
        fields: Fields = check_fields(where, pred, truth=truth, scale=scale, mask=mask)
        dtype = compute_dtype([fields.truth, fields.pred, fields.upper, fields.scale])
        precision = str(dtype).removeprefix("torch.")
        batch = _Batches([*fields.field], precision, scale is not None, fields.upper is not None)
        if self._batches is not None:
            check_alike(where, asdict(self._batches), asdict(batch), "this batch")
        if self._batches is not None and fields.device != self._device:
            raise ValueError(
                f"{where}: this batch is on {fields.device}, but the state is on {self._device}. "
                "Move the batch there, or load the state with device=."
            )
        stays = mask is not None and as_mask(mask, where).ndim <= len(fields.field)
        promise = self._promise_for(where, batch, mask if stays else None)
        self._check_room(where, fields.shape[0])
        if self._fitted is not None:
            fields = self._fitted._calibration(where, fields)
        arranged = promise.arrange(fields)
        sources = [arranged.source(each) for each in scores_for(promise.tails, batch.quantiles)]
        if self._batches is None:
            self._start(where, promise, batch, fields.device, torch.is_tensor(array_of(pred)))
        with self._changing():
            for side, source in zip(self._sides, sources, strict=True):
                side.update(source)
            self._samples += fields.shape[0]
        return self

    def band(self) -> Bands:
        """Return the band of the samples so far, or one for each alpha. More may follow."""
        radii, samples = self._radii()
        check_counts("Calibrator.band", samples, min(self._alphas), tails=len(radii))
        return self._bands(self._promise, radii, samples)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the state to one HDF5 file, atomically."""
        over = self._options["over"]
        options = {
            "alpha": [str(alpha) for alpha in self._alphas],
            "several": self._several,
            "over": None if over is None else torch.as_tensor(over).tolist(),
        }
        arrays = {name: self._options[name] for name in ("mask", "weights")}
        arrays["fit_scale"] = self._fitted
        write_state(path, options, arrays, self._packet(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, *, device: torch.device | str = "cpu") -> "Calibrator[Any]":
        """Read a saved state, to go on with batches on `device`. `samples` says how far it got."""
        options: dict[str, Any]
        with read_state(path, device) as (options, arrays, packet):
            settings, alphas = packet.facts["settings"], [*map(Fraction, options["alpha"])]
            calibrator: Calibrator[Any] = Calibrator(
                alphas if options["several"] else alphas[0],
                over=options["over"],
                fraction=settings["fraction"] and Fraction(settings["fraction"]),
                **{name: settings[name] for name in ("max_samples", "guarantee", "tails")},
                **arrays,
            )
            calibrator._absorb(packet, "Calibrator.load")
        return calibrator

    def __repr__(self) -> str:
        alphas = ", ".join(f"{float(alpha):g}" for alpha in self._alphas)
        field = "" if self._batches is None else f", field {self._promise.field}"
        return (
            f"Calibrator({self._promise.name} at alpha {alphas}; {self._samples} of at most "
            f"{self._max_samples} samples{field})"
        )

    def _radii(self) -> tuple[list[Tensor], Tensor]:
        """Each side's radii [alphas, groups], and the observed samples [groups]."""
        self._check_whole()
        if not self._samples:
            raise ValueError("Calibrator.band: there are no samples yet. Call update first.")
        alphas = [alpha / len(self._sides) for alpha in self._alphas]
        found = [side.radii(alphas) for side in self._sides]
        return [radii for radii, _ in found], found[0][1]

    def _bands(self, promise: Guarantee, radii: Sequence[Tensor], samples: Tensor) -> Bands:
        assert self._batches is not None
        bands = [
            Band(
                promise,
                alpha,
                [side[i] for side in radii],
                samples,
                scaled=self._batches.scaled,
                quantiles=self._batches.quantiles,
                tensors=self._gives_tensors,
                fitted_scale=self._fitted,
            )
            for i, alpha in enumerate(self._alphas)
        ]
        return cast(Bands, bands if self._several else bands[0])

    def _guarantee(self, where: str, field: Sequence[int], **changes: Any) -> Guarantee:
        return Guarantee.check(where, field, **self._options | changes)

    def _promise_for(self, where: str, batch: _Batches, mask: object) -> Guarantee:
        """`mask` is one without a sample axis that came with the samples."""
        if self._batches is not None and mask is None:
            return self._promise
        if batch.quantiles and self._promise.name == "l2":
            raise ValueError(f"{where}: guarantee 'l2' is a ball around one pred, not Quantiles.")
        own = self._options["mask"]
        if own is not None and own.ndim > len(batch.field):
            raise ValueError(
                f"{where}: the calibrator's mask has shape {tuple(own.shape)}, but the field is "
                f"{tuple(batch.field)}. Give a mask with a sample axis to update instead."
            )
        promise = self._promise
        if self._batches is None:
            promise = self._guarantee(where, batch.field)
        if mask is None:
            return promise
        masked = self._guarantee(where, batch.field, mask=mask)
        if self._batches is not None or own is not None:
            check_alike(where, _arrays_of(promise), _arrays_of(masked), "these samples")
        return masked

    def _check_room(self, where: str, more: int) -> None:
        self._check_whole()
        if self._samples + more > self._max_samples:
            raise ValueError(
                f"{where}: {self._samples} samples and {more} more would pass max_samples = "
                f"{self._max_samples}. Nothing was added, and band() still works; for more, start "
                "again with a larger max_samples. If you expected no more, some are repeats, as "
                "DistributedSampler makes: use cpfast.shard."
            )

    def _start(
        self, where: str, promise: Guarantee, batch: _Batches, device: torch.device, tensors: bool
    ) -> None:
        kind = Pool if promise.name == "average" else Largest
        scores = scores_for(promise.tails, batch.quantiles)
        dtype = {"float32": torch.float32, "float64": torch.float64}[batch.precision]
        like = torch.empty(0, dtype=dtype, device=device)
        alpha = max(self._alphas) / len(scores)
        try:
            self._sides = [kind(promise, alpha, self._max_samples, like) for _ in scores]
        except RuntimeError as error:
            raise ValueError(
                f"{where}: the state for max_samples = {self._max_samples} and field "
                f"{promise.field} does not fit in the memory of {device}. Lower max_samples, or "
                "calibrate a part of the field at a time."
            ) from error
        self._promise, self._batches = promise, batch
        self._device, self._gives_tensors = like.device, tensors

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C or a lack of memory can stop a change halfway, and must not give a wrong band."""
        self._torn = True
        yield
        self._torn = False

    def _check_whole(self) -> None:
        if self._torn:
            raise ValueError(
                "Calibrator: an update or merge was interrupted halfway, so this state is not "
                "that of any set of samples. Load a saved one, or start again."
            )

    def _settings(self) -> dict[str, Any]:
        promise = self._promise
        settings = {
            "alpha": ", ".join(map(str, self._alphas)),
            "max_samples": self._max_samples,
            "guarantee": promise.name,
            "fraction": promise.fraction and str(promise.fraction),
            "tails": promise.tails,
            "fit_scale": scale_fingerprint(self._fitted),
        }
        if self._batches is None:
            return settings
        return settings | asdict(self._batches) | _arrays_of(promise)

    def _tensors(self) -> dict[str, Tensor]:
        self._check_whole()
        if self._batches is None:
            return {}
        state = {
            f"{name}.{i}": tensor
            for i, side in enumerate(self._sides)
            for name, tensor in side.tensors().items()
        }
        state["gives_tensors"] = torch.tensor([self._gives_tensors])
        return state if self._promise.mask is None else state | {"mask": self._promise.mask}

    def _add(
        self, settings: dict[str, Any], tensors: dict[str, Tensor], samples: int, where: str
    ) -> None:
        self._check_room(where, samples)
        if self._batches is None:
            batch = _Batches(*(settings[name] for name in _Batches.__annotations__))
            promise = self._promise_for(where, batch, tensors.get("mask"))
            check_alike(where, _arrays_of(promise), settings)
            device = next(each.device for name, each in tensors.items() if name.endswith(".0"))
            self._start(where, promise, batch, device, bool(tensors["gives_tensors"]))
        states = [
            {
                name.removesuffix(f".{i}"): tensor.to(self._device)
                for name, tensor in tensors.items()
                if name.endswith(f".{i}")
            }
            for i in range(len(self._sides))
        ]
        pairs = list(zip(self._sides, states, strict=True))
        if not all(side.fits(state, samples) for side, state in pairs):
            raise ValueError(f"{where}: the kept scores do not match their settings.")
        with self._changing():
            for side, state in pairs:
                side.add(state)
            self._samples += samples

    def _blank(self) -> Self:
        options = self._options | {"fit_scale": self._fitted}
        options["guarantee"] = options.pop("name")
        alpha: Any = self._alphas if self._several else self._alphas[0]
        return cast(Self, Calibrator(alpha, max_samples=self._max_samples, **options))

    def _home(self) -> torch.device | None:
        return None if self._batches is None else self._device


def _arrays_of(promise: Guarantee) -> dict[str, Any]:
    return {
        "over": list(promise.over),
        "weights": fingerprint(promise.weights),
        "the mask without a sample axis": fingerprint(promise.mask),
    }
