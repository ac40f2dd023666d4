"""Help, the version and wrong usage answer without the heavy libraries."""

import subprocess
import sys
from typing import get_args

import pytest

from cpfast.cli import choices
from cpfast.conformal.guarantees import GUARANTEES
from cpfast.conformal.guarantees.base import GapRule
from cpfast.conformal.tails import Tails
from cpfast.distributions.calibrating import ACCURACY
from cpfast.fits.fitted import ScaleMethod
from cpfast.scoring.names import BUILT_IN

ANSWERS = """
import runpy, sys

before = {*sys.modules}
if sys.argv[1] == "script":
    from cpfast.cli import main
else:
    def main():
        runpy.run_module("cpfast", run_name="__main__")

def exit_code(*words):
    sys.argv[1:] = words
    try:
        main()
    except SystemExit as end:
        return end.code

assert exit_code("--version") == 0
from cpfast.cli import main as group

def commands(command, *words):
    yield words
    for name, own in getattr(command, "commands", {}).items():
        yield from commands(own, *words, name)

for words in commands(group):
    assert exit_code(*words, "--help") == 0, words
    assert exit_code(*words, "--no-such-option") == 2, words
for line in [
    "nothing", "calibrate", "calibrate a b --memory 2GB", "predict a b", "monitor fit",
    "calibrate a b --out c --guarantee most", "calibrate a b --out c --score mine",
    "calibrate a b --out c --alpha many", "calibrate a b --out c --members m --scale s",
    "evaluate a b c --overwrite", "distribution predict a b --out c", "study --preset slow",
    "study --alpha 0.1 --max-score",
]:
    assert exit_code(*line.split()) == 2, line
loaded = {name.partition(".")[0] for name in {*sys.modules} - before}
assert loaded - sys.stdlib_module_names == {"click", "cpfast"}, loaded - sys.stdlib_module_names
"""

THEN_THE_LIBRARY = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor

import cpfast.cli

assert {*cpfast.__all__} < {*dir(cpfast)} and not hasattr(cpfast, "nothing")
assert "torch" not in sys.modules
with ThreadPoolExecutor(4) as threads:
    found = [*threads.map(lambda name: getattr(cpfast, name), cpfast.__all__)]
assert [own.__name__ for own in found] == cpfast.__all__
assert cpfast.data.pair is cpfast.pair and cpfast.__version__
assert pickle.loads(pickle.dumps(cpfast.Band)) is cpfast.Band
"""


def run_python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("way", ["script", "module"])
def test_help_and_wrong_usage_import_only_click(way):
    run_python(ANSWERS, way)


@pytest.mark.slow
def test_the_library_serves_a_program_that_imported_the_command_line_first():
    run_python(THEN_THE_LIBRARY)


@pytest.mark.slow
def test_a_plain_import_registers_the_operators():
    run_python("import cpfast, torch; torch.ops.cpfast.select")


def test_the_choices_are_the_real_ones():
    assert get_args(ScaleMethod) == choices.FITS
    assert (*GUARANTEES,) == choices.GUARANTEES
    assert (get_args(Tails), get_args(GapRule)) == (choices.TAILS, choices.GAPS)
    assert ((*BUILT_IN,), ACCURACY) == (choices.SCORES, choices.ACCURACY)
