"""`cpfast evaluate` on several variables, levels and leads."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import cpfast
from cpfast import plots

DIMS = ("time", "prediction_timedelta", "level", "latitude", "longitude")
COORDS = {
    "time": np.datetime64("2020-01-01", "ns") + np.arange(60).astype("m8[D]"),
    "prediction_timedelta": np.arange(8).astype("m8[D]").astype("m8[ns]"),
    "level": [500, 850],
    "latitude": [40.0, 20, 0],
    "longitude": [0.0, 10, 20, 30],
}


@pytest.fixture
def truth(run):
    noise = np.random.default_rng(0).normal(size=(3, 60, 8, 2, 3, 4))
    truth = xr.Dataset(
        {
            "t": (DIMS, noise[0], {"units": "K"}),
            "z": (DIMS, 400 * noise[1], {"units": "m2 s-2"}),
            "rain": (DIMS, noise[2], {"units": "mm"}),
        },
        COORDS,
    )
    truth.rain[:, 0] = np.nan
    truth.to_netcdf("truth.nc")
    truth.map(lambda x: x.copy(data=0 * x.values), keep_attrs=True).to_netcdf("pred.nc")
    return truth


@pytest.mark.slow
def test_each_variable_level_and_lead_has_its_own_units(run, truth, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    np.save("area.npy", area := np.array([[1.0], [2], [4]]) * np.ones(4))
    files = "pred.nc truth.nc --variable t --variable z"
    run(f"calibrate {files} --samples :39 --alpha 0.1 --out band.h5")
    line = f"evaluate band.h5 {files} --samples 39: --weights area.npy"
    facts = run(line, "--report=page.html")
    assert facts["mean_width"] is facts["by_lead"][0]["mean_width"] is None
    rows = {(row["channel"], row["lead"]): row for row in facts["scorecard"]}
    assert len(rows) == 32
    errors = abs(truth.z.values[:, 3, 1])
    radius, row = np.sort(errors[:39], 0)[35], rows["z[850]", 3]
    assert row["units"] == "m2 s-2"
    assert row["width"] == pytest.approx(np.average(2 * radius, weights=area))
    assert row["coverage"] == pytest.approx(np.average((errors[39:] <= radius).mean(0), None, area))
    for text in (run(line, as_json=False), Path("page.html").read_text(encoding="utf-8")):
        assert "width (K)" in text
        assert "width (m2 s-2)" in text
        assert "mean width is" not in text


@pytest.mark.parametrize("guarantee", ["cell", "joint", "average"])
def test_a_lead_without_values_is_left_out_and_leads_keep_their_labels(run, truth, guarantee):
    files = "pred.nc truth.nc --variable rain"
    over = "" if guarantee == "cell" else "--over latitude,longitude"
    run(f"calibrate {files} --samples :39 --alpha 0.1 --out band.h5 --guarantee {guarantee} {over}")
    facts = run(line := f"evaluate band.h5 {files} --samples 39:")
    assert ([x["lead"] for x in facts["by_lead"]], facts["lead_units"]) == ([*range(8)], "days")
    assert facts["by_lead"][0] == {"lead": 0, "coverage": None, "mean_width": None}
    assert facts["scorecard"][0]["coverage"] is None
    assert 0 < facts["mean_width"] < 10
    assert "7 days" in run(line, as_json=False)


@pytest.mark.slow
@pytest.mark.parametrize("dates", [False, True])
def test_the_titles_of_maps_do_not_overprint(truth, dates):
    field = truth.t.isel(level=0)
    if dates:
        valid = COORDS["time"][:8] + np.timedelta64(6, "h")
        field = field.drop_vars(["time", DIMS[1]]).rename({"time": "sample", DIMS[1]: "valid_time"})
        field = field.assign_coords(valid_time=valid)
    figure = plots.plot_band(cpfast.calibrate(0 * field, field, 0.1), 0 * field, field)
    figure.draw_without_rendering()
    boxes = [ax.title.get_window_extent() for ax in figure.axes if ax.get_title()]
    assert len(boxes) == 25
    assert not any(a.overlaps(b) for i, a in enumerate(boxes) for b in boxes[:i])
