"""A small mLSTM: each program keeps all the weights in registers and runs one sequence, waiting for nobody."""

import triton
import triton.language as tl

from ..launch import Launch, Plugin, Tensor
from .cell import next_state, table_row

MOST_HIDDEN = 64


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
    square = real[:, None] & real[None, :]
    w_m = tl.load(wmh + unit[:, None] * HIDDEN + unit[None, :], square, other=0.0).to(tl.float32)
    gate = wh + unit[:, None] * (4 * HIDDEN) + unit[None, :]
    w_i = tl.load(gate, square, other=0.0).to(tl.float32)
    w_f = tl.load(gate + HIDDEN, square, other=0.0).to(tl.float32)
    w_o = tl.load(gate + 2 * HIDDEN, square, other=0.0).to(tl.float32)
    w_u = tl.load(gate + 3 * HIDDEN, square, other=0.0).to(tl.float32)

    h = tl.load(h0 + sequence * HIDDEN + unit, real, other=0.0).to(tl.float32)
    c = tl.load(c0 + sequence * HIDDEN + unit, real, other=0.0).to(tl.float32)
    length = tl.load(lengths + sequence)
    position = sequence
    step = 0
    while step < steps:
        if step < length:
            row = table_row(tl.load(rows + position), table_rows)
            zx = zx_table + row * (4 * HIDDEN) + unit
            m = (tl.load(mx_table + row * HIDDEN + unit, real, other=0.0) * tl.sum(h[:, None] * w_m, 0))[:, None]
            i = tl.load(zx, real, other=0.0) + tl.sum(m * w_i, 0)
            f = tl.load(zx + HIDDEN, real, other=0.0) + tl.sum(m * w_f, 0)
            o = tl.load(zx + 2 * HIDDEN, real, other=0.0) + tl.sum(m * w_o, 0)
            u = tl.load(zx + 3 * HIDDEN, real, other=0.0) + tl.sum(m * w_u, 0)
            h, c = next_state(i, f, o, u, c)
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
