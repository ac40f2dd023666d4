"""A release of torch that lacks one of its private names costs speed, and changes no result."""

import ast
import importlib
import operator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import cpfast
from cpfast import torch_private
from processes import run_python

PACKAGE = Path(torch_private.__file__).parent
HISTORY = torch.linspace(-1, 1, 16).view(2, 1, 1, 8)


@contextmanager
def torch_without(hidden):
    """Let the probes run again and miss a name. torch's own code still needs many of them."""
    asked, real = [], operator.attrgetter

    def attrgetter(name):
        asked.append(name)
        return real("absent" if name == hidden else name)

    before = dict(vars(torch_private))
    try:
        with mock.patch("operator.attrgetter", attrgetter):
            importlib.reload(torch_private)
        yield [name for name in dict.fromkeys(asked) if "." in name]
    finally:
        vars(torch_private).update(before)


with torch_without(None) as NAMES:
    pass


@cache
def models():
    fno = cpfast.build_operator("fno", modes=(4,), width=2, in_channels=1, out_channels=1)
    # Alpha dropout draws from torch's generator, and only a trial step can find the hook's call.
    hooked = nn.Sequential(nn.Tanh(), nn.AlphaDropout(0.3))
    hooked[0].register_forward_hook(lambda _, __, y: nn.functional.dropout(y, 0.5, False))
    return fno, hooked


@cache
def spread_with_every_name():
    return cpfast.mc_dropout(models()[1], HISTORY, 2, samples=3, seed=0).std


def test_the_installed_torch_has_every_name():
    assert len(NAMES) > 20
    assert (torch_private.missing_for_fast_paths, torch_private.has_thread_modes) == ([], True)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_name_changes_no_result(name):
    (fno, hooked), spread = models(), spread_with_every_name()
    generator_state = torch.get_rng_state()
    with torch_without(name), cpfast.record_paths() as paths:
        pred = cpfast.rollout(fno, HISTORY, 2)
        std = cpfast.mc_dropout(hooked, HISTORY, 2, samples=3, seed=0).std
        band = cpfast.calibrate(torch.zeros(19, 1), torch.arange(19.0)[:, None], 0.1)
        assert torch_private.missing_for_fast_paths or not torch_private.has_thread_modes
    first = fno(HISTORY[:, 0])
    torch.testing.assert_close(pred, torch.stack([first, fno(first)], dim=1))
    assert "_python_dispatch" in name or (not paths[0].fast and name in paths[0].reason)
    assert torch.equal(std, spread)
    assert band.radius.item() == 17
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert all(module.training for module in (*fno.modules(), *hooked.modules()))


WITHOUT_ANY = """
import operator, sys, torch
from torch.utils import _python_dispatch
del _python_dispatch._push_mode, _python_dispatch._pop_mode
real = operator.attrgetter
operator.attrgetter = lambda name, *more: real("absent" if name in sys.argv else name, *more)
import cpfast
assert not cpfast.torch_private.reads_modules
history = torch.linspace(-1, 1, 16).view(2, 1, 1, 8)
assert cpfast.rollout(torch.nn.Tanh(), history, 1).equal(history.tanh())
assert cpfast.calibrate(torch.zeros(19, 1), torch.arange(19.0)[:, None], 0.1).radius.item() == 17
print(cpfast.mc_dropout(torch.nn.AlphaDropout(), history, 2, samples=3, seed=0).std.tolist())
"""


def test_the_package_imports_and_runs_without_any_of_them():
    printed = run_python(WITHOUT_ANY, *NAMES).stdout
    expected = cpfast.mc_dropout(nn.AlphaDropout(), HISTORY, 2, samples=3, seed=0).std
    assert ast.literal_eval(printed) == expected.tolist()


def test_cuda_has_public_routes(monkeypatch):
    visited = [0]
    public = SimpleNamespace(
        current_device=lambda: visited[-1],
        set_device=visited.append,
        current_stream=lambda device: SimpleNamespace(cuda_stream=100 + device.index),
    )
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace(cuda=public))
    torch_private.restore_device(torch_private.enter_device(3))
    assert visited == [0, 3, 0]
    assert torch_private.current_stream(torch.device("cuda", 2)) == 102


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


ON_OBJECTS = {
    *filter(is_private, [*dir(torch.Tensor), *dir(nn.Module()), *dir(torch.UntypedStorage)]),
    *("_schema", "_orig_mod", "_torchdynamo_orig_callable", "_torchdynamo_disable"),
}


def private_names_in(source, own=frozenset()):
    """`own` are attributes of cpfast's classes that happen to have the name of one of torch's."""
    nodes, from_torch = [*ast.walk(ast.parse(source))], set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.split(".")[0])
                yield from filter(is_private, path)
    for node in nodes:
        if isinstance(node, ast.Constant) and node.value in ON_OBJECTS - own:
            yield node.value
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            on_object = node.attr in ON_OBJECTS - own and owner != "self"
            if on_object or ("(" not in owner and owner.split(".")[0] in from_torch):
                yield node.attr


def test_every_form_of_private_name_is_seen():
    source = (
        "import torch._dynamo\nfrom torch.utils import _pytree\nfrom torch import nn as layers\n"
        "torch.cuda._sleep, layers.modules.conv._ConvNd, x._base, vars(x)['_modules'], x._ours"
    )
    expected = {"_dynamo", "_pytree", "_sleep", "_ConvNd", "_base", "_modules"}
    assert set(private_names_in(source)) == expected


def test_no_other_module_uses_a_private_name_of_torch():
    found = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "torch_private.py"}:
        own = set() if "forecast" in path.relative_to(PACKAGE).parts else {"_parameters"}
        if names := set(private_names_in(path.read_text(), own)):
            found[str(path.relative_to(PACKAGE))] = names
    assert found == {}
