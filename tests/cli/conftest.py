import json

import pytest
from click.testing import CliRunner

from cpfast.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in an empty folder: its JSON if it should succeed, or else its message."""
    monkeypatch.chdir(tmp_path)

    def invoke(line, *more, code=0, as_json=True):
        arguments = [*line.split(), *map(str, more), *["--json"] * as_json]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        invoke.stderr = result.stderr
        if code == 1:
            assert len(result.stderr.splitlines()) == 1
        if code:
            return result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail) if as_json else result.stdout

    return invoke
