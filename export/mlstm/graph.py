"""The body of `MLSTM`, and the encoder's graph around it.

Whatever does not depend on h is out of the loop: a step is two lookups, two products and the gates.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import OpBuilder

from ...engines.files import Array, Arrays
from ...engines.manifest import InputSpec
from ...plugins import MLSTM
from ...plugins.contracts import MLSTM_INT8, ON_TENSORRT
from ..graphs import (
    BOOL,
    FLOAT,
    HALF,
    INT32,
    INT64,
    Body,
    add_input,
    add_output,
    arange,
    builder,
    call_fused,
    define,
    new_model,
    size,
    subgraph,
    weight,
)
from . import int8
from .reference import MLSTMEncoder


def _running(op: OpBuilder, steps: ir.Value, lengths: ir.Value) -> Any:
    """[steps, batch, 1]: whether the step lies within the sequence."""
    return op.Less(op.Unsqueeze(arange(op, steps), [1, 2]), op.Unsqueeze(op.Cast(lengths, to=INT64), [1]))


def _recurrence(
    op: OpBuilder,
    times_wmh: Body,
    times_wh_plus: Body,
    mx_table: ir.Value,
    zx_table: ir.Value,
    rows: ir.Value,
    lengths: ir.Value,
    h0: ir.Value,
    c0: ir.Value,
) -> Any:
    def step(op: OpBuilder, h: ir.Value, c: ir.Value, row: ir.Value, running: ir.Value) -> Any:
        m = op.Mul(op.Gather(mx_table, row), times_wmh(op, h))
        z = times_wh_plus(op, m, op.Gather(zx_table, row))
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


def _body(products: Callable[..., tuple[Body, Body]]) -> Body:
    """`products` makes the two products of a step from the weights, and whatever operands follow the state."""

    def body(op: OpBuilder, *operands: ir.Value) -> Any:
        mx_table, zx_table, rows, lengths, wmh, wh, h0, c0, *others = operands
        return _recurrence(op, *products(op, wmh, wh, *others), mx_table, zx_table, rows, lengths, h0, c0)

    return body


@_body
def mlstm(op: OpBuilder, wmh: ir.Value, wh: ir.Value) -> tuple[Body, Body]:
    """Weights in fp16 are widened once, since most CPUs cannot multiply them."""
    wmh, wh = op.Cast(wmh, to=FLOAT), op.Cast(wh, to=FLOAT)
    return lambda op, h: op.MatMul(h, wmh), lambda op, m, zx: op.Gemm(m, wh, zx)


@_body
def _mlstm_half(_: OpBuilder, wmh: ir.Value, wh: ir.Value) -> tuple[Body, Body]:
    def times(op: OpBuilder, x: ir.Value, w: ir.Value) -> Any:
        return op.Cast(op.MatMul(op.Cast(x, to=HALF), op.Cast(w, to=HALF)), to=FLOAT)

    return lambda op, h: times(op, h, wmh), lambda op, m, zx: op.Add(times(op, m, wh), zx)


@_body
def _mlstm_int8(
    _: OpBuilder, wmh: ir.Value, wh: ir.Value, wmh_scale: ir.Value, wh_scale: ir.Value, turn: ir.Value
) -> tuple[Body, Body]:
    return (
        lambda op, h: int8.product(op, h, wmh, wmh_scale, turn),
        lambda op, m, zx: op.Add(int8.product(op, m, wh, wh_scale, turn), zx),
    )


def define_mlstm(model: ir.Model, precision: str) -> None:
    if precision != "int8":
        define(model, MLSTM, mlstm)
    if precision != "fp32":
        define(model, MLSTM, _mlstm_half, MLSTM.name + ON_TENSORRT)


def _fused_layer(
    model: ir.Model,
    op: OpBuilder,
    name: str,
    w: Arrays,
    precision: str,
    sequences: Sequence[ir.Value],
    state: Sequence[ir.Value],
) -> Any:
    def stored(key: str, array: Array) -> ir.Value:
        return op.initializer(ir.tensor(np.ascontiguousarray(array)), f"{name}.{key}")

    if precision != "int8":
        weights = [
            stored(key, w[key].astype(np.float16 if precision == "fp16" else np.float32)) for key in ("wmh", "wh")
        ]
        return call_fused(model, op, MLSTM, mlstm, *sequences, *weights, *state)
    turn = int8.rotation(len(w["wmh"]))
    (wmh, wmh_scale), (wh, wh_scale) = (int8.quantised(w[key], turn) for key in ("wmh", "wh"))
    scales = stored("wmh_scale", wmh_scale), stored("wh_scale", wh_scale), stored("turn", turn)
    return call_fused(
        model, op, MLSTM_INT8, _mlstm_int8, *sequences, stored("wmh", wmh), stored("wh", wh), *state, *scales
    )


@torch.no_grad()
def encoder_graph(encoder: MLSTMEncoder, inputs: Sequence[InputSpec], precision: str) -> ir.Model:
    """`inputs` are tokens, lengths, h0 and c0. The graph computes `encoder.forward`."""
    model = new_model("encoder")
    define_mlstm(model, precision)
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
        state = [op.Expand(op.Gather(each, index), state_shape) for each in (h0, c0)]
        sequences = mx_table, zx_table, rows, lengths
        h_steps, h, c = _fused_layer(model, op, str(index), w, precision, sequences, state)
        h_state.append(op.Unsqueeze(h, [0]))
        c_state.append(op.Unsqueeze(c, [0]))

    running = op.Cast(_running(op, steps, lengths), to=FLOAT)
    h_steps = op.Mul(h_steps, running)
    h_sum = op.ReduceSum(h_steps, [0], keepdims=0)
    add_output(op, op.Div(h_sum, op.Unsqueeze(op.Cast(lengths, to=FLOAT), [1])), "h_avg", ("batch", hidden))
    add_output(op, h, "h_final", ("batch", hidden))
    add_output(op, c, "c_final", ("batch", hidden))
    add_output(op, op.Concat(*h_state, axis=0), "h_state", (layers, "batch", hidden))
    add_output(op, op.Concat(*c_state, axis=0), "c_state", (layers, "batch", hidden))
    add_output(op, h_steps, "h_steps", ("steps", "batch", hidden))
    if (head := encoder.head) is not None:
        logits = op.Add(
            op.MatMul(h_steps, weight(op, "head.w", head.weight.numpy().T)),
            weight(op, "head.b", head.bias.numpy()),
        )
        add_output(op, op.LogSoftmax(logits, axis=2), "log_probs", ("steps", "batch", head.out_features))
    return model
