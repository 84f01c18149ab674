"""Calling the `package.module:factory` that a command's argument names."""

import functools
import importlib
import inspect
import operator
import re
import sys
from pathlib import Path
from typing import Any

from qstrong.exceptions import InvalidParameterError

_REFERENCE_PATTERN = re.compile(r"[\w.]+:[\w.]+")
_FILE_REFERENCE_PATTERN = re.compile(r".+\.py:[\w.]+")


def is_factory_reference(argument: str | Path) -> bool:
    """Return whether `argument` names a factory. An existing path takes precedence."""
    patterns = (_REFERENCE_PATTERN, _FILE_REFERENCE_PATTERN)
    return any(pattern.fullmatch(str(argument)) for pattern in patterns) and not Path(argument).exists()


def call_factory(reference: str) -> Any:
    """Import the function or class `reference`, also from the working directory, and call it without arguments."""
    module_name, _, attribute_name = reference.rpartition(":")
    if (
        module_name.startswith(".")
        or (module_name.endswith(".py") and Path(module_name).is_file())
        or "/" in module_name
    ):
        raise InvalidParameterError(
            f"{reference} must name a module as an import statement does, such as models.resnet:build, not a file."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise InvalidParameterError(
            f"Cannot import {module_name}: {error}. It must be installed, in the working directory or on PYTHONPATH."
        ) from error
    try:
        factory = operator.attrgetter(attribute_name)(module)
    except AttributeError as error:
        raise InvalidParameterError(f"The module {module_name} has no attribute {attribute_name}.") from error
    if not (inspect.isroutine(factory) or inspect.isclass(factory) or isinstance(factory, functools.partial)):
        raise InvalidParameterError(f"{reference} must be a function or a class, not a {type(factory).__name__}.")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InvalidParameterError(
            f"{reference} is called without arguments ({error}). Name a function that passes them."
        ) from error
    return factory()
