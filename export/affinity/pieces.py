"""The reference where the original cannot run: every pair by its definition, a few queries at once."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ...plugins import CONCAT_AFFINITY, DOMAIN, DOT_AFFINITY
from ..graphs import FLOAT, Body, define, serialised, size, subgraph
from .graph import concat_by_pairs, dot_by_pairs

_PAIRS_AT_ONCE = 1 << 23


def _in_pieces(by_pairs: Body, rank: int) -> Body:
    """`rank` is that of the queries' operand."""

    def body(op: OpBuilder, of_queries: ir.Value, of_keys: ir.Value, g: ir.Value, divisor: ir.Value) -> Any:
        batch, queries = size(op, g, 0), size(op, of_queries, 1)
        rows = op.Min(op.Max(op.Div([_PAIRS_AT_ONCE], op.Mul(batch, size(op, g, 1))), 1), queries)
        pieces = op.Div(op.Add(queries, op.Sub(rows, 1)), rows)
        padded = op.Pad(of_queries, op.Concat([0], op.Sub(op.Mul(pieces, rows), queries), axis=0), None, [1])
        stacked = op.Reshape(padded, op.Concat(batch, pieces, rows, op.Shape(of_queries, start=2), axis=0))
        g = op.Div(g, divisor)
        piece = subgraph(
            op,
            "piece",
            lambda op, some: by_pairs(op, some, of_keys, g),
            [ir.val("some", FLOAT, (None,) * rank)],
            1,
        )
        y = op.Scan(stacked, body=piece, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1])
        return op.Slice(op.Reshape(y, op.Concat(batch, [-1], size(op, g, 2), axis=0)), [0], queries, [1])

    return body


def by_definition(fused: ir.Model) -> bytes:
    """The model with no sort, no prefix sum and no regrouping in its fused ops."""
    model = fused.clone()
    for contract, by_pairs in ((CONCAT_AFFINITY, concat_by_pairs), (DOT_AFFINITY, dot_by_pairs)):
        if (DOMAIN, contract.name, "") in model.functions:
            define(model, contract, _in_pieces(by_pairs, len(contract.inputs[0].shape)))
    return serialised(model)
