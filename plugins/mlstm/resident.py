"""A small mLSTM: each program keeps all the weights in registers and runs one sequence, waiting for nobody."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..launch import Launch, Plugin, Tensor
from .cell import by_unit, next_state, table_column, table_row

MOST_HIDDEN = 64


def transposed(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    """[in, gates · out] as [out · gates, in], where a sum stays within one warp."""
    return np.ascontiguousarray(by_unit(weights).reshape(len(weights), -1).T)


@triton.jit
def recur_resident(
    mx_table: tl.tensor,
    zx_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    wmh: tl.tensor,
    wh: tl.tensor,
    h0: tl.tensor,
    c0: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    table_rows: tl.tensor,
    h_steps: tl.tensor,
    h_final: tl.tensor,
    c_final: tl.tensor,
    HIDDEN: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    unit = tl.arange(0, UNITS)
    real = unit < HIDDEN
    column = tl.arange(0, 4 * UNITS)
    gate, real_gate = table_column(column, HIDDEN), column < 4 * HIDDEN
    w_m = tl.load(wmh + unit[:, None] * HIDDEN + unit[None, :], real[:, None] & real, other=0.0).to(tl.float32)
    w_z = tl.load(wh + column[:, None] * HIDDEN + unit[None, :], real_gate[:, None] & real, other=0.0).to(
        tl.float32
    )

    h = tl.load(h0 + sequence * HIDDEN + unit, real, other=0.0).to(tl.float32)
    c = tl.load(c0 + sequence * HIDDEN + unit, real, other=0.0).to(tl.float32)
    length = tl.load(lengths + sequence)
    position = sequence
    step = 0
    while step < steps:
        if step < length:
            row = table_row(tl.load(rows + position), table_rows)
            mx = tl.load(mx_table + row * HIDDEN + unit, real, other=0.0)
            zx = tl.load(zx_table + row * (4 * HIDDEN) + gate, real_gate, other=0.0)
            m = mx * tl.sum(h[None, :] * w_m, 1)
            h, c = next_state(tl.reshape(zx + tl.sum(m[None, :] * w_z, 1), (UNITS, 2, 2)), c)
        tl.store(h_steps + position * HIDDEN + unit, tl.where(step < length, h, 0.0), real)
        position += batch
        step += 1
    tl.store(h_final + sequence * HIDDEN + unit, h, real)
    tl.store(c_final + sequence * HIDDEN + unit, c, real)


def _describe(
    mx_table: Tensor,
    zx_table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    wmh: Tensor,
    wh: Tensor,
    h0: Tensor,
    c0: Tensor,
    *,
    hidden: int,
) -> Launch:
    steps, batch = rows.shape
    state = (batch, hidden)
    return Launch(
        outputs=(Tensor(h0.dtype, (steps, *state)), Tensor(h0.dtype, state), Tensor("float32", state)),
        programs=batch,
        scalars={"steps": steps, "batch": batch, "table_rows": mx_table.shape[0]},
        constants={"HIDDEN": hidden, "UNITS": triton.next_power_of_2(hidden)},
        warps=8,
    )


RESIDENT = Plugin("MLSTMResident", recur_resident, _describe, ("h_steps", "h_final", "c_final"))
