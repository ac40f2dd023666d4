"""Which samples or frames a slice on the command line stands for."""

import numpy as np
from numpy.typing import NDArray

from cpfast.errors import warn
from cpfast.labels.labels import Labels
from cpfast.labels.times import with_dates


def positions_of(span: slice | None, labels: Labels, axis: int) -> slice:
    """Along the samples (axis 0) or the frames (1). Ends that are text are dates, and included."""
    if span is None:
        return slice(None)
    dim, option = labels.dims[axis], ("--samples", "--frames")[axis]
    dates, ends = _iso_dates(labels, dim), (span.start, span.stop)
    if not any(isinstance(end, str) for end in ends):
        years = {date[:4] for date in dates}
        for end in (end for end in ends if str(end) in years):
            advice = f"For that year, give its months, as in {end}-01:{end}-12."
            if end > len(dates):
                raise ValueError(f"{option} counts positions, and {end} is past the last. {advice}")
            date = dates[min(end, len(dates) - 1)][:10]
            warn(f"{option} counts positions, so {end} stands for {date}. {advice}")
        return span
    if not (known := dates[dates != ""].tolist()):
        is_record = not axis and any(any(_iso_dates(labels, x)) for x in labels.dims[1:2])
        advice = (
            "Use --valid-time if the truth is one long record, or give" if is_record else "Give"
        )
        raise ValueError(
            f"{option} gives dates, but {dim!r} has none. {advice} positions, as in 0:10."
        )
    # ISO dates sort as text in any calendar, and "~" sorts after whatever completes one.
    first, last = ((end or "").replace(" ", "T") for end in ends)
    chosen = np.flatnonzero((dates != "") & (dates >= first) & (dates <= f"{last}~"))
    if not len(chosen):
        raise ValueError(
            f"no date of {option} is in {dim!r}, which runs from {min(known)} to {max(known)}."
        )
    if (np.diff(chosen) > 1).any():
        raise ValueError(
            f"the dates of {option} do not lie together, because {dim!r} is not in order. Sort "
            "the file by it, or give positions."
        )
    return slice(int(chosen[0]), int(chosen[-1]) + 1)


def _iso_dates(labels: Labels, dim: str) -> NDArray[np.str_]:
    """Empty text stands for a label that is no date."""
    index = labels.index(dim)
    values = np.array([]) if index is None else with_dates(index).values
    dates = values.astype("M8[s]").tolist() if values.dtype.kind == "M" else values
    return np.array([date.isoformat() if hasattr(date, "year") else "" for date in dates], str)
