"""The documentation's examples run, and its links and reference are whole."""

import itertools
import re
from pathlib import Path
from string import Template

import pytest
from click.testing import CliRunner

import cpfast
from cpfast import plots
from cpfast.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The guides whose shell examples need no files of the reader's.
SHELL_PAGES = [ROOT / "docs" / "guides" / name for name in ("command-line.md", "ensembles.md")]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def marked(page):
    shows_version_2 = re.search(r"^from neuralop\b|\.fast\b", "".join(examples(page)), re.MULTILINE)
    marks = [pytest.mark.neuraloperator2] if shows_version_2 else []
    return pytest.param(page, marks=marks if page.parent == ROOT else [*marks, pytest.mark.slow])


@pytest.mark.parametrize("page", [*map(marked, filter(examples, PAGES))], ids=name_of)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "__main__"}
    for example in examples(page):
        if "CPFAST_TEST_DATA" in example:
            monkeypatch.setenv("CPFAST_TEST_DATA", str(request.getfixturevalue("public_data")))
        exec(compile(example, name_of(page), "exec"), names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [each for page in SHELL_PAGES for each in examples(page, "sh")], ids=itertools.count()
)
def test_the_command_lines_examples_run(script, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    variables = {}
    if "CPFAST_TEST_DATA" in script:
        variables["CPFAST_TEST_DATA"] = request.getfixturevalue("public_data")
    for line in script.replace("\\\n", "").splitlines():
        first, *arguments = (Template(word).substitute(variables) for word in line.split())
        if first == "cpfast":
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
        else:
            variables.update([first.split("=", 1)])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference" / "api.md").read_text()
    listed = re.findall(r"^::: cpfast\.(?:\w+\.)*(\w+)$", reference, re.MULTILINE)
    assert sorted(listed) == sorted([*cpfast.__all__, *plots.__all__, "open_meshes"])
