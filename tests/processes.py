"""Other processes for the tests, without the seconds that each would take to import torch."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess
from types import ModuleType

# The server has imported torch and nothing of cpfast, and has started no threads.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch"])


def _execute(code, arguments, environment, cwd, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv, sys.modules["__main__"] = ["-c", *arguments], ModuleType("__main__")
    exec(code, vars(sys.modules["__main__"]))


def start_python(code, *arguments, cwd=".", **environment):
    """Like `python -c`. Returns a function that waits for the `CompletedProcess`."""
    folder = tempfile.TemporaryDirectory()
    outputs = [Path(folder.name, name) for name in ("stdout", "stderr")]
    for path in outputs:
        path.touch()
    job = code, [*map(str, arguments)], os.environ | environment, Path(cwd).resolve(), outputs
    child = _SERVER.Process(target=_execute, args=job)
    # Otherwise the child would first run the script that started pytest.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        child.start()
    finally:
        sys.modules["__main__"] = script

    def wait():
        child.join(300)
        child.kill()
        child.join()
        with folder:
            return CompletedProcess(code, child.exitcode, *(path.read_text() for path in outputs))

    return wait


def run_python(code, *arguments, exit_code=0, **options):
    done = start_python(code, *arguments, **options)()
    assert done.returncode == exit_code, done.stderr
    return done


def in_fork(function, *arguments, seconds=60):
    """The exit code of a copy of this process that calls the function, or None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(seconds)
    code = child.exitcode
    child.kill()
    return code
