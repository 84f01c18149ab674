"""A displayed radius never exceeds the certified one."""

import numpy as np
import pytest

from qstrong.reporting import format_radius


@pytest.mark.parametrize(
    ("radius", "expected"), [(0, "0"), (0.79999, "0.799"), (12_399.0, "12,300"), (np.float32(0.25), "0.25")]
)
def test_radius_is_rounded_down_to_three_digits(radius, expected):
    assert format_radius(radius) == expected
