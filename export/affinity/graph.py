"""The bodies of `ConcatAffinity` and `DotAffinity`. Both take g in fp16 too, and compute in fp32.

Σⱼ ReLU(aᵢ + bⱼ)·gⱼ takes one sort and two prefix sums. With the keys in falling order of b, the keys that
query i sees are a prefix. If k is the last of them,

    yᵢ = (aᵢ + bₖ)·slopeₖ + offsetₖ,   slopeₖ = Σ_{j≤k} gⱼ,   offsetₖ = Σ_{j≤k} (bⱼ − bₖ)·gⱼ

Only differences of b meet g, so a large a and b of opposite sign cost no precision in the sums.
"""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import FLOAT, INT32, Body, arange, choose, size, subgraph
from .sorting import POWERS_OF_TWO, bit_length, by_topk

# Up to this many pairs for each query and key, the plain product is faster on a CPU, and its memory linear.
_PLAIN_PAIRS = 200


def concat_affinity(op: OpBuilder, a: ir.Value, b: ir.Value, g: ir.Value, divisor: ir.Value) -> Any:
    queries, keys, values = size(op, a, 1), size(op, b, 1), op.Cast(g, to=FLOAT)
    y = choose(
        op,
        op.LessOrEqual(op.Mul(queries, keys), op.Mul(op.Add(queries, keys), _PLAIN_PAIRS)),
        plain=lambda op: concat_by_pairs(op, a, b, op.Div(values, divisor)),
        sorted=lambda op: _by_sorting(op, by_topk, a, b, values, divisor),
    )
    return op.CastLike(y, g)


def concat_affinity_sorted_by(sort: Body) -> Body:
    """For TensorRT, which does not build the search's loop inside an If."""
    return lambda op, a, b, g, divisor: op.CastLike(_by_sorting(op, sort, a, b, op.Cast(g, to=FLOAT), divisor), g)


def dot_affinity(op: OpBuilder, theta: ir.Value, phi: ir.Value, g: ir.Value, divisor: ir.Value) -> Any:
    """θ·(φᵀ·g), unless there are so few positions that (θ·φᵀ)·g is less work."""
    queries, keys, inner, channels = size(op, theta, 1), size(op, g, 1), size(op, phi, 2), size(op, g, 2)
    values = op.Cast(g, to=FLOAT)
    plain_work = op.Mul(op.Mul(queries, keys), op.Add(inner, channels))
    y = choose(
        op,
        op.Less(plain_work, op.Mul(op.Add(queries, keys), op.Mul(inner, channels))),
        plain=lambda op: dot_by_pairs(op, theta, phi, op.Div(values, divisor)),
        regrouped=lambda op: op.MatMul(
            theta, op.Div(op.MatMul(op.Transpose(phi, perm=[0, 2, 1]), values), divisor)
        ),
    )
    return op.CastLike(y, g)


def concat_by_pairs(op: OpBuilder, a: ir.Value, b: ir.Value, g: ir.Value) -> Any:
    return op.MatMul(op.Relu(op.Add(op.Unsqueeze(a, [2]), op.Unsqueeze(b, [1]))), g)


def dot_by_pairs(op: OpBuilder, theta: ir.Value, phi: ir.Value, g: ir.Value) -> Any:
    return op.MatMul(op.MatMul(theta, op.Transpose(phi, perm=[0, 2, 1])), g)


def _by_sorting(op: OpBuilder, sort: Body, a: ir.Value, b: ir.Value, g: ir.Value, divisor: ir.Value) -> Any:
    keys = size(op, b, 1)
    # A NaN or infinity among the keys must reach every query, and must not reach the sort.
    zero_if_finite = op.Sub(b, b)
    a = op.Add(a, op.ReduceSum(zero_if_finite, [1]))
    b, order = sort(op, op.Where(op.IsNaN(zero_if_finite), 0.0, b))

    # Batch and keys share one axis from here, so that every lookup copies whole rows.
    first = op.Unsqueeze(op.Mul(arange(op, size(op, b, 0)), keys), [1])
    g = op.Gather(op.Flatten(g, axis=2), op.Add(order, first))
    slope = op.CumSum(g, 1)
    b_next = op.Concat(op.Slice(b, [1], keys, [1]), op.Slice(b, [-1], keys, [1]), axis=1)
    drop = op.Unsqueeze(op.Div(op.Sub(b, b_next), divisor), [2])
    offset = op.CumSum(op.Mul(drop, slope), 1, exclusive=1)

    b = op.Reshape(b, [-1])
    k = _last_seen_key(op, op.Neg(a), b, first, keys)
    # A query that sees no key gets the first one, where this ReLU and the offset are both zero.
    f = op.Div(op.Relu(op.Add(a, op.Gather(b, k))), divisor)
    slope, offset = (op.Gather(op.Flatten(table, axis=2), k) for table in (slope, offset))
    return op.Add(op.Mul(op.Unsqueeze(f, [2]), slope), offset)


def _last_seen_key(op: OpBuilder, cut: ir.Value, b: ir.Value, first: ir.Value, keys: ir.Value) -> Any:
    """Binary search, for all queries at once, for the last k from `first` on with b[k] > cut."""
    flat_cut = op.Reshape(cut, [-1])

    def halve(op: OpBuilder, k: ir.Value, half: ir.Value) -> Any:
        # In ONNX Runtime, Gather and Where would each double the time of this step.
        seen = op.Greater(op.GatherElements(b, op.Add(k, half)), flat_cut)
        return op.Add(k, op.Mul(op.Cast(seen, to=INT32), half))

    # After t rounds, ⌈keys / 2^t⌉ keys are left to choose from, whichever way each round went.
    left = op.Add(op.Div(op.Sub(keys, 1), op.Slice(POWERS_OF_TWO, [0], bit_length(op, keys))), 1)
    halves = op.Cast(op.Div(left, 2), to=INT32)

    start = op.Reshape(op.Expand(op.Cast(first, to=INT32), op.Shape(cut)), [-1])
    body = subgraph(op, "halve", halve, [ir.val("k", INT32, (None,)), ir.val("half", INT32, ())], 1)
    return op.Reshape(op.Scan(start, halves, body=body, num_scan_inputs=1), op.Shape(cut))
