"""What each of three ranks runs. It writes what it saw to a folder, for the tests to judge."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import cpfast


class Squared(cpfast.Score):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, pred, truth):
        return self.factor * (pred - truth).square()


def attempt(action):
    try:
        action()
    except (ValueError, ConnectionError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def main(folder, backend, rank):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(seconds=120), 3, rank)
    frames = torch.load(folder / "frames.pt", weights_only=True).to(device)
    pred, truth = frames[:, :1], frames[:, 1:]

    def filled(rows, alpha=0.1, **options):
        calibrator = cpfast.Calibrator(alpha, max_samples=len(frames), **options)
        return calibrator.update(pred[rows], truth[rows]) if rows else calibrator

    for name, cuts in {"uneven": (0, 3, 30, 41), "empty": (0, 0, 41, 41)}.items():
        mine = range(*cuts[rank : rank + 2])
        for guarantee in ("cell", "joint", "average"):
            band = filled(mine, guarantee=guarantee).merge_ranks().band()
            band.save(folder / f"{name}-{guarantee}-{rank}.h5")
    scored = filled(cpfast.shard(41), score=Squared(1)).merge_ranks().band()
    padded = DistributedSampler(frames)
    for name, sampler in {"padded": padded, "shard": cpfast.shard(41)}.items():
        loader = DataLoader(frames, batch_size=4, sampler=sampler)
        options = {} if sampler is padded else {"distributed": True, "max_samples": 41}
        band = cpfast.calibrate_model(lambda x: x, loader, 0.1, history=1, **options)
        band.save(folder / f"{name}-cell-{rank}.h5")

    mine = cpfast.shard(41)
    evaluator = cpfast.Evaluator(band).update(pred[mine], truth[mine])
    gaussian = cpfast.GaussianEvaluator().update(pred[mine], 1.0, truth[mine])
    reseeded = DataLoader(frames, sampler=DistributedSampler(frames, seed=rank))
    seen = {
        "seeds": attempt(lambda: cpfast.calibrate_model(lambda x: x, reseeded, history=1)),
        "coverage": evaluator.merge_ranks().result().coverage,
        "gaussian_samples": gaussian.merge_ranks().samples,
        "settings": attempt(filled(mine, 0.2 if rank == 1 else 0.1).merge_ranks),
        "scored": scored.radius.tolist(),
        "score": attempt(filled(mine, score=Squared(1 + rank)).merge_ranks),
        "repeats": attempt(filled(list(padded)).merge_ranks),
    }
    if backend == "gloo":
        dist.barrier()
        if rank == 2:
            os._exit(0)
        seen["death"] = attempt(lambda: filled(mine).merge_ranks().band())
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
