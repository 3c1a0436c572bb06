"""The body of `GridSensitiveDecode`, and the detector's graph from a frame to its detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import OpBuilder

from ...engines.manifest import InputSpec
from ...plugins import GREEDY_NMS, GRID_SENSITIVE_DECODE
from ..graphs import FLOAT, add_input, add_output, arange, builder, call_fused, size, weight
from ..tracing import trace
from .nms import SLOTS, greedy_nms
from .reference import YoloDetector


def grid_sensitive_decode(op: OpBuilder, head: ir.Value, anchors: ir.Value, alpha: ir.Value) -> Any:
    batch, rows, columns = size(op, head, 0), size(op, head, 2), size(op, head, 3)
    per_anchor = op.Div(size(op, head, 1), size(op, anchors, 0))
    classes = op.Sub(per_anchor, 5)
    cells = op.Concat(batch, op.Mul(rows, columns), size(op, anchors, 0), per_anchor, axis=0)
    head = op.Reshape(op.Transpose(head, perm=[0, 2, 3, 1]), cells)
    p, t, objectness, class_logits = op.Split(head, op.Concat([2, 2, 1], classes, axis=0), axis=3, _outputs=4)

    cell = op.Unsqueeze(arange(op, op.Mul(rows, columns)), [1, 2])
    row = op.Div(cell, columns)
    g = op.Cast(op.Concat(op.Sub(cell, op.Mul(row, columns)), row, axis=2), to=FLOAT)
    grid = op.Cast(op.Concat(columns, rows, axis=0), to=FLOAT)
    shifted = op.Sub(g, op.Mul(op.Sub(alpha, 1.0), 0.5))
    centre = op.Div(op.Add(shifted, op.Mul(alpha, op.Sigmoid(p))), grid)
    half = op.Mul(op.Exp(t), op.Mul(anchors, 0.5))
    boxes = op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=3)

    scores = op.Mul(op.Sigmoid(class_logits), op.Sigmoid(objectness))
    return op.Reshape(boxes, [0, -1, 4]), op.Reshape(scores, op.Concat(batch, [-1], classes, axis=0))


def detector_graph(detector: YoloDetector, inputs: Sequence[InputSpec]) -> ir.Model:
    """`inputs` are the image and the two thresholds. The graph computes `detector.forward`."""
    height, width = detector.input_size
    model = trace(detector.network, {"resized": torch.zeros(1, 3, height, width)})
    resized, heads = model.graph.inputs.pop(), list(model.graph.outputs)
    model.graph.outputs.clear()

    op = builder(model)
    shapes: list[tuple[int | str, ...]] = [(1, "height", "width", 3), (), ()]
    image, *thresholds = (add_input(op, *each) for each in zip(inputs, shapes, strict=True))

    # TensorRT takes uint8 only into a Cast. Scaling and transposing come after the frame has shrunk.
    frame = op.Cast(image, to=FLOAT)
    frame = op.Resize(
        frame,
        None,
        None,
        [1, height, width, 3],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    )
    resized.replace_all_uses_with(op.Transpose(op.Mul(frame, 1 / 255), perm=[0, 3, 1, 2]))

    decoded = []
    for index, (head, decode) in enumerate(zip(heads, detector.heads, strict=True)):
        anchors = weight(op, f"{index}.anchors", np.array(decode.anchors))
        alpha = weight(op, f"{index}.alpha", decode.alpha)
        decoded.append(call_fused(model, op, GRID_SENSITIVE_DECODE, grid_sensitive_decode, head, anchors, alpha))
    boxes, scores = (op.Concat(*parts, axis=1) for parts in zip(*decoded, strict=True))

    overlap = (
        weight(op, "penalty", float(detector.beta is not None)),
        weight(op, "beta", detector.beta or 1.0),
    )
    boxes, scores, class_ids, count, candidates = call_fused(
        model, op, GREEDY_NMS, greedy_nms, boxes, scores, *thresholds, *overlap
    )
    pixels = op.Cast(op.Gather(op.Shape(image), [2, 1, 2, 1]), to=FLOAT)
    add_output(op, op.Mul(boxes, pixels), "boxes", (1, SLOTS, 4))
    add_output(op, scores, "scores", (1, SLOTS))
    add_output(op, class_ids, "class_ids", (1, SLOTS))
    add_output(op, count, "count", (1,))
    add_output(op, candidates, "candidates", (1,))
    return model
