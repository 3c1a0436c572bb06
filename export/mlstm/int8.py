"""The recurrent weights in eight bits.

A few large elements would set the step for all the others. So both sides of each product are first turned by an
orthogonal matrix, block by block, which leaves the product as it is and spreads those elements out.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder

from ...engines.files import Array
from ...plugins.contracts import INT8_ZERO
from ..graphs import FLOAT

_LEVELS = 127
_WIDEST_BLOCK = 128


def rotation(hidden: int) -> Array:
    block = max(size for size in range(1, _WIDEST_BLOCK + 1) if hidden % size == 0)
    matrix: Array = np.linalg.qr(np.random.default_rng(0).normal(size=(block, block)))[0].astype(np.float32)
    return matrix


def quantised(w: Array, turn: Array) -> tuple[Array, Array]:
    """Unsigned, since CPUs without VNNI saturate on signed bytes; and a scale for each column."""
    turned = (turn.T @ w.reshape(-1, len(turn), w.shape[1])).reshape(w.shape)
    scale = np.maximum(abs(turned).max(axis=0), np.finfo(np.float32).tiny * _LEVELS) / _LEVELS
    return (np.rint(turned / scale) + INT8_ZERO).astype(np.uint8), scale


def product(op: OpBuilder, x: ir.Value, w: ir.Value, scale: ir.Value, turn: ir.Value) -> Any:
    """Each row of x gets a step of its own, so that no result depends on what shares its batch."""
    blocks = op.Reshape(x, op.Concat([-1], op.Shape(turn, end=1), axis=0))
    x = op.Reshape(op.MatMul(blocks, turn), op.Concat([-1], op.Shape(w, end=1), axis=0))
    peak = op.Max(op.ReduceMax(op.Abs(x), [1]), 1e-30)
    step, zero = op.Constant(value_float=1 / _LEVELS), op.Constant(value=ir.tensor(np.array(INT8_ZERO, np.uint8)))
    whole = op.MatMulInteger(op.QuantizeLinear(op.Div(x, peak), step, zero), w, zero, zero)
    return op.Mul(op.Mul(op.Cast(whole, to=FLOAT), op.Mul(step, scale)), peak)
