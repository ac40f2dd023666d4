"""Draws the README's picture from a finished study: python docs/images/rollout.py runs/cpu"""

import json
import sys
from pathlib import Path

import h5py

import cpfast
from cpfast import plots

run = Path(sys.argv[1])
first = json.loads((run / "results.json").read_text())["data"]["splits"]["test"][0]
with h5py.File(run / "fno" / "rollout-plain-test.h5") as file:
    pred = file["mean"][0]
with cpfast.open_trajectories(run / "navier_stokes.h5") as data:
    truth = data[first, -len(pred) :].numpy()
std = cpfast.Band.load(run / "fno" / "band.h5").std().numpy()
plots.plot_rollout(pred, std, truth).savefig(Path(__file__).with_suffix(".png"), dpi=70)
