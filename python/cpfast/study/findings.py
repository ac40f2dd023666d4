"""What a study found, in plain sentences that are computed from the content of results.json."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from cpfast.reports.page import Finding

Results = dict[str, Any]

_METHODS = {
    "conformal": "the conformal band",
    "dropout": "MC dropout",
    "ensemble": "the ensemble",
}
_PREDICTORS = {
    "symmetries": "averaging over four symmetries",
    "ensemble": "averaging over the ensemble",
}


def findings_of(results: Results) -> list[Finding]:
    """A range of figures runs over the operators. A finding whose table is absent is left out."""
    return [
        _coverage(results),
        _calibration(results),
        _gaussian(results),
        *_rotation(results),
        *_widths(results),
        _accuracy(results),
    ]


def _coverage(results: Results) -> Finding:
    level = f"{100 * (1 - results['alpha']):.4g}%"
    verdicts = {
        words: _verdict(_trials(results, "methods", method)) for method, words in _METHODS.items()
    }
    kept = [words for words, verdict in verdicts.items() if verdict == "kept"]
    if unsure := [words for words, verdict in verdicts.items() if verdict == "unsure"]:
        claim = f"There are too few samples to tell whether {' or '.join(unsure)} reached {level}"
        claim += " coverage."
    elif len(kept) == len(_METHODS):
        claim = f"All three methods reached {level} coverage."
    elif kept:
        claim = f"Only {' and '.join(kept)} reached {level} coverage."
    else:
        claim = (
            f"No method reached {level} coverage{' for every model' if _several(results) else ''}."
        )
    band, dropout, ensemble = (_covered(results, "methods", method) for method in _METHODS)
    evidence = (
        f"The band held {band} of the test values, the intervals of MC dropout {dropout}, and "
        f"those of the ensemble {ensemble}."
    )
    if _METHODS["conformal"] in kept and any(
        trial["coverage"] < 1 - results["alpha"]
        for trial in _trials(results, "methods", "conformal")
    ):
        evidence += " The band's shortfall is within the sampling error."
    bands = [trial["mean_width"] for trial in _trials(results, "methods", "conformal")]
    for method in ("dropout", "ensemble") if all(bands) else ():
        pairs = zip(_trials(results, "methods", method), bands, strict=True)
        if _METHODS[method] in kept:
            times = _span((trial["mean_width"] / width for trial, width in pairs), ".1f")
            evidence += f" The intervals of {_METHODS[method]} were {times} times the band's width."
    return Finding(claim, evidence)


def _calibration(results: Results) -> Finding:
    winners: dict[str, list[str]] = {}
    for name, operator in results["operators"].items():
        areas = {m: operator["methods"][m]["miscalibration_area"] for m in _METHODS}
        winners.setdefault(min(areas, key=areas.__getitem__), []).append(name.upper())
    said = [
        _METHODS[method] + (f" for {' and '.join(names)}" if len(winners) > 1 else "")
        for method, names in winners.items()
    ]
    band, dropout, ensemble = (
        _span((trial["miscalibration_area"] for trial in _trials(results, "methods", m)), ".3f")
        for m in _METHODS
    )
    return Finding(
        f"Over all levels, the best calibrated of the three methods was {', and '.join(said)}.",
        f"The miscalibration area, which is 0 at best and 0.5 at worst, was {band} for the band, "
        f"{dropout} for MC dropout and {ensemble} for the ensemble.",
    )


def _gaussian(results: Results) -> Finding:
    bands = _trials(results, "methods", "conformal")
    tables = [operator["distribution"] for operator in results["operators"].values()]
    before, after = ([trial["miscalibration_area"] for trial in own] for own in (bands, tables))
    claim = "Taking the band for a Gaussian did not explain its miscalibration area"
    if all(left < whole for left, whole in zip(after, before, strict=True)):
        share = _span((1 - left / whole for left, whole in zip(after, before, strict=True)), ".0%")
        claim = f"Taking the band for a Gaussian caused {share} of its miscalibration area"
    elif _several(results):
        claim += " for every model"
    return Finding(
        f"{claim}.",
        f"The area was {_span(before, '.3f')} for the Gaussian that has the band's width, and "
        f"{_span(after, '.3f')} for the distribution of the same calibration errors, with no "
        "recalibration.",
    )


def _rotation(results: Results) -> Iterator[Finding]:
    if not (turned := _trials(results, "rotation", "test")):
        return
    evidence = (
        f"With the test data alone turned by 90°, the band held "
        f"{_covered(results, 'rotation', 'test')} of the values. Calibrated on turned data too, it "
        f"held {_covered(results, 'rotation', 'both')}."
    )
    if all(trial["flagged"] is not None for trial in turned):
        flagged, plain = (
            _span((trial["flagged"] for trial in _trials(results, "rotation", name)), ".0%")
            for name in ("test", "neither")
        )
        evidence += (
            f" A monitor, which needs no truth, flagged {flagged} of the turned inputs and {plain} "
            "of the unchanged ones."
        )
    claim = f"The band {_verdict(turned)}"
    if _verdict(turned) == "unsure":
        claim = "There are too few samples to tell whether the band kept"
    yield Finding(f"{claim} its coverage when the test data was turned.", evidence)


def _widths(results: Results) -> Iterator[Finding]:
    tables = [operator["widths"] for operator in results["operators"].values()]
    # An infinite width is stored as None, and has no ratio.
    if not all(table and all(row["width"] and row["ratio"] for row in table) for table in tables):
        return
    cell, joint = (
        [[row for row in table if row["guarantee"] == name] for table in tables]
        for name in ("cell", "joint")
    )
    cost = (whole[0]["width"] / trial[0]["width"] for whole, trial in zip(joint, cell, strict=True))
    best = min(range(len(joint[0])), key=lambda i: sum(rows[i]["ratio"] for rows in joint))
    if best:
        row = joint[0][best]
        ways = [_PREDICTORS.get(row["predictor"]), f"the {row['scale']} fit"]
        how = " and ".join(way for way in ways[: 1 + (row["scale"] != "none")] if way)
        left = _span((rows[best]["ratio"] for rows in joint), ".0%")
        evidence = f"With {how}, that band shrank to {left} of its width, with the same guarantee."
    else:
        evidence = "Neither averaging nor a fit made that band narrower."
    yield Finding(
        f"A band for whole trajectories was {_span(cost, '.1f')} times as wide as one for single "
        "values.",
        evidence,
    )


def _accuracy(results: Results) -> Finding:
    baseline = results["persistence"]["mae"]
    errors = {
        name.upper(): operator["methods"]["conformal"]["mae"]
        for name, operator in results["operators"].items()
    }
    ranked = sorted(errors, key=errors.__getitem__)
    if errors[ranked[0]] >= baseline:
        claim = f"{'No model beat' if _several(results) else f'{ranked[0]} did not beat'}"
        claim += " persistence."
    elif _several(results):
        claim = f"{ranked[0]} was the most accurate model, and {ranked[-1]} the least."
    else:
        claim = f"{ranked[0]} beat persistence."
    each = ", ".join(f"{errors[name]:#.3g} for {name}" for name in ranked)
    return Finding(
        claim,
        f"The mean absolute error was {each}, against {baseline:#.3g} for persistence, which "
        "repeats the last known frame.",
    )


def _verdict(trials: list[Results]) -> Literal["kept", "lost", "unsure"]:
    """What became of the coverage, for all the operators together."""
    verdicts = {trial["verdict"] for trial in trials}
    if "too low" in verdicts:
        return "lost"
    return "unsure" if "too few to tell" in verdicts else "kept"


def _trials(results: Results, part: str, name: str) -> list[Results]:
    return [
        operator[part][name] for operator in results["operators"].values() if name in operator[part]
    ]


def _covered(results: Results, part: str, name: str) -> str:
    return _span((trial["coverage"] for trial in _trials(results, part, name)), ".1%")


def _span(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(trial, form) for trial in (ordered[0], ordered[-1])))


def _several(results: Results) -> bool:
    return len(results["operators"]) > 1
