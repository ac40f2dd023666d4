"""Each folder imports only from the layers above it, and no modules import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "python" / "cpfast"
MODULES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    *("errors", "arguments", "forks", "progress", "torch_private"),
    *("labels", "storage", "arrays", "kernels", "samples", "streaming", "scoring", "fits"),
    *("conformal", "monitoring", "metrics", "distributions", "forecast", "data"),
    *("workflows", "plots", "reports", "study", "cli", "__init__", "__main__"),
]


def layers_used(source, package):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            names = [[*start, *module, alias.name] for alias in node.names]
        for first, second, *_ in ([*name, ""] for name in names):
            if first == "cpfast":
                yield second if second in LAYERS else "__init__"


def test_every_form_of_import_is_seen():
    source = "import cpfast.cli\nfrom cpfast import data, Band\ndef f():\n from ..study import run"
    assert {*layers_used(source, ["cpfast", "arrays"])} == {"cli", "data", "__init__", "study"}


def test_imports_follow_the_order_of_the_layers():
    wrong = []
    for path in MODULES:
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        allowed = LAYERS[: LAYERS.index(parts[0]) + 1]
        used = layers_used(path.read_text(), ["cpfast", *parts[:-1]])
        wrong += [("/".join(parts), layer) for layer in used if layer not in allowed]
    assert wrong == []


def test_no_import_cycle():
    def name_of(path):
        return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)

    known = {name_of(path).removesuffix(".__init__"): path for path in MODULES}
    graph = {name: set() for name in known}
    for name, path in known.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                graph[name] |= {inner if inner in known else node.module} & known.keys()
    assert len([*TopologicalSorter(graph).static_order()]) == len(MODULES)
