"""How narrow a fitted scale makes a band on meshes, and what the fit costs.

    python benchmarks/mesh_widths.py [DATA] [--only cars|wings|large]

DATA is the folder of public data, by default CPFAST_TEST_DATA. The errors are the real ones of a
small network that is trained here, on other shapes than any that a band sees.

- Cars: the three of mini_car.pt, each bent and stretched at random. A car's pressure is that of
  the solver, with a modelled change for the new shape. Seeds 0 and 2 tuned the fit.
- Wings: Kármán-Trefftz sections in their exact potential flow. They led to one change in the fit,
  with seeds 1 to 4: that it scales down the errors of the worst meshes.
- Large: the time and the memory of a fit on 100 meshes of 100,000 points.
"""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from torch import nn

import cpfast
from cpfast.fits.fitted import apply_fit
from cpfast.samples.gather import gather
from support.measuring import extra_bytes

TRAINING, FITTING, CALIBRATION, TEST = 100, 50, 100, 300
OPTIONS = {"alpha": 0.1, "guarantee": "fraction", "fraction": 0.9}
FRACTIONS, DIVISIONS = (0.9, 0.95, 0.99), 10
CAR_SIZE = (1.8, 1.4, 4.6)  # In metres. The file has each axis from 0 to 1, and the wind along z.
LARGE_MESHES, LARGE_POINTS = 100, 100_000


class Shape(NamedTuple):
    features: torch.Tensor
    """The coordinates, and then the normals."""
    areas: torch.Tensor
    design: torch.Tensor
    """The numbers that made the shape. The surrogate has them, and a fit does not."""
    truth: torch.Tensor
    pred: torch.Tensor | None = None


def cars(data, count, rng):
    originals = torch.load(data / "neuraloperator/mini_car.pt", weights_only=True)
    for car in originals:
        corners = torch.cdist(car["centroids"], car["vertices"]).topk(3, largest=False).indices
        thirds = car["triangle_areas"].repeat_interleave(3) / 3
        car["areas"] = torch.zeros(len(car["vertices"])).index_add(0, corners.flatten(), thirds)
    return [deformed(originals, rng) for _ in range(count)]


def deformed(originals, rng):
    kind, design = rng.integers(len(originals)), torch.tensor(rng.uniform(-1, 1, 7)).float()
    car, size = originals[kind], torch.tensor(CAR_SIZE)
    kept = torch.from_numpy(rng.permutation(len(car["vertices"]))[: rng.integers(1500, 3587)])
    old, normals = (car["vertices"][kept] - 0.5) * size, car["vertex_normals"][kept]

    def bend(points):
        x, y, z = (points / size).T
        wide = 1 + 0.15 * design[0] + 0.3 * design[1] * z + 0.2 * design[2] * y
        high = 1 + 0.15 * design[3] + 0.15 * design[4] * torch.sin(2 * torch.pi * z)
        along = z * (1 + 0.15 * design[5]) + 0.08 * design[6] * y
        return torch.stack([x * wide, (y + 0.5) * high, along], 1) * size

    first, second, third = ((bend(old + h) - bend(old - h)) / 0.02 for h in 0.01 * torch.eye(3))
    pairs = (second, third), (third, first), (first, second)
    faces = sum(normals[:, i, None] * torch.linalg.cross(*pair) for i, pair in enumerate(pairs))
    growth = faces.norm(dim=1)
    new = faces / growth[:, None]
    # The pressure grows with the blockage, and where the surface has turned into the wind.
    blockage = first[:, 0] * second[:, 1] / third[:, 2]
    facing = new[:, 2].clamp(max=0) ** 2 - normals[:, 2].clamp(max=0) ** 2
    truth = car["press"][0, kept] * blockage + 4 * facing
    areas = car["areas"][kept] * growth * car["areas"].sum() / car["areas"][kept].sum()
    return Shape(torch.cat([bend(old), new], 1), areas, design, truth)


def wings(data, count, rng):
    return [wing(rng) for _ in range(count)]


def wing(rng):
    """A circle through 1, mapped to a section whose trailing edge has an angle."""
    design, points = rng.uniform(-1, 1, 4), rng.integers(200, 1000)
    centre = complex(-0.1 + 0.05 * design[0], 0.05 + 0.05 * design[1])
    power, attack = 1.92 + 0.05 * design[2], np.radians(3 + 5 * design[3])
    arms = (1 - centre) * np.exp(2j * np.pi * (np.arange(points) + 0.5) / points)
    circle = centre + arms
    ratio = ((circle - 1) / (circle + 1)) ** power
    section = power * (1 + ratio) / (1 - ratio)
    slope = 4 * power**2 * ratio / ((1 - ratio) ** 2 * (circle**2 - 1))
    speed = 2 * (np.sin(np.angle(arms) - attack) - np.sin(np.angle(1 - centre) - attack))
    turn = np.exp(-1j * attack)
    section, faces = section * turn, slope * arms * turn
    normals = faces / abs(faces)
    features = np.stack([section.real, section.imag, normals.real, normals.imag], 1)
    parts = features, abs(faces) * 2 * np.pi / points, design, 1 - (speed / abs(slope)) ** 2
    return Shape(*(torch.tensor(part).float() for part in parts))


def with_predictions(shapes, seed):
    """The first shapes train a pointwise network, and the others get its predictions."""
    torch.manual_seed(seed)
    inputs = [torch.cat([x.features, x.design.expand(len(x.truth), -1)], 1) for x in shapes]
    given, wanted = torch.cat(inputs[:TRAINING]), torch.cat([x.truth for x in shapes[:TRAINING]])
    mean, std = given.mean(0), given.std(0)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.GELU())]
    model = nn.Sequential(nn.Linear(len(mean), 64), nn.GELU(), *hidden, nn.Linear(64, 1))
    optimiser, steps = torch.optim.Adam(model.parameters()), 2000
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(given), (1024,))
        optimiser.zero_grad()
        (model((given[rows] - mean) / std)[:, 0] - wanted[rows]).square().mean().backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        pairs = zip(shapes[TRAINING:], inputs[TRAINING:], strict=True)
        return [shape._replace(pred=model((x - mean) / std)[:, 0]) for shape, x in pairs]


def arguments(shapes):
    features, areas, _, truth, pred = map(list, zip(*shapes, strict=True))
    return {"pred": pred, "truth": truth, "weights": areas}, features


def plain(fitting, others):
    return {}, None


def regression(share, fitting, others):
    """Of the errors' logarithms on this share of the features, and on their squares."""

    def terms(shape):
        used = shape.features[:, : round(share * shape.features.shape[1])].double()
        return torch.cat([used[:, :1] ** 0, used, used**2], 1)

    errors = torch.cat([(x.truth - x.pred).abs() + 1e-6 for x in fitting]).double().log()
    found = torch.linalg.lstsq(torch.cat([*map(terms, fitting)]), errors).solution
    return {"scale": [(terms(x) @ found).exp().float() for x in others]}, None


def fitted(method, with_features, fitting, others):
    """The fit is applied once, and not again in each division."""
    (given, features), (new, of_new) = arguments(fitting), arguments(others)
    fit = cpfast.fit_scale(**given, method=method, features=features if with_features else None)
    samples = gather(new["pred"], features=of_new if with_features else None)
    found = apply_fit(fit, samples.whole())
    return {"pred": found.pred, "scale": found.scale}, fit.method


SCALES = {
    "none": plain,
    "a regression on coordinates": partial(regression, 0.5),
    "a regression on coordinates and normals": partial(regression, 1),
    '`"linear"`': partial(fitted, "linear", True),
    '`"learned"`, no features': partial(fitted, "learned", False),
    '`"learned"`': partial(fitted, "learned", True),
    '`"corrected"`': partial(fitted, "corrected", True),
}


def widths(shapes):
    """Means over random divisions of the shapes that no fit saw, into calibration and test."""
    print("| scale", *(f"width at {x} | coverage" for x in FRACTIONS), sep=" | ", end=" |\n")
    print("|---" + "|--:" * 2 * len(FRACTIONS) + "|")
    fitting, others, first = shapes[:FITTING], shapes[FITTING:], None
    orders = [np.random.default_rng(i).permutation(len(others)) for i in range(DIVISIONS)]
    for name, make in SCALES.items():
        changed, method = make(fitting, others)
        given = arguments(others)[0] | changed
        found = np.mean([measure(given, order) for order in orders], 0)
        first = found if first is None else first
        cells = (f"{x[0] / y[0]:.2f} | {x[1]:.3f}" for x, y in zip(found, first, strict=True))
        name += " (fell back)" * ("corrected" in name and method != "corrected")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure(given, order):
    """The width and the coverage for each fraction."""
    calibration, test = (
        {name: [meshes[i] for i in rows] for name, meshes in given.items()}
        for rows in np.split(order, [CALIBRATION])
    )
    bands = (cpfast.calibrate(**calibration, **OPTIONS | {"fraction": x}) for x in FRACTIONS)
    return [(x.mean_width, x.coverage) for x in (band.evaluate(**test) for band in bands)]


def drag(shapes):
    """The field's bands are "joint", since only a band that holds everywhere bounds an integral."""
    factors = [-shape.features[:, 5] * shape.areas for shape in shapes]
    pred, truth = (
        torch.stack([getattr(shape, name) @ x for shape, x in zip(shapes, factors, strict=True)])
        for name in ("pred", "truth")
    )
    direct = cpfast.calibrate(pred[:-TEST, None], truth[:-TEST, None], alpha=OPTIONS["alpha"])
    bounds = {"calibrated on drag": [x[:, 0] for x in direct.interval(pred[-TEST:, None])]}
    (given, features), (test, of_test) = arguments(shapes[:-TEST]), arguments(shapes[-TEST:])
    for name, method in (("from the plain band", None), ('from the `"learned"` band', "learned")):
        band = cpfast.calibrate(
            given["pred"], given["truth"], alpha=OPTIONS["alpha"], guarantee="joint",
            fit_scale=method, features=method and features,
        )  # fmt: skip
        sides = band.interval(test["pred"], features=method and of_test)
        ends = [torch.stack(pair) * x for *pair, x in zip(*sides, factors[-TEST:], strict=True)]
        bounds[name] = torch.stack([torch.stack(x.aminmax(dim=0)).sum(1) for x in ends], 1)
    print(f"\nThe drag is {truth.mean():.2f} ± {truth.std():.2f}.\n")
    print("| band on drag | coverage | width | times the first |\n|---|--:|--:|--:|")
    for name, (low, high) in bounds.items():
        coverage = ((low <= truth[-TEST:]) & (truth[-TEST:] <= high)).float().mean()
        width = (high - low).mean()
        print(
            f"| {name} | {coverage:.3f} | {width:.2f} | {width / (2 * direct.radius.item()):.1f} |"
        )


def large(seed):
    torch.manual_seed(seed)
    given = {"pred": [], "truth": [], "weights": [], "features": []}
    for _ in range(LARGE_MESHES):
        normals = nn.functional.normalize(torch.randn(LARGE_POINTS, 3), dim=1)
        points, edge = normals * (1 + torch.rand(3)), 1 - normals.pow(4).sum(1)
        pred = normals[:, 0].square()
        truth = pred + edge**4 * (1 + 0.3 * torch.randn(LARGE_POINTS))
        arrays = pred, truth, 1 + torch.rand(LARGE_POINTS), torch.cat([points, normals], 1)
        for meshes, array in zip(given.values(), arrays, strict=True):
            meshes.append(array)
    size = sum(mesh.nbytes for meshes in given.values() for mesh in meshes)
    print(f"The input has {size / 1e6:.0f} MB.\n")
    print("| call | seconds | CPU seconds | extra memory, over the input's |\n|---|--:|--:|--:|")
    for method in ("learned", "corrected"):
        calls = {
            f'`fit_scale(method="{method}")`': partial(cpfast.fit_scale, method=method),
            f'`calibrate(fit_scale="{method}")`': partial(
                cpfast.calibrate, fit_scale=method, **OPTIONS
            ),
        }
        for name, call in calls.items():
            wall, cpu = time.perf_counter(), time.process_time()
            extra = extra_bytes(partial(call, **given), torch.device("cpu"))
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"| {name} | {wall:.1f} | {cpu:.1f} | {extra / size:.2f} |", flush=True)


FAMILIES = {"cars": cars, "wings": wings}


@click.command(help=__doc__)
@click.argument(
    "data", envvar="CPFAST_TEST_DATA", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--only", type=click.Choice([*FAMILIES, "large"]), multiple=True)
@click.option("--seed", type=click.IntRange(min=0), default=5, help="No fit was tuned on this one.")
def main(data, only, seed):
    for name in only or [*FAMILIES, "large"]:
        print(f"\n{name}, on {torch.get_num_threads()} threads\n")
        if name == "large":
            large(seed)
            continue
        count = TRAINING + FITTING + CALIBRATION + TEST
        shapes = with_predictions(FAMILIES[name](data, count, np.random.default_rng(seed)), seed)
        truth = torch.cat([shape.truth for shape in shapes])
        errors = torch.cat([shape.pred for shape in shapes]) - truth
        print(f"The surrogate's error is {errors.std() / truth.std():.2f} of the truth's std.\n")
        widths(shapes)
        if name == "cars":
            drag(shapes)


if __name__ == "__main__":
    main()
