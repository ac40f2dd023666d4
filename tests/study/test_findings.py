import pytest

from cpfast.study.findings import findings_of


def trial(coverage, area=0.1, mae=1.0, flagged=None):
    return {
        "coverage": coverage,
        "verdict": {0: "too few to tell", 0.94: "within chance"}.get(
            coverage, "reached" if coverage >= 0.95 else "too low"
        ),
        "miscalibration_area": area,
        "mae": mae,
        "mean_width": 1 + 10 * area,
        "flagged": flagged,
    }


def operator(
    *, band=0.95, dropout=0.8, dropout_area=0.2, mae=1.0, turned=None, ratio=None, left=0.02
):
    widths = [
        {"guarantee": name, "predictor": predictor, "scale": scale, "width": w * r, "ratio": r}
        for name, w in (("cell", 1.0), ("joint", 4.0))
        for predictor, scale, r in (("rollout", "none", 1), ("symmetries", "learned", ratio))
        if ratio
    ]
    rotation = {"neither": trial(0.95, flagged=0.05), "both": trial(0.96)}
    return {
        "methods": {
            "conformal": trial(band, mae=mae),
            "dropout": trial(dropout, dropout_area),
            "ensemble": trial(0.4, 0.3),
        },
        "distribution": trial(0.96, left),
        "rotation": rotation | {"test": trial(turned, flagged=1.0)} if turned is not None else {},
        "widths": widths,
    }


def text(**operators):
    results = {
        "alpha": 0.05,
        "persistence": {"mae": 2.0},
        "operators": operators,
    }
    return " ".join(part for finding in findings_of(results) for part in finding)


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"band": 0.94}, "Only the conformal band reached 95% coverage."),
        ({"dropout": 0.97}, "Only the conformal band and MC dropout reached 95% coverage."),
        ({"band": 0.94}, "shortfall is within the sampling error"),
        ({"dropout": 0.97}, "MC dropout were 1.5 times the band's width."),
        ({"band": 0.9}, "No method reached 95% coverage."),
        ({"band": 0}, "too few samples to tell whether the conformal band reached 95% coverage."),
        ({"turned": 0}, "too few samples to tell whether the band kept its coverage"),
        ({}, "best calibrated of the three methods was the conformal band."),
        ({"dropout_area": 0.01}, "best calibrated of the three methods was MC dropout."),
        ({}, "for a Gaussian caused 80% of its miscalibration area. The area was 0.100 for"),
        ({"left": 0.1}, "for a Gaussian did not explain its miscalibration area."),
        ({}, "FNO beat persistence."),
        ({"mae": 3.0}, "FNO did not beat persistence."),
        ({"turned": 0.3}, "lost its coverage"),
        ({"turned": 0.95}, "kept its coverage"),
        ({"turned": 0.3}, "flagged 100% of the turned inputs and 5% of the unchanged"),
        ({"ratio": 0.4}, "was 4.0 times as wide"),
        ({"ratio": 0.4}, "four symmetries and the learned fit, that band shrank to 40%"),
        ({"ratio": 1.1}, "Neither averaging nor a fit"),
    ],
)
def test_a_sentence_follows_the_figures(options, sentence):
    assert sentence in text(fno=operator(**options))


def test_several_models_give_ranges_and_an_order():
    said = text(fno=operator(band=0.96), uno=operator(mae=0.5, dropout_area=0.01))
    assert "The band held 95.0% to 96.0% of" in said
    assert "the conformal band for FNO, and MC dropout for UNO." in said
    assert "UNO was the most accurate model, and FNO the least." in said
    assert "turned" not in said
