import numpy as np
import pytest
from scipy.stats import norm

from qstrong.reproduction.paper import estimate_uncertified_radius


def test_uncertified_radius_uses_empirical_class_proportions():
    class_counts, labels = np.array([[700, 200, 100], [1_000, 0, 0], [100, 900, 0]]), np.zeros(3, int)
    expected_radii = [norm.ppf(0.7) - norm.ppf(0.2), 2 * norm.ppf(0.999), 0]
    assert estimate_uncertified_radius(class_counts, labels, np.full(3, 2.0)) == pytest.approx(expected_radii)
