"""Rules that propagate the batch axis from the output of a PyTorch operation to its inputs.

A rule takes the node, the index of one input, the batch axis of the output, and the number of dimensions of the output
and of that input. It returns the batch axis of the input, `MIXED` or `UNKNOWN`. `layout_inference` handles every
unknown case and every operation without a rule, so the rules are an optimization, except for BatchNorm's.
"""

import math
from collections.abc import Callable

from qstrong.clipping.autograd_graph import (
    RESHAPE_NODES,
    TRANSPOSE_NODES,
    Edge,
    Node,
    expand_node_names,
    get_node_name,
    get_shape,
)
from qstrong.clipping.batch_layout import BatchLayout

MIXED = -1  # An element of the input's gradient sums over several samples.
UNKNOWN = -2
_BatchAxisRule = Callable[[Node, int, int, int, int], int]

BATCH_NORM_NODES = expand_node_names("CudnnBatchNorm0 MiopenBatchNorm0 NativeBatchNorm0")
LAYOUT_PRESERVING_NODES = RESHAPE_NODES | expand_node_names(
    """Abs0 Celu0 Clamp1 ClampMax0 ClampMin0 Conj0 Cos0 Elu0 Elu1 Erf0 Exp0 Expm10 Gelu0 Hardsigmoid0 Hardswish0
    Hardtanh0 LeakyRelu0 LeakyRelu1 Log0 Log1P0 LogSigmoid0 Mish0 NanToNum0 NativeDropout0 Neg0 Pow0 Reciprocal0 Relu0
    Rsqrt0 Rsub1 Sigmoid0 Silu0 Sin0 Softplus0 Sqrt0 Tanh0 Threshold0 Threshold1"""
)


class UnknownLayoutError(Exception):
    """No rule determines the layout of the input."""


def propagate_layout(
    node: Node, output_index: int, layout: BatchLayout, input_index: int, edge: Edge
) -> BatchLayout | None:
    """Return the layout of the gradient that `node` sends along `edge`, or None if that gradient mixes samples.

    `layout` is that of the output `output_index`. Raise `UnknownLayoutError` if no rule applies.
    """
    name = get_node_name(node)
    if name in LAYOUT_PRESERVING_NODES:
        return layout
    if layout.batch_size == 1:
        return BatchLayout(1, max(math.prod(get_shape(edge)), 1))
    rule = BATCH_AXIS_RULES.get(name) or _get_declared_rule(node)
    output_shape, input_shape = get_shape((node, output_index)), get_shape(edge)
    if rule is _propagate_broadcast and output_shape == input_shape:
        return layout
    axis = layout.find_batch_axis(output_shape)
    input_axis = UNKNOWN if axis is None else rule(node, input_index, axis, len(output_shape), len(input_shape))
    if axis is None or input_axis == UNKNOWN:
        raise UnknownLayoutError
    if input_axis == MIXED or input_shape[input_axis] != output_shape[axis]:
        return None
    return layout.move_batch_axis(output_shape, axis, input_shape, input_axis)


def _get_declared_rule(node: Node) -> _BatchAxisRule:
    """Return the rule for a custom Function with `rowwise = True`, whose output row r depends only on input row r."""
    if getattr(getattr(node, "_forward_cls", None), "rowwise", False) is not True:
        raise UnknownLayoutError
    return _propagate_rowwise


def _normalize_axis(saved_axis: int, ndim: int) -> int:
    """Return `saved_axis` in the range [0, ndim). A node saves a negative axis as an unsigned 64-bit integer."""
    return (saved_axis - 2**64 if saved_axis >= 2**63 else saved_axis) % ndim


def _propagate_broadcast(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    return max(axis - output_ndim + input_ndim, MIXED)


def _propagate_batch_first(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    """For an operation whose first input is batched along axis 0, and whose other inputs are common to all rows."""
    if axis != 0:
        return UNKNOWN
    return 0 if input_index == 0 else MIXED


def _propagate_attention(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    return 0 if axis == 0 and output_ndim == input_ndim else UNKNOWN


def _propagate_rowwise(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    return 0 if axis == 0 and input_ndim else UNKNOWN


def _propagate_complex_view(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    return axis if axis < input_ndim else UNKNOWN


def _propagate_transpose(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    if get_node_name(node) == "PermuteBackward0":
        return _normalize_axis(node._saved_dims[axis], output_ndim)
    if get_node_name(node) == "TBackward0":
        return output_ndim - 1 - axis
    dim0, dim1 = _normalize_axis(node._saved_dim0, output_ndim), _normalize_axis(node._saved_dim1, output_ndim)
    return {dim0: dim1, dim1: dim0}.get(axis, axis)


def _propagate_along_dim(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    """For an operation along the axes of its `dim` argument, which it either keeps or removes."""
    saved_dim = node._saved_dim
    if saved_dim is None or saved_dim == () or input_ndim < output_ndim:
        return UNKNOWN
    dims = {_normalize_axis(dim, input_ndim) for dim in (saved_dim if isinstance(saved_dim, tuple) else (saved_dim,))}
    if input_ndim == output_ndim:
        return UNKNOWN if axis in dims else axis
    return [dim for dim in range(input_ndim) if dim not in dims][axis]


def _propagate_stack(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    stack_axis = _normalize_axis(node._saved_dim, output_ndim)
    return UNKNOWN if axis == stack_axis else axis - (axis > stack_axis)


def _propagate_pad(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    return axis if axis < output_ndim - len(node._saved_pad) // 2 else UNKNOWN


def _propagate_matmul(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    """Output rows correspond to the rows of the left operand, and output columns to the columns of the right one.

    The other cases are `UNKNOWN` rather than `MIXED`, because an operand with zeros may keep the samples separate.
    """
    return axis if axis < output_ndim - 2 or axis == output_ndim - 2 + input_index else UNKNOWN


def _propagate_addmm(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    rule = _propagate_matmul if input_index else _propagate_broadcast
    return rule(node, input_index - 1, axis, output_ndim, input_ndim)


def _propagate_layer_norm(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    if axis >= output_ndim - len(node._saved_normalized_shape):
        return UNKNOWN
    return axis if input_index == 0 else MIXED


def _propagate_batch_norm(node: Node, input_index: int, axis: int, output_ndim: int, input_ndim: int) -> int:
    """Batch statistics mix rows, but a sample's gradient is defined as the gradient that arrives at its own rows."""
    if axis == 1:  # InstanceNorm runs as a BatchNorm of one row, with the samples along the channel axis.
        return 1 if input_index == 0 else 0
    if axis > 1 and get_shape((node, 0))[0] == 1:
        return UNKNOWN
    return axis if input_index == 0 else MIXED


BATCH_AXIS_RULES: dict[str, _BatchAxisRule] = {
    name: rule
    for rule, names in {
        _propagate_broadcast: expand_node_names(
            """Add0 Add1 Addcdiv0 Addcmul0 BinaryCrossEntropy0 BinaryCrossEntropyWithLogits0 Complex0 Div0 Div1 Expand0
            HuberLoss0 Lerp0 Lerp1 Logaddexp0 MaskedFill0 Maximum0 Minimum0 MseLoss0 Mul0 Mul1 Pow1 PreluKernel0
            SmoothL1Loss0 Sub0 Sub1 Where0 Xlogy0"""
        ),
        _propagate_batch_first: expand_node_names(
            """AdaptiveAvgPool2D0 AdaptiveAvgPool3D0 AdaptiveMaxPool2D0 AvgPool2D0 AvgPool3D0 Convolution0
            MaxPool2DWithIndices0 MaxPool3DWithIndices0 NativeGroupNorm0 NllLoss0 NllLoss2D0 ReflectionPad1D0
            ReflectionPad2D0 ReplicationPad1D0 ReplicationPad2D0 UpsampleBilinear2D0 UpsampleNearest2D0"""
        ),
        _propagate_attention: expand_node_names(
            """ScaledDotProductCudnnAttention0 ScaledDotProductEfficientAttention0 ScaledDotProductFlashAttention0
            ScaledDotProductFlashAttentionForCpu0"""
        ),
        _propagate_along_dim: expand_node_names(
            """Amax0 Amin0 Cat0 Cumsum0 Gather0 Glu0 IndexSelect0 LinalgVectorNorm0 LogSoftmax0 Logsumexp0 Max0 Mean1
            Min0 SafeSoftmax0 Select0 Slice0 Softmax0 Sort0 Split0 SplitWithSizes0 Std0 Sum1 Topk0 Unbind0 UnsafeSplit0
            Var0"""
        ),
        _propagate_complex_view: expand_node_names("ViewAsComplex0 ViewAsReal0"),
        _propagate_transpose: TRANSPOSE_NODES,
        _propagate_stack: expand_node_names("Stack0"),
        _propagate_pad: expand_node_names("ConstantPadNd0"),
        _propagate_matmul: expand_node_names("Bmm0 Mm0"),
        _propagate_addmm: expand_node_names("Addmm0 Baddbmm0"),
        _propagate_layer_norm: expand_node_names("FusedRmsNorm0 NativeLayerNorm0"),
        _propagate_batch_norm: BATCH_NORM_NODES,
    }.items()
    for name in names
}
