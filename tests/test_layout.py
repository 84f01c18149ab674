"""The import rules of the source tree. They cover `import x`, lazy imports and imports inside functions."""

import ast
import graphlib
import re
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

import qstrong

ROOT = Path(qstrong.__file__).parent
# A package imports only from earlier layers. Packages of one layer do not import each other.
LAYERS = [
    "exceptions",
    "utils",
    "config",
    "quantum clipping smoothing",
    "losses",
    "data",
    "models",
    "label_noise",
    "training",
    "dimension",
    "estimators",
    "evaluation",
    "reporting",
    "workflows",
    "reproduction",
    "cli",
    "__main__",
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
PATHS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in PATHS.items()}


def get_package(module):
    return [*module.split("."), ""][1]


def iter_imports(tree, parent="qstrong"):
    """Yield (module, name) for each import from qstrong. The name is None where a module is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name.split(".")[0] == "qstrong")
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent)
            for alias in node.names if source.split(".")[0] == "qstrong" else ():
                submodule = f"{source}.{alias.name}"
                yield (submodule, None) if submodule in PATHS else (source, alias.name)


IMPORTS = {
    module: list(iter_imports(tree, ".".join(PATHS[module].parent.relative_to(ROOT.parent).parts)))
    for module, tree in TREES.items()
}


@pytest.mark.parametrize(
    "source",
    [
        "import qstrong.cli",
        "lazy import qstrong.cli as cli",
        "lazy from qstrong import cli",
        "from . import cli",
        "def run():\n    from qstrong.cli import main",
    ],
)
def test_every_import_form_is_detected(source):
    assert [module for module, _ in iter_imports(ast.parse(source))] == ["qstrong.cli"]


def test_imports_point_to_earlier_layers():
    violations = [
        f"{module} imports {imported}"
        for module, imports in IMPORTS.items()
        for imported, _ in imports
        if module != "qstrong"
        and get_package(imported) != get_package(module)
        and LAYER_INDICES.get(get_package(imported), len(LAYERS)) >= LAYER_INDICES[get_package(module)]
    ]
    assert not violations


@pytest.mark.parametrize("depth", [3, 4, 10], ids=["subpackages", "nested subpackages", "modules"])
def test_no_import_cycles(depth):
    graph = defaultdict(set)
    for module, imports in IMPORTS.items():
        for imported, _ in imports:
            source, target = (".".join(name.split(".")[:depth]) for name in (module, imported))
            graph[source] |= {target} - {source}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"Import cycle: {' <- '.join(error.args[1])}")


def test_no_package_uses_private_names_of_another():
    defining_packages = defaultdict(set)
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    defining_packages[name].add(get_package(module))
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    defining_packages[name].add(get_package(module))
    violations = []
    for module, tree in TREES.items():
        attributes = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for name in filter(None, [*attributes, *(name for _, name in IMPORTS[module])]):
            packages = defining_packages.get(name)
            if re.match("_[^_]", name) and packages and get_package(module) not in packages:
                violations.append(f"{module} uses {name}")
    assert not violations


def test_library_code_names_no_command_line_flags():
    violations = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        if get_package(module) not in ("cli", "workflows")
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.search("--[a-z]", node.value)
    ]
    assert not violations
