"""Per-sample gradient clipping for any `nn.Module`.

The terms are those of Opacus. A *grad sample* holds the per-sample gradients of one parameter, a *grad sampler*
computes it from an activation and an output gradient, and a *ghost norm* is a per-sample gradient norm that is computed
without materializing the gradient. Unlike in Opacus, grad samplers attach to autograd nodes, not to module types.

One step of `QuantileClipper.backward` has three stages:

1. `reduction_nodes` propagates the batch layout from the losses through the autograd graph (`batch_axis_rules`, or
   `layout_inference` for an operation without a rule), and finds the nodes that sum gradients over the batch.
2. `per_sample_gradients` runs the backward pass and computes the norms. On the fast path, they come from
   `grad_samplers` or from a user's grad sampler in `registry`. Otherwise `fallback` runs autograd once per sample.
3. `clipper` derives the clip factors from the threshold of `norm_window`, and adds the weighted sum to `.grad`.
   Under batch statistics, that sum comes from `second_pass`.
"""

from qstrong.clipping.clip_stats import ClipStats
from qstrong.clipping.clipper import QuantileClipper
from qstrong.clipping.registry import register_rule

__all__ = ["ClipStats", "QuantileClipper", "register_rule"]
