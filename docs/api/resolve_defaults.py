"""A Griffe extension that shows a default such as `SamplingConfig.n` as its value in the API reference."""

import operator
import re

import griffe

from qstrong import config


class ResolveConfigDefaults(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **kwargs: object) -> None:
        for parameter in func.parameters:
            expression = str(parameter.default)
            if re.fullmatch(r"\w+Config\.\w+", expression):
                parameter.default = repr(operator.attrgetter(expression)(config))
