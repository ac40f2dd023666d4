import json
import sys
from pathlib import Path

import pytest
import torch

import cpfast
from processes import start_python

FRAMES = torch.randn(41, 2, 1, 5, 3, generator=torch.Generator().manual_seed(0))
PRED, TRUTH = FRAMES[:, :1], FRAMES[:, 1:]


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
def outcome(request, tmp_path_factory):
    if request.param == "nccl" and torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    folder = tmp_path_factory.mktemp(request.param)
    torch.save(FRAMES, folder / "frames.pt")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    options = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    code = Path(__file__).with_name("ranks.py").read_text()
    ranks = [start_python(code, folder, request.param, rank, **options) for rank in range(3)]
    for done in [wait() for wait in ranks]:
        assert done.returncode == 0, done.stderr
    return folder, [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def test_every_rank_gets_the_band_of_one_process_whatever_the_shards(outcome):
    paths = list(outcome[0].glob("*.h5"))
    assert len(paths) == 3 * 8
    for path in paths:
        found = cpfast.Band.load(path)
        expected = cpfast.calibrate(PRED, TRUTH, 0.1, guarantee=path.name.split("-")[1])
        assert found.radius.equal(expected.radius), path.name
        assert found.samples.equal(expected.samples), path.name


def test_evaluations_merge(outcome):
    coverage = cpfast.calibrate(PRED, TRUTH, 0.1).evaluate(PRED, TRUTH).coverage
    assert {(seen["coverage"], seen["gaussian_samples"]) for seen in outcome[1]} == {(coverage, 41)}


def test_other_settings_and_repeated_samples_are_refused_on_every_rank(outcome):
    assert len(outcome[1]) >= 2
    for seen in outcome[1]:
        assert "alpha is 1/5" in seen["settings"]
        assert "rank 1" in seen["settings"]
        assert "DistributedSampler" in seen["repeats"]
        assert "seed + epoch" in seen["seeds"]


def test_ranks_merge_a_users_score_only_if_it_is_the_same(outcome):
    radius = cpfast.calibrate(PRED, TRUTH, 0.1).radius.square().tolist()
    for seen in outcome[1]:
        assert seen["scored"] == radius
        assert "gives other values" in seen["score"]


def test_a_rank_that_dies_is_an_error(outcome):
    if "nccl" in outcome[0].name:
        pytest.skip("NCCL's watchdog ends the process")
    assert [seen["death"].split(":")[0] for seen in outcome[1]] == ["ConnectionError"] * 2


def test_without_a_process_group():
    assert cpfast.shard(5) == range(5)
    with pytest.raises(ValueError, match="torchrun"):
        cpfast.Calibrator(max_samples=5).merge_ranks()
