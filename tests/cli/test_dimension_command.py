import io

import numpy as np
import pandas as pd

from qstrong.data import generate_manifold


def test_unlabeled_table_with_id_and_categorical_columns(qstrong):
    points, _ = generate_manifold("sphere", 2, 600, 6, 0.02, 0.02, np.random.default_rng(0))
    pd.DataFrame(points).add_prefix("x").assign(id=range(600), site="north").to_csv("points.csv", index=False)
    result = qstrong("dimension", "points.csv", "--as-given")
    local_dimensions = pd.read_csv(io.StringIO(result.out))["dimension"]
    assert "about 2.0, of 6 values" in result.err and "Excluded column 'id'" in result.err
    assert local_dimensions[:12].isna().all() and (local_dimensions[12:] == 2).mean() > 0.9
