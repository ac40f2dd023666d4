"""An example: find strong vorticity with the public FNO, and send the hard cases to the solver.

python benchmarks/hot_spots.py DATA
"""

import sys
import tempfile
from pathlib import Path

import torch

import cpfast
from cpfast import plots
from cpfast.data.navier_stokes import solve
from support.public_fno import PublicFNO

PAST, NEW, LEADS = 30, 10, 10
HOT, TOLERANCE, ALPHA = 2.3, 0.28, 0.2


def hot_spots(data, folder):
    """The new flows' maps of hot spots, which of them the FNO made, and their truths."""
    path = folder / "flows.h5"
    with cpfast.generate_navier_stokes(path, PAST + NEW, seed=1, device="cpu") as flows:
        history, frames = torch.as_tensor(flows[:]).split(10, 1)
    network, weights = PublicFNO(), data / "ukaea/FNO_NavierStokes_glum-muntin.pth"
    network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    model = cpfast.wrap(network, input="b x y (t c)", output="b x y (t c)")
    symmetries = cpfast.navier_stokes_symmetries()
    rollouts = cpfast.symmetry_average(model, history, LEADS, transforms=symmetries).mean
    pred, truth = rollouts[:, -1, 0], frames[:, -1, 0]
    past, new = slice(PAST), slice(PAST, None)

    # Where may the last frame be hot?
    region = cpfast.calibrate_region(pred[past], truth[past], HOT, ALPHA)
    maps = region.mask(pred[new])
    print(region, region.evaluate(pred[new], truth[new]), sep="\n")
    plots.plot_region(region, pred[new], truth[new]).savefig(folder / "hot-spots.png")

    # Which forecasts are good enough? Steep ones tend not to be. The solver takes the others.
    difficulty = sum(rollouts.diff(dim=axis).abs().flatten(1).mean(1) for axis in (3, 4))
    error = (rollouts[past] - frames[past]).square().flatten(1).mean(1).sqrt()
    accepted = cpfast.screen(difficulty[past], error, difficulty[new], TOLERANCE, ALPHA)
    if not accepted.all():
        starts = history[new][~accepted, -1, 0]
        maps[~accepted] = solve(starts, LEADS, viscosity=1e-4)[:, -1] > HOT
    print(f"The FNO answers {int(accepted.sum())} of the {NEW} new flows, and the solver the rest.")
    return maps, accepted, truth[new]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        hot_spots(Path(sys.argv[1]), Path(temporary))
        Path("hot-spots.png").write_bytes(Path(temporary, "hot-spots.png").read_bytes())
