"""The backbone for tables: numeric embeddings that depend on the noise level, and an MLP.

Attribute names, layer indices and sizes define the tensors of saved models, so they must not change.
"""

import numpy as np
import torch
from torch import Tensor, nn

from qstrong.data.preprocessing.columns import MIN_ROWS_PER_VALUE

_HIDDEN_SIZES = (192, 128, 128)
_BINS_PER_COLUMN, _MAX_BINS_PER_COLUMN, _MAX_BIN_COUNT = 12, 24, 192
# The scale of the bins of a column, relative to that of the column.
_BIN_GAIN = 3.0
# A linear ramp of this width, per unit of σ, has the slope of a step that is convolved with the noise.
_BIN_WIDTH_PER_SIGMA = 2.5
# The network reads σ / (σ + s) for each s, in multiples of the table's scale.
_SIGMA_MIDPOINTS = (0.03, 0.2, 1.0)
# Beyond this multiple of its scale, a column grows as its square root.
_LINEAR_RANGE = 4.0


class TabularBackbone(nn.Module):
    """Maps a batch of rows and their noise level to features. `sigma` is a float, or a (batch, 1) tensor."""

    def __init__(self, column_count: int, feature_count: int) -> None:
        super().__init__()
        self.embedding = TableEmbedding(column_count)
        self.layers, input_size = nn.Sequential(), self.embedding.output_size
        for hidden_size in _HIDDEN_SIZES:
            self.layers.extend([nn.Linear(input_size, hidden_size), nn.ReLU()])
            input_size = hidden_size
        self.layers.append(nn.Linear(input_size, feature_count))

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        return self.layers(self.embedding(x, sigma))


class TableEmbedding(nn.Module):
    """Concatenates the columns, their piecewise-linear encoding (Gorishniy et al. 2022), and σ.

    It has no parameters. As part of the network it follows any added noise, so it does not change what a radius means.
    """

    column_scales: Tensor
    column_weights: Tensor
    bin_columns: Tensor
    bin_centers: Tensor
    bin_widths: Tensor
    bin_widths_per_sigma: Tensor
    bin_weights: Tensor
    sigma_midpoints: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        bin_count = min(_BINS_PER_COLUMN * column_count, _MAX_BIN_COUNT)
        self.output_size = column_count + bin_count + len(_SIGMA_MIDPOINTS)
        self.register_buffer("column_scales", torch.ones(column_count))
        self.register_buffer("column_weights", torch.ones(column_count))
        self.register_buffer("bin_columns", torch.zeros(bin_count, dtype=torch.int64))
        self.register_buffer("bin_centers", torch.zeros(bin_count))
        self.register_buffer("bin_widths", torch.ones(bin_count))
        self.register_buffer("bin_widths_per_sigma", torch.zeros(bin_count))
        self.register_buffer("bin_weights", torch.zeros(bin_count))
        self.register_buffer("sigma_midpoints", torch.tensor(_SIGMA_MIDPOINTS))

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        scaled = x / (_LINEAR_RANGE * self.column_scales)
        columns = scaled * (scaled.square() + 1).rsqrt().sqrt() * (_LINEAR_RANGE * self.column_weights)
        offsets = x.index_select(1, self.bin_columns) - self.bin_centers
        bins = (offsets / (self.bin_widths + sigma * self.bin_widths_per_sigma)).clamp(-0.5, 0.5) * self.bin_weights
        levels = torch.ones_like(x[:, :1]) * (sigma / (sigma + self.sigma_midpoints))
        return torch.cat([columns, bins, levels], 1)

    def get_sigma_midpoint(self) -> float:
        """Return a σ in the middle of the table's default noise levels."""
        return float(self.sigma_midpoints[1])

    def fit(self, rows: np.ndarray, column_weights: np.ndarray, is_perturbed: np.ndarray) -> None:
        """Set the buffers from a sample of encoded `rows`. Columns with larger `column_weights` get more bins."""
        column_scales = estimate_column_scales(rows)
        self.column_scales.copy_(torch.from_numpy(column_scales))
        self.column_weights.copy_(torch.from_numpy(column_weights))
        self.sigma_midpoints.copy_(torch.tensor(_SIGMA_MIDPOINTS) * get_table_scale(column_scales, is_perturbed))
        has_bins = np.array([len(np.unique(column)) > 2 for column in rows.T])
        start = 0
        for column, bin_count in enumerate(_allocate_bins(column_weights * has_bins, len(self.bin_columns))):
            edges = _compute_bin_edges(rows[:, column], bin_count)
            if len(edges) < 3:
                continue
            bins = slice(start, start := start + len(edges) - 1)
            self.bin_columns[bins] = column
            self.bin_centers[bins] = torch.from_numpy(edges[:-1] / 2 + edges[1:] / 2)
            self.bin_widths[bins] = torch.from_numpy(np.diff(edges))
            self.bin_widths_per_sigma[bins] = _BIN_WIDTH_PER_SIGMA * bool(is_perturbed[column])
            self.bin_weights[bins] = _BIN_GAIN * float(column_weights[column]) / (len(edges) - 1) ** 0.5


def estimate_column_scales(rows: np.ndarray) -> np.ndarray:
    """Return a power of two near the spread of each column of encoded `rows`. It is 1 unless the user set a scale."""
    magnitudes = [np.abs(column[column != 0]) for column in rows.T]
    # The 80th percentile of a standard normal variable's magnitude is 1.28.
    spreads = [np.quantile(values, 0.8) / 1.28 if len(values) else 1 for values in magnitudes]
    return np.exp2(np.log2(spreads).round()).astype(np.float32)


def get_table_scale(column_scales: np.ndarray, is_perturbed: np.ndarray) -> float:
    """Return the median scale of the perturbed columns, or 1 if there are none."""
    return float(np.quantile(column_scales[is_perturbed], 0.5, method="lower")) if is_perturbed.any() else 1.0


def _allocate_bins(column_weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Divide at most `bin_count` bins among the columns in proportion to their weights (the D'Hondt method)."""
    quotients = column_weights[:, None] / np.arange(1, _MAX_BINS_PER_COLUMN + 1)
    # A column needs two bins, so the first two have the same priority.
    quotients[:, 0] = quotients[:, 1]
    indices = np.argsort(-quotients, axis=None, kind="stable")[: min(bin_count, np.count_nonzero(quotients))]
    return np.bincount(indices // quotients.shape[1], minlength=len(column_weights))


def _compute_bin_edges(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return at most `bin_count` + 1 distinct quantiles. Each is a mean of several values, so it discloses none."""
    if bin_count < 2 or len(values) < MIN_ROWS_PER_VALUE:
        return values[:0]
    distinct_values, counts = np.unique(values, return_counts=True)
    # A frequent value, such as the 0 of a sparse column, would otherwise be most of the quantiles.
    values = np.repeat(distinct_values, counts.clip(max=max(MIN_ROWS_PER_VALUE, len(values) // (4 * bin_count))))
    means = np.lib.stride_tricks.sliding_window_view(values, MIN_ROWS_PER_VALUE).mean(1)
    return np.unique(np.quantile(means, np.linspace(0.002, 0.998, bin_count + 1), method="nearest"))
