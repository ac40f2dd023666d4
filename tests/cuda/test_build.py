"""What the build decides from the nvcc and the cards that it finds."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

RULES = Path(__file__).parents[2] / "csrc" / "cuda"


@pytest.fixture
def configure(tmp_path):
    """Runs the rules as far as their call for a compiler, with stand-ins for NVIDIA's programs."""
    cmake = shutil.which("cmake") or pytest.skip("needs cmake")

    def run(release, cards="9.0", wanted="AUTO", for_tests="OFF", architectures=""):
        answers = {
            "nvcc": f'[ "$1" = --version ] && echo "release {release}," || echo sm_61 sm_86 sm_90',
            "nvidia-smi": f"printf '%s\\n' {cards}",
        }
        for name, answer in answers.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "script.cmake").write_text(
            "cmake_minimum_required(VERSION 3.24)\n"
            "macro(enable_language)\n"
            '  message(FATAL_ERROR "compiling for [${CMAKE_CUDA_ARCHITECTURES}] ${targets}")\n'
            "endmacro()\n"
            f'include("{RULES}/CMakeLists.txt")\n'
        )
        options = [f"-DCMAKE_CUDA_COMPILER={tmp_path}/nvcc", f"-Dcuda_wanted={wanted}"]
        options += [f"-DCPFAST_EMULATOR={for_tests}"]
        done = subprocess.run(
            [cmake, *options, "-P", tmp_path / "script.cmake"],
            cwd=RULES,
            env=os.environ
            | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDAARCHS": architectures},
            capture_output=True,
            text=True,
        )
        return done.returncode, " ".join(done.stderr.split())

    return run


@pytest.mark.parametrize(("wanted", "code"), [("AUTO", 0), ("ON", 1)])
def test_an_old_nvcc_fails_only_a_build_that_insists(configure, wanted, code):
    found, message = configure("11.5", wanted=wanted)
    assert found == code
    assert "from CUDA 11.5, but the kernels need 12 or later" in message


@pytest.mark.parametrize(
    ("cards", "built"), [("8.6", "86"), ("9.0 6.1 8.6", "86;90"), ("6.1", "90"), ("12.0", "90")]
)
def test_it_builds_for_the_cards_that_can_run_the_kernels(configure, cards, built):
    assert f"compiling for [{built}]" in configure("12.0", cards)[1]


@pytest.mark.parametrize(("cards", "built"), [("8.6", "80-real;90-real;86"), ("9.0", "80-real;90")])
def test_a_build_for_the_tests_has_the_interpreted_architectures_once(configure, cards, built):
    assert f"compiling for [{built}]" in configure("12.0", cards, for_tests="ON")[1]


@pytest.mark.parametrize(
    ("architectures", "steps"),
    [
        ("75-real;80-real;90-real;100-real;120", "75>75 80>80 80>90 100>100 100>120 100>ptx"),
        ("90-real;86", "86>86 86>ptx 86>90"),
        ("70-real;75-real", "70>70 75>75"),
        ("80;90a", ""),
        ("native", ""),
    ],
)
def test_architectures_share_their_ptx_only_within_a_range(configure, architectures, steps):
    message = configure("12.8", architectures=architectures)[1]
    assert f"compiling for [{architectures}]" in message
    found = re.findall(r"arch=compute_(\d+),code=(?:sm_(\d+))?", message)
    assert [f"{virtual}>{real or 'ptx'}" for virtual, real in found] == steps.split()


def test_the_kernels_differ_by_architecture_only_where_a_range_starts():
    sources = "".join(path.read_text() for path in RULES.parent.glob("*/*.[ch]*"))
    assert set(re.findall(r"__CUDA_ARCH__ *([<>=!]+ *\d+)", sources)) <= {">= 800", ">= 1000"}
