"""The built-in grad samplers, which compute the grad samples of one operation's parameters on the fast path.

Each builder takes a node, the layout of its output, and `input_indices`: the inputs whose gradient is summed over the
batch. It reads the node's saved tensors immediately, because the backward pass frees them. It returns a grad sampler,
which is a function of the output gradient, or None if it does not support this use of the operation.
"""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from qstrong.clipping.autograd_graph import Node, expand_node_names, get_node_name, get_shape
from qstrong.clipping.batch_axis_rules import BATCH_NORM_NODES
from qstrong.clipping.batch_layout import BatchLayout
from qstrong.clipping.conv_grad_sample import compute_conv_grad_sample
from qstrong.clipping.grad_sample import (
    EmbeddingGradSample,
    GradSample,
    LinearGradSample,
    MaterializedGradSample,
    group_equal_indices,
)
from qstrong.clipping.tensor_ops import (
    ConvOptions,
    compute_row_norms,
    concatenate_chunks,
    get_row_size,
    iter_chunks,
    upcast_float16,
    upcast_to_float32,
)

GradSampler = Callable[[Tensor], dict[int, GradSample]]  # From the output gradient to grad samples by input index.

# The input indices of convolution and normalization nodes.
_INPUT, _WEIGHT, _BIAS = 0, 1, 2


def build_grad_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    """Return a grad sampler for the inputs `input_indices` of `node`, or None if they need the fallback path."""
    builder = GRAD_SAMPLER_BUILDERS.get(get_node_name(node))
    return builder(node, layout, input_indices) if builder else None


def _get_row_layout(node: Node, layout: BatchLayout) -> BatchLayout | None:
    """Return the row layout along axis 0 of the output of `node`."""
    return layout.to_row_layout(math.prod(get_shape((node, 0))[1:]))


def _build_linear_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    has_bias = get_node_name(node) == "AddmmBackward0"
    bias_index, activations_index, weight_index = (0, 1, 2) if has_bias else (None, 0, 1)
    output_metadata = node._input_metadata[0]
    row_count, out_features = output_metadata.shape
    row_layout = layout.to_row_layout(out_features)
    if row_layout is None or activations_index in input_indices or output_metadata.dtype.is_complex:
        return None
    if has_bias and (node._saved_alpha != 1 or node._saved_beta != 1):
        return None
    if bias_index in input_indices and get_shape(node.next_functions[0]) != [out_features]:
        return None
    activations = (node._saved_mat1 if has_bias else node._saved_self) if weight_index in input_indices else None
    if activations is not None and activations.layout != torch.strided:
        return None
    has_one_row_per_sample = row_count == row_layout.batch_size and not row_layout.sample_indices

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        grad_samples: dict[int, GradSample] = {}
        # With one row per sample, the gradient is an outer product, whose norm is the product of its factors' norms.
        grad_norms = compute_row_norms(output_grad) if has_one_row_per_sample else None
        if bias_index in input_indices:
            grad_samples[0] = MaterializedGradSample(row_layout.sum_rows(output_grad), (out_features,))
            grad_samples[0].cached_norms = grad_norms
        if activations is not None:
            grad_sample = LinearGradSample(row_layout.group_rows(activations), row_layout.group_rows(output_grad))
            grad_sample.cached_norms = None if grad_norms is None else compute_row_norms(activations).mul_(grad_norms)
            grad_samples[weight_index] = grad_sample
        return grad_samples

    return compute_grad_samples


def _build_conv_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    row_layout = _get_row_layout(node, layout)
    if row_layout is None or _INPUT in input_indices:
        return None
    activations, weight, is_transposed = node._saved_input, node._saved_weight, node._saved_transposed
    options = ConvOptions(node._saved_stride, node._saved_padding, node._saved_dilation, node._saved_groups)
    if is_transposed and any(
        padding >= stride for padding, stride in zip(node._saved_output_padding, options.stride, strict=True)
    ):
        return None

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        grad_samples: dict[int, GradSample] = {}
        if _WEIGHT in input_indices:
            # A transposed convolution has the weight gradient of a standard one from its output to its input.
            conv_input, conv_output = (output_grad, activations) if is_transposed else (activations, output_grad)
            grad_samples[_WEIGHT] = compute_conv_grad_sample(
                row_layout.group_rows(conv_input), row_layout.group_rows(conv_output), weight, options
            )
        if _BIAS in input_indices:
            bias_grads = row_layout.sum_rows(_sum_spatial_axes(output_grad))
            grad_samples[_BIAS] = MaterializedGradSample(bias_grads, output_grad.shape[1:2])
        return grad_samples

    return compute_grad_samples


def _build_embedding_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    num_embeddings, embedding_dim = get_shape(node.next_functions[0])
    row_layout, scale_by_frequency = layout.to_row_layout(embedding_dim), node._saved_scale_grad_by_freq
    if row_layout is None or (row_layout.sample_indices and scale_by_frequency):
        return None
    indices = row_layout.group_rows(node._saved_indices.reshape(-1))
    padding_index, is_sparse = node._saved_padding_idx, node._saved_sparse

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        output_grad = row_layout.group_rows(output_grad.reshape(-1, embedding_dim))
        if padding_index < num_embeddings:  # The default of −1, for no padding index, is saved as 2⁶⁴ − 1.
            output_grad = output_grad.masked_fill((indices == padding_index)[..., None], 0)
        if scale_by_frequency:
            output_grad = output_grad / group_equal_indices(indices)[1][..., None]
        return {0: EmbeddingGradSample(indices, output_grad, num_embeddings, is_sparse)}

    return compute_grad_samples


def _sum_spatial_axes(tensor: Tensor) -> Tensor:
    """Sum (N, C, ...) to (N, C), in at least float32."""
    return upcast_to_float32(tensor if tensor.ndim == 2 else upcast_float16(tensor).sum(tuple(range(2, tensor.ndim))))


def _build_channel_affine_sampler(
    row_layout: BatchLayout, input_indices: Collection[int], activations: Tensor, mean: Tensor, inverse_std: Tensor
) -> GradSampler:
    """Return the grad sampler of weight·(activations − mean)·inverse_std + bias.

    `activations` is (N, C, ...), and `mean` and `inverse_std` broadcast to (N, C).
    """

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        chunk_sums = [
            (_sum_spatial_axes(upcast_float16(grad_chunk) * activation_chunk), _sum_spatial_axes(grad_chunk))
            for activation_chunk, grad_chunk in iter_chunks(get_row_size(activations), activations, output_grad)
        ]
        product_sums, grad_sums = map(concatenate_chunks, zip(*chunk_sums, strict=True))
        row_grads = {_WEIGHT: product_sums.addcmul_(grad_sums, mean, value=-1).mul_(inverse_std), _BIAS: grad_sums}
        return {
            index: MaterializedGradSample(row_layout.sum_rows(row_grads[index]), activations.shape[1:2])
            for index in input_indices
        }

    return compute_grad_samples


def _build_batch_norm_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    row_layout = _get_row_layout(node, layout)
    if row_layout is None or _INPUT in input_indices:
        return None
    activations = node._saved_input
    if node._saved_training:
        mean, inverse_std = node._saved_result1, node._saved_result2
    else:
        epsilon = node._saved_eps if get_node_name(node) == "NativeBatchNormBackward0" else node._saved_epsilon
        mean, inverse_std = node._saved_running_mean, (upcast_to_float32(node._saved_running_var) + epsilon).rsqrt()
    return _build_channel_affine_sampler(row_layout, input_indices, activations, mean, inverse_std)


def _build_group_norm_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    row_layout = _get_row_layout(node, layout)
    if row_layout is None or _INPUT in input_indices:
        return None
    activations, groups = node._saved_input, node._saved_group
    mean, inverse_std = (
        statistic.view(-1, groups).repeat_interleave(activations.shape[1] // groups, 1)
        for statistic in (node._saved_result1, node._saved_result2)
    )
    return _build_channel_affine_sampler(row_layout, input_indices, activations, mean, inverse_std)


def _build_layer_norm_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    shape = node._saved_normalized_shape
    row_size = math.prod(shape)
    row_layout = layout.to_row_layout(row_size)
    if row_layout is None or _INPUT in input_indices:
        return None
    activations = node._saved_input
    if get_node_name(node) == "NativeLayerNormBackward0":
        mean, inverse_std = node._saved_result1, node._saved_result2
    else:  # RMSNorm does not subtract a mean.
        mean, inverse_std = torch.zeros_like(node._saved_result1), node._saved_result1

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        grad_rows, gradients = output_grad.reshape(-1, row_size), {}
        if _WEIGHT in input_indices:
            tensors = (activations.reshape(-1, row_size), mean.reshape(-1, 1), inverse_std.reshape(-1, 1), grad_rows)
            chunks = iter_chunks(4 * grad_rows.numel() // layout.batch_size, *map(row_layout.group_rows, tensors))
            gradients[_WEIGHT] = concatenate_chunks([_sum_normalized_products(*chunk) for chunk in chunks])
        if _BIAS in input_indices:
            gradients[_BIAS] = row_layout.sum_rows(grad_rows)
        return {index: MaterializedGradSample(gradient, shape) for index, gradient in gradients.items()}

    return compute_grad_samples


def _sum_normalized_products(activations: Tensor, mean: Tensor, inverse_std: Tensor, output_grad: Tensor) -> Tensor:
    """Return the sum of (activations − mean)·inverse_std·output_grad over axis 1, in at least float32."""
    return (activations - upcast_to_float32(mean)).mul_(inverse_std).mul_(output_grad).sum(1)


def _build_broadcast_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    """For a tensor that is added to, multiplied by or expanded to a batch, such as a bias, scale or class token."""
    output_metadata = node._input_metadata[0]
    axis = layout.find_batch_axis(output_metadata.shape)
    if axis is None or len(input_indices) > 1 or output_metadata.dtype.is_complex:
        return None
    (input_index,) = input_indices
    shape = get_shape(node.next_functions[input_index])
    aligned_shape = [1] * (len(output_metadata.shape) - len(shape)) + shape
    row_layout = layout.to_row_layout(math.prod(output_metadata.shape[axis + 1 :]))
    if row_layout is None or aligned_shape[axis] != 1:
        return None
    if get_node_name(node) == "MulBackward0":
        factor = node._saved_self if input_index else node._saved_other
    else:
        factor = node._saved_alpha * (-1 if get_node_name(node) == "SubBackward0" else 1) if input_index else 1

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        gradient = upcast_to_float32(output_grad if isinstance(factor, int) and factor == 1 else output_grad * factor)
        row_grads = gradient.sum_to_size(*aligned_shape[:axis], gradient.shape[axis], *aligned_shape[axis + 1 :])
        return {input_index: MaterializedGradSample(row_layout.sum_rows(row_grads.movedim(axis, 0)), shape)}

    return compute_grad_samples


def _build_repeat_sampler(node: Node, layout: BatchLayout, input_indices: Collection[int]) -> GradSampler | None:
    """For a tensor that is repeated along axis 0, as InstanceNorm repeats its weight and bias."""
    shape, repeats = get_shape(node.next_functions[0]), node._saved_repeats
    row_layout = layout.to_row_layout(math.prod(shape))
    if row_layout is None or any(count != 1 for count in repeats[1:]):
        return None

    def compute_grad_samples(output_grad: Tensor) -> dict[int, GradSample]:
        return {0: MaterializedGradSample(row_layout.sum_rows(output_grad.reshape(repeats[0], -1)), shape)}

    return compute_grad_samples


GRAD_SAMPLER_BUILDERS: dict[str, Callable[[Node, BatchLayout, Collection[int]], GradSampler | None]] = {
    name: builder
    for builder, names in {
        _build_linear_sampler: expand_node_names("Addmm0 Mm0"),
        _build_conv_sampler: expand_node_names("Convolution0"),
        _build_embedding_sampler: expand_node_names("Embedding0"),
        _build_batch_norm_sampler: BATCH_NORM_NODES,
        _build_group_norm_sampler: expand_node_names("NativeGroupNorm0"),
        _build_layer_norm_sampler: expand_node_names("FusedRmsNorm0 NativeLayerNorm0"),
        _build_broadcast_sampler: expand_node_names("Add0 Expand0 Mul0 Sub0"),
        _build_repeat_sampler: expand_node_names("Repeat0"),
    }.items()
    for name in names
}
