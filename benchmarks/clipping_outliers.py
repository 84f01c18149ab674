"""Compare clipping methods on a regression whose training table has misplaced decimal points.

python -m benchmarks.clipping_outliers TABLE TARGET [--drop COLUMN ...] [--error-rates 0 0.005] [--seeds 5]

Each training and validation cell is multiplied by 10 with the given probability. The test rows are unchanged. Each
method's settings minimize the median absolute validation error for a seed that is not used in the results.
"""

import argparse
import itertools
import math
import statistics

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

from qstrong.clipping import QuantileClipper

EPOCH_COUNT, BATCH_SIZE = 30, 128
LEARNING_RATES, MAX_NORMS = [0.003, 0.01, 0.03, 0.1], [0.01, 1, 100]
# The candidate settings of each method, in addition to the learning rate.
METHODS = {
    "no clipping": [{}],
    "clip_grad_norm_": [{"max_norm": max_norm} for max_norm in MAX_NORMS],
    "Huber loss": [{"huber_delta": delta} for delta in (0.1, 1)],
    "Huber loss and clip_grad_norm_": [
        {"huber_delta": delta, "max_norm": max_norm} for delta in (0.1, 1) for max_norm in (0.01, 1)
    ],
    "QuantileClipper": [{"quantile": 0.9}],
}


def build_splits(table, error_rate, seed):
    """Return the 60/20/20 splits, scaled by the training median and interquartile range, and the target's scale."""
    generator = torch.Generator().manual_seed(seed)
    rows = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    train, validation, test = rows.tensor_split([len(rows) * 3 // 5, len(rows) * 4 // 5])
    train, validation = (
        torch.where(torch.rand(split.shape, generator=generator) < error_rate, 10 * split, split)
        for split in (train, validation)
    )
    lower, median, upper = train.quantile(torch.tensor([0.25, 0.5, 0.75]), 0)
    return [(split - median) / (upper - lower) for split in (train, validation, test)], float((upper - lower)[-1])


def train_model(rows, seed, learning_rate, max_norm=None, huber_delta=None, quantile=None):
    """Train on `rows`, whose last column is the target."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(rows.shape[1] - 1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT)
    clipper = QuantileClipper(model, quantile) if quantile else None
    for _ in range(EPOCH_COUNT):
        for batch in rows[torch.randperm(len(rows))].tensor_split(math.ceil(len(rows) / BATCH_SIZE)):
            predictions, targets = model(batch[:, :-1])[:, 0], batch[:, -1]
            if huber_delta:
                losses = F.smooth_l1_loss(predictions, targets, reduction="none", beta=huber_delta)
            else:
                losses = F.mse_loss(predictions, targets, reduction="none")
            optimizer.zero_grad()
            if clipper:
                clipper.backward(losses)
            else:
                losses.mean().backward()
            if max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)
            optimizer.step()
        scheduler.step()
    return model


@torch.no_grad()
def compute_errors(model, rows):
    return (model(rows[:, :-1])[:, 0] - rows[:, -1]).abs()


def select_settings(table, error_rate, candidates):
    (train, validation, _), _ = build_splits(table, error_rate, seed=0)
    grid = [settings | {"learning_rate": rate} for settings, rate in itertools.product(candidates, LEARNING_RATES)]
    return min(grid, key=lambda settings: compute_errors(train_model(train, 0, **settings), validation).median())


def measure_test_rmse(table, error_rate, settings, seed):
    (train, _, test), target_scale = build_splits(table, error_rate, seed)
    return target_scale * compute_errors(train_model(train, seed, **settings), test).square().mean().sqrt().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("target")
    parser.add_argument("--drop", nargs="+", default=[])
    parser.add_argument("--error-rates", nargs="+", type=float, default=[0, 0.005])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    frame = pd.read_csv(options.table).drop(columns=options.drop).drop_duplicates()
    table = torch.tensor(frame[[*frame.columns.drop(options.target), options.target]].to_numpy(), dtype=torch.float32)
    print("| error rate | method | test RMSE | standard deviation | settings |\n" + "| --- " * 5 + "|")
    for error_rate, (name, candidates) in itertools.product(options.error_rates, METHODS.items()):
        settings = select_settings(table, error_rate, candidates)
        errors = [measure_test_rmse(table, error_rate, settings, seed) for seed in range(1, options.seeds + 1)]
        mean, deviation = statistics.mean(errors), statistics.stdev(errors)
        print(f"| {error_rate} | {name} | {mean:.3f} | {deviation:.3f} | {settings} |", flush=True)


if __name__ == "__main__":
    main()
