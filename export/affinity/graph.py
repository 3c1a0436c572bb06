"""The body of `ConcatAffinity`: Σⱼ ReLU(aᵢ + bⱼ)·gⱼ by one sort and two prefix sums.

With the keys in falling order of b, the keys that query i sees are a prefix. If k is the last of them,

    yᵢ = (aᵢ + bₖ)·slopeₖ + offsetₖ,   slopeₖ = Σ_{j≤k} gⱼ,   offsetₖ = Σ_{j≤k} (bⱼ − bₖ)·gⱼ

Only differences of b meet g, so a large a and b of opposite sign cost no precision in the sums.
"""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import INT32, INT64, arange, size, subgraph


def concat_affinity(op: OpBuilder, a: ir.Value, b: ir.Value, g: ir.Value, divisor: ir.Value) -> Any:
    keys = size(op, b, 1)
    # A NaN or infinity among the keys must reach every query, and must not reach the sort.
    zero_if_finite = op.Sub(b, b)
    a = op.Add(a, op.ReduceSum(zero_if_finite, [1]))
    b, order = op.TopK(op.Where(op.IsNaN(zero_if_finite), 0.0, b), keys, axis=1, _outputs=2)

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
    powers = op.Constant(value_ints=[1 << t for t in range(31)])
    rounds = op.ReduceSum(op.Cast(op.LessOrEqual(powers, keys), to=INT64))
    left = op.Add(op.Div(op.Sub(keys, 1), op.Slice(powers, [0], rounds)), 1)
    halves = op.Cast(op.Div(left, 2), to=INT32)

    start = op.Reshape(op.Expand(op.Cast(first, to=INT32), op.Shape(cut)), [-1])
    body = subgraph(op, "halve", halve, [ir.val("k", INT32, (None,)), ir.val("half", INT32, ())], 1)
    return op.Reshape(op.Scan(start, halves, body=body, num_scan_inputs=1), op.Shape(cut))
