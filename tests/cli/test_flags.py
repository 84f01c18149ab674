"""Library messages name flags on the command line, and keyword arguments in Python."""

import pytest

from qstrong.cli.flags import format_flag
from qstrong.utils.messages import format_option, use_option_formatter


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("keep", ["a b"]), "--keep 'a b'"),
        (("drop", ("a", "b")), "--drop a --drop b"),
        (("keep", []), "--keep"),
        (("force", True), "--force"),
        (("image_size",), "--image-size"),
        (("image_size", 1), "--image-size 1"),
        (("radii", (0.5, 1)), "--radii 0.5,1"),
        (("random_state", 0), "--seed 0"),
    ],
)
def test_option_is_formatted_as_flag(arguments, expected):
    with use_option_formatter(format_flag):
        assert format_option(*arguments) == expected
