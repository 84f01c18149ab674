"""The manual and the docstrings: examples run, links resolve, and the API reference covers every public name."""

import doctest
import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import griffe
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import qstrong
from qstrong import clipping, exceptions, losses

ROOT_DIRECTORY = Path(__file__).parent.parent
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
PACKAGE_DIRECTORY = Path(qstrong.__file__).parent
MANUAL_PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))
PAGES = [ROOT_DIRECTORY / "README.md", *MANUAL_PAGES]
# `qstrong.data` also exports helpers for the other packages. These are the names that are meant for users.
PUBLIC_DATA_NAMES = ["Dataset", "Preprocessor", "fit_encoding", "load_inputs", "load_training_data", "spoil_inputs"]


def get_page_id(page):
    return page.relative_to(ROOT_DIRECTORY).as_posix()


def extract_python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_exported_names(module):
    """Return the qualified names in `module.__all__` or, without it, of the classes that the module defines."""
    names = getattr(module, "__all__", None) or [name for name, _ in inspect.getmembers(module, inspect.isclass)]
    return [f"{module.__name__}.{name}" for name in names]


def list_api_names(page):
    """Return the qualified names that the page's mkdocstrings directives document, with each module's exports."""
    names = re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
    modules = filter(inspect.ismodule, map(pkgutil.resolve_name, names))
    return names + [name for module in modules for name in list_exported_names(module)]


def list_public_members(value):
    """Return the public methods and properties that a class defines, by name."""
    attributes = vars(value) if inspect.isclass(value) else {}
    return {
        name: member
        for name, member in attributes.items()
        # scikit-learn generates the `set_*_request` methods.
        if not re.fullmatch(r"_.*|set_\w+_request", name)
        and (inspect.isroutine(member) or isinstance(member, property))
    }


def list_anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for name in list_api_names(page):
        anchors += [name, *(f"{name}.{member}" for member in list_public_members(pkgutil.resolve_name(name)))]
    return anchors


def list_modules_with_doctests():
    paths = [path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")) if ">>> " in path.read_text()]
    names = [".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts) for path in paths]
    return [name.removesuffix(".__init__") for name in names]


API_NAMES = [name for page in MANUAL_PAGES for name in list_api_names(page)]


@pytest.mark.parametrize("page", [page for page in PAGES if extract_python_examples(page)], ids=get_page_id)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Iris substitutes for the files that the examples read.
    features, labels = load_iris(return_X_y=True, as_frame=True)
    for file_name in ("penguins.csv", "new.csv"):
        features.assign(species=pd.Series(list("abc"))[labels].to_numpy()).to_csv(file_name, index=False)
    exec("\n".join(extract_python_examples(page)), {"__name__": page.stem})


@pytest.mark.parametrize("module_name", list_modules_with_doctests())
def test_docstring_examples_give_expected_output(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # ELLIPSIS is the default of `pytest --doctest-modules`. Mismatches are printed to the captured output.
    results = doctest.testmod(importlib.import_module(module_name), verbose=False, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0


def test_api_reference_covers_public_names():
    public_names = [name for module in (qstrong, losses, clipping, exceptions) for name in list_exported_names(module)]
    public_names += [f"qstrong.data.{name}" for name in PUBLIC_DATA_NAMES]
    # Compare objects, because one object can be exported under two names.
    documented_objects = [pkgutil.resolve_name(name) for name in API_NAMES]
    assert [name for name in public_names if pkgutil.resolve_name(name) not in documented_objects] == []


@pytest.mark.parametrize("name", API_NAMES)
def test_public_name_has_docstring_with_example(name):
    value = pkgutil.resolve_name(name)
    assert value.__doc__
    members = list_public_members(value)
    assert [member_name for member_name, member in members.items() if not member.__doc__] == []
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return
    # A `Reproduction` takes a training run to create, so it shares the example of `reproduce`.
    owners = [qstrong.reproduce] if name == "qstrong.reproduction.Reproduction" else [value, *members.values()]
    assert any(">>> " in owner.__doc__ for owner in owners), f"{name} has no example."


def test_docstrings_parse_as_google_style(caplog):
    """The strict site build accepts an unknown parameter in `Args:` and a doctest outside `Examples:`."""
    site_config = tomllib.loads((ROOT_DIRECTORY / "zensical.toml").read_text())["project"]
    options = site_config["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]["docstring_options"]
    package = griffe.load("qstrong", search_paths=[PACKAGE_DIRECTORY.parent])
    api_objects = [package[name.removeprefix("qstrong.")] for name in API_NAMES]
    members = [member for value in api_objects if value.is_class for member in value.members.values()]
    for value in api_objects + [member for member in members if not member.is_private]:
        if value.docstring:
            section_kinds = [section.kind.value for section in value.docstring.parse("google", **options)]
            assert ">>> " not in value.docstring.value or "examples" in section_kinds, value.path
    assert caplog.messages == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_source_paths_in_pages_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    paths = [ROOT_DIRECTORY / path for path in re.findall(r"`((?:src|tests|benchmarks|docs)/[\w./-]*)`", text)]
    # The architecture page gives paths relative to the package.
    architecture = (DOCS_DIRECTORY / "architecture.md").read_text()
    package_paths = re.findall(r"`(?!src/|tests/|benchmarks/|docs/|site/)(\w[\w/]*(?:\.py|/))`", architecture)
    paths += [PACKAGE_DIRECTORY / path for path in package_paths]
    assert package_paths
    assert [path for path in paths if not path.exists()] == []


def test_pages_cited_in_source_exist():
    text = "\n".join(path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py"))
    assert [path for path in re.findall(r"\bdocs/[\w/-]+\.md", text) if not (ROOT_DIRECTORY / path).exists()] == []


def test_navigation_lists_every_page():
    def list_paths(entry):
        if isinstance(entry, str):
            return [DOCS_DIRECTORY / entry]
        return [path for child in (entry.values() if isinstance(entry, dict) else entry) for path in list_paths(child)]

    navigation = tomllib.loads((ROOT_DIRECTORY / "zensical.toml").read_text())["project"]["nav"]
    assert sorted(list_paths(navigation)) == MANUAL_PAGES
