"""An mLSTM of any size. Each step is two stages of tiles, m and then the gates, which programs draw in order.

`start` makes the working state and the counters. `recur_tiled` changes them in place, so nothing else may read
them. h and m pass between programs in the type of the weights; c and all sums are fp32.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..launch import Launch, Plugin, Tensor, blocks
from .cell import by_unit, table_row
from .tickets import LINE, draw, finish, finished_tiles, reset, were_reset
from .tiles import gate_tile, m_tile, panel_width

_PADDING = 128


def _padded(hidden: int) -> int:
    return int(blocks(hidden, _PADDING)) * _PADDING


def packed(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    """[in, gates · out] in panels, with zeros up to whole tiles."""
    hidden = len(weights)
    extra = (0, _padded(hidden) - hidden)
    padded = np.pad(by_unit(weights), (extra, extra, (0, 0)))
    return np.ascontiguousarray(padded.reshape(len(padded), -1, panel_width(8 * weights.itemsize)).swapaxes(0, 1))


@triton.jit
def start(
    rows: tl.tensor,
    h0: tl.tensor,
    c0: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    counters: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    unit = tl.arange(0, UNITS)
    source, target = sequence * HIDDEN + unit, sequence * PADDED + unit
    tl.store(h + target, tl.load(h0 + source, unit < HIDDEN, other=0.0), unit < PADDED)
    tl.store(c + target, tl.load(c0 + source, unit < HIDDEN, other=0.0), unit < PADDED)
    reset(counters, sequence, steps, batch)


def _describe_start(rows: Tensor, h0: Tensor, c0: Tensor, *, hidden: int, half: int) -> Launch:
    """h is fp16 if `half`."""
    (steps, batch), padded = rows.shape, _padded(hidden)
    return Launch(
        outputs=(
            Tensor("float16" if half else "float32", (batch, padded)),
            Tensor("float32", (batch, padded)),
            Tensor("int32", (batch + 1, LINE)),
        ),
        programs=batch,
        scalars={"steps": steps, "batch": batch},
        constants={"HIDDEN": hidden, "PADDED": padded, "UNITS": triton.next_power_of_2(padded)},
    )


@triton.jit
def _run_tiles(
    tensors: tl.tuple,
    steps: tl.tensor,
    batch: tl.tensor,
    table_rows: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    SEQUENCES: tl.constexpr,
    M_UNITS: tl.constexpr,
    GATE_UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    mx_table, zx_table, rows, lengths, wmh, wh, h, c, counters, h_steps, h_final, c_final, m = tensors
    m_tiles: tl.constexpr = PADDED // M_UNITS
    gate_tiles: tl.constexpr = (HIDDEN + GATE_UNITS - 1) // GATE_UNITS
    groups = (batch + SEQUENCES - 1) // SEQUENCES
    per_step = groups * (m_tiles + gate_tiles)

    ticket = draw(counters)
    while ticket < steps * per_step:
        step, group, tile = ticket // per_step, ticket % groups, ticket % per_step // groups
        sequence = (group * SEQUENCES + tl.arange(0, SEQUENCES)[:, None]).to(tl.int64)
        position = step.to(tl.int64) * batch + sequence
        length = tl.load(lengths + sequence, sequence < batch, other=0)
        row = table_row(tl.load(rows + position, sequence < batch, other=0), table_rows)
        running = step < length
        # A group that has ended neither waits nor signals: none of its later tiles will.
        any_running = step < tl.max(length)
        finished, before_step = finished_tiles(counters, group), step * (m_tiles + gate_tiles)
        h_row, c_row, m_row = h + sequence * PADDED, c + sequence * PADDED, m + sequence * PADDED

        if tile < m_tiles:
            if any_running:
                mx, units = mx_table + row * HIDDEN, tile * M_UNITS + tl.arange(0, M_UNITS)
                m_tile(mx, wmh, h_row, m_row, units, running, finished, before_step, HIDDEN, PADDED, DEPTH)
                finish(finished)
        else:
            first = (tile - m_tiles) * GATE_UNITS
            unit = first + tl.arange(0, GATE_UNITS)[None, :]
            real = (sequence < batch) & (unit < HIDDEN)
            h_next = tl.full((SEQUENCES, GATE_UNITS), 0.0, tl.float32)
            if any_running:
                zx, needed = zx_table + row * (4 * HIDDEN), before_step + m_tiles
                h_next, c_next = gate_tile(
                    zx, wh, m_row, c_row, first, running, finished, needed, HIDDEN, PADDED, GATE_UNITS, DEPTH
                )
                tl.debug_barrier()  # threads that share an element of c have all read it
                tl.store(h_row + unit, h_next, real & running)
                tl.store(c_row + unit, c_next, real & running)
                finish(finished)
                tl.store(h_final + sequence * HIDDEN + unit, h_next, real & (step == length - 1))
                tl.store(c_final + sequence * HIDDEN + unit, c_next, real & (step == length - 1))
            tl.store(h_steps + position * HIDDEN + unit, tl.where(running, h_next, 0.0), real)
        ticket = draw(counters)


@triton.jit
def recur_tiled(
    mx_table: tl.tensor,
    zx_table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    wmh: tl.tensor,
    wh: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    counters: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    table_rows: tl.tensor,
    h_steps: tl.tensor,
    h_final: tl.tensor,
    c_final: tl.tensor,
    m: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    VECTOR_DEPTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tensors = (mx_table, zx_table, rows, lengths, wmh, wh, h, c, counters, h_steps, h_final, c_final, m)
    # An engine has one kernel for all its batch sizes, so the shape of a tile is chosen here.
    if were_reset(counters, steps, batch):
        if batch == 1:
            _run_tiles(tensors, steps, batch, table_rows, HIDDEN, PADDED, 1, 16, 4, VECTOR_DEPTH)
        elif batch <= 32:
            _run_tiles(tensors, steps, batch, table_rows, HIDDEN, PADDED, 16, 16, 8, 2 * DEPTH)
        else:
            _run_tiles(tensors, steps, batch, table_rows, HIDDEN, PADDED, 64, 16, 16, DEPTH)


def _describe_tiled(
    mx_table: Tensor,
    zx_table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    wmh: Tensor,
    wh: Tensor,
    h: Tensor,
    c: Tensor,
    counters: Tensor,
    *,
    hidden: int,
    half: int,
) -> Launch:
    """The weights are `packed`. h_steps and h_final are fp16 if `half`, and m is scratch."""
    (steps, batch), padded = rows.shape, _padded(hidden)
    h_type, state, width = "float16" if half else "float32", (batch, hidden), np.dtype(wh.dtype).itemsize
    return Launch(
        outputs=(Tensor(h_type, (steps, *state)), Tensor(h_type, state), Tensor("float32", state), h),
        # About the tiles of one step. Any number is right: programs that find no tile left end at once.
        programs=blocks(batch, 128) * (5 * padded // 16),
        scalars={"steps": steps, "batch": batch, "table_rows": mx_table.shape[0]},
        constants={
            "HIDDEN": hidden,
            "PADDED": padded,
            "VECTOR_DEPTH": min(triton.next_power_of_2(padded), 4096 // width),  # 64 registers a thread
            "DEPTH": 128 // width,  # a stage of the largest tile takes 16 KiB
        },
        warps=8,
        stages=3,
    )


START = Plugin("MLSTMStart", start, _describe_start, ("h", "c", "counters"))
TILED = Plugin("MLSTMTiled", recur_tiled, _describe_tiled, ("h_steps", "h_final", "c_final", "m"))
