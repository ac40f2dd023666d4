from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cpfast


@pytest.fixture
def inputs(run):
    values = np.random.default_rng(0).normal(size=(90, 2, 6, 8)) + np.arange(8.0)
    values[70:] += 3
    coords = {"sample": np.arange(90), "lat": np.arange(6.0), "lon": np.arange(8) * 45.0}
    array = xr.DataArray(values, coords, ("sample", "time", "lat", "lon"), name="u")
    array.to_netcdf("inputs.nc")
    return array


def test_files_give_pythons_p_values_in_any_order_of_cells(run, inputs):
    (sea := (inputs.lat > 0).astype(int).rename("sea")).to_netcdf("sea.nc")
    made = run("monitor fit inputs.nc --samples :50 --mask sea.nc --out monitor.h5")
    assert made["least_p_value"] == 1 / 26
    python = cpfast.Monitor(inputs[:50], mask=sea)
    wanted = python.explain(inputs[50:])
    python.save("python.h5")
    turned = inputs.assign_coords(lon=(inputs.lon + 180) % 360 - 180).sortby("lon")
    turned.to_netcdf("turned.nc")
    before = Path("monitor.h5").read_bytes()
    for name in ("monitor.h5", "python.h5"):
        found = run(f"monitor check {name} turned.nc --samples 50:")
        assert (found["p_values"], found["causes"]) == (
            wanted.p_value.values.tolist(),
            wanted.cause,
        )
        assert set(found["flagged"]) >= set(range(20, 40))
    assert Path("monitor.h5").read_bytes() == before
    assert cpfast.Monitor.load("monitor.h5").p_value(turned[50:]).equals(wanted.p_value)
    assert "more; --json" in run("monitor check monitor.h5 inputs.nc --level 0.3", as_json=False)
    assert "ranked among 25" in run("inspect monitor.h5")["summary"]


def test_the_stream_goes_on_between_commands_and_the_alarm_sets_the_exit_code(run, inputs):
    run("monitor fit inputs.nc --samples :50 --out monitor.h5")
    python = cpfast.Monitor.load("monitor.h5")
    assert python.update(inputs[50:])
    found = run("monitor check monitor.h5 inputs.nc --samples 50:70 --update")
    assert (found["time"], found["alarm_time"]) == (20, None)
    said = run("monitor check monitor.h5 inputs.nc --samples 70: --update", code=3)
    assert f"at input {python.alarm_time} of" in said
    assert repr(cpfast.Monitor.load("monitor.h5")) == repr(python)


def test_clusters_come_from_a_file(run, inputs):
    labels = np.arange(90) // 2
    np.savetxt("runs.txt", labels, "%d")
    run("monitor fit inputs.nc --samples :60 --clusters runs.txt --out monitor.h5")
    run("monitor check monitor.h5 inputs.nc --samples 60:70 --clusters runs.txt --update")
    found = cpfast.Monitor.load("monitor.h5")
    assert "38 reference samples in 19 clusters" in repr(found)
    assert (found.time, found._stream.alarm.clock) == (10, 4)


def test_faults_are_named(run, inputs):
    assert "is also the input" in run("monitor fit inputs.nc --out inputs.nc --overwrite", code=1)
    assert "at least 10" in run("monitor fit inputs.nc --samples :5 --out monitor.h5", code=1)
    cpfast.Monitor(inputs, features=inputs.sample).save("features.h5")
    assert "only in Python" in run("monitor check features.h5 inputs.nc", code=1)
    run("monitor fit inputs.nc --out monitor.h5")
    inputs.assign_coords(lat=inputs.lat + 0.5).to_netcdf("other.nc")
    assert "labels of 'lat'" in run("monitor check monitor.h5 other.nc --update", code=1)
    assert run("monitor check monitor.h5 inputs.nc --level 0.001")["flagged"] == []
    assert "nothing can be flagged" in run.stderr
