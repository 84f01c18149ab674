"""Compare `IntrinsicDimension` with scikit-dimension's estimators on spheres, Swiss rolls and cubes in 20 dimensions.

scikit-dimension requires Numba, which requires an older NumPy than qstrong does, so it is not in the `benchmarks`
extra. Install it in a separate directory, and add that to the path for this benchmark only:

pip install --target .venv/skdim scikit-dimension "numba>=0.68"
PYTHONPATH=.venv/skdim python -m benchmarks.dimension [--noise 0.05] [--dimensions 1 2 5 10] [--seed 0]
"""

import argparse
import itertools
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import skdim

from benchmarks.timing import describe_hardware
from qstrong import IntrinsicDimension
from qstrong.data import generate_manifold

POINT_COUNT = 2_500
AMBIENT_DIMENSION = 20
BASELINE_NAMES = ("CorrInt", "FisherS", "KNN", "MADA", "MiND_ML", "MLE", "MOM", "TLE", "TwoNN")
PCA_CRITERIA = ("FO", "Fan", "maxgap", "ratio", "participation_ratio", "Kaiser", "broken_stick")
BASELINE_FACTORIES = {name: getattr(skdim.id, name) for name in BASELINE_NAMES}
BASELINE_FACTORIES |= {f"PCA, {criterion}": partial(skdim.id.lPCA, ver=criterion) for criterion in PCA_CRITERIA}


def find_neighborhoods(points, center_count, neighbor_count):
    """Return the nearest neighbors of the last `center_count` points, which are not outliers."""
    return points[np.argsort(np.square(points[-center_count:, None] - points).sum(2))[:, :neighbor_count]]


def run_estimators(points):
    """Return each estimator's dimension, and qstrong's running time under "seconds"."""
    start_time = time.perf_counter()
    results = {"qstrong": IntrinsicDimension(random_state=0, progress=False).fit(points).dimension_}
    results["seconds"] = time.perf_counter() - start_time
    results |= {name: factory().fit(points).dimension_ for name, factory in BASELINE_FACTORIES.items()}
    # DANCo and ESS take minutes on all points, so they use subsets.
    results["DANCo"] = skdim.id.DANCo().fit(points[::5]).dimension_
    results["ESS"] = np.mean(
        [skdim.id.ESS().fit_once(neighborhood).dimension_ for neighborhood in find_neighborhoods(points, 15, 100)]
    )
    for criterion, neighbor_count in itertools.product(("FO", "maxgap", "Kaiser", "broken_stick"), (100, 400)):
        neighborhoods = find_neighborhoods(points, 50, neighbor_count)
        results[f"local PCA, {criterion}, {neighbor_count}"] = np.mean(
            [skdim.id.lPCA(ver=criterion).fit(neighborhood).dimension_ for neighborhood in neighborhoods]
        )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.05)
    parser.add_argument("--dimensions", type=int, nargs="+", default=list(range(1, 11)))
    parser.add_argument("--outliers", type=float, nargs="+", default=[0, 0.05])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_hardware())
    rng, results = np.random.default_rng(options.seed), {}
    for configuration in itertools.product(("sphere", "roll", "cube"), options.dimensions, options.outliers):
        shape, dimension, outlier_fraction = configuration
        points, _ = generate_manifold(
            shape, dimension, POINT_COUNT, AMBIENT_DIMENSION, options.noise, outlier_fraction, rng
        )
        results[configuration] = run_estimators(points)
        print(*configuration, f"{results[configuration]['qstrong']:.2f}", flush=True)
    table = pd.DataFrame(results).T.rename_axis(["shape", "dimension", "outliers"])
    print(f"maximum time of qstrong: {table.pop('seconds').max():.0f} s")
    errors = table.sub(table.index.get_level_values("dimension"), axis=0).abs()
    summary = pd.concat([errors.mean(), errors.groupby("outliers").mean().T, errors.groupby("shape").mean().T], axis=1)
    print(summary.set_axis(["all", *summary.columns[1:]], axis=1).sort_values("all").round(2).to_string())


if __name__ == "__main__":
    main()
