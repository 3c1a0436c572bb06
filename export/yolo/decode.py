"""The body of `GridSensitiveDecode`."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..graphs import FLOAT, arange, size


def grid_sensitive_decode(
    op: OpBuilder, head: ir.Value, anchors: ir.Value, stride: ir.Value, squared: ir.Value, alpha: ir.Value
) -> Any:
    batch, rows, columns = size(op, head, 0), size(op, head, 2), size(op, head, 3)
    per_anchor = op.Div(size(op, head, 1), size(op, anchors, 0))
    classes = op.Sub(per_anchor, 5)
    cells = op.Concat(batch, op.Mul(rows, columns), size(op, anchors, 0), per_anchor, axis=0)
    head = op.Reshape(op.Transpose(head, perm=[0, 2, 3, 1]), cells)
    p, t, objectness, class_logits = op.Split(head, op.Concat([2, 2, 1], classes, axis=0), axis=3, _outputs=4)

    cell = op.Unsqueeze(arange(op, op.Mul(rows, columns)), [1, 2])
    row = op.Div(cell, columns)
    g = op.Cast(op.Concat(op.Sub(cell, op.Mul(row, columns)), row, axis=2), to=FLOAT)
    shifted = op.Sub(g, op.Mul(op.Sub(alpha, 1.0), 0.5))
    centre = op.Mul(op.Add(shifted, op.Mul(alpha, op.Sigmoid(p))), stride)
    doubled = op.Mul(op.Sigmoid(t), 2.0)
    half = op.Mul(op.Where(squared, op.Mul(doubled, doubled), op.Exp(t)), op.Mul(anchors, 0.5))
    boxes = op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=3)

    scores = op.Mul(op.Sigmoid(class_logits), op.Sigmoid(objectness))
    return op.Reshape(boxes, [0, -1, 4]), op.Reshape(scores, op.Concat(batch, [-1], classes, axis=0))
