"""Two ways to sort each row of b into falling order. Both give the sorted rows and the order as int64."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import FLOAT, INT32, INT64, arange, size, subgraph

POWERS_OF_TWO = [1 << t for t in range(31)]


def bit_length(op: OpBuilder, length: ir.Value) -> Any:
    return op.ReduceSum(op.Cast(op.LessOrEqual(POWERS_OF_TWO, length), to=INT64))


def by_topk(op: OpBuilder, b: ir.Value) -> Any:
    return op.TopK(b, size(op, b, 1), axis=1, _outputs=2)


def by_network(op: OpBuilder, b: ir.Value) -> Any:
    """A bitonic network, for rows longer than TensorRT's TopK sorts.

    Every exchange moves the larger key forward, so a row needs no padding to a power of two: a key whose
    partner would lie past the end stays where it is.
    """
    keys = size(op, b, 1)
    place = op.Cast(arange(op, keys), to=INT32)
    end = op.Cast(keys, to=INT32)

    def exchange(op: OpBuilder, b: ir.Value, order: ir.Value, half: ir.Value, mirrors: ir.Value) -> Any:
        run = op.Add(half, half)
        within = op.Sub(place, op.Mul(op.Div(place, run), run))
        across = op.Where(op.Less(within, half), half, op.Neg(half))
        mirrored = op.Sub(op.Sub(run, 1), op.Add(within, within))
        partner = op.Add(place, op.Where(op.Equal(mirrors, 1), mirrored, across))
        partner = op.Where(op.Less(partner, end), partner, place)
        other = op.Gather(b, partner, axis=1)
        kept = op.Where(op.Greater(partner, place), op.Max(b, other), op.Min(b, other))
        return kept, op.Where(op.Equal(kept, b), order, op.Gather(order, partner, axis=1))

    # Stage s merges runs of 2^s: one step that mirrors them, and then s steps at falling distances.
    steps = [(1 << t, int(t == stage)) for stage in range(30) for t in range(stage, -1, -1)]
    stages = bit_length(op, op.Max(op.Sub(keys, 1), 1))
    count = op.Div(op.Mul(stages, op.Add(stages, 1)), 2)
    halves, mirrors = (
        op.Slice(op.Constant(value=ir.tensor(list(each), INT32)), [0], count) for each in zip(*steps, strict=True)
    )
    state = [ir.val("sorted", FLOAT, (None, None)), ir.val("order", INT32, (None, None))]
    body = subgraph(op, "exchange", exchange, [*state, ir.val("half", INT32, ()), ir.val("mirrors", INT32, ())], 2)
    b, order = op.Scan(b, op.Expand(place, op.Shape(b)), halves, mirrors, body=body, num_scan_inputs=2, _outputs=2)
    return b, op.Cast(order, to=INT64)
