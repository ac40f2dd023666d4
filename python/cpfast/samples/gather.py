"""The only code that looks at the type of a user's arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from cpfast.arrays.convert import refuse_fields
from cpfast.arrays.devices import ValueChecks
from cpfast.kernels.operations.select import are_plain
from cpfast.labels.labels import Part, check_climatology
from cpfast.samples.batch import Batch, Rows
from cpfast.samples.by_sample import BY_SAMPLE
from cpfast.samples.call import Call
from cpfast.samples.forms import Form, LabelledForm
from cpfast.samples.grids import broadcast
from cpfast.samples.identities import identities
from cpfast.samples.mesh_labels import mesh_labels
from cpfast.samples.meshes import check_meshes_flag
from cpfast.samples.predictions import Forecast, Members, Quantiles
from cpfast.samples.schema import Schema
from cpfast.samples.stored import Piece, Stored, Tile
from cpfast.samples.stored_meshes import StoredMeshes

ABSENT: Any = object()
_OF_QUANTILES = {"pred": "pred.lower", "upper": "pred.upper"}


@dataclass(eq=False)
class Samples:
    """A call's arrays, matched and checked. Those on disk have not been read."""

    schema: Schema
    form: Form
    source: Batch | Stored | StoredMeshes
    shared: dict[str, Tensor] = field(default_factory=dict)
    """A mask and weights that have no sample axis. The batches have that mask too."""
    part: Part = field(default_factory=dict)
    """Which part of the expected field they hold, if not all of it."""

    @property
    def count(self) -> int:
        return self.source.shape[0]

    def by_sample(self, name: str) -> Any:
        """One of the arguments that have a row for each sample, or None."""
        source = self.source
        return getattr(source, name) if isinstance(source, Batch) else source.by_sample.get(name)

    def shared_mask(self) -> Tensor | None:
        """A copy, in the field's shape, of a mask that has no sample axis."""
        if (mask := self.shared.get("mask")) is None:
            return None
        return broadcast("mask", mask, (1, *self.schema.field))[0].clone()

    def rows(self, rows: Rows) -> "Samples":
        """Some of them. Results for those cannot be restored."""
        return replace(self, source=self.source.rows(rows))

    def whole(self) -> Batch:
        """Views, for arrays that are in memory and in order."""
        return self.source if isinstance(self.source, Batch) else self.source.whole()

    def each_mesh(self) -> Iterator[Batch]:
        """As `Batch.each_mesh`. Stored meshes are read one at a time."""
        with self.batches(1) as batches:
            for _, _, batch in batches:
                yield from batch.each_mesh()

    def on_grid(self, why: str) -> Batch:
        """`whole`, for those that cannot take meshes. `why` ends the sentence that says so."""
        if self.schema.meshes:
            raise ValueError(f"these samples are meshes of different sizes, {why}.")
        return self.whole()

    def batches(
        self,
        rows: int,
        tiles: Sequence[Tile] = (),
        progress: Callable[[int], object] | None = None,
    ) -> AbstractContextManager[Iterator[Piece]]:
        """All samples of each tile in turn, with no read left running once the block is left.

        For meshes, `rows` counts points. Arrays that were checked in memory come as one batch.
        `progress` is told each one's entries.
        """
        whole = tuple(slice(0, size) for size in self.schema.field)
        if isinstance(self.source, Batch):
            return nullcontext(iter([(whole, slice(0, self.count), self.source)]))
        return closing(self.source.batches(rows, tiles or [whole], progress))


def gather(
    pred: Any = ABSENT,
    truth: Any = ABSENT,
    *,
    expect: Schema | None = None,
    sample_dim: str | None = None,
    names: Mapping[str, str] = {},
    single: bool = False,
    parts: bool = False,
    stored: bool = False,
    meshes: bool = False,
    keep_members: bool = False,
    known: Iterable[tuple[str, Tensor]] = (),
    checks: ValueChecks | None = None,
    **others: Any,
) -> Samples:
    """Match and check the arrays of one call. `others` are named as a batch's are, or are None.

    Args:
        expect: What they must be like.
        names: What the user calls any of them, if not that.
        single: Whether they may be one field, with no axis for the samples.
        parts: Whether they may hold only some of the expected labels.
        stored: Whether they are to be read a batch at a time.
        meshes: Whether they are meshes, even if they have one size.
        keep_members: Whether an ensemble is wanted itself, in place of its mean and its spread.
        known: A batch's `names` and `dates`, for plain arrays whose samples have labels elsewhere.
        checks: With these, values on a GPU are not waited for. The caller must read them.
    """
    check_meshes_flag(meshes)
    whole = (("pred", pred), ("upper", others.pop("upper", ABSENT)), ("truth", truth))
    arrays = {key: array for key, array in whole if array is not ABSENT}
    arrays |= {key: array for key, array in others.items() if array is not None}
    ensemble = pred if isinstance(pred, Members) else None
    for key, array in arrays.items():
        if isinstance(array, (Members, Quantiles, Forecast)) and (
            key != "pred" or (key in names and not keep_members)
        ):
            raise TypeError(
                f"{names.get(key, key)} is {type(array).__name__}, which stands for a spread of "
                "predictions. Here it must be a single array."
            )
    if isinstance(pred, Quantiles):
        arrays, names = {"pred": ABSENT, "upper": pred.upper} | arrays, _OF_QUANTILES
        arrays["pred"] = pred.lower
    elif isinstance(pred, Forecast):
        if "scale" in arrays:
            raise ValueError(
                "a Forecast is scaled by its own std, so leave scale out. For another scale, pass "
                "its mean as pred."
            )
        if expect is not None and expect.scaled is False:
            raise ValueError(
                f"{expect.origin} without a scale, but a Forecast is scaled by its std. Pass its "
                ".mean as pred, or pass a Forecast there as well."
            )
        arrays |= {"pred": pred.mean, "scale": pred.std}
    elif ensemble is not None:
        if "scale" in arrays:
            raise ValueError(
                "Members are scaled by their own spread, so leave scale out. For another scale, "
                "pass their mean as pred."
            )
        arrays["pred"] = ensemble.array
    keep_members = ensemble is not None and (keep_members or bool(expect and expect.keeps_members))
    kinds = _kinds(arrays, ensemble, expect) | {"keeps_members": keep_members}
    first = next(iter(arrays.values()))
    bare = len(arrays) == 1 + (truth is not ABSENT) and not (
        stored or meshes or sample_dim or known
    )
    fits = bare and are_plain(pred, pred if truth is ABSENT else truth)
    if fits and (expect is None or (expect.field == first.shape[1:] and not expect.meshes)):
        # The commonest calls, which would otherwise spend longer here than in their kernels.
        _check_climatology(arrays, expect, None)
        schema = Schema(tuple(first.shape[1:]), tensors=True, own_weights=False, **kinds)
        observed = None if truth is ABSENT else truth.detach()
        return Samples(
            schema, Form(first), Batch(first.shape, first.device, observed, first.detach())
        )
    by_sample = {key: arrays.pop(key) for key in BY_SAMPLE if key in arrays}
    for key, array in arrays.items():
        refuse_fields(names.get(key, key), array)
    waiting = checks or ValueChecks()
    call = Call(arrays, names, ensemble, keep_members, expect, sample_dim, single, parts, waiting)
    if meshes or call.are_meshes():
        form, source, shared, part = call.as_meshes(stored)
    elif stored or call.goes_by_labels():
        form, source, shared, part = call.as_stored(stored)
    else:
        form, source, shared, part = call.as_grids()
    count, *sizes = source.shape
    own_weights = "weights" in arrays and "weights" not in shared
    labels = mesh_labels(arrays, sizes, expect) if source.meshes else form.labels
    schema = Schema(
        tuple(sizes), labels, source.meshes,
        own_weights=own_weights, tensors=isinstance(form.example, Tensor),
        listed=call.listed, **kinds,
    )  # fmt: skip
    if expect is not None and not part:
        expect.check_field(names.get("pred", "pred"), schema)
    _check_climatology(arrays, expect, form)
    rows = {
        key: BY_SAMPLE[key](form.in_sample_order(names.get(key, key), given), count, form)
        for key, given in by_sample.items()
    }
    if rows := rows | identities(form.samples) | dict(known):
        source = replace(source, **(rows if isinstance(source, Batch) else {"by_sample": rows}))
    if checks is None:
        waiting.read()
    return Samples(schema, form, source, shared, part)


def _kinds(arrays: Mapping[str, Any], ensemble: Members | None, expect: Schema | None) -> Any:
    """The part of a schema that the arguments' presence tells, compared with what is expected."""
    members = 0 if ensemble is None else ensemble.count
    given = {
        "scaled": "scale" in arrays or members > 0,
        "history": "history" in arrays,
        "features": "features" in arrays,
        "strata": "strata" in arrays,
    }
    if expect is not None:
        members = expect.members_used(members)
        expect.check_kind("upper" in arrays, members)
        expect.check_given(**given)
        if "truth" in arrays and not (expect.listed and not expect.meshes):
            expect.check_given(own_weights="weights" in arrays)
    return given | {"quantiles": "upper" in arrays, "members": members}


def _check_climatology(arrays: Mapping[str, Any], expect: Schema | None, form: Form | None) -> None:
    if expect is not None and "truth" in arrays:
        check_climatology(expect.labels, form.given if isinstance(form, LabelledForm) else None)
