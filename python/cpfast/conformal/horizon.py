"""For how many leads a rollout can be trusted."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cpfast.arguments import Share, as_confidence, as_share
from cpfast.arrays.convert import Data
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.calibration.selection import select_radii
from cpfast.conformal.guarantees import Cell
from cpfast.conformal.ranks import least_samples
from cpfast.conformal.spec import BandSpec
from cpfast.errors import public, warn
from cpfast.labels.dimensions import TIME, meanings
from cpfast.labels.labels import COLUMNS, Labels
from cpfast.samples.batch import Batch
from cpfast.samples.gather import gather
from cpfast.samples.partitioned import for_each_field
from cpfast.samples.predictions import Members, Quantiles
from cpfast.samples.schema import Schema
from cpfast.samples.strata import StrataOption


@public
@for_each_field
def trust_horizon(
    pred: Data | Members,
    truth: Data,
    tolerance: float,
    alpha: Share = 0.05,
    *,
    relative: bool = False,
    confidence: Share | None = None,
    mask: Data | None = None,
    clusters: StrataOption = None,
    meshes: bool = False,
    sample_dim: str | None = None,
    lead_dim: str | None = None,
) -> int:
    """Find for how many leads a new rollout's RMS error stays within `tolerance`.

    With probability at least 1 − α, a rollout that is exchangeable with these keeps within the
    tolerance at every one of that many first leads. Clusters, and dated rollouts that depend on
    each other, are treated as by `calibrate`. For the latter the probability is about 1 − α.

    Args:
        pred: Rollouts that the model was not trained on, [n, lead, *rest]. The RMS is over `rest`.
            A rollout is not trusted from the first lead at which it is not finite. `Members` are
            judged by their mean. Meshes are a list of [points, lead, *rest], as `rollout` gives.
        truth: Their truths. Cells that are NaN are left out, and a rollout is not trusted from the
            first lead that has no truth at all.
        tolerance: The largest RMS error that is of use to you, in the data's units.
        alpha: The probability that a new rollout exceeds the tolerance sooner.
        relative: Whether the tolerance is a share of the truth's RMS at each lead.
        confidence: As for `calibrate`: the probability with which the level 1 − α holds for this
            very set of rollouts, and not only on average over such sets.
        mask: True in the cells that count.
        clusters: As for `calibrate`. The horizon is then for a rollout of a new cluster.
        meshes: Whether samples of one size are meshes, with their points first.
        sample_dim: The samples' dimension, for named arrays whose names do not tell.
        lead_dim: The leads' dimension, likewise.

    Returns:
        The number of leads. With too few samples for α it is 0, with a warning.

    Examples:
        >>> rates = np.linspace(0.1, 0.2, 19)
        >>> errors = rates[:, None] * np.arange(1, 11)
        >>> cpfast.trust_horizon(errors, np.zeros((19, 10)), 0.9)
        4
    """
    miss, limit = as_share(alpha, "alpha"), _check_tolerance(tolerance)
    level, checks = as_confidence(confidence), ValueChecks()
    if isinstance(pred, Quantiles):
        raise TypeError("Quantiles have no RMS error. Pass the median as pred.")
    samples = gather(
        pred,
        truth,
        mask=mask,
        clusters=clusters,
        meshes=meshes,
        sample_dim=sample_dim,
        checks=checks,
    )
    grids: Iterable[Batch]
    if samples.schema.meshes:
        grids = (_leads_first(_points_last(mesh), None, lead_dim) for mesh in samples.each_mesh())
    else:
        batch = _leads_first(samples.whole(), samples.form.labels, lead_dim)
        grids = map(batch.rows, batch.pieces())
    within, observed = torch.cat([_judge(grid, limit, relative) for grid in grids]).unbind(1)
    count, length = within.shape
    # Each rollout's count, and whether it ended for lack of a truth.
    leads = within.long().cumprod(1).sum(1)
    cut = leads == observed.long().cumprod(1).sum(1)
    # The leads that a rollout loses are its score, and the radius is what a new one may lose.
    lost = (length - leads).double()
    known = {name: samples.by_sample(name) for name in ("clusters", "names", "dates")}
    scores = Batch(lost.shape, lost.device, lost, torch.zeros_like(lost), **known)
    findings, radii = select_radii(BandSpec(Cell(Schema(()), confidence=level)), scores, [miss])
    bound = (length - radii.sides[0][0, 0]).clamp(min=-1).long()
    cut_short = (cut & (leads <= bound) & (leads < length)).sum()
    figures = [bound, cut_short, observed.sum(), radii.samples[0].long()]
    horizon, lacking, seen, units = checks.read(torch.stack(figures))
    if not seen:
        raise ValueError("there is no observation: every truth is NaN or masked.")
    if horizon < 0:
        asked = f"alpha = {float(miss):g}{'' if level is None else ' with this confidence'}"
        unit = "clusters" if findings.spec.guarantee.clustered else "samples"
        warn(
            f"{asked} needs at least {least_samples(miss, 1, level)} {unit}, so with "
            f"{units} the horizon is 0. Add {unit} or raise alpha."
        )
        return 0
    if lacking:
        warn(
            f"{lacking} of {count} rollouts end at a lead with no truth, which may "
            f"have shortened the horizon to {horizon}. Leave out those samples or leads."
        )
    return horizon


def _judge(batch: Batch, tolerance: float, relative: bool) -> Tensor:
    """[n, 2, lead]: whether each lead is within the tolerance, and whether it has a truth."""
    truth, shape = batch.truth.double(), (*batch.shape[:2], -1)
    counted = ~truth.isnan() if batch.mask is None else ~truth.isnan() & batch.mask
    cells = counted.reshape(shape).sum(2)

    def rms(values: Tensor) -> Tensor:
        return (values.where(counted, 0.0).square_().reshape(shape).sum(2) / cells).sqrt()

    error = rms(batch.pred - truth)
    within = error.isfinite() & (error <= (tolerance * rms(truth) if relative else tolerance))
    return torch.stack([within, cells > 0], 1)


def _check_tolerance(tolerance: object) -> float:
    numeric = hasattr(tolerance, "__float__") and not isinstance(tolerance, bool)
    if not numeric or len(getattr(tolerance, "shape", ())):
        raise TypeError(f"tolerance is {tolerance!r}. It must be one number.")
    limit = float(tolerance)  # type: ignore[arg-type]
    if not 0 <= limit < math.inf:
        raise ValueError(f"tolerance is {limit}. It must be finite and at least 0.")
    return limit


def _points_last(mesh: Batch) -> Batch:
    if len(mesh.field) < 2:
        raise ValueError(
            "pred has meshes with no axis for leads. Each must be [points, lead, *rest]."
        )
    return mesh.permuted([*range(1, len(mesh.field)), 0])


def _leads_first(batch: Batch, labels: Labels | None, lead_dim: str | None) -> Batch:
    if not batch.field:
        raise ValueError(f"pred has shape {tuple(batch.shape)}. It must be [n, lead, *rest].")
    if labels is None or labels.dims == (COLUMNS,):
        if lead_dim is not None:
            raise ValueError(
                f"lead_dim is {lead_dim!r}, but the arrays have no dimension names. "
                "Leave it out, with the leads on axis 1, or pass DataArrays."
            )
        return batch
    named = [dim for dim, role in meanings(labels).items() if role == TIME]
    lead = named[0] if lead_dim is None and len(named) == 1 else lead_dim
    if lead not in labels.dims:
        raise ValueError(
            f"lead_dim is {lead_dim!r}, and the field has dimensions {labels.dims}. It "
            "must name the one that holds the leads."
        )
    index = labels.index(lead)
    ordered = index is not None and index.values.dtype.kind in "iufmM"
    if index and ordered and (index.values[1:] <= index.values[:-1]).any():
        raise ValueError(f"the labels of {lead!r} do not rise. Sort them with .sortby({lead!r}).")
    axis = labels.dims.index(lead)
    return batch.permuted([axis, *(i for i in range(len(labels.dims)) if i != axis)])
