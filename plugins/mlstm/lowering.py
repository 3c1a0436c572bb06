"""MLSTM  →  MLSTMResident if the weights fit one program's registers, else MLSTMStart and MLSTMTiled"""

from collections.abc import Sequence

import onnx_ir as ir

from ..nodes import Nodes, constant_array
from .resident import MOST_HIDDEN, RESIDENT, transposed
from .tiled import START, TILED, packed


def lower_mlstm(
    nodes: Nodes,
    mx_table: ir.Value,
    zx_table: ir.Value,
    rows: ir.Value,
    lengths: ir.Value,
    wmh: ir.Value,
    wh: ir.Value,
    h0: ir.Value,
    c0: ir.Value,
) -> Sequence[ir.Value]:
    hidden = len(constant_array(wmh))
    sequences = (mx_table, zx_table, rows, lengths)
    if hidden <= MOST_HIDDEN:
        weights = [nodes.constant(transposed(constant_array(each))) for each in (wmh, wh)]
        return nodes.plugin(RESIDENT, *sequences, *weights, h0, c0, hidden=hidden)
    half_weights, half_h = (int(each.dtype == ir.DataType.FLOAT16) for each in (wh, h0))
    weights = [nodes.constant(packed(constant_array(each))) for each in (wmh, wh)]
    state = nodes.plugin(START, rows, h0, c0, hidden=hidden, half=half_weights)
    return nodes.plugin(TILED, *sequences, *weights, *state, hidden=hidden, half=half_h)[:3]
