"""The body of `MLSTM`, and the encoder's graph around it.

Whatever does not depend on h is out of the loop: a step is two lookups, two products and the gates.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import OpBuilder

from ...engines.manifest import InputSpec
from ...plugins import MLSTM
from ..graphs import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    add_input,
    add_output,
    arange,
    builder,
    call_fused,
    new_model,
    size,
    subgraph,
    weight,
)
from .reference import MLSTMEncoder


def _running(op: OpBuilder, steps: ir.Value, lengths: ir.Value) -> Any:
    """[steps, batch, 1]: whether the step lies within the sequence."""
    return op.Less(op.Unsqueeze(arange(op, steps), [1, 2]), op.Unsqueeze(op.Cast(lengths, to=INT64), [1]))


def mlstm(
    op: OpBuilder,
    mx_table: ir.Value,
    zx_table: ir.Value,
    rows: ir.Value,
    lengths: ir.Value,
    wmh: ir.Value,
    wh: ir.Value,
    h0: ir.Value,
    c0: ir.Value,
) -> Any:
    def step(op: OpBuilder, h: ir.Value, c: ir.Value, row: ir.Value, running: ir.Value) -> Any:
        m = op.Mul(op.Gather(mx_table, row), op.MatMul(h, wmh))
        z = op.Gemm(m, wh, op.Gather(zx_table, row))
        i, f, o, u = op.Split(z, axis=1, num_outputs=4, _outputs=4)
        c_next = op.Add(op.Mul(op.Sigmoid(f), c), op.Mul(op.Sigmoid(i), op.Tanh(u)))
        h = op.Mul(op.Sigmoid(o), op.Tanh(c_next))
        # Only c is held past the end of a sequence: its last h is looked up afterwards, which is cheaper.
        return h, op.Where(running, c_next, c), op.Identity(h)

    state = [
        ir.val("h", FLOAT, (None, None)),
        ir.val("c", FLOAT, (None, None)),
        ir.val("row", INT32, (None,)),
        ir.val("running", BOOL, (None, 1)),
    ]
    running = _running(op, size(op, rows, 0), lengths)
    body = subgraph(op, "step", step, state, 3)
    _, c_final, h_steps = op.Scan(h0, c0, rows, running, body=body, num_scan_inputs=2, _outputs=3)

    batch = size(op, rows, 1)
    last = op.Add(op.Mul(op.Sub(op.Cast(lengths, to=INT64), 1), batch), arange(op, batch))
    return h_steps, op.Gather(op.Flatten(h_steps, axis=2), last), c_final


@torch.no_grad()
def encoder_graph(encoder: MLSTMEncoder, inputs: Sequence[InputSpec]) -> ir.Model:
    """`inputs` are tokens, lengths, h0 and c0. The graph computes `encoder.forward`."""
    model = new_model("encoder")
    op = builder(model)
    layers, hidden = len(encoder.layers), encoder.hidden
    shapes = [("batch", "steps"), ("batch",), (layers, "h0_batch", hidden), (layers, "c0_batch", hidden)]
    tokens, lengths, h0, c0 = (add_input(op, *each) for each in zip(inputs, shapes, strict=True))

    batch, steps = size(op, tokens, 0), size(op, tokens, 1)
    rows = op.Transpose(tokens, perm=[1, 0])
    positions = op.Reshape(op.Cast(arange(op, op.Mul(steps, batch)), to=INT32), op.Shape(rows))
    state_shape = op.Concat(batch, [hidden], axis=0)

    h_steps, h_state, c_state = None, [], []
    for index, layer in enumerate(encoder.layers):
        w = {name: parameter.cpu().numpy() for name, parameter in layer.named_parameters()}
        if h_steps is None:
            x = encoder.embedding.weight.cpu().double().numpy()
            mx_table = weight(op, "0.mx_table", x @ w["wmx"])
            zx_table = weight(op, "0.zx_table", x @ w["wx"] + w["b"])
        else:
            below, rows = op.Flatten(h_steps, axis=2), positions
            mx_table = op.MatMul(below, weight(op, f"{index}.wmx", w["wmx"]))
            zx_table = op.Gemm(below, *(weight(op, f"{index}.{name}", w[name]) for name in ("wx", "b")))
        wmh, wh = (weight(op, f"{index}.{name}", w[name]) for name in ("wmh", "wh"))
        h, c = (op.Expand(op.Gather(state, index), state_shape) for state in (h0, c0))
        h_steps, h, c = call_fused(model, op, MLSTM, mlstm, mx_table, zx_table, rows, lengths, wmh, wh, h, c)
        h_state.append(op.Unsqueeze(h, [0]))
        c_state.append(op.Unsqueeze(c, [0]))

    running = op.Cast(_running(op, steps, lengths), to=FLOAT)
    h_sum = op.ReduceSum(op.Mul(h_steps, running), [0], keepdims=0)
    add_output(op, op.Div(h_sum, op.Unsqueeze(op.Cast(lengths, to=FLOAT), [1])), "h_avg", ("batch", hidden))
    add_output(op, h, "h_final", ("batch", hidden))
    add_output(op, c, "c_final", ("batch", hidden))
    add_output(op, op.Concat(*h_state, axis=0), "h_state", (layers, "batch", hidden))
    add_output(op, op.Concat(*c_state, axis=0), "c_state", (layers, "batch", hidden))
    return model
